"""Reductions and Softmax: ops that combine the elements along some axes."""

import itertools
import math

import numpy as np

from ep_cuda.core.dtypes import BOOL, FLOAT32, FLOATS, INDICES, INT64, WIDE_INTEGERS, DType
from ep_cuda.core.sizes import Shape, product, provable
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.interface import Dim3
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import read, write
from ep_cuda.registry.call import Call
from ep_cuda.registry.launching import (
    INT128,
    THREADS,
    ceil_div,
    divisor,
    index_type,
    instance,
    next_power_of_two,
    vector_length,
)
from ep_cuda.registry.op import Op
from ep_cuda.registry.step import Step
from ep_cuda.registry.views import reshape

_IN_FLIGHT = 4  # vectors that a thread loads before it uses the first
_LARGEST_BLOCK = 1024
# Two waves of resident blocks, so that the last wave's stragglers cost little.
_BLOCKS_PER_MULTIPROCESSOR = 16
# Fewer loads than this for each thread do not pay for a second launch.
_LEAST_LOADS_PER_PIECE = 16
_COALESCED_LANES = 8  # 128 contiguous bytes


def _row_lanes(step: Step, rows: int, vectors: int, most: int) -> int:
    """Threads for each row: few while rows are plentiful, so that each has loads in flight."""
    wanted = max(ceil_div(vectors, _IN_FLIGHT), _COALESCED_LANES)
    wanted = max(wanted, step.recording.multiprocessors * THREADS // rows)
    return min(next_power_of_two(min(wanted, vectors)), most)


def _column_block(step: Step, tasks: int, row_vectors: int, length: int) -> Dim3:
    """Threads across the columns and down them: as few down as will fill the GPU."""
    wanted = ceil_div(step.recording.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR * THREADS, tasks)
    down = next_power_of_two(min(wanted, ceil_div(length, _IN_FLIGHT)))
    down = min(down, THREADS // min(next_power_of_two(row_vectors), _COALESCED_LANES))
    return THREADS // down, down, 1


def _reduced_axes(call: Call) -> list[int]:
    rank, axes = len(call.shape(0)), call.integers("axes", 1)
    if not axes:
        return [] if call.attributes.get("noop_with_empty_axes") else list(range(rank))
    return sorted({call.axis(axis, rank) for axis in axes})


def _reduced_shape(call: Call) -> list[Shape]:
    axes, keep = _reduced_axes(call), call.attributes["keepdims"]
    return [
        tuple(
            1 if axis in axes else size for axis, size in enumerate(call.shape(0)) if keep or axis not in axes
        )
    ]


def _total_dtype(call: Call) -> DType:
    dtype = call.dtype(0)
    if dtype in FLOATS:
        return FLOAT32 if dtype.itemsize < 4 else dtype
    if call.op_type == "ReduceMean":  # a mean fits where the sum does not
        return INT128 if dtype.itemsize == 8 else INT64
    return dtype


def _reduce_kernel(call: Call, by_rows: bool, source: DType, target: DType, index: str = "i32") -> Kernel:
    template = "reduce_rows" if by_rows else "reduce_columns"
    return instance("reduce.cu", template, call.op_type, source, _total_dtype(call), target, THREADS, index)


def _reduce_middle(
    step: Step, source: Tensor, sizes: tuple[int, int, int], out: Tensor, count: int, may_cut: bool = True
) -> None:
    """Reduce `source`, seen as (outer, length, inner), into `out`. A mean divides by `count`."""
    outer, length, inner = sizes
    per_vector = vector_length(source.dtype)
    row_vectors = ceil_div(inner, per_vector)
    tasks = outer * row_vectors
    if inner == 1:
        lanes = _row_lanes(step, outer, ceil_div(length, per_vector), THREADS)
        tasks_per_block, stride = THREADS // lanes, lanes * per_vector
    else:
        block = _column_block(step, tasks, row_vectors, length)
        tasks_per_block, stride, _ = block

    wanted = step.recording.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR // ceil_div(tasks, tasks_per_block)
    pieces = max(min(wanted, length // (stride * _LEAST_LOADS_PER_PIECE)), 1) if may_cut else 1
    piece_length = ceil_div(length, pieces * stride) * stride
    pieces = ceil_div(length, piece_length) if length else 1
    target = out if pieces == 1 else step.new_scratch(_total_dtype(step), (outer, pieces, inner))

    kernel = _reduce_kernel(step, inner == 1, source.dtype, target.dtype, index_type(source, target))
    blocks = ceil_div(tasks * pieces, tasks_per_block)
    cut = (length, piece_length, divisor(pieces), count if pieces == 1 else 1)
    arguments = (write(target), read(source), tasks * pieces, cut)
    if inner == 1:
        step.launch(kernel, blocks, THREADS, *arguments, lanes.bit_length() - 1)
    else:
        step.launch(kernel, blocks, block, *arguments, inner, divisor(row_vectors))
    if pieces > 1:
        _reduce_middle(step, target, (outer, pieces, inner), out, count, may_cut=False)


def _lower_reduce(step: Step) -> list[Tensor]:
    """Each run of neighbouring reduced axes takes one pass, innermost first."""
    source, axes = step.tensor(0), _reduced_axes(step)
    marked = [(axis in axes, size) for axis, size in enumerate(source.shape) if size != 1]
    runs = [
        (mark, math.prod(size for _, size in run)) for mark, run in itertools.groupby(marked, lambda m: m[0])
    ]
    passes = [position for position, (is_reduced, _) in enumerate(runs) if is_reduced]
    if not passes:
        return [reshape(step, source, step.output_shapes[0])]
    out = step.new_output()
    sizes, count = [size for _, size in runs], math.prod(runs[position][1] for position in passes)
    for position in reversed(passes) if out.size else ():
        outer, inner = math.prod(sizes[:position]), math.prod(sizes[position + 1 :])
        is_last = position == passes[0]
        target = out if is_last else step.new_scratch(_total_dtype(step), (outer, inner))
        if target.size:
            _reduce_middle(step, source, (outer, sizes[position], inner), target, count if is_last else 1)
        source, sizes[position] = target, 1
    return [out]


def _anticipate_reduce(call: Call) -> list[Kernel]:
    by_rows = len(call.shape(0)) - 1 in _reduced_axes(call)
    dtype, total = call.dtype(0), _total_dtype(call)
    return [_reduce_kernel(call, by_rows, *pair) for pair in ((dtype, dtype), (dtype, total), (total, dtype))]


def _reduction(name: str, dtypes: frozenset[DType]) -> Op:
    return Op(
        name=name,
        since=1,
        dtypes=(dtypes, INDICES),
        shape=_reduced_shape,
        lower=_lower_reduce,
        anticipate=_anticipate_reduce,
        host_inputs=(1,),
    )


def _softmax_axes(call: Call) -> slice:
    """Before opset 13, Softmax spans every axis from `axis` on."""
    axis = call.axis(call.attributes["axis"], len(call.shape(0)))
    return slice(axis, axis + 1 if call.version >= 13 else len(call.shape(0)))


def _softmax_shape(call: Call) -> list[Shape]:
    _softmax_axes(call)  # a bad axis is reported at load
    return [call.shape(0)]


def _softmax_rows(dtype: DType) -> Kernel:
    return instance("softmax.cu", "softmax_rows", dtype, _IN_FLIGHT, _LARGEST_BLOCK)


def _softmax_long_rows(dtype: DType) -> Kernel:
    return instance("softmax.cu", "softmax_long_rows", dtype, _LARGEST_BLOCK)


def _longest_row_in_registers(dtype: DType) -> int:
    return _LARGEST_BLOCK * _IN_FLIGHT * vector_length(dtype)


def _lower_softmax(step: Step) -> list[Tensor]:
    source, out, axes = step.tensor(0), step.new_output(), _softmax_axes(step)
    if not out.size:
        return [out]
    outer, length, inner = map(math.prod, (out.shape[: axes.start], out.shape[axes], out.shape[axes.stop :]))
    per_vector, pointers = vector_length(out.dtype), (write(out), read(source))
    if inner > 1:
        row_vectors = ceil_div(inner, per_vector)
        tasks = outer * row_vectors
        block = _column_block(step, tasks, row_vectors, length)
        kernel = instance("softmax.cu", "softmax_columns", out.dtype, THREADS, index_type(out))
        step.launch(
            kernel, ceil_div(tasks, block[0]), block, *pointers, tasks, length, inner, divisor(row_vectors)
        )
    elif length > _longest_row_in_registers(out.dtype):
        step.launch(_softmax_long_rows(out.dtype), outer, _LARGEST_BLOCK, *pointers, length)
    else:
        lanes = _row_lanes(step, outer, ceil_div(length, per_vector), _LARGEST_BLOCK)
        threads = max(lanes, THREADS)
        blocks = ceil_div(outer * lanes, threads)
        step.launch(
            _softmax_rows(out.dtype), blocks, threads, *pointers, outer, length, lanes.bit_length() - 1
        )
    return [out]


def _anticipate_softmax(call: Call) -> list[Kernel]:
    shape, axes, dtype = call.shape(0), _softmax_axes(call), call.dtype(0)
    if axes.stop < len(shape):
        return []
    longest = _longest_row_in_registers(dtype)
    return [_softmax_long_rows(dtype) if provable(product(shape[axes]) > longest) else _softmax_rows(dtype)]


_SUMMABLE = FLOATS | WIDE_INTEGERS
_COMPARABLE = _SUMMABLE | {np.dtype(np.int8), np.dtype(np.uint8), BOOL}

OPS = [
    _reduction("ReduceMax", _COMPARABLE),
    _reduction("ReduceMean", _SUMMABLE),
    _reduction("ReduceMin", _COMPARABLE),
    _reduction("ReduceProd", _SUMMABLE),
    _reduction("ReduceSum", _SUMMABLE),
    Op(
        name="Softmax",
        since=1,
        dtypes=(FLOATS,),
        shape=_softmax_shape,
        lower=_lower_softmax,
        anticipate=_anticipate_softmax,
        may_inplace=((0, 0),),
    ),
]
