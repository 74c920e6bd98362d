"""A donated KV cache has room for one append in each run, however many the graph has."""

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor.analysis import kv_caches
from tests.generated.addresses import UnsoundPlanError
from tests.generated.sabotage import replaced
from tests.generated.verifier import Verifier
from tests.harness import assert_same, session_on
from tests.models import build, f32
from tests.ops.contrib.test_contrib_attention import CLOSE
from tests.ops.kv_cache.test_group_query_attention import operands
from tests.ops.sequence_models import by_onnxruntime


def either(result, condition, first, second):
    """Each branch is its nodes and the name of its output."""
    bodies = [
        f"{side}_branch = g () => (float[] {output}) {{ {nodes} }}"
        for side, (nodes, output) in (("then", first), ("else", second))
    ]
    return f"{result} = If({condition}) <{', '.join(bodies)}> "


A, B = "pa = Concat<axis=0>(past, a) ", "pb = Concat<axis=0>(past, b) "
PRODUCED = "m = Abs(a) pa = Concat<axis=0>(past, m) n = Abs(b) pb = Concat<axis=0>(past, n) "
PICK = ("u = Identity(pa)", "u"), ("v = Identity(pb)", "v")
GRAPHS = {
    "both before the If": A + B + either("present", "c", *PICK),
    "rows that their producers write": PRODUCED + either("present", "c", *PICK),
    "a condition from data": PRODUCED + "n2 = Not(c) d = Not(n2) " + either("present", "d", *PICK),
    "one in a branch": A + either("present", "c", PICK[0], (B, "pb")),
    "both in one branch": either(
        "present", "yes", (A + B + either("inner", "c", *PICK), "inner"), ("w = Identity(past)", "w")
    ),
    "one in each branch": either("present", "c", (A, "pa"), (B, "pb")),
}


def feeds_for(condition):
    return {
        "past": f32([1, 2]),
        "a": f32([10]),
        "b": f32([20]),
        "c": np.array(condition),
        "yes": np.array(True),
    }


def model_of(graph):
    """Where `pa` is in scope at the end, it is read again, and must still hold its own rows."""
    is_outer = GRAPHS[graph].index("pa =") < GRAPHS[graph].index("If")
    nodes = GRAPHS[graph] + f"both = Add(present, {'pa' if is_outer else 'present'})"
    return build(nodes, feeds_for(True), "present both", shapes={"past": ["n"]}), is_outer


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("graph", GRAPHS)
def test_each_append_keeps_its_rows(provider, graph, fuse):
    model, is_outer = model_of(graph)
    session, expected = ep_cuda.InferenceSession(model, provider, fuse=fuse), [1, 2]
    past = session.to_device(f32(expected))
    for condition in (True, False, False, True, True):
        past, both = session.run(None, feeds_for(condition) | {"past": past}, donate=["past"])
        first, expected = f32([*expected, 10]), [*expected, 10 if condition else 20]
        assert_same(
            [past.numpy(), both], [f32(expected), f32(expected) + (first if is_outer else f32(expected))]
        )


@pytest.mark.parametrize("condition", [True, False])
def test_appends_in_opposite_branches_both_grow_in_place(condition):
    model = build(GRAPHS["one in each branch"], feeds_for(True), "present", shapes={"past": ["n"]})
    report = session_on(RecordingDevice(), model).explain(feeds_for(condition), donate=["past"]).to_dict()
    assert (report["arena_bytes"], report["cache_lengths"]) == (0, [2, 255])


def verify(model, feeds, donate):
    with Verifier().watching() as verifier:
        verifier.verify(ep_cuda.InferenceSession(model, "emulator").explain(feeds, donate=donate)._segments)


@pytest.mark.parametrize("graph", [name for name in GRAPHS if name != "one in each branch"])
def test_the_verifier_rejects_two_appends_in_one_place(graph):
    def verify_both_branches():
        for condition in (True, False):
            verify(model_of(graph)[0], feeds_for(condition), ["past"])

    verify_both_branches()
    with (
        replaced(kv_caches._are_exclusive, lambda *_: True),
        pytest.raises(UnsoundPlanError, match="wrote over it"),
    ):
        verify_both_branches()


def test_a_buffer_that_is_read_under_another_name_is_not_filled_in_place(provider):
    feeds = operands([7, 3], 1, 9, rotated=0)
    constants = {"total": feeds.pop("total")}
    nodes = """same = Identity(past_key)
        y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
            (q, k, v, same, past_value, last, total)
        change = Sub(keys, same)"""
    model = build(nodes, feeds, "keys change", constants, opset=21)
    session = ep_cuda.InferenceSession(model, provider)
    keys, change = session.run(
        None,
        feeds | {"past_key": session.to_device(feeds["past_key"])},
        donate=["past_key"],
        on_device=["keys"],
    )
    expected = by_onnxruntime(model, feeds)
    assert expected[1].any()
    assert_same([keys.numpy(), change], expected, **CLOSE)
    verify(model, feeds, ["past_key"])
