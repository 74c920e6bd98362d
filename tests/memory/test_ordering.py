"""Independent launches get no edge, dependent ones do, and a missing edge is caught."""

import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ep_cuda
from bench.models import resnet
from ep_cuda.core.dtypes import FLOAT32, INT32
from ep_cuda.core.footprint import footprint
from ep_cuda.core.tensor import Buffer, Tensor
from ep_cuda.device.emulator import EmulatorDevice, FaultKind, KernelFault
from ep_cuda.device.kernel import Kernel, Source
from ep_cuda.device.launch import Launch, read, write
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor.program.segments import Segment
from ep_cuda.memory import ordering
from ep_cuda.memory.ordering import Ordering
from ep_cuda.memory.overlap import Overlap
from ep_cuda.memory.places import Slot
from tests.generated.addresses import UnsoundPlanError
from tests.generated.verifier import Verifier
from tests.harness import assert_same, session_on
from tests.models import build, random


def planned(model, feeds, **options):
    """The report, from a plan that the verifier accepts if it is small."""
    device = RecordingDevice()
    device.compiles_ahead = False
    with Verifier().watching() as verifier:
        report = session_on(device, model, **options).explain(feeds)
    if (facts := report.to_dict())["arena_bytes"] < 1 << 20:
        verifier.verify(report._segments)
    return facts


def waits(facts):
    """By the last node of each launch."""
    names = [launch["nodes"][-1] for launch in facts["launches"]]
    return {
        name: {names[n] for n in launch["after"]}
        for name, launch in zip(names, facts["launches"], strict=True)
    }


TOWERS = """a = MatMul(x, u)  b = MatMul(a, u)  c = MatMul(b, u)
            d = Softmax(x)    e = MatMul(d, v)  f = MatMul(e, v)  y = Max(c, f)"""
SIDE_BY_SIDE = {"a": set(), "b": {"a"}, "c": {"b"}, "d": set(), "e": {"d"}, "f": {"e"}, "y": {"c", "f"}}


def towers(rows, **options):
    feeds = {"x": np.zeros((rows, 64), np.float32)}
    model = build(TOWERS, feeds, "y", {"u": random((64, 64)), "v": random((64, 64), seed=1)})
    return planned(model, feeds, fuse=False, **options)


def test_small_branches_keep_off_each_others_bytes():
    facts = towers(4)
    assert waits(facts) == SIDE_BY_SIDE
    assert "read meanwhile by node 'a'" in {r["node"]: r["reason"] for r in facts["refused_inplace"]}["d"]


@pytest.mark.parametrize(("rows", "options"), [(2**17, {}), (4, {"memory_limit": 2**30})])
def test_large_ones_and_those_under_a_limit_spend_no_memory_on_it(rows, options):
    facts = towers(rows, **options)
    assert facts["arena_bytes"] == facts["live_bytes"] == 3 * rows * 64 * 4
    assert waits(facts)["d"] == {"a"} and "d" in [record["node"] for record in facts["inplace"]]


def test_a_resnets_shortcut_convolutions_run_beside_its_blocks():
    facts = planned(resnet.resnet(resnet.TINY), resnet.resnet_feeds(resnet.TINY, 1))
    after = [launch["after"] for launch in facts["launches"]]
    joins = [awaited for awaited in after if len(awaited) > 1]
    assert len(joins) == len(resnet.TINY.blocks)
    for second_convolution, shortcut in joins:
        (first_convolution,) = after[second_convolution]
        while shortcut > second_convolution:  # it may begin with a copy
            (shortcut,) = after[shortcut]
        assert [shortcut] == after[first_convolution]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_parts_of_a_concat_are_written_side_by_side(check, axis):
    feeds = {name: random((2, 3, 8), seed=seed) for seed, name in enumerate("pqr")}
    model = build(
        f"a = Add(p, q)  b = Round(r)  y = Concat <axis = {axis}> (a, b)  z = ReduceMin(y)", feeds, "y z"
    )
    with mock.patch("ep_cuda.executor.compile.assemble.mergeable_runs", lambda *_: ()):
        assert waits(planned(model, feeds)) == {"a": set(), "b": set(), "z": {"a", "b"}}
        y = np.concatenate([feeds["p"] + feeds["q"], feeds["r"].round()], axis)
        check(model, feeds, [y, y.min(keepdims=True)])


def test_a_segments_first_launches_wait_for_the_last_of_the_one_before():
    feeds = {"x": random((4, 8)), "z": random((4, 8))}
    nodes = "a = Softmax(x)  b = Softmax(z)  c = ai.onnx.ml.Binarizer(a)  d = Softmax(c)  y = Add(b, d)"
    model = build(nodes, feeds)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    with pytest.warns(ep_cuda.FallbackWarning):
        facts = planned(model, feeds, fuse=False)
    assert [launch["after"] for launch in facts["launches"]] == [[], [], [0, 1], [2]]


