"""Layers cost the same launches, and give the same results, however the sizes before them are spelled."""

import re
from unittest import mock

import numpy as np
import onnx
import pytest

import ep_cuda
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor.io.request import Request
from ep_cuda.executor.report.report import Report
from tests.fusion.graphs import expected, graph
from tests.harness import assert_same, session_on
from tests.models import f32, i64, random
from tests.vision import checks
from tests.vision.transformer_models import INTERPOLATING_VIT

WIDTH = 32
_LAYER = """
    @n = LayerNormalization(IN, gain, bias)
    @s = Shape(@n)  @lead = Slice(@s, {0}, {2})  @w = Slice(@s, {2}, {3})  @d = Div(@w, {2})
    @split = Concat<axis=0>(@lead, {2}, @d)
    @q0 = MatMul(@n, @wq)  @q1 = Add(@q0, bias)  @q2 = Reshape(@q1, @split)
    @q = Transpose<perm=[0,2,1,3]>(@q2)
    @k0 = MatMul(@n, @wk)  @k1 = Add(@k0, bias)  @k2 = Reshape(@k1, @split)
    @k = Transpose<perm=[0,2,3,1]>(@k2)
    @v0 = MatMul(@n, @wv)  @v1 = Add(@v0, bias)  @v2 = Reshape(@v1, @split)
    @v = Transpose<perm=[0,2,1,3]>(@v2)
    @a = MatMul(@q, @k)  @b = Mul(@a, #0.25)  @p = Softmax(@b)  @c = MatMul(@p, @v)
    @t = Transpose<perm=[0,2,1,3]>(@c)  @m = Reshape(@t, @s)  @o = MatMul(@m, @wo)  OUT = Add(@o, IN)
"""
WEIGHTS = {
    f"l{layer}w{name}": random((WIDTH, WIDTH), seed=4 * layer + n) / 8
    for layer in range(2)
    for n, name in enumerate("qkvo")
} | {"gain": random(WIDTH, seed=8), "bias": random(WIDTH, seed=9)}


def layers(source="h", result="y"):
    ends = (source, "between"), ("between", result)
    return "".join(
        _LAYER.replace("@", f"l{n}").replace("IN", a).replace("OUT", b) for n, (a, b) in enumerate(ends)
    )


def model_of(nodes, feeds, outputs="y", **options):
    shapes = {"x": ["batch", "length", WIDTH]} | options.pop("shapes", {})
    model = graph(nodes, {"x": X} | feeds, outputs, WEIGHTS, shapes=shapes, **options)
    for node in (node for outer in model.graph.node for a in outer.attribute for node in a.g.node):
        node.name = node.output[0]
    return model


def planned(model, feeds, count=8, **options):
    """The report for a run in which each number that the device finds is `count`. Nothing is compiled."""
    device = RecordingDevice()
    device.compiles_ahead = False
    programs = session_on(device, model, **options)._executor.programs
    subgraph = programs.subgraph(None, feeds := {"x": X} | feeds)
    request = Request(subgraph, [feeds[port.name] for port in subgraph.analysis.ports])
    return Report(list(programs.dry_run(request, count, 1 << 20)), device.name).to_dict()


def of_layers(report):
    """The launches behind the layers, but for the dense copy of an input that is a view with gaps."""
    found = (x for x in report["launches"] if any(re.match(r"l\d", name) for name in x["nodes"]))
    return [launch["kernel"].partition("<")[0] for launch in found if not launch["only_moves"]]


