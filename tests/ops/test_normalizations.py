import numpy as np
import pytest

import ep_cuda
from tests.models import BF16, FLOATS, Sample, build, dtypes, f32, i64, one_node, random
from tests.ops.statistics import TOLERANCE, assert_refused

EPSILON = float(np.float32(1e-5))
INF, NAN = np.inf, np.nan


def wide(*arrays):
    return [array.astype(float) for array in arrays]


def standardised(x, axes, epsilon=EPSILON):
    (x,) = wide(x)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def near(dtype):
    """Adding a bias cancels, so the error follows the terms and not the result."""
    return {"rtol": 2 * TOLERANCE[dtype], "atol": 2e-14 if dtype == "float64" else 4e-6}


ROWS = [(70, 384), (33, 37), (300, 1), (2, 16384), (3, 5001), (2, 33001)]


@pytest.mark.parametrize("dtype", dtypes(FLOATS, ["float32", "float16"]))
@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_layer_normalization(check, dtype, shape):
    x = (random(shape, "float64") * 3 + 1).astype(dtype)
    terms = {"scale": random(shape[1:], dtype, 1), "bias": random(shape[1:], dtype, 2)}
    scale, bias = wide(*terms.values())
    y = (standardised(x, 1) * scale + bias).astype(dtype)
    check(one_node("LayerNormalization", {"x": x}, terms), {"x": x}, [y], **near(dtype))


@pytest.mark.parametrize(
    ("shape", "axis", "of_scale", "of_bias"),
    [
        ((3, 5, 8), 1, (5, 8), (8,)),
        ((3, 5, 8), 1, (5, 1), (5, 1)),
        ((3, 5, 6), 1, (5, 1), ()),
        ((3, 5, 8), -1, (3, 1, 8), (5, 1)),
        ((3, 5, 8), -1, (3, 1, 1), (1,)),
        ((3, 5, 8), 0, (), ()),
        ((2, 3, 6001), 1, (2, 1, 1), (6001,)),
    ],
    ids=str,
)
def test_scale_and_bias_broadcast(check, shape, axis, of_scale, of_bias):
    feeds = {"x": random(shape), "scale": random(of_scale, seed=1), "bias": random(of_bias, seed=2)}
    y = standardised(feeds["x"], tuple(range(axis % 3, 3))) * feeds["scale"] + feeds["bias"]
    check(one_node("LayerNormalization", feeds, axis=axis), feeds, [f32(y)], **near("float32"))


@pytest.mark.parametrize("length", [50, 17001])
@pytest.mark.parametrize(("stash_type", "stash"), [(1, "float32"), (16, "bfloat16")])
def test_mean_and_inverse_deviation(check, length, stash_type, stash):
    x, scale = random((3, length)) + 5, {"scale": np.ones(length, "float32")}
    model = one_node(
        "LayerNormalization", {"x": x}, scale, outputs="y m i", stash_type=stash_type, epsilon=0.5
    )
    mean, inverse = wide(x)[0].mean(1, keepdims=True), (wide(x)[0].var(1, keepdims=True) + 0.5) ** -0.5
    expected = [f32(standardised(x, 1, 0.5)), mean.astype(stash), inverse.astype(stash)]
    check(model, {"x": x}, expected, **near("float32"))


def test_inverse_deviation_without_the_mean(check):
    feeds = {"x": f32([[1, 5]]), "s": f32([1, 1])}
    model = build('y, "", i = LayerNormalization <epsilon = 0.0> (x, s)', feeds, "y i")
    check(model, feeds, [f32([[-1, 1]]), f32([[0.5]])], rtol=1e-6)


@pytest.mark.parametrize(("length", "atol"), [(1000, 1e-6), (17001, 2e-3)])
def test_a_large_mean_does_not_swamp_the_variance(check, length, atol):
    """A long row's mean passes through float32, whose steps are 0.001 here."""
    x = random((2, length)) + 10000
    x[1] = 1000.1
    model = one_node("LayerNormalization", {"x": x}, {"scale": f32([1])})
    check(model, {"x": x}, [f32(standardised(x, 1))], rtol=atol, atol=atol)


