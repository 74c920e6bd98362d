"""One call's use of the device. It takes a context only when it needs one, and not while it plans."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ep_cuda.core.errors import DeviceError
from ep_cuda.device.arrays import ArrayStorage, DeviceArray, arrays_in
from ep_cuda.device.dlpack import PER_THREAD_STREAM
from ep_cuda.device.interface import Stream
from ep_cuda.device.pending import PendingRun, wait_for_contents
from ep_cuda.executor.program.parameter_block import ParameterBlock
from ep_cuda.executor.program.planning import aside
from ep_cuda.executor.program.run import Run
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.runtime.admission import Ticket
from ep_cuda.executor.runtime.backlog import Backlog
from ep_cuda.executor.runtime.context import Context, can_be_queued
from ep_cuda.executor.runtime.context_pool import Claim, ContextPool
from ep_cuda.executor.runtime.error_words import MOVE


class NeedsPlanning(Exception):
    """A call that must not plan would have to. It has done nothing yet."""


class Lease:
    """The stream may be another after any planning, unless a segment has run."""

    __slots__ = (
        "_awaited",
        "_claim",
        "_context",
        "_drawn",
        "_draws",
        "_has_executed",
        "_may_plan",
        "_ticket",
        "_upstream",
        "arrays",
        "can_start_over",
        "device",
        "pool",
    )

    def __init__(
        self,
        pool: ContextPool,
        ticket: Ticket,
        backlog: Backlog | None,
        queues_behind: int | None,
        may_plan: bool,
    ) -> None:
        """Its runs are not waited for if they join a `backlog`, or it `queues_behind` a caller's stream."""
        self.pool, self.device, self.arrays = pool, pool.device, pool.shared.arrays
        self.can_start_over = True  # whether the caller's arrays are as they were
        self._ticket, self._claim, self._may_plan = ticket, Claim(backlog, queues_behind), may_plan
        self._context: Context | None = None  # the claim's, once it is ready
        self._has_executed = False
        self._draws: tuple[int, ...] = ()  # the counters of the random ops, which a repetition uses again
        self._drawn = 0
        self._awaited: Collection[PendingRun] = ()  # by the stream
        self._upstream: Sequence[PendingRun] = ()  # those of them that wrote a feed

    @property
    def stream(self) -> Stream:
        return self.context().stream

    @property
    def is_queued(self) -> bool:
        return self._claim.queues_behind is not None

    def only_queues(self, segment: Segment, run: Run) -> bool:
        return self.is_queued and can_be_queued(segment) and run.watcher is None

    def context(self, segment: Segment | None = None) -> Context:
        """If it has none yet, then preferably one that has run `segment`."""
        if context := self._context:
            return context
        claim, pool = self._claim, self.pool
        claim.segment = segment
        context = claim.context or pool.acquire(claim)
        context.begin(claim.backlog, claim.queues_behind)
        if pool.caller_stream is not None and pool.caller_stream != claim.queues_behind:
            context.stream.wait_for(pool.caller_stream)
        if claim.queues_behind is not None:
            if claim.queues_behind != PER_THREAD_STREAM:
                self.arrays.caller_streams.add(claim.queues_behind)
            context.stream.wait_for(claim.queues_behind)
            for run in self._awaited:
                run.precede(context.stream)
        self._context = context
        return context

    def follow(self, reads: Iterable[ArrayStorage], writes: Collection[ArrayStorage]) -> None:
        """Before it has a context: waits for the queued runs that use these, on the device if it can."""
        if not self.is_queued:
            for storage in reads:
                wait_for_contents(storage, storage in writes)
            return
        self._upstream = list(dict.fromkeys(writer for storage in reads if (writer := storage.writer)))
        for run in self._upstream:
            run.check()
        self._awaited = {
            *self._upstream,
            *(run for x in writes for run in (x.writer, *x.readers.copy()) if run),
        }

    def execute(self, segment: Segment, run: Run) -> list[Any]:
        if segment not in self.pool.compiled:
            aside(functools.partial(self._compile, segment))
        queues = self.only_queues(segment, run)
        if queues and segment.error_words and not self.pool.can_move_error_words:
            aside(functools.partial(self.device.load, [MOVE]))
            self.pool.can_move_error_words = True
        for earlier in () if queues else self._upstream:
            earlier.wait()
            earlier.check()
        context, results = self.context(segment), list[Any]()
        for number, read in context.start(segment, run, self, results, queues).host_readers:
            results.insert(number, read(run))
        if queues:
            self.hand_over(arrays_in(run.values), arrays_in(results), run, segment)
        return results

    def _compile(self, segment: Segment) -> None:
        self.device.load(ParameterBlock(segment).kernels)
        self.pool.compiled.add(segment)

    def hand_over(
        self,
        reads: Iterable[DeviceArray],
        writes: Iterable[DeviceArray],
        kept: object,
        segment: Segment | None = None,
    ) -> PendingRun:
        """Ends the work that is only queued, for which the caller's stream then waits."""
        handle, pool = self._claim.queues_behind, self.pool
        assert handle is not None
        read, written = ([array._live_storage() for array in arrays] for arrays in (reads, writes))
        pending = self.context().end_queued(
            handle, segment, (kept, read, written), self._upstream, pool.unread
        )
        pool.has_queued = True
        pending.uses(read, written)
        pending.hold(handle)
        return pending

    # What the context tells it while a segment starts.

    @property
    def is_in_mid_run(self) -> bool:
        return self._has_executed

    def make_room(self) -> None:
        self.pool.evict()

    def note_launch(self, segment: Segment) -> int | None:
        """Returns the counter for its random ops, if it has any."""
        self._has_executed = True
        if segment.memory.overwritten:
            self.can_start_over = False
        if not segment.draws_numbers:
            return None
        if self._drawn == len(self._draws):
            self._draws += (next(self.pool.random_runs),)
        self._drawn += 1
        return self._draws[self._drawn - 1]

    # Giving way to other calls.

    def step_aside(self) -> None:
        self._ticket.is_planning = True
        if self._has_executed:
            self.pool.park(self._claim, True)
            return
        self._give_back()
        if not self._may_plan:
            raise NeedsPlanning

    def step_back(self) -> None:
        self._ticket.is_planning = False
        if self._claim.is_parked:
            self.pool.park(self._claim, False)

    def start_over(self) -> None:
        """With the session to itself, and with the same random numbers."""
        self._give_back(may_have_failed=True)
        self._has_executed, self._drawn, self._may_plan = False, 0, True
        self.exclude_others()

    def exclude_others(self) -> bool:
        """Before any segment has run. Returns whether other calls may have gone ahead meanwhile."""
        if was_shared := not self._ticket.is_exclusive:
            self._give_back()
            self._ticket.exclude_others()
        return was_shared

    def _give_back(self, may_have_failed: bool = False) -> None:
        """The next context's stream would not wait for what this one has queued."""
        if context := self._claim.context:
            if not (may_have_failed or self._claim.backlog):  # a backlog leads back to its context
                context.stream.synchronize()
            context.end(may_have_failed)
            self.release()

    def fail(self, error: BaseException) -> None:
        """Work that a failure leaves queued must not meet the next call's feeds."""
        if context := self._claim.context:
            context.end(has_failed=True)
        if type(error) is DeviceError:
            self.device.require_usable()  # cuBLASLt reports a sticky error as a failure of its own

    def succeed(self) -> None:
        if self._context:
            self._context.end(has_failed=False)

    def release(self) -> None:
        self._context = self._claim.segment = None
        self.pool.release(self._claim)
