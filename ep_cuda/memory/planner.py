"""A place for every buffer of one straight run of launches."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ep_cuda.core.tensor import COLLECTED, Buffer, Tensor
from ep_cuda.device.launch import ERROR_WORDS, PARAMETER_BLOCK, Launch
from ep_cuda.memory.aliasing import AliasDecision, Aliases
from ep_cuda.memory.handovers import Handovers
from ep_cuda.memory.liveness import lifetimes, span_conditionals
from ep_cuda.memory.overlap import Overlap
from ep_cuda.memory.packing import Block, aligned, end_of, pack, peak_bytes, spread
from ep_cuda.memory.places import OUTSIDE, Place, Slot
from ep_cuda.registry.base.conditionals import Conditional
from ep_cuda.registry.base.step import InplaceCandidate

_FIXED_PLACES = {
    PARAMETER_BLOCK: (Slot.INPUTS, 0),
    COLLECTED: (Slot.COLLECTED, 0),
    ERROR_WORDS: (Slot.ERRORS, 0),
}


@dataclass(frozen=True)
class MemoryPlan:
    places: dict[Buffer, Place]  # constants are not planned
    extents: dict[Slot, int]
    preserved: list[tuple[Slot, int, int]]  # (slot, offset, nbytes) of what earlier launches left
    live_bytes: int
    decisions: list[AliasDecision]  # for each in-place candidate
    births: list[tuple[Buffer, ...]]  # for each launch, the buffers that start life in it over junk
    results: list[int]  # the bytes of each place in Slot.RESULTS
    overwritten: list[int]  # the places in Slot.CALLER that outputs took, or that launches spend
    reaches_outside: bool

    @property
    def arena_bytes(self) -> int:
        return self.extents[Slot.ARENA] + self.extents.get(Slot.COLLECTED, 0)

    def coincide(self, a: Tensor, b: Tensor) -> bool:
        return a.offset == b.offset and self.places.get(a.buffer, 0) == self.places.get(b.buffer, 1)


def plan_memory(
    launches: Sequence[Launch],
    labels: Sequence[str],
    candidates: Sequence[InplaceCandidate],
    *,
    inherited: Mapping[Buffer, Place],
    uploaded: Sequence[Buffer],
    kept: Mapping[Buffer, str],
    left_on_device: Collection[Buffer],
    collected: range,
    inplace: bool,
    overlap: Overlap,
    repeatable: Collection[Buffer] | None = None,
    conditionals: Sequence[Conditional] = (),
    copies: Mapping[int, tuple[Tensor, Tensor]] | None = None,
) -> MemoryPlan:
    """`labels` name the launches. `kept` says why a buffer must outlive them all, such as "returned".

    The buffers `left_on_device` after the run lie in a donated input's memory or else in their own.
    `collected` runs from the bytes in use in COLLECTED before the launches to the most in use during them.
    `copies` are the launches that are dropped if their target and source share a place.
    """
    lives = lifetimes(launches, [*inherited, *uploaded], kept)
    span_conditionals(lives, launches, conditionals)
    handovers = Handovers(conditionals, lives, copies)
    brought = {b: (Slot.CALLER, b.device_index) for b in (*lives, *kept) if b.device_index is not None}
    places = {**inherited, **_FIXED_PLACES, **brought}
    callers = {buffer for buffer, (slot, _) in places.items() if slot is Slot.CALLER}
    roots = {buffer: buffer for buffer in lives if buffer.contents is None and buffer not in _FIXED_PLACES}
    aliases = Aliases(
        launches, labels, lives, kept, left_on_device, inplace, overlap, callers, roots, repeatable, handovers
    )
    decisions = list(map(aliases.decide, candidates))
    handovers.join(roots, inplace)

    fresh = [root for buffer in left_on_device if (root := roots.get(buffer, buffer)) not in callers]
    places |= {buffer: (Slot.RESULTS, position) for position, buffer in enumerate(fresh)}
    inputs_end = max(
        offset + buffer.nbytes for buffer, (slot, offset) in places.items() if slot is Slot.INPUTS
    )
    for buffer in uploaded:
        if buffer.is_feed:
            places[buffer] = Slot.INPUTS, aligned(inputs_end)
            inputs_end = aligned(inputs_end) + buffer.nbytes

    blocks: dict[Buffer, Block] = {}
    births: list[tuple[Buffer, ...]] = [()] * len(launches)
    for buffer, first in roots.items():
        life = lives[buffer]
        if buffer is first and life.first >= 0 and buffer not in places:
            births[life.first] += (buffer,)
        if block := blocks.get(first):
            block.extend_to(life.last)
        elif first not in places:
            blocks[first] = Block(first.nbytes, lives[first].first, life.last)
        elif places[first][0] is Slot.ARENA:
            blocks[first] = Block(first.nbytes, lives[first].first, life.last, places[first][1])
    offsets = pack(list(blocks.values()))
    if conflicts := overlap.conflicts({b: blocks[first] for b, first in roots.items() if first in blocks}):
        offsets = spread(offsets, conflicts, overlap.allowance(end_of(offsets)))
    arena = Slot.ARENA
    places |= {first: (arena, offsets[block]) for first, block in blocks.items()}
    places |= {buffer: places[first] for buffer, first in roots.items()}

    extents = {Slot.INPUTS: inputs_end, Slot.ARENA: end_of(offsets)}
    preserved = [
        (*place, buffer.nbytes)
        for buffer, place in inherited.items()
        if buffer.nbytes and place[0] not in OUTSIDE
    ]
    if collected.stop:
        extents[Slot.COLLECTED] = collected.stop
    if collected.start:
        preserved.append((Slot.COLLECTED, 0, collected.start))
    live_bytes = peak_bytes(list(blocks.values())) + collected.stop
    is_open = bool(brought or fresh) or any(slot in OUTSIDE for slot, _ in inherited.values())
    changed = aliases.overwritten.union(*(launch.spent_buffers() for launch in launches if callers))
    spent = [places[buffer][1] for buffer in changed if roots[buffer] in callers]
    return MemoryPlan(
        places, extents, preserved, live_bytes, decisions, births, [b.nbytes for b in fresh], spent, is_open
    )
