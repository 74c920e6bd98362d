"""Keeps a thread that plans or compiles out of the way of those that run known programs."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Protocol, TypeVar

_Result = TypeVar("_Result")
# A run lets go of the GIL for each CUDA call, and by default would wait 5 ms each time to get it back.
_SWITCH_INTERVAL = 5e-5


class Planner(Protocol):
    """A call, which gives up what others need while it plans."""

    def step_aside(self) -> None: ...

    def step_back(self) -> None: ...


class _Thread(threading.local):
    planner: Planner | None = None  # of the call under way, unless that is planning already


current = _Thread()


class _SwitchInterval:
    """Python's is short while any thread plans."""

    def __init__(self) -> None:
        self._lock, self._holders = threading.RLock(), set[object]()
        self._usual = self._short = 0.0

    def shorten(self, holder: object) -> None:
        with self._lock:
            self._holders.add(holder)
            if (usual := sys.getswitchinterval()) > _SWITCH_INTERVAL:
                self._usual = usual
                sys.setswitchinterval(_SWITCH_INTERVAL)
                self._short = sys.getswitchinterval()  # as Python has rounded it

    def restore(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if self._usual and not self._holders:
                if sys.getswitchinterval() == self._short:  # or else the program has chosen another meanwhile
                    sys.setswitchinterval(self._usual + 1e-7)  # Python rounds down to microseconds
                self._usual = 0.0

    def survive_fork(self) -> None:
        self._lock, self._holders = threading.RLock(), set()
        self.restore(None)


_switch_interval = _SwitchInterval()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_switch_interval.survive_fork)


def aside(work: Callable[[], _Result]) -> _Result:
    """Does work that may take long, and that needs no context."""
    planner, holder = current.planner, object()
    try:
        current.planner = None
        _switch_interval.shorten(holder)
        if planner:
            planner.step_aside()
        return work()
    finally:
        current.planner = planner
        if planner:
            planner.step_back()
        _switch_interval.restore(holder)


class PlanningLock:
    """Analyses and plans share caches, so a session makes one at a time. Lookups do not take this lock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.programs_built = 0

    def run(self, build: Callable[[], _Result]) -> _Result:
        def locked() -> _Result:
            with self._lock:
                return build()

        return aside(locked)
