"""What a run has to itself: a stream, device memory, staging buffers, and the graphs built over them."""

import functools
import itertools
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ep_cuda.core.errors import Error, OutOfMemoryError, StoppedError, detached
from ep_cuda.device.interface import Bytes, Event, Memory, Stream
from ep_cuda.device.launch import PARAMETER_BLOCK, RUN_COUNTER_WORD, launch_all
from ep_cuda.device.pending import PendingRun
from ep_cuda.executor.program.parameter_block import ParameterBlock
from ep_cuda.executor.program.run import Run
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.runtime.array_pool import ArrayPool
from ep_cuda.executor.runtime.backlog import QUEUE_DEPTH, Backlog
from ep_cuda.executor.runtime.binding import Binding, can_follow_itself, params_offset, staging_bytes
from ep_cuda.executor.runtime.error_words import ErrorWords, fault_of
from ep_cuda.executor.runtime.overflow import Overflow
from ep_cuda.executor.runtime.storage import Allocator, Constants
from ep_cuda.executor.runtime.stream_queue import StreamQueue
from ep_cuda.memory.places import Slot


@dataclass
class Shared:
    """What a session's contexts have in common."""

    allocator: Allocator
    weights: Constants
    arrays: ArrayPool
    replays: bool = True


class Holder(Protocol):
    """The call that has leased a context."""

    @property
    def is_in_mid_run(self) -> bool: ...

    def make_room(self) -> None: ...

    def note_launch(self, segment: Segment) -> int | None: ...


def can_be_queued(segment: Segment) -> bool:
    """Behind a caller's stream: whether the host has nothing to give or to take."""
    return not (segment.uploads or segment.downloads or segment.pause or segment.needs_host)


