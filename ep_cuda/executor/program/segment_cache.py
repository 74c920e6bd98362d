"""Keeps the segments that runs have needed."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from ep_cuda.executor.analysis.analysis import Analysis
from ep_cuda.executor.program import resume
from ep_cuda.executor.program.planning import PlanningLock
from ep_cuda.executor.program.segments import Segment


class SegmentCache:
    """The segments of all programs, by key. The least recently used ones make room. Threads may share it."""

    def __init__(self, planning: PlanningLock) -> None:
        self._segments: OrderedDict[Hashable, Segment] = OrderedDict()
        self._cost = 0
        self._planning, self._lock = planning, threading.RLock()

    def __len__(self) -> int:
        return len(self._segments)

    def get(self, key: Hashable, build: Callable[[], Segment]) -> Segment:
        return self.find(key) or self._planning.run(lambda: self.find(key) or self._add(key, build()))

    def find(self, key: Hashable) -> Segment | None:
        with self._lock:
            if (segment := self._segments.get(key)) is not None:
                self._segments.move_to_end(key)
            return segment

    def _add(self, key: Hashable, segment: Segment) -> Segment:
        cost, evicted = segment.cost, []  # their device memory is freed outside the lock
        with self._lock:
            # Before the new one goes in, so that it is kept however large it is.
            while self._cost > resume.CACHE_BUDGET and self._segments:
                evicted.append(self._segments.popitem(last=False)[1])
                self._cost -= evicted[-1].cost
            self._segments[key] = segment
            self._cost += cost
        return segment

    def drop(self, analysis: Analysis) -> None:
        """All that were built from it."""
        with self._lock:
            stale = [item for item in self._segments.items() if item[1].subgraphs[0].analysis is analysis]
            for key, segment in stale:
                del self._segments[key]
                self._cost -= segment.cost
