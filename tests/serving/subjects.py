"""Models for the tests of load and faults, with what NumPy makes of them. They share a few kernels."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ep_cuda
from tests.harness import assert_same
from tests.models import build, f32, i64, random

TABLE = random((5, 8))
PATIENCE = 60  # seconds, after which a test that would hang fails


def lookup(table=TABLE):
    feeds, shapes = {"x": random((1, 8)), "i": i64([0])}, {"x": ["n", 8], "i": ["n"]}
    nodes = "rows = Gather(w, i)  s = Add(rows, x)  y = Round(s)"
    return build(nodes, feeds, "y", {"w": table}, shapes=shapes)


def lookup_case(rows=3, seed=0, table=TABLE):
    feeds = {"x": random((rows, 8), seed=seed) * 9, "i": (np.arange(rows) + seed) % 5}
    return feeds, (table[feeds["i"]] + feeds["x"]).round()


def assert_looks_up(session, rows=3, seed=0, table=TABLE):
    feeds, expected = lookup_case(rows, seed, table)
    assert_same(session.run(None, feeds), [expected])


def queue_lookup(session, stream, rows=3, seed=0, is_bad=False):
    """The result, which is not waited for, and what it should be."""
    feeds, expected = lookup_case(rows, seed)
    feeds = {"x": session.to_device(feeds["x"]), "i": session.to_device(feeds["i"] + 5 * is_bad)}
    return session.run(None, feeds, on_device=True, stream=stream)[0], expected


def open_lookup(provider="cuda", **options):
    return ep_cuda.InferenceSession(lookup(), provider, **options)


def elsewhere(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


def two_segments():
    """The host must read `count` before the second segment, which has a constant and still needs `s`."""
    nodes = """s = Add(x, w)  count = Cast <to = 7> (n)  steps = Range(zero, count, one)
               wide = Unsqueeze(steps, axis)  floats = Cast <to = 1> (wide)  y = Add(s, floats)"""
    constants = {"w": TABLE[0], "zero": i64(0), "one": i64(1), "axis": i64([1])}
    return build(nodes, {"x": TABLE[0], "n": f32(1)}, "y", constants)


def two_segments_case(count, seed=0):
    x = random(8, seed=seed)
    return {"x": x, "n": f32(count)}, x + TABLE[0] + np.arange(count, dtype=np.float32)[:, None]


def counter():
    nodes = """y = Loop(n, , x) <body = b (int64 i, bool c, float[8] u) => (bool d, float[8] v) {
                   d = Identity(c)  v = Add(u, ones) }>"""
    return build(nodes, {"n": i64(1), "x": TABLE[0]}, "y", {"ones": np.ones(8, np.float32)})


def assert_counts(session, count):
    assert_same(session.run(None, {"n": i64(count), "x": f32([0] * 8)}), [f32([count] * 8)])


ENDLESS = {"n": i64(2**62), "x": TABLE[0]}


class Gate:
    """Holds up the threads that pass it, until it is opened."""

    def __init__(self):
        self._arrivals, self._is_open = threading.Semaphore(0), threading.Event()

    def __call__(self):
        self._arrivals.release()
        assert self._is_open.wait(PATIENCE)

    def await_arrivals(self, count=1):
        assert all(self._arrivals.acquire(timeout=PATIENCE) for _ in range(count))

    def has_another_arrival(self):
        return self._arrivals.acquire(timeout=0.2)

    def open(self):
        self._is_open.set()


def gate_at(cuda, call):
    """For all threads but this one."""
    gate, own = Gate(), threading.get_ident()
    cuda.before_call = lambda name: name == call and threading.get_ident() != own and gate()
    return gate


def gate_before(monkeypatch, holder, name):
    gate, own, function = Gate(), threading.get_ident(), getattr(holder, name)

    def held_up(*arguments, **options):
        if threading.get_ident() != own:
            gate()
        return function(*arguments, **options)

    monkeypatch.setattr(holder, name, held_up)
    return gate


def in_threads(work, count=16):
    start = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda number: (start.wait(), work(number)), range(count)))
