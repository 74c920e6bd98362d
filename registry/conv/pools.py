"""Pools over sliding windows, for any number of spatial axes."""

import math
from collections.abc import Sequence

import numpy as np

from ep_cuda.core.dtypes import FLOATS, INT64, UINT8, DType, ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument, read, update, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.launching import (
    INT128,
    THREADS,
    ceil_div,
    cuda_type,
    divisor,
    instance,
    next_power_of_two,
    vector_length,
)
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import Traits
from ep_cuda.registry.conv.windows import (
    Window,
    at_least_2d,
    concrete_windows,
    reach,
    window_index,
    windows,
    windows_argument,
)
from ep_cuda.registry.elementwise.launches import dense
from ep_cuda.registry.gemm.capacity import at_capacity, leading_axis
from ep_cuda.registry.shape.channels_last import channels_last, new_output_if, pixel_rows
from ep_cuda.registry.vision.channel_runs import busy_threads

_PLANES_PER_THREAD = 4
_WARP = 32
_NULL = 0
# Smaller windows are never shared among threads.
_LARGE_WINDOW = 32
_TAPS_PER_LANE = 8
# Walking more in one thread takes longer than a copy to planes, whose windows can be shared.
_MOST_SERIAL_TAPS = 256
# From this stride on, neighbouring windows start in different 32-byte sectors.
_UNCOALESCED_STRIDE = 8
# By the size of an element, the first architecture that compares pairs: with max.s16x2, or max.f16x2.
_FIRST_WITH_PAIRED_MAX = {1: 90, 2: 80}


def _pool_shape(call: Call) -> list[Shape]:
    shape, p, order = call.shape(0), call.attributes.get("p", 1), call.attributes.get("storage_order", 0)
    call.require(0 < p < 2**31, f"p is {p}, but must be positive and below 2**31")
    call.require(order in (0, 1), f"storage_order is {order}, but must be 0 or 1")
    axes = windows(call, shape[2:], call.attributes["kernel_shape"])
    return [(*shape[:2], *(axis.output for axis in axes))] * call.output_count


def _kernel(call: Call, template: str, index: str, *parameters: int) -> Kernel:
    pool = "MaxPoolWithIndices" if call.wants(1) else call.op_type  # an entry's own name
    rank = max(len(call.attributes["kernel_shape"]), 2)
    return instance("conv/pool.cu", template, pool, call.dtype(0), rank, *parameters, index)


def _pool_argument(step: Step, outputs: Sequence[Argument]) -> Argument:
    options = {"AveragePool": ["count_include_pad"], "LpPool": ["p"]}.get(step.op_type, [])
    options += ["storage_order"] * step.wants(1)
    return *outputs, *(step.attributes[name] for name in options)


