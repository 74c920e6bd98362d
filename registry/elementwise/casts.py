"""Conversions between element types."""

import functools
from dataclasses import replace

import numpy as np

from ep_cuda.core.dtypes import (
    BOOL,
    FLOAT8_E8M0,
    FLOAT8S,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INDICES,
    INT32,
    INT64,
    NARROW,
    NUMBERS,
    ONNX_DTYPES,
    STORABLE,
    Array,
    DType,
    ValueType,
    bit_width,
)
from ep_cuda.core.runtime_sizes import follow_counts, least, most
from ep_cuda.core.sizes import Shape, Undecided
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.formula import Formula, Functor
from ep_cuda.registry.base.launching import cuda_type
from ep_cuda.registry.base.op import Layout, Op, same_shape
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import EXACT, HALF_SAFE
from ep_cuda.registry.elementwise.launches import copy_into
from ep_cuda.registry.elementwise.pointwise import elementwise, map_to_output

_ORDINARY = NUMBERS | {BOOL}
_ROUNDINGS = ("down", "nearest", "up")  # in the order of f8e8m0::Rounding
_MOST_ELEMENTS_CAST_ON_HOST = 4096
_LARGEST_EXACT_FLOAT = 2**24


def _target(call: Call) -> DType:
    if call.op_type == "CastLike":
        return call.dtype(1)
    code = call.attributes["to"]
    call.require(code in ONNX_DTYPES, f"{code} is not an element type")
    return ONNX_DTYPES[code]


def _is_supported(call: Call, targets: frozenset[DType]) -> bool:
    """A code that names no type is claimed, in order to complain of it."""
    target = ONNX_DTYPES.get(call.attributes.get("to", 0))
    return target is None or target in targets


def _functor(call: Call) -> Functor:
    target, saturates = _target(call), call.attributes.get("saturate", 1)
    if target == FLOAT8_E8M0:
        rounding = call.attributes.get("round_mode", "up")
        call.require(rounding in _ROUNDINGS, f"round_mode {rounding!r} is none of {', '.join(_ROUNDINGS)}")
        return Functor("ToPowerOfTwo", (np.uint32(bool(saturates)), np.uint32(_ROUNDINGS.index(rounding))))
    if target in FLOAT8S:
        spares_infinity = call.version < 24 and target.name.endswith("fnuz")
        limit = np.finfo(np.float32).max if spares_infinity else np.inf
        return Functor(f"ToFloat8<{cuda_type(target)}>", (np.float32(limit if saturates else -1),))
    return Functor("Identity")


def _truncate(data: Array, target: DType) -> Array:
    """Floats to integers as `convert` in kernels/base/types.cuh does it, even where ONNX defines none."""
    through = INT32 if target.itemsize < 4 else INT64 if target == np.uint32 else target
    real, limits = data.astype(FLOAT64), np.iinfo(through)
    whole = np.where(real > limits.min, real, limits.min).astype(through)
    whole[real >= limits.max] = limits.max
    # A GPU gives NaN the top bit alone if either type has 64 bits.
    is_wide = 8 in (data.dtype.itemsize, through.itemsize)
    whole[np.isnan(real)] = (limits.min or 2**63) if is_wide else 0
    return whole.astype(target)


def _fold_cast(call: Call, shape: Shape) -> Array:
    data, target = call.symbolic_data(0), _target(call)
    if data.dtype in FLOATS and target.kind in "iu":
        return _truncate(data, target)
    if data.dtype != object:
        return data.astype(target)
    holds_counts = target in (FLOAT32, FLOAT64) and follow_counts(data.flat)  # as for the limit of a Range
    if holds_counts and all(max(-least(size), most(size)) <= _LARGEST_EXACT_FLOAT for size in data.flat):
        return data
    if target not in INDICES:
        raise Undecided
    if target != INT64 and not all(call.assume(size * size < 2**62) for size in call.sizes(0)):
        raise Undecided
    return data


def _lower_cast(step: Step) -> list[Tensor]:
    source, target = step.tensor(0), _target(step)
    if source.dtype == target:
        return [source]
    # CastLike's second input keeps it from being folded, though only its type matters.
    is_known = source.data is not None and not source.changes and source.size <= _MOST_ELEMENTS_CAST_ON_HOST
    if is_known and {source.dtype, target} <= _ORDINARY:
        with np.errstate(all="ignore"):
            return [Tensor.constant(step.output_names[0], _fold_cast(step, source.shape))]
    return [map_to_output(step, _functor(step), [source])]


def _casts(name: str, since: int) -> list[Op]:
    """NumPy rounds to the narrow types by other rules, so only casts among ordinary types fold."""
    return [
        elementwise(
            name,
            since,
            dtypes,
            accepts=functools.partial(_is_supported, targets=dtypes),
            result=lambda call: ValueType(_target(call)),
            traits=HALF_SAFE,
            shape=same_shape,
            lower=_lower_cast,
            fold=fold,
            formula=lambda call: Formula.of(_functor(call), _target(call), call.dtype(0)),
        )
        for dtypes, fold in ((_ORDINARY, _fold_cast), (_ORDINARY | NARROW, None))
    ]


def _bit_cast_type(call: Call) -> ValueType:
    source, target = call.dtype(0), _target(call)
    call.require(bit_width(source) == bit_width(target), f"{source} and {target} differ in width")
    return ValueType(target)


def _lower_bit_cast(step: Step) -> list[Tensor]:
    source = step.tensor(0)
    if source.buffer.host_index is None:
        return [replace(source, dtype=_target(step))]
    # The host's copy of this buffer has one type only. The copy is free if it may lie over the upload.
    out = step.new_output()
    copy_into(step, out, source)
    return [out]


OPS = [
    *_casts("Cast", 6),
    *_casts("CastLike", 15),
    Op(
        name="BitCast",
        since=26,
        dtypes=(STORABLE,),
        accepts=lambda call: _is_supported(call, STORABLE),
        result=_bit_cast_type,
        traits=EXACT,
        shape=same_shape,
        lower=_lower_bit_cast,
        fold=lambda call, shape: call.data(0).view(_target(call)),
        reads=Layout.STRIDED,
        may_inplace=((0, 0),),
        alias=((0, 0),),
    ),
]
