"""Runs launches that are repeated or skipped: as conditional nodes, or with the host reading the flags."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ep_cuda.core.errors import (
    CompileError,
    DeviceError,
    FatalDeviceError,
    OutOfMemoryError,
    StoppedError,
    VoidCaptureError,
)
from ep_cuda.core.runtime_sizes import at
from ep_cuda.core.tensor import Buffer
from ep_cuda.device.conditionals import SET_CONDITIONALS
from ep_cuda.device.interface import (
    Body,
    BoundLaunch,
    Bytes,
    ConditionalNode,
    Device,
    Function,
    Graph,
    Order,
    Stream,
)
from ep_cuda.device.launch import launch_all
from ep_cuda.executor.program.run import Run
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.runtime.error_words import ErrorWords
from ep_cuda.memory.ordering import in_sequence
from ep_cuda.registry.base.conditionals import Conditional

_SECONDS_BETWEEN_CHECKS = 0.01  # of whether a loop on the device should stop


@dataclass(slots=True)
class _Stretch:
    """Launches without a decision between them."""

    start: int
    launches: Sequence[BoundLaunch]
    graph: Graph | None = None
    plain_runs: int = 0
    capture_after: int = 1

    def after(self, segment: Segment) -> Order:
        start, stop = self.start, self.start + len(self.launches)
        return [tuple([n - start for n in awaited if n >= start]) for awaited in segment.after[start:stop]]


class _Decision(NamedTuple):
    flag: int
    repeats: bool
    trips: int | None
    then: "_Plan"
    otherwise: "_Plan"


_Plan: TypeAlias = Sequence[_Stretch | _Decision]


class Steering:
    """Part of a Binding, so it must not refer to the segment either."""

    def __init__(
        self,
        segment: Segment,
        launches: Sequence[BoundLaunch],
        address_of: Callable[[Buffer], int],
        device: Device,
        stream: Stream,
        staged_flag: Bytes,
        error_words: ErrorWords,
    ) -> None:
        self._device, self._stream = device, stream
        self._staged_flag, self._error_words = staged_flag, error_words
        self._may_be_endless = any(found.is_watched for found in segment.conditionals)
        tests = {found.test: found for found in segment.conditionals}
        self._plan = list(_plan(range(len(launches)), launches, tests, address_of))

    def capture(
        self, segment: Segment, capture: Callable[[Callable[[], None], Order], Graph]
    ) -> Graph | None:
        """All of it as one graph. None if the driver has no conditional nodes, or refuses these."""
        if not self._device.has_conditional_nodes:
            return None
        try:
            (setter,) = self._device.load([SET_CONDITIONALS])
            return capture(*self._body(self._plan, segment, setter))
        except (FatalDeviceError, OutOfMemoryError, VoidCaptureError):
            raise
        except (CompileError, DeviceError):
            return None

    def _body(self, plan: _Plan, segment: Segment, setter: Function) -> Body:
        after = in_sequence(part.after(segment) if isinstance(part, _Stretch) else [()] for part in plan)
        return Body(functools.partial(self._enqueue, plan, segment, setter), after)

    def _enqueue(self, plan: _Plan, segment: Segment, setter: Function) -> None:
        for part in plan:
            if isinstance(part, _Stretch):
                launch_all(self._stream, part.launches)
            else:
                then, otherwise = (self._body(arm, segment, setter) for arm in (part.then, part.otherwise))
                self._stream.add_conditional(
                    ConditionalNode(part.flag, part.repeats, then, otherwise, setter)
                )

    def watch(self, graph: Graph, run: Run) -> None:
        """Replays it. Whatever ends the wait ends its loops too, so that the stream comes to rest."""
        if not self._may_be_endless:
            graph.replay()
            return
        try:
            graph.replay()
            while not self._stream.poll(_SECONDS_BETWEEN_CHECKS):
                _check_for_stop(run)
        except BaseException:
            self._error_words.stop_loops()
            raise

    def follow(self, segment: Segment, run: Run, replays: bool) -> None:
        """The host decides. With `replays`, a stretch that recurs becomes a graph of its own."""
        self._follow(self._plan, segment, run, replays)

    def _follow(self, plan: _Plan, segment: Segment, run: Run, replays: bool) -> None:
        for part in plan:
            if isinstance(part, _Stretch):
                self._launch(part, segment, run, replays)
            elif part.trips is not None:
                for _ in range(at(part.trips, run.positions)):
                    self._follow(part.then, segment, run, replays)
            elif part.repeats:
                while self._is_set(part.flag):
                    _check_for_stop(run)
                    self._follow(part.then, segment, run, replays)
            else:
                self._follow(part.then if self._is_set(part.flag) else part.otherwise, segment, run, replays)

    def _is_set(self, flag: int) -> bool:
        self._stream.download(self._staged_flag, flag)
        self._stream.synchronize()
        return bool(self._staged_flag.any())

    def _launch(self, stretch: _Stretch, segment: Segment, run: Run, replays: bool) -> None:
        stream, launches = self._stream, stretch.launches
        if replays and stretch.graph is None and stretch.plain_runs >= stretch.capture_after:
            with contextlib.suppress(VoidCaptureError, OutOfMemoryError):
                enqueue = functools.partial(launch_all, stream, launches)
                stretch.graph = stream.capture(enqueue, stretch.after(segment))
            stretch.capture_after = 2 * stretch.plain_runs
        if run.watcher:
            run.watcher(segment.part(stretch.start, stretch.start + len(launches)), stream, launches)
        elif replays and stretch.graph:
            stretch.graph.replay()
        else:
            launch_all(stream, launches)
            stretch.plain_runs += 1


def _plan(
    times: range,
    launches: Sequence[BoundLaunch],
    tests: Mapping[int, Conditional],
    address_of: Callable[[Buffer], int],
) -> Iterator[_Stretch | _Decision]:
    start = times.start
    for time in times:
        if time >= start and (found := tests.get(time)):
            yield _Stretch(start, launches[start : time + 1])
            then, otherwise = (list(_plan(arm, launches, tests, address_of)) for arm in found.arms)
            flag = address_of(found.flag.buffer) + found.flag.extent[0]
            yield _Decision(flag, found.repeats, found.trips, then, otherwise)
            start = found.stop
    if start < times.stop:
        yield _Stretch(start, launches[start : times.stop])


def _check_for_stop(run: Run) -> None:
    if run.should_stop and run.should_stop():
        raise StoppedError("The run was asked to stop.")
