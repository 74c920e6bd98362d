"""Independent nodes whose shapes or branches depend on data share one wait for the device."""

import numpy as np
import pytest

import ep_cuda
from tests.harness import assert_same
from tests.models import build, f32

X = f32([3, -1, 0, 7, 2])
BOUNDS = range(-2, 8)
CONSTANTS = {f"k{n}": f32(bound) for n, bound in enumerate(BOUNDS)}


def run(provider, pattern, first="", **options):
    """The results, and how often the host waited before the end."""
    nodes = first + " ".join(pattern.replace("#", str(n)) for n in range(len(BOUNDS)))
    model = build(nodes, {"x": X}, " ".join(f"y{n}" for n in range(len(BOUNDS))), CONSTANTS)
    session = ep_cuda.InferenceSession(model, provider, **options)
    session.run(None, {"x": -X})
    return session.run(None, {"x": X}), len(session.explain({"x": X})._segments) - 1


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 1), ({"fuse": False}, 1), ({"memory_limit": 2**24}, 10)]
)
def test_counts(provider, options, expected):
    results, waits = run(provider, "m# = Greater(x, k#) y# = NonZero(m#)", **options)
    assert_same(results, [np.array(np.nonzero(bound < X)) for bound in BOUNDS])
    assert waits == expected


def test_counts_that_follow_from_counts(provider):
    results, waits = run(provider, "m# = Greater(x, k#) c# = Compress(x, m#) y# = NonZero(c#)")
    assert_same(results, [np.array(np.nonzero(X[bound < X])) for bound in BOUNDS])
    assert waits == 2


def test_conditions(provider):
    pattern = """c# = Greater(top, k#) y# = If(c#) <then_branch = a () => (float[] u#) { u# = Neg(x) },
                                                    else_branch = b () => (float[] v#) { v# = Add(x, k#) }>"""
    results, waits = run(provider, pattern, "top = ReduceMax <keepdims = 0> (x) ")
    assert_same(results, [-X if X.max() > bound else X + bound for bound in BOUNDS])
    assert waits == 1
