"""One small model for each kind of fault that generated graphs have found."""

import numpy as np
import pytest

import ep_cuda
from tests.harness import assert_same
from tests.models import build, f32, i64

pytestmark = pytest.mark.filterwarnings("ignore::ep_cuda.FallbackWarning")

X = f32([[1, 2, 3], [4, 5, 6]])
NOTHING = np.empty((0, 3), np.float32)
CONSTANTS = {"zero": i64([0]), "one": i64([1]), "lengths": i64([1, 3]), "never": i64(0)}
ADDING = "body = b (float[?] s, float[?] r) => (float[?] t, float[2] u) { t = Add(s, r)  u = Identity(t) }"

# nodes, feeds, the expected outputs
CASES = {
    "a pass replaces what a CPU node reads": (
        """v = Identity(x)  w = Identity(v)  text = Cast <to = 8> (w)  y = Cast <to = 1> (text)""",
        {"x": X},
        {"y": X},
    ),
    "an empty tensor is flattened": ("y = Flatten(x)", {"x": NOTHING}, {"y": NOTHING}),
    "a scan runs backwards along other axes": (
        f"""y, z = Scan(s0, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                                scan_output_axes = [-1], scan_output_directions = [1], {ADDING}>""",
        {"s0": f32([0, 0]), "x": X},
        {"y": f32([6, 15]), "z": f32([[6, 5, 3], [15, 11, 6]])},
    ),
    "a scan has no steps": (
        f"y, z = Scan(s0, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1], {ADDING}>",
        {"s0": f32([7, 8]), "x": X[:, :0]},
        {"y": f32([7, 8]), "z": X[:, :0]},
    ),
    "a mapped body reads an outer value and three sequences": (
        """s = SplitToSequence <keepdims = 0> (x)
           y = SequenceMap(s, s, s) <body = b (float[3] p, float[3] q, float[3] r) => (float[2, 3] t) {
               t = Sum(p, q, r, x) }>""",
        {"x": X},
        {"y": [X + 3 * X[0], X + 3 * X[1]]},
    ),
    "a body returns its input": (
        """s = SequenceConstruct(x)
           y = SequenceMap(s) <body = b (float[2, 3] p) => (float[2, 3] p) { t = Neg(p) }>""",
        {"x": X},
        {"y": [X]},
    ),
    "an empty sequence is mapped": (
        """s = SequenceEmpty()  y = SequenceMap(s) <body = b (float[3] p) => (float[3] t) { t = Neg(p) }>""",
        {"x": X},
        {"y": []},
    ),
}


@pytest.mark.parametrize("engine", ["device", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_the_result_is_right(provider, engine, case):
    nodes, feeds, expected = CASES[case]
    model = build(nodes, feeds, " ".join(expected), CONSTANTS)
    session = ep_cuda.InferenceSession(model, provider if engine == "device" else "cpu")
    for _ in range(2):
        assert_same(session.run(None, feeds), list(expected.values()))


def test_the_cpu_provider_scans_examples_in_opset_8():
    feeds = {"s0": f32([[0], [10]]), "x": X[..., None]}
    nodes = """y, z = Scan(lengths, s0, x) <num_scan_inputs = 1, directions = [1],
                   body = b (float[1] s, float[1] r) => (float[1] t, float[1] u) {
                       t = Add(s, r)  u = Neg(t) }>"""
    session = ep_cuda.InferenceSession(build(nodes, feeds, "y z", CONSTANTS, opset=8), "cpu")
    assert_same(session.run(None, feeds), [f32([[1], [25]]), -f32([[1, 0, 0], [16, 21, 25]])[..., None]])
