"""Work on large blocks of bytes, which runs without the GIL."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# More would only wait for the memory bus.
_MOST_THREADS = 16


def in_threads(
    work: Callable[[_Item], _Result], items: Sequence[_Item], most: int = _MOST_THREADS
) -> list[_Result]:
    """`work` must bear being repeated."""
    if len(items) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, most)) as pool:
        try:
            results = pool.map(work, items)
        except RuntimeError:  # no thread is to be had, or the main thread has ended, after which pools refuse
            pool.shutdown(cancel_futures=True)
            results = map(work, items)
        return list(results)


def started(work: Callable[..., None], *arguments: Any) -> threading.Thread | None:
    """None if the process can have no more threads."""
    thread = threading.Thread(target=work, args=arguments, name="ep-cuda loading")
    with contextlib.suppress(RuntimeError):
        thread.start()
        return thread
    return None
