"""A program: segments of launches, joined at the points where the host must step in.

What follows such a point depends on what the host finds there, so a program is a tree whose branches
are specialised as runs first reach them. A segment never changes once it is built.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from ep_cuda.core.tensor import Buffer, Tensor, Value, tensors_in
from ep_cuda.device.launch import Launch
from ep_cuda.executor.program.resume import Pause
from ep_cuda.executor.program.subgraph import Subgraph
from ep_cuda.graph.ir.facts import Refusal, Task
from ep_cuda.graph.ir.model import Node
from ep_cuda.memory.ordering import Ordering, in_sequence
from ep_cuda.memory.places import Place, Slot
from ep_cuda.memory.planner import MemoryPlan
from ep_cuda.registry.base.conditionals import Conditional, straight_runs

# What segments cost to keep, counted in launches.
_SEGMENT_COST = 32
_CONSTANT_BYTES_PER_LAUNCH = 8192


# For reports: an in-place candidate's node, its inputs, and its output unless that is an inner one.
InplaceSite: TypeAlias = tuple[Node, Sequence[int], int | None]


class Setup(NamedTuple):
    """The launches that fill a segment's tables. Only its first run needs them."""

    launches: tuple[Launch, ...]
    launch_nodes: tuple[tuple[str, ...], ...]
    memory: MemoryPlan
    tables: Mapping[Buffer, Place]
    table_bytes: int


@dataclass(frozen=True, eq=False)
class Segment:
    launches: tuple[Launch, ...]
    launch_nodes: tuple[tuple[str, ...], ...]
    faults: tuple[str, ...]
    draws_numbers: bool
    memory: MemoryPlan
    uploads: tuple[Buffer, ...]
    weights: tuple[Buffer, ...]
    constants: tuple[Buffer, ...]  # those that only this segment has
    results: tuple[Value, ...]  # the outputs, or the pause's reads; those for the host are dense
    downloads: tuple[Tensor, ...]  # those of the results that only the device has
    inplace_sites: tuple[InplaceSite, ...]  # one for each of the memory plan's decisions
    left_on_device: Mapping[Tensor, tuple[int, int] | None]  # among the results, each with a KV cache's room
    setup: Setup | None = None
    pause: Pause | None = None
    lengths: range | None = None  # of the KV caches, if it serves several
    follows_counts: bool = False  # whether it serves ranges of them
    body_tasks: int = 0  # that specialising went through, in the branches and iterations that it entered
    checked: tuple[int, ...] = ()  # of `every_launch`, those that report an overflow, after the faults' words
    conditionals: tuple[Conditional, ...] = ()
    # These are for reports alone.
    subgraphs: tuple[Subgraph, ...] = ()  # the one that it starts on, and the bodies that it enters
    folded: tuple[Task, ...] = ()  # they have kernels, but the host computed them while specialising
    broken: tuple[Refusal, ...] = ()  # the assumptions for which it runs unfused tasks
    inlined: tuple[tuple[Node, str], ...] = ()  # control flow that could not stay on the device, and why

    @functools.cached_property
    def after(self) -> Sequence[tuple[int, ...]]:
        """For each launch, the earlier ones that it waits for. A shape that never recurs does not need it."""
        runs = straight_runs(self.conditionals, len(self.launches))
        orders = [Ordering(self.launches[run.start : run.stop], self.memory.places).after for run in runs]
        return orders[0] if len(orders) == 1 else in_sequence(orders)

    def part(self, start: int, stop: int) -> "Segment":
        """For a watcher: some launches that run together."""
        launches, nodes = self.launches[start:stop], self.launch_nodes[start:stop]
        return replace(self, launches=launches, launch_nodes=nodes, conditionals=())

    @property
    def needs_host(self) -> bool:
        """Whether a run cannot just be queued: the host may have to read a condition, or stop a loop."""
        return any(found.trips is None for found in self.conditionals)

    @property
    def error_words(self) -> int:
        return len(self.faults) + len(self.checked)

    @functools.cached_property
    def spent(self) -> Sequence[int]:
        """The donated values of which launches drop or move elements."""
        places = (self.memory.places[b] for launch in self.launches for b in launch.spent_buffers())
        return list(dict.fromkeys(index for slot, index in places if slot is Slot.CALLER))

    @property
    def setup_launches(self) -> tuple[Launch, ...]:
        return self.setup.launches if self.setup else ()

    @property
    def every_launch(self) -> list[tuple[Launch, tuple[str, ...]]]:
        """Of a first run, each with its nodes."""
        parts = (self.setup, self) if self.setup else (self,)
        return [pair for part in parts for pair in zip(part.launches, part.launch_nodes, strict=True)]

    @property
    def table_bytes(self) -> int:
        return self.setup.table_bytes if self.setup else 0

    @property
    def uses_device(self) -> bool:
        return bool(self.launches or self.downloads or self.left_on_device)

    @functools.cached_property
    def reads_weights_on_host(self) -> bool:
        return any(tensor.buffer.is_weight for result in self.results for tensor in tensors_in(result))

    @property
    def has_runtime_parameters(self) -> bool:
        """Whether any size or address changes between its runs."""
        return self.lengths is not None or self.follows_counts or self.memory.reaches_outside

    @property
    def cost(self) -> int:
        """A result that the host computed while specialising is kept too, though no launch reads it."""
        returned = (tensor.buffer for result in self.results for tensor in tensors_in(result))
        known = {buffer for buffer in returned if buffer.contents is not None and not buffer.is_weight}
        constant_bytes = self.table_bytes + sum(buffer.nbytes for buffer in known.union(self.constants))
        launches = len(self.launches) + len(self.setup_launches)
        return _SEGMENT_COST + launches + constant_bytes // _CONSTANT_BYTES_PER_LAUNCH
