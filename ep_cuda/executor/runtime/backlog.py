"""What a context must remember of runs that it has queued and not waited for."""

import collections

from ep_cuda.core.errors import Error, detached
from ep_cuda.executor.program.segments import Segment

# The most runs of a backlog that are unfinished at once. Each has its own staged parameters and event.
QUEUE_DEPTH = 4


class Backlog:
    """One caller's. A stream holds one backlog at a time, and of it only runs of one segment.

    So whatever an error word reports is this caller's fault in that segment, and no memory that a queued run
    uses is ever rearranged: any other call or segment on that context first waits for the stream.
    """

    def __init__(self) -> None:
        self.queued = 0  # the number of the last run
        self.segment: Segment | None = None  # that of the unfinished runs
        # What must stay alive, each with the number of the run with which it is done.
        self.kept: collections.deque[tuple[int, object]] = collections.deque()
        self.is_abandoned = False  # by its caller
        self._failure: Error | None = None

    def keep(self, used: object) -> None:
        """For work that was queued just now."""
        self.kept.append((self.queued, used))

    def fail(self, error: Error) -> None:
        """Another thread's call may find the failure, so it waits here."""
        self._failure = self._failure or detached(error)

    def check(self) -> None:
        if self._failure:
            raise detached(self._failure)
