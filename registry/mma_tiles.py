"""The host side of kernels/mma_tiles.cuh: the choice of a tile, and of parts of the depth."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ep_cuda.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument
from ep_cuda.registry.launching import ceil_div, divisor
from ep_cuda.registry.product_parts import Work
from ep_cuda.registry.step import Step
from ep_cuda.registry.target import Target

_SLAB_BYTES = 128
_BAND = 16
_FEWEST_STAGES = 3  # with fewer, a slab has less than a slab's time to arrive
_SUM_BYTES = 4
_FIRST_WITH_MMA, _FIRST_WITH_ASYNC_COPIES = 75, 80
# The hardware keeps this much shared memory for each block, beside what the block asks for.
_RESERVED_SHARED_BYTES = 1024
# The largest tile pays for its lonely prologue and epilogue only over this many slabs.
_FEWEST_SLABS_FOR_LARGEST = 32
_FEWEST_COLUMNS_FOR_LARGEST = 1024
# With more, the next tile fills the GPU from about a hundred rows on.
_MOST_COLUMNS_FOR_SMALLEST = 512

# Estimates for an H100, in cycles.
_LATENCY = 1200  # from a block's start to its first slab, and from its last to its end
_CYCLES_FOR_A_SUM = 1 / 8  # in the epilogue
_HAND_OVER = 2000  # two fences, an atomic, and a trip to L2 each way
_CYCLES_FOR_A_PART = 250


@dataclass(frozen=True)
class MmaTile:
    rows: int
    columns: int
    warps_down: int
    warps_across: int
    stages: int
    resident_blocks: int
    # What a slab takes: the largest tiles are bound by mma, and the others by L2 and by shared memory.
    slab_cycles: int

    @functools.cached_property
    def parameter(self) -> str:
        """The MmaTile<...> for `instance`."""
        shape = self.rows, self.columns, self.warps_down, self.warps_across, self.stages, self.resident_blocks
        return f"MmaTile<{', '.join(map(str, shape))}>"

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * _SLAB_BYTES

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, self.rows * self.columns * _SUM_BYTES)

    @property
    def has_parts(self) -> bool:
        return self.rows * self.columns <= 64 * 64


_LARGEST = MmaTile(128, 256, 2, 4, 4, 1, 1750)
_SMALLEST = MmaTile(16, 32, 1, 2, 8, 4, 140)
_TILES = (
    _LARGEST,
    MmaTile(128, 128, 2, 2, 3, 2, 930),
    MmaTile(128, 64, 2, 2, 4, 2, 560),
    MmaTile(64, 64, 2, 2, 6, 2, 350),
    MmaTile(32, 32, 2, 2, 8, 3, 170),
    _SMALLEST,
)


@dataclass(frozen=True)
class MmaPlan:
    tile: MmaTile
    work: Work

    @property
    def name(self) -> str:
        return f"mma {self.tile.rows}x{self.tile.columns} in {self.work.parts}"

    @functools.cached_property
    def tiles(self) -> int:
        return self.work.tiles(self.tile.rows, self.tile.columns)

    def launch(self, step: Step, kernel: Kernel, *arguments: Argument) -> None:
        """The kernel's first parameter is an MmaTiling, and `arguments` follow it."""
        tile, work = self.tile, self.work
        tiling = (
            work.rows,
            work.columns,
            work.depth,
            work.new_parts(step, FLOAT32, self.tiles, tile.rows * tile.columns),
            divisor(self.tiles // work.matrices),
            divisor(_BAND * ceil_div(work.columns, tile.columns)),
        )
        blocks = self.tiles * work.parts
        step.launch(kernel, blocks, tile.threads, tiling, *arguments, shared_bytes=tile.shared_bytes)


def has_mma(target: Target, dtype: DType) -> bool:
    """Whether tensor cores take such factors. For float32, ask `target.uses_tf32` about each product too."""
    if dtype == FLOAT32:
        return target.has_tf32
    if dtype == BFLOAT16:
        return target.architecture >= _FIRST_WITH_ASYNC_COPIES
    return (dtype == FLOAT16 or dtype.itemsize == 1) and target.architecture >= _FIRST_WITH_MMA


@functools.cache
def every_tile(target: Target, dtype: DType) -> tuple[MmaTile, ...]:
    """Those that fit the target, largest first."""
    return tuple(filter(None, (_fitted(tile, target, dtype) for tile in _TILES)))


def _fitted(tile: MmaTile, target: Target, dtype: DType) -> MmaTile | None:
    is_async, room = (
        target.architecture >= _FIRST_WITH_ASYNC_COPIES,
        target.shared_bytes + _RESERVED_SHARED_BYTES,
    )
    share = room // tile.resident_blocks - _RESERVED_SHARED_BYTES
    stages = min(tile.stages, max(share // tile.stage_bytes, _FEWEST_STAGES)) if is_async else 2
    fitted = replace(tile, stages=stages)
    resident = min(tile.resident_blocks, room // (fitted.shared_bytes + _RESERVED_SHARED_BYTES))
    # Slabs in flight, or the sums of lines, need registers that 64 x 64 sums for a warp do not leave.
    needs_registers = not is_async or dtype.itemsize == 1
    if not resident or (tile is _LARGEST and needs_registers):
        return None
    if tile.columns == 128 and (
        needs_registers or resident == 1
    ):  # alone, four warps would hide too few waits
        return replace(fitted, warps_across=4, resident_blocks=1)
    return replace(fitted, resident_blocks=resident)


@functools.lru_cache(maxsize=1024)
def usual_tiles(target: Target, dtype: DType, columns: int | None, depth: int | None) -> tuple[MmaTile, ...]:
    """Those among which `best_plan` chooses, whatever the rows. None stands for a size that is not known yet.

    Each costs a compilation at load, so a tile that would seldom win is left to timing.
    """
    is_long = depth is None or depth * dtype.itemsize >= _FEWEST_SLABS_FOR_LARGEST * _SLAB_BYTES

    def is_usual(tile: MmaTile) -> bool:
        if tile.columns == _LARGEST.columns:
            return is_long and (columns is None or columns >= _FEWEST_COLUMNS_FOR_LARGEST)
        if tile.rows == _SMALLEST.rows:
            return columns is None or columns <= _MOST_COLUMNS_FOR_SMALLEST
        return tile.columns == _SMALLEST.columns or columns is None or columns > tile.columns // 2

    return tuple(filter(is_usual, every_tile(target, dtype)))


@functools.lru_cache(maxsize=4096)
def best_plan(target: Target, dtype: DType, work: Work) -> MmaPlan:
    """For work that is not empty, and whose sizes are below 2**31."""
    tiles = usual_tiles(target, dtype, work.columns, work.depth)
    plans = (plan for tile in tiles for plan in _plans(target, dtype, work, tile))
    return min(plans, key=lambda plan: _cycles(target, dtype, plan))


def rival_plans(target: Target, dtype: DType, work: Work) -> list[MmaPlan]:
    """Those worth timing."""
    plans = [plan for tile in every_tile(target, dtype) for plan in _plans(target, dtype, work, tile)]
    bound = 2 * _cycles(target, dtype, best_plan(target, dtype, work))
    return [plan for plan in plans if _cycles(target, dtype, plan) <= bound]


def _plans(target: Target, dtype: DType, work: Work, tile: MmaTile) -> Iterator[MmaPlan]:
    """Parts fill at most one wave of blocks, which bounds their scratch to about 2 MB."""
    most = target.multiprocessors // work.tiles(tile.rows, tile.columns) if tile.has_parts else 1
    counts = (1, most // 2, most) if most > 1 else (1,)
    for cut in dict.fromkeys(work.cut(parts, _SLAB_BYTES // dtype.itemsize) for parts in counts):
        yield MmaPlan(tile, cut)


def _cycles(target: Target, dtype: DType, plan: MmaPlan) -> float:
    tile, work = plan.tile, plan.work
    blocks = ceil_div(plan.tiles * work.parts, target.multiprocessors)  # of the busiest multiprocessor
    slabs = work.part_depth * dtype.itemsize // _SLAB_BYTES
    # Blocks that share a multiprocessor hide each other's waits.
    waits = ceil_div(blocks, tile.resident_blocks) * (_LATENCY + tile.rows * tile.columns * _CYCLES_FOR_A_SUM)
    hand_over = _HAND_OVER + work.parts * _CYCLES_FOR_A_PART * tile.rows * tile.columns / 64**2
    return blocks * slabs * tile.slab_cycles + waits + (work.parts > 1) * hand_over
