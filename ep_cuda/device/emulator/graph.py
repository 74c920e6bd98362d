"""The orders in which a graph's nodes may run, and the conflicts between those that have no order."""

import bisect
import functools
import graphlib
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

from ep_cuda.device.conditionals import HANDLE_BYTES, setter_launch
from ep_cuda.device.emulator.faults import FaultKind, KernelFault
from ep_cuda.device.emulator.heap import Heap
from ep_cuda.device.interface import Access, BoundLaunch, ConditionalNode, Memory, Order, Region, chain

# Work that may take for ever returns an iterator, which does it in steps and yields True after each.
Work = Callable[[], Iterator[bool] | None]


@dataclass
class Node:
    # Gives the work of one replay. Told that it runs out of order, it marks no new buffer as unwritten.
    prepare: Callable[[bool], Work]
    name: str
    regions: Callable[[], Sequence[Region]]  # the device memory that it may touch


class EmulatedGraph:
    def __init__(self, nodes: Sequence[Node], after: Order, checks: bool, seed: int) -> None:
        if len(after) != len(nodes) or any(not 0 <= n < index for index, x in enumerate(after) for n in x):
            raise KernelFault(FaultKind.INVALID_CAPTURE, "the edges do not fit the graph's nodes")
        self.nodes, self._after, self._random = nodes, after, Random(seed)
        self._may_race = checks and list(after) != chain(len(nodes))

    def prepare(self) -> Iterator[Work]:
        """Each replay draws an order that the edges allow. With checks, the first looks for races."""
        if self._may_race:
            check_for_races(self.nodes, self._after)
            self._may_race = False
        latest = -1
        for index in shuffled(self._after, self._random):
            latest = max(latest, index)
            # A later launch may have written another part of the new buffer already.
            yield self.nodes[index].prepare(index < latest)


def in_steps(works: Iterable[Work]) -> Iterator[bool]:
    for work in works:
        yield from work() or (True,)


def conditional_node(
    node: ConditionalNode, bodies: Sequence[EmulatedGraph], heap: Heap, prepare: Callable[[BoundLaunch], Work]
) -> Node:
    """As on a GPU, the setter's kernel decides. A handle is the address of its value."""
    allocation = heap.allocate(2 * HANDLE_BYTES)
    handles = Memory(allocation.start, allocation.nbytes, functools.partial(heap.release, allocation))
    setter = setter_launch(node.setter, node.flag, handles.address, handles.address + HANDLE_BYTES)
    set_handles = prepare(setter)

    def is_set(which: int) -> bool:
        return bool(heap.view(handles.address + which * HANDLE_BYTES, HANDLE_BYTES).any())

    def run(then: Sequence[Work], otherwise: Sequence[Work]) -> Iterator[bool]:
        set_handles()
        while is_set(0):
            yield from in_steps(then)
            if not node.repeats:
                break
            set_handles()
        if is_set(1):
            yield from in_steps(otherwise)

    def regions() -> list[Region]:
        return [*setter.regions, *(found for body in bodies for x in body.nodes for found in x.regions())]

    def for_replay(is_out_of_order: bool) -> Work:
        return functools.partial(run, *(list(body.prepare()) for body in bodies))

    return Node(for_replay, "a conditional node", regions)


def shuffled(after: Order, random: Random) -> Iterator[int]:
    """A topological order. The nodes that are ready go by a rank that is drawn once."""
    ranks, sorter = [random.random() for _ in after], graphlib.TopologicalSorter(dict(enumerate(after)))
    sorter.prepare()
    ready: list[tuple[float, int]] = []
    while sorter.is_active():
        for node in sorter.get_ready():
            heapq.heappush(ready, (ranks[node], node))
        yield (node := heapq.heappop(ready)[1])
        sorter.done(node)


def check_for_races(nodes: Sequence[Node], after: Order) -> None:
    """Raises if a node writes what another touches, and neither waits for the other.

    Two writes with gaps may interleave, as the parts of a Concat do. Those are left to the shuffling.
    """
    touched = [node.regions() for node in nodes]
    edges = sorted({edge for regions in touched for r in regions for edge in (r.start, r.start + r.nbytes)})
    # For the bytes from each edge to the next: the nodes that read, write, and write with gaps, as bits.
    users = [[0, 0, 0] for _ in edges]
    ancestors: list[int] = []
    for index, (node, awaited) in enumerate(zip(nodes, after, strict=True)):
        ordered = 1 << index
        for earlier in awaited:
            ordered |= ancestors[earlier]
        ancestors.append(ordered)
        for region in touched[index]:
            role = 0 if region.access is Access.READ else 2 if region.has_gaps else 1
            first, last = (bisect.bisect_left(edges, region.start + n) for n in (0, region.nbytes))
            for piece in users[first:last]:
                reads, writes, gapped = piece
                if unordered := (writes | (reads if role else 0) | (gapped if role < 2 else 0)) & ~ordered:
                    other = unordered.bit_length() - 1
                    raise KernelFault(
                        FaultKind.GLOBAL_RACE,
                        f"node {index} of a graph {'writes' if role else 'reads'} {region.name} without "
                        f"waiting for node {other}, {nodes[other].name}, which uses the same bytes",
                        node.name,
                    )
                piece[role] |= 1 << index
