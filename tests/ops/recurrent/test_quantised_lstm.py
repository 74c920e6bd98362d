"""DynamicQuantizeLSTM, against onnxruntime's own and against its float LSTM on the same numbers."""

import numpy as np
import pytest

import ep_cuda
from tests.harness import check_with_the_cpu
from tests.models import Sample, build, f32, random
from tests.ops.contrib.quantised_nodes import MS, model_of, oracle, weight_ratio, weights

OUTPUTS = "y y_h y_c"


def layer(directions, per_column, dtype="int8", features=20, hidden=10):
    shape = (directions, 4 * hidden)[: 1 + per_column]
    constants = {"b": random((directions, 8 * hidden)) / 3, "p": random((directions, 3 * hidden)) / 3}
    for seed, (name, k) in enumerate({"w": features, "r": hidden}.items()):
        constants[name] = weights((directions, k, 4 * hidden), dtype, seed)
        constants[f"{name}s"] = f32(0.003 + abs(random(shape, seed=seed)) / 1000)
        constants[f"{name}z"] = (
            np.full(shape, 60 + seed, dtype) if dtype == "uint8" else np.zeros(shape, dtype)
        )
    return constants


def dequantised(constants, name):
    scales, zeros = (constants[name + x].reshape(len(constants[name]), -1, 1) for x in "sz")
    return (constants[name].swapaxes(1, 2).astype(np.float32) - zeros) * scales


def quantised_node(attributes, optional="b"):
    inputs = [*optional.split(", "), *['""'] * 5][:5]
    return f"DynamicQuantizeLSTM<{attributes}>(x, w, r, {', '.join(inputs)}, ws, wz, rs, rz)"


@pytest.mark.parametrize(
    ("direction", "per_column", "dtype", "optional"),
    [
        pytest.param("forward", False, "int8", '""', marks=pytest.mark.full),
        ("bidirectional", True, "int8", "b, lengths, h, c, p"),
        pytest.param("bidirectional", False, "uint8", "b", marks=pytest.mark.full),
        pytest.param("reverse", True, "uint8", "b, lengths", marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize("steps", [4, 70])
def test_matches_onnxruntime(check, direction, per_column, dtype, optional, steps):
    directions, attributes = 1 + (direction == "bidirectional"), f'hidden_size=10, direction="{direction}"'
    constants, state = layer(directions, per_column, dtype), (directions, 3, 10)
    given = {"lengths": np.int32([steps, 2, 3]), "h": np.tanh(random(state)), "c": random(state, seed=1) / 2}
    feeds = {"x": random((steps, 3, 20))} | {
        name: x for name, x in given.items() if name in optional.split(", ")
    }
    model = model_of(quantised_node(attributes, optional), feeds, constants, OUTPUTS)
    in_floats = build(
        "q, s, z = DynamicQuantizeLinear(x) d = DequantizeLinear(q, s, z) "
        f"y, y_h, y_c = LSTM<{attributes}>(d, w, r, {optional})",
        feeds,
        OUTPUTS,
        constants | {name: dequantised(constants, name) for name in "wr"},
    )
    expected = oracle(in_floats, feeds)
    check_with_the_cpu(check, model, feeds, expected, rtol=1e-4, atol=1e-5)
    # onnxruntime also rounds the hidden state, which lies in [-1, 1], to 8 bits.
    for ours, theirs in zip(expected, oracle(model, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2 / 255)


def test_the_weights_stay_in_bytes():
    feeds = {"x": random((4, 3, 128))}
    node = quantised_node('hidden_size=128, direction="bidirectional"')
    assert weight_ratio(model_of(node, feeds, layer(2, True, features=128, hidden=128)), feeds) <= 1.15


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"ws": f32([1, 1])}, "W_scale has shape"), ({"r": weights((1, 40, 10))}, "R has shape")],
)
def test_an_invalid_node_is_named(provider, change, complaint):
    feeds = {"x": random((4, 3, 20))}
    model = model_of(quantised_node("hidden_size=10"), feeds, layer(1, False) | change)
    for where in provider, "cpu":
        with pytest.raises(ep_cuda.Error, match=f"'y'.*{complaint}"):
            ep_cuda.InferenceSession(model, where).run(None, feeds)


SAMPLES = [
    Sample(
        f"y = {MS}.{quantised_node('hidden_size=128')}",
        {"x": (2, 8, 128)},
        layer(1, True, features=128, hidden=128),
        dtypes=("float32",),
        wide=0.6,  # the four weights that meet a lane's four floats of the state are one word
    )
]
