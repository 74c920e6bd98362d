"""The scatters, and TensorScatter for KV caches. Each updates a copy, which costs nothing in place."""

import math
from collections.abc import Callable

import numpy as np

from ep_cuda.core.dtypes import BOOL, FLOAT64, FLOATS, INDICES, INT32, INT64, NUMBERS, STORABLE, Array, DType
from ep_cuda.core.runtime_sizes import most
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import read, update, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import assume_equal
from ep_cuda.registry.base.formula import compute_dtype
from ep_cuda.registry.base.launching import INT128, THREADS, divisor, index_for, instance
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import Indices, Traits
from ep_cuda.registry.elementwise.launches import copy_into, dense
from ep_cuda.registry.indexing.gather import (
    Locator,
    by_element,
    by_tuple,
    element_axis,
    move_rows,
    pick_elements,
    pick_tuples,
    tuple_rows_shape,
)
from ep_cuda.registry.indexing.sorting import sorted_order

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_REDUCTIONS = ("none", *_UFUNCS, "mean")
_SOURCE = "indexing/scatter.cu"
_FAN_IN = 32  # of the reduction tree; see Groups in kernels/indexing/scatter.cu
# A hash table for n updates has fewer than this many times n slots.
_SLOTS_PER_UPDATE = 4


def _reduction(call: Call) -> str:
    reduction: str = call.attributes.get("reduction", "none")
    call.require(reduction in _REDUCTIONS, f"reduction {reduction!r} is not one of {', '.join(_REDUCTIONS)}")
    call.require(reduction != "mean" or call.dtype(0) != BOOL, "booleans have no mean")
    return reduction


def _copy_of_data(step: Step) -> Tensor:
    out = step.new_output()
    copy_into(step, out, step.tensor(0))
    return out


def _scatter(step: Step, locator: Locator, row_length: int) -> list[Tensor]:
    updates, out = dense(step, step.tensor(2)), _copy_of_data(step)
    if not updates.size:
        return [out]
    count, rows = updates.size // row_length, out.size // row_length
    reach = locator.indices.extent[1] // locator.indices.dtype.itemsize
    sizes = out.size, updates.size, _SLOTS_PER_UPDATE * count, locator.indices.size, reach
    index, most_updates, rows = index_for(max(map(most, sizes))), most(count), most(rows)
    targets = step.new_scratch(INT32 if index == "i32" else INT64, (count,))
    is_reduced = _reduction(step) != "none"
    hash_bits = (2 * most_updates - 1).bit_length() if rows > _SLOTS_PER_UPDATE * most_updates else 0
    table = step.new_scratch(targets.dtype, (0 if is_reduced else 1 << hash_bits if hash_bits else rows,))

    error = step.error_word(locator.complaint)
    locate = instance(_SOURCE, "locate_targets", locator.name, THREADS, index)
    step.launch_threads(
        locate, most_updates, write(targets), count, locator.members, write(table), table.size, error
    )
    if is_reduced:
        _reduce_into(step, out, updates, targets, index)
        return [out]
    slots = step.new_scratch(targets.dtype, (count,))
    claim = instance(_SOURCE, "claim_targets", THREADS, index)
    step.launch_threads(claim, most_updates, write(slots), update(table), read(targets), count, hash_bits)
    members = read(targets), read(slots), read(table)
    move_rows(step, "SCATTER", out, updates, row_length, Locator(f"Winners<{index}>", members, targets, ""))
    return [out]


