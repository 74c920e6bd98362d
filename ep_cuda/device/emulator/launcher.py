"""Hands a launch to the runtime, and turns its report into an exception."""

import collections
import ctypes
import os
import struct
from dataclasses import dataclass
from typing import Any

from ep_cuda.device.emulator import native
from ep_cuda.device.emulator.faults import FaultKind, KernelFault
from ep_cuda.device.emulator.function import EmulatedFunction
from ep_cuda.device.emulator.heap import Allocation, Heap, host_address, reserve
from ep_cuda.device.emulator.profile import LaunchProfile, read_profile
from ep_cuda.device.emulator.translate.parser import parse
from ep_cuda.device.interface import Access, BoundLaunch, Dim3, Region
from ep_cuda.device.kernel import uses_pdl

_TAG_SHIFT = 48  # kRegionTagShift of runtime/thread.h
_MAX_TAG = (1 << 13) - 1  # leaves the top bits, which mark a word of the parameter block, alone
_BLOCK_WORD_MARK = 1 << 62  # see kernels/base/arguments.cuh
_MODES = {Access.READ: 0, Access.WRITE: 1, Access.UPDATE: 2}
_BYTES_PER_SECTOR_MAP_BYTE = 8 * 32


@dataclass(frozen=True, slots=True)
class Settings:
    check: bool
    profiles: list[LaunchProfile] | None  # where each launch adds its counts
    block_seconds: float


class PreparedLaunch:
    """A validated launch, tied to the allocations that its addresses lay in when it was enqueued."""

    def __init__(self, launch: BoundLaunch, heap: Heap, settings: Settings, runtime: ctypes.CDLL) -> None:
        function = launch.function
        if not isinstance(function, EmulatedFunction) or function.heap is not heap:
            raise KernelFault(FaultKind.INVALID_LAUNCH, "it was loaded on another device", function.name)
        function.validate(launch)
        self._launch, self._function, self._settings, self._runtime = launch, function, settings, runtime
        self._regions = [function.variables, *launch.regions]
        self._arguments = self._tag_pointers() if settings.check else bytes(launch.arguments)
        self._allocations = [self._find(region.start, region.nbytes, region.name) for region in self._regions]
        self._undefined = [
            allocation.states(start, nbytes)
            for start, nbytes in launch.undefined
            if settings.check and (allocation := self._find(start, nbytes, "an undefined range"))
        ]

    def _find(self, start: int, nbytes: int, what: str) -> Allocation | None:
        return self._function.heap.find(start, nbytes, what, self._function.name) if nbytes else None

    def _tag_pointers(self) -> bytes:
        """Put each region's number in its pointer's upper bits, where address arithmetic carries it along."""
        arguments = bytearray(self._launch.arguments)
        uses = collections.Counter(region.pointer_at for region in self._regions)
        for tag, region in enumerate(self._regions[:_MAX_TAG], 1):
            if region.pointer_at is None:
                continue
            (word,) = struct.unpack_from("Q", arguments, region.pointer_at)
            if word >> 62 == 1:
                name = f"the parameter-block word of {region.name}"
                self._regions.append(Region(name, word - _BLOCK_WORD_MARK, 8, Access.READ, None, True))
            elif 0 < word < 1 << _TAG_SHIFT and uses[region.pointer_at] == 1:
                struct.pack_into("Q", arguments, region.pointer_at, word | tag << _TAG_SHIFT)
        return bytes(arguments)

    def run(self) -> None:
        regions = (native.Region * len(self._regions))()
        for index, (region, held) in enumerate(zip(self._regions, self._allocations, strict=True)):
            if held and held.freed:
                detail = f"{region.name} was freed after this launch was enqueued or captured"
                raise KernelFault(FaultKind.FREED_MEMORY, detail, self._function.name)
            shadow = (held.start, held.reserved, held.shadow_address) if held else ()
            regions[index] = native.Region(
                region.start, region.nbytes, _MODES[region.access], *shadow, is_constant=region.is_constant
            )
        for states in self._undefined:
            states.fill(0)

        described = self._describe()
        described.regions = ctypes.addressof(regions)
        profiles = self._settings.profiles
        if profiles is not None:
            sectors_seen = reserve((self._function.heap.mask + 1) // _BYTES_PER_SECTOR_MAP_BYTE)
            described.sectors_seen = host_address(sectors_seen)
        self._runtime.ep_emulator_run(ctypes.byref(described))
        if described.report.kind:
            raise self._fault(described.report)
        if profiles is not None:
            profiles.append(read_profile(self._function.name, described.counts))

    def _describe(self) -> Any:
        function, launch, check = self._function, self._launch, self._settings.check
        block = native.Block(
            heap=function.heap.base,
            heap_mask=function.heap.mask,
            parameters=self._arguments,
            module=function.variables.start | check << _TAG_SHIFT,
            size=tuple(launch.block),
            grid=tuple(launch.grid),
            cluster_size=function.native.info.cluster_size,
            dynamic_shared_bytes=launch.shared_bytes,
        )
        return native.Launch(
            advance=function.native.advance,
            block=block,
            shared_spans=function.shared_spans.ctypes.data,
            block_seconds=self._settings.block_seconds,
            frame_bytes=function.native.frame_bytes,
            local_bytes=function.native.info.local_bytes,
            parameter_bytes=len(self._arguments),
            region_count=len(self._regions),
            shared_span_count=len(function.shared_spans),
            check=check,
            is_warp_specialised=function.native.info.is_warp_specialised,
            uses_pdl=uses_pdl(function.native.compiled),
            workers=len(os.sched_getaffinity(0)),
        )

    def _fault(self, report: Any) -> KernelFault:
        detail = report.text.decode()
        if report.region != native.NONE:
            detail = detail.replace("{}", self._regions[report.region].name)
        source = header = block = thread = None
        if report.site != native.NONE:
            source, header = parse(self._function.native.compiled.ptx).instructions[report.site].source()
        if report.block != native.NO_BLOCK:
            block = _unravel(report.block, self._launch.grid)
            thread = _unravel(report.rank, self._launch.block)
        kind = FaultKind(report.kind.decode())
        return KernelFault(kind, detail, self._function.name, source, header, block, thread)


def _unravel(linear: int, sizes: Dim3) -> Dim3:
    return linear % sizes[0], linear // sizes[0] % sizes[1], linear // (sizes[0] * sizes[1])
