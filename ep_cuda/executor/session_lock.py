"""The session lock: gives a session to one call at a time, and keeps it usable if that call fails."""

import gc
import os
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ep_cuda.core.errors import ClosedError, Error, FatalDeviceError, InputError, OutOfMemoryError
from ep_cuda.executor.compile.program_cache import ProgramCache
from ep_cuda.executor.runtime.backlog import Backlog
from ep_cuda.executor.runtime.context import Context
from ep_cuda.executor.runtime.storage import MemoryLimitError

_Result = TypeVar("_Result")
_CLOSED = "This session is closed. Create a new InferenceSession."
_FORKED = (
    "This process was forked while another thread was using the session, so its copy is unusable. Create "
    'the session in this process, or start processes with "spawn".'
)


class SessionLock:
    """Only this object refers to the program cache and the context between calls, so it can release them."""

    def __init__(self, programs: ProgramCache, context: Context | None) -> None:
        self._programs: ProgramCache | None = programs
        self._context = context
        # Re-entrant, because a signal handler may close the session in the middle of its thread's run.
        self._lock = threading.RLock()
        self._is_taken = self._is_closed = self._was_forked = False
        _all_locks.add(reference := weakref.ref(self))
        weakref.finalize(self, _all_locks.discard, reference)

    @property
    def programs(self) -> ProgramCache:
        """Without the lock, only for what never changes."""
        if (programs := self._programs) is None:
            raise ClosedError(_CLOSED)
        return programs

    def take(self, work: Callable[..., _Result], *arguments: Any, backlog: Backlog | None = None) -> _Result:
        """Calls `work(programs, context, *arguments)`, a second time if memory was short.

        With a `backlog`, runs join it and are not waited for.
        It is no context manager, since Ctrl-C could strike between taking the lock and entering the block.
        """
        with self._lock:
            if self._is_closed or self._was_forked or self._is_taken:
                raise self._refusal()
            try:
                self._is_taken = True
                return self._retry_after_eviction(work, arguments, backlog)
            except (Error, KeyboardInterrupt) as error:
                drop_locals(error)
                raise
            except MemoryError as error:
                drop_locals(error)
                raise OutOfMemoryError(f"The host is out of memory. Use smaller inputs. {error}") from error
            finally:
                self._is_taken = False
                if self._is_closed:
                    self._release()

    def if_idle(self, work: Callable[[Context], object]) -> None:
        """Calls `work(context)` unless that would take waiting for another call."""
        if self._lock.acquire(blocking=False):
            try:
                if self._context and not (self._is_taken or self._was_forked):
                    work(self._context)
            finally:
                self._lock.release()

    def close(self) -> None:
        """The call that holds the lock finishes. Those that wait for it are refused."""
        self._is_closed = True
        with self._lock:
            if not self._is_taken:
                self._release()

    def _refusal(self) -> Error:
        if self._is_closed:
            return ClosedError(_CLOSED)
        if self._was_forked:
            return FatalDeviceError(_FORKED)
        return InputError("This thread is already inside a call of this session. Let that call return first.")

    def _retry_after_eviction(
        self, work: Callable[..., _Result], arguments: tuple[Any, ...], backlog: Backlog | None
    ) -> _Result:
        if (context := self._context) is None:
            return work(self._programs, None, *arguments)
        try:
            return context.serve(backlog, work, self._programs, context, *arguments)
        except OutOfMemoryError as error:
            if not context.can_start_over:
                raise
            is_device_full = not isinstance(error, MemoryLimitError)
        context.evict()
        if is_device_full:
            _evict_neighbours(context)
        return context.serve(backlog, work, self._programs, context, *arguments)

    def _release(self) -> None:
        context, self._context, self._programs = self._context, None, None
        if context:
            context.close()

    def _survive_fork(self) -> None:
        """Only the thread that forked lives on. What another was doing stays half done."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock, self._is_taken, self._was_forked = threading.RLock(), False, True


# Not a WeakSet, which cannot be read while another thread adds to it.
_all_locks: set[weakref.ref[SessionLock]] = set()


def _live_locks() -> list[SessionLock]:
    return [lock for reference in _all_locks.copy() if (lock := reference())]


def _evict_neighbours(context: Context) -> None:
    def evict(other: Context) -> None:
        if other.device.memory_space is context.device.memory_space:
            other.evict()

    gc.collect()  # sessions and arrays that only cycles keep alive
    for lock in _live_locks():
        lock.if_idle(evict)


def _after_fork() -> None:
    for lock in _live_locks():
        lock._survive_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def drop_locals(error: BaseException | None) -> None:
    """A future, a log or a notebook keeps an exception, whose frames would keep the run's device memory."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__
