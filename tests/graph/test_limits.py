"""Models at and beyond the stated limits, and values that are larger than the memory for them."""

import contextlib
import itertools
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ep_cuda
from ep_cuda.core import limits
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.graph.load import structure
from ep_cuda.graph.load.loader import load_model
from tests.harness import assert_same, session_on
from tests.models import build, f32, i64, one_node

X = f32([[1, 2, 3], [4, 5, 6]])
MB = 1 << 20
RUNNERS = ["emulator", "cpu"]
pytestmark = pytest.mark.filterwarnings("ignore::ep_cuda.FallbackWarning")


def nested_branches(depth, innermost="Neg", domain=""):
    """Built in place, since protobuf copies a message by parsing it."""
    model = build([], {"x": X, "c": np.array(True)}, "y0")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        other = helper.make_node("Identity", ["x"], ["e"])
        output = helper.make_empty_tensor_value_info("e")
        node.attribute.append(
            helper.make_attribute("else_branch", helper.make_graph([other], "e", [], [output]))
        )
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level + 1}")
    graph.node.add(op_type=innermost, domain=domain, input=["x"], output=[f"y{depth}"])
    return model


def with_functions(model, depth, calls=1):
    """F0 calls F1, and so on. The last is a Neg."""
    model.opset_import.append(helper.make_opsetid("local", 1))
    for level in range(depth):
        op_type, domain = (f"F{level + 1}", "local") if level + 1 < depth else ("Neg", "")
        nodes = [helper.make_node(op_type, [f"v{n}"], [f"v{n + 1}"], domain=domain) for n in range(calls)]
        imports = list(model.opset_import)
        model.functions.append(
            helper.make_function("local", f"F{level}", ["v0"], [f"v{calls}"], nodes, imports)
        )
    return model


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_deepest_nesting_runs(runner):
    model = with_functions(nested_branches(limits.DEEPEST_SUBGRAPH, "F0", "local"), limits.DEEPEST_FUNCTION)
    session = ep_cuda.InferenceSession(model, runner)
    assert_same([session.run(None, {"x": X, "c": c})[0] for c in (True, False)], [-X, X])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nested_branches(31), "nests subgraphs 31 deep, and the limit is 30"),
        (lambda: nested_branches(200), "subgraphs may nest at most 30 deep"),
        (
            lambda: with_functions(build("y = local.F0(x)", {"x": X}), 101),
            "calls 101 deep, and the limit is 100",
        ),
        (lambda: with_functions(build("y = local.F0(x)", {"x": X}), 3000), "calls 101 deep"),
        (lambda: with_functions(build("y = local.F0(x)", {"x": X}), 64, 2), "nodes once.*limit is 500,000"),
        (
            lambda: build("y = Neg(x)", {"x": X}, shapes={"x": [1] * 65}),
            "'x' has 65 axes, and the limit is 64",
        ),
        (lambda: build("y = Size(x)", {"x": X}, shapes={"x": [2**62, 9]}), "'x' is declared with more than"),
        (lambda: one_node("ConstantOfShape", {}, {"shape": np.ones(10**5, int)}), "100,000 entries"),
        (lambda: one_node("Unsqueeze", {"x": X}, {"axes": np.arange(63)}), r"\(Unsqueeze\).*65 axes"),
    ],
)
def test_beyond_a_limit(model, message):
    with pytest.raises(ep_cuda.Error, match=message):
        ep_cuda.InferenceSession(model(), "emulator")


def test_the_highest_rank_runs(provider):
    x = X.reshape(2, *[1] * 62, 3)
    model = build("t = Transpose(x)  a = Add(t, t)  y = Softmax <axis = 1> (a)", {"x": x}, "a y")
    assert_same(ep_cuda.InferenceSession(model, provider).run(None, {"x": x}), [2 * x.T, np.ones_like(x.T)])


def test_nodes_in_subgraphs_count(monkeypatch):
    monkeypatch.setattr(structure, "MOST_NODES", 7)
    load_model(nested_branches(3))
    with pytest.raises(ep_cuda.Error, match=r"has 9 nodes.*the limit is 7"):
        load_model(nested_branches(4))


def test_a_long_chain_in_reverse_order_needs_no_recursion():
    nodes = [helper.make_node("Neg", [f"v{n}"], [f"v{n + 1}"]) for n in range(3000)]
    loaded = load_model(build(nodes[::-1], {"v0": X}, "v3000"))
    assert [node.name for node in loaded.nodes] == [f"v{n + 1}" for n in range(3000)]


