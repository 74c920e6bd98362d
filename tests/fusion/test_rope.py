"""A rotary embedding is one launch, which it shares with its neighbours."""

import pytest

from tests.fusion.graphs import graph, verify
from tests.models import random

FEEDS = {"x": random((2, 5, 3, 16)), "cos": random((2, 1, 5, 16)), "sin": random((2, 1, 5, 16), seed=1)}
HEADS = "h = Transpose<perm=[0,2,1,3]>(x) "
SLICES = "a = Slice(h, {0}, {8}, {3}) b = Slice(h, {8}, {99}, {-1}) "
TURN = "n = Neg(b) r = Concat<axis=-1>(n, a) "
SUM = "c = Mul(h, cos) s = Mul(r, sin) y = Add(c, s)"
INTERLEAVED = """a = Slice(h, {0}, {16}, {3}, {2}) b = Slice(h, {1}, {16}, {3}, {2}) n = Neg(b)
    u = Unsqueeze(n, {-1}) w = Unsqueeze(a, {4}) j = Concat<axis=4>(u, w) r = Reshape(j, {0,0,0,-1}) """


@pytest.mark.parametrize(
    "nodes",
    [
        SLICES + TURN + SUM,
        "a, b = Split<axis=3, num_outputs=2>(h) " + TURN + SUM,
        INTERLEAVED + SUM,
        SLICES + "n = Neg(b) y = Concat<axis=3>(n, a)",
    ],
    ids=["slices", "split", "interleaved", "turn alone"],
)
def test_spellings(check, nodes):
    verify(check, graph(HEADS + nodes, FEEDS, shapes={"x": (2, "tokens", 3, 16)}), FEEDS, 1)


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        (SLICES + TURN + SUM, "y r n"),
        (SLICES + "n = Neg(a) r = Concat<axis=-1>(n, b) " + SUM, "y"),
        (SLICES.replace("{8}", "{6}") + TURN + SUM, "y"),
        (SLICES + "n = Neg(b) y = Concat<axis=2>(n, a)", "y"),
        ("a = Slice(h, {0,4}, {8,-9}, {3,2}, {1,-1}) b = Slice(h, {8}, {16}, {3}) " + TURN + SUM, "y"),
        (INTERLEAVED.replace("axis=4", "axis=3") + SUM, "y"),
    ],
    ids=["parts returned", "not swapped", "uneven", "other axis", "rows reversed", "stacked otherwise"],
)
def test_lookalikes(check, nodes, outputs):
    verify(check, graph(HEADS + nodes, FEEDS, outputs), FEEDS)


def test_a_part_of_each_head(check):
    feeds = FEEDS | {"x": random((2, 5, 3, 32))}
    nodes = (
        "t = Transpose<perm=[0,2,1,3]>(x) h, rest, other = Split<axis=3>(t, {16,8,8}) " + SLICES + TURN + SUM
    )
    verify(check, graph(nodes + " z = Concat<axis=3>(y, rest)", feeds, "z"), feeds, 1)


@pytest.mark.full
def test_halves_and_no_tokens(check):
    feeds = {name: array.astype("float16") for name, array in FEEDS.items()}
    shapes = {"x": (2, "tokens", 3, 16), "cos": (2, 1, "tokens", 16), "sin": (2, 1, "tokens", 16)}
    model = graph(HEADS + SLICES + TURN + SUM, feeds, shapes=shapes)
    verify(check, model, feeds, 1, tolerance=4e-3)
    empty = {"x": feeds["x"][:, :0], "cos": feeds["cos"][:, :, :0], "sin": feeds["sin"][:, :, :0]}
    verify(check, model, empty, 0)


def test_into_a_cache(check):
    feeds = FEEDS | {"past": random((2, 3, 4, 16))}
    model = graph(HEADS + SLICES + TURN + SUM + " z = Concat<axis=2>(past, y)", feeds, "z")
    verify(check, model, feeds, 1)


@pytest.mark.parametrize(
    ("outputs", "to", "count"),
    [("y", 10, 1), pytest.param("y r", 10, 3, marks=pytest.mark.full), ("y", 11, 3)],
    ids=["back", "also returned", "to another type"],
)
def test_the_op_between_casts(check, outputs, to, count):
    feeds = {"x": FEEDS["x"].astype("float16"), "cos": random((2, 3, 6)), "sin": random((2, 3, 6), seed=1)}
    nodes = f"""w = Cast<to=1>(x) r = RotaryEmbedding<rotary_embedding_dim=12>(w, cos, sin)
                y = Cast<to={to}>(r)"""
    verify(check, graph(nodes, feeds, outputs, opset=23), feeds, count, tolerance=1e-3)
