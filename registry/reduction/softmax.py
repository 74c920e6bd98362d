"""Softmax, LogSoftmax and Hardmax."""

import functools

import numpy as np

from ep_cuda.core.dtypes import FLOATS
from ep_cuda.core.runtime_sizes import RuntimeSize, most
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.compose import apply, cast
from ep_cuda.registry.base.formula import compute_dtype
from ep_cuda.registry.base.launching import THREADS, index_type, instance, vector_length
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.row_formula import RowFormula, from_the_end, softmax_formula
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import ALL, Traits
from ep_cuda.registry.elementwise.launches import dense
from ep_cuda.registry.reduction.normalize_launches import rescale_into
from ep_cuda.registry.reduction.partition import (
    IN_FLIGHT,
    LARGEST_BLOCK,
    Partition,
    around,
    launch_register_rows,
    longest_register_row,
)
from ep_cuda.registry.reduction.reduce_launches import Reducer, statistics_of
from ep_cuda.registry.shape.views import reshape

# With fewer chunks than this to be had, one launch on part of the GPU beats three on all of it.
_LEAST_CHUNKS = 4
_LONG_ROW_THREADS = 512


def _axes(call: Call) -> tuple[int, int]:
    """The first and the end. Before opset 13, these ops span every axis from `axis` on."""
    axis = call.axis_attribute()
    return axis, axis + 1 if call.version >= 13 else len(call.shape(0))


def _shape(call: Call) -> list[Shape]:
    _axes(call)  # a bad axis is reported at load
    return [call.shape(0)]


def _lower_softmax(step: Step) -> list[Tensor]:
    """A tensor whose axes were only permuted is taken as it lies in memory."""
    source, (first, end) = step.tensor(0), _axes(step)
    is_permuted = end == first + 1 and not source.is_dense and source.is_packed
    order = source.memory_order if is_permuted else list(range(len(source.shape)))
    out, start = step.new_output(order=order), order.index(first)
    if out.size:
        _launch(step, out.permuted(order), dense(step, source.permuted(order)), start, start + end - first)
    return [out]


def _launch(step: Step, out: Tensor, source: Tensor, first: int, end: int) -> None:
    def kernel(template: str, *parameters: int | str) -> Kernel:
        is_log = str(step.op_type == "LogSoftmax").lower()
        return instance("reduction/softmax.cu", template, is_log, out.dtype, *parameters)

    outer, length, inner = sizes = around(out.shape, first, end)
    partition, pointers = Partition.unsplit(step, sizes, vector_length(out.dtype)), (write(out), read(source))
    is_long = inner == 1 and most(length) > longest_register_row(LARGEST_BLOCK, out.dtype)
    # The kernel for long rows takes as many as it has blocks.
    if most(partition.split(step).chunks) >= _LEAST_CHUNKS or (is_long and isinstance(outer, RuntimeSize)):
        source = reshape(step, source, sizes)
        totals = statistics_of(step, Reducer("LogSumExp", compute_dtype(out.dtype)), source, (1,))
        rescale_into(step, step.op_type, 0, out, source, totals)
    elif inner > 1:
        partition.launch(step, kernel("softmax_columns", THREADS, index_type(out)), *pointers)
    elif is_long:
        online = kernel("softmax_long_rows", _LONG_ROW_THREADS)
        step.launch(online, outer, _LONG_ROW_THREADS, *pointers, length)
    else:
        in_registers = kernel("softmax_rows", IN_FLIGHT, LARGEST_BLOCK)
        launch_register_rows(step, in_registers, (outer, length), (out, source), *pointers)


def _row_formula(call: Call) -> RowFormula | None:
    count = -from_the_end(call, call.attributes["axis"])
    is_trailing, is_log = count == 1 or call.version < 13, call.op_type == "LogSoftmax"
    return RowFormula(softmax_formula(call.dtype(0), is_log), count) if is_trailing else None


def _lower_hardmax(step: Step) -> list[Tensor]:
    source = step.tensor(0)
    if not source.size:
        return [step.new_output()]
    sizes = around(source.shape, *_axes(step))
    step.reserve_table(sizes[1])
    winners = apply(step, "ArgMax", reshape(step, source, sizes), axis=1)
    wins = apply(step, "Equal", winners, np.arange(sizes[1], dtype=np.int64)[:, None])
    return [reshape(step, cast(step, wins, source.dtype), source.shape)]


_op = functools.partial(Op, since=1, dtypes=(FLOATS,), shape=_shape, may_inplace=((0, 0),))
_softmax = functools.partial(
    _op, lower=_lower_softmax, row_formula=_row_formula, takes_runtime_sizes=True, reads=Layout.STRIDED
)

OPS = [
    _op(name="Hardmax", traits=Traits(bounded=True), lower=_lower_hardmax),
    _softmax(name="LogSoftmax", traits=Traits(half_safe=True, needs_range=ALL)),
    _softmax(name="Softmax", traits=Traits(half_safe=True, bounded=True, needs_range=ALL)),
]
