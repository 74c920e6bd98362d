"""GEMV, a few rows times K-major weights: the launches of kernels/quantization/packed_rows.cu."""

import functools
from typing import NamedTuple

from ep_cuda.core.tensor import Tensor
from ep_cuda.device.interface import Dim3
from ep_cuda.device.launch import Argument, read
from ep_cuda.registry.base.launching import ceil_div, divisor, instance
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.gemm.epilogue import Epilogue, epilogue_parameter

ROWS_IN_BLOCK = 8
_SUBWARP, _SUBWARP_COLUMNS = 8, 4
_SUBWARPS_IN_WARP, _SUBWARPS_IN_SMALL_BLOCK = 4, 16
# As in the launch bounds. Each keeps 512 bytes in flight, and an H100's multiprocessor needs about 20 KiB.
_MOST_SUBWARPS_FOR_ONE_ROW, _MOST_SUBWARPS_FOR_SEVERAL = 64, 48


class WeightKind(NamedTuple):
    name: str  # of the struct
    chunk: int  # how much of K a thread takes at a step
    resident_blocks: int = 1  # of the largest size, for one row


def launch_gemv(
    step: Step, a: Tensor, kind: WeightKind, weights: Argument, epilogue: Epilogue, out: Tensor
) -> None:
    """`a` is one matrix whose rows are whole, aligned vectors, and `out` is a plane."""
    m, k = a.shape[-2:]
    n, rows = out.size // m * epilogue.op.sums, 1 if m == 1 else ROWS_IN_BLOCK
    parameters = kind.name, rows, epilogue.index_type(out), epilogue_parameter(epilogue.op)
    step.launch(
        instance("quantization/packed_rows.cu", "matvec", *parameters),
        *_geometry(step.target.multiprocessors, kind, m, n, k),
        read(a),
        a.strides[-2],
        m,
        n,
        k,
        divisor(ceil_div(m, ROWS_IN_BLOCK)),
        weights,
        epilogue.argument(step, out),
        multiply_adds=m * n * k,
    )


@functools.lru_cache(maxsize=1024)
def _geometry(multiprocessors: int, kind: WeightKind, m: int, n: int, k: int) -> tuple[int, Dim3]:
    """The grid and the block. K is sliced until each thread takes one step, or else the GPU is full."""
    row_groups, column_groups = ceil_div(m, ROWS_IN_BLOCK), ceil_div(n, _SUBWARP_COLUMNS)
    groups, steps = row_groups * column_groups, ceil_div(k, _SUBWARP * kind.chunk)
    most_subwarps = _MOST_SUBWARPS_FOR_ONE_ROW if m == 1 else _MOST_SUBWARPS_FOR_SEVERAL
    resident = kind.resident_blocks if m == 1 else 1
    most_slices = min(max(multiprocessors * resident * most_subwarps // groups, 1), most_subwarps)
    slices = max(ceil_div(steps, ceil_div(steps, most_slices)), ceil_div(min(m, ROWS_IN_BLOCK), 2))
    across = 1
    while 2 * across * multiprocessors <= groups and 2 * across * slices <= most_subwarps:
        if across >= _SUBWARPS_IN_WARP and across * slices >= _SUBWARPS_IN_SMALL_BLOCK:
            break
        across *= 2
    slices += -slices % ceil_div(_SUBWARPS_IN_WARP, across)
    return row_groups * ceil_div(column_groups, across), (_SUBWARP, across, slices)
