"""Proves that a run's memory plans are sound, from its launches' arguments and the places given to buffers.

It shares no logic with ep_cuda/memory. It lays a run's segments end to end, finds when each buffer holds data
that is still needed, and compares every two that share bytes. The rule for working in place is checked on the
address of each element. That proves the launches right in the order of their list, and `_check_order` that
they give the same in every order that their edges allow. Values that share one buffer, as a growing cache's
do, are left to `overwrites.py`.
"""

import contextlib
import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ep_cuda.core.tensor import COLLECTED, Buffer, tensors_in
from ep_cuda.device.interface import ALIGNMENT, Access
from ep_cuda.device.launch import ERROR_WORDS, PARAMETER_BLOCK
from ep_cuda.executor.compile.assemble import Assembler
from ep_cuda.executor.compile.control_flow import ControlFlowSpecialiser
from ep_cuda.memory.places import Slot
from ep_cuda.registry.gemm.split_k import ARRIVALS
from tests.generated.addresses import demand, element_starts, every_byte, longest
from tests.generated.overwrites import _MADE, Overwrites
from tests.generated.sabotage import replaced

_OURS = (Slot.INPUTS, Slot.ARENA)


@dataclass
class _Life:
    buffer: Buffer
    slot: Slot
    position: int  # of a byte in our slots, and of an allocation in the others
    first: int
    last: int

    @property
    def allocation(self):
        return self.slot if self.slot in _OURS else (self.slot, self.position)

    @property
    def start(self):
        return self.position if self.slot in _OURS else 0

    @property
    def end(self):
        return self.start + self.buffer.nbytes

    def __str__(self):
        return f"{self.buffer.name!r} ({self.slot.name} {self.position}, times {self.first} to {self.last})"


class _OverwritesInBodies(Overwrites):
    @contextlib.contextmanager
    def watching(self):
        def watched_entry(enter, specialiser, task, visit):
            """What fills a repeated body's inputs comes before them, as may an attempt that was given up."""
            key = id(specialiser._recording)
            self._launches_seen[key] = len(specialiser._recording.launches)
            self._events[key] += [(_MADE, value, None) for value in task.node.bodies[visit.body].inputs]
            enter(specialiser, task, visit)

        with super().watching(), replaced(ControlFlowSpecialiser._enter_body, watched_entry):
            yield


class Verifier:
    """Make plans while `watching`, since a segment forgets in-place candidates and dropped copies."""

    def __init__(self):
        self._recordings, self._overwrites = {}, _OverwritesInBodies()

    @contextlib.contextmanager
    def watching(self):
        def watched(assemble, assembler, *arguments, **options):
            segment = assemble(assembler, *arguments, **options)
            self._recordings[id(segment.memory)] = segment.memory, assembler.recording
            return segment

        with replaced(Assembler.assemble, watched), self._overwrites.watching():
            yield self

    def verify(self, segments, inplace=True):
        """Raises UnsoundPlanError, or returns how many buffers took the place of a live one."""
        timeline, recordings = _Timeline(), [self._recordings[id(each.memory)][1] for each in segments]
        self._overwrites.check(recordings)
        for segment, recording in zip(segments, recordings, strict=True):
            timeline.add(segment, recording)
            _check_order(segment)
            _check_conditionals(segment, recording)
        timeline.check_preserved()
        handovers = list(timeline.meetings())
        for old, new in handovers:
            demand(inplace, f"{old} and {new} share memory in spite of inplace=False")
            demand(old.last == new.first and old.last in timeline.launches, f"{old} and {new} overlap")
            if new.buffer not in timeline.handed_over:
                _check_in_place(old, new, *timeline.launches[old.last])
            else:
                demand(old.last in timeline.dropped, f"{new} is copied over {old}, which it reads")
        return len(handovers)


