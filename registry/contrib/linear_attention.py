"""onnxruntime's LinearAttention and GatedDeltaNet, on the kernel of ONNX's LinearAttention."""

import math
from typing import cast

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, Array, ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.attention import linear
from ep_cuda.registry.attention.linear import Heads, Recurrence
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import require_shape
from ep_cuda.registry.base.declaration import MICROSOFT, Declaration
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.packed_tokens import spans_of
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import head_size, input_rows, shape_of_rank

_Q, _K, _V, _STARTS, _DECAY, _BETA, _STATE, _LOG_RATES, _OFFSETS = range(9)  # of GatedDeltaNet


def _heads(call: Call) -> Heads:
    """kv_num_heads counts the states, and the keys have as many heads as their width allows."""
    query, states = call.attributes["q_num_heads"], call.attributes["kv_num_heads"]
    complaint = f"{query} query heads cannot share {states} states"
    call.require(min(query, states) > 0 and max(query, states) % min(query, states) == 0, complaint)
    size = int(head_size(call, "query", shape_of_rank(call, _Q, "query", 3)[2], query))
    keys = int(shape_of_rank(call, _K, "key", 3)[2]) // max(size, 1)
    call.require(keys > 0 and states % keys == 0, f"{states} states cannot share {keys} key heads")
    return Heads(query, keys, states)


def _recur(
    call: Call, q: Array, k: Array, v: Array, state: Array, decay: Array | None, beta: Array | None
) -> Array:
    """One sequence, as [token, head, element]. It updates the state, [head, key element, value element]."""
    heads, scale = max(q.shape[1], len(state)), call.attributes["scale"] or 1 / math.sqrt(q.shape[2])
    q, k = (np.repeat(x, count // x.shape[1], 1) for x, count in ((q, heads), (k, len(state))))
    out = np.empty((len(q), heads, v.shape[2]), FLOAT32)
    for time, written in enumerate(v):
        if decay is not None:
            state *= np.exp(decay[time]).reshape(len(state), -1, 1)
        if beta is not None:
            written = beta[time, :, None] * (written - (k[time, :, None] @ state)[:, 0])
        state += k[time, :, :, None] * written[:, None]
        out[time] = scale * (q[time].reshape(len(state), -1, q.shape[2]) @ state).reshape(heads, -1)
    return out


def _wide(call: Call, index: int) -> Array | None:
    return call.data(index).astype(FLOAT32) if call.has(index) else None


def _compute_linear(call: Call) -> list[Array]:
    heads = _heads(call)
    out_shape, state_shape = cast(list[tuple[int, ...]], linear.shapes(call, heads))
    past, decay, beta = (_wide(call, index) for index in (linear.PAST, linear.DECAY, linear.BETA))
    out, states = (
        np.empty(out_shape, call.dtype(_Q)),
        np.zeros(state_shape, FLOAT32) if past is None else past,
    )
    sizes = state_shape[2], state_shape[2], state_shape[3]
    for n, state in enumerate(states):
        q, k, v = (call.data(i)[n].astype(FLOAT32).reshape(-1, heads[i], sizes[i]) for i in (_Q, _K, _V))
        gates = (None if gate is None else gate[n] for gate in (decay, beta))
        out[n] = _recur(call, q, k, v, state, *gates).reshape(out_shape[1:])
    return [out, states.astype(linear.result(call)[1].dtype)]


def _delta_shapes(call: Call) -> list[Shape]:
    attributes = call.attributes
    linear.check_gates(call, _DECAY, _BETA)
    *tokens, key_heads, key_size = shape_of_rank(call, _Q, "query", *((3,) if call.has(_STARTS) else (3, 4)))
    heads, value_size = shape_of_rank(call, _V, "value", len(tokens) + 2)[-2:]
    call.require(key_heads * key_size * heads * value_size > 0, "keys and values may not be empty")
    call.require(heads % key_heads == 0, f"{heads} value heads cannot share {key_heads} key heads")
    require_shape(call, _K, "key", (*tokens, key_heads, key_size))
    require_shape(call, _V, "value", (*tokens, heads, value_size))
    if call.has(_STARTS):
        batch = shape_of_rank(call, _STARTS, "cu_seqlens", 1)[0] - 1
        call.require(batch > 0, "cu_seqlens must describe a sequence")
    elif len(tokens) == 2:
        batch = tokens[0]
    else:
        call.require(call.has(_STATE), "packed tokens need cu_seqlens or initial_state")
        batch = shape_of_rank(call, _STATE, "initial_state", 4)[0]
        call.require(batch > 0, "initial_state has no sequence")
        call.require(tokens[0] % batch == 0, f"{tokens[0]} tokens do not divide into {batch} sequences")
    state = batch, heads, value_size, key_size
    require_shape(call, _STATE, "initial_state", state)
    require_shape(call, _BETA, "beta", (*tokens, heads))
    is_by_element = (
        call.has(_DECAY) and not _has_raw_decay(call) and len(call.shape(_DECAY)) > len(tokens) + 1
    )
    require_shape(call, _DECAY, "decay", (*tokens, heads, *[key_size] * is_by_element))
    if _has_raw_decay(call):
        for index, name in ((_LOG_RATES, "a_log"), (_OFFSETS, "dt_bias")):
            call.require(call.has(index), f"gate_activation={attributes['gate_activation']!r} needs {name}")
            require_shape(call, index, name, (heads,))
    return [(*tokens, heads, value_size), state]


def _has_raw_decay(call: Call) -> bool:
    return call.has(_DECAY) and call.attributes["gate_activation"] != "none"


def _lower_delta(step: Step) -> list[Tensor | None]:
    out, state = step.new_output(), cast(tuple[int, ...], _delta_shapes(step)[1])
    present = step.new_output(1) if step.wants(1) else step.new_scratch(FLOAT32, state)
    batch = 1 if step.has(_STARTS) else state[0]

    def by_sequence(tensor: Tensor) -> Tensor:
        if len(out.shape) == 4:
            return tensor
        length = tensor.shape[0] // batch
        pitch = 0 if step.has(_STARTS) else length * tensor.strides[0]
        return tensor.view((batch, length, *tensor.shape[1:]), (pitch, *tensor.strides))

    q, k, v, decay, beta = (
        rows and by_sequence(rows) for rows in (input_rows(step, n) for n in (_Q, _K, _V, _DECAY, _BETA))
    )
    assert q and k and v
    recurrence = Recurrence(
        q=q,
        k=k,
        v=v,
        decay=decay,
        beta=beta,
        out=by_sequence(out),
        past=input_rows(step, _STATE),
        present=present,
        is_value_major=True,
        starts=input_rows(step, _STARTS),
        raw_decay=(step.tensor(_LOG_RATES), step.tensor(_OFFSETS)) if _has_raw_decay(step) else None,
        has_raw_beta=step.attributes["beta_activation"] == "sigmoid",
        normalises=bool(step.attributes["qk_l2_norm"]),
    )
    recurrence.launch(step)
    return [out, present]


def _compute_delta(call: Call) -> list[Array]:
    out_shape, state_shape = cast(list[tuple[int, ...]], _delta_shapes(call))
    leading, tokens, past = len(out_shape) - 2, math.prod(out_shape[:-2]), _wide(call, _STATE)
    q, k, v, decay, beta = (
        x if x is None else x.reshape(tokens, *x.shape[leading:])
        for x in (_wide(call, n) for n in (_Q, _K, _V, _DECAY, _BETA))
    )
    assert q is not None and k is not None and v is not None
    if call.attributes["qk_l2_norm"]:
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + linear.NORM_EPSILON) for x in (q, k))
    if decay is not None and _has_raw_decay(call):
        decay = -np.exp(call.data(_LOG_RATES)) * np.logaddexp(0, decay + call.data(_OFFSETS))
    if beta is not None and call.attributes["beta_activation"] == "sigmoid":
        beta = np.exp(-np.logaddexp(0, -beta))
    states, out = np.zeros(state_shape, FLOAT32) if past is None else past, np.empty_like(v)
    length = tokens // max(len(states), 1)
    spans = (
        spans_of(call, _STARTS, tokens)
        if call.has(_STARTS)
        else [slice(n * length, (n + 1) * length) for n in range(len(states))]
    )
    for span, state in zip(spans, states, strict=True):
        gates = (None if gate is None else gate[span] for gate in (decay, beta))
        out[span] = _recur(call, q[span], k[span], v[span], state.mT, *gates)
    return [out.reshape(out_shape).astype(call.dtype(_Q)), states][: call.output_count]


