"""Sizes that follow counts agree with Python's integers for every run that their segment admits."""

import itertools
import operator
import random

import pytest

from ep_cuda.core.counts import Counts, counts_in, evaluator
from ep_cuda.core.runtime_sizes import NeedsFixedLength, at, common_factor, greater, least, lesser, most

RANGES = range(2, 20), range(5, 12)
EVERY = list(itertools.product(*RANGES))
OPERATIONS = operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, lesser, greater
RELATIONS = operator.lt, operator.le, operator.gt, operator.ge


def arithmetic(seed, counts):
    """Sizes, and what comparing them has said."""
    choices, sizes, answers = random.Random(seed), [*counts, 1, 4, 7, -3], []
    for _ in range(8):
        a, b, operation = choices.choice(sizes), choices.choice(sizes), choices.choice(OPERATIONS)
        answers.append(b == 0)
        sizes.append(abs(a) if answers[-1] else operation(a, b))
        answers.append(choices.choice(RELATIONS)(sizes[-1], choices.choice(sizes)) if seed % 2 else None)
    return sizes, answers


def test_guards_admit_only_runs_with_the_same_answers():
    admitted = 0
    for seed in range(150):
        counts = Counts(random.Random(seed).choice(EVERY), RANGES)
        sizes, answers = arithmetic(seed, counts.sizes)
        counts.close()
        evaluate_all = evaluator(sizes)
        for run in EVERY:
            true_sizes, true_answers = arithmetic(seed, run)
            assert not counts.admits(run) or answers == true_answers
            if counts.admits(run):
                admitted += 1
                assert evaluate_all(run).tolist() == [at(size, (0, 0, run)) for size in sizes] == true_sizes
                for size, value in zip(sizes, true_sizes, strict=True):
                    assert least(size) <= value <= most(size) and value % (common_factor(size) or 1) == 0
        assert counts.admits(counts.first) and not counts.admits((20, 5))
    assert admitted > 150 * len(EVERY) // 2


def test_a_closed_segment_takes_no_further_guard():
    counts = Counts((6, 6), RANGES)
    a, b = counts.sizes
    assert a < 10 and a == b and a != 6
    counts.close()
    assert (
        a < 10
        and a == b
        and [counts.admits(run) for run in ((7, 7), (7, 8), (10, 10))] == [True, False, False]
    )
    with pytest.raises(NeedsFixedLength):
        _ = a < 9


def test_the_next_segment_adopts_sizes_for_its_own_ranges():
    a, b = Counts((6, 9), RANGES).sizes
    following = Counts((6, 9, 3), (range(6, 7), range(8, 11), range(2, 5)))
    adopted = following.adopted(lesser(a, 4) * b)
    assert (least(adopted), most(adopted), counts_in([adopted])) == (32, 40, {1})
    assert following.adopted(a // 2) == 3
    with pytest.raises(NeedsFixedLength):
        _ = adopted + b
