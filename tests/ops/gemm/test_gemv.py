"""A few rows times constant weights, as in a decoder."""

import numpy as np
import pytest

from ep_cuda.device.emulator import EmulatorDevice
from tests.harness import launches, session_on
from tests.models import Sample, build, dtypes, random

TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
SMOLLM2 = [(576, 960), (576, 576), (576, 3072), (1536, 576), (576, 49152)]  # k, columns


def templates(model, feeds):
    return [name.partition("<")[0] for name in launches(model, feeds)]


def operands(rows, k, columns, dtype):
    return random((rows, k), dtype), (random((k, columns)) / k**0.5).astype(dtype)


@pytest.mark.parametrize("dtype", dtypes(TOLERANCES, ["float32", "float16"]))
@pytest.mark.parametrize(
    "sizes",
    [(1, 72, 37), (1, 4200, 66), (1, 200, 4301), (2, 576, 1061), (5, 64, 33), (8, 328, 2200), (1, 64, 17000)],
    ids=str,
)
def test_a_layer_with_a_bias_and_a_residual(check, sizes, dtype):
    x, w = operands(*sizes, dtype)
    bias, feeds = random(w.shape[1:], dtype), {"x": x, "r": random((len(x), w.shape[1]), dtype)}
    model = build("p = Gemm(x, w, bias) y = Add(p, r)", feeds, constants={"w": w, "bias": bias})
    expected = x.astype(float) @ w.astype(float) + bias.astype(float) + feeds["r"].astype(float)
    assert templates(model, feeds) == ["matvec"]
    check(model, feeds, [expected.astype(dtype)], rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


@pytest.mark.parametrize("sizes", [(9, 2056, 40), (16, 72, 17000)], ids=str)
def test_halves_take_up_to_sixteen_rows(check, sizes):
    x, w = operands(*sizes, "float16")
    feeds = {"x": x, "r": random((len(x), w.shape[1]), "float16")}
    model = build("p = MatMul(x, w) y = Add(p, r)", feeds, constants={"w": w})
    assert templates(model, feeds) == ["matvec"]
    check(model, feeds, [(x.astype(float) @ w + feeds["r"]).astype("float16")], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("rows", [1, 7])
def test_a_gate(check, rows):
    x, w = operands(rows, 136, 70, "float32")
    gate, up = w[:, :35], w[:, 35:]
    nodes = "g = MatMul(x, gate) u = MatMul(x, up) t = Tanh(g) y = Mul(t, u)"
    model = build(nodes, {"x": x}, constants={"gate": gate, "up": up})
    assert templates(model, {"x": x}) == ["matvec"]
    check(model, {"x": x}, [np.tanh(x @ gate) * (x @ up)], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("start", "template"), [(4, "matvec"), (3, "matmul_thin")])
def test_rows_with_gaps_do_not_see_what_lies_in_them(check, start, template):
    x, w = operands(3, 72, 40, "float32")
    wide = np.full((3, 80), np.nan, np.float32)
    wide[:, start : start + 72] = x
    constants = {"w": w, "start": [start], "end": [start + 72], "axis": [1]}
    model = build("s = Slice(x, start, end, axis) y = MatMul(s, w)", {"x": wide}, constants=constants)
    assert templates(model, {"x": wide}) == [template]
    check(model, {"x": wide}, [x @ w], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("k", "columns"), SMOLLM2[:2])
def test_the_weights_are_read_once(k, columns):
    x, w = operands(1, k, columns, "float16")
    device = EmulatorDevice(profile=True)
    session_on(device, build("y = MatMul(x, w)", {"x": x}, constants={"w": w})).run(None, {"x": x})
    (profile,) = device.profiles
    # The row comes from the cache, once for every eight columns.
    assert profile.bytes_read == w.nbytes + x.nbytes * columns // 8


SAMPLES = [
    Sample("y = Gemm <transB = 1> (a, b)", {"a": (1, 576), "b": (960, 576)}, wide=0.99),
    Sample(
        "y = Gemm <transB = 1> (a, b)",
        {"a": (8, 576), "b": (576, 576)},
        wide=0.99,
        sectors=1.1,
        conflicts=0.5,
    ),
    Sample(
        "y = Gemm <transB = 1> (a, b)",
        {"a": (16, 576), "b": (576, 576)},
        dtypes=("float16",),
        wide=0.98,
        sectors=1.01,
    ),
    *(
        Sample(
            "n = LayerNormalization(a, g, g) y = Gemm <transB = 1> (n, b)",
            {"a": (rows, 1024), "b": (576, 1024)},
            {"g": random((1024,), "float16")},
            dtypes=("float16",),
            sectors=1.01,
        )
        for rows in (1, 8)
    ),
]
