"""Builds the entry of an op that computes each element from the same position of its broadcast inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ep_cuda.core.dtypes import Array, DType, ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.formula import Formula, Functor
from ep_cuda.registry.base.op import Fold, Layout, Op, op_factory
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.elementwise.launches import coalescible, is_transposed, map_into


def elementwise(
    name: str,
    since: int,
    *dtypes: frozenset[DType],
    functor: str | Callable[[Call], Functor] = "",
    members: tuple[str, ...] = (),
    **fields: Any,
) -> Op:
    """An op with one input for each of `dtypes`. `fields` are further fields of Op, or replace those below.

    `functor` chooses the functor for a node, or else names it, by default after the op. Then the attributes
    in `members` are its float members.
    """

    def functor_for(call: Call) -> Functor:
        if callable(functor):
            return functor(call)
        return Functor(functor or name, tuple(np.float32(call.attributes[member]) for member in members))

    def lower(step: Step) -> list[Tensor]:
        chosen = functor_for(step)
        return [map_to_output(step, chosen, step.inputs[: chosen.arity])]

    def formula(call: Call) -> Formula:
        chosen = replace(functor_for(call), is_discontinuous=op.traits.discontinuous)
        result = cast(ValueType, op.result(call)).dtype or call.dtype(0)
        return Formula.of(chosen, result, *(value.dtype for value in call.inputs[: chosen.arity]))

    usual = Op(
        name=name,
        since=since,
        dtypes=dtypes,
        shape=broadcast_shape,
        lower=lower,
        formula=formula,
        takes_runtime_sizes=True,
        reads=Layout.STRIDED,
        writes=Layout.STRIDED,
        may_inplace=over_any_of(len(dtypes)),
    )
    op = replace(usual, **fields)
    return op


@op_factory
def region_op(formula: Formula) -> Op:
    """The entry of a fused elementwise kernel, with one input for each operand."""
    return elementwise(
        "Region",
        1,
        result=lambda call: ValueType(formula.dtype),
        lower=lambda step: [map_to_output(step, formula.functor, step.inputs)],
        formula=lambda call: formula,
        may_inplace=over_any_of(len(formula.operands)),
    )


def map_to_output(step: Step, functor: Functor, inputs: Sequence[Tensor]) -> Tensor:
    shape = step.output_shapes[0]
    order = leading_order(shape, inputs)
    out = step.new_output(order=order)
    if order is None and not is_transposed(out):
        map_into(step, functor, out, [coalescible(step, tensor) for tensor in inputs])
        return out
    order = out.memory_order
    aligned = [coalescible_in_order(step, tensor, shape, order) for tensor in inputs]
    map_into(step, functor, out.permuted(order), aligned)
    return out


def leading_order(shape: Sequence[int], inputs: Sequence[Tensor]) -> list[int] | None:
    """An output follows a transposed operand's order in memory, which keeps an image channels-last."""
    # Constants lead only among themselves, as where a convolution's weights are dequantised.
    candidates = [x for x in inputs if x.buffer.contents is None] or inputs
    leader = next((x for x in candidates if x.shape == shape and 0 not in x.strides), None)
    return leader.memory_order if leader and is_transposed(leader) else None


def coalescible_in_order(step: Step, tensor: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """As `coalescible`, for the axes of `shape` in `order`, without copying what a broadcast repeats."""
    tensor = tensor.broadcast_to(shape).permuted(order)
    sizes = [
        size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.strides, strict=True)
    ]
    return coalescible(step, tensor.view(sizes, tensor.strides))


def broadcast_shape(call: Call) -> list[Shape]:
    return [call.broadcast(*map(call.shape, range(len(call.inputs))))]


def over_any_of(inputs: int) -> tuple[tuple[int, int], ...]:
    return tuple((index, 0) for index in range(inputs))


def on_numbers(function: Callable[..., Array]) -> Fold:
    """A fold through a NumPy function."""
    return lambda call, shape: function(*map(call.data, range(len(call.inputs))))


def on_sizes(function: Callable[..., Array]) -> Fold:
    """A fold through a NumPy function that works on symbolic sizes too."""
    return lambda call, shape: function(*map(call.symbolic_data, range(len(call.inputs))))
