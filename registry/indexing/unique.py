"""Unique: sort the slices, mark where they change, and list the marks."""

from dataclasses import replace

import numpy as np

from ep_cuda.core.dtypes import BOOL, INT64, NUMBERS, ValueType
from ep_cuda.core.runtime_sizes import most
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import read, write
from ep_cuda.registry.base.compose import apply
from ep_cuda.registry.base.launching import THREADS, bits_of, instance
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import EXACT
from ep_cuda.registry.elementwise.launches import dense
from ep_cuda.registry.indexing.compaction import count_nonzero, known_count, nonzero_coordinates
from ep_cuda.registry.indexing.sorting import keys_of, sorted_order
from ep_cuda.registry.shape.views import reshape


def _data_and_axis(step: Step) -> tuple[Tensor, int]:
    data, axis = step.tensor(0), step.attributes.get("axis")
    if axis is None:
        return reshape(step, data, (data.size,)), 0
    return data, step.axis(axis, len(data.shape))


def _measure(step: Step) -> list[Tensor]:
    data, axis = _data_and_axis(step)
    if not data.size:
        return known_count(min(data.shape[axis], 1))
    count, others = data.shape[axis], (other for other in range(len(data.shape)) if other != axis)
    slices = reshape(step, dense(step, data.permuted((axis, *others))), (data.size,))
    width = data.size // count
    order, is_start = sorted_order(step, slices, width=width), step.new_scratch(BOOL, (count,))
    kernel = instance("indexing/unique.cu", "mark_groups", bits_of(data.dtype), THREADS)
    arguments = write(is_start), keys_of(slices, width), read(order), count
    step.launch_threads(kernel, most(count), *arguments)
    return [*count_nonzero(step, is_start), order]


def _groups(step: Step, count: int) -> list[Tensor]:
    """The first slice of each group, the group of each slice, and the size of each group."""
    if len(step.measured) == 1:  # the slices are empty, and so all equal
        groups = min(count, 1)
        step.reserve_table(count)
        arrays = np.zeros(groups, INT64), np.zeros(count, INT64), np.full(groups, count, INT64)
        return [Tensor.constant(f"constant of {step.label}", array) for array in arrays]
    starts, order = nonzero_coordinates(step, (count,)), step.measured[-1]
    outputs = [step.new_scratch(INT64, (size,)) for size in (starts.size, count, starts.size)]
    inputs = read(order), count, read(starts), starts.size
    kernel = instance("indexing/unique.cu", "describe_groups", THREADS)
    step.launch_threads(kernel, most(count), *map(write, outputs), *inputs)
    return outputs


def _lower(step: Step) -> list[Tensor]:
    data, axis = _data_and_axis(step)
    firsts, group_of, sizes = _groups(step, data.shape[axis])
    if not step.attributes["sorted"]:
        order = sorted_order(step, firsts)
        firsts = apply(step, "Gather", firsts, order)
        if step.wants(2):
            group_of = apply(step, "Gather", sorted_order(step, order), group_of)
        if step.wants(3):
            sizes = apply(step, "Gather", sizes, order)
    return [apply(step, "Gather", data, firsts, axis=axis), firsts, group_of, sizes]


OPS = [
    Op(
        name="Unique",
        since=11,
        dtypes=(NUMBERS | {BOOL},),
        result=lambda call: [ValueType(call.dtype(0)), *[ValueType(INT64)] * 3],
        traits=replace(EXACT, counts=0),
        shape=None,
        measure=_measure,
        lower=_lower,
        takes_runtime_sizes=True,
        reads=Layout.STRIDED,
    ),
]
