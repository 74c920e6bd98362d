"""Ops that compute each output element from the same position of their broadcast inputs."""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from ep_cuda.core.dtypes import (
    BOOL,
    FLOATS,
    INDICES,
    INT64,
    INTEGERS,
    NUMBERS,
    ONNX_DTYPES,
    SIGNED,
    Array,
    DType,
    ValueType,
)
from ep_cuda.core.sizes import Shape, Undecided
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument
from ep_cuda.registry.call import Call
from ep_cuda.registry.mapping import Functor, coalescible, flat_kernel, map_into
from ep_cuda.registry.op import Layout, Op, same_type
from ep_cuda.registry.step import Step

# The functor for a node, and how many of the node's inputs it takes.
_Choice = Callable[[Call], tuple[Functor, int]]


def _elementwise(
    name: str,
    since: int,
    *dtypes: frozenset[DType],
    choose: _Choice | None = None,
    fold: Callable[[Call, Shape], Array] | None = None,
    result: Callable[[Call], ValueType] = same_type,
    accepts: Callable[[Call], bool] | None = None,
) -> Op:
    """An op with one input for each of `dtypes`. Its functor bears its name, unless `choose` is given."""
    functor_for = choose or (lambda call: (Functor(name), len(dtypes)))

    def lower(step: Step) -> list[Tensor]:
        functor, arity = functor_for(step)
        if functor.name == "Identity" and step.dtype(0) == step.output_dtypes[0]:
            return [step.tensor(0)]
        out = step.new_output()
        map_into(step, functor, out, [coalescible(step, step.tensor(index)) for index in range(arity)])
        return [out]

    def anticipate(call: Call) -> list[Kernel]:
        functor, arity = functor_for(call)
        return [flat_kernel(functor, result(call).dtype or call.dtype(0), *map(call.dtype, range(arity)))]

    return Op(
        name=name,
        since=since,
        dtypes=dtypes,
        accepts=accepts,
        result=result,
        shape=lambda call: [call.broadcast(*map(call.shape, range(len(dtypes))))],
        lower=lower,
        fold=fold,
        anticipate=anticipate,
        reads=Layout.STRIDED,
        may_inplace=tuple((index, 0) for index in range(len(dtypes))),
    )


def _on_sizes(function: Callable[..., Array]) -> Callable[[Call, Shape], Array]:
    """A fold through a NumPy function that works on symbolic sizes too."""
    return lambda call, shape: function(*map(call.symbolic_data, range(len(call.inputs))))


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


def _choose_thresholded_relu(call: Call) -> tuple[Functor, int]:
    return Functor("ThresholdedRelu", (np.float32(call.attributes["alpha"]),)), 1


def _choose_shrink(call: Call) -> tuple[Functor, int]:
    lambd, bias = call.attributes["lambd"], call.attributes["bias"]
    if call.dtype(0) in FLOATS:
        return Functor("Shrink", (np.float32(lambd), np.float32(bias))), 1
    call.require(math.isfinite(bias), f"a bias of {bias} has no meaning for integers")
    limits = np.iinfo(call.dtype(0))

    def clipped(first: int, last: int) -> Argument:
        first, last = max(first, limits.min), min(last, limits.max)
        return (first, last) if first <= last else (1, 0)

    def branch(first: int, last: int, addend: Fraction) -> Argument:
        whole = math.floor(addend)
        return clipped(first, last), whole, clipped(limits.min, -whole - 1) if whole != addend else (1, 0)

    # No integer is beyond 2**65, and none compares with NaN.
    edge = math.floor(2**65 if math.isnan(lambd) else min(max(lambd, -(2**65)), 2**65))
    below = branch(limits.min, -edge - 1, Fraction(bias))
    return Functor("ShrinkInteger", (below, branch(edge + 1, limits.max, -Fraction(bias)))), 1


def _cast_type(call: Call) -> ValueType:
    return ValueType(ONNX_DTYPES.get(call.attributes["to"]))


def _fold_cast(call: Call, shape: Shape) -> Array:
    data, target = call.symbolic_data(0), _cast_type(call).dtype
    if data.dtype != object:
        return data.astype(target)
    if target not in INDICES:
        raise Undecided
    if target != INT64 and not all(call.assume(size * size < 2**62) for size in call.sizes(0)):
        raise Undecided
    return data


_CASTABLE = NUMBERS | {BOOL}

OPS = [
    _elementwise("Abs", 6, NUMBERS, fold=lambda call, shape: np.abs(call.data(0))),
    _elementwise("Add", 7, NUMBERS, NUMBERS, fold=_on_sizes(np.add)),
    _elementwise(
        "Cast",
        6,
        _CASTABLE,
        choose=lambda call: (Functor("Identity"), 1),
        fold=_fold_cast,
        result=_cast_type,
        accepts=lambda call: _cast_type(call).dtype in _CASTABLE,
    ),
    _elementwise("Div", 7, NUMBERS, NUMBERS, fold=_fold_div),
    _elementwise("Erf", 9, FLOATS),
    _elementwise("Mul", 7, NUMBERS, NUMBERS, fold=_on_sizes(np.multiply)),
    _elementwise("Neg", 6, FLOATS | SIGNED, fold=_on_sizes(np.negative)),
    _elementwise("Pow", 7, FLOATS | INDICES, NUMBERS, choose=_choose_pow),
    _elementwise("Relu", 6, FLOATS | SIGNED),
    _elementwise("Round", 11, FLOATS),
    _elementwise("Shrink", 9, FLOATS | INTEGERS, choose=_choose_shrink),
    _elementwise("Sqrt", 6, FLOATS, fold=lambda call, shape: np.sqrt(call.data(0))),
    _elementwise("Sub", 7, NUMBERS, NUMBERS, fold=_on_sizes(np.subtract)),
    _elementwise("ThresholdedRelu", 10, FLOATS, choose=_choose_thresholded_relu),
]
