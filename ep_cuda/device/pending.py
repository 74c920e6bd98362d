"""A run that was queued behind a caller's stream, as the arrays that it reads and writes know it."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from ep_cuda.core.errors import Error, detached
from ep_cuda.device.interface import Event, Stream

_MOST_UNREAD = 64
_finishing = threading.RLock()


class Storage(Protocol):
    writer: "PendingRun | None"  # it stays if it has failed
    readers: set["PendingRun"]


@dataclass
class Failure:
    """Of a run, and of all that were fed its results."""

    error: Error
    was_raised: bool = False

    def to_raise(self) -> Error:
        self.was_raised = True
        return detached(self.error)


class _Work(NamedTuple):
    """What a run lets go of, all at once, when it is done."""

    stream: Stream
    event: Event
    fault: Callable[[], Error | None]
    kept: object


class PendingRun:
    """Any thread may ask it. Until it is found to be done, it keeps alive all that its kernels use."""

    any_exists: ClassVar[bool] = False  # until then, no call need look at its feeds for one

    def __init__(
        self,
        stream: Stream,
        event: Event,
        caller_stream: int,
        fault: Callable[[], Error | None],
        kept: object,
        upstream: Sequence["PendingRun"],
        unread: list["PendingRun"],
    ) -> None:
        """`event` follows the run on `stream`. `upstream` wrote its feeds. If it fails, it joins `unread`."""
        PendingRun.any_exists = True
        self.caller_stream = caller_stream
        self.failure: Failure | None = None
        self.is_done = False
        self.is_lent = False  # whether another library has a result, and so would not hear of a failure
        self._work: _Work | None = _Work(stream, event, fault, kept)
        self._upstream, self._unread = upstream, unread
        self._reads: Collection[Storage] = ()
        self._writes: Collection[Storage] = ()

    def uses(self, reads: Collection[Storage], writes: Collection[Storage]) -> None:
        with _finishing:
            if self.is_done:
                reads, writes = (), writes if self.failure else ()
            else:
                self._reads, self._writes = reads, writes
            for storage in reads:
                storage.readers.add(self)
            for storage in writes:
                storage.writer = self

    def hold(self, handle: int) -> None:
        """Makes later work on another library's stream wait for the run."""
        if work := self._work:
            work.event.hold(handle)

    def precede(self, stream: Stream) -> None:
        if (work := self._work) and work.stream is not stream:
            work.event.hold(stream.handle)

    def poll(self) -> bool:
        if (work := self._work) and work.event.is_reached():
            self.finish()
        return self.is_done

    def wait(self) -> None:
        if work := self._work:
            work.event.wait()
            self.finish()

    def check(self) -> None:
        """Raises its failure, if that is known."""
        if self.failure:
            raise self.failure.to_raise()

    def finish(self) -> None:
        """The device has done it, and therefore the runs upstream too."""
        released, stack = [], [self]
        with _finishing:
            while stack:  # a chain may be too long for recursion
                if unfinished := [run for run in stack[-1]._upstream if not run.is_done]:
                    stack += unfinished
                else:
                    released.append(stack.pop()._finish())
        del released  # freeing memory may wait for the device

    def _finish(self) -> object:
        if (work := self._work) is None:
            return None
        failure = next(filter(None, (run.failure for run in self._upstream)), None)
        self.failure = failure or (Failure(fault) if (fault := work.fault()) else None)
        if self.failure and self not in self._unread:
            self._unread[:] = filter(_is_unread, self._unread)
            if self.is_lent or len(self._unread) < _MOST_UNREAD:
                self._unread.append(self)
        for storage in self._reads:
            storage.readers.discard(self)
        for storage in () if self.failure else self._writes:
            if storage.writer is self:
                storage.writer = None
        released = work, self._reads, self._writes
        self._work, self._upstream, self._reads, self._writes, self.is_done = None, (), (), (), True
        return released


def wait_for_contents(storage: Storage, to_write: bool = False) -> None:
    """On the host. Raises the failure of the run that wrote it."""
    for reader in storage.readers.copy() if to_write else ():
        reader.wait()
    if writer := storage.writer:
        writer.wait()
        writer.check()


def wait_to_overwrite(storage: Storage) -> None:
    """All of it, so it no longer matters whether its writer has failed."""
    for run in filter(None, (storage.writer, *storage.readers.copy())):
        run.wait()
    storage.writer = None


def clear_raised_failure(storage: Storage) -> None:
    """For memory that its owner goes on using after an error: one that was raised no longer stands for it."""
    if (writer := storage.writer) and writer.failure and writer.failure.was_raised:
        storage.writer = None


def _is_unread(run: PendingRun) -> bool:
    return not (run.failure and run.failure.was_raised)


def take_unread(unread: list[PendingRun], is_due: Callable[[PendingRun], bool]) -> None:
    """Raises the earliest failure that is due and that nobody has heard of."""
    with _finishing:
        unread[:] = filter(_is_unread, unread)
        for run in filter(is_due, unread):
            assert run.failure is not None
            error = run.failure.to_raise()
            error.args = (f"A run that was queued earlier has failed, and its results are void. {error}",)
            raise error
