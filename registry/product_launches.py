"""Launches of kernels/matmul.cu."""

import math
from collections.abc import Sequence

from ep_cuda.core.dtypes import DType
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import write
from ep_cuda.registry.launching import THREADS, ceil_div, divisor, index_for, max_rank, next_power_of_two
from ep_cuda.registry.mapping import dense
from ep_cuda.registry.product_arithmetic import Arithmetic, Family, Finish, batch_axes
from ep_cuda.registry.product_tiles import Operand, Output, Work, add_parts, launch_tiles, tiled_kernels
from ep_cuda.registry.step import Step

# A thread of matmul_thin takes this many lines of each operand, and this much depth at a step.
_SQUARE = 4
# Up to two squares across, reading the long operand again from the cache beats a mostly empty tile.
_THIN_LINES = 8
# Each step waits for memory. Beyond this many, a second launch costs less than a longer walk.
_MOST_THIN_STEPS = 8
_SECTOR_BYTES = 32
_WARP = 32


def product_kernels(arithmetic: Arithmetic, dtype: DType) -> list[Kernel]:
    """All that `multiply` may choose for usual ranks and sizes."""
    family = Family("matmul.cu", arithmetic, dtype, max_rank())
    return [*tiled_kernels(family, "matmul"), family.kernel("matmul_thin")]


def swapped(matrices: Tensor) -> Tensor:
    rank = len(matrices.shape)
    return matrices.permuted([*range(rank - 2), rank - 1, rank - 2])


def multiply(
    step: Step,
    a: Tensor,
    b: Tensor,
    finish: Finish,
    a_zeros: Tensor | None = None,
    b_zeros: Tensor | None = None,
) -> Tensor:
    """The step's output: finish((a - a_zeros) @ (b - b_zeros)), as numpy.matmul reads the operands.

    The zero points broadcast to their operands, and do not vary along the depth.
    """
    out = step.new_output()
    if not out.size:
        return out
    a, b = _as_lines(step, a), _as_lines(step, swapped(b) if len(b.shape) > 1 else b)
    batch = [int(size) for size in step.broadcast(a.shape[:-2], b.shape[:-2])]
    (rows, depth), columns = a.shape[-2:], b.shape[-2]
    a = a.broadcast_to((*batch, rows, depth))
    a_zeros = a_zeros and a_zeros.broadcast_to((*batch, rows, 1))
    b_zeros = b_zeros and swapped(b_zeros.broadcast_to((*batch, 1, columns)))
    finish = finish.with_terms(lambda term: term.broadcast_to((*batch, rows, columns)))
    is_shared = math.prod(b.shape[:-2]) == 1
    b = b.broadcast_to((*batch, columns, depth))

    # Against one shared matrix, a batch is just more rows, which fills tiles better.
    if is_shared and _can_stack(a, [a_zeros, *finish.terms]):
        a, a_zeros, finish = _stacked(a), a_zeros and _stacked(a_zeros), finish.with_terms(_stacked)
        batch, rows = [], a.shape[0]

    work = Work(math.prod(batch), rows, columns, depth)
    tensors = [tensor for tensor in (a, b, a_zeros, b_zeros, *finish.terms) if tensor]
    rank = max_rank(*map(batch_axes, tensors))
    output = write(out), rows, columns, finish.argument(rank)
    left, right = Operand(a, a_zeros), Operand(b, b_zeros)
    if _is_thin(work):
        family = Family(
            "matmul.cu", finish.arithmetic, out.dtype, rank, index_for(max(depth, work.tiles(_SQUARE)))
        )
        _launch_thin(step, family, work, left, right, output)
    else:
        family = Family("matmul.cu", finish.arithmetic, out.dtype, rank, index_for(depth))
        launch_tiles(step, family, "matmul", work, left.argument(rank), right.argument(rank), output)
    return out


def _is_thin(work: Work) -> bool:
    return min(work.rows, work.columns) <= _THIN_LINES


def _launch_thin(step: Step, family: Family, work: Work, a: Operand, b: Operand, output: Output) -> None:
    squares, steps = work.tiles(_SQUARE), ceil_div(work.depth, _SQUARE)
    multiprocessors = step.target.multiprocessors
    # Threads go down the depth until the GPU is full, while each warp still reads whole sectors.
    long = a if work.rows > work.columns else b
    vectors_in_sector = _SECTOR_BYTES // (_SQUARE * long.matrices.dtype.itemsize)
    across = _WARP // max(vectors_in_sector, 4) if long.along_depth else _WARP
    narrowest = 1 if long.along_depth else vectors_in_sector
    while across > narrowest and ceil_div(squares, across) < multiprocessors:
        across //= 2
    down = min(THREADS // min(across, next_power_of_two(squares)), next_power_of_two(ceil_div(steps, 2)))
    blocks = ceil_div(squares, THREADS // down)
    parts = min(2 * multiprocessors // blocks, ceil_div(steps, down * _MOST_THIN_STEPS))
    work = work.cut(parts, down * _SQUARE)
    sums = work.new_partial_sums(step, family)
    step.launch(
        family.kernel("matmul_thin"),
        blocks * work.parts,
        (THREADS // down, down, 1),
        work.argument(write(sums) if sums else None),
        divisor(ceil_div(work.rows, _SQUARE)),
        divisor(ceil_div(work.columns, _SQUARE)),
        squares,
        a.argument(family.rank),
        b.argument(family.rank),
        work.first_output(output),
    )
    if sums:
        add_parts(step, family, "matmul", work, sums, output)


def _as_lines(step: Step, tensor: Tensor) -> Tensor:
    matrices = tensor if len(tensor.shape) > 1 else tensor.broadcast_to((1, *tensor.shape))
    return matrices if _has_contiguous_axis(matrices) else dense(step, matrices)


def _has_contiguous_axis(matrices: Tensor) -> bool:
    return 1 in matrices.strides[-2:] or 1 in matrices.shape[-2:]


def _as_one_matrix(matrices: Tensor) -> Tensor | None:
    return matrices.reshaped((math.prod(matrices.shape[:-1]), matrices.shape[-1]))


def _can_stack(a: Tensor, companions: Sequence[Tensor | None]) -> bool:
    matrix = _as_one_matrix(a)
    return bool(matrix and _has_contiguous_axis(matrix)) and all(_as_one_matrix(t) for t in companions if t)


def _stacked(matrices: Tensor) -> Tensor:
    matrix = _as_one_matrix(matrices)
    assert matrix is not None
    return matrix
