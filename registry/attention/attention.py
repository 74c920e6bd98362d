"""ONNX's Attention: its shapes, its KV cache and its masks."""

import math
from dataclasses import replace

from ep_cuda.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, NUMBERS, ONNX_DTYPES, ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.attention.flash_attention import flash_attention
from ep_cuda.registry.attention.flash_simt import write_scores
from ep_cuda.registry.attention.output import AttentionLowering
from ep_cuda.registry.attention.problem import Attention, broadcast_mask, heads_first
from ep_cuda.registry.attention.score_rule import ScoreRule, standard_rule
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import assume_equal, require_broadcast, require_shape
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import head_size, input_rows, shape_of_rank, with_contiguous_rows
from ep_cuda.registry.base.traits import Traits
from ep_cuda.registry.shape.concat import concatenate_into

_Q, _K, _V, _MASK, _PAST_KEY, _PAST_VALUE, _UNPADDED = range(7)
_Y, _PRESENT_KEY, _PRESENT_VALUE, _SCORES = range(4)
_QK, _CAPPED, _MASKED, _PROBABILITIES = range(4)  # qk_matmul_output_mode
_WINDOW = ("left_window_size", "right_window_size")
_FIRST_TO_PAD_MASKS = 24


def _heads_attribute(index: int) -> str:
    return "q_num_heads" if index == _Q else "kv_num_heads"


def _shape_by_head(call: Call, index: int) -> Shape:
    """Q, K or V as [batch, head, position, element]."""
    name, attribute = "QKV"[index], _heads_attribute(index)
    shape = shape_of_rank(call, index, name, len(shape_of_rank(call, _Q, "Q", 3, 4)))
    heads = call.attributes.get(attribute, 0)
    if len(shape) == 4:
        call.require(not heads or shape[1] == heads, f"{attribute} is {heads}, but {name} has shape {shape}")
        return shape
    call.require(heads > 0, f"inputs of rank 3 need a positive {attribute}")
    return shape[0], heads, shape[1], head_size(call, name, shape[2], heads)


def _check_attributes(call: Call) -> None:
    mode = call.attributes["qk_matmul_output_mode"]
    call.require(0 <= mode <= _PROBABILITIES, f"qk_matmul_output_mode {mode} is unknown")
    for name in _WINDOW:
        call.require(call.attributes.get(name, -1) >= -1, f"{name} must be -1 or more")
    if (precision := call.attributes.get("softmax_precision")) is not None:
        call.require(
            ONNX_DTYPES.get(precision) in FLOATS, f"softmax_precision {precision} is not a float type"
        )


def _shapes(call: Call) -> list[Shape]:
    _check_attributes(call)
    (batch, heads, queries, size), k, v = (_shape_by_head(call, index) for index in (_Q, _K, _V))
    (_, key_heads, keys, _), value_size = k, v[3]
    complaint = f"Q, K and V of shapes {call.shape(_Q)}, {call.shape(_K)} and {call.shape(_V)} do not match"
    call.require(assume_equal(call, (k[0], k[3], *v[:3]), (batch, size, *k[:3])), complaint)
    complaint = f"{heads} query heads cannot share {key_heads} key heads"
    call.require(key_heads > 0, complaint)
    call.require(heads % key_heads == 0, complaint)

    call.require(call.has(_PAST_KEY) == call.has(_PAST_VALUE), "past_key and past_value must come together")
    if call.has(_PAST_KEY):
        call.require(not call.has(_UNPADDED), "nonpad_kv_seqlen cannot be used with past_key")
        past = shape_of_rank(call, _PAST_KEY, "past_key", 4)[2]
        require_shape(call, _PAST_KEY, "past_key", (batch, key_heads, past, size))
        require_shape(call, _PAST_VALUE, "past_value", (batch, key_heads, past, value_size))
        keys = past + keys
    require_shape(call, _UNPADDED, "nonpad_kv_seqlen", (batch,))
    if call.has(_MASK) and (mask := call.shape(_MASK)):
        require_broadcast(call, "attn_mask", mask[:-1], (batch, heads, queries))
        if call.version < _FIRST_TO_PAD_MASKS:
            require_broadcast(call, "attn_mask", mask[-1:], (keys,))
        else:
            call.require(mask[-1] <= keys, f"attn_mask of shape {mask} is longer than the {keys} keys")

    y: Shape = (
        (batch, heads, queries, value_size)
        if len(call.shape(_Q)) == 4
        else (batch, queries, heads * value_size)
    )
    presents: list[Shape] = [(batch, key_heads, keys, elements) for elements in (size, value_size)]
    return [y, *presents, (batch, heads, queries, keys)][: call.output_count]


