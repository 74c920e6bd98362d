"""MoE and QMoE in NumPy, for the CPU provider."""

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, Array
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.experts.codes import Stored
from ep_cuda.registry.experts.layer import (
    GIVEN_WEIGHTS,
    LOGITS,
    Activation,
    Gating,
    Layer,
    Matrices,
    Nonlinearity,
    X,
)

_JITTER = 0.01  # of the sparse mixer


def _route(call: Call) -> tuple[Array, Array]:
    """Each token's experts and their shares."""
    logits, normalises = call.data(LOGITS).astype(FLOAT32), call.attributes["normalize_routing_weights"]
    order = np.argsort(-logits, axis=1, kind="stable")
    choices, ranked = order[:, : call.attributes["k"]], np.take_along_axis(logits, order, 1)
    if call.has(GIVEN_WEIGHTS):
        shares = np.take_along_axis(call.data(GIVEN_WEIGHTS).astype(FLOAT32), choices, 1)
    elif call.attributes["use_sparse_mixer"]:
        shares, normalises = np.empty(choices.shape, FLOAT32), False
        for n in range(choices.shape[1]):
            best, left = ranked[:, n, None], ranked[:, n:]
            is_far = best - left > 2 * _JITTER * np.maximum(abs(left), best)
            shares[:, n] = 1 / np.where(is_far, 0, np.exp(left - best)).sum(1)
    else:
        powers = np.exp(ranked - ranked[:, :1])
        shares = powers[:, : choices.shape[1]] / powers.sum(1, keepdims=True)
    totals = shares.sum(1, keepdims=True)
    return choices, shares / np.where(totals == 0, np.inf, totals) if normalises else shares


def _activated(x: Array, activation: Activation) -> Array:
    x, kind = np.minimum(x, activation.most_gate), activation.nonlinearity
    if kind in (Nonlinearity.SWISH, Nonlinearity.TANH_GELU):
        inner = activation.alpha * x / 2 if kind is Nonlinearity.SWISH else 0.79788456 * (x + 0.044715 * x**3)
        x = x * (1 + np.tanh(inner)) / 2
    elif kind is not Nonlinearity.IDENTITY:
        x = np.maximum(x, 0) ** (2 if kind is Nonlinearity.SQUARED_RELU else 1)
    return np.minimum(x, activation.most_activated)


def compute(call: Call) -> list[Array]:
    layer, activation = Layer.of(call), Activation.of(call)
    layer.output_shape(call)
    stored = {each: Stored.of(call, layer, each) for each in layer.matrices if call.op_type == "QMoE"}
    tokens, (choices, shares) = call.data(X).reshape(-1, layer.second.n).astype(FLOAT32), _route(call)

    def project(x: Array, matrices: Matrices, expert: int) -> Array:
        weights = stored[matrices].decoded(call, expert) if stored else call.data(matrices.weights)[expert]
        y: Array = x @ weights.astype(FLOAT32, copy=False).reshape(matrices.n, matrices.k).T
        return y + call.data(matrices.bias)[expert].astype(FLOAT32) if call.has(matrices.bias) else y

    out = np.zeros_like(tokens)
    for expert in np.unique(choices):
        rows, ranks = np.nonzero(choices == expert)
        parts = [project(tokens[rows], matrices, expert) for matrices in layer.first]
        if layer.gating is Gating.INTERLEAVED:
            parts = [parts[0][:, ::2], parts[0][:, 1::2]]
        elif layer.gating is Gating.SECOND_HALF:
            parts = np.split(parts[0], 2, axis=1)
        inner = _activated(parts[0], activation)
        if layer.gating is not Gating.NONE:
            inner *= np.clip(parts[1], -activation.most_value, activation.most_value) + activation.beta
        out[rows] += shares[rows, ranks, None] * project(inner, layer.second, expert)
    return [out.reshape(call.shape(X)).astype(call.dtype(X))]
