import functools

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.recording import RecordingDevice
from tests.harness import assert_same, check_with_the_cpu, session_on
from tests.models import FLOATS, Sample, build, dtypes, f32, random
from tests.ops.sequence_models import (
    assert_refused,
    by_onnxruntime,
    by_reference,
    explained,
    sparse_node,
    tolerances,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
CELLS = [
    pytest.param("RNN", {}, id="RNN"),
    pytest.param("GRU", {}, id="GRU"),
    pytest.param("GRU", {"linear_before_reset": 1}, id="linear GRU"),
    pytest.param("LSTM", {}, id="LSTM"),
]
BOTH = {"direction": "bidirectional"}
CLOSE = tolerances("float32")


@pytest.fixture
def check(check):
    """The CPU provider has its own implementation of these ops."""
    return functools.partial(check_with_the_cpu, check)


def operands(op, steps=4, batch=3, hidden=5, features=6, directions=2, dtype="float32"):
    """Every input but the lengths. X times W is exact in each type."""
    gates, state = GATES[op] * hidden, (directions, batch, hidden)
    feeds = {
        "x": random((steps, batch, features), "int8") // 32 / 2,
        "w": random((directions, gates, features), "int8", 1) // 32 / 8,
        "r": random((directions, gates, hidden), seed=2) / max(hidden, 1) ** 0.5,
        "b": random((directions, 2 * gates), seed=3) / 2,
        "h": random(state, seed=4),
    }
    if op == "LSTM":
        feeds |= {"c": random(state, seed=5), "p": random((directions, 3 * hidden), seed=6) / 2}
    return {name: x.astype(dtype) for name, x in feeds.items()}


def layer(op, feeds, outputs=None, opset=22, **attributes):
    order, every = ("x w r b n h c p", "y yh yc") if op == "LSTM" else ("x w r b n h", "y yh")
    attributes = {"hidden_size": feeds["r"].shape[-1]} | attributes
    return sparse_node(op, order, feeds, outputs or every, opset, **attributes)


def lengths(*values):
    return {"n": np.array(values, np.int32)}


@pytest.mark.parametrize("dtype", dtypes(FLOATS, ["float32"]))
@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize(("batch", "hidden"), [(11, 13), (2, 132)])
def test_both_directions_past_one_block(check, op, attributes, batch, hidden, dtype):
    feeds = operands(op, 3, batch, hidden, dtype=dtype)
    model = layer(op, feeds, **BOTH, **attributes)
    check(model, feeds, by_reference(model, feeds, dtype), **tolerances(dtype))


def test_a_half_state_is_not_rounded_between_steps(check):
    """With the gates open, the cell adds 1 at each step, which float16 could not add to 2048."""
    feeds = {name: np.zeros_like(x) for name, x in operands("LSTM", 6, 1, 1, 1, 1, "float16").items()}
    feeds["b"][:], feeds["c"][:] = 20, 2048
    check(layer("LSTM", feeds, "_ _ yc"), feeds, [np.full((1, 1, 1), 2054, np.float16)])


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_sequence_lengths(check, op, attributes, direction):
    feeds = operands(op, batch=4, directions=1 + (direction == "bidirectional")) | lengths(4, 1, 0, 3)
    feeds["x"][1:, 1] = np.nan
    model = layer(op, feeds, direction=direction, **attributes)
    check(model, feeds, by_onnxruntime(model, feeds), **CLOSE)


@pytest.mark.parametrize(("op", "attributes"), CELLS)
def test_batch_first_with_symbolic_sizes(check, op, attributes):
    feeds = operands(op) | lengths(2, 4, 3)
    y, *states = by_onnxruntime(layer(op, feeds, **BOTH, **attributes), feeds)
    feeds = {name: x.swapaxes(0, 1).copy() if name in "xhc" else x for name, x in feeds.items()}
    model = layer(op, feeds, symbolic=True, layout=1, hidden_size=None, **BOTH, **attributes)
    check(model, feeds, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)], **CLOSE)


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("outputs", ["y", "_ yh"])
def test_only_the_required_inputs_at_opset_7(check, op, attributes, outputs):
    feeds = {name: x for name, x in operands(op, directions=1).items() if name in "xwr"}
    model = layer(op, feeds, outputs, opset=7, **attributes)
    check(model, feeds, by_onnxruntime(model, feeds), **CLOSE)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {"clip": 0.4}),
        ("GRU", {"clip": 0.4}),
        ("GRU", {"clip": 0.4, "linear_before_reset": 1}),
        ("LSTM", {"clip": 0.4}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu", "Sigmoid"]}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign", "Sigmoid", "LeakyRelu"]}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Tanh", "Elu", "Sigmoid", "ScaledTanh", "Affine"],
                "activation_alpha": [0.3, 0.7, 1.5, 0.6],
                "activation_beta": [0.4, 0.8, -0.2],
            },
        ),
    ],
    ids=str,
)
def test_attributes(check, op, attributes):
    feeds = operands(op)
    model = layer(op, feeds, **BOTH, **attributes)
    check(model, feeds, by_onnxruntime(model, feeds), **CLOSE)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("Affine", lambda x: x),
        ("Elu", lambda x: np.where(x >= 0, x, np.expm1(x))),
        ("HardSigmoid", lambda x: np.clip(0.2 * x + 0.5, 0, 1)),
        ("LeakyRelu", lambda x: np.where(x >= 0, x, 0.01 * x)),
        ("Relu", lambda x: np.maximum(x, 0)),
        ("ScaledTanh", np.tanh),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("Softplus", lambda x: np.log1p(np.exp(x))),
        ("Softsign", lambda x: x / (1 + abs(x))),
        ("ThresholdedRelu", lambda x: np.where(x >= 1, x, 0)),
    ],
)
def test_each_activation_with_its_defaults(check, name, function):
    x = np.array([-200, -3, -0.5, 0, 0.5, 1, 3, 200, np.nan]).reshape(1, -1, 1)
    feeds = {"x": f32(x), "w": f32([[[1]]]), "r": f32([[[0]]])}
    with np.errstate(invalid="ignore"):
        check(layer("RNN", feeds, "_ yh", activations=[name]), feeds, [f32(function(x))], **CLOSE)


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0)])
def test_no_steps_or_no_sequences(check, op, attributes, steps, batch):
    feeds = operands(op, steps, batch)
    states = [np.zeros_like(feeds[name]) for name in "hc" if name in feeds]
    check(layer(op, feeds, **BOTH, **attributes), feeds, [f32(np.zeros((steps, 2, batch, 5))), *states])


