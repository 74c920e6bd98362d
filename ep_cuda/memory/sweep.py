"""Free space in an arena whose blocks come and go in order of time."""

import bisect


class FreeSpace:
    def __init__(self) -> None:
        self._top = 0  # all is free from here on
        self._by_size: list[tuple[int, int]] = []  # (nbytes, start) of each gap below that
        self._ends: dict[int, int] = {}
        self._starts: dict[int, int] = {}

    def occupy(self, start: int, nbytes: int) -> None:
        """A given place, above all others."""
        if start > self._top:
            self._add(self._top, start)
        self._top = start + nbytes

    def take(self, nbytes: int) -> int:
        """The start of the tightest gap."""
        position = bisect.bisect_left(self._by_size, (nbytes, 0))
        if position == len(self._by_size):
            self._top += nbytes
            return self._top - nbytes
        size, start = self._by_size[position]
        self._remove(start)
        if size > nbytes:
            self._add(start + nbytes, start + size)
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        end = start + nbytes
        if start in self._starts:
            start = self._starts[start]
            self._remove(start)
        if end in self._ends:
            end = self._remove(end)
        if end == self._top:
            self._top = start
        else:
            self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        bisect.insort(self._by_size, (end - start, start))
        self._ends[start], self._starts[end] = end, start

    def _remove(self, start: int) -> int:
        end = self._ends.pop(start)
        del self._starts[end], self._by_size[bisect.bisect_left(self._by_size, (end - start, start))]
        return end
