"""A KV cache that is not donated shares programs too, and no array that the caller holds ever changes."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ep_cuda
from tests.executor.test_kv_caches import APPEND, READ, feeds_for, model_of, rows
from tests.harness import assert_same
from tests.loops.decoding import compiled_late, programs_of
from tests.models import build, i64, random


def extended(session, past, seed, **options):
    return session.run(["present"], feeds_for(past, rows(1, seed)), on_device=True, **options)[0]


def contents(*seeds):
    return np.concatenate([rows(3), *(-rows(1, seed) for seed in seeds)], 2)


def chain(provider):
    """A session, and caches of which the last two share their memory."""
    session = ep_cuda.InferenceSession(model_of(APPEND), provider)
    caches = [session.to_device(rows(3))]
    for seed in 1, 2, 3:
        caches.append(extended(session, caches[-1], seed))
    assert caches[-1]._storage is caches[-2]._storage
    return session, *caches[-2:]


@pytest.mark.parametrize(("past", "on_device"), [("host", False), ("device", False), ("device", True)])
def test_a_loop_through_several_capacities(provider, past, on_device):
    session = ep_cuda.InferenceSession(model_of(APPEND + READ, "present latest flag total"), provider)
    expected, present, held = rows(0), rows(0), []
    for seed, count in enumerate([1, 1, 1, 1, 249, 1, 1, 1, 1, 1]):
        fed = session.to_device(present) if past == "device" and type(present) is np.ndarray else present
        feeds, length = feeds_for(fed, rows(count, seed)), expected.shape[2]
        mask, expected = feeds["mask"], np.concatenate([expected, -feeds["new"]], 2)
        names = None if count == 1 else ["present"]
        present, *others = session.run(names, feeds, on_device=["present"] * on_device)
        if count == 1:
            assert_same(others, [expected[:, :, -1:], mask[:, length], mask[:, -1:] * length])
        held.append((present, expected))
    assert_same([np.asarray(found) for found, _ in held], [expected for _, expected in held])
    assert programs_of(session) == 5


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("prompt", [1, 6])
def test_a_thousand_tokens_take_few_programs_and_no_compile(recorded, prompt, on_device):
    session = ep_cuda.InferenceSession(model_of(APPEND + READ, "present latest flag total"))

    def loop():
        past = rows(0)
        for count in prompt, *[1] * 1000:
            past, *_ = session.run(None, feeds_for(past, rows(count)), on_device=["present"] * on_device)
            yield

    assert compiled_late(recorded, loop()) == 0
    assert programs_of(session) == 4 + (prompt == 1)


def test_one_past_may_be_continued_twice(provider):
    session, earlier, past = chain(provider)
    first, second, third = (extended(session, *pair) for pair in ((past, 4), (past, 5), (earlier, 6)))
    caches = [earlier, past, first, second, third, extended(session, first, 7), extended(session, second, 8)]
    seeds = [(), (3,), (3, 4), (3, 5), (6,), (3, 4, 7), (3, 5, 8)]
    assert_same([cache.numpy() for cache in caches], [contents(1, 2, *each) for each in seeds])


def test_threads_may_continue_one_past_in_their_own_sessions(provider):
    sessions = [chain(provider)[0] for _ in range(4)]
    _, _, past = chain(provider)
    with ThreadPoolExecutor(4) as pool:
        presents = list(pool.map(extended, sessions, [past] * 4, range(4)))
    assert_same([x.numpy() for x in presents], [contents(1, 2, 3, seed) for seed in range(4)])


@pytest.mark.parametrize("written", [0, 1])
def test_an_export_is_dense_and_its_own(written):
    session, *caches = chain("emulator")
    exported, expected = np.from_dlpack(caches[written]), [contents(1, 2), contents(1, 2, 3)]
    assert exported.flags.c_contiguous
    later = extended(session, caches[written], 4)
    # Older NumPy marks whatever it imports as read-only.
    ctypes.memmove(exported.ctypes.data, np.full_like(exported, 7).tobytes(), exported.nbytes)
    assert_same(later.numpy(), np.concatenate([expected[written], -rows(1, 4)], 2))
    expected[written][...] = 7
    assert_same([cache.numpy() for cache in caches], expected)


def test_donating_one_cache_spares_those_that_share_its_memory(provider):
    session, earlier, past = chain(provider)
    other = extended(session, earlier, 4, donate=["past"])
    assert_same([other.numpy(), past.numpy()], [contents(1, 2, 4), contents(1, 2, 3)])
    with pytest.raises(ep_cuda.Error, match="donated"):
        earlier.numpy()


def test_explaining_takes_no_room(provider):
    session, _, past = chain(provider)
    report = session.explain(feeds_for(past, rows(1)), on_device=True).to_dict()
    assert (report["cache_lengths"], report["arena_bytes"]) == ([2, 255], 0)
    assert extended(session, past, 4)._storage is past._storage


@pytest.mark.parametrize("change", ["update_inplace", "bound as an output", "through its address"])
def test_changing_an_ortvalue_changes_no_other(ort, change):
    _, *caches = chain(ort.environment.installed.provider)
    earlier, later = (ort.OrtValue(cache, ort.memory.find_gpu("cuda", 0)) for cache in caches)
    negated = ort.InferenceSession(build("y = Neg(x)", {"x": contents(1, 2)}).SerializeToString())
    binding = negated.io_binding()
    binding.bind_cpu_input("x", contents(1, 2))
    if change == "update_inplace":
        earlier.update_inplace(-contents(1, 2))
    elif change == "bound as an output":
        binding.bind_ortvalue_output("y", earlier)
    else:
        binding.bind_output("y", "cuda", 0, np.float32, earlier.shape(), earlier.data_ptr())
    if change != "update_inplace":
        negated.run_with_iobinding(binding)
    assert_same([earlier.numpy(), later.numpy()], [-contents(1, 2), contents(1, 2, 3)])


def test_slices_of_a_longer_array_share_a_program(provider):
    session, whole = ep_cuda.InferenceSession(model_of(APPEND), provider), rows(12)
    stored = session.to_device(whole)
    stored._lend_to(None)
    for length in range(3, 12):
        layout = stored._layout._replace(nbytes=stored._layout.nbytes - (12 - length) * 32)
        past = ep_cuda.DeviceArray(stored._storage, layout, (2, 3, length, 8))
        assert_same(
            extended(session, past, 1).numpy(), np.concatenate([whole[:, :, :length], -rows(1, 1)], 2)
        )
    assert programs_of(session) == 2
    assert_same(stored.numpy(), whole)


def test_runs_that_are_no_loop_get_exact_programs(recorded):
    session = ep_cuda.InferenceSession(model_of(APPEND))
    for length in 40, 40, 7, 90:
        session.run(None, feeds := feeds_for(rows(length), rows(1)))
        assert session.explain(feeds).to_dict()["cache_lengths"] is None


def test_large_rows_get_little_room(recorded):
    frame = np.zeros((1, 1 << 19), np.float32)
    model = build("y = Concat<axis=0>(x, new)", {"x": frame, "new": frame}, shapes={"x": ["n", 1 << 19]})
    session, frames = ep_cuda.InferenceSession(model), frame
    for _ in range(4):
        (frames,) = session.run(None, {"x": frames, "new": frame})
    assert session.explain({"x": frames, "new": frame}).to_dict()["cache_lengths"] == [2, 7]


@pytest.mark.parametrize("on_device", [False, True])
def test_a_loop_within_a_tight_memory_limit(provider, on_device):
    session, past = ep_cuda.InferenceSession(model_of(APPEND), provider, memory_limit=20_000), rows(3)
    for seed in 1, 2, 3, 4:
        (past,) = session.run(None, feeds_for(past, rows(1, seed)), on_device=on_device)
    assert_same(np.asarray(past), contents(1, 2, 3, 4))


LENGTH = "s = Shape(past) n = Gather(s, two) "
TABLES = {"short": random((9, 4)), "long": random((600, 4)), "limit": i64(7), "first": i64([0])}
DIVIDED = {
    "a slice of a table that ends": (
        "start = Unsqueeze(n, first) stop = Add(start, one) y = Slice(short, start, stop, first)",
        lambda n: TABLES["short"][n : n + 1],
    ),
    "a table that is chosen by the length": (
        """is_long = Greater(n, limit) table = If(is_long) <
            then_branch = a () => (float[] u) { u = Identity(long) },
            else_branch = b () => (float[] v) { v = Identity(short) }>
        y = Gather(table, n)""",
        lambda n: TABLES["long" if n > 7 else "short"][n],
    ),
}


@pytest.mark.parametrize("case", DIVIDED)
def test_a_comparison_divides_the_lengths_where_its_answer_changes(provider, case):
    nodes, expect = DIVIDED[case]
    constants = TABLES | {"one": i64(1), "two": i64(2)}
    shapes = {"past": [2, 3, "n", 8]}
    model = build(
        APPEND + LENGTH + nodes, {"past": rows(1), "new": rows(1)}, "present y", constants, shapes=shapes
    )
    session = ep_cuda.InferenceSession(model, provider)
    for _ in range(2):
        past = rows(2)
        while (length := past.shape[2]) < 30:
            past, y = session.run(None, {"past": past, "new": rows(1)})
            assert_same(y, expect(length))
    assert programs_of(session) <= 4  # for the first run, and below, at and above the limit


def test_donated_cross_attention_caches_are_returned_where_they_lie(provider):
    inputs = dict.fromkeys(["past", "new", "keys", "values"], rows(1))
    shapes = {"past": [2, 3, "n", 8], "keys": [2, 3, "e", 8], "values": [2, 3, "e", 8]}
    model = build(APPEND + "k = Identity(keys) v = Identity(values)", inputs, "present k v", shapes=shapes)
    session = ep_cuda.InferenceSession(model, provider)
    for length in 5, 9:
        feeds = {"past": rows(3), "new": rows(1)} | {
            n: session.to_device(rows(length)) for n in ("keys", "values")
        }
        storage = feeds["keys"]._storage
        _, keys, values = session.run(None, feeds, donate=["keys"], on_device=["k", "v"])
        assert keys._storage is storage and values._storage is not feeds["values"]._storage
        assert_same([keys.numpy(), values.numpy()], [rows(length)] * 2)
    assert programs_of(session) == 1
