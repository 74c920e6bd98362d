"""The constants after an 8-bit product become one multiply-add, where a Q or a half hides the difference."""

import functools
import math

import numpy as np
import pytest

import ep_cuda
from ep_cuda.registry.base.formula import Functor
from ep_cuda.registry.elementwise import activations
from ep_cuda.registry.gemm.requantise import COARSE_GELU, COARSE_GELU_ERROR
from tests.harness import assert_same, build_cubins, launches
from tests.models import f32, random
from tests.qdq.graphs import Quantised, rounded

I8, U8 = np.int8, np.uint8
FULL = pytest.mark.full
ROWS, K, COLUMNS = 200, 64, 48
ZERO = U8(113)
erf = np.vectorize(math.erf)


def run(provider, model, feeds, **options):
    return ep_cuda.InferenceSession(model, provider, cpu_fallback=False, **options).run(None, feeds)[0]


class Layer(Quantised):
    """A product with a zero point, a scale for each column and a bias. `exact` is its result in float64."""

    def __init__(self, zero=ZERO, real="float32", is_conv=False, x=None, w=None, unit=1e-3):
        super().__init__(real)
        x = random((ROWS, K), zero.dtype) if x is None else x
        w = random((K, COLUMNS), I8) if w is None else w
        scales = (unit * (0.5 + np.abs(random((COLUMNS,))))).astype(real)
        x_scale, bias, zeros = np.array(0.0213, real), random((COLUMNS,), real), np.zeros(COLUMNS, I8)
        self.exact = (x.astype("float64") - zero) * x_scale @ (w * scales.astype("float64")) + bias
        self.feeds, reals = {"x": x}, self.reals("x", x_scale, zero)
        if is_conv:
            self.feeds, self.exact = {"x": x.T[None].copy()}, self.exact.T[None]
            self.result = self.op("Conv", reals, self.reals(w.T[..., None], scales, zeros, 0), bias)
        else:
            self.result = self.op("Add", self.op("MatMul", reals, self.reals(w, scales, zeros)), bias)

    def kernel(self, **options):
        return next(k for k in launches(self.model(self.feeds), self.feeds, **options) if "Epilogue" in k)


def is_by_a_tie(reals, scale):
    return np.abs(reals / f32(scale) % 1 - 0.5) < 2.0**-10


def assert_levels(levels, reals, scale, zero, is_excused=False):
    """Only those within a thousandth of a step of a tie may differ."""
    wanted = np.rint(rounded(reals, scale, zero) / f32(scale)) + zero
    assert levels.dtype == zero.dtype and np.abs(levels - wanted).max() <= 1
    assert ((levels == wanted) | is_by_a_tie(reals, scale) | is_excused).all()


@pytest.mark.parametrize(
    ("activation", "zero", "is_conv"),
    [
        ("Gelu", I8(-119), False),
        ("Relu", U8(0), True),
        pytest.param("Relu", I8(-7), False, marks=FULL),
        pytest.param("Identity", U8(131), False, marks=FULL),
    ],
)
@pytest.mark.parametrize("precision", ["fp16", pytest.param("fp32", marks=FULL)])
def test_a_layer_that_ends_in_levels_takes_two_operands(provider, activation, zero, is_conv, precision):
    g = Layer(is_conv=is_conv)
    g.levels(g.op(activation, g.result), 0.0197, zero)
    kernel, x = g.kernel(precision=precision), g.exact
    assert kernel.count("EpilogueOperand") == 2 and ("CoarseGelu" in kernel) == (activation == "Gelu")
    reals = {"Gelu": x * (1 + erf(x / 2**0.5)) / 2, "Relu": np.maximum(x, 0), "Identity": x}[activation]
    assert_levels(run(provider, g.model(g.feeds), g.feeds, precision=precision), reals, 0.0197, zero)


@pytest.mark.parametrize("zero", [I8(-5), pytest.param(U8(200), marks=FULL)])
def test_a_pair_before_a_residual_still_rounds_and_saturates(provider, zero):
    g = Layer()
    g.feeds["r"] = random((ROWS, COLUMNS), I8)
    total = g.op("Add", g.pair(g.result, 0.0171, zero), g.reals("r", 0.0313, I8(9)))
    g.levels(g.op("Relu", total), 0.0291, U8(0))
    assert "StepsOfShare" in g.kernel() and np.abs(g.exact).max() > 255 * 0.0171
    reals = rounded(g.exact, 0.0171, zero) + (g.feeds["r"] - 9.0) * f32(0.0313)
    assert_levels(
        run(provider, g.model(g.feeds), g.feeds), reals, 0.0291, U8(0), is_by_a_tie(g.exact, 0.0171)
    )


@FULL
def test_a_float_residual_that_is_not_finite_gives_the_ops_own_levels(provider):
    g = Layer()
    g.feeds["r"] = np.resize(f32([np.nan, np.inf, -np.inf, 3e38]), (ROWS, COLUMNS))
    g.pair(g.op("Add", g.result, "r"), 0.0171, I8(3))
    wanted = np.resize(f32([-131, 124, -131, 124]) * f32(0.0171), (ROWS, COLUMNS))
    assert_same(run(provider, g.model(g.feeds), g.feeds), wanted)


def test_halves_are_rounded_once_and_need_no_check_if_they_fit(provider):
    g = Layer(real="float16")
    assert "Packing" in g.kernel() and g.kernel().count("EpilogueOperand") == 2
    np.testing.assert_allclose(run(provider, g.model(g.feeds), g.feeds), g.exact, 2.0**-11, 2e-6)


