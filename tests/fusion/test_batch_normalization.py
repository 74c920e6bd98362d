import numpy as np
import pytest

from ep_cuda.device.recording import RecordingDevice
from tests.harness import launches, session_on
from tests.models import build, random
from tests.ops.product_cases import per_channel, run_onnxruntime

NORMALISE = "y = BatchNormalization(p, scale, bias, mean, variance)"


def statistics(channels, dtype="float32"):
    scale, bias, mean, deviation = (random((channels,), dtype, seed) for seed in range(1, 5))
    return {"scale": scale, "bias": bias, "mean": mean, "variance": deviation * deviation + 1}


def normalised(x, scale, bias, mean, variance):
    scale, bias, mean, variance = (
        per_channel(v.astype(float), x.ndim) for v in (scale, bias, mean, variance)
    )
    return (x.astype(float) - mean) / np.sqrt(variance + 1e-5) * scale + bias


def multiplies_afterwards(model, feeds):
    return any("Mul" in kernel or "ZScore" in kernel for kernel in launches(model, feeds))


@pytest.mark.parametrize(
    ("product", "x", "w", "b"),
    [
        ("Conv(x, w)", (2, 3, 5, 4), (6, 3, 2, 2), ()),
        ("Conv <group = 2> (x, w, b)", (2, 4, 5, 4), (6, 2, 2, 2), (6,)),
        ("ConvTranspose <group = 2> (x, w, b)", (2, 4, 5), (4, 3, 1), (6,)),
        ("Gemm <transB = 1, beta = 0.5> (x, w, b)", (3, 5), (6, 5), (3, 1)),
        ("MatMul(x, w)", (3, 5), (5, 6), ()),
    ],
    ids=str,
)
def test_it_folds_into_the_weights(check, product, x, w, b):
    feeds, constants = {"x": random(x)}, {"w": random(w), "b": random(b), **statistics(6)}
    model = build(f"p = {product}  {NORMALISE}", feeds, "y", constants)
    assert not multiplies_afterwards(model, feeds)
    report = session_on(RecordingDevice(), model).explain(feeds).to_dict()
    assert sorted(report["launches"][-1]["nodes"]) == ["p", "y"]
    check(model, feeds, run_onnxruntime(model, feeds), atol=1e-5)


@pytest.mark.parametrize(("shape", "folds"), [((6, 1, 1), True), ((), True), ((6,), False)], ids=str)
def test_constants_fold_only_if_they_vary_with_the_channel_alone(check, shape, folds):
    feeds = {"x": random((2, 3, 7, 7))}
    constants = {"w": random((6, 3, 2, 2)), "f": random(shape), "s": random(shape, seed=1)}
    model = build("p = Conv(x, w)  q = Mul(f, p)  y = Add(q, s)", feeds, "y", constants)
    assert multiplies_afterwards(model, feeds) != folds
    check(model, feeds, run_onnxruntime(model, feeds), atol=1e-5)


@pytest.mark.parametrize(
    ("product", "x", "w", "outputs"),
    [("Conv", (2, 3, 5, 4), (6, 3, 2, 2), "y p"), ("MatMul", (2, 6, 5), (5, 6), "y")],
    ids=["also returned", "channels are rows"],
)
def test_what_cannot_fold(check, product, x, w, outputs):
    feeds = {"x": random(x)}
    model = build(f"p = {product}(x, w)  {NORMALISE}", feeds, outputs, {"w": random(w), **statistics(6)})
    assert multiplies_afterwards(model, feeds)
    check(model, feeds, run_onnxruntime(model, feeds), atol=1e-5)


def test_weights_that_would_overflow_stay_as_they_are():
    feeds, constants = {"x": random((1, 3, 4), "float16")}, statistics(6, "float16")
    constants |= {"w": np.full((6, 3, 2), 1000, "float16"), "scale": np.full(6, 1000, "float16")}
    assert multiplies_afterwards(build(f"p = Conv(x, w)  {NORMALISE}", feeds, "y", constants), feeds)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float16", 1e-3)])
def test_alone_it_joins_a_region(check, dtype, tolerance):
    feeds, constants = {"p": random((2, 5, 7), dtype)}, statistics(5, dtype)
    model = build(f"{NORMALISE}  z = Relu(y)", feeds, "z", constants)
    assert len(launches(model, feeds)) == 1
    expected = np.maximum(normalised(feeds["p"], **constants), 0).astype(dtype)
    check(model, feeds, [expected], rtol=tolerance, atol=tolerance)