def test_views_as_inputs(check):
    feeds = operands("LSTM", hidden=8)
    expected = by_onnxruntime(layer("LSTM", feeds, **BOTH), feeds)
    feeds = {f"{name}t": x.T.copy() for name, x in feeds.items()}
    nodes = " ".join(f"{name[0]} = Transpose({name})" for name in feeds)
    nodes += ' y, yh, yc = LSTM <hidden_size = 8, direction = "bidirectional"> (x, w, r, b, , h, c, p)'
    check(build(nodes, feeds, "y yh yc"), feeds, expected, **CLOSE)


@pytest.mark.parametrize(("op", "launches"), [("LSTM", 1 + 4), ("GRU", 1 + 2 * 4)])
def test_both_directions_share_each_launch(provider, op, launches):
    feeds = operands(op)
    assert len(explained(provider, layer(op, feeds, **BOTH), feeds)["launches"]) == launches


@pytest.mark.parametrize(
    ("changes", "attributes", "complaint"),
    [
        (lengths(1, 5, 2), {}, "length is out of range"),
        (lengths(1, -1, 2), {}, "length is out of range"),
        (lengths(1, 2), {}, "sequence_lens has shape"),
        ({"x": random((4, 3))}, {}, "X must have rank 3"),
        ({"x": random((4, 3, 7))}, {}, "W has shape"),
        ({"b": random((2, 20))}, {}, "B has shape"),
        ({"c": random((2, 1, 5))}, {}, "initial_c has shape"),
        ({"p": random((2, 5))}, {}, "P has shape"),
        ({}, {"hidden_size": 4}, "R has shape"),
        ({}, {"direction": "forward"}, "R has shape"),
        ({}, {"direction": "sideways"}, "direction"),
        ({}, {"layout": 2}, "layout"),
        ({}, {"clip": -1.0}, "clip"),
        ({}, {"activations": ["Tanh"] * 3}, "needs 6 activations"),
        ({}, {"activations": ["Gelu"] * 6}, "unknown"),
    ],
)
def test_bad_nodes(provider, changes, attributes, complaint):
    feeds = operands("LSTM") | changes
    assert_refused(provider, layer("LSTM", feeds, **BOTH | attributes), feeds, complaint)


