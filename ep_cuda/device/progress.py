"""Lets a progress bar watch kernels being prepared, by NVRTC or for the emulator, anywhere in the process."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

Event = Literal["queued", "done", "builds"]


class Progress(NamedTuple):
    """Counts since observing began."""

    queued: int = 0  # kernels that a device has asked for, a batch at a time
    done: int = 0  # those that are ready or have failed, whether compiled or found in the cache
    builds: int = 0  # runs of a compiler that have begun: none while the cache has everything


_observers: list[tuple[Callable[[Progress], None], Counter[Event]]] = []
_lock = threading.Lock()


@contextlib.contextmanager
def observing(observer: Callable[[Progress], None]) -> Iterator[None]:
    """Call `observer` at each change, from the compiling threads but one call at a time."""
    entry = observer, Counter[Event]()
    with _lock:
        _observers.append(entry)
    try:
        yield
    finally:
        with _lock:
            _observers[:] = [other for other in _observers if other is not entry]


def report(event: Event, count: int = 1) -> None:
    if _observers and count:
        with _lock:
            for observer, counts in _observers:
                counts[event] += count
                observer(Progress(counts["queued"], counts["done"], counts["builds"]))
