"""A context's runs that were queued behind a caller's stream. They may be of any segments."""

import collections
import functools
from collections.abc import Sequence

import numpy as np

from ep_cuda.core.errors import Error, InputError
from ep_cuda.device.interface import BoundLaunch, Bytes, Device, Event, Stream
from ep_cuda.device.pending import PendingRun
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.runtime.error_words import ErrorWords, fault_of
from ep_cuda.executor.runtime.overflow import Overflow
from ep_cuda.memory.packing import aligned

# With so many unfinished, the host waits for the oldest.
DEPTH = 64
_OVERFLOWED = (
    "A value overflowed float16 in a run that was only queued, and so could not be repeated. Run these feeds "
    "again and wait for them, without a stream: the session then keeps that value in float32 for good."
)


class StreamQueue:
    """Each run has its own staged parameters, copy of the error words, and event, from rings of DEPTH."""

    def __init__(self, device: Device, stream: Stream) -> None:
        self._device, self._stream = device, stream
        self.caller_stream: int | None = None  # of the last run
        self._runs: collections.deque[PendingRun] = collections.deque()
        self._turn = self._cursor = 0
        self._events: dict[int, Event] = {}
        self._staging: Bytes = np.empty((DEPTH, 0), np.uint8)
        self._copies, self._moved = ErrorWords(), (0, 0)  # with the address and the count of the words
        self._moves: dict[int, BoundLaunch] = {}

    @property
    def is_busy(self) -> bool:
        return not all(run.is_done for run in reversed(self.runs))

    @property
    def runs(self) -> list[PendingRun]:
        return list(self._runs)

    def poll(self) -> None:
        """For any thread."""
        all(run.poll() for run in self.runs if not run.is_done)

    def finish(self) -> None:
        """The stream is idle."""
        while self._runs:
            self._runs[0].finish()
            self._runs.popleft()

    def make_way(self, staged: int, words: ErrorWords | None) -> None:
        """For a run that stages so many bytes, and may raise these words."""
        runs, self._cursor = self._runs, 0
        while runs and (runs[0].is_done or len(runs) >= DEPTH):
            runs[0].wait()
            runs.popleft()
        are_other_words = words is not None and self._moved != (words.address, words.count)
        if runs and (staged > self._staging.shape[1] or are_other_words):
            self._stream.synchronize()
            self.finish()
        if staged > self._staging.shape[1]:
            self._staging = self._device.allocate_pinned(DEPTH * staged).reshape(DEPTH, -1)
        if words and are_other_words:
            self._moved, self._moves = (0, 0), {}
            self._copies.grow(self._device, DEPTH * words.count, headroom=1)
            self._moved = words.address, words.count

    def pinned(self, staged: Bytes) -> Bytes:
        """A copy that stays as it is until the run is done."""
        start, self._cursor = self._cursor, self._cursor + aligned(staged.nbytes)
        own: Bytes = self._staging[self._turn, start : start + staged.nbytes]
        own[:] = staged
        return own

    def end_run(
        self,
        caller_stream: int,
        segment: Segment | None,
        words: ErrorWords,
        kept: object,
        upstream: Sequence[PendingRun],
        unread: list[PendingRun],
    ) -> PendingRun:
        turn, first = self._turn, self._turn * words.count
        if segment and segment.error_words:
            if turn not in self._moves:
                self._moves[turn] = words.move_to(self._device, self._copies, first)
            self._stream.launch(self._moves[turn])
        if turn not in self._events:
            self._events[turn] = self._stream.create_event()
        self._events[turn].record()
        fault = functools.partial(_fault, segment, self._copies, first)
        run = PendingRun(self._stream, self._events[turn], caller_stream, fault, kept, upstream, unread)
        self._turn, self.caller_stream = (turn + 1) % DEPTH, caller_stream
        self._runs.append(run)
        return run


def _fault(segment: Segment | None, copies: ErrorWords, first: int) -> Error | None:
    if not (segment and segment.error_words):
        return None
    fault = fault_of(segment, copies.raised(first, segment.error_words))
    return InputError(_OVERFLOWED) if isinstance(fault, Overflow) else fault
