"""Runs that return before the device has done them, so that the host can stay ahead of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ep_cuda.core.dtypes import DType
from ep_cuda.device.arrays import DeviceArray
from ep_cuda.device.interface import BoundLaunch
from ep_cuda.device.launch import launch_all
from ep_cuda.executor.calls import start_run
from ep_cuda.executor.compile.program_cache import ProgramCache
from ep_cuda.executor.executor import Executor
from ep_cuda.executor.io.request import Request
from ep_cuda.executor.program.run import Run
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.runtime.backlog import Backlog
from ep_cuda.executor.runtime.lease import Lease
from ep_cuda.executor.runtime.results import readers

_Result = TypeVar("_Result")


class RunQueue:
    """One thread's runs, in order. Until `wait`, only later work of this queue may use their outputs.

    The session is free between these calls. Another call that takes their context first waits for them.
    Any call raises Overflow if a queued run has overflowed. That voids them all, and what they wrote.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor, self._lock, self._backlog = executor, executor.lock, Backlog()
        self.waits = False  # for each run, which then overcomes an overflow itself
        self._narrowing: object = None  # of the last run's program
        self._segment: Segment | None = None
        self._run = Run()
        # For each state that is not updated in place: its places among the values and among the results.
        self._swaps: list[tuple[int, int]] | None = None

    @property
    def ticket(self) -> int:
        """For `wait`: stands for the last run, and for what is launched behind it."""
        return self._backlog.queued

    def run(self, names: Sequence[str], feeds: Mapping[str, Any], carried: Sequence[str]) -> list[Any]:
        """The outputs stay on the device. The last ones succeed the `carried` inputs, which are donated."""
        if self.waits:
            self._segment = self._swaps = None
            self.wait(self.ticket)  # the run may get another context
            return self._executor.run(names, feeds, carried, True)
        outputs, request, segment = self._lock.take(self._start, names, feeds, carried, backlog=self._backlog)
        run = request.run
        # Two runs in a row show that the feeds change as the program expects them to.
        is_steady = segment is self._segment and run.position == self._run.position + 1
        # What the host had to fetch for the key, such as the token, may have been the same only by chance.
        is_steady &= not any(type(feeds.get(name)) is DeviceArray for name in request.keyed_names)
        self._segment, self._run, self._swaps = segment, run, None
        if is_steady and segment and segment.lengths and not segment.uploads:
            self._swaps = _swaps(run, [feeds[name] for name in carried], outputs)
        return outputs

    def _start(
        self, programs: ProgramCache, lease: Lease | None, *call: Any
    ) -> tuple[list[Any], Request, Segment | None]:
        self._narrowing = programs.narrowing
        return *start_run(programs, lease, *call), self._backlog.segment

    def repeat(self) -> bool:
        """Queues the last run again with its KV caches a row longer, if its program serves that length.

        This skips all that a run does for each feed. The carried outputs become the inputs. The other feeds
        and outputs stay in the same memory, where a feed that grows with the KV caches must have room.
        """
        segment, last = self._segment, self._run
        if self._swaps is None or not segment or last.position + 1 >= len(segment.lengths or ()):
            return False
        run = replace(last, position=last.position + 1)
        if self._swaps:
            run.values, run.results = list(last.values), list(last.results)
        for value, result in self._swaps:
            fed = last.values[value]
            run.values[value] = DeviceArray(last.results[result], fed._layout, fed._shape)
            run.results[result] = fed._storage
        if not self._lock.take(self._start_again, segment, run, backlog=self._backlog):
            return False
        self._run = run
        return True

    def _start_again(self, programs: ProgramCache, lease: Lease, segment: Segment, run: Run) -> bool:
        """Not if another call has widened the model meanwhile."""
        if is_current := programs.narrowing is self._narrowing:
            lease.context().start(segment, run, lease)
        return is_current

    @property
    def cache_dtype(self) -> DType | None:
        """That in which the session would rather hold a float32 KV cache."""
        programs = self._lock.programs
        return programs.narrowing.dtype if programs.narrowing and programs.may_hold_halves else None

    def repeated_outputs(self) -> list[Any]:
        assert self._segment is not None
        return [read(self._run) for read in readers(self._segment, {})]

    def launch(self, launches: Sequence[BoundLaunch], used: object) -> None:
        """Behind the last run. `used` stays alive until they are done."""
        self.call(_launch, self._backlog, launches, used)

    def wait(self, ticket: int) -> None:
        """Raises what any run has run into, be it a later one."""
        self._lock.take(_wait, ticket, backlog=self._backlog)

    def call(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """`work(lease, *arguments)` as a call of the session, without waiting for the runs."""
        result: _Result = self._lock.take(_call, work, arguments, backlog=self._backlog)
        return result

    def close(self) -> None:
        """Safe in a finaliser. If it cannot do so now, a later call lets go of what the runs use."""
        self._segment, self._run, self._swaps = None, Run(), None
        self._backlog.is_abandoned = True
        self._lock.if_idle(lambda context: context.abandon(self._backlog))


# Not closures: even the cleared frames of a kept exception hold their functions, and so device memory.
def _call(
    _: ProgramCache, lease: Lease | None, work: Callable[..., _Result], given: tuple[Any, ...]
) -> _Result:
    return work(lease, *given)


def _launch(lease: Lease, backlog: Backlog, launches: Sequence[BoundLaunch], used: object) -> None:
    backlog.keep(used)
    launch_all(lease.stream, launches)


def _wait(_: ProgramCache, lease: Lease | None, ticket: int) -> None:
    if lease:
        lease.context().wait(ticket)


def _swaps(run: Run, carried: Sequence[Any], outputs: Sequence[Any]) -> list[tuple[int, int]] | None:
    """None unless each output lies in its own input's memory or in a result's."""
    if any(type(array) is not DeviceArray for array in (*carried, *outputs)):
        return None
    values = {value._storage: n for n, value in enumerate(run.values) if type(value) is DeviceArray}
    results = {storage: n for n, storage in enumerate(run.results)}
    first, swaps = len(outputs) - len(carried), []
    for fed, output in zip(carried, outputs[first:], strict=True):
        if output._storage is not fed._storage:
            is_alike = (fed._layout, fed._shape) == (output._layout, output._shape)
            if not (is_alike and fed._storage in values and output._storage in results):
                return None
            swaps.append((values[fed._storage], results[output._storage]))
    return swaps if all(output._storage in results for output in outputs[:first]) else None