class _Timeline:
    """Each segment's uploads, each of its launches and its downloads take one unit of time."""

    def __init__(self):
        self._clock = itertools.count()
        self._lives, self._current = [], {}
        self._starts = {}  # the plan of each segment, by the time of its uploads
        self._collected = {}  # for each byte that a loop has collected, when it was written
        self.launches = {}  # by time, each with its segment's in-place candidates
        self.dropped, self.handed_over = set(), set()  # the times of copies, and their targets in bodies

    def add(self, segment, recording):
        self._grown = recording.joined  # overwrites.py shows that only their spare rows are written
        plan, self._began = segment.memory, next(self._clock)
        self._starts[self._began] = plan
        if segment.setup:
            self._add_setup(segment.setup, plan)
        uploaded = next(self._clock)
        for buffer in (PARAMETER_BLOCK, *segment.uploads):
            self._begin(buffer, plan, uploaded)
        self.handed_over.update(x.target for found in recording.conditionals for x in found.handovers)
        executed = set(map(id, segment.launches))
        for launch in recording.launches:
            time, pointers = next(self._clock), launch.pointers()
            self.launches[time] = launch, recording.inplace_candidates
            if id(launch) not in executed:
                places = {
                    (plan.places.get(p.tensor.buffer), element_starts(p.tensor).tobytes()) for p in pointers
                }
                demand(len(pointers) == 2 and len(places) == 1, f"{launch.kernel.expression} is needed")
                self.dropped.add(time)
            for pointer in sorted(pointers, key=lambda pointer: pointer.access is not Access.READ):
                self._touch(pointer.tensor, writes := pointer.access is not Access.READ, plan, time)
                slot, _ = plan.places.get(pointer.tensor.buffer, (None, 0))
                demand(not (writes and slot is Slot.TABLES), "a table is written in every run")
        end = next(self._clock)
        self._current[PARAMETER_BLOCK].last = end
        for tensor in (*segment.downloads, *segment.left_on_device):
            self._touch(tensor, False, plan, end)
        self._check_outputs(segment)
        for table in segment.setup.tables if segment.setup else ():
            self._current.pop(table).last = end

    def _add_setup(self, setup, plan):
        """Later runs skip it, so it may read only constants and its own results."""
        own = set()
        demand(setup.memory.extents[Slot.ARENA] <= plan.extents[Slot.ARENA], "setup outgrows the arena")
        for launch in setup.launches:
            time = next(self._clock)
            for pointer in sorted(launch.pointers(), key=lambda pointer: pointer.access is not Access.READ):
                buffer, writes = pointer.tensor.buffer, pointer.access is not Access.READ
                if buffer.contents is None and buffer is not ERROR_WORDS and buffer not in own:
                    is_new = buffer not in self._current and buffer.device_index is None
                    demand(is_new, f"setup touches {buffer.name!r}, which changes between runs")
                    own.add(buffer)
                self._touch(pointer.tensor, writes, setup.memory, time)
        for buffer in own.difference(setup.tables):
            self._current.pop(buffer, None)
        for table, (_, offset) in setup.tables.items():
            demand(offset + table.nbytes <= setup.table_bytes, f"{table.name!r} is outside its slot")

    def _begin(self, buffer, plan, time):
        demand(buffer in plan.places, f"{buffer.name!r} has no place")
        life = self._current[buffer] = _Life(buffer, *plan.places[buffer], time, time)
        self._lives.append(life)
        demand(life.start % ALIGNMENT == 0, f"{life} is misaligned")
        if life.slot is Slot.RESULTS:
            demand(buffer.nbytes <= plan.results[life.position], f"{life} outgrows its allocation")
        return life

    def _touch(self, tensor, writes, plan, time):
        buffer = tensor.buffer
        if buffer.contents is not None:
            # A split-K GEMM counts in its program's own copy of these zeros, and restores them.
            is_counter = buffer.contents is ARRIVALS.buffer.contents
            demand(not writes or is_counter, f"the constant {buffer.name!r} is written")
        if buffer.contents is not None or buffer is ERROR_WORDS or 0 in longest(tensor.shape):
            return
        if buffer is COLLECTED:
            self._touch_collected(tensor, writes, plan, time)
            return
        life = self._current.get(buffer)
        if life is None and buffer.device_index is not None:
            life = self._begin(buffer, plan, -1)
            demand((life.slot, life.position) == (Slot.CALLER, buffer.device_index), f"{life} has moved")
        elif life is None:
            demand(writes, f"{buffer.name!r} is read before anything writes it")
            life = self._begin(buffer, plan, time)
            if life.slot is Slot.CALLER:
                demand(life.position in plan.overwritten, f"a failed run would not know that {life} is spent")
        life.last = time
        demand(plan.places.get(buffer) == (life.slot, life.position), f"{life} has moved")
        demand(life.slot not in _OURS or life.end <= plan.extents[life.slot], f"{life} is outside its slot")
        if writes and buffer.device_index is not None:
            demand(buffer.is_donated or buffer in self._grown, f"{life} is written, but was not donated")

    def _touch_collected(self, tensor, writes, plan, time):
        """Its parts have no buffers, so this shows only that they are there when they are read."""
        firsts = element_starts(tensor).tolist()
        demand(max(firsts) < plan.extents.get(Slot.COLLECTED, 0), "a loop collects beyond its slot")
        if writes:
            self._collected |= dict.fromkeys(firsts, time)
            return
        for byte in firsts:
            demand(byte in self._collected, "what no loop has collected is read")
            later = [plan for start, plan in self._starts.items() if start > self._collected[byte]]
            demand(
                all(_preserves(p, Slot.COLLECTED, byte, byte + 1) for p in later), "a loop's rows are lost"
            )

    def _check_outputs(self, segment):
        """What the caller receives on the device lies alone, in memory that no later run uses."""
        places = [segment.memory.places[tensor.buffer] for tensor in segment.left_on_device]
        demand(len(set(places)) == len(places), "two outputs share an allocation")
        demand(all(slot in (Slot.CALLER, Slot.RESULTS) for slot, _ in places), "an output stays in the arena")
        for tensor in (tensor for result in segment.results for tensor in tensors_in(result)):
            if tensor in segment.left_on_device and tensor.buffer.device_index is not None:
                may_share = tensor.buffer.is_donated or segment.left_on_device[tensor] is not None
                demand(may_share, f"{tensor.buffer.name!r} is returned, but was not donated")

    def check_preserved(self):
        """A slot may be moved before any segment, and only what the plan lists is taken along."""
        for life in self._lives:
            for start, plan in self._starts.items():
                if life.slot in _OURS and life.first < start <= life.last:
                    demand(_preserves(plan, life.slot, life.start, life.end), f"{life} is not preserved")

    def meetings(self):
        """The pairs that hold the same bytes at the same time, the older first."""
        by_allocation = defaultdict(list)
        for life in sorted(self._lives, key=lambda life: life.first):
            if life.buffer.device_index is not None and not life.buffer.is_donated:
                life.last = float("inf")
            by_allocation[life.allocation].append(life)
        for lives in by_allocation.values():
            for old, new in itertools.combinations(lives, 2):
                if new.first <= old.last and max(old.start, new.start) < min(old.end, new.end):
                    yield old, new


