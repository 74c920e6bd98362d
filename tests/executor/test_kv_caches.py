"""A donated cache grows in place, and one program serves many of its lengths."""

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.recording import RecordingDevice
from tests.harness import assert_same, session_on
from tests.models import build, i64, random

SHAPES = {"past": [2, 3, "n", 8], "new": [2, 3, "s", 8], "mask": [2, "t"]}
CONSTANTS = {
    "zero": i64(0),
    "one": i64(1),
    "two": i64(2),
    "last": i64([-1]),
    "end": i64([2**62]),
    "rows": i64([2]),
}
APPEND = "r = Neg(new) present = Concat<axis=2>(past, r) "
# The newest row of the cache, and the mask at the position that the cache's length gives.
READ = """latest = Slice(present, last, end, rows)
          s = Shape(past) n = Gather(s, two) flag = Gather<axis=1>(mask, n)
          m = Add(n, one) all = Range(zero, m, one)
          weighted = Mul(mask, all) total = Gather<axis=1>(weighted, last)"""


def rows(count, seed=0):
    return random((2, 3, count, 8), seed=seed)


def model_of(nodes, outputs="present"):
    inputs = {"past": rows(1), "new": rows(1), "mask": np.ones((2, 2), np.int64)}
    return build(nodes, inputs, outputs, CONSTANTS, shapes=SHAPES)


def feeds_for(past, new):
    total = past.shape[2] + new.shape[2]
    return {"past": past, "new": new, "mask": np.arange(2 * total).reshape(2, total)}


@pytest.mark.parametrize("mask_on_device", [False, True])
def test_a_cache_grows_in_place_through_several_capacities(provider, mask_on_device):
    session = ep_cuda.InferenceSession(model_of(APPEND + READ, "present latest flag total"), provider)
    expected, places = rows(0), set()
    past = session.to_device(expected)
    for seed, count in enumerate([1, 1, 1, 1, 1, 248, 1, 1, 1, 1, 1, 5, 5, 5, 0, 1]):
        if not count:
            past, places = session.to_device(expected), places | {None}
            continue
        feeds, length = feeds_for(past, rows(count, seed)), expected.shape[2]
        mask, expected = feeds["mask"], np.concatenate([expected, -feeds["new"]], 2)
        if mask_on_device:
            feeds["mask"] = session.to_device(mask)
        if count == 1:
            past, *others = session.run(None, feeds, donate=["past"])
            assert_same(others, [expected[:, :, -1:], mask[:, length], mask[:, -1:] * length])
        else:
            (past,) = session.run(["present"], feeds, donate=["past"])
        assert_same(past.numpy(), expected)
        places.add(past._storage)
    assert len(places - {None}) == 3


def test_a_thousand_tokens_take_few_programs_and_no_compile():
    device = RecordingDevice()
    session = session_on(device, model_of(APPEND + READ, "present latest flag total"))
    past = session.to_device(rows(0))
    for token in range(1000):
        past, *_ = session.run(None, feeds_for(past, rows(1)), donate=["past"])
        if token == 3:
            compiled = len(device.functions)
    assert (past.shape[2], len(device.functions), device.calls["capture"]) == (1000, compiled, 3)
    assert session.explain(feeds_for(past, rows(1)), donate=["past"]).to_dict()["cache_lengths"] == [2, 1023]


def test_only_the_new_rows_are_written():
    device = EmulatorDevice(profile=True)
    session = session_on(device, model_of(APPEND))
    for length in (3, 700):
        device.profiles.clear()
        session.run(None, feeds_for(session.to_device(rows(length)), rows(1)), donate=["past"])
        (launch,) = device.profiles
        assert launch.bytes_written == rows(1).nbytes


def test_explain_plans_for_a_donated_cache_from_host_arrays():
    session, feeds = session_on(RecordingDevice(), model_of(APPEND)), feeds_for(rows(40), rows(1))
    donated, kept = (session.explain(feeds, donate=names).to_dict() for names in (["past"], []))
    assert (donated["arena_bytes"], donated["cache_lengths"]) == (0, [2, 255])
    assert (kept["arena_bytes"], kept["cache_lengths"]) == (rows(41).nbytes, None)


def test_a_cache_that_is_not_donated_stays_as_it_is(provider):
    session = ep_cuda.InferenceSession(model_of(APPEND), provider)
    (past,) = session.run(None, feeds_for(session.to_device(rows(4)), rows(1)), donate=["past"])
    before = past.numpy()
    branches = [session.run(None, feeds_for(past, rows(1, seed)), on_device=True)[0] for seed in (1, 2)]
    for seed, present in zip((1, 2), branches, strict=True):
        assert_same(present.numpy(), np.concatenate([before, -rows(1, seed)], 2))
    host = rows(4)
    assert_same(session.run(None, feeds_for(host, rows(1)), donate=["past"]), [before])
    assert_same(host, rows(4))


