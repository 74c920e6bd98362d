import math
from fractions import Fraction

import numpy as np
import pytest

from tests.models import FLOATS, INTEGERS, SIGNED, Sample, build, dtypes, f32, i64, one_node, random

INF, NAN = np.inf, np.nan
# Past one block of any dtype, and off every vector width.
COUNT = 8192 + 531
# One unit in the last place; CUDA documents 2 for erff and 4 for powf.
ULP = {"float32": 2**-23, "float16": 2**-10, "bfloat16": 2**-7, "float64": 2**-52}


def exact_integers(function, *arrays):
    """Python's integers, wrapped into the first array's dtype."""
    results = [function(*numbers) % 2**64 for numbers in zip(*(a.tolist() for a in arrays), strict=True)]
    return np.array(results, np.uint64).astype(arrays[0].dtype)


def divide(a, b):
    return (
        a / b
        if a.dtype.kind not in "iu"
        else exact_integers(lambda p, q: int(Fraction(p, q)) if q else 0, a, b)
    )


# op, dtypes, those that always run, the oracle, the error allowed in ULPs
ROWS = [
    ("Abs", FLOATS + INTEGERS, ["float32", "int8"], lambda x: np.abs(x), 0),
    ("Add", FLOATS + INTEGERS, ["float32", "float16", "int64"], lambda a, b: a + b, 0),
    ("Div", FLOATS + INTEGERS, ["float32", "int32", "int64"], divide, 0),
    ("Erf", FLOATS, ["float32", "float64"], lambda x: np.vectorize(math.erf)(x.astype(float)), 3),
    ("Mul", FLOATS + INTEGERS, ["float32", "uint16"], lambda a, b: a * b, 0),
    ("Neg", FLOATS + SIGNED, ["float32", "int32"], lambda x: -x, 0),
    ("Relu", FLOATS + SIGNED, ["float32", "int16"], lambda x: np.where(x < 0, 0, x), 0),
    ("Round", FLOATS, FLOATS, lambda x: np.rint(x.astype(float)), 0),
    ("Sqrt", FLOATS, ["float32"], lambda x: np.sqrt(x), 0),
    ("Sub", FLOATS + INTEGERS, ["float32", "bfloat16"], lambda a, b: a - b, 0),
    ("ThresholdedRelu", FLOATS, FLOATS, lambda x: np.where(x > 1, x, 0), 0),
]


def operand(dtype, seed):
    x = random(COUNT, dtype, seed)
    if dtype in FLOATS:
        edges = [0.5, 1, 1.5, 2.5, -6.5, 1022.5, 0.49976, 0, -0.0, INF, -INF, NAN, 1e-7, 1e-40, 1e-310]
        x = (x.astype(float) * 3).astype(dtype)
    else:
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, -1 if dtype in SIGNED else 2]
    # Between two operands, every edge meets every other.
    pairs = (
        np.repeat(np.array(edges, dtype), len(edges)) if seed else np.tile(np.array(edges, dtype), len(edges))
    )
    x[: len(pairs)] = pairs
    return x


@pytest.mark.parametrize(
    ("op", "dtype", "oracle", "ulps"),
    [
        pytest.param(
            op, dtype, oracle, ulps, id=f"{op}-{dtype}", marks=() if dtype in quick else pytest.mark.full
        )
        for op, every, quick, oracle, ulps in ROWS
        for dtype in every
    ],
)
def test_against_numpy(check, op, dtype, oracle, ulps):
    feeds = {name: operand(dtype, seed) for seed, name in enumerate("ab"[: oracle.__code__.co_argcount])}
    with np.errstate(all="ignore"):
        expected = oracle(*feeds.values()).astype(dtype)
    error = ulps * ULP.get(dtype, 0)
    check(one_node(op, feeds), feeds, [expected], rtol=error, atol=1e-40 if ulps else 0)


