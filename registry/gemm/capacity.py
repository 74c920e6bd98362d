"""Lets kernels that need fixed sizes serve a range of counts: their operands are padded to its end.

The tensor cores' kernels have no registers to spare for sizes from the parameter block, and a TMA descriptor
bakes its sizes in. So the op runs at that capacity, and its result is a view of the first rows.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from ep_cuda.core.dtypes import FLOAT16
from ep_cuda.core.runtime_sizes import NeedsFixedLength, RuntimeSize, follow_counts, most
from ep_cuda.core.tensor import Buffer, Tensor, Value
from ep_cuda.registry.base.launching import bits_of, ceil_div
from ep_cuda.registry.base.op import Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.gemm.epilogue import FUSED, Epilogue
from ep_cuda.registry.shape.channels_last import kept_order
from ep_cuda.registry.shape.padding import pad_into

_SUMMED_MULTIPLE = 8  # keeps rows whole vectors


class Paddable(NamedTuple):
    """The axes of one input that may grow at their end without changing the results that were there."""

    independent: Collection[int] = ()  # each position has results of its own. The last one is repeated.
    summed: Collection[int] = ()  # zeros add nothing
    slid_along: Collection[int] = ()  # likewise, but they give further results, which mean nothing


@dataclass(slots=True, eq=False)
class PaddedBuffer(Buffer):
    """A result at capacity, whose padding the next op may read too."""

    layout: tuple[tuple[int, ...], ...] = ()  # the result's shape, the padded shape, and their strides


def leading_axis(step: Step) -> list[Paddable]:
    """For an op that treats each item of a batch on its own."""
    return [Paddable(independent=(0,))]


def at_capacity(op: Op, paddable: Callable[[Step], Sequence[Paddable]]) -> Op:
    """The entry, taking runtime sizes on the axes that `paddable` gives for its first inputs."""
    lower_fixed, shape_rule = op.lower, op.shape
    assert lower_fixed and shape_rule

    def lower(step: Step) -> Sequence[Value]:
        epilogue: Epilogue | None = step.attributes.get(FUSED)
        tensors = [x for x in (*step.inputs, *(epilogue.operands if epilogue else ())) if x is not None]
        if not any(tensor.has_runtime_size for tensor in tensors):
            return lower_fixed(step)
        sizes = [size for x in tensors for size in (x.offset, *x.shape, *x.strides)]
        if not follow_counts(sizes) or (epilogue and epilogue.op.levels):
            raise NeedsFixedLength
        if 0 in step.output_shapes[0]:
            return list(map(step.new_output, range(step.output_count)))
        axes = [*paddable(step), *[Paddable()] * len(step.inputs)]
        has_junk = any(x and _gives_junk(x, found) for x, found in zip(step.inputs, axes, strict=False))
        may_spread = not (has_junk and step.recording.checks_overflow)
        if not may_spread and FLOAT16 in (*step.output_dtypes, step.dtype(0)):
            raise NeedsFixedLength  # results that nobody asked for could overflow

        inputs = [x and _padded_input(step, x, found) for x, found in zip(step.inputs, axes, strict=False)]
        inner, shapes = replace(step, inputs=inputs, extended=None), step.output_shapes
        inner.output_shapes = tuple(cast("Sequence[tuple[int, ...]]", shape_rule(inner)))
        if epilogue and epilogue.op.sums > 1:  # several sums make one result
            inner.output_shapes = ((*inner.output_shapes[0][:-1], operator.index(shapes[0][-1])),)
        inner.destination = _reusable_output(inner, shapes[0]) if may_spread else None
        if epilogue:
            ends = inner.output_shapes[0]
            padded = (_padded_operand(step, x, ends) for x in epilogue.operands)
            inner.attributes = {**step.attributes, FUSED: replace(epilogue, operands=tuple(padded))}
        outputs = cast("Sequence[Tensor | None]", lower_fixed(inner))
        step.has_own_inplace = True
        return [x and x.view(shape, x.strides) for x, shape in zip(outputs, shapes, strict=False)]

    return replace(op, lower=lower, takes_runtime_sizes=True)


def _varying_axes(tensor: Tensor) -> set[int]:
    return {axis for axis, size in enumerate(tensor.shape) if isinstance(size, RuntimeSize)}


def _gives_junk(tensor: Tensor, axes: Paddable) -> bool:
    """Whether its padding gives results that repeat none of the true ones."""
    varying = _varying_axes(tensor)
    is_mixed = not (varying.isdisjoint(axes.independent) or varying.isdisjoint(axes.summed))
    return is_mixed or not varying.isdisjoint(axes.slid_along)


def _at_ends(shape: Sequence[int], ends: Sequence[int]) -> tuple[int, ...]:
    """With the `ends` in place of its runtime sizes, aligned as for broadcasting."""
    sizes = enumerate(shape, -len(shape))
    return tuple(ends[axis] if isinstance(size, RuntimeSize) else size for axis, size in sizes)


def _padded_input(step: Step, tensor: Tensor, axes: Paddable) -> Tensor:
    varying, zeroed = _varying_axes(tensor), {*axes.summed, *axes.slid_along}
    if not varying <= zeroed.union(axes.independent):
        raise NeedsFixedLength
    shape = list(map(most, tensor.shape))
    for axis in varying.intersection(axes.summed):
        shape[axis] = ceil_div(shape[axis], _SUMMED_MULTIPLE) * _SUMMED_MULTIPLE
    return _padded(step, tensor, tuple(shape), "constant" if varying & zeroed else "edge")


def _padded_operand(step: Step, tensor: Tensor, ends: Sequence[int]) -> Tensor:
    """Of an epilogue. A guard may have found a size of it equal to a count, and only that one grows."""
    pairs = zip(tensor.shape[::-1], step.output_shapes[0][::-1], strict=False)
    if any(own != 1 and isinstance(own, RuntimeSize) != isinstance(size, RuntimeSize) for own, size in pairs):
        raise NeedsFixedLength
    return _padded(step, tensor, _at_ends(tensor.shape, ends), "edge")


def _padded(step: Step, tensor: Tensor, shape: tuple[int, ...], mode: str) -> Tensor:
    buffer, varying = tensor.buffer, _varying_axes(tensor)
    if not tensor.has_runtime_size:
        return tensor
    if not (tensor.shape and tensor.size):
        raise NeedsFixedLength
    if mode == "edge" and RuntimeSize not in map(type, (tensor.offset, *tensor.strides)):
        is_result = isinstance(buffer, PaddedBuffer) and buffer.layout == (
            tensor.shape,
            shape,
            tensor.strides,
        )
        if is_result or not any(tensor.strides[axis] for axis in varying):
            return tensor.view(shape, tensor.strides)
    order = kept_order(tensor)
    out = Tensor.in_order(f"padded copy of {buffer.name}", tensor.dtype, shape, order)
    pad_into(step, out, tensor, order, [0] * len(shape), mode, (0, bits_of(tensor.dtype).type(0)))
    return out


def _reusable_output(step: Step, true_shape: tuple[int, ...]) -> Callable[[Sequence[int] | None], Tensor]:
    def destination(order: Sequence[int] | None) -> Tensor:
        out = Tensor.in_order(step.output_names[0], step.output_dtypes[0], step.output_shapes[0], order)
        layout = true_shape, out.shape, out.strides
        return out.on(PaddedBuffer(out.buffer.name, out.buffer.nbytes, layout=layout))

    return destination
