"""Failing device calls, sticky errors, forks and Ctrl-C."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ep_cuda
from ep_cuda.core.errors import DeviceError, StoppedError
from ep_cuda.device.gpu import device as gpu
from ep_cuda.executor.compile import control_flow
from tests.harness import assert_same
from tests.mocks.mock_cupy import ILLEGAL_ADDRESS, OUT_OF_MEMORY, UNKNOWN, MockCuda, require
from tests.models import build, f32, random
from tests.serving.subjects import (
    ENDLESS,
    assert_counts,
    assert_looks_up,
    counter,
    lookup_case,
    open_lookup,
    two_segments,
    two_segments_case,
)

SELECTING = ("ctxGetCurrent", "setDevice", "ctxSetCurrent")
forking = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def serve(attempt):
    """Launches, a capture, a replay, growth in mid-run, and arrays on the device."""
    with attempt(lambda: ep_cuda.InferenceSession(two_segments())) as session:

        def run(count, seed, on_device):
            feeds, expected = two_segments_case(count, seed)
            feeds["x"] = session.to_device(feeds["x"]) if on_device else feeds["x"]
            (y,) = session.run(None, feeds, on_device=on_device)
            assert_same(np.asarray(y), expected)

        for seed, count in enumerate([3, 3, 3, 200, 3]):
            attempt(lambda: run(count, seed, on_device=seed == 4))  # noqa: B023


def decode(attempt):
    """A donated cache grows in place and outgrows its room."""
    shapes = {"past": [2, "n", 8], "new": [2, "s", 8]}
    model = build("y = Concat <axis = 1> (past, new)", dict.fromkeys(shapes, f32(0)), shapes=shapes)
    with attempt(lambda: ep_cuda.InferenceSession(model)) as session:
        expected = random((2, 253, 8))
        past = attempt(lambda: session.to_device(expected))
        for seed in range(4):
            feeds = {"past": past, "new": random((2, 1, 8), seed=seed)}
            (past,) = attempt(lambda: session.run(None, feeds, donate=["past"]))  # noqa: B023
            expected = np.concatenate([expected, feeds["new"]], 1)
        assert_same(attempt(past.numpy), expected)


def live_with_a_failure(cuda, life, status, counts, doomed):
    """Of the calls that `counts`, number `doomed` fails. Returns its name, and whether it became an error."""
    numbers, failed, errors = itertools.count(), [], []

    def fail_once(name):
        if counts(name) and next(numbers) == doomed:
            failed.append(name)
            require(False, status)

    def attempt(step):
        try:
            return step()
        except ep_cuda.Error as error:
            errors.append(error)
            assert "GPU 0 failed to" in str(error)
        return step()

    cuda.before_call = fail_once
    life(attempt)
    cuda.before_call = lambda name: None
    is_reported = bool(errors)
    errors.clear()
    assert not cuda.held() and not cuda.captures, (doomed, failed)
    return next(iter(failed), None), is_reported


def sweep(cuda, life, status, counts, before_each=lambda: None):
    """The names of the calls whose failure became an error."""
    reported = set()
    for doomed in itertools.count():
        before_each()
        name, is_reported = live_with_a_failure(cuda, life, status, counts, doomed)
        if name is None:
            break
        reported |= {name} if is_reported else set()
    print(f"{doomed} calls failed in turn")
    return reported


@pytest.mark.parametrize("life", [serve, decode])
def test_a_failure_of_each_call_in_turn_leaks_nothing_and_the_next_run_is_right(cuda, no_collector, life):
    reported = sweep(cuda, life, UNKNOWN, lambda name: name not in SELECTING)
    assert {"malloc", "launchKernel", "cuGraphAddKernelNode", "graphLaunch", "streamSynchronize"} <= reported


@pytest.mark.parametrize("life", [pytest.param(serve, marks=pytest.mark.full), decode])
def test_one_shortage_at_any_call_of_a_run_goes_unnoticed(cuda, no_collector, life):
    reported = sweep(cuda, life, OUT_OF_MEMORY, lambda name: name not in SELECTING)
    # Only the session's first call, and DeviceArray.numpy, have nothing to evict.
    assert reported == {"streamCreateWithFlags", "memcpyAsync", "streamSynchronize"}


@pytest.mark.full
@pytest.mark.parametrize("life", [serve, decode])
def test_the_same_for_every_call_with_a_new_device_each_time(cuda, no_collector, life):
    def new_device():
        cuda.device = gpu.GpuDevice(0)
        cuda.setDevice(1)  # a thread that is on the session's GPU selects none

    reported = sweep(cuda, life, UNKNOWN, lambda name: True, new_device)
    assert {*SELECTING, "moduleLoadData", "moduleGetFunction"} <= reported


def test_a_kernel_that_fails_to_load_leaves_no_module(cuda, no_collector):
    cuda.failures["moduleGetFunction"] = UNKNOWN
    with pytest.raises(ep_cuda.Error, match="failed to load"):
        open_lookup()
    assert not cuda.live
    assert_looks_up(open_lookup())


@pytest.mark.parametrize("call", ["streamSynchronize", "cuGraphAddKernelNode", "free"])
def test_a_sticky_error_is_named_by_every_later_call(cuda, call):
    session, other = open_lookup(), open_lookup()
    array = other.to_device(np.arange(3))

    def crash(name):
        cuda.sticky = cuda.sticky or (ILLEGAL_ADDRESS if name == call else None)

    cuda.before_call = crash
    for use in (
        lambda: [assert_looks_up(session, rows) for rows in (3, 3, 900)],
        lambda: assert_looks_up(session),
        lambda: assert_looks_up(other),
        array.numpy,
        open_lookup,
    ):
        with pytest.raises(
            ep_cuda.FatalDeviceError, match=r"(IllegalAddress|ILLEGAL_ADDRESS).*sticky.*restarted"
        ):
            use()
    session.close()


def test_so_is_one_that_a_library_reports_in_its_own_words(cuda):
    def watcher(*_):
        cuda.sticky = ILLEGAL_ADDRESS
        raise DeviceError("cublasLtMatmul failed: CUBLAS_STATUS_EXECUTION_FAILED")

    with pytest.raises(ep_cuda.FatalDeviceError, match="sticky"):
        open_lookup()._executor.run(None, lookup_case()[0], watcher=watcher)


def in_a_child(work):
    """What `work` returns in a forked process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(work()))
    child.start()
    sender.close()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def complaint_of(use):
    with pytest.raises(ep_cuda.FatalDeviceError) as caught:
        use()
    return str(caught.value)


