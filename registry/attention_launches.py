"""The launches of attention, and the choice between the tensor cores and the CUDA cores."""

import zlib
from functools import partial
from typing import NamedTuple

from ep_cuda.core.dtypes import FLOAT32, DType
from ep_cuda.core.sizes import Shape, Size, are_same, provable
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry import attention_mma
from ep_cuda.registry.attention_mma import Tiling, Tilings, has_whole_chunks, tilings
from ep_cuda.registry.attention_scores import Attention, ScoreRule
from ep_cuda.registry.attention_token import Teams, teams_for
from ep_cuda.registry.candidates import Candidate, Contest, launch_best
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
# On the tensor cores a block gets through this many keys in the time that the merge would take.
_FEWEST_KEYS_IN_A_SPLIT = 512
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

    def tilings(self, target: Target, size: Size, value_size: Size) -> Tilings | None:
        if not (self._is_uniform and isinstance(size, int) and isinstance(value_size, int)):
            return None
        return tilings(target, self.query, size, value_size, len(self.rule.formula.operands) > 1)

    def teams(self, q: Shape, v: Shape) -> Teams | None:
        """For one query and more keys, if Q and V may have such shapes."""
        if not self._is_uniform or provable(q[-2] != 1) or are_same(q[-2:-1], v[-2:-1]):
            return None
        heads, key_heads = ((1, *shape)[-3] for shape in (q, v))
        sizes = q[-1], v[-1], heads // key_heads if provable(key_heads > 0) else 1
        return teams_for(self.query, *sizes) if all(isinstance(size, int) for size in sizes) else None

    def for_any_length(self, target: Target, q: Shape, v: Shape) -> list[Kernel]:
        found, teams = self.tilings(target, q[-1], v[-1]), self.teams(q, v)
        kernels = [self.merge_splits(), *([teams.kernel(self.result, self.rule)] if teams else [])]
        if found is None:
            return [*map(self.attend, self.team_rows()), *kernels]
        on_tensor_cores = (tiling.kernel(self.result, self.rule) for tiling in found.favoured)
        return [*on_tensor_cores, self.attend(_ONE_ROW), *kernels]

    @property
    def _is_uniform(self) -> bool:
        return self.query == self.value and self.computed == FLOAT32

    @property
    def side(self) -> int:
        return _TEAM * vector_length(self.computed)


def attend(
    step: Step, kernels: Kernels, attention: Attention, keeps_statistics: bool = False
) -> Tensor | None:
    """Returns each row's largest score and total weight, if they are kept."""
    q, k, v, y = attention.q, attention.k, attention.v, attention.y
    if 0 in y.shape[:3]:
        return None
    step.require(
        max(attention.rows, attention.most_keys, k.shape[3], y.shape[3]) < _LONGEST_AXIS,
        f"sequences and heads must be shorter than {_LONGEST_AXIS:,}",
    )
    target, is_tf32 = step.target, q.dtype == FLOAT32
    if keeps_statistics or not all(map(has_whole_chunks, (q, k, v))):
        return _on_cuda_cores(step, kernels, attention, keeps_statistics=keeps_statistics)
    if q.shape[2] == 1 and attention.most_keys and (teams := kernels.teams(q.shape, v.shape)):
        teams.launch(step, kernels.rule, attention)
        return None
    found = kernels.tilings(target, q.shape[3], v.shape[3])
    if found is None:
        return _on_cuda_cores(step, kernels, attention)
    if q.shape[2] == 1 or (is_tf32 and not target.uses_tf32(attention.multiply_adds)):
        return _on_cuda_cores(step, kernels, attention, team_rows=_ONE_ROW)

    def candidate(tiling: Tiling) -> Candidate:
        return Candidate(
            tiling.name, partial(_on_tensor_cores, kernels=kernels, attention=attention, tiling=tiling)
        )

    def contest() -> Contest:
        def plain(step: Step) -> None:
            _on_cuda_cores(step, kernels, attention)

        rivals = [*map(candidate, (*found.favoured, *found.others))]
        problem, depth = _problem(attention, kernels.rule), max(k.shape[2:])
        return Contest(problem, Candidate("plain", plain), rivals, output=y, depth=depth, tf32=is_tf32)

    favourite = candidate(found.favourite(attention, target.multiprocessors))
    if attention.unpadded_lengths or any(t.is_stretched for t in (q, k, v, *attention.operands)):
        # The work differs between runs, so a timing would tell nothing.
        favourite.launch(step)
    else:
        launch_best(step, favourite, contest)
    return None


