"""What a run leases: a stream, device memory, staging buffers, and the graphs captured over them."""

import contextlib
import itertools
import queue
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ep_cuda.core.dtypes import Array
from ep_cuda.core.errors import Error, InputError, OutOfMemoryError
from ep_cuda.device.interface import BoundLaunch, Bytes, Graph, Memory, Stream
from ep_cuda.device.launch import PARAMETER_BLOCK, RUN_COUNTER_WORD, bind
from ep_cuda.executor.program import Segment
from ep_cuda.executor.results import Reader, readers
from ep_cuda.executor.storage import Allocator, Constants
from ep_cuda.memory.packing import aligned
from ep_cuda.memory.planner import Slot
from ep_cuda.registry.step import FIRST_FAULT_CODE

_ERROR_WORD_BYTES = 4


@dataclass
class _Binding:
    """A segment with a context's addresses filled in."""

    stream: Stream
    feeds: list[tuple[Array, int]]  # where in the staging buffer each host value goes
    uploads: list[tuple[int, Bytes]]
    launches: list[BoundLaunch]
    downloads: list[tuple[Bytes, int]]
    error_word: Array
    readers: list[Reader]
    constants: Constants  # those that only this program has
    has_run: bool = False
    graph: Graph | None = None

    def stage(self, host: Sequence[Any]) -> None:
        for staged, index in self.feeds:
            staged[...] = host[index]

    def upload(self) -> None:
        for address, staged in self.uploads:
            self.stream.upload(address, staged)

    def launch(self) -> None:
        for launch in self.launches:
            self.stream.launch(launch)

    def enqueue(self) -> None:
        self.upload()
        self.launch()
        for staged, address in self.downloads:
            self.stream.download(staged, address)


