"""Bodies that are planned once, and that the device repeats or skips. onnxruntime gives the results."""

import itertools

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor.compile import control_flow
from ep_cuda.executor.compile.specialise import specialise
from ep_cuda.executor.report.timeline import Timeline
from ep_cuda.memory.places import Slot
from ep_cuda.providers.cuda import CudaProvider
from tests.generated.sabotage import replaced
from tests.generated.verifier import Verifier
from tests.harness import assert_same, session_on
from tests.models import build, f32, i64, random
from tests.ops.control.test_control import GO, SUMMING, on_onnxruntime

CONSTANTS = {"go": GO, "one": f32(1), "zero": i64(0), "first": i64([0]), "twenty": i64(20), "two": i64(2)}
CONSTANTS["start"] = np.ones((3, 4), np.float32)
X = f32(np.arange(12).reshape(3, 4))


def loop(body, carried="x", outputs="y", count="n", condition="", rows=""):
    """The body gets i, c and u0, u1..., and gives c2 and v0, v1... Unless it says otherwise, c2 is c."""
    names = range(len(carried.split(",")))
    given, results = (", ".join(f"float[a{n}, b{n}] {letter}{n}" for n in names) for letter in "uv")
    body += "" if "c2 =" in body else "  c2 = Identity(c)"
    return f"""{outputs.replace(" ", ", ")} = Loop({count}, {condition}, {carried})
               <body = b (int64 i, bool c, {given}) => (bool c2, {results}{rows}) {{ {body} }}>"""


def branch(then, otherwise, condition="positive", output="y"):
    return f"""{output} = If({condition}) <then_branch = a () => (float[r, s] p) {{ {then} }},
                                          else_branch = b () => (float[r, s] q) {{ {otherwise} }}>"""


SIGN = "top = ReduceMax <keepdims = 0> (x)  positive = Greater(top, one)  "
BELOW = "m = ReduceMax <keepdims = 0> (v0)  c2 = Less(m, limit)"
ROWS = ", float[r, s] w"
# Each with the number of its conditional nodes, and of its waits.
CASES = {
    "in place": (loop("v0 = Add(u0, one)"), 1, 0),
    "a computed count": ("m = Add(n, n)  " + loop("v0 = Add(u0, one)", count="m"), 1, 0),
    "a constant count": (loop("v0 = Add(u0, one)", count="twenty"), 1, 0),
    "a fed condition": (loop("v0 = Add(u0, one)", condition="flag"), 1, 0),
    "a condition on data": (loop(f"v0 = Add(u0, one)  {BELOW}", count="", condition="go"), 1, 0),
    "a count and a condition": (loop(f"v0 = Add(u0, one)  {BELOW}", condition="flag"), 1, 0),
    "a condition on the number": (loop("v0 = Add(u0, one)  c2 = Less(i, two)", condition="go"), 1, 0),
    "a swap": (loop("v0 = Identity(u1)  v1 = Add(u0, u1)", "x, x", "y z"), 1, 0),
    "a swap in place": (loop("v0 = Add(u1, one)  v1 = Add(u0, u0)", "x, x", "y z"), 1, 0),
    "one result for two": (loop("v0 = Add(u0, u1)  v1 = Identity(v0)", "x, x", "y z"), 1, 0),
    "passed through": (loop("v0 = Add(u0, u1)  v1 = Identity(u1)", "x, x", "y z"), 1, 0),
    "a feed that only the body reads": (
        loop("t = Add(x, x)  v0 = Add(t, u0)  w = Identity(t)", "start", "y z", "twenty", rows=ROWS),
        1,
        0,
    ),
    "an outer value": ("t = Add(x, x)  " + loop("v0 = Add(u0, u1)  v1 = Add(t, one)", "t, x", "y z"), 1, 0),
    "replaced by an outer value": (
        loop("v0 = Add(u0, u1)  v1 = Identity(square)", "square, square", "y z"),
        1,
        0,
    ),
    "its own transpose": (loop("t = Add(u0, square)  v0 = Transpose(t)", "square"), 1, 0),
    "the number as an index": (
        loop("k = Mod(i, two)  row = Gather(x, k)  v0 = Add(u0, row)") + "  z = Add(y, x)",
        1,
        0,
    ),
    "a loop after a loop": (
        loop("v0 = Add(u0, one)", outputs="t") + loop("v0 = Add(u0, u0)", "t", count="two", condition="flag"),
        2,
        0,
    ),
    "nested": (
        loop("""v0 = Loop(i, , u0) <body = inner (int64 j, bool d, float[a, b] s) => (bool d, float[a, b] t) {
                         t = Add(s, x) }>"""),
        2,
        0,
    ),
    "nested, and read afterwards": (
        loop(
            """e = Loop(i, , u0) <body = inner (int64 j, bool d, float[a, b] s) => (bool d, float[a, b] t) {
                        t = Add(s, one) }>
                v0 = Add(u1, one)  v1 = Identity(e)""",
            "x, x",
            "y z",
        ),
        2,
        0,
    ),
    "rows": (loop("v0 = Add(u0, one)  w = Identity(u0)", "x", "y z", "twenty", rows=ROWS), 1, 0),
    "rows until a condition": (
        loop(f"v0 = Add(u0, one)  w = Transpose(v0)  {BELOW}", "x", "y z", "", "go", ROWS),
        1,
        1,
    ),
    "a branch": (SIGN + branch("p = Add(x, one)", "q = Add(x, x)"), 1, 0),
    "a branch that passes a value on": (SIGN + branch("p = Identity(x)", "q = Add(x, x)"), 1, 0),
    "a branch in a loop": (
        loop(
            "k = Mod(i, two)  odd = Cast <to = 9> (k)  "
            + branch("p = Add(u0, x)", "q = Identity(u0)", "odd", "v0")
        ),
        2,
        0,
    ),
    "a loop in a branch": (SIGN + branch(loop("v0 = Add(u0, one)", outputs="p"), "q = Add(x, x)"), 2, 0),
}


