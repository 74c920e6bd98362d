"""How kernels/conv/stem.cu shares out a convolution, and lays out its filters and its shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, Array, DType
from ep_cuda.device.launch import Argument
from ep_cuda.registry.base.launching import ceil_div, divisor
from ep_cuda.registry.base.target import Target
from ep_cuda.registry.gemm.tiles import RESERVED_SHARED_BYTES

WARPS = 4
_STRIPS, _STRIP = 8, 16
_WORD, _STEP_WORDS, _QUAD = 4, 8, 4
_GROUP_SIZES = 64, 32, 16
# Copying a patch takes about as long as multiplying it by this many filters.
_FILTERS_FOR_A_COPY = 32
# Two blocks fit on an H100's multiprocessor, so one can multiply while the other waits.
_MOST_SHARED_BYTES = 112 * 1024
_BANK_BYTES = 128
_RESIDENT = 3  # blocks on a multiprocessor, by the kernel's registers


class Store(StrEnum):
    """How the sums reach the epilogue. Only blocks that store runs are persistent."""

    RUNS = "StemStore::RUNS"
    STAGED_FILTERS = "StemStore::STAGED_FILTERS"
    STAGED_PIXELS = "StemStore::STAGED_PIXELS"


class Tile(NamedTuple):
    """Output pixels, and the patch of the image that they cover."""

    height: int
    width: int
    patch_width: int
    patch_pixels: int
    second_copy: int
    patch_bytes: int

    def argument(self) -> Argument:
        log_strips_across = (self.width // _STRIP).bit_length() - 1
        return divisor(self.patch_width), self.patch_pixels, self.second_copy, log_strips_across


@dataclass(frozen=True)
class Stem:
    """All that is known at load. A convolution along one axis has a height of 1."""

    dtype: DType
    filters: int
    channels: int
    taps: tuple[int, int]
    strides: tuple[int, int]
    group_size: int  # the filters of a block

    @staticmethod
    def fitting(
        target: Target, dtype: DType, weights: Sequence[int], strides: Sequence[int]
    ) -> "Stem | None":
        filters, channels, *taps = weights
        (height, width), (down, across) = (1, *taps)[-2:], (1, *strides)[-2:]
        stems = (Stem(dtype, filters, channels, (height, width), (down, across), n) for n in _GROUP_SIZES)
        return min(
            (stem for stem in stems if stem.tiles(target)),
            key=lambda stem: stem.groups * (stem.group_size + _FILTERS_FOR_A_COPY),
            default=None,
        )

    @property
    def groups(self) -> int:
        return ceil_div(self.filters, self.group_size)

    def tiles(self, target: Target) -> list[Tile]:
        """Those that fit."""
        tiles = (self._tile(1 << log_across) for log_across in range(_STRIPS.bit_length()))
        room = min(target.shared_bytes, _MOST_SHARED_BYTES)
        return [tile for tile in tiles if self.shared_bytes(tile, Store.STAGED_FILTERS) <= room]

    def best_tile(self, target: Target, height: int, width: int) -> Tile:
        def cost(tile: Tile) -> tuple[int, int]:
            return ceil_div(height, tile.height) * ceil_div(width, tile.width), tile.patch_pixels

        return min(self.tiles(target), key=cost)

    def shared_bytes(self, tile: Tile, store: Store) -> int:
        columns = {Store.RUNS: 0, Store.STAGED_FILTERS: self.group_size, Store.STAGED_PIXELS: _STRIP}[store]
        staged_sums = WARPS * _STRIP * columns * FLOAT32.itemsize
        filters, table = self.steps * self.group_size, 2 * (self.steps + 1)
        return staged_sums + (filters + table) * _STEP_WORDS * _WORD + tile.patch_bytes

    def resident_blocks(self, target: Target, shared_bytes: int) -> int:
        """A multiple of the groups, so that each block keeps its filters."""
        fitting = (target.shared_bytes + RESERVED_SHARED_BYTES) // (shared_bytes + RESERVED_SHARED_BYTES)
        return max(min(fitting, _RESIDENT) * target.multiprocessors // self.groups, 1) * self.groups

    def packed(self, weights: Array) -> Array:
        """As the kernel's StemFilters says."""
        by_pixel = np.moveaxis(_padded(weights, 1, self._elements_in_pixel), 1, -1)
        rows = by_pixel.reshape(self.filters, self.taps[0], self._elements_in_row)
        by_filter = _padded(rows, 2, self._words_in_row * self._per_word).reshape(self.filters, -1)
        by_filter = _padded(by_filter, 1, self.steps * _STEP_WORDS * self._per_word)
        by_filter = _padded(by_filter, 0, self.groups * self.group_size)
        if self.dtype == FLOAT32:
            by_filter = _as_tf32(by_filter)
        chunks = by_filter.reshape(self.groups, self.group_size // 8, 8, self.steps, 2, -1)
        return np.ascontiguousarray(chunks.transpose(0, 3, 1, 4, 2, 5)).ravel()

    def filters_members(self) -> tuple[Argument, ...]:
        """Those of a StemFilters, after its pointer."""
        along_k = self._words, self._elements_in_row, divisor(self._words_in_row)
        return self.filters, divisor(self.groups), *along_k

    @property
    def _per_word(self) -> int:
        return _WORD // self.dtype.itemsize

    @property
    def _elements_in_pixel(self) -> int:
        return self.channels + (-self.channels % _WORD if self.dtype.itemsize == 1 else 0)

    @property
    def _elements_in_row(self) -> int:
        return self.taps[1] * self._elements_in_pixel

    @property
    def _words_in_row(self) -> int:
        """Whole quads if that takes no more steps: one whose lanes read two rows meets bank conflicts."""
        words = ceil_div(self._elements_in_row, self._per_word)
        padded = words + -words % _QUAD
        is_free = len({ceil_div(self.taps[0] * count, _STEP_WORDS) for count in (words, padded)}) == 1
        return padded if is_free else words

    @property
    def _words(self) -> int:
        return self.taps[0] * self._words_in_row

    @property
    def steps(self) -> int:
        return ceil_div(self._words, _STEP_WORDS)

    def _tile(self, strips_across: int) -> Tile:
        sizes = _STRIPS // strips_across, _STRIP * strips_across
        pixel_bytes = self._elements_in_pixel * self.dtype.itemsize
        height, width = ((n - 1) * s + t for n, s, t in zip(sizes, self.strides, self.taps, strict=True))
        width += bool(width * pixel_bytes % _WORD)
        pixels = height * width + 1  # the last window's last word may reach into one more
        second_copy = 0
        if self.strides[1] * pixel_bytes % _WORD:  # its banks are those that the first copy leaves free
            second_copy = ceil_div(pixels * pixel_bytes, _BANK_BYTES) * _BANK_BYTES + _BANK_BYTES // 2 + 2
        return Tile(*sizes, width, pixels, second_copy, second_copy + pixels * pixel_bytes)


def _padded(array: Array, axis: int, size: int) -> Array:
    return np.pad(array, [(0, size - n if a == axis else 0) for a, n in enumerate(array.shape)])


def _as_tf32(array: Array) -> Array:
    """To the nearest, ties to even, since the tensor cores would only drop the low 13 bits."""
    bits = array.view(np.uint32)
    rounded = ((bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000).view(FLOAT32)
    return np.where(np.isnan(array), np.float32(np.nan), rounded)
