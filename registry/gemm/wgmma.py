"""GEMM on Hopper: the launches of kernels/gemm/wgmma.cu, and the trial of each instance."""

import functools
import math

from ep_cuda.core.dtypes import FLOAT32
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, TensorMap
from ep_cuda.registry.base.candidates import Candidate, HopperKernel, TuningProblem
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.tensor_maps import has_steady_address, tensor_map
from ep_cuda.registry.gemm.epilogue import Broadcast, Broadcasts, Epilogue, EpilogueOp
from ep_cuda.registry.gemm.mma import (
    KernelConfig,
    aligned_copy,
    is_in_half_chunks,
    needs_copy,
    shared_batch,
    zero_points,
)
from ep_cuda.registry.gemm.operands import Gemm, Operand, swapped
from ep_cuda.registry.gemm.plans import Plan
from ep_cuda.registry.gemm.simt import launch_simt
from ep_cuda.registry.gemm.split_k import GemmShape
from ep_cuda.registry.gemm.tiles import K_TILE_BYTES, WgmmaTile

_PANEL = 64  # the MN of an MN-major box
# From here on wgmma gains more than it costs to copy an operand that only mma.sync could read as it lies.
_MN_WORTH_A_COPY, _MULTIPLY_ADDS_WORTH_A_COPY = 2048, 2**33
# One consumer may wait for the other's whole main loop, which must end well within the bound on a wait.
LARGEST_K = 2**22
_MOST_UNROLLED = 64  # instructions for each sum
# Runs of 16 bytes halve the stores of one-byte results, but leave room to fetch fewer operands ahead.
_MOST_K_FOR_LONG_RUNS = 256


def tma_layouts(gemm: Gemm) -> tuple[bool, bool] | None:
    """Whether each operand is K-major as TMA would load it. None if mma.sync suits them better."""
    a, b, shape = gemm[:3]
    if is_in_half_chunks(gemm):
        return None
    k_major, is_large = [], shape.multiply_adds >= _MULTIPLY_ADDS_WORTH_A_COPY
    for operand, other_mn in ((a, shape.n), (b, shape.m)):
        if _suits_tma(operand):
            k_major.append(operand.k_major)
        elif needs_copy(operand) or (is_large and other_mn >= _MN_WORTH_A_COPY):
            k_major.append(True)
        else:
            return None
    return (k_major[0], k_major[1]) if shape.k <= LARGEST_K else None


def _suits_tma(operand: Operand) -> bool:
    """wgmma transposes only 16-bit types, and a tensor map cannot repeat a row."""
    matrices = operand.matrices
    is_readable = (operand.k_major or matrices.dtype.itemsize == 2) and all(matrices.strides[-2:])
    return is_readable and has_steady_address(matrices) and not needs_copy(operand)


@functools.lru_cache(maxsize=4096)
def wgmma_kernel(config: KernelConfig) -> HopperKernel:
    assert isinstance(config.tile, WgmmaTile)
    return HopperKernel.of(config.tile.in_clusters(config.kernel()), functools.partial(_trial, config))


def launch_wgmma(gemm: Gemm, kernel: HopperKernel, plan: Plan, step: Step) -> None:
    a, b = (operand if _suits_tma(operand) else aligned_copy(step, operand) for operand in gemm[:2])
    axes, *strides = shared_batch(a, b)
    tile = plan.tile
    assert isinstance(tile, WgmmaTile)
    maps, batches = zip(*map(_mapped, (a, b), tile.boxes, strides, (0, tile.run)), strict=True)
    plan.launch(step, kernel, *maps, axes, *batches, *zero_points(a, b), gemm.epilogue_argument(step))


def register_run(op: EpilogueOp, broadcasts: Broadcasts, n: int, k: int) -> int:
    """The RUN of a RegisterEpilogue, or 0 if none suits. Its code repeats the op for each sum of a lane."""
    if not broadcasts or op.instructions > _MOST_UNROLLED:
        return 0
    lengths = [broadcasts.length] * (k <= _MOST_K_FOR_LONG_RUNS) + [op.vector_results]
    return next((length * op.sums for length in lengths if n % (4 * length * op.sums) == 0), 0)


