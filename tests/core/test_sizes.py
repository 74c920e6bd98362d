"""Symbolic sizes agree with Python's integers, and refuse to guess."""

import itertools
import operator
import random

import numpy as np
import pytest

from ep_cuda.core import sizes
from ep_cuda.core.runtime_sizes import NeedsFixedLength, runtime_size
from ep_cuda.core.sizes import Undecided, broadcast, evaluate, maximum, minimum, provable, symbol
from ep_cuda.registry.base.launching import divisor

A, B = symbol(0), symbol(1)
FUNCTIONS = [(f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)]
FUNCTIONS += [(minimum, min), (maximum, max)]
RELATIONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def expression(generator, depth):
    """A size, and the same computation on integers."""
    if depth == 0:
        number = generator.randint(-3, 6)
        return generator.choice([(A, lambda a, b: a), (B, lambda a, b: b), (number, lambda a, b: number)])
    symbolic, plain = generator.choice(FUNCTIONS)
    (left, f), (right, g) = (expression(generator, generator.randrange(depth)) for _ in range(2))
    return symbolic(left, right), lambda a, b: plain(f(a, b), g(a, b))


def test_random_expressions():
    generator, compared = random.Random(0), 0
    for _ in range(1500):
        try:
            size, plain = expression(generator, 4)
        except ZeroDivisionError:
            continue
        proven = [relation for relation in RELATIONS if provable(relation(size, 2))]
        for a, b in itertools.product([0, 1, 2, 7], repeat=2):
            try:
                expected = plain(a, b)
            except ZeroDivisionError:
                continue
            assert evaluate(size, {"s0": a, "s1": b}) == expected, size
            assert all(relation(expected, 2) for relation in proven), size
            compared += 1
    assert compared > 10_000


def test_an_open_question_is_not_answered():
    for question in (A == B, A == 1, A > 0, A, A - B):
        with pytest.raises(Undecided):
            bool(question)


def test_what_exports_compute_simplifies():
    assert A * B * 384 // (A * 12 * 32) == B
    assert 768 * A * (A + B) // (64 * A + 64 * B) == 12 * A
    assert minimum(A, 2**63 - 1) == A
    assert maximum(((A - 1) // 2 + 1 - 1) // 2 + 1, 0) == (A - 1) // 4 + 1
    assert broadcast(A, minimum(A, 512)) == A
    assert broadcast(broadcast(A, B), B) == broadcast(B, A)


def test_an_expression_tells_what_it_is_made_of():
    excess = maximum(B - A, 0) // 2
    assert (set(sizes.symbols_in(excess)), sizes.symbols_in(3)) == ({"s0", "s1"}, [])
    assert sizes.has_maximum(excess) and not sizes.has_maximum(minimum(A, B))


def test_a_guard_that_divides_by_zero_does_not_hold():
    assert not (A // B >= 0).holds({"s0": 4, "s1": 0})


def test_a_runtime_size_is_what_an_expression_evaluates_to():
    length = evaluate(2 * A + 1, {"s0": runtime_size(np.arange(2, 9))})
    assert length.values.array.tolist() == list(range(5, 18, 2))
    assert length > 4 and length != 7  # equal only sometimes, which permits no shortcut
    with pytest.raises(NeedsFixedLength):
        bool(length > 7)


def test_divisors_are_exact_below_2_to_the_31():
    for size in [*range(1, 70), 384, 641, 2**16 + 1, 2**30, 2**30 + 1, 2**31 - 1]:
        _, packed = divisor(size)
        last_multiple = (2**31 - 1) // size * size
        for n in (0, size - 1, size, last_multiple - 1, last_multiple, 2**31 - 1):
            assert ((n * (packed & 0xFFFFFFFF) >> 32) + n) % 2**32 >> (packed >> 32) == n // size
