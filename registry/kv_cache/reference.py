"""GroupQueryAttention and PagedAttention in NumPy, for the CPU provider.

They take one sequence at a time, as [head, token, element], since rows beyond its length may hold anything.
"""

from typing import cast

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, INT64, UINT8, Array
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.packed_tokens import spans_of
from ep_cuda.registry.kv_cache import group_query_rules as grouped
from ep_cuda.registry.kv_cache import heads, paged_rules
from ep_cuda.registry.kv_cache.heads import BAD_POSITION, PASTS, Inputs, K, Q, V


def _given(call: Call, index: int) -> Array | None:
    return call.data(index) if call.has(index) else None


def _by_head(call: Call, tokens: int | slice) -> list[Array]:
    """Q, K and V of one sequence."""
    (query_heads, key_heads), size = heads.heads_of(call), cast(int, heads.size_of_heads(call))
    rows = [call.data(index)[tokens] for index in (Q, K, V) if call.has(index)]
    if len(rows) == 1:
        rows = np.split(rows[0], [query_heads * size, (query_heads + key_heads) * size], 1)
    counts = query_heads, key_heads, key_heads
    return [x.reshape(len(x), count, size).swapaxes(0, 1) for x, count in zip(rows, counts, strict=True)]


def _transformed(call: Call, inputs: Inputs, part: int, x: Array, positions: Array) -> Array:
    """Q or K after its norm and RoPE."""
    if (weight := _given(call, (inputs.q_norm, inputs.k_norm)[part])) is not None:
        wide = x.astype(FLOAT32)
        deviations = np.sqrt((wide * wide).mean(-1, keepdims=True) + heads.epsilons(call)[part])
        x = (wide / deviations * weight.astype(FLOAT32)).astype(x.dtype)
    if not heads.rotates(call):
        return x
    rows, pairs = call.data(inputs.cosines).shape
    call.require(bool(np.all((positions >= 0) & (positions < rows))), BAD_POSITION.format(rows=rows))
    cos, sin = (call.data(index)[positions].astype(FLOAT32) for index in (inputs.cosines, inputs.sines))
    firsts, seconds = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if heads.is_interleaved(call)
        else (slice(0, pairs), slice(pairs, 2 * pairs))
    )
    a, b, out = x[..., firsts].astype(FLOAT32), x[..., seconds].astype(FLOAT32), x.copy()
    out[..., firsts], out[..., seconds] = a * cos - b * sin, a * sin + b * cos
    return out


def _attended(
    call: Call,
    q: Array,
    k: Array,
    v: Array,
    first: int,
    is_causal: bool,
    sinks: Array | None,
    bias: Array | None = None,
) -> tuple[Array, Array, Array]:
    """The output as [token, element], the visible scores and the weights. Query 0 stands at key `first`."""
    (count, tokens, size), (key_heads, keys, _) = q.shape, k.shape
    (scale, softcap), left = heads.scale_and_softcap(call, size), heads.keys_to_the_left(call)
    group = key_heads, count // key_heads, tokens
    scores = (q.astype(FLOAT32).reshape(*group, size) @ k[:, None].astype(FLOAT32).mT).reshape(
        count, tokens, keys
    ) * scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if bias is not None:
        scores += bias.astype(FLOAT32)
    ages = first + np.arange(tokens)[:, None] - np.arange(keys)
    is_seen = ((ages >= 0) | (not is_causal)) & ((ages <= left) | (left < 0))
    sink = np.full((count, tokens, 1), -np.inf if sinks is None else sinks[:, None, None], FLOAT32)
    weights = _softmax(np.concatenate([np.where(is_seen, scores, -np.inf), sink], -1))[..., :-1]
    y = (weights.reshape(*group, keys) @ v[:, None].astype(FLOAT32)).reshape(count, tokens, size)
    return y.swapaxes(0, 1).reshape(tokens, count * size), np.where(is_seen, scores, 0), weights


def _softmax(scores: Array) -> Array:
    """A row that sees nothing gets zeros."""
    largest = scores.max(-1, keepdims=True)
    powers = np.exp(scores - np.where(np.isneginf(largest), 0, largest))
    totals = powers.sum(-1, keepdims=True)
    weights: Array = powers / np.where(totals == 0, 1, totals)
    return weights


def _scales(call: Call, index: int, key_heads: int) -> Array:
    return call.data(index).reshape(key_heads if call.data(index).size > 1 else 1, 1, -1)


def _encoded(call: Call, x: Array, index: int) -> Array:
    if not grouped.is_quantised(call):
        return x
    scales, dtype = _scales(call, index, len(x)), call.dtype(heads.PAST_KEY)
    ratios: Array = x.astype(FLOAT32) / np.where(scales == 0, np.inf, scales)
    if dtype == UINT8:
        codes = (np.rint(ratios).clip(-8, 7) + 8).astype(UINT8)
        return cast(Array, codes[..., ::2] | codes[..., 1::2] << 4)
    return (np.rint(ratios).clip(-128, 127) if dtype == np.int8 else ratios.clip(-448, 448)).astype(dtype)


def _decoded(call: Call, codes: Array, index: int) -> Array:
    if not grouped.is_quantised(call):
        return codes
    if codes.dtype == UINT8:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(
            *codes.shape[:2], 2 * codes.shape[2]
        ) - np.float32(8)
    return cast(Array, (codes.astype(FLOAT32) * _scales(call, index, len(codes))).astype(call.dtype(Q)))


