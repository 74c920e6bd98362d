"""Offsets in one arena for blocks with known lifetimes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ep_cuda.device.interface import ALIGNMENT
from ep_cuda.memory.sweep import FreeSpace

# Comparing neighbours packs best, but takes quadratic time where thousands of blocks live at once.
_MOST_PAIRS = 100_000
_MOST_PAIRS_FOR_EACH_BLOCK = 32


@dataclass(slots=True, eq=False)
class Block:
    nbytes: int
    first: int
    last: int
    offset: int | None = None  # set beforehand for a block that cannot move, which is alive from the start


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def pack(blocks: Sequence[Block]) -> dict[Block, int]:
    """Largest first, each into the tightest gap among the blocks that it coexists with."""
    neighbours = _neighbours(blocks)
    if neighbours is None:
        return pack_in_order(blocks)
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


def pack_in_order(blocks: Sequence[Block]) -> dict[Block, int]:
    """As they are born, each into the tightest gap of that moment."""
    space, offsets = FreeSpace(), {block: block.offset or 0 for block in blocks}
    sized = [block for block in blocks if block.nbytes]
    for block in sorted((block for block in sized if block.offset is not None), key=offsets.__getitem__):
        space.occupy(offsets[block], aligned(block.nbytes))
    events = [(block.last + 1, False, block) for block in sized]
    events += [(block.first, True, block) for block in sized if block.offset is None]
    for _, is_birth, block in sorted(events, key=lambda event: event[:2]):
        if is_birth:
            offsets[block] = space.take(aligned(block.nbytes))
        else:
            space.give_back(offsets[block], aligned(block.nbytes))
    return offsets


def peak_bytes(blocks: Sequence[Block]) -> int:
    """The most bytes alive at once: no packing can need fewer."""
    changes = [(block.first, block.nbytes) for block in blocks]
    changes += [(block.last + 1, -block.nbytes) for block in blocks]
    return max(itertools.accumulate([change for _, change in sorted(changes)], initial=0))


def _neighbours(blocks: Sequence[Block]) -> dict[Block, list[Block]] | None:
    """None if there are too many."""
    allowance = _MOST_PAIRS + _MOST_PAIRS_FOR_EACH_BLOCK * len(blocks)
    neighbours: dict[Block, list[Block]] = {}
    alive: list[Block] = []
    for block in sorted(blocks, key=lambda block: block.first):
        alive = [other for other in alive if other.last >= block.first]
        allowance -= len(alive)
        if allowance < 0:
            return None
        neighbours[block] = list(alive)
        for other in alive:
            neighbours[other].append(block)
        alive.append(block)
    return neighbours
