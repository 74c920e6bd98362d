"""Sixteen threads wait, await and queue, with mixed shapes, while a device call fails or Ctrl-C strikes."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ep_cuda
from tests.harness import assert_same
from tests.mocks.mock_cupy import ILLEGAL_ADDRESS, OUT_OF_MEMORY, UNKNOWN, require
from tests.serving.subjects import (
    PATIENCE,
    assert_looks_up,
    gate_at,
    in_threads,
    lookup_case,
    open_lookup,
    queue_lookup,
)
from tests.serving.test_faults import SELECTING, interrupted

pytestmark = pytest.mark.usefixtures("frequent_switches")


def request(session, streams, thread, step):
    rows, seed, manner = (1, 7, 40, 300)[(thread // 4 + step) % 4], 10 * thread + step, thread % 4
    feeds, expected = lookup_case(rows, seed)
    if manner == 0:
        (y,) = session.run(None, feeds)
    elif manner == 1:
        (y,) = session.run_async(None, feeds).result(PATIENCE)
    elif manner == 2:
        feeds["x"] = session.to_device(feeds["x"])
        (y,) = session.run(None, feeds, donate=["x"], on_device=True)
    else:
        y, _ = queue_lookup(session, streams[thread // 8], rows, seed)
    assert_same(np.asarray(y), expected)


def serve_with_a_failure(cuda, status, is_doomed, **options):
    """The name of the call that failed, and the errors that it caused. Each such request is made again."""
    cuda.setDevice(0)
    streams, session = [cuda.streamCreateWithFlags(1) for _ in range(2)], open_lookup(**options)
    failed, errors = [], []

    def fail_once(name):
        if name not in SELECTING and is_doomed(name):
            failed.append(name)
            require(False, status)

    def client(thread):
        for step in range(2):
            try:
                request(session, streams, thread, step)
            except ep_cuda.Error as error:
                errors.append(str(error))
                request(session, streams, thread, step)

    cuda.before_call = fail_once
    in_threads(client)
    session.close()
    cuda.before_call = lambda name: None
    for stream in streams:
        cuda.streamSynchronize(stream)
        cuda.streamDestroy(stream)
    assert not cuda.held(), failed
    assert len(errors) <= 1 and all("GPU 0 failed to" in error for error in errors), (failed, errors)
    return failed, errors


def nth(number, wanted=None):
    numbers = itertools.count()
    return lambda name: wanted in (None, name) and next(numbers) == number


def test_each_kind_of_call_fails_in_turn(cuda, no_collector):
    names = set()
    serve_with_a_failure(cuda, UNKNOWN, names.add, concurrent_runs=3)
    assert {"graphLaunch", "eventSynchronize", "streamWaitEvent", "streamIsCapturing", "free"} <= names
    reported = set()
    for name in sorted(names):
        failed, errors = serve_with_a_failure(cuda, UNKNOWN, nth(1, name), concurrent_runs=3)
        reported.update(failed if errors else ())
    assert {"malloc", "launchKernel", "streamSynchronize", "eventRecord"} <= reported


@pytest.mark.full
@pytest.mark.parametrize(
    ("status", "options"), [(UNKNOWN, {}), (OUT_OF_MEMORY, {"concurrent_runs": 2, "memory_limit": 250_000})]
)
def test_each_call_fails_in_turn(cuda, no_collector, status, options):
    for doomed in itertools.count():
        if not serve_with_a_failure(cuda, status, nth(doomed), **options)[0]:
            break
    print(f"{doomed} calls failed in turn")
    assert doomed > 300


def test_a_sticky_error_reaches_every_way_to_run(cuda):
    session, (feeds, _) = open_lookup(), lookup_case()
    stream = cuda.streamCreateWithFlags(1)
    queued, _ = queue_lookup(session, stream)
    cuda.sticky = ILLEGAL_ADDRESS
    uses = queued.numpy, session.synchronize, session.run_async(None, feeds).result
    for use in *uses, lambda: session.run(None, feeds, stream=stream):
        with pytest.raises(ep_cuda.FatalDeviceError, match="sticky"):
            use()
    session.close()


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.full)])
def test_ctrl_c_at_any_moment_of_queued_runs_leaves_the_session_right(cuda, monkeypatch, stride):
    monkeypatch.setattr(sys, "unraisablehook", lambda details: None)
    session, cases = open_lookup(concurrent_runs=1), [lookup_case(3, seed) for seed in range(3)]
    stream = cuda.streamCreateWithFlags(1)
    inputs = [{name: session.to_device(fed) for name, fed in feeds.items()} for feeds, _ in cases]
    results = []

    def work():
        results.clear()
        for feeds in inputs:
            results.extend(session.run(None, feeds, on_device=True, stream=stream))
        results[0].numpy()

    work()
    with ThreadPoolExecutor(1) as pool:
        for moment in itertools.count(0, stride):
            if not interrupted(work, moment):
                break
            y, expected = pool.submit(queue_lookup, session, stream, 3, 9).result(PATIENCE)
            for found, (_, wanted) in zip([y, *results], [(None, expected), *cases], strict=False):
                assert_same(found.numpy(), wanted)
    assert moment > 300


def test_ctrl_c_at_any_moment_of_a_wait_for_a_context_loses_none(cuda, monkeypatch):
    session, (feeds, _) = open_lookup(concurrent_runs=1), lookup_case()
    assert_looks_up(session)
    pool = session._executor.lock.pool
    with ThreadPoolExecutor(2) as threads:
        for moment in itertools.count():
            gate, has_ended = gate_at(cuda, "streamSynchronize"), []
            holder = threads.submit(assert_looks_up, session)
            gate.await_arrivals()

            def open_once_it_waits(gate=gate, has_ended=has_ended):
                while not (pool._waiting or has_ended):
                    pass
                gate.open()

            opener = threads.submit(open_once_it_waits)
            was_interrupted = interrupted(lambda: session.run(None, feeds), moment)
            has_ended.append(True)
            holder.result(PATIENCE), opener.result(PATIENCE)
            threads.submit(assert_looks_up, session).result(PATIENCE)
            assert not (pool._holders or pool._waiting or session._executor.lock._line)
            if not was_interrupted:
                break
    assert moment > 50
