"""Pad and CenterCropPad. What is cropped is only a view."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from ep_cuda.core.dtypes import INDICES, STORABLE, Array
from ep_cuda.core.runtime_sizes import greater, least, most, plain
from ep_cuda.core.sizes import Shape, Size
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.launching import (
    THREADS,
    bits_of,
    divisor,
    index_for,
    instance,
    max_rank,
    vector_count,
)
from ep_cuda.registry.base.scalars import is_given, scalar_input
from ep_cuda.registry.base.step import Dispensable, Step
from ep_cuda.registry.base.traits import Traits
from ep_cuda.registry.shape.channels_last import kept_order
from ep_cuda.registry.shape.views import view_op

_MODES = ("constant", "edge", "wrap", "reflect")  # in the order of PadMode

_Pads = Sequence[tuple[int, int]]  # before and after, for each axis; negative to crop


class _Axis(NamedTuple):
    padded: int
    before: int
    length: int
    stride: int

    @property
    def is_unpadded(self) -> bool:
        return least(gain := self.padded - self.length) == most(gain) == 0


def _kept(size: int, before: int, after: int) -> range:
    return range(size)[max(-before, 0) : max(size + min(after, 0), 0)]


def _kept_length(size: int, before: int, after: int) -> int:
    return greater(size - greater(-before, 0) - greater(-after, 0), 0)


def _collapse(axes: Sequence[_Axis], mode: str) -> list[_Axis]:
    """An axis without pads joins the one before it, unless the mode would turn it round or smear it."""
    joined: list[_Axis] = []
    for axis in axes:
        if axis.padded == 1 and axis.length == 1:
            continue
        if joined and axis.is_unpadded and joined[-1].stride == axis.length * axis.stride:
            outer, size = joined[-1], axis.length
            if outer.is_unpadded or mode in ("constant", "wrap"):
                joined[-1] = _Axis(outer.padded * size, outer.before * size, outer.length * size, axis.stride)
                continue
        joined.append(axis)
    return joined


def _padded(step: Step, pads: _Pads, mode: str, constant: Argument) -> Tensor:
    data, order = step.tensor(0), kept_order(step.tensor(0))
    out = step.new_output(order=order)
    for axis, (before, after) in enumerate(pads):
        data = data.sliced(axis, greater(-before, 0), _kept_length(data.shape[axis], before, after))
    if data.shape == out.shape:
        return data
    if out.size:
        pad_into(step, out, data, order, [greater(before, 0) for before, _ in pads], mode, constant)
        step.note_launch(Dispensable())
    return out


def pad_into(
    step: Step,
    out: Tensor,
    data: Tensor,
    order: Sequence[int],
    befores: Sequence[int],
    mode: str,
    constant: Argument,
) -> None:
    """`out` is dense with its axes in `order`."""
    found = list(map(_Axis, out.shape, befores, data.shape, data.strides))
    axes = _collapse([found[axis] for axis in order], mode)
    rank = max_rank(axes)
    packed = [(divisor(axis.padded), *axis[1:]) for axis in reversed(axes)]
    # A reflection's period is twice its axis.
    index = index_for(max(2 * most(out.size), most(data.extent[1]) // data.dtype.itemsize))
    step.launch_threads(
        instance("shape/pad.cu", "pad", bits_of(data.dtype), THREADS, index, rank),
        vector_count(out),
        write(out.permuted(order)),
        read(data),
        out.size,
        (_MODES.index(mode), len(axes), *packed, *packed[:1] * (rank - len(axes))),
        constant,
        only_moves=True,
    )


def pads_of(call: Call) -> list[tuple[Size, Size]]:
    rank, named = len(call.shape(0)), call.integers("axes", 3)
    axes = call.axes(range(rank) if named is None else named, rank)
    amounts = call.sizes(1) if call.has(1) else list(call.attributes["pads"])
    call.require(len(amounts) == 2 * len(axes), f"{len(amounts)} pads do not fit {len(axes)} axes")
    given = {axis: (amounts[i], amounts[len(axes) + i]) for i, axis in enumerate(axes)}
    return [given.get(axis, (0, 0)) for axis in range(rank)]


def _pad_shape(call: Call) -> list[Shape]:
    shape, pads, mode = call.shape(0), pads_of(call), call.attributes["mode"]
    call.require(mode in _MODES, f"mode {mode!r} is not one of {', '.join(_MODES)}")
    padded = tuple(size + before + after for size, (before, after) in zip(shape, pads, strict=True))
    for size in padded:
        call.require(size >= 0, f"pads {pads} remove more than shape {shape} has")
    return [padded]


def _fixed_pads(call: Call, padded: Shape) -> _Pads:
    """The pads as integers, once it is sure that they have something to repeat."""
    pads = [(plain(cast(int, before)), plain(cast(int, after))) for before, after in pads_of(call)]
    shape, mode = call.shape(0), call.attributes["mode"]
    has_source = all(
        _kept_length(plain(cast(int, size)), *pair) for size, pair in zip(shape, pads, strict=True)
    )
    call.require(
        has_source or mode == "constant" or 0 in padded,
        f"mode {mode!r} has nothing to repeat when shape {shape} gets pads {pads}",
    )
    return pads


def default_constant(call: Call) -> Array:
    if "value" not in call.attributes:
        return np.zeros((), call.dtype(0))
    with np.errstate(over="ignore"):
        return np.array(call.attributes["value"]).astype(call.dtype(0))


def _lower_pad(step: Step) -> list[Tensor]:
    default = default_constant(step).view(bits_of(step.dtype(0))).flat[0]
    constant = scalar_input(step, 2, "constant_value", default)
    return [_padded(step, _fixed_pads(step, step.output_shapes[0]), step.attributes["mode"], constant)]


def _fold_pad(call: Call, shape: Shape) -> Array:
    data, mode, pads = call.symbolic_data(0), call.attributes["mode"], _fixed_pads(call, shape)
    constant = call.symbolic_data(2) if is_given(call, 2, "constant_value") else default_constant(call)
    out = np.empty(tuple(map(operator.index, shape)), np.result_type(data, constant))
    out[...] = constant.reshape(())
    data = data[np.ix_(*(_kept(size, *pair) for size, pair in zip(data.shape, pads, strict=True)))]
    if not data.size or not out.size:
        return out
    widths = [(max(before, 0), max(after, 0)) for before, after in pads]
    if mode != "constant" and widths:
        return np.asarray(np.pad(data, widths, mode))
    out[tuple(slice(at, at + size) for (at, _), size in zip(widths, data.shape, strict=True))] = data
    return out


def _window_shape(call: Call) -> list[Shape]:
    shape, window = list(call.shape(0)), call.sizes(1)
    axes = call.axes(call.attributes.get("axes", range(len(shape))), len(shape))
    call.require(len(window) == len(axes), f"shape {window} does not fit {len(axes)} axes")
    for axis, size in zip(axes, window, strict=True):
        call.require(size >= 0, f"shape {window} has a negative size")
        shape[axis] = size
    return [tuple(shape)]


def _lower_center_crop_pad(step: Step) -> list[Tensor]:
    pads = []
    for size, wanted in zip(step.tensor(0).shape, step.output_shapes[0], strict=True):
        before = (wanted - size) // 2 if wanted > size else -((size - wanted) // 2)
        pads.append((before, wanted - size - before))
    return [_padded(step, pads, "constant", (0, bits_of(step.dtype(0)).type(0)))]


_padding = functools.partial(view_op, traits=Traits(moves=True, keeps_layout=(0,)))

OPS = [
    _padding("CenterCropPad", 18, _window_shape, _lower_center_crop_pad, host_inputs=(1,)),
    _padding(
        "Pad",
        2,
        _pad_shape,
        _lower_pad,
        fold=_fold_pad,
        dtypes=(STORABLE, INDICES) * 2,
        host_inputs=(1, 3),
        takes_runtime_sizes=True,
    ),
]
