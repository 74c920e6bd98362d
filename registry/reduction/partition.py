"""The thread partition of one axis of a dense tensor: the host side of partition.cuh and register_row.cuh."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ep_cuda.core.dtypes import DType
from ep_cuda.core.runtime_sizes import RuntimeSize, common_factor, follow_counts, greater, most
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument
from ep_cuda.registry.base.launching import (
    THREADS,
    ceil_div,
    divisor,
    is_aligned,
    next_power_of_two,
    vector_length,
)
from ep_cuda.registry.base.step import Step

IN_FLIGHT = 4  # vectors that a thread loads before it uses the first
LARGEST_BLOCK = 1024
# Two waves of resident blocks, so that the last wave's stragglers cost little.
_BLOCKS_PER_MULTIPROCESSOR = 16
# Fewer loads than this for each thread do not pay for a second launch.
_LEAST_LOADS_PER_CHUNK = 16
_COSTLY_LOADS_PER_CHUNK = 2
COALESCED_LANES = 8  # 128 contiguous bytes

Sizes = tuple[int, int, int]  # (outer, length, inner)


def around(shape: Sequence[int], first: int, end: int) -> Sizes:
    """The sizes before, within and after the axes from `first` up to `end`."""
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


@dataclass(frozen=True)
class Partition:
    sizes: Sizes
    per_thread: int  # neighbouring elements that one load fetches
    lanes: int  # threads along the axis, for each chunk
    chunks: int  # none is empty, so their number follows a runtime length
    chunk_length: int  # a whole number of strides

    @staticmethod
    def unsplit(step: Step, sizes: Sizes, per_thread: int) -> "Partition":
        outer, length, inner = map(most, sizes)
        if inner == 1:
            lanes = _row_lanes(step, outer, ceil_div(length, per_thread), THREADS)
        else:
            lanes = _column_lanes(step, outer, length, ceil_div(inner, per_thread))
        return Partition(sizes, per_thread, lanes, 1, length)._into(1)

    def split(self, step: Step, is_costly: bool = False) -> "Partition":
        """In as many chunks as fill the GPU and are worth a second launch.

        If each element takes many instructions, as in ArgMax, a thread gets fewer of them.
        """
        length = self.sizes[1]
        if isinstance(length, RuntimeSize) and not follow_counts([length]):
            return self  # a decoder's step is short of launches, not of threads
        wanted = step.target.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR // self.blocks
        loads = most(length) // self._stride
        share = (
            _COSTLY_LOADS_PER_CHUNK
            if is_costly and loads >= _LEAST_LOADS_PER_CHUNK
            else _LEAST_LOADS_PER_CHUNK
        )
        return self._into(max(min(wanted, loads // share), 1))

    @property
    def by_rows(self) -> bool:
        return self.sizes[2] == 1

    @property
    def totals(self) -> Sizes:
        """The shape that holds one total for each chunk."""
        return self.sizes[0], self.chunks, self.sizes[2]

    @property
    def blocks(self) -> int:
        return ceil_div(most(self._tasks) * self.lanes, THREADS)

    def launch(self, step: Step, kernel: Kernel, *arguments: Argument) -> None:
        """The kernel takes a Partition and then `arguments`."""
        _, length, inner = self.sizes
        block = (THREADS, 1, 1) if self.by_rows else (THREADS // self.lanes, self.lanes, 1)
        divisors = divisor(self.chunks), divisor(self._column_groups)
        partition = (self._tasks, length, inner, self.chunk_length, *divisors, self.lanes.bit_length() - 1)
        step.launch(kernel, self.blocks, block, partition, *arguments)

    @property
    def _stride(self) -> int:
        """How far along the axis one load by every lane reaches."""
        return self.lanes * self.per_thread if self.by_rows else self.lanes

    @property
    def _column_groups(self) -> int:
        return ceil_div(self.sizes[2], self.per_thread)

    @property
    def _tasks(self) -> int:
        return self.sizes[0] * self.chunks * self._column_groups

    def _into(self, chunks: int) -> "Partition":
        length = most(self.sizes[1])
        chunk_length = max(ceil_div(length, chunks * self._stride), 1) * self._stride
        return replace(
            self, chunks=greater(ceil_div(self.sizes[1], chunk_length), 1), chunk_length=chunk_length
        )


def longest_register_row(threads: int, *dtypes: DType) -> int:
    return threads * IN_FLIGHT * vector_length(*dtypes)


def launch_register_rows(
    step: Step,
    kernel: Kernel,
    shape: tuple[int, int],
    operands: Sequence[Tensor],
    *arguments: Argument,
    most_threads: int = LARGEST_BLOCK,
    run: int = 0,
) -> None:
    """The kernel takes Rows and then `arguments`. No vector may straddle two runs of `run` columns."""
    rows, length = shape
    per_vector = vector_length(*(operand.dtype for operand in operands))
    as_vectors = common_factor(length) % per_vector == common_factor(run) % per_vector == 0 and all(
        map(is_aligned, operands)
    )
    lanes = _row_lanes(step, most(rows), ceil_div(most(length), per_vector), most_threads)
    threads = max(lanes, THREADS)
    layout = (rows, length, lanes.bit_length() - 1, int(as_vectors))
    step.launch(kernel, ceil_div(most(rows) * lanes, threads), threads, layout, *arguments)


def _row_lanes(step: Step, rows: int, vectors: int, limit: int) -> int:
    """Threads for each row: few while rows are plentiful, so that each has loads in flight."""
    wanted = max(ceil_div(vectors, IN_FLIGHT), COALESCED_LANES)
    wanted = max(wanted, step.target.multiprocessors * THREADS // max(rows, 1))
    return min(next_power_of_two(min(wanted, vectors)), limit)


def _column_lanes(step: Step, outer: int, length: int, groups: int) -> int:
    """Threads down each group of columns: as few as will fill the GPU."""
    wanted = ceil_div(step.target.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR * THREADS, outer * groups)
    lanes = next_power_of_two(min(wanted, ceil_div(length, IN_FLIGHT)))
    return min(lanes, THREADS // min(next_power_of_two(groups), COALESCED_LANES))
