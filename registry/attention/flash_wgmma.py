"""Flash attention on Hopper: the tile sizes and the launch of kernels/attention/flash_wgmma.cu."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ep_cuda.core.dtypes import BFLOAT16, BOOL, FLOAT16, DType
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument, TensorMap, read, update, write
from ep_cuda.registry.attention.flash_mma import MmaTile
from ep_cuda.registry.attention.masks import mask_summary, skips_tiles
from ep_cuda.registry.attention.problem import Attention
from ep_cuda.registry.attention.score_rule import ScoreRule
from ep_cuda.registry.base.launching import Generated, ceil_div, divisor, instance
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import strided_rows
from ep_cuda.registry.base.target import Target
from ep_cuda.registry.base.tensor_maps import has_steady_address, tensor_map
from ep_cuda.registry.gemm.split_k import ARRIVALS

ROWS = 128
_THREADS, _PANEL = 384, 64
_REGISTERS_FOR_TILES = 192
# Of Q, and of K and V, best first. With few keys a stage of Q lasts no longer than one of K.
_STAGES = (3, 4), (2, 3), (2, 2), (1, 2)
_WORK_ITEM_BYTES = 32
# Each half of an H100's L2 cache keeps its own copy of what its multiprocessors read.
_SECTION_BYTES = 24 * 2**20


@dataclass(frozen=True)
class WgmmaTile:
    dtype: DType
    head_size: int  # padded, as is the next
    value_size: int
    keys: int
    query_stages: int
    stages: int
    key_mask_bytes: int = 0  # of all masks for one key, if they are the same for all queries

    @property
    def name(self) -> str:
        return f"wgmma {ROWS}x{self.keys}"

    @property
    def shared_bytes(self) -> int:
        head_bytes = ceil_div(self.head_size, _PANEL) * 128
        stage = self.keys * (head_bytes + 2 * self.value_size + self.key_mask_bytes) + _WORK_ITEM_BYTES + 32
        return self.query_stages * (ROWS * head_bytes + 16) + self.stages * stage

    def kernel(self, result: DType | Generated, rule: ScoreRule) -> Kernel:
        sizes = self.head_size, self.value_size, self.keys, self.query_stages, self.stages
        tile = f"AttentionTile<{', '.join(map(str, sizes))}, {self.key_mask_bytes}>"
        return instance("attention/flash_wgmma.cu", "attend_wgmma", self.dtype, result, rule.parameter, tile)

    def launch(self, step: Step, kernel: Kernel, attention: Attention, may_skip: bool = True) -> None:
        q, k, v, y = attention.q, attention.k, attention.v, attention.y
        # TMA cannot interleave a group's heads, so each has tiles of its own.
        scored = replace(attention, k=k.view((*q.shape[:2], *k.shape[2:]), (0, 0, 0, 0)))
        skips, tiles = may_skip and skips_tiles(attention), scored.row_blocks(ROWS)
        summary = mask_summary(step, attention, scored, (ROWS, self.keys), skips)
        keys, blocks = _visible_keys(attention), _blocks(tiles, step.target)
        mapped = _mapped(q, q.shape[2], ROWS), _mapped(k, keys, self.keys), _mapped(v, keys, self.keys)
        maps, sources = zip(*mapped, strict=True)
        is_uneven = skips or attention.unpadded_lengths or max(attention.left, attention.right) >= 0
        step.launch(
            kernel,
            blocks,
            _THREADS,
            scored.scoring(step, scored.row_tiles(ROWS), reads_qk=False),
            *maps,
            (*sources, divisor(q.shape[1] // k.shape[1])),
            _schedule(attention, tiles, bool(is_uneven) and keys > self.keys and tiles > blocks),
            summary,
            attention.levels.argument if attention.levels else strided_rows(write, y, 3),
            shared_bytes=self.shared_bytes,
            multiply_adds=attention.multiply_adds,
        )

    def trial_problem(self, result: DType, rule: ScoreRule) -> Attention:
        """Rows and keys end inside a tile and wrap the ring buffers. The window has the producer copy one."""
        queries, keys = ROWS + 72, (self.stages + 1) * self.keys + 40

        def new(dtype: DType, *shape: int) -> Tensor:
            return Tensor.allocate("operand", dtype, shape)

        masks = (new(dtype, 2, 1, 1 if self.key_mask_bytes else queries, keys) for dtype in rule.mask_dtypes)
        return Attention(
            q=new(self.dtype, 2, queries, 4, self.head_size).permuted((0, 2, 1, 3)),
            k=new(self.dtype, 2, 2, keys, self.head_size),
            v=new(self.dtype, 2, 2, keys, self.value_size),
            y=new(result, 2, 4, queries, self.value_size),
            rule=rule,
            masks=[mask.broadcast_to((2, 4, queries, keys)) for mask in masks],
            mask_length=keys,
            past_length=keys - queries,
            left=keys - queries - 8,
            right=0,
        )


@functools.cache
def wgmma_tile(target: Target, like: MmaTile, masks: Sequence[DType], by_key: bool) -> WgmmaTile | None:
    """For the same heads. wgmma cannot transpose a V of TF32, and needs masks in pairs.

    The masks are `by_key` if they are the same for all queries.
    """
    if not target.has_wgmma or like.dtype not in (FLOAT16, BFLOAT16):
        return None
    if any(mask.itemsize == 1 and mask != BOOL for mask in masks):
        return None
    sizes = like.head_size, ceil_div(like.value_size, _PANEL) * _PANEL
    mask_bytes = sum(x.itemsize for x in masks)
    for keys in 128, 64:
        # A thread holds accumulators, scores and packed weights for two rows, and masks for at least one.
        registers = sizes[1] // 2 + keys * 3 // 4 + keys // 16 * mask_bytes
        for stages in _STAGES if registers <= _REGISTERS_FOR_TILES else ():
            tile = WgmmaTile(like.dtype, *sizes, keys, *stages, mask_bytes * by_key)
            if tile.shared_bytes <= target.shared_bytes:
                return tile
    return None


def suits_tma(attention: Attention) -> bool:
    """A map can neither run backwards nor repeat a row, and the kernel's sizes are the same in every run."""
    qkv = attention.q, attention.k, attention.v
    return (
        all(map(has_steady_address, qkv))
        and not any(x.changes for x in attention.masks)
        and all(min(x.strides[:2]) >= 0 and x.strides[2] > 0 for x in qkv)
        and _visible_keys(attention) > 0
    )