def _first_resident(call: Call, length: int, capacity: int) -> int:
    if not grouped.is_windowed(call) or length <= capacity:
        return 0
    evicted: int = capacity - call.attributes["local_window_size"] + 1
    return -((capacity - length) // evicted) * evicted


def group_query_attention(call: Call) -> list[Array]:
    own, cached, *_ = (result.dtype for result in grouped.result(call))
    y = np.zeros(cast(tuple[int, ...], grouped.shapes(call)[0]), own)
    shape, longest = cast(tuple[int, ...], grouped.present_shape(call)), cast(int, grouped.longest_of(call))
    (batch, tokens, _), count, rows = y.shape, heads.heads_of(call)[0], shape[2]
    presents, is_shared = [np.zeros(shape, cached) for _ in PASTS], grouped.is_shared(call)
    scores = np.zeros((batch, count, tokens, longest * call.wants(grouped.SCORES)), own)
    counts, given, bias, sinks = (
        _given(call, index)
        for index in (grouped.COUNTS, grouped.POSITIONS, grouped.BIAS, grouped.INPUTS.sinks)
    )
    if sinks is None and call.attributes["smooth_softmax"] == 1:
        sinks = np.zeros(count)
    for n, end in enumerate((call.data(grouped.LAST_POSITIONS).astype(INT64).reshape(batch) + 1).tolist()):
        valid = min(end, tokens) if counts is None else int(counts[n])
        q, *new = _by_head(call, n)
        pasts = [
            call.data(i)[n] if call.has(i) else x[:, :0] for i, x in zip(PASTS.values(), new, strict=True)
        ]
        first, taken = end - valid, tokens if counts is None else valid
        oldest, kept = _first_resident(call, first, rows), end if is_shared else first
        fits = kept - oldest <= pasts[0].shape[1] and (
            is_shared or grouped.is_windowed(call) or first + tokens <= rows
        )
        is_valid = fits and 0 < end <= longest and 0 <= valid <= min(end, tokens)
        call.require(is_valid, grouped.BAD_LENGTH if counts is None else grouped.BAD_COUNT)
        positions = first + np.arange(taken)
        if given is not None and heads.rotates(call):
            # Of a first prompt's positions, onnxruntime takes only the very first.
            positions = given[0, 0] + positions if tokens == longest and counts is None else given[n, :taken]
        q, new = (
            _transformed(call, grouped.INPUTS, Q, q[:, :taken], positions),
            [x[:, : 0 if is_shared else taken] for x in new],
        )
        if not is_shared:
            new[0] = _transformed(call, grouped.INPUTS, K, new[0], positions)
        seen = []
        for present, past, x, index in zip(presents, pasts, new, grouped.SCALES.values(), strict=True):
            codes = np.concatenate([past[:, : kept - oldest], _encoded(call, x, index)], 1)
            seen.append(_decoded(call, codes[:, : end - oldest], index))
            resident = codes[:, _first_resident(call, end, rows) - oldest :][:, :rows]
            present[n, :, : resident.shape[1]] = resident
        added = None if bias is None else bias[n % len(bias), :, :taken, oldest:end]
        y[n, :taken], *stages = _attended(
            call, q, seen[0], seen[1], first - oldest, call.attributes["causal"], sinks, added
        )
        if scores.size:
            scores[n, :, :taken, oldest:end] = stages[call.attributes["qk_output"] - 1]
    return [y, *presents, scores][: call.output_count]


def paged_attention(call: Call) -> list[Array]:
    inputs = paged_rules.INPUTS
    y = np.zeros(cast(tuple[int, ...], paged_rules.shapes(call)[0]), paged_rules.result(call).dtype)
    caches = [call.data(index).copy() for index in PASTS.values()]
    flat, page_rows = [cache.reshape(-1, *cache.shape[2:]) for cache in caches], caches[0].shape[1]
    pasts, table = (call.data(n).astype(INT64) for n in (paged_rules.PAST_LENGTHS, paged_rules.TABLE))
    left, pending = heads.keys_to_the_left(call), []
    for n, tokens in enumerate(spans_of(call, paged_rules.STARTS, len(y))):
        if not (count := tokens.stop - tokens.start):
            continue
        call.require(0 <= pasts[n] <= table.shape[1] * page_rows - count, paged_rules.BAD_LENGTH)
        oldest = max(pasts[n] - left, 0) if left >= 0 else 0
        positions, (q, k, v) = np.arange(oldest, pasts[n] + count), _by_head(call, tokens)
        slots = table[n, positions // page_rows] * page_rows + positions % page_rows
        written = call.data(paged_rules.SLOTS)[tokens] if call.has(paged_rules.SLOTS) else slots[-count:]
        is_mapped = (
            slots.min() >= 0 and written.min() >= -1 and max(slots.max(), written.max()) < len(flat[0])
        )
        call.require(bool(is_mapped), paged_rules.BAD_PAGE)
        q, k = (_transformed(call, inputs, part, x, positions[-count:]) for part, x in enumerate((q, k)))
        for cache, new in zip(flat, (k, v), strict=True):
            cache[written[written >= 0]] = new.swapaxes(0, 1)[written >= 0]
        pending.append((tokens, q, slots, pasts[n] - oldest))
    # A sequence may read pages that another one has just written.
    for tokens, q, slots, first in pending:
        k, v = (cache[slots].swapaxes(0, 1) for cache in flat)
        y[tokens] = _attended(call, q, k, v, first, call.attributes["is_causal"], _given(call, inputs.sinks))[
            0
        ]
    return [y, *caches][: call.output_count]
