"""NonZero and Compress, and stream compaction: listing the marked elements of a tensor."""

from collections.abc import Sequence

import numpy as np

from ep_cuda.core.dtypes import BOOL, FLOATS, INT64, NUMBERS, STORABLE, ValueType
from ep_cuda.core.runtime_sizes import most
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.compose import apply
from ep_cuda.registry.base.launching import THREADS, bits_of, ceil_div, divisor, index_for, instance, max_rank
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import Traits
from ep_cuda.registry.elementwise.launches import dense
from ep_cuda.registry.shape.views import reshape

_TILE = THREADS * 16  # see MARKS in kernels/indexing/compact.cu
_SOURCE = "indexing/compact.cu"
_SCAN_THREADS = 1024


def known_count(count: int) -> list[Tensor]:
    """A measurement that needs no wait for the device."""
    return [Tensor.constant("count", np.array(count, INT64))]


def measured_count(step: Step) -> int:
    count = step.measured[0].data
    assert count is not None
    found: int = count.item()
    return found


def running_totals(step: Step, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of all the counts, and their inclusive prefix sums."""
    ends = counts
    if counts.size > 1:
        ends = step.new_scratch(INT64, counts.shape)
        kernel = instance(_SOURCE, "running_totals", _SCAN_THREADS)
        step.launch(kernel, 1, _SCAN_THREADS, write(ends), read(counts), counts.size)
    return ends.selected(0, ends.size - 1), ends


def count_nonzero(step: Step, tensor: Tensor) -> list[Tensor]:
    """A measurement, for `nonzero_coordinates`."""
    if not tensor.size:
        return known_count(0)
    if tensor.data is not None:
        step.recording.allowance.spend(0, step.label, tensor.size)  # a broadcast constant may be huge
        # An unfused task may take the measurement up, and to that one the input need not be a constant.
        return [*known_count(int(np.count_nonzero(tensor.data != 0))), tensor]
    tensor, tiles = dense(step, tensor), ceil_div(most(tensor.size), _TILE)
    marks, counts = step.new_scratch(np.dtype("uint16"), (tiles, THREADS)), step.new_scratch(INT64, (tiles,))
    significant = 2 ** (8 * tensor.dtype.itemsize - (tensor.dtype in FLOATS)) - 1
    arguments = write(marks), write(counts), read(tensor), tensor.size, significant
    step.launch(instance(_SOURCE, "mark_nonzero", bits_of(tensor.dtype), THREADS), tiles, THREADS, *arguments)
    return [*running_totals(step, counts), marks]


def nonzero_coordinates(step: Step, shape: Sequence[int]) -> Tensor:
    """[rank, count] for the tensor of this shape whose measurement leads `step.measured`."""
    out = step.new_scratch(INT64, (len(shape), measured_count(step)))
    if shape and len(step.measured) > 2:
        ends, marks = step.measured[1:3]
        rank = max(max_rank(), len(shape))
        sizes = len(shape), *map(divisor, shape), *[divisor(1)] * (rank - len(shape))
        kernel = instance(_SOURCE, "write_coordinates", THREADS, index_for(ends.size * _TILE), rank)
        step.launch(kernel, ends.size, THREADS, write(out), read(marks), read(ends), out.shape[1], sizes)
    return out


def _coordinates_of_input(step: Step, index: int) -> Tensor:
    is_constant = len(step.measured) == 2
    tensor = step.measured[1] if is_constant else step.tensor(index)
    if is_constant and tensor.shape and tensor.data is not None:
        # NumPy holds the coordinates twice.
        working_bytes = 2 * len(tensor.shape) * measured_count(step) * INT64.itemsize
        step.recording.allowance.spend(0, step.label, working_bytes)
        return Tensor.constant(f"constant of {step.label}", np.array(np.nonzero(tensor.data != 0), INT64))
    return nonzero_coordinates(step, tensor.shape)


def _compress_axis(call: Call) -> int | None:
    call.require(len(call.shape(1)) == 1, f"the condition has shape {call.shape(1)} and not rank 1")
    axis = call.attributes.get("axis")
    return None if axis is None else call.axis(axis, len(call.shape(0)))


def _measure_compress(step: Step) -> list[Tensor]:
    _compress_axis(step)
    return count_nonzero(step, step.tensor(1))


def _lower_compress(step: Step) -> list[Tensor]:
    data, axis, chosen = step.tensor(0), _compress_axis(step), _coordinates_of_input(step, 1).selected(0, 0)
    if axis is None:
        data, axis = reshape(step, data, (data.size,)), 0
    return [apply(step, "Gather", data, chosen, axis=axis)]


OPS = [
    Op(
        name="Compress",
        since=9,
        dtypes=(STORABLE, frozenset({BOOL})),
        traits=Traits(counts=1),
        shape=None,
        measure=_measure_compress,
        lower=_lower_compress,
        takes_runtime_sizes=True,
        reads=Layout.STRIDED,
    ),
    Op(
        name="NonZero",
        since=9,
        dtypes=(NUMBERS | {BOOL},),
        result=lambda call: ValueType(INT64),
        traits=Traits(counts=0),
        shape=None,
        measure=lambda step: count_nonzero(step, step.tensor(0)),
        lower=lambda step: [_coordinates_of_input(step, 0)],
        takes_runtime_sizes=True,
        reads=Layout.STRIDED,
    ),
]
