"""A batch's caches on the device: making them, and moving prompts' rows into them."""

import math

import numpy as np

from ep_cuda.core.dtypes import Array, DType
from ep_cuda.core.tensor import dense_strides
from ep_cuda.device.arrays import ArrayLayout, DeviceArray, clear
from ep_cuda.device.interface import Stream
from ep_cuda.executor.runtime.lease import Lease
from ep_cuda.executor.runtime.recast import widened
from ep_cuda.generation.decoder import Cache

# A window's rows are moved back once in so many tokens.
_WINDOW_SLACK = 256


def new_cache(
    lease: Lease | None, cache: Cache, batch: int, length: int, capacity: int, half: DType | None
) -> DeviceArray | Array:
    """Zeros. A KV cache has `length` rows, and room to grow to `capacity`. Writing any waits.

    With `half`, it is held in that type.
    """
    shape = [batch, *cache.shape[1:]]
    whole, room, axis = shape.copy(), None, cache.axis
    if axis and cache.window:
        whole[axis] = shape[axis] = cache.window + _WINDOW_SLACK
    elif axis:
        shape[axis], whole[axis], room = length, capacity, (axis, capacity)
    if lease is None:
        return np.zeros(shape, cache.dtype)
    dtype = half or cache.dtype
    size, outer = dtype.itemsize, room[0] if room else 0
    layout = ArrayLayout(dtype, dense_strides(whole), 0, math.prod(whole) * size, room)
    storage = lease.arrays.take(layout.nbytes, lease.stream)
    storage.widened = widened if half else None
    used, pitch = (math.prod(sizes[outer:]) * size for sizes in (shape, whole))
    clear(lease.stream, storage.address, used, math.prod(shape[:outer]), pitch)
    return DeviceArray(storage, layout, tuple(shape))


def can_drop_rows(cache: Cache, length: int) -> bool:
    """Whether the last of so many tokens can be taken back. A window drops no row until it is full."""
    return cache.only_grows or bool(cache.window and cache.axis and length <= cache.window + _WINDOW_SLACK)


def truncated(array: DeviceArray | Array, axis: int, length: int) -> DeviceArray | Array:
    """A KV cache whose later rows have become its room."""
    if isinstance(array, np.ndarray):
        return array.take(range(length), axis)
    layout = array._layout._replace(room=array._layout.room or (axis, array.shape[axis]))
    return DeviceArray(array._live_storage(), layout, (*array.shape[:axis], length, *array.shape[axis + 1 :]))


def copy_row(
    stream: Stream,
    axis: int,
    count: int,
    target: tuple[DeviceArray, int, int],
    source: tuple[DeviceArray, int],
) -> None:
    """`count` places along `axis`, from the start of (array, row) to (array, row, place)."""

    def side(array: DeviceArray, row: int, place: int = 0) -> tuple[int, int]:
        layout, size = array._layout, array._layout.dtype.itemsize
        first = layout.offset + row * layout.strides[0] + place * layout.strides[axis]
        return array._live_storage().address + first * size, layout.strides[axis - 1] * size

    shape = source[0].shape
    nbytes = count * math.prod(shape[axis + 1 :]) * source[0]._layout.dtype.itemsize
    stream.copy_rows(side(*target), side(*source), nbytes, math.prod(shape[1:axis]))
