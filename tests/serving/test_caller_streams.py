"""Runs that are only queued behind a caller's stream. The mock does all work as late as CUDA allows."""

import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device import dlpack
from ep_cuda.device.compiler import compile_kernel
from ep_cuda.executor.runtime import stream_queue
from ep_cuda.executor.runtime.error_words import MOVE
from tests.device.test_dlpack import Foreign
from tests.harness import ARCHITECTURES, assert_same
from tests.mocks.mock_cupy import THREAD_LOCAL
from tests.models import build, f32, random
from tests.ops.kv_cache import test_group_query_attention as gqa
from tests.precision import test_overflow as overflow
from tests.serving.subjects import (
    TABLE,
    assert_looks_up,
    lookup_case,
    open_lookup,
    queue_lookup,
    two_segments,
    two_segments_case,
)

WAITS = {"streamSynchronize", "eventSynchronize", "deviceSynchronize", "free", "freeHost", "hostAlloc"}


@pytest.fixture
def stream(cuda):
    cuda.setDevice(0)
    return cuda.streamCreateWithFlags(1)


def calls_from_now(cuda):
    cuda.before_call = (calls := []).append
    return calls


def write_on(cuda, stream, array, values):
    """As another library would."""
    cuda.memcpyAsync(address_on(stream, array), values.ctypes.data, values.nbytes, 1, stream)


def read_on(cuda, stream, array):
    """The values arrive when the stream gets there."""
    values = np.zeros(array.shape, array.dtype)
    address = address_on(stream, array)
    cuda.live[stream][2].download(values.reshape(-1).view(np.uint8), address)
    return values


def address_on(stream, array):
    return dlpack.borrow(array, stream).address


def doubler(**options):
    return ep_cuda.InferenceSession(build("y = Add(x, x)", {"x": TABLE}, shapes={"x": ["n", 8]}), **options)


def test_a_librarys_work_and_two_sessions_chain_without_a_wait(cuda, stream):
    first, second = open_lookup(), doubler()
    cases = [lookup_case((3, 6)[seed % 2], seed) for seed in range(8)]
    inputs = {
        len(feeds["i"]): {name: first.to_device(0 * fed) for name, fed in feeds.items()} for feeds, _ in cases
    }

    def chain():
        results = []
        for feeds, _ in cases:
            for name, array in (on_device := inputs[len(feeds["i"])]).items():
                write_on(cuda, stream, array, feeds[name])
            (y,) = first.run(None, on_device, on_device=True, stream=stream)
            (z,) = second.run(None, {"x": y}, donate=["x"], on_device=True, stream=stream)
            results.append(read_on(cuda, stream, z))
        return results

    for _ in range(2):
        chain()
        cuda.streamSynchronize(stream)
    calls, results = calls_from_now(cuda), chain()
    assert not WAITS.intersection(calls) and calls.count("graphLaunch") == 16
    assert not np.concatenate(results).any()
    cuda.streamSynchronize(stream)
    assert_same(results, [2 * expected for _, expected in cases])
    assert first.stats()["contexts"] == 1


@pytest.mark.parametrize("use", ["numpy", "run", "another stream", "dlpack", "async"])
def test_every_use_of_a_result_waits_for_it(cuda, stream, use):
    session, (y, expected) = doubler(), queue_lookup(source := open_lookup(), stream)
    other = cuda.streamCreateWithFlags(1)
    if use == "numpy":
        found = 2 * y.numpy()
    elif use == "run":
        (found,) = session.run(None, {"x": y})
    elif use == "async":
        (found,) = session.run_async(None, {"x": y}).result()
    elif use == "another stream":
        found = session.run(None, {"x": y}, on_device=True, stream=other)[0].numpy()
    else:
        found = read_on(cuda, other, y)
        cuda.streamSynchronize(other)
        found = 2 * found
    assert_same(found, 2 * expected)
    source.close()


