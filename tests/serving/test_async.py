"""run_async: a future that can be awaited and cancelled."""

import asyncio
import concurrent.futures
import threading
import weakref

import pytest

import ep_cuda
from ep_cuda.core.errors import ClosedError, StoppedError
from ep_cuda.executor.compile import program_cache
from tests.harness import assert_same
from tests.models import build
from tests.serving.subjects import (
    ENDLESS,
    PATIENCE,
    TABLE,
    assert_counts,
    assert_looks_up,
    counter,
    gate_at,
    gate_before,
    lookup_case,
    open_lookup,
)
from tests.serving.test_faults import forking, in_a_child


def test_many_can_be_awaited_and_a_bad_one_fails_alone(provider):
    session, cases = open_lookup(provider), [lookup_case(1 + seed % 4, seed) for seed in range(24)]
    cases[5][0]["i"] += 5

    async def serve():
        async def one(feeds):
            return await session.run_async(None, feeds)

        return await asyncio.gather(*[one(feeds) for feeds, _ in cases], return_exceptions=True)

    results = asyncio.run(serve())
    assert isinstance(results[5], ep_cuda.Error) and "Gather" in str(results[5])
    for result, (_, expected) in zip(results[:5] + results[6:], cases[:5] + cases[6:], strict=True):
        assert_same(result, [expected])


@pytest.mark.parametrize("kind", ["emulator", "cpu"])
def test_it_is_a_future_of_the_standard_library_and_takes_the_arguments_of_run(kind):
    session = ep_cuda.InferenceSession(build("a = Neg(x)  b = Add(x, x)", {"x": TABLE}, "a b"), kind)
    x = session.to_device(TABLE)
    future = session.run_async(["b"], {"x": x}, donate=["x"], on_device=["b"])
    assert isinstance(future, ep_cuda.RunFuture) and concurrent.futures.wait([future], PATIENCE).done
    (b,) = future.result()
    assert type(b) is type(x)
    assert_same(b if kind == "cpu" else b.numpy(), TABLE + TABLE)
    with pytest.raises(ep_cuda.Error, match="must be a dict"):
        session.run_async(None, [TABLE])


def test_one_requests_upload_is_queued_while_anothers_kernels_run(cuda):
    session, cases = open_lookup(), [lookup_case(seed=seed) for seed in range(2)]
    assert_looks_up(session)
    gate, feeds, futures = gate_at(cuda, "streamSynchronize"), {}, []
    for given, _ in cases:
        feeds.update(given)  # the caller may use its dict again
        futures.append(session.run_async(None, feeds))
        gate.await_arrivals()
    assert sum(bool(stream.queue) for stream in cuda._all("stream").values()) == 2
    gate.open()
    for future, (_, expected) in zip(futures, cases, strict=True):
        assert_same(future.result(), [expected])


def test_new_shapes_take_none_of_the_threads_that_known_ones_need(cuda, monkeypatch):
    session = open_lookup(concurrent_runs=1)
    assert_looks_up(session)
    gate, cases = gate_before(monkeypatch, program_cache, "specialise"), list(map(lookup_case, range(4, 12)))
    futures = [session.run_async(None, feeds) for feeds, _ in cases]
    gate.await_arrivals()
    feeds, expected = lookup_case()
    assert_same(session.run_async(None, feeds).result(PATIENCE / 2), [expected])
    gate.open()
    for future, (_, expected) in zip(futures, cases, strict=True):
        assert_same(future.result(), [expected])
    assert session.stats()["runs"] == 10


def test_a_run_that_is_cancelled_before_it_begins_leaves_its_donated_array_alone(cuda):
    session = ep_cuda.InferenceSession(build("y = Add(x, x)", {"x": TABLE}), concurrent_runs=1)
    session.run(None, {"x": TABLE})
    x, gate = session.to_device(TABLE), gate_at(cuda, "streamSynchronize")
    first = session.run_async(None, {"x": TABLE})
    gate.await_arrivals()
    assert session.run_async(None, {"x": x}, donate=["x"]).cancel()
    gate.open()
    first.result(), session.run_async(None, {"x": TABLE}).result()
    assert_same(x.numpy(), TABLE)


def test_a_timeout_stops_an_endless_loop(provider):
    session = ep_cuda.InferenceSession(counter(), provider)
    assert_counts(session, 2)
    future = session.run_async(None, ENDLESS)
    while not future.running():
        pass
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(future, 0.05))
    assert isinstance(future.exception(PATIENCE), StoppedError)
    assert_counts(session, 3)


def test_closing_ends_every_future_and_the_threads(cuda, no_collector):
    others, session, (feeds, expected) = threading.enumerate(), open_lookup(concurrent_runs=1), lookup_case()
    assert_looks_up(session)
    gate = gate_at(cuda, "streamSynchronize")
    futures = [session.run_async(None, feeds) for _ in range(4)]
    gate.await_arrivals()
    threading.Timer(0.1, gate.open).start()
    session.close()
    assert_same(futures[0].result(PATIENCE), [expected])
    assert all(isinstance(future.exception(PATIENCE), ClosedError) for future in futures[1:])
    with pytest.raises(ClosedError):
        session.run_async(None, feeds)
    for thread in set(threading.enumerate()).difference(others):
        thread.join(PATIENCE)
        assert not thread.is_alive()
    assert not cuda.held()


@pytest.mark.parametrize("is_bad", [False, True])
def test_a_future_that_is_kept_keeps_neither_its_feeds_nor_its_session(cuda, no_collector, is_bad):
    session, (feeds, _) = open_lookup(), lookup_case()
    future = session.run_async(None, {"x": session.to_device(feeds["x"]), "i": feeds["i"] + 5 * is_bad})
    assert bool(future.exception()) == is_bad
    executor = weakref.ref(session._executor)
    session.close() if is_bad else None  # a traceback refers to the session, as that of `run` does
    del session
    assert not cuda.held() and (is_bad or executor() is None)


def test_a_dropped_session_still_does_what_it_was_asked(cuda):
    feeds, expected = lookup_case()
    assert_same(open_lookup().run_async(None, feeds).result(PATIENCE), [expected])


@forking
def test_a_forked_child_starts_threads_of_its_own():
    session, (feeds, expected) = open_lookup("emulator"), lookup_case()
    session.run_async(None, feeds).result()
    assert_same(in_a_child(lambda: session.run_async(None, feeds).result(PATIENCE / 2)), [expected])
