"""What the page draws, as JSON. Its parts refer to each other by their positions in the lists."""

from collections.abc import Hashable, Sequence
from typing import Any

from ep_cuda.cli.explain.refusals import REFUSALS, classify_refusal
from ep_cuda.cli.explain.wording import PLACES, ending
from ep_cuda.core.errors import printable
from ep_cuda.core.tensor import COLLECTED, Buffer
from ep_cuda.device.launch import ERROR_WORDS, PARAMETER_BLOCK, Launch
from ep_cuda.executor.report.report import Decision, Report, decisions
from ep_cuda.executor.report.timeline import Timeline

_Record = dict[str, Any]
_UNDRAWN = PARAMETER_BLOCK, ERROR_WORDS


def page_data(report: Report, title: str, notes: Sequence[str]) -> _Record:
    facts, placements, timeline = report.to_dict(), report._placements, Timeline(report._segments)
    buffers, boxes = _Buffers(), []
    for number, box in enumerate(timeline.boxes):
        boxes.append({"slot": box.slot.name.lower(), "offset": box.offset, "bytes": box.nbytes})
        for lifetime in box.lifetimes:
            record = buffers.records[buffers.number(lifetime.buffer, lifetime.first)]
            record |= {"box": number, "first": lifetime.first, "last": lifetime.last, "bytes": box.nbytes}

    def nodes(names: Sequence[str]) -> list[int]:
        return [placements.positions[node] for node in placements.owners(names)]

    kernels: dict[str, int] = {}
    segments, launches, outcomes, reported = [], [], [], iter(facts["launches"])
    for segment, start in zip(report._segments, timeline.starts, strict=True):
        last = start + len(segment.launches) + 1
        segments.append({"first": start, "last": last, "ending": printable(ending(segment))})
        for step, launch in enumerate(segment.launches, start + 1):
            record = next(reported)
            record["kernel"] = kernels.setdefault(record["kernel"], len(kernels))
            record |= {"step": step, "nodes": nodes(record["nodes"]), "shared": launch.shared_bytes}
            launches.append(record | {"operands": buffers.operands(launch, start)})
        for decision in decisions(segment):
            node, buffer = nodes([decision.node.name])[0], buffers.number(decision.buffer, start)
            outcomes.append({"node": node, "buffer": buffer, **_outcome(decision)})
    return {
        "title": printable(title),
        "notes": list(map(printable, notes)),
        "figures": {key: facts[key] for key in ("arena_bytes", "live_bytes", "weight_bytes", "host_syncs")},
        "places": PLACES,
        "nodes": [{key: printable(text) for key, text in node.items()} for node in facts["nodes"]],
        "advice": {kind.title: kind.advice for kind in REFUSALS},
        "steps": timeline.steps,
        "segments": segments,
        "kernels": list(map(printable, kernels)),
        "launches": launches,
        "boxes": boxes,
        "buffers": buffers.records,
        "decisions": outcomes,
        "unfused": [
            {
                "node": nodes([found["node"]])[0],
                "fusion": found["fusion"],
                "reason": printable(found["reason"]),
            }
            for found in facts["refused_fusions"]
        ],
    }


def _outcome(decision: Decision) -> _Record:
    if decision.taken is not None:
        return {"input": printable(decision.taken)}
    return {
        "kind": printable(classify_refusal(reason for _, reason in decision.refusals).title),
        "refusals": [list(map(printable, pair)) for pair in decision.refusals],
    }


class _Buffers:
    def __init__(self) -> None:
        self.records: list[_Record] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, buffer: Buffer, start: int) -> int:
        """What loops collect has a box for each segment. Weights and constants have none."""
        key = (buffer, start) if buffer is COLLECTED else buffer
        if key not in self._numbers:
            self._numbers[key] = len(self.records)
            self.records.append({"name": printable(buffer.name), "bytes": buffer.nbytes})
        return self._numbers[key]

    def operands(self, launch: Launch, start: int) -> list[tuple[int, str, str]]:
        found = (
            (self.number(tensor.buffer, start), pointer.access.value, f"{tensor.dtype}{list(tensor.shape)}")
            for pointer in launch.operands()
            if (tensor := pointer.tensor).buffer not in _UNDRAWN and tensor.size
        )
        return list(dict.fromkeys(found))
