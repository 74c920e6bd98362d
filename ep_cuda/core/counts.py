"""Sizes that follow counts: integers that the host reads from the device, such as how many boxes NMS kept.

A segment is built for the counts of one run, and serves all others for which it would have come out the same.
Each count has a range, whose ends bound every size. A comparison that those bounds do not settle is answered
for the counts at hand, and becomes a guard of the segment.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ep_cuda.core.runtime_sizes import COUNTS, NeedsFixedLength, Operation, RuntimeSize, Values
from ep_cuda.core.sizes import (
    Bindings,
    Condition,
    Expr,
    Size,
    Undecided,
    applied,
    bounded_symbol,
    bounds,
    evaluate,
    maximum,
    minimum,
    remainder,
    symbols_in,
)

_LARGEST_WORD = 2**62
_ON_EXPRESSIONS: dict[Operation, Operation] = {min: minimum, max: maximum, operator.mod: remainder}


class Counts:
    """What one segment assumes of the counts of its runs. Building it adds guards, until `close`."""

    def __init__(
        self, counts: Sequence[int], ranges: Sequence[range], sites: Sequence[Hashable] = ()
    ) -> None:
        """`sites` say where in the model each was read."""
        self.first, self.ranges, self.sites = counts, ranges, sites
        self._at_hand: Bindings | None = _bindings(counts)
        self._guards: dict[Hashable, tuple[Condition, bool]] = {}
        symbols = (bounded_symbol(f"c{number}", span[0], span[-1]) for number, span in enumerate(ranges))
        self.sizes = list(map(self.size_of, symbols))
        self._own = _bindings(self.sizes)

    def close(self) -> None:
        self._at_hand = None

    def admits(self, counts: Sequence[int]) -> bool:
        if not all(map(operator.contains, self.ranges, counts)):
            return False
        bindings = _bindings(counts) if self._guards else {}
        return all(condition.holds(bindings) == answer for condition, answer in self._guards.values())

    def adopted(self, size: int) -> int:
        """A size of the segment before, whose counts are the first of these."""
        return evaluate(_expression(size), self._own) if isinstance(size, RuntimeSize) else size

    def size_of(self, expression: Size) -> int:
        low, high = bounds(expression)
        return (
            low
            if low == high
            else cast(int, RuntimeSize(Polynomial(cast(Expr, expression), self, low, high)))
        )

    def decide(self, condition: Condition) -> bool:
        try:
            return bool(condition)
        except Undecided:
            key = repr(condition.size), condition.relation
        if key not in self._guards:
            if self._at_hand is None:
                raise NeedsFixedLength
            self._guards[key] = condition, condition.holds(self._at_hand)
        return self._guards[key][1]

    def finds_zero(self, difference: Size) -> bool:
        """A shortcut that is not taken is never wrong, so "no" needs no guard.

        Counts are often equal for a reason, as those of one mask are, or add up to a size. That one count is
        some number is chance, and a guard for it would leave the segment nothing else to serve.
        """
        guards = (self._guards.get((repr(size), operator.eq)) for size in (difference, -difference))
        if any(guard and guard[1] for guard in guards):
            return True
        if self._at_hand is None or len(set(symbols_in(difference))) == 1:
            return False
        condition = Condition(difference, operator.eq)
        return condition.holds(self._at_hand) and self.decide(condition)


class Polynomial(Values):
    __slots__ = ("counts", "expression")

    def __init__(self, expression: Expr, counts: Counts, smallest: int, largest: int) -> None:
        self.expression, self.counts, self.smallest, self.largest = expression, counts, smallest, largest
        # The key holds the Counts, or a cache could answer for another segment, which lacks the guard.
        self.follows, self.key = COUNTS, (counts, expression.text)

    def at(self, position: Sequence[int]) -> int:
        return evaluate(self.expression, _bindings(position))

    def common_factor(self) -> int:
        return math.gcd(*self.expression.terms.values())

    def computed(self, operation: Operation, a: Any, b: Any) -> int:
        if operation in (operator.floordiv, operator.mod) and not b:
            raise ZeroDivisionError
        return self.counts.size_of(_ON_EXPRESSIONS.get(operation, operation)(self._own(a), self._own(b)))

    def magnitude(self, size: int) -> int:
        return -size if size < 0 else size

    def mapped(self, function: Callable[[int], int]) -> int:
        return self.counts.size_of(applied(function, [self.expression], 0, _LARGEST_WORD))

    def decide(self, relation: Operation, a: Any, b: Any) -> bool:
        difference = self._own(a) - self._own(b)
        answer = relation(difference, 0)
        return self.counts.decide(answer) if isinstance(answer, Condition) else bool(answer)

    def equals(self, a: Any, b: Any) -> bool:
        is_ours = isinstance(b, RuntimeSize) and getattr(b.values, "counts", None) is self.counts
        is_number = isinstance(b, int | np.integer)
        return (is_ours or is_number) and self.counts.finds_zero(self._own(a) - self._own(b))

    def _own(self, size: Any) -> Size:
        if isinstance(size, RuntimeSize) and cast(Polynomial, size.values).counts is not self.counts:
            raise NeedsFixedLength
        return _expression(size)


def counts_in(sizes: Iterable[object]) -> set[int]:
    """The numbers of those that the sizes follow."""
    found = (size.values for size in sizes if isinstance(size, RuntimeSize))
    polynomials = {values.key: values.expression for values in found if isinstance(values, Polynomial)}
    return {int(name[1:]) for expression in polynomials.values() for name in symbols_in(expression)}


def evaluator(sizes: Sequence[int]) -> Callable[[Sequence[int]], NDArray[np.int64]]:
    """For many sizes at once, from a run's counts. They share most of their terms."""
    rows: list[dict[Any, int]] = [
        found.terms if isinstance(found := _expression(size), Expr) else {(): found} for size in sizes
    ]
    products = list(dict.fromkeys(atoms for terms in rows for atoms in terms))
    factors = np.array([[terms.get(atoms, 0) for atoms in products] for terms in rows], np.int64)
    expressions = [Expr({atoms: 1}) if atoms else 1 for atoms in products]

    def evaluate_all(values: Sequence[int]) -> NDArray[np.int64]:
        bindings = _bindings(values)
        return factors @ np.array([evaluate(expression, bindings) for expression in expressions], np.int64)

    return evaluate_all


def _bindings(counts: Sequence[int]) -> Bindings:
    return {f"c{number}": count for number, count in enumerate(counts)}


def _expression(size: Any) -> Size:
    return cast(Polynomial, size.values).expression if isinstance(size, RuntimeSize) else int(size)
