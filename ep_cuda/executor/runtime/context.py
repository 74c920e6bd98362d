"""What a run has to itself: a stream, device memory, staging buffers, and the graphs built over them."""

import itertools
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from ep_cuda.core.errors import DeviceError, Error, InputError, OutOfMemoryError, StoppedError
from ep_cuda.device.interface import Bytes, Event, Memory
from ep_cuda.device.launch import PARAMETER_BLOCK, RUN_COUNTER_WORD, launch_all
from ep_cuda.executor.program.parameter_block import ParameterBlock
from ep_cuda.executor.program.run import Run
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.runtime.array_pool import ArrayPool
from ep_cuda.executor.runtime.backlog import QUEUE_DEPTH, Backlog, detached
from ep_cuda.executor.runtime.binding import Binding, can_follow_itself, params_offset, staging_bytes
from ep_cuda.executor.runtime.error_words import ErrorWords
from ep_cuda.executor.runtime.overflow import Overflow, overflow_in
from ep_cuda.executor.runtime.storage import Allocator, Constants
from ep_cuda.memory.places import Slot

_Result = TypeVar("_Result")


class Context:
    def __init__(self, allocator: Allocator, check_files: Callable[[], None]) -> None:
        self.allocator, self.device = allocator, allocator.device
        self.weights = Constants(allocator, check_files)
        self.stream = self.device.create_stream()
        self.random_runs = 0
        self._slots: dict[Slot, Memory] = {}
        self._staging: Bytes = np.empty(0, np.uint8)
        self._error_words = ErrorWords()
        self._last: weakref.ref[Binding] | None = None  # the one whose parameters the device holds
        self.replays = True
        self.caller_stream: int | None = None
        self.can_start_over = True  # whether the call under way has left the caller's arrays as they were
        self.is_short_of_memory = False  # from an eviction until the next call has heeded it
        self._has_executed = self._may_have_work = False
        self._backlog: Backlog | None = None  # of the call under way, or else of the last
        self._events: list[Event] = []  # by turn: where a queued run ends and the next begins
        self.arrays = ArrayPool(allocator)
        # Each with the constants that only its program has.
        self._bindings = weakref.WeakKeyDictionary[Segment, tuple[Binding, Constants]]()

    def serve(self, backlog: Backlog | None, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """One call of the session. Work that a failure leaves queued must not meet the next one's feeds."""
        self.device.require_usable()
        self.can_start_over, self._has_executed = True, False
        is_busy = self._may_have_work or (backlog is not self._backlog and self._has_backlog)
        if is_busy and not self._settle():
            self.stream.synchronize()
        self._backlog = backlog
        try:
            self._may_have_work = True
            if self.caller_stream is not None:
                self.stream.wait_for(self.caller_stream)
            result = work(*arguments)
            self._may_have_work = False
            return result
        except BaseException as error:
            self._may_have_work = not self._settle()
            if type(error) is DeviceError:
                self.device.require_usable()  # cuBLASLt reports a sticky error as a failure of its own
            raise

    def evict(self, kept: Collection[Slot] = ()) -> None:
        """Free all that a later run can make again: graphs, programs' constants, slots and staging."""
        if self._may_have_work or self._has_backlog:
            self._settle()
        self.is_short_of_memory = True
        self._bindings.clear()
        self._events = []
        self.arrays.clear()
        self._slots = {slot: memory for slot, memory in self._slots.items() if slot in kept}
        self._staging, self._error_words = np.empty(0, np.uint8), ErrorWords()

    def drop_programs(self) -> None:
        """Frees the weights too. Programs upload those that they need."""
        was_short = self.is_short_of_memory
        self.evict()
        self.weights.clear()
        self.is_short_of_memory = was_short

    def close(self) -> None:
        """Frees the memory even if a traceback still refers to this object."""
        self.drop_programs()
        self._backlog = None

    @property
    def _has_backlog(self) -> bool:
        return bool(self._backlog and self._backlog.kept)

    def abandon(self, backlog: Backlog) -> None:
        if backlog is self._backlog and self._has_backlog:
            self._may_have_work = not self._settle()

    def _settle(self) -> bool:
        """Whether the queued work has ended well."""
        backlog = self._backlog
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
        if backlog:
            if backlog.segment and (fault := self._fault(backlog.segment)):
                backlog.fail(fault)
            backlog.segment = None
            backlog.kept.clear()
        return True

    def _fault(self, segment: Segment) -> Error | None:
        """An overflow, or else the earliest fault. The others may only follow from it."""
        if not (raised := (segment.faults or segment.checked) and self._error_words.raised()):
            return None
        if raised[-1] < (faults := len(segment.faults)):
            return InputError(f"At {segment.faults[raised[0]]}.")
        return overflow_in(segment, [word - faults for word in raised if word >= faults])

    def wait(self, ticket: int) -> None:
        """For the queued run of this number, and for the work between it and the next."""
        backlog = self._backlog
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
        return None if segment.pause or segment.downloads else (backlog.queued + 1) % QUEUE_DEPTH

    def execute(self, segment: Segment, run: Run) -> list[Any]:
        results: list[Any] = []
        for number, read in self.start(segment, run, results).host_readers:
            results.insert(number, read(run))
        return results

    def start(self, segment: Segment, run: Run, staying: list[Any] | None = None) -> Binding:
        """Runs the segment, or only queues it if the call has a backlog.

        `staying` receives the results that stay on the device.
        """
        backlog = self._backlog
        turn = self._make_way(backlog, segment) if backlog else None
        binding = (self._staged_in_mid_run if self._has_executed else self._staged)(segment, run, turn)
        self._has_executed = True
        if segment.draws_numbers:
            words = self._staging[: PARAMETER_BLOCK.nbytes].view(np.uint64)
            words[RUN_COUNTER_WORD] = self.random_runs
            self.random_runs += 1
        if segment.memory.overwritten:
            self.can_start_over = False
            run.overwritten.update(segment.memory.overwritten)
        if (segment.faults or segment.checked) and not (backlog and backlog.segment):
            self._error_words.clear()
        self._set_up(segment, binding)
        last, self._last = self._last, None
        binding.execute(segment, run, self.replays, last is not None and last() is binding, turn, staying)
        self._last = weakref.ref(binding)
        if backlog and turn is not None:
            backlog.queued, backlog.segment = backlog.queued + 1, segment
            backlog.keep(run)
        elif fault := self._fault(segment):
            if not isinstance(fault, Overflow) or run.too_large is None:
                raise detached(fault)
            run.too_large |= fault.values
        return binding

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
            run.results = list(map(self.arrays.take, segment.memory.results, itertools.repeat(self.stream)))
        binding.stage(run, turn)
        return binding

    def _staged_in_mid_run(self, segment: Segment, run: Run, turn: int | None) -> Binding:
        """Starting over would not help where the run's own earlier segments are in the way."""
        try:
            return self._staged(segment, run, turn)
        except OutOfMemoryError:
            self.stream.synchronize()  # before the memory of unfinished uploads goes
        self.evict({slot for slot, _, _ in segment.memory.preserved})
        return self._staged(segment, run, turn)

    def _bind(self, segment: Segment, run: Run) -> tuple[Binding, Constants]:
        params = ParameterBlock(segment)
        functions = self.device.load(params.kernels)
        inputs = {Slot.INPUTS: params_offset(segment) + params.nbytes} if params.nbytes else {}
        self._reserve(segment, segment.memory.extents | inputs, staging_bytes(segment, params))
        self.weights.add(segment.weights, self.stream)  # loading has uploaded those that it knew of
        constants = Constants(self.allocator, self.weights.check_files)
        constants.add([buffer for buffer in segment.constants if buffer not in params.tensors], self.stream)
        slots = {slot: memory.address for slot, memory in self._slots.items()}
        slots[Slot.ERRORS] = self._error_words.address
        if segment.setup:
            slots[Slot.TABLES] = constants.reserve(segment.table_bytes)
        addresses = self.weights.addresses | constants.addresses
        binding = Binding(
            segment, functions, params, self.stream, self._staging, slots, addresses, run.values
        )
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
            nbytes = needed if self.allocator.limit is not None else _with_headroom(needed, capacity)
            grown = self.allocator.allocate(nbytes, f"the {slot.value}")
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
