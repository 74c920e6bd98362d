"""The host side of kernels/gemm/epilogue.cuh: what a GEMM does to its sums on their way to memory."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple, cast

import numpy as np

from ep_cuda.core.dtypes import DType, ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor, Value, collapse, inverse
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.compose import lower
from ep_cuda.registry.base.formula import Formula, FormulaBuilder, Functor, compute_dtype
from ep_cuda.registry.base.launching import VECTOR_BYTES, Generated, cuda_type, divisor, index_for
from ep_cuda.registry.base.op import Layout, Op, op_factory
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.elementwise.launches import dense
from ep_cuda.registry.elementwise.pointwise import map_to_output
from ep_cuda.registry.gemm.column_parts import part_operands
from ep_cuda.registry.gemm.requantise import epilogue_functor, requantising, struct_of
from ep_cuda.registry.shape.channels_last import channels_last, writes_channels_last
from ep_cuda.registry.shape.views import reshape

# Instructions for each sum, by the functor.
_TO_STORE_A_SUM, _FOR_A_FUNCTION = 5, 14
_INSTRUCTIONS = {
    **dict.fromkeys(("Abs", "Add", "Clip", "Identity", "LeakyRelu", "Max", "Min", "Mul", "MulAdd", "Neg"), 1),
    **dict.fromkeys(("Relu", "Sub", "LessZeroPoint", "SaturatedLevel", "StepsPlusRounder", "UnlessIn"), 1),
    **dict.fromkeys(("Centred", "Lookup", "NearestLevel"), 3),
    **dict.fromkeys(("Constant", "FitsHalf", "Unrounded"), 0),
    "Saturated": 1,
    "Level": 2,
    "StepsOfShare": 2,
    "CoarseGelu": 8,
    "StepsByInverse": 4,
    "Quotient": 6,
    "Steps": 7,
}
# What a lane may hold for each of 16 one-byte results: three numbers for its column, and a residual.
_MOST_BYTES_IN_COLUMN, _MOST_BYTES_IN_ROW = 13, 2


class Broadcast(Enum):
    """How an operand lies against the output: the kernel's Spread."""

    ANY = "any plane"
    SCALAR = "the same everywhere"
    PER_COLUMN = "one contiguous row for all"
    MATRIX = "contiguous rows"


class Vectors(NamedTuple):
    """Says that all planes are whole, aligned runs of `length` results."""

    length: int
    operands: tuple[Broadcast, ...]


Broadcasts = Vectors | None  # None if the kernel must look for itself
_Order = tuple[int, ...] | None  # of the output's axes, or None for row-major


@dataclass(frozen=True, eq=False)
class EpilogueOp:
    """The function that an epilogue computes, without its tensors. A kernel instance is compiled for one."""

    formula: Formula  # of `sums` neighbouring sums, and then of the operands
    sums: int = 1
    levels: Formula | None = None  # of the result, for a second output. That counts as the last operand.

    @property
    def operands(self) -> tuple[DType, ...]:
        return *self.formula.operands[self.sums :], *([self.levels.dtype] if self.levels else [])

    @property
    def vector_results(self) -> int:
        """How many a lane stores at once on the tensor cores: the RUN of WarpEpilogue, in results."""
        return (8 if self.formula.dtype.itemsize <= 2 * self.sums else 4) // self.sums

    @functools.cached_property
    def instructions(self) -> int:
        """An estimate, for each sum."""
        formulas = filter(None, (self.formula, self.levels))
        return _TO_STORE_A_SUM + sum(map(instructions_of, formulas)) // self.sums


def instructions_of(formula: Formula) -> int:
    """An estimate."""
    needed, count = {len(formula.dtypes) - 1}, 0
    for value, term in reversed(formula.numbered_terms()):
        if value in needed:
            needed.update(term.arguments)
            count += _INSTRUCTIONS.get(struct_of(term), _FOR_A_FUNCTION)
    return count


@functools.lru_cache(maxsize=4096)
def epilogue_parameter(op: EpilogueOp, broadcasts: Broadcasts = None) -> Generated:
    """The Epilogue<...> for `instance`."""
    functor = cast(Generated, op.formula.functor.name) if op.levels else epilogue_functor(op.formula)
    known = [f", Spread::{x.name}" for x in broadcasts.operands] if broadcasts else [""] * len(op.operands)
    parts = part_operands(op.formula)
    kinds = ["PartOperand" if op.sums + n in parts else "EpilogueOperand" for n in range(len(op.operands))]
    loaded = enumerate(op.formula.operands[op.sums :])
    rest = cuda_type(op.formula.dtype) + "".join(
        f", {kinds[n]}<{n + 1}, {cuda_type(t)}{known[n]}>" for n, t in loaded
    )
    name, definition = f"Epilogue<{functor.name}, {op.sums}, {rest}>", functor.definition
    if op.levels:
        quantise = cast(Generated, op.levels.functor.name)
        name = f"EpilogueWithLevels<{quantise.name}, {cuda_type(op.levels.dtype)}, {functor.name}, {rest}>"
        definition += f'{quantise.definition}#include "gemm/with_levels.cuh"\n'
    if broadcasts:
        name = f"Vectorised<{name}{', true' * (broadcasts.length == VECTOR_BYTES)}>"
    return Generated(name, definition)


