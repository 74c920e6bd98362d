"""Where a stored analysis finds the elements of its arrays: in the model's constants, or in its own data."""

import bisect
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ep_cuda.core.arrays import pieces
from ep_cuda.core.dtypes import Array, DType
from ep_cuda.core.tensor import dense_strides
from ep_cuda.executor.analysis.stored_form import Unstorable

_ALIGNMENT = 64


class Place(NamedTuple):
    base: Array | None  # a constant of the model, or None for the entry's data
    offset: int
    strides: tuple[int, ...]


class StoredArrays:
    """Arrays that differ only in the order of their axes, or by broadcasting, share their bytes."""

    def __init__(self, constants: Iterable[Array], weights: Iterable[Array]) -> None:
        """The `weights` are stored as they are uploaded, even those that are views of the constants."""
        dense = (x for x in constants if x.size and x.flags.c_contiguous and x.dtype != object)
        self._constants = sorted(((byte_bounds(x), x) for x in dense), key=lambda found: found[0])
        self._copies: list[Array] = []
        # By the elements that it covers: where a copy starts, and its stride for each of the original's.
        self._places: dict[Hashable, tuple[int, dict[int, int]]] = {}
        self.nbytes = 0
        for weight in weights:
            if (
                not weight.flags.c_contiguous
                and weight.dtype != object
                and _elements(weight) not in self._places
            ):
                self._copy(weight, range(weight.ndim))

    def place(self, array: Array) -> Place:
        if not array.size:
            return Place(None, 0, (0,) * array.ndim)
        if _elements(array) not in self._places:
            low, high = byte_bounds(array)
            position = bisect.bisect_right(self._constants, low, key=lambda found: found[0][0])
            for (start, end), constant in self._constants[max(position - 1, 0) : position]:
                if high <= end:
                    return Place(constant, array.ctypes.data - start, array.strides)
            self._copy(array, sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))
        offset, moved = self._places[_elements(array)]
        # Along an axis of length 1 any stride will do, but 0 would pass for a broadcast.
        return Place(None, offset, tuple(moved.get(n, n and array.itemsize) for n in array.strides))

    def pieces(self) -> Iterator[Array]:
        for copy in self._copies:
            yield from pieces(copy)
            yield np.zeros(-copy.nbytes % _ALIGNMENT, np.uint8)

    def _copy(self, array: Array, order: Sequence[int]) -> None:
        ordered = array.transpose(order)
        axes = _axes(ordered)
        if len(dict(axes)) < len(axes):
            raise Unstorable("an array whose elements overlap")
        shape = [size for _, size in axes]
        # Without the axes that only repeat it.
        kept = [
            slice(None) if n and size > 1 else 0
            for n, size in zip(ordered.strides, ordered.shape, strict=True)
        ]
        copy = ordered[(*kept, ...)]
        strides = (stride * array.itemsize for stride in dense_strides(shape))
        self._places[_elements(array)] = self.nbytes, dict(zip(dict(axes), strides, strict=True))
        self._copies.append(copy)
        self.nbytes += copy.nbytes + -copy.nbytes % _ALIGNMENT


def array_at(base: Array, dtype: DType, shape: Sequence[int], offset: int, strides: Sequence[int]) -> Array:
    """NumPy checks that it lies within the base."""
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, base.reshape(-1).view(np.uint8), offset, strides)


def _axes(array: Array) -> list[tuple[int, int]]:
    """The stride and size of those along which it has different elements."""
    return [(n, size) for n, size in zip(array.strides, array.shape, strict=True) if n and size > 1]


def _elements(array: Array) -> Hashable:
    return array.ctypes.data, array.itemsize, tuple(sorted(_axes(array)))
