"""Mixtures of experts, and what the schema says of them, a token at a time in float64."""

import numpy as np
from onnx import helper

from tests.models import build, random

TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}
GPT_OSS = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "activation_alpha": 1.702,
    "activation_beta": 1.0,
    "swiglu_limit": 1.5,
    "normalize_routing_weights": 1,
}
INPUTS = {
    "MoE": "x logits w1 b1 w2 b2 w3 b3",
    "QMoE": "x logits w1 s1 b1 w2 s2 b2 w3 s3 b3 z1 z2 z3 mixing g1 g2",
}


def sizes_of(hidden, inner, attributes, has_fc3=False):
    """Of each matrix, as outputs and inputs."""
    is_fused = attributes.get("activation_type", "").endswith("glu") and not has_fc3
    return {"1": (inner * (1 + is_fused), hidden), "2": (hidden, inner)} | (
        {"3": (inner, hidden)} if has_fc3 else {}
    )


def feeds_of(tokens, hidden, experts, dtype):
    """The first experts are crowded, and the last stay idle."""
    logits = random((int(np.prod(tokens)), experts), "float64") - np.linspace(0, 6, experts)
    return {"x": random((*np.atleast_1d(tokens), hidden), dtype), "logits": logits.astype(dtype)}


def biases_of(sizes, experts, dtype):
    return {f"b{name}": random((experts, n), dtype, int(name)) for name, (n, _) in sizes.items()}


def model_of(op_type, feeds, constants, **attributes):
    inputs = [name if name in feeds or name in constants else "" for name in INPUTS[op_type].split()]
    node = helper.make_node(op_type, inputs, ["y"], domain="com.microsoft", **attributes)
    return build([node], feeds, constants=constants)


def shares_of(logits, mixing, attributes):
    """By expert, for one token."""
    chosen = sorted(range(len(logits)), key=lambda expert: -logits[expert])[: attributes.get("k", 1)]
    if attributes.get("use_sparse_mixer"):
        shares = {}
        for expert in chosen:
            best = logits[expert]
            near = [
                x for e, x in enumerate(logits) if e not in shares and best - x <= 0.02 * max(abs(x), best)
            ]
            shares[expert] = np.exp(best) / np.exp(near).sum()
        return shares
    weights = np.exp(logits) / np.exp(logits).sum() if mixing is None else mixing
    total = weights[chosen].sum() if attributes.get("normalize_routing_weights") else 1
    return {expert: weights[expert] / total for expert in chosen}


def activate(first, third, attributes):
    kind, limit = attributes.get("activation_type", "relu"), attributes.get("swiglu_limit", np.inf)
    if kind.endswith("glu") and third is None:
        first, third = (
            first.reshape(2, -1) if attributes.get("swiglu_fusion") == 2 else first.reshape(-1, 2).T
        )
    if kind == "swiglu":
        is_late = attributes.get("swiglu_limit_after_activation")
        gate = first if is_late else np.minimum(first, limit)
        gate = gate / (1 + np.exp(-attributes.get("activation_alpha", 1) * gate))
        value = np.clip(third, -limit, limit) + attributes.get("activation_beta", 0)
        return (np.minimum(gate, limit) if is_late else gate) * value
    gelu = first / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (first + 0.044715 * first**3)))
    relu, silu = np.maximum(first, 0), first / (1 + np.exp(-first))
    results = {"identity": first, "relu": relu, "relu2": relu**2, "silu": silu, "gelu": gelu, "geglu": gelu}
    return results[kind] * (1 if third is None else third)


def expected_of(arrays, attributes):
    """`arrays` has the feeds, the biases, and the weights as [experts, outputs, inputs]."""
    wide = {name: array.astype(np.float64) for name, array in arrays.items()}

    def project(x, name, expert):
        if f"w{name}" not in wide:
            return None
        return wide[f"w{name}"][expert] @ x + (wide[f"b{name}"][expert] if f"b{name}" in wide else 0)

    tokens = wide["x"].reshape(-1, wide["x"].shape[-1])
    out = np.zeros_like(tokens)
    for n, x in enumerate(tokens):
        mixing = wide["mixing"][n] if "mixing" in wide else None
        for expert, share in shares_of(wide["logits"][n], mixing, attributes).items():
            inner = activate(project(x, "1", expert), project(x, "3", expert), attributes)
            out[n] += share * project(inner, "2", expert)
    return out.reshape(wide["x"].shape).astype(arrays["x"].dtype)


def tolerances_of(expected, precision="fp32"):
    """TF32 has the digits of float16."""
    unit = TOLERANCES["float16" if precision == "tf32" else expected.dtype.name]
    return {"atol": unit * float(abs(expected.astype(np.float64)).max(initial=0))}