@pytest.mark.parametrize("writer", ["waits", "is queued", "library"])
def test_a_feed_is_not_overwritten_before_a_queued_run_has_read_it(cuda, stream, writer):
    reader, other = doubler(), cuda.streamCreateWithFlags(1)
    x = reader.to_device(TABLE)
    (y,) = reader.run(None, {"x": x}, on_device=True, stream=stream)
    if writer == "library":
        write_on(cuda, other, x, -TABLE)
        cuda.streamSynchronize(other)
    else:
        behind = other if writer == "is queued" else None
        doubler().run(None, {"x": x}, donate=["x"], on_device=True, stream=behind)[0].numpy()
    assert_same(y.numpy(), TABLE + TABLE)


@pytest.mark.parametrize("is_new_shape", [False, True])
def test_a_foreign_feed_is_awaited_and_lives_until_its_run_is_done(cuda, stream, no_collector, is_new_shape):
    session = doubler()
    if not is_new_shape:
        session.run(None, {"x": session.to_device(TABLE)}, on_device=True)
    x = Foreign(cuda, TABLE)
    memory = weakref.ref(x.whole)  # which its capsule holds
    (y,) = session.run(None, {"x": x}, on_device=True, stream=stream)
    del x
    assert memory() is not None
    assert_same(y.numpy(), TABLE + TABLE)
    assert memory() is None


@pytest.mark.parametrize("next_stream", ["the same", "another", None])
def test_memory_is_not_reused_before_the_stream_that_it_was_lent_to_is_done(cuda, stream, next_stream):
    session, other = doubler(), cuda.streamCreateWithFlags(1)
    behind = {"the same": stream, "another": other, None: None}[next_stream]
    first, second = ({"x": session.to_device(x)} for x in (TABLE, -TABLE))
    (y,) = session.run(None, first, on_device=True, stream=stream)
    session.synchronize()
    address, values = y._address, read_on(cuda, stream, y)
    del y
    (z,) = session.run(None, second, on_device=True, stream=behind)
    assert_same(z.numpy(), -2 * TABLE)
    cuda.streamSynchronize(stream)
    assert_same(values, 2 * TABLE)
    assert (z._address == address) == (behind == stream)


def test_nor_is_what_was_lent_to_a_threads_own_default_stream(cuda, stream):
    cuda.live[dlpack.PER_THREAD_STREAM] = cuda.live[stream]
    session = doubler()
    (y,) = session.run(None, {"x": session.to_device(TABLE)}, on_device=True, stream=dlpack.PER_THREAD_STREAM)
    y.__dlpack__(stream=dlpack.PER_THREAD_STREAM)
    session.synchronize()
    calls = calls_from_now(cuda)
    del y
    assert "free" in calls


def test_a_run_that_waits_reuses_what_was_lent_to_its_stream(cuda, stream):
    session = doubler()
    for _ in range(3):
        calls = calls_from_now(cuda)
        read_on(cuda, stream, session.run(None, {"x": TABLE}, on_device=True, stream=stream)[0])
    assert not {"malloc", "free"}.intersection(calls)


def test_a_chain_of_sessions_stays_within_a_limit(cuda, stream):
    encoder, head, x = doubler(memory_limit=200_000), doubler(), random((1000, 8))
    feeds = {"x": head.to_device(x)}
    for _ in range(20):
        (hidden,) = encoder.run(None, feeds, on_device=True, stream=stream)
        (y,) = head.run(None, {"x": hidden}, on_device=True, stream=stream)
    assert_same(y.numpy(), 4 * x)


def test_run_async_takes_a_foreign_feed_in_the_callers_thread(cuda):
    asked = []

    class Watched(Foreign):
        def __dlpack__(self, **options):
            asked.append(threading.get_ident())
            return super().__dlpack__(**options)

    assert_same(doubler().run_async(None, {"x": Watched(cuda, TABLE)}).result(), [TABLE + TABLE])
    assert asked == [threading.get_ident()]


