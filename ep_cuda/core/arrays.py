"""Copies of large host arrays."""

import numpy as np

from ep_cuda.core.dtypes import Array

# NumPy fills a copy row by row, and for a transposed source each element then costs a cache line.
_STRIPE = 16
_SHORTEST_SLOW_STRIDE = 1024


def flattened(array: Array) -> Array:
    """The elements in row-major order, copied only if they lie otherwise."""
    if array.ndim == 1 and array.flags.c_contiguous:
        return array
    if array.ndim < 2 or abs(array.strides[-1]) < _SHORTEST_SLOW_STRIDE or array.flags.c_contiguous:
        return np.ravel(array)
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[-1], _STRIPE):
        copy[..., start : start + _STRIPE] = array[..., start : start + _STRIPE]
    return copy.reshape(-1)
