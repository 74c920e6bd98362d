"""Convolutions of bytes with zero points. Their sums are exact in int32."""

from ep_cuda.core.dtypes import FLOAT32, INT32, ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.call import Call
from ep_cuda.registry.checks import require_broadcast
from ep_cuda.registry.conv import conv_kernels, conv_shape, convolve
from ep_cuda.registry.op import Op
from ep_cuda.registry.product_arithmetic import Arithmetic, integer_sums, requantise
from ep_cuda.registry.quantised_products import BYTES, optional, qlinear_dtypes, require_scalars
from ep_cuda.registry.step import Step

# The inputs of QLinearConv.
_X, _X_SCALE, _X_ZERO, _W, _W_SCALE, _W_ZERO, _Y_SCALE, _Y_ZERO, _BIAS = range(9)


def _conv_shape(
    call: Call, w: int, scalars: list[int], of_filters: list[int], bias: int | None
) -> list[Shape]:
    result = conv_shape(call, call.shape(0), call.shape(w), bias)
    require_scalars(call, *scalars)
    for index in filter(call.has, of_filters):
        require_broadcast(call, f"input {index}", call.shape(index), result[1:2])
    return [result]


def _scalar(tensor: Tensor | None) -> Tensor | None:
    return tensor and tensor.view((), ())


def _lower_conv_integer(step: Step) -> list[Tensor]:
    zeros = _scalar(optional(step, 2)), optional(step, 3)
    return [convolve(step, step.tensor(0), step.tensor(1), integer_sums(), *zeros)]


def _lower_qlinear_conv(step: Step) -> list[Tensor]:
    finish = requantise(optional(step, _BIAS), *map(step.tensor, (_W_SCALE, _X_SCALE, _Y_SCALE, _Y_ZERO)))
    zeros = _scalar(step.tensor(_X_ZERO)), step.tensor(_W_ZERO)
    return [convolve(step, step.tensor(_X), step.tensor(_W), finish, *zeros)]


OPS = [
    Op(
        name="ConvInteger",
        since=10,
        dtypes=(BYTES,),
        result=lambda call: ValueType(INT32),
        shape=lambda call: _conv_shape(call, 1, [2], [3], None),
        lower=_lower_conv_integer,
        anticipate=lambda call: conv_kernels(call, call.shape(1), Arithmetic.QUANTISED, INT32),
    ),
    Op(
        name="QLinearConv",
        since=10,
        dtypes=(*qlinear_dtypes(BYTES, frozenset({FLOAT32})), frozenset({INT32})),
        result=lambda call: ValueType(call.dtype(_Y_ZERO)),
        shape=lambda call: _conv_shape(
            call, _W, [_X_SCALE, _X_ZERO, _Y_SCALE, _Y_ZERO], [_W_SCALE, _W_ZERO], _BIAS
        ),
        lower=_lower_qlinear_conv,
        anticipate=lambda call: conv_kernels(
            call, call.shape(_W), Arithmetic.REQUANTISED, call.dtype(_Y_ZERO)
        ),
    ),
]
