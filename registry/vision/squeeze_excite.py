"""The entry that graph/passes/fusion/squeeze_excite.py makes, and the launches of its kernels."""

from dataclasses import replace
from typing import NamedTuple

from ep_cuda.core.dtypes import FLOAT32
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.base.compose import apply
from ep_cuda.registry.base.formula import Formula, Functor
from ep_cuda.registry.base.launching import Generated, divisor, instance
from ep_cuda.registry.base.op import Layout, Op, op_factory, same_shape
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import Traits
from ep_cuda.registry.elementwise.launches import dense
from ep_cuda.registry.elementwise.pointwise import map_to_output
from ep_cuda.registry.gemm.choice import launch_gemm
from ep_cuda.registry.gemm.epilogue import Epilogue, EpilogueOp
from ep_cuda.registry.gemm.operands import Gemm, Operand
from ep_cuda.registry.gemm.split_k import GemmShape
from ep_cuda.registry.shape.views import reshape
from ep_cuda.registry.vision.slabs import (
    BLOCK,
    Rewriting,
    Slabs,
    image_argument,
    pixels_of,
    teams,
    widest_vector,
)

_SOURCE = "vision/squeeze_excite.cu"
# What L2 delivers in about the time of the two launches that are saved.
_FREE_BYTES = 16 << 20


class _Layer(NamedTuple):
    activation: Formula  # of a sum and its constants
    weights: Tensor  # [output, input]
    constants: Tensor  # [output, constant], in float32

    @property
    def parameters(self) -> tuple[str | Generated, int]:
        return self.activation.functor.name, self.constants.shape[1]

    def argument(self, outputs_in_block: int) -> Argument:
        outputs, inputs = self.weights.shape
        constants = read(self.constants) if self.constants.size else 0
        return read(self.weights), constants, inputs, outputs, teams(outputs_in_block)


@op_factory
def squeeze_excite_op(hidden: Formula, gate: Formula) -> Op:
    """Its inputs are the image, and then the weights and the constants of each of the two layers."""

    def lower(step: Step) -> list[Tensor]:
        first, second = (
            _Layer(activation, dense(step, step.tensor(index)), dense(step, step.tensor(index + 1)))
            for activation, index in ((hidden, 1), (gate, 3))
        )
        epilogue = Epilogue.of(step, step.dtype(0))
        if not step.tensor(0).size:
            return [step.new_output()]
        return [_in_two_launches(step, first, second, epilogue) or _op_by_op(step, first, second, epilogue)]

    return Op(
        name="SqueezeExcite",
        since=1,
        dtypes=(),
        traits=Traits(keeps_layout=(0,), prefers_channels_last=True),
        shape=same_shape,
        lower=lower,
        takes_epilogue=lambda call: True,
        reads=Layout.STRIDED,
        writes=Layout.STRIDED,
        may_inplace=((0, 0),),
    )


def _in_two_launches(step: Step, first: _Layer, second: _Layer, epilogue: Epilogue) -> Tensor | None:
    units = first.weights.shape[0]
    if units > BLOCK or not (source := pixels_of(step.tensor(0))):
        return None
    rewriting = Rewriting.of(step, epilogue)
    if not (slabs := Slabs.of(step, source, widest_vector(source, *rewriting.tensors))):
        return None
    # Each image and chunk reads all the weights again, where a GEMM would share them.
    shares = units * slabs.chunks * slabs.slabs
    again = slabs.images * slabs.chunks * 2 * first.weights.nbytes + slabs.blocks * shares * FLOAT32.itemsize
    if again > _FREE_BYTES + source.nbytes:
        return None
    partials = step.new_scratch(FLOAT32, (slabs.images, shares))
    leading, image = (source.dtype, slabs.vector, BLOCK), image_argument(read(source))
    multiply_adds = slabs.images * first.weights.size
    step.launch(
        instance(_SOURCE, "squeeze", *leading),
        slabs.blocks,
        BLOCK,
        *(slabs.argument(), teams(slabs.width), divisor(1), first.argument(units), image, write(partials)),
        multiply_adds=multiply_adds,
    )
    step.launch(
        instance(_SOURCE, "excite", *leading, *first.parameters, *second.parameters, *rewriting.parameters),
        slabs.blocks,
        BLOCK,
        slabs.argument(),
        *(first.argument(units), first.activation.members),
        *(second.argument(slabs.width), second.activation.members),
        *(image, read(partials), *rewriting.arguments()),
        multiply_adds=multiply_adds,
    )
    return rewriting.result


def _op_by_op(step: Step, first: _Layer, second: _Layer, epilogue: Epilogue) -> Tensor:
    source = step.tensor(0)
    means = apply(step, "GlobalAveragePool", source)
    rows = dense(step, reshape(step, means, source.shape[:2]))
    for activation, weights, constants in first, second:
        shape = GemmShape(1, rows.shape[0], *weights.shape)
        out = step.new_scratch(source.dtype, (shape.m, shape.n))
        operands = tuple(constants.selected(1, n) for n in range(constants.shape[1]))
        ending = Epilogue(EpilogueOp(activation), operands)
        launch_gemm(replace(step, attributes={}), Gemm(Operand(rows), Operand(weights), shape, ending, out))
        rows = out
    gated = Formula.of(Functor("Mul"), source.dtype, source.dtype, source.dtype)
    whole = epilogue.after(gated, reshape(step, rows, means.shape))
    return map_to_output(step, whole.op.formula.functor, [source, *whole.operands])