def test_an_error_belongs_to_its_own_run_and_to_those_that_read_its_results(cuda, stream):
    session, follower = open_lookup(), doubler()
    for rows in 5, 3:
        queue_lookup(session, stream, rows)
    queued = [queue_lookup(session, stream, (3, 5)[n % 2], n, is_bad=n == 2) for n in range(6)]
    followed = [follower.run(None, {"x": y}, on_device=True, stream=stream)[0] for y, _ in queued]
    for number in 5, 0, 3, 1, 4:
        assert_same([queued[number][0].numpy(), followed[number].numpy() / 2], [queued[number][1]] * 2)
    bad = queued[2][0]
    for read in bad.numpy, followed[2].numpy, bad.__dlpack__, lambda: follower.run(None, {"x": bad}):
        with pytest.raises(ep_cuda.Error, match="Gather"):
            read()
    session.synchronize(), follower.synchronize()  # they have been heard of
    assert_looks_up(session)


def test_a_fault_of_a_run_that_waited_is_not_a_queued_ones(cuda, stream):
    session, (feeds, _) = open_lookup(concurrent_runs=1), lookup_case()
    with pytest.raises(ep_cuda.Error, match="Gather"):
        session.run(None, feeds | {"i": feeds["i"] + 5})
    y, expected = queue_lookup(session, stream)
    bad, _ = queue_lookup(session, stream, is_bad=True)
    assert_looks_up(session)
    assert_same(y.numpy(), expected)
    with pytest.raises(ep_cuda.Error, match="Gather"):
        bad.numpy()


@pytest.mark.parametrize("reporter", ["synchronize", "next run", "close"])
def test_an_error_whose_results_another_library_has_is_raised_once(cuda, stream, reporter):
    session = open_lookup()
    read_on(cuda, stream, queue_lookup(session, stream, is_bad=True)[0])
    cuda.streamSynchronize(stream)
    report = getattr(session, reporter, lambda: queue_lookup(session, stream))
    with pytest.raises(ep_cuda.Error, match=r"queued earlier has failed.*Gather"):
        report()
    report()


def test_nor_is_it_lost_once_a_later_run_has_been_read(cuda, stream, no_collector):
    session, (feeds, _) = open_lookup(), lookup_case()
    good = {name: session.to_device(fed) for name, fed in feeds.items()}
    bad = good | {"i": session.to_device(feeds["i"] + 5)}
    read_on(cuda, stream, session.run(None, bad, on_device=True, stream=stream)[0])
    session.run(None, good, on_device=True, stream=stream)[0].numpy()
    with pytest.raises(ep_cuda.Error, match="Gather"):
        session.close()
    del good, bad
    cuda.streamDestroy(stream)
    assert not cuda.held()


def test_nor_once_another_session_has_been_fed_its_results(cuda, stream):
    session, follower = open_lookup(), doubler()
    follower.run(None, {"x": follower.to_device(TABLE[:3])}, on_device=True)
    follower.run(None, {"x": queue_lookup(session, stream, is_bad=True)[0]}, on_device=True, stream=stream)
    follower.close()
    with pytest.raises(ep_cuda.Error, match="Gather"):
        session.synchronize()


def test_one_whose_results_were_dropped_concerns_only_synchronize(cuda, stream):
    session = open_lookup()
    queue_lookup(session, stream, is_bad=True)
    cuda.streamSynchronize(stream)
    y, expected = queue_lookup(session, stream)
    with pytest.raises(ep_cuda.Error, match="Gather"):
        session.synchronize()
    assert_same(y.numpy(), expected)


def test_an_overflow_says_how_to_overcome_it(cuda, stream):
    model = overflow.model_of("big = MatMul(x, up) y = MatMul(big, down)")
    session = overflow.half(model, "cuda")
    feeds = {"x": session.to_device(overflow.LARGE["x"])}
    with pytest.raises(ep_cuda.Error, match=r"overflowed float16.*without a stream"):
        session.run(None, feeds, on_device=True, stream=stream)[0].numpy()
    session.run(None, feeds)
    outputs = session.run(None, feeds, on_device=True, stream=stream)
    overflow.assert_close(outputs, overflow.oracle(model, overflow.LARGE))