@forking
def test_a_forked_child_is_told_so_and_touches_neither_cuda_nor_pinned_memory(cuda):
    session = open_lookup()
    assert_looks_up(session)
    array = session.to_device(np.arange(3))

    def child():
        calls, pinned = [], list(cuda._all("pinned").values())
        cuda.before_call, before = calls.append, [each.tobytes() for each in pinned]
        uses = lambda: assert_looks_up(session, seed=1), array.numpy, open_lookup
        complaints = list(map(complaint_of, uses))
        session.close()
        return complaints, calls, before == [each.tobytes() for each in pinned]

    complaints, calls, is_untouched = in_a_child(child)
    assert all("forked" in text and '"spawn"' in text for text in complaints)
    assert not calls and is_untouched
    assert_looks_up(session, seed=2)


@forking
def test_so_is_one_whose_parent_used_cuda_through_another_library(monkeypatch):
    MockCuda().install(monkeypatch)
    assert "forked" in in_a_child(lambda: complaint_of(open_lookup))


@forking
def test_the_emulator_survives_a_fork_except_for_a_session_in_mid_run():
    idle, busy, running, stop = (
        open_lookup("emulator"),
        ep_cuda.InferenceSession(counter(), "emulator"),
        threading.Event(),
        threading.Event(),
    )
    assert_looks_up(idle)

    def watcher(segment, stream, launches):
        running.set()
        for launch in launches:
            stream.launch(launch)
            stream.synchronize()

    def child():
        assert_looks_up(idle, seed=1)
        complaint = complaint_of(lambda: assert_counts(busy, 2))
        busy.close()
        return complaint

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(busy._executor.run, None, ENDLESS, watcher=watcher, should_stop=stop.is_set)
        try:
            assert running.wait(60)
            assert "forked while another thread" in in_a_child(child)
        finally:
            stop.set()
        assert isinstance(run.exception(), StoppedError)
    assert_counts(busy, 3)


