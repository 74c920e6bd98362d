"""A segment with a context's addresses filled in."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ep_cuda.core.dtypes import Array
from ep_cuda.core.errors import InputError, OutOfMemoryError, VoidCaptureError
from ep_cuda.core.runtime_sizes import RuntimeSize, at, follow_counts, most
from ep_cuda.core.tensor import Buffer, Tensor
from ep_cuda.device.conditionals import FLAG_BYTES
from ep_cuda.device.interface import BoundLaunch, Bytes, Device, Function, Graph, Order, Stream, chain
from ep_cuda.device.launch import PARAMETER_BLOCK, Launch, bind, launch_all, regions_of
from ep_cuda.executor.program.parameter_block import ParameterBlock, address_in
from ep_cuda.executor.program.run import Run
from ep_cuda.executor.program.segments import Segment, Setup
from ep_cuda.executor.runtime.backlog import QUEUE_DEPTH
from ep_cuda.executor.runtime.error_words import ErrorWords
from ep_cuda.executor.runtime.results import Reader, readers
from ep_cuda.executor.runtime.steering import Steering
from ep_cuda.memory.ordering import last_of
from ep_cuda.memory.packing import aligned
from ep_cuda.memory.places import OUTSIDE, Place, Slot

# Keeps downloads off page boundaries. malloc puts a large array 16 bytes into its page, and on AMD's Zen
# memcpy is ten times slower if the target lies just so far after its source, modulo a page.
_DOWNLOAD_SHIFT = 64
# A result that follows counts is fetched at its true size, beside the graph, if its range could waste more.
_SPARE_DOWNLOAD_BYTES = 128 << 10


def staging_bytes(segment: Segment, params: ParameterBlock) -> int:
    sizes = [buffer.nbytes for buffer in (PARAMETER_BLOCK, *segment.uploads)]
    sizes += [params.nbytes, _DOWNLOAD_SHIFT, *(most(tensor.nbytes) for tensor in segment.downloads)]
    sizes.append(FLAG_BYTES * segment.needs_host)
    return sum(map(aligned, sizes)) + QUEUE_DEPTH * aligned(params.nbytes) * can_follow_itself(segment)


def can_follow_itself(segment: Segment) -> bool:
    """Whether a run may be staged while earlier ones are unfinished. A graph bakes its feeds' staging in."""
    return not (segment.uploads or segment.draws_numbers)


def params_offset(segment: Segment) -> int:
    """They follow the feeds, so that one copy uploads both."""
    return aligned(segment.memory.extents[Slot.INPUTS])