@functools.lru_cache(maxsize=4096)
def _affine(dtype: DType, addend: DType | None, alpha: float, beta: float) -> Formula:
    builder = FormulaBuilder()

    def scaled(value: int, factor: float) -> int:
        if factor == 1:
            return value
        return builder.apply(
            Functor("Mul"), dtype, value, builder.constant(np.array(factor, compute_dtype(dtype)))
        )

    total = scaled(builder.operand("sum", dtype), alpha)
    if addend is not None:
        total = builder.apply(Functor("Add"), dtype, total, scaled(builder.operand("addend", addend), beta))
    return builder.build(total)


@functools.lru_cache(maxsize=4096)
def _after(then: EpilogueOp, first: Formula) -> EpilogueOp:
    builder, (dtype, *own) = FormulaBuilder(), first.operands
    sums = [builder.operand(("sum", n), dtype) for n in range(then.sums)]
    results = []
    for total in sums:
        operands = [builder.operand((total, n), operand) for n, operand in enumerate(own)]
        results.append(builder.inline(first, [total, *operands]))
    others = [builder.operand(n, operand) for n, operand in enumerate(then.formula.operands[then.sums :])]
    return replace(then, formula=builder.build(builder.inline(then.formula, [*results, *others])))


@functools.cache
def _plain(dtype: DType) -> "Epilogue":
    return Epilogue(EpilogueOp(Formula((dtype,))))


