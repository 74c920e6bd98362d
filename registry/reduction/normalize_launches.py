"""Launches of kernels/reduction/normalize.cu."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ep_cuda.core.dtypes import DType
from ep_cuda.core.runtime_sizes import most
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.base.compose import apply
from ep_cuda.registry.base.formula import Formula, compute_dtype
from ep_cuda.registry.base.launching import (
    THREADS,
    ceil_div,
    divisor,
    index_type,
    instance,
    vector_length,
    views,
)
from ep_cuda.registry.base.row_formula import layer_norm_formula
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.elementwise.launches import dense
from ep_cuda.registry.reduction.partition import (
    IN_FLIGHT,
    LARGEST_BLOCK,
    around,
    launch_register_rows,
    longest_register_row,
)
from ep_cuda.registry.reduction.reduce_launches import Reducer, reduce_into, statistics_of

_VECTORS = 2


def rescale_into(
    step: Step,
    formula: str,
    parameter: float,
    out: Tensor,
    source: Tensor,
    statistics: Sequence[Tensor],
    terms: Sequence[Tensor] = (),
) -> None:
    """out = formula(source, *statistics) * scale + bias, broadcast, where `terms` holds up to those two.

    The two statistics have one shape and layout, and so have the terms.
    """
    first, second = statistics
    # The kernel reads none of these stand-ins.
    scale, bias = (terms[0], terms[-1]) if terms else (first, first)
    rank, operands = views(*(read(x.broadcast_to(source.shape)) for x in (first, second, scale, bias)))
    dtypes = source.dtype, out.dtype, first.dtype, scale.dtype
    parameters = f"formula::{formula}", *dtypes, THREADS, _VECTORS, index_type(source, first), rank
    step.launch_threads(
        instance("reduction/normalize.cu", "rescale", *parameters),
        ceil_div(most(out.size), _VECTORS * vector_length(source.dtype, out.dtype)),
        (np.float32(parameter),),
        out.size,
        write(out),
        read(source),
        *operands,
        len(terms),
    )


@dataclass(frozen=True)
class RowNorm:
    """Standardises a tensor over its trailing axes, and then scales and shifts it."""

    source: DType
    result: DType  # of the output, the scale and the bias
    least_precision: DType
    epsilon: float
    is_centred: bool = True  # if not, it divides by the root mean square

    def launch(
        self,
        step: Step,
        out: Tensor,
        source: Tensor,
        axis: int,
        terms: Sequence[Tensor],
        reports: bool = False,
    ) -> Sequence[Tensor]:
        """If it `reports`, it returns the means and the inverse deviations."""
        span, terms = _spanned(step, terms, source.shape, axis)
        accumulator, axes = self.accumulator, range(axis, len(source.shape))
        longest = longest_register_row(self._most_threads, self.source, self.result)
        if math.prod(source.shape[axis:]) <= longest and accumulator == _widest(self.source, self.result):
            return self._launch_in_registers(step, out, source, axis, span, terms, reports)
        if self.is_centred:
            formula, statistics = "ZScore", statistics_of(step, Reducer("Moments", accumulator), source, axes)
        else:
            formula, statistics = "OverRootMeanSquare", [self._new_statistic(step, source, axis)] * 2
            reduce_into(step, Reducer("MeanSquare", accumulator), statistics[0], source, axes)
        rescale_into(step, formula, self.epsilon, out, source, statistics, terms)
        if not reports:
            return ()
        padded = apply(step, "Add", statistics[1], np.array(self.epsilon, accumulator))
        return statistics[0], apply(step, "Pow", padded, np.array(-0.5, accumulator))

    def formula(self, has_bias: bool) -> Formula:
        dtypes = self.source, self.result, self.accumulator
        return layer_norm_formula(*dtypes, self.epsilon, self.is_centred, has_bias)

    @property
    def accumulator(self) -> DType:
        return _widest(self.source, self.result, self.least_precision)

    @property
    def _most_threads(self) -> int:
        """The largest block leaves each thread 64 registers, too few for 32 halves and their terms."""
        return LARGEST_BLOCK // 2 if self.source.itemsize == self.result.itemsize == 2 else LARGEST_BLOCK

    def _new_statistic(self, step: Step, source: Tensor, axis: int) -> Tensor:
        return step.new_scratch(self.accumulator, source.shape[:axis] + (1,) * (len(source.shape) - axis))

    def _launch_in_registers(
        self,
        step: Step,
        out: Tensor,
        source: Tensor,
        axis: int,
        span: range,
        terms: Sequence[Tensor],
        reports: bool,
    ) -> Sequence[Tensor]:
        rows, per_row, run = around(source.shape, axis, span.stop)
        period = math.prod(source.shape[span.start : axis])
        affine = (read(terms[0]), read(terms[-1]), len(terms) - 1, per_row, divisor(period), divisor(run))
        statistics = [self._new_statistic(step, source, axis) for _ in range(2 * reports)]
        report: Argument = (1, *map(write, statistics)) if reports else (0, 0, 0)
        parameters = str(self.is_centred).lower(), self.source, self.result, IN_FLIGHT, self._most_threads
        launch_register_rows(
            step,
            instance(
                "reduction/normalize.cu", "normalize_rows", *parameters, index_type(source, *statistics)
            ),
            (rows, per_row * run),
            [out, source, *terms] if run == 1 else [out, source],
            *(write(out), read(source), affine, self.epsilon, report),
            most_threads=self._most_threads,
            run=0 if run == 1 else run,
        )
        return statistics


def _widest(*dtypes: DType) -> DType:
    return max(map(compute_dtype, dtypes), key=lambda dtype: dtype.itemsize)


def _spanned(
    step: Step, terms: Sequence[Tensor], shape: tuple[int, ...], axis: int
) -> tuple[range, list[Tensor]]:
    """The shortest run of axes that touches `axis` and outside which no term varies.

    The terms come back dense over it. Only an unusual broadcast takes a copy.
    """
    rank = len(shape)
    varying = [a for term in terms for a, size in enumerate(term.shape, rank - len(term.shape)) if size != 1]
    span = range(min([axis, *varying]), max([axis - 1, *varying]) + 1)
    spanned = [size if a in span else 1 for a, size in enumerate(shape)]
    return span, [dense(step, term.broadcast_to(spanned)) for term in terms]
