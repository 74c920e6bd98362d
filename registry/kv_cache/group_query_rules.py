"""What a GroupQueryAttention node must look like, and the types and shapes of its outputs."""

import math

import ml_dtypes
import numpy as np

from ep_cuda.core.dtypes import UINT8, DType, ValueType
from ep_cuda.core.sizes import Shape, Size, maximum
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import require_broadcast, require_shape
from ep_cuda.registry.base.strided_rows import shape_of_rank
from ep_cuda.registry.kv_cache.heads import (
    PAST_KEY,
    PAST_VALUE,
    Inputs,
    K,
    Q,
    V,
    check_node,
    check_shapes,
    heads_of,
    rotates,
    size_of_heads,
)

LAST_POSITIONS, LONGEST, POSITIONS, BIAS, COUNTS = 5, 6, 9, 10, 16
INPUTS = Inputs(cosines=7, sines=8, sinks=11, q_norm=14, k_norm=15)
SCALES = {"k": 12, "v": 13}
SCORES = 3  # the output
BITS: dict[DType, int] = {np.dtype(np.int8): 8, np.dtype(ml_dtypes.float8_e4m3fn): 8, UINT8: 4}
BAD_LENGTH = "seqlens_k is out of range for total_sequence_length and the past"
BAD_COUNT = f"{BAD_LENGTH}, or query_seqlens is for them"


def is_windowed(call: Call) -> bool:
    return bool(call.attributes["sliding_window_cache"])


def is_quantised(call: Call) -> bool:
    return call.has(PAST_KEY) and call.dtype(PAST_KEY) in BITS


def longest_of(call: Call) -> Size:
    sizes = call.sizes(LONGEST)
    call.require(len(sizes) == 1, "total_sequence_length must have one element")
    return sizes[0]


def is_shared(call: Call) -> bool:
    """Whether the past is another layer's present, so that nothing is appended."""
    return call.has(K) and not call.assume(call.shape(K)[1] == call.shape(Q)[1])


def result(call: Call) -> list[ValueType]:
    attributes, has_past = call.attributes, call.has(PAST_KEY)
    check_node(call, INPUTS)
    call.require(has_past == call.has(PAST_VALUE), "past_key and past_value must come together")
    window, is_causal = attributes["local_window_size"], attributes["causal"] == 1
    call.require(is_causal or window < 0, "local_window_size needs causal=1")
    call.require(not call.has(COUNTS) or (is_causal and has_past), "query_seqlens needs causal=1 and a past")
    complaint = "sliding_window_cache needs a local_window_size and a past"
    call.require(not is_windowed(call) or (window > 0 and has_past), complaint)
    call.require(call.wants(SCORES) <= bool(attributes["qk_output"]), "output_qk needs qk_output")
    own = call.dtype(Q)
    cache = call.dtype(PAST_KEY) if has_past else own
    call.require(cache == own or cache in BITS, f"past_key is of {cache}, but query is of {own}")
    bits = attributes["kv_cache_bit_width"]
    call.require(bits in (0, BITS.get(cache)), f"kv_cache_bit_width={bits} does not suit a cache of {cache}")
    for name, index in SCALES.items():
        complaint = f"{name}_quant_type, {name}_scale and a quantised past must come together"
        has_mode = attributes[f"{name}_quant_type"] != "NONE"
        call.require(has_mode == is_quantised(call) and has_mode <= call.has(index), complaint)
    return list(map(ValueType, (own, cache, cache, own)))


def present_shape(call: Call) -> Shape:
    (batch, tokens, _), size = call.shape(Q), size_of_heads(call)
    key_heads, longest, width = heads_of(call)[1], longest_of(call), size
    past = shape_of_rank(call, PAST_KEY, "past_key", 4)[2] if call.has(PAST_KEY) else 0
    if is_quantised(call):
        for name, index in SCALES.items():
            wanted = 1 if call.attributes[f"{name}_quant_type"] == "PER_TENSOR" else key_heads * size
            given = math.prod(call.shape(index))
            call.require(given == wanted, f"{name}_scale needs {wanted} elements, not {given}")
        if call.dtype(PAST_KEY) == UINT8:
            call.require(size % 2 == 0, f"heads of {size} do not fill whole bytes")
            width = size // 2
    for index, name in ((PAST_KEY, "past_key"), (PAST_VALUE, "past_value")):
        require_shape(call, index, name, (batch, key_heads, past, width))
    new = shape_of_rank(call, K, "key", 3)[1] if call.has(K) else tokens
    for index, name in ((K, "key"), (V, "value")):
        require_shape(call, index, name, (batch, new, key_heads * size))
    if is_shared(call):
        call.require(new == 0, f"key has {new} tokens and query {tokens}")
        is_plain = call.has(PAST_KEY) and not (is_windowed(call) or is_quantised(call) or call.has(COUNTS))
        call.require(is_plain, "a key without tokens needs a plain past, and no query_seqlens")
    if is_windowed(call):
        window = call.attributes["local_window_size"]
        call.require(
            past >= window, f"with sliding_window_cache, past_key needs {window} rows or more, not {past}"
        )
        call.require(True if call.has(COUNTS) else longest >= tokens, _too_short(longest, tokens))
        return batch, key_heads, past, width
    call.require(maximum(longest, past) >= tokens, _too_short(longest, tokens))
    return batch, key_heads, maximum(longest, past), width


def _too_short(longest: Size, tokens: Size) -> str:
    return f"total_sequence_length is {longest}, but there are {tokens} new tokens"


def shapes(call: Call) -> list[Shape]:
    (batch, tokens, _), heads, longest = (
        shape_of_rank(call, Q, "query", 3),
        heads_of(call)[0],
        longest_of(call),
    )
    size = size_of_heads(call)
    call.require(tokens > 0, "query has no tokens")
    present = present_shape(call)
    rank = len(shape_of_rank(call, LAST_POSITIONS, "seqlens_k", 0, 1, 2))
    require_shape(call, LAST_POSITIONS, "seqlens_k", (batch, 1)[:rank])
    call.require(batch == 1 if rank == 0 else True, "seqlens_k needs an element for each sequence")
    require_shape(call, COUNTS, "query_seqlens", (batch,))
    check_shapes(call, INPUTS, size)
    if rotates(call):
        require_shape(call, POSITIONS, "position_ids", (batch, tokens))
    if call.has(BIAS):
        *leading, keys = shape_of_rank(call, BIAS, "attention_bias", 4)
        require_broadcast(call, "attention_bias", tuple(leading), (batch, heads, tokens))
        call.require(keys >= longest, f"attention_bias is shorter than the {longest} keys")
    return [(batch, tokens, heads * size), present, present, (batch, heads, tokens, longest)][
        : call.output_count
    ]
