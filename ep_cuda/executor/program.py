"""A program: segments of launches, joined at the points where the host must step in.

What follows such a point depends on what the host finds there, so a program is a tree whose branches
are specialised as runs first reach them. A segment never changes once it is built.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ep_cuda.core.sizes import Bindings
from ep_cuda.core.tensor import Buffer, Tensor, Value
from ep_cuda.device.launch import Launch
from ep_cuda.executor.analysis import Analysis
from ep_cuda.executor.facts import Task
from ep_cuda.memory.planner import MemoryPlan, Place

_CACHED_SEGMENTS = 64


class Route:
    """The tasks that some outputs need, in order."""

    def __init__(self, analysis: Analysis, outputs: Sequence[ir.Value]) -> None:
        self.analysis = analysis
        self.outputs = tuple(outputs)
        needed, tasks = set(outputs), []
        for task in reversed(analysis.tasks):
            if not needed.isdisjoint(task.node.outputs):
                needed.update(task.node.reads)
                tasks.append(task)
        self.tasks = tasks[::-1]
        # The position of the last task that needs a value at all, and of the last that needs its elements.
        self.last_use: dict[ir.Value, int] = {}
        self.last_read: dict[ir.Value, int] = {}
        for position, task in enumerate(self.tasks):
            self.last_use |= dict.fromkeys(task.node.reads, position)
            if task.reads_elements:
                self.last_read |= dict.fromkeys(task.node.reads, position)
        for uses in (self.last_use, self.last_read):
            uses |= dict.fromkeys(outputs, len(self.tasks))
        self.keyed_inputs = tuple(port.value in analysis.wanted_on_host for port in analysis.ports)


@dataclass(frozen=True)
class Frontier:
    """Where specialising stopped, with all that it needs to go on."""

    position: int
    values: Mapping[ir.Value, Value]
    sizes: Bindings
    # False once a guard has failed: the symbolic shapes from there on do not describe these inputs.
    trusts_symbols: bool
    places: Mapping[Buffer, Place]


class SegmentCache:
    """Segments by key. The least recently used one makes room."""

    def __init__(self) -> None:
        self._segments: OrderedDict[Hashable, Segment] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, build: Callable[[], "Segment"]) -> "Segment":
        with self._lock:
            segment = self._segments.get(key)
            if segment is not None:
                self._segments.move_to_end(key)
                return segment
        segment = build()
        with self._lock:
            segment = self._segments.setdefault(key, segment)
            if len(self._segments) > _CACHED_SEGMENTS:
                self._segments.popitem(last=False)
        return segment


@dataclass(frozen=True, eq=False)
class Pause:
    """The host takes `reads`, runs `tasks` (perhaps none) on them, and hands `yields` to the next segment."""

    reads: tuple[ir.Value, ...]
    tasks: tuple[Task, ...]
    releases: tuple[tuple[ir.Value, ...], ...]  # for each task, the values that it is the last to need
    yields: tuple[ir.Value, ...]
    keyed: tuple[bool, ...]  # for each yield, whether the next segment depends on its elements
    frontier: Frontier
    successors: SegmentCache = field(default_factory=SegmentCache)

    def resume(
        self, fetched: Sequence[Any], compute: Callable[[Task, Mapping[ir.Value, Any]], list[Any]]
    ) -> list[Any]:
        values = dict(zip(self.reads, fetched, strict=True))
        for task, releases in zip(self.tasks, self.releases, strict=True):
            values.update(zip(task.node.outputs, compute(task, values), strict=True))
            for value in releases:
                del values[value]
        return [values[value] for value in self.yields]


@dataclass(frozen=True, eq=False)
class Segment:
    launches: tuple[Launch, ...]
    launch_nodes: tuple[str, ...]
    faults: tuple[str, ...]
    draws_numbers: bool
    memory: MemoryPlan
    inherited: Mapping[Buffer, Place]  # left on the device by earlier segments
    uploads: tuple[Buffer, ...]
    constants: tuple[Buffer, ...]
    results: tuple[Value, ...]  # the outputs, or the pause's reads; their tensors are dense
    downloads: tuple[Tensor, ...]  # those of the results that only the device has
    inplace: tuple[dict[str, str], ...]
    refused_inplace: tuple[dict[str, str], ...]
    pause: Pause | None

    @property
    def uses_device(self) -> bool:
        return bool(self.launches or self.downloads)
