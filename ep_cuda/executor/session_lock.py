"""The session lock: admits calls side by side or alone, and keeps the session usable if one fails."""

import gc
import os
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from ep_cuda.core.errors import (
    CLOSED,
    ClosedError,
    Error,
    FatalDeviceError,
    InputError,
    OutOfMemoryError,
    drop_locals,
)
from ep_cuda.device.pending import take_unread
from ep_cuda.executor.compile.program_cache import ProgramCache
from ep_cuda.executor.program import planning
from ep_cuda.executor.runtime.admission import Line, Ticket
from ep_cuda.executor.runtime.backlog import Backlog
from ep_cuda.executor.runtime.context import Context
from ep_cuda.executor.runtime.context_pool import ContextPool
from ep_cuda.executor.runtime.lease import Lease
from ep_cuda.executor.runtime.storage import MemoryLimitError

_Result = TypeVar("_Result")
_FORKED = (
    "This process was forked while another thread was using the session, so its copy is unusable. Create "
    'the session in this process, or start processes with "spawn".'
)


class SessionLock:
    """Only this object refers to the program cache and the contexts between calls, so it can release them."""

    def __init__(self, programs: ProgramCache, pool: ContextPool | None) -> None:
        self._programs: ProgramCache | None = programs
        self._pool = pool
        self._line: Line = {}
        self._threads: set[int] = set()  # those inside a call
        self._releasing = threading.RLock()
        self._is_closed = self._was_forked = False
        _all_locks.add(reference := weakref.ref(self))
        weakref.finalize(self, _all_locks.discard, reference)

    @property
    def programs(self) -> ProgramCache:
        """Without the lock, only for what never changes."""
        if (programs := self._programs) is None:
            raise ClosedError(CLOSED)
        return programs

    @property
    def pool(self) -> ContextPool | None:
        """Without the lock, only for counts and queued runs."""
        return self._pool

    def require_open(self) -> None:
        if self._is_closed:
            raise ClosedError(CLOSED)

    def take(
        self,
        work: Callable[..., _Result],
        *arguments: Any,
        is_exclusive: bool = False,
        feeds: Mapping[str, Any] | None = None,
        donate: Collection[str] = (),
        backlog: Backlog | None = None,
        queues_behind: int | None = None,
        may_plan: bool = True,
    ) -> _Result:
        """Calls `work(programs, lease, *arguments)`, a second time and alone if memory was short.

        See Ticket and Lease for the keywords.
        It is no context manager, since Ctrl-C could strike between taking the lock and entering the block.
        """
        ticket, pool, outer = Ticket(self._line, feeds, donate), self._pool, planning.current.planner
        if self._is_closed or self._was_forked or ticket.thread in self._threads:
            raise self._refusal()
        lease = Lease(pool, ticket, backlog, queues_behind, may_plan) if pool else None
        try:
            self._threads.add(ticket.thread)
            ticket.join()
            ticket.exclude_others() if is_exclusive else ticket.wait()
            self.require_open()
            planning.current.planner = lease
            if lease is None:
                return work(self._programs, None, *arguments)
            return self._retry_after_eviction(lease, work, arguments)
        except (Error, KeyboardInterrupt) as error:
            drop_locals(error)
            raise
        except MemoryError as error:
            drop_locals(error)
            raise OutOfMemoryError(f"The host is out of memory. Use smaller inputs. {error}") from error
        finally:
            planning.current.planner = outer
            try:
                self._leave(ticket, lease)
            except KeyboardInterrupt:
                self._leave(ticket, lease)
                raise
            finally:
                del pool, lease, outer  # a traceback keeps this frame

    def _leave(self, ticket: Ticket, lease: Lease | None) -> None:
        if lease:
            lease.release()
        ticket.leave()
        self._threads.discard(ticket.thread)
        if self._is_closed and not self._line:
            self._release()

    def if_idle(self, work: Callable[[Context], object]) -> None:
        """Calls `work(context)` for each context, unless that would take waiting for another call."""
        self._without_waiting(lambda pool: pool.if_idle(work))

    def _without_waiting(self, work: Callable[[ContextPool], object]) -> None:
        ticket = Ticket(self._line, None, ())
        try:
            ticket.join()
            is_barred = any(other.is_exclusive for other in self._line.copy().values())
            if self._pool and not (is_barred or self._is_closed or self._was_forked):
                work(self._pool)
        finally:
            ticket.leave()
            if self._is_closed and not self._line:
                self._release()

    def close(self) -> None:
        """The calls under way finish. Those that wait for their turn are refused."""
        self._is_closed = True
        unread = []
        if pool := self._pool:
            pool.refuse_waiting()
            unread = pool.unread
        del pool  # a traceback would keep it
        # A signal handler may close the session in the middle of its thread's call, whose end releases it.
        if all(ticket.thread != threading.get_ident() for ticket in self._line.copy().values()):
            while line := self._line.copy():
                with next(iter(line)):
                    pass
            self._release()
        take_unread(unread, lambda run: run.is_lent)

    def _refusal(self) -> Error:
        if self._is_closed:
            return ClosedError(CLOSED)
        if self._was_forked:
            return FatalDeviceError(_FORKED)
        return InputError("This thread is already inside a call of this session. Let that call return first.")

    def _retry_after_eviction(
        self, lease: Lease, work: Callable[..., _Result], arguments: tuple[Any, ...]
    ) -> _Result:
        try:
            return self._attempt(lease, work, arguments)
        except OutOfMemoryError as error:
            if not lease.can_start_over:
                raise
            is_device_full = not isinstance(error, MemoryLimitError)
        lease.start_over()
        _wait_for_queued_neighbours(lease.pool)
        lease.pool.shrink()
        lease.pool.evict()
        if is_device_full:
            _evict_neighbours(lease.pool)
        return self._attempt(lease, work, arguments)

    def _attempt(self, lease: Lease, work: Callable[..., _Result], arguments: tuple[Any, ...]) -> _Result:
        try:
            lease.device.require_usable()
            if lease.pool.has_queued:
                lease.pool.retire()
            result = work(self._programs, lease, *arguments)
        except BaseException as error:
            lease.fail(error)
            raise
        lease.succeed()
        return result

    def _release(self) -> None:
        with self._releasing:
            pool, self._pool, self._programs = self._pool, None, None
            if pool:
                pool.close()

    def _survive_fork(self) -> None:
        """Only the thread that forked lives on. What another was doing stays half done."""
        self._releasing = threading.RLock()
        if self._pool:
            self._pool.survive_fork()
        if any(ticket.thread != threading.get_ident() for ticket in self._line.values()):
            self._line, self._threads, self._was_forked = {}, set(), True


# Not a WeakSet, which cannot be read while another thread adds to it.
_all_locks: set[weakref.ref[SessionLock]] = set()


def _live_locks() -> list[SessionLock]:
    return [lock for reference in _all_locks.copy() if (lock := reference())]


def _wait_for_queued_neighbours(pool: ContextPool) -> None:
    """Their runs keep the outputs of this session alive that they were fed."""
    for lock in _live_locks():
        if (other := lock.pool) and other.device.memory_space is pool.device.memory_space:
            other.wait_for_queued()


def _evict_neighbours(pool: ContextPool) -> None:
    def evict(other: ContextPool) -> None:
        if other.device.memory_space is pool.device.memory_space:
            other.evict()

    gc.collect()  # sessions and arrays that only cycles keep alive
    for lock in _live_locks():
        lock._without_waiting(evict)


def _after_fork() -> None:
    for lock in _live_locks():
        lock._survive_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
