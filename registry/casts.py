"""Conversions between element types."""

from ep_cuda.core.dtypes import BOOL, INDICES, INT64, NUMBERS, ONNX_DTYPES, Array, DType, ValueType
from ep_cuda.core.sizes import Shape, Undecided
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.call import Call
from ep_cuda.registry.mapping import Functor, flat_kernel, map_into
from ep_cuda.registry.op import Layout, Op, same_shape
from ep_cuda.registry.pointwise import operands
from ep_cuda.registry.step import Step

_CASTABLE = NUMBERS | {BOOL}


def _target(call: Call) -> DType:
    return call.dtype(1) if call.op_type == "CastLike" else ONNX_DTYPES[call.attributes["to"]]


def _fold_cast(call: Call, shape: Shape) -> Array:
    data, target = call.symbolic_data(0), _target(call)
    if data.dtype != object:
        return data.astype(target)
    if target not in INDICES:
        raise Undecided
    if target != INT64 and not all(call.assume(size * size < 2**62) for size in call.sizes(0)):
        raise Undecided
    return data


def _lower_cast(step: Step) -> list[Tensor]:
    source = step.tensor(0)
    if source.dtype == _target(step):
        return [source]
    out = step.new_output()
    map_into(step, Functor("Identity"), out, operands(step, 1))
    return [out]


def _cast(name: str, since: int) -> Op:
    return Op(
        name=name,
        since=since,
        dtypes=(_CASTABLE,),
        accepts=lambda call: call.has(1) or ONNX_DTYPES.get(call.attributes["to"]) in _CASTABLE,
        result=lambda call: ValueType(_target(call)),
        shape=same_shape,
        lower=_lower_cast,
        fold=_fold_cast,
        anticipate=lambda call: [flat_kernel(Functor("Identity"), _target(call), call.dtype(0))],
        reads=Layout.STRIDED,
        may_inplace=((0, 0),),
    )


OPS = [_cast("Cast", 6), _cast("CastLike", 15)]