_OWN = FLOATS - {FLOAT64}
_TYPES = {"T": _OWN, "S": _OWN, "G": _OWN, "F": frozenset({FLOAT32}), "M": frozenset({INT32})}
_SHARED = {"update_rule": "gated_delta", "scale": 0.0, "chunk_size": 64}  # the last is only a hint

DECLARATIONS = [
    Declaration(
        name="LinearAttention",
        inputs="query key value past_state?:S decay? beta?",
        outputs="output present_state:S",
        types=_TYPES,
        attributes=_SHARED | {"q_num_heads": int, "kv_num_heads": int, "state_window": 0},
        required=("q_num_heads", "kv_num_heads"),
        choices={"state_window": (0,)},
        compute=_compute_linear,
    ),
    Declaration(
        name="GatedDeltaNet",
        inputs="query key value cu_seqlens?:M decay?:G beta?:G initial_state?:F a_log?:F dt_bias?:F "
        "capture_count?:M state_update_active?:M",
        outputs="output final_state?:F state_update?:F",
        types=_TYPES,
        attributes=_SHARED
        | {
            "gate_activation": "none",
            "gate_lower_bound": -5.0,  # only of an activation that is not supported
            "beta_activation": "none",
            "qk_l2_norm": 0,
            "state_update_capacity": 0,
        },
        choices={
            "gate_activation": ("none", "softplus", "qwen"),
            "beta_activation": ("none", "sigmoid"),
            "state_update_capacity": (0,),
        },
        unsupported=("capture_count", "state_update_active", "state_update"),
        compute=_compute_delta,
    ),
]

OPS = [
    Op(
        name="LinearAttention",
        domain=MICROSOFT,
        since=1,
        dtypes=(_OWN,),
        result=linear.result,
        shape=lambda call: linear.shapes(call, _heads(call)),
        lower=lambda step: linear.lower(step, _heads(step)),
        reads=Layout.STRIDED,
        may_inplace=((linear.PAST, 1),),
    ),
    Op(
        name="GatedDeltaNet",
        domain=MICROSOFT,
        since=1,
        dtypes=[_TYPES[name] for name in "TTTMGGF"],
        result=lambda call: [ValueType(call.dtype(_Q)), ValueType(FLOAT32)],
        shape=lambda call: _delta_shapes(call)[: call.output_count],
        lower=_lower_delta,
        reads=Layout.STRIDED,
        may_inplace=((_STATE, 1),),
    ),
]