def test_the_host_is_only_so_far_ahead(cuda, stream, monkeypatch):
    monkeypatch.setattr(stream_queue, "DEPTH", 3)
    session, cases = open_lookup(), [lookup_case(3, seed) for seed in range(9)]
    inputs = [{name: session.to_device(fed) for name, fed in feeds.items()} for feeds, _ in cases]
    calls = calls_from_now(cuda)
    results = [session.run(None, feeds, on_device=True, stream=stream)[0] for feeds in inputs]
    assert calls.count("eventSynchronize") == 6
    assert_same([y.numpy() for y in results], [expected for _, expected in cases])


def test_each_queued_run_draws_its_own_numbers(cuda, stream):
    model = build("r = RandomUniformLike <seed = 1.0> (x)  y = Add(r, x)", {"x": TABLE})
    waiting, session = ep_cuda.InferenceSession(model), ep_cuda.InferenceSession(model)
    feeds = {"x": session.to_device(TABLE)}
    queued = [session.run(None, feeds, on_device=True, stream=stream)[0] for _ in range(4)]
    assert_same([y.numpy() for y in queued], [waiting.run(None, feeds)[0] for _ in queued])


@pytest.mark.parametrize("donates", [True, False])
def test_a_kv_cache_grows_through_queued_steps(cuda, stream, donates):
    shapes = {"past": [2, "n", 8], "new": [2, "s", 8]}
    model = build("y = Concat <axis = 1> (past, new)", dict.fromkeys(shapes, f32(0)), shapes=shapes)
    session, parts = ep_cuda.InferenceSession(model), [random((2, n or 250, 8), seed=n) for n in range(5)]
    past, *rows = map(session.to_device, parts)
    for new in rows:
        feeds = {"past": past, "new": new}
        (past,) = session.run(None, feeds, donate=["past"] * donates, on_device=True, stream=stream)
    assert_same(past.numpy(), np.concatenate(parts, 1))


@pytest.mark.full
def test_a_window_that_slides_in_a_queued_run_is_not_saved_for_a_repetition(cuda, stream):
    """Nothing would keep that copy's memory from other runs until it is made."""
    feeds = gqa.operands([4], 1, 4)
    model = gqa.node(feeds, local_window_size=4, sliding_window_cache=1)
    session = overflow.half(model, "cuda")
    given, copies = {name: session.to_device(fed) for name, fed in feeds.items()}, []
    for behind in None, None, stream:
        calls = calls_from_now(cuda)
        _, *presents = session.run(None, given, donate=gqa.PASTS, on_device=True, stream=behind)
        given |= dict(zip(gqa.PASTS, presents, strict=True))
        copies.append(calls.count("memcpyAsync"))
    assert copies[2] <= copies[1] - len(gqa.PASTS)


@pytest.mark.parametrize("need", ["feed", "output", "count"])
def test_a_run_that_needs_the_host_follows_the_stream_and_waits(cuda, stream, need):
    session = ep_cuda.InferenceSession(two_segments()) if need == "count" else open_lookup()
    feeds, expected = two_segments_case(4) if need == "count" else lookup_case()
    given = {name: fed if need == "feed" else session.to_device(fed) for name, fed in feeds.items()}
    given["x"] = session.to_device(0 * feeds["x"])
    write_on(cuda, stream, given["x"], feeds["x"])
    (y,) = session.run(None, given, on_device=need != "output", stream=stream)
    assert_same(np.asarray(y), expected)


@pytest.mark.parametrize("end", ["close", "del", "shortage"])
def test_results_outlast_their_session_and_its_arena(cuda, stream, no_collector, end):
    session = open_lookup(memory_limit=10_000)
    y, expected = queue_lookup(session, stream)
    if end == "shortage":
        with pytest.raises(ep_cuda.OutOfMemoryError):
            assert_looks_up(session, 4000)
    if end != "del":
        session.close()
    del session
    assert_same(y.numpy(), expected)
    del y
    cuda.streamDestroy(stream)
    assert not cuda.held()


