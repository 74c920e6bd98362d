"""NumPy, from the ops' documentation, for what onnxruntime 1.30 cannot compute on a CPU.

A machine with a GPU may have that release. Tests that need no GPU hold each function to the current one.
"""

import itertools

import numpy as np

from tests.ops.sequence_models import widened


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {"none": lambda x: x, "sigmoid": sigmoid, "silu": lambda x: x * sigmoid(x)}


def gated_rms_norm(x, scale, gate, epsilon=1e-5, activation="silu"):
    rows = x.astype(float).reshape(-1, len(scale))
    rows = rows / np.sqrt((rows**2).mean(1, keepdims=True) + epsilon) * scale
    return (rows.reshape(x.shape) * ACTIVATIONS[activation](gate.astype(float))).astype(x.dtype)


def varlen_causal_conv(feeds, activation="none"):
    x, w, bias, past = map(widened(feeds).get, ("x", "w", "bias", "past"))
    y, present, taps = np.empty_like(x), np.empty_like(past), w.shape[2]
    for n, (start, end) in enumerate(itertools.pairwise(feeds["starts"])):
        samples = np.concatenate([past[n], x[start:end].T], 1)
        for t in range(end - start):
            y[start + t] = (samples[:, t : t + taps] * w[:, 0]).sum(1) + bias
        present[n] = samples[:, end - start :]
    return [ACTIVATIONS[activation](y).astype(feeds["x"].dtype), present.astype(feeds["x"].dtype)]


def gated_delta_net(feeds, gate_activation="none", beta_activation="none", qk_l2_norm=0):
    wide, (heads, width), depth = widened(feeds), feeds["v"].shape[-2:], feeds["q"].shape[-1]
    q, k, v = (wide[name].reshape(-1, *wide[name].shape[-2:]) for name in "qkv")
    if qk_l2_norm:  # the documentation gives no epsilon; this is onnxruntime's
        q, k = (x / np.sqrt((x**2).sum(2, keepdims=True) + 1e-12) for x in (q, k))
    q, k = (x.repeat(heads // x.shape[1], 1) for x in (q, k))
    decay = wide["decay"]
    if gate_activation == "qwen":
        decay = -np.exp(wide["log_rates"]) * np.logaddexp(0, decay + wide["offsets"])
    decay = np.exp(decay).reshape(len(v), heads, 1, -1)
    beta = ACTIVATIONS[beta_activation](wide["beta"]).reshape(len(v), heads, 1)
    states = wide["past"] if "past" in wide else np.zeros((len(feeds["v"]), heads, width, depth))
    starts, y = feeds.get("starts", range(0, len(v) + 1, len(v) // len(states))), np.empty_like(v)
    for state, (start, end) in zip(states, itertools.pairwise(starts), strict=True):
        for t in range(start, end):
            state *= decay[t]
            state += np.einsum("hv,hk->hvk", beta[t] * (v[t] - np.einsum("hvk,hk->hv", state, k[t])), k[t])
            y[t] = np.einsum("hvk,hk->hv", state, q[t]) / np.sqrt(depth)
    return [y.reshape(feeds["v"].shape).astype(feeds["v"].dtype), states.astype("float32")]


def rotated(x, cos, sin):
    first, second = np.split(x, 2, -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def attention_of_padded_chunks(feeds, local_window_size=None, sliding_window_cache=0):
    """GroupQueryAttention with query_seqlens and RoPE, and zeros for what it leaves unspecified.

    A windowed cache must be as long as its window.
    """
    wide, (batch, tokens, _), (capacity, depth) = (
        widened(feeds),
        feeds["q"].shape,
        feeds["past_key"].shape[2:],
    )
    assert not sliding_window_cache or capacity == local_window_size
    y, presents = np.zeros_like(feeds["q"]), [np.zeros_like(feeds["past_key"]) for _ in range(2)]
    for n, count in enumerate(feeds["counts"]):
        before = feeds["last"][n] + 1 - count
        held = min(before, capacity)
        q, k, v = (wide[name].reshape(batch, tokens, -1, depth)[n, :count].swapaxes(0, 1) for name in "qkv")
        positions = feeds["positions"][n, :count] if "positions" in feeds else before + np.arange(count)
        q, k = (rotated(x, wide["cos"][positions], wide["sin"][positions]) for x in (q, k))
        k = np.concatenate([wide["past_key"][n, :, :held], k], 1)
        v = np.concatenate([wide["past_value"][n, :, :held], v], 1)
        for present, rows in zip(presents, (k, v), strict=True):
            present[n, :, : held + count] = rows[:, -capacity:]
        k, v = (x.repeat(len(q) // len(x), 0) for x in (k, v))
        for t in range(count):
            end = held + t + 1
            seen = slice(max(end - (local_window_size or end), 0), end)
            weights = np.exp(np.einsum("hd,hsd->hs", q[:, t], k[:, seen]) / np.sqrt(depth))
            y[n, t] = np.einsum("hs,hsd->hd", weights / weights.sum(1, keepdims=True), v[:, seen]).ravel()
    return [y, *presents]