def test_deep_arithmetic_on_sizes_needs_no_recursion():
    halvings = (f"a{n} = Add(s{n}, three)  s{n + 1} = Div(a{n}, two)" for n in range(400))
    nodes = f"s0 = Shape(x)  {' '.join(halvings)}  y = ConstantOfShape(s400)"
    model = build(nodes, {"x": X[0]}, "y", {"two": i64(2), "three": i64(3)}, shapes={"x": ["n"]})
    assert_same(
        ep_cuda.InferenceSession(model, "emulator").run(None, {"x": np.zeros(99, "f")}), [f32([0] * 3)]
    )


def regrown_tables():
    """Every so often Python allocates its table of interned strings anew, megabytes at once, in whichever
    test makes a Path just then. The table stays alive, and the line that allocated it calls `sys.intern`.
    """
    large = (trace for trace in tracemalloc.take_snapshot().traces if trace.size > MB)
    return sum(trace.size for trace in large if "intern(" in "".join(trace.traceback.format()))


@contextlib.contextmanager
def little_host_memory(most=16 * MB):
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
        assert peak < most or peak - regrown_tables() < most
    finally:
        tracemalloc.stop()


def test_the_measure_of_host_memory_counts_arrays_and_not_pythons_own_tables():
    with little_host_memory(MB):
        numbers = itertools.count()
        while tracemalloc.get_traced_memory()[0] < MB:
            sys.intern(f"name {next(numbers)}")
    with pytest.raises(AssertionError), little_host_memory(MB):
        np.ones(2 * MB, np.uint8)
    kept = []
    with pytest.raises(AssertionError), little_host_memory(MB):
        kept.append(bytes(2 * MB))


def filler():
    return build("e = Expand(x, shape)  y = Neg(e)", {"x": f32(1), "shape": i64([1])})


@pytest.mark.parametrize(
    ("limit", "capacity", "message"),
    [
        (MB, None, "memory_limit=1,048,576. Raise"),
        (None, 2 * MB, "the recording device has 2,097,152 in all"),
    ],
)
def test_an_allocation_is_refused_before_anything_is_tried(limit, capacity, message):
    device = RecordingDevice()
    device.memory_bytes = capacity
    session = session_on(device, filler(), memory_limit=limit)
    sizes, allocate = [], device.allocate
    device.allocate = lambda nbytes: sizes.append(nbytes) or allocate(nbytes)
    with pytest.raises(ep_cuda.OutOfMemoryError, match=f"4,000,000,000 bytes are needed for .*{message}"):
        session.run(None, {"x": 1, "shape": [10**9]})
    assert max(sizes, default=0) < MB
    assert not device.calls["allocate_pinned"]