@dataclass(frozen=True)
class Epilogue:
    op: EpilogueOp
    operands: tuple[Tensor, ...] = ()  # they broadcast to the output

    @staticmethod
    def of(step: Step, dtype: DType) -> "Epilogue":
        """What was fused into an op whose own results have `dtype`."""
        return step.attributes.get(FUSED) or _plain(dtype)

    def after_affine(self, addend: Tensor | None, alpha: float = 1.0, beta: float = 1.0) -> "Epilogue":
        """With alpha * sum + beta * addend in place of each sum."""
        dtype = self.op.formula.operands[0]
        if addend:
            return self.after(_affine(dtype, addend.dtype, alpha, beta), addend)
        return self if alpha == 1 else self.after(_affine(dtype, None, alpha, beta))

    def after(self, first: Formula, *operands: Tensor) -> "Epilogue":
        """With first(sum, *operands) in place of each sum. `operands` broadcast to the sums."""
        if self.op.sums > 1:
            for_each_sum = zip(*(deinterleaved(x, self.op.sums) for x in operands), strict=True)
            operands = tuple(x for group in for_each_sum for x in group)
        return Epilogue(_after(self.op, first), (*operands, *self.operands))

    def index_type(self, out: Tensor) -> str:
        """For positions in the output and in every operand."""
        reaches = (x.extent[1] // x.dtype.itemsize for x in (out, *self.operands))
        return index_for(max(out.size * self.op.sums, *reaches))

    def argument(self, step: Step, out: Tensor, order: _Order = None, columns: int = 1) -> Argument:
        """With the axes in `order`, the last `columns` of them are the columns and the others the rows.

        `out` must be a plane in that sense, as a tensor that is dense in that order always is.
        """
        planes = [(write(out), *_plane(out.shape, out.strides, out.shape, order, columns))]
        for operand in self.operands[: -1 if self.op.levels else None]:
            if not (plane := _plane(operand.shape, operand.strides, out.shape, order, columns)):
                axes = order or range(len(out.shape))
                operand = dense(step, operand.broadcast_to(out.shape).permuted(axes)).permuted(inverse(axes))
                plane = _plane(out.shape, operand.strides, out.shape, order, columns)
            planes.append((read(operand), *plane))
        if self.op.levels is None:
            return *planes, self.op.formula.members
        levels = self.operands[-1]
        plane = _plane(levels.shape, levels.strides, out.shape, order, columns)
        return *planes, self.op.formula.members, (write(levels), *plane), self.op.levels.members

    def broadcasts(self, out: Tensor, order: _Order = None) -> Broadcasts:
        """For one axis of columns, the last in `order`. Bytes fill a vector if the registers allow."""
        is_narrow = out.dtype.itemsize == self.op.sums == 1
        if is_narrow and (wide := self.in_runs(VECTOR_BYTES, out, order)):
            held = dict.fromkeys(Broadcast, 0)
            for broadcast, dtype in zip(wide.operands, self.op.operands, strict=True):
                held[broadcast] += dtype.itemsize
            in_row = held[Broadcast.MATRIX] + held[Broadcast.ANY]
            if held[Broadcast.PER_COLUMN] <= _MOST_BYTES_IN_COLUMN and in_row <= _MOST_BYTES_IN_ROW:
                return wide
        return self.in_runs(self.op.vector_results, out, order)

    def in_runs(self, unit: int, out: Tensor, order: _Order = None) -> Broadcasts:
        columns = out.shape[order[-1] if order else -1]
        found = [
            _broadcast(_plane(x.shape, x.strides, out.shape, order, 1), x, unit, out.size == columns)
            for x in (out, *self.operands)
        ]
        if None in found or found[0] is not Broadcast.MATRIX or columns % unit:
            return None
        return Vectors(unit, cast(tuple[Broadcast, ...], tuple(found[1:])))


def _broadcast(plane: tuple[Argument, ...], tensor: Tensor, unit: int, is_one_row: bool) -> Broadcast | None:
    if not plane:  # it will be copied
        return Broadcast.MATRIX
    _, outer, inner, across = cast(tuple[int, ...], plane)
    if across and (across != 1 or tensor.offset % unit or outer % unit or inner % unit):
        return None
    # In a single row either would do, and what more rows would choose is compiled already.
    if outer == inner == 0 and not (is_one_row and across and tensor.buffer.contents is None):
        return Broadcast.PER_COLUMN if across else Broadcast.SCALAR
    return Broadcast.MATRIX if across else Broadcast.ANY


def deinterleaved(sums: Tensor, count: int) -> list[Tensor]:
    """Every count-th column, from each of the first columns on."""
    if count == 1 or math.prod(sums.shape[-1:]) == 1:
        return [sums] * count
    return [sums.sliced(-1, n, sums.shape[-1] // count, count) for n in range(count)]


def is_plane(tensor: Tensor, columns: int) -> bool:
    return bool(_plane(tensor.shape, tensor.strides, tensor.shape, None, columns))


@functools.lru_cache(maxsize=4096)
def _plane(
    own_shape: Sequence[int], own_strides: Sequence[int], out: Sequence[int], order: _Order, columns: int
) -> tuple[Argument, ...]:
    """The members of a Plane after its address, or none if its axes do not fit one."""
    spread = [0] * (len(out) - len(own_shape))
    spread += (stride * (size > 1) for size, stride in zip(own_shape, own_strides, strict=True))
    shape, strides = ([sizes[axis] for axis in order or range(len(sizes))] for sizes in (out, spread))
    first = max(len(shape) - columns, 0)
    down, across = collapse(shape[:first], strides[:first]), collapse(shape[first:], strides[first:])
    if len(down) > 2 or len(across) > 1:
        return ()
    (_, outer_stride), (inner_rows, inner_stride) = [*down, (1, 0), (1, 0)][:2]
    return divisor(inner_rows), outer_stride, inner_stride, across[0][1] if across else 1


# No attribute of a model can have this name, since an op's schema admits only its own.
FUSED = "fused epilogue"


@op_factory
def with_epilogue(gemm: Op, count: int, op: EpilogueOp) -> Op:
    """The entry for a GEMM or convolution of `count` inputs, followed by the operands of its epilogue.

    Its shapes are the output's, and then the one that `gemm` gives it before any reshape or broadcast.
    With `levels` those must be the same, and the second is that of the levels.
    """
    if gemm.traits.multiplies_levels:
        op = replace(op, formula=requantising(op.formula, op.sums))

    def own(call: Call) -> Call:
        return replace(call, inputs=call.inputs[:count])

    def shape(call: Call) -> list[Shape]:
        assert gemm.shape is not None
        found = gemm.shape(own(call))[0]
        if op.sums > 1:
            found = *found[:-1], found[-1] // op.sums
        return [call.broadcast(found, *map(call.shape, range(count, len(call.inputs)))), found]

    def lower_both(step: Step) -> Sequence[Value]:
        (final, own_shape), extras = step.output_shapes, step.inputs[count:]
        inner = replace(step, inputs=step.inputs[:count], output_shapes=(own_shape,))
        if math.prod(final) != math.prod(own_shape):  # an operand turned out to be larger than the sums
            inner.output_dtypes, inner.destination = op.formula.operands[:1], None
            if op.sums > 1:
                inner.output_shapes = ((*own_shape[:-1], own_shape[-1] * op.sums),)
            sums = deinterleaved(cast(Tensor, lower(gemm, inner)[0]), op.sums)
            return [map_to_output(step, op.formula.functor, [*sums, *extras])]
        if final != own_shape:
            inner.destination = None
            extras = [reshape(step, extra.broadcast_to(final), own_shape) for extra in extras]
        order = channels_last(len(final)) if writes_channels_last(step) else None
        levels = [step.new_output(1, order)] if op.levels else []
        inner.attributes = {**step.attributes, FUSED: Epilogue(op, (*extras, *levels))}
        out = cast(Tensor, lower(gemm, inner)[0])
        return [out if final == own_shape else reshape(step, out, final), *levels]

    weight_orders = gemm.weight_orders
    return replace(
        gemm,
        result=lambda call: [ValueType(formula.dtype) for formula in (op.formula, op.levels) if formula],
        shape=shape,
        lower=lower_both,
        weight_orders=weight_orders and (lambda call: weight_orders(own(call))),
        takes_epilogue=None,
        host_inputs=tuple(index for index in gemm.host_inputs if index < count),
        reads=Layout.STRIDED,
        may_inplace=(*gemm.may_inplace, *((count + n, 0) for n in range(len(op.formula.operands) - op.sums))),
    )
