"""Where each buffer lies during a whole run, and when.

Time counts steps. A segment has one for what arrives before its launches, one for each launch, and one for
what leaves after them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ep_cuda.core.tensor import COLLECTED, Buffer, tensors_in
from ep_cuda.device.launch import PARAMETER_BLOCK
from ep_cuda.executor.program.segments import Segment
from ep_cuda.memory.liveness import Lifetime, lifetimes, span_conditionals
from ep_cuda.memory.places import Slot


@dataclass(slots=True)
class BufferLifetime:
    """Both ends are included. An output begins at the step at which the input that it overwrites ends."""

    buffer: Buffer
    first: int
    last: int


@dataclass(slots=True, eq=False)
class Box:
    """Bytes that hold one buffer, or several in turn, each written in place over the one before."""

    slot: Slot
    offset: int  # a position, in the slots that each run brings
    nbytes: int
    lifetimes: list[BufferLifetime] = field(default_factory=list)

    @property
    def first(self) -> int:
        return self.lifetimes[0].first

    @property
    def last(self) -> int:
        return self.lifetimes[-1].last


class Timeline:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self.boxes: list[Box] = []
        self.starts: list[int] = []  # the first step of each segment
        self.steps = 0
        self._open: dict[Buffer, Box] = {}  # those that the last segment handed on
        for segment in segments:
            self.starts.append(self.steps)
            self._add(segment)
            self.steps += len(segment.launches) + 2

    def _add(self, segment: Segment) -> None:
        places, origin = segment.memory.places, self.steps + 1
        handed_on = segment.pause.resume_at.places if segment.pause else {}
        results = [tensor.buffer for result in segment.results for tensor in tensors_in(result)]
        brought = [buffer for buffer in places if buffer.device_index is not None]
        lives = lifetimes(segment.launches, [*self._open, *segment.uploads, *brought], [*results, *handed_on])
        for target, _ in (handover for found in segment.conditionals for handover in found.handovers):
            if target in results or target in handed_on:  # its copy may have been dropped
                lives.setdefault(target, Lifetime(len(segment.launches), len(segment.launches)))
        span_conditionals(lives, segment.launches, segment.conditionals)
        took = {decision.output: decision.taken for decision in segment.memory.decisions if decision.taken}
        end = origin + len(segment.launches)
        if nbytes := segment.memory.extents.get(Slot.COLLECTED):  # its tensors have no lifetimes of their own
            self.boxes.append(Box(Slot.COLLECTED, 0, nbytes, [BufferLifetime(COLLECTED, self.steps, end)]))
        found: dict[Buffer, Box] = {}
        for buffer, life in lives.items():
            lifetime = BufferLifetime(buffer, origin + life.first, origin + life.last)
            if buffer in self._open:
                found[buffer] = self._open[buffer]
                found[buffer].lifetimes[-1].last = lifetime.last
            elif segment.setup and buffer in segment.setup.tables:
                continue  # it stays, as a constant does
            elif buffer.nbytes and buffer is not PARAMETER_BLOCK and buffer not in took:
                found[buffer] = Box(*places[buffer], buffer.nbytes, [lifetime])
                self.boxes.append(found[buffer])
        # In the order of the launches, so that a chain's earlier links come first.
        for buffer, source in took.items():
            if source not in found:  # a body handed it over, and no launch is left that touches it
                step = origin + (lives[buffer].first if buffer in lives else len(segment.launches))
                found[source] = Box(*places[source], source.nbytes, [BufferLifetime(source, step, step)])
                self.boxes.append(found[source])
            found[buffer] = box = found[source]
            before = box.lifetimes[-1]
            if buffer in lives:
                life = lives[buffer]
                before.last = origin + life.first  # later than its last read, if a copy was dropped
                box.lifetimes.append(BufferLifetime(buffer, before.last, origin + life.last))
            else:  # no launch is left that touches it
                last = end if buffer in handed_on or buffer in results else before.last
                box.lifetimes.append(BufferLifetime(buffer, before.last, last))
        self._open = {buffer: found[buffer] for buffer in handed_on if buffer in found}
