"""A kernel that is loaded on a GPU."""

import ctypes
import threading
from typing import Any

from ep_cuda.device.gpu.calls import Calls
from ep_cuda.device.gpu.tensor_maps import TensorMaps
from ep_cuda.device.interface import Function
from ep_cuda.device.kernel import CompiledKernel, Kernel, read_signature, uses_pdl
from ep_cuda.device.tensor_map import TmaLayout

_MAX_DYNAMIC_SHARED_SIZE = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class GpuFunction(Function):
    def __init__(self, calls: Calls, maps: TensorMaps, kernel: Kernel, compiled: CompiledKernel) -> None:
        self.name = compiled.name
        self.signature = read_signature(compiled)
        # A user's kernel that waits may have been written for other rules than ours on what comes before.
        self.uses_pdl = uses_pdl(compiled) and not kernel.source.is_users
        self._calls, self._maps = calls, maps
        self._allowed_shared = 0
        self._lock = threading.Lock()
        with calls.to(f"load {self.name}"):
            module = calls.cuda.driver.moduleLoadData(compiled.cubin)
            # Once it is in use, the device keeps this object as long as the process lives.
            calls.release_with(self, calls.cuda.driver.moduleUnload, module)
            self.handle: int = calls.cuda.driver.moduleGetFunction(module, compiled.symbol)

    def allow_shared(self, nbytes: int) -> None:
        with self._lock:
            if nbytes > self._allowed_shared:
                with self._calls.to(f"give {self.name} {nbytes} bytes of shared memory"):
                    self._calls.cuda.driver.funcSetAttribute(self.handle, _MAX_DYNAMIC_SHARED_SIZE, nbytes)
                self._allowed_shared = nbytes

    def encode(self, layout: TmaLayout, address: int) -> bytes:
        return self._maps.encode(layout, address)

    def kernel_params(self, arguments: bytes) -> Any:
        """The address of each argument. The driver copies them before the call that takes this returns."""
        packed = ctypes.create_string_buffer(arguments)
        addresses = [ctypes.addressof(packed) + parameter.offset for parameter in self.signature]
        table: Any = (ctypes.c_void_p * len(addresses))(*addresses)
        table.packed = packed
        return table