X, YES = random((2, 9, WIDTH)), np.array(True)
MASK = np.array([1, 0, 1, 1, 0, 1, 1, 1, 1], bool)
_LEAD = "s = Shape(x)  b = Slice(s, {0}, {1})  n = Slice(s, {1}, {2})"
_SHORTER = "e () => (float[?,?,?] cut) { cut = Slice(x, {1}, {99}, {1}) }"
SPELLINGS = {
    "a float Pow": (
        _LEAD
        + """ f = Cast<to=1>(n)  r = Pow(f, #0.5)  side = Cast<to=7>(r)
        square = Concat<axis=0>(b, side, side, {-1})  image = Reshape(x, square)
        area = Mul(side, side)  flat = Concat<axis=0>(b, area, {-1})  h = Reshape(image, flat)""",
        {},
    ),
    "a fed target": ("h = Reshape(x, target)", {"target": i64([1, -1, WIDTH])}),
    "a partly fed target": ("t = Concat<axis=0>({-1}, n, {32})  h = Reshape(x, t)", {"n": i64([18])}),
    "Compress": ("h = Compress<axis=1>(x, mask)", {"mask": MASK}),
    "NonZero": ("at = NonZero(mask)  row = Squeeze(at, {0})  h = Gather<axis=1>(x, row)", {"mask": MASK}),
    "Unique": ("row = Unique(ids)  h = Gather<axis=1>(x, row)", {"ids": i64([1, 8, 2, 1, 3, 4, 5, 6, 7])}),
    "NonMaxSuppression": (
        "kept = NonMaxSuppression(boxes, scores, {9}, #0.5)  column = Slice(kept, {2}, {3}, {1})"
        "row = Squeeze(column, {1})  h = Gather<axis=1>(x, row)",
        {"boxes": f32([[[n, 0, n + 1, 1] for n in range(9)]]), "scores": random((1, 1, 9))},
    ),
    "TopK": ("h, where = TopK<axis=1>(x, k)", {"k": i64([8])}),
    "Slice": ("h = Slice(x, {0}, end, {1})", {"end": i64([-1])}),
    "Pad": ("h = Pad(x, pads)", {"pads": i64([0, 1, 0, 0, 2, 0])}),
    "Tile": ("h = Tile(x, repeats)", {"repeats": i64([1, 2, 1])}),
    "Expand": ("h = Expand(x, target)", {"target": i64([2, 1, 1])}),
    "Range": (
        "r = Range(#0, end, #1)  row = Cast<to=7>(r)  h = Gather<axis=1>(x, row)",
        {"end": f32(8)},
    ),
    "Resize": ("h = Resize(x, , scales)", {"scales": f32([1, 2, 1])}),
    "a Squeeze without axes": ("u = Unsqueeze(x, {0})  h = Squeeze(u)", {}),
    "fed axes": ("u = Unsqueeze(x, axes)  h = ReduceSum<keepdims=0>(u, axes)", {"axes": i64([1])}),
    "If": (
        f"h = If<then_branch = t () => (float[?,?,?] all) {{ all = Neg(x) }}, else_branch = {_SHORTER}>(c)",
        {"c": np.array(False)},
    ),
    "a Loop that appends": (
        """h = Loop<body = g (int64 i, bool go, float[?,?,?] a) => (bool on, float[?,?,?] longer) {
            on = Identity(go)  longer = Concat<axis=1>(a, x) }>(trips, , x)""",
        {"trips": i64(1)},
    ),
    "scan outputs": (
        """h = Loop<body = g (int64 i, bool go) => (bool on, float[?,?] row) {
            on = Identity(go)  row = Gather(x, i) }>(trips, always)""",
        {"trips": i64(2), "always": YES},
    ),
    "a sequence": (
        "parts = SplitToSequence<axis=1>(x, {1, 8})  at = Squeeze({1})  h = SequenceAt(parts, at)",
        {},
    ),
    "the CPU provider": (
        "text = Cast<to=8>(ids)  same = Identity(text)  row = Cast<to=7>(same)  h = Gather<axis=1>(x, row)",
        {"ids": i64([1, 8, 2, 1, 3, 4, 5, 6])},
    ),
}
_CARRIED = "g (int64 i, bool go, float[?,?,?] a) => (bool on, float[?,?,?] z) { on = Identity(go)"
_IF = f"y = If<then_branch = t () => (float[?,?,?] z) {{ {layers('h', 'z')} }}, else_branch = {_SHORTER}>(c)"
_LOOP = f"y = Loop<body = {_CARRIED} {layers('a', 'z')} }}>(trips, , h)"
_TARGET = {"target": i64([1, -1, WIDTH])}
PLACES = {
    "If": ("h = Neg(x)" + _IF, {"c": YES}),
    "Loop": ("h = Neg(x)" + _LOOP, {"trips": i64(2)}),
    "a Loop whose value grows": (
        f"y = Loop<body = {_CARRIED} {layers('a', 'r')} z = Concat<axis=1>(r, x) }}>(trips, , x)",
        {"trips": i64(2)},
    ),
    "a Loop behind a fed target": ("h = Reshape(x, target)" + _LOOP, {"trips": i64(2)} | _TARGET),
    "an If behind a fed target": ("h = Reshape(x, target)" + _IF, {"c": YES} | _TARGET),
    "an If behind a Resize and a Neg": (
        "r = Resize(x, , scales)  h = Neg(r)" + _IF,
        {"c": YES, "scales": f32([1, 2, 1])},
    ),
    "Scan": (
        f"""u = Unsqueeze(x, {{0}})  both = Concat<axis=0>(u, u)
        y = Scan<num_scan_inputs=1, body = g (float[?,?,?] a) => (float[?,?,?] z) {{
            {layers("a", "z")} }}>(both)""",
        {},
    ),
}
CASES = {f"behind {name}": (nodes + layers(), feeds) for name, (nodes, feeds) in SPELLINGS.items()}
CASES |= {f"in {name}": case for name, case in PLACES.items()}
QUICK = ("behind a float Pow", "behind Compress", "in a Loop whose value grows")


