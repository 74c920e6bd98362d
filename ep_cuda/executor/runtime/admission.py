"""Which of a session's calls go on side by side. Each waits only for earlier ones that it conflicts with."""

import threading
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from ep_cuda.device.arrays import DeviceArray

# In the order of arrival. Each lock is held until its call leaves. Only atomic operations touch it.
Line: TypeAlias = dict["threading.Lock", "Ticket"]


class Ticket:
    """A call's place in line. Two calls conflict if one is exclusive, or donates what the other is fed."""

    __slots__ = ("_donate", "_feeds", "_line", "_locks", "is_exclusive", "is_planning", "thread")

    def __init__(self, line: Line, feeds: Mapping[str, Any] | None, donate: Collection[str]) -> None:
        self._line, self._feeds, self._donate = line, feeds or {}, donate
        self._locks: list[threading.Lock] = []
        self.is_exclusive, self.is_planning, self.thread = False, False, threading.get_ident()

    def join(self) -> None:
        lock = threading.Lock()
        lock.acquire()
        self._locks.append(lock)
        self._line[lock] = self

    def exclude_others(self) -> None:
        """It goes to the end of the line, so two calls may do this at once."""
        for lock, other in self._line.copy().items():
            if other.is_planning:  # later calls would have to wait behind this one for all that time
                with lock:
                    pass
        earlier = self._locks.copy()
        self.is_exclusive = True
        self.join()
        self._give_up(earlier)
        self.wait()

    def wait(self) -> None:
        if len(self._line) == 1:
            return
        for lock, other in self._line.copy().items():
            if other is self:
                return
            if self.is_exclusive or other.is_exclusive or self._spends(other) or other._spends(self):
                with lock:
                    pass

    def leave(self) -> None:
        self._give_up(self._locks)
        self._feeds = {}

    def _give_up(self, locks: Iterable[threading.Lock]) -> None:
        for lock in locks:
            if lock in self._line:
                del self._line[lock]  # Ctrl-C cannot strike between these two
                lock.release()

    def _spends(self, other: "Ticket") -> bool:
        if not (self._donate and other._feeds):
            return False
        donated = _identities(self._feeds.get(name) for name in list(self._donate) if isinstance(name, str))
        return not donated.isdisjoint(_identities(list(other._feeds.values())))


def _identities(feeds: Iterable[Any]) -> set[int]:
    found = set()
    for fed in feeds:
        if type(fed) is DeviceArray:
            storage = fed._storage
            found.add(id(fed if storage is None else storage if storage.origin is None else storage.origin))
        elif isinstance(fed, list | tuple):
            found |= _identities(fed) if fed and hasattr(fed[0], "__dlpack__") else set()
        elif hasattr(fed, "__dlpack__") and not isinstance(fed, np.ndarray):
            found.add(id(fed))
    return found
