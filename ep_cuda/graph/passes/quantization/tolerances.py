"""How far each value of a formula may be off, where a QuantizeLinear or a half type rounds the result."""

from collections.abc import Mapping

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, FLOAT64, HALVES, Array
from ep_cuda.registry.base.formula import Formula, Term, compute_dtype
from ep_cuda.registry.gemm.column_parts import parts_of
from ep_cuda.registry.gemm.requantise import meets_ties, struct_of

# Of a step. Only a result that is this near to a tie may round the other way.
_SHARE = 2.0**-12
_EXACT = np.zeros(())
# Their slopes are at most about 1.
_GENTLE = {
    *("Add", "Sub", "Identity", "Unrounded", "UnlessIn", "Relu", "Clip", "Min", "Max", "Tanh"),
    *("Sigmoid", "HalfSigmoid", "Gelu", "HalfGelu", "TanhGelu", "HalfTanhGelu"),
}


def tolerances_of(formula: Formula, constants: Mapping[int, Array]) -> dict[int, Array]:
    """For each value that the result needs. With 0 it must be computed as it is written."""
    found = {len(formula.dtypes) - 1: np.array(np.inf) if formula.dtype in HALVES else _EXACT}
    for value, term in reversed(formula.numbered_terms()):
        if value in found:
            allowed = _of_arguments(term, found[value], formula, constants)
            for argument in term.arguments:
                found[argument] = np.minimum(found.get(argument, np.inf), allowed)
    return found


def _of_arguments(term: Term, own: Array, formula: Formula, constants: Mapping[int, Array]) -> Array:
    name = struct_of(term)
    if name == "Steps":
        return _before_steps(term, formula)
    if not own.all() or compute_dtype(term.dtype) != FLOAT32:
        return _EXACT
    if name == "Mul" and (factors := [constants[n] for n in term.arguments if n in constants]):
        return np.asarray(own / np.abs(factors[0]))
    return own if name in _GENTLE else _EXACT


def _before_steps(steps: Term, formula: Formula) -> Array:
    """With a power of two for a scale, as QLinear ops have, many results are exact ties."""
    scales, _, lows, highs = np.array([part.members for part in parts_of(steps.functor)], FLOAT64).T
    are_bytes = (np.rint((highs - lows) / scales) == 255).all()
    if not are_bytes or (np.frexp(scales)[0] == 0.5).any() or meets_ties(steps, formula):
        return _EXACT
    return np.asarray(_SHARE * scales.min())