@FULL
def test_halves_that_may_not_fit_are_still_widened(provider):
    g = Layer(unit=100)
    g.op("MatMul", g.result, np.eye(COLUMNS, dtype="float32"))
    assert "Packing" not in g.kernel(precision="fp16") and np.abs(g.exact).max() > 65520
    assert_same(run(provider, g.model(g.feeds), g.feeds, precision="fp16"), f32(g.exact), 2e-3, 1)


def test_a_layer_without_columns_has_no_constants_to_bound(provider):
    g, feeds = Quantised("float16"), {"x": random((ROWS, K), U8)}
    g.op("MatMul", g.reals("x", 0.02, ZERO), g.reals(np.zeros((K, 0), I8), 0.001, I8(0)))
    assert_same(run(provider, g.model(feeds), feeds), np.zeros((ROWS, 0), "float16"))


def test_a_zero_point_that_cancels_most_of_the_sum_stays_an_integer(provider):
    x = (200 + random((ROWS, K), U8) % 3 - 1).astype(U8)
    g = Layer(U8(200), x=x, w=np.full((K, COLUMNS), 127, I8), unit=0.1)
    g.levels(g.result, 0.0471, I8(0))
    assert "LessZeroPoint" in g.kernel()
    assert_levels(run(provider, g.model(g.feeds), g.feeds), g.exact, 0.0471, I8(0))


@pytest.mark.parametrize(
    "ending",
    [
        lambda g: g.op("Relu", g.result),
        lambda g: g.levels(g.result, 2.0**-5, I8(3)),
        lambda g: g.levels(g.result, 0.0003, np.int16(0)),
        lambda g: g.levels(g.op("Sign", g.result), 0.03, I8(3)),
        lambda g: g.levels(g.op("Mul", g.result, f32(1e38)), 1e-9, I8(3)),
    ],
    ids=["float32", "exact ties", "16 bits", "a jump", "a factor beyond float32"],
)
def test_nothing_is_folded_where_that_would_show(ending):
    ending(g := Layer())
    assert "MulAdd" not in g.kernel()


def test_a_fine_scale_keeps_the_precise_gelu():
    g = Layer()
    g.levels(g.op("Gelu", g.result), 0.0003, I8(0))
    assert "_Gelu" in g.kernel()


def test_constants_for_rows_and_for_columns_make_no_matrix(provider):
    g, of_rows = Layer(), random((ROWS, 1))
    g.levels(g.op("Sub", of_rows, g.op("Mul", g.result, of_rows)), 0.05, I8(0))
    assert "MATRIX" not in g.kernel()
    assert_levels(run(provider, g.model(g.feeds), g.feeds), of_rows - g.exact * of_rows, 0.05, I8(0))


def test_the_models_own_cast_still_rounds(provider):
    g = Layer()
    g.levels(g.op("Cast<to = 1>", g.op("Cast<to = 10>", g.result)), 0.0197, I8(0))
    levels = run(provider, g.model(g.feeds), g.feeds)
    wanted = np.rint(rounded(g.exact.astype("float16"), 0.0197, I8(0)) / f32(0.0197))
    assert np.mean(levels != wanted) < 1e-3


def test_the_coarse_gelu_is_within_its_bound(provider, monkeypatch):
    """Its error is smooth, with six extremes below 8."""
    monkeypatch.setattr(activations, "_for_type", lambda call, name: COARSE_GELU.name)
    monkeypatch.setattr(activations, "Functor", functools.partial(Functor, headers=COARSE_GELU.headers))
    sizes = np.concatenate([np.linspace(0, 8, 2**16), np.geomspace(1e-45, 3.4e38, 2**12)])
    g, x = Quantised(), f32([*sizes, *-sizes])
    g.op("Neg", g.op("Gelu", "x"))
    model = g.model(feeds := {"x": x})
    assert "CoarseGelu" in launches(model, feeds)[0]
    wanted = x * (1 + erf(x.astype("float64") / 2**0.5)) / 2
    np.testing.assert_allclose(-run(provider, model, feeds), wanted, 2.0**-24, COARSE_GELU_ERROR)


def test_a_norm_between_two_products_reads_halves(provider):
    g, w = Layer(), random((COLUMNS, 16), I8)
    normalised = g.op("LayerNormalization", g.result, np.ones(COLUMNS, "float32"))
    g.op("MatMul", g.pair(normalised, 0.031, I8(2)), g.reals(w, 0.001, I8(0)))
    assert ", 1, __half" in g.kernel(precision="fp16")
    x = g.exact - g.exact.mean(-1, keepdims=True)
    wanted = rounded(x / x.std(-1, keepdims=True), 0.031, I8(2)) @ w * 0.001
    assert_same(run(provider, g.model(g.feeds), g.feeds, precision="fp16"), f32(wanted), atol=0.012)


@FULL
@pytest.mark.parametrize("real", ["float16", "float32"])
def test_the_functors_build_for_every_architecture(real):
    g = Layer(real=real)
    if real == "float32":
        g.levels(
            g.op("Add", g.pair(g.op("Gelu", g.result), 0.0171, I8(-100)), random((ROWS, COLUMNS))),
            0.03,
            I8(1),
        )
    build_cubins(g.model(g.feeds), g.feeds, None)
