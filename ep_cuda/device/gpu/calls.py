"""Calls CUDA on one GPU from any thread: selecting it, naming its errors, and releasing what it lent."""

import collections
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ep_cuda.core.errors import DeviceError, FatalDeviceError, OutOfMemoryError, VoidCaptureError

_Result = TypeVar("_Result")

# The runtime and the driver number these alike.
_OUT_OF_MEMORY = 2
NOT_INITIALISED = 3
_CAPTURE_CONFLICTS = frozenset({900, 901, 906})
# Uncorrectable hardware errors, exceptions in a kernel, and the end of an MPS client.
_STICKY = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810})

AFTER_FORK = (
    "CUDA cannot be used in a process that was forked after its parent had used it. Start workers with "
    '"spawn" or "forkserver", or let the parent leave the GPU alone until it has forked.'
)


class DriverError(Exception):
    """A failure that cuda-bindings returned, in the form in which CuPy raises one."""

    def __init__(self, status: Any) -> None:
        super().__init__(status.name)
        self.status = int(status)


def checked(returned: tuple[Any, ...]) -> Any:
    """The first result of a call of cuda-bindings. `Calls.to` translates what it raises."""
    if returned[0]:
        raise DriverError(returned[0])
    return returned[1] if len(returned) > 1 else None


class _Capture(threading.local):
    """The garbage collector can run a finaliser in mid-capture, where a free on any device would void it."""

    postponed: "set[Calls] | None" = None  # None unless this thread is capturing


_capture = _Capture()


class Calls:
    def __init__(self, cuda: Any, driver: Any, device_id: int) -> None:
        """`cuda` is CuPy's module, and `driver` is that of cuda-bindings, for what CuPy lacks."""
        self.cuda, self.runtime, self.driver, self.device_id = cuda, cuda.runtime, driver, device_id
        self.errors = cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError, DriverError
        # Held while capturing, and while waiting for the whole GPU: each would make the other fail.
        self.exclusive = threading.RLock()
        self.context = 0  # the device's primary one, once it is known
        self._process = os.getpid()
        self._sticky: str | None = None
        self._unreleased: collections.deque[tuple[Callable[[int], None], int]] = collections.deque()

    @functools.cached_property
    def driver_version(self) -> int:
        """As 12030 for CUDA 12.3."""
        with self.to("describe itself"):
            return int(self.runtime.driverGetVersion())

    def to(self, action: str) -> "_DeviceGuard":
        """Select the device, put the caller's context back afterwards, and translate errors."""
        self.require_usable()
        return _DeviceGuard(self, action)

    def require_usable(self) -> None:
        if os.getpid() != self._process:
            raise FatalDeviceError(AFTER_FORK)
        if self._sticky:
            raise FatalDeviceError(self._sticky)

    def translate(self, action: str, error: Any) -> DeviceError:
        message = f"GPU {self.device_id} failed to {action}: {error}."
        if error.status in _STICKY:
            self._sticky = self._sticky or (
                f"{message} This error is sticky: CUDA refuses all further work in this process, which must "
                "be restarted. Any library's kernel may have caused it; compute-sanitizer finds which."
            )
            return FatalDeviceError(self._sticky)
        if error.status == NOT_INITIALISED:
            return FatalDeviceError(f"{message} {AFTER_FORK}")
        if error.status == _OUT_OF_MEMORY:
            return OutOfMemoryError(f"{message} Use smaller inputs, or free what others hold on the GPU.")
        if error.status in _CAPTURE_CONFLICTS:
            return VoidCaptureError(
                f"{message} The capture of a CUDA graph met a call that it forbids. Try again, and let other "
                "libraries capture in thread-local mode."
            )
        return DeviceError(message)

    def capturing(self, record: Callable[[], _Result]) -> _Result:
        """Meanwhile this thread's releases are put off."""
        outer, postponed = _capture.postponed, {self}
        try:
            with self.to("capture a graph"), self.exclusive:
                _capture.postponed = postponed
                return record()
        finally:
            _capture.postponed = outer
            for calls in postponed:
                calls.sweep()

    def release(self, destroy: Callable[[int], None], handle: int) -> None:
        """It raises nothing, since finalisers call it."""
        self._unreleased.append((destroy, handle))
        self.sweep()

    def release_with(self, owner: object, destroy: Callable[[int], None], handle: int) -> None:
        weakref.finalize(owner, self.release, destroy, handle).atexit = False

    def sweep(self) -> None:
        """Makes the releases that are due."""
        if _capture.postponed is not None:
            _capture.postponed.add(self)
            return
        for _ in range(len(self._unreleased)):
            with contextlib.suppress(IndexError):  # another thread has taken the rest
                self._destroy(*self._unreleased.popleft())

    def _destroy(self, destroy: Callable[[int], None], handle: int) -> None:
        """Only a release that a capture forbade is kept for later: by then the handle could be another's."""
        is_done = False
        for _ in range(2):
            try:
                with self.to("release a resource"):
                    destroy(handle)
                    is_done = True
            except VoidCaptureError:
                self._unreleased.append((destroy, handle))
                return
            except DeviceError:
                pass
            if is_done:
                return


class _DeviceGuard:
    """A class, since a generator that Ctrl-C leaves suspended would change the context at some later time."""

    __slots__ = ("_action", "_calls", "_previous")

    def __init__(self, calls: Calls, action: str) -> None:
        self._calls, self._action = calls, action

    def __enter__(self) -> None:
        calls = self._calls
        try:
            self._previous = calls.cuda.driver.ctxGetCurrent()
            # Each call of CUDA hands the GIL to another thread, so the usual case takes only one.
            if self._previous != calls.context or not calls.context:
                calls.runtime.setDevice(calls.device_id)
                calls.context = calls.context or calls.cuda.driver.ctxGetCurrent()
        except calls.errors as error:
            raise calls.translate(self._action, error) from error

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        calls = self._calls
        try:
            # A thread that had none stays here: selecting device 0 again would create a context on it.
            if self._previous and self._previous != calls.context:
                calls.cuda.driver.ctxSetCurrent(self._previous)
        except calls.errors as error:
            if failure is None:
                raise calls.translate(self._action, error) from error
        if isinstance(failure, calls.errors):
            raise calls.translate(self._action, failure) from failure
