"""The ops of onnxruntime that are defined by standard ops, against onnxruntime."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest

import ep_cuda
from tests.harness import assert_same, check_with_the_cpu, launches
from tests.models import build, i64, random
from tests.ops.contrib.references import gated_rms_norm

MS = "com.microsoft"
X, ROW = (2, 3, 16), (16,)
IDS = np.array([[1, 4, 2], [0, 3, 3]], np.int32)
EMBED = {"ids": IDS, "words": (5, 16), "places": (6, 16), "g": ROW, "b": ROW}
SKIP = {"x": X, "s": X, "g": ROW, "b": ROW, "c": ROW}
POSITIONS = i64([[1, 2, 8], [0, 5, 3]])


def rotary(attributes, shape, positions, pairs=4):
    operands = {"x": shape, "p": positions, "c": (9, pairs), "s": (9, pairs)}
    return f"y = {MS}.RotaryEmbedding<{attributes}>(x, p, c, s)", operands, "y"


def multimodal(attributes, shape, pairs):
    operands = {
        "x": shape,
        "p": np.stack([POSITIONS, 8 - POSITIONS, POSITIONS // 2]),
        "c": (9, pairs),
        "s": (9, pairs),
    }
    return f"y = {MS}.MRotaryEmbedding<{attributes}>(x, p, c, s)", operands, "y"


CASES = {
    "multimodal rope": multimodal("mrope_section=[2, 1, 1], num_heads=2, scale=0.5", X, 4),
    "multimodal rope by head": multimodal("mrope_section=[1, 0, 3], interleaved=1", (2, 2, 3, 8), 4),
    "multimodal rope in turns": multimodal(
        "mrope_section=[4, 1, 2], mrope_layout=1, num_heads=1, rotary_embedding_dim=14", X, 7
    ),
    "gated add": (f"y = {MS}.GatedAdd(x, s, g)", {"x": X, "s": X, "g": (2, 3, 1)}, "y"),
    "gates of linear attention": (f"y, t = {MS}.LinearAttentionGate(x, g, b, s)", SKIP, "y t"),
    "gelu": (f"y = {MS}.Gelu(x)", {"x": X}, "y"),
    "bias gelu": (f"y = {MS}.BiasGelu(x, b)", {"x": X, "b": ROW}, "y"),
    "fast gelu": (f"t = {MS}.FastGelu(x, b) y = {MS}.FastGelu(t)", {"x": X, "b": ROW}, "y"),
    "quick gelu": (f"t = {MS}.QuickGelu(x) y = {MS}.QuickGelu<alpha=1.0>(t)", {"x": X}, "y"),
    "skip": (f'y, "", "", t = {MS}.SkipLayerNormalization<epsilon=0.1>(x, s, g, b, c)', SKIP, "y t"),
    "shared skip": (f"y = {MS}.SkipLayerNormalization<epsilon=0.1>(x, s, g)", SKIP | {"s": X[1:]}, "y"),
    "simplified skip": (
        f'y, "", "", t = {MS}.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, s, g, c)',
        SKIP,
        "y t",
    ),
    "simplified": ("y, r = SimplifiedLayerNormalization<axis=1>(x, g)", {"x": X, "g": X[1:]}, "y r"),
    "early layer norm": ("y, m, r = LayerNormalization(x, g, b)", SKIP, "y m r"),
    "embed": (
        f'y, n = {MS}.EmbedLayerNormalization<epsilon=0.1>(ids, "", words, places, "", g, b)',
        EMBED,
        "y n",
    ),
    "embed with all": (
        f"y, n, t = {MS}.EmbedLayerNormalization<epsilon=0.1>(ids, k, words, places, kinds, g, b, mask, p)",
        EMBED | {"k": IDS % 2, "kinds": (2, 16), "mask": np.int32([[1, 1, 0], [1, 1, 1]]), "p": IDS[:1]},
        "y n t",
    ),
    "matmul": (f"y = {MS}.FusedMatMul<alpha=0.5, transA=1, transB=1>(a, b)", {"a": X, "b": (5, 3)}, "y"),
    "matmul of a vector": (f"y = {MS}.FusedMatMul<transA=1>(a, b)", {"a": (3,), "b": X}, "y"),
    "matmul with moved batches": (
        f"y = {MS}.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(a, b)",
        {"a": (4, 2, 3, 5), "b": (6, 2, 3, 5)},
        "y",
    ),
    "transpose matmul": (f"y = {MS}.TransposeMatMul<alpha=0.5, transB=1>(a, b)", {"a": X, "b": (5, 16)}, "y"),
    "gemm": (
        f'y = {MS}.FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1, beta=2.0>(a, b, c)',
        {"a": (3, 5), "b": (16, 5), "c": ROW},
        "y",
    ),
    "conv": (
        f'y = {MS}.FusedConv<activation="Clip", activation_params=[0.0, 2.0], pads=[1, 1, 1, 1]>(x, w, b, z)',
        {"x": (1, 2, 4, 4), "w": (3, 2, 3, 3), "b": (3,), "z": (1, 3, 4, 4)},
        "y",
    ),
    "rotary": rotary("interleaved=0", (2, 2, 3, 8), POSITIONS),
    "rotary from an offset": rotary("interleaved=0", X, i64([4])),
    "rotary interleaved": rotary("interleaved=1, num_heads=2", X, POSITIONS),
    "rotary in part": rotary("num_heads=2, rotary_embedding_dim=4", X, i64([4]), pairs=2),
}


def arrays(operands, dtype="float32"):
    return {
        name: random(x, seed=seed).astype(dtype) if isinstance(x, tuple) else x
        for seed, (name, x) in enumerate(operands.items())
    }


def oracle(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


@pytest.mark.parametrize("case", CASES)
def test_matches_onnxruntime(check, case):
    nodes, operands, outputs = CASES[case]
    feeds = arrays(operands)
    model = build(nodes, feeds, outputs, opset=14)
    check_with_the_cpu(check, model, feeds, oracle(model, feeds), rtol=1e-5, atol=1e-5)


def gated_norms():
    nodes = (
        f't = {MS}.GatedRMSNorm<epsilon=0.1>(x, g, s) y = {MS}.GatedRMSNorm<activation="sigmoid">(t, g, s)'
    )
    feeds = arrays({"x": X, "s": X, "g": (8,)})
    t = gated_rms_norm(feeds["x"], feeds["g"], feeds["s"], epsilon=0.1)
    y = gated_rms_norm(t, feeds["g"], feeds["s"], activation="sigmoid")
    return build(nodes, feeds, opset=14), feeds, [y]


def test_gated_norms(check):
    check_with_the_cpu(check, *gated_norms(), rtol=1e-5, atol=1e-5)


def test_the_reference_of_gated_norms_matches_onnxruntime():
    model, feeds, expected = gated_norms()
    assert_same(expected, oracle(model, feeds), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", ["skip", "simplified skip", "rotary"])
def test_half_precision_survives_squares_that_it_cannot_hold(check, case):
    nodes, operands, _ = CASES[case]
    feeds = arrays(operands, "float16")
    feeds["x"] *= 1000
    wide = {name: x.astype("float32") if x.dtype.kind == "f" else x for name, x in feeds.items()}
    (expected,) = oracle(build(nodes, wide), wide)
    check(build(nodes, feeds), feeds, [expected.astype("float16")], rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize(
    ("node", "spelled_out", "operands"),
    [
        ("BiasAdd(x, b, s)", "t = Add(x, b) y = Add(t, s)", SKIP),
        (
            "BiasSplitGelu(x, b)",
            "t = Add(x, b) l, r = Split<axis=2, num_outputs=2>(t) u = Gelu(r) y = Mul(l, u)",
            SKIP,
        ),
        (
            "GroupNorm<groups=4, activation=1>(x, g, b)",
            "t = Transpose<perm=[0, 3, 1, 2]>(x) n = GroupNormalization<num_groups=4>(t, g, b) "
            "e = Sigmoid(n) u = Mul(n, e) y = Transpose<perm=[0, 2, 3, 1]>(u)",
            SKIP | {"x": (2, 3, 2, 16)},
        ),
        (
            "SkipGroupNorm<groups=4, activation=0>(x, g, b, s, c)",
            "a = Constant<value_ints=[1, 2]>() u = Unsqueeze(s, a) v = Sum(x, u, c) "
            "t = Transpose<perm=[0, 3, 1, 2]>(v) n = GroupNormalization<num_groups=4>(t, g, b) "
            "y = Transpose<perm=[0, 2, 3, 1]>(n)",
            SKIP | {"x": (2, 3, 2, 16), "s": (2, 16)},
        ),
        (
            "NhwcConv<pads=[1, 0, 1, 0], group=2>(x, w, b)",
            "t = Transpose<perm=[0, 3, 1, 2]>(x) k = Transpose<perm=[0, 3, 1, 2]>(w) "
            "c = Conv<pads=[1, 0, 1, 0], group=2>(t, k, b) y = Transpose<perm=[0, 2, 3, 1]>(c)",
            {"x": (1, 4, 5, 4), "w": (6, 3, 2, 2), "b": (6,)},
        ),
        (
            'NhwcFusedConv<activation="HardSwish">(x, w, b, z)',
            "t = Transpose<perm=[0, 3, 1, 2]>(x) c = Conv(t, w, b) u = Transpose<perm=[0, 2, 3, 1]>(c) "
            "s = Add(u, z) y = HardSwish(s)",
            {"x": (1, 4, 5, 4), "w": (6, 4, 3, 2), "b": (6,), "z": (1, 2, 4, 6)},
        ),
        (
            "GemmFastGelu(x, w, b)",
            f"t = MatMul(x, w) y = {MS}.FastGelu(t, b)",
            {"x": X, "w": (16, 5), "b": (5,)},
        ),
        (
            'FusedMatMulActivation<activation="Softmax", activation_axis=1, transB=1>(x, w)',
            f"t = {MS}.FusedMatMul<transB=1>(x, w) y = Softmax<axis=1>(t)",
            {"x": X, "w": (5, 16)},
        ),
        (
            "BiasSoftmax<axis=2, is_inner_broadcast=1>(x, b)",
            "t = Add(x, b) y = Softmax(t)",
            {"x": X, "b": (2, 1, 16)},
        ),
        (
            "SwiGLU<limit=1.0, activation_alpha=1.5, activation_beta=1.0>(x)",
            "l, r = Split<axis=2, num_outputs=2>(x) one = Constant<value_float=1.0>() least = Neg(one) "
            f"g = Min(l, one) u = Clip(r, least, one) o = {MS}.QuickGelu<alpha=1.5>(g) "
            "v = Add(u, one) y = Mul(o, v)",
            {"x": X},
        ),
    ],
    ids=lambda given: re.match(r"[A-Z]\w+|", given)[0] if isinstance(given, str) else "",
)
def test_ops_that_onnxruntime_runs_only_on_a_gpu(check, node, spelled_out, operands):
    feeds = arrays(operands)
    check(
        build(f"y = {MS}.{node}", feeds),
        feeds,
        oracle(build(spelled_out, feeds), feeds),
        rtol=1e-5,
        atol=1e-5,
    )


@pytest.mark.parametrize("case", ["bias gelu", "skip", "simplified skip", "matmul", "gemm"])
def test_takes_one_launch(case):
    nodes, operands, outputs = CASES[case]
    feeds = arrays(operands)
    assert len(launches(build(nodes, feeds, outputs), feeds)) == 1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_a_layer_rotates_queries_and_keys_in_one_launch(dtype, interleaved):
    def count(layers):
        rotate = f"{MS}.RotaryEmbedding<interleaved={interleaved}>"
        nodes = "".join(
            f"q{n}, k{n} = Split<axis=1, num_outputs=2>(x{n}) "
            f"a{n} = {rotate}(q{n}, p, c, s) b{n} = {rotate}(k{n}, p, c, s) "
            f"t{n} = Transpose<perm=[0, 1, 3, 2]>(b{n}) u{n} = MatMul(a{n}, t{n}) "
            f"x{n + 1} = MatMul(u{n}, w) "
            for n in range(layers)
        )
        feeds = arrays({"x0": (2, 2, 3, 8), "p": POSITIONS}, dtype)
        constants = arrays({"c": (99, 4), "s": (99, 4), "w": (2, 3, 8)}, dtype)
        return len(launches(build(nodes, feeds, f"x{layers}", constants), feeds))

    assert count(2) - count(1) == 3  # with two GEMMs


@pytest.mark.parametrize(
    ("nodes", "name"),
    [
        (f"y = {MS}.Gelu<fast=1>(x)", "attribute 'fast'"),
        (f"y = {MS}.SkipLayerNormalization(x, x)", "2 inputs"),
        (f"y = {MS}.QuickGelu<alpha=1>(x)", "'alpha' as FLOAT"),
        (f'y = {MS}.FusedGemm<activation="Loop">(x, x)', "activation='Loop'"),
        (f"y = {MS}.Gelu(p)", "Input 'X'"),
    ],
)
def test_refuses_by_name(nodes, name):
    feeds = arrays({"x": (4, 4), "p": POSITIONS})
    with pytest.raises(ep_cuda.Error, match=name):
        launches(build(nodes, feeds), feeds)


def test_leaves_the_schemas_of_onnx_alone():
    feeds = arrays({"x": X})
    launches(build(f"y = {MS}.Gelu(x)", feeds), feeds)
    assert not onnx.defs.has("Gelu", MS)
