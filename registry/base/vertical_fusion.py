"""Vertical fusion: a launch also does the work of the small ones that produce its input, as its prologue.

That pays only for the few rows of a decoder's token, so it is decided for each program. The launches have
concrete views, which look the same from every exporter.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from ep_cuda.core.tensor import Buffer, Tensor
from ep_cuda.device.launch import ERROR_WORDS, Launch
from ep_cuda.registry.base.step import InplaceCandidate, SegmentRecording

# How many launches a producer may be postponed by, which keeps the search linear.
_FARTHEST = 64


class Consumer(ABC):
    """The note of a launch whose kernel has variants with a prologue."""

    @abstractmethod
    def absorb(self, launch: Launch, producers: "Producers") -> Launch | None:
        """The launch that does the work of all that it has taken, too."""


class Fusion(NamedTuple):
    positions: Sequence[int]  # of the producers in order, and then of their consumer
    launch: Launch


class Producers:
    """The launches before one consumer."""

    def __init__(self, recording: SegmentRecording, kept: Collection[Buffer]) -> None:
        self.recording, self._kept = recording, kept
        self._uses: dict[Buffer, list[tuple[int, bool]]] = defaultdict(list)  # each with whether it writes
        self._position, self._taken = 0, list[int]()
        for position, launch in enumerate(recording.launches):
            for buffer, writes in launch.accesses():
                if buffer.contents is None and buffer is not ERROR_WORDS:
                    self._uses[buffer].append((position, writes))

    def writers(self, buffer: Buffer) -> list[int]:
        """Their positions, the nearest first."""
        return [time for time, writes in self._recent(buffer, self._position - _FARTHEST) if writes]

    def take(self, positions: Collection[int], unwritten: Iterable[Buffer] = ()) -> bool:
        """Whether these launches can wait for the consumer's, and some of their results be left out."""
        self._taken = sorted(positions)
        return all(map(self._may_wait, positions)) and all(map(self.is_private, unwritten))

    def is_private(self, buffer: Buffer) -> bool:
        """Whether only the consumer and the launches that it has taken need it."""
        inside = self._position, *self._taken
        is_ours = buffer not in self._kept and buffer.device_index is None
        return is_ours and all(time in inside for time, _ in self._uses[buffer])

    def fused(self, position: int) -> Fusion | None:
        launches, self._position = self.recording.launches, position
        if not (whole := cast(Consumer, launches[position].note).absorb(launches[position], self)):
            return None
        accesses = {access for time in self._taken for access in launches[time].accesses()}
        # No block can wait for what another stores, as an epilogue or a mask might need.
        if any((buffer, True) in accesses for buffer, writes in whole.accesses() if not writes):
            return None
        for buffer in {buffer for buffer, _ in accesses if buffer in self._uses}:
            self._uses[buffer] = sorted(
                (position if t in self._taken else t, w) for t, w in self._uses[buffer]
            )
        return Fusion([*self._taken, position], whole)

    def _may_wait(self, position: int) -> bool:
        for buffer, writes in self.recording.launches[position].accesses():
            for time, overwrites in self._recent(buffer, position):
                are_parts = writes and overwrites and buffer in self.recording.joined
                if (writes or overwrites) and not are_parts and time not in self._taken:
                    return False
        return True

    def _recent(self, buffer: Buffer, after: int) -> Iterator[tuple[int, bool]]:
        uses = self._uses.get(buffer, [])
        first, end = bisect_left(uses, (after + 1,)), bisect_left(uses, (self._position,))
        return reversed(uses[first:end])


def vertical_fusions(recording: SegmentRecording, kept: Collection[Buffer]) -> list[Fusion]:
    """`kept` are the buffers that outlive the launches."""
    consumers = [n for n, launch in enumerate(recording.launches) if isinstance(launch.note, Consumer)]
    return list(filter(None, map(Producers(recording, kept).fused, consumers))) if consumers else []


def in_place_after(recording: SegmentRecording, fusions: Sequence[Fusion]) -> list[InplaceCandidate | None]:
    """What becomes of each candidate. Every block reads a prologue's operands, so none is overwritten."""
    gone, operands = set[Buffer](), dict[Buffer, list[Tensor]]()
    for (*producers, consumer), _ in fusions:
        launches = [recording.launches[time] for time in producers]
        gone.update(buffer for launch in launches for buffer, writes in launch.accesses() if writes)
        tensors = [pointer.tensor for launch in launches for pointer in launch.pointers()]
        operands |= {buffer: tensors for buffer, writes in recording.launches[consumer].accesses() if writes}

    def changed(candidate: InplaceCandidate) -> InplaceCandidate | None:
        if (buffer := candidate.output.buffer) in operands:
            candidate = replace(candidate, others=[*candidate.others, *operands[buffer]])
        return None if buffer in gone else candidate

    return list(map(changed, recording.inplace_candidates))