def feeds_of(n, flag=True, scale=1):
    square = f32(np.arange(9).reshape(3, 3))
    return {"n": i64(n), "flag": np.array(flag), "limit": f32(11 + n), "x": X * scale, "square": square}


def model_of(nodes):
    return build(nodes, feeds_of(0), "y z" if "y, z" in nodes or " z =" in nodes else "y", CONSTANTS)


def described(session, feeds):
    report = session.explain(feeds).to_dict()
    return len(report["conditionals"]), report["host_syncs"]


@pytest.mark.parametrize("case", CASES)
def test_results(provider, case):
    """The first run of a program is steered by the host, and the later ones are graphs."""
    nodes, *expected = CASES[case]
    session = ep_cuda.InferenceSession(model := model_of(nodes), provider, cpu_fallback=False)
    for feeds in (feeds_of(3), feeds_of(5), feeds_of(0, scale=-1), feeds_of(4, False), feeds_of(1)):
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
    assert list(described(session, feeds_of(5))) == expected


@pytest.mark.parametrize("inplace", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize("case", CASES)
def test_the_plan_is_sound(case, inplace, monkeypatch):
    monkeypatch.setattr(control_flow, "_SPARE_ROW_BYTES", 4 * X.nbytes)
    session = ep_cuda.InferenceSession(model_of(CASES[case][0]), "emulator", inplace=inplace)
    with Verifier().watching() as verifier:
        verifier.verify(segments := session.explain(feeds_of(5))._segments, inplace)
    boxes = [box for box in Timeline(segments).boxes if box.slot is Slot.ARENA]
    for a, b in itertools.combinations(boxes, 2):  # as `ep-cuda explain` draws them
        in_time = max(a.first, b.first) <= min(a.last, b.last)
        assert not (in_time and max(a.offset, b.offset) < min(a.offset + a.nbytes, b.offset + b.nbytes))


@pytest.mark.parametrize(
    "case", ["in place", "a swap", "a branch", "rows", "a feed that only the body reads"]
)
def test_arrays_on_the_device(provider, case):
    session = ep_cuda.InferenceSession(model := model_of(CASES[case][0]), provider)
    for n, donate in [(3, ()), (0, ()), (2, ()), (3, ["x"]), (0, ["x"]), (4, ["x"])]:
        feeds = feeds_of(n, scale=n)
        fed = feeds | {name: session.to_device(feeds[name]) for name in ("x", "n")}
        results = session.run(None, fed, donate=donate, on_device=True)
        assert_same([x.numpy() for x in results], on_onnxruntime(model, feeds))
        assert donate or np.array_equal(fed["x"].numpy(), feeds["x"])


@pytest.mark.parametrize(
    ("body", "launches"),
    [("v0 = Add(u0, one)", 1), ("p = MatMul(u0, u0)  v0 = MatMul(p, p)", 2), ("v0 = MatMul(u0, u0)", 2)],
)
def test_a_carried_value_is_copied_only_if_its_place_is_still_read(body, launches):
    feeds = feeds_of(0)
    report = session_on(RecordingDevice(), model_of(loop(body, "square"))).explain(feeds).to_dict()
    assert report["conditionals"] == [
        {"node": "y", "kind": "while", "test": 0, "body": [1, launches + 2], "else": None}
    ]
    assert len(report["launches"]) == launches + 2


def work_of(device, model, *requests):
    """Programs and lowerings in all the runs, and the launches of the last one's."""
    session, built, lowered = session_on(device, model), [], []
    with (
        replaced(specialise, lambda real, *job: built.append(None) or real(*job)),
        replaced(CudaProvider.lower, lambda real, *job: lowered.append(None) or real(*job)),
    ):
        for feeds in requests:
            session.run(None, feeds)
    return len(built), len(lowered), len(session.explain(requests[-1]).to_dict()["launches"])


@pytest.mark.parametrize("case", ["in place", "a condition on data", "rows until a condition"])
def test_ten_times_the_iterations_take_no_more_planning(case):
    model = model_of(CASES[case][0])
    assert work_of(EmulatorDevice(), model, feeds_of(30)) == work_of(EmulatorDevice(), model, feeds_of(300))


def test_fed_counts_share_a_program():
    model, counts = model_of(CASES["a swap"][0]), (1_000, 10_000, 3, 2**63 - 1)
    assert work_of(RecordingDevice(), model, *(feeds_of(0) | {"n": i64(n)} for n in counts))[0] == 1


def test_a_steady_run_is_one_graph_and_one_wait():
    session = session_on(device := RecordingDevice(), model_of(CASES["a branch in a loop"][0]))
    for _ in range(3):
        device.calls.clear()
        session.run(None, feeds_of(1000))
    assert device.calls["replay"] == 1 and set(device.calls) == {"replay", "synchronize"}


def test_rows_get_more_room_when_they_are_full(provider, monkeypatch):
    monkeypatch.setattr(control_flow, "_SPARE_ROW_BYTES", 4 * X.nbytes)
    session = ep_cuda.InferenceSession(model := model_of(CASES["rows until a condition"][0]), provider)
    for n, waits in [(3, 1), (4, 2), (5, 2), (20, 4), (16, 4), (20, 4)]:
        assert_same(session.run(None, feeds_of(n)), on_onnxruntime(model, feeds_of(n)))
        assert described(session, feeds_of(n))[1] == waits


def test_rows_keep_to_the_memory_limit():
    model = model_of(CASES["rows until a condition"][0])
    session = ep_cuda.InferenceSession(model, "emulator", memory_limit=16_000)
    assert_same(session.run(None, feeds_of(40)), on_onnxruntime(model, feeds_of(40)))
    with pytest.raises(ep_cuda.OutOfMemoryError):
        session.run(None, feeds_of(0) | {"limit": f32(np.inf)})


def test_rows_of_a_loop_that_does_not_run(provider):
    nodes = loop("v0 = Add(u0, one)  w = Identity(u0)", "x", "y z", "m", rows=", float[3, 4] w")
    model = model_of("t = ReduceMax <keepdims = 0> (x)  m = Cast <to = 7> (t)  " + nodes)
    session = ep_cuda.InferenceSession(model, provider)
    for scale in (1, 0, -1, 2):
        assert_same(
            session.run(None, feeds_of(0, scale=scale)), on_onnxruntime(model, feeds_of(0, scale=scale))
        )


def test_a_shape_may_change_in_the_first_iteration(provider):
    nodes = "row = Slice(x, first, second)  " + loop(
        "v0 = Add(u0, x)  w = Identity(v0)", "row", "y z", "twenty", rows=ROWS
    )
    model = build(nodes, feeds_of(0), "y z", CONSTANTS | {"second": i64([1])})
    session = ep_cuda.InferenceSession(model, provider)
    for _ in range(2):
        assert_same(session.run(None, feeds_of(0)), on_onnxruntime(model, feeds_of(0)))
    assert described(session, feeds_of(0)) == (1, 0)


@pytest.mark.parametrize(("steps", "conditionals"), [(5, 0), (40, 1)])
def test_a_counter_that_the_host_knows_is_unrolled_at_first(provider, steps, conditionals):
    nodes = """y, last = Loop(, go, x, zero) <body = b (int64 i, bool c, float[3, 4] u, int64 k)
                   => (bool c2, float[3, 4] v, int64 k2) {
                   v = Add(u, one)  k2 = Add(k, step)  c2 = Less(k, end) }>"""
    model = build(nodes, {"x": X}, "y last", CONSTANTS | {"step": i64(1), "end": i64(steps - 1)})
    session = ep_cuda.InferenceSession(model, provider)
    assert_same(session.run(None, {"x": X}), [X + steps, i64(steps)])
    assert described(session, {"x": X}) == (conditionals, 0)


UNROLLED = {
    "changes a shape": loop("v0 = Concat <axis = 0> (u0, x)", count="twenty"),
    "must read": loop(
        "e = Unsqueeze(i, first)  t = Slice(x, first, e)  s = ReduceSum(t)  v0 = Add(u0, s)", count="twenty"
    ),
    "runs on the CPU": loop(
        "t = Cast <to = 8> (u0)  s = Cast <to = 1> (t)  v0 = Add(s, one)", count="twenty"
    ),
    "give the shapes": SIGN + branch("p = Add(x, one)", "q = Add(square, one)"),
    "cannot be planned": SIGN + branch("p = Add(x, one)", "q = Add(x, square)"),
    "much memory": SIGN
    + branch("p = Add(x, one)", "t = Expand(x, huge)  s = CumSum(t, zero)  q = Gather(s, zero)"),
}


@pytest.mark.filterwarnings("ignore::ep_cuda.FallbackWarning")
@pytest.mark.parametrize("why", UNROLLED)
def test_what_the_device_cannot_follow_is_inlined(why):
    feeds = feeds_of(0)
    model = build(UNROLLED[why], feeds, "y", CONSTANTS | {"huge": i64([2**36, 3, 4])})
    session = ep_cuda.InferenceSession(model, "emulator")
    expected = [X + 1] if "If" in UNROLLED[why] else on_onnxruntime(model, feeds)
    assert_same(session.run(None, feeds), expected)
    report = session.explain(feeds).to_dict()
    (reason,) = (node["reason"] for node in report["nodes"] if node["placement"] == "control")
    assert not report["conditionals"] and why in reason


def test_a_body_that_does_not_run_reports_no_fault(provider):
    bad = "t = Add(twenty, twenty)  k = Cast <to = 7> (top)  m = Add(k, t)  row = Gather(x, m)  "
    nodes = SIGN + branch(bad + "p = Add(x, row)", "q = Add(x, x)", output="e")
    model = model_of(
        nodes + loop("table = Gather(square, twenty)  s = ReduceSum(table)  v0 = Add(u0, s)", "e")
    )
    session = ep_cuda.InferenceSession(model, provider)
    for _ in range(3):
        assert_same(session.run(None, feeds_of(0, scale=-1)), [-2 * X])
        for feeds in (feeds_of(0), feeds_of(1, scale=-1)):
            with pytest.raises(ep_cuda.Error, match="out of range"):
                session.run(None, feeds)


def test_a_fault_ends_an_endless_loop(provider):
    nodes = loop("row = Gather(x, i)  v0 = Add(u0, row)")
    session = ep_cuda.InferenceSession(model := model_of(nodes), provider)
    for _ in range(3):
        with pytest.raises(ep_cuda.Error, match=r"\(Gather\).*out of range"):
            session.run(None, feeds_of(0) | {"n": i64(2**63 - 1)})
        assert_same(session.run(None, feeds_of(3)), on_onnxruntime(model, feeds_of(3)))


def test_each_iteration_draws_its_own_numbers(provider):
    nodes = """y = Loop(twenty, go) <body = outer (int64 i, bool c) => (bool c, float[20, 4] rows) {
                   rows = Loop(twenty, c) <body = inner (int64 j, bool d) => (bool d, float[4] r) {
                       r = RandomUniform <shape = [4], seed = 1.0> () }> }>"""
    model = build(nodes, {}, "y", CONSTANTS)
    session = ep_cuda.InferenceSession(model, provider)
    runs = np.stack([session.run(None, {})[0] for _ in range(3)])
    assert described(session, {}) == (2, 0) and len(np.unique(runs.reshape(-1, 4), axis=0)) == 3 * 20 * 20
    assert abs(runs.mean() - 0.5) < 0.02
    assert np.array_equal(ep_cuda.InferenceSession(model, provider).run(None, {})[0], runs[0])


@pytest.mark.parametrize(
    "attributes",
    [
        "scan_input_axes = [0, 1]",
        "scan_input_axes = [-2, -1], scan_input_directions = [1, 0], scan_output_directions = [0, 1]",
        "scan_input_axes = [0, 1], scan_output_axes = [1, -2], scan_output_directions = [1, 0]",
    ],
)
def test_scan(provider, attributes):
    feeds = {"s0": random(3), "a": random((19, 3)), "b": random((3, 19))}
    model = build(f"x, y, z = Scan(s0, a, b) <num_scan_inputs = 2, {attributes}, {SUMMING}>", feeds, "x y z")
    session = ep_cuda.InferenceSession(model, provider)
    for _ in range(2):
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
    assert described(session, feeds) == (1, 0)


def test_a_count_of_the_data_may_be_the_trip_count(provider):
    nodes = "kept = Greater(x, limit)  where = NonZero(kept)  m = Size(where)  "
    model = model_of(nodes + loop("v0 = Add(u0, one)", count="m"))
    session = ep_cuda.InferenceSession(model, provider)
    for n in (-3, -10, -1, 0, -5, -12):
        assert_same(session.run(None, feeds_of(n)), on_onnxruntime(model, feeds_of(n)))
