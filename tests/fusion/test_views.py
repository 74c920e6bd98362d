"""Chains of views are shortened, and take no copy that their result does not need."""

import itertools
import math
import random as randomness

import numpy as np
import pytest

from ep_cuda.core.tensor import inverse
from ep_cuda.graph.analysis.rearrangement import Rearrangement
from tests.fusion.graphs import graph, verify
from tests.models import i64, random

FEEDS = {"x": random((2, 5, 3, 4))}
HEADS = "h = Transpose<perm=[0,2,1,3]>(x) "


@pytest.mark.parametrize(
    "nodes",
    [
        HEADS + "r = Reshape(h, {6,5,4}) t = Transpose<perm=[0,2,1]>(r) w = Reshape(t, {2,3,4,5})"
        " v = Transpose<perm=[0,1,3,2]>(w)",
        HEADS + "r = Flatten<axis=2>(h) u = Unsqueeze(r, {0}) v = Reshape(u, {2,3,5,4})",
        HEADS + "r = Reshape(h, {6,5,2,2}) s = Reshape(r, {2,3,5,2,2}) v = Transpose<perm=[0,2,1,3,4]>(s)",
        "s = Slice(x, {0}, {3}, {3}) r = Reshape(s, {2,45}) v = Reshape(r, {2,5,3,3,1})",
        "v = Gather<axis=2>(x, last)",
        "a = Mul(#1, x) s = Transpose(a) b = Div(s, #1) t = Transpose(b) v = Concat<axis=0>(t)",
    ],
    ids=["transposed keys", "merged and parted", "split", "sliced", "selected", "neutral"],
)
def test_only_the_reader_of_a_chain_launches(check, nodes):
    model = graph(nodes + " y = Concat<axis=0>(v, v)", FEEDS, constants={"last": i64(-1)})
    verify(check, model, FEEDS, 1, tolerance=0)


def test_sizes_may_be_symbolic(check):
    nodes = """j = Concat<axis=1>(x, x) h = Transpose<perm=[0,2,1,3]>(j) tail = Shape<start=2>(h)
               folded = Concat<axis=0>({-1}, tail) r = Reshape(h, folded) whole = Shape(h)
               s = Reshape(r, whole) t = Transpose<perm=[0,2,1,3]>(s) y = Reshape(t, {0,0,12})"""
    verify(check, graph(nodes, FEEDS, shapes={"x": ("batch", "tokens", 3, 4)}), FEEDS, 1)


@pytest.mark.parametrize("ending", ["y = Concat<axis=0>(s, k)", "u = Concat<axis=0>(s, k) y = Add(u, j)"])
def test_only_constants_may_be_left_of_a_concat(check, ending):
    nodes = "j = Concat<axis=0>(k, x) s = Slice(j, {0}, {2}, {0}) " + ending
    verify(check, graph(nodes, FEEDS, constants={"k": -FEEDS["x"]}), FEEDS, tolerance=0)


def test_what_is_no_view_stays(check):
    nodes = "t = Transpose<perm=[0,1,3,2]>(x) y = Reshape(t, {2,5,3,4}) z = Mul(x, ones) w = Div(#1, x)"
    verify(check, graph(nodes, FEEDS, "y z w", {"ones": np.ones((1,) * 5, np.float32)}), FEEDS)


def test_a_chain_may_be_returned_at_every_link(check):
    nodes = HEADS + "r = Reshape(h, {6,20}) s = Reshape(r, {2,3,5,4}) y = Transpose<perm=[0,2,1,3]>(s)"
    verify(check, graph(nodes, FEEDS, "h r s y"), FEEDS)


def random_shape(generator, primes):
    primes = generator.sample(primes, len(primes))
    cuts = sorted(generator.choices(range(len(primes) + 1), k=generator.randrange(4)))
    return tuple(math.prod(primes[a:b]) for a, b in itertools.pairwise([0, *cuts, len(primes)]))


def test_random_chains_agree_with_numpy():
    generator, shortened = randomness.Random(0), 0
    for _ in range(2000):
        primes = generator.choices([2, 2, 3], k=3)
        arrays, orders = [np.arange(math.prod(primes)).reshape(random_shape(generator, primes))], []
        for _ in range(generator.randint(1, 4)):
            last = arrays[-1]
            orders.append(generator.choice([None, generator.sample(range(last.ndim), last.ndim)]))
            arrays.append(
                last.transpose(orders[-1]) if orders[-1] else last.reshape(random_shape(generator, primes))
            )
        source, result, found = arrays[0], arrays[-1], Rearrangement.none(arrays[-1].shape)
        for array, order in zip(arrays[-2::-1], orders[::-1], strict=True):
            found = found and (found.before_transpose(order) if order else found.before_reshape(array.shape))
        if not found:
            continue
        assert found.source == source.shape
        assert found.is_reshape == np.array_equal(source.ravel(), result.ravel())
        if order := found.order_before_reshape():
            assert np.array_equal(source.transpose(order).reshape(result.shape), result)
        if order := found.order_after_reshape():
            between = [result.shape[axis] for axis in inverse(order)]
            assert np.array_equal(source.reshape(between).transpose(order), result)
            shortened += 1
    assert shortened > 1000
