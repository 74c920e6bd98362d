"""Matrix products."""

import math

from ep_cuda.core.dtypes import FLOATS, WIDE_INTEGERS, DType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor, collapse
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.call import Call
from ep_cuda.registry.launching import THREADS, Axes, ceil_div, divisor, index_for, instance, max_rank, view
from ep_cuda.registry.mapping import dense
from ep_cuda.registry.op import Layout, Op
from ep_cuda.registry.step import Step

# For each side of a block's square: the side of a thread's patch, and the time that a multiply-add takes,
# relative to the largest square. The times are estimates from the shared-memory loads per multiply-add.
_TILES = {128: (8, 1.0), 64: (4, 1.5), 32: (4, 2.0)}


def _tile_sides(dtype: DType) -> list[int]:
    """64 sums of 8 bytes would leave a thread too few registers."""
    return [side for side, (patch, _) in _TILES.items() if patch * dtype.itemsize <= 32]


def _kernel(dtype: DType, side: int, rank: int, index: str = "i32") -> Kernel:
    return instance("matmul.cu", "matmul", dtype, side, _TILES[side][0], rank, index)


def _matmul_shape(call: Call) -> list[Shape]:
    a, b = call.shape(0), call.shape(1)
    complaint = f"shapes {a} and {b} cannot be multiplied"
    call.require(len(a) > 0 and len(b) > 0, complaint)
    call.require(a[-1] == b[-2 if len(b) > 1 else 0], complaint)
    return [(*call.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))]


def _has_contiguous_axis(matrices: Tensor) -> bool:
    return 1 in matrices.strides[-2:] or 1 in matrices.shape[-2:]


def _swapped(matrices: Tensor) -> Tensor:
    rank = len(matrices.shape)
    return matrices.permuted([*range(rank - 2), rank - 1, rank - 2])


def _batch_axes(matrices: Tensor) -> Axes:
    return collapse(matrices.shape[:-2], matrices.strides[:-2])


def _operand(matrices: Tensor, rank: int) -> Argument:
    """An Operand, from a batch of [lines, depth] matrices."""
    (lines, depth), (line_stride, depth_stride) = matrices.shape[-2:], matrices.strides[-2:]
    along_depth = depth_stride == 1 or (depth == 1 and line_stride != 1)
    stride = line_stride if along_depth else depth_stride
    return view(read(matrices), _batch_axes(matrices), rank), lines, stride, int(along_depth)


def _lower_matmul(step: Step) -> list[Tensor]:
    out = step.new_output()
    if not out.size:
        return [out]
    a, b = (
        t if len(t.shape) > 1 else t.broadcast_to((1, *t.shape)) for t in (step.tensor(0), step.tensor(1))
    )
    a, b = (t if _has_contiguous_axis(t) else dense(step, t) for t in (a, b))
    b = _swapped(b) if len(step.shape(1)) > 1 else b

    # Against one shared matrix, a batch is just more rows, which fills tiles better.
    if math.prod(b.shape[:-2]) == 1:
        stacked = a.reshaped((math.prod(a.shape[:-1]), a.shape[-1]))
        a = stacked if stacked is not None and _has_contiguous_axis(stacked) else a
    batch = [int(size) for size in step.broadcast(a.shape[:-2], b.shape[:-2])]
    a, b = a.broadcast_to((*batch, *a.shape[-2:])), b.broadcast_to((*batch, *b.shape[-2:]))
    (rows, depth), columns = a.shape[-2:], b.shape[-2]

    def blocks(side: int) -> int:
        return math.prod(batch) * ceil_div(rows, side) * ceil_div(columns, side)

    def time(side: int) -> float:
        return ceil_div(blocks(side), step.recording.multiprocessors) * side * side * _TILES[side][1]

    side, rank = min(_tile_sides(out.dtype), key=time), max_rank(_batch_axes(a), _batch_axes(b))
    step.launch(
        _kernel(out.dtype, side, rank, index_for(depth)),
        blocks(side),
        THREADS,
        write(out),
        _operand(a, rank),
        _operand(b, rank),
        depth,
        divisor(ceil_div(rows, side)),
        divisor(ceil_div(columns, side)),
    )
    return [out]


OPS = [
    Op(
        name="MatMul",
        since=1,
        dtypes=(FLOATS | WIDE_INTEGERS,),
        shape=_matmul_shape,
        lower=_lower_matmul,
        anticipate=lambda call: [
            _kernel(call.dtype(0), side, max_rank()) for side in _tile_sides(call.dtype(0))
        ],
        reads=Layout.STRIDED,
    ),
]
