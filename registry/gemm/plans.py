"""The choice of a tile and of split-K on the tensor cores, for GEMM and for convolution."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ep_cuda.core.dtypes import FLOAT8S, FLOAT32, DType
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument
from ep_cuda.registry.base.candidates import Candidate, HopperKernel
from ep_cuda.registry.base.launching import ceil_div, divisor
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.target import Target
from ep_cuda.registry.gemm.split_k import GemmShape
from ep_cuda.registry.gemm.tiles import (
    FLOAT8_WGMMA_TILES,
    K_TILE_BYTES,
    WGMMA_TILES,
    MmaTile,
    Tile,
    WgmmaTile,
    mma_tiles,
)

_BAND = 16  # as in kernels/gemm/tile_scheduler.cuh
# The largest tile pays for a prologue and an epilogue that nothing overlaps only over this many K tiles.
_FEWEST_K_TILES_FOR_LARGEST = 32
_LEAST_N_FOR_LARGEST = 1024
# With more, the next tile fills the GPU from about a hundred rows on.
_MOST_N_FOR_SMALLEST = 512

# Split-K on an H100, in cycles.
_CYCLES_TO_REDUCE = 2200  # two fences, an atomic, and a trip to L2 each way
_CYCLES_FOR_A_SPLIT = 600  # of 64 x 64


class GemmKind(NamedTuple):
    """What the choice depends on beside the sizes."""

    dtype: DType  # of the operands
    has_tma: bool = False  # whether TMA can load both
    is_b_mn_major: bool = False  # wgmma then takes it 64 columns at a time
    instructions: int = 4  # in the epilogue, for each sum
    has_zero_points: bool = False  # that the main loop must take off
    run: int = 0  # for wgmma, if its epilogue can store straight from the registers


@dataclass(frozen=True)
class Plan:
    tile: Tile
    shape: GemmShape

    @property
    def name(self) -> str:
        return f"{self.tile.instruction} {self.tile.rows}x{self.tile.columns} in {self.shape.splits}"

    @functools.cached_property
    def tiles(self) -> int:
        """Those of a cluster count as one."""
        return self.shape.tiles(self.tile.rows, self.tile.cluster * self.tile.columns)

    def launch(self, step: Step, kernel: Kernel, *arguments: Argument, multiply_adds: int = 0) -> None:
        """The kernel's first parameter is an MmaTiling, and `arguments` follow it."""
        tile, shape = self.tile, self.shape
        last_band, last_row = divmod(ceil_div(shape.m, tile.rows) - 1, _BAND)
        tiling = (
            shape.m,
            shape.n,
            shape.k,
            shape.split_k_argument(step, FLOAT32, self.tiles, tile.rows * tile.columns),
            divisor(self.tiles // shape.batch),
            divisor(_BAND * ceil_div(shape.n, tile.cluster * tile.columns)),
            last_band,
            divisor(last_row + 1),
            self.tiles * shape.splits,
        )
        step.launch(
            kernel,
            tile.blocks(self.tiles * shape.splits, step.target.multiprocessors),
            tile.threads,
            tiling,
            *arguments,
            shared_bytes=tile.shared_bytes,
            multiply_adds=multiply_adds or shape.multiply_adds,
        )


class TensorCoreCandidates(NamedTuple):
    """For one GEMM, explicit or implicit."""

    target: Target
    kind: GemmKind
    shape: GemmShape
    launch_mma: Callable[[Plan, Step], None]
    wgmma_kernel: Callable[[WgmmaTile], HopperKernel]
    launch_wgmma: Callable[[HopperKernel, Plan, Step], None]

    def best(self) -> Candidate:
        return self._candidate(best_plan(self.target, self.kind, self.shape))

    def worth_timing(self) -> list[Candidate]:
        target, kind, shape = self[:3]
        bound = 2 * _cycles(target, kind, best_plan(target, kind, shape))
        tiles = possible_tiles(target, kind, shape.n)
        plans = (plan for tile in tiles for plan in _plans(target, kind, shape, tile))
        return [self._candidate(plan) for plan in plans if _cycles(target, kind, plan) <= bound]

    def _candidate(self, plan: Plan) -> Candidate:
        if not isinstance(plan.tile, WgmmaTile):
            return Candidate(plan.name, functools.partial(self.launch_mma, plan))
        kernel = self.wgmma_kernel(plan.tile)
        launch = functools.partial(self.launch_wgmma, kernel, plan)
        return Candidate(plan.name, launch, (kernel, self._best_without_tma))

    def _best_without_tma(self) -> Candidate:
        return self._replace(kind=self.kind._replace(has_tma=False)).best()


def possible_tiles(target: Target, kind: GemmKind, n: int) -> list[Tile]:
    def is_possible(tile: WgmmaTile) -> bool:
        # For zero points, a thread sums up each column.
        is_too_wide = kind.has_zero_points and tile.columns > 128
        return kind.has_tma and not is_too_wide and not (kind.is_b_mn_major and tile.columns % 64)

    def fitted(tile: WgmmaTile) -> WgmmaTile:
        """Neighbours in a row share A. Sharing B gains little, since L2 serves all its readers at once."""
        is_paired = tile.rows == 128 and ceil_div(n, tile.columns) % 2 == 0
        return replace(tile, run=min(kind.run, tile.columns // 4), cluster=1 + is_paired)

    is_float8 = kind.dtype in FLOAT8S
    on_hopper = filter(is_possible, FLOAT8_WGMMA_TILES if is_float8 else WGMMA_TILES)
    return [*map(fitted, on_hopper), *mma_tiles(target, kind.has_zero_points or is_float8)]


@functools.lru_cache(maxsize=1024)
def _usual_tiles(target: Target, kind: GemmKind, n: int, k: int) -> tuple[Tile, ...]:
    """Each costs a compilation, so a tile that would seldom win is left to autotuning."""
    is_long = k * kind.dtype.itemsize >= _FEWEST_K_TILES_FOR_LARGEST * K_TILE_BYTES

    def is_usual(tile: Tile) -> bool:
        if kind.has_tma and isinstance(tile, MmaTile):  # it may win alone, but loses among other launches
            return False
        if tile.columns == 256:
            return is_long and n >= _LEAST_N_FOR_LARGEST
        if tile.columns == 192:
            return n >= _LEAST_N_FOR_LARGEST or n % 192 == 0
        if tile.rows == 192:  # with one column of tiles, only their height can fill the last wave
            return tile.columns // 2 < n <= tile.columns
        if tile.rows == 16:
            return n <= _MOST_N_FOR_SMALLEST
        return tile.columns == 32 or n > tile.columns // 2 or (kind.is_b_mn_major and tile.rows == 64)

    return tuple(filter(is_usual, possible_tiles(target, kind, n)))


@functools.lru_cache(maxsize=4096)
def best_plan(target: Target, kind: GemmKind, shape: GemmShape) -> Plan:
    """For a GEMM that is not empty, and whose sizes are below 2**31."""
    tiles = _usual_tiles(target, kind, shape.n, shape.k)
    plans = (plan for tile in tiles for plan in _plans(target, kind, shape, tile))
    return min(plans, key=lambda plan: _cycles(target, kind, plan))


def _plans(target: Target, kind: GemmKind, shape: GemmShape, tile: Tile) -> Iterator[Plan]:
    """Split-K fills at most one wave of blocks, which bounds its scratch to about 2 MB."""
    most = target.multiprocessors // shape.tiles(tile.rows, tile.columns) if tile.allows_split_k else 1
    counts = (1, most // 2, most) if most > 1 else (1,)
    for split in dict.fromkeys(shape.split_k(count, K_TILE_BYTES // kind.dtype.itemsize) for count in counts):
        yield Plan(tile, split)


def _cycles(target: Target, kind: GemmKind, plan: Plan) -> float:
    """Those of the busiest multiprocessor, so a nearly empty last wave costs as much as a full one."""
    tile, shape = plan.tile, plan.shape
    waves = plan.tiles * tile.cluster * shape.splits / target.multiprocessors
    k_tiles = shape.k_per_split * kind.dtype.itemsize // K_TILE_BYTES
    reduction = _CYCLES_TO_REDUCE + shape.splits * _CYCLES_FOR_A_SPLIT * tile.rows * tile.columns / 64**2
    return tile.cycles(waves, k_tiles, shape, kind.instructions) + (shape.splits > 1) * reduction
