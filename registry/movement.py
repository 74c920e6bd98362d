"""Ops that copy elements into a new arrangement."""

import math
from collections.abc import Sequence

import numpy as np

from ep_cuda.core.dtypes import INDICES, STORABLE, Array
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import read, write
from ep_cuda.registry.call import Call
from ep_cuda.registry.launching import THREADS, VECTOR_BYTES, ceil_div, divisor, index_type, instance
from ep_cuda.registry.mapping import copy_into, dense
from ep_cuda.registry.op import Layout, Op
from ep_cuda.registry.step import Step
from ep_cuda.registry.views import split

_WORDS_PER_THREAD = 4


def concatenated_shape(call: Call, shapes: Sequence[Shape], axis: int) -> Shape:
    first = shapes[0]
    axis = call.axis(axis, len(first))
    for shape in shapes[1:]:
        complaint = f"shapes {first} and {shape} cannot be joined along axis {axis}"
        call.require(len(shape) == len(first), complaint)
        for other, (a, b) in enumerate(zip(first, shape, strict=True)):
            call.require(other == axis or a == b, complaint)
    return (*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :])


def concatenate_into(step: Step, out: Tensor, parts: Sequence[Tensor], axis: int) -> None:
    axis = step.axis(axis, len(out.shape))
    for target, part in zip(split(out, axis, [part.shape[axis] for part in parts]), parts, strict=True):
        copy_into(step, target, part)


def _concat_axis(call: Call) -> int:
    return int(call.attributes.get("axis", 1))


def _lower_concat(step: Step) -> list[Tensor]:
    out = step.new_output()
    concatenate_into(step, out, step.inputs, _concat_axis(step))
    return [out]


def _gather_axis(call: Call) -> int:
    return call.axis(call.attributes["axis"], len(call.shape(0)))


def _gather_shape(call: Call) -> list[Shape]:
    shape, axis = call.shape(0), _gather_axis(call)
    return [(*shape[:axis], *call.shape(1), *shape[axis + 1 :])]


def _out_of_range(size: int) -> str:
    return f"an index is out of range for an axis of size {size}"


def _check_indices(call: Call, indices: Array, size: int) -> None:
    call.require(bool(((-size <= indices) & (indices < size)).all()), _out_of_range(size))


def _fold_gather(call: Call, shape: Shape) -> Array:
    data, indices, axis = call.symbolic_data(0), call.data(1), _gather_axis(call)
    _check_indices(call, indices, data.shape[axis])
    return np.take(data, indices, axis)


def _lower_gather(step: Step) -> list[Tensor]:
    data, indices, axis = step.tensor(0), step.tensor(1), _gather_axis(step)
    rows = data.shape[axis]
    if not indices.shape and (index := indices.data) is not None:
        _check_indices(step, index, rows)
        return [data.selected(axis, int(index) % rows)]
    out = step.new_output()
    if not out.size:
        return [out]
    data, indices = dense(step, data), dense(step, indices)
    row_bytes = math.prod(data.shape[axis + 1 :]) * data.dtype.itemsize
    word = math.gcd(VECTOR_BYTES, row_bytes, data.offset * data.dtype.itemsize)
    words = out.nbytes // word
    step.launch(
        instance(
            "gather.cu", "gather", word, indices.dtype, THREADS, _WORDS_PER_THREAD, index_type(out, data)
        ),
        ceil_div(words, THREADS * _WORDS_PER_THREAD),
        THREADS,
        write(out),
        read(data),
        read(indices),
        words,
        divisor(row_bytes // word),
        divisor(indices.size),
        rows,
        step.error_word(_out_of_range(rows)),
    )
    return [out]


OPS = [
    Op(
        name="Concat",
        since=1,
        dtypes=(STORABLE,),
        shape=lambda call: [
            concatenated_shape(call, [call.shape(i) for i in range(len(call.inputs))], _concat_axis(call))
        ],
        lower=_lower_concat,
        fold=lambda call, shape: np.concatenate(
            [call.symbolic_data(i) for i in range(len(call.inputs))], _concat_axis(call)
        ),
        reads=Layout.STRIDED,
    ),
    Op(
        name="Gather",
        since=1,
        dtypes=(STORABLE, INDICES),
        shape=_gather_shape,
        lower=_lower_gather,
        fold=_fold_gather,
        reads=Layout.STRIDED,
    ),
]