@pytest.mark.parametrize(("op", "opset"), [("Round", 11), ("ThresholdedRelu", 10), ("Shrink", 9)])
def test_first_opset(check, op, opset):
    feeds = {"x": f32([-2.5, 0.25, 1, 3.5])}
    expected = {"Round": [-2, 0, 1, 4], "ThresholdedRelu": [0, 0, 0, 3.5], "Shrink": [-2.5, 0, 1, 3.5]}
    check(one_node(op, feeds, opset=opset), feeds, [f32(expected[op])])


@pytest.mark.parametrize("alpha", [0.0, -1.5, 2.5])
def test_thresholded_relu_is_strict(check, alpha):
    feeds = {"x": f32([alpha, np.nextafter(f32(alpha), f32(INF)), -INF, INF, NAN])}
    check(one_node("ThresholdedRelu", feeds, alpha=alpha), feeds, [f32([0, feeds["x"][1], 0, INF, 0])])


@pytest.mark.parametrize("dtype", FLOATS)
def test_shrink_floats(check, dtype):
    feeds = {"x": operand(dtype, 0)}
    x = feeds["x"].astype(np.promote_types(dtype, "float32"))
    expected = np.where(x < -1.5, x + 0.75, np.where(x > 1.5, x - 0.75, 0)).astype(dtype)
    check(one_node("Shrink", feeds, lambd=1.5, bias=0.75), feeds, [expected])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_shrink_integers(check, dtype):
    settings = [
        (3, 2),
        (0.5, 0),
        (1.5, 1.5),
        (2.5, 7.25),
        (2, -3.5),
        (-2.5, 1),
        (-2, 0.5),
        (100, 2.0**40),
        (1e30, 1),
        (0, -1e30),
        (NAN, 1),
        (-INF, 1),
    ]
    x = operand(dtype, 0)
    x[-41:] = np.arange(-20, 21).astype(dtype)

    def oracle(lambd, bias):
        lambd, bias = float(np.float32(lambd)), Fraction(float(np.float32(bias)))
        return exact_integers(lambda n: int(n + bias if n < -lambd else n - bias if n > lambd else 0), x)

    names = [f"y{index}" for index in range(len(settings))]
    model = build(
        " ".join(f"{name} = Shrink <lambd = 0.0, bias = 0.0> (x)" for name in names),
        {"x": x},
        " ".join(names),
    )
    for node, (lambd, bias) in zip(model.graph.node, settings, strict=True):
        node.attribute[0].f, node.attribute[1].f = lambd, bias
    check(model, {"x": x}, [oracle(*setting) for setting in settings])


@pytest.mark.parametrize("exponent", dtypes(FLOATS + INTEGERS, ["float32", "int64"]))
@pytest.mark.parametrize("base", dtypes([*FLOATS, "int32", "int64"], ["float32", "int64"]))
def test_pow(check, base, exponent):
    bases, exponents = np.meshgrid([-3, -2, -1, 1, 2, 3], range(0 if exponent.startswith("u") else -2, 7))
    feeds = {"a": bases.astype(base), "b": exponents.astype(exponent)}
    expected = (bases.astype(float) ** exponents).astype(base)
    check(one_node("Pow", feeds), feeds, [expected], rtol=4 * ULP.get(base, 0))


def test_pow_of_integers_is_exact(check):
    feeds = {"a": i64([5, 11, -7, 3]), "b": i64([1, 9, 3, 39])}
    check(one_node("Pow", feeds), feeds, [i64([5, 11**9, -343, 3**39])])


def test_pow_keeps_the_parity_of_a_large_exponent(check):
    feeds = {"a": f32([-1, -1]), "b": i64([2**40 + 1, 2**40])}
    check(one_node("Pow", feeds), feeds, [f32([-1, 1])])


def test_pow_with_fractional_exponent(check):
    feeds = {"a": np.abs(random(COUNT)), "b": random(COUNT, seed=1)}
    expected = (feeds["a"].astype(float) ** feeds["b"]).astype("float32")
    check(one_node("Pow", feeds), feeds, [expected], rtol=4 * ULP["float32"])


