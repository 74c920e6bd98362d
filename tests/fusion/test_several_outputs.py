"""Regions of one shape, merged into a launch with several outputs."""

import numpy as np
import pytest

from ep_cuda.device.recording import RecordingDevice
from tests.harness import launches, session_on
from tests.models import build, f32, random

CHAIN = "a = Add(x, z)  r = Relu(a)  y = Mul(r, x)"


def chain(x, z):
    return [np.maximum(x + z, 0) * x, x + z]


def in_place(model, feeds):
    records = session_on(RecordingDevice(), model).explain(feeds).to_dict()["inplace"]
    return [(record["input"], record["output"]) for record in records]


@pytest.mark.parametrize("shape", [(1, 1), (0, 5), (3, 1500), (7, 331)])
def test_an_intermediate_that_is_returned(check, shape):
    feeds = {"x": random(shape), "z": random(shape, seed=1)}
    model = build(CHAIN, feeds, "y a", shapes=dict.fromkeys(feeds, ("rows", "columns")))
    check(model, feeds, chain(**feeds))
    if feeds["x"].size:
        assert len(launches(model, feeds)) == 1
        assert in_place(model, feeds) == [("x", "y"), ("z", "a")]


@pytest.mark.parametrize("shape", [(), (8,), (3, 1, 1), (2, 1, 5, 1)])
def test_broadcast_operands_and_outputs_of_several_types(check, shape):
    feeds = {"x": random((2, 3, 5, 8)), "z": random(shape)}
    model = build("a = Add(x, z)  b = Less(a, x)  h = Cast <to = 10> (a)", feeds, "a b h")
    a = feeds["x"] + feeds["z"]
    assert len(launches(model, feeds)) == 1
    check(model, feeds, [a, a < feeds["x"], a.astype(np.float16)])


def test_outputs_follow_a_transposed_operand(check):
    feeds = {"w": random((2, 6, 5, 8)), "z": random((8, 1, 1))}
    nodes = (
        f"x = Transpose <perm = [0, 3, 1, 2]> (w)  {CHAIN}"
        "  p = Transpose <perm = [0, 2, 3, 1]> (y)  q = Transpose <perm = [0, 2, 3, 1]> (a)"
    )
    model, expected = build(nodes, feeds, "p q"), chain(feeds["w"], feeds["z"].ravel())
    assert len(launches(model, feeds)) == 1
    assert in_place(model, feeds) == [("x", "y")]
    check(model, feeds, expected)


def test_an_operand_that_is_also_read_transposed_is_not_overwritten(check):
    feeds = {"x": random((40, 40))}
    check(build(f"z = Transpose(x)  {CHAIN}", feeds, "y a"), feeds, chain(feeds["x"], feeds["x"].T))


def test_a_smaller_intermediate_keeps_its_own_launch():
    feeds = {"x": random((4, 8)), "z": random(8)}
    assert len(launches(build("a = Neg(z)  y = Add(x, a)", feeds, "y a"), feeds)) == 2


def test_merging_makes_no_cycle(check):
    feeds = {"x": f32([[1, -2], [3, 4]])}
    model = build("a = Neg(x)  t = Transpose(a)  y = Sub(a, t)", feeds)
    check(model, feeds, [feeds["x"].T - feeds["x"]])
