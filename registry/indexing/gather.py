"""The gathers and ReverseSequence, and the locators and launches that scatters share with them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ep_cuda.core.dtypes import INDICES, STORABLE, Array
from ep_cuda.core.runtime_sizes import RuntimeSize, most
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor, collapse, dense_strides
from ep_cuda.device.launch import Argument, read, update, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import assume_equal
from ep_cuda.registry.base.launching import (
    THREADS,
    WORDS_PER_THREAD,
    axes_of,
    ceil_div,
    cuda_type,
    divisor,
    index_type,
    instance,
    max_rank,
    view,
    widest_word,
)
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import MOVES, Indices, Traits
from ep_cuda.registry.elementwise.launches import coalescible, dense
from ep_cuda.registry.shape.views import reshape

Direction = Literal["GATHER", "SCATTER"]


@dataclass(frozen=True)
class Locator:
    """A struct of kernels/indexing/locators.cuh."""

    name: str
    members: tuple[Argument, ...]
    indices: Tensor
    complaint: str  # for an index out of range


def move_rows(
    step: Step, direction: Direction, out: Tensor, source: Tensor, row_length: int, locator: Locator
) -> None:
    """`out` is dense. A gather fills it, and a scatter updates it."""
    walked = out if direction == "GATHER" else source
    if not walked.size:
        return
    source = dense(step, source)
    word = widest_word(out.dtype, row_length, source.offset)
    words = walked.nbytes // word
    parameters = direction, locator.name, THREADS, WORDS_PER_THREAD, index_type(out, source, locator.indices)
    step.launch_threads(
        instance("indexing/gather.cu", "move_rows", *parameters),
        ceil_div(most(words), WORDS_PER_THREAD),
        write(out) if direction == "GATHER" else update(out),
        read(source),
        words,
        word,
        divisor(row_length * out.dtype.itemsize // word),
        locator.members,
        step.error_word(locator.complaint),
        nbytes=2 * walked.nbytes + locator.indices.nbytes,
        only_moves=True,
    )


def _out_of_range(size: int) -> str:
    return f"an index is out of range for an axis of size {size}"


def _resolved_indices(call: Call, indices: Array, size: int) -> Array:
    """For folds: the indices counted from the start."""
    call.require(bool(((-size <= indices) & (indices < size)).all()), _out_of_range(size))
    return np.where(indices < 0, indices + size, indices)


def element_axis(call: Call) -> int:
    """The axis of GatherElements or ScatterElements, whose indices must fit into the data on the others."""
    data, indices = call.shape(0), call.shape(1)
    axis = call.axis_attribute()
    complaint = f"indices of shape {indices} do not fit data of shape {data}"
    call.require(len(indices) == len(data), complaint)
    for other, (used, size) in enumerate(zip(indices, data, strict=True)):
        call.require(other == axis or used <= size, complaint)
    return axis


def by_element(step: Step) -> Locator:
    shape, indices, axis = step.tensor(0).shape, coalescible(step, step.tensor(1)), element_axis(step)
    strides = dense_strides(shape)
    own, others = axes_of(indices), collapse(indices.shape, (*strides[:axis], 0, *strides[axis + 1 :]))
    rank, pointer = max_rank(own, others), read(indices)
    other_view = view(pointer, others, rank)
    assert isinstance(other_view, tuple)
    members = view(pointer, own, rank), other_view[1:], shape[axis], strides[axis]
    name = f"ByElement<{cuda_type(indices.dtype)}, {rank}>"
    return Locator(name, members, indices, _out_of_range(shape[axis]))


def pick_elements(call: Call, data: Array) -> Array:
    """For folds: what `by_element` finds in `data`."""
    indices, axis = call.data(1), element_axis(call)
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = _resolved_indices(call, indices, data.shape[axis])
    return data[tuple(coordinates)]


def _tuple_axes(call: Call) -> range:
    """The data's axes that the index tuples of GatherND or ScatterND address."""
    data, indices, batch = call.shape(0), call.shape(1), call.attributes.get("batch_dims", 0)
    complaint = f"indices of shape {indices} do not fit data of shape {data}"
    complaint += f" with batch_dims {batch}" if batch else ""
    call.require(0 <= batch < min(len(data), len(indices)), complaint)
    axes = range(batch, batch + indices[-1])
    call.require(axes.stop <= len(data), complaint)
    call.require(assume_equal(call, data[:batch], indices[:batch]), complaint)
    return axes


def tuple_rows_shape(call: Call) -> Shape:
    """The shape of all that the tuples address."""
    after = _tuple_axes(call).stop
    return (*call.shape(1)[:-1], *call.shape(0)[after:])


def by_tuple(step: Step) -> Locator:
    indices, axes = dense(step, step.tensor(1)), _tuple_axes(step)
    sizes: Sequence[int] = step.tensor(0).shape[axes.start : axes.stop]
    rank = max(max_rank(), len(sizes))
    per_batch = divisor(math.prod(indices.shape[axes.start : -1]))
    members = read(indices), per_batch, len(sizes), *sizes, *[0] * (rank - len(sizes))
    complaint = f"an index is out of range for axes of sizes {sizes}"
    return Locator(f"ByTuple<{cuda_type(indices.dtype)}, {rank}>", members, indices, complaint)