def test_square_broadcasts_to_the_exponents_rank(check):
    feeds = {"x": random(7)}
    check(one_node("Pow", feeds, {"two": f32([[2]])}), feeds, [feeds["x"][None] ** 2])


CASTABLE = [*FLOATS, *INTEGERS, "bool"]
QUICK_CASTS = {
    ("int64", "float32"),
    ("float32", "float16"),
    ("bfloat16", "bool"),
    ("int8", "bfloat16"),
    ("float64", "uint8"),
    ("int32", "float32"),
}


@pytest.mark.parametrize(
    ("source", "target"),
    [
        pytest.param(s, t, marks=() if (s, t) in QUICK_CASTS else pytest.mark.full)
        for s in CASTABLE
        for t in CASTABLE
    ],
)
def test_cast(check, source, target):
    from onnx.helper import np_dtype_to_tensor_dtype

    x = operand(source, 0) if source != "bool" else random(COUNT, "bool")
    if source in FLOATS and target in INTEGERS:  # the spec leaves values out of range undefined
        x = np.random.default_rng(0).uniform(-100 if target in SIGNED else 0, 100, COUNT).astype(source)
    if target == "bfloat16" and x.itemsize >= 4 and source != "float32":  # ml_dtypes would round these twice
        x = (x % 2**24 if source in INTEGERS else x.astype("float32")).astype(source)
    with np.errstate(all="ignore"):
        expected = x.astype(target)
    check(one_node("Cast", {"x": x}, to=np_dtype_to_tensor_dtype(np.dtype(target))), {"x": x}, [expected])


BROADCASTS = [
    ((), ()),
    ((3, 0, 5), (1, 5)),
    ((COUNT,), ()),
    ((1,), (COUNT,)),
    ((37, 256), (256,)),
    ((41, 131), (41, 1)),
    ((2, 12, 37, 37), (2, 1, 1, 37)),
    ((50, 1, 3), (1, 70, 1)),
    ((2, 1, 2, 1, 2, 1, 2, 1), (1, 3, 1, 3, 1, 3, 1, 3)),
]


@pytest.mark.parametrize("dtype", dtypes(FLOATS + INTEGERS, ["float32", "float16"]))
@pytest.mark.parametrize(("a", "b"), BROADCASTS, ids=str)
def test_broadcasting(check, dtype, a, b):
    feeds = {"a": random(a, dtype), "b": random(b, dtype, 1)}
    check(one_node("Sub", feeds), feeds, [np.asarray(feeds["a"] - feeds["b"])])


@pytest.mark.parametrize("view", [np.s_[1:], np.s_[:, 1:], np.s_[::-1, ::-1], np.s_[3::2, 5:90:3]], ids=str)
def test_operands_that_are_misaligned_or_strided(check, view):
    x = random((67, 101))
    slices = [s.indices(n) for s, n in zip(np.index_exp[view], x.shape, strict=False)]
    starts, ends, steps = (i64(column) for column in zip(*slices, strict=True))
    constants = {"starts": starts, "ends": np.where(ends < 0, -1000, ends), "steps": steps}
    model = build("v = Slice(x, starts, ends, , steps)  y = Add(v, v)", {"x": x}, "y", constants)
    check(model, {"x": x}, [x[view] * 2])


SAMPLES = [
    Sample("y = Shrink(x)", {"x": (64, 1024)}, dtypes=("float32", "bfloat16", "int8", "int64"), wide=1),
    Sample("y = Erf(x)", {"x": (64, 1024)}, wide=1),
    Sample("y = Add(x, row)", {"x": (64, 1024), "row": (1024,)}, wide=1),
    Sample("y = Div(x, column)", {"x": (64, 1024), "column": (64, 1)}, wide=0.85),
    Sample("y = Range(a, b, c)", {"a": i64(0), "b": i64(2**20), "c": i64(1)}, dtypes=("int64",), wide=1),
]