def _blocks(tiles: int, target: Target) -> int:
    """They are persistent."""
    return min(tiles, target.multiprocessors)


def _visible_keys(attention: Attention) -> int:
    """TMA gives zeros for the others."""
    if attention.unpadded_lengths or attention.right < 0:
        return attention.mask_length
    return min(attention.mask_length, attention.past_length + attention.q.shape[2] + attention.right)


def _mapped(tensor: Tensor, length: int, tile_rows: int) -> tuple[TensorMap, Argument]:
    """The map, and a TmaSource."""
    outer = [(tensor.shape[axis] if tensor.strides[axis] else 1, tensor.strides[axis]) for axis in (1, 0)]
    axes = (tensor.shape[3], 1), (length, tensor.strides[2]), *outer
    source = strided_rows(read, tensor, 3), tensor.shape[3], length, *(int(size > 1) for size, _ in outer)
    return tensor_map(tensor, axes, (_PANEL, tile_rows, 1, 1)), source


def _schedule(attention: Attention, tiles: int, is_uneven: bool) -> Argument:
    """A Schedule. Equal tiles are dealt out head by head."""
    (batch, heads, _, size), (_, key_heads, keys, value_size) = attention.q.shape, attention.v.shape
    fitting = max(_SECTION_BYTES // (2 * keys * (size + value_size)), 1)
    section = fitting * (heads // key_heads) if is_uneven else 1
    # The last section is a whole one, so that it has enough small tiles to even out the blocks' ends.
    first = (batch * heads - 1) % section + 1
    claims = update(ARRIVALS) if is_uneven else 0
    return tiles, tiles // (batch * heads) * first, divisor(first), divisor(section), claims
