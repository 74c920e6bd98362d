"""The tiles of kernels/gemm/mma_tiles.cuh and wgmma_tiles.cuh, and the cycles that each should take."""

import functools
import math
from dataclasses import dataclass, replace

from ep_cuda.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ep_cuda.device.kernel import Kernel, Source
from ep_cuda.registry.base.launching import ceil_div
from ep_cuda.registry.base.target import Target
from ep_cuda.registry.gemm.split_k import GemmShape

K_TILE_BYTES = 128
_FEWEST_STAGES = 3  # with fewer, a K tile has less than a K tile's time to arrive
_FIRST_WITH_MMA, FIRST_WITH_CP_ASYNC = 75, 80
# The hardware keeps this much shared memory for each block, beside what the block asks for.
RESERVED_SHARED_BYTES = 1024  # for each block
_HOPPER_SHARED_BYTES, _MOST_STAGES = 228 << 10, 9

# For a multiprocessor of an H100, in cycles or for each cycle. Those of wgmma are fitted to measurements.
_LATENCY = 1200  # from a block's start to its first K tile, and from its last to its end
_CYCLES_FOR_AN_INSTRUCTION = 1 / 80  # of one lane, in the epilogue of mma.sync
_LANES_BUSY = {4: 55, 8: 90, 12: 70}  # of 128, by the warps in an epilogue. Twelve are short of registers.
_HALF_MULTIPLY_ADDS = 2048  # and half as many in TF32, or twice as many of bytes
_BYTES_FROM_L2, _MOST_BYTES_FROM_L2 = 44, 64  # while all multiprocessors ask, and while few do
_CYCLES_FOR_A_TILE = 500  # to find it, its operands and their addresses
_WGMMA_LATENCY, _FEWEST_CYCLES_FOR_A_K_TILE = 100, 190


@dataclass(frozen=True)
class MmaTile:
    rows: int
    columns: int
    warps_down: int
    warps_across: int
    stages: int
    resident_blocks: int
    # The largest tiles are bound by mma, and the others by L2 and by shared memory.
    k_tile_cycles: int

    instruction = "mma"
    cluster = 1

    @functools.cached_property
    def parameter(self) -> str:
        """The MmaTile<...> for `instance`."""
        shape = self.rows, self.columns, self.warps_down, self.warps_across, self.stages, self.resident_blocks
        return f"MmaTile<{', '.join(map(str, shape))}>"

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * K_TILE_BYTES  # the epilogue stages sums there too

    @property
    def allows_split_k(self) -> bool:
        return self.rows * self.columns <= 64 * 64

    def blocks(self, tiles: int, multiprocessors: int) -> int:
        return tiles

    def cycles(self, waves: float, k_tiles: int, shape: GemmShape, instructions: int) -> float:
        """For the busiest multiprocessor. Blocks that share it hide each other's waits."""
        tiles = math.ceil(waves)
        epilogue = self.rows * self.columns * instructions * _CYCLES_FOR_AN_INSTRUCTION
        rounds = ceil_div(tiles, self.resident_blocks)
        return tiles * k_tiles * self.k_tile_cycles + rounds * (_LATENCY + epilogue)


