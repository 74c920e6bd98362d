"""Elementwise expressions, and the CUDA functor that is generated for each.

Generated text is made of functors and dtypes alone. A model's numbers travel as kernel arguments.
"""

import functools
import re
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ep_cuda.core.dtypes import BFLOAT16, FLOAT8S, FLOAT16, FLOAT32, FLOATS, Array, DType
from ep_cuda.device.launch import Argument
from ep_cuda.registry.base.launching import Generated, cuda_type

_HALF_HEADERS = {FLOAT16: "cuda_fp16.h", BFLOAT16: "cuda_bf16.h"}
_MOST_WORDS_IN_A_NAME = 8


@dataclass(frozen=True)
class Functor:
    """A struct in the kernels, such as those of elementwise/functors.cuh, and the values of its members."""

    name: str | Generated
    members: tuple[Argument, ...] = ()
    is_discontinuous: bool = False  # see Traits
    # Set if it takes only the first few of its node's inputs.
    arity: int | None = field(default=None, compare=False)
    headers: tuple[str, ...] = ()  # that define it, if elementwise/formulas.cuh does not
    undoes: "Functor | None" = None  # applied to that one's result, it gives back that one's argument

    @property
    def is_users(self) -> bool:
        """Whether it calls a user's function, which registry/custom/functors.py puts in this namespace."""
        return isinstance(self.name, Generated) and "namespace source_" in self.name.definition


CONVERSION = Functor("Identity")


@dataclass(frozen=True)
class Term:
    """`functor` of earlier values. Values are numbered from the operands on through the terms."""

    functor: Functor
    arguments: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True)
class Formula:
    """Its result is its last value. Halves stay float between terms, unless a term converts."""

    operands: tuple[DType, ...]
    terms: tuple[Term, ...] = ()

    @staticmethod
    def of(functor: Functor, result: DType, *operands: DType) -> "Formula":
        return Formula(operands, (Term(functor, tuple(range(len(operands))), result),))

    @functools.cached_property
    def dtypes(self) -> tuple[DType, ...]:
        return *self.operands, *(term.dtype for term in self.terms)

    @property
    def dtype(self) -> DType:
        return self.dtypes[-1]

    @functools.cached_property
    def members(self) -> tuple[Argument, ...]:
        """The values of the fields that `fields` declares."""
        return tuple(term.functor.members for term in self.terms if term.functor.members)

    @functools.cached_property
    def functor(self) -> Functor:
        parameters = (f"{self.compute_type(value)} v{value}" for value in range(len(self.operands)))
        last = len(self.dtypes) - 1
        body = [
            *self.fields(),
            f"DEVICE {self.compute_type(last)} operator()({', '.join(parameters)}) const {{",
            *(
                f"  const {self.compute_type(value)} v{value} = "
                f"{self.expression(value, [f'v{argument}' for argument in term.arguments])};"
                for value, term in self.numbered_terms()
            ),
            f"  return v{last};",
            "}",
        ]
        return Functor(self.struct(body), self.members)

    def numbered_terms(self) -> list[tuple[int, Term]]:
        return list(enumerate(self.terms, len(self.operands)))

    def compute_type(self, value: int) -> str:
        """A float8 is loaded as a float, but a term's stays as it will be stored."""
        dtype = self.dtypes[value]
        return "float" if dtype in FLOAT8S and value < len(self.operands) else cuda_type(compute_dtype(dtype))

    def fields(self) -> list[str]:
        return [f"{term.functor.name} f{n};" for n, term in self.numbered_terms() if term.functor.members]

    def expression(self, value: int, arguments: Sequence[str]) -> str:
        """The C++ for a term, given that of its arguments."""
        term = self.terms[value - len(self.operands)]
        if term.dtype not in FLOATS or term.functor.is_discontinuous:
            arguments = [
                f"rounded<{cuda_type(self.dtypes[n])}>({text})" if self.dtypes[n] in _HALF_HEADERS else text
                for n, text in zip(term.arguments, arguments, strict=True)
            ]
        arguments = [
            f"widen({text})" if self.dtypes[n] in FLOAT8S else text
            for n, text in zip(term.arguments, arguments, strict=True)
        ]
        callee = f"f{value}" if term.functor.members else f"{term.functor.name}()"
        result = cuda_type(term.dtype if term.functor == CONVERSION else compute_dtype(term.dtype))
        conversion = "convert" if term.dtype in FLOAT8S else "rounded"
        return f"{conversion}<{result}>({callee}({', '.join(arguments)}))"

    def struct(self, body: Sequence[str]) -> Generated:
        """A struct with these lines, named after the terms."""
        text = "".join(f"  {line}\n" for line in body)
        words = [re.split(r"\W", str(term.functor.name))[0] for term in self.terms if term.arguments]
        name = "_".join(["Fused", *words[:_MOST_WORDS_IN_A_NAME], f"{zlib.crc32(text.encode()):08x}"])
        headers = "".join(f"#include <{file}>\n" for d, file in _HALF_HEADERS.items() if d in self.dtypes)
        own = {header for term in self.terms for header in term.functor.headers}
        if not FLOAT8S.isdisjoint(self.dtypes):
            own.add("elementwise/casts.cuh")
        headers += "".join(f'#include "{file}"\n' for file in sorted(own))
        callees = dict.fromkeys(term.functor.name for term in self.terms)
        users = "".join(callee.definition for callee in callees if isinstance(callee, Generated))
        return Generated(
            name, f'{headers}#include "elementwise/formulas.cuh"\n{users}struct {name} {{\n{text}}};\n'
        )


