"""Collects the launches of one segment, and has their memory planned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ep_cuda.core.errors import printable
from ep_cuda.core.tensor import Buffer, Tensor, Value, tensors_in
from ep_cuda.executor.program import Segment
from ep_cuda.graph.facts import Task
from ep_cuda.graph.model import Node
from ep_cuda.memory.planner import MemoryPlan, Place, plan_memory
from ep_cuda.registry.merged_maps import mergeable_runs, merged_launch
from ep_cuda.registry.step import Offer, Recording, Step


@dataclass(frozen=True, slots=True)
class _Declaration:
    """The names behind an offer."""

    node: Node
    sources: Sequence[ir.Value | None]
    output: ir.Value


class Assembler:
    def __init__(self, inherited: Mapping[Buffer, Place], collected_bytes: int, merges_maps: bool) -> None:
        self._merges_maps = merges_maps
        self.recording = Recording(collected_bytes, collected_bytes)
        self._inherited, self._collected_before = inherited, collected_bytes
        self._owners: list[tuple[tuple[str, ...], str]] = []  # for each launch, its nodes' names and a label
        # The parts of a composed op make offers that no report mentions.
        self._offers: dict[Buffer, tuple[Offer, _Declaration | None]] = {}

    def attribute_launches(self, label: str, *names: str) -> None:
        """Those recorded since the last call."""
        self._owners += [(names, label)] * (len(self.recording.launches) - len(self._owners))

    def offer(self, task: Task, step: Step, outputs: Sequence[Value]) -> None:
        for offer in filter(_needs_a_buffer, self.recording.inner_offers):
            self._offers.setdefault(offer.output.buffer, (offer, None))
        self.recording.inner_offers.clear()
        node, pairs = task.node, task.op.may_inplace if task.op else ()
        for index, output in enumerate(outputs):
            positions = [i for i, o in pairs if o == index and step.has(i)]
            if (
                positions
                and isinstance(output, Tensor)
                and _needs_a_buffer(offer := step.offer(output, positions))
            ):
                declaration = _Declaration(node, [node.inputs[i] for i in positions], node.outputs[index])
                self._offers[output.buffer] = offer, declaration

    def assemble(
        self,
        results: tuple[Value, ...],
        kept: Mapping[Buffer, str],
        inplace: bool,
    ) -> Segment:
        """`kept` says why a buffer must outlive the launches. The segment has no pause yet."""
        recording = self.recording
        if self._merges_maps:
            self._merge_maps()
        accesses = [launch.pointers() for launch in recording.launches]
        touched = dict.fromkeys(pointer.tensor.buffer for pointers in accesses for pointer in pointers)
        uploads = tuple(b for b in touched if b.host_index is not None and b not in self._inherited)
        memory = plan_memory(
            accesses,
            [label for _, label in self._owners],
            [offer for offer, _ in self._offers.values()],
            inherited=self._inherited,
            uploaded=uploads,
            kept=kept,
            collected=range(self._collected_before, recording.most_collected),
            inplace=inplace,
        )
        idle = {time for time, copy in recording.plain_copies.items() if memory.coincide(*copy)}
        needed = [time for time in range(len(accesses)) if time not in idle]
        fetched = (tensor for result in results for tensor in tensors_in(result) if tensor.size)
        downloads = (t for t in fetched if t.buffer.contents is None and t.buffer.host_index is None)
        return Segment(
            tuple(recording.launches[time] for time in needed),
            tuple(self._owners[time][0] for time in needed),
            tuple(recording.faults),
            bool(recording.draws),
            replace(memory, births=[memory.births[time] for time in needed]),
            uploads,
            tuple(buffer for buffer in touched if buffer.is_weight),
            tuple(buffer for buffer in touched if buffer.contents is not None and not buffer.is_weight),
            results,
            tuple(dict.fromkeys(downloads)),
            *self._inplace_records(memory),
            None,
        )

    def _merge_maps(self) -> None:
        recording, owners = self.recording, self._owners
        launches, gone = recording.launches, set[int]()
        for run in mergeable_runs(recording):
            launches[run.start] = merged_launch([recording.maps[time] for time in run])
            names = dict.fromkeys(name for time in run for name in owners[time][0])
            owners[run.start] = tuple(names), owners[run[-1]][1]
            recording.plain_copies.pop(run.start, None)
            gone.update(run[1:])
        if gone:
            left = [time for time in range(len(launches)) if time not in gone]
            copies = recording.plain_copies
            recording.plain_copies = {new: copies[old] for new, old in enumerate(left) if old in copies}
            recording.launches, self._owners = [launches[t] for t in left], [owners[t] for t in left]

    def _inplace_records(
        self, memory: MemoryPlan
    ) -> tuple[tuple[dict[str, str], ...], tuple[dict[str, str], ...]]:
        honoured, refused = [], []
        for (_, declared), verdict in zip(self._offers.values(), memory.verdicts, strict=True):
            if declared is None:
                continue
            record = {"node": declared.node.name, "op_type": declared.node.op_type}
            names = [(value and value.name) or "" for value in declared.sources]
            if verdict.taken is not None:
                honoured.append(
                    record | {"input": names[verdict.taken], "output": declared.output.name or ""}
                )
            else:
                reasons = (
                    f"input '{name}': {why}" for name, why in zip(names, verdict.refusals, strict=True)
                )
                refused.append(record | {"reason": printable("; ".join(dict.fromkeys(reasons)))})
        return tuple(honoured), tuple(refused)


def _needs_a_buffer(offer: Offer) -> bool:
    """An empty output has no launch, and a view or a constant has its buffer already."""
    output, buffer, sources = offer.output, offer.output.buffer, offer.sources
    is_whole = output.is_packed and output.nbytes == buffer.nbytes > 0 and buffer.contents is None
    return is_whole and bool(sources) and all(buffer is not source.buffer for source in sources)
