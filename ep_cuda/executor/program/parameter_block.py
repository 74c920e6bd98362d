"""The sizes and addresses that change between runs, which launches therefore read from device memory."""

from collections.abc import Callable

import numpy as np

from ep_cuda.core.counts import evaluator
from ep_cuda.core.dtypes import Array
from ep_cuda.core.runtime_sizes import (
    CACHE_LENGTH,
    ENCODER_LENGTH,
    RuntimeSize,
    Table,
    Values,
    at,
    follow_counts,
)
from ep_cuda.core.tensor import Buffer, Tensor
from ep_cuda.device.launch import Launch
from ep_cuda.executor.program.run import Run
from ep_cuda.executor.program.segments import Segment
from ep_cuda.memory.places import OUTSIDE, Place, Slot

# What a word counts from: nothing, a buffer of the program's, or memory that each run brings.
_Base = Buffer | Place | None


class ParameterBlock:
    """Each word is a base plus an offset, which may follow a length or the counts."""

    def __init__(self, segment: Segment) -> None:
        self._places = segment.memory.places
        self._words: list[tuple[_Base, int]] = []
        self._numbers: dict[tuple[_Base, int], int] = {}
        # Sizes that kernels read as tensors, by their first word.
        self.tensors: dict[Buffer, int] = {}
        for buffer in segment.constants:
            if buffer.holds_runtime_sizes and buffer.contents is not None:
                self.tensors[buffer] = len(self._words)
                self._words += [(None, size) for size in buffer.contents]
        # For each launch, whether it needs the kernel that reads the block.
        self.is_read_by = [
            segment.has_runtime_parameters and self._add(launch) for launch in segment.launches
        ]
        self.kernels = [
            launch.kernel._replace(reads_parameter_block=True) if reads_block else launch.kernel
            for launch, reads_block in zip(segment.launches, self.is_read_by, strict=True)
        ]
        self.kernels += [launch.kernel for launch in segment.setup_launches]
        self.nbytes = 8 * len(self._words)
        self.run = Run()  # the one under way

    def _add(self, launch: Launch) -> bool:
        keys = [*map(self._key, launch.runtime_sizes()), *(self._key(p.tensor) for p in launch.pointers())]
        for key in filter(None, keys):
            if key not in self._numbers:
                self._numbers[key] = len(self._words)
                self._words.append(key)
        return any(keys) or any(pointer.tensor.has_runtime_size for pointer in launch.pointers())

    def _key(self, item: Tensor | RuntimeSize) -> tuple[_Base, int] | None:
        if not isinstance(item, Tensor):
            return None, item  # type: ignore[return-value]
        place, offset = self._places.get(item.buffer), item.offset * item.dtype.itemsize
        if place and place[0] in OUTSIDE:
            return place, offset
        return (item.buffer, offset) if isinstance(offset, RuntimeSize) else None

    def number(self, item: Tensor | RuntimeSize) -> int | None:
        """The word that holds a size or a tensor's address, if it changes."""
        key = self._key(item)
        return None if key is None else self._numbers[key]

    def tabulate(self, address_of: Callable[[Buffer], int]) -> None:
        offsets = [offset for _, offset in self._words]
        values: list[Values | None] = [
            offset.values if isinstance(offset, RuntimeSize) else None for offset in offsets
        ]
        rows = {table.follows: len(table.array) for table in values if isinstance(table, Table)}
        # A word is the sum of its entries in the two tables, and of what the counts give.
        self._table = np.zeros((rows.get(CACHE_LENGTH, 1), len(offsets)), np.int64)
        self._encoder_table = np.zeros((rows.get(ENCODER_LENGTH, 0), len(offsets)), np.int64)
        counted = [offset if follow_counts([offset]) else 0 for offset in offsets]
        self._from_counts = evaluator(counted) if follow_counts(counted) else None
        brought = dict.fromkeys(base for base, _ in self._words if isinstance(base, tuple))
        self._fed = [index for slot, index in brought if slot is Slot.CALLER]
        self._results = [index for slot, index in brought if slot is Slot.RESULTS]
        places = [*((Slot.CALLER, i) for i in self._fed), *((Slot.RESULTS, i) for i in self._results)]
        numbers: dict[_Base, int] = {place: number + 1 for number, place in enumerate(places)}
        self._sources = np.array([numbers.get(base, 0) for base, _ in self._words], np.intp)
        for number, (offset, (base, _)) in enumerate(zip(offsets, self._words, strict=True)):
            if isinstance(table := values[number], Table):
                (self._table, self._encoder_table)[table.follows][:, number] = table.array
            elif table is None:
                self._table[:, number] = offset
            if isinstance(base, Buffer):
                self._table[:, number] += address_of(base)

    def write(self, words: Array, run: Run) -> None:
        fed = [run.values[index]._storage.address for index in self._fed]
        bases = np.array([0, *fed, *[run.results[index].address for index in self._results]], np.int64)
        np.add(self._table[min(run.position, len(self._table) - 1)], bases[self._sources], out=words)
        if len(self._encoder_table):
            words += self._encoder_table[run.encoder_position]
        if self._from_counts:
            words += self._from_counts(run.counts)

    def current(self, tensor: Tensor) -> Tensor:
        """The tensor as the run under way sees it."""
        shape, strides = (
            tuple(at(n, self.run.positions) for n in sizes) for sizes in (tensor.shape, tensor.strides)
        )
        return Tensor(tensor.buffer, tensor.dtype, shape, strides, at(tensor.offset, self.run.positions))


def address_in(run: Run, place: Place) -> int:
    slot, index = place
    address: int = (run.results[index] if slot is Slot.RESULTS else run.values[index]._storage).address
    return address
