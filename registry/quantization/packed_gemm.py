"""Rows times tiled weights: the choice of a kernel, and the launches of quantization/packed_gemm.cu."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, UINT8, DType
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import read
from ep_cuda.registry.base.candidates import Candidate, HopperKernel, TuningProblem, launch_best
from ep_cuda.registry.base.launching import ceil_div, divisor, instance
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.target import Target
from ep_cuda.registry.gemm.choice import JOINED_COLUMNS
from ep_cuda.registry.gemm.epilogue import Epilogue, EpilogueOp, epilogue_parameter
from ep_cuda.registry.gemm.split_k import GemmShape
from ep_cuda.registry.gemm.tiles import has_mma
from ep_cuda.registry.gemm.wgmma import trial_epilogue
from ep_cuda.registry.quantization.packed_gemv import RESERVED_SHARED_BYTES, launch_packed_gemv
from ep_cuda.registry.quantization.weight_tiles import PART_K, STRIP, TiledWeights, TileFormat

# Estimates for an H100, in cycles.
_CYCLES_TO_START, _CYCLES_TO_STORE_A_ROW = 2000, 20
_CYCLES_TO_REDUCE = 2000
_LEAST_K_IN_SPLIT, _MOST_SPLITS = 256, 8


@dataclass(frozen=True)
class PackedTile:
    rows: int
    multiplier: str  # "FMA", "MMA" or "WGMMA"
    slices: int
    stages: int
    resident_blocks: int
    part_cycles: int  # for 64 of K, on an H100
    shared_bytes: int = 0  # once it is fitted

    columns = 128

    @property
    def parameter(self) -> str:
        """The PackedTile<...> for `instance`."""
        shape = self.rows, f"BY_{self.multiplier}", self.slices, self.stages, self.resident_blocks
        return f"PackedTile<{', '.join(map(str, shape))}>"

    @property
    def threads(self) -> int:
        return 256 if self.multiplier == "WGMMA" else 128 * self.slices

    @property
    def allows_split_k(self) -> bool:
        return self.rows <= 64

    def slab_k(self, form: TileFormat) -> int:
        return max(self.slices * PART_K, form.k)

    def fitted(self, target: Target, dtype: DType, form: TileFormat) -> "PackedTile | None":
        """With as many blocks and then stages as the shared memory holds, up to its own."""
        held_back, slab_k = 1 + (self.multiplier == "WGMMA"), self.slab_k(form)
        sums = self.slices * self.rows * (self.columns + 4) * FLOAT32.itemsize
        most_resident = (
            self.resident_blocks if form.is_plain else min(self.resident_blocks, 256 // self.threads)
        )
        for resident in range(most_resident, 0, -1):
            room = (target.shared_bytes + RESERVED_SHARED_BYTES) // resident - RESERVED_SHARED_BYTES
            for stages in range(self.stages, held_back + (resident > 1), -1):
                slabs = ceil_div((stages - held_back) * self.slices * PART_K, slab_k) + 1
                rings = stages * self.rows * self.slices * PART_K * dtype.itemsize
                rings += slabs * self.columns // STRIP * slab_k // form.k * form.nbytes
                if (nbytes := max(rings, sums)) <= room:
                    return replace(self, stages=stages, resident_blocks=resident, shared_bytes=nbytes)
        return None


_FMA_TILES = (PackedTile(8, "FMA", 2, 4, 2, 900),)
_FEW_ROWS = PackedTile(16, "MMA", 2, 5, 2, 220)
_TF32_TILES = (replace(_FEW_ROWS, part_cycles=480), PackedTile(64, "MMA", 1, 3, 2, 1000))
_MMA_TILES = (_FEW_ROWS, PackedTile(64, "MMA", 1, 4, 2, 480), PackedTile(128, "MMA", 1, 4, 2, 880))
_WGMMA_TILES = (
    _FEW_ROWS,
    PackedTile(64, "WGMMA", 1, 7, 2, 360),
    PackedTile(128, "WGMMA", 1, 7, 1, 600),
    PackedTile(256, "WGMMA", 1, 5, 1, 1080),
)


@functools.cache
def packed_tiles(
    target: Target, dtype: DType, form: TileFormat, on_tensor_cores: bool, with_wgmma: bool
) -> tuple[PackedTile, ...]:
    """Those that fit, fewest rows first. For the widest of GGUF's formats, on the oldest cards, none does."""
    tiles = _TF32_TILES if dtype == FLOAT32 else _WGMMA_TILES if with_wgmma else _MMA_TILES
    fitted = (tile.fitted(target, dtype, form) for tile in (tiles if on_tensor_cores else _FMA_TILES))
    return tuple(filter(None, fitted))


class PackedGemm(NamedTuple):
    """out = epilogue(a @ weights). `a` is a matrix of whole, aligned vectors, and `out` a plane."""

    a: Tensor
    weights: TiledWeights
    epilogue: Epilogue
    out: Tensor

    @property
    def shape(self) -> GemmShape:
        return GemmShape(1, self.a.shape[0], self.weights.columns, self.a.shape[1])


