"""Plans a program for a GPU that need not be there."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.interface import Device, Function
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.recording import RecordingDevice

_Result = TypeVar("_Result")


class _MustRunError(Exception):
    """The plan depends on what kernels compute: a shape, a branch, or a constant that is folded at load."""


class _Idle(RecordingDevice):
    """Its results would be zeros, and a plan made from those would be wrong. So it refuses to give any."""

    compiles_ahead = False

    def load(self, kernels: Sequence[Kernel]) -> list[Function]:
        raise _MustRunError


class _LazyEmulator(EmulatorDevice):
    compiles_ahead = False


def without_gpu(architecture: int, plan: Callable[[Device], _Result]) -> tuple[_Result, str]:
    """What `plan` gives on the cheapest device that can tell, and a sentence that says which that was."""
    target = f"Planned for sm_{architecture} with {_Idle.multiprocessors} multiprocessors"
    with contextlib.suppress(_MustRunError):
        return plan(_Idle(architecture)), f"{target}, without a GPU. Nothing ran."
    result = plan(_LazyEmulator(architecture=architecture))
    return result, f"{target}. The emulator computed the values that the plan depends on."