@pytest.mark.parametrize("op", ["LayerNormalization", "RMSNormalization"])
@pytest.mark.parametrize("length", [4, 33000])
def test_float16_squares_do_not_overflow(check, op, length):
    signs = np.resize(np.array([1, -1, -1, 1], "float16"), (1, length))
    x = signs * 3000
    check(one_node(op, {"x": x}, {"scale": np.ones(length, "float16")}, opset=23), {"x": x}, [signs])


def test_nan_stays_in_its_row(check):
    x = f32([[1, NAN], [INF, 0], [0, 2]])
    model = one_node("LayerNormalization", {"x": x}, {"scale": f32([1, 1])}, epsilon=0.0)
    check(model, {"x": x}, [f32([[NAN, NAN], [NAN, NAN], [-1, 1]])], rtol=1e-6)


def test_misaligned_operands(check):
    x = random(129)
    nodes = (
        "s = Slice(x, one, end)  r = Reshape(s, to)  w = Slice(x, one, width)  y = LayerNormalization(r, w)"
    )
    constants = {"one": i64([1]), "end": i64([129]), "to": i64([2, 64]), "width": i64([65])}
    y = standardised(x[1:].reshape(2, 64), 1) * x[1:65]
    check(build(nodes, {"x": x}, "y", constants), {"x": x}, [f32(y)], **near("float32"))


MIXED = [("float32", "float16"), ("bfloat16", "float64"), ("float64", "float32")]


@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        ("float32", "float32"),
        ("float16", "float32"),
        *(
            pytest.param(*pair, marks=pytest.mark.full)
            for pair in [*zip(FLOATS[1:], FLOATS[1:], strict=True), *MIXED]
        ),
    ],
)
@pytest.mark.parametrize("shape", [(70, 576), (33, 37), (1, 33001)], ids=str)
def test_rms_normalization_takes_the_type_of_its_scale(check, dtype, result, shape):
    feeds = {"x": random(shape, dtype), "scale": random(shape[1:], result, 1)}
    x, scale = wide(*feeds.values())
    y = x / np.sqrt((x * x).mean(1, keepdims=True) + EPSILON) * scale
    check(one_node("RMSNormalization", feeds, opset=23), feeds, [y.astype(result)], **near(result))


def test_a_stash_type_of_double_is_honoured(check):
    x = f32([[3e30, -3e30]])
    model = one_node("RMSNormalization", {"x": x}, {"scale": f32([1, 2])}, opset=23, stash_type=11)
    check(model, {"x": x}, [f32([[1, -2]])])


@pytest.mark.parametrize("dtype", dtypes(FLOATS, ["float32"]))
@pytest.mark.parametrize("shape", [(2, 12, 8, 8), (3, 12, 7, 7), (5, 12), (1, 12, 17001)], ids=str)
@pytest.mark.parametrize(
    ("op", "opset", "groups", "scales"),
    [
        ("InstanceNormalization", 22, 12, 12),
        ("GroupNormalization", 18, 3, 3),
        ("GroupNormalization", 21, 3, 12),
    ],
)
def test_groups_of_channels(check, dtype, shape, op, opset, groups, scales):
    x, terms = random(shape, dtype), {"scale": random(scales, dtype, 1), "bias": random(scales, dtype, 2)}
    scale, bias = (term[:, None] for term in wide(*terms.values()))
    y = standardised(x.reshape(shape[0], groups, -1), 2).reshape(shape[0], scales, -1) * scale + bias
    attributes = {"num_groups": groups} if op == "GroupNormalization" else {}
    model = one_node(op, {"x": x}, terms, opset=opset, **attributes)
    check(model, {"x": x}, [y.reshape(shape).astype(dtype)], **near(dtype))


def batch_terms(features, dtype="float32", of_statistics="float32"):
    scale, bias, mean, deviation = (random(features, "float64", seed) for seed in range(4))
    return {
        "scale": scale.astype(dtype),
        "bias": bias.astype(dtype),
        "mean": mean.astype(of_statistics),
        "variance": (deviation**2 + 0.5).astype(of_statistics),
    }


