from fractions import Fraction

import numpy as np
import pytest

from tests.models import FLOATS, Sample, build, dtypes, f32, i64, one_node, random

INF, NAN = np.inf, np.nan
WIDE = ["int32", "int64", "uint32", "uint64"]
# Half a unit in the last place for the one rounding of a half type; accumulated error for the others.
TOLERANCE = {"float32": 2e-6, "float16": 2**-11 + 2e-6, "bfloat16": 2**-8 + 2e-6, "float64": 1e-14}
ORACLES = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceProd": np.prod,
}

LAYOUTS = [
    ((130, 384), [-1]),
    ((700, 3), [1]),
    ((9, 1237), [1]),  # rows at every alignment
    ((2, 70001), [1]),  # cut into pieces
    ((300, 64), [0]),
    ((5, 77, 13), [1]),
    ((9000, 3), [0]),  # columns cut into pieces
    ((4, 5, 6, 7), [0, 2, 3]),
    ((3, 1, 4), [1]),
    ((6, 7, 8), None),
    ((), None),
]


def reduction(op, x, axes, **attributes):
    return one_node(op, {"x": x}, None if axes is None else {"axes": i64(axes)}, **attributes)


@pytest.mark.parametrize("dtype", dtypes(FLOATS, ["float32", "float16"]))
@pytest.mark.parametrize(("shape", "axes"), LAYOUTS, ids=str)
def test_mean_in_every_layout(check, dtype, shape, axes):
    x = np.asarray(np.abs(random(shape, dtype)))
    expected = np.mean(x.astype(float), axes and tuple(axes), keepdims=True)
    check(
        reduction("ReduceMean", x, axes),
        {"x": x},
        [np.asarray(expected).astype(dtype)],
        rtol=2 * TOLERANCE[dtype],
    )


@pytest.mark.parametrize("dtype", dtypes(FLOATS + WIDE, ["float32", "int64"]))
@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd"])
@pytest.mark.parametrize("axis", [0, 1])
def test_other_reductions(check, op, dtype, axis):
    x = random((37, 45), dtype)
    if dtype in FLOATS:
        x = (1 + x.astype(float) / 8).astype(dtype)
    else:
        x |= 1  # so that a product does not wrap to 0
    expected = ORACLES[op](x.astype(float) if dtype in FLOATS else x, axis).astype(dtype)
    check(reduction(op, x, [axis], keepdims=0), {"x": x}, [expected], rtol=2 * TOLERANCE.get(dtype, 0))


@pytest.mark.parametrize("dtype", dtypes(["int8", "uint8", "bool"], ["int8", "bool"]))
@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin"])
def test_narrow_extremes(check, op, dtype):
    x = random((3, 40, 2), dtype)
    check(reduction(op, x, [0, 2], keepdims=0), {"x": x}, [ORACLES[op](x, (0, 2))])


