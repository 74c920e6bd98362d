"""What the generator knows of each value: its shape in each run, and how large its elements can be.

Elements are whole numbers, small enough for their dtype to hold every sum and product exactly. Results are
therefore compared exactly, in whatever order a kernel adds. The few ops that round give `inexact` values.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import helper

F16, F32, F64, I8, I32, I64, BOOL = map(np.dtype, ["f2", "f4", "f8", "i1", "i4", "i8", "?"])
LIMITS = {F16: 2048, F32: 2**22, F64: 2**22, I8: 127, I32: 2**22, I64: 2**22, BOOL: 1}
# An inexact value may be wrong by this share of its bound, which is kept low so that the error stays small.
ROUNDING, INEXACT_LIMIT = 2e-5, 256
SHAPINGS = 2  # each graph is fed with this many sets of sizes


class Size(NamedTuple):
    """An axis's length for each set of sizes. With a `tag` it depends on data, and these are upper bounds."""

    each: tuple[int, ...]
    tag: str = ""

    @property
    def fixed(self):
        return self.each[0] if len(set(self.each)) == 1 and not self.tag else None

    @property
    def least(self):
        return 0 if self.tag else min(self.each)

    @property
    def most(self):
        return max(self.each)


def fixed(length):
    return Size((length,) * SHAPINGS)


ONE = fixed(1)


def derived(function, name, *sizes):
    """`function` must not fall as its arguments grow. `name` tells it from other functions."""
    tag = f"{name}{sizes}" if any(size.tag for size in sizes) else ""
    return Size(tuple(map(function, *(size.each for size in sizes))), tag)


def total(sizes):
    return derived(lambda *lengths: sum(lengths), "sum", *sizes)


def product(sizes):
    return derived(lambda *lengths: math.prod(lengths), "product", ONE, *sizes)


def broadcast(*shapes):
    """None if they do not agree."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = list({shape[axis] for shape in shapes if len(shape) >= -axis} - {ONE}) or [ONE]
        if len(sizes) > 1:
            lengths = [set(each) - {1} or {1} for each in zip(*(size.each for size in sizes), strict=True)]
            if any(size.tag for size in sizes) or any(len(found) > 1 for found in lengths):
                return None
            sizes = [Size(tuple(found.pop() for found in lengths))]
        result += sizes
    return tuple(result)


def spliced(shape, axis, *sizes, removing=1):
    return *shape[:axis], *sizes, *shape[axis + removing :]


@dataclass(frozen=True)
class Value:
    """A tensor, or with a `length` a sequence of such tensors."""

    name: str
    dtype: np.dtype
    shape: tuple[Size, ...]
    bound: float
    inexact: bool = False
    length: Size | None = None
    fuses: bool = field(
        default=False, compare=False
    )  # an elementwise reader would join its producer's kernel

    @property
    def rank(self):
        return len(self.shape)

    @property
    def is_foreseeable(self):
        return not any(size.tag for size in self.shape)

    @property
    def tolerance(self):
        return ROUNDING * self.bound if self.inexact else 0

    def declared(self, sizes=None):
        code = helper.np_dtype_to_tensor_dtype(self.dtype)
        make = helper.make_tensor_sequence_value_info if self.length else helper.make_tensor_value_info
        return make(self.name, code, [size.fixed for size in self.shape] if sizes is None else sizes)
