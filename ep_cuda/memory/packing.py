"""Offsets in one arena for blocks with known lifetimes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ep_cuda.device.interface import ALIGNMENT


@dataclass(slots=True, eq=False)
class Block:
    nbytes: int
    first: int
    last: int
    offset: int | None = None  # set beforehand for a block that cannot move


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def pack(blocks: Sequence[Block]) -> dict[Block, int]:
    """Largest first, each into the tightest gap among the blocks that it coexists with."""
    neighbours = _neighbours(blocks)
    offsets = {block: block.offset for block in blocks if block.offset is not None}
    for block in sorted(blocks, key=lambda block: (-block.nbytes, block.first)):
        if block in offsets:
            continue
        gaps, end = [], 0
        for start, nbytes in sorted([(offsets[n], n.nbytes) for n in neighbours[block] if n in offsets]):
            if start - end >= block.nbytes:
                gaps.append((start - end, end))
            if start + nbytes > end:
                end = aligned(start + nbytes)
        offsets[block] = min(gaps)[1] if gaps else end
    return offsets


def peak_bytes(blocks: Sequence[Block]) -> int:
    """The most bytes alive at once: no packing can need fewer."""
    changes = [(block.first, block.nbytes) for block in blocks]
    changes += [(block.last + 1, -block.nbytes) for block in blocks]
    return max(itertools.accumulate([change for _, change in sorted(changes)], initial=0))


def _neighbours(blocks: Sequence[Block]) -> dict[Block, list[Block]]:
    neighbours: dict[Block, list[Block]] = {}
    alive: list[Block] = []
    for block in sorted(blocks, key=lambda block: block.first):
        alive = [other for other in alive if other.last >= block.first]
        neighbours[block] = list(alive)
        for other in alive:
            neighbours[other].append(block)
        alive.append(block)
    return neighbours
