"""Pools over sliding windows, for any number of spatial axes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ep_cuda.core.dtypes import FLOATS, INT64, DType, ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument, read, update, write
from ep_cuda.registry.call import Call
from ep_cuda.registry.channel_runs import busy_threads
from ep_cuda.registry.launching import INT128, THREADS, ceil_div, divisor, instance, next_power_of_two
from ep_cuda.registry.op import Op
from ep_cuda.registry.step import Step
from ep_cuda.registry.window_arguments import (
    kernel_rank,
    padded_to_kernel_rank,
    reach,
    window_index,
    windows_argument,
)
from ep_cuda.registry.windows import Window, concrete_windows, windows

_PLANES_PER_THREAD = 4
_WARP = 32
_NULL = 0
# Smaller windows are never shared among threads.
_LARGE_WINDOW = 32
_TAPS_PER_LANE = 8
# From this stride on, neighbouring windows start in different 32-byte sectors.
_UNCOALESCED_STRIDE = 8


def _pool_shape(call: Call) -> list[Shape]:
    shape, p, order = call.shape(0), call.attributes.get("p", 1), call.attributes.get("storage_order", 0)
    call.require(0 < p < 2**31, f"p is {p}, but must be positive and below 2**31")
    call.require(order in (0, 1), f"storage_order is {order}, but must be 0 or 1")
    axes = windows(call, shape[2:], call.attributes["kernel_shape"])
    return [(*shape[:2], *(axis.output for axis in axes))] * call.output_count


def _kernel(call: Call, template: str, index: str, *parameters: int) -> Kernel:
    pool = "MaxPoolWithIndices" if call.wants(1) else call.op_type  # an entry's own name
    rank = kernel_rank(len(call.attributes["kernel_shape"]))
    return instance("pool.cu", template, pool, call.dtype(0), rank, *parameters, index)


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


def _lower_pool(step: Step) -> list[Tensor | None]:
    source = step.tensor(0)
    outputs = [step.new_output(output) for output in range(1 + step.wants(1))]
    count = outputs[0].size
    if not count:
        return [*outputs, None]
    step.require(source.size > 0, f"an input of shape {source.shape} has nothing to pool")
    axes = padded_to_kernel_rank(concrete_windows(step, source.shape[2:], step.attributes["kernel_shape"]))
    index, lanes = window_index(step, axes, source, outputs[0]), _lanes(step, axes, count)
    plane_count = math.prod(source.shape[:2])
    pool = _pool_argument(step, [*map(write, outputs)])
    geometry = windows_argument(axes), (plane_count, source.size // plane_count, count // plane_count)
    if lanes == 1:
        tasks = ceil_div(plane_count, _PLANES_PER_THREAD) * (count // plane_count)
        kernel = _kernel(step, "pool_by_thread", index, THREADS, _PLANES_PER_THREAD)
        step.launch(kernel, ceil_div(tasks, THREADS), THREADS, pool, read(source), *geometry, tasks)
        return [*outputs, None]

    taps = math.prod(map(reach, axes))
    pieces = max(min(busy_threads(step) // (count * lanes), taps // (2 * lanes * _TAPS_PER_LANE)), 1)
    # Room for the widest total, which is a double with its offset.
    partials = step.new_scratch(INT128, (count, pieces)) if pieces > 1 else None
    step.launch(
        _kernel(step, "pool_by_group", index, THREADS),
        ceil_div(count * pieces * lanes, THREADS),
        THREADS,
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
        step.launch(
            _kernel(step, "pool_partials", index), count, _WARP, pool, read(partials), *geometry, pieces
        )
    return [*outputs, None]


def _anticipate(call: Call) -> Iterator[Kernel]:
    taps = math.prod(call.attributes["kernel_shape"])
    yield _kernel(call, "pool_by_thread", "i32", THREADS, _PLANES_PER_THREAD)
    if taps >= _LARGE_WINDOW:
        yield _kernel(call, "pool_by_group", "i32", THREADS)
    if taps >= 4 * THREADS * _TAPS_PER_LANE:
        yield _kernel(call, "pool_partials", "i32")


def _pool(name: str, since: int, dtypes: frozenset[DType]) -> Op:
    return Op(
        name=name,
        since=since,
        dtypes=(dtypes,),
        result=lambda call: [ValueType(call.dtype(0)), ValueType(INT64)],
        shape=_pool_shape,
        lower=_lower_pool,
        anticipate=_anticipate,
    )


OPS = [
    _pool("MaxPool", 1, FLOATS | {np.dtype(np.int8), np.dtype(np.uint8)}),
    _pool("AveragePool", 7, FLOATS),
    _pool("LpPool", 2, FLOATS),
]