@pytest.mark.parametrize("length", [-1, 5])
def test_a_bad_length_on_the_cpu(length):
    feeds = operands("GRU") | lengths(1, length, 2)
    assert_refused("cpu", layer("GRU", feeds, **BOTH), feeds, "length is out of range")


def sample(op, **limits):
    gates = GATES[op] * 128
    return Sample(
        f"y = {op}(x, w, r)", {"x": (2, 8, 32), "w": (1, gates, 32), "r": (1, gates, 128)}, **limits
    )


SAMPLES = [sample("LSTM", dtypes=("float32",)), sample("GRU", dtypes=("float32",))]


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("steps", [66, *(pytest.param(n, marks=pytest.mark.full) for n in (65, 96))])
def test_a_long_sequence_is_a_loop_on_the_device(check, op, attributes, steps):
    """The last iteration has one, all, or all but one of its steps to do."""
    feeds = operands(op, steps, batch=4) | lengths(steps, 1, 0, 40)
    model = layer(op, feeds, **BOTH, **attributes)
    check(model, feeds, by_onnxruntime(model, feeds), **CLOSE)


@pytest.mark.parametrize("outputs", ["y", "_ yh", "_ _ yc"])
def test_a_long_sequence_with_its_batch_first(check, outputs):
    feeds = operands("LSTM", 70, directions=1)
    (expected,) = by_onnxruntime(layer("LSTM", feeds, outputs, direction="reverse"), feeds)
    feeds = {name: x.swapaxes(0, 1).copy() if name in "xhc" else x for name, x in feeds.items()}
    model = layer("LSTM", feeds, outputs, layout=1, direction="reverse")
    check(model, feeds, [np.moveaxis(expected, -2, 0)], **CLOSE)


@pytest.mark.parametrize(("op", "attributes"), CELLS)
def test_launches_do_not_grow_with_the_length_and_need_no_wait(op, attributes):
    def work(steps):
        feeds = operands(op, steps)
        session = session_on(device := RecordingDevice(), layer(op, feeds, **BOTH, **attributes))
        for _ in range(3):
            device.calls.clear()
            session.run(None, feeds)
        report = session.explain(feeds)
        assert device.calls == {"replay": 1, "synchronize": 1} and not report._segments[0].needs_host
        return sum("recurrent_step" in launch["kernel"] for launch in report.to_dict()["launches"])

    assert work(100) == work(1000) == work(10_000) <= 66


@pytest.mark.parametrize(
    ("op", "layout", "longest"),
    [
        ("LSTM", 0, 90),
        ("LSTM", 0, 12),
        *(pytest.param(op, 1, n, marks=pytest.mark.full) for op in ("LSTM", "GRU") for n in (12, 90)),
    ],
)
def test_lengths_that_follow_a_count_share_a_program(provider, op, layout, longest):
    def model_of(layout):
        nodes = f"""kept = Compress <axis = {layout}> (x, mask)
                    y, yh = {op} <hidden_size = 5, direction = "bidirectional",
                                  layout = {layout}> (kept, w, r, b)"""
        return build(nodes, {"x": x.swapaxes(0, layout), "mask": np.ones(longest, bool)}, "y yh", weights)

    weights = {name: x for name, x in operands(op, longest).items() if name in "xwrb"}
    x, built = weights.pop("x"), []
    session = ep_cuda.InferenceSession(model_of(layout), provider, precision="fp32")
    for steps in (5, 9, longest, 2, longest - 1, longest * 3 // 8 + 1, 3):
        feeds = {"x": x, "mask": np.arange(longest) < steps}
        y, yh = by_onnxruntime(model_of(0), feeds)
        expected = [y.transpose(2, 0, 1, 3), yh.swapaxes(0, 1)] if layout else [y, yh]
        assert_same(session.run(None, feeds | {"x": x.swapaxes(0, layout).copy()}), expected, **CLOSE)
        built.append(session.stats()["programs_built"])
    assert built[1] == built[-1]
