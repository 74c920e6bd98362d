"""A formula as text that is the same however an exporter orders its products and casts."""

from ep_cuda.core.dtypes import FLOATS, DType
from ep_cuda.registry.attention.score_rule import constants_of
from ep_cuda.registry.base.formula import CONVERSION, Formula, can_represent

_MOST_TERMS = 16  # the text may double with each


def spelling(formula: Formula, result: int, dtype: DType) -> str:
    """Operands are v0, v1 and so on, and constants c. Casts that keep the digits of `dtype` are left out."""
    constants = constants_of(formula)
    factors = [[f"v{n}"] for n in range(len(formula.operands))]  # of each value

    def text(value: int) -> str:
        return factors[value][0] if len(factors[value]) == 1 else f"Mul({','.join(sorted(factors[value]))})"

    for value, term in formula.numbered_terms():
        name, arguments = str(term.functor.name), term.arguments
        if (
            len(formula.terms) > _MOST_TERMS
            or term.dtype not in FLOATS
            or not can_represent(term.dtype, dtype)
        ):
            return ""
        if value in constants:
            factors.append(["c"] * (constants[value] != 1))
        elif name == "Mul" or term.functor == CONVERSION:
            factors.append([factor for argument in arguments for factor in factors[argument]])
        elif name == "OverSqrt":
            factors.append([*factors[arguments[0]], f"InverseSqrt({text(arguments[1])})"])
        else:
            texts = list(map(text, arguments))
            factors.append([f"{name}({','.join(sorted(texts) if name == 'Add' else texts)})"])
    return text(result)
