"""Resize and Upsample, as launches of kernels/vision/resize.cu. docs/resize.md has the rules for values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import cast

import numpy as np

from ep_cuda.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT32, INT64, NUMBERS, Array, DType
from ep_cuda.core.runtime_sizes import most
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, update, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.launching import (
    THREADS,
    VECTOR_BYTES,
    bits_of,
    ceil_div,
    divisor,
    index_type,
    instance,
    is_aligned,
    vector_length,
)
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import Traits
from ep_cuda.registry.elementwise.launches import dense
from ep_cuda.registry.gemm.capacity import Paddable, at_capacity, leading_axis
from ep_cuda.registry.shape.channels_last import kept_order, new_output_if
from ep_cuda.registry.vision.channel_runs import busy_threads
from ep_cuda.registry.vision.resize_filters import (
    Filter,
    extrapolation_value,
    filter_radius,
    interpolation_filter,
    nearest_indices,
)
from ep_cuda.registry.vision.resize_geometry import Axis, changed_axes, mode, resized_shape

# The host builds tables as long as each resized axis.
_LONGEST_AXIS = 2**31
# Stands in for the rows' filter where only one axis is interpolated: each row is a plane of its own.
_SINGLE_ROW = Filter(
    Axis(index=0, source_length=1, length=1, scale=Fraction(1), origin=Fraction(0), step=Fraction(1)),
    first=np.zeros(1, INT64),
    weights=np.ones((1, 1)),
)
# Small blocks waste less of a multiprocessor when a thread needs many registers.
_STRIP_THREADS = 128
# A strip rereads the source rows that it shares with the one above. At this height that costs little.
_TALLEST_STRIP = 16
# What a thread of resize_planes may spend on its window, and again on its weights: 32 registers.
_WINDOW_BYTES = 128
_MOST_AXIS_OUTPUTS = 8
_TABLE_DTYPES = {"i32": INT32, "i64": INT64}


def _sum_dtype(call: Call) -> DType:
    """float32 holds 16-bit integers, but leaves too few bits below them to round a sum correctly."""
    dtype = call.dtype(0)
    return FLOAT32 if dtype.itemsize <= (4 if dtype in FLOATS else 1) else FLOAT64


def _plane_taps(call: Call) -> int:
    """The most taps that resize_planes takes. Four cover linear antialiasing down to a scale of 0.5."""
    return 4 if mode(call) == "cubic" or call.attributes.get("antialias") else 2


def _table(step: Step, values: Array, dtype: DType) -> Tensor:
    return Tensor.constant(f"table of {step.label}", values.astype(dtype))


def _weights(step: Step, filter: Filter, taps: int) -> Tensor:
    return _table(step, np.pad(filter.weights, ((0, taps - filter.taps), (0, 0))), _sum_dtype(step))


def _filter_argument(step: Step, filter: Filter, weights: Tensor, index: str) -> Argument:
    first = _table(step, filter.first, _TABLE_DTYPES[index])
    return read(first), read(weights), divisor(filter.axis.length), filter.axis.source_length


def _inner(tensor: Tensor, axis: Axis) -> int:
    return math.prod(tensor.shape[axis.index + 1 :])


def _pitch(tensor: Tensor, axis: Axis) -> int | None:
    """How far apart its pixels lie, if it is dense, or a slice of whole vectors out of each of them."""
    inner, length = _inner(tensor, axis), vector_length(tensor.dtype)
    if tensor.is_dense:
        return inner
    rows = tensor.reshaped((tensor.size // inner, inner))
    if not (rows and rows.strides[1] == 1 and rows.strides[0] > 0 and is_aligned(rows)):
        return None
    return None if inner % length or rows.strides[0] % length else rows.strides[0]


def _strips(
    step: Step, out: Tensor, source: Tensor, axis: Axis, columns: int, is_packed: bool, unit: int = 1
) -> tuple[int, Argument]:
    """The number of blocks, and a Strips whose threads take `columns` each of the rows along `axis`.

    A column is `unit` elements.
    """
    pitch, source_pitch = (cast(int, _pitch(tensor, axis)) // unit for tensor in (out, source))
    inner = _inner(out, axis) // unit
    rows, row_length = math.prod(out.shape[: axis.index]), axis.length * inner
    across = ceil_div(row_length, columns)
    height = min(max(rows * across // busy_threads(step), 1), _TALLEST_STRIP)
    tasks = ceil_div(rows, height) * across
    is_shrinking = abs(axis.step) >= 1.5
    spacing = across if not is_packed and (row_length % columns or is_shrinking) else 1
    lengths = (row_length, axis.source_length * source_pitch)
    pitches = (pitch, source_pitch, axis.length * pitch)
    strips = (tasks, rows, height, divisor(across), divisor(inner), *lengths, spacing, *pitches)
    return ceil_div(tasks, _STRIP_THREADS), strips


def _pick_nearest(step: Step, out: Tensor, source: Tensor, axes: Sequence[Axis]) -> None:
    last, index = axes[-1], index_type(out, source)
    step.reserve_table(math.prod(out.shape[axes[0].index : last.index]) + last.length)
    picks = {axis.index: nearest_indices(step, axis) for axis in axes}
    spanned = range(axes[0].index, last.index)
    rows = np.zeros(1, INT64)
    for axis in spanned:
        size = source.shape[axis]
        rows = np.add.outer(rows * size, picks[axis] if axis in picks else np.arange(size)).ravel()
    pixel_bytes = _inner(out, last) * out.dtype.itemsize
    is_packed = pixel_bytes % VECTOR_BYTES == 0 and is_aligned(source)
    word = VECTOR_BYTES if is_packed else out.dtype.itemsize
    blocks, strips = _strips(
        step, out, source, last, VECTOR_BYTES // word, is_packed, word // out.dtype.itemsize
    )
    step.launch(
        instance("vision/resize.cu", "resize_nearest", word, _STRIP_THREADS, index),
        blocks,
        _STRIP_THREADS,
        write(out),
        read(source),
        strips,
        read(_table(step, rows, _TABLE_DTYPES[index])),
        divisor(rows.size),
        math.prod(source.shape[axis] for axis in spanned),
        read(_table(step, picks[last.index], _TABLE_DTYPES[index])),
        only_moves=True,
    )


def _interpolate_planes(step: Step, out: Tensor, source: Tensor, down: Filter, across: Filter) -> None:
    taps, sums = _plane_taps(step), _sum_dtype(step)
    weights = [_weights(step, filter, taps) for filter in (down, across)]
    index, inner = index_type(out, source, *weights), _inner(out, across.axis)
    columns = min(vector_length(out.dtype), _WINDOW_BYTES // (taps * sums.itemsize))
    is_packed = inner % columns == 0 and is_aligned(source)
    blocks, strips = _strips(step, out, source, across.axis, columns, is_packed)
    parameters = out.dtype, source.dtype, sums, taps, columns, int(is_packed), _STRIP_THREADS, index
    step.launch(
        instance("vision/resize.cu", "resize_planes", *parameters),
        blocks,
        _STRIP_THREADS,
        write(out),
        read(source),
        strips,
        _filter_argument(step, down, weights[0], index),
        _filter_argument(step, across, weights[1], index),
        math.prod(source.shape[: across.axis.index]),
    )


def _interpolate_axis(step: Step, out: Tensor, source: Tensor, filter: Filter) -> None:
    weights, dtypes = _weights(step, filter, filter.taps), (out.dtype, source.dtype)
    outputs = min(max(map(vector_length, dtypes)), _MOST_AXIS_OUTPUTS)
    index, inner = index_type(out, source, weights), _inner(out, filter.axis)
    step.launch_threads(
        instance("vision/resize.cu", "resize_axis", *dtypes, _sum_dtype(step), outputs, THREADS, index),
        ceil_div(out.size, outputs),
        write(out),
        read(source),
        out.size,
        divisor(inner),
        _filter_argument(step, filter, weights, index),
        filter.taps,
        int(inner % outputs == 0 and is_aligned(source)),
    )


def _extrapolate(step: Step, out: Tensor, axis: Axis) -> None:
    inner, inside = _inner(out, axis), axis.inside()
    outside = (axis.length - len(inside)) * inner
    count = math.prod(out.shape[: axis.index]) * outside
    step.launch_threads(
        instance("vision/resize.cu", "resize_extrapolate", bits_of(out.dtype), THREADS, index_type(out)),
        count,
        update(out),
        count,
        divisor(outside),
        inside.start * inner,
        len(inside) * inner,
        int(extrapolation_value(step).view(bits_of(out.dtype))),
    )


def _plane_count(step: Step, shape: Sequence[int], filters: list[Filter]) -> int:
    """How many of the last filters resize_planes can apply in one launch."""
    most = _plane_taps(step)
    if filters[-1].taps > most:
        return 0
    if len(filters) == 1 or filters[-2].taps > most:
        return 1
    between = shape[filters[-2].axis.index + 1 : filters[-1].axis.index]
    return 2 if math.prod(between) == 1 else 1


def _filters(step: Step, shape: Sequence[int], axes: list[Axis]) -> tuple[list[Filter], list[Filter]]:
    """Those that take a pass each, and those of the final planes."""
    step.reserve_table(sum(2 * filter_radius(step, axis) * axis.length for axis in axes))
    filters = [interpolation_filter(step, axis) for axis in axes]
    cut = len(filters) - _plane_count(step, shape, filters)
    return filters[:cut], filters[cut:]


def _interpolate(step: Step, out: Tensor, source: Tensor, passes: list[Filter], planes: list[Filter]) -> None:
    """The passes go through scratch that is never rounded."""
    # Shrinking first keeps the scratch small. Among near equals the outer axis leads, for its wide loads.
    passes.sort(key=lambda filter: round(math.log2(filter.axis.length / filter.axis.source_length)))
    for filter in passes:
        axis, shape = filter.axis, source.shape
        shape = (*shape[: axis.index], axis.length, *shape[axis.index + 1 :])
        is_last = filter is passes[-1] and not planes
        target = out if is_last else step.new_scratch(_sum_dtype(step), shape)
        _interpolate_axis(step, target, source, filter)
        source = target
    if planes:
        _interpolate_planes(step, out, source, *[_SINGLE_ROW, *planes][-2:])


def _lower(step: Step) -> list[Tensor]:
    """All else here sees the axes in the order in which they lie in memory."""
    source, shape = step.tensor(0), step.output_shapes[0]
    if 0 in shape:
        return [step.new_output()]
    order = kept_order(source)
    axes = [replace(axis, index=order.index(axis.index)) for axis in changed_axes(step)]
    if not axes:
        return [source]
    step.require(
        all(axis.length <= _LONGEST_AXIS for axis in axes), f"an output of shape {shape} is too large"
    )
    axes.sort(key=lambda axis: axis.index)
    is_nearest = mode(step) == "nearest"
    passes, planes = ([], []) if is_nearest else _filters(step, [shape[axis] for axis in order], axes)
    takes_slices = not (passes or any(axis.is_cropped for axis in axes))

    source = source.permuted(order)
    source = source if takes_slices and _pitch(source, axes[-1]) else dense(step, source)

    def can_write(out: Tensor) -> bool:
        out = out.permuted(order)
        is_slice = takes_slices and is_aligned(source) and _pitch(out, axes[-1]) is not None
        return is_aligned(out) and (out.is_dense or is_slice)

    result = new_output_if(step, order, can_write)
    out = result.permuted(order)
    if is_nearest:
        _pick_nearest(step, out, source, axes)
    else:
        _interpolate(step, out, source, passes, planes)
    for axis in axes:
        if axis.is_cropped:
            _extrapolate(step, out, axis)
    return [result]


def _unchanged_batch(step: Step) -> list[Paddable]:
    source = step.tensor(0)
    padded = replace(
        step, inputs=[Tensor.allocate("", source.dtype, list(map(most, source.shape))), *step.inputs[1:]]
    )
    is_kept = step.output_shapes[0][:1] == source.shape[:1] and all(
        axis.index for axis in changed_axes(padded)
    )
    return leading_axis(step) if is_kept else []


_ELEMENTS = NUMBERS | {BOOL}
_ROI, _SCALES, _SIZES = frozenset({FLOAT16, FLOAT32, FLOAT64}), frozenset({FLOAT32}), frozenset({INT64})

_RESIZE = Op(
    name="Resize",
    since=10,
    # Opset 10 has its scales where later ones have the roi.
    dtypes=(_ELEMENTS, _ROI, _SCALES, _SIZES),
    traits=Traits(half_safe=True, sized_by=(0,), keeps_layout=(0,)),
    shape=resized_shape,
    lower=_lower,
    reads=Layout.STRIDED,
    writes=Layout.STRIDED,
    host_inputs=(1, 2, 3),
    alias=((0, 0),),
)

_RESIZE = at_capacity(_RESIZE, _unchanged_batch)

# Opset 10 renamed Upsample to Resize.
OPS = [_RESIZE, replace(_RESIZE, name="Upsample", since=7, dtypes=(_ELEMENTS, _SCALES), host_inputs=(1,))]
