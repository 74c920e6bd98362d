"""GEMM on mma.sync: the launches of kernels/gemm/mma.cu, and what those of gemm/wgmma.cu share with them."""

from typing import NamedTuple

from ep_cuda.core.dtypes import DType
from ep_cuda.core.tensor import collapse
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.base.launching import (
    VECTOR_BYTES,
    bits_of,
    ceil_div,
    divisor,
    index_for,
    instance,
    vector_length,
    view,
)
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.gemm.epilogue import Broadcasts, EpilogueOp, epilogue_parameter
from ep_cuda.registry.gemm.operands import Gemm, Operand, batch_axes, zero_points_argument
from ep_cuda.registry.gemm.plans import Plan
from ep_cuda.registry.gemm.tiles import MmaTile, Tile

_BATCH_RANK = 3
_HALF_CHUNK = VECTOR_BYTES // 2
# The kernels count a row's bytes, and the chunks between matrices, in 32 bits.
_LONGEST_PITCH = 2**32 - 1
_LARGEST_OPERAND_BYTES = 2**31 * VECTOR_BYTES


class KernelConfig(NamedTuple):
    """The template arguments of a GEMM on the tensor cores."""

    tile: Tile
    dtypes: tuple[DType, DType]
    k_major: tuple[bool, bool]  # bytes must be
    index_type: str
    epilogue: EpilogueOp
    broadcasts: Broadcasts
    has_zero_points: bool
    alignment: int  # of the operands' rows, in bytes

    @staticmethod
    def of(gemm: Gemm, k_major: tuple[bool, bool], tile: Tile) -> "KernelConfig":
        a, b, _, epilogue, out, _ = gemm
        dtypes = a.matrices.dtype, b.matrices.dtype
        of_epilogue = epilogue.index_type(out), epilogue.op, broadcasts_of(gemm)
        alignment = _HALF_CHUNK if is_in_half_chunks(gemm) else VECTOR_BYTES
        return KernelConfig(tile, dtypes, k_major, *of_epilogue, gemm.has_zero_points, alignment)

    def kernel(self) -> Kernel:
        source, template = f"gemm/{self.tile.instruction}.cu", f"matmul_{self.tile.instruction}"
        rest = self.tile.parameter, self.index_type, epilogue_parameter(self.epilogue, self.broadcasts)
        if self.dtypes[0].itemsize == 1:
            flags = [int(self.has_zero_points), *[self.alignment] * isinstance(self.tile, MmaTile)]
            return instance(source, f"{template}_bytes", *self.dtypes, *flags, *rest)
        return instance(source, template, self.dtypes[0], *map(int, self.k_major), *rest)


def broadcasts_of(gemm: Gemm) -> Broadcasts:
    """Between two batches N usually varies, and one instance then serves them all."""
    _, b, _, epilogue, out, column_axes = gemm
    return epilogue.broadcasts(out) if len(b.matrices.shape) == 2 and column_axes else None


def fits_mma(gemm: Gemm) -> bool:
    a, b, shape = gemm[:3]
    longest_pitch = max(shape.m, shape.n, shape.k) * a.matrices.dtype.itemsize + VECTOR_BYTES
    if not shape.k or longest_pitch > _LONGEST_PITCH or index_for(max(shape[:4])) != "i32":
        return False
    if shape.batch == 1:
        return True
    layouts = _shared_batch_axes(a, b), *map(batch_axes, filter(None, (a.zero_points, b.zero_points)))
    largest = 2 * max(x.matrices.extent[1] for x in (a, b))  # a copy may be padded
    return max(map(len, layouts)) <= _BATCH_RANK and largest < _LARGEST_OPERAND_BYTES


def is_in_half_chunks(gemm: Gemm) -> bool:
    """Whether mma.sync reads it as it lies, 8 bytes at a time, as it does a layer of 24 int8 channels."""
    operands = gemm[:2]
    is_wanted = gemm.shape.batch == gemm.a.matrices.dtype.itemsize == 1 and any(map(needs_copy, operands))
    return is_wanted and not any(needs_copy(operand, _HALF_CHUNK) for operand in operands)


def needs_copy(operand: Operand, alignment: int = VECTOR_BYTES) -> bool:
    matrices = operand.matrices
    pitch = max(matrices.strides[-2:]) * matrices.dtype.itemsize
    return min(matrices.strides) < 0 or pitch > _LONGEST_PITCH or not operand.is_in_pieces(alignment)


def launch_mma(gemm: Gemm, plan: Plan, step: Step) -> None:
    alignment = _HALF_CHUNK if is_in_half_chunks(gemm) else VECTOR_BYTES
    a, b = (aligned_copy(step, x) if needs_copy(x, alignment) else x for x in gemm[:2])
    kernel = KernelConfig.of(gemm, (a.k_major, b.k_major), plan.tile).kernel()
    axes, *strides = shared_batch(a, b)
    operands = map(_aligned_matrices, (a, b), strides)
    plan.launch(step, kernel, axes, *operands, *zero_points(a, b), gemm.epilogue_argument(step))


def shared_batch(a: Operand, b: Operand) -> tuple[Argument, tuple[int, ...], tuple[int, ...]]:
    """A BatchAxes, and each operand's strides along it."""
    axes = [*_shared_batch_axes(a, b)[::-1], *[(1, 0, 0)] * _BATCH_RANK][:_BATCH_RANK]
    sizes, of_a, of_b = zip(*axes, strict=True)
    return (divisor(sizes[0]), divisor(sizes[1])), of_a, of_b


def _shared_batch_axes(a: Operand, b: Operand) -> list[tuple[int, ...]]:
    return collapse(a.matrices.shape[:-2], a.matrices.strides[:-2], b.matrices.strides[:-2])


def _aligned_matrices(operand: Operand, batch_strides: tuple[int, ...]) -> Argument:
    dtype = operand.matrices.dtype
    chunks = [stride // vector_length(dtype) for stride in batch_strides]
    return read(operand.matrices), *chunks, operand.leading_dimension * dtype.itemsize


def zero_points(a: Operand, b: Operand) -> list[Argument]:
    """The ZeroPoints of both, if they are bytes."""
    return [
        zero_points_argument(x.zero_points, _BATCH_RANK) for x in (a, b) if x.matrices.dtype.itemsize == 1
    ]


def aligned_copy(step: Step, operand: Operand) -> Operand:
    """K-major, with K padded by zeros to whole chunks. A broadcast matrix is copied once."""
    source, per_chunk = operand.matrices, vector_length(operand.matrices.dtype)
    *batch, mn, k = source.shape
    distinct = [size if stride else 1 for size, stride in zip(batch, source.strides, strict=False)]
    chunks_in_row = ceil_div(k, per_chunk)
    copy = step.new_scratch(source.dtype, (*distinct, mn, chunks_in_row * per_chunk))
    chunks = copy.size // per_chunk
    step.launch_threads(
        instance("gemm/mma.cu", "matmul_align", bits_of(source.dtype), _BATCH_RANK + 1),
        chunks,
        write(copy),
        view(read(source), collapse(copy.shape[:-1], source.strides[:-1]), _BATCH_RANK + 1),
        k,
        source.strides[-1],
        divisor(1 if operand.k_major else mn),
        divisor(chunks_in_row),
        chunks,
        only_moves=True,
    )
    return Operand(copy.broadcast_to((*batch, *copy.shape[-2:])), operand.zero_points)
