"""Devices that take an absent GPU's place, and compile the cubins that it would need."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ep_cuda.device.compiler import compile_kernel
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.emulator.stream import Work
from ep_cuda.device.interface import BoundLaunch, Bytes, Function, Stream
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.recording import RecordingDevice, RecordingStream

# Later cards run the same source, but their PTX has instructions that the emulator may not know.
_NEWEST_EMULATED = 90


class Card(NamedTuple):
    """All that the choice of kernels depends on."""

    architecture: int
    multiprocessors: int


class NeedsResults(BaseException):
    """What is compiled next depends on what kernels compute. It must pass handlers of ordinary failures."""


class _RefusingStream(RecordingStream):
    def download(self, host: Bytes, address: int) -> None:
        raise NeedsResults


class PlanningCard(RecordingDevice):
    """Enough for most models. It needs no C++ compiler, and no memory for the weights."""

    def __init__(self, card: Card) -> None:
        super().__init__(card.architecture, cubins=True)
        self.multiprocessors = card.multiprocessors

    def create_stream(self) -> Stream:
        return _RefusingStream(self.calls)


class RunningCard(EmulatorDevice):
    """Also runs kernels. Most that a session loads are never launched, so each is translated when it is."""

    name = "emulated card"  # what was tuned on the emulator must not steer it

    def __init__(self, planner: PlanningCard) -> None:
        super().__init__(architecture=planner.architecture)
        self.multiprocessors, self._planner = planner.multiprocessors, planner
        self._kernels: dict[Function, Kernel] = {}
        self._translations: dict[Function, Function] = {}

    def load(self, kernels: Sequence[Kernel]) -> list[Function]:
        functions = self._planner.load(kernels)
        for function, kernel in zip(functions, kernels, strict=True):
            function.needs_regions, self._kernels[function] = True, kernel
        return functions

    def _prepare(self, launch: BoundLaunch) -> Work:
        if (loaded := launch.function) in self._kernels:
            if loaded not in self._translations:
                architecture = min(self.architecture, _NEWEST_EMULATED)
                compiled = compile_kernel(self._kernels[loaded], architecture, cubin=True)
                self._translations[loaded] = self.load_compiled(compiled)
            launch = replace(launch, function=self._translations[loaded])
            launch.function.allow_shared(launch.shared_bytes)
        return super()._prepare(launch)
