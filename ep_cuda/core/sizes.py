"""Symbolic sizes: integer polynomials over input dimensions.

A shape rule is written once, for ints and expressions alike. Comparing expressions gives a Condition,
and branching on one that is not true or false for all sizes raises Undecided, so a rule cannot
silently take the wrong branch. SymPy is too slow for this at thousands of nodes.
"""

import operator
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias, cast

from ep_cuda.core.runtime_sizes import RuntimeSize, greater, lesser

# No dimension is larger, which lets min(size, INT64_MAX) simplify.
_LARGEST_SIZE = 2**48
_LONGEST_TEXT = 4000
_DEEPEST_ATOM = 48  # evaluating takes several of Python's frames for each level
_SYMBOL, _LATE_SYMBOL = re.compile(r"\b[su]\d+\b"), re.compile(r"\bu\d+\b")
_RELATIONS: dict[object, str] = {operator.eq: "==", operator.ne: "!=", operator.ge: ">="}


class Undecided(Exception):
    """The answer depends on sizes or elements that are not known yet. Specialising asks again."""


class DependsOnData(Exception):
    """A shape or a branch depends on elements that only a run computes, so no plan can tell it."""


@dataclass(frozen=True, order=True, slots=True)
class _Atom:
    """A symbol, or a function of sizes that is not a polynomial."""

    text: str
    low: int = field(compare=False)
    high: int = field(compare=False)
    function: Callable[..., int] | None = field(default=None, compare=False)
    operands: tuple["Size", ...] = field(default=(), compare=False)
    depth: int = field(default=0, compare=False)


_Terms = dict[tuple[_Atom, ...], int]
Bindings = dict[str, int]  # the value of each symbol, and of each expression evaluated so far


