"""Matrix products."""

import math

from ep_cuda.core.dtypes import FLOATS, WIDE_INTEGERS
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.call import Call
from ep_cuda.registry.checks import require_broadcast
from ep_cuda.registry.mapping import dense
from ep_cuda.registry.op import Layout, Op
from ep_cuda.registry.product_arithmetic import Arithmetic, affine, affine_arithmetic
from ep_cuda.registry.product_launches import multiply, product_kernels, swapped
from ep_cuda.registry.step import Step

_GEMM_OF_ANY_RANK = 29


def product_shape(call: Call, a: Shape, b: Shape) -> Shape:
    complaint = f"shapes {a} and {b} cannot be multiplied"
    call.require(len(a) > 0 and len(b) > 0, complaint)
    call.require(a[-1] == b[-2 if len(b) > 1 else 0], complaint)
    return (*call.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _is_transposed(call: Call, index: int) -> bool:
    return bool(call.attributes[("transA", "transB")[index]]) and len(call.shape(index)) > 1


def _gemm_factors(call: Call) -> tuple[float, float]:
    alpha, beta = float(call.attributes["alpha"]), float(call.attributes["beta"]) if call.has(2) else 0.0
    is_finite = math.isfinite(alpha) and math.isfinite(beta)
    call.require(is_finite or call.dtype(0) in FLOATS, "alpha and beta must be finite for integers")
    return alpha, beta


def _gemm_shape(call: Call) -> list[Shape]:
    a, b = (
        (*shape[:-2], shape[-1], shape[-2]) if _is_transposed(call, index) else shape
        for index, shape in enumerate((call.shape(0), call.shape(1)))
    )
    call.require(len(a) == 2 or call.version >= _GEMM_OF_ANY_RANK, f"A has rank {len(a)}, not 2")
    call.require(len(b) == 2, f"B has rank {len(b)}, not 2")
    shape = product_shape(call, a, b)
    if call.has(2):
        require_broadcast(call, "C", call.shape(2), shape)
    return [shape]


def _lower_gemm(step: Step) -> list[Tensor]:
    a, b = (swapped(step.tensor(i)) if _is_transposed(step, i) else step.tensor(i) for i in (0, 1))
    c = step.tensor(2) if step.has(2) else None
    if c and c.shape and c.shape[-1] > 1 and c.strides[-1] not in (0, 1):
        c = dense(step, c)
    return [multiply(step, a, b, affine(a.dtype, c, *_gemm_factors(step)))]


OPS = [
    Op(
        name="Gemm",
        since=7,
        dtypes=(FLOATS | WIDE_INTEGERS,),
        shape=_gemm_shape,
        lower=_lower_gemm,
        anticipate=lambda call: product_kernels(
            affine_arithmetic(call.dtype(0), *_gemm_factors(call)), call.dtype(0)
        ),
        reads=Layout.STRIDED,
    ),
    Op(
        name="MatMul",
        since=1,
        dtypes=(FLOATS | WIDE_INTEGERS,),
        shape=lambda call: [product_shape(call, call.shape(0), call.shape(1))],
        lower=lambda step: [multiply(step, step.tensor(0), step.tensor(1), affine(step.dtype(0)))],
        anticipate=lambda call: product_kernels(Arithmetic.PLAIN, call.dtype(0)),
        reads=Layout.STRIDED,
    ),
]
