"""One attention as all its kernels take it, and the host side of kernels/attention/scores.cuh."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ep_cuda.core.dtypes import FLOAT32, FLOAT64, DType
from ep_cuda.core.runtime_sizes import NeedsFixedLength, RuntimeSize, least, most
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read
from ep_cuda.registry.attention.new_token import NewToken
from ep_cuda.registry.attention.output_levels import OutputLevels
from ep_cuda.registry.attention.score_rule import ScoreRule
from ep_cuda.registry.base.launching import ceil_div, divisor
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import split_heads, strided_rows
from ep_cuda.registry.elementwise.launches import dense

_NO_PLANE, _NO_PAGES = (0,) * 5, (0,) * 7


class Pages(NamedTuple):
    """With these, K and V are [page, head, row, element]."""

    sequences: Tensor  # for each index of the batch, its row of the table
    table: Tensor  # [sequence, page]


@dataclass(slots=True, kw_only=True)
class Attention:
    """Tensors are [batch, head, position, element], with contiguous rows."""

    q: Tensor
    k: Tensor
    v: Tensor
    y: Tensor
    rule: ScoreRule
    masks: Sequence[Tensor]  # and biases: [batch, head, query, key or 1]
    mask_length: int  # the keys beyond it are masked
    unpadded_lengths: Tensor | None = None
    past_length: int = 0
    used_keys: int | None = None  # if K is a buffer that they fill only in part
    # How far from its own position a query sees, or -1 for no limit.
    left: int = -1
    right: int = -1
    statistics: Tensor | None = None  # receives each row's largest score and total weight
    sinks: Tensor | None = None  # by head, the score of one more key, whose value is zero
    pages: Pages | None = None
    new_token: NewToken | None = None  # for flash decoding alone, which reads it in place of Q
    levels: OutputLevels | None = None  # for wgmma alone, which writes them in place of Y

    def __post_init__(self) -> None:
        if RuntimeSize in map(type, (*self.y.shape, self.q.shape[3])):  # only the keys may grow
            raise NeedsFixedLength

    @property
    def compute_dtype(self) -> DType:
        return FLOAT64 if FLOAT64 in (self.q.dtype, self.v.dtype, self.rule.formula.dtype) else FLOAT32

    @property
    def rows(self) -> int:
        """The queries that share a key head."""
        return self.q.shape[1] // self.k.shape[1] * self.q.shape[2]

    @property
    def keys(self) -> int:
        return self.k.shape[2] * (self.pages.table.shape[1] if self.pages else 1)

    @property
    def most_keys(self) -> int:
        """In any run of the program."""
        return most(self.keys)

    @property
    def multiply_adds(self) -> int:
        batch, heads, queries, size = self.q.shape
        return batch * heads * queries * self.most_keys * (size + self.v.shape[3])

    @property
    def fewest_multiply_adds(self) -> int:
        """Those of the smaller GEMM, in the program's shortest run."""
        batch, heads, queries, size = self.q.shape
        keys = self.keys if self.used_keys is None else self.used_keys
        return batch * heads * queries * least(keys) * min(size, self.v.shape[3])

    def row_tiles(self, block_rows: int) -> int:
        return ceil_div(self.rows, block_rows)

    def row_blocks(self, block_rows: int) -> int:
        return self.q.shape[0] * self.k.shape[1] * self.row_tiles(block_rows)

    def scoring(self, step: Step, row_tiles: int, reads_qk: bool = True) -> Argument:
        """A Scoring. Unless `reads_qk`, the kernel does not read Q and K through it."""
        (_, heads, queries, size), (count, key_heads, rows, _), keys = self.q.shape, self.k.shape, self.keys
        farthest, lengths = queries + self.most_keys, self.unpadded_lengths
        masks = self.masks[: len(self.rule.mask_dtypes)]
        planes: list[Argument] = [(read(mask), *mask.strides[:3], mask.shape[3] - 1) for mask in masks]
        rule: Argument = (*(planes or [_NO_PLANE]), self.rule.formula.members)
        if self.rule.is_periodic:
            rule = divisor(max(mask.shape[0] for mask in masks)), rule
        return (
            strided_rows(read, self.q if reads_qk else None, 3),
            strided_rows(read, self.k if reads_qk else None, 3),
            strided_rows(read, lengths, 1),
            queries,
            keys,
            size,
            self.mask_length,
            self.past_length,
            self.left if 0 <= self.left < farthest else farthest,
            self.right if 0 <= self.right < farthest else farthest,
            divisor(heads // key_heads),
            divisor(key_heads),
            divisor(row_tiles),
            step.error_word(f"nonpad_kv_seqlen is out of range for {keys} keys") if lengths else (0, 0),
            strided_rows(read, self.sinks, 1),
            (*(strided_rows(read, x, 1) for x in self.pages), count, divisor(rows))
            if self.pages
            else _NO_PAGES,
            rule,
        )


def heads_first(tensor: Tensor, heads: int) -> Tensor:
    """[batch, position, heads * size] as [batch, head, position, size]."""
    return split_heads(tensor, heads).permuted((0, 2, 1, 3))


def broadcast_rows(step: Step, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast to `shape`, with contiguous rows. What a broadcast repeats is not copied."""
    if tensor.strides[-1] != 1 and tensor.shape[-1] > 1:
        leading = zip(tensor.shape[:-1], tensor.strides, strict=False)
        sizes = [size if stride else min(size, 1) for size, stride in leading]
        tensor = dense(step, tensor.view((*sizes, tensor.shape[-1]), tensor.strides))
    return tensor.broadcast_to(shape)


def broadcast_mask(step: Step, tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """For scores of shape [*rows, keys]. One that is the same for all keys has rows of one element."""
    if not tensor.shape:
        return tensor.broadcast_to((*rows, 1))
    if tensor.strides[-1] == 0:
        tensor = tensor.sliced(-1, 0, min(tensor.shape[-1], 1))
    return broadcast_rows(step, tensor, (*rows, tensor.shape[-1]))
