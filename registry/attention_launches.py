"""The launches of kernels/attention.cu, for tensors of shape [batch, head, position, element]."""

import math
from dataclasses import dataclass

from ep_cuda.core.dtypes import BOOL, FLOAT32, DType
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.launching import THREADS, ceil_div, divisor, instance, vector_length
from ep_cuda.registry.step import Step
from ep_cuda.registry.strided_rows import strided_rows

PROBABILITIES = 3  # the last stage of the scores

_TEAM = 16
# A team takes several rows to share its loads of K and V, or one where there are few, as in decoding.
_MANY_ROWS, _ONE_ROW = 4, 1
_SQUARES = 2
_RESIDENT_BLOCKS = 2
# A split of the keys must repay its share of the merge.
_MOST_SPLITS, _FEWEST_TILES_IN_A_SPLIT = 32, 2
# The kernels add up to three positions in 32 bits.
_LONGEST_AXIS = 2**29


@dataclass(frozen=True)
class Types:
    query: DType
    value: DType
    bias: DType
    computed: DType

    def attend(self, rows: int) -> Kernel:
        return instance(
            "attention.cu", "attend", self.query, self.value, self.bias, self.computed, rows, _SQUARES
        )

    def merge_splits(self) -> Kernel:
        return instance("attention.cu", "merge_splits", self.query, self.computed, THREADS)

    def write_scores(self) -> Kernel:
        return instance("attention.cu", "write_scores", self.query, self.bias, self.computed, _MANY_ROWS)

    def team_rows(self) -> list[int]:
        """Several rows of doubles would not fit a thread's registers."""
        return [_ONE_ROW, _MANY_ROWS] if self.computed == FLOAT32 else [_ONE_ROW]

    def for_any_size(self) -> list[Kernel]:
        return [*map(self.attend, self.team_rows()), self.merge_splits()]


@dataclass(frozen=True, kw_only=True)
class Attention:
    types: Types
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # of rank 4; the keys beyond its last axis are masked
    unpadded_lengths: Tensor | None
    past_length: int
    # How far from its own position a query sees, or -1 for no limit.
    left: int
    right: int
    scale: float
    softcap: float

    def launch(self, step: Step, y: Tensor, scores: Tensor | None, stage: int) -> None:
        if not math.prod(y.shape[:3]):
            return
        step.require(
            max(self._rows, *self.k.shape[2:], y.shape[3]) < _LONGEST_AXIS,
            f"sequences and heads must be shorter than {_LONGEST_AXIS:,}",
        )
        statistics = self._attend(step, y, keeps_statistics=scores is not None and stage == PROBABILITIES)
        if scores is not None:
            key_tiles = ceil_div(self.k.shape[2], self._side)
            step.launch(
                self.types.write_scores(),
                self._row_blocks(_MANY_ROWS) * key_tiles,
                _TEAM * _TEAM,
                self._scoring(step, _MANY_ROWS),
                strided_rows(write, scores, 3),
                strided_rows(read, statistics, 4),
                divisor(key_tiles),
                stage,
            )

    @property
    def _group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    @property
    def _rows(self) -> int:
        """The queries that share a key head."""
        return self._group * self.q.shape[2]

    @property
    def _side(self) -> int:
        return _TEAM * vector_length(self.types.computed)

    def _row_blocks(self, team_rows: int) -> int:
        return math.prod(self.k.shape[:2]) * ceil_div(self._rows, _TEAM * team_rows)

    def _attend(self, step: Step, y: Tensor, keeps_statistics: bool) -> Tensor | None:
        multiprocessors, computed, size = step.target.multiprocessors, self.types.computed, y.shape[3]
        fills_large_tiles = self._rows > 2 * _TEAM and 2 * self._row_blocks(_MANY_ROWS) >= multiprocessors
        team_rows = self.types.team_rows()[-1] if fills_large_tiles else _ONE_ROW
        column_tiles = max(ceil_div(size, _SQUARES * self._side), 1)
        blocks = self._row_blocks(team_rows) * column_tiles
        worthwhile = min(self.k.shape[2] // (_FEWEST_TILES_IN_A_SPLIT * self._side), _MOST_SPLITS)
        splits = (
            1 if keeps_statistics else max(min(_RESIDENT_BLOCKS * multiprocessors // blocks, worthwhile), 1)
        )

        sums = step.new_scratch(computed, (splits, *y.shape)) if splits > 1 else None
        statistics = (
            step.new_scratch(computed, (splits, *y.shape[:3], 2)) if sums or keeps_statistics else None
        )
        step.launch(
            self.types.attend(team_rows),
            blocks * splits,
            _TEAM * _TEAM,
            self._scoring(step, team_rows),
            strided_rows(read, self.v, 3),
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
                self.types.merge_splits(),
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

    def _scoring(self, step: Step, team_rows: int) -> Argument:
        queries, (_, key_heads, keys, size) = self.q.shape[2], self.k.shape
        allowed, bias = (self.mask, None) if self.mask and self.mask.dtype == BOOL else (None, self.mask)
        farthest = queries + keys
        return (
            *(strided_rows(read, tensor, 3) for tensor in (self.q, self.k, allowed, bias)),
            strided_rows(read, self.unpadded_lengths, 1),
            queries,
            keys,
            size,
            self.mask.shape[3] if self.mask else keys,
            self.past_length,
            *(reach if 0 <= reach < farthest else farthest for reach in (self.left, self.right)),
            *map(divisor, (self._group, key_heads, ceil_div(self._rows, _TEAM * team_rows))),
            step.error_word(f"nonpad_kv_seqlen is out of range for {keys} keys"),
            self.scale,
            self.softcap,
        )
