"""A non-blocking CUDA stream."""

import contextlib
import ctypes
import functools
import os
import time
from collections.abc import Callable
from typing import Any

from ep_cuda.device import dlpack
from ep_cuda.device.gpu.calls import Calls, checked
from ep_cuda.device.gpu.cublaslt import CublasLtFunction
from ep_cuda.device.gpu.function import GpuFunction
from ep_cuda.device.gpu.graphs import Conditional, Copy, Executable, Work
from ep_cuda.device.interface import BoundLaunch, Bytes, ConditionalNode, Event, Graph, Order, Stream, chain

_LONGEST_PITCH = 2**31 - 1
_NOT_READY = 600
_SPINNING_SECONDS = 0.001  # no sleep is shorter than about 60 microseconds


class GpuStream(Stream):
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._runtime = runtime = calls.runtime
        self._recorded: list[Work] | None = None
        self._may_overlap = False  # whether the last work is a kernel that the next may start beside
        with calls.to("create a stream"):
            self.handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
            calls.release_with(self, runtime.streamDestroy, self.handle)

    def _to(self, action: str) -> contextlib.AbstractContextManager[None]:
        self._may_overlap = False
        return self._calls.to(action)

    def upload(self, address: int, host: Bytes) -> None:
        self._copy(Copy(address, host.ctypes.data, host.nbytes, self._runtime.memcpyHostToDevice))

    def download(self, host: Bytes, address: int) -> None:
        self._copy(Copy(host.ctypes.data, address, host.nbytes, self._runtime.memcpyDeviceToHost))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._copy(Copy(target, source, nbytes, self._runtime.memcpyDeviceToDevice))

    def _copy(self, copy: Copy) -> None:
        if copy.nbytes and self._recorded is not None:
            self._recorded.append(copy)
        elif copy.nbytes:
            with self._to(f"copy {copy.nbytes} bytes"):
                self._runtime.memcpyAsync(copy.target, copy.source, copy.nbytes, copy.kind, self.handle)

    def copy_rows(self, target: tuple[int, int], source: tuple[int, int], nbytes: int, rows: int) -> None:
        if rows == 1 or max(target[1], source[1]) > _LONGEST_PITCH or self._recorded is not None:
            super().copy_rows(target, source, nbytes, rows)
        elif nbytes and rows:
            with self._to(f"copy {rows} rows of {nbytes} bytes"):
                kind = self._runtime.memcpyDeviceToDevice
                self._runtime.memcpy2DAsync(*target, *source, nbytes, rows, kind, self.handle)

    def borrow(self, array: Any) -> dlpack.ImportedArray:
        with self._to("take an array through DLPack"):
            return dlpack.borrow(array, self.handle)

    def wait_for(self, handle: int) -> None:
        runtime = self._runtime
        with self._to("wait for another stream"):
            event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
            try:
                runtime.eventRecord(event, handle)
                runtime.streamWaitEvent(self.handle, event)
            finally:
                self._calls.release(runtime.eventDestroy, event)

    def launch(self, launch: BoundLaunch) -> None:
        function, may_overlap = launch.function, self._may_overlap
        if self._recorded is not None:
            self._recorded.append(launch)
            return
        if isinstance(function, CublasLtFunction):
            self._may_overlap = False
            function.enqueue(launch.arguments, self.handle)
            return
        assert isinstance(function, GpuFunction)
        table = function.kernel_params(launch.arguments)
        with self._to(f"launch {function.name}"):
            if may_overlap and function.uses_pdl:
                self._launch_with_pdl(launch, function.handle, ctypes.addressof(table))
            else:
                sizes = *launch.grid, *launch.block, launch.shared_bytes
                self._calls.cuda.driver.launchKernel(
                    function.handle, *sizes, self.handle, ctypes.addressof(table), 0
                )
        self._may_overlap = function.uses_pdl

    def _launch_with_pdl(self, launch: BoundLaunch, function: int, table: int) -> None:
        config = self._pdl_config
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
        config.sharedMemBytes = launch.shared_bytes
        checked(self._calls.driver.cuLaunchKernelEx(config, function, table, 0))

    @functools.cached_property
    def _pdl_config(self) -> Any:
        driver = self._calls.driver
        attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.hStream, config.attrs, config.numAttrs = self.handle, [attribute], 1
        return config

    def capture(self, enqueue: Callable[[], None], after: Order | None = None) -> Graph:
        work = self._record_work(enqueue)
        after = chain(len(work)) if after is None else after
        return Graph(functools.partial(self._replay, Executable(self._calls, self.handle, work, after)))

    def _record_work(self, enqueue: Callable[[], None]) -> list[Work]:
        outer, work = self._recorded, list[Work]()
        try:
            self._recorded = work
            enqueue()
        finally:
            self._recorded = outer
        return work

    def add_conditional(self, node: ConditionalNode) -> None:
        assert self._recorded is not None
        bodies = [(self._record_work(body.enqueue), body.after) for body in (node.then, node.otherwise)]
        self._recorded.append(Conditional(node.flag, node.repeats, node.setter, bodies))

    def poll(self, seconds: float) -> bool:
        """Python takes no signal inside a call of CUDA. Sleeping adds a sixteenth to the wait at most."""
        start = time.perf_counter()
        while True:
            self._may_overlap = False
            is_done = self._is_done(self._runtime.streamQuery, self.handle)
            waited = time.perf_counter() - start
            if is_done or waited >= seconds:
                return is_done
            if waited < _SPINNING_SECONDS:
                os.sched_yield()
            else:
                time.sleep(waited / 16)

    def _replay(self, executable: Executable) -> None:
        with self._to("launch a graph"):
            self._runtime.graphLaunch(executable.handle, self.handle)

    def synchronize(self) -> None:
        with self._to("finish its work"):
            self._runtime.streamSynchronize(self.handle)

    def create_event(self) -> Event:
        runtime = self._runtime
        with self._to("create an event"):
            handle = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
            event = Event(
                functools.partial(self._record, handle),
                functools.partial(self._await, handle),
                functools.partial(self._is_done, runtime.eventQuery, handle),
                functools.partial(self._hold, handle),
            )
            self._calls.release_with(event, runtime.eventDestroy, handle)
        return event

    def _record(self, event: int) -> None:
        with self._to("record an event"):
            self._runtime.eventRecord(event, self.handle)

    def _await(self, event: int) -> None:
        with self._to("finish its work"):
            self._runtime.eventSynchronize(event)

    def _is_done(self, query: Callable[[int], int], handle: int) -> bool:
        with self._calls.to("finish its work"):
            status = query(handle)  # CuPy returns it, and raises nothing
            if status not in (0, _NOT_READY):
                raise self._runtime.CUDARuntimeError(status)
        return not status

    def _hold(self, event: int, stream: int) -> None:
        with self._calls.to("make a stream wait"):
            self._runtime.streamWaitEvent(stream, event)

    def elapsed_ms(self, enqueue: Callable[[], None]) -> float:
        runtime, release = self._runtime, self._calls.release
        with self._to("time its work"), contextlib.ExitStack() as events:
            events.callback(release, runtime.eventDestroy, start := runtime.eventCreate())
            events.callback(release, runtime.eventDestroy, end := runtime.eventCreate())
            runtime.eventRecord(start, self.handle)
            enqueue()
            self._may_overlap = False
            runtime.eventRecord(end, self.handle)
            runtime.eventSynchronize(end)
            return float(runtime.eventElapsedTime(start, end))
