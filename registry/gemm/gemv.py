"""GEMV, a few rows times K-major weights: the launches of kernels/gemm/gemv.cu."""

import functools
from typing import NamedTuple

from ep_cuda.core.dtypes import BFLOAT16, FLOAT8S, FLOAT16, FLOAT32, DType
from ep_cuda.device.launch import read
from ep_cuda.registry.base.launching import ceil_div, cuda_type, index_for, instance, vector_length
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.target import Target
from ep_cuda.registry.gemm.epilogue import epilogue_parameter
from ep_cuda.registry.gemm.input_rows import launch_on_rows
from ep_cuda.registry.gemm.operands import Gemm
from ep_cuda.registry.gemm.tiles import has_mma
from ep_cuda.registry.gemm.weight_stream import Prefetches, Schedule, WeightStream

GEMV_DTYPES = frozenset({FLOAT16, BFLOAT16, FLOAT32})
_WARP, _QUAD, _WARP_COLUMNS, _MOST_WARPS = 32, 4, 8, 16
_LEAST_K_VECTORS = 8
# Blocks do not share a column, so a large K with a small N would leave most multiprocessors idle.
_LEAST_N, _MOST_K_FOR_A_COLUMN = 32, 64
# The fastest on an H100 for Llama-3.2-1B.
_SCHEDULE = Schedule(Prefetches(0, 0, 2), Prefetches(0, 0, 4), Prefetches(4, 2, 4))


class _Sums(NamedTuple):
    """One of the kernel's structs."""

    name: str
    rows: int
    depth: int


_ON_TENSOR_CORES = _Sums("MmaSums", 8, 8), _Sums("MmaSums", 16, 8)
_OF_FLOAT8 = _Sums("MmaSums", 8, 4), _Sums("MmaSums", 16, 4)
_ON_CUDA_CORES = _Sums("SimtSums", 1, 8), _Sums("SimtSums", 8, 4)


def _sums_for(target: Target, dtype: DType, rows: int) -> _Sums | None:
    choices = _ON_TENSOR_CORES if dtype != FLOAT32 and has_mma(target, dtype) else _ON_CUDA_CORES
    return next((sums for sums in (_OF_FLOAT8 if dtype in FLOAT8S else choices) if rows <= sums.rows), None)


def fits_gemv(target: Target, gemm: Gemm) -> bool:
    a, b, (batch, m, n, k, *_) = gemm[:3]
    dtype = a.matrices.dtype
    is_served = dtype in GEMV_DTYPES or (dtype.itemsize == 1 and not gemm.has_zero_points)
    if batch > 1 or n < _LEAST_N or not is_served or not _sums_for(target, dtype, m):
        return False
    fits = _LEAST_K_VECTORS * vector_length(dtype) <= k <= n * _MOST_K_FOR_A_COLUMN
    is_k_major = a.k_major and b.k_major and a.is_in_chunks and b.is_in_chunks
    return fits and is_k_major and index_for(max(n, k)) == "i32"


def launch_gemv(gemm: Gemm, step: Step) -> None:
    a, b, (_, m, n, k, *_), epilogue = gemm.a.matrices, gemm.b.matrices, gemm.shape, gemm.epilogue
    sums = _sums_for(step.target, a.dtype, m)
    assert sums is not None
    steps = ceil_div(k, sums.depth * _QUAD * vector_length(a.dtype))
    blocks, across, slices = _geometry(step.target.multiprocessors, ceil_div(n, _WARP_COLUMNS), steps)
    name = f"{sums.name}<{cuda_type(a.dtype)}, {sums.rows}{f', {cuda_type(b.dtype)}' * (a.dtype != b.dtype)}>"
    parameters = name, epilogue.index_type(gemm.out), epilogue_parameter(epilogue.op)
    launch_on_rows(
        step,
        a,
        WeightStream.of(step.target, b, _SCHEDULE),
        functools.partial(instance, "gemm/gemv.cu", "matvec", *parameters),
        blocks,
        (_WARP, across, slices),
        m,
        n,
        k,
        blocks * across * _WARP_COLUMNS,
        read(b),
        b.strides[-2],
        int(b.buffer.is_weight),
        epilogue.argument(step, gemm.out),
        multiply_adds=m * n * k,
    )


def _geometry(multiprocessors: int, groups: int, steps: int) -> tuple[int, int, int]:
    """The blocks, and their warps across the groups of columns and along the steps of K."""
    turns = ceil_div(groups, multiprocessors * _MOST_WARPS)
    across = ceil_div(groups, multiprocessors * turns)
    slices = ceil_div(steps, ceil_div(steps, _MOST_WARPS // across))
    return ceil_div(groups, across * turns), across, slices