@dataclass(frozen=True)
class WgmmaTile:
    rows: int
    columns: int
    consumers: int  # warpgroups
    is_ping_pong: bool
    cluster: int = 1  # blocks with tiles side by side, which share A
    promotes: bool = False  # whether it adds each K tile's sums to its totals on the CUDA cores
    run: int = 0  # the sums that a lane stores straight from its registers, or 0 if they are staged

    instruction = "wgmma"

    @functools.cached_property
    def parameter(self) -> str:
        """The WgmmaTile<...> for `instance`."""
        shape = self.rows, self.columns, self.consumers, int(self.is_ping_pong), self.stages
        return f"WgmmaTile<{', '.join(map(str, (*shape, self.cluster, self.run)))}>"

    def in_clusters(self, kernel: Kernel) -> Kernel:
        """An attribute cannot depend on a template argument for its presence."""
        text = "#define EP_CLUSTERS\n#line 1\n" * (self.cluster > 1) + kernel.source.text
        return kernel._replace(source=Source(kernel.source.name, text))

    @property
    def allows_split_k(self) -> bool:
        return self.consumers == 1

    @property
    def boxes(self) -> tuple[int, int]:
        """The rows of A and of B that one block loads."""
        return self.rows // self.cluster, self.columns

    @property
    def resident_blocks(self) -> int:
        return 2 if self.consumers == 1 else 1

    @property
    def threads(self) -> int:
        return 192 if self.consumers == 1 else 128 * (self.consumers + 1)

    @functools.cached_property
    def stages(self) -> int:
        room = _HOPPER_SHARED_BYTES // self.resident_blocks - RESERVED_SHARED_BYTES
        return min((room - self._bytes_beside_ring) // self._stage_bytes, _MOST_STAGES)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes + self._bytes_beside_ring

    @property
    def _stage_bytes(self) -> int:
        return (self.rows + self.columns) * K_TILE_BYTES + 16

    @property
    def _bytes_beside_ring(self) -> int:
        staging = 4 * 16 * min(self.columns, 64) * FLOAT32.itemsize + 8 * min(self.columns, 128)
        return 16 + (0 if self.run else self.consumers * staging)

    def blocks(self, tiles: int, multiprocessors: int) -> int:
        """They are persistent. `tiles` counts those of a cluster as one."""
        return self.cluster * min(tiles, max(self.resident_blocks * multiprocessors // self.cluster, 1))

    def cycles(self, waves: float, k_tiles: int, shape: GemmShape, instructions: int) -> float:
        """For the busiest multiprocessor, with `instructions` in the epilogue for each sum."""
        tiles, (rows, columns) = math.ceil(waves), map(min, self.boxes, (shape.m, shape.n))
        row_cycles = K_TILE_BYTES / min(_BYTES_FROM_L2 / min(waves, 1), _MOST_BYTES_FROM_L2)
        multiplying = self.rows * self.columns * (K_TILE_BYTES // 2) / _HALF_MULTIPLY_ADDS
        if self.promotes and (self.is_ping_pong or self.consumers == 1):  # no other consumer fills the gap
            multiplying += _WGMMA_LATENCY + self.rows * self.columns / 128
        multiplying = max(multiplying, _FEWEST_CYCLES_FOR_A_K_TILE)
        k_tile = max(multiplying, (rows + columns) * row_cycles)
        warps = 4 if self.is_ping_pong else 4 * self.consumers
        loop = k_tiles * k_tile
        epilogue = _CYCLES_FOR_A_TILE + self.rows * self.columns * instructions / _LANES_BUSY[warps]
        if self.consumers == 1:
            # The first stages' weights arrive during the launch before. Two blocks hide each other's waits.
            with_weights = max(multiplying, rows * row_cycles)
            early = min(k_tiles, self.stages) * (k_tile - with_weights)
            return tiles * loop - early + ceil_div(tiles, self.resident_blocks) * (_LATENCY + epilogue)
        period = max(loop, (loop + epilogue) / 2) if self.is_ping_pong else loop + epilogue
        return _LATENCY + loop + epilogue + (tiles - 1) * period


Tile = MmaTile | WgmmaTile

# Largest first. Sides of 256, 192 and 128 together fill the last wave of most GEMMs.
WGMMA_TILES = (
    WgmmaTile(128, 256, 2, False),
    WgmmaTile(128, 192, 2, False),
    WgmmaTile(192, 128, 3, False),
    WgmmaTile(128, 128, 2, True),
    WgmmaTile(128, 64, 2, True),
    WgmmaTile(64, 64, 1, False),
    WgmmaTile(64, 32, 1, False),
)
# Float8 holds its sums twice, so a consumer takes at most 64 x 192.
FLOAT8_WGMMA_TILES = (
    WgmmaTile(128, 192, 2, False, promotes=True),
    WgmmaTile(128, 128, 2, False, promotes=True),
    WgmmaTile(128, 64, 2, True, promotes=True),
    WgmmaTile(64, 64, 1, False, promotes=True),
    WgmmaTile(64, 32, 1, False, promotes=True),
)
_MMA_TILES = (
    MmaTile(128, 256, 2, 4, 4, 1, 1750),
    MmaTile(128, 128, 2, 2, 3, 2, 930),
    MmaTile(128, 64, 2, 2, 4, 2, 560),
    MmaTile(64, 64, 2, 2, 6, 2, 350),
    MmaTile(32, 32, 2, 2, 8, 3, 170),
    MmaTile(16, 32, 1, 2, 8, 4, 140),
)


def has_mma(target: Target, dtype: DType) -> bool:
    """Whether tensor cores take such operands. For float32, ask `target.uses_tf32` about each GEMM too."""
    if dtype == FLOAT32:
        return target.has_tf32
    if dtype == BFLOAT16:
        return target.architecture >= FIRST_WITH_CP_ASYNC
    return (dtype == FLOAT16 or dtype.itemsize == 1) and target.architecture >= _FIRST_WITH_MMA


@functools.cache
def mma_tiles(target: Target, works_on_fragments: bool) -> tuple[MmaTile, ...]:
    """Those that fit the target, largest first. Zero points and float8 take work beside the MMAs."""
    return tuple(filter(None, (_fitted(tile, target, works_on_fragments) for tile in _MMA_TILES)))


def _fitted(tile: MmaTile, target: Target, works_on_fragments: bool) -> MmaTile | None:
    is_async = target.architecture >= FIRST_WITH_CP_ASYNC
    room = target.shared_bytes + RESERVED_SHARED_BYTES
    share = room // tile.resident_blocks - RESERVED_SHARED_BYTES
    most_stages = max(share * tile.stages // tile.shared_bytes, _FEWEST_STAGES)
    fitted = replace(tile, stages=min(tile.stages, most_stages) if is_async else 2)
    resident = min(tile.resident_blocks, room // (fitted.shared_bytes + RESERVED_SHARED_BYTES))
    # K tiles in flight, or that work, need registers that a warp tile of 64 x 64 lacks.
    needs_registers = not is_async or works_on_fragments
    if not resident or (tile.columns == 256 and needs_registers):
        return None
    if tile.columns == 128 and (needs_registers or resident == 1):
        return replace(fitted, warps_across=4, resident_blocks=1)  # alone, four warps hide too few waits
    return replace(fitted, resident_blocks=resident)
