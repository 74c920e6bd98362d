"""The entries of Gemm and MatMul."""

import functools
import math

from ep_cuda.core.dtypes import FLOATS, WIDE_INTEGERS, DType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import require_broadcast
from ep_cuda.registry.base.formula import Formula, Functor
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import MULTIPLIES
from ep_cuda.registry.gemm.capacity import Paddable, at_capacity
from ep_cuda.registry.gemm.choice import k_major_order, multiply
from ep_cuda.registry.gemm.epilogue import Epilogue
from ep_cuda.registry.gemm.operands import swapped

# A factor of this many bits, times a 64-bit integer, leaves room in 128 bits to add another such product.
_FIXED_POINT_BITS = 62
_GEMM_OF_ANY_RANK = 29


def matmul_shape(call: Call, a: Shape, b: Shape) -> Shape:
    complaint = f"shapes {a} and {b} cannot be multiplied"
    call.require(len(a) > 0 and len(b) > 0, complaint)
    call.require(a[-1] == b[-2 if len(b) > 1 else 0], complaint)
    return (*call.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _is_transposed(call: Call, index: int) -> bool:
    return bool(call.attributes[("transA", "transB")[index]]) and len(call.shape(index)) > 1


def _gemm_shape(call: Call) -> list[Shape]:
    a, b = (
        (*shape[:-2], shape[-1], shape[-2]) if _is_transposed(call, index) else shape
        for index, shape in enumerate((call.shape(0), call.shape(1)))
    )
    call.require(len(a) == 2 or call.version >= _GEMM_OF_ANY_RANK, f"A has rank {len(a)}, not 2")
    call.require(len(b) == 2, f"B has rank {len(b)}, not 2")
    shape = matmul_shape(call, a, b)
    if call.has(2):
        require_broadcast(call, "C", call.shape(2), shape)
    return [shape]


@functools.lru_cache(maxsize=256)
def _fixed_point_blend(dtype: DType, alpha: float, beta: float) -> Formula:
    is_whole = alpha.is_integer() and beta.is_integer()
    shift = 0 if is_whole else max(_FIXED_POINT_BITS - math.frexp(max(abs(alpha), abs(beta), 1))[1], 0)
    factors = ((round(math.ldexp(factor, shift)) + 2**63) % 2**64 - 2**63 for factor in (alpha, beta))
    return Formula.of(Functor("FixedPointBlend", (*factors, shift)), dtype, *[dtype] * (2 if beta else 1))


def _lower_gemm(step: Step) -> list[Tensor]:
    a, b = (swapped(step.tensor(i)) if _is_transposed(step, i) else step.tensor(i) for i in (0, 1))
    alpha, beta = float(step.attributes["alpha"]), float(step.attributes["beta"]) if step.has(2) else 0.0
    epilogue, c = Epilogue.of(step, a.dtype), step.tensor(2) if beta else None
    if a.dtype in FLOATS:
        epilogue = epilogue.after_affine(c, alpha, beta)
    else:
        step.require(
            math.isfinite(alpha) and math.isfinite(beta), "alpha and beta must be finite for integers"
        )
        epilogue = epilogue.after(_fixed_point_blend(a.dtype, alpha, beta), *[c] if c else [])
    return [multiply(step, a, b, epilogue)]


def _paddable(step: Step) -> list[Paddable]:
    """K takes zeros, and every other axis is independent. So are those of C."""
    found = []
    for index, tensor in enumerate(step.inputs):
        rank = len(tensor.shape) if tensor else 0
        is_turned = index < 2 and step.op_type == "Gemm" and _is_transposed(step, index)
        k = [max(rank - 1 - (index ^ is_turned), 0)] if index < 2 else []
        found.append(Paddable(set(range(rank)).difference(k), k))
    return found


_AT_FIXED_SIZES = [
    Op(
        name="Gemm",
        since=7,
        dtypes=(FLOATS | WIDE_INTEGERS,),
        traits=MULTIPLIES,
        shape=_gemm_shape,
        lower=_lower_gemm,
        takes_epilogue=lambda call: True,
        weight_orders=lambda call: {} if call.attributes["transB"] else k_major_order(call, 1),
        reads=Layout.STRIDED,
        writes=Layout.STRIDED,
    ),
    Op(
        name="MatMul",
        since=1,
        dtypes=(FLOATS | WIDE_INTEGERS,),
        traits=MULTIPLIES,
        shape=lambda call: [matmul_shape(call, call.shape(0), call.shape(1))],
        lower=lambda step: [multiply(step, step.tensor(0), step.tensor(1), Epilogue.of(step, step.dtype(0)))],
        takes_epilogue=lambda call: True,
        weight_orders=lambda call: k_major_order(call, 1),
        reads=Layout.STRIDED,
        writes=Layout.STRIDED,
    ),
]
OPS = [at_capacity(op, _paddable) for op in _AT_FIXED_SIZES]
