"""The parts of a segment's launches that the device repeats or skips."""

import bisect
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ep_cuda.core.tensor import Buffer, Tensor
from ep_cuda.device.launch import Launch


class Handover(NamedTuple):
    """A value that a body leaves behind by a copy, which is dropped if its source can lie there already."""

    target: Buffer
    # Where the target must lie: in what the loop's body read, or what the other branch wrote.
    anchor: Buffer | None


class Conditional(NamedTuple):
    """By positions among the launches. That at `test` sets `flag`, as does the last of a loop's body."""

    test: int
    middle: int  # the launches between `test` and this one run if the flag is set, or while it is
    stop: int  # those from `middle` to before this one run otherwise. A loop has none.
    flag: Tensor
    repeats: bool
    handovers: Sequence[Handover] = ()
    trips: int | None = None  # if nothing can end the loop sooner, not even a fault or the host

    @property
    def is_watched(self) -> bool:
        """Whether it is a loop that ends once any error word is raised."""
        return self.repeats and self.trips is None

    @property
    def arms(self) -> tuple[range, range]:
        return range(self.test + 1, self.middle), range(self.middle, self.stop)

    @property
    def tests(self) -> tuple[int, ...]:
        return (self.test, self.stop - 1) if self.repeats else (self.test,)


def among(conditionals: Iterable[Conditional], left: Sequence[int]) -> list[Conditional]:
    """With their positions among the launches that are `left`, which include their tests."""
    moved = []
    for found in conditionals:
        test, middle, stop = (bisect.bisect_left(left, n) for n in (found.test, found.middle, found.stop))
        moved.append(found._replace(test=test, middle=middle, stop=stop))
    return moved


def straight_runs(conditionals: Iterable[Conditional], count: int) -> list[range]:
    """Of `count` launches, those that always run together. Each test stands alone."""
    edges = {0, count}
    for found in conditionals:
        edges.update((found.middle, found.stop), found.tests, (test + 1 for test in found.tests))
    return list(itertools.starmap(range, itertools.pairwise(sorted(edges))))


def crossing_buffers(launches: Sequence[Launch], runs: Iterable[range]) -> Collection[Buffer]:
    """Those that more than one of the runs touch."""
    seen, crossing = set[Buffer](), set[Buffer]()
    for run in runs:
        touched = {buffer for time in run for buffer in launches[time].buffers}
        crossing |= touched & seen
        seen |= touched
    return crossing