@pytest.mark.filterwarnings("ignore::ep_cuda.FallbackWarning")
@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", CASES)
def test_layers_take_the_launches_that_they_take_alone(name, precision):
    alone = of_layers(planned(model_of(layers("x"), {}), {}, precision=precision))
    nodes, feeds = CASES[name]
    report = planned(model_of(nodes, feeds), feeds, precision=precision)
    is_unrolled = name.startswith(("in Scan", "in Loop", "in a Loop")) and not report["conditionals"]
    visits = 2 if is_unrolled else 1
    assert len(of_layers(report)) == visits * len(alone)
    assert len(alone) == 8 and report["refused_fusions"] == []


def agrees(session, model, feeds):
    """With onnxruntime, in a first run and in a replay. Returns the broken assumptions."""
    feeds = {"x": X} | feeds
    for _ in range(2):
        assert_same(session.run(None, feeds), expected(model, feeds), 1e-4, 1e-4)
    return [x for x in session.explain(feeds).to_dict()["refused_fusions"] if x["fusion"] == "all"]


def opened(model, provider):
    """It compiles only what it runs."""
    with mock.patch("ep_cuda.executor.executor.expected_kernels", return_value=[]):
        return ep_cuda.InferenceSession(model, provider, precision="fp32")


@pytest.mark.filterwarnings("ignore::ep_cuda.FallbackWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.full) for n in CASES]
)
def test_layers_give_onnxruntimes_results(name, provider):
    nodes, feeds = CASES[name]
    model = model_of(nodes, feeds)
    assert agrees(opened(model, provider), model, feeds) == []


def test_a_count_may_be_anything_and_each_has_its_program(provider):
    """The Reshape copies a size of 0, so an empty selection may leave the rest unfused."""
    model = model_of(
        """a = Neg(x)  b = Abs(a)  h = Compress<axis=1>(b, mask)  s = Shape<start=1, end=2>(h)
        t = Concat<axis=0>({2}, s, {2, 16})  r = Reshape(h, t)  n = Neg(r)  y = Relu(n)
        c = Mul(a, b)  m = ReduceSum<keepdims=0>(h, {1})  u = Unsqueeze(m, {1})  z = Add(c, u)""",
        {"mask": MASK},
        "y z",
    )
    session = opened(model, provider)
    for count in (3, 0, 1, 9, 0, 3):
        assert agrees(session, model, {"mask": np.arange(9) < count}) == []


