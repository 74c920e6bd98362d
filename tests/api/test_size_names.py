"""Exporters give one name to sizes that differ, and onnxruntime runs such files."""

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.recording import RecordingDevice
from tests.harness import assert_same, launches, session_on
from tests.models import build, f32, random
from tests.ops.kv_cache import test_group_query_attention as gqa
from tests.ops.sequence_models import by_onnxruntime

ROWS = {name: ["batch", "sequence"] for name in "ab"}


def pair(rows, columns):
    return {"a": random((2, 3)), "b": random((rows, columns), seed=1)}


@pytest.mark.parametrize("where", ["emulator", "cpu"])
def test_each_size_is_its_own_whatever_ran_before(where):
    nodes = "y = Concat<axis=1>(a, b) sa = Shape(a) sb = Shape(b) same = Equal(sa, sb)"
    model = build(nodes, pair(2, 3), "y sa sb same", shapes=ROWS)
    session = ep_cuda.InferenceSession(model, where)
    for feeds in pair(2, 5), pair(2, 3), pair(2, 0), pair(2, 5), pair(2, 3):
        assert_same(session.run(None, feeds), by_onnxruntime(model, feeds))
    assert len(session._executor.programs.declared_shapes) == 2


def test_one_name_twice_in_one_input(check):
    feeds = {"x": random((2, 3))}
    check(build("y = Transpose(x)", feeds, shapes={"x": ["n", "n"]}), feeds, [feeds["x"].T])


def test_a_size_of_one_broadcasts(check):
    feeds = pair(1, 3)
    check(build("y = Add(a, b)", feeds, shapes=ROWS), feeds, [feeds["a"] + feeds["b"]])


def test_feeds_that_agree_keep_their_launches_and_their_analysis():
    model = build("s = Add(a, b) t = Relu(s) y = Softmax(t)", pair(2, 3), shapes=ROWS)
    session = session_on(RecordingDevice(), model)
    session.run(None, pair(2, 3))
    assert len(session._executor.programs.declared_shapes) == 1
    session.run(None, pair(1, 3))
    after = session.explain(pair(2, 3)).to_dict()["launches"]
    assert [launch["kernel"] for launch in after] == launches(model, pair(2, 3))
    assert len(after) == 1


def test_sizes_of_one_name_that_can_never_agree(check):
    feeds = {"a": f32([[1, 2]]), "b": f32([[3], [4], [5]])}
    shapes = {"a": [1, "n"], "b": ["n", 1]}
    model = build("c = Concat<axis=1>(a, k) y = MatMul(c, b)", feeds, "y", {"k": f32([[6]])}, shapes=shapes)
    check(model, feeds, [f32([[41]])])


def test_a_bad_feed_gets_the_node_and_the_name(provider):
    session = ep_cuda.InferenceSession(build("y = Add(a, b)", pair(2, 3), shapes=ROWS), provider)
    with pytest.raises(
        ep_cuda.Error, match=r"node 'y'.*Size 'sequence' is 3 in input 'a' but 4 in input 'b'"
    ):
        session.run(None, pair(2, 4))
    with pytest.raises(ep_cuda.Error, match=r"'a' must have shape \['batch', 'sequence'\], but has \[6\]"):
        session.run(None, {"a": random((6,)), "b": random((1, 2, 3))})
    assert_same(session.run(None, feeds := pair(2, 3)), [feeds["a"] + feeds["b"]])


def test_a_decoder_with_one_name_for_all_lengths_still_has_one_program():
    model, device = gqa.decoder(), RecordingDevice()
    for size in (size for port in model.graph.input for size in port.type.tensor_type.shape.dim):
        if size.dim_param in ("n", "s", "t"):
            size.dim_param = "sequence"
    session = session_on(device, model)
    caches = {name: session.to_device(x) for name, x in gqa.zeros(9).items()}
    for total in range(10, 60):
        _, *presents = session.run(None, gqa.decoder_feeds(total) | caches, donate=gqa.PASTS)
        caches = dict(zip(gqa.PASTS, presents, strict=True))
    assert (presents[0].shape[2], device.calls["capture"]) == (59, 1)
    assert len(session._executor.programs.segments) <= 2


def test_only_the_interface_of_onnxruntime_takes_an_array_for_a_scalar():
    session = ep_cuda.InferenceSession(build("y = Neg(x)", {"x": f32(1)}), "cpu")
    with pytest.raises(ep_cuda.Error, match=r"must have shape \[\]"):
        session.run(None, {"x": np.ones(1, np.float32)})


def test_a_cache_keeps_growing_in_place_when_it_is_as_long_as_its_new_rows(provider):
    new = random((1, 1, 4))
    shapes = dict.fromkeys(["past", "new"], (1, "sequence", 4))
    model = build(
        "present = Concat <axis = 1> (past, new)", {"past": new, "new": new}, "present", shapes=shapes
    )
    session = ep_cuda.InferenceSession(model, provider)
    cache = session.to_device(new[:, :0])
    for length in range(1, 5):
        (cache,) = session.run(None, {"past": cache, "new": new}, donate=["past"])
        assert_same(cache.numpy(), new.repeat(length, 1))
