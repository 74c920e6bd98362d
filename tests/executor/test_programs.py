"""Specialising, the program's key, replay, and memory."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.recording import RecordingDevice
from tests.harness import assert_same, session_on
from tests.models import build, f32, i64, one_node, random

OPEN = {"x": ["rows", "columns"]}


def chain():
    nodes = "a = Round(x)  m = ReduceMax <axes = [0]> (a)  y = Sub(a, m)"
    return build(nodes, {"x": random((1, 1))}, shapes=OPEN, opset=17)


def chain_oracle(x):
    return [x.round() - x.round().max(0)]


def test_a_recurring_shape_is_one_graph_launch():
    device, feeds = RecordingDevice(), {"x": random((5, 7))}
    session = session_on(device, chain())
    counts = []
    for _ in range(4):
        device.calls.clear()
        session.run(None, feeds)
        counts.append(dict(device.calls))
    assert counts[0]["launch"] == len(session.explain(feeds).to_dict()["launches"]) == 3
    assert ("capture" in counts[0], counts[1]["capture"]) == (False, 1)
    assert counts[2] == counts[3] == {"replay": 1, "synchronize": 1}


def test_feeds_travel_in_one_copy():
    device, feeds = RecordingDevice(), {"a": random(5), "b": random(5), "i": i64([1])}
    session = session_on(device, build("s = Add(a, b)  y = Gather(s, i)", feeds))
    session.run(None, feeds)
    assert device.calls["upload"] == 1


def test_kernels_are_compiled_at_load_and_only_those_needed():
    device, feeds = RecordingDevice(), {"x": random(9, "float16")}
    session_on(device, one_node("Round", feeds))
    assert [kernel.expression for kernel in device.functions] == ["map_flat<Round, 256, 2, __half, __half>"]


def test_explain_touches_no_device_and_no_elements():
    device = RecordingDevice()
    session = session_on(device, chain())
    device.calls.clear()
    report = session.explain({"x": np.broadcast_to(f32(0), (2**20, 2**16))})
    assert not device.calls
    facts = json.loads(json.dumps(report.to_dict()))
    assert list(facts) == [
        "launches",
        "setup_launches",
        "conditionals",
        "fallback_nodes",
        "inplace",
        "refused_inplace",
        "arena_bytes",
        "live_bytes",
        "weight_bytes",
        "host_syncs",
        "cache_lengths",
        "nodes",
        "fusions",
        "refused_fusions",
        "widened",
    ]
    assert [launch["nodes"] for launch in facts["launches"]] == [["a"], ["m"], ["y"]]
    assert "i64" in facts["launches"][1]["kernel"]
    assert "y (Sub): y overwrites a" in str(report)


def test_shapes_that_grow_and_recur(provider):
    session = ep_cuda.InferenceSession(chain(), provider)
    for seed, shape in enumerate(
        [(2, 3)] * 3 + [(40, 50), (2, 3), (2, 3), (40, 50), (300, 70), (40, 50), (2, 3)] * 2
    ):
        x = random(shape, seed=seed) * 9
        assert_same(session.run(None, {"x": x}), chain_oracle(x))


def test_threads_share_a_session(provider):
    session = ep_cuda.InferenceSession(chain(), provider)
    inputs = [random((1 + seed % 5, 30), seed=seed) * 9 for seed in range(60)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: session.run(None, {"x": x}), inputs))
    assert_same(results, [chain_oracle(x) for x in inputs])


SWAP = """s = Shape(x)  a = Gather(s, zero)  b = Gather(s, one)  to = Concat <axis = 0> (b, a)
          r = Reshape(x, to)  y = Neg(r)  n = Shape(y)"""
INDICES = {"zero": i64([0]), "one": i64([1])}


def test_shape_arithmetic_launches_nothing(provider):
    session = ep_cuda.InferenceSession(
        build(SWAP, {"x": random((1, 1))}, "y n", INDICES, shapes=OPEN), provider
    )
    for shape in [(2, 3), (5, 1)]:
        x = random(shape)
        assert_same(session.run(None, {"x": x}), [-x.reshape(shape[::-1]), i64(shape[::-1])])
        report = session.explain({"x": x}).to_dict()
        assert (len(report["launches"]), report["fallback_nodes"], report["host_syncs"]) == (1, [], 0)


def test_sizes_that_break_an_assumption_get_the_specified_result(provider):
    """A computed 0 in a Reshape target means "as the input", which the symbolic shape did not foresee."""
    model = build(SWAP, {"x": random((1, 1))}, "y n", INDICES, shapes=OPEN)
    session = ep_cuda.InferenceSession(model, provider)
    assert_same(session.run(None, {"x": random((0, 0))}), [random((0, 0)), i64([0, 0])])
    with pytest.raises(ep_cuda.Error, match=r"'r' \(Reshape\).*\(3, 0\) cannot be reshaped"):
        session.run(None, {"x": random((3, 0))})

    nodes = "s = Shape(z)  to = Concat <axis = 0> (s, rest)  y = Reshape(x, to)  n = Shape(y)"
    feeds = {"x": random((2, 6)), "z": random(0)}
    session = ep_cuda.InferenceSession(
        build(nodes, feeds, "n", {"rest": i64([-1])}, shapes={"z": ["k"]}), provider
    )
    assert_same(session.run(None, feeds), [i64([2, 6])])
    assert_same(session.run(None, feeds | {"z": random(3)}), [i64([3, 4])])


def test_a_fed_shape_is_in_the_key_and_needs_no_wait(provider):
    feeds = {"x": random(12), "rows": i64([1])}
    model = build(
        "to = Concat <axis = 0> (rows, rest)  t = Neg(x)  y = Reshape(t, to)", feeds, "y", {"rest": i64([-1])}
    )
    session = ep_cuda.InferenceSession(model, provider)
    rows = feeds["rows"]
    for count in (2, 3, 2, 12, 2):
        rows[0] = count  # the same array, changed between runs
        assert_same(session.run(None, feeds), [-feeds["x"].reshape(count, -1)])
    assert session.explain(feeds).to_dict()["host_syncs"] == 0


def test_tensors_stay_on_the_device_while_the_arena_grows_mid_run(provider):
    feeds = {"x": random((1, 50)), "ones": np.ones((2, 100), "int64")}
    nodes = """t = Add(x, x)  u = Mul(t, x)  to = ReduceSum <keepdims = 0> (ones, one)
               n = Slice(to, zero, one)  wide = Concat <axis = 0> (n, one)
               e = Expand(t, wide)  y = Add(e, u)"""
    session = ep_cuda.InferenceSession(build(nodes, feeds, "y x", INDICES), provider, cpu_fallback=False)
    for count in (1, 100, 1, 100, 100, 7):
        feeds["ones"][:] = np.arange(100) < count
        x = feeds["x"] = random((1, 50), seed=count)
        assert_same(session.run(None, feeds), [np.repeat(2 * x + 2 * x * x, count, 0), x])
    assert session.explain(feeds).to_dict()["host_syncs"] == 1


def test_a_table_that_depends_only_on_sizes_is_computed_once(provider):
    nodes = """n = Shape <end = 1> (x)  ids = Slice(positions, zero, n)
               rows = Gather(table, ids)  y = Add(x, rows)"""
    table = random((20, 4))
    constants = INDICES | {"table": table, "positions": np.arange(20)}
    session = ep_cuda.InferenceSession(
        build(nodes, {"x": table}, "y", constants, shapes={"x": ["n", 4]}), provider
    )
    for count in (3, 20, 3):
        x = random((count, 4), seed=1)
        assert_same(session.run(None, {"x": x}), [x + table[:count]])
        assert len(session.explain({"x": x}).to_dict()["launches"]) == 1
    with pytest.raises(ep_cuda.Error, match=r"'y' \(Add\).*\(21, 4\) and \(20, 4\) do not broadcast"):
        session.run(None, {"x": random((21, 4))})


def test_folding_agrees_with_the_kernel(check):
    a, b = i64([-9, 9, 3 * (2**55 + 1), -(2**60) - 3, 5, -(2**63)]), i64([4, -4, 3, 2, 0, -1])
    expected = i64([-2, -2, 2**55 + 1, -(2**59) - 1, 0, -(2**63)])
    model = build(
        "live = Div(a, b)  folded = Div(ka, kb)", {"a": a, "b": b}, "live folded", {"ka": a, "kb": b}
    )
    check(model, {"a": a, "b": b}, [expected, expected])


@pytest.mark.parametrize(("opset", "reduce"), [(11, "<axes = [1]> (e)"), (13, "(e, one)")])
def test_log_of_a_sum_of_exponentials_is_one_stable_kernel(provider, opset, reduce):
    def launches(outputs, x, expected, **options):
        model = build(
            f"e = Exp(x)  s = ReduceSum {reduce}  y = Log(s)", {"x": x}, outputs, INDICES, opset=opset
        )
        session = ep_cuda.InferenceSession(model, provider, **options)
        assert_same(session.run(["y"], {"x": x}), [f32(expected)], rtol=1e-6)
        return [launch["nodes"] for launch in session.explain({"x": x}).to_dict()["launches"]]

    assert launches("y", f32([[0, -30], [200, 0]]), [[np.exp(-30)], [200]]) == [["e", "s", "y"]]
    assert launches("y", f32([[1, 1]]), [[1 + np.log(2)]], fuse=False) == [["e"], ["s"], ["y"]]
    for outputs in ("y e", "y s"):
        launches(outputs, f32([[1, 1], [200, 0]]), [[1 + np.log(2)], [np.inf]])


def test_memory_limit_is_kept_and_the_session_survives(provider):
    session = ep_cuda.InferenceSession(chain(), provider, memory_limit=100_000)
    with pytest.raises(ep_cuda.Error, match=r"160,256 bytes are needed.*memory_limit=100,000"):
        session.run(None, {"x": random((200, 200))})
    for shape in [(100, 100), (150, 150)]:
        assert_same(session.run(None, {"x": random(shape)}), chain_oracle(random(shape)))


def test_other_programs_constants_make_room(provider):
    model = build("y = Resize(x, , two)", {"x": random(1)}, "y", {"two": f32([2])}, shapes={"x": ["n"]})
    session = ep_cuda.InferenceSession(model, provider, memory_limit=300_000)
    for x in map(random, range(10_000, 9990, -1)):
        assert_same(session.run(None, {"x": x}), [x.repeat(2)])


@pytest.mark.parametrize(("shape", "complaint"), [([2**40, 2**40, 0], "too large"), ([1] * 65, "65 axes")])
def test_an_output_that_cannot_be_indexed_is_refused(shape, complaint):
    model = build("y = Expand(x, to)", {"x": random(1)}, "y", {"to": i64(shape)})
    with pytest.raises(ep_cuda.Error, match=rf"'y' \(Expand\).*{complaint}"):
        session_on(RecordingDevice(), model).run(None, {"x": random(1)})


def test_dropping_a_session_frees_its_memory():
    device = RecordingDevice()
    session = session_on(
        device, build("y = Add(x, w)", {"x": random((1, 1))}, "y", {"w": f32(1)}, shapes=OPEN)
    )
    for rows in range(1, 200):
        session.run(None, {"x": random((rows, 64))})
    assert device.calls["allocate"] - device.calls["free"] == 3  # weights, inputs, arena
    del session
    gc.collect()
    assert device.calls["allocate"] == device.calls["free"]
