"""If, Loop, Scan, SequenceMap, and ops that run as their ONNX definitions."""

import numpy as np
import onnxruntime
import pytest

import ep_cuda
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor.compile import control_flow
from ep_cuda.executor.program import resume
from ep_cuda.registry.base.table import entries
from ep_cuda.registry.control import on_device
from tests.harness import assert_same, session_on
from tests.models import Sample, build, f32, i64, random

GO = np.array(True)


def on_onnxruntime(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


@pytest.fixture(params=["whole", "cut"])
def unrolling(request, monkeypatch):
    """A long loop is cut into segments. This cuts short ones too."""
    if request.param == "cut":
        monkeypatch.setattr(control_flow, "_LONGEST_UNROLLING", 1)


BRANCHES = """t = Neg(x)  r = Round(t)  {condition}
              y = If(c) <then_branch = a () => (float[2] p) {{ p = Add(t, r) }},
                         else_branch = b () => (float[2] q) {{ q = Identity(t) }}>"""


@pytest.mark.parametrize("condition", ["c = Identity(flag)", "s = ReduceSum(x)  c = Cast <to = 9> (s)"])
def test_a_branch_reads_an_outer_value_that_a_kernel_could_overwrite(provider, condition):
    model = build(BRANCHES.format(condition=condition), {"x": f32([0, 0]), "flag": GO})
    session = ep_cuda.InferenceSession(model, provider, cpu_fallback=False)
    for x, expected in [([0.25, 1.75], [-0.25, -3.75]), ([1.25, -1.25], [-1.25, 1.25])] * 3:
        feeds = {"x": f32(x), "flag": np.array(sum(x) != 0)}
        assert_same(session.run(None, feeds), [f32(expected)])
    assert session.explain(feeds).to_dict()["host_syncs"] == 0


def test_a_branch_that_is_not_taken_may_be_invalid(provider):
    nodes = """y = If(c) <then_branch = a () => (float p) { p = Squeeze(x, zero) },
                          else_branch = b () => (float[2] q) { q = Neg(x) }>"""
    feeds = {"x": f32([1, 2]), "c": ~GO}
    session = ep_cuda.InferenceSession(build(nodes, feeds, "y", {"zero": i64([0])}), provider)
    assert_same(session.run(None, feeds), [-feeds["x"]])
    with pytest.raises(ep_cuda.Error, match=r"\(Squeeze\).*not of size 1"):
        session.run(None, feeds | {"c": GO})


FIBONACCI = """p, q, trace, counts = Loop(n, go, p0, q0) <body = b (int64 i, bool c, float[1] u, float[1] v)
                   => (bool c2, float[1] u2, float[1] v2, float[1] old, int64 j) {
                   c2 = Identity(c)  old = Identity(u)  v2 = Identity(u)  u2 = Add(u, v)
                   j = Identity(i) }>"""


@pytest.mark.parametrize(
    ("count", "go", "p", "q", "trace"),
    [(4, True, 13, 8, [2, 3, 5, 8]), (0, True, 2, 1, []), (4, False, 2, 1, [])],
)
def test_carried_values_change_together(check, unrolling, count, go, p, q, trace):
    feeds = {"n": i64(count), "go": np.array(go), "p0": f32([2]), "q0": f32([1])}
    expected = [f32([p]), f32([q]), f32(trace).reshape(-1, 1), np.arange(len(trace))]
    check(build(FIBONACCI, feeds, "p q trace counts"), feeds, expected)


HALVING = """y, trace = Loop(, go, x) <body = b (int64 i, bool c, float[3] u)
                 => (bool more, float[3] v, float[3] w) {
                 half = Div(u, two)  v = Round(half)  w = Sub(u, x)
                 top = ReduceMax <keepdims = 0> (v)  more = Cast <to = 9> (top) }>"""


def test_a_condition_that_depends_on_data(provider):
    model = build(HALVING, {"x": f32([0, 0, 0])}, "y trace", {"go": GO, "two": f32(2)})
    session = ep_cuda.InferenceSession(model, provider, cpu_fallback=False)
    for top in (9, 1000, 9, 1, 2**30, 1000):
        feeds = {"x": f32([1, top, 0])}
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


def test_a_carried_value_may_grow_and_loops_may_nest(check, unrolling):
    nodes = """y = Loop(n, , x) <body = outer (int64 i, bool c, float[k] u) => (bool c2, float[m] v) {
                   c2 = Identity(c)
                   w = Loop(i, , u) <body = inner (int64 j, bool d, float[k] s) => (bool d2, float[k] t) {
                       d2 = Identity(d)  f = Cast <to = 1> (j)  g = Add(s, f)  t = Neg(g) }>
                   v = Concat <axis = 0> (w, x) }>"""
    feeds = {"n": i64(4), "x": random(5)}
    model = build(nodes, feeds)
    check(model, feeds, on_onnxruntime(model, feeds))


APPENDING = """empty = SequenceEmpty()
               last, s = Loop(n, go, x, empty) <body = b (int64 i, bool c, float[k] u, seq(float[k]) r)
                   => (bool c2, float[k] v, seq(float[k]) longer) {{
                   {condition}  longer = SequenceInsert(r, u)  v = Add(u, one) }}>
               y = ConcatFromSequence <axis = 0> (s)"""
CONDITIONS = {"known": "c2 = Identity(c)", "data": "m = ReduceMax <keepdims = 0> (u)  c2 = Cast <to = 9> (m)"}


def appending(condition, count, width=6):
    feeds = {"n": i64(count), "x": np.arange(1, width + 1, dtype="float32")}
    nodes = APPENDING.format(condition=CONDITIONS[condition])
    return build(nodes, feeds, "s y", {"go": GO, "one": f32(1)}), feeds


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_tensor_that_a_loop_appended_is_not_overwritten(check, unrolling, condition):
    model, feeds = appending(condition, 7)
    rows = [feeds["x"] + i for i in range(7)]
    check(model, feeds, [rows, np.concatenate(rows)])


@pytest.mark.parametrize("condition", CONDITIONS)
def test_appending_costs_the_same_for_each_tensor(condition):
    def cost(count):
        model, feeds = appending(condition, count, width=256)
        report = ep_cuda.InferenceSession(model, "emulator").explain(feeds).to_dict()
        return np.array([len(report["launches"]), report["arena_bytes"]])

    few, more, most = map(cost, (64, 128, 256))
    assert (most - more).tolist() == (2 * (more - few)).tolist()


def test_iterations_reuse_their_buffers(monkeypatch):
    monkeypatch.setattr(on_device, "MOST_UNROLLED", 3000)
    nodes = """y = Loop(n, , x) <body = b (int64 i, bool c, float[64, 64] u) => (bool c2, float[64, 64] v) {
                   c2 = Identity(c)  p = MatMul(u, u)  v = MatMul(p, u) }>"""
    feeds = {"x": random((64, 64))}
    models = [build(nodes, feeds, "y", {"n": i64(count)}) for count in (3, 3000)]
    reports = [session_on(RecordingDevice(), model).explain(feeds).to_dict() for model in models]
    assert [len(report["launches"]) for report in reports] == [6, 6000]
    assert [report["arena_bytes"] for report in reports] == [3 * feeds["x"].nbytes] * 2


REUSING = {
    "a sequence that is rebuilt": """first = SequenceConstruct(x)
        y = Loop(n, , first) <body = b (int64 i, bool c, seq(float[k]) r) => (bool c, seq(float[k]) s) {
            u = SequenceAt(r, zero)  v = Add(u, x)  s = SequenceConstruct(v) }>""",
    "an inner loop's scan output": """
        y = Loop(n, , x) <body = outer (int64 i, bool c, float[k] u) => (bool c2, float[k] v) {
            c2 = Identity(c)
            rows = Loop(three, c) <body = inner (int64 j, bool d) => (bool d, float[k] t) { t = Add(u, x) }>
            v = ReduceMax <keepdims = 0, axes = [0]> (rows) }>""",
}


@pytest.mark.parametrize("case", REUSING)
def test_what_an_iteration_no_longer_needs_takes_no_memory(check, unrolling, case):
    feeds = {"n": i64(5), "x": f32(range(300))}
    model = build(REUSING[case], feeds, "y", {"zero": i64(0), "three": i64(3)}, opset=17)
    check(model, feeds, [[6 * feeds["x"]] if "sequence" in case else 6 * feeds["x"]])
    session = session_on(RecordingDevice(), model)
    few, many = (session.explain(feeds | {"n": i64(count)}).to_dict()["arena_bytes"] for count in (6, 60))
    assert few == many


def test_a_run_that_outgrows_the_cache_keeps_its_beginning(monkeypatch):
    monkeypatch.setattr(resume, "CACHE_BUDGET", 400)
    monkeypatch.setattr(control_flow, "_LONGEST_UNROLLING", 1)
    device, (model, feeds) = RecordingDevice(), appending("known", 30)
    session = session_on(device, model)
    for _ in range(3):
        device.calls.clear()
        session.run(None, feeds)
    assert device.calls["replay"] >= 8


def test_the_iteration_number_takes_the_shape_that_the_body_declares(provider):
    nodes = """y, counts = Loop(n, , x) <body = b (int64[1] i, bool c, float[1] u)
                   => (bool c, float[1] v, int64[1] i) { v = Add(u, u) }>"""
    feeds = {"n": i64(3), "x": f32([1])}
    for where in (provider, "cpu"):
        session = ep_cuda.InferenceSession(build(nodes, feeds, "y counts"), where)
        assert_same(session.run(None, feeds), [f32([8]), i64([[0], [1], [2]])])


def test_a_subgraph_may_list_its_initializers_as_inputs(check):
    nodes = """y = If(c) <then_branch = a (float[1] w = {5}) => (float[1] p) { p = Add(x, w) },
                          else_branch = b () => (float[1] q) { q = Neg(x) }>"""
    feeds = {"c": GO, "x": f32([1])}
    check(build(nodes, feeds), feeds, [f32([6])])


def test_a_loop_may_edit_its_sequence_anywhere(check, unrolling):
    nodes = """first = SequenceConstruct(x, x)
               y = Loop(n, , first) <body = b (int64 i, bool c, seq(float[3]) r)
                   => (bool c2, seq(float[3]) s) {
                   c2 = Identity(c)  a = SequenceAt(r, zero)  z = SequenceAt(r, last)  t = Add(a, z)
                   m = Neg(t)  p = SequenceInsert(r, t)  q = SequenceInsert(p, m, one)
                   s = SequenceErase(q, zero) }>"""
    feeds = {"n": i64(5), "x": random(3)}
    model = build(nodes, feeds, "y", {"zero": i64(0), "one": i64(1), "last": i64(-1)})
    check(model, feeds, on_onnxruntime(model, feeds))


SUMMING = """body = b (float[3] s, float[3] p, float[3] q) => (float[3] t, float[3] u, float[3] v) {
                 u = Mul(p, q)  t = Add(s, u)  v = Identity(t) }"""
SAMPLES = [
    Sample(
        f"x, y, z = Scan(s, a, a) <num_scan_inputs = 2, {SUMMING.replace('float[3]', 'float[k]')}>",
        {"s": (4096,), "a": (17, 4096)},
        outputs="x y",
        dtypes=("float32",),
    )
]


@pytest.mark.parametrize(
    "attributes",
    [
        "scan_input_axes = [0, 1]",
        "scan_input_axes = [-2, -1], scan_input_directions = [1, 0], scan_output_directions = [0, 1]",
        "scan_input_axes = [0, 1], scan_output_axes = [1, -2]",
    ],
)
def test_scan(check, unrolling, attributes):
    feeds = {"s0": random(3), "a": random((5, 3)), "b": random((3, 5))}
    model = build(f"x, y, z = Scan(s0, a, b) <num_scan_inputs = 2, {attributes}, {SUMMING}>", feeds, "x y z")
    check(model, feeds, on_onnxruntime(model, feeds))


def test_scan_of_nothing(check):
    feeds = {"s0": random(3), "a": random((0, 3))}
    model = build(f"x, y, z = Scan(s0, a, a) <num_scan_inputs = 2, {SUMMING}>", feeds, "x y z")
    check(model, feeds, [feeds["s0"], feeds["a"], feeds["a"]])


def test_scan_of_opset_8_pads_short_examples(check, unrolling):
    feeds = {
        "lengths": i64([2, 4, 1]),
        "s0": random((3, 3)),
        "a": random((3, 4, 3)),
        "b": random((3, 4, 3), seed=1),
    }
    nodes = f"x, y, z = Scan(lengths, s0, a, b) <num_scan_inputs = 2, directions = [0, 1], {SUMMING}>"
    model = build(nodes, feeds, "x y z", opset=8)
    check(model, feeds, on_onnxruntime(model, feeds))


def test_sequence_map(check, unrolling):
    nodes = """y, shapes = SequenceMap(s, t, x) <body = b (float[k] p, float[k] q, float[1] r)
                   => (float[k] u, int64[1] v) { d = Sub(p, q)  u = Mul(d, r)  v = Shape(p) }>"""
    feeds = {name: [random(n, seed=seed) for n in (3, 0, 700)] for seed, name in enumerate("st")} | {
        "x": f32([2])
    }
    products = [(p - q) * 2 for p, q in zip(feeds["s"], feeds["t"], strict=True)]
    check(build(nodes, feeds, "y shapes"), feeds, [products, [i64([3]), i64([0]), i64([700])]])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Loop(n, , x) <body = b (int64 i, bool c) => (bool c) {}>", "wrong number of inputs"),
        ("y = Loop(n, , x) <body = b (int64 i, bool c, float u) => (bool c) {}>", "gives 1 outputs"),
        (
            "y = Loop(n, , x) <body = b (int64 i, bool c, float u) => (bool c, int64 i) {}>",
            "starts as a tensor",
        ),
        (
            "y = Loop(n, go) <body = b (int64 i, bool c) => (bool c, float[k] v) "
            "{ e = Unsqueeze(i, zero)  v = Slice(x, zero, e) }>",
            r"shapes \(0,\) and \(1,\) cannot be stacked",
        ),
        ("y = Scan(x) <num_scan_inputs = 2, body = b (float u) => (float u) {}>", "num_scan_inputs is 2"),
        (
            "y = Scan(x, zero) <num_scan_inputs = 2, body = b (float u, int64 v) => (float u) {}>",
            "must agree",
        ),
    ],
)
def test_bad_control_flow_is_explained(nodes, message):
    feeds = {"n": i64(2), "x": random(3)}
    with pytest.raises(ep_cuda.Error, match=message):
        session_on(RecordingDevice(), build(nodes, feeds, "y", {"zero": i64([0]), "go": GO})).run(None, feeds)


def test_an_op_without_an_entry_runs_as_its_definition(check, monkeypatch):
    for name in ("ReduceSumSquare", "Clip"):
        monkeypatch.delitem(entries(), ("", name), raising=False)
    x = f32([[1, -2], [3, -4]])
    nodes = "a = ReduceSumSquare <keepdims = 0> (x, one)  b = ReduceSumSquare(x)  c = Clip(x)"
    check(build(nodes, {"x": x}, "a b c", {"one": i64([1])}), {"x": x}, [f32([5, 25]), f32([[30]]), x])