class Context:
    def __init__(self, allocator: Allocator, weights: Constants) -> None:
        self._allocator, self._device, self._weights = allocator, allocator.device, weights
        self.stream = self._device.create_stream()
        self._random_runs = itertools.count()
        self._slots: dict[Slot, Memory] = {}
        self._staging: Bytes = np.empty(0, np.uint8)
        # A binding goes when its segment is evicted, so it must not refer to the segment.
        self._bindings: weakref.WeakKeyDictionary[Segment, _Binding] = weakref.WeakKeyDictionary()

    def execute(self, segment: Segment, host: Sequence[Any]) -> list[Any]:
        """Launch one by one the first time. Once the shapes recur, transfers and launches are one graph."""
        binding = self._bindings.get(segment) or self._bind(segment, host)
        binding.stage(host)
        if segment.draws_numbers:
            self._staging[: PARAMETER_BLOCK.nbytes].view(np.uint64)[RUN_COUNTER_WORD] = next(
                self._random_runs
            )
        if binding.graph is None and binding.has_run:
            binding.graph = self.stream.capture(binding.enqueue)
        if binding.graph is None:
            binding.enqueue()
            binding.has_run = True
        else:
            binding.graph.replay()
        self.stream.synchronize()
        if segment.faults and (code := int(binding.error_word[0])):
            raise InputError(f"At {segment.faults[FIRST_FAULT_CODE - code]}.")
        return [read(host) for read in binding.readers]

    def time_launches(
        self, segment: Segment, host: Sequence[Any], repeats: int, count: int | None
    ) -> list[float]:
        """Milliseconds for each replay of the first `count` launches, with the inputs on the device."""
        binding = self._bindings.get(segment) or self._bind(segment, host)
        binding.stage(host)
        graph = self.stream.capture(replace(binding, launches=binding.launches[:count]).launch)
        times = []
        for _ in range(repeats):
            binding.upload()  # kernels that work in place have overwritten the inputs
            graph.replay()  # keeps the device busy, so that the next one's way through Python is not counted
            binding.upload()
            times.append(self.stream.elapsed_ms(graph.replay))
        return times

    def _bind(self, segment: Segment, host: Sequence[Any]) -> _Binding:
        with contextlib.suppress(OutOfMemoryError):
            return self._try_to_bind(segment, host)
        # Other programs' constants, and slots that grew for them, may be in the way.
        self._bindings.clear()
        for slot in self._slots.keys() - {slot for slot, _, _ in segment.memory.preserved}:
            del self._slots[slot]
        return self._try_to_bind(segment, host)

    def _try_to_bind(self, segment: Segment, host: Sequence[Any]) -> _Binding:
        functions = self._device.load([launch.kernel for launch in segment.launches])
        # The staging buffer starts as the inputs slot does, with the parameter block and then the feeds.
        uploads = sorted(segment.uploads, key=lambda buffer: not buffer.is_feed)
        sizes = [
            PARAMETER_BLOCK.nbytes,
            *(buffer.nbytes for buffer in uploads),
            *(tensor.nbytes for tensor in segment.downloads),
            _ERROR_WORD_BYTES,
        ]
        self._reserve(segment, sum(map(aligned, sizes)))
        self._weights.add(segment.weights, self.stream)  # loading has uploaded those that it foresaw
        constants = Constants(self._allocator)
        constants.add(segment.constants, self.stream)

        starts = {slot: memory.address for slot, memory in self._slots.items()}
        places = segment.memory.places.items()
        addresses = {buffer: starts[slot] + offset for buffer, (slot, offset) in places if slot in starts}
        address_of = (self._weights.addresses | constants.addresses | addresses).__getitem__

        cursor = aligned(PARAMETER_BLOCK.nbytes)

        def take(nbytes: int) -> Bytes:
            nonlocal cursor
            start, cursor = cursor, cursor + aligned(nbytes)
            return self._staging[start : start + nbytes]

        feeds = []
        # (address, start in the staging buffer, end in it). Uploading the block clears the error word.
        spans = [(address_of(PARAMETER_BLOCK), 0, cursor)] if segment.faults or segment.draws_numbers else []
        for buffer in uploads:
            assert buffer.host_index is not None
            address, start, array = address_of(buffer), cursor, host[buffer.host_index]
            feeds.append((take(buffer.nbytes).view(array.dtype).reshape(array.shape), buffer.host_index))
            end = start + buffer.nbytes
            if buffer.is_feed and spans and address - spans[-1][0] == start - spans[-1][1]:
                address, start, _ = spans.pop()
            spans.append((address, start, end))

        staged = {tensor: take(tensor.nbytes) for tensor in segment.downloads}
        downloads = [(part, address_of(tensor.buffer) + tensor.extent[0]) for tensor, part in staged.items()]
        error_word = take(_ERROR_WORD_BYTES)
        if segment.faults:
            downloads.append((error_word, address_of(PARAMETER_BLOCK)))

        self._bindings[segment] = binding = _Binding(
            self.stream,
            feeds,
            [(address, self._staging[start:end]) for address, start, end in spans if end > start],
            [
                bind(launch, function, address_of, births)
                for launch, function, births in zip(
                    segment.launches, functions, segment.memory.births, strict=True
                )
            ],
            downloads,
            error_word.view(np.uint32),
            readers(
                segment,
                {tensor: part.view(tensor.dtype).reshape(tensor.shape) for tensor, part in staged.items()},
            ),
            constants,
        )
        return binding

    def _reserve(self, segment: Segment, staging_bytes: int) -> None:
        """Grow what is too small. Bindings and their graphs hold the old addresses, so they go."""
        if staging_bytes > self._staging.nbytes:
            self._bindings.clear()
            self._staging = self._device.allocate_pinned(_with_headroom(staging_bytes, self._staging.nbytes))
            self._staging[: PARAMETER_BLOCK.nbytes] = 0
        for slot, needed in segment.memory.extents.items():
            capacity = self._slots[slot].nbytes if slot in self._slots else -1
            if needed <= capacity:
                continue
            self._bindings.clear()
            inherited = [
                (offset, nbytes) for home, offset, nbytes in segment.memory.preserved if home is slot
            ]
            if not inherited:
                self._slots.pop(slot, None)  # first, so that old and new need not fit together
            nbytes = needed if self._allocator.limit is not None else _with_headroom(needed, capacity)
            grown = self._allocator.allocate(nbytes, f"the {slot.value}")
            for offset, length in inherited:
                self.stream.copy(grown.address + offset, self._slots[slot].address + offset, length)
            if inherited:
                self.stream.synchronize()
            self._slots[slot] = grown


def _with_headroom(needed: int, capacity: int) -> int:
    """Slowly growing inputs should not drop the graphs on every run."""
    return max(needed, capacity + capacity // 4)


class ContextPool:
    def __init__(self, allocator: Allocator, weights: Constants, size: int = 1) -> None:
        self._idle: queue.SimpleQueue[Context] = queue.SimpleQueue()
        for _ in range(size):
            self._idle.put(Context(allocator, weights))

    @contextlib.contextmanager
    def lease(self) -> Iterator[Context]:
        context = self._idle.get()
        try:
            yield context
        except BaseException:
            # Work that is still queued must not meet the next run's staging buffer.
            with contextlib.suppress(Error):
                context.stream.synchronize()
            raise
        finally:
            self._idle.put(context)
