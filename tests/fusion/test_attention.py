"""Attention is one launch however it is spelled, and gives what the spelling says."""

import numpy as np
import pytest

from tests.fusion.graphs import expected, graph, verify
from tests.harness import launches
from tests.models import random

BATCH, HEADS, QUERIES, KEYS, SIZE = 2, 4, 5, 7, 16
MASK = random((BATCH, 1, QUERIES, KEYS), "bool")
MASK[0, 0, 1] = False  # the spellings differ on this row
FEEDS = {
    "query": random((BATCH, QUERIES, HEADS, SIZE)),
    "key": random((BATCH, KEYS, HEADS, SIZE), seed=1),
    "value": random((BATCH, KEYS, HEADS, SIZE), seed=2),
    "mask": MASK,
    "bias": random((1, HEADS, QUERIES, KEYS)),
}
HEADS_FIRST = """q = Transpose<perm=[0,2,1,3]>(query) k = Transpose<perm=[0,2,1,3]>(key)
                 v = Transpose<perm=[0,2,1,3]>(value) kt = Transpose<perm=[0,1,3,2]>(k) """
TOKENS_FIRST = " t = Transpose<perm=[0,2,1,3]>(o) y = Reshape(t, {0,0,-1})"
SCORES = "s = MatMul(q, kt) "
WEIGHTING = " p = Softmax<axis=-1>(m) o = MatMul(p, v)"
SCALED = SCORES + "d = Div(s, #4) m = Add(d, bias)" + WEIGHTING
FOLDED = """fq = Reshape(q, {8,5,16}) fk = Reshape(k, {8,7,16}) fv = Reshape(v, {8,7,16})
            ft = Transpose<perm=[0,2,1]>(fk) s = MatMul(fq, ft) """
UNFOLDED = " p = Softmax<axis=-1>(m) fo = MatMul(p, fv) o = Reshape(fo, {2,4,5,16})"
SPELLINGS = {
    "divided scores": SCALED,
    "scaled inputs": """r = Reshape(k, {-1,7,16}) u = Transpose<perm=[0,2,1]>(r) w = Reshape(u, {2,4,16,7})
        a = Mul(q, #0.5) b = Mul(#0.5, w) s = MatMul(a, b) m = Add(bias, s)"""
    + WEIGHTING,
    "scaled before the views": """a = Div(query, #4) b = Transpose<perm=[0,2,1,3]>(a) s = MatMul(b, kt)
        m = Add(s, bias)"""
    + WEIGHTING,
    "finite mask": SCORES + "w = Where(mask, #0, #-3.4e38) m = Add(s, w)" + WEIGHTING,
    "infinite mask": SCORES + "w = Where(mask, #0, #-inf) m = Add(s, w)" + WEIGHTING,
    "zeroed": SCORES
    + """w = Where(mask, #0, #-inf) m = Add(s, w) p = Softmax(m) n = IsNaN(p) z = Where(n, #0, p)
         o = MatMul(z, v)""",
    "capped and selected": SCORES + "c = Tanh(s) e = Mul(c, s) m = Where(mask, e, #-1e9)" + WEIGHTING,
    "Einsum": """s = Einsum<equation="bqhd,bkhd->bhqk">(query, key) d = Div(s, #4) m = Add(d, bias)
        p = Softmax(m) e = Einsum<equation="bhqk,bkhd->bqhd">(p, value) o = Transpose<perm=[0,2,1,3]>(e)""",
    "folded": FOLDED + "m = Mul(s, #0.25)" + UNFOLDED,
    "folded but for the mask": FOLDED
    + "d = Mul(s, #0.25) u = Reshape(d, {2,4,5,7}) a = Add(u, bias) m = Reshape(a, {8,5,7})"
    + UNFOLDED,
    "folded with its mask": FOLDED
    + "d = Mul(s, #0.25) e = Expand(bias, {2,4,5,7}) f = Reshape(e, {8,5,7}) m = Add(d, f)"
    + UNFOLDED,
}


def attention(nodes, feeds=FEEDS, outputs="y", **options):
    return graph(HEADS_FIRST + nodes + TOKENS_FIRST, feeds, outputs, **options)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(check, spelling):
    verify(check, attention(SPELLINGS[spelling]), FEEDS, 1)


@pytest.mark.parametrize(("axis", "is_fused"), [(3, True), (2, False)])
def test_softmax_of_opset_11_spans_all_axes_from_its_own(check, axis, is_fused):
    model = attention(SCALED.replace("axis=-1", f"axis={axis}"), opset=11)
    verify(check, model, FEEDS)
    assert (len(launches(model, FEEDS)) == 1) == is_fused


def test_halves_around_a_softmax_in_float(check):
    feeds = FEEDS | {name: FEEDS[name].astype(np.float16) for name in ("query", "key", "value")}
    nodes = """c = Cast<to=1>(s) m = Add(c, bias) p = Softmax(m) h = Cast<to=10>(p) o = MatMul(h, v)"""
    verify(check, attention(SCORES + nodes, feeds), feeds, 1, tolerance=1e-2)


