"""All that a session holds on the device: the contexts that its runs lease, and what they share."""

import itertools
import threading
import weakref
from collections.abc import Callable

from ep_cuda.core.errors import CLOSED, ClosedError
from ep_cuda.device.pending import PendingRun, take_unread
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.runtime.array_pool import ArrayPool
from ep_cuda.executor.runtime.backlog import Backlog
from ep_cuda.executor.runtime.context import Context, Shared
from ep_cuda.executor.runtime.storage import Allocator, Constants

# After memory was too short for all contexts, one more is tried once in so many leases.
_LEASES_TO_REGROW = 4096


class Claim:
    """A call's wish for a context, and then its hold on one."""

    __slots__ = ("backlog", "context", "is_parked", "queues_behind", "segment")

    def __init__(self, backlog: Backlog | None, queues_behind: int | None) -> None:
        self.backlog, self.queues_behind = backlog, queues_behind
        self.segment: Segment | None = None
        self.context: Context | None = None
        self.is_parked = False  # it keeps the context while it plans


class ContextPool:
    """At most `size` contexts run at once. Each is made when all before it are in use.

    A run that plans between two segments keeps its context, whose arena holds its values. Up to `size - 1`
    spare contexts stand in for such runs.
    """

    def __init__(self, allocator: Allocator, check_files: Callable[[], None], size: int) -> None:
        self.device, self.size = allocator.device, size
        self.shared = Shared(
            allocator, Constants(allocator, check_files, is_shared=True), ArrayPool(allocator)
        )
        self.contexts: list[Context] = []
        self.caller_stream: int | None = None  # each call waits for its work
        self.is_short_of_memory = False  # from an eviction until the next call has heeded it
        self.is_closing = False
        self.compiled = weakref.WeakSet[Segment]()
        self.random_runs = itertools.count()
        self.unread: list[PendingRun] = []  # the queued runs that have failed
        self.has_queued = self.can_move_error_words = False
        self._capacity, self._leases = size, 0
        self._holders: dict[Context, Claim] = {}
        self._waiting: dict[Claim, threading.Lock] = {}  # each lock is held until its claim is answered
        # Re-entrant, as a finaliser or a signal handler may come here while its thread is inside.
        self._lock, self._is_dispatching = threading.RLock(), False

    def acquire(self, claim: Claim) -> Context:
        """Claims are served in the order in which they came."""
        with self._lock:
            if self._grant(claim):  # whatever is free, those that wait cannot use
                assert claim.context is not None
                return claim.context
            signal = threading.Lock()
            if not self.is_closing:
                signal.acquire()
                self._waiting[claim] = signal
        signal.acquire()
        if claim.context is None:
            raise ClosedError(CLOSED)
        return claim.context

    def release(self, claim: Claim) -> None:
        """It may be repeated, as after Ctrl-C."""
        with self._lock:
            if claim in self._waiting:
                del self._waiting[claim]
            if (context := claim.context) and self._holders.get(context) is claim:
                del self._holders[context]
            claim.context, claim.is_parked = None, False
            if self._waiting:
                self._dispatch()

    def park(self, claim: Claim, is_parked: bool) -> None:
        with self._lock:
            claim.is_parked = is_parked
            self._dispatch()

    def _dispatch(self) -> None:
        if self._is_dispatching:
            return
        try:
            self._is_dispatching = True
            for claim, signal in self._waiting.copy().items():
                if claim.context or self.is_closing or self._grant(claim):
                    del self._waiting[claim]  # Ctrl-C cannot strike between these two
                    signal.release()
        finally:
            self._is_dispatching = False

    def _grant(self, claim: Claim) -> bool:
        if (context := self._choose(claim)) is None:
            return False
        self._holders[context] = claim
        claim.context = context
        if self._capacity < self.size:
            self._leases += 1
            self._capacity += self._leases % _LEASES_TO_REGROW == 0
        return True

    def _choose(self, claim: Claim) -> Context | None:
        holders, usable = self._holders, self._capacity
        for context in self.contexts if claim.backlog else ():
            if context.backlog is claim.backlog:
                return None if context in holders else context
        if len(holders) >= usable:
            usable += min(sum(holder.is_parked for holder in holders.values()), usable - 1)
            if len(holders) >= usable:
                return None
        idle = busy = None
        for context in self.contexts[:usable]:
            if context in holders:
                continue
            if context.is_busy and not (context.backlog and context.backlog.is_abandoned):
                if context.queue and context.queue.caller_stream == claim.queues_behind:
                    return context  # that stream's runs follow each other anyway
                busy = busy or context
            elif claim.queues_behind is None and (claim.segment is None or context.has_bound(claim.segment)):
                return context
            else:
                idle = idle or context
        if idle is None and len(self.contexts) < usable:
            self.contexts.append(idle := Context(self.shared))
        return idle or busy

    def if_idle(self, work: Callable[[Context], object]) -> None:
        """Calls `work(context)` for each that no call holds."""
        for context in self.contexts.copy():
            claim = Claim(None, None)
            try:
                with self._lock:
                    if context not in self._holders:
                        self._holders[context] = claim
                        claim.context = context
                if claim.context:
                    work(context)
            finally:
                self.release(claim)

    def retire(self) -> None:
        """Lets go of what the queued runs that are done have used."""
        for context in self.contexts:
            if queue := context.queue:
                queue.poll()

    def wait_for_queued(self) -> None:
        for context in self.contexts.copy():
            for run in queue.runs if (queue := context.queue) else ():
                run.wait()

    def synchronize(self) -> None:
        self.wait_for_queued()
        take_unread(self.unread, lambda run: True)

    def report_lent_failures(self, stream: int) -> None:
        """Another library has their results, and cannot tell. So the next run on their stream does."""
        self.retire()
        if self.unread:
            take_unread(self.unread, lambda run: run.is_lent and run.caller_stream == stream)

    def evict(self) -> None:
        """Frees all that later runs can make again, but for the contexts in use."""
        self.is_short_of_memory = True
        self.if_idle(Context.evict)
        self.shared.arrays.clear()

    def shrink(self) -> None:
        """Memory has run out. If several contexts hold some, fewer share it from now on."""
        with self._lock:
            if (holding := sum(context.holds_memory for context in self.contexts)) > 1:
                self._capacity, self._leases = min(self._capacity, holding - 1), 0

    def drop_programs(self) -> None:
        """For an exclusive call without a context. Frees the weights too: programs upload what they need."""
        was_short = self.is_short_of_memory
        self.evict()
        self.shared.weights.clear()
        self.is_short_of_memory = was_short

    def refuse_waiting(self) -> None:
        with self._lock:
            self.is_closing = True
            self._dispatch()

    def close(self) -> None:
        """Frees the memory even if a traceback still refers to this object."""
        self.drop_programs()
        self.contexts, self._holders = [], {}

    def survive_fork(self) -> None:
        self._lock = threading.RLock()
