"""Memory levels off, and a shortage of it evicts what can be made again."""

import gc

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor.program import resume
from ep_cuda.executor.program.segments import Segment
from tests.harness import assert_same, session_on
from tests.mocks.mock_cupy import OUT_OF_MEMORY
from tests.models import build, i64
from tests.serving.subjects import (
    TABLE,
    assert_looks_up,
    lookup,
    lookup_case,
    open_lookup,
    two_segments,
    two_segments_case,
)

LARGE = 4000  # rows, whose feeds and arena take 160 and 128 kB


def test_evicted_programs_take_their_graphs_and_constants_along(
    cuda, no_collector, fixed_counts, monkeypatch
):
    monkeypatch.setattr(resume, "CACHE_BUDGET", 400)
    session, levels = ep_cuda.InferenceSession(two_segments()), []
    for count in range(60, 1, -1):
        feeds, expected = two_segments_case(count)
        for _ in range(2):
            assert_same(session.run(None, feeds), [expected])
        levels.append(cuda.held())
    assert levels[20] == levels[40] == levels[-1]
    assert 5 < levels[-1]["executable"] < 15


def test_evicted_programs_leave_nothing_on_the_host(cuda, fixed_counts, monkeypatch):
    monkeypatch.setattr(resume, "CACHE_BUDGET", 400)
    session, alive = ep_cuda.InferenceSession(two_segments()), []
    for counts in (range(90, 60, -1), range(60, 30, -1), range(30, 1, -1)):
        for count in counts:
            session.run(None, two_segments_case(count)[0])
        gc.collect()
        alive.append(sum(type(thing) is Segment for thing in gc.get_objects()))
    assert 0 < alive[0] == alive[1] == alive[2] < 15


@pytest.mark.parametrize("shortage", ["memory_limit", "device"])
@pytest.mark.parametrize("need", ["to_device", "on_device"])
def test_the_arena_of_an_earlier_run_makes_room(cuda, shortage, need):
    session = open_lookup(memory_limit=330_000 if shortage == "memory_limit" else None)
    cuda.capacity = 330_000
    assert_looks_up(session, LARGE)
    feeds, expected = lookup_case(LARGE // 2)
    if need == "to_device":
        assert_same(session.to_device(expected).numpy(), expected)
    else:
        assert_same(session.run(None, feeds, on_device=True)[0].numpy(), expected)
    assert_looks_up(session, LARGE)


def test_in_mid_run_other_programs_make_room_and_the_runs_values_stay(cuda, fixed_counts):
    session = ep_cuda.InferenceSession(two_segments(), memory_limit=50_000)
    for seed, count in enumerate(range(1000, 980, -1)):  # each has a constant of 4 kB
        feeds, expected = two_segments_case(count, seed)
        assert_same(session.run(None, feeds), [expected])
        assert cuda.bytes_in_use() <= 50_000


def test_idle_sessions_and_garbage_make_room_on_a_full_device(cuda, no_collector):
    first, second = open_lookup(), open_lookup()
    cuda.capacity = 330_000
    for session in (first, second, first):
        assert_looks_up(session, LARGE)
    garbage = [second.to_device(np.zeros(200_000, np.uint8))]
    garbage.append(garbage)
    del garbage
    assert_looks_up(first, LARGE)


def test_a_sessions_own_limit_leaves_the_others_alone(cuda):
    other, session = open_lookup(), open_lookup(memory_limit=10_000)
    for seed in range(2):
        assert_looks_up(other, seed=seed)
    with pytest.raises(ep_cuda.OutOfMemoryError, match="memory_limit=10,000"):
        assert_looks_up(session, LARGE)
    assert cuda.held()["executable"] == 1


def test_what_cannot_fit_is_tried_twice_and_then_reported(cuda):
    session, calls = open_lookup(), []
    cuda.capacity, cuda.before_call = 100_000, calls.append
    with pytest.raises(ep_cuda.OutOfMemoryError, match=r"allocate 160,\d+ bytes.*smaller inputs"):
        assert_looks_up(session, LARGE)
    assert calls.count("malloc") == 2
    assert_looks_up(session)


def test_a_run_that_may_have_overwritten_a_donated_feed_is_not_started_over(cuda):
    session = ep_cuda.InferenceSession(build("y = Add(x, x)", {"x": TABLE}))
    x = session.to_device(TABLE)
    cuda.failures["streamSynchronize"] = OUT_OF_MEMORY
    with pytest.raises(ep_cuda.OutOfMemoryError):
        session.run(None, {"x": x}, donate=["x"], on_device=True)
    with pytest.raises(ep_cuda.Error, match="donated"):
        x.numpy()


def test_the_hosts_shortage_is_our_error():
    session = open_lookup("emulator")

    def watcher(*_):
        np.empty(2**62, np.uint8)

    with pytest.raises(ep_cuda.OutOfMemoryError, match="host is out of memory"):
        session._executor.run(None, lookup_case()[0], watcher=watcher)
    assert_looks_up(session)


def test_results_that_the_host_has_computed_count_towards_the_cache(monkeypatch):
    monkeypatch.setattr(resume, "CACHE_BUDGET", 400)
    model = build("y = Range(zero, n, one)", {"n": i64(1)}, "y", {"zero": i64(0), "one": i64(1)})
    session = ep_cuda.InferenceSession(model, "emulator")
    for count in range(100_000, 100_012):
        assert_same(session.run(None, {"n": i64(count)}), [np.arange(count)])
    assert len(session._executor.programs.segments) <= 5


def test_a_replay_on_the_recording_device_takes_no_other_shapes_feed_for_an_error():
    session = session_on(RecordingDevice(), lookup())
    for rows in (LARGE, 3, 3, LARGE, 3):
        assert session.run(None, lookup_case(rows)[0])[0].shape == (rows, 8)