def test_a_masks_own_arithmetic_is_done_once(check):
    nodes = "c = Cast<to=1>(mask) i = Sub(#1, c) w = Mul(i, #-3.4e38) d = Div(s, #4) m = Add(d, w)"
    verify(check, attention(SCORES + nodes + WEIGHTING), FEEDS, 2)


def test_any_length_and_a_mask_whose_length_has_another_name(check):
    shapes = dict.fromkeys(("key", "value"), ("batch", "keys", HEADS, SIZE))
    shapes |= {"query": ("batch", "queries", HEADS, SIZE), "bias": (1, HEADS, None, None)}
    model = attention(SCALED, shapes=shapes)
    verify(check, model, FEEDS, 1)
    verify(check, model, FEEDS | {"bias": FEEDS["bias"][:, :, :1, :1]}, 1)
    verify(check, model, FEEDS | {"query": FEEDS["query"][:, :1]}, 1)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
@pytest.mark.full
def test_empty_tensors(check, empty):
    sizes = {"batch": BATCH, "queries": QUERIES, "keys": KEYS, empty: 0}
    shapes = dict.fromkeys(("key", "value"), ("batch", "keys", HEADS, SIZE))
    shapes["query"] = "batch", "queries", HEADS, SIZE
    feeds = {name: random(tuple(sizes.get(size, size) for size in shape)) for name, shape in shapes.items()}
    model = graph(HEADS_FIRST + SCORES + "m = Div(s, #4)" + WEIGHTING, feeds, "o", shapes=shapes)
    check(model, feeds, [np.zeros((sizes["batch"], HEADS, sizes["queries"], SIZE), np.float32)])


GROUPED = FEEDS | {name: FEEDS[name][:, :, :2].copy() for name in ("key", "value")}


def repeated(name, source, axis):
    return f"""{name}u = Unsqueeze({source}, {{{axis}}}) {name}e = Expand({name}u, {{2,2,2,7,16}})
               {name} = Reshape({name}e, {{2,4,7,16}}) """


@pytest.mark.parametrize(
    "scale", ["rk = Identity(gk) a = Mul(rt, #0.25)", "rk = Mul(gk, #0.25) a = Identity(rt)"]
)
def test_grouped_heads_are_not_copied(check, scale):
    before, after = scale.split(" a = ")
    nodes = repeated("gk", "k", 2) + repeated("gv", "v", 2) + before
    nodes += f" rt = Transpose<perm=[0,1,3,2]>(rk) a = {after} s = MatMul(q, a) m = Add(s, bias)"
    verify(check, attention(nodes + WEIGHTING.replace("v)", "gv)"), GROUPED), GROUPED, 1)


def test_nor_are_they_for_the_op(check):
    nodes = repeated("gk", "k", 2) + repeated("gv", "v", 2) + "o = Attention(q, gk, gv)"
    verify(check, attention(nodes, GROUPED, opset=23), GROUPED, 1)


@pytest.mark.parametrize("axes", [(1, 1), (2, 1)], ids=["both", "values"])
def test_heads_that_are_tiled_are_no_groups(check, axes):
    nodes = repeated("gk", "k", axes[0]) + repeated("gv", "v", axes[1])
    nodes += "a = Transpose<perm=[0,1,3,2]>(gk) s = MatMul(q, a) d = Div(s, #4) m = Add(d, bias)"
    verify(check, attention(nodes + WEIGHTING.replace("v)", "gv)"), GROUPED), GROUPED)


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        (SCALED, "y s"),
        (SCALED, "y m"),
        (SCALED, "y p"),
        (SCALED + " z = Neg(d)", "y z"),
        (SCALED + " z = Neg(p)", "y z"),
        (SCALED.replace("axis=-1", "axis=2"), "y"),
        (SPELLINGS["zeroed"].replace("n, #0", "n, #1"), "y"),
        (SPELLINGS["zeroed"], "y n"),
        (SCORES + "r = Reshape(s, {2,4,7,5}) p = Softmax(r) o = MatMul(p, q)", "y"),
    ],
    ids=["sums", "scores", "weights", "scores read", "weights read", "axis", "ones", "NaNs", "other rows"],
)
def test_what_is_not_attention_alone_is_not_fused(nodes, outputs):
    assert not any("attend" in kernel for kernel in launches(attention(nodes, outputs=outputs), FEEDS))


@pytest.mark.full
def test_a_factor_of_zero_stays_where_it_is(check):
    feeds = FEEDS | {"query": FEEDS["query"] * 1e30, "key": FEEDS["key"] * 1e30}
    nodes = "a = Mul(q, #0) s = MatMul(a, kt) m = Add(s, bias)" + WEIGHTING
    model = attention(nodes)
    assert np.isfinite(expected(model, feeds)).all()
    verify(check, model, feeds)
