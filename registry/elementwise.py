"""Arithmetic, and the functions of the math library."""

import numpy as np

from ep_cuda.core.dtypes import FLOATS, INDICES, NUMBERS, SIGNED, Array
from ep_cuda.core.sizes import Shape, Undecided
from ep_cuda.registry.call import Call
from ep_cuda.registry.mapping import Functor
from ep_cuda.registry.pointwise import elementwise, on_numbers, on_sizes


def _fold_div(call: Call, shape: Shape) -> Array:
    a, b = call.symbolic_data(0), call.symbolic_data(1)
    quotient: Array
    if call.dtype(0) in FLOATS:
        quotient = a / b
    elif object in (a.dtype, b.dtype):
        if not all(call.assume(size >= 0) for size in call.sizes(0)):
            raise Undecided
        if not all(call.assume(size > 0) for size in call.sizes(1)):
            raise Undecided
        quotient = a // b
    else:
        quotient = (a - np.fmod(a, b)) // b  # without its remainder, flooring truncates
    return quotient


def _choose_pow(call: Call) -> tuple[Functor, int]:
    """Normalisations square with Pow, where a general power would cost more time than the memory traffic."""
    exponent = call.inputs[1].data
    if exponent is not None and exponent.dtype != object and exponent.size == 1 and exponent.item() == 2:
        return Functor("Square"), 1
    return Functor("Pow"), 2


OPS = [
    elementwise("Abs", 6, NUMBERS, fold=on_numbers(np.abs)),
    elementwise("Add", 7, NUMBERS, NUMBERS, fold=on_sizes(np.add)),
    elementwise("Ceil", 6, FLOATS, fold=on_numbers(np.ceil)),
    elementwise("Div", 7, NUMBERS, NUMBERS, fold=_fold_div),
    elementwise("Erf", 9, FLOATS),
    elementwise("Exp", 6, FLOATS),
    elementwise("Floor", 6, FLOATS, fold=on_numbers(np.floor)),
    elementwise("Log", 6, FLOATS),
    elementwise("Mul", 7, NUMBERS, NUMBERS, fold=on_sizes(np.multiply)),
    elementwise("Neg", 6, FLOATS | SIGNED, fold=on_sizes(np.negative)),
    elementwise("Pow", 7, FLOATS | INDICES, NUMBERS, choose=_choose_pow),
    elementwise("Reciprocal", 6, FLOATS, fold=on_numbers(np.reciprocal)),
    elementwise("Round", 11, FLOATS, fold=on_numbers(np.rint)),
    elementwise("Sqrt", 6, FLOATS, fold=on_numbers(np.sqrt)),
    elementwise("Sub", 7, NUMBERS, NUMBERS, fold=on_sizes(np.subtract)),
    elementwise("Tanh", 6, FLOATS),
]