class Context:
    def __init__(self, shared: Shared) -> None:
        self._shared, self.device = shared, shared.allocator.device
        self._slots: dict[Slot, Memory] = {}
        self._staging: Bytes = np.empty(0, np.uint8)
        self._error_words = ErrorWords()
        self._last: weakref.ref[Binding] | None = None  # the one whose parameters the device holds
        self._may_have_work = False  # that nothing below accounts for
        self.backlog: Backlog | None = None  # of the call under way, or else of the last
        self._events: list[Event] = []  # by turn: where a run of the backlog ends and the next begins
        self.queue: StreamQueue | None = None
        self.replayed = 0
        # Each with the constants that only its program has.
        self._bindings = weakref.WeakKeyDictionary[Segment, tuple[Binding, Constants]]()

    def __del__(self) -> None:
        """The memory of a session that is dropped must outlast its queued runs."""
        if self.queue and self.queue.is_busy:
            self._settle()

    @functools.cached_property
    def stream(self) -> Stream:
        return self.device.create_stream()

    @property
    def is_busy(self) -> bool:
        """Whether another caller would first have to wait for the device."""
        return self._has_backlog or bool(self.queue and self.queue.is_busy)

    @property
    def holds_memory(self) -> bool:
        return bool(self._slots)

    def has_bound(self, segment: Segment) -> bool:
        return segment in self._bindings

    def begin(self, backlog: Backlog | None, queues_behind: int | None) -> None:
        """A call takes it."""
        is_anothers = self.backlog is not None and backlog is not self.backlog
        if (
            self._may_have_work
            or is_anothers
            or (self.queue and queues_behind is None and self.queue.is_busy)
        ):
            self._wait_for_all()
        self.backlog, self.stream.behind, self._may_have_work = backlog, queues_behind, True

    def end(self, has_failed: bool) -> None:
        self._may_have_work = has_failed and not self._settle()

    def evict(self, kept: Collection[Slot] = ()) -> None:
        """Free all that a later run can make again: graphs, programs' constants, slots and staging."""
        if self._may_have_work or self.is_busy:
            self._settle()
        self._bindings.clear()
        self._events, self.queue = [], None
        self._slots = {slot: memory for slot, memory in self._slots.items() if slot in kept}
        self._staging, self._error_words = np.empty(0, np.uint8), ErrorWords()

    @property
    def _has_backlog(self) -> bool:
        return bool(self.backlog and self.backlog.kept)

    def abandon(self, backlog: Backlog) -> None:
        if backlog is self.backlog:
            if self._has_backlog:
                self._may_have_work = not self._settle()
            self.backlog = None

    def _wait_for_all(self) -> None:
        if not self._settle():
            self.stream.synchronize()
            self._settle()

    def _settle(self) -> bool:
        """Whether the queued work has ended well."""
        backlog = self.backlog
        try:
            self.stream.synchronize()
        except Error as error:
            if backlog:
                backlog.fail(error)
            return False
        except KeyboardInterrupt:
            if backlog and not self.device.is_card:  # the emulator drops the rest of its work
                backlog.fail(StoppedError("Ctrl-C interrupted the session while these runs were queued."))
            raise
        if self.queue:
            self.queue.finish()
        if backlog:
            if backlog.segment and (fault := self._fault(backlog.segment)):
                backlog.fail(fault)
            backlog.segment = None
            backlog.kept.clear()
        return True

    def _fault(self, segment: Segment) -> Error | None:
        return fault_of(segment, self._error_words.raised()) if segment.faults or segment.checked else None

    def wait(self, ticket: int) -> None:
        """For the backlog's run of this number, and for the work between it and the next."""
        backlog = self.backlog
        assert backlog is not None
        backlog.check()
        if not backlog.kept or backlog.kept[0][0] > ticket:
            return
        if ticket < backlog.queued:
            self._events[ticket % QUEUE_DEPTH].wait()
            while backlog.kept and backlog.kept[0][0] <= ticket:
                backlog.kept.popleft()
        if ticket >= backlog.queued or (backlog.segment and self._fault(backlog.segment)):
            self._settle()
            backlog.check()

    def _make_way(self, backlog: Backlog, segment: Segment) -> int | None:
        """Waits as far as the next run must. Returns its turn, or None if the host needs its results."""
        can_follow = segment is backlog.segment and can_follow_itself(segment)
        self.wait(backlog.queued + 1 - QUEUE_DEPTH if can_follow else backlog.queued)
        if backlog.kept:
            while len(self._events) < QUEUE_DEPTH:
                self._events.append(self.stream.create_event())
            self._events[backlog.queued % QUEUE_DEPTH].record()
        needs_host = segment.pause or segment.downloads or segment.needs_host
        return None if needs_host else (backlog.queued + 1) % QUEUE_DEPTH

    def start(
        self,
        segment: Segment,
        run: Run,
        holder: Holder,
        staying: list[Any] | None = None,
        queues: bool = False,
    ) -> Binding:
        """Runs the segment, or only queues it: in the call's backlog, or with `queues` until `end_queued`.

        `staying` receives the results that stay on the device.
        """
        backlog, queue = self.backlog, self.queue
        turn = self._make_way(backlog, segment) if backlog else None
        if queue and queue.is_busy and not (queues and self._is_ready_for(segment)):
            self._wait_for_all()  # memory may move, and the error words are the host's again
        if holder.is_in_mid_run:
            binding = self._staged_in_mid_run(segment, run, turn, holder)
        else:
            binding = self._staged(segment, run, turn)
        queue = self.make_way_in_queue(binding.parameter_bytes, segment) if queues else None
        if (counter := holder.note_launch(segment)) is not None:
            self._staging[: PARAMETER_BLOCK.nbytes].view(np.uint64)[RUN_COUNTER_WORD] = counter
        if segment.memory.overwritten:
            run.overwritten.update(segment.memory.overwritten)
        if (segment.faults or segment.checked) and not (queue or (backlog and backlog.segment)):
            self._error_words.clear()
        self._set_up(segment, binding)
        last, self._last = self._last, None
        is_repeat, pin = last is not None and last() is binding, queue.pinned if queue else None
        self.replayed += binding.execute(segment, run, self._shared.replays, is_repeat, turn, staying, pin)
        self._last = weakref.ref(binding)
        if backlog and turn is not None:
            backlog.queued, backlog.segment = backlog.queued + 1, segment
            backlog.keep(run)
        elif not queue and (fault := self._fault(segment)):
            if not isinstance(fault, Overflow) or run.too_large is None:
                raise detached(fault)
            run.too_large |= fault.values
        return binding

    def _is_ready_for(self, segment: Segment) -> bool:
        bound = self._bindings.get(segment)
        return bool(bound and not bound[0].setup)

    def make_way_in_queue(self, staged: int = 0, segment: Segment | None = None) -> StreamQueue:
        queue = self.queue = self.queue or StreamQueue(self.device, self.stream)
        queue.make_way(staged, self._error_words if segment and segment.error_words else None)
        if not queue.is_busy:
            self._error_words.clear()  # from here on, each run clears its own
        return queue

    def end_queued(
        self,
        caller_stream: int,
        segment: Segment | None,
        kept: object,
        upstream: Sequence[PendingRun],
        unread: list[PendingRun],
    ) -> PendingRun:
        assert self.queue is not None
        return self.queue.end_run(caller_stream, segment, self._error_words, kept, upstream, unread)

    def time_launches(self, segment: Segment, run: Run, repeats: int, count: int | None) -> list[float]:
        self._last = None
        self._error_words.clear()
        self._set_up(segment, binding := self._staged(segment, run))
        return binding.time_launches(segment, run, repeats, count)

    def _set_up(self, segment: Segment, binding: Binding) -> None:
        """After a fault the launches stay due, so that every run reports it."""
        if binding.setup:
            launch_all(self.stream, binding.setup)
            self.stream.synchronize()
            if not self._fault(segment):
                binding.setup = []

    def _staged(self, segment: Segment, run: Run, turn: int | None = None) -> Binding:
        binding, _ = self._bindings.get(segment) or self._bind(segment, run)
        if segment.memory.results and not run.results:
            # In Python 3.11 a comprehension is a closure, by which a kept exception would hold the stream.
            take = self._shared.arrays.take
            run.results = list(map(take, segment.memory.results, itertools.repeat(self.stream)))
        binding.stage(run, turn)
        return binding

    def _staged_in_mid_run(self, segment: Segment, run: Run, turn: int | None, holder: Holder) -> Binding:
        """Starting over would not help where the run's own earlier segments are in the way."""
        try:
            return self._staged(segment, run, turn)
        except OutOfMemoryError:
            self.stream.synchronize()  # before the memory of unfinished uploads goes
        self.evict({slot for slot, _, _ in segment.memory.preserved})
        holder.make_room()
        return self._staged(segment, run, turn)

    def _bind(self, segment: Segment, run: Run) -> tuple[Binding, Constants]:
        params, weights = ParameterBlock(segment), self._shared.weights
        functions = self.device.load(params.kernels)
        inputs = {Slot.INPUTS: params_offset(segment) + params.nbytes} if params.nbytes else {}
        self._reserve(segment, segment.memory.extents | inputs, staging_bytes(segment, params))
        weights.add(segment.weights, self.stream)  # loading has uploaded those that it knew of
        constants = Constants(self._shared.allocator, weights.check_files)
        constants.add([buffer for buffer in segment.constants if buffer not in params.tensors], self.stream)
        slots = {slot: memory.address for slot, memory in self._slots.items()}
        slots[Slot.ERRORS] = self._error_words.address
        if segment.setup:
            slots[Slot.TABLES] = constants.reserve(segment.table_bytes)
        addresses = weights.addresses | constants.addresses
        given = self._staging, slots, addresses, run.values, self.device, self._error_words
        binding = Binding(segment, functions, params, self.stream, *given)
        self._bindings[segment] = binding, constants
        return binding, constants

    def _reserve(self, segment: Segment, extents: Mapping[Slot, int], staged: int) -> None:
        """Grow what is too small. Bindings and their graphs hold the old addresses, so they go."""
        for slot, needed in extents.items():
            capacity = self._slots[slot].nbytes if slot in self._slots else -1
            if needed <= capacity:
                continue
            self._bindings.clear()
            inherited = [
                (offset, nbytes) for home, offset, nbytes in segment.memory.preserved if home is slot
            ]
            if not inherited:
                self._slots.pop(slot, None)  # first, so that old and new need not fit together
            nbytes = needed if self._shared.allocator.limit is not None else _with_headroom(needed, capacity)
            grown = self._shared.allocator.allocate(nbytes, f"the {slot.value}")
            for offset, length in inherited:
                self.stream.copy(grown.address + offset, self._slots[slot].address + offset, length)
            if inherited:
                self.stream.synchronize()
            self._slots[slot] = grown
        # Last, so that the host pins nothing for values that the device has no room for.
        if staged > self._staging.nbytes:
            self._bindings.clear()
            self._staging = self.device.allocate_pinned(_with_headroom(staged, self._staging.nbytes))
            self._staging[: PARAMETER_BLOCK.nbytes] = 0
        if segment.error_words > self._error_words.count:
            self._bindings.clear()
            self._error_words.grow(self.device, segment.error_words)


def _with_headroom(needed: int, capacity: int) -> int:
    """Slowly growing inputs should not drop the graphs on every run."""
    return max(needed, capacity + capacity // 4)
