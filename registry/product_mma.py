"""Launches of kernels/matmul_mma.cu, on the tensor cores."""

from ep_cuda.core.dtypes import DType
from ep_cuda.core.tensor import Tensor, collapse
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.epilogue import Finishing
from ep_cuda.registry.launching import (
    THREADS,
    VECTOR_BYTES,
    bits_of,
    ceil_div,
    divisor,
    index_for,
    instance,
    is_aligned,
    view,
)
from ep_cuda.registry.mma_tiles import MmaPlan, MmaTile
from ep_cuda.registry.product_arithmetic import batch_axes
from ep_cuda.registry.product_operands import Product
from ep_cuda.registry.product_tiles import Operand
from ep_cuda.registry.step import Step

_SOURCE = "matmul_mma.cu"
_BATCH_RANK = 3
_NO_BATCH: tuple[Argument, ...] = (1, *[(divisor(1), 0)] * _BATCH_RANK)  # a Layout


def mma_kernel(
    dtypes: tuple[DType, DType], along: tuple[bool, bool], tile: MmaTile, index: str, finishing: Finishing
) -> Kernel:
    """`along` says of each operand whether its depth is contiguous, which for bytes it must be."""
    if dtypes[0].itemsize == 1:
        return instance(_SOURCE, "matmul_mma_bytes", *dtypes, tile.parameter, index, finishing.parameter)
    return instance(
        _SOURCE, "matmul_mma", dtypes[0], *map(int, along), tile.parameter, index, finishing.parameter
    )


def aligning_kernel(dtype: DType) -> Kernel:
    return instance(_SOURCE, "matmul_align", bits_of(dtype), _BATCH_RANK + 1)


def fits_mma(product: Product) -> bool:
    a, b, work = product[:3]
    if not work.depth or index_for(max(work[:4])) != "i32":
        return False
    tensors = filter(None, (a.matrices, b.matrices, a.zero_points, b.zero_points))
    return work.matrices == 1 or all(len(batch_axes(tensor)) <= _BATCH_RANK for tensor in tensors)


def is_in_chunks(operand: Operand) -> bool:
    """Whether cp.async and ldmatrix can take it as it lies."""
    matrices = operand.matrices
    size, (*others, contiguous) = matrices.dtype.itemsize, range(len(matrices.shape))
    if not operand.along_depth:
        if size == 1:
            return False
        others[-1], contiguous = contiguous, others[-1]
    lengths = matrices.shape[contiguous]
    for axis in others:
        lengths |= matrices.strides[axis] * (matrices.shape[axis] > 1)
    return lengths * size % VECTOR_BYTES == 0 and matrices.strides[contiguous] == 1 and is_aligned(matrices)


def launch_mma(step: Step, product: Product, plan: MmaPlan) -> None:
    a, b = (operand if is_in_chunks(operand) else _aligned_copy(step, operand) for operand in product[:2])
    dtypes, along = (a.matrices.dtype, b.matrices.dtype), (a.along_depth, b.along_depth)
    epilogue = product.epilogue
    kernel = mma_kernel(dtypes, along, plan.tile, epilogue.index_type(product.out), epilogue.finishing)
    operands = [_matrices(a.matrices, along[0]), _matrices(b.matrices, along[1])]
    if dtypes[0].itemsize == 1:
        operands += (_matrices(x.zero_points) if x.zero_points else ((0, *_NO_BATCH), 0) for x in (a, b))
    plan.launch(step, kernel, *operands, product.epilogue_argument(step))


def _matrices(matrices: Tensor, along_depth: bool = True) -> Argument:
    """An AlignedMatrices, or a ZeroPoints."""
    pointer, stride = read(matrices), matrices.strides[-2 if along_depth else -1]
    if len(matrices.shape) == 2:
        return (pointer, *_NO_BATCH), stride
    return view(pointer, batch_axes(matrices), _BATCH_RANK), stride


def _aligned_copy(step: Step, operand: Operand) -> Operand:
    """Its depth is filled up with zeros to whole chunks. A broadcast matrix is copied once."""
    source, per_chunk = operand.matrices, VECTOR_BYTES // operand.matrices.dtype.itemsize
    *batch, lines, depth = source.shape
    distinct = [size if stride else 1 for size, stride in zip(batch, source.strides, strict=False)]
    chunks_in_line = ceil_div(depth, per_chunk)
    copy = step.new_scratch(source.dtype, (*distinct, lines, chunks_in_line * per_chunk))
    chunks = copy.size // per_chunk
    step.launch(
        aligning_kernel(source.dtype),
        ceil_div(chunks, THREADS),
        THREADS,
        write(copy),
        view(read(source), collapse(copy.shape[:-1], source.strides[:-1]), _BATCH_RANK + 1),
        depth,
        source.strides[-1],
        divisor(1 if operand.along_depth else lines),
        divisor(chunks_in_line),
        chunks,
    )
    return Operand(copy.broadcast_to((*batch, *copy.shape[-2:])), operand.zero_points)
