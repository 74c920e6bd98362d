"""Streams and graphs. Work runs as late as CUDA allows, so that a missing synchronisation shows."""

import threading
import time
from collections.abc import Callable

import numpy as np

from ep_cuda.core.errors import DeviceError
from ep_cuda.device.emulator.faults import FaultKind, KernelFault
from ep_cuda.device.emulator.heap import DEFINED, Allocation, Heap
from ep_cuda.device.emulator.pinned import refer_to_pinned
from ep_cuda.device.interface import BoundLaunch, Bytes, Graph, Stream

Work = Callable[[], None]


class _Captures(threading.local):
    open = 0  # by the current thread


_captures = _Captures()


def refuse_during_capture(action: str) -> None:
    if _captures.open:
        raise KernelFault(FaultKind.INVALID_CAPTURE, f"a thread may not {action} while it captures a stream")


class EmulatedGraph(Graph):
    def __init__(self, stream: "EmulatedStream", work: list[Work]) -> None:
        self._stream = stream
        self._work = work

    def replay(self) -> None:
        if self._stream.capturing:
            raise KernelFault(FaultKind.INVALID_CAPTURE, "a graph cannot be replayed into a capture")
        self._stream.queue += self._work


class EmulatedStream(Stream):
    def __init__(self, heap: Heap, prepare: Callable[[BoundLaunch], Work]) -> None:
        self.queue: list[Work] = []
        self.capturing = False
        self._heap = heap
        self._prepare = prepare

    def upload(self, address: int, host: Bytes) -> None:
        if not (nbytes := host.nbytes):
            return
        target = self._heap.find(address, nbytes, "the target of an upload")
        # CUDA stages pageable memory before the call returns.
        source = self._refer_to(host, np.copy)

        def work() -> None:
            self._bytes(target, address, nbytes)[:] = source()
            target.states(address, nbytes).fill(DEFINED)

        self.queue.append(work)

    def download(self, host: Bytes, address: int) -> None:
        if not (nbytes := host.nbytes):
            return
        if not host.flags.writeable:
            raise DeviceError("A download needs a writeable host array.")
        source = self._heap.find(address, nbytes, "the source of a download")
        target = self._refer_to(host, np.asarray)
        self.queue.append(lambda: np.copyto(target(), self._bytes(source, address, nbytes)))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if not nbytes:
            return
        to = self._heap.find(target, nbytes, "the target of a copy")
        from_ = self._heap.find(source, nbytes, "the source of a copy")
        if 0 < abs(target - source) < nbytes:
            raise KernelFault(FaultKind.GLOBAL_RACE, "the source and the target of a copy overlap")

        def work() -> None:
            self._bytes(to, target, nbytes)[:] = self._bytes(from_, source, nbytes)
            to.states(target, nbytes)[:] = from_.states(source, nbytes)

        self.queue.append(work)

    def launch(self, launch: BoundLaunch) -> None:
        self.queue.append(self._prepare(launch))

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        if self.capturing:
            raise KernelFault(FaultKind.INVALID_CAPTURE, "the stream is already being captured")
        earlier, self.queue, self.capturing = self.queue, [], True
        _captures.open += 1
        try:
            enqueue()
            return EmulatedGraph(self, self.queue)
        finally:
            _captures.open -= 1
            self.queue, self.capturing = earlier, False

    def synchronize(self) -> None:
        """After a fault the rest of the queue is dropped, and the stream stays usable."""
        refuse_during_capture("synchronise")
        queue, self.queue = self.queue, []
        for work in queue:
            work()

    def elapsed_ms(self, enqueue: Callable[[], None]) -> float:
        self.synchronize()
        enqueue()
        start = time.perf_counter()
        self.synchronize()
        return 1000 * (time.perf_counter() - start)

    def _refer_to(self, host: Bytes, hold_pageable: Callable[[Bytes], Bytes]) -> Callable[[], Bytes]:
        if host.dtype != np.uint8 or host.ndim != 1 or not host.flags.c_contiguous:
            raise DeviceError("A copy needs a one-dimensional, contiguous host array of bytes.")
        if pinned := refer_to_pinned(host):
            return pinned
        if self.capturing:
            raise KernelFault(FaultKind.INVALID_CAPTURE, "a captured copy needs pinned host memory")
        held = hold_pageable(host)
        return lambda: held

    def _bytes(self, allocation: Allocation, address: int, nbytes: int) -> Bytes:
        if allocation.freed:
            detail = f"the memory at {address:#x} was freed after a copy of it was enqueued or captured"
            raise KernelFault(FaultKind.FREED_MEMORY, detail)
        return self._heap.view(address, nbytes)
