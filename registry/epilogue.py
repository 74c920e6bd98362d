"""The host side of kernels/epilogue.cuh: what a product does to its sums on their way to memory."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from ep_cuda.core.dtypes import DType, ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor, Value, collapse
from ep_cuda.device.launch import Argument, Pointer, read, write
from ep_cuda.registry.call import Call
from ep_cuda.registry.compose import lower
from ep_cuda.registry.formula import Formula, FormulaBuilder, Functor, held
from ep_cuda.registry.launching import Generated, cuda_type, divisor
from ep_cuda.registry.mapping import dense, map_into
from ep_cuda.registry.op import Layout, Op
from ep_cuda.registry.pointwise import map_to_output
from ep_cuda.registry.step import Step
from ep_cuda.registry.views import reshape


@dataclass(frozen=True, eq=False)
class Finishing:
    """An epilogue without its tensors, which is all that a kernel instance depends on."""

    formula: Formula  # of `sums` neighbouring sums, and then of the operands
    sums: int = 1

    @functools.cached_property
    def parameter(self) -> Generated:
        """The Epilogue<...> for `instance`."""
        op, operands = self.formula.functor.name, self.formula.operands[self.sums :]
        assert isinstance(op, Generated)
        spelled = (f", EpilogueOperand<{n}, {cuda_type(dtype)}>" for n, dtype in enumerate(operands, 1))
        name = f"Epilogue<{op.name}, {self.sums}, {cuda_type(self.formula.dtype)}{''.join(spelled)}>"
        return Generated(name, op.definition)

    def after_affine(self, addend: DType | None, alpha: float = 1.0, beta: float = 1.0) -> "Finishing":
        """With alpha * sum + beta * addend in place of each sum. The addend is the first operand."""
        return self if addend is None and alpha == 1 else _after_affine(self, addend, alpha, beta)


@functools.lru_cache(maxsize=4096)
def _after_affine(then: Finishing, addend: DType | None, alpha: float, beta: float) -> Finishing:
    assert then.sums == 1
    builder, (dtype, *operands) = FormulaBuilder(), then.formula.operands

    def scaled(value: int, factor: float) -> int:
        if factor == 1:
            return value
        return builder.apply(Functor("Mul"), dtype, value, builder.constant(np.array(factor, held(dtype))))

    total = scaled(builder.operand("sum", dtype), alpha)
    if addend is not None:
        total = builder.apply(Functor("Add"), dtype, total, scaled(builder.operand("addend", addend), beta))
    others = [builder.operand(n, operand) for n, operand in enumerate(operands)]
    return Finishing(builder.build(builder.inline(then.formula, [total, *others])))


@functools.cache
def _plain(dtype: DType) -> Finishing:
    return Finishing(Formula((dtype,)))


def finishing_of(call: Call, dtype: DType) -> Finishing:
    """What was fused into a product whose own results have `dtype`."""
    finishing: Finishing | None = call.attributes.get(_FINISHING)
    return finishing or _plain(dtype)


@dataclass(frozen=True)
class Epilogue:
    finishing: Finishing
    operands: tuple[Tensor, ...] = ()  # they broadcast to the output

    @staticmethod
    def of(step: Step, dtype: DType) -> "Epilogue":
        return Epilogue(finishing_of(step, dtype), step.attributes.get(_OPERANDS, ()))

    def after_affine(self, addend: Tensor | None, alpha: float = 1.0, beta: float = 1.0) -> "Epilogue":
        finishing = self.finishing.after_affine(addend.dtype if addend else None, alpha, beta)
        return Epilogue(finishing, (addend, *self.operands) if addend else self.operands)

    def argument(
        self, step: Step, out: Tensor, order: Sequence[int] | None = None, columns: int = 1
    ) -> Argument:
        """With the axes in `order`, the last `columns` of them are the columns and the others the rows.

        `out` must be a plane in that sense, as a new output always is.
        """
        order = range(len(out.shape)) if order is None else order
        planes = [_plane(write(out.permuted(order)), columns)]
        for operand in self.operands:
            ordered = operand.broadcast_to(out.shape).permuted(order)
            planes.append(_plane(read(ordered), columns) or _plane(read(dense(step, ordered)), columns))
        assert planes[0] is not None
        return *filter(None, planes), self.finishing.formula.members

    def launch_apart(self, step: Step, out: Tensor, sums: Tensor) -> None:
        """For a product whose kernel takes no epilogue, and has stored its `sums`."""
        count = self.finishing.sums
        parts = [sums.sliced(-1, n, out.shape[-1], count) for n in range(count)] if count > 1 else [sums]
        map_into(step, self.finishing.formula.functor, out, [*parts, *self.operands])


def _plane(pointer: Pointer, columns: int) -> tuple[Argument, ...] | None:
    shape, strides = pointer.tensor.shape, pointer.tensor.strides
    first = max(len(shape) - columns, 0)
    down, across = collapse(shape[:first], strides[:first]), collapse(shape[first:], strides[first:])
    if len(down) > 2 or len(across) > 1:
        return None
    (_, outer_stride), (inner_rows, inner_stride) = [*down, (1, 0), (1, 0)][:2]
    return pointer, divisor(inner_rows), outer_stride, inner_stride, across[0][1] if across else 1


# No attribute of a model can have these names, since a product's schema admits only its own.
_FINISHING, _OPERANDS = "fused finishing", "fused operands"


def with_epilogue(product: Op, count: int, finishing: Finishing) -> Op:
    """The entry for a product of `count` inputs, followed by the operands of its epilogue.

    Its shapes are the output's, and then the one that the product gives it before any reshape or broadcast.
    """

    def own(call: Call) -> Call:
        attributes = {**call.attributes, _FINISHING: finishing}
        return replace(call, inputs=call.inputs[:count], attributes=attributes)

    def shape(call: Call) -> list[Shape]:
        assert product.shape is not None
        found = product.shape(own(call))[0]
        if finishing.sums > 1:
            found = *found[:-1], found[-1] // finishing.sums
        return [call.broadcast(found, *map(call.shape, range(count, len(call.inputs)))), found]

    def lower_both(step: Step) -> Sequence[Value]:
        (final, own_shape), extras = step.output_shapes, step.inputs[count:]
        part = replace(step, inputs=step.inputs[:count], output_shapes=(own_shape,))
        if math.prod(final) != math.prod(own_shape):  # an operand turned out to be larger than the product
            part.output_dtypes, part.destination = finishing.formula.operands[:1], None
            sums = cast(Tensor, lower(product, part)[0])
            return [map_to_output(step, finishing.formula.functor, [sums, *extras])]
        if final != own_shape:
            part.destination = None
            extras = [reshape(step, extra.broadcast_to(final), own_shape) for extra in extras]
        part.attributes = {**step.attributes, _FINISHING: finishing, _OPERANDS: tuple(extras)}
        out = cast(Tensor, lower(product, part)[0])
        return [out if final == own_shape else reshape(step, out, final)]

    anticipate, weight_orders = product.anticipate, product.weight_orders
    operands = len(finishing.formula.operands) - finishing.sums
    return replace(
        product,
        result=lambda call: ValueType(finishing.formula.dtype),
        shape=shape,
        lower=lower_both,
        anticipate=anticipate and (lambda call: anticipate(own(call))),
        weight_orders=weight_orders and (lambda call: weight_orders(own(call))),
        takes_epilogue=None,
        reads=Layout.STRIDED,
        may_inplace=tuple((count + n, 0) for n in range(operands)),
    )