def test_memory_levels_off(cuda, stream, no_collector):
    session, levels = open_lookup(), []
    for seed in range(12):
        read_on(cuda, stream, queue_lookup(session, stream, seed=seed)[0])
        cuda.streamSynchronize(stream)
        levels.append(cuda.bytes_in_use())
    assert levels[4] == levels[-1]


@pytest.mark.parametrize("spelling", ["cuda_stream", "ptr", "protocol", "numpy", "default"])
def test_streams_as_libraries_pass_them(cuda, stream, spelling):
    given = {
        "protocol": SimpleNamespace(__cuda_stream__=lambda: (0, stream)),
        "numpy": np.int64(stream),
        "default": SimpleNamespace(cuda_stream=0),
    }.get(spelling, SimpleNamespace(**{spelling: stream}))
    queue = cuda.default_stream.queue if spelling == "default" else cuda.live[stream][2].queue
    y, expected = queue_lookup(session := open_lookup(), given)
    assert queue and session.stats()["runs"] == 1
    assert_same(y.numpy(), expected)


@pytest.mark.parametrize("bad", ["cuda", True, -1, 0.5, object()])
def test_what_is_no_stream_is_named(bad):
    with pytest.raises(ep_cuda.Error, match="stream must be"):
        open_lookup("cpu").run(None, lookup_case()[0], stream=bad)


def test_a_bad_donation_is_still_named_once_runs_have_been_queued(cuda, stream):
    queue_lookup(session := open_lookup(), stream)
    with pytest.raises(ep_cuda.Error, match="no input named"):
        session.run(None, lookup_case()[0], donate=[["x"]])


def test_a_stream_that_is_being_captured_is_refused(cuda, stream):
    session = open_lookup()
    cuda.streamBeginCapture(stream, THREAD_LOCAL)
    with pytest.raises(ep_cuda.Error, match="being captured"):
        session.run(None, lookup_case()[0], stream=stream)
    assert not cuda.captures[stream].is_void


@pytest.mark.parametrize("kind", ["emulator", "cpu"])
def test_without_a_gpu_the_same_program_works(kind):
    session = open_lookup(kind)
    y, expected = queue_lookup(session, 0)
    assert_same(np.from_dlpack(y), expected)
    with pytest.raises(ep_cuda.Error, match="Gather"):
        np.asarray(queue_lookup(session, 0, is_bad=True)[0])
    session.synchronize()


@pytest.mark.parametrize("architecture", [ARCHITECTURES[0], ARCHITECTURES[-1]])
def test_the_kernel_that_moves_error_words_builds(architecture):
    assert compile_kernel(MOVE, architecture, cubin=True).cubin.startswith(b"\x7fELF")


@pytest.mark.gpu
def test_cupys_work_and_two_sessions_chain_on_a_card():
    import cupy

    first, second, (feeds, expected) = open_lookup(), doubler(), lookup_case(4000)
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin() { for (auto t = clock64(); clock64() < t + 400000000;); }', "spin"
    )
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, i = cupy.asarray(feeds["x"]), cupy.asarray(feeds["i"])
        for _ in range(4):
            stream.synchronize()
            spin((1,), (1,), ())
            (y,) = first.run(None, {"x": x + 0, "i": i}, on_device=True, stream=stream)
            (z,) = second.run(None, {"x": y}, donate=["x"], on_device=True, stream=stream)
            result = -cupy.from_dlpack(z)
        assert not stream.done
        assert_same(result.get(), -2 * expected)
        (bad,) = first.run(None, {"x": x, "i": i + 5}, on_device=True, stream=stream)
        (good,) = first.run(None, {"x": x, "i": i}, on_device=True, stream=stream)
    assert_same(good.numpy(), expected)
    with pytest.raises(ep_cuda.Error, match="Gather"):
        bad.numpy()