def _reduce_into(step: Step, out: Tensor, updates: Tensor, targets: Tensor, index: str) -> None:
    """A segmented reduction of the updates, sorted by target."""
    count, columns, reduction = targets.size, updates.size // targets.size, _reduction(step)
    if reduction == "mean":
        rule, total = "FloatMean" if out.dtype in FLOATS else "IntegerMean", INT128
    else:
        rule, total = f"Plain<{reduction.title()}>", compute_dtype(out.dtype)
    order, totals = (
        sorted_order(step, targets),
        step.new_scratch(total, (most(count) // _FAN_IN * 2, most(columns))),
    )
    groups = read(updates), read(targets), read(order), update(totals), count, divisor(columns)
    level = 1
    while nodes := most(count) // _FAN_IN**level:
        kernel = instance(_SOURCE, "total_stretches", rule, out.dtype, THREADS, index)
        step.launch_threads(kernel, nodes * most(columns), groups, level)
        level += 1
    kernel = instance(_SOURCE, "reduce_groups", rule, out.dtype, THREADS, index)
    step.launch_threads(kernel, most(updates.size), update(out), groups)


def _fold(call: Call, pick: Callable[[Call, Array], Array]) -> Array:
    data, updates, reduction = call.symbolic_data(0), call.symbolic_data(2).ravel(), _reduction(call)
    # Flat indices make NumPy apply the updates in their order.
    targets = pick(call, np.arange(data.size).reshape(data.shape)).ravel()
    dtype = np.result_type(data, updates)

    def combined(ufunc: np.ufunc, dtype: DType, scale: float = 1) -> Array:
        totals, parts = data.astype(dtype).ravel(), updates.astype(dtype)
        if scale != 1:
            totals, parts = totals * scale, parts * scale
        ufunc.at(totals, targets, parts)
        return totals.reshape(data.shape)

    if reduction in _UFUNCS:
        return combined(_UFUNCS[reduction], compute_dtype(dtype))
    if reduction == "none":
        out = data.astype(dtype)
        out.put(targets, updates)
        return out
    counts = 1 + np.bincount(targets, minlength=data.size).reshape(data.shape)
    if dtype not in FLOATS:
        return np.asarray(combined(np.add, np.dtype(object)) // counts.astype(object))
    means = combined(np.add, FLOAT64) / counts
    return np.where(np.isfinite(means), means, combined(np.add, FLOAT64, 2**-64) / counts * 2.0**64)


def _updated_shape(call: Call, wanted: Shape) -> list[Shape]:
    _reduction(call)
    given = call.shape(2)
    call.require(assume_equal(call, given, wanted), f"updates have shape {given} and not {wanted}")
    return [call.shape(0)]


def _elements_shape(call: Call) -> list[Shape]:
    element_axis(call)
    return _updated_shape(call, call.shape(1))


def _lower_elements(step: Step) -> list[Tensor]:
    return _scatter(step, by_element(step), 1)


def _nd_shape(call: Call) -> list[Shape]:
    return _updated_shape(call, tuple_rows_shape(call))


def _lower_nd(step: Step) -> list[Tensor]:
    return _scatter(step, by_tuple(step), math.prod(step.tensor(0).shape[step.tensor(1).shape[-1] :]))


def _kv_cache_axis(call: Call) -> int:
    axis = call.axis_attribute()
    call.require(axis > 0, "the axis cannot be the batch's")
    return axis


def _kv_cache_shape(call: Call) -> list[Shape]:
    cache, new, axis, mode = call.shape(0), call.shape(1), _kv_cache_axis(call), call.attributes["mode"]
    call.require(mode in ("linear", "circular"), f"mode {mode!r} is neither linear nor circular")
    complaint = f"an update of shape {new} does not fit a cache of shape {cache}"
    call.require(len(new) == len(cache), complaint)
    for other, (used, size) in enumerate(zip(new, cache, strict=True)):
        call.require(used <= size if other == axis else used == size, complaint)
    if call.has(2):
        complaint = f"write_indices of shape {call.shape(2)} do not fit a batch of {cache[0]}"
        call.require(assume_equal(call, call.shape(2), cache[:1]), complaint)
    return [cache]


def _lower_tensor_scatter(step: Step) -> list[Tensor]:
    new, axis, out = step.tensor(1), _kv_cache_axis(step), _copy_of_data(step)
    length, capacity = new.shape[axis], out.shape[axis]
    if not step.has(2):
        copy_into(step, out.sliced(axis, 0, length), new)
        return [out]
    starts, is_circular = dense(step, step.tensor(2)), step.attributes["mode"] == "circular"
    members = read(starts), divisor(length), divisor(math.prod(new.shape[1:axis])), capacity, int(is_circular)
    complaint = f"a write index is out of range for {length} new places in a cache of {capacity}"
    locator = Locator("IntoCache", members, starts, complaint)
    move_rows(step, "SCATTER", out, new, math.prod(new.shape[axis + 1 :]), locator)
    return [out]


def _scatter_op(
    name: str,
    since: int,
    axis: int | None,
    shape: Callable[[Call], list[Shape]],
    lower: Callable[[Step], list[Tensor]],
    pick: Callable[[Call, Array], Array],
) -> Op:
    return Op(
        name=name,
        since=since,
        dtypes=(NUMBERS | {BOOL}, INDICES, NUMBERS | {BOOL}),
        traits=Traits(replaces_parts=(0,), indices=(Indices(axis=axis),)),
        shape=shape,
        lower=lower,
        fold=lambda call, shape: _fold(call, pick),
        takes_runtime_sizes=True,
        reads=Layout.STRIDED,
        may_inplace=((0, 0),),
    )


OPS = [
    _scatter_op("Scatter", 9, 0, _elements_shape, _lower_elements, pick_elements),
    _scatter_op("ScatterElements", 11, 0, _elements_shape, _lower_elements, pick_elements),
    _scatter_op("ScatterND", 11, None, _nd_shape, _lower_nd, pick_tuples),
    Op(
        name="TensorScatter",
        since=24,
        dtypes=(STORABLE, STORABLE, INDICES),
        traits=Traits(moves=True, replaces_parts=(0,)),
        shape=_kv_cache_shape,
        lower=_lower_tensor_scatter,
        reads=Layout.STRIDED,
        may_inplace=((0, 0),),
    ),
]
