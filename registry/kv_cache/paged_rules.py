"""What a PagedAttention node must look like, and the shapes of its outputs."""

from ep_cuda.core.dtypes import ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import require_shape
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
    size_of_heads,
)

STARTS, PAST_LENGTHS, TABLE, SLOTS = 5, 6, 7, 10
INPUTS = Inputs(cosines=8, sines=9, sinks=11, q_norm=12, k_norm=13)
BAD_LENGTH = "past_seqlens is out of range: each sequence must fit its row of block_table"
BAD_PAGE = "block_table or slot_mapping names no block of the cache for a token that is written or read"


def result(call: Call) -> ValueType:
    check_node(call, INPUTS)
    for name in ("k_cache_dtype", "v_cache_dtype"):
        named = call.attributes[name]
        call.require(
            named in ("", call.dtype(Q).name), f"{name}={named!r} does not suit a cache of {call.dtype(Q)}"
        )
    return ValueType(call.dtype(Q))


def shapes(call: Call) -> list[Shape]:
    (tokens, _), (heads, key_heads) = shape_of_rank(call, Q, "query", 2), heads_of(call)
    size = size_of_heads(call)
    for index, name in ((K, "key"), (V, "value")):
        require_shape(call, index, name, (tokens, key_heads * size))
    cache = *shape_of_rank(call, PAST_KEY, "key_cache", 4)[:2], key_heads, size
    for index, name in ((PAST_KEY, "key_cache"), (PAST_VALUE, "value_cache")):
        require_shape(call, index, name, cache)
    batch, width = shape_of_rank(call, TABLE, "block_table", 2)
    for count in (batch, width, *cache[:2]):
        call.require(count > 0, "block_table and the caches may not be empty")
    require_shape(call, STARTS, "cumulative_sequence_length", (batch + 1,))
    require_shape(call, PAST_LENGTHS, "past_seqlens", (batch,))
    require_shape(call, SLOTS, "slot_mapping", (tokens,))
    check_shapes(call, INPUTS, size)
    return [(tokens, heads * size), cache, cache][: call.output_count]
