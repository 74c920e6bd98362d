import numpy as np
import onnx
import pytest

import ep_cuda
from ep_cuda.registry.experts import grouped
from tests.models import FLOATS, Sample, dtypes, one_node, random

IS_KNOWN = onnx.defs.has("GroupedMatMul")
pytestmark = pytest.mark.skipif(not IS_KNOWN, reason="this onnx lacks the op")


def whole(shape, dtype, seed=0):
    """Small whole floats, whose sums are exact in float32 and so test the one rounding of a half type."""
    return (random(shape, "int8", seed) // 4).astype(dtype)


def routes(tokens, per_token, groups, dtype="int64"):
    """Uneven: the first groups are crowded, and some stay empty."""
    return (np.random.default_rng(0).random((tokens, per_token)) ** 4 * groups).astype(dtype)


def grouped_model(indices, groups, k, columns, dtype="float32", transposed=0, has_bias=True):
    x, w = whole((len(indices), k), dtype), whole((groups, k, columns), dtype, 1)
    feeds = {"x": x, "w": w.swapaxes(1, 2).copy() if transposed else w, "i": indices}
    feeds |= {"b": whole((groups, columns), dtype, 2)} if has_bias else {}
    return one_node("GroupedMatMul", feeds, opset=29, transB=transposed), feeds


def check_grouped(check, *arguments, transposed=0, **options):
    model, feeds = grouped_model(*arguments, transposed=transposed, **options)
    x, w, indices = feeds["x"].astype(float), feeds["w"].astype(float), feeds["i"]
    expected = np.einsum("mk,msnk->msn" if transposed else "mk,mskn->msn", x, w[indices])
    expected += feeds["b"].astype(float)[indices] if "b" in feeds else 0
    check(model, feeds, [expected.astype(feeds["x"].dtype)])


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("tokens", [2, 67], ids=["streamed", "tiled"])
@pytest.mark.parametrize("dtype", dtypes(FLOATS, ["float32"]))
def test_each_dtype(check, dtype, tokens, transposed):
    check_grouped(check, routes(tokens, 3, 7), 7, 203, 77, dtype, transposed=transposed)


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("tokens", [0, 1, 40])
@pytest.mark.parametrize(("k", "columns"), [(64, 32), (1, 5), (5, 1), (0, 3), (3, 0)])
def test_edge_sizes(check, tokens, k, columns, transposed):
    indices = routes(tokens, 2, 3, "int32")
    check_grouped(check, indices, 3, k, columns, transposed=transposed, has_bias=not k)


def test_more_groups_than_a_block_has_threads(check):
    check_grouped(check, 600 - routes(700, 2, 601), 601, 3, 2)


@pytest.mark.full
@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("side", [64, 128])
def test_larger_tiles(check, monkeypatch, side, transposed):
    monkeypatch.setattr(grouped, "tile_sides", lambda dtype: [side])
    check_grouped(check, routes(150, 2, 3), 3, 43, 133, transposed=transposed)


def test_weights_that_a_token_does_not_select_never_reach_it(check):
    model, feeds = grouped_model(routes(40, 1, 2), 2, 5, 3, has_bias=False)
    feeds["w"][1] = np.nan
    check(model, feeds, [np.einsum("mk,mskn->msn", feeds["x"], feeds["w"][feeds["i"]])])


@pytest.mark.parametrize("tokens", [2, 67], ids=["streamed", "tiled"])
@pytest.mark.parametrize("index", [-1, 7, 2**32])
def test_a_group_out_of_range(provider, tokens, index):
    model, feeds = grouped_model(routes(tokens, 3, 7), 7, 5, 4)
    feeds["i"][1, 1] = index
    session = ep_cuda.InferenceSession(model, provider)
    assert session.explain(feeds).to_dict()["host_syncs"] == 0
    with pytest.raises(ep_cuda.Error, match="out of range for 7 groups"):
        session.run(None, feeds)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("x", (4, 6)), ("x", (3, 5)), ("w", (5, 4)), ("i", (4,)), ("b", (4,)), ("b", (2, 4))],
    ids=str,
)
def test_shapes_that_do_not_fit(name, shape):
    _, feeds = grouped_model(routes(4, 2, 3), 3, 5, 4)
    feeds[name] = np.zeros(shape, feeds[name].dtype)
    with pytest.raises(ep_cuda.Error, match=r"do not fit|the bias has shape"):
        ep_cuda.InferenceSession(one_node("GroupedMatMul", feeds, opset=29), "emulator")


def sample(tokens, transposed, dtype, wide):
    inputs = {"x": (tokens, 256), "w": (4, 256, 256), "i": routes(tokens, 2, 4)}
    nodes = f"y = GroupedMatMul <transB = {transposed}> (x, w, i)"
    return Sample(nodes, inputs, dtypes=(dtype,) if IS_KNOWN else (), opset=29, wide=wide, sectors=1.01)


SAMPLES = [sample(1, 0, "float16", 0.84), sample(1, 1, "float32", 0.88), sample(64, 0, "float32", 0.87)]
