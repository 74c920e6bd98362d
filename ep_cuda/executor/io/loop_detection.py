"""Tells a decoding loop from single runs, which are best served by a program for exactly their sizes."""

import collections
from collections.abc import Sequence
from typing import Any

from ep_cuda.executor.analysis.kv_caches import KVCaches, size_at

# Threads may take turns with their loops.
_REMEMBERED_RUNS = 16


class LoopDetector:
    """A loop shows when a run starts at the length where an earlier one ended."""

    def __init__(self) -> None:
        self.ends: collections.deque[int] = collections.deque(maxlen=_REMEMBERED_RUNS)
        self._has_seen_one = False

    def assume_loop(self) -> None:
        """For planning: as if a loop had run."""
        self._has_seen_one = True
        self.ends.append(0)

    def is_in_loop(self, kv_caches: KVCaches, values: Sequence[Any], remembers: bool) -> bool:
        # Another file may compute an encoder-decoder's first token, so that this one sees no start.
        if self._has_seen_one or kv_caches.encoder_length:
            return True
        try:
            start, end = _span(kv_caches, values)
        except (IndexError, ValueError, ZeroDivisionError):
            return False  # bad feeds are reported later
        goes_on = start < end and start in self.ends
        if remembers:
            self._has_seen_one = goes_on
            self.ends.append(end)
        return goes_on


def _span(kv_caches: KVCaches, values: Sequence[Any]) -> tuple[int, int]:
    if kv_caches.valid_length:
        end = size_at(values, *kv_caches.valid_length)
        return end - 1, end
    first = kv_caches.appends[0]
    start = size_at(values, first.port, first.axis)
    return start, start + kv_caches.new_rows(values)[0]
