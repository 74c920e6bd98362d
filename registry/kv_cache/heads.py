"""What GroupQueryAttention and PagedAttention have in common: their heads, RoPE, norms and sinks."""

import math
from typing import Any, NamedTuple

from ep_cuda.core.sizes import Size
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import require_shape
from ep_cuda.registry.base.strided_rows import head_size, shape_of_rank

Q, K, V, PAST_KEY, PAST_VALUE = range(5)
PASTS = {1: PAST_KEY, 2: PAST_VALUE}  # by output
BAD_POSITION = "a position is out of range for a cos_cache of {rows} rows"
ATTRIBUTES: dict[str, Any] = {
    "num_heads": int,
    "kv_num_heads": int,
    "scale": 0.0,
    "softcap": 0.0,
    "local_window_size": -1,
    "do_rotary": 0,
    "rotary_interleaved": 0,
    "qk_norm_epsilon": 1e-6,
}


class Inputs(NamedTuple):
    """Where an op has these."""

    cosines: int
    sines: int
    sinks: int
    q_norm: int
    k_norm: int


def heads_of(call: Call) -> tuple[int, int]:
    return call.attributes["num_heads"], call.attributes["kv_num_heads"]


def rotates(call: Call) -> bool:
    return bool(call.attributes["do_rotary"] == 1)


def is_interleaved(call: Call) -> bool:
    return bool(call.attributes["rotary_interleaved"] == 1)


def epsilons(call: Call) -> list[float]:
    """Of Q's norm and K's."""
    return [call.attributes.get(f"{x}_norm_epsilon", call.attributes["qk_norm_epsilon"]) for x in "qk"]


def scale_and_softcap(call: Call, size: int) -> tuple[float, float]:
    return call.attributes["scale"] or 1 / math.sqrt(max(size, 1)), max(call.attributes["softcap"], 0.0)


def keys_to_the_left(call: Call) -> int:
    """Or -1 for all."""
    return int(max(call.attributes["local_window_size"] - 1, -1))


def check_node(call: Call, inputs: Inputs) -> None:
    heads, key_heads = heads_of(call)
    call.require(call.attributes["local_window_size"] != 0, "local_window_size=0 is not supported")
    complaint = f"{heads} query heads cannot share {key_heads} key heads"
    call.require(min(heads, key_heads) > 0 and heads % key_heads == 0, complaint)
    call.require(call.has(K) == call.has(V), "key and value must come together")
    has_angles = call.has(inputs.cosines) and call.has(inputs.sines)
    call.require(has_angles or not rotates(call), "do_rotary needs cos_cache and sin_cache")
    complaint = "q_norm_weight and k_norm_weight must come together"
    call.require(call.has(inputs.q_norm) == call.has(inputs.k_norm), complaint)
    are_positive = all(0 < epsilon < math.inf for epsilon in epsilons(call))
    call.require(are_positive or not call.has(inputs.q_norm), "the norms' epsilon must be positive")


def size_of_heads(call: Call) -> Size:
    heads, key_heads = heads_of(call)
    return head_size(call, "query", call.shape(Q)[-1], heads if call.has(K) else heads + 2 * key_heads)


def check_shapes(call: Call, inputs: Inputs, size: Size) -> None:
    if rotates(call):
        angles = shape_of_rank(call, inputs.cosines, "cos_cache", 2)
        require_shape(call, inputs.sines, "sin_cache", angles)
        call.require(2 * angles[1] <= size, f"cos_cache of shape {angles} is too wide for heads of {size}")
    require_shape(call, inputs.sinks, "head_sink", heads_of(call)[:1])
    require_shape(call, inputs.q_norm, "q_norm_weight", (size,))
    require_shape(call, inputs.k_norm, "k_norm_weight", (size,))