def _problem(attention: Attention, rule: ScoreRule) -> str:
    tensors = attention.q, attention.k, attention.v, attention.y, *attention.operands
    window = attention.mask_length, attention.past_length, attention.left, attention.right
    details = repr([rule.parameter.name, window, *((tensor.shape, tensor.strides) for tensor in tensors)])
    q, k = ("x".join(map(str, tensor.shape)) for tensor in tensors[:2])
    return f"attention {attention.q.dtype} {q} by {k} {zlib.crc32(details.encode()):08x}"


class _Outputs(NamedTuple):
    """Where a kernel stores: straight into `y`, or else into partial results that are then merged."""

    y: Tensor
    sums: Tensor | None = None
    statistics: Tensor | None = None

    @staticmethod
    def of(step: Step, y: Tensor, computed: DType, splits: int, keeps_statistics: bool = False) -> "_Outputs":
        sums = step.new_scratch(computed, (splits, *y.shape)) if splits > 1 else None
        is_needed = sums or keeps_statistics
        return _Outputs(y, sums, step.new_scratch(computed, (splits, *y.shape[:3], 2)) if is_needed else None)

    def arguments(self) -> tuple[Argument, ...]:
        partials = strided_rows(write, self.sums, 4), strided_rows(write, self.statistics, 4)
        return strided_rows(write, None if self.sums else self.y, 3), partials, self.y.shape[3]

    def merge(self, step: Step, kernels: Kernels) -> None:
        if self.sums is None:
            return
        splits, batch, heads, queries, size = self.sums.shape
        row_vectors = ceil_div(size, vector_length(kernels.computed))
        tasks = batch * heads * queries * row_vectors
        step.launch(
            kernels.merge_splits(),
            ceil_div(tasks, THREADS),
            THREADS,
            strided_rows(write, self.y, 3),
            (strided_rows(read, self.sums, 4), strided_rows(read, self.statistics, 4)),
            splits,
            size,
            tasks,
            *map(divisor, (row_vectors, queries, heads)),
        )


def _on_tensor_cores(step: Step, kernels: Kernels, attention: Attention, tiling: Tiling) -> None:
    blocks, keys = attention.row_blocks(tiling.block_rows), attention.most_keys
    worthwhile = min(keys // _FEWEST_KEYS_IN_A_SPLIT, _MOST_SPLITS) if tiling.shares_rows else 1
    splits = max(min(step.target.multiprocessors // blocks, worthwhile), 1)
    outputs = _Outputs.of(step, attention.y, FLOAT32, splits)
    step.launch(
        tiling.kernel(kernels.result, kernels.rule),
        blocks * splits,
        attention_mma.THREADS,
        attention.scoring(step, kernels.rule, tiling.block_rows),
        strided_rows(read, attention.v, 3),
        *outputs.arguments(),
        divisor(splits),
        shared_bytes=tiling.shared_bytes(stages=1 if keys <= tiling.block_keys else 2),
    )
    outputs.merge(step, kernels)


def _on_cuda_cores(
    step: Step, kernels: Kernels, attention: Attention, team_rows: int = 0, keeps_statistics: bool = False
) -> Tensor | None:
    multiprocessors, keys = step.target.multiprocessors, attention.most_keys
    if not team_rows:
        fills_large_tiles = 2 * attention.row_blocks(_TEAM * _MANY_ROWS) >= multiprocessors
        team_rows = kernels.team_rows()[-1] if fills_large_tiles and attention.rows > 2 * _TEAM else _ONE_ROW
    column_tiles = max(ceil_div(attention.y.shape[3], _SQUARES * kernels.side), 1)
    blocks = attention.row_blocks(_TEAM * team_rows) * column_tiles
    worthwhile = min(keys // (_FEWEST_TILES_IN_A_SPLIT * kernels.side), _MOST_SPLITS)
    splits = 1 if keeps_statistics else max(min(_RESIDENT_BLOCKS * multiprocessors // blocks, worthwhile), 1)
    outputs = _Outputs.of(step, attention.y, kernels.computed, splits, keeps_statistics)
    step.launch(
        kernels.attend(team_rows),
        blocks * splits,
        _TEAM * _TEAM,
        attention.scoring(step, kernels.rule, _TEAM * team_rows),
        strided_rows(read, attention.v, 3),
        *outputs.arguments(),
        divisor(column_tiles),
        divisor(splits),
    )
    outputs.merge(step, kernels)
    return outputs.statistics


def write_scores(
    step: Step, kernels: Kernels, attention: Attention, scores: Tensor, statistics: Tensor | None, stage: int
) -> None:
    key_tiles, block_rows = ceil_div(attention.most_keys, kernels.side), _TEAM * _MANY_ROWS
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