def _check_order(segment):
    """Two launches that may run side by side share no byte that either writes, and no edge is redundant."""
    before, reached = [], [list(_reached(launch, segment.memory.places)) for launch in segment.launches]
    demand(len(segment.after) == len(segment.launches), "a launch is left out of the order")
    for time, awaited in enumerate(segment.after):
        demand(all(0 <= earlier < time for earlier in awaited), f"launch {time} waits for a later one")
        indirect = set().union(*(before[earlier] for earlier in awaited))
        before.append(indirect.union(awaited))
        demand(len(before[-1]) == len(indirect) + len(awaited), f"launch {time} has a redundant edge")
        for other in set(range(time)) - before[-1]:
            for a, b in itertools.product(reached[time], reached[other]):
                if a.allocation == b.allocation and (a.writes or b.writes):
                    race = f"launches {other} and {time} race on {b.name!r} and {a.name!r}"
                    demand(not np.intersect1d(a.addresses, b.addresses).size, race)


def _check_conditionals(segment, recording):
    """The timeline has each body run once, and both branches. This adds what other numbers of visits need."""
    launches, places = recording.launches, segment.memory.places
    leaving = {tensor.buffer for result in segment.results for tensor in tensors_in(result)}
    leaving.update(segment.pause.resume_at.places if segment.pause else ())

    def touched(times, writes=False):
        pairs = (pair for time in times for pair in launches[time].accesses())
        return {
            b for b, is_written in pairs if b.contents is None and b.nbytes and (is_written or not writes)
        }

    for found in recording.conditionals:
        targets = {x.target for x in found.handovers}
        for target, anchor in found.handovers:
            demand(anchor is None or places[target] == places[anchor], f"{target.name!r} has two places")
        earlier = touched(range(found.test + 1)) | {*segment.uploads, PARAMETER_BLOCK}
        later = touched(range(found.stop, len(launches))) | leaving
        for arm in found.arms:
            born = touched(arm, writes=True) - earlier - targets
            # A body that does not run leaves these unwritten, which only rows and an RNN's states may be.
            wholly = {
                p.tensor.buffer for t in arm for p in launches[t].pointers() if p.access is Access.WRITE
            }
            for buffer in born & later & wholly:
                demand(False, f"{buffer.name!r} is needed after a body that may not have run")
            if found.repeats and arm:
                steady = (touched(arm) - born - targets - {x.anchor for x in found.handovers}) | (
                    born & later
                )
                for needed, written in itertools.product(steady, touched(arm, writes=True)):
                    meet = needed is not written and _share_bytes(needed, written, places)
                    demand(not meet, f"{written.name!r} overwrites {needed.name!r} for the next iteration")
                for target in targets:
                    copied = next(time for time in arm if target in launches[time].buffers)
                    for written in touched(range(copied + 1, arm.stop), writes=True):
                        demand(not _share_bytes(target, written, places), f"{target.name!r} is overwritten")


