"""Makes the server's processes end together.

Left to itself, LitServe stops only on Ctrl-C, and only once it is up. SIGTERM orphans its three children,
one of which holds the GPU, and it waits for ever for a worker that dies while it loads.
"""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator

_LIBC, _PR_SET_PDEATHSIG = ctypes.CDLL(None), 1
_TICK_SECONDS = 0.25


def supervise(run: Callable[[], None]) -> int:
    """Interrupts `run` on Ctrl-C, on SIGTERM, and when a child ends. Returns the exit status."""
    causes: list[int] = []

    def stop(number: int, _: object) -> None:
        if number == signal.SIGALRM and not _has_dead_child():
            return
        causes.append(number)
        if len(causes) > 1:
            return
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a further Ctrl-C does not wait for requests
        logging.getLogger("litserve").setLevel(logging.CRITICAL)  # it would report the ends as faults
        raise KeyboardInterrupt

    multiprocessing.set_start_method("fork", force=True)  # for LitServe's queues, in every version of Python
    os.register_at_fork(after_in_child=follow_parent)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, stop)
    # The timer also wakes the main thread, which would sleep through a signal that another thread receives.
    signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            run()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for child in multiprocessing.active_children():
            if "Manager" not in child.name:  # that one removes its socket when Python exits
                child.kill()
    if {signal.SIGINT, signal.SIGTERM} & set(causes):
        return 0
    print("The server has stopped, because one of its processes ended.", file=sys.stderr)
    return 1


def follow_parent() -> None:
    """In a child: leaves Ctrl-C to the parent, and dies with it even if that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal_at_parents_death(signal.SIGKILL)


def signal_at_parents_death(number: int) -> None:
    _LIBC.prctl(_PR_SET_PDEATHSIG, number)


@contextlib.contextmanager
def ignoring_ctrl_c() -> Iterator[None]:
    """A process that is spawned meanwhile ignores it from its start."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _has_dead_child() -> bool:
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # none has started yet
        return False