def batch_normalised(x, scale, bias, mean, variance):
    scale, bias, mean, variance = (
        term.reshape(term.shape + (1,) * (x.ndim - 1 - term.ndim))
        for term in wide(scale, bias, mean, variance)
    )
    return ((x.astype(float) - mean) / np.sqrt(variance + EPSILON) * scale + bias).astype(x.dtype)


@pytest.mark.parametrize("dtype", dtypes(FLOATS, ["float32", "float16"]))
@pytest.mark.parametrize(
    "shape", [(2, 5, 24, 24), (3, 37, 7, 7), (70, 64), (9, 3), (4, 6, 1, 1), (2001,)], ids=str
)
def test_batch_normalization(check, dtype, shape):
    x, terms = random(shape, dtype), batch_terms(shape[1:2] or (1,), dtype, dtype)
    y = batch_normalised(x, *terms.values())
    check(one_node("BatchNormalization", {"x": x}, terms), {"x": x}, [y], **near(dtype))


def test_opset_7_can_have_statistics_for_each_activation(check):
    x, terms = random((4, 3, 5, 7)), batch_terms((3, 5, 7))
    model = one_node("BatchNormalization", {"x": x}, terms, opset=7, spatial=0)
    check(model, {"x": x}, [batch_normalised(x, *terms.values())], **near("float32"))


@pytest.mark.parametrize(
    ("opset", "types"),
    [
        (9, ["float32"] * 3),
        (15, ["float32"] * 3),
        pytest.param(15, ["float16", BF16, "float64"], marks=pytest.mark.full),
    ],
)
def test_training(check, opset, types):
    x, terms = (random((9, 5, 301)) + 3).astype(types[0]), batch_terms((5,), *types[1:])
    batch = wide(x)[0].mean((0, 2)), wide(x)[0].var((0, 2))
    running = [0.75 * terms[name] + 0.25 * new for name, new in zip(("mean", "variance"), batch, strict=True)]
    statistics = [value.astype(types[2]) for value in (*running, *(batch if opset < 14 else ()))]
    mode = {"outputs": "y m v bm bv"} if opset < 14 else {"outputs": "y m v", "training_mode": 1}
    model = one_node("BatchNormalization", {"x": x}, terms, opset=opset, momentum=0.75, **mode)
    y = batch_normalised(x, terms["scale"], terms["bias"], *batch)
    check(model, {"x": x}, [y, *statistics], **near(types[0]))


@pytest.mark.parametrize("dtype", dtypes(FLOATS, ["float32"]))
@pytest.mark.parametrize(("p", "axis"), [(1, 1), (2, -1), (2, 0)])
def test_lp_normalization(check, dtype, p, axis):
    x = random((9, 13, 70), dtype)
    y = wide(x)[0] / np.linalg.norm(wide(x)[0], p, axis, keepdims=True)
    check(one_node("LpNormalization", {"x": x}, p=p, axis=axis), {"x": x}, [y.astype(dtype)], **near(dtype))


def test_lp_normalization_at_the_extremes(check):
    x = f32([[0, 0], [2.4e38, -3.2e38], [3e-30, 4e-30], [0, NAN]])
    y = f32([[0, 0], [0.6, -0.8], [0.6, 0.8], [NAN, NAN]])
    check(one_node("LpNormalization", {"x": x}), {"x": x}, [y], rtol=1e-6)


@pytest.mark.parametrize("dtype", dtypes(FLOATS, ["float32"]))
@pytest.mark.parametrize(
    ("opset", "attributes"),
    [(13, {}), (13, {"axes": [-3]}), (29, {"axes": [0, 1, 2, 3], "epsilon": 0.5})],
    ids=str,
)
def test_mean_variance_normalization(check, dtype, opset, attributes):
    x, axes = random((3, 50, 5, 7), dtype), tuple(attributes.get("axes", (0, 2, 3)))
    deviation = wide(x)[0].std(axes, keepdims=True) + attributes.get("epsilon", float(np.float32(1e-9)))
    y = (wide(x)[0] - wide(x)[0].mean(axes, keepdims=True)) / deviation
    model = one_node("MeanVarianceNormalization", {"x": x}, opset=opset, **attributes)
    check(model, {"x": x}, [y.astype(dtype)], **near(dtype))


