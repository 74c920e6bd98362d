"""Comparisons, selection, and operations on truth values and bits."""

from dataclasses import replace
from typing import Any

import numpy as np

from ep_cuda.core.dtypes import BOOL, FLOAT8S, FLOATS, INTEGERS, NUMBERS, Array, DType, ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.formula import Functor
from ep_cuda.registry.base.launching import bits_of
from ep_cuda.registry.base.op import Fold, Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import ALL, HALF_SAFE, Traits
from ep_cuda.registry.elementwise.launches import coalescible, map_into
from ep_cuda.registry.elementwise.pointwise import elementwise, on_numbers, on_sizes

_TRUTH: frozenset[DType] = frozenset({BOOL})


def _truth(call: Call) -> ValueType:
    return ValueType(BOOL)


def _comparison(name: str, since: int, fold: Fold, dtypes: frozenset[DType] = NUMBERS, **fields: Any) -> Op:
    return elementwise(name, since, dtypes, dtypes, fold=fold, result=_truth, **fields)


def _fold_equal(call: Call, shape: Shape) -> Array:
    """Exporters compare sizes with -1 or 1 to find special cases, so sizes that may differ likely do."""
    a, b = call.symbolic_data(0), call.symbolic_data(1)
    if object not in (a.dtype, b.dtype):
        return np.asarray(a == b)
    return np.asarray(np.frompyfunc(lambda p, q: not call.assume(p - q != 0), 2, 1)(a, b))


def _choose_shift(call: Call) -> Functor:
    direction = call.attributes["direction"]
    call.require(direction in ("LEFT", "RIGHT"), f"direction {direction!r} is neither LEFT nor RIGHT")
    return Functor("ShiftLeft" if direction == "LEFT" else "ShiftRight")


def _choose_is_inf(call: Call) -> Functor:
    signs = tuple(np.bool_(call.attributes[name]) for name in ("detect_negative", "detect_positive"))
    return Functor("IsInf", signs)


def _lower_where(step: Step) -> list[Tensor]:
    out, (condition, *choices) = step.new_output(), [coalescible(step, x) for x in step.inputs]
    target, *choices = (replace(tensor, dtype=bits_of(out.dtype)) for tensor in (out, *choices))
    map_into(step, Functor("Where"), target, [condition, *choices])
    return [out]


OPS = [
    _comparison("Equal", 7, _fold_equal, NUMBERS | _TRUTH, traits=Traits(needs_range=ALL)),
    _comparison("Greater", 7, on_sizes(np.greater)),
    _comparison("GreaterOrEqual", 12, on_sizes(np.greater_equal)),
    _comparison("Less", 7, on_sizes(np.less)),
    _comparison("LessOrEqual", 12, on_sizes(np.less_equal)),
    elementwise("And", 7, _TRUTH, _TRUTH, fold=on_numbers(np.logical_and)),
    elementwise("BitShift", 11, INTEGERS, INTEGERS, functor=_choose_shift),
    elementwise("BitwiseAnd", 18, INTEGERS, INTEGERS, functor="And", fold=on_numbers(np.bitwise_and)),
    elementwise("BitwiseNot", 18, INTEGERS, fold=on_numbers(np.bitwise_not)),
    elementwise("BitwiseOr", 18, INTEGERS, INTEGERS, functor="Or", fold=on_numbers(np.bitwise_or)),
    elementwise("BitwiseXor", 18, INTEGERS, INTEGERS, functor="Xor", fold=on_numbers(np.bitwise_xor)),
    elementwise("IsInf", 10, FLOATS | FLOAT8S, functor=_choose_is_inf, result=_truth),
    elementwise(
        "IsNaN", 9, FLOATS | FLOAT8S, result=_truth, traits=Traits(half_safe=True, follows_half=True)
    ),
    elementwise("Not", 1, _TRUTH, fold=on_numbers(np.logical_not)),
    elementwise("Or", 7, _TRUTH, _TRUTH, fold=on_numbers(np.logical_or)),
    elementwise("Xor", 7, _TRUTH, _TRUTH, fold=on_numbers(np.logical_xor)),
    elementwise(
        "Where",
        9,
        _TRUTH,
        NUMBERS | _TRUTH,
        NUMBERS | _TRUTH,
        result=lambda call: ValueType(call.dtype(1)),
        traits=HALF_SAFE,
        lower=_lower_where,
        fold=on_sizes(np.where),
        writes=Layout.DENSE,
    ),
]
