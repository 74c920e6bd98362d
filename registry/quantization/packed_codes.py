"""Codes narrower than a byte, which are packed along the last axis from the low bits up."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, UINT8, Array, bit_width

# So that a piece's temporaries stay in a core's cache.
# With smaller pieces or more threads, the threads mostly wait for the GIL.
_PIECE_BYTES, _MOST_THREADS = 1 << 20, 8

# What the 4-bit codes of bitsandbytes stand for. NF4's are quantiles of the normal distribution.
_NF4 = """-1 -0.6961928 -0.52507305 -0.3949175 -0.28444138 -0.18477343 -0.091050036 0
    0.0795803 0.1609302 0.2461123 0.33791524 0.44070983 0.562617 0.72295684 1"""
FLOAT_CODEBOOKS = {
    "bitsandbytes fp4": np.array(
        [sign * n / 12 for sign in (1, -1) for n in (0, 1 / 16, 8, 12, 4, 6, 2, 3)], FLOAT32
    ),
    "bitsandbytes nf4": np.array(_NF4.split(), FLOAT32),
}


def unpacked(codes: Array, bits: int) -> Array:
    """A byte for each."""
    if bits == 8:
        return codes
    fields = np.empty((*codes.shape[:-1], codes.shape[-1] * 8 // bits), UINT8)
    for n in range(8 // bits):
        fields[..., n :: 8 // bits] = codes >> n * bits & 2**bits - 1
    return fields


def packed(fields: Array, bits: int) -> Array:
    """The last byte is filled with zeros."""
    codes: Array = fields[..., :: 8 // bits].copy()
    for n in range(1, 8 // bits):
        further = fields[..., n :: 8 // bits]
        codes[..., : further.shape[-1]] |= further << n * bits
    return codes


def shifted_up(codes: Array) -> Array:
    """The bits of each, in a byte. Signed integers are shifted up by half their range."""
    bits = bit_width(codes.dtype)
    fields: Array = codes.view(UINT8) & 2**bits - 1
    return fields ^ 2 ** (bits - 1) if codes.dtype.name.startswith("int") else fields


def in_pairs(codes: Array) -> Array:
    """int4 or uint4, two in a byte."""
    return packed(shifted_up(codes), 4)


def by_rows(fill: Callable[[slice], None], target: Array) -> None:
    """Has it fill the first axis piece by piece, on several cores: a model has billions of codes."""
    step = max(_PIECE_BYTES * len(target) // max(target.nbytes, 1), 1)
    pieces = [slice(start, start + step) for start in range(0, len(target), step)]
    if len(pieces) < 2:
        fill(slice(0, len(target)))
        return
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        list(pool.map(fill, pieces))