class Binding:
    """It goes when its segment is evicted, so it must not refer to the segment."""

    def __init__(
        self,
        segment: Segment,
        functions: Sequence[Function],
        params: ParameterBlock,
        stream: Stream,
        staging: Bytes,
        slots: Mapping[Slot, int],
        constants: Mapping[Buffer, int],
        values: Sequence[Any],
        device: Device,
        error_words: ErrorWords,
    ) -> None:
        """`slots` and `constants` give addresses. `values` are those of any run of the segment."""
        self._stream, self._params, self._staging, self._cursor = stream, params, staging, 0
        self._shapes_vary = segment.lengths is not None
        self._plain_runs, self._capture_after = 0, 1
        self._graph: Graph | None = None
        places, params_address = segment.memory.places, slots[Slot.INPUTS] + params_offset(segment)

        addresses = {
            buffer: slots[slot] + offset for buffer, (slot, offset) in places.items() if slot in slots
        }
        addresses |= constants
        addresses |= {buffer: params_address + 8 * number for buffer, number in params.tensors.items()}
        address_of = addresses.__getitem__

        def current_address(buffer: Buffer) -> int:
            return addresses[buffer] if buffer in addresses else address_in(params.run, places[buffer])

        self._lay_out_uploads(segment, values, address_of, params_address)
        self._lay_out_downloads(segment, address_of)
        # Where the parameters of queued runs are staged in turn, since a copy reads them only when it runs.
        turns = QUEUE_DEPTH if params.nbytes and can_follow_itself(segment) else 0
        self._turns, self._params_address = [self._take(params.nbytes) for _ in range(turns)], params_address
        if params.nbytes:
            params.tabulate(address_of)
        count = len(segment.launches)
        self._launches = [
            _bind_changing(launch, function, params, params_address, current_address, births)
            if reads_params
            else bind(launch, function, address_of, births)
            for launch, function, reads_params, births in zip(
                segment.launches, functions[:count], params.is_read_by, segment.memory.births, strict=True
            )
        ]
        self._steering: Steering | None = None
        if segment.conditionals:
            flag = self._take(FLAG_BYTES * segment.needs_host)
            self._steering = Steering(segment, self._launches, address_of, device, stream, flag, error_words)
        self.setup = _bind_setup(segment.setup, functions[count:], slots, constants) if segment.setup else []

    def _take(self, nbytes: int) -> Bytes:
        start, self._cursor = self._cursor, self._cursor + aligned(nbytes)
        return self._staging[start : start + nbytes]

    def _lay_out_uploads(
        self,
        segment: Segment,
        values: Sequence[Any],
        address_of: Callable[[Buffer], int],
        params_address: int,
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
            return staged if self._shapes_vary else staged.reshape(array.shape), buffer.host_index

        stage(address_of(PARAMETER_BLOCK), PARAMETER_BLOCK.nbytes, False)
        if not segment.draws_numbers:
            spans.clear()
        self._feeds = [stage_value(buffer) for buffer in segment.uploads if buffer.is_feed]
        self._staged_words = stage(params_address, self._params.nbytes, bool(self._params.nbytes)).view(
            np.int64
        )
        self._feeds += [stage_value(buffer) for buffer in segment.uploads if not buffer.is_feed]
        uploads = [(address, self._staging[start:end]) for address, start, end in spans if end > start]
        # Parameters travel with the host's values. Alone they stay out of the graph, and go if they change.
        self._uploads, self._parameters = (uploads, []) if segment.uploads else ([], uploads)
        self._parameters_on_device: list[bytes] = []
        self.parameter_bytes = sum(aligned(staged.nbytes) for _, staged in self._parameters)

    def _lay_out_downloads(self, segment: Segment, address_of: Callable[[Buffer], int]) -> None:
        self._downloads: list[tuple[Bytes, int]] = []
        self._later_downloads: list[tuple[Bytes, Place, int]] = []  # from addresses that no graph can hold
        self._sized_downloads: list[tuple[Bytes, int, int]] = []  # each with its address and its size
        staged = {}
        self._cursor += _DOWNLOAD_SHIFT
        for tensor in segment.downloads:
            part, place = self._take(most(tensor.nbytes)), segment.memory.places[tensor.buffer]
            staged[tensor] = part.view(tensor.dtype).reshape(
                -1 if RuntimeSize in map(type, tensor.shape) else tensor.shape
            )
            if place[0] in OUTSIDE:
                self._later_downloads.append((part, place, tensor.extent[0]))
            elif follow_counts(tensor.shape) and part.nbytes > _SPARE_DOWNLOAD_BYTES:
                address = address_of(tensor.buffer) + tensor.extent[0]
                self._sized_downloads.append((part, address, tensor.nbytes))
            else:
                self._downloads.append((part, address_of(tensor.buffer) + tensor.extent[0]))
        self._device_readers: list[Reader] = []
        self.host_readers: list[tuple[int, Reader]] = []  # each with its place among the results
        for number, (result, read) in enumerate(zip(segment.results, readers(segment, staged), strict=True)):
            if isinstance(result, Tensor) and result in segment.left_on_device:
                self._device_readers.append(read)
            else:
                self.host_readers.append((number, read))

    def stage(self, run: Run, turn: int | None = None) -> None:
        for staged, index in self._feeds:
            array = run.values[index]
            (staged[: array.size].reshape(array.shape) if self._shapes_vary else staged)[...] = array
        if turn is not None and self._turns:
            self._params.write(self._turns[turn].view(np.int64), run)
        elif self._params.nbytes:
            self._params.write(self._staged_words, run)

    def execute(
        self,
        segment: Segment,
        run: Run,
        replays: bool,
        is_repeat: bool,
        turn: int | None,
        staying: list[Any] | None,
        pin: Callable[[Bytes], Bytes] | None = None,
    ) -> bool:
        """Launch one by one the first time. Once the shapes recur, transfers and launches are one graph.

        `is_repeat` says that the device's memory is as this binding's last run left it. With a `turn` the run
        is only queued, and so it is with `pin`, which makes a copy that lasts until the run is done.
        `staying` receives the results that stay on the device. Returns whether a graph was replayed.
        """
        self._params.run = run
        try:
            replays = replays and run.watcher is None
            if self._graph is None and replays and self._plain_runs >= self._capture_after:
                self._try_to_capture(segment)
            if turn is not None and self._turns:
                self._parameters_on_device = []
                self._stream.upload(self._params_address, self._turns[turn])
            elif self._parameters:
                self._refresh_parameters(is_repeat, pin)
            if self._graph is None or not replays:
                self._between_transfers(functools.partial(self._launch_plainly, segment, run, replays))
                self._plain_runs += 1
            elif self._steering:
                self._steering.watch(self._graph, run)
            else:
                self._graph.replay()
            for staged, place, offset in self._later_downloads:
                self._stream.download(staged, address_in(run, place) + offset)
            for staged, address, nbytes in self._sized_downloads:
                self._stream.download(staged[: at(nbytes, run.positions)], address)
            if staying is not None and self._device_readers:  # while the device is busy, this costs no time
                staying += [read(run) for read in self._device_readers]
            if turn is None and pin is None:
                self._stream.synchronize()
            return replays and self._graph is not None
        finally:
            self._params.run = _NO_RUN

    def time_launches(self, segment: Segment, run: Run, repeats: int, count: int | None) -> list[float]:
        """Milliseconds for each replay of the first `count` launches, with the inputs on the device."""
        stream, times = self._stream, []
        self._params.run = run
        try:
            if self._steering is None:
                graph = stream.capture(
                    lambda: launch_all(stream, self._launches[:count]), segment.after[:count]
                )
            elif count is None and (whole := self._steering.capture(segment, stream.capture)):
                graph = whole
            else:
                raise InputError(
                    "A program with conditional nodes can be timed only whole, and as one graph."
                )
            self._upload(self._parameters)
            for _ in range(repeats):
                self._upload(self._uploads)  # kernels that work in place have overwritten the inputs
                graph.replay()  # keeps the device busy, so that the next's way through Python is not counted
                self._upload(self._uploads)
                times.append(stream.elapsed_ms(graph.replay))
        finally:
            self._params.run = _NO_RUN
        return times

    def _refresh_parameters(self, is_repeat: bool, pin: Callable[[Bytes], Bytes] | None) -> None:
        parameters = [staged.tobytes() for _, staged in self._parameters]
        if not is_repeat or parameters != self._parameters_on_device:
            self._upload([(address, pin(staged) if pin else staged) for address, staged in self._parameters])
            self._parameters_on_device = parameters

    def _try_to_capture(self, segment: Segment) -> None:
        """A graph only saves time, so runs go on without one, and try again ever more rarely."""
        with contextlib.suppress(VoidCaptureError, OutOfMemoryError):
            if self._steering:
                self._graph = self._steering.capture(segment, self._capture)
            else:
                launches = functools.partial(launch_all, self._stream, self._launches)
                self._graph = self._capture(launches, segment.after)
        self._capture_after = 2 * self._plain_runs

    def _capture(self, launch: Callable[[], None], after: Order) -> Graph:
        order = _between_copies(len(self._uploads), after, len(self._downloads))
        return self._stream.capture(functools.partial(self._between_transfers, launch), order)

    def _launch_plainly(self, segment: Segment, run: Run, replays: bool) -> None:
        if self._steering:
            self._steering.follow(segment, run, replays)
        elif run.watcher:
            run.watcher(segment, self._stream, self._launches)
        else:
            launch_all(self._stream, self._launches)

    def _upload(self, spans: Sequence[tuple[int, Bytes]]) -> None:
        for address, staged in spans:
            self._stream.upload(address, staged)

    def _between_transfers(self, launch: Callable[[], None]) -> None:
        self._upload(self._uploads)
        launch()
        for staged, address in self._downloads:
            self._stream.download(staged, address)


def _between_copies(uploads: int, after: Order, downloads: int) -> Order:
    """The uploads one after another, the launches in their own order, and then the downloads."""
    order = chain(uploads + len(after) + downloads)
    start = (uploads - 1,) if uploads else ()
    order[uploads : uploads + len(after)] = [
        tuple([uploads + n for n in awaited]) or start for awaited in after
    ]
    if after and downloads:
        order[-downloads] = tuple([uploads + n for n in last_of(after, 0, len(after))])
    return order


_NO_RUN = Run()


def _bind_setup(
    setup: Setup, functions: Sequence[Function], slots: Mapping[Slot, int], constants: Mapping[Buffer, int]
) -> list[BoundLaunch]:
    def address_of(buffer: Buffer) -> int:
        if buffer.contents is not None:
            return constants[buffer]
        slot, offset = setup.memory.places[buffer]
        return slots[slot] + offset

    bound = zip(setup.launches, functions, setup.memory.births, strict=True)
    return [bind(launch, function, address_of, births) for launch, function, births in bound]


def _bind_changing(
    launch: Launch,
    function: Function,
    params: ParameterBlock,
    params_address: int,
    address_of: Callable[[Buffer], int],
    births: Sequence[Buffer],
) -> BoundLaunch:
    def word_address(item: Tensor | RuntimeSize) -> int | None:
        number = params.number(item)
        return None if number is None else params_address + 8 * number

    bound = bind(launch, function, address_of, births, word_address)
    if function.needs_regions:
        bound.more_regions = functools.partial(regions_of, launch, function, address_of, params.current)
    return bound