@pytest.mark.parametrize(("op", "lengths"), [("Abs(past)", [2, 255]), ("Hardmax(past)", None)])
def test_other_outputs_may_grow_too_or_need_the_exact_length(provider, op, lengths):
    session = ep_cuda.InferenceSession(
        model_of(APPEND + f"y = CumSum(present, two) z = {op}", "present y z"), provider
    )
    expected = np.round(rows(2) * 8)
    past = session.to_device(expected)
    for seed in range(3):
        feeds = feeds_for(past, np.round(rows(1, seed) * 8))
        assert session.explain(feeds, donate=["past"]).to_dict()["cache_lengths"] == lengths
        past, y, z = session.run(None, feeds, donate=["past"])
        wanted = abs(expected) if lengths else np.eye(8, dtype=np.float32)[expected.argmax(-1)]
        expected = np.concatenate([expected, -feeds["new"]], 2)
        assert_same([past.numpy(), y, z], [expected, expected.cumsum(2), wanted])


def test_two_appends_to_one_cache_do_not_share_its_room(provider):
    session = ep_cuda.InferenceSession(
        model_of(APPEND + "other = Concat<axis=2>(past, new)", "present other"), provider
    )
    present, other = session.run(None, feeds_for(session.to_device(rows(5)), rows(2)), donate=["past"])
    assert_same([present.numpy(), other], [np.concatenate([rows(5), sign * rows(2)], 2) for sign in (-1, 1)])


def test_a_branch_may_do_the_appending(provider):
    nodes = """present = If(uses_cache) <
        then_branch = a () => (float[] longer) { longer = Concat<axis=2>(past, new) },
        else_branch = b () => (float[] first) { first = Identity(new) }>"""
    inputs = {"past": rows(1), "new": rows(1), "uses_cache": np.array(True)}
    session = ep_cuda.InferenceSession(build(nodes, inputs, "present", shapes=SHAPES), provider)
    past = session.to_device(rows(0))
    for seed in range(4):
        feeds = {"past": past, "new": rows(2, seed), "uses_cache": np.array(seed > 0)}
        report = session.explain(feeds, donate=["past"]).to_dict()
        (past,) = session.run(None, feeds, donate=["past"])
    assert (report["cache_lengths"], len(report["launches"])) == ([2, 254], 1)
    assert_same(past.numpy(), np.concatenate([rows(2, seed) for seed in range(4)], 2))


def test_a_bad_token_loses_no_cache(provider):
    nodes = APPEND + "y = Gather<axis=1>(mask, one) z = Gather(new, y)"
    session = ep_cuda.InferenceSession(model_of(nodes, "present z"), provider)
    (past,) = session.run(["present"], feeds_for(session.to_device(rows(3)), rows(1)), donate=["past"])
    with pytest.raises(ep_cuda.Error, match="out of range"):
        session.run(None, feeds_for(past, rows(1, 1)), donate=["past"])
    assert_same(past.numpy(), np.concatenate([rows(3), -rows(1)], 2))


def test_a_prompt_may_fill_an_empty_cache_exactly(provider):
    session = ep_cuda.InferenceSession(model_of(APPEND), provider)
    (present,) = session.run(None, feeds_for(session.to_device(rows(0)), rows(256)), donate=["past"])
    assert_same(present.numpy(), -rows(256))


def test_the_new_rows_may_be_fewer_than_the_symbolic_shapes_say(provider):
    nodes = """s = Shape(new) k = Gather(s, rows) back = Add(rows, rows) first = Sub(k, back)
               r = Slice(new, first, end, rows) present = Concat<axis=2>(past, r)"""
    session = ep_cuda.InferenceSession(model_of(nodes), provider)
    for count in (5, 3):
        (present,) = session.run(None, feeds_for(session.to_device(rows(3)), rows(count, 1)), donate=["past"])
        assert_same(present.numpy(), np.concatenate([rows(3), rows(count, 1)[:, :, count - 4 :]], 2))


def test_a_mask_may_fall_behind_a_second_cache(provider):
    inputs = {"past": rows(1), "other": rows(1), "new": rows(1), "mask": np.ones((2, 1), np.int64)}
    shapes = SHAPES | {"other": [2, 3, "m", 8], "mask": [2, "m"]}
    nodes = APPEND + "longer = Concat<axis=2>(other, new) y = Gather<axis=1>(mask, last)"
    session = ep_cuda.InferenceSession(
        build(nodes, inputs, "present longer y", CONSTANTS, shapes=shapes), provider
    )
    feeds = {"new": rows(1), "mask": np.ones((2, 9), np.int64)}
    caches = {"past": session.to_device(rows(3)), "other": session.to_device(rows(9))}
    caches = dict(zip(caches, session.run(None, feeds | caches, donate=caches), strict=False))
    _, longer, y = session.run(None, feeds | caches | {"mask": np.arange(18).reshape(2, 9)}, donate=caches)
    assert_same([longer.numpy(), y.ravel()], [np.concatenate([rows(9), rows(1), rows(1)], 2), i64([8, 17])])


def test_a_transposed_cache_stays_on_the_device(provider):
    session, host = ep_cuda.InferenceSession(model_of(APPEND), provider), random((2, 5, 3, 8))
    stored = session.to_device(host)
    past = ep_cuda.DeviceArray(
        stored._storage, stored._layout._replace(strides=(120, 8, 24, 1)), (2, 3, 5, 8)
    )
    (present,) = session.run(None, feeds_for(past, rows(1)), donate=["past"])
    assert_same(present.numpy(), np.concatenate([host.swapaxes(1, 2), -rows(1)], 2))
