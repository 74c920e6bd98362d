"""Integers that differ between the runs of one program, because a KV cache has grown.

A RuntimeSize lists its value for each KV cache length that the program serves, so arithmetic on it is exact.
It is what a symbolic size evaluates to in such a program, and stands in for an int in shapes, strides,
offsets and launch arguments. It is no Expr because of `==`. A shape rule must not branch on sizes that are
equal only sometimes, so an Expr refuses to answer. A lowering compares only to find a shortcut or a cache
entry, and must hear "no".

An encoder's length may vary between runs too. A size follows one of the two lengths, and never both.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

_Values = NDArray[np.int64]
# The lengths that a size may follow.
CACHE_LENGTH, ENCODER_LENGTH = range(2)


class NeedsFixedLength(Exception):
    """One program cannot treat all of its lengths alike. Without `cuts`, each length gets its own."""

    def __init__(self, follows: int = CACHE_LENGTH, cuts: Sequence[int] = ()) -> None:
        """`cuts` are the positions among those lengths at which a comparison changes its answer."""
        self.follows, self.cuts = follows, cuts


def runtime_size(values: _Values, follows: int = CACHE_LENGTH) -> int:
    """A plain int if the values are all the same."""
    return int(values[0]) if (values == values[0]).all() else cast(int, RuntimeSize(values, follows))


def most(size: int) -> int:
    return size.largest if isinstance(size, RuntimeSize) else size


def least(size: int) -> int:
    return int(size.values.min()) if isinstance(size, RuntimeSize) else size


def common_factor(size: int) -> int:
    return int(np.gcd.reduce(size.values)) if isinstance(size, RuntimeSize) else size


def plain(size: int) -> int:
    """Without NumPy's type."""
    return size if isinstance(size, RuntimeSize) else int(size)


def at(size: int, positions: Sequence[int]) -> int:
    """The value in one run, given where each length stands among those that the program serves."""
    return int(size.values[positions[size.follows]]) if isinstance(size, RuntimeSize) else size


def is_never_less(a: int, b: int) -> bool:
    """For choosing the larger of two sizes, where a length at which they are equal suits either answer."""
    excess = a - b
    if least(excess) >= 0 or most(excess) <= 0:
        return least(excess) >= 0
    return excess >= 0 if at(excess, (0, 0)) > 0 else excess > 0


@functools.lru_cache(maxsize=256, typed=True)  # each layer asks the same
def _computed(function: Callable[[Any, Any], _Values], a: Any, b: Any) -> int:
    with np.errstate(divide="raise"):
        try:
            follows = _followed(a, b)
            return runtime_size(function(_values(a), _values(b)), follows)
        except (FloatingPointError, OverflowError):
            raise NeedsFixedLength from None


def _arithmetic(function: Callable[[Any, Any], _Values]) -> Callable[..., int]:
    return lambda self, other: _computed(function, self, other)


def _reflected(function: Callable[[Any, Any], _Values]) -> Callable[..., int]:
    return lambda self, other: _computed(function, other, self)


def _comparison(relation: Callable[[Any, Any], Any]) -> Callable[..., bool]:
    return lambda self, other: self.decide(relation, other)


class RuntimeSize:
    __slots__ = ("_bytes", "follows", "largest", "values")

    def __init__(self, values: _Values, follows: int) -> None:
        self.values, self.follows, self.largest = values, follows, int(values.max())
        self._bytes = bytes([follows]) + values.tobytes()

    def __repr__(self) -> str:
        return f"{self.values[0]} to {self.values[-1]}"

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _reflected(operator.sub)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod), _reflected(operator.mod)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))

    def __neg__(self) -> int:
        return runtime_size(-self.values, self.follows)

    def __abs__(self) -> int:
        return runtime_size(abs(self.values), self.follows)

    def __eq__(self, other: object) -> bool:
        """Equal in every run, which is what a shortcut needs. But sizes of 0 and 1 have a meaning."""
        if isinstance(other, RuntimeSize):
            return self._bytes == other._bytes
        return other in (0, 1) and self.decide(operator.eq, other)

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        raise NeedsFixedLength

    def decide(self, relation: Callable[[Any, Any], Any], other: Any) -> bool:
        follows = _followed(self, other)
        answers = relation(self.values, _values(other))
        if answers.any() != answers.all():
            raise NeedsFixedLength(follows, (np.flatnonzero(np.diff(answers)) + 1).tolist())
        return bool(answers[0])

    def mapped(self, function: Callable[[int], int]) -> int:
        return runtime_size(np.array(list(map(function, self.values.tolist())), np.int64), self.follows)


def _followed(a: Any, b: Any) -> int:
    followed = {size.follows for size in (a, b) if isinstance(size, RuntimeSize)}
    if len(followed) > 1:
        raise NeedsFixedLength
    return followed.pop()


def _values(size: Any) -> _Values | int:
    if isinstance(size, RuntimeSize):
        return size.values
    if not isinstance(size, int | np.integer):
        raise NeedsFixedLength
    return int(size)
