import numpy as np
import pytest

import ep_cuda
from ep_cuda.registry import product_tiles
from tests.models import FLOATS, Sample, build, dtypes, f32, i64, one_node, random

EVERY = [*FLOATS, "int32", "int64", "uint32", "uint64"]


def operand(shape, dtype, seed=0):
    """Small whole floats, whose products are exact in float32 and so test the one rounding of a half type."""
    return (random(shape, "int8", seed) // 4).astype(dtype) if dtype in FLOATS else random(shape, dtype, seed)


def product(a, b):
    with np.errstate(over="ignore"):
        return np.asarray(a.astype(float) @ b.astype(float) if a.dtype.name in FLOATS else a @ b).astype(
            a.dtype
        )


@pytest.fixture(params=[128, 64, 32])
def tile(request, monkeypatch):
    """Small products would always choose the small tile."""
    sides = product_tiles._tile_sides
    monkeypatch.setattr(product_tiles, "_tile_sides", lambda family: [min(request.param, max(sides(family)))])


@pytest.mark.parametrize("dtype", dtypes(EVERY, ["float32"]))
@pytest.mark.parametrize("sizes", [(136, 72, 132), (131, 43, 67)], ids=str)
def test_each_tile_with_each_operand_layout(check, tile, dtype, sizes):
    rows, depth, columns = sizes
    a, b = operand((rows, depth), dtype), operand((depth, columns), dtype, 1)
    feeds = {"a": a, "b": b, "at": a.T.copy(), "bt": b.T.copy()}
    nodes = """p = Transpose(at)  q = Transpose(bt)
               w = MatMul(a, b)  x = MatMul(p, b)  y = MatMul(a, q)  z = MatMul(p, q)"""
    check(build(nodes, feeds, "w x y z"), feeds, [product(a, b)] * 4)


@pytest.mark.parametrize("dtype", dtypes(EVERY, ["float32", "float16", "int64"]))
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (3, 5, 4)),
        ((3, 4, 5), (5,)),
        ((2, 3, 20, 9), (9, 33)),
        ((20, 9), (2, 9, 33)),
        ((2, 1, 7, 40), (3, 40, 6)),
        ((2, 6, 1), (1, 1, 1, 8)),
        ((1, 70), (70, 1)),
        ((0, 4), (4, 3)),
    ],
    ids=str,
)
def test_broadcast_batches_and_vectors(check, dtype, a, b):
    feeds = {"a": operand(a, dtype), "b": operand(b, dtype, 1)}
    check(one_node("MatMul", feeds), feeds, [product(*feeds.values())])


def test_operand_with_no_contiguous_axis(check):
    x = operand((10, 14), "float32")
    constants = {"s": i64([0, 0]), "e": i64([99, 99]), "k": i64([2, 2])}
    model = build("v = Slice(x, s, e, , k)  t = Transpose(v)  y = MatMul(v, t)", {"x": x}, "y", constants)
    check(model, {"x": x}, [x[::2, ::2] @ x[::2, ::2].T])


def test_an_empty_depth_gives_zeros_in_a_used_buffer(check):
    feeds = {"x": f32(np.ones((2, 3))), "a": f32(np.ones((2, 0))), "b": f32(np.ones((0, 3)))}
    nodes = "t = Add(x, x)  u = Mul(t, x)  s = ReduceSum(u)  m = MatMul(a, b)  y = Add(m, s)"
    check(build(nodes, feeds), feeds, [f32(np.full((2, 3), 12))])


def test_an_infinity_stays_in_its_row(check):
    a, b = operand((33, 35), "float32"), np.ones((35, 34), "float32")
    a[32, 34] = np.inf
    check(one_node("MatMul", {"a": a, "b": b}), {"a": a, "b": b}, [product(a, b)])


def test_attention_reads_its_transposes_as_strides(provider):
    feeds = {"q": random((2, 37, 4, 32)), "k": random((2, 37, 4, 32), seed=1)}
    nodes = (
        "a = Transpose <perm = [0, 2, 1, 3]> (q)  b = Transpose <perm = [0, 2, 3, 1]> (k)  y = MatMul(a, b)"
    )
    session = ep_cuda.InferenceSession(build(nodes, feeds), provider, precision="fp32")
    expected = np.einsum("bihd,bjhd->bhij", *(x.astype(float) for x in feeds.values()))
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=2e-5)
    assert len(session.explain(feeds).to_dict()["launches"]) == 1


# One for each tile.
SAMPLES = [
    Sample("y = MatMul(a, b)", {"a": (1408, 32), "b": (32, 1536)}, dtypes=("float32",), wide=1),
    Sample("y = MatMul(a, b)", {"a": (704, 32), "b": (32, 768)}, dtypes=("float32",), wide=1),
    Sample("y = MatMul(a, b)", {"a": (128, 64), "b": (64, 384)}, dtypes=("float32",), wide=1),
    Sample("y = MatMul(a, b)", {"a": (1408, 32), "b": (32, 1536)}, dtypes=("float16",), wide=0, sectors=1.17),
]