def pick_tuples(call: Call, data: Array) -> Array:
    """For folds: what `by_tuple` finds in `data`."""
    indices, axes = call.data(1), _tuple_axes(call)
    coordinates = (
        np.zeros(indices.shape[:-1], int),  # into a new axis, so that empty tuples select something too
        *np.indices(indices.shape[:-1])[: axes.start],
        *(_resolved_indices(call, indices[..., i], data.shape[axis]) for i, axis in enumerate(axes)),
    )
    return np.asarray(data[None][coordinates], data.dtype)


def _gathered(step: Step, first_row_axis: int, locator: Locator) -> list[Tensor]:
    data, out = step.tensor(0), step.new_output()
    move_rows(step, "GATHER", out, data, math.prod(data.shape[first_row_axis:]), locator)
    return [out]


def _gather_shape(call: Call) -> list[Shape]:
    shape, axis = call.shape(0), call.axis_attribute()
    return [(*shape[:axis], *call.shape(1), *shape[axis + 1 :])]


def _fold_gather(call: Call, shape: Shape) -> Array:
    data, axis = call.symbolic_data(0), call.axis_attribute()
    return np.take(data, _resolved_indices(call, call.data(1), data.shape[axis]), axis)


def _lower_gather(step: Step) -> list[Tensor]:
    data, indices, axis = step.tensor(0), step.tensor(1), step.axis_attribute()
    size = data.shape[axis]
    is_steady = not (indices.changes or data.buffer.holds_runtime_sizes or isinstance(size, RuntimeSize))
    if is_steady and not indices.shape and (index := indices.data) is not None:
        return [data.selected(axis, int(_resolved_indices(step, index, size)))]
    # Dynamo spells as_strided so, even where that only reshapes.
    is_whole = is_steady and indices.size == size
    if is_whole and (every := indices.data) is not None and np.array_equal(every.ravel(), np.arange(size)):
        return [reshape(step, data, step.output_shapes[0])]
    indices = dense(step, indices)
    members = read(indices), divisor(indices.size), size
    locator = Locator(f"ByList<{cuda_type(indices.dtype)}>", members, indices, _out_of_range(size))
    return _gathered(step, axis + 1, locator)


def _gather_elements_shape(call: Call) -> list[Shape]:
    element_axis(call)
    return [call.shape(1)]


def _lower_gather_nd(step: Step) -> list[Tensor]:
    return _gathered(step, step.attributes.get("batch_dims", 0) + step.tensor(1).shape[-1], by_tuple(step))


def _reverse_sequence_shape(call: Call) -> list[Shape]:
    shape, lengths = call.shape(0), call.shape(1)
    batch, time = call.attributes["batch_axis"], call.attributes["time_axis"]
    call.require({batch, time} == {0, 1}, f"batch_axis {batch} and time_axis {time} are not 0 and 1")
    complaint = f"sequence_lens of shape {lengths} does not fit an input of shape {shape}"
    call.require(len(shape) >= 2 and assume_equal(call, lengths, (shape[batch],)), complaint)
    return [shape]


def _lower_reverse_sequence(step: Step) -> list[Tensor]:
    shape, lengths, time = step.tensor(0).shape, step.tensor(1), step.attributes["time_axis"]
    members = read(lengths), divisor(shape[1]), int(time == 0), shape[time]
    complaint = f"a sequence length is out of range for {shape[time]} time steps"
    return _gathered(step, 2, Locator("Reversed", members, lengths, complaint))


OPS = [
    Op(
        name="Gather",
        since=1,
        dtypes=(STORABLE, INDICES),
        traits=Traits(moves=True, looks_up=True, scales=True, indices=(Indices(),)),
        shape=_gather_shape,
        lower=_lower_gather,
        takes_runtime_sizes=True,
        fold=_fold_gather,
        reads=Layout.STRIDED,
    ),
    Op(
        name="GatherElements",
        since=11,
        dtypes=(STORABLE, INDICES),
        traits=Traits(moves=True, indices=(Indices(),)),
        shape=_gather_elements_shape,
        lower=lambda step: _gathered(step, len(step.shape(0)), by_element(step)),
        takes_runtime_sizes=True,
        fold=lambda call, shape: pick_elements(call, call.symbolic_data(0)),
        reads=Layout.STRIDED,
    ),
    Op(
        name="GatherND",
        since=11,
        dtypes=(STORABLE, INDICES),
        traits=Traits(moves=True, indices=(Indices(axis=None),)),
        shape=lambda call: [tuple_rows_shape(call)],
        lower=_lower_gather_nd,
        takes_runtime_sizes=True,
        fold=lambda call, shape: pick_tuples(call, call.symbolic_data(0)),
    ),
    Op(
        name="ReverseSequence",
        since=10,
        dtypes=(STORABLE, INDICES),
        traits=MOVES,
        shape=_reverse_sequence_shape,
        lower=_lower_reverse_sequence,
    ),
]
