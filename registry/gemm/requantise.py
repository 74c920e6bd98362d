"""QuantizeLinear in the epilogue of an 8-bit product, by the functors of kernels/gemm/requantise.cuh.

Such a product is often bound by its epilogue's instructions. Its sums do not have the bits that the graph's
float arithmetic gives, so a division that rounds as the graph's does would buy nothing.
"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, FLOAT64, DType
from ep_cuda.registry.base.formula import Formula, Functor, Term
from ep_cuda.registry.base.launching import Generated, cuda_type
from ep_cuda.registry.gemm.column_parts import by_part, parts_of

_HEADER = "gemm/requantise.cuh"
_ROUNDER = 1.5 * 2**23  # as in kernels/quantization/levels.cuh
_LEVELS, _ROUNDING = 256, 2.0**-22

# The note on a Cast from float32 to a half type that a pass has added, and the model lacks.
MAY_KEEP_DIGITS = "may keep digits"
UNROUNDED = Functor("Unrounded", headers=(_HEADER,))
FITS_HALF = Functor("FitsHalf", headers=(_HEADER,))
COARSE_GELU, COARSE_GELU_ERROR = Functor("CoarseGelu", headers=(_HEADER,)), 1e-6


def saturated(levels: DType) -> Functor:
    return Functor(f"Saturated<{cuda_type(levels)}>", headers=(_HEADER,))


def steps_of_share(lowest_steps: int) -> Functor:
    return Functor("StepsOfShare", (np.float32(_ROUNDER - lowest_steps),), headers=(_HEADER,))


def struct_of(term: Term) -> str:
    """The name of its functor's struct, without template arguments."""
    return str(parts_of(term.functor)[0].name).partition("<")[0]


def _changed(term: Term, name: str, members: Callable[..., tuple[Any, ...]]) -> Term:
    """With another struct, whose `members` follow from the old ones."""
    parts = parts_of(term.functor)
    changed = [Functor(name, tuple(map(np.float32, members(*x.members))), headers=(_HEADER,)) for x in parts]
    return replace(term, functor=changed[0] if parts == [term.functor] else by_part(changed))


def meets_ties(steps: Term, formula: Formula) -> bool:
    """Whether another scale puts several of its levels on this one's ties, as half of this one would.

    A residual could then bring many results there, and only a division rounds those as the graph does.
    """
    scales = np.array([part.members[0] for part in parts_of(steps.functor)], FLOAT64)
    constants = (
        part for term in formula.terms if struct_of(term) == "Constant" for part in parts_of(term.functor)
    )
    others = np.array([part.members[0] for part in constants], FLOAT64)
    with np.errstate(all="ignore"):
        inexact = scales[np.frexp(scales)[0] != 0.5]  # the inverse of a power of two is exact
        quotients = np.abs(others[:, None] / inexact)[..., None] * np.arange(_LEVELS)
        are_ties = (np.abs(quotients % 1 - 0.5) <= _ROUNDING * quotients) & (quotients < _LEVELS)
    return bool((are_ties.sum(-1) > 1).any())


def _by_inverse(term: Term, formula: Formula) -> Term:
    def limits(scale: float, inverse: float, low: float, high: float) -> tuple[float, ...]:
        return inverse, round(low / scale) + _ROUNDER, round(high / scale) + _ROUNDER

    if struct_of(term) == "Steps" and not meets_ties(term, formula):
        return _changed(term, "StepsByInverse", limits)
    if struct_of(term) == "Quotient":
        return Term(Functor("Mul"), term.arguments[::2], term.dtype)
    return term


def requantising(formula: Formula, sums: int) -> Formula:
    """The first operands are the `sums`. A Q of the others alone has the graph's own input, so it divides."""
    terms, count, from_sums = list(formula.terms), len(formula.operands), set(range(sums))
    for value, term in formula.numbered_terms():
        if not from_sums.isdisjoint(term.arguments):
            from_sums.add(value)
            terms[value - count] = _by_inverse(term, formula)
    readers = Counter(argument for term in terms for argument in term.arguments)
    for position, level in enumerate(terms):
        if struct_of(level) != "Level" or level.dtype.itemsize > 1 or (steps := level.arguments[-1]) < count:
            continue
        if readers[steps] == 1 and struct_of(before := terms[steps - count]) == "StepsByInverse":
            terms[steps - count] = _changed(before, "StepsPlusRounder", lambda inverse, *_: (inverse,))
            terms[position] = _saturated(level)
    return replace(formula, terms=tuple(terms))


def _saturated(level: Term) -> Term:
    name, lowest = f"SaturatedLevel<{cuda_type(level.dtype)}>", np.iinfo(level.dtype).min
    return _changed(level, name, lambda zero: (float(zero) - lowest - _ROUNDER,))


@functools.lru_cache(maxsize=4096)
def epilogue_functor(formula: Formula) -> Generated:
    """The Op of an Epilogue, with the formula's members."""
    ending = struct_of(formula.terms[-1]) if formula.terms else None
    if ending == "SaturatedLevel":
        last = replace(_changed(formula.terms[-1], "AboveLowest", lambda offset: (offset,)), dtype=FLOAT32)
    elif ending in ("Saturated", "FitsHalf"):
        last = replace(formula.terms[-1], dtype=FLOAT32, functor=UNROUNDED)
    else:
        return cast(Generated, formula.functor.name)
    name, definition = cast(Generated, replace(formula, terms=(*formula.terms[:-1], last)).functor.name)
    return Generated(f"Packing<{name}, {cuda_type(formula.dtype)}>", definition)
