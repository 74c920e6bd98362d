"""Integers that differ between the runs of one program, because a KV cache has grown or a count has changed.

A RuntimeSize is what a symbolic size evaluates to in such a program, and stands in for an int in shapes,
strides, offsets and launch arguments. It is no Expr because of `==`. A shape rule must not branch on sizes
that are equal only sometimes, so an Expr refuses to answer. A lowering compares only to find a shortcut or a
cache entry, and must hear "no".

A size follows the KV caches' length, the encoder's length or the counts, and never two of these. One that
follows a length is a table, with its value for each length that the program serves. Counts are too many and
too large for that, so core/counts.py makes polynomials of them.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

Operation = Callable[[Any, Any], Any]
# What a size may follow.
CACHE_LENGTH, ENCODER_LENGTH, COUNTS = range(3)
# For each of those: where a run's lengths stand among those that the program serves, and its counts.
Positions = tuple[int, int, tuple[int, ...]]


class NeedsFixedLength(Exception):
    """One program cannot treat all of its lengths or counts alike. Without `cuts`, each gets its own."""

    def __init__(self, follows: int = CACHE_LENGTH, cuts: Sequence[int] = ()) -> None:
        """`cuts` are the positions among those lengths at which a comparison changes its answer."""
        self.follows, self.cuts = follows, cuts
        self.sizes: Sequence[int] = ()  # those that are to blame, if that is known


class Values(ABC):
    """What a RuntimeSize is in each run. An operand is an int or a RuntimeSize, and so is a result."""

    __slots__ = ("follows", "key", "largest", "smallest")
    follows: int
    key: Hashable  # equal for sizes that are equal in every run
    largest: int
    smallest: int

    @abstractmethod
    def at(self, position: Any) -> int: ...

    @abstractmethod
    def common_factor(self) -> int: ...

    @abstractmethod
    def computed(self, operation: Operation, a: Any, b: Any) -> int:
        """For the arithmetic operators, `min` and `max`."""

    @abstractmethod
    def magnitude(self, size: int) -> int: ...

    @abstractmethod
    def mapped(self, function: Callable[[int], int]) -> int:
        """For a word that only kernels read. It must not be negative."""

    @abstractmethod
    def decide(self, relation: Operation, a: Any, b: Any) -> bool:
        """The answer for all runs of the program."""

    def equals(self, a: Any, b: Any) -> bool:
        """Whether sizes of different keys are known to be equal all the same."""
        return False


def _arithmetic(operation: Operation) -> Callable[..., int]:
    return lambda self, other: computed(operation, self, other)


def _reflected(operation: Operation) -> Callable[..., int]:
    return lambda self, other: computed(operation, other, self)


def _comparison(relation: Operation) -> Callable[..., bool]:
    return lambda self, other: _values_of(self, other).decide(relation, self, other)


class RuntimeSize:
    __slots__ = ("values",)

    def __init__(self, values: Values) -> None:
        self.values = values

    def __repr__(self) -> str:
        return f"{self.values.smallest} to {self.values.largest}"

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _reflected(operator.sub)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod), _reflected(operator.mod)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))

    def __neg__(self) -> int:
        return computed(operator.mul, self, -1)

    def __abs__(self) -> int:
        return self.values.magnitude(cast(int, self))

    def __eq__(self, other: object) -> bool:
        """Equal in every run, which is what a shortcut needs. But sizes of 0 and 1 have a meaning."""
        values = self.values
        if isinstance(other, RuntimeSize):
            return values.key == other.values.key or values.equals(self, other)
        return values.decide(operator.eq, self, other) if other in (0, 1) else values.equals(self, other)

    def __hash__(self) -> int:
        return hash(self.values.key)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        raise NeedsFixedLength


class Table(Values):
    """A value for each length that the program serves, so arithmetic and comparisons are exact."""

    __slots__ = ("array",)

    def __init__(self, array: NDArray[np.int64], follows: int) -> None:
        self.array, self.follows, self.key = array, follows, bytes([follows]) + array.tobytes()
        self.largest, self.smallest = int(array.max()), int(array.min())

    def at(self, position: int) -> int:
        return int(self.array[position])

    def common_factor(self) -> int:
        return int(np.gcd.reduce(self.array))

    def computed(self, operation: Operation, a: Any, b: Any) -> int:
        if operation in (min, max):
            return cast(int, a if _is_never_less(a, b) == (operation is max) else b)
        with np.errstate(divide="raise"):
            try:
                return runtime_size(operation(_array(a), _array(b)), self.follows)
            except (FloatingPointError, OverflowError):
                raise NeedsFixedLength from None

    def magnitude(self, size: int) -> int:
        return runtime_size(abs(self.array), self.follows)

    def mapped(self, function: Callable[[int], int]) -> int:
        return runtime_size(np.array(list(map(function, self.array.tolist())), np.int64), self.follows)

    def decide(self, relation: Operation, a: Any, b: Any) -> bool:
        answers = relation(_array(a), _array(b))
        if answers.any() != answers.all():
            raise NeedsFixedLength(self.follows, (np.flatnonzero(np.diff(answers)) + 1).tolist())
        return bool(answers[0])


def runtime_size(values: NDArray[np.int64], follows: int = CACHE_LENGTH) -> int:
    """One that follows a length. A plain int if the values are all the same."""
    return int(values[0]) if (values == values[0]).all() else cast(int, RuntimeSize(Table(values, follows)))


def most(size: int) -> int:
    return size.values.largest if isinstance(size, RuntimeSize) else size


def least(size: int) -> int:
    return size.values.smallest if isinstance(size, RuntimeSize) else size


def common_factor(size: int) -> int:
    return size.values.common_factor() if isinstance(size, RuntimeSize) else size


def lesser(a: int, b: int) -> int:
    """`min`, without asking which of the two that is."""
    return computed(min, a, b) if RuntimeSize in map(type, (a, b)) else min(a, b)


def greater(a: int, b: int) -> int:
    return computed(max, a, b) if RuntimeSize in map(type, (a, b)) else max(a, b)


def plain(size: int) -> int:
    """Without NumPy's type."""
    return size if isinstance(size, RuntimeSize) else int(size)


def at(size: int, positions: Positions) -> int:
    """The value in one run."""
    return size.values.at(positions[size.values.follows]) if isinstance(size, RuntimeSize) else size


def follow_counts(sizes: Iterable[object]) -> bool:
    """Whether any does."""
    return any(isinstance(size, RuntimeSize) and size.values.follows == COUNTS for size in sizes)


@functools.lru_cache(maxsize=256, typed=True)  # each layer asks the same
def computed(operation: Operation, a: Any, b: Any) -> int:
    return _values_of(a, b).computed(operation, a, b)


def _is_never_less(a: int, b: int) -> bool:
    """For choosing the larger of two sizes, where a length at which they are equal suits either answer."""
    excess = a - b
    if least(excess) >= 0 or most(excess) <= 0:
        return least(excess) >= 0
    return excess >= 0 if at(excess, (0, 0, ())) > 0 else excess > 0


def _values_of(a: Any, b: Any) -> Values:
    """Of one of the operands, which must follow the same thing."""
    if not isinstance(a, RuntimeSize):
        a, b = b, a
    values: Values = a.values
    if not (b.values.follows == values.follows if isinstance(b, RuntimeSize) else _is_integer(b)):
        raise NeedsFixedLength
    return values


def _is_integer(number: object) -> bool:
    return isinstance(number, int | np.integer)


def _array(size: Any) -> Any:
    return cast(Table, size.values).array if isinstance(size, RuntimeSize) else int(size)
