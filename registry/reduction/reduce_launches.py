"""Launches of kernels/reduction/reduce.cu, for any op that combines the elements along some axes."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass

from ep_cuda.core.dtypes import DType
from ep_cuda.core.runtime_sizes import most
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import read, write
from ep_cuda.registry.base.launching import THREADS, VECTOR_BYTES, index_type, instance
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.reduction.partition import Partition, Sizes, around

_TOTALS = "reducer::Totals"
# The Totals that are structs, by their number of members.
_FIELDS = {"LogSumExp": 2, "Norm": 2, "Moments": 4}
# To these, an element is its own Total.
_PLAIN = {"Sum", "Product", "Largest", "Smallest", "Mean", "LogSum"}
_MOST_TOTAL_BYTES_PER_THREAD = 128  # see columns_per_thread in kernels/reduction/partition.cuh


@dataclass(frozen=True)
class Reducer:
    """A struct of kernels/reduction/reducers.cuh. Its Total is the partial result of some elements."""

    name: str
    accumulator: DType
    setting: int = 0

    @property
    def fields(self) -> int:
        return _FIELDS.get(self.name, 1)

    def element(self, dtype: DType | None) -> DType | str:
        """How a kernel names its elements, where None stands for Totals."""
        if dtype is not None:
            return dtype
        return self.accumulator if self.name in _PLAIN else _TOTALS

    def new_totals(self, step: Step, shape: tuple[int, ...]) -> Tensor:
        return step.new_scratch(self.accumulator, (*shape, self.fields))

    def partition(self, step: Step, sizes: Sizes, dtype: DType | None) -> Partition:
        total_bytes = self.fields * self.accumulator.itemsize
        per_thread = max(VECTOR_BYTES // (total_bytes if dtype is None else dtype.itemsize), 1)
        if sizes[2] > 1:
            per_thread = min(per_thread, _MOST_TOTAL_BYTES_PER_THREAD // total_bytes)
        return Partition.unsplit(step, sizes, per_thread)


def totals_of(step: Step, reducer: Reducer, source: Tensor, axes: Collection[int]) -> Tensor:
    """The unfinished Totals, with size 1 on the reduced axes and a last axis for their members."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
    totals = reducer.new_totals(step, shape)
    reduce_into(step, reducer, totals, source, axes, finishes=False)
    return totals


def statistics_of(step: Step, reducer: Reducer, source: Tensor, axes: Collection[int]) -> list[Tensor]:
    """The Totals' first two members, which broadcast against `source`."""
    totals = totals_of(step, reducer, source, axes)
    return [totals.selected(len(source.shape), member) for member in range(2)]


def launch_pass(
    step: Step,
    reducer: Reducer,
    partition: Partition,
    dtypes: tuple[DType | None, DType | None],
    target: Tensor,
    source: Tensor,
    count: int | None = None,
) -> None:
    """`dtypes` are the source's and the result's. Without a `count` of elements, `target` gets Totals."""
    template, index = "reduce_rows" if partition.by_rows else "reduce_columns", index_type(source, target)
    types = reducer.accumulator, *map(reducer.element, dtypes)
    kernel = instance("reduction/reduce.cu", template, f"reducer::{reducer.name}", *types, THREADS, index)
    elements = -1 if count is None else count
    partition.launch(step, kernel, (reducer.setting,), write(target), read(source), elements)


def reduce_into(
    step: Step, reducer: Reducer, out: Tensor, source: Tensor, axes: Collection[int], finishes: bool = True
) -> None:
    """Both tensors are dense. Unless it `finishes`, `out` gets Totals."""
    if not out.size:
        return
    dtype: DType | None = source.dtype
    passes, result = _passes(source.shape, axes), out.dtype if finishes else None
    count = math.prod(length for _, length, _ in passes) if finishes else None
    for number, sizes in enumerate(passes, 1):
        outer, _, inner = sizes
        is_last = number == len(passes)
        target = out if is_last else reducer.new_totals(step, (outer, inner))
        if target.size:
            partition = reducer.partition(step, sizes, dtype).split(
                step, is_costly=reducer.name == "Position"
            )
            if most(partition.chunks) > 1:
                partials = reducer.new_totals(step, partition.totals)
                launch_pass(step, reducer, partition, (dtype, result), partials, source)
                source, dtype, partition = partials, None, reducer.partition(step, partition.totals, None)
            launch_pass(step, reducer, partition, (dtype, result), target, source, count if is_last else None)
        source, dtype = target, None


def _passes(shape: tuple[int, ...], axes: Collection[int]) -> list[Sizes]:
    """One for each run of neighbouring reduced axes, innermost first. With none, elements stand alone."""
    marked = [(axis in axes, size) for axis, size in enumerate(shape) if size != 1]
    runs = [
        (mark, math.prod(size for _, size in run)) for mark, run in itertools.groupby(marked, lambda m: m[0])
    ]
    sizes, passes = [size for _, size in runs], []
    for position in reversed(range(len(runs))):
        if runs[position][0]:
            passes.append(around(sizes, position, position + 1))
            sizes[position] = 1
    return passes or [(1, 1, math.prod(shape))]
