"""Runs lease contexts from a bounded pool, and planning holds up no run of a known shape."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ep_cuda
from ep_cuda.core.errors import ClosedError
from ep_cuda.device.gpu import device as gpu
from ep_cuda.executor.compile import program_cache
from ep_cuda.executor.runtime import context_pool
from ep_cuda.executor.runtime.lease import Lease
from tests.api.custom_ops import model, own_registry, register_axpy  # noqa: F401
from tests.device.test_dlpack import Foreign
from tests.harness import assert_same
from tests.models import build
from tests.serving.subjects import (
    PATIENCE,
    TABLE,
    assert_looks_up,
    gate_at,
    gate_before,
    in_threads,
    lookup_case,
    open_lookup,
    two_segments,
    two_segments_case,
)

LARGE = 4000  # rows, whose feeds and arena take 160 and 128 kB


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def finish(gate, runs):
    gate.open()
    for run in runs:
        run.result(PATIENCE)


def test_one_thread_needs_one_context_and_the_counts_say_what_happened(cuda):
    session = open_lookup()
    for rows in (3, 3, 3, 5, 3):
        assert_looks_up(session, rows)
    session.explain(lookup_case(9)[0])
    # The larger arena of the fourth run drops the graph.
    counts = {"runs": 5, "programs_built": 3, "programs_replayed": 2, "programs_cached": 3, "contexts": 1}
    assert session.stats() == counts | {"device_bytes": cuda.bytes_in_use()}


@pytest.mark.parametrize(("asked", "size"), [(None, 8), (3, 3), (1, 1)])
def test_as_many_runs_overlap_as_the_pool_has_contexts(cuda, threads, asked, size):
    session = open_lookup(concurrent_runs=asked)
    assert_looks_up(session)
    gate = gate_at(cuda, "streamSynchronize")
    runs = [threads.submit(assert_looks_up, session, 3, seed) for seed in range(12)]
    gate.await_arrivals(size)
    assert not gate.has_another_arrival()
    # Each has its upload and its kernels on a stream of its own.
    assert sum(bool(stream.queue) for stream in cuda._all("stream").values()) == size
    finish(gate, runs)
    assert session.stats()["contexts"] == size and session.stats()["programs_built"] == 1


@pytest.mark.parametrize("bad", [0, -1, 1.5, "2"])
def test_a_bad_size_is_named(bad):
    with pytest.raises(ep_cuda.Error, match="concurrent_runs must be"):
        open_lookup("cpu", concurrent_runs=bad)


def test_a_pickle_keeps_the_size(cuda):
    assert pickle.loads(pickle.dumps(open_lookup(concurrent_runs=3)))._executor.lock.pool.size == 3


def test_those_that_wait_are_served_in_turn(cuda, threads):
    session, served = open_lookup(concurrent_runs=1), []
    assert_looks_up(session)
    gate, waiting = gate_at(cuda, "streamSynchronize"), session._executor.lock.pool._waiting
    feeds, _ = lookup_case()

    def run(number):
        session._executor.run(None, feeds, watcher=lambda *_: served.append(number))

    runs = [threads.submit(lambda: (run(0), run(4)))]
    gate.await_arrivals()
    for number in 1, 2, 3:
        runs.append(threads.submit(run, number))
        while len(waiting) < number:
            pass
    finish(gate, runs)
    assert served == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("stage", ["planning", "compiling"])
def test_new_shapes_hold_up_no_known_one_however_many_they_are(cuda, threads, monkeypatch, stage, on_device):
    session = open_lookup(concurrent_runs=1)
    assert_looks_up(session)
    place = (program_cache, "specialise") if stage == "planning" else (gpu.GpuDevice, "load")
    gate = gate_before(monkeypatch, *place)

    def run(rows):
        feeds, expected = lookup_case(rows)
        if on_device:  # a stream must wait for this array, so the run has a context before it plans
            feeds["x"] = session.to_device(feeds["x"])
            feeds["x"].__dlpack__()
        assert_same(session.run(None, feeds), [expected])

    runs = [threads.submit(run, rows) for rows in range(4, 16)]
    gate.await_arrivals(1 if stage == "planning" else len(runs))
    for seed in range(3):
        assert_looks_up(session, seed=seed)
    assert not any(run.done() for run in runs)
    finish(gate, runs)
    assert session.stats()["contexts"] == 1


def test_nor_do_runs_that_plan_between_two_segments(cuda, threads, monkeypatch):
    session = ep_cuda.InferenceSession(two_segments(), concurrent_runs=2)

    def run(count):
        feeds, expected = two_segments_case(count, seed=count)
        assert_same(session.run(None, feeds), [expected])

    run(3)
    gate = gate_before(monkeypatch, program_cache, "specialise")
    runs = [threads.submit(run, count) for count in (400, 50_000)]
    gate.await_arrivals()
    while sum(claim.is_parked for claim in session._executor.lock.pool._holders.copy().values()) < 2:
        pass
    run(3)
    finish(gate, runs)
    assert session.stats()["contexts"] == 3


def test_threads_that_bring_one_new_shape_plan_it_once(cuda, frequent_switches):
    session = open_lookup()
    in_threads(lambda thread: assert_looks_up(session, 7, thread))
    assert session.stats()["programs_built"] == 1


def test_python_switches_threads_often_only_while_one_plans(cuda, threads, monkeypatch):
    session, usual = open_lookup(), sys.getswitchinterval()
    gate = gate_before(monkeypatch, program_cache, "specialise")
    run = threads.submit(assert_looks_up, session)
    gate.await_arrivals()
    assert sys.getswitchinterval() < usual / 10
    finish(gate, [run])
    assert sys.getswitchinterval() == usual


@pytest.mark.parametrize("shortage", ["memory_limit", "device"])
def test_what_fits_alone_fits_with_sixteen_threads(cuda, frequent_switches, shortage):
    limit, peaks = 330_000, []
    session = open_lookup(memory_limit=limit if shortage == "memory_limit" else None)
    cuda.capacity = limit if shortage == "device" else cuda.capacity
    cuda.before_call = lambda name: name == "launchKernel" and peaks.append(cuda.bytes_in_use())
    in_threads(lambda thread: [assert_looks_up(session, rows, thread) for rows in (3, LARGE, 70)])
    assert max(peaks) <= limit


def test_after_a_shortage_fewer_contexts_share_the_memory_and_later_more_again(cuda, threads, monkeypatch):
    monkeypatch.setattr(context_pool, "_LEASES_TO_REGROW", 20)
    session = open_lookup(concurrent_runs=2, memory_limit=330_000)

    def overlapping():
        gate = gate_at(cuda, "streamSynchronize")
        runs = [threads.submit(assert_looks_up, session) for _ in range(2)]
        gate.await_arrivals()
        count = 1 + gate.has_another_arrival()
        finish(gate, runs)
        return count

    assert_looks_up(session)
    assert overlapping() == 2
    with pytest.raises(ep_cuda.OutOfMemoryError):
        assert_looks_up(session, 2 * LARGE)
    assert overlapping() == 1
    for _ in range(20):
        assert_looks_up(session)
    assert overlapping() == 2


@pytest.mark.parametrize("second", ["donates", "reads"])
def test_no_run_meets_an_array_that_another_is_overwriting(cuda, threads, second):
    session = ep_cuda.InferenceSession(build("y = Add(x, x)", {"x": TABLE}))
    x, gate = session.to_device(TABLE), gate_at(cuda, "launchKernel")
    first = threads.submit(session.run, None, {"x": x}, donate=["x"])
    gate.await_arrivals()
    late = threads.submit(session.run, None, {"x": x}, donate=["x"] * (second == "donates"))
    assert not gate.has_another_arrival()
    gate.open()
    assert_same(first.result(), [TABLE + TABLE])
    assert "donated to an earlier run" in str(late.exception())


def test_a_run_that_donates_waits_for_those_that_read(cuda, threads):
    session = ep_cuda.InferenceSession(build("y = Add(x, x)", {"x": TABLE}))
    x, gate = session.to_device(TABLE), gate_at(cuda, "launchKernel")
    runs = [threads.submit(session.run, None, {"x": x}) for _ in range(2)]
    gate.await_arrivals(2)
    runs.append(threads.submit(session.run, None, {"x": x}, donate=["x"]))
    assert not gate.has_another_arrival()
    gate.open()
    for run in runs:
        assert_same(run.result(), [TABLE + TABLE])


def test_so_does_one_that_donates_another_librarys_array_to_run_async(cuda):
    session, x = ep_cuda.InferenceSession(build("y = Add(x, x)", {"x": TABLE})), Foreign(cuda, TABLE)
    gate = gate_at(cuda, "launchKernel")
    runs = [session.run_async(None, {"x": x})]
    gate.await_arrivals()
    runs.append(session.run_async(None, {"x": x}, donate=["x"]))
    assert not gate.has_another_arrival()
    gate.open()
    for run in runs:
        assert_same(run.result(), [TABLE + TABLE])


def test_two_donors_under_a_limit_take_turns(cuda, threads, monkeypatch):
    session, (feeds, expected) = (
        ep_cuda.InferenceSession(two_segments(), memory_limit=1 << 20),
        two_segments_case(3),
    )
    feeds["x"], gate = session.to_device(feeds["x"]), gate_before(monkeypatch, Lease, "exclude_others")
    runs = [threads.submit(session.run, None, feeds, donate=["x"]) for _ in range(2)]
    gate.await_arrivals()
    assert not gate.has_another_arrival()
    gate.open()
    done, refused = sorted(runs, key=lambda run: bool(run.exception(PATIENCE)))
    assert_same(done.result(), [expected])
    assert "donated to an earlier run" in str(refused.exception())


def test_a_call_that_must_be_alone_does_not_make_known_shapes_wait_for_a_new_one(cuda, threads, monkeypatch):
    session = open_lookup(memory_limit=10_000)
    assert_looks_up(session)
    session.explain(lookup_case(LARGE)[0])
    gate = gate_before(monkeypatch, program_cache, "specialise")
    new = threads.submit(assert_looks_up, session, 5)
    gate.await_arrivals()
    too_large = threads.submit(assert_looks_up, session, LARGE)
    assert not gate.has_another_arrival() and not too_large.done()
    threads.submit(assert_looks_up, session).result(PATIENCE / 2)
    finish(gate, [new])
    assert isinstance(too_large.exception(PATIENCE), ep_cuda.OutOfMemoryError)


def test_a_run_that_plans_has_waited_for_its_feeds_before_it_gets_another_context(cuda, threads, monkeypatch):
    session = ep_cuda.InferenceSession(build("y = Neg(x)", {"x": TABLE}, shapes={"x": ["n", 8]}))
    x, gate = Foreign(cuda, TABLE), gate_before(monkeypatch, program_cache, "specialise")
    run = threads.submit(session.run, None, {"x": x})
    gate.await_arrivals()
    assert not cuda.default_stream.queue
    gate.open()
    assert_same(run.result(), [-TABLE])


def test_closing_lets_all_runs_finish_and_refuses_those_that_wait_for_a_context(cuda, threads):
    session = open_lookup(concurrent_runs=2)
    assert_looks_up(session)
    gate = gate_at(cuda, "streamSynchronize")
    runs = [threads.submit(assert_looks_up, session) for _ in range(2)]
    gate.await_arrivals(2)
    late = threads.submit(assert_looks_up, session)
    assert not gate.has_another_arrival()
    closing = threads.submit(session.close)
    assert isinstance(late.exception(PATIENCE), ClosedError) and not closing.done()
    finish(gate, [*runs, closing])
    assert not cuda.held()


def test_concurrent_runs_draw_the_numbers_that_runs_in_turn_would(cuda, frequent_switches):
    graph = build("r = RandomUniformLike <seed = 1.0> (x)  y = Add(r, x)", {"x": TABLE})
    alone, shared, drawn = ep_cuda.InferenceSession(graph), ep_cuda.InferenceSession(graph), []
    in_threads(lambda _: drawn.append(shared.run(None, {"x": TABLE})[0].tobytes()))
    assert len(set(drawn)) == 16
    assert set(drawn) == {alone.run(None, {"x": TABLE})[0].tobytes() for _ in drawn}


def test_a_users_kernels_do_not_overlap_unless_that_is_asked_for():
    register_axpy()
    graph = model("(float[N] x) => (float[N] y)", "y = my.Axpy(x)")
    sessions = [ep_cuda.InferenceSession(graph, "emulator", concurrent_runs=n) for n in (None, 4)]
    assert [session._executor.lock.pool.size for session in sessions] == [1, 4]
