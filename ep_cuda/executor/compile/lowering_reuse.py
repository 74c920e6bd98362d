"""What lowering one of several repeated layers recorded, to be replayed on the others' buffers."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ep_cuda.core.tensor import Buffer, Tensor, next_serial
from ep_cuda.device.launch import Launch
from ep_cuda.executor.analysis.repeated_layers import Repeat
from ep_cuda.graph.ir.model import Node
from ep_cuda.registry.base.step import ElementwiseLaunch, InplaceCandidate, SegmentRecording


def lowering_key(repeat: Repeat, operands: Sequence[Tensor]) -> tuple[Hashable, list[Buffer]]:
    """All that its lowering can depend on, unless that looks at elements; and the buffers that it reads."""
    key: list[object] = [repeat.pattern]
    given: list[Buffer] = []
    for tensor in operands:
        buffer = tensor.buffer
        given.append(buffer)
        key += tensor.shape, tensor.strides, tensor.offset, given.index(buffer), buffer.nbytes
        key += (
            type(buffer),
            buffer.contents is None,
            buffer.host_index is None,
            buffer.device_index is None,
            buffer.is_weight,
            buffer.is_donated,
        )
    given += repeat.weights
    return tuple(key), given


class Checkpoint(NamedTuple):
    """How things stood before a lowering."""

    serial: int
    launches: int
    dense_copies: int
    candidates: int
    beyond_key: tuple[int, int]  # counts of what makes a lowering depend on more than its key

    @staticmethod
    def of(recording: SegmentRecording, given: Sequence[Buffer]) -> "Checkpoint":
        counts = len(recording.launches), len(recording.dense_copies), len(recording.inplace_candidates)
        inspections = sum([buffer.inspections for buffer in given])
        return Checkpoint(next_serial(), *counts, (inspections, len(recording.mask_summaries)))


@dataclass(slots=True)
class CachedLowering:
    """What one lowering added to a recording. Positions count from its first launch."""

    given: Sequence[Buffer]
    created: list[tuple[Buffer, int | None]]  # each with the output that it holds, if any
    joined: list[Buffer]
    outputs: Sequence[Tensor]
    launches: list[Launch]
    early_launches: Sequence[tuple[int, int]]  # (task, launches) for each view that needed a copy
    plain_copies: list[tuple[int, tuple[Tensor, Tensor]]]
    maps: list[tuple[int, ElementwiseLaunch]]
    dense_copies: list[tuple[Tensor, Tensor]]
    candidates: list[InplaceCandidate]

    @staticmethod
    def since(
        start: Checkpoint,
        recording: SegmentRecording,
        given: Sequence[Buffer],
        outputs: Sequence[Tensor],
        early_launches: Sequence[tuple[int, int]],
    ) -> "CachedLowering | None":
        """None if the lowering depended on more than its key."""
        if Checkpoint.of(recording, given).beyond_key != start.beyond_key:
            return None
        launches, candidates = (
            recording.launches[start.launches :],
            recording.inplace_candidates[start.candidates :],
        )
        met = [buffer for launch in launches for buffer in launch.buffers]
        met += [
            x.buffer
            for candidate in candidates
            for x in (candidate.output, *candidate.sources, *candidate.others)
        ]
        met += [output.buffer for output in outputs]
        newest = itertools.islice(
            reversed(recording.dense_copies.items()), len(recording.dense_copies) - start.dense_copies
        )
        own = {buffer: None for buffer in met if buffer.contents is None and buffer not in given}
        # Such as the error word, or a dense copy that was made for another task.
        if any(buffer.serial < start.serial for buffer in own):
            return None
        held = {tensor.buffer: index for index, tensor in enumerate(outputs)}
        positions = list(enumerate(range(start.launches, len(recording.launches))))
        return CachedLowering(
            given,
            [(buffer, held.get(buffer)) for buffer in own],
            [buffer for buffer in own if buffer in recording.joined],
            outputs,
            launches,
            early_launches,
            [(n, recording.plain_copies[time]) for n, time in positions if time in recording.plain_copies],
            [(n, recording.elementwise[time]) for n, time in positions if time in recording.elementwise],
            list(newest),
            candidates,
        )

    def replay(self, recording: SegmentRecording, node: Node, given: Sequence[Buffer]) -> list[Tensor] | None:
        """Record the same for another node, and return its outputs. None if it could share a dense copy."""
        buffers = dict(zip(self.given, given, strict=True))
        for buffer, index in self.created:
            name = f"scratch of {node.label}" if index is None else node.outputs[index].name or ""
            buffers[buffer] = Buffer(name, buffer.nbytes)
        if self.dense_copies:
            copies = {source.moved(buffers): copy.moved(buffers) for source, copy in self.dense_copies}
            if any(source in recording.dense_copies for source in copies):
                return None
            recording.dense_copies |= copies
        start = len(recording.launches)
        for launch in self.launches:
            recording.launches.append(launch.moved(buffers))
        for position, (target, source) in self.plain_copies:
            recording.plain_copies[start + position] = target.moved(buffers), source.moved(buffers)
        for position, job in self.maps:
            moved = [tensor.moved(buffers) for tensor in job.operands]
            recording.elementwise[start + position] = job._replace(out=job.out.moved(buffers), operands=moved)
        for buffer in self.joined:
            recording.joined.add(buffers[buffer])
        for candidate in self.candidates:
            recording.inplace_candidates.append(candidate.moved(buffers))
        return [tensor.moved(buffers) for tensor in self.outputs]
