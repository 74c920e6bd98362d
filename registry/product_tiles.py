"""The host side of kernels/product_tiles.cuh: the choice of a tile, and of parts of the depth."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument, Pointer, read, write
from ep_cuda.registry.launching import THREADS, ceil_div, divisor, next_power_of_two, view
from ep_cuda.registry.product_arithmetic import Arithmetic, Family, batch_axes, codec, sum_dtype
from ep_cuda.registry.step import Step

# For each side of a block's square: the side of a thread's patch, and the time that a multiply-add takes,
# relative to the largest square. The times are estimates from the shared-memory loads per multiply-add.
_TILES = {128: (8, 1.0), 64: (4, 1.5), 32: (4, 2.0)}
_SLAB_ELEMENTS = 1024
# The launch that adds the parts takes some 3 microseconds: this many multiply-adds of one multiprocessor.
_TIME_TO_ADD_PARTS = 650_000
_PARTS_PER_THREAD = 8

# The struct that stores the results. Its first member points to them.
Output = tuple[Argument, ...]


@dataclass(frozen=True)
class Operand:
    """A batch of [lines, depth] matrices with a contiguous axis, and [lines, 1] zero points for each."""

    matrices: Tensor
    zero_points: Tensor | None = None

    @property
    def along_depth(self) -> bool:
        line_stride, depth_stride = self.matrices.strides[-2:]
        lines, depth = self.matrices.shape[-2:]
        return depth_stride == 1 or not (line_stride == 1 or (lines == 1 and depth > 1))

    def argument(self, rank: int) -> Argument:
        """A Matrices."""
        matrices = self.matrices
        return (
            *codec(matrices, self.zero_points, rank),
            view(read(matrices), batch_axes(matrices), rank),
            matrices.shape[-2],
            matrices.strides[-2 if self.along_depth else -1],
            int(self.along_depth),
        )


@dataclass(frozen=True)
class Work:
    """A batch of products, and the parts into which their depth is cut."""

    matrices: int
    rows: int
    columns: int
    depth: int
    parts: int = 1
    part_depth: int = 0

    def cut(self, most_parts: int, granule: int) -> "Work":
        """Into parts of whole granules."""
        part_depth = max(ceil_div(self.depth, max(most_parts, 1) * granule), 1) * granule
        return replace(self, parts=max(ceil_div(self.depth, part_depth), 1), part_depth=part_depth)

    def tiles(self, side: int) -> int:
        return self.matrices * ceil_div(self.rows, side) * ceil_div(self.columns, side)

    def new_partial_sums(self, step: Step, family: Family) -> Tensor | None:
        shape = self.matrices, self.parts, self.rows, self.columns
        return step.new_scratch(sum_dtype(family.dtype), shape) if self.parts > 1 else None

    def first_output(self, output: Output) -> Output:
        """A launch that makes partial sums has no leave to touch the results."""
        return output if self.parts == 1 else (0, *output[1:])

    def argument(self, partial_sums: Pointer | None) -> Argument:
        return self.rows, self.columns, self.depth, divisor(self.parts), self.part_depth, partial_sums or 0


def tiled_kernels(family: Family, template: str) -> list[Kernel]:
    """All that `launch_tiles` may choose."""
    tiles = [family.kernel(template, side, _TILES[side][0]) for side in _tile_sides(family)]
    return [*tiles, family.kernel(f"{template}_add_parts")]


def launch_tiles(
    step: Step, family: Family, template: str, work: Work, a: Argument, b: Argument, output: Output
) -> None:
    multiprocessors = step.target.multiprocessors

    def time(plan: tuple[int, Work]) -> float:
        side, cut = plan
        waves = ceil_div(cut.tiles(side) * cut.parts, multiprocessors)
        return waves * side * side * cut.part_depth * _TILES[side][1] + (cut.parts > 1) * _TIME_TO_ADD_PARTS

    side, work = min(_plans(family, work, multiprocessors), key=time)
    sums = work.new_partial_sums(step, family)
    tiling = (
        work.argument(write(sums) if sums else None),
        divisor(ceil_div(work.rows, side)),
        divisor(ceil_div(work.columns, side)),
    )
    kernel = family.kernel(template, side, _TILES[side][0])
    step.launch(kernel, work.tiles(side) * work.parts, THREADS, tiling, a, b, work.first_output(output))
    if sums:
        add_parts(step, family, template, work, sums, output)


def add_parts(step: Step, family: Family, template: str, work: Work, sums: Tensor, output: Output) -> None:
    vectors_in_row = ceil_div(work.columns, 4)
    vectors = work.matrices * work.rows * vectors_in_row
    down = min(next_power_of_two(ceil_div(work.parts, _PARTS_PER_THREAD)), THREADS)
    step.launch(
        family.kernel(f"{template}_add_parts"),
        ceil_div(vectors, THREADS // down),
        (THREADS // down, down, 1),
        work.argument(read(sums)),
        divisor(vectors_in_row),
        divisor(work.rows),
        vectors,
        output,
    )


def _tile_sides(family: Family) -> list[int]:
    """The largest patch leaves too few registers for sums of 8 bytes, and for zero points."""
    is_light = family.arithmetic is Arithmetic.PLAIN and family.dtype.itemsize < 8
    return [side for side, (patch, _) in _TILES.items() if patch == 4 or is_light]


def _plans(family: Family, work: Work, multiprocessors: int) -> Iterator[tuple[int, Work]]:
    """Parts fill at most two waves of blocks, which bounds their scratch to a few megabytes."""
    for side in _tile_sides(family):
        for waves in (0, 1, 2) if _TILES[side][0] == 4 else (0,):
            yield side, work.cut(waves * multiprocessors // work.tiles(side), _SLAB_ELEMENTS // side)