def launch_packed(step: Step, gemm: PackedGemm) -> None:
    if not (gemm.shape.m == 1 and launch_packed_gemv(step, *gemm)):
        launch_best(step, _best(step, gemm, step.target.has_wgmma), None)


def _best(step: Step, gemm: PackedGemm, with_wgmma: bool) -> Candidate:
    a, weights, epilogue, out = gemm
    # Merged layers take TF32 only if each would alone.
    target = step.target.counting(*step.attributes.get(JOINED_COLUMNS, (1, 1)))
    is_float = a.dtype == FLOAT32
    on_tensor_cores = target.uses_tf32(gemm.shape.multiply_adds) if is_float else has_mma(target, a.dtype)
    tiles = packed_tiles(step.target, a.dtype, weights.format, on_tensor_cores, with_wgmma)
    tile, shape = _plan(target.multiprocessors, tiles, weights.format, gemm.shape)
    kernel = _kernel(a.dtype, weights.format, tile, epilogue.index_type(out), epilogue.op)
    launch = functools.partial(_launch_tiles, gemm, kernel, tile, shape)
    if isinstance(kernel, HopperKernel):
        return Candidate(tile.parameter, launch, (kernel, lambda: _best(step, gemm, False)))
    return Candidate(tile.parameter, launch)


@functools.lru_cache(maxsize=4096)
def _plan(
    multiprocessors: int, tiles: tuple[PackedTile, ...], form: TileFormat, whole: GemmShape
) -> tuple[PackedTile, GemmShape]:
    """That with which the busiest multiprocessor should finish first."""

    def split(tile: PackedTile) -> GemmShape:
        most = multiprocessors * tile.resident_blocks // whole.tiles(tile.rows, tile.columns)
        most = min(most, whole.k // _LEAST_K_IN_SPLIT, _MOST_SPLITS)
        return whole.split_k(most if tile.allows_split_k else 1, tile.slab_k(form))

    def cycles(tile: PackedTile) -> float:
        shape = split(tile)
        blocks = ceil_div(shape.tiles(tile.rows, tile.columns) * shape.splits, multiprocessors)
        ends = _CYCLES_TO_START + _CYCLES_TO_STORE_A_ROW * tile.rows + _CYCLES_TO_REDUCE * (shape.splits > 1)
        loops = blocks * shape.k_per_split / PART_K * tile.part_cycles
        return loops + ceil_div(blocks, tile.resident_blocks) * ends

    best = min(tiles, key=cycles)
    return best, split(best)


@functools.lru_cache(maxsize=4096)
def _kernel(dtype: DType, form: TileFormat, tile: PackedTile, index_type: str, op: EpilogueOp) -> Kernel:
    parameters = dtype, form.parameter, tile.parameter, index_type, epilogue_parameter(op)
    kernel = instance("quantization/packed_gemm.cu", "matmul_packed", *parameters)
    if tile.multiplier != "WGMMA":
        return kernel
    return HopperKernel.of(kernel, functools.partial(_trial, dtype, form, tile, op))


def _launch_tiles(gemm: PackedGemm, kernel: Kernel, tile: PackedTile, shape: GemmShape, step: Step) -> None:
    tiles = shape.tiles(tile.rows, tile.columns)
    step.launch(
        kernel,
        tiles * shape.splits,
        tile.threads,
        read(gemm.a),
        gemm.a.strides[0],
        *shape[1:4],
        divisor(ceil_div(shape.n, tile.columns)),
        shape.split_k_argument(step, FLOAT32, tiles, tile.rows * tile.columns),
        gemm.weights.argument,
        gemm.epilogue.argument(step, gemm.out),
        shared_bytes=tile.shared_bytes,
        multiply_adds=shape.multiply_adds,
    )


def _trial(
    dtype: DType, form: TileFormat, tile: PackedTile, op: EpilogueOp, kernel: HopperKernel, step: Step
) -> TuningProblem:
    """Against mma.sync, which rounds the weights alike. M, N and K end inside a tile, and the rings wrap."""
    m, n, k = tile.rows + 24, tile.columns + 24, (tile.stages + 1) * PART_K - 8
    shape = ceil_div(n, STRIP), ceil_div(k, form.k), form.nbytes
    noise, (mask, bits) = np.random.default_rng(0).integers(0, 256, shape, UINT8), form.tame
    tiles = Tensor.constant("weights", noise & mask | bits)
    out = Tensor.allocate("results", op.formula.dtype, (m, n // op.sums))
    a, epilogue = Tensor.allocate("factors", dtype, (m, k)), trial_epilogue(op, None, out)
    gemm = PackedGemm(a, TiledWeights(form, tiles, n), epilogue, out)
    launch = functools.partial(_launch_tiles, gemm, kernel, tile, gemm.shape.split_k(1, tile.slab_k(form)))
    return TuningProblem(kernel.expression, _best(step, gemm, False), [Candidate("wgmma", launch)], out, k)
