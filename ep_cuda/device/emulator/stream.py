"""Streams and graphs. Work runs as late as CUDA allows, so that a missing synchronisation shows."""

import collections
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ep_cuda.core.errors import DeviceError
from ep_cuda.device.emulator.faults import FaultKind, KernelFault
from ep_cuda.device.emulator.graph import EmulatedGraph, Node, conditional_node
from ep_cuda.device.emulator.graph import Work as Work
from ep_cuda.device.emulator.heap import DEFINED, Allocation, Heap
from ep_cuda.device.emulator.pinned import weak_pinned
from ep_cuda.device.interface import (
    Access,
    BoundLaunch,
    Bytes,
    ConditionalNode,
    Event,
    Graph,
    Order,
    Region,
    Stream,
    chain,
)


class _Captures(threading.local):
    open = 0  # by the current thread


_captures = _Captures()


def refuse_during_capture(action: str) -> None:
    if _captures.open:
        raise KernelFault(FaultKind.INVALID_CAPTURE, f"a thread may not {action} while it captures a stream")


class EmulatedStream(Stream):
    def __init__(self, heap: Heap, prepare: Callable[[BoundLaunch], Work], checks: bool, seed: int) -> None:
        self.queue: collections.deque[Work] = collections.deque()  # the first may be running
        self._rest: Iterator[bool] | None = None  # of the first
        self._done = 0  # all work that has left the queue
        # Any thread may wait for an event, and does the work that is due.
        self._lock = threading.RLock()
        self._runner: object = None
        self._progress = threading.Condition(self._lock)
        self._checks, self._seed = checks, seed
        self._heap = heap
        self._prepare = prepare
        self._captured: list[Node] | None = None

    def _add_copy(
        self, work: Work, nbytes: int, *, source: int | None = None, target: int | None = None
    ) -> None:
        if self._captured is None:
            self.queue.append(work)
            return
        sides = ("its source", source, Access.READ), ("its target", target, Access.WRITE)
        regions = [Region(name, at, nbytes, access, None) for name, at, access in sides if at is not None]
        self._captured.append(Node(lambda _: work, "a copy", lambda: regions))

    def upload(self, address: int, host: Bytes) -> None:
        if not (nbytes := host.nbytes):
            return
        target = self._heap.find(address, nbytes, "the target of an upload")
        # CUDA stages pageable memory before the call returns.
        source = self._host_array(host, np.copy)

        def work() -> None:
            self._bytes(target, address, nbytes)[:] = source()
            target.states(address, nbytes).fill(DEFINED)

        self._add_copy(work, nbytes, target=address)

    def download(self, host: Bytes, address: int) -> None:
        if not (nbytes := host.nbytes):
            return
        if not host.flags.writeable:
            raise DeviceError("A download needs a writeable host array.")
        source = self._heap.find(address, nbytes, "the source of a download")
        target = self._host_array(host, np.asarray)
        self._add_copy(
            lambda: np.copyto(target(), self._bytes(source, address, nbytes)), nbytes, source=address
        )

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

        self._add_copy(work, nbytes, source=source, target=target)

    def launch(self, launch: BoundLaunch) -> None:
        prepare = self._prepare
        if self._captured is None:
            self.queue.append(prepare(launch))
            return
        steady = None if launch.more_regions else prepare(launch)

        def for_replay(is_out_of_order: bool) -> Work:
            if is_out_of_order and launch.undefined:
                unmarked = replace(launch, undefined=())
                return (lambda: prepare(unmarked)()) if steady else prepare(unmarked)
            return steady or prepare(launch)

        self._captured.append(Node(for_replay, launch.function.name, launch.current_regions))

    def capture(self, enqueue: Callable[[], None], after: Order | None = None) -> Graph:
        if self._captured is not None:
            raise KernelFault(FaultKind.INVALID_CAPTURE, "the stream is already being captured")
        graph = self._record(enqueue, after)

        def replay() -> None:
            if self._captured is not None:
                raise KernelFault(FaultKind.INVALID_CAPTURE, "a graph cannot be replayed into a capture")
            self.queue.extend(graph.prepare())

        return Graph(replay)

    def _record(self, enqueue: Callable[[], None], after: Order | None) -> EmulatedGraph:
        outer, nodes = self._captured, list[Node]()
        self._captured = nodes
        _captures.open += 1
        try:
            enqueue()
        finally:
            _captures.open -= 1
            self._captured = outer
        return EmulatedGraph(nodes, chain(len(nodes)) if after is None else after, self._checks, self._seed)

    def add_conditional(self, node: ConditionalNode) -> None:
        if self._captured is None:
            raise KernelFault(FaultKind.INVALID_CAPTURE, "only a graph can hold a conditional node")
        bodies = [self._record(*body) for body in (node.then, node.otherwise)]
        self._captured.append(conditional_node(node, bodies, self._heap, self._prepare))

    @property
    def position(self) -> int:
        """How much work has ever been queued."""
        with self._lock:
            return self._done + len(self.queue)

    def synchronize(self) -> None:
        self.run_until(self.position)

    def poll(self, seconds: float) -> bool:
        self.run_until(position := self.position, time.perf_counter() + seconds)
        return self._done >= position

    def run_until(self, position: int, deadline: float = math.inf) -> None:
        """After a fault the rest of the queue is dropped, and the stream stays usable."""
        refuse_during_capture("synchronise")
        while self._done < position:
            self._advance(position, object())
            if time.perf_counter() > deadline:
                break

    def _advance(self, position: int, runner: object) -> None:
        has_failed = True
        try:
            with self._lock:
                if self._done >= position:
                    return
                if self._runner is not None:
                    self._progress.wait()
                    return
                self._runner = runner
            # A conditional node stays at the head of the queue, and does one launch at a time.
            self._rest = self._rest or self.queue[0]()
            if self._rest and not next(self._rest, False):
                self._rest = None
            has_failed = False
        finally:
            with self._lock:
                if self._runner is runner:
                    self._runner, gone = None, []
                    self._rest = None if has_failed else self._rest
                    for _ in range(len(self.queue) if has_failed else self._rest is None):
                        self._done += 1
                        gone.append(self.queue.popleft())
                    self._progress.notify_all()

    def create_event(self) -> Event:
        """No other library has a stream here, so whatever must wait for it does so at once."""
        point = [0]

        def wait(handle: int = 0) -> None:
            self.run_until(point[0])

        return Event(lambda: point.__setitem__(0, self.position), wait, lambda: self._done >= point[0], wait)

    def elapsed_ms(self, enqueue: Callable[[], None]) -> float:
        self.synchronize()
        enqueue()
        start = time.perf_counter()
        self.synchronize()
        return 1000 * (time.perf_counter() - start)

    def _host_array(self, host: Bytes, hold_pageable: Callable[[Bytes], Bytes]) -> Callable[[], Bytes]:
        if host.dtype != np.uint8 or host.ndim != 1 or not host.flags.c_contiguous:
            raise DeviceError("A copy needs a one-dimensional, contiguous host array of bytes.")
        if pinned := weak_pinned(host):
            return pinned
        if self._captured is not None:
            raise KernelFault(FaultKind.INVALID_CAPTURE, "a captured copy needs pinned host memory")
        held = hold_pageable(host)
        return lambda: held

    def _bytes(self, allocation: Allocation, address: int, nbytes: int) -> Bytes:
        if allocation.freed:
            detail = f"the memory at {address:#x} was freed after a copy of it was enqueued or captured"
            raise KernelFault(FaultKind.FREED_MEMORY, detail)
        return self._heap.view(address, nbytes)
