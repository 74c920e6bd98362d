"""Threads share sessions, and sessions share a device."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ep_cuda
from ep_cuda.core.errors import VoidCaptureError
from tests.harness import assert_same
from tests.mock_cupy import CAPTURE_UNSUPPORTED, GLOBAL, RUNTIME
from tests.models import random
from tests.serving.subjects import assert_looks_up, lookup, lookup_case, open_lookup

THREADS = 16


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def in_threads(work, count=THREADS):
    start = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda number: (start.wait(), work(number)), range(count)))


def mixed_runs(sessions, tables, thread, steps=12):
    """Shapes that recur and grow, arrays on the device, reports, and feeds that are refused."""
    for step in range(steps):
        which, rows = (thread + step) % len(sessions), (1, 2, 7, 40, 3 + 20 * step)[(thread * step) % 5]
        session = sessions[which]
        feeds, expected = lookup_case(rows, 100 * thread + step, tables[which])
        if step % 6 == 3:
            x = sessions[0].to_device(feeds["x"])
            (y,) = session.run(None, feeds | {"x": x}, donate=["x"], on_device=True)
            assert_same(y.numpy(), expected)
        elif step % 6 == 5:
            assert session.explain(feeds).to_dict()["launches"]
            with pytest.raises(ep_cuda.Error, match="Gather"):
                session.run(None, feeds | {"i": feeds["i"] + 5})
        else:
            assert_same(session.run(None, feeds), [expected])


def share(provider, count):
    tables = [random((5, 8), seed=seed) * 9 for seed in range(count)]
    sessions = [ep_cuda.InferenceSession(lookup(table), provider) for table in tables]
    in_threads(lambda thread: mixed_runs(sessions, tables, thread))


@pytest.mark.parametrize("sessions", [1, 4])
def test_sixteen_threads_with_mixed_shapes(provider, sessions):
    share(provider, sessions)


@pytest.mark.parametrize("sessions", [1, 4])
def test_sixteen_threads_void_no_capture(cuda, sessions):
    captures = []
    cuda.before_call = lambda name: captures.extend(cuda.captures.copy().values())
    share("cuda", sessions)
    assert len(set(map(id, captures))) >= 5 and not any(capture.is_void for capture in captures)
    assert not cuda.held()


def at_a_launch_in_a_capture(cuda, action):
    """Calls `action` once, between two calls of the capturing thread."""

    def before_call(name):
        if name == "launchKernel" and cuda.captures:
            cuda.before_call = lambda name: None
            action()

    cuda.before_call = before_call


def elsewhere(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


def test_a_whole_life_of_another_session_fits_into_a_capture(cuda):
    session = open_lookup()

    def live():
        with open_lookup() as other:
            for rows in (3, 900):
                assert_looks_up(other, rows)
            assert_same(other.to_device(np.arange(3)).numpy(), np.arange(3))

    at_a_launch_in_a_capture(cuda, lambda: elsewhere(live))
    for seed in range(2):
        assert_looks_up(session, seed=seed)
    assert cuda.held()["executable"] == 1


def test_a_session_that_is_collected_during_a_capture_is_freed_after_it(cuda, no_collector):
    session, garbage = open_lookup(), open_lookup()
    for seed in range(2):
        assert_looks_up(garbage, seed=seed)
    alone = cuda.held()
    garbage.cycle = garbage, garbage.to_device(np.arange(3))
    del garbage
    at_a_launch_in_a_capture(cuda, gc.collect)
    for seed in range(2):
        assert_looks_up(session, seed=seed)
    assert cuda.held() == alone - type(alone)(memory=1, stream=1)


def refused(call):
    with pytest.raises(RUNTIME.CUDARuntimeError) as caught:
        call()
    assert caught.value.status == CAPTURE_UNSUPPORTED


@pytest.mark.parametrize("culprit", ["a thread that waits for the GPU", "a finaliser that frees"])
def test_a_capture_that_another_library_spoils_costs_no_run(cuda, culprit):
    session = open_lookup()
    foreign = cuda.malloc(8)
    if "thread" in culprit:
        at_a_launch_in_a_capture(
            cuda, lambda: elsewhere(lambda: (cuda.setDevice(0), refused(cuda.deviceSynchronize)))
        )
    else:
        at_a_launch_in_a_capture(cuda, lambda: refused(lambda: cuda.free(foreign)))
    graphs = []
    for seed in range(4):
        assert_looks_up(session, seed=seed)
        graphs.append(cuda.held()["executable"])
    assert graphs == [0, 0, 1, 1]


def test_captures_that_always_fail_are_tried_ever_more_rarely(cuda):
    session, attempts = open_lookup(), []

    def spoil(name):
        if name == "streamEndCapture" and cuda.captures:
            attempts.append(name)
            refused(cuda.deviceSynchronize)

    cuda.before_call = spoil
    for seed in range(40):
        assert_looks_up(session, seed=seed)
    assert len(attempts) == 6


def test_our_own_wait_for_the_gpu_lets_a_capture_finish(cuda):
    session = open_lookup()
    with ThreadPoolExecutor(1) as pool:
        waits = []

        def start_waiting():
            waits.append(pool.submit(cuda.device.synchronize))
            with pytest.raises(TimeoutError):
                waits[0].result(0.05)

        at_a_launch_in_a_capture(cuda, start_waiting)
        for seed in range(2):
            assert_looks_up(session, seed=seed)
        waits[0].result()
    assert cuda.held()["executable"] == 1


def test_another_librarys_global_capture_is_named_and_leaks_nothing(cuda):
    session, array = open_lookup(), cuda.device.allocate(8)
    stream = cuda.streamCreateWithFlags(1)
    cuda.streamBeginCapture(stream, GLOBAL)
    elsewhere(array.free)
    with pytest.raises(VoidCaptureError, match="thread-local"):
        elsewhere(lambda: assert_looks_up(session))
    del cuda.captures[stream]
    cuda.streamDestroy(stream)
    assert_looks_up(session)
    session.close()
    assert not cuda.held()
