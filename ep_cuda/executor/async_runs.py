"""Runs on the session's own threads, for callers that must not wait."""

import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ep_cuda.core.errors import drop_locals
from ep_cuda.executor.runtime.lease import NeedsPlanning

Work = Callable[..., list[Any]]  # does the run, and takes the keywords may_plan and should_stop


class RunFuture(Future[list[Any]]):
    """The outputs of `InferenceSession.run_async`. It can also be awaited."""

    def __init__(self) -> None:
        super().__init__()
        self._is_unwanted = False

    def cancel(self) -> bool:
        """A run that has begun is not cancelled, but ends with an error where Ctrl-C would take effect."""
        self._is_unwanted = True
        return super().cancel()

    def __await__(self) -> Generator[Any, None, list[Any]]:
        import asyncio  # whoever awaits has imported it, and the others need not

        return asyncio.wrap_future(self).__await__()


class AsyncRuns:
    """A run that has to plan moves to other threads, so that new shapes leave these to the known ones."""

    def __init__(self, count: int) -> None:
        self._count, self._process = count, 0
        self._lock = threading.RLock()
        self._threads: dict[bool, ThreadPoolExecutor] = {}  # by whether they plan

    def submit(self, work: Work, future: RunFuture) -> None:
        self._hand_on(future, [work], may_plan=False)

    def _hand_on(self, future: RunFuture, work: list[Work], may_plan: bool) -> None:
        if self._process != os.getpid():  # a forked child has none of the threads
            self._process, self._lock, self._threads = os.getpid(), threading.RLock(), {}
        with self._lock:
            if may_plan not in self._threads:
                self._threads[may_plan] = ThreadPoolExecutor(self._count, "ep-cuda")
            self._threads[may_plan].submit(self._run, future, work, may_plan)

    def _run(self, future: RunFuture, work: list[Work], may_plan: bool) -> None:
        """`work` is emptied, so that the feeds are free by the time that the caller hears of the end."""
        if not (future.running() or future.set_running_or_notify_cancel()):
            return None
        try:
            try:
                outputs = work[0](may_plan=may_plan, should_stop=lambda: future._is_unwanted)
            except NeedsPlanning:
                try:
                    return self._hand_on(future, work, may_plan=True)
                except RuntimeError:  # Python is exiting, and starts no more work
                    outputs = work[0](may_plan=True, should_stop=lambda: future._is_unwanted)
        except BaseException as error:
            work.clear()
            drop_locals(error)
            future.set_exception(error)
        else:
            work.clear()
            future.set_result(outputs)

    def close(self) -> None:
        """The runs that still wait find the session closed."""
        threads, self._threads = self._threads, {}
        for pool in threads.values():
            pool.shutdown(wait=False)
