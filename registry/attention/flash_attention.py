"""Flash attention: the choice among its four kernels, and their candidates for autotuning."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ep_cuda.core.dtypes import FLOAT16, FLOAT32, DType
from ep_cuda.core.runtime_sizes import common_factor
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.attention.flash_decode import launch_decode, suits_decoding
from ep_cuda.registry.attention.flash_mma import MmaTile, MmaTiles, mma_tiles
from ep_cuda.registry.attention.flash_simt import launch_simt
from ep_cuda.registry.attention.flash_wgmma import ROWS, WgmmaTile, suits_tma, wgmma_tile
from ep_cuda.registry.attention.masks import skips_tiles
from ep_cuda.registry.attention.new_token import NewToken
from ep_cuda.registry.attention.output_levels import QUANTISER, OutputLevels
from ep_cuda.registry.attention.problem import Attention
from ep_cuda.registry.attention.score_rule import ScoreRule
from ep_cuda.registry.base.candidates import Candidate, HopperKernel, TuningProblem, launch_best
from ep_cuda.registry.base.launching import VECTOR_BYTES
from ep_cuda.registry.base.step import Step

# The kernels add up to three positions in 32 bits.
_LONGEST_AXIS = 2**29


def flash_attention(step: Step, attention: Attention) -> None:
    q, v, y, target = attention.q, attention.v, attention.y, step.target
    if 0 in y.shape[:3]:
        return
    require_short_axes(step, attention)
    levels = OutputLevels(y, step.attributes[QUANTISER]) if QUANTISER in step.attributes else None
    if levels:
        attention = replace(attention, y=levels.new_halves(step))
    if not _is_usual(attention):
        launch_simt(step, attention)
    elif suits_decoding(attention):
        launch_decode(step, attention)
    elif not (tiles := mma_tiles(target, q.dtype, q.shape[3], v.shape[3], bool(attention.masks))):
        launch_simt(step, attention)
    elif q.shape[2] == 1 or (q.dtype == FLOAT32 and not target.uses_tf32(attention.fewest_multiply_adds)):
        launch_simt(step, attention, one_row=True)
    elif _launch_on_tensor_cores(step, attention, tiles, levels):
        return
    if levels:
        levels.fill_from(step, attention.y)


def require_short_axes(step: Step, attention: Attention) -> None:
    step.require(
        max(attention.rows, attention.most_keys, attention.k.shape[3], attention.y.shape[3]) < _LONGEST_AXIS,
        f"sequences and heads must be shorter than {_LONGEST_AXIS:,}",
    )


def takes_new_token(attention: Attention, token: NewToken) -> bool:
    """Whether the launch that attends can also transform and append it."""
    return _is_usual(attention) and suits_decoding(attention) and token.suits_kernel


def _is_usual(attention: Attention) -> bool:
    q, k, v = attention.q, attention.k, attention.v
    has_usual_types = q.dtype == v.dtype and attention.compute_dtype == FLOAT32
    return has_usual_types and not attention.statistics and all(map(_has_aligned_rows, (q, k, v)))


def _has_aligned_rows(tensor: Tensor) -> bool:
    steps = (stride for size, stride in zip(tensor.shape[:3], tensor.strides, strict=False) if size != 1)
    return math.gcd(*map(common_factor, (tensor.offset, *steps))) * tensor.dtype.itemsize % VECTOR_BYTES == 0


def _launch_on_tensor_cores(
    step: Step, attention: Attention, tiles: MmaTiles, levels: OutputLevels | None
) -> bool:
    """Whether it has stored the `levels`, in place of Y."""
    q, k, v, y, rule = attention.q, attention.k, attention.v, attention.y, attention.rule
    suits_hopper = not (attention.sinks or attention.pages) and suits_tma(attention)
    by_key = not any(mask.strides[2] for mask in attention.masks)
    hopper = wgmma_tile(step.target, tiles.usual, rule.mask_dtypes, by_key) if suits_hopper else None
    # On Hopper, wgmma takes the place of the tall tile.
    best_mma = (tiles._replace(tall=None) if hopper else tiles).choose(attention, step.target.multiprocessors)

    def with_mma(tile: MmaTile) -> Candidate:
        return Candidate(tile.name, partial(tile.launch, attention=attention))

    def with_wgmma(tile: WgmmaTile) -> Candidate:
        kernel = HopperKernel.of(tile.kernel(y.dtype, rule), partial(_trial, tile, y.dtype, rule))
        launch = partial(tile.launch, kernel=kernel, attention=attention)
        return Candidate(tile.name, launch, (kernel, partial(with_mma, best_mma)))

    def tuning_problem() -> TuningProblem:
        alternatives = [*map(with_mma, filter(None, tiles)), *([with_wgmma(hopper)] if hopper else [])]
        return _tuning_problem(_tuning_key(attention), attention, alternatives)

    # Small blocks spread few rows over more multiprocessors, and waste less on a short sequence.
    suits_wgmma = best_mma is not tiles.short and q.shape[2] > ROWS // 2
    if hopper and suits_wgmma and levels and _launch_with_levels(step, attention, hopper, levels):
        return True
    default = with_wgmma(hopper) if hopper and suits_wgmma else with_mma(best_mma)
    # Where the work differs between runs, a timing would tell nothing.
    has_runtime_size = any(x.has_runtime_size for x in (q, k, v, *attention.masks))
    follows_data = attention.unpadded_lengths or skips_tiles(attention)
    launch_best(step, default, None if has_runtime_size or follows_data else tuning_problem)
    return False


def _launch_with_levels(step: Step, attention: Attention, tile: WgmmaTile, levels: OutputLevels) -> bool:
    if levels.tensor.shape[3] % VECTOR_BYTES or not _has_aligned_rows(levels.tensor):
        return False
    trial = partial(_trial_with_levels, tile, levels, attention.rule)
    kernel = HopperKernel.of(tile.kernel(levels.parameter, attention.rule), trial)
    if step.autotuner and not step.autotuner.trusts(kernel):
        return False
    tile.launch(step, kernel, replace(attention, levels=levels))
    return True


def _tuning_problem(
    problem: str, attention: Attention, alternatives: list[Candidate], one_row: bool = False
) -> TuningProblem:
    plain = Candidate("plain", partial(launch_simt, attention=attention, one_row=one_row))
    largest_k, is_tf32 = max(attention.k.shape[2:]), attention.q.dtype == FLOAT32
    return TuningProblem(problem, plain, alternatives, attention.y, largest_k, tf32=is_tf32)


def _tuning_key(attention: Attention) -> str:
    tensors = attention.q, attention.k, attention.v, attention.y, *attention.masks
    window = attention.mask_length, attention.past_length, attention.left, attention.right
    details = repr([attention.rule.parameter.name, window, *((x.shape, x.strides) for x in tensors)])
    q, k = ("x".join(map(str, tensor.shape)) for tensor in tensors[:2])
    return f"attention {attention.q.dtype} {q} by {k} {zlib.crc32(details.encode()):08x}"


def _trial(
    tile: WgmmaTile, result: DType, rule: ScoreRule, kernel: HopperKernel, step: Step
) -> TuningProblem:
    attention = tile.trial_problem(result, rule)
    launch = partial(tile.launch, kernel=kernel, attention=attention, may_skip=False)
    # That instance of the plain kernel is compiled at load anyway.
    return _tuning_problem(kernel.expression, attention, [Candidate(tile.name, launch)], one_row=True)


def _trial_with_levels(
    tile: WgmmaTile, like: OutputLevels, rule: ScoreRule, kernel: HopperKernel, step: Step
) -> TuningProblem:
    attention = tile.trial_problem(FLOAT16, rule)

    def plain(step: Step, levels: OutputLevels) -> None:
        launch_simt(step, replace(attention, y=(halves := levels.new_halves(step))), one_row=True)
        levels.fill_from(step, halves)

    def fused(step: Step, levels: OutputLevels) -> None:
        tile.launch(step, kernel, replace(attention, levels=levels), may_skip=False)

    def widened(launch: Callable[[Step, OutputLevels], None], step: Step) -> None:
        launch(step, levels := like.for_trial(step, attention.y.shape))
        levels.widen_into(step, attention.y)

    problem = _tuning_problem(kernel.expression, attention, [Candidate(tile.name, partial(widened, fused))])
    return replace(problem, plain=Candidate("plain", partial(widened, plain)))
