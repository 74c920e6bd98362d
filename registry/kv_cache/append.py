"""The append to GroupQueryAttention's KV cache: kernels/kv_cache/append.cu."""

from collections.abc import Sequence
from typing import NamedTuple

from ep_cuda.core.dtypes import INT64
from ep_cuda.core.runtime_sizes import most
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.base.launching import THREADS, ceil_div, divisor, index_for, instance
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import strided_rows
from ep_cuda.registry.kv_cache.group_query_rules import BAD_COUNT, BAD_LENGTH, INPUTS
from ep_cuda.registry.kv_cache.heads import Q
from ep_cuda.registry.kv_cache.new_rows import new_rows

_ROWS_CLEARED_BY_A_LANE = 64


class Sequences(NamedTuple):
    """See kernels/kv_cache/sequences.cuh."""

    last_positions: Tensor
    counts: Tensor | None
    positions: Tensor | None  # for RoPE, if they are not the rows' numbers
    tokens: int
    longest: int

    @property
    def argument(self) -> Argument:
        last_positions = read(self.last_positions), (*self.last_positions.strides, 0)[0]
        return last_positions, strided_rows(read, self.counts, 1), self.tokens, self.longest


class Cache(NamedTuple):
    """K and V as attention reads them."""

    k: Tensor
    v: Tensor
    past_rows: int
    # For each: whether the past's rows after a sequence's end stay, or become zeros.
    keeps_rows: Sequence[bool]
    is_shared: bool = False  # the past holds the new tokens already


def append_tokens(
    step: Step, q: Tensor, cache: Cache, sources: Sequence[Tensor], sequences: Sequences
) -> Tensor:
    """Returns the number of keys that attention covers in each sequence."""
    (batch, _, lanes, size), past_rows = q.shape, cache.past_rows
    lengths, rows = step.new_scratch(INT64, (batch,)), new_rows(step, INPUTS, (q, cache.k, cache.v), sources)
    if not all(cache.keeps_rows):
        lanes = max(lanes, ceil_div(most(past_rows), _ROWS_CLEARED_BY_A_LANE))
    tasks, kept_rows = batch * lanes * rows.token_threads, (past_rows * keeps for keeps in cache.keeps_rows)
    step.launch_threads(
        instance("kv_cache/append.cu", "append_tokens", step.dtype(Q), THREADS, index_for(tasks + size)),
        tasks,
        rows.argument,
        sequences.argument,
        (past_rows, cache.k.shape[2], *kept_rows, int(cache.is_shared)),
        strided_rows(read, sequences.positions, 2),
        write(lengths),
        step.error_word(BAD_COUNT if sequences.counts else BAD_LENGTH),
        tasks,
        divisor(lanes),
    )
    return lengths