DEEP = {name: (random((1, 16384), "int8", seed) // 64).astype("float32") for seed, name in enumerate("xz")}
NARROW = (random((16384, 4), "int8") // 64).astype("float32")


def split_k_gemms():
    return build("a = MatMul(x, w)  b = MatMul(z, w)  y = Sum(a, b)", DEEP, "a b y", {"w": NARROW})


def counters(segment):
    return [b for launch in segment.launches for b in launch.buffers if b.name == "arrivals of parts"]


def test_split_k_gemms_that_overlap_have_their_own_counters(provider):
    session = ep_cuda.InferenceSession(split_k_gemms(), provider)
    (segment,) = session.explain(DEEP)._segments
    assert (len(set(counters(segment))), segment.after[:2]) == (2, [(), ()])
    a, b = (DEEP[name] @ NARROW for name in "xz")
    for _ in range(3):
        assert_same(session.run(None, DEEP), [a, b, a + b])


def test_those_that_share_their_counters_take_turns(monkeypatch):
    monkeypatch.setattr(Overlap, "separate_counters", lambda overlap: None)
    assert waits(planned(split_k_gemms(), DEEP))["b"] == {"a"}


def with_edges(after):
    return mock.patch.object(Segment, "after", after)


def test_a_shared_counter_is_caught(monkeypatch):
    monkeypatch.setattr(Overlap, "separate_counters", lambda overlap: None)
    with with_edges([(), (), (0, 1)]):
        with pytest.raises(UnsoundPlanError, match="race on 'arrivals of parts'"):
            planned(split_k_gemms(), DEEP)
        session = session_on(EmulatorDevice(check=True), split_k_gemms())
        with pytest.raises(KernelFault, match="writes arrivals of parts without waiting") as caught:
            for _ in range(2):
                session.run(None, DEEP)
    assert caught.value.kind is FaultKind.GLOBAL_RACE


X = random((3, 8))
# In place, the second launch overwrites what the first reads.
HAND_OVER = build("m = ReduceMax(x)  y = Round(x)", {"x": X}, "m y")


def maxima(seed):
    session = session_on(EmulatorDevice(seed=seed), HAND_OVER)
    return [session.run(None, {"x": X})[0].item() for _ in range(8)]


def test_a_dropped_edge_is_caught_by_the_checks_and_shows_without_them():
    assert waits(planned(HAND_OVER, {"x": X})) == {"m": set(), "y": {"m"}}
    assert set(maxima(0)) == {X.max()}
    with with_edges([(), ()]):
        with pytest.raises(UnsoundPlanError, match="race on 'x' and 'y'"):
            planned(HAND_OVER, {"x": X})
        assert set(maxima(0)) == {X.max(), X.max().round()}
        assert maxima(0) == maxima(0) != maxima(1)
        session = session_on(EmulatorDevice(check=True), HAND_OVER)
        with pytest.raises(
            KernelFault, match=r"global-race in map_flat.*writes y without waiting for node 1"
        ):
            for _ in range(2):
                session.run(None, {"x": X})


def test_an_edge_that_others_imply_is_caught():
    model = build("a = Softmax(x)  b = Softmax(a)  y = Add(a, b)", {"x": X})
    with with_edges([(), (0,), (0, 1)]), pytest.raises(UnsoundPlanError, match="redundant"):
        planned(model, {"x": X}, fuse=False)


SIZES = 2, 3, 4


@st.composite
def views(draw, buffers):
    tensor = Tensor(draw(st.sampled_from(buffers)), INT32, SIZES, (12, 4, 1))
    for axis, size in enumerate(SIZES):
        if draw(st.booleans()):
            start, step = draw(st.integers(0, size - 1)), draw(st.sampled_from([1, 2, -1]))
            most = len(range(start, size if step > 0 else -1, step))
            tensor = tensor.sliced(axis, start, draw(st.integers(1, most)), step)
    return tensor.permuted(draw(st.permutations(range(3))))


def elements(tensor, writes):
    found = {tensor.offset + np.dot(index, tensor.strides) for index in np.ndindex(tensor.shape)}
    return found if writes else set(range(min(found), max(found) + 1))


BUFFERS = [Buffer(name, 96) for name in "abcd"]
OFFSETS = dict(zip(BUFFERS, (0, 0, 48, 144), strict=True))


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(st.tuples(views(BUFFERS), st.booleans()), max_size=2), max_size=12), st.booleans())
def test_any_two_launches_that_conflict_are_ordered(uses, as_if_long):
    launches = [
        Launch(
            Kernel(Source("", ""), ""),
            (1, 1, 1),
            (1, 1, 1),
            tuple((write if writes else read)(x) for x, writes in each),
        )
        for each in uses
    ]
    with mock.patch.multiple(ordering, _SPAN=5 if as_if_long else 99, _MOST_PARTS=2 if as_if_long else 99):
        after = Ordering(launches, {buffer: (Slot.ARENA, at) for buffer, at in OFFSETS.items()}).after
    before = []
    for awaited in after:
        indirect = set().union(*(before[earlier] for earlier in awaited))
        assert indirect.isdisjoint(awaited)
        before.append(indirect.union(awaited))
    for (early, first), (late, second) in itertools.combinations(enumerate(uses), 2):
        for (a, writes_a), (b, writes_b) in itertools.product(first, second):
            here, there = (
                {OFFSETS[x.buffer] + 4 * n for n in elements(x, w)} for x, w in ((a, writes_a), (b, writes_b))
            )
            assert early in before[late] or not ((writes_a or writes_b) and here & there)


def test_columns_of_one_matrix_meet_only_where_they_share_elements():
    matrix = Tensor.allocate("m", FLOAT32, (5, 6))
    spans = list(itertools.combinations(range(7), 2))
    spans.remove((0, 6))
    for (a, b), (c, d) in itertools.product(spans, repeat=2):
        one, other = (
            footprint(matrix.sliced(1, start, stop - start), True) for start, stop in ((a, b), (c, d))
        )
        assert one.meets(other) == (max(a, c) < min(b, d))
