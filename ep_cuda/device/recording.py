"""A device that executes nothing and counts what it is asked, for measuring the host's share of a run."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from ep_cuda.device.compiler import compile_kernels
from ep_cuda.device.interface import (
    BoundLaunch,
    Bytes,
    ConditionalNode,
    Device,
    Event,
    Function,
    Graph,
    Memory,
    Order,
    Stream,
)
from ep_cuda.device.kernel import CompiledKernel, Kernel, read_signature
from ep_cuda.device.tensor_map import TENSOR_MAP_BYTES, TmaLayout


class RecordedFunction(Function):
    def __init__(self, compiled: CompiledKernel) -> None:
        self.name = compiled.name
        self.signature = read_signature(compiled)

    def encode(self, layout: TmaLayout, address: int) -> bytes:
        return bytes(TENSOR_MAP_BYTES)


class RecordingStream(Stream):
    def __init__(self, calls: Counter[str]) -> None:
        self._calls = calls
        self._captured_words: list[Bytes] | None = None  # those that the graph being captured downloads

    def upload(self, address: int, host: Bytes) -> None:
        self._calls["upload"] += 1

    def download(self, host: Bytes, address: int) -> None:
        self._calls["download"] += 1
        host[:] = 0
        if self._captured_words is not None and host.size <= 8:
            self._captured_words.append(host)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._calls["copy"] += 1

    def launch(self, launch: BoundLaunch) -> None:
        self._calls["launch"] += 1

    def capture(self, enqueue: Callable[[], None], after: Order | None = None) -> Graph:
        self._calls["capture"] += 1
        words: list[Bytes] = []
        self._captured_words = words
        try:
            enqueue()
        finally:
            self._captured_words = None
        return Graph(functools.partial(self._replay, words))

    def add_conditional(self, node: ConditionalNode) -> None:
        self._calls["conditional"] += 1
        node.then.enqueue()
        node.otherwise.enqueue()

    def poll(self, seconds: float) -> bool:
        self.synchronize()
        return True

    def _replay(self, words: list[Bytes]) -> None:
        """The host acts on single words, such as a count. Clearing more would add to its time."""
        self._calls["replay"] += 1
        for word in words:
            word.fill(0)

    def synchronize(self) -> None:
        self._calls["synchronize"] += 1

    def create_event(self) -> Event:
        record, wait = (functools.partial(self._count, call) for call in ("record", "wait"))
        return Event(record, wait, lambda: True, lambda handle: self._count("hold"))

    def _count(self, call: str) -> None:
        self._calls[call] += 1

    def elapsed_ms(self, enqueue: Callable[[], None]) -> float:
        enqueue()
        return 0.0


class RecordingDevice(Device):
    """Plans as for an H100 by default. Kernels are compiled, for their signatures; outputs mean nothing."""

    name = "recording device"
    multiprocessors = 132

    def __init__(self, architecture: int = 90, *, cubins: bool = False) -> None:
        """With `cubins`, compiling takes as long as it does for a GPU."""
        self.architecture, self.is_card = architecture, cubins
        self.calls: Counter[str] = Counter()
        self.functions: dict[Kernel, Function] = {}
        self._addresses = itertools.count(2**40, 2**40)

    def load(self, kernels: Sequence[Kernel]) -> list[Function]:
        missing = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self.functions]
        built = compile_kernels(missing, self.architecture, cubin=self.is_card)
        self.functions.update(zip(missing, map(RecordedFunction, built), strict=True))
        return [self.functions[kernel] for kernel in kernels]

    def allocate(self, nbytes: int) -> Memory:
        self.calls["allocate"] += 1
        return Memory(next(self._addresses), nbytes, lambda: self.calls.update(["free"]))

    def allocate_pinned(self, nbytes: int) -> Bytes:
        self.calls["allocate_pinned"] += 1
        return np.zeros(nbytes, np.uint8)

    def allocate_mapped(self, nbytes: int) -> tuple[Bytes, int]:
        return self.allocate_pinned(nbytes), next(self._addresses)

    def create_stream(self) -> Stream:
        return RecordingStream(self.calls)
