"""Keeps the segments that runs have needed."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from ep_cuda.executor.analysis.analysis import Analysis
from ep_cuda.executor.program import resume
from ep_cuda.executor.program.segments import Segment


class SegmentCache:
    """The segments of all programs, by key. The least recently used ones make room."""

    def __init__(self) -> None:
        self._segments: OrderedDict[Hashable, Segment] = OrderedDict()
        self._cost = 0

    def __len__(self) -> int:
        return len(self._segments)

    def get(self, key: Hashable, build: Callable[[], Segment]) -> Segment:
        if (segment := self._segments.get(key)) is not None:
            self._segments.move_to_end(key)
            return segment
        segment = build()
        # Before the new one goes in, so that it is kept however large it is.
        while self._cost > resume.CACHE_BUDGET:
            self._cost -= self._segments.popitem(last=False)[1].cost
        self._segments[key] = segment
        self._cost += segment.cost
        return segment

    def drop(self, analysis: Analysis) -> None:
        """All that were built from it."""
        for key, segment in list(self._segments.items()):
            if segment.subgraphs[0].analysis is analysis:
                self._cost -= self._segments.pop(key).cost
