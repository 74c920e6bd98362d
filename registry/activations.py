"""The activations of neural networks."""

import math
from fractions import Fraction

import numpy as np

from ep_cuda.core.dtypes import FLOATS, NUMBERS, SIGNED
from ep_cuda.device.launch import Argument
from ep_cuda.registry.call import Call
from ep_cuda.registry.mapping import Functor
from ep_cuda.registry.pointwise import elementwise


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


OPS = [
    elementwise("Relu", 6, FLOATS | SIGNED),
    elementwise("Shrink", 9, NUMBERS, choose=_choose_shrink),
    elementwise("Sigmoid", 6, FLOATS),
    elementwise("ThresholdedRelu", 10, FLOATS, members=("alpha",)),
]
