"""The launches of kernels/attention.cu."""

import math
from typing import NamedTuple

from ep_cuda.core.dtypes import FLOAT32, DType
from ep_cuda.core.sizes import Size
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import read, write
from ep_cuda.registry.attention_scores import Attention, ScoreRule
from ep_cuda.registry.launching import THREADS, ceil_div, divisor, instance, vector_length
from ep_cuda.registry.step import Step
from ep_cuda.registry.strided_rows import strided_rows
from ep_cuda.registry.target import Target

_TEAM = 16
# A team takes several rows to share its loads of K and V, or one where there are few, as in decoding.
_MANY_ROWS, _ONE_ROW = 4, 1
_SQUARES = 2
_RESIDENT_BLOCKS = 2
# A split of the keys must repay its share of the merge.
_MOST_SPLITS, _FEWEST_TILES_IN_A_SPLIT = 32, 2
# The kernels add up to three positions in 32 bits.
_LONGEST_AXIS = 2**29


class Kernels(NamedTuple):
    query: DType
    value: DType
    result: DType
    computed: DType
    rule: ScoreRule

    def attend(self, rows: int) -> Kernel:
        types = self.query, self.value, self.result
        return instance("attention.cu", "attend", *types, self.rule.parameter, self.computed, rows, _SQUARES)

    def merge_splits(self) -> Kernel:
        undefined = str(self.rule.undefined)
        return instance("attention.cu", "merge_splits", self.result, self.computed, undefined, THREADS)

    def write_scores(self) -> Kernel:
        rule = self.rule.parameter
        return instance("attention.cu", "write_scores", self.query, rule, self.computed, _MANY_ROWS)

    def team_rows(self) -> list[int]:
        """Several rows of doubles would not fit a thread's registers."""
        return [_ONE_ROW, _MANY_ROWS] if self.computed == FLOAT32 else [_ONE_ROW]

    def for_any_length(self, target: Target, size: Size, value_size: Size) -> list[Kernel]:
        return [*map(self.attend, self.team_rows()), self.merge_splits()]

    @property
    def side(self) -> int:
        return _TEAM * vector_length(self.computed)


def attend(
    step: Step, kernels: Kernels, attention: Attention, keeps_statistics: bool = False
) -> Tensor | None:
    y, keys = attention.y, attention.k.shape[2]
    if not math.prod(y.shape[:3]):
        return None
    step.require(
        max(attention.rows, *attention.k.shape[2:], y.shape[3]) < _LONGEST_AXIS,
        f"sequences and heads must be shorter than {_LONGEST_AXIS:,}",
    )
    multiprocessors, computed, size = step.target.multiprocessors, kernels.computed, y.shape[3]
    fills_large_tiles = (
        attention.rows > 2 * _TEAM and 2 * attention.row_blocks(_TEAM * _MANY_ROWS) >= multiprocessors
    )
    team_rows = kernels.team_rows()[-1] if fills_large_tiles else _ONE_ROW
    column_tiles = max(ceil_div(size, _SQUARES * kernels.side), 1)
    blocks = attention.row_blocks(_TEAM * team_rows) * column_tiles
    worthwhile = min(keys // (_FEWEST_TILES_IN_A_SPLIT * kernels.side), _MOST_SPLITS)
    splits = 1 if keeps_statistics else max(min(_RESIDENT_BLOCKS * multiprocessors // blocks, worthwhile), 1)

    sums = step.new_scratch(computed, (splits, *y.shape)) if splits > 1 else None
    statistics = step.new_scratch(computed, (splits, *y.shape[:3], 2)) if sums or keeps_statistics else None
    step.launch(
        kernels.attend(team_rows),
        blocks * splits,
        _TEAM * _TEAM,
        attention.scoring(step, kernels.rule, _TEAM * team_rows),
        strided_rows(read, attention.v, 3),
        strided_rows(write, None if sums else y, 3),
        (strided_rows(write, sums, 4), strided_rows(write, statistics, 4)),
        size,
        divisor(column_tiles),
        divisor(splits),
    )
    if sums:
        row_vectors = ceil_div(size, vector_length(computed))
        tasks = math.prod(y.shape[:3]) * row_vectors
        step.launch(
            kernels.merge_splits(),
            ceil_div(tasks, THREADS),
            THREADS,
            strided_rows(write, y, 3),
            (strided_rows(read, sums, 4), strided_rows(read, statistics, 4)),
            splits,
            size,
            tasks,
            *map(divisor, (row_vectors, y.shape[2], y.shape[1])),
        )
    return statistics


def write_scores(
    step: Step, kernels: Kernels, attention: Attention, scores: Tensor, statistics: Tensor | None, stage: int
) -> None:
    key_tiles, block_rows = ceil_div(attention.k.shape[2], kernels.side), _TEAM * _MANY_ROWS
    step.launch(
        kernels.write_scores(),
        attention.row_blocks(block_rows) * key_tiles,
        _TEAM * _TEAM,
        attention.scoring(step, kernels.rule, block_rows),
        strided_rows(write, scores, 3),
        strided_rows(read, statistics, 4),
        divisor(key_tiles),
        stage,
    )
