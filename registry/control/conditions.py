"""The host side of kernels/control/conditions.cu: records a body once, between the launches that test it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ep_cuda.core.dtypes import BOOL, INT32, INT64
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import ERROR_WORDS, Argument, Launch, read, update, write
from ep_cuda.registry.base.conditionals import Conditional, Handover
from ep_cuda.registry.base.launching import instance
from ep_cuda.registry.base.step import SegmentRecording, Step

_THREADS = 64
_NEXT = -1
ENDLESS = 2**62 - 1  # a larger number would look like the address of a word in the parameter block


class Progress(NamedTuple):
    """The kernel's struct of that name."""

    whole: Tensor

    @classmethod
    def of(cls, step: Step) -> "Progress":
        return cls(Tensor.allocate(f"progress of {step.label}", INT64, (3,)))

    @property
    def iteration(self) -> Tensor:
        """After a loop, the number of iterations."""
        return self.whole.selected(0, 0)

    @property
    def run(self) -> Tensor:
        return self.whole.selected(0, 1)

    @property
    def goes_on(self) -> Tensor:
        return Tensor(self.whole.buffer, INT32, (), (), 4)

    @property
    def condition(self) -> Tensor:
        return Tensor(self.whole.buffer, BOOL, (), (), 20)


class Iteration(NamedTuple):
    """What recording a loop's body has shown."""

    end: int  # the first iteration that must not run
    condition: Tensor | None = None  # for the next one
    handovers: Sequence[Handover] = ()


def record_loop(
    step: Step,
    record_body: Callable[[Tensor], Iteration],
    *,
    first: int = 0,
    count: Tensor | None = None,
    condition: Tensor | None = None,
    may_be_stopped: bool = True,
) -> Progress:
    """`record_body` gets the iteration's number. `count` and `condition` may end the loop early."""
    recording, progress = step.recording, Progress.of(step)
    test, draws, outer_run = len(recording.launches), recording.draws, recording.run_counter
    recording.launches.append(_test(progress, first, 0))  # holds the place until the body is known
    recording.run_counter = progress.run
    try:
        with _own_copies(recording):
            body = record_body(progress.iteration)
    finally:
        recording.run_counter = outer_run
    run = outer_run if recording.draws > draws else None
    recording.launches[test] = _test(progress, first, body.end, count, condition, run)
    recording.launches.append(_test(progress, _NEXT, body.end, count, body.condition, run))
    if may_be_stopped:
        step.error_word("the loop was stopped")  # so that the host has one to raise
    stop, trips = len(recording.launches), None if may_be_stopped else body.end - first
    recording.conditionals.append(
        Conditional(test, stop, stop, progress.goes_on, True, body.handovers, trips)
    )
    return progress


def record_branches(
    step: Step, condition: Tensor, record_branch: Callable[[bool], Sequence[Handover]]
) -> None:
    """`record_branch` is called for a condition that is true, and then for one that is false."""
    recording, progress, handovers = step.recording, Progress.of(step), list[Handover]()
    test, ends = len(recording.launches), []
    recording.launches.append(_test(progress, 0, 1, condition=condition))
    for holds in (True, False):
        with _own_copies(recording):
            handovers += record_branch(holds)
        ends.append(len(recording.launches))
    recording.conditionals.append(Conditional(test, ends[0], ends[1], progress.goes_on, False, handovers))


def watch_error_words(launches: list[Launch], conditionals: Sequence[Conditional], count: int) -> None:
    """Lets the loops' tests read the first `count`. Only a finished segment knows how many it has."""
    words = read(Tensor(ERROR_WORDS, INT32, (count,), (1,))), count
    for time in (time for found in conditionals if found.is_watched for time in found.tests):
        launches[time] = launches[time].ending_with(launches[time].kernel, words, 0)


def _test(
    progress: Progress,
    first: int,
    end: int,
    count: Tensor | None = None,
    condition: Tensor | None = None,
    outer_run: Tensor | None = None,
) -> Launch:
    given: list[Argument] = [0 if x is None else read(x) for x in (count, condition, outer_run)]
    own = update(progress.whole) if first == _NEXT else write(progress.whole)
    kernel = instance("control/conditions.cu", "test_condition", _THREADS)
    return Launch(kernel, (1, 1, 1), (_THREADS, 1, 1), (own, first, end, *given, (0, 0)))


@contextmanager
def _own_copies(recording: SegmentRecording) -> Iterator[None]:
    """A body may not run, so nothing after it may rely on what it has made for later readers."""
    before = dict(recording.dense_copies), dict(recording.mask_summaries)
    try:
        yield
    finally:
        recording.dense_copies, recording.mask_summaries = before
