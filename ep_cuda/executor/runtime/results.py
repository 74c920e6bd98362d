"""Turns a segment's results into values that the receiver owns."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ep_cuda.core.dtypes import Array
from ep_cuda.core.runtime_sizes import Positions, RuntimeSize, at
from ep_cuda.core.tensor import HostObject, Tensor, TensorSequence, Value, dense_strides
from ep_cuda.device.arrays import ArrayLayout, DeviceArray
from ep_cuda.executor.program.run import Run
from ep_cuda.executor.program.segments import Segment
from ep_cuda.memory.places import Place, Slot

Reader = Callable[[Run], Any]


def readers(segment: Segment, staged: Mapping[Tensor, Array]) -> list[Reader]:
    """`staged` says where each download lands. The readers do not keep the segment alive."""
    return [_reader(value, segment, staged) for value in segment.results]


def _reader(value: Value, segment: Segment, staged: Mapping[Tensor, Array]) -> Reader:
    # Not nested: a closure that calls itself is a cycle, and would keep graphs and pinned memory alive.
    if value is None:
        return lambda run: None
    if isinstance(value, HostObject):
        return lambda run: run.values[value.host_index]
    if isinstance(value, TensorSequence):
        items = [_reader(item, segment, staged) for item in value.items]
        return lambda run: [item(run) for item in items]
    if value in segment.left_on_device:
        return _on_device(value, segment.memory.places[value.buffer], segment.left_on_device[value])
    if RuntimeSize in map(type, value.shape):
        return _of_runtime_shape(value, staged.get(value, np.empty(0, value.dtype)))
    if not value.size:
        return lambda run: np.empty(value.shape, value.dtype)
    if (index := value.buffer.host_index) is not None:
        part = slice(value.offset, value.offset + value.size)
        return lambda run: run.values[index].reshape(-1)[part].reshape(value.shape).copy()
    known = value.data
    if known is not None and segment.pause is not None:
        return lambda run: known  # a weight is read-only, so the CPU provider can borrow it
    source = staged[value] if known is None else known
    return lambda run: source.copy()


def _of_runtime_shape(tensor: Tensor, flat: Array) -> Reader:
    shape_in = _shape_reader(tensor.shape)
    return lambda run: np.ndarray(shape_in(run), flat.dtype, flat.view(np.uint8)).copy()


def _on_device(tensor: Tensor, place: Place, room: tuple[int, int] | None) -> Reader:
    (slot, index), shape = place, tensor.shape
    layout = ArrayLayout(tensor.dtype, tensor.strides, tensor.offset, tensor.buffer.nbytes, room)
    if RuntimeSize not in map(type, shape):
        if slot is Slot.RESULTS:
            return lambda run: DeviceArray(run.results[index], layout, shape)
        return lambda run: DeviceArray(run.values[index]._storage, layout, shape)
    shape_in = _shape_reader(shape)
    if room:
        return lambda run: DeviceArray(run.values[index]._storage, layout, shape_in(run))

    def read(run: Run) -> DeviceArray:
        found = shape_in(run)
        # The rest of the memory holds stale bytes, which an export must not reach.
        own = ArrayLayout(layout.dtype, dense_strides(found), 0, math.prod(found) * layout.dtype.itemsize)
        storage = run.results[index] if slot is Slot.RESULTS else run.values[index]._storage
        return DeviceArray(storage, own, found)

    return read


@functools.lru_cache(maxsize=8)  # a model's KV caches are mostly alike
def _shape_reader(shape: tuple[int, ...]) -> Callable[[Run], tuple[int, ...]]:
    shape_at = functools.lru_cache(maxsize=1)(lambda positions: tuple([at(n, positions) for n in shape]))
    return lambda run: shape_at(run.positions)


def stand_in(value: Value, element: int, positions: Positions) -> Any:
    """A host value of the same shape, for planning without running."""
    if isinstance(value, TensorSequence):
        return [stand_in(item, element, positions) for item in value.items]
    return (
        np.broadcast_to(np.full((), element, value.dtype), [at(n, positions) for n in value.shape])
        if isinstance(value, Tensor)
        else value
    )
