"""A token that flash decoding transforms and appends: the host side of kernels/attention/new_token.cuh."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ep_cuda.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ep_cuda.core.runtime_sizes import common_factor
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, update
from ep_cuda.registry.base.launching import cuda_type, vector_length
from ep_cuda.registry.base.strided_rows import strided_rows

_ABSENT = "NoTransform", ()
_NO_LENGTHS = (0, 0), 0, 0, (0, 0)


class HeadNorm(NamedTuple):
    """RMSNorm of each head."""

    weights: Sequence[Tensor]  # of Q and K
    epsilons: Sequence[float]


class Rope(NamedTuple):
    cosines: Tensor  # [batch, position, angle], with an angle for each pair or else for each element
    sines: Tensor
    rotated: int  # the first elements of a head
    interleaved: bool
    rows: int = 2**31  # that a position may choose from
    positions: Tensor | None = None  # [batch]; by default the token's row in the KV cache
    bad_position: Argument = (0, 0)

    @property
    def is_per_pair(self) -> bool:
        return self.cosines.shape[-1] != self.rotated


class Lengths(NamedTuple):
    """As in GroupQueryAttention. None exceeds the attention's `mask_length`."""

    last_positions: Tensor  # [batch]
    past_rows: int
    kept_rows: int  # the rows after both these and a sequence's end become zeros
    bad_length: Argument


class NewToken(NamedTuple):
    dtype: DType  # of the KV cache
    sources: Sequence[Tensor] = ()  # Q, K and V as [batch, head, element], in that type or a narrower one
    norm: HeadNorm | None = None
    rope: Rope | None = None
    lengths: Lengths | None = None  # without them it takes the last row of the KV cache

    @property
    def suits_kernel(self) -> bool:
        """Whether each thread finds its elements as aligned vectors."""
        dtype, rope = self.sources[0].dtype, self.rope
        vector = vector_length(self.dtype)
        runs = [(x, vector) for x in (*self.sources, *(self.norm.weights if self.norm else ()))]
        if rope:
            if rope.rotated % (vector if rope.interleaved else 2 * vector):
                return False
            angles = vector // 2 if rope.interleaved and rope.is_per_pair else vector
            runs += (rope.cosines, angles), (rope.sines, angles)
        pairs = *([self.norm.weights] if self.norm else []), *([rope[:2]] if rope else [])
        has_types = all(a.dtype == b.dtype and a.dtype in (dtype, FLOAT32) for a, b in pairs)
        is_held = all(x.dtype == dtype for x in self.sources) and is_kept_by(dtype, self.dtype)
        return has_types and is_held and all(_in_runs(*run) for run in runs)

    def parameter_and_argument(self, k: Tensor, v: Tensor) -> tuple[str, Argument]:
        """The NewToken<...> for a KV cache."""
        (norm_type, norm), (rope_type, rope) = _norm(self.norm), _rope(self.rope)
        lengths = (strided_rows(read, self.lengths[0], 1), *self.lengths[1:]) if self.lengths else _NO_LENGTHS
        types = ", ".join(cuda_type(x.dtype) for x in (k, self.sources[0]))
        name = f"NewToken<{types}, {_spelled(bool(self.lengths))}, {norm_type}, {rope_type}>"
        caches = (strided_rows(update, x, 3) for x in (k, v))
        sources = (strided_rows(read, x, 2) for x in self.sources)
        return name, (*caches, *sources, *lengths, norm, rope)


def is_kept_by(source: DType, target: DType) -> bool:
    """Whether the kernel can take elements from one type to the other. precision="fp16" widens them."""
    return source == target or (source in (FLOAT16, BFLOAT16) and target == FLOAT32)


def _in_runs(tensor: Tensor, length: int) -> bool:
    steps = (stride for size, stride in zip(tensor.shape[:-1], tensor.strides, strict=False) if size != 1)
    return tensor.strides[-1] == 1 and math.gcd(*map(common_factor, (tensor.offset, *steps))) % length == 0


def _spelled(flag: bool) -> str:
    return str(flag).lower()


def _norm(norm: HeadNorm | None) -> tuple[str, Argument]:
    if norm is None:
        return _ABSENT
    members: tuple[Argument, ...] = *map(read, norm.weights), *map(np.float32, norm.epsilons)
    return f"HeadNorm<{cuda_type(norm.weights[0].dtype)}>", members


def _rope(rope: Rope | None) -> tuple[str, Argument]:
    if rope is None:
        return _ABSENT
    name = (
        f"Rope<{cuda_type(rope.cosines.dtype)}, {_spelled(rope.interleaved)}, {_spelled(rope.is_per_pair)}>"
    )
    tables = (strided_rows(read, x, 2) for x in (rope.cosines, rope.sines))
    return name, (*tables, strided_rows(read, rope.positions, 1), rope.rows, rope.rotated, rope.bad_position)
