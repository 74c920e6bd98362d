"""A segment with a context's addresses filled in."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ep_cuda.core.dtypes import Array
from ep_cuda.core.errors import OutOfMemoryError, VoidCaptureError
from ep_cuda.core.stretch import Stretch
from ep_cuda.core.tensor import Buffer, Tensor
from ep_cuda.device.interface import BoundLaunch, Bytes, Function, Graph, Stream
from ep_cuda.device.launch import PARAMETER_BLOCK, Launch, bind, regions_of
from ep_cuda.executor.program import Segment
from ep_cuda.executor.results import readers
from ep_cuda.executor.run import Run
from ep_cuda.executor.words import Words, address_in
from ep_cuda.memory.packing import aligned
from ep_cuda.memory.planner import OUTSIDE, Place, Slot

_ERROR_WORD_BYTES = 4


def staging_bytes(segment: Segment, words: Words) -> int:
    sizes = [buffer.nbytes for buffer in (PARAMETER_BLOCK, *segment.uploads)]
    sizes += [words.nbytes, *(tensor.nbytes for tensor in segment.downloads), _ERROR_WORD_BYTES]
    return sum(map(aligned, sizes))


def words_offset(segment: Segment) -> int:
    """They follow the feeds, so that one copy uploads both."""
    return aligned(segment.memory.extents[Slot.INPUTS])


class Binding:
    """It goes when its segment is evicted, so it must not refer to the segment."""

    def __init__(
        self,
        segment: Segment,
        functions: Sequence[Function],
        words: Words,
        stream: Stream,
        staging: Bytes,
        slots: Mapping[Slot, int],
        constants: Mapping[Buffer, int],
        values: Sequence[Any],
    ) -> None:
        """`slots` and `constants` give addresses. `values` are those of any run of the segment."""
        self._stream, self._words, self._staging, self._cursor = stream, words, staging, 0
        self._is_stretched = segment.lengths is not None
        self._plain_runs, self._capture_after = 0, 1
        self._graph: Graph | None = None
        places, words_address = segment.memory.places, slots[Slot.INPUTS] + words_offset(segment)

        addresses = {
            buffer: slots[slot] + offset for buffer, (slot, offset) in places.items() if slot in slots
        }
        addresses |= constants
        addresses |= {buffer: words_address + 8 * number for buffer, number in words.tensors.items()}
        address_of = addresses.__getitem__

        def current_address(buffer: Buffer) -> int:
            return addresses[buffer] if buffer in addresses else address_in(words.run, places[buffer])

        self._lay_out_uploads(segment, values, address_of, words_address)
        self._lay_out_downloads(segment, address_of)
        if words.nbytes:
            words.tabulate(address_of)
        self._launches = [
            _bind_changing(launch, function, words, words_address, current_address, births)
            if reads_words
            else bind(launch, function, address_of, births)
            for launch, function, reads_words, births in zip(
                segment.launches, functions, words.readers, segment.memory.births, strict=True
            )
        ]

    def _take(self, nbytes: int) -> Bytes:
        start, self._cursor = self._cursor, self._cursor + aligned(nbytes)
        return self._staging[start : start + nbytes]

    def _lay_out_uploads(
        self, segment: Segment, values: Sequence[Any], address_of: Callable[[Buffer], int], words_address: int
    ) -> None:
        """The staging buffer starts as the inputs slot does: the parameter block, the feeds, the words."""
        spans: list[tuple[int, int, int]] = []  # (address, start in the staging buffer, end in it)

        def stage(address: int, nbytes: int, may_join: bool) -> Bytes:
            start, end = self._cursor, self._cursor + nbytes
            if may_join and spans and address - spans[-1][0] == start - spans[-1][1]:
                address, start, _ = spans.pop()
            spans.append((address, start, end))
            return self._take(nbytes)

        def stage_value(buffer: Buffer) -> tuple[Array, int]:
            assert buffer.host_index is not None
            array = values[buffer.host_index]
            staged = stage(address_of(buffer), buffer.nbytes, buffer.is_feed).view(array.dtype)
            return staged if self._is_stretched else staged.reshape(array.shape), buffer.host_index

        stage(address_of(PARAMETER_BLOCK), PARAMETER_BLOCK.nbytes, False)  # this clears the error word
        if not (segment.faults or segment.draws_numbers):
            spans.clear()
        self._feeds = [stage_value(buffer) for buffer in segment.uploads if buffer.is_feed]
        self._staged_words = stage(words_address, self._words.nbytes, bool(self._words.nbytes)).view(np.int64)
        self._feeds += [stage_value(buffer) for buffer in segment.uploads if not buffer.is_feed]
        self._uploads = [(address, self._staging[start:end]) for address, start, end in spans if end > start]

    def _lay_out_downloads(self, segment: Segment, address_of: Callable[[Buffer], int]) -> None:
        self._downloads: list[tuple[Bytes, int]] = []
        self._later_downloads: list[tuple[Bytes, Place, int]] = []  # from addresses that no graph can hold
        staged = {}
        for tensor in segment.downloads:
            part, place = self._take(tensor.nbytes), segment.memory.places[tensor.buffer]
            staged[tensor] = part.view(tensor.dtype).reshape(tensor.shape)
            if place[0] in OUTSIDE:
                self._later_downloads.append((part, place, tensor.extent[0]))
            else:
                self._downloads.append((part, address_of(tensor.buffer) + tensor.extent[0]))
        error_word = self._take(_ERROR_WORD_BYTES)
        if segment.faults:
            self._downloads.append((error_word, address_of(PARAMETER_BLOCK)))
        self.error_word, self.readers = error_word.view(np.uint32), readers(segment, staged)

    def stage(self, run: Run) -> None:
        for staged, index in self._feeds:
            array = run.values[index]
            (staged[: array.size].reshape(array.shape) if self._is_stretched else staged)[...] = array
        if self._words.nbytes:
            self._words.write(self._staged_words, run)

    def execute(
        self, run: Run, replays: bool, launcher: Callable[[Stream, Sequence[BoundLaunch]], None] | None
    ) -> None:
        """Launch one by one the first time. Once the shapes recur, transfers and launches are one graph."""
        self._words.run = run
        try:
            replays = replays and launcher is None
            if self._graph is None and replays and self._plain_runs >= self._capture_after:
                self._try_to_capture()
            if self._graph is None or not replays:
                self._enqueue(launcher)
                self._plain_runs += 1
            else:
                self._graph.replay()
            for staged, place, offset in self._later_downloads:
                self._stream.download(staged, address_in(run, place) + offset)
            self._stream.synchronize()
        finally:
            self._words.run = _NO_RUN

    def _try_to_capture(self) -> None:
        """A graph only saves time, so runs go on without one, and try again ever more rarely."""
        with contextlib.suppress(VoidCaptureError, OutOfMemoryError):
            self._graph = self._stream.capture(self._enqueue)
        self._capture_after = 2 * self._plain_runs

    def upload(self) -> None:
        for address, staged in self._uploads:
            self._stream.upload(address, staged)

    def launch(self, count: int | None = None) -> None:
        for launch in self._launches[:count]:
            self._stream.launch(launch)

    def _enqueue(self, launcher: Callable[[Stream, Sequence[BoundLaunch]], None] | None = None) -> None:
        self.upload()
        if launcher:
            launcher(self._stream, self._launches)
        else:
            self.launch()
        for staged, address in self._downloads:
            self._stream.download(staged, address)


_NO_RUN = Run()


def _bind_changing(
    launch: Launch,
    function: Function,
    words: Words,
    words_address: int,
    address_of: Callable[[Buffer], int],
    births: Sequence[Buffer],
) -> BoundLaunch:
    def word_address(item: Tensor | Stretch) -> int | None:
        number = words.number(item)
        return None if number is None else words_address + 8 * number

    bound = bind(launch, function, address_of, births, word_address)
    if function.needs_regions:
        bound.more_regions = functools.partial(regions_of, launch, function, address_of, words.current)
    return bound
