"""The QuantizeLinear after an attention: the host side of kernels/attention/output_levels.cuh."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from ep_cuda.core.dtypes import FLOAT32
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, write
from ep_cuda.registry.base.formula import CONVERSION, Formula
from ep_cuda.registry.base.launching import Generated, cuda_type
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import strided_rows
from ep_cuda.registry.elementwise.launches import map_into
from ep_cuda.registry.quantization.formulas import dequantising_formula, quantising_formula

# The note on a step that holds the quantiser. No attribute of a model can have this name.
QUANTISER = "quantiser of the output"
# It spreads the results of a trial's made-up operands over a byte's levels.
_TRIAL_SCALE = 2.0**-12


def is_quantiser(formula: Formula) -> bool:
    """Whether it makes bytes with one constant scale, and does nothing else."""
    names = [str(term.functor.name).partition("<")[0] for term in formula.terms if term.functor != CONVERSION]
    return len(formula.operands) == formula.dtype.itemsize == 1 and names == ["Steps", "Level"]


class OutputLevels(NamedTuple):
    tensor: Tensor
    quantiser: Formula

    @property
    def parameter(self) -> Generated:
        """In place of the output's type."""
        name, definition = cast(Generated, self.quantiser.functor.name)
        return Generated(f"Levels<{cuda_type(self.tensor.dtype)}, {name}>", definition)

    @property
    def argument(self) -> Argument:
        return strided_rows(write, self.tensor, 3), self.quantiser.members

    def new_halves(self, step: Step) -> Tensor:
        """For a kernel that cannot quantise."""
        tensor, name = self.tensor, f"scratch of {step.label}"
        order = [*(axis for axis in tensor.memory_order if axis != 3), 3]
        return Tensor.in_order(name, self.quantiser.operands[0], tensor.shape, order)

    def fill_from(self, step: Step, halves: Tensor) -> None:
        order = halves.memory_order
        map_into(step, self.quantiser.functor, self.tensor.permuted(order), [halves.permuted(order)])

    def for_trial(self, step: Step, shape: tuple[int, ...]) -> "OutputLevels":
        """For the same kernel, with a scale that suits the trial's operands."""
        dtype, formula = self.tensor.dtype, self.quantiser
        middle = np.iinfo(dtype).min + 128
        own = quantising_formula(FLOAT32, dtype, FLOAT32, True, np.array(_TRIAL_SCALE), middle)
        members = (term.functor.members for term in own.terms)
        terms = (
            replace(term, functor=replace(term.functor, members=next(members)))
            if term.functor.members
            else term
            for term in formula.terms
        )
        return OutputLevels(step.new_scratch(dtype, shape), replace(formula, terms=tuple(terms)))

    def widen_into(self, step: Step, halves: Tensor) -> None:
        """A trial compares these. They are so large that its tolerance lets a level round the other way."""
        zero = np.iinfo(self.tensor.dtype).min - 128
        formula = dequantising_formula(self.tensor.dtype, halves.dtype, np.ones(()), zero)
        map_into(step, formula.functor, halves, [self.tensor])
