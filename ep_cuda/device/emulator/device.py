"""The emulator behind the Device interface."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ep_cuda.device.compiler import compile_kernel, in_parallel
from ep_cuda.device.emulator.builder import load_kernel, load_runtime
from ep_cuda.device.emulator.function import EmulatedFunction
from ep_cuda.device.emulator.graph import Work
from ep_cuda.device.emulator.heap import DEFINED, Heap
from ep_cuda.device.emulator.launcher import PreparedLaunch, Settings
from ep_cuda.device.emulator.pinned import allocate_pinned
from ep_cuda.device.emulator.profile import LaunchProfile
from ep_cuda.device.emulator.stream import EmulatedStream, refuse_during_capture
from ep_cuda.device.emulator.toolchain import Toolchain
from ep_cuda.device.interface import BoundLaunch, Bytes, Device, ExportedArray, Function, Memory, Stream
from ep_cuda.device.kernel import CompiledKernel, Kernel


class EmulatorDevice(Device):
    """Runs a kernel's PTX on the CPU.

    With `check`, what is undefined on a GPU raises KernelFault. With `profile`, each launch that runs adds
    its memory traffic to `profiles`. A block that takes more than `block_seconds` of processor time is
    taken to loop for ever. With `shares_memory` devices read each other's arrays, as on one GPU.
    `seed` decides the orders in which the independent launches of a graph run.
    """

    name = "emulator"
    multiprocessors = 132  # an H100's, so that kernels get the grids they would get there

    def __init__(
        self,
        *,
        architecture: int = 90,
        check: bool = False,
        profile: bool = False,
        block_seconds: float = 60,
        shares_memory: bool = False,
        seed: int = 0,
    ) -> None:
        self.architecture, self._seed = architecture, seed
        self.profiles: list[LaunchProfile] = []
        self._settings = Settings(bool(check), self.profiles if profile else None, block_seconds)
        self._instrumented = bool(check or profile)
        self._toolchain = Toolchain()
        self._heap = _common_heap(bool(check)) if shares_memory else Heap(shadowed=check)
        self._functions: dict[Kernel, Function] = {}

    def load(self, kernels: Sequence[Kernel]) -> list[Function]:
        if missing := [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._functions]:
            # None stands for the runtime, which a cold cache builds beside the first kernels.
            in_parallel(self._load_one, [None, *missing])
        return [self._functions[kernel] for kernel in kernels]

    def _load_one(self, kernel: Kernel | None) -> None:
        if kernel is None:
            load_runtime(self._toolchain)
        else:
            function = self.load_compiled(compile_kernel(kernel, self.architecture, cubin=False))
            self._functions.setdefault(kernel, function)

    def load_compiled(self, compiled: CompiledKernel) -> Function:
        """Load PTX from any compiler."""
        native = load_kernel(self._toolchain, compiled, instrumented=self._instrumented)
        return EmulatedFunction(native, self._heap, self.architecture)

    def allocate(self, nbytes: int) -> Memory:
        refuse_during_capture("allocate")
        allocation = self._heap.allocate(nbytes)
        return Memory(allocation.start, nbytes, functools.partial(self._heap.release, allocation))

    def allocate_pinned(self, nbytes: int) -> Bytes:
        refuse_during_capture("allocate")
        return allocate_pinned(nbytes)

    def allocate_mapped(self, nbytes: int) -> tuple[Bytes, int]:
        memory = self.allocate(nbytes)
        # The host writes it unseen.
        self._heap.find(memory.address, nbytes, "mapped memory").states(memory.address, nbytes).fill(DEFINED)
        return np.frombuffer(self._host_buffer(memory, memory.address, nbytes), np.uint8), memory.address

    def _host_buffer(self, owner: object, address: int, nbytes: int) -> Any:
        """A buffer over device memory, which keeps its owner alive."""
        memory: Any = (ctypes.c_uint8 * nbytes).from_address(self._heap.view(address, nbytes).ctypes.data)
        memory.owner = owner
        return memory

    @property
    def memory_space(self) -> object:
        return self._heap

    def export(self, array: ExportedArray, options: Mapping[str, Any]) -> Any:
        memory = self._host_buffer(array.owner, array.address, array.nbytes)
        view: Any = np.ndarray(array.shape, array.dtype, memory, array.offset, array.strides)
        return view.__dlpack__(**options)

    def create_stream(self) -> Stream:
        return EmulatedStream(self._heap, self._prepare, self._settings.check, self._seed)

    def _prepare(self, launch: BoundLaunch) -> Work:
        if launch.more_regions:
            more = launch.more_regions()  # a later run may be queued before this one is done
            return lambda: self._prepare(
                replace(launch, regions=(*launch.regions, *more), more_regions=None)
            )()
        return PreparedLaunch(launch, self._heap, self._settings, load_runtime(self._toolchain)).run


@functools.cache
def _common_heap(shadowed: bool) -> Heap:
    return Heap(shadowed=shadowed)