class Expr:
    """A size that is not constant. Equal polynomials have equal `text`."""

    __slots__ = ("terms", "text")

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms
        self.text = "+".join(
            "*".join([str(factor)] * (factor != 1 or not atoms) + [atom.text for atom in atoms])
            for atoms, factor in sorted(terms.items())
        )
        if len(self.text) > _LONGEST_TEXT:
            raise Undecided

    def __repr__(self) -> str:
        return self.text

    def spelled(self, names: Mapping[str, str]) -> str:
        """For people, given the names of the symbols."""
        text = self.text.replace("_quotient", "div").replace("_other_than_one", "broadcast")
        return _SYMBOL.sub(lambda found: names.get(found[0], found[0]), text.replace("+-", "-"))

    def __add__(self, other: "Size") -> "Size":
        return _collect([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: "Size") -> "Size":
        return _collect(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms.items()
            for right, b in _terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    def __floordiv__(self, other: "Size") -> "Size":
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> "Size":
        return _floor_divide(other, self)

    def __mod__(self, other: "Size") -> "Size":
        return self - self // other * other

    def __rmod__(self, other: int) -> "Size":
        return other - other // self * self

    def __eq__(self, other: "Size") -> "Condition":  # type: ignore[override]
        return Condition(self - other, operator.eq)

    def __ne__(self, other: "Size") -> "Condition":  # type: ignore[override]
        return Condition(self - other, operator.ne)

    def __ge__(self, other: "Size") -> "Condition":
        return Condition(self - other, operator.ge)

    def __le__(self, other: "Size") -> "Condition":
        return Condition(other - self, operator.ge)

    def __gt__(self, other: "Size") -> "Condition":
        return self >= other + 1

    def __lt__(self, other: "Size") -> "Condition":
        return self <= other - 1

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        raise Undecided


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]
# What a shape is likely to be, with None for each size that cannot be told.
Outline: TypeAlias = tuple[Size | None, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Condition:
    """`relation(size, 0)`."""

    size: Size
    relation: Callable[[int, int], bool]

    def holds(self, bindings: Bindings) -> bool:
        try:
            return self.relation(evaluate(self.size, bindings), 0)
        except ZeroDivisionError:
            return False

    def spelled(self, names: Mapping[str, str]) -> str:
        terms = _terms(self.size).items()
        sides = (_collect((atoms, n * sign) for atoms, n in terms if n * sign > 0) for sign in (1, -1))
        left, right = (side.spelled(names) if isinstance(side, Expr) else side for side in sides)
        return f"{left} {_RELATIONS[self.relation]} {right}"

    def __bool__(self) -> bool:
        low, high = bounds(self.size)
        answers = {self.relation(value, 0) for value in (low, high, min(max(0, low), high))}
        if len(answers) > 1:
            raise Undecided
        return answers.pop()


def provable(condition: Condition | bool) -> bool:
    try:
        return bool(condition)
    except Undecided:
        return False


def opaque_condition(name: str, test: Callable[..., bool], operands: list[Size]) -> Condition:
    """Holds where `test` accepts the operands' values. Different tests need different names."""
    text = f"{name}({','.join(map(repr, operands))})"
    return Condition(Expr({(_Atom(text, 0, 1, test, tuple(operands)),): 1}), operator.ne)


def symbol(number: int) -> Expr:
    return Expr({(_Atom(f"s{number}", 0, _LARGEST_SIZE),): 1})


def late_symbol(number: int) -> Expr:
    """One that no input has. It is bound while a program is specialised, to a size of a computed tensor."""
    return Expr({(_Atom(f"u{number}", 0, _LARGEST_SIZE),): 1})


def bounded_symbol(name: str, low: int, high: int) -> Expr:
    return Expr({(_Atom(name, low, high),): 1})


def is_late_symbol(size: Size) -> bool:
    return isinstance(size, Expr) and bool(_LATE_SYMBOL.fullmatch(size.text))


def late_symbols(sizes: Iterable[object]) -> list[str]:
    suspects = (size for size in sizes if isinstance(size, Expr) and _LATE_SYMBOL.search(size.text))
    return list({name: None for size in suspects for name in symbols_in(size) if name[0] == "u"})


def solved(condition: Condition) -> tuple[str, Size] | None:
    """A late symbol, and the only size that it can be. That has no late symbols itself."""
    if condition.relation is not operator.eq or len(names := late_symbols([condition.size])) != 1:
        return None
    rest = dict(_terms(condition.size))
    factor = rest.pop((_Atom(names[0], 0, _LARGEST_SIZE),), 0)
    size = exact_quotient(_collect(rest.items()), -factor)
    return (names[0], size) if size is not None and not late_symbols([size]) and provable(size >= 0) else None


def common_outline(a: Outline | None, b: Outline | None) -> Outline | None:
    """Of a value that is one or the other."""
    if a is None or b is None or len(a) != len(b):
        return None
    pairs = zip(a, b, strict=True)
    return tuple(
        m if m is not None and n is not None and size_key(m) == size_key(n) else None for m, n in pairs
    )


def evaluate(size: Size, bindings: Bindings) -> int:
    if not isinstance(size, Expr):
        return size
    if (total := bindings.get(size.text)) is None:
        total = 0
        for atoms, term in size.terms.items():  # plain loops, since each run evaluates what follows counts
            for atom in atoms:
                term *= bindings[atom.text] if atom.function is None else _evaluate_atom(atom, bindings)
            total += term
        bindings[size.text] = total
    return total


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def exact_quotient(a: Size, b: Size) -> Size | None:
    """The polynomial that b multiplies to a, if there is one. It is found by long division."""
    divisor_atoms, divisor = _leading_term(b)
    quotient: Size = 0
    while divisor:
        atoms, factor = _leading_term(a)
        if not factor:
            return quotient
        remaining = Counter(atoms)
        remaining.subtract(divisor_atoms)
        if factor % divisor or any(count < 0 for count in remaining.values()):
            break
        try:
            term = _collect([(tuple(remaining.elements()), factor // divisor)])
            quotient, a = quotient + term, a - term * b
        except Undecided:  # the remainder grew too long
            break
    return None


def remainder(a: Size, b: Size) -> Size:
    """As `%`, but with tight bounds where b is positive, for which it cancels against no quotient."""
    if not provable(b > 0):
        return a % b
    if isinstance(b, int):
        a = _collect((atoms, factor % b) for atoms, factor in _terms(a).items())
    if provable(a >= 0) and provable(a < b):
        return a
    return 0 if exact_quotient(a, b) is not None else applied(operator.mod, [a, b], 0, bounds(b)[1] - 1)


def size_key(size: Size) -> Hashable:
    """Equal for sizes that are equal whatever the symbols stand for. `==` gives a Condition instead."""
    return size.text if isinstance(size, Expr) else size


def are_same(a: Shape | None, b: Shape | None) -> bool:
    """Whether two shapes are known, and equal whatever the symbols stand for."""
    return a is not None and b is not None and list(map(size_key, a)) == list(map(size_key, b))


def is_one(size: Size) -> bool:
    """Whatever the symbols stand for."""
    return size_key(size) == 1


def symbols_in(size: Size) -> list[str]:
    return [atom.text for atom in _atoms_in(size) if atom.function is None]


def has_maximum(size: Size) -> bool:
    return any(atom.function is max for atom in _atoms_in(size))


def minimum(a: Size, b: Size) -> Size:
    if isinstance(a, RuntimeSize) or isinstance(b, RuntimeSize):
        return lesser(cast(int, a), cast(int, b))
    if provable(a <= b):
        return a
    return b if provable(b <= a) else _extreme(min, a, b)


def maximum(a: Size, b: Size) -> Size:
    if isinstance(a, RuntimeSize) or isinstance(b, RuntimeSize):
        return greater(cast(int, a), cast(int, b))
    if provable(a >= b):
        return a
    return b if provable(b >= a) else _extreme(max, a, b)


def broadcast(a: Size, b: Size) -> Size:
    """The size that a and b broadcast to, given that they do."""
    if not isinstance(a, Expr):
        return b if a == 1 else a
    if not isinstance(b, Expr):
        return a if b == 1 else b
    members = {size_key(member): member for size in (a, b) for member in _operands(size, _other_than_one)}
    # min(n, k) with k > 1 is 1 only when n is, so it broadcasts against n only by being n.
    for key, member in list(members.items()):
        limits = _operands(member, min)
        others = [limit for limit in limits if not provable(limit > 1)]
        if len(limits) == 2 and len(others) == 1 and size_key(others[0]) in members:
            del members[key]
    if len(members) == 1:
        return next(iter(members.values()))
    return applied(_other_than_one, sorted(members.values(), key=repr), 0, _LARGEST_SIZE)


def _other_than_one(*sizes: int) -> int:
    return next((size for size in sizes if size != 1), 1)


def _quotient(a: int, b: int) -> int:
    return a // b


def _terms(size: Size) -> _Terms:
    return size.terms if isinstance(size, Expr) else {(): operator.index(size)}


def _atoms_in(size: Size) -> Iterator[_Atom]:
    for atom in (atom for atoms in sorted(_terms(size)) for atom in atoms):
        yield atom
        for operand in atom.operands:
            yield from _atoms_in(operand)


def _collect(terms: Iterable[tuple[tuple[_Atom, ...], int]]) -> Size:
    total: _Terms = {}
    for atoms, factor in terms:
        total[atoms] = total.get(atoms, 0) + factor
    total = {atoms: factor for atoms, factor in total.items() if factor}
    return Expr(total) if any(total) else total.get((), 0)


def applied(function: Callable[..., int], operands: list[Size], low: int, high: int) -> Expr:
    text = f"{function.__name__}({','.join(map(repr, operands))})"
    depth = 1 + max((atom.depth for size in operands for atoms in _terms(size) for atom in atoms), default=0)
    if depth > _DEEPEST_ATOM:
        raise Undecided
    return Expr({(_Atom(text, low, high, function, tuple(operands), depth),): 1})


def _operands(size: Size, function: Callable[..., int]) -> tuple[Size, ...]:
    """The operands of `size` if it is a call of `function`, and otherwise `size` alone."""
    (atoms, factor), *rest = _terms(size).items()
    is_call = not rest and factor == 1 and len(atoms) == 1 and atoms[0].function is function
    return atoms[0].operands if is_call else (size,)


def _extreme(function: Callable[..., int], a: Size, b: Size) -> Expr:
    low, high = map(function, bounds(a), bounds(b))
    return applied(function, sorted((a, b), key=repr), low, high)


def _leading_term(size: Size) -> tuple[tuple[_Atom, ...], int]:
    """The greatest, in an order that multiplying preserves."""
    return max(_terms(size).items(), key=lambda term: (len(term[0]), term[0]))


def _floor_divide(a: Size, b: Size) -> Size:
    # The constant term may leave a remainder: (4n + 3) // 2 is 2n + 1.
    constant = 0 if isinstance(b, Expr) else _terms(a).get((), 0)
    if (quotient := exact_quotient(a - constant, b)) is not None:
        return quotient + constant // b if constant else quotient
    low, high = bounds(a)
    if isinstance(b, int) and b > 0:
        # A size that many layers have halved stays short: (n // 2 + 1) // 2 is (n + 2) // 4.
        inner, *divisors = _operands(a - constant, _quotient)
        if divisors and isinstance(divisors[0], int) and divisors[0] > 0:
            return (inner + constant * divisors[0]) // (divisors[0] * b)
        return applied(_quotient, [a, b], low // b, high // b)
    if low >= 0 and provable(b > 0):
        return applied(_quotient, [a, b], low // bounds(b)[1], high // bounds(b)[0])
    reach = max(-low, high)
    return applied(_quotient, [a, b], 0 if low >= 0 and provable(b >= 0) else -reach, reach)


def bounds(size: Size) -> tuple[int, int]:
    low = high = 0
    for atoms, factor in _terms(size).items():
        ends = [factor]
        for atom in atoms:
            ends = [end * bound for end in (min(ends), max(ends)) for bound in (atom.low, atom.high)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _evaluate_atom(atom: _Atom, bindings: Bindings) -> int:
    assert atom.function is not None
    operands = [evaluate(operand, bindings) for operand in atom.operands]
    if atom.function in (min, max) and RuntimeSize in map(type, operands):
        return cast(int, (minimum if atom.function is min else maximum)(*operands))
    return atom.function(*operands)