@pytest.mark.parametrize("dtype", dtypes(WIDE, ["int32", "int64"]))
def test_integer_mean_is_exact_and_truncates(check, dtype):
    top, low = np.iinfo(dtype).max, np.iinfo(dtype).min
    x = np.array([[top, top, top - 1], [low, low, low + 1], [1, 2, 2], [top, top, 0]], dtype)
    expected = np.array([top - 1, low + (low < 0), 1, 2 * top // 3], dtype)
    check(reduction("ReduceMean", x, [1], keepdims=0), {"x": x}, [expected])


@pytest.mark.parametrize("dtype", dtypes(WIDE, ["uint64"]))
@pytest.mark.parametrize(("shape", "axis"), [((2, 70001), 1), ((9000, 3), 0)], ids=str)
def test_integer_mean_through_partial_sums(check, dtype, shape, axis):
    x = random(shape, dtype)
    expected = np.array([int(Fraction(total, shape[axis])) for total in x.astype(object).sum(axis)], dtype)
    check(reduction("ReduceMean", x, [axis], keepdims=0), {"x": x}, [expected])


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin", "ReduceSum"])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_propagates(check, op, axis):
    x = np.zeros((70, 70), "float32")
    x[range(69), range(69)] = NAN
    check(reduction(op, x, [axis], keepdims=0), {"x": x}, [f32([NAN] * 69 + [0])])


@pytest.mark.parametrize(
    ("op", "value"),
    [("ReduceSum", 0), ("ReduceProd", 1), ("ReduceMax", -INF), ("ReduceMin", INF), ("ReduceMean", NAN)],
)
def test_reducing_nothing(check, op, value):
    x = np.zeros((2, 0, 3, 4), "float32")
    check(reduction(op, x, [1, 3], keepdims=0), {"x": x}, [np.full((2, 3), value, "float32")])


def test_empty_axes_can_mean_no_reduction(check):
    x = random((2, 3))
    check(reduction("ReduceSum", x, [], noop_with_empty_axes=1), {"x": x}, [x])


def softmax(x, axis):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x.astype(float) - x.astype(float).max(axis, keepdims=True))
    return (powers / powers.sum(axis, keepdims=True)).astype(x.dtype)


@pytest.mark.parametrize("dtype", dtypes(FLOATS, ["float32", "float16"]))
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((70, 128), -1),
        ((300, 37), 1),
        ((600, 1), 1),
        ((3, 1000), 1),
        ((2, 8192), 1),
        ((3, 5001), 1),
        ((3, 33001), 1),
        ((3, 50, 24), 1),
        ((301, 7), 0),
        ((2, 3, 1030), 1),
    ],
    ids=str,
)
def test_softmax(check, dtype, shape, axis):
    x = (random(shape, "float64") + 50).astype(dtype)
    smallest = 2**-24 if dtype == "float16" else 0
    check(
        one_node("Softmax", {"x": x}, axis=axis),
        {"x": x},
        [softmax(x, axis)],
        rtol=2 * TOLERANCE[dtype],
        atol=smallest,
    )


@pytest.mark.parametrize(("length", "axis"), [(40, 1), (20001, 1), (40, 0)])
def test_softmax_with_masks_and_nan(check, length, axis):
    x = random((5, length))
    x[0, :-1], x[1], x[2, 7], x[3], x[4, 3] = -INF, -INF, NAN, np.finfo("float32").min, INF
    x = x if axis else np.ascontiguousarray(x.T)
    check(one_node("Softmax", {"x": x}, axis=axis), {"x": x}, [softmax(x, axis)], rtol=4e-6)


def test_softmax_flattens_before_opset_13(check):
    x = random((2, 3, 4))
    check(one_node("Softmax", {"x": x}, opset=11), {"x": x}, [softmax(x, (1, 2))], rtol=4e-6)


def test_misaligned_and_empty_inputs(check):
    x = random(129)
    nodes = """s = Slice(x, one, end)  r = Reshape(s, to)  y = Softmax(r)  m = ReduceMax(r, one)
               none = Slice(r, one, one)  e = Softmax(none)"""
    model = build(nodes, {"x": x}, "y m e", {"one": i64([1]), "end": i64([129]), "to": i64([2, 64])})
    r = x[1:].reshape(2, 64)
    check(model, {"x": x}, [softmax(r, 1), r.max(1, keepdims=True), r[:0]], rtol=4e-6)


SAMPLES = [
    Sample("y = ReduceMean(x, axes)", {"x": (1024, 384)}, {"axes": i64([1])}),
    Sample("y = ReduceSum(x, axes)", {"x": (512, 1024)}, {"axes": i64([0])}),
    Sample("y = ReduceMax(x)", {"x": (512, 1024)}),
    Sample("y = Softmax(x)", {"x": (1536, 128)}, wide=1),
    Sample("y = Softmax(x)", {"x": (2, 65536)}, wide=1),
    Sample("y = Softmax <axis = 0> (x)", {"x": (128, 1024)}, wide=1),
]
