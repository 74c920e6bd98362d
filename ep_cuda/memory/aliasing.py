"""Whether an output may alias an input, by taking its buffer. Every alias that is refused is refused here."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from ep_cuda.core.tensor import COLLECTED, Buffer, Tensor, collapse
from ep_cuda.device.launch import Launch
from ep_cuda.memory.handovers import Handovers
from ep_cuda.memory.liveness import Lifetime
from ep_cuda.memory.overlap import Overlap
from ep_cuda.registry.base.step import InplaceCandidate


class Refusal(StrEnum):
    DISABLED = "inplace=False"
    CONSTANT = "it is a weight or a constant"
    NOT_DONATED = "it is the caller's, and was not donated"
    COLLECTED = "a loop collected it"
    OTHER_SIZE = "its buffer has {:,} bytes and the output needs {:,}"
    NOT_READ = "the kernel does not read it"
    NEEDED_LATER = "its buffer is {}"
    OTHER_OPERAND = "another operand reads its buffer"
    OTHER_LAYOUT = "an operand reads its buffer broadcast, transposed or in part"
    OTHER_WIDTH = "its elements differ in size from the output's"
    TAKEN = "another output took its buffer"
    STAYS_ON_DEVICE = "the output stays on the device, and this buffer is not a donated one"
    NEEDED_AGAIN = "the run is repeated if float16 overflows, and then needs the caller's array"
    READ_MEANWHILE = "its buffer is read meanwhile by {}"


@dataclass(slots=True)
class AliasDecision:
    output: Buffer
    taken: Buffer | None
    refusals: list[str]  # for each of the candidate's sources before the one taken


@dataclass
class Aliases:
    """Decides on a segment's in-place candidates, in launch order. `plan_memory` has the details."""

    launches: Sequence[Launch]
    labels: Sequence[str]
    lifetimes: Mapping[Buffer, Lifetime]
    kept: Mapping[Buffer, str]
    left_on_device: Collection[Buffer]
    inplace: bool
    overlap: Overlap
    callers: Collection[Buffer]  # those that lie in the caller's memory
    roots: dict[Buffer, Buffer]  # for each buffer, the first of those that share its place
    repeatable: Collection[Buffer] | None = None  # if given, only these outputs may take the caller's memory
    handovers: Handovers = field(default_factory=Handovers)
    overwritten: set[Buffer] = field(default_factory=set)

    def decide(self, candidate: InplaceCandidate) -> AliasDecision:
        output, refusals = candidate.output.buffer, list[str]()
        for source in candidate.sources:
            if reason := next(self.refusals(source.buffer, candidate), None):
                refusals.append(reason)
                continue
            self.overwritten.add(source.buffer)
            self.roots[output] = self.roots[source.buffer]
            self.handovers.note_taken(source.buffer, output)
            return AliasDecision(output, source.buffer, refusals)
        return AliasDecision(output, None, refusals)

    def refusals(self, buffer: Buffer, candidate: InplaceCandidate) -> Iterator[str]:
        """Why the output cannot lie over `buffer`. Each check relies on those before it having passed."""
        output, lifetimes = candidate.output, self.lifetimes
        if not self.inplace:
            yield Refusal.DISABLED
        if buffer.contents is not None:
            yield Refusal.CONSTANT
        if buffer.device_index is not None and not buffer.is_donated:
            yield Refusal.NOT_DONATED
        if buffer is COLLECTED:
            yield Refusal.COLLECTED
        if buffer.nbytes != output.buffer.nbytes:
            yield Refusal.OTHER_SIZE.format(buffer.nbytes, output.buffer.nbytes)
        if buffer not in lifetimes:
            yield Refusal.NOT_READ
        time, last = lifetimes[output.buffer].first, lifetimes[buffer].last
        if last > time:
            yield Refusal.NEEDED_LATER.format(self.kept.get(buffer) or f"read later by {self.labels[last]}")
        if self.handovers.needs_back(buffer, output.buffer):
            yield Refusal.NEEDED_LATER.format("needed for the next iteration of a loop")
        # Another thread could overwrite an element before the thread that needs it has read it.
        if buffer in [other.buffer for other in candidate.others]:
            yield Refusal.OTHER_OPERAND
        if not _sources_lie_like_output(buffer, candidate):
            yield Refusal.OTHER_LAYOUT
        for operand in self.launches[time].views_of(buffer):
            if not _is_read_in_step(operand, output, self.launches[time]):
                yield Refusal.OTHER_LAYOUT
            if operand.size != output.size:
                yield Refusal.OTHER_WIDTH
        if buffer in self.overwritten:
            yield Refusal.TAKEN
        if self.roots[buffer] in self.callers:
            if self.repeatable is not None and output.buffer not in self.repeatable:
                yield Refusal.NEEDED_AGAIN
            return  # a donated buffer is taken regardless: the caller gave up its memory for this
        if self.handovers.final(output.buffer) in self.left_on_device:
            yield Refusal.STAYS_ON_DEVICE
        if (reader := self.overlap.spare(buffer, time)) is not None:
            yield Refusal.READ_MEANWHILE.format(self.labels[reader])


def _sources_lie_like_output(buffer: Buffer, candidate: InplaceCandidate) -> bool:
    return not [x for x in candidate.sources if x.buffer is buffer and not _lies_like(x, candidate.output)]


def _is_read_in_step(operand: Tensor, output: Tensor, launch: Launch) -> bool:
    """Whether the launch reads the whole buffer through it, in the order in which it writes."""
    is_in_order = operand.is_dense or any(_lies_like(operand, x) for x in launch.views_of(output.buffer))
    return is_in_order and operand.nbytes == operand.buffer.nbytes


def _lies_like(source: Tensor, output: Tensor) -> bool:
    """Whether walking both in row-major order meets the same offsets."""
    if source.is_dense and output.is_dense:
        return True
    return source.shape == output.shape and all(
        a == b for _, a, b in collapse(output.shape, source.strides, output.strides)
    )
