"""An NVIDIA GPU, through CuPy's bindings of the CUDA runtime and driver, and through cuda-bindings.

Nothing here touches CuPy's memory pools or its current stream, so a session does not disturb other users
of CuPy in the process.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ep_cuda.core.errors import CompileError, DeviceError, FatalDeviceError
from ep_cuda.device import dlpack
from ep_cuda.device.compiler import INSTALL_HINT, compile_kernels, import_cupy, nvrtc_version
from ep_cuda.device.gpu.calls import AFTER_FORK, NOT_INITIALISED, Calls, checked
from ep_cuda.device.gpu.cublaslt import CublasLt, CublasLtFunction, open_cublaslt
from ep_cuda.device.gpu.function import GpuFunction
from ep_cuda.device.gpu.stream import GpuStream
from ep_cuda.device.gpu.tensor_maps import TensorMaps
from ep_cuda.device.interface import Bytes, Device, ExportedArray, Function, Memory, Stream
from ep_cuda.device.kernel import OLDEST_ARCHITECTURE, Kernel
from ep_cuda.device.library import LibraryCall

_WITHOUT_A_GPU = 'To run the same kernels without a GPU, slowly, pass provider="emulator".'


@functools.cache
def open_gpu(device_id: int) -> "GpuDevice":
    """The device, or an error that says why there is none and what to do."""
    runtime = import_cupy().cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == NOT_INITIALISED:
            raise FatalDeviceError(f"CUDA could not start ({error}). {AFTER_FORK}") from error
        raise DeviceError(f"No usable GPU: {_diagnose(runtime)} {_WITHOUT_A_GPU} ({error})") from error
    if not 0 <= device_id < count:
        raise DeviceError(
            f"There is no GPU with device_id={device_id}: CUDA sees {count}. "
            "Pass a smaller device_id, or check CUDA_VISIBLE_DEVICES."
        )
    return GpuDevice(device_id)


def import_driver() -> Any:
    try:
        from cuda.bindings import driver
    except Exception as error:  # a damaged extension may raise anything
        raise DeviceError(f"cuda-bindings cannot be imported. {INSTALL_HINT}\n{error}") from error
    return driver


def _diagnose(runtime: Any) -> str:
    driver, needed = runtime.driverGetVersion() // 1000, nvrtc_version()[0]
    if driver == 0:
        return "no NVIDIA driver was found. Install one, or give the container access to the GPU."
    if driver < needed:
        return (
            f"the NVIDIA driver supports CUDA {driver}, but CuPy is built for CUDA {needed}. "
            'Update the driver, or install ep-cuda with its "cuda12" extra instead.'
        )
    return "the NVIDIA driver offers no device. Check nvidia-smi and CUDA_VISIBLE_DEVICES."


class GpuDevice(Device):
    is_card = True

    def __init__(self, device_id: int) -> None:
        self._calls = calls = Calls(import_cupy().cuda, import_driver(), device_id)
        self._maps = TensorMaps(calls)
        self.dlpack_device = dlpack.CUDA, device_id
        self._functions: dict[Kernel, Function] = {}
        self._lock = threading.Lock()
        with calls.to("describe itself"):
            properties = calls.runtime.getDeviceProperties(device_id)
        driver = calls.driver_version // 1000
        self.driver_version = calls.driver_version
        self.name = properties["name"].decode()
        self.architecture = 10 * properties["major"] + properties["minor"]
        self.multiprocessors = properties["multiProcessorCount"]
        self.memory_bytes = properties["totalGlobalMem"]
        if self.architecture < OLDEST_ARCHITECTURE:
            raise DeviceError(
                f"{self.name} is sm_{self.architecture}; the kernels need sm_{OLDEST_ARCHITECTURE} (Turing) "
                f"or newer. {_WITHOUT_A_GPU}"
            )
        version = ".".join(map(str, nvrtc_version()))
        if nvrtc_version()[0] > driver:  # CuPy takes the newest that is installed, whatever it was built for
            raise CompileError(
                f"NVRTC {version} makes code that this driver, for CUDA {driver}, cannot load. "
                "`ep-cuda doctor` gives the command that mends it."
            )
        if self.architecture not in calls.cuda.nvrtc.getSupportedArchs():
            raise CompileError(
                f"NVRTC {version} cannot compile for {self.name} (sm_{self.architecture}). "
                "Upgrade the nvidia-cuda-nvrtc package."
            )

    def load(self, kernels: Sequence[Kernel]) -> list[Function]:
        self.require_usable()
        # Without the lock, under which another session may be compiling for seconds.
        with contextlib.suppress(KeyError):
            return [self._functions[kernel] for kernel in kernels]
        with self._lock:
            for call in kernels:
                if isinstance(call, LibraryCall) and call not in self._functions:
                    assert self._cublaslt is not None
                    self._functions[call] = CublasLtFunction(self._cublaslt, call)
            missing = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._functions]
            built = compile_kernels(missing, self.architecture, cubin=True)
            for kernel, compiled in zip(missing, built, strict=True):
                self._functions[kernel] = GpuFunction(self._calls, self._maps, kernel, compiled)
            return [self._functions[kernel] for kernel in kernels]

    def allocate(self, nbytes: int) -> Memory:
        calls = self._calls
        calls.sweep()
        with calls.to(f"allocate {nbytes:,} bytes"):
            address = calls.runtime.malloc(max(nbytes, 1))
            return Memory(address, nbytes, lambda: calls.release(calls.runtime.free, address))

    def allocate_pinned(self, nbytes: int) -> Bytes:
        return self._pin(nbytes, self._calls.runtime.hostAllocPortable)

    def allocate_mapped(self, nbytes: int) -> tuple[Bytes, int]:
        calls = self._calls
        host = self._pin(nbytes, calls.runtime.hostAllocMapped)
        with calls.to("map host memory"):
            return host, int(checked(calls.driver.cuMemHostGetDevicePointer(host.ctypes.data, 0)))

    def _pin(self, nbytes: int, flags: int) -> Bytes:
        calls = self._calls
        with calls.to(f"pin {nbytes:,} bytes of host memory"):
            address = calls.runtime.hostAlloc(max(nbytes, 1), flags)
            owner = (ctypes.c_uint8 * nbytes).from_address(address)
            calls.release_with(owner, calls.runtime.freeHost, address)
        return np.frombuffer(memoryview(owner), np.uint8)

    def borrow(self, array: Any) -> dlpack.ImportedArray:
        with self._calls.to("take an array through DLPack"):
            return dlpack.borrow(array, dlpack.LEGACY_DEFAULT_STREAM)

    def is_capturing(self, handle: int) -> bool:
        if handle == dlpack.LEGACY_DEFAULT_STREAM:  # it cannot be captured
            return False
        try:
            with self._calls.to("look at the stream that it was given"):
                return bool(self._calls.runtime.streamIsCapturing(handle))
        except RuntimeError:  # CuPy's word for a capture that has been invalidated
            return True

    def require_usable(self) -> None:
        self._calls.require_usable()

    def synchronize(self) -> None:
        with self._calls.to("finish all its work"), self._calls.exclusive:
            self._calls.runtime.deviceSynchronize()

    def export(self, array: ExportedArray, options: Mapping[str, Any]) -> Any:
        cupy = import_cupy()
        with self._calls.to("lend an array through DLPack"):
            memory = cupy.cuda.UnownedMemory(array.address, array.nbytes, array.owner, self.dlpack_device[1])
            first = cupy.cuda.MemoryPointer(memory, array.offset)
            return cupy.ndarray(array.shape, array.dtype, first, array.strides).__dlpack__(
                stream=-1, **options
            )

    def create_stream(self) -> Stream:
        return GpuStream(self._calls)

    def library(self) -> CublasLt | None:
        return self._cublaslt

    @functools.cached_property
    def _cublaslt(self) -> CublasLt | None:
        return open_cublaslt(self._calls.to)
