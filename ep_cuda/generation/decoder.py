"""What generation knows of a decoder: its inputs, its caches and its limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from ep_cuda.core.dtypes import Array, DType

# The roles of the inputs, by their usual names.
TOKENS, MASK, POSITIONS, LAST_POSITIONS = "input_ids", "attention_mask", "position_ids", "seqlens_k"
TOTAL, HAS_PAST = "total_sequence_length", "use_cache_branch"
COUNTERS = POSITIONS, "cache_position", LAST_POSITIONS  # they grow by one with each step
ON_HOST = TOTAL, HAS_PAST, "logits_to_keep", "num_logits_to_keep"  # shapes or branches follow from them
ROLES = TOKENS, MASK, *COUNTERS, *ON_HOST


class Padding(Enum):
    """Where the KV caches of a batch have no tokens for its shorter rows."""

    LEFT = "the mask hides the first rows"
    RIGHT = "GroupQueryAttention is told each length"
    NONE = "the model cannot be told, so all rows must be equally long"


class Cache(NamedTuple):
    """A KV cache, or a state of fixed size. Its first axis is the batch."""

    present: str
    dtype: DType
    shape: tuple[int, ...]  # with 0 for the batch and the length
    axis: int | None  # of the length
    window: int  # if not 0, the length is a capacity of at least this many rows
    only_grows: bool  # so that dropping its last rows takes back the last tokens


class Input(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Decoder:
    inputs: Mapping[str, Input]  # by role
    caches: Mapping[str, Cache]  # by the name of the input
    logits: str
    vocabulary: int
    padding: Padding
    context: int | None  # the most tokens that it takes, if known
    # LongRoPE takes other tables for a text that is longer than this, which outdates the KV caches.
    switch: int | None

    def feeds(self, tokens: Array, past: int, padding: Array) -> dict[str, Array]:
        """By role, all inputs but the caches. `padding` counts each row's unused places among the `past`."""
        total, missing = past + tokens.shape[1], padding[:, None]
        columns = np.arange(total)
        mask = columns < total - missing if self.padding is Padding.RIGHT else columns >= missing
        values = tokens, mask, columns[past:] - missing, columns[past:], total - 1 - padding
        known = dict(zip(ROLES, (*values, total, past > 0, 1, 1), strict=True))
        return {role: _fitted(np.asarray(known[role]), port, role) for role, port in self.inputs.items()}


def _fitted(array: Array, port: Input, role: str) -> Array:
    rank = array.ndim if port.shape is None else len(port.shape)
    if role == POSITIONS and port.shape and rank == 3 and isinstance(port.shape[0], int):
        array = np.broadcast_to(array, (port.shape[0], *array.shape))  # multimodal RoPE: alike for text
    elif role in (LAST_POSITIONS, *ON_HOST):
        array = array.reshape(array.shape + (1,) * (rank - array.ndim))
    return np.array(array, port.dtype, order="C")
