"""Weight-only quantisation: a DequantizeLinear of constants, in every type and wherever it is read."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from ep_cuda.registry.quantization import packed_gemm
from ep_cuda.registry.quantization.linear_codes import LinearCodes, NotPackable
from tests.harness import launched_kernels
from tests.models import Sample, build, random
from tests.ops.quantization.block_cases import planned
from tests.ops.quantization.test_matmul_nbits import only_tiles_of, with_steps_reversed
from tests.ops.quantization.test_packed_weights import TOLERANCES

E2M1, E4M3, E5M2, E8M0 = "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"
# The codes, the block along K (0 for a column, None for the tensor), the scales and whether there are zeros.
FORMATS = {
    "int8": ("int8", 0, "float32", False),
    "int8 in blocks": ("int8", 32, "float32", True),
    "uint8": ("uint8", None, "float32", True),
    "uint8 without zeros": ("uint8", 0, "float32", False),
    "int4": ("int4", 64, "float32", True),
    "int4 with exponents": ("int4", 32, E8M0, False),
    "uint2": ("uint2", 128, "float32", True),
    "int2": ("int2", 32, "float32", False),
    "fp4": (E2M1, 32, "float32", False),
    "MXFP4": (E2M1, 32, E8M0, False),
    "NVFP4": (E2M1, 16, E4M3, False),
    "fp8": (E4M3, 0, "float32", False),
    "MXFP8": (E4M3, 32, E8M0, False),
    "E5M2": (E5M2, None, "float32", False),
}


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every_code(dtype):
    if "int" in dtype:
        limits = ml_dtypes.iinfo(dtype)
        return np.arange(limits.min, limits.max + 1).astype(dtype)
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    return codes[np.isfinite(codes.astype(np.float32))]


def quantised(name, n, k, dtype="float32", result="w", size=1.0):
    """The nodes that give a matrix [n, k] whose largest weights are near `size`, their constants, and it."""
    kind, block, scale_type, has_zeros = FORMATS[name]
    generator, levels = np.random.default_rng(ord(result[0])), every_code(kind)
    shape = () if block is None else (n, -(-k // block)) if block else (n,)
    scales = generator.uniform(0.3, 1, shape) * size / np.abs(levels.astype(float)).max()
    constants = {"codes": generator.choice(levels, (n, k))}
    if scale_type == E4M3:
        unit = np.float32(scales.max() / 448)
        multiples = (scales / unit * generator.choice([1, 1, 1, 2**-12], shape)).astype(E4M3)
        scales, nodes = multiples.astype(np.float32) * unit, "@scales = DequantizeLinear(@multiples, @unit) "
        constants |= {"multiples": multiples, "unit": unit}
    else:
        nodes, scales = "", np.asarray(scales, np.float32).astype(scale_type)
        constants["scales"] = scales
    zeros = generator.choice(levels, shape) if has_zeros else np.zeros(shape)
    constants |= {"zeros": zeros} if has_zeros else {}

    def spread(x):
        x = np.asarray(x).astype(np.float32)
        return x.repeat(block, 1)[:, :k] if block else x.reshape(-1, 1)

    attributes = f"axis = {int(bool(block))}, block_size = {block or 0}, output_dtype = {code_of(dtype)}"
    nodes += f"{result} = DequantizeLinear <{attributes}> (@codes, @scales{', @zeros' * has_zeros}) "
    matrix = (constants["codes"].astype(np.float32) - spread(zeros)) * spread(scales)
    return nodes.replace("@", f"{result}_"), {f"{result}_{key}": x for key, x in constants.items()}, matrix


def model_of(nodes, feeds, constants, outputs="y"):
    return build(nodes, feeds, outputs, constants, opset=25)


def kernels_of(report):
    return [launch["kernel"].partition("<")[0] for launch in report["launches"]]


def assert_within_the_file(report, model):
    assert report["weight_bytes"] <= 1.15 * sum(len(x.raw_data) for x in model.graph.initializer)


def cases(quick, *others):
    return [*quick, *(pytest.param(*each, marks=pytest.mark.full) for each in others if each not in quick)]


@pytest.mark.parametrize(
    ("name", "rows", "dtype"),
    cases(
        [("int8", 1, "float16"), ("NVFP4", 1, "float32"), ("NVFP4", 3, "float16"), ("MXFP8", 1, "bfloat16")],
        *((name, 1, dtype) for name in FORMATS for dtype in TOLERANCES),
        *((name, 3, "float32") for name in ("int8", "NVFP4", "MXFP4", "fp8")),
        *((name, 70, dtype) for name in ("MXFP4", "fp8", "E5M2") for dtype in ("float16", "bfloat16")),
    ),
)
def test_rows_times_each_format(check, name, rows, dtype):
    """N and K end inside a tile."""
    nodes, constants, weights = quantised(name, 21, 368, dtype)
    feeds = {"x": (random((rows, 368)) / 16).astype(dtype)}
    model = model_of(nodes + "t = Transpose(w)  y = MatMul(x, t)", feeds, constants)
    assert kernels_of(planned(model, feeds)) == ["matvec_packed" if rows == 1 else "matmul_packed"]
    expected = (feeds["x"].astype(float) @ weights.T).astype(dtype)
    check(model, feeds, [expected], rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("name", "options"),
    cases(
        [("NVFP4", {}), ("NVFP4", {"fuse": False}), ("int8", {})],
        *(
            (name, options)
            for name in FORMATS
            for options in ({}, {"precision": "fp16"}, {"precision": "bf16"})
        ),
    ),
    ids=str,
)
def test_each_format_keeps_its_size(name, options):
    nodes, constants, _ = quantised(name, 64, 512)
    feeds = {"x": np.zeros((1, 512), np.float32)}
    model = model_of(nodes + "y = Gemm <transB = 1> (x, w)", feeds, constants)
    assert_within_the_file(planned(model, feeds, **options), model)


@pytest.mark.parametrize(
    ("name", "size"), cases([("int8", 2e-4)], ("NVFP4", 1e-4), ("MXFP4", 3000), ("fp8", 1e-4), ("int8", 1e4))
)
def test_scales_beyond_float16_lose_nothing(check, name, size):
    nodes, constants, weights = quantised(name, 16, 128, "float16", size=size)
    feeds = {"x": (random((1, 128)) / 16 / size**0.5).astype(np.float16)}
    model = model_of(nodes + "y = Gemm <transB = 1> (x, w)", feeds, constants)
    assert kernels_of(planned(model, feeds)) == ["matvec_packed"]
    expected = feeds["x"].astype(float) @ weights.astype(np.float16).astype(float).T
    check(model, feeds, [expected.astype(np.float16)], rtol=1e-3, atol=1e-3 * size**0.5)


@pytest.mark.parametrize(
    ("name", "part", "value", "reason"),
    [
        ("fp8", "codes", np.nan, "not a number"),
        ("E5M2", "codes", np.inf, "an infinity"),
        ("int8", "scales", np.inf, "too large"),
    ],
)
def test_numbers_that_the_kernels_would_misread_are_expanded(check, name, part, value, reason):
    nodes, constants, weights = quantised(name, 16, 40)
    constants[f"w_{part}"].flat[0] = value
    feeds = {"x": np.ones((1, 40), np.float32)}
    model = model_of(nodes + "y = Gemm <transB = 1> (x, w)", feeds, constants)
    expected = weights.sum(1)[None]
    expected[0, 0] = value if part == "codes" else np.nan  # infinities of both signs
    check(model, feeds, [expected], rtol=1e-5, atol=1e-5)
    (refusal,) = planned(model, feeds)["refused_fusions"]
    assert refusal["fusion"] == "quantised weights" and reason in refusal["reason"]


W = quantised("int8", 48, 128)
ADDENDS = {"c": (), "row": (48,), "column": (3, 1), "three": (3,), "whole": (48, 3)}


@pytest.mark.parametrize(
    ("nodes", "shape", "function"),
    [
        (
            "y = Gemm <transB = 1, alpha = 0.3> (x, w, row)",
            (3, 128),
            lambda x, w, c: 0.3 * x @ w.T + c["row"],
        ),
        (
            "y = Gemm <transB = 1, beta = 2.0> (x, w, column)",
            (3, 128),
            lambda x, w, c: x @ w.T + 2 * c["column"],
        ),
        ("y = Gemm <transA = 1, transB = 1> (x, w, c)", (128, 3), lambda x, w, c: x.T @ w.T + c["c"]),
        ("y = MatMul(w, x)", (2, 128, 3), lambda x, w, c: w @ x),
        ("y = MatMul(w, x)", (128,), lambda x, w, c: w @ x),
        ("y = Gemm(w, x, three)", (128, 3), lambda x, w, c: w @ x + c["three"]),
        (
            "t = Transpose(w)  y = Gemm <transA = 1, transB = 1> (t, x, whole)",
            (3, 128),
            lambda x, w, c: w @ x.T + c["whole"],
        ),
        (
            "u = Unsqueeze(w, first)  t = Transpose <perm = [0, 2, 1]> (u)  y = MatMul(x, t)",
            (2, 3, 128),
            lambda x, w, c: x @ w.T,
        ),
    ],
)
def test_each_place_in_a_product(check, nodes, shape, function):
    addends = {name: random(shape, seed=1) for name, shape in ADDENDS.items() if f"{name})" in nodes}
    feeds = {"x": random(shape)}
    model = model_of(W[0] + nodes, feeds, W[1] | addends | {"first": np.array([0])})
    assert_within_the_file(planned(model, feeds, precision="fp32"), model)
    expected = function(feeds["x"].astype(float), W[2], addends).astype(np.float32)
    check(model, feeds, [expected], rtol=1e-5, atol=1e-5)


@pytest.mark.full
def test_gemms_that_scale_are_not_merged(check):
    feeds, (nodes, constants, other) = {"x": random((3, 128))}, quantised("int8", 48, 128, result="v")
    nodes += "a = Gemm <transB = 1, alpha = 0.3> (x, w)  b = Gemm <transB = 1> (x, v)  y = Sub(a, b)"
    expected = feeds["x"] @ (0.3 * W[2] - other).T
    check(model_of(W[0] + nodes, feeds, W[1] | constants), feeds, [expected], rtol=1e-5, atol=1e-5)


def test_layers_with_units_of_their_own_merge(check):
    (gate, of_gate, g), (up, of_up, u) = (
        quantised("NVFP4", 32, 128, result=x, size=n) for x, n in zip("gu", (1, 7), strict=True)
    )
    nodes = "a = Gemm <transB = 1> (x, g)  b = Gemm <transB = 1> (x, u)  r = Relu(a)  y = Mul(r, b)"
    feeds = {"x": random((1, 128)) / 8}
    model = model_of(gate + up + nodes, feeds, of_gate | of_up)
    assert kernels_of(planned(model, feeds)) == ["matvec_packed"]
    check(model, feeds, [np.maximum(feeds["x"] @ g.T, 0) * (feeds["x"] @ u.T)], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("options", [{}, pytest.param({"fuse": False}, marks=pytest.mark.full)], ids=str)
def test_float_weights_behind_a_pair(check, options):
    weights, scales, feeds = random((128, 48)), np.full(48, 0.02, np.float32), {"x": random((3, 128))}
    nodes = "q = QuantizeLinear(f, s, z)  w = DequantizeLinear(q, s, z)  y = MatMul(x, w)"
    model = model_of(nodes, feeds, {"f": weights, "s": scales, "z": np.zeros(48, np.int8)})
    assert planned(model, feeds, precision="fp32", **options)["weight_bytes"] <= 1.15 * weights.size
    rounded = np.rint(weights / scales).clip(-128, 127) * scales
    check(model, feeds, [feeds["x"] @ rounded], rtol=1e-5, atol=1e-5)


@pytest.mark.full
def test_blocks_that_a_reshape_makes(check):
    """Each row of the constant is a block, as where a quantiser has only scales along an axis."""
    nodes, constants, blocks = quantised("int8", 48 * 4, 32)
    feeds = {"x": random((3, 128))}
    nodes += "m = Reshape(w, shape)  y = Gemm <transB = 1> (x, m)"
    model = model_of(nodes, feeds, constants | {"shape": np.array([48, 128])})
    assert_within_the_file(planned(model, feeds, precision="fp32"), model)
    check(model, feeds, [feeds["x"] @ blocks.reshape(48, 128).T], rtol=1e-5, atol=1e-5)


def test_a_reshape_keeps_each_code_with_its_scale():
    generator, outcomes = np.random.default_rng(0), []

    def shape():
        axes = generator.integers(0, 3, 5)
        return [math.prod(np.array([2, 2, 2, 2, 3])[axes == axis].tolist()) for axis in range(3)]

    def spread(weights):
        return weights.in_blocks(0, 1).scales

    for _ in range(300):
        before, after = shape(), shape()
        spans = tuple(int(generator.integers(1, size + 1)) for size in before)
        scales = generator.random([-(-size // span) for size, span in zip(before, spans, strict=True)])
        weights = LinearCodes(np.zeros(before, np.int8), scales, None, spans)
        try:
            np.testing.assert_array_equal(spread(weights.reshaped(after)), spread(weights).reshape(after))
            outcomes.append(True)
        except NotPackable:
            outcomes.append(False)
    assert 10 < sum(outcomes) < 290


@pytest.mark.parametrize(
    ("name", "axis"),
    cases([("int8", 0), ("NVFP4", 0)], *((name, 0) for name in FORMATS), ("int8 in blocks", 1)),
)
def test_an_embedding_is_dequantised_exactly(check, name, axis):
    nodes, constants, table = quantised(name, 32, 256)
    feeds = {"ids": np.arange(-16, 16).reshape(2, 16)}
    model = model_of(nodes + f"y = Gather <axis = {axis}> (w, ids)", feeds, constants)
    assert_within_the_file(planned(model, feeds), model)
    check(model, feeds, [table.take(feeds["ids"], axis)])


def test_an_embedding_with_scales_for_its_columns(check):
    nodes, constants, table = quantised("int8", 64, 100)
    feeds = {"ids": np.array([99, 0, -37])}
    model = model_of(nodes + "t = Transpose(w)  y = Gather(t, ids)", feeds, constants)
    assert_within_the_file(planned(model, feeds), model)
    check(model, feeds, [table.T[feeds["ids"]]])


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}], ids=str)
def test_a_tied_embedding_shares_the_tiles(options):
    nodes, constants, _ = quantised("int8", 512, 256)
    feeds = {"ids": np.array([3])}
    model = model_of(
        nodes + "e = Gather(w, ids)  h = Tanh(e)  y = Gemm <transB = 1> (h, w)", feeds, constants
    )
    assert_within_the_file(planned(model, feeds, **options), model)


@pytest.mark.parametrize(
    "nodes",
    [
        """y = If(go) <then_branch = a () => (p) { p = MatMul(x, t) },
                       else_branch = b () => (q) { q = Gemm <transB = 1, alpha = 2.0> (x, w) }>""",
        """y = Loop(twice, go, x) <body = b (i, on, h) => (again, next) {
               again = Identity(on)
               next = If(on) <then_branch = c () => (p) { p = MatMul(h, t) },
                              else_branch = d () => (q) { q = Identity(h) }> }>""",
    ],
    ids=["If", "Loop"],
)
def test_weights_that_a_body_reads_from_outside(check, nodes):
    outside, constants, weights = quantised("int8", 256, 256, size=0.1)
    feeds = {"x": random((1, 256)), "go": np.array(True)}
    model = model_of(outside + "t = Transpose(w)" + nodes, feeds, constants | {"twice": np.array(2)})
    report, times = planned(model, feeds), 1 + ("Loop" in nodes)
    assert kernels_of(report).count("matvec_packed") == 1
    assert_within_the_file(report, model)
    expected = feeds["x"] @ np.linalg.matrix_power(weights.T, times)
    check(model, feeds, [expected], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("precision", [pytest.param("tf32", marks=pytest.mark.full), "fp16"])
def test_a_convolution_dequantises_in_each_run(check, precision):
    codes, scales = random((32, 16, 3, 3), "int8"), random((32,)) / 1000
    feeds = {"x": random((1, 16, 5, 5))}
    nodes = "w = DequantizeLinear <axis = 0> (q, s)  y = Conv(x, w)"
    model = model_of(nodes, feeds, {"q": codes, "s": scales})
    report, weights = planned(model, feeds, precision=precision), codes * scales[:, None, None, None]
    assert_within_the_file(report, model)
    plain = planned(model_of("y = Conv(x, w)", feeds, {"w": weights}), feeds, precision=precision)
    assert len(report["launches"]) <= len(plain["launches"]) + 1
    windows = np.lib.stride_tricks.sliding_window_view(feeds["x"], (3, 3), (2, 3))
    expected = np.einsum("nchwij,fcij->nfhw", windows, weights)
    check(model, feeds, [expected], rtol=3e-3, atol=3e-3, precision=precision)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "dtype", "size"),
    [
        ("NVFP4", "float16", 1),
        ("MXFP4", "bfloat16", 1),
        ("fp8", "bfloat16", 1),
        ("E5M2", "float16", 1),
        ("MXFP4", "float16", 3000),
    ],
)
def test_the_trial_of_float_codes_tells_right_from_wrong(monkeypatch, name, dtype, size):
    from tests.executor.test_trials import verdict_on_the_emulator  # it imports this module, for its samples

    only_tiles_of(monkeypatch, 64)
    nodes, constants, _ = quantised(name, 16, 128, dtype, size=size)
    feeds = {"x": random((64, 128), dtype)}
    model = model_of(nodes + "y = Gemm <transB = 1> (x, w)", feeds, constants)
    assert verdict_on_the_emulator(*launched_kernels(model, feeds)) is None
    monkeypatch.setattr(packed_gemm, "_kernel", packed_gemm._kernel.__wrapped__)
    monkeypatch.setattr(packed_gemm, "instance", with_steps_reversed)
    assert "results differ" in verdict_on_the_emulator(*launched_kernels(model, feeds))


def sample(name, dtype):
    nodes, constants, _ = quantised(name, 576, 1024, dtype)
    return Sample(
        nodes + "y = Gemm <transB = 1> (x, w)", {"x": (1, 1024)}, constants, dtypes=(dtype,), opset=25
    )


SAMPLES = [sample("NVFP4", "float16"), sample("NVFP4", "float32")]
