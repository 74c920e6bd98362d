"""LinearAttention: one launch walks over all tokens."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ep_cuda.core.dtypes import FLOAT64, FLOATS, ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import require_broadcast, require_shape
from ep_cuda.registry.base.launching import THREADS, ceil_div, divisor, instance, next_power_of_two
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.packed_tokens import packed_tokens
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import (
    head_size,
    input_rows,
    shape_of_rank,
    split_heads,
    strided_rows,
    with_contiguous_rows,
)

_Q, _K, _V, PAST, DECAY, BETA = range(6)
_OUT, _PRESENT, _TRAJECTORY = range(3)
# Whether each rule takes a decay, and a beta.
_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}
# A thread holds _VECTORS * _COLUMNS rows of _COLUMNS columns of a state.
_COLUMNS, _VECTORS = 4, 2
_LONGEST_KEY = THREADS * _VECTORS * _COLUMNS
NORM_EPSILON = 1e-12


class Heads(NamedTuple):
    query: int
    key: int
    value: int  # each has a state


@dataclass(kw_only=True)
class Recurrence:
    """Tokens are [batch, token, head, element], with contiguous rows. A gate may lack the last axis."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor | None
    beta: Tensor | None
    out: Tensor
    past: Tensor | None
    present: Tensor
    trajectory: Tensor | None = None
    is_value_major: bool = False  # the states end in [value element, key element]
    starts: Tensor | None = None  # of packed sequences, whose tokens then have a batch stride of 0
    raw_decay: tuple[Tensor, Tensor] | None = (
        None  # by head: the decay is -exp(first) * softplus(it + second)
    )
    has_raw_beta: bool = False  # it still needs a sigmoid
    normalises: bool = False  # Q and K to unit length

    def launch(self, step: Step) -> None:
        (_, count, query_heads, key_size), (_, _, heads, value_size) = self.q.shape, self.v.shape
        step.require(key_size <= _LONGEST_KEY, f"keys of more than {_LONGEST_KEY} elements are not supported")
        decays = (
            (None, self.decay) if self.decay and math.prod(self.decay.shape[3:]) > 1 else (self.decay, None)
        )
        tokens = (
            *(strided_rows(read, operand, 3) for operand in (self.q, self.k, self.v, *decays, self.beta)),
            strided_rows(write, self.out, 3),
            packed_tokens(step, self.starts, count),
            key_size,
            value_size,
            ceil_div(query_heads, heads),
            divisor(ceil_div(heads, query_heads)),
            divisor(heads // self.k.shape[2]),
            *(strided_rows(read, terms, 1) for terms in self.raw_decay or (None, None)),
            int(self.has_raw_beta),
            np.float32(NORM_EPSILON * self.normalises),
        )
        lanes, row_vectors = (
            next_power_of_two(ceil_div(key_size, _VECTORS * _COLUMNS)),
            ceil_div(value_size, _COLUMNS),
        )
        # A block goes through its tokens together, so it may not hold sequences of different lengths.
        together = THREADS // lanes if self.starts else 1
        sequence_tasks = ceil_div(heads * row_vectors, together) * together
        tasks, gates = self.present.shape[0] * sequence_tasks, self.decay or self.beta or self.q
        gemvs = heads * (1 + bool(self.beta)) + max(query_heads, heads)  # with a state, for each token
        step.require(tasks < 2**31 - THREADS, f"a state of shape {self.present.shape} has too many columns")
        types = self.q.dtype, self.present.dtype, gates.dtype
        step.launch_threads(
            instance(
                "attention/linear.cu",
                "linear_attention",
                *types,
                int(self.is_value_major),
                THREADS,
                _COLUMNS,
                _VECTORS,
            ),
            tasks * lanes,
            tokens,
            strided_rows(read, self.past, 3),
            strided_rows(write, self.present, 3),
            strided_rows(write, self.trajectory, 4),
            tasks,
            divisor(sequence_tasks),
            divisor(row_vectors),
            heads,
            lanes.bit_length() - 1,
            step.attributes["scale"] or 1 / math.sqrt(key_size),
            multiply_adds=self.q.shape[0] * count * gemvs * key_size * value_size,
        )


def _heads(call: Call) -> Heads:
    query, key = call.attributes["q_num_heads"], call.attributes["kv_num_heads"]
    value = call.attributes.get("v_num_heads", 0)
    call.require(
        min(query, key) > 0 and query % key == 0, f"{query} query heads cannot share {key} key heads"
    )
    call.require(
        value == 0 or (value > 0 and query == key and value % key == 0),
        f"{value} value heads cannot share {query} query heads and {key} key heads",
    )
    return Heads(query, key, value or key)


def check_gates(call: Call, decay: int, beta: int) -> None:
    rule = call.attributes["update_rule"]
    call.require(rule in _RULES, f"the update rule {rule!r} is unknown")
    for index, name, needed in zip((decay, beta), ("decay", "beta"), _RULES[rule], strict=True):
        call.require(
            call.has(index) == needed, f"the rule {rule!r} {'needs' if needed else 'takes no'} {name}"
        )


def shapes(call: Call, counts: Heads) -> list[Shape]:
    check_gates(call, DECAY, BETA)
    query_heads, key_heads, heads = counts
    batch, tokens, packed = shape_of_rank(call, _Q, "query", 3)
    key_size = head_size(call, "query", packed, query_heads)
    value_size = head_size(call, "value", shape_of_rank(call, _V, "value", 3)[2], heads)
    call.require(key_size * value_size > 0, "keys and values may not be empty")
    state = (heads, key_size, value_size)
    require_shape(call, _K, "key", (batch, tokens, key_heads * key_size))
    require_shape(call, _V, "value", (batch, tokens, heads * value_size))
    require_shape(call, PAST, "past_state", (batch, *state))
    if call.has(DECAY):
        gates = shape_of_rank(call, DECAY, "decay", 3)[2]
        require_shape(call, DECAY, "decay", (batch, tokens, gates))
        call.require(
            (gates - heads) * (gates - heads * key_size) == 0,
            f"decay needs {heads} or {heads * key_size} elements a token, not {gates}",
        )
    if call.has(BETA):
        rates = shape_of_rank(call, BETA, "beta", 3)[2]
        require_shape(call, BETA, "beta", (batch, tokens, rates))
        require_broadcast(call, "beta", (rates,), (heads,))
    out = (batch, tokens, max(query_heads, heads) * value_size)
    return [out, (batch, *state), (batch, tokens, *state)][: call.output_count]


def result(call: Call) -> list[ValueType]:
    state = ValueType(call.dtype(PAST if call.has(PAST) else _Q))
    return [ValueType(call.dtype(_Q)), state, state]


def lower(step: Step, heads: Heads) -> list[Tensor | None]:
    out, present = step.new_output(_OUT), step.new_output(_PRESENT)
    trajectory = step.new_output(_TRAJECTORY) if step.wants(_TRAJECTORY) else None

    def by_head(index: int, count: int) -> Tensor:
        return split_heads(with_contiguous_rows(step, step.tensor(index)), count)

    recurrence = Recurrence(
        q=by_head(_Q, heads.query),
        k=by_head(_K, heads.key),
        v=by_head(_V, heads.value),
        decay=by_head(DECAY, heads.value) if step.has(DECAY) else None,
        beta=step.tensor(BETA).broadcast_to((*out.shape[:2], heads.value)) if step.has(BETA) else None,
        out=split_heads(out, max(heads)),
        past=input_rows(step, PAST),
        present=present,
        trajectory=trajectory,
    )
    recurrence.launch(step)
    return [out, present, trajectory]


OPS = [
    Op(
        name="LinearAttention",
        since=27,
        dtypes=(FLOATS - {FLOAT64},),
        result=result,
        shape=lambda call: shapes(call, _heads(call)),
        lower=lambda step: lower(step, _heads(step)),
        reads=Layout.STRIDED,
        may_inplace=((PAST, _PRESENT),),
    )
]