@pytest.fixture
def ctrl_c(monkeypatch):
    """Arms a real SIGINT."""
    before, report, timers = signal.signal(signal.SIGINT, signal.default_int_handler), sys.unraisablehook, []

    def press():
        timers.append(threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)))
        timers[-1].start()

    # Python drops what is raised in a finalizer, or in the callback that hypothesis gives the collector.
    def on_dropped(dropped):
        return press() if dropped.exc_type is KeyboardInterrupt else report(dropped)

    monkeypatch.setattr(sys, "unraisablehook", on_dropped)
    yield press
    for timer in timers:
        timer.cancel()
    signal.signal(signal.SIGINT, before)


def interrupt_an_endless_loop(provider, ctrl_c):
    session = ep_cuda.InferenceSession(counter(), provider)
    assert_counts(session, 2)
    with pytest.raises(KeyboardInterrupt) as kept:
        ctrl_c()
        session.run(None, ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(assert_counts, session, 5).result(60)
    assert kept.value.__traceback__


def test_ctrl_c_stops_a_long_loop(provider, ctrl_c):
    interrupt_an_endless_loop(provider, ctrl_c)


def test_ctrl_c_stops_a_long_loop_on_the_cpu(ctrl_c):
    interrupt_an_endless_loop("cpu", ctrl_c)


def test_a_run_can_be_asked_to_stop(monkeypatch):
    monkeypatch.setattr(control_flow, "_LONGEST_UNROLLING", 4)
    session, answers = ep_cuda.InferenceSession(counter(), "emulator"), iter([False, False, True])
    with pytest.raises(StoppedError):
        session._executor.run(None, ENDLESS, should_stop=answers.__next__)
    assert_counts(session, 9)


def interrupted(work, moment):
    """Raises KeyboardInterrupt where Python could: as one of our functions starts, or its call ends."""
    moments, package = itertools.count(), os.path.dirname(ep_cuda.__file__)

    def profile(frame, event, _):
        is_ours = (file := frame.f_code.co_filename).startswith(package) and "emulator" not in file
        if event in ("call", "c_return") and is_ours and next(moments) == moment:
            # The emulator stands for the GPU here, which no signal reaches.
            files = [caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)]
            if not any(file.startswith(os.path.join(package, "device", "emulator")) for file in files):
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)
    return next(moments) > moment


@pytest.mark.parametrize(
    ("while_planning", "stride"),
    [(False, 17), *(pytest.param(*case, marks=pytest.mark.full) for case in [(False, 1), (True, 29)])],
)
def test_ctrl_c_at_any_moment_leaves_the_session_right(cuda, monkeypatch, while_planning, stride):
    # Python drops an interrupt that strikes in a finaliser. pytest would keep it, and all that it refers to.
    monkeypatch.setattr(sys, "unraisablehook", lambda details: None)
    session, cases = open_lookup(), [lookup_case(rows, seed)[0] for seed, rows in enumerate([3, 3, 3, 90])]

    def work():
        for feeds in cases:
            session.run(None, feeds)

    work()
    with ThreadPoolExecutor(1) as pool:
        for moment in itertools.count(0, stride):
            session = open_lookup() if while_planning else session
            session._executor.lock.pool.evict()
            if not (kept := interrupted(work, moment)):
                break
            assert not cuda.captures, (moment, kept)
            for seed, rows in enumerate([3, 90], 7):
                pool.submit(assert_looks_up, session, rows, seed).result(60)
    print(f"{moment // stride} moments")
    assert moment > 300
