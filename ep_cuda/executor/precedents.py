"""Lowers one task of a family, and repeats the result for the others with their own buffers."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ep_cuda.core.tensor import Buffer, Tensor, next_serial
from ep_cuda.device.launch import Launch
from ep_cuda.graph.model import Node
from ep_cuda.registry.step import Map, Offer, Recording


def situation(family: Hashable, operands: Sequence[Tensor]) -> Hashable:
    """All that a lowering can depend on, unless it looks at an operand's elements."""
    traits: list[object] = [family]
    buffers = [tensor.buffer for tensor in operands]
    for tensor in operands:
        buffer = tensor.buffer
        traits += tensor.shape, tensor.strides, tensor.offset, buffers.index(buffer), buffer.nbytes
        traits += buffer.contents is None, buffer.host_index is None, buffer.is_weight
    return tuple(traits)


class Mark(NamedTuple):
    """How far a recording had come before a lowering."""

    serial: int
    launches: int
    dense_copies: int
    offers: int

    @staticmethod
    def of(recording: Recording) -> "Mark":
        return Mark(
            next_serial(), len(recording.launches), len(recording.dense_copies), len(recording.offers)
        )


@dataclass(slots=True)
class Precedent:
    """What one lowering added to a recording. Positions count from its first launch."""

    operands: list[Buffer]
    created: list[tuple[Buffer, int | None]]  # each with the output that it holds, if any
    joined: list[Buffer]
    outputs: Sequence[Tensor]
    launches: list[Launch]
    plain_copies: list[tuple[int, tuple[Tensor, Tensor]]]
    maps: list[tuple[int, Map]]
    dense_copies: list[tuple[Tensor, Tensor]]
    offers: list[Offer]

    @staticmethod
    def since(
        mark: Mark,
        recording: Recording,
        operands: Sequence[Tensor],
        settled: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> "Precedent | None":
        """None if the lowering depended on more than its situation."""
        if not all(isinstance(output, Tensor) for output in outputs):  # an optional output may be left out
            return None
        given = [tensor.buffer for tensor in operands]
        if any(buffer.is_inspected for buffer in given) or any(t.buffer in given for t in settled):
            return None
        launches, offers = recording.launches[mark.launches :], recording.offers[mark.offers :]
        tensors = [*outputs, *(pointer.tensor for launch in launches for pointer in launch.pointers())]
        tensors += [tensor for offer in offers for tensor in (offer.output, *offer.sources, *offer.others)]
        newest = itertools.islice(
            reversed(recording.dense_copies.items()), len(recording.dense_copies) - mark.dense_copies
        )
        own = {t.buffer: None for t in tensors if t.buffer.contents is None and t.buffer not in given}
        # Such as the error word, or a dense copy that was made for another task.
        if any(buffer.serial < mark.serial for buffer in own):
            return None
        held = {tensor.buffer: index for index, tensor in enumerate(outputs)}
        positions = list(enumerate(range(mark.launches, len(recording.launches))))
        return Precedent(
            given,
            [(buffer, held.get(buffer)) for buffer in own],
            [buffer for buffer in own if buffer in recording.joined],
            outputs,
            launches,
            [(n, recording.plain_copies[time]) for n, time in positions if time in recording.plain_copies],
            [(n, recording.maps[time]) for n, time in positions if time in recording.maps],
            list(newest),
            offers,
        )

    def repeat(self, recording: Recording, node: Node, operands: Sequence[Tensor]) -> list[Tensor] | None:
        """Record the same for another node, and return its outputs. None if it could share a dense copy."""
        buffers = {buffer: operands[index].buffer for index, buffer in enumerate(self.operands)}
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
            recording.maps[start + position] = job._replace(out=job.out.moved(buffers), operands=moved)
        for buffer in self.joined:
            recording.joined.add(buffers[buffer])
        for offer in self.offers:
            recording.offers.append(offer.moved(buffers))
        return [tensor.moved(buffers) for tensor in self.outputs]
