"""A step like an earlier one is not bound again, and any difference is still noticed."""

import weakref

import numpy as np
import pytest

import ep_cuda
from ep_cuda.core.errors import InputError
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor import calls
from tests.harness import assert_same, session_on
from tests.models import build, i64, random

CACHES = ["keys", "values"]
NODES = """negated = Neg(new) more_keys = Concat<axis=1>(keys, new) picked = Gather<axis=1>(mask, token)
           more_values = Concat<axis=1>(values, negated) reshaped = Reshape(new, target)"""
SHAPES = {"keys": [2, "n", 8], "values": [2, "n", 8], "new": [2, "s", 8], "mask": [2, "t"]}


def rows(count, seed=0):
    return random((2, count, 8), seed=seed)


def feeds_for(keys, values):
    length = keys.shape[1]
    mask = np.arange(2 * length + 2).reshape(2, -1)
    others = {"new": rows(1, length), "mask": mask, "token": i64([length]), "target": i64([4, -1])}
    return {"keys": keys, "values": values} | others


class Loop:
    def __init__(self, session, length=3):
        self.session, self.expected = session, rows(length)
        self.caches = [session.to_device(self.expected), session.to_device(-self.expected)]
        for _ in range(3):
            self.step()

    def run(self, donate=CACHES, on_device=False, **changed):
        return self.session.run(None, feeds_for(*self.caches) | changed, donate=donate, on_device=on_device)

    def step(self, **changed):
        feeds = feeds_for(*self.caches) | {name: np.asarray(fed) for name, fed in changed.items()}
        keys, picked, values, reshaped = self.run(**changed)
        self.caches, self.expected = [keys, values], np.concatenate([self.expected, feeds["new"]], 1)
        assert_same([keys.numpy(), values.numpy()], [self.expected, -self.expected])
        assert_same(
            [picked, reshaped], [feeds["mask"][:, feeds["token"]], feeds["new"].reshape(feeds["target"])]
        )


@pytest.fixture
def model(no_dry_runs):
    return build(NODES, feeds_for(rows(3), rows(3)), "more_keys picked more_values reshaped", shapes=SHAPES)


@pytest.fixture
def bound(monkeypatch):
    """An item for each call that was bound in full."""
    found, request_for = [], calls.request_for
    monkeypatch.setattr(calls, "request_for", lambda *given: found.append(None) or request_for(*given))
    return found


@pytest.fixture
def loop(provider, model, bound):
    loop = Loop(ep_cuda.InferenceSession(model, provider))
    assert len(bound) == 2  # the first step gives the caches their room
    bound.clear()
    return loop


def test_steady_steps_are_not_bound_again_and_spend_their_caches(loop, bound):
    for _ in range(3):
        old = loop.caches
        loop.step()
        for cache in old:
            with pytest.raises(InputError, match="donated"):
                cache.numpy()
    assert not bound


def test_loops_of_several_lengths_and_capacities_take_turns(loop, bound):
    loops = [loop, Loop(loop.session, 40), Loop(loop.session, 300)]
    bound.clear()
    for each in loops * 2:
        each.step()
    assert not bound


def test_full_caches_are_enlarged(loop):
    longer = Loop(loop.session, 251)
    for _ in range(5):
        longer.step()


@pytest.mark.parametrize("name", CACHES)
def test_a_stale_cache_is_refused(loop, name):
    stale = loop.caches[CACHES.index(name)]
    loop.step()
    with pytest.raises(InputError, match=f"'{name}' was donated to an earlier run"):
        loop.run(**{name: stale})
    loop.step()


def test_one_cache_fed_twice_is_refused(loop):
    with pytest.raises(InputError, match="share memory"):
        loop.run(values=loop.caches[0])
    loop.step()


def test_a_cache_of_another_device_is_refused(loop, model):
    other = session_on(RecordingDevice(), model)
    feeds = feeds_for(*(other.to_device(rows(5)) for _ in CACHES))
    _, _, foreign, _ = other.run(None, feeds, donate=CACHES)
    assert (foreign.shape, foreign._layout) == (loop.caches[1].shape, loop.caches[1]._layout)
    with pytest.raises(InputError, match="on another device"):
        loop.run(values=foreign)


def test_a_cache_of_another_length_keeps_its_own(loop):
    other = Loop(loop.session, 9)
    keys, _, values, _ = loop.run(values=other.caches[1])
    assert keys.shape == (2, 7, 8)
    assert_same(values.numpy(), -np.concatenate([other.expected, rows(1, 6)], 1))


def test_a_cache_without_room_gets_some(loop):
    loop.step(values=loop.session.to_device(-loop.expected))
    loop.step()


def test_a_cache_from_the_host_returns_there(loop):
    _, _, values, _ = loop.run(values=-loop.expected)
    assert_same(values, -np.concatenate([loop.expected, rows(1, 6)], 1))


def test_an_exported_cache_is_bound_in_full(model, bound):
    """That is where a run waits for the other library's stream."""
    loop = Loop(session_on(EmulatorDevice(), model))
    np.from_dlpack(loop.caches[1])
    bound.clear()
    loop.step()
    loop.step()
    assert len(bound) == 2


def test_a_cache_that_shares_its_rows_is_copied_before_it_is_donated(loop):
    _, _, kept, _ = loop.run(donate=[], on_device=True)
    before = kept.numpy()
    loop.step(new=rows(1, 99))
    assert_same(kept.numpy(), before)


@pytest.mark.parametrize(
    "changed",
    [
        {"new": rows(2)},
        {"mask": np.arange(60).reshape(2, 30)},
        {"token": [1]},
        {"target": i64([-1, 2])},
    ],
    ids=lambda changed: next(iter(changed)),
)
def test_other_feeds_may_change(loop, changed):
    loop.step(**changed)
    loop.step()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"new": rows(1).astype(np.float64)}, "must have dtype float32"),
        ({"new": rows(1)[0]}, "must have shape"),
        ({"mask": None}, "is missing"),
        ({"masks": 1}, "no input named 'masks'"),
        ({"donate": ["keys", ["values"]]}, "no input named"),
        ({"on_device": ["pick"]}, "no output named 'pick'"),
        ({"token": i64([99])}, "out of range"),
    ],
)
def test_a_bad_step_loses_no_cache(loop, changed, message):
    with pytest.raises(InputError, match=message):
        loop.run(**changed)
    loop.step()


def test_a_step_keeps_no_cache_alive(loop):
    storages = [weakref.ref(cache._storage) for cache in loop.caches]
    loop.caches = None
    assert [storage() for storage in storages] == [None, None]


@pytest.mark.usefixtures("no_dry_runs")
def test_a_steady_step_still_names_the_sizes_that_disagree(provider, bound):
    shapes = SHAPES | {"mask": [2, "n"]}
    model = build(NODES, feeds_for(rows(3), rows(3)), "more_keys picked more_values reshaped", shapes=shapes)
    loop = Loop(ep_cuda.InferenceSession(model, provider))
    bound.clear()
    with pytest.raises(InputError, match=r"out of range.*Size 'n' is 6 in input 'keys' but 7"):
        loop.run(token=i64([99]))
    loop.step()
    assert not bound
