"""Copies of large host arrays."""

from collections.abc import Iterator

import numpy as np

from ep_cuda.core.dtypes import Array
from ep_cuda.core.mapped import release_pages

PIECE_BYTES = 32 << 20
# NumPy fills a copy row by row, and for a transposed source each element then costs a cache line.
_STRIPE = 16
_SHORTEST_SLOW_STRIDE = 1024


def flattened(array: Array) -> Array:
    """The elements in row-major order, copied only if they lie otherwise."""
    if array.flags.c_contiguous:
        return array if array.ndim == 1 else np.ravel(array)
    copy = np.empty(array.shape, array.dtype)
    _fill(copy, array)
    return copy.reshape(-1)


def pieces(array: Array) -> Iterator[Array]:
    """The bytes of the elements in row-major order, at most PIECE_BYTES at a time."""
    if array.flags.c_contiguous:
        whole = np.ravel(array).view(np.uint8)
        for start in range(0, whole.size, PIECE_BYTES):
            yield whole[start : start + PIECE_BYTES]
    elif rows := PIECE_BYTES // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield flattened(array[start : start + rows]).view(np.uint8)
    else:
        for row in array:
            yield from pieces(row)


def _fill(copy: Array, source: Array) -> None:
    """A few columns of a mapped weight lie on all of its pages, so those are given back on the way."""
    reaches = [(size - 1) * abs(stride) for size, stride in zip(source.shape, source.strides, strict=True)]
    if max(reaches) > PIECE_BYTES:
        axis = reaches.index(max(reaches))
        copy, source = np.moveaxis(copy, axis, 0), np.moveaxis(source, axis, 0)
        step = max(PIECE_BYTES // abs(source.strides[0]), 1)
        for start in range(0, len(source), step):
            _fill(*(np.moveaxis(each[start : start + step], 0, axis) for each in (copy, source)))
            release_pages(PIECE_BYTES)
    elif source.ndim < 2 or abs(source.strides[-1]) < _SHORTEST_SLOW_STRIDE:
        copy[...] = source
    else:
        for start in range(0, source.shape[-1], _STRIPE):
            copy[..., start : start + _STRIPE] = source[..., start : start + _STRIPE]