def shuffled_rows(matrix: Tensor, rows: tuple[int, int], k: int, run: int, box: int) -> TensorMap:
    """For a TmaShuffledRows. `rows` are their count and stride."""
    count, stride = rows
    group = (2, stride), (4, run * stride), (run // 2, 2 * stride)
    sizes = K_TILE_BYTES // matrix.dtype.itemsize, 2, 4, run // 2, box // (4 * run)
    return tensor_map(matrix, ((k, 1), *group, (count // (4 * run), 4 * run * stride)), sizes)


def _mapped(
    operand: Operand, tile_mn: int, batch_strides: tuple[int, ...], run: int
) -> tuple[TensorMap, Argument]:
    """The tensor map, and a TmaBatch. The map's third axis has a step that reaches every matrix."""
    matrices, tile_k = operand.matrices, K_TILE_BYTES // operand.matrices.dtype.itemsize
    *batch, mn, k = zip(matrices.shape, matrices.strides, strict=True)
    step = math.gcd(*batch_strides) or 1
    planes = sum((size - 1) * stride for size, stride in batch) // step + 1, step
    if run:
        found = shuffled_rows(matrices, mn, k[0], run, tile_mn)
    elif operand.k_major:
        found = tensor_map(matrices, (k, mn, planes), (tile_k, tile_mn, 1))
    else:
        found = tensor_map(matrices, (mn, k, planes), (_PANEL, tile_k, 1))
    return found, (*(stride // step for stride in batch_strides), int(matrices.buffer.contents is not None))


def trial_epilogue(op: EpilogueOp, broadcasts: Broadcasts, out: Tensor) -> Epilogue:
    """With operands that lie as `out` does, or hold one value or one a column. The columns are its axis 1."""
    per_column = tuple(size if axis == 1 else 1 for axis, size in enumerate(out.shape))
    shapes = {Broadcast.SCALAR: (), Broadcast.PER_COLUMN: per_column}
    operands = [
        Tensor.allocate("operand", dtype, shapes[broadcasts.operands[n]])
        if broadcasts and broadcasts.operands[n] in shapes
        else Tensor.in_order("operand", dtype, out.shape, out.memory_order)
        for n, dtype in enumerate(op.operands)
    ]
    return Epilogue(op, tuple(operands))


def trial_sides(tile: WgmmaTile) -> tuple[int, int]:
    """Two clusters each way, with the last tiles partly filled."""
    return tile.rows + 24, (2 * tile.cluster - 1) * tile.columns + max(4 * tile.run, 16)


def _trial(config: KernelConfig, kernel: HopperKernel, step: Step) -> TuningProblem:
    """Two matrices. M, N and K each end inside a tile, and each split of K goes round the ring of stages."""
    tile, op, dtype = config.tile, config.epilogue, config.dtypes[0]
    assert isinstance(tile, WgmmaTile)
    splits, tile_k = 1 + tile.allows_split_k, K_TILE_BYTES // dtype.itemsize
    (m, n), k = trial_sides(tile), splits * (tile.stages + 1) * tile_k - tile_k // 2

    def operand(side: int, mn: int) -> Operand:
        dtype, k_major = config.dtypes[side], config.k_major[side]
        stored = Tensor.allocate("factors", dtype, (2, mn, k) if k_major else (2, k, mn))
        if side and tile.run:  # one B for both
            stored = Tensor.allocate("factors", dtype, (mn, k)).broadcast_to(stored.shape)
        zeros = Tensor.allocate("zero points", dtype, (2, mn, 1)) if config.has_zero_points else None
        return Operand(stored if k_major else swapped(stored), zeros)

    shape, out = GemmShape(2, m, n, k), Tensor.allocate("results", op.formula.dtype, (2 * m, n // op.sums))
    gemm = Gemm(operand(0, m), operand(1, n), shape, trial_epilogue(op, config.broadcasts, out), out)
    plan = Plan(tile, shape.split_k(splits, tile_k))
    plain = Candidate("tiles", functools.partial(launch_simt, gemm, True))
    on_trial = Candidate(plan.name, functools.partial(launch_wgmma, gemm, kernel, plan))
    return TuningProblem(kernel.expression, plain, [on_trial], out, k, dtype == FLOAT32)
