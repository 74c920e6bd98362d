"""MatMulNBits fuses as MatMul does."""

import numpy as np
import pytest

from tests.harness import launches
from tests.models import build, random
from tests.ops.quantization.block_cases import layer


def graph(x, layers, tail, outputs="y"):
    """`layers` gives the columns and options of each, by name."""
    found = [layer(name, "x", x.shape[-1], columns, **options) for name, (columns, options) in layers.items()]
    constants = {name: value for _, own, _ in found for name, value in own.items()}
    model = build("".join(nodes for nodes, _, _ in found) + tail, {"x": x}, outputs, constants)
    return model, [compute(x) for _, _, compute in found]


def gemms(model, x, **options):
    return [name for name in launches(model, {"x": x}, **options) if name.startswith(("matvec", "matmul"))]


@pytest.mark.parametrize(
    ("rows", "options", "count"),
    [(1, {}, 1), (30, {}, 1), (1, {"zeros": None}, 2), (1, {"block": 16}, 2)],
    ids=str,
)
def test_a_gated_mlp_is_one_gemm_if_the_codings_are_alike(check, rows, options, count):
    x = random((rows, 96))
    model, (g, u) = graph(x, {"g": (21, {"bias": True}), "u": (21, options)}, "t = Tanh(g) y = Mul(t, u)")
    assert len(gemms(model, x)) == count
    assert len(launches(model, {"x": x})) == count
    check(model, {"x": x}, [(np.tanh(g) * u).astype(np.float32)], rtol=1e-5, atol=1e-5)


def test_the_halves_of_one_layer_make_a_gated_mlp(check):
    x = random((1, 96))
    tail = "g, u = Split <axis = -1, num_outputs = 2> (p) t = Tanh(g) y = Mul(t, u)"
    model, (p,) = graph(x, {"p": (42, {"bias": True})}, tail)
    assert len(launches(model, {"x": x})) == 1
    check(model, {"x": x}, [(np.tanh(p[:, :21]) * p[:, 21:]).astype(np.float32)], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("options", "count"), [({"bias": True}, 1), ({"bits": 8}, 2)], ids=str)
def test_qkv_merges_if_the_codings_are_alike(check, options, count):
    x, layers = random((1, 96)), {"q": (24, {}), "k": (8, {}), "v": (8, options)}
    tail = "a = Transpose(q) b = Transpose(k) c = Transpose(v) y = Concat <axis = 0> (a, b, c)"
    model, results = graph(x, layers, tail)
    assert len(gemms(model, x)) == count
    check(model, {"x": x}, [np.concatenate(results, 1).T.astype(np.float32)], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("k", [2120, pytest.param(8192, marks=pytest.mark.full)])
def test_a_long_norm_is_the_prologue(check, k):
    x, gains = random((1, k), "float16"), 1 + random((k,), "float16", 1) / 4
    nodes, constants, compute = layer("y", "n", k, 24, dtype="float16")
    model = build(f"n = RMSNormalization(x, g) {nodes}", {"x": x}, "y", constants | {"g": gains}, opset=23)
    (kernel,) = launches(model, {"x": x})
    assert "ComputedRows" in kernel
    normal = x / np.sqrt(np.mean(x.astype(float) ** 2) + 1e-5) * gains
    check(model, {"x": x}, [compute(normal).astype(np.float16)], rtol=3e-3, atol=3e-3)


def test_it_writes_into_a_concat(check):
    x = random((3, 96))
    model, (p,) = graph(x, {"p": (10, {})}, "r = Relu(p) n = Neg(x) y = Concat <axis = 1> (n, r)")
    assert len(launches(model, {"x": x})) == 2
    check(model, {"x": x}, [np.hstack([-x, np.maximum(p, 0)]).astype(np.float32)], rtol=1e-5, atol=1e-5)


def test_half_precision_converts_it(check):
    x = random((1, 96))
    model, (y,) = graph(x, {"y": (10, {"zeros": "float", "bias": True})}, "")
    (kernel,) = gemms(model, x, precision="fp16")
    assert "matvec_packed<__half" in kernel
    check(model, {"x": x}, [y.astype(np.float32)], rtol=3e-3, atol=3e-3, precision="fp16")
