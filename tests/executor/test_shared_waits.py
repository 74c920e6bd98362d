"""Where very many shapes or branches depend on data, independent ones share a wait for the device."""

import numpy as np
import pytest

import ep_cuda
from bench.models.long_graphs import counts
from ep_cuda.graph.analysis import schedule
from tests.api.custom_ops import model, own_registry  # noqa: F401
from tests.harness import assert_same
from tests.models import build, f32

X = f32([3, -1, 0, 7, 2])
BOUNDS = range(-2, 8)
CONSTANTS = {f"k{n}": f32(bound) for n, bound in enumerate(BOUNDS)}


@pytest.fixture
def one_wait(monkeypatch):
    """As if the graph were very long."""
    monkeypatch.setattr(schedule, "_MOST_WAITS", 1)


def run(provider, pattern, first="", **options):
    """The results, and how often the host waited before the end."""
    nodes = first + " ".join(pattern.replace("#", str(n)) for n in range(len(BOUNDS)))
    graph = build(nodes, {"x": X}, " ".join(f"y{n}" for n in range(len(BOUNDS))), CONSTANTS)
    session = ep_cuda.InferenceSession(graph, provider, **options)
    session.run(None, {"x": -X})
    return session.run(None, {"x": X}), len(session.explain({"x": X})._segments) - 1


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 1), ({"fuse": False}, 1), ({"memory_limit": 2**24}, 10)]
)
def test_counts(provider, one_wait, options, expected):
    results, waits = run(provider, "m# = Greater(x, k#) y# = NonZero(m#)", **options)
    assert_same(results, [np.array(np.nonzero(bound < X)) for bound in BOUNDS])
    assert waits == expected


def test_counts_that_follow_from_counts(provider, one_wait):
    results, waits = run(provider, "m# = Greater(x, k#) c# = Compress(x, m#) y# = NonZero(c#)")
    assert_same(results, [np.array(np.nonzero(X[bound < X])) for bound in BOUNDS])
    assert waits == 2


def test_conditions(provider, one_wait):
    """Of branches whose shapes differ, which the host must choose between."""
    pattern = """c# = Greater(top, k#) y# = If(c#) <then_branch = a () => (float u#) { u# = Neg(top) },
                                                    else_branch = b () => (float[] v#) { v# = Add(x, k#) }>"""
    results, waits = run(provider, pattern, "top = ReduceMax <keepdims = 0> (x) ")
    assert_same(results, [np.array(-X.max()) if X.max() > bound else X + bound for bound in BOUNDS])
    assert waits == 1


def test_a_few_waits_cost_no_memory_and_many_are_shared(provider):
    _, waits = run(provider, "m# = Greater(x, k#) y# = NonZero(m#)")
    graph, feeds = counts(2 * 192)
    assert (waits, len(ep_cuda.InferenceSession(graph, provider).explain(feeds)._segments) - 1) == (10, 64)


def test_registered_ops_keep_their_order(provider, one_wait):
    source = """__device__ float kept;
    __global__ void Keep(const float* x, float* y, int64_t keeps, int64_t n) {
      if (threadIdx.x) return;
      if (keeps) kept = x[0];
      for (int i = 0; i < n; ++i) y[i] = x[i] - kept;
    }"""
    ep_cuda.register_op("my", "Keep", source, dtypes={"T": ["float32"]}, attributes={"keeps": 0})
    nodes = "a = NonZero(x)  p = my.Keep <keeps = 1> (x)  q = my.Keep(x)  b = NonZero(q)"
    session = ep_cuda.InferenceSession(model("(float[5] x) => (a, p, b)", nodes), provider)
    assert_same(session.run(None, {"x": X})[2], np.array(np.nonzero(X - X[0])))