def test_a_guard_that_fails_after_a_wait_leaves_the_rest_unfused_and_says_so(provider):
    """The unfused tasks need `a`, which the fused ones never store, so `x` must outlast the wait."""
    model = model_of(
        """a = Neg(x)  at = NonZero(mask)  n = Shape<start=1>(at)  t = Concat<axis=0>(n, {-1})
        r = Reshape(w, t)  m = ReduceMax(r)  b = Mul(a, m)  sums = ReduceSum(r, {1})  y = Relu(b)""",
        feeds := {"mask": MASK, "w": random((3, 4))},
        "y sums",
    )
    session = opened(model, provider)
    assert agrees(session, model, feeds | {"mask": np.arange(9) < 2}) == []
    (broken,) = agrees(session, model, feeds | {"mask": np.arange(9) < 0})
    assert (broken["node"], broken["op_type"]) == ("r", "Reshape")
    assert (
        broken["reason"] == "it assumes at.shape[1] != 0, but at.shape[1] is 0, so what follows runs unfused"
    )
    assert agrees(session, model, feeds | {"mask": np.arange(9) < 1}) == []
    with pytest.raises(ep_cuda.Error, match=r"node 'r' \(Reshape\): shape \(3, 4\) cannot be reshaped"):
        session.run(None, {"x": X} | feeds | {"mask": np.arange(9) < 5})


def test_a_declared_shape_is_only_an_assumption(provider):
    """The Expand would change nothing if the declaration held, so the fused tasks lack it."""
    model = model_of(
        "h = Reshape(x, target)  s = Shape<end=1>(h)  e = Expand(one, s)  n = Neg(e)  y = Abs(n)  z = Neg(h)",
        feeds := {"target": i64([1, 18, WIDTH]), "one": f32([3])},
        "y z",
    )
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", 1, [1, None, WIDTH]))
    session, bare = opened(model, provider), onnx.ModelProto.FromString(model.SerializeToString())
    del bare.graph.value_info[:]
    assert agrees(session, bare, feeds) == []
    (broken,) = agrees(session, bare, feeds | {"target": i64([3, 6, WIDTH])})
    assert "that 'h' has shape [1, h.shape[1], 32], but that is [3, 6, 32]" in broken["reason"]


def test_each_iteration_binds_its_own_sizes(provider):
    """Two equal Expands share a lowering within an iteration. In the last one the Reshape copies a 0."""
    body = """g (int64 i, bool go, float[?] a) => (bool on, float[?] z) { on = Identity(go)
        k = Unsqueeze(i, {0})  left = Sub({2}, k)  cut = Slice(w, {0}, left)  n = Shape(cut)
        e = Expand(p, n)  f = Expand(q, n)  t = Concat<axis=0>(n, {-1})  r = Reshape(w, t)
        first = ReduceMax<keepdims=0>(r, {1})  z = Concat<axis=0>(a, e, f, first) }"""
    feeds = {"w": random(4), "p": f32([1]), "q": f32([2])}
    model = model_of(f"three = Squeeze({{3}})  y = Loop<body = {body}>(three, , w)", feeds)
    assert [broken["node"] for broken in agrees(opened(model, provider), model, feeds)] == ["r"]


def test_a_carried_value_may_change_its_rank(provider):
    body = """g (int64 i, bool go, float[] a) => (bool on, float[] z) {
        on = Identity(go)  n = Neg(a)  z = Unsqueeze(n, {0}) }"""
    model = model_of(f"l = Loop<body = {body}>(trips, , x)  y = Neg(l)", feeds := {"trips": i64(2)})
    session = opened(model, provider)
    for trips in (2, 0):
        (y,) = session.run(None, {"x": X, "trips": i64(trips)})
        assert_same(y, -X.reshape((1,) * trips + X.shape))
    assert planned(model, feeds)["refused_fusions"] == []


def test_a_size_from_a_pow_of_constants_is_known_at_load():
    nodes = """r = Pow(#1024, #0.5)  w = Cast<to=7>(r)  u = Unsqueeze(w, {0})
        t = Concat<axis=0>({0, 0}, u)  h = Reshape(x, t)"""
    analysis = (
        session_on(RecordingDevice(), model_of(nodes + " y = Identity(h)", {}))
        ._executor.programs.subgraph(None, {})
        .analysis
    )
    assert not any(task.binds for task in analysis.unfused_tasks)
    assert analysis.facts[analysis.model.returned[0]].shape[2] == WIDTH


def test_both_exporters_give_an_interpolating_vit_nearly_the_same_launches():
    counts = [
        len(checks.planned(INTERPOLATING_VIT.model(exporter, True), INTERPOLATING_VIT.feeds(2)))
        for exporter in ("torchscript", "dynamo")
    ]
    assert max(counts) <= 1.1 * min(counts)