def _rule(step: Step, size: int, stage: int = _PROBABILITIES) -> ScoreRule:
    """The one whose scores go as far as `stage`."""
    softmax = ONNX_DTYPES.get(step.attributes.get("softmax_precision", 0), FLOAT32)
    return standard_rule(
        FLOAT64 if FLOAT64 in (step.dtype(_Q), step.dtype(_V), softmax) else FLOAT32,
        float(step.attributes.get("scale", 1 / math.sqrt(max(size, 1)))),
        float(step.attributes["softcap"]) if stage >= _CAPPED else 0.0,
        step.dtype(_MASK) if step.has(_MASK) and stage >= _MASKED else None,
    )


def _by_head(step: Step, tensor: Tensor, index: int) -> Tensor:
    return tensor if len(tensor.shape) == 4 else heads_first(tensor, step.attributes[_heads_attribute(index)])


def _present(step: Step, index: int, past_index: int, output: int) -> Tensor:
    new = _by_head(step, step.tensor(index), index)
    if not step.has(past_index):
        return new
    past = step.tensor(past_index)
    shape = (*new.shape[:2], past.shape[2] + new.shape[2], new.shape[3])
    present = step.new_output(output) if step.wants(output) else step.new_scratch(new.dtype, shape)
    concatenate_into(step, present, [past, new], 2)
    return present


def _appends(call: Call) -> dict[int, tuple[int, int]]:
    return {_PRESENT_KEY: (_PAST_KEY, 2), _PRESENT_VALUE: (_PAST_VALUE, 2)} if call.has(_PAST_KEY) else {}


def _mask_length(step: Step, keys: int) -> int:
    is_padded = step.has(_MASK) and step.version >= _FIRST_TO_PAD_MASKS and step.tensor(_MASK).shape
    return step.tensor(_MASK).shape[-1] if is_padded else keys


def _lower(step: Step, y: Tensor) -> list[Tensor | None]:
    scores = step.new_output(_SCORES) if step.wants(_SCORES) else None
    q = _by_head(step, with_contiguous_rows(step, step.tensor(_Q)), _Q)
    k, v = _present(step, _K, _PAST_KEY, _PRESENT_KEY), _present(step, _V, _PAST_VALUE, _PRESENT_VALUE)
    least_past = -q.shape[2] if step.has(_UNPADDED) else 0
    left, right = (step.attributes.get(name, -1) for name in _WINDOW)
    attention = Attention(
        q=q,
        k=with_contiguous_rows(step, k),
        v=with_contiguous_rows(step, v),
        y=_by_head(step, y, _Q),
        rule=_rule(step, q.shape[3]),
        masks=[broadcast_mask(step, step.tensor(_MASK), q.shape[:3])] if step.has(_MASK) else [],
        mask_length=_mask_length(step, k.shape[2]),
        unpadded_lengths=input_rows(step, _UNPADDED),
        past_length=step.tensor(_PAST_KEY).shape[2] if step.has(_PAST_KEY) else least_past,
        left=left,
        right=0 if step.attributes["is_causal"] else right,
    )
    stage = step.attributes["qk_matmul_output_mode"]
    if scores and stage == _PROBABILITIES:
        attention.statistics = step.new_scratch(attention.compute_dtype, (1, *q.shape[:3], 2))
    flash_attention(step, attention)
    if scores:
        write_scores(step, replace(attention, rule=_rule(step, q.shape[3], stage)), scores, stage)
    return [y, k if step.wants(_PRESENT_KEY) else None, v if step.wants(_PRESENT_VALUE) else None, scores]


# A mask's huge numbers would become infinite in float16, and so would masked scores, the fourth output.
_TRAITS = Traits(
    multiplies=True, stay_float32=(3,), needs_range=(3,), sized_by=(0, 1, 2, 4, 5), half_outputs=3
)

OPS = [
    Op(
        name="Attention",
        since=23,
        dtypes=(FLOATS, FLOATS, FLOATS, NUMBERS | {BOOL}, FLOATS, FLOATS, frozenset({INT64})),
        result=lambda call: [ValueType(call.dtype(index)) for index in (_Q, _K, _V, _Q)],
        traits=_TRAITS,
        shape=_shapes,
        lower=AttentionLowering(_lower, takes_quantiser=True),
        appends=_appends,
        takes_runtime_sizes=True,
        reads=Layout.STRIDED,
        alias=((_K, _PRESENT_KEY), (_V, _PRESENT_VALUE)),
    )
]