def _share_bytes(a, b, places):
    (slot, at), (other_slot, other_at) = places[a], places[b]
    if slot in _OURS:
        return slot is other_slot and max(at, other_at) < min(at + a.nbytes, other_at + b.nbytes)
    return places[a] == places[b]


class _Reach(NamedTuple):
    name: str
    allocation: object
    addresses: np.ndarray  # of each byte
    writes: bool


def _reached(launch, places):
    """A kernel writes only a view's elements, but may read all between them. A cache counts as a whole."""
    for pointer in launch.pointers():
        tensor, writes = pointer.tensor, pointer.access is not Access.READ
        buffer, addresses = tensor.buffer, np.arange(tensor.buffer.nbytes if tensor.has_runtime_size else 0)
        if not tensor.has_runtime_size and tensor.size:
            addresses = every_byte(tensor)
            addresses = addresses if writes else np.arange(addresses.min(), addresses.max() + 1)
        if buffer.contents is not None:
            yield _Reach(buffer.name, buffer, addresses, writes)
        elif (place := places[buffer])[0] in _OURS:
            yield _Reach(buffer.name, place[0], place[1] + addresses, writes)
        else:
            yield _Reach(buffer.name, place, addresses, writes)


def _preserves(plan, slot, start, end):
    return any(home is slot and at <= start and end <= at + nbytes for home, at, nbytes in plan.preserved)


def _check_in_place(old, new, launch, candidates):
    """The kernel allows it, and each element is read only by the thread that overwrites it."""
    what = f"{launch.kernel.expression} writes {new} over {old}"
    demand((old.start, old.end) == (new.start, new.end), f"{what}, but their bytes differ")
    candidate = next(
        (candidate for candidate in reversed(candidates) if candidate.output.buffer is new.buffer), None
    )
    sources = [source for source in candidate.sources if source.buffer is old.buffer] if candidate else []
    demand(sources, f"{what}, which it does not declare")
    demand(
        all(other.buffer is not old.buffer for other in candidate.others), f"{what}, which any thread reads"
    )
    for source in sources:
        demand(_walk_alike(source, candidate.output), f"{what}, whose elements lie in another order")
    pointers = launch.pointers()
    written = [pointer.tensor for pointer in pointers if pointer.tensor.buffer is new.buffer]
    for pointer in pointers:
        if pointer.tensor.buffer is old.buffer:
            demand(any(_walk_alike(pointer.tensor, x) for x in written), f"{what}, and reads it out of step")


def _walk_alike(a, b):
    return a.dtype.itemsize == b.dtype.itemsize and np.array_equal(element_starts(a), element_starts(b))