def compute_dtype(dtype: DType) -> DType:
    """The type that arithmetic is done and accumulated in: Compute<T>, for the ordinary types."""
    return FLOAT32 if dtype in _HALF_HEADERS else dtype


def can_represent(dtype: DType, other: DType) -> bool:
    """Whether a Cast to this float type leaves every number of the other as it is."""
    return dtype == other or dtype.itemsize > other.itemsize


def _renumbered(term: Term, numbers: dict[int, int]) -> Term:
    """Sums and products are spelled in one order, so that x + bias and bias + x share their kernels."""
    arguments = [numbers[handle] for handle in term.arguments]
    if term.functor.name in ("Add", "Mul") and len(arguments) == 2:
        arguments.sort()
    return Term(term.functor, tuple(arguments), term.dtype)


class FormulaBuilder:
    """Values are handles that mean something only to this builder."""

    def __init__(self) -> None:
        self._operands: dict[Hashable, int] = {}
        self._values: list[DType | Term] = []

    def operand(self, key: Hashable, dtype: DType) -> int:
        """The same value for the same key. Operands are ordered by their first mention."""
        if key not in self._operands:
            self._operands[key] = self._append(dtype)
        return self._operands[key]

    def constant(self, scalar: Array | np.generic) -> int:
        held = FLOAT32 if scalar.dtype in FLOAT8S else compute_dtype(scalar.dtype)
        number = np.asarray(scalar).astype(held).flat[0]
        return self.apply(Functor(f"Constant<{cuda_type(number.dtype)}>", (number,)), scalar.dtype)

    def apply(self, functor: Functor, dtype: DType, *arguments: int) -> int:
        before = self._values[arguments[0]] if functor.undoes else None
        if isinstance(before, Term) and before.functor == functor.undoes:
            return before.arguments[0]
        return self._append(Term(functor, arguments, dtype))

    def dtype(self, value: int) -> DType:
        found = self._values[value]
        return found.dtype if isinstance(found, Term) else found

    def inline(self, formula: Formula, arguments: Sequence[int]) -> int:
        values = list(arguments)
        for term in formula.terms:
            values.append(self.apply(term.functor, term.dtype, *(values[n] for n in term.arguments)))
        return values[-1]

    @property
    def keys(self) -> list[Hashable]:
        return list(self._operands)

    def build(self, result: int) -> Formula:
        found = self._values[result]
        if not isinstance(found, Term) or any(isinstance(v, Term) for v in self._values[result + 1 :]):
            self.apply(CONVERSION, self.dtype(result), result)
        return self.build_numbered()[0]

    def build_numbered(self) -> tuple[Formula, dict[int, int]]:
        """With the number that each handle has in the formula, for one that has several results."""
        terms = {handle: value for handle, value in enumerate(self._values) if isinstance(value, Term)}
        numbers = {handle: number for number, handle in enumerate([*self._operands.values(), *terms])}
        formula = Formula(
            tuple(value for value in self._values if not isinstance(value, Term)),
            tuple(_renumbered(term, numbers) for term in terms.values()),
        )
        return formula, numbers

    def _append(self, value: DType | Term) -> int:
        self._values.append(value)
        return len(self._values) - 1
