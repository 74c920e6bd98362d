"""A call like an earlier one is not bound again. Any other is, and so meets the usual checks."""

import weakref

import numpy as np
import pytest

import ep_cuda
from ep_cuda.executor import calls
from tests.harness import assert_same
from tests.models import build, i64, random

X = random((3, 8))


@pytest.fixture
def bound(monkeypatch):
    found, request_for = [], calls.request_for
    monkeypatch.setattr(calls, "request_for", lambda *given: found.append(1) or request_for(*given))
    return found


@pytest.fixture
def session(provider):
    shapes = {"a": ["n", 8], "b": ["n", 8]}
    return ep_cuda.InferenceSession(
        build("y = Sub(a, b)  z = Neg(a)", {"a": X, "b": X}, "y z", shapes=shapes), provider
    )


def test_only_the_first_of_each_kind_is_bound(session, bound):
    for seed in range(3):
        a, b = random((3, 8), seed=seed), random((8, 3), seed=9 + seed).T
        assert_same(session.run(None, {"a": a, "b": b}), [a - b, -a])
        assert_same(session.run(None, {"b": a, "a": b}), [b - a, -b])
        assert_same(session.run(["z"], {"a": a, "b": b}), [-a])
        assert_same(session.run(["y"], {"a": a[:2], "b": b[:2]}), [(a - b)[:2]])
        y, _ = session.run(None, {"a": session.to_device(a), "b": b}, on_device=True)
        assert_same(y.numpy(), a - b)
    assert len(bound) == 5


def test_feeds_that_differ_are_still_converted_or_refused(session):
    spent = session.to_device(X)
    session.run(None, {"a": spent, "b": X})
    session.run(None, {"a": spent, "b": X}, donate=["a"])
    for _ in range(2):
        for a in X, X.astype(">f4"), X.tolist():
            assert_same(session.run(["y"], {"a": a, "b": 2 * X}), [-X])
        for a, complaint in (X.astype(np.float64), "dtype"), (np.ma.array(X, mask=X > 0), "masked"):
            with pytest.raises(ep_cuda.Error, match=complaint):
                session.run(["y"], {"a": a, "b": X})
        with pytest.raises(ep_cuda.Error, match="donated"):
            session.run(None, {"a": spent, "b": X})


def test_elements_that_binding_reads_are_read_each_time(provider):
    reshape = ep_cuda.InferenceSession(build("y = Reshape(x, to)", {"x": X, "to": i64([1, 24])}), provider)
    for to in [1, 24], [4, 6], [1, 24]:
        assert_same(reshape.run(None, {"x": X, "to": i64(to)}), [X.reshape(to)])
    cast = ep_cuda.InferenceSession(build("y = Cast <to = 1> (x)", {"x": X > 0}), provider)
    for true in 1, 7:
        (y,) = cast.run(None, {"x": ((X > 0) * np.uint8(true)).view(bool)})
        assert_same(y, (X > 0).astype(np.float32))


def test_no_feed_is_kept(session):
    kept = weakref.ref(a := X.copy())
    session.run(None, {"a": a, "b": X})
    del a
    assert kept() is None
