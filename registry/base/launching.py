"""The host side of the structs in kernels/base/views.cuh, and the naming of kernel instances."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from ep_cuda.core.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INTEGERS,
    NARROW_INTEGERS,
    UNSIGNED,
    DType,
    bit_width,
)
from ep_cuda.core.runtime_sizes import RuntimeSize, common_factor, most
from ep_cuda.core.tensor import Tensor, collapse
from ep_cuda.device.kernel import Kernel, Source, bundled_source
from ep_cuda.device.launch import Argument, Pointer

THREADS = 256
VECTOR_BYTES = 16
WORDS_PER_THREAD = 4  # in the copies by kernels/base/words.cuh
# For scratch only: NumPy knows its size and nothing else.
INT128: DType = np.dtype("V16")

_CUDA_TYPES: dict[DType, str] = {
    BOOL: "bool",
    FLOAT16: "__half",
    BFLOAT16: "__nv_bfloat16",
    FLOAT32: "float",
    FLOAT64: "double",
    INT128: "i128",
    # From kernels/base/narrow.cuh.
    np.dtype("float8_e4m3fn"): "f8e4m3fn",
    np.dtype("float8_e4m3fnuz"): "f8e4m3fnuz",
    np.dtype("float8_e5m2"): "f8e5m2",
    np.dtype("float8_e5m2fnuz"): "f8e5m2fnuz",
    np.dtype("float8_e8m0fnu"): "f8e8m0",
    np.dtype("float6_e2m3fn"): "f6e2m3",
    np.dtype("float6_e3m2fn"): "f6e3m2",
    np.dtype("float4_e2m1fn"): "f4e2m1",
} | {dtype: f"{dtype.name[0]}{bit_width(dtype)}" for dtype in INTEGERS | NARROW_INTEGERS}
_BITS = {dtype.itemsize: dtype for dtype in UNSIGNED}
_USUAL_MAX_RANK = 6
# Leaves room for the last block's threads to count past the end.
_LARGEST_NARROW_INDEX = 2**31 - 2**20


def cuda_type(dtype: DType) -> str:
    return _CUDA_TYPES[dtype]


class Generated(NamedTuple):
    """A template argument that needs a definition of its own. See registry/base/formula.py."""

    name: str
    definition: str

    def __str__(self) -> str:
        return self.name


@functools.cache
def instance(source: str, template: str, *parameters: str | int | DType | Generated) -> Kernel:
    """`template<parameters...>` from a file in kernels/. No text from a model may be passed here."""
    spelled = (cuda_type(p) if isinstance(p, np.dtype) else str(p) for p in parameters)
    definitions = dict.fromkeys(p.definition for p in parameters if isinstance(p, Generated))
    text = "".join([bundled_source(source).text, *definitions])
    return Kernel(Source(source, text), f"{template}<{', '.join(spelled)}>")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def vector_length(*dtypes: DType) -> int:
    return VECTOR_BYTES // max(dtype.itemsize for dtype in dtypes)


def vector_count(tensor: Tensor) -> int:
    """The vectors that cover it, at its longest."""
    return ceil_div(most(tensor.size), vector_length(tensor.dtype))


def is_aligned(tensor: Tensor) -> bool:
    return not most(tensor.offset * tensor.dtype.itemsize % VECTOR_BYTES)


def widest_word(dtype: DType, *element_counts: int) -> int:
    """The most bytes at a time in which runs of these lengths, at these offsets, can be moved."""
    return math.gcd(VECTOR_BYTES, *(common_factor(count) * dtype.itemsize for count in element_counts))


def bits_of(dtype: DType) -> DType:
    """The unsigned type of the same width: kernels that only move data need no other instances."""
    return _BITS[dtype.itemsize]


def index_for(largest: int) -> str:
    return "i32" if largest <= _LARGEST_NARROW_INDEX else "i64"


def index_type(*tensors: Tensor) -> str:
    return index_for(max(max(most(t.size), most(t.extent[1]) // t.dtype.itemsize) for t in tensors))


@functools.lru_cache(maxsize=1024)
def divisor(size: int) -> Argument:
    """A Divisor: n // size == (umulhi(n, multiplier) + n) >> shift for n below 2**31."""
    if isinstance(size, RuntimeSize):
        return size, size.values.mapped(_reciprocal)
    return max(size, 1), _reciprocal(size)


def _reciprocal(size: int) -> int:
    size = max(size, 1)
    shift = (size - 1).bit_length()
    multiplier = (((1 << shift) - size) << 32) // size + 1
    return multiplier | shift << 32


Axes = Sequence[tuple[int, ...]]  # (size, stride) each, outermost first
_UNUSED_AXIS = (1, 0)


def axes_of(tensor: Tensor) -> Axes:
    return collapse(tensor.shape, tensor.strides)


def max_rank(*layouts: Axes) -> int:
    return max([_USUAL_MAX_RANK, *map(len, layouts)])


def view(pointer: Pointer, axes: Axes, rank: int) -> Argument:
    """A View<T, rank> that walks `axes` from the pointer."""
    return pointer, _layout(tuple(axes), rank)


def views(*pointers: Pointer) -> tuple[int, list[Argument]]:
    """The MaxRank that fits all the tensors, and a View of each."""
    layouts = [axes_of(pointer.tensor) for pointer in pointers]
    rank = max_rank(*layouts)
    return rank, [view(pointer, axes, rank) for pointer, axes in zip(pointers, layouts, strict=True)]


@functools.lru_cache(maxsize=1024)
def _layout(axes: tuple[tuple[int, ...], ...], rank: int) -> Argument:
    used = axes[::-1] or (_UNUSED_AXIS,)
    padded = *used, *[_UNUSED_AXIS] * (rank - len(used))
    words = [len(used)]
    for size, stride in padded:
        words += *cast(tuple[int, int], divisor(size)), stride
    return tuple(words) if RuntimeSize in map(type, words) else struct.pack(f"<{len(words)}q", *words)
