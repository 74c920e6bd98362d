"""A loaded kernel, and the limits within which a GPU would launch it."""

import math

import numpy as np

from ep_cuda.device.emulator.builder import NativeKernel
from ep_cuda.device.emulator.faults import FaultKind, KernelFault
from ep_cuda.device.emulator.heap import DEFINED, Heap
from ep_cuda.device.emulator.tensor_maps import encode_tensor_map
from ep_cuda.device.interface import DEFAULT_SHARED_LIMIT, Access, BoundLaunch, Function, Region
from ep_cuda.device.kernel import read_signature
from ep_cuda.device.tensor_map import TmaLayout

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_CLUSTER_SIZE = 8  # the portable limit, and kMaxClusterSize of runtime/worker.h
_MAX_PARAMETER_BYTES = 32764
# Shared memory that one block may opt in to, by architecture. The others, consumer cards, allow 99 KiB.
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


class EmulatedFunction(Function):
    needs_regions = True

    def __init__(self, native: NativeKernel, heap: Heap, architecture: int) -> None:
        self.name = native.compiled.name
        self.signature = read_signature(native.compiled)
        self.native = native
        self.heap = heap
        self.shared_spans = np.array(native.info.shared_spans, np.uint32)
        self.variables = _place_variables(heap, bytes.fromhex(native.info.module_image))
        self._architecture = architecture
        self._static_shared = native.info.static_shared_bytes
        self._allowed_shared = DEFAULT_SHARED_LIMIT - self._static_shared

    def allow_shared(self, nbytes: int) -> None:
        limit = _SHARED_KIB.get(self._architecture, 99) * 1024
        if not 0 <= nbytes <= limit - self._static_shared:
            raise self.refusal(
                f"{nbytes} dynamic and {self._static_shared} static bytes of shared memory exceed "
                f"the {limit} of sm_{self._architecture}"
            )
        self._allowed_shared = max(self._allowed_shared, nbytes)

    def encode(self, layout: TmaLayout, address: int) -> bytes:
        return encode_tensor_map(layout, address)

    def refusal(self, detail: str) -> KernelFault:
        return KernelFault(FaultKind.INVALID_LAUNCH, detail, self.name)

    def validate(self, launch: BoundLaunch) -> None:
        info = self.native.info
        for what, sizes, limits in (("grid", launch.grid, _MAX_GRID), ("block", launch.block, _MAX_BLOCK)):
            if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
                raise self.refusal(f"the {what} {sizes} is not between (1, 1, 1) and {limits}")
        most = min(info.max_threads or _MAX_THREADS, _MAX_THREADS)
        if math.prod(launch.block) > most:
            raise self.refusal(f"the block {launch.block} has more than the {most} threads allowed")
        if info.required_block and tuple(launch.block) != tuple(info.required_block):
            raise self.refusal(f"the block {launch.block} is not the required {tuple(info.required_block)}")
        if not 1 <= info.cluster_size <= _MAX_CLUSTER_SIZE:
            raise self.refusal(f"a cluster has 1 to {_MAX_CLUSTER_SIZE} blocks, not {info.cluster_size}")
        if launch.grid[0] % info.cluster_size:
            raise self.refusal(f"the grid {launch.grid} is no multiple of the cluster of {info.cluster_size}")
        if self._static_shared > DEFAULT_SHARED_LIMIT:
            raise self.refusal(f"{self._static_shared} bytes of static shared memory exceed 48 KiB")
        if not 0 <= launch.shared_bytes <= self._allowed_shared:
            raise self.refusal(
                f"{launch.shared_bytes} bytes of dynamic shared memory exceed the {self._allowed_shared} "
                "allowed; opt in with allow_shared"
            )
        expected = self.signature[-1].offset + self.signature[-1].nbytes if self.signature else 0
        if len(launch.arguments) != expected:
            raise self.refusal(
                f"{len(launch.arguments)} bytes of arguments were passed, but its "
                f"{len(self.signature)} parameters take {expected}"
            )
        if expected > _MAX_PARAMETER_BYTES:
            raise self.refusal(f"its parameters take {expected} bytes, more than {_MAX_PARAMETER_BYTES}")
        for region in launch.regions:
            if region.pointer_at is not None and not 0 <= region.pointer_at <= expected - 8:
                raise self.refusal(f"the pointer to {region.name} lies outside the arguments")


def _place_variables(heap: Heap, image: bytes) -> Region:
    """Copy the module's .global and .const variables into memory that lasts as long as the device."""
    start = 0
    if image:
        allocation = heap.allocate(len(image))
        start = allocation.start
        heap.view(start, len(image)).data[:] = image
        allocation.states(start, len(image)).fill(DEFINED)
    return Region("the module's variables", start, len(image), Access.UPDATE, None, is_constant=True)