def _lanes(step: Step, axes: Sequence[Window[int]], count: int) -> int:
    """How many threads share each of `count` windows."""
    taps, row = math.prod(map(reach, axes)), axes[-1]
    is_coalesced = row.output > 1 and row.stride < _UNCOALESCED_STRIDE
    if taps < _LARGE_WINDOW or (is_coalesced and count // _PLANES_PER_THREAD >= busy_threads(step)):
        return 1
    return min(next_power_of_two(taps // _TAPS_PER_LANE), THREADS)


def _axes(step: Step) -> list[Window[int]]:
    return at_least_2d(concrete_windows(step, step.tensor(0).shape[2:], step.attributes["kernel_shape"]))


def _lower_pool(step: Step) -> list[Tensor | None]:
    source, count = step.tensor(0), math.prod(step.output_shapes[0])
    if count and source.size and not step.wants(1) and not source.is_dense:
        pixels, axes = pixel_rows(source), _axes(step)
        is_parallel = count // vector_length(source.dtype) >= busy_threads(step)
        if pixels and (is_parallel or math.prod(map(reach, axes)) <= _MOST_SERIAL_TAPS):
            return [_pool_channels_last(step, pixels, axes), None]
    first = new_output_if(step, range(len(source.shape)), lambda out: out.is_dense)
    outputs = [first, step.new_output(1)] if step.wants(1) else [first]
    if count:
        _pool_planes(step, dense(step, source), outputs)
    return [*outputs, None]


def _pool_channels_last(step: Step, pixels: Tensor, axes: Sequence[Window[int]]) -> Tensor:
    out = new_output_if(step, channels_last(len(step.output_shapes[0])), pixel_rows)
    rows = pixel_rows(out)
    assert rows is not None
    index = window_index(step, axes, rows, pixels)
    kernel = _kernel(step, "pool_channels_last", index, THREADS)
    first = _FIRST_WITH_PAIRED_MAX.get(out.dtype.itemsize, math.inf)
    is_paired = step.op_type == "MaxPool" and step.target.architecture >= first
    if is_paired and (source := _in_words(pixels)) and (target := _in_words(rows)):
        pool = "MaxPoolOfBytes" if out.dtype.itemsize == 1 else f"PairsOf<{cuda_type(out.dtype)}>::MaxPool"
        pixels, rows, parameters = source, target, (source.dtype, len(axes), THREADS, index)
        kernel = instance("conv/pool.cu", "pool_channels_last", pool, *parameters)
    channels = rows.shape[1]
    vectors = ceil_div(channels, vector_length(rows.dtype))
    tasks = rows.shape[0] * vectors
    step.launch_threads(
        kernel,
        tasks,
        _pool_argument(step, [write(rows)]),
        read(pixels),
        windows_argument(axes),
        pixels.strides[0],
        rows.strides[0],
        channels,
        divisor(vectors),
        tasks,
    )
    return out


def _in_words(rows: Tensor) -> Tensor | None:
    """Rows of narrow elements, several to a word, which is signed only for int8."""
    count, length, pitch, n = *rows.shape, rows.strides[0], 4 // rows.dtype.itemsize
    if length % n or pitch % n or rows.offset % n or rows.buffer.contents is not None:
        return None
    dtype = np.dtype(np.int32 if rows.dtype.kind == "i" else np.uint32)
    return Tensor(rows.buffer, dtype, (count, length // n), (pitch // n, 1), rows.offset // n)


def _pool_planes(step: Step, source: Tensor, outputs: Sequence[Tensor]) -> None:
    step.require(source.size > 0, f"an input of shape {source.shape} has nothing to pool")
    axes, count = _axes(step), outputs[0].size
    index, lanes = window_index(step, axes, source, outputs[0]), _lanes(step, axes, count)
    plane_count = math.prod(source.shape[:2])
    pool = _pool_argument(step, [*map(write, outputs)])
    geometry = windows_argument(axes), (plane_count, source.size // plane_count, count // plane_count)
    if lanes == 1:
        tasks = ceil_div(plane_count, _PLANES_PER_THREAD) * (count // plane_count)
        kernel = _kernel(step, "pool_by_thread", index, THREADS, _PLANES_PER_THREAD)
        step.launch_threads(kernel, tasks, pool, read(source), *geometry, tasks)
        return

    taps = math.prod(map(reach, axes))
    pieces = max(min(busy_threads(step) // (count * lanes), taps // (2 * lanes * _TAPS_PER_LANE)), 1)
    # Room for the widest total, which is a double with its offset.
    partials = step.new_scratch(INT128, (count, pieces)) if pieces > 1 else None
    step.launch_threads(
        _kernel(step, "pool_by_group", index, THREADS),
        count * pieces * lanes,
        _pool_argument(step, [_NULL] * len(outputs)) if partials else pool,
        read(source),
        *geometry,
        count * pieces,
        taps,
        lanes.bit_length() - 1,
        divisor(pieces),
        update(partials) if partials else _NULL,
    )
    if partials:
        kernel = _kernel(step, "pool_partials", index)
        step.launch(kernel, count, _WARP, pool, read(partials), *geometry, pieces)


def _pool(name: str, since: int, dtypes: frozenset[DType], traits: Traits) -> Op:
    op = Op(
        name=name,
        since=since,
        dtypes=(dtypes,),
        result=lambda call: [ValueType(call.dtype(0)), ValueType(INT64)],
        traits=traits,
        shape=_pool_shape,
        lower=_lower_pool,
        reads=Layout.STRIDED,
        writes=Layout.STRIDED,
    )
    return at_capacity(op, leading_axis)


OPS = [
    _pool("MaxPool", 1, FLOATS | {np.dtype(np.int8), UINT8}, Traits(moves=True, keeps_layout=(0,))),
    _pool("AveragePool", 7, FLOATS, Traits(half_safe=True, keeps_layout=(0,))),
    _pool("LpPool", 2, FLOATS, Traits(grows=True, keeps_layout=(0,))),
]
