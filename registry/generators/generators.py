"""Ops that make a tensor out of a few numbers."""

import math
import operator
from collections.abc import Callable

import numpy as np

from ep_cuda.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOATS,
    INT64,
    NUMBERS,
    ONNX_DTYPES,
    SIGNED,
    Array,
    DType,
    ValueType,
)
from ep_cuda.core.runtime_sizes import NeedsFixedLength, RuntimeSize, follow_counts, most
from ep_cuda.core.sizes import Shape, Size, maximum
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.formula import Functor, compute_dtype
from ep_cuda.registry.base.launching import THREADS, cuda_type, instance, vector_count
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import GROWS
from ep_cuda.registry.elementwise.launches import fill


def generate(step: Step, formula: Functor) -> list[Tensor]:
    out = step.new_output()
    kernel = instance("generators/generate.cu", "generate", formula.name, THREADS, out.dtype)
    step.launch_threads(kernel, vector_count(out), formula.members, out.size, write(out))
    return [out]


def scalar(call: Call, index: int) -> Array:
    data = call.symbolic_data(index)
    call.require(data.size == 1, f"input {index} has shape {data.shape}, and is no scalar")
    return data.reshape(())


def declared_type(attribute: str, allowed: frozenset[DType]) -> Callable[[Call], ValueType]:
    """A result rule: the type that an attribute names, or else the first input's."""

    def result(call: Call) -> ValueType:
        code = call.attributes.get(attribute)
        dtype = call.dtype(0) if code is None else ONNX_DTYPES.get(code)
        call.require(dtype in allowed, f"its output cannot be of type {code if dtype is None else dtype}")
        return ValueType(dtype)

    return result


def _fill_value(call: Call) -> Array:
    value: Array = call.attributes.get("value", np.zeros((), FLOAT32))
    call.require(value.size == 1, f"value has {value.size} elements instead of one")
    return value.reshape(())


def _filled_shape(call: Call) -> list[Shape]:
    call.require(len(call.shape(0)) <= 1, f"the shape has rank {len(call.shape(0))} instead of 1")
    shape = tuple(call.sizes(0))
    for size in shape:
        call.require(size >= 0, f"shape {shape} has a negative size")
    return [shape]


def _lower_fill(step: Step) -> list[Tensor]:
    return [Tensor.constant(step.output_names[0], _fill_value(step)).broadcast_to(step.output_shapes[0])]


def _range_shape(call: Call) -> list[Shape]:
    start, limit, delta = (scalar(call, index).item() for index in range(3))
    call.require(delta != 0, "delta is 0")
    count: Size
    if call.dtype(0) in FLOATS and follow_counts([limit]) and (start, delta) == (0, 1):
        count = maximum(limit, 0)
    elif call.dtype(0) in FLOATS:
        real = compute_dtype(call.dtype(0)).type
        with np.errstate(all="ignore"):
            steps = float((real(limit) - real(start)) / real(delta))
        call.require(steps < math.inf, f"there is no end to a range from {start} to {limit} by {delta}")
        count = math.ceil(max(steps, 0))
    else:
        distance, stride = (limit - start, delta) if call.assume(delta > 0) else (start - limit, -delta)
        count = maximum((distance + stride - 1) // stride, 0)
    return [(count,)]


def _fold_range(call: Call, shape: Shape) -> Array:
    start, delta, positions = scalar(call, 0), scalar(call, 2), np.arange(operator.index(shape[0]))
    if call.dtype(0) in FLOATS:
        return np.asarray(float(start) + positions * float(delta)).astype(compute_dtype(call.dtype(0)))
    return np.asarray(start + positions * delta)


def _lower_range(step: Step) -> list[Tensor]:
    start, delta = scalar(step, 0).item(), scalar(step, 2).item()
    count = step.output_shapes[0][0]
    if RuntimeSize in map(type, (start, delta)) or (
        isinstance(count, RuntimeSize) and not follow_counts([count])
    ):
        # A slice of one table for all runs, which spares a decoder's step a launch.
        if delta != 1 or step.dtype(0) in FLOATS:
            raise NeedsFixedLength
        lowest = -most(-start)
        step.reserve_table(most(start + count) - lowest)
        table = np.arange(lowest, most(start + count), dtype=step.dtype(0))
        return [Tensor.constant(step.output_names[0], table).sliced(0, start - lowest, count)]
    if step.dtype(0) not in FLOATS:
        return generate(step, Functor("IntegerRange", (start, delta)))
    name = f"FloatRange<{cuda_type(compute_dtype(step.dtype(0)))}>"
    return generate(step, Functor(name, (np.float64(start), np.float64(delta))))


def _eye_shape(call: Call) -> list[Shape]:
    call.require(len(call.shape(0)) == 2, f"the input has rank {len(call.shape(0))} instead of 2")
    return [call.shape(0)]


def _lower_eye(step: Step) -> list[Tensor]:
    out, k = step.new_output(), step.attributes["k"]
    (rows, columns), first_row, first_column = out.shape, max(-k, 0), max(k, 0)
    length = max(min(rows - first_row, columns - first_column), 0)
    fill(step, out, 0)
    fill(step, out.view([length], [columns + 1], first_row * columns + first_column), 1)
    return [out]


OPS = [
    Op(
        name="ConstantOfShape",
        since=9,
        dtypes=(frozenset({INT64}),),
        result=lambda call: ValueType(_fill_value(call).dtype),
        shape=_filled_shape,
        lower=_lower_fill,
        takes_runtime_sizes=True,
        fold=lambda call, shape: np.broadcast_to(_fill_value(call), tuple(map(operator.index, shape))),
        reads=Layout.STRIDED,
        host_inputs=(0,),
    ),
    Op(
        name="EyeLike",
        since=9,
        dtypes=(NUMBERS | {BOOL},),
        result=declared_type("dtype", NUMBERS | {BOOL}),
        shape=_eye_shape,
        lower=_lower_eye,
        reads=Layout.STRIDED,
    ),
    Op(
        name="Range",
        since=11,
        dtypes=(FLOATS | {dtype for dtype in SIGNED if dtype.itemsize > 1},),
        traits=GROWS,
        shape=_range_shape,
        lower=_lower_range,
        takes_runtime_sizes=True,
        fold=_fold_range,
        reads=Layout.STRIDED,
        host_inputs=(0, 1, 2),
    ),
]
