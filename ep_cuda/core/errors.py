"""The exceptions and warnings that the package raises."""

import traceback

CLOSED = "This session is closed. Create a new InferenceSession."


class Error(Exception):
    """Base of every error raised by ep-cuda."""


class ModelError(Error):
    """The model cannot be loaded or is not valid ONNX."""


class InputError(Error):
    """An argument or a feed does not fit the model."""


class CompileError(Error):
    """A kernel could not be built, or a tool that builds kernels is missing."""


class DeviceError(Error):
    """The device is unusable or refused a call."""


class OutOfMemoryError(DeviceError):
    """An allocation exceeds the device's memory or the session's limit."""


class FatalDeviceError(DeviceError):
    """This process cannot use the device again: CUDA met a sticky error, or the process was forked."""


class VoidCaptureError(DeviceError):
    """Another thread or library spoilt the capture of a graph. The work can still be launched."""


class ClosedError(Error):
    """The session was closed."""


class StoppedError(Error):
    """The caller asked a run to stop."""


class FallbackWarning(UserWarning):
    """Some nodes have no CUDA kernel and run on the CPU."""


class TuningWarning(UserWarning):
    """A candidate kernel failed or gave a wrong result, and will not be used for that problem."""


def detached(error: Error) -> Error:
    """A copy without a traceback or a cause, whose frames would keep device memory alive."""
    twin = type(error).__new__(type(error), *error.args)
    vars(twin).update(vars(error))
    return twin


def drop_locals(error: BaseException | None) -> None:
    """A future, a log or a notebook keeps an exception, whose frames would keep the run's device memory."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
