"""Imported only by tests that are marked `triton`."""

import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, columns, depth, TILE: tl.constexpr, SLAB: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), c.dtype.element_ty)
    for start in range(0, depth, SLAB):
        k = start + tl.arange(0, SLAB)
        left = tl.load(a + row * depth + k[None, :], mask=k[None, :] < depth, other=0)
        right = tl.load(b + k[:, None] * columns + column, mask=k[:, None] < depth, other=0)
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + row * columns + column, total)
