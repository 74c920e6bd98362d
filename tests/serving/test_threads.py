"""Threads share sessions, and sessions share a device."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import ep_cuda
from ep_cuda.core.errors import VoidCaptureError
from ep_cuda.executor.report.profile import GraphTimer
from tests.harness import assert_same
from tests.mocks.mock_cupy import GLOBAL
from tests.models import build, random
from tests.serving.subjects import assert_looks_up, elsewhere, in_threads, lookup, lookup_case, open_lookup

pytestmark = pytest.mark.usefixtures("frequent_switches")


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
def test_sixteen_threads_build_their_graphs_without_a_capture(cuda, sessions):
    calls = set()
    cuda.before_call = calls.add
    share("cuda", sessions)
    assert len(cuda.instantiated) >= 5 and "streamBeginCapture" not in calls
    assert not cuda.held()


def test_another_library_may_wait_for_the_whole_gpu_at_any_moment(cuda):
    feeds = {"x": random((4, 512))}
    model = build("y = MatMul(x, w)", feeds, "y", {"w": random((512, 32))})
    session, waits = ep_cuda.InferenceSession(model), []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(cuda.setDevice, 0)
        cuda.before_call = lambda name: waits.append(pool.submit(cuda.deviceSynchronize).exception())
        for _ in range(2):
            session.run(None, feeds)
        session._executor.run(None, feeds, watcher=GraphTimer(session._executor))
        assert session.tune(feeds)
        cuda.before_call = lambda name: None
    assert len(cuda.instantiated) > 2 and set(waits) == {None}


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