@pytest.mark.parametrize("dtype", dtypes(FLOATS, ["float32"]))
@pytest.mark.parametrize(("shape", "size"), [((2, 9, 8, 16), 5), ((3, 7, 55), 4), ((5, 3), 100)], ids=str)
def test_local_response(check, dtype, shape, size):
    x = random(shape, dtype)
    windows = [wide(x)[0][:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(shape[1])]
    squares = np.stack([(window**2).sum(1) for window in windows], 1)
    y = wide(x)[0] / (2 + 0.5 / size * squares) ** 0.75
    check(
        one_node("LRN", {"x": x}, size=size, alpha=0.5, bias=2.0), {"x": x}, [y.astype(dtype)], **near(dtype)
    )


NODES = [
    "LayerNormalization(x, one)",
    "RMSNormalization(x, one)",
    "InstanceNormalization(x, c, c)",
    "GroupNormalization <num_groups = 2> (x, c, c)",
    "BatchNormalization(x, c, c, c, c)",
    "BatchNormalization <training_mode = 1> (x, c, c, c, c)",
    "LpNormalization(x)",
    "MeanVarianceNormalization(x)",
]
CONSTANTS = {"one": f32([1]), "c": f32([1, 2, 3, 4])}


@pytest.mark.parametrize("node", [*NODES, "LRN <size = 3> (x)"])
@pytest.mark.parametrize("shape", [(0, 4, 3, 3), (2, 4, 3, 0)], ids=str)
def test_empty_inputs(check, node, shape):
    x = random(shape)
    check(build(f"y = {node}", {"x": x}, "y", CONSTANTS, opset=23), {"x": x}, [x])


@pytest.mark.parametrize("node", NODES)
def test_in_place_on_symbolic_sizes(node):
    x = random((2, 4, 3, 3))
    model = build(f"y = {node}", {"x": x}, "y", CONSTANTS, shapes={"x": ["n", "c", "h", 3]}, opset=23)
    report = ep_cuda.InferenceSession(model, "emulator").explain({"x": x}).to_dict()
    assert [(record["input"], record["output"]) for record in report["inplace"]] == [("x", "y")]


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        ("y = LayerNormalization(x, c)", "does not broadcast"),
        ("y = LayerNormalization <axis = 3> (x, one)", "axis 3 is out of range"),
        ("y = RMSNormalization <stash_type = 7> (x, one)", "not a floating-point type"),
        ("y = InstanceNormalization(x, c, one)", "the bias must have shape"),
        ("y = InstanceNormalization(c, c, c)", "a batch and a channel axis"),
        ("y = GroupNormalization <num_groups = 3> (x, c, c)", "cannot form 3 equal groups"),
        ("y = GroupNormalization <num_groups = 0> (x, c, c)", "must be positive"),
        ("y = BatchNormalization(x, c, c, c, one)", "the variance must have shape"),
        ("y, m, v = BatchNormalization(x, c, c, c, c)", "only in training_mode"),
        ("y = LpNormalization <p = 3> (x)", "p must be 1 or 2"),
        ("y = MeanVarianceNormalization(x)", "axis 3 is out of range"),
        ("y = LRN <size = 0> (x)", "size must be positive"),
    ],
)
def test_bad_nodes(node, complaint):
    assert_refused(node, {"x": (2, 4, 3)}, complaint, opset=23, constants=CONSTANTS)


SAMPLES = [
    Sample("y = LayerNormalization(x, s, b)", {"x": (256, 768), "s": (768,), "b": (768,)}, wide=1),
    Sample(
        "y = RMSNormalization(x, s)", {"x": (32, 4096), "s": (4096,)}, dtypes=("float16",), opset=23, wide=1
    ),
    Sample("y = BatchNormalization(x, c, c, c, c)", {"x": (2, 32, 56, 56), "c": (32,)}, wide=0.6),
    Sample(
        "y = InstanceNormalization(x, c, c)",
        {"x": (1, 4, 256, 256), "c": (4,)},
        dtypes=("float32",),
        wide=0.7,
    ),
    Sample("y = LRN <size = 5> (x)", {"x": (2, 32, 32, 32)}, dtypes=("float32",), wide=1),
]