@pytest.mark.parametrize("runner", [*RUNNERS, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_session_survives_a_value_that_no_machine_could_hold(runner):
    session = ep_cuda.InferenceSession(filler(), runner)
    for _ in range(2):
        with pytest.raises(ep_cuda.OutOfMemoryError, match="4,000,000,000,000 bytes"):
            session.run(None, {"x": 1, "shape": [10**12]})
        assert_same(session.run(None, {"x": 1, "shape": [2]}), [f32([-1, -1])])


def test_weights_beyond_the_limit():
    model = one_node("Add", {"x": f32([1])}, {"w": np.arange(MB, dtype="f")})
    with pytest.raises(ep_cuda.OutOfMemoryError, match="4,194,304 bytes are needed for weights"):
        ep_cuda.InferenceSession(model, "emulator", memory_limit=MB)


GROWING = {
    "ConstantOfShape": "k = ConstantOfShape(shape)  y = Neg(k)",
    "Expand": "k = Expand(one, shape)  y = Neg(k)",
    "Tile": "y = Tile(row, shape)",
    "Range": "y = Range(zero, count, step)",
    "Pad": "pads = Concat <axis = 0> (shape, shape)  y = Pad(row, pads)",
    "strings": "y = Tile(text, shape)",
}


@pytest.mark.parametrize("name", GROWING)
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(("count", "limit"), [(500_000, 100_000), (10**12, None)])
def test_constant_folding_obeys_the_limits(name, runner, count, limit):
    constants = {"shape": i64([count]), "count": i64(count), "zero": i64(0), "step": i64(1)}
    constants |= {"one": f32(1), "row": f32([1]), "text": np.array(["a"], object)}
    small = constants | {"shape": i64([300]), "count": i64(300)}
    ep_cuda.InferenceSession(build(GROWING[name], {}, "y", small), runner, memory_limit=limit).run(None, {})
    model = build(GROWING[name], {}, "y", constants)
    # The first time may build kernels that the small model did not need, which takes memory of its own.
    for measure in contextlib.nullcontext(), little_host_memory(MB):
        with measure, pytest.raises(ep_cuda.OutOfMemoryError, match=r"\d,\d{3} bytes"):
            ep_cuda.InferenceSession(model, runner, memory_limit=limit).run(None, {})


def test_many_small_folds_do_not_add_up(monkeypatch):
    """Each value is small enough to fold, and all of them would take 400 MB."""
    monkeypatch.setattr("ep_cuda.executor.analysis.constant_folding.FOLDED_BYTES", 8 * MB)
    nodes = "v0 = Range(zero, count, one)  " + "  ".join(f"v{n + 1} = Add(v{n}, one)" for n in range(200))
    model = build(nodes, {}, "v200", {"zero": i64(0), "one": i64(1), "count": i64(MB // 4)})
    with little_host_memory(48 * MB):
        (result,) = ep_cuda.InferenceSession(model, "emulator", fuse=False).run(None, {})
    assert_same(result, np.arange(MB // 4) + 200)


def test_work_on_constants_that_was_not_folded_can_still_be_fused(provider, monkeypatch):
    monkeypatch.setattr("ep_cuda.executor.executor._run_on_constants", lambda *_: None)  # as without memory
    ones = np.ones(3, "f")
    constants = {"x": X, "scale": 2 * ones, "bias": ones, "mean": 0 * ones, "variance": ones}
    model = one_node("BatchNormalization", {}, constants, epsilon=0.0)
    assert_same(ep_cuda.InferenceSession(model, provider).run(None, {}), [2 * X + 1])


def test_a_sparse_tensor_obeys_the_limit():
    model = build("y = Neg(w)", {})
    parts = numpy_helper.from_array(f32([7]), "w"), numpy_helper.from_array(i64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [10**8]))
    with pytest.raises(
        ep_cuda.OutOfMemoryError, match="400,000,000 bytes are needed for the sparse tensor 'w'"
    ):
        ep_cuda.InferenceSession(model, "cpu", memory_limit=MB)


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("y = Hardmax <axis = 0> (x)", {}),
        ("y = SplitToSequence(x)", {}),
        ("y = SplitToSequence <keepdims = 0> (x)", {}),
        ('y = Resize(x, "", scales)', {"scales": f32([0.9, 1, 1])}),
        ('y = Resize <mode = "linear", antialias = 1> (x, "", "", sizes)', {"sizes": i64([2, 1, 1])}),
        ("y = DFT(x, length, axis)", {"length": i64(2**25 + 1), "axis": i64(0)}),
    ],
    ids=lambda value: value.split()[2] if isinstance(value, str) else "",
)
def test_planning_for_a_huge_size_says_what_it_would_take(nodes, constants, monkeypatch):
    monkeypatch.setattr(limits, "HOST_BYTES", 1 << 30)
    x = np.broadcast_to(f32(0), (2**30, 1, 1))
    model = build(nodes, {"x": x}, "y", constants)
    with little_host_memory():
        session = session_on(RecordingDevice(), model)
        with pytest.raises(
            ep_cuda.OutOfMemoryError, match=r"bytes are needed for .* node 'y'.*too large for the host"
        ):
            session.explain({"x": x})


def test_declared_sizes_cost_nothing_at_load():
    inputs = {"x": X, "shape": i64([1])}
    with little_host_memory():
        model = build("y = Reshape(x, shape)", inputs, shapes={"x": [2**24, 2**24]})
        assert session_on(RecordingDevice(), model).get_inputs()[0].shape == [2**24, 2**24]
        with pytest.raises(ep_cuda.Error, match="the limit is 1,048,576 elements"):
            session_on(RecordingDevice(), build("y = Reshape(x, shape)", inputs, shapes={"shape": [10**8]}))


@pytest.mark.parametrize(
    "place",
    [
        "ep_cuda.graph.load.loader.read_source",
        "ep_cuda.graph.load.convert.elements",
        "ep_cuda.executor.analysis.constant_folding.ConstantFolder.by_entry",
        "ep_cuda.graph.passes.pipeline.run_passes",
        "ep_cuda.executor.runtime.storage.upload",
    ],
)
def test_a_host_that_runs_out_while_loading(place, monkeypatch):
    def refuse(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr(place, refuse)
    with pytest.raises(ep_cuda.OutOfMemoryError, match="The host"):
        ep_cuda.InferenceSession(build("n = Neg(w)  y = Add(x, n)", {"x": X}, "y", {"w": X}), "emulator")


def test_a_container_has_only_its_share(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    whole = limits._host_memory()
    for text, expected in [("max\n", whole), ("1000000\n", 1_000_000)]:
        (tmp_path / "memory.max").write_text(text)
        assert limits._host_memory() == expected
