"""The orders in which a graph's nodes may run, and the conflicts between those that have no order."""

import bisect
import graphlib
import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

from ep_cuda.device.emulator.faults import FaultKind, KernelFault
from ep_cuda.device.interface import Access, Order, Region


@dataclass
class Node:
    # Gives the work of one replay. Told that it runs out of order, it marks no new buffer as unwritten.
    prepare: Callable[[bool], Callable[[], None]]
    name: str
    regions: Callable[[], Sequence[Region]]  # the device memory that it may touch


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
