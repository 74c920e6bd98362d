"""The stable sort of kernels/indexing/sort.cu, and TopK."""

import math

import numpy as np

from ep_cuda.core.dtypes import FLOATS, INDICES, INT64, NUMBERS, SIGNED, DType, ValueType
from ep_cuda.core.runtime_sizes import lesser, most
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.compose import apply
from ep_cuda.registry.base.launching import INT128, THREADS, bits_of, ceil_div, divisor, index_for, instance
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.elementwise.launches import dense

_TILE_THREADS = 512
_TILE = 2 * _TILE_THREADS
# Merging 16 runs at once searches more than merging 4 twice. It pays while a launch cannot fill the device.
_FEW_ENTRIES = 1 << 17


def keys_of(tensor: Tensor, width: int, descending: bool = False) -> Argument:
    """A Keys<T> of kernels/indexing/keys.cuh."""
    dtype = tensor.dtype
    sign = 1 << 8 * dtype.itemsize - 1 if dtype in SIGNED | FLOATS else 0
    infinity = int(np.array(np.inf, dtype).view(bits_of(dtype))) if dtype in FLOATS else 0
    return read(tensor), width, sign, infinity, -descending


def sorted_order(
    step: Step, tensor: Tensor, kept: int | None = None, descending: bool = False, width: int = 1
) -> Tensor:
    """Argsort along the last axis: the positions of the first `kept` in order. Ties keep their order.

    With a `width`, the tensor is one row of slices of so many elements, which compare lexicographically.
    """
    outer, length = tensor.shape[:-1], tensor.shape[-1] // width
    order = step.new_scratch(INT64, (*outer, length if kept is None else kept))
    if order.size:
        _sort(step, order, keys_of(dense(step, tensor), width, descending), tensor.dtype, length)
    return order


def _sort(step: Step, order: Tensor, keys: Argument, dtype: DType, length: int) -> None:
    rows, kept = math.prod(order.shape[:-1]), order.shape[-1]
    longest = most(length)
    half, entry = ("u64", INT128) if dtype.itemsize == 8 or index_for(longest) == "i64" else ("u32", INT64)
    sort_runs = instance("indexing/sort.cu", "sort_runs", bits_of(dtype), half, _TILE_THREADS)
    merge_runs = instance("indexing/sort.cu", "merge_runs", bits_of(dtype), half, THREADS)

    def runs_of(span: int) -> tuple[Tensor, Argument]:
        """Room for the runs that cover `span` elements each."""
        is_last, run_length = span >= longest, lesser(span, kept)
        row_length = kept if is_last else length // span * run_length + lesser(length % span, kept)
        runs = order if is_last else step.new_scratch(entry, (rows, row_length))
        return runs, (write(runs), int(is_last), row_length, run_length, kept)

    span_bits = (min(longest, _TILE) - 1).bit_length()
    span = 1 << span_bits
    run_count = ceil_div(length, span)
    runs, target = runs_of(span)
    sizes = rows, length, divisor(run_count), span_bits, (most(kept) - 1).bit_length()
    blocks = ceil_div(most(rows * run_count) * span, _TILE)
    step.launch(sort_runs, blocks, _TILE_THREADS, target, keys, *sizes)
    while span < longest:
        way_bits = 4 if most(runs.size) <= _FEW_ENTRIES else 2
        source = read(runs), runs.size, divisor(runs.shape[1]), divisor(lesser(span, kept))
        entries, span = most(runs.size), span << way_bits
        runs, target = runs_of(span)
        step.launch_threads(merge_runs, entries, target, keys, *source, way_bits)


def _top_k_shapes(call: Call) -> list[Shape]:
    shape, axis = call.shape(0), call.axis_attribute()
    counts = call.sizes(1) if call.has(1) else [call.attributes["k"]]
    call.require(len(counts) == 1, f"K has {len(counts)} elements and not one")
    for condition in (counts[0] >= 0, counts[0] <= shape[axis]):
        call.require(condition, f"K is {counts[0]}, but axis {axis} has size {shape[axis]}")
    return [(*shape[:axis], counts[0], *shape[axis + 1 :])] * 2


def _lower_top_k(step: Step) -> list[Tensor | None]:
    data, axis = step.tensor(0), step.axis_attribute()
    swap = list(range(len(data.shape)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    rows = dense(step, data.permuted(swap))
    order = sorted_order(step, rows, step.output_shapes[0][axis], bool(step.attributes.get("largest", 1)))
    values = apply(step, "GatherElements", rows, order, axis=-1).permuted(swap) if step.wants(0) else None
    return [values, order.permuted(swap)]


OPS = [
    Op(
        name="TopK",
        since=1,
        dtypes=(NUMBERS, INDICES),
        result=lambda call: [ValueType(call.dtype(0)), ValueType(INT64)],
        shape=_top_k_shapes,
        lower=_lower_top_k,
        takes_runtime_sizes=True,
        reads=Layout.STRIDED,
        host_inputs=(1,),
    ),
]
