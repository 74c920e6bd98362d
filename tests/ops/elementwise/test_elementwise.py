import math
from fractions import Fraction

import numpy as np
import pytest

import ep_cuda
from tests.models import FLOATS, INTEGERS, SIGNED, Sample, build, dtypes, f32, i64, one_node, random
from tests.ops.operands import (
    COUNT,
    ULP,
    assert_refused,
    check_row,
    exact_integers,
    precisely,
    sweep,
)

NUMBERS = FLOATS + INTEGERS


def divide(a, b):
    return (
        a / b
        if a.dtype.kind not in "iu"
        else exact_integers(lambda p, q: int(Fraction(p, q)) if q else 0, a, b)
    )


erf = np.vectorize(math.erf, otypes=[float])
# The errors that CUDA documents for the function in either precision, in ULPs.
LIBRARY = {
    "Acos": (np.arccos, 2),
    "Acosh": (np.arccosh, 4),
    "Asin": (np.arcsin, 2),
    "Asinh": (np.arcsinh, 3),
    "Atan": (np.arctan, 2),
    "Atanh": (np.arctanh, 3),
    "Cos": (np.cos, 2),
    "Cosh": (np.cosh, 2),
    "Exp": (np.exp, 2),
    "Expm1": (np.expm1, 1),
    "Log": (np.log, 1),
    "Log1p": (np.log1p, 1),
    "Sin": (np.sin, 2),
    "Sinh": (np.sinh, 3),
    "Tan": (np.tan, 4),
    "Tanh": (np.tanh, 2),
}
ROWS = [
    ("Abs", NUMBERS, ["int8"], np.abs, {}),
    ("Add", NUMBERS, ["float32", "float16", "int64"], np.add, {}),
    ("Ceil", FLOATS, ["float32"], np.ceil, {}),
    ("Div", NUMBERS, ["float32", "int32", "int64"], divide, {}),
    ("Erf", FLOATS, ["float32", "float64"], lambda x: erf(x.astype(float)), {"ulps": 3}),
    ("Erf", INTEGERS, ["int8"], lambda x: erf(x.astype(float)), {"opset": 9}),
    ("Floor", FLOATS, ["float32"], np.floor, {}),
    ("Mod", NUMBERS, ["float32", "int64"], np.mod, {}),
    ("Mod", NUMBERS, ["int32"], np.fmod, {"fmod": 1}),
    ("Mul", NUMBERS, ["float32", "uint16"], np.multiply, {}),
    ("Neg", FLOATS + SIGNED, ["float32", "int32"], np.negative, {}),
    ("Reciprocal", FLOATS, ["float32"], np.reciprocal, {}),
    ("Round", FLOATS, FLOATS, lambda x: np.rint(x.astype(float)), {}),
    ("Sign", NUMBERS, ["float32"], np.sign, {}),
    ("Sqrt", FLOATS, ["float32"], np.sqrt, {}),
    ("Sub", NUMBERS, ["float32", "bfloat16"], np.subtract, {}),
    *(
        (op, FLOATS, ["float32"], precisely(function), {"ulps": ulps})
        for op, (function, ulps) in LIBRARY.items()
    ),
]


@sweep(ROWS)
def test_against_numpy(check, op, dtype, oracle, options):
    check_row(check, op, dtype, oracle, **options)


@pytest.mark.parametrize(("op", "opset"), [("Round", 11), ("ThresholdedRelu", 10), ("Shrink", 9)])
def test_first_opset(check, op, opset):
    feeds = {"x": f32([-2.5, 0.25, 1, 3.5])}
    expected = {"Round": [-2, 0, 1, 4], "ThresholdedRelu": [0, 0, 0, 3.5], "Shrink": [-2.5, 0, 1, 3.5]}
    check(one_node(op, feeds, opset=opset), feeds, [f32(expected[op])])


def test_a_remainder_of_zero_has_the_divisors_sign(provider):
    feeds = {"a": f32([0, -0.0, 4, -4]), "b": f32([-2, 2, -2, 2])}
    (y,) = ep_cuda.InferenceSession(one_node("Mod", feeds, opset=28), provider).run(None, feeds)
    assert y.tobytes() == f32([-0.0, 0, -0.0, 0]).tobytes()


def test_mod_has_two_modes():
    feeds = {"a": i64([1]), "b": i64([1])}
    assert_refused(one_node("Mod", feeds, fmod=2), feeds, "fmod is 2")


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


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("view", [np.s_[1:], np.s_[:, 1:], np.s_[::-1, ::-1], np.s_[3::2, 5:90:3]], ids=str)
def test_operands_that_are_misaligned_or_strided(check, view, dtype):
    x = random((67, 101), dtype)
    slices = [s.indices(n) for s, n in zip(np.index_exp[view], x.shape, strict=False)]
    starts, ends, steps = (i64(column) for column in zip(*slices, strict=True))
    constants = {"starts": starts, "ends": np.where(ends < 0, -1000, ends), "steps": steps}
    model = build("v = Slice(x, starts, ends, , steps)  y = Add(v, v)", {"x": x}, "y", constants)
    check(model, {"x": x}, [x[view] + x[view]])


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("widths", [(1, 3, 2), (7, 48, 9), (32, 33, 31)], ids=str)
def test_targets_whose_rows_cut_through_vectors(check, dtype, widths):
    feeds = {name: random((301, width), dtype) for name, width in zip("abc", widths, strict=True)}
    check(one_node("Concat", feeds, axis=1), feeds, [np.hstack(list(feeds.values()))])


SAMPLES = [
    Sample("y = Shrink(x)", {"x": (64, 1024)}, dtypes=("float32", "bfloat16", "int16", "int64"), wide=1),
    Sample("y = Div(x, z)", {"x": (64, 1024), "z": (64, 1024)}, dtypes=("int8",), wide=1),
    Sample("y = Erf(x)", {"x": (64, 1024)}, wide=1),
    Sample(
        "y = Add(x, row)", {"x": (64, 1024), "row": (1024,)}, dtypes=("float32", "float16", "int8"), wide=1
    ),
    Sample("y = Div(x, column)", {"x": (64, 1024), "column": (64, 1)}, wide=0.85),
    Sample(
        "a = Mul(x, row) b = Add(a, z) c = Erf(b) y = Mul(b, c)",
        {"x": (64, 1024), "z": (64, 1024), "row": (1024,)},
        wide=1,
    ),
    Sample("a = Mul(x, row) y = Concat<axis=1>(a, x)", {"x": (64, 1024), "row": (1024,)}, wide=1),
]
