"""The dry runs at load find kernels, and cost a valid model little whatever it makes of their sizes."""

import numpy as np
import pytest

import ep_cuda
from bench.models.long_graphs import counts
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor.compile import precompile
from ep_cuda.executor.compile.control_flow import ControlFlowSpecialiser
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.control import on_device
from tests.api.custom_ops import model, own_registry, register  # noqa: F401
from tests.generated.sabotage import replaced
from tests.graph.test_limits import little_host_memory
from tests.harness import assert_same, session_on
from tests.models import build, f32, i64, random

X = f32([1])
pytestmark = pytest.mark.filterwarnings("ignore::ep_cuda.FallbackWarning")


def calls_at_load(function, loaded):
    calls = []
    with replaced(function, lambda real, *job, **options: calls.append(None) or real(*job, **options)):
        session_on(RecordingDevice(), loaded)
    return len(calls)


@pytest.mark.parametrize(("op_type", "trips"), [("Identity", 10**9), ("Identity", 2000), ("Neg", 2000)])
def test_a_loop_is_not_followed_for_long(op_type, trips, monkeypatch):
    monkeypatch.setattr(on_device, "MOST_UNROLLED", trips)
    body = f"b (int64 i, bool c, float[n] a) => (bool d, float[n] z) {{ d = Identity(c)  z = {op_type}(a) }}"
    nodes = f'y = Loop <body = {body}> (trips, "", x)'
    loop = build(nodes, {"x": X}, "y", {"trips": i64(trips)}, shapes={"x": ["n"]})
    assert 0 < calls_at_load(ControlFlowSpecialiser._leave_body, loop) < precompile._BUDGET


def test_values_that_stay_alive_count():
    """The program has over 64 segments, which carry hundreds each. Loading does not build them all."""
    many_counts, _ = counts(1000)
    assert 0 < calls_at_load(ControlFlowSpecialiser.build, many_counts) < 64


def test_the_launches_of_a_recurrent_op_count():
    weights = {"w": random((1, 8, 8)), "r": random((1, 8, 8))}
    rnn = build("y = RNN <hidden_size = 8> (x, w, r)", {"x": X}, "y", weights, shapes={"x": ["steps", 1, 8]})
    assert 0 < calls_at_load(Step.launch, rnn) < 2 * precompile._BUDGET


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("f = Reshape(x, flat)  n = Cast <to = 7> (f)  y = SplitToSequence(f, n)", {"flat": i64([-1])}),
        ("s = Shape(x)  t = Expand(text, s)  y = StringConcat(t, t)", {"text": np.array(["a"], object)}),
        ("s = Shape(x)  ones = Expand(one, s)  y = NonZero(ones)", {"one": f32(1)}),
    ],
    ids=["elements that a rule reads", "work on the host", "coordinates of a constant"],
)
def test_made_up_sizes_take_little_memory(nodes, constants):
    small = build(nodes, {"x": X}, "y", constants)
    session_on(RecordingDevice(), small)  # imports
    with little_host_memory():
        session_on(RecordingDevice(), build(nodes, {"x": X}, "y", constants, shapes={"x": ["a", "b", "c"]}))


def test_a_users_template_need_not_suit_every_size():
    source = """template <int N> __global__ void Rows(const float* x, float* y) {
      static_assert(N == 128 || N == 3);
      y[blockIdx.x * N + threadIdx.x] = -x[blockIdx.x * N + threadIdx.x];
    }"""

    def launch(x):
        return ep_cuda.Launch(x[0], x[1], ["x", "y"], kernel=f"Rows<{x[1] if x[1] in (3, 128) else 0}>")

    register("Rows", source, kernel="Rows<3>", dtypes={"T": ["float32"]}, launch=launch)
    session = ep_cuda.InferenceSession(
        model("(float[m, n] x) => (float[m, n] y)", "y = my.Rows(x)"), "emulator"
    )
    x = random((2, 3))
    assert_same(session.run(None, {"x": x}), [-x])
    with pytest.raises(ep_cuda.Error, match="static assertion"):
        session.run(None, {"x": random((2, 4))})


def test_dry_runs_leave_no_program_behind():
    nodes = "n = NonZero(x)  y = Neg(n)"
    session = session_on(RecordingDevice(), build(nodes, {"x": X}, shapes={"x": ["n"]}))
    assert not session._executor.programs.segments
