"""What `explain` returns."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ep_cuda.core.errors import printable
from ep_cuda.core.tensor import Buffer
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.report.launch_records import (
    conditional_records,
    launch_records,
    setup_records,
    weight_bytes,
)
from ep_cuda.executor.report.placement import NodePlacement, Placements
from ep_cuda.graph.ir.model import Node


class Report:
    """The program that `run` executes for some feeds. `str(report)` is for people."""

    def __init__(self, segments: Sequence[Segment], device: str) -> None:
        self._segments = tuple(segments)
        self._device = device

    def to_dict(self) -> dict[str, Any]:
        """The same facts, ready for JSON."""
        segments = self._segments
        records = [decision.to_record() for segment in segments for decision in decisions(segment)]
        return {
            "launches": list(launch_records(segments)),
            "setup_launches": list(setup_records(segments)),
            "conditionals": [
                record | {"node": self._placements.owner(record["node"])}
                for record in conditional_records(segments)
            ],
            "fallback_nodes": [task.node.name for s in segments if s.pause for task in s.pause.tasks],
            "inplace": [record for record in records if "reason" not in record],
            "refused_inplace": [record for record in records if "reason" in record],
            "arena_bytes": max(segment.memory.arena_bytes for segment in segments),
            "live_bytes": max(segment.memory.live_bytes for segment in segments),
            "weight_bytes": weight_bytes(segments),
            "host_syncs": sum(segment.uses_device for segment in segments[:-1]),
            "cache_lengths": [lengths[0], lengths[-1]] if (lengths := segments[0].lengths) else None,
            "nodes": list(self._placements.records()),
            "fusions": list(self._fusions()),
            "refused_fusions": list(self._refused_fusions()),
            "widened": list(self._widened()),
        }

    def _widened(self) -> Iterator[dict[str, str]]:
        narrowed, placements = self._segments[0].subgraphs[0].analysis.narrowed, self._placements
        reasons = {
            placements.owner(node.name): why for node, why in reversed(narrowed.widened if narrowed else ())
        }
        for node in placements.owners(reasons):
            yield {"node": node.name, "op_type": node.op_type, "reason": reasons[node.name]}

    @functools.cached_property
    def _placements(self) -> Placements:
        return Placements(self._segments)

    def _fusions(self) -> Iterator[dict[str, list[str]]]:
        """Each set of nodes that share launches, once, however often a loop repeats it."""
        kernels: dict[tuple[str, ...], dict[str, None]] = {}
        for segment in self._segments:
            for launch, names in zip(segment.launches, segment.launch_nodes, strict=True):
                kernels.setdefault(names, {})[launch.kernel.expression] = None
        for names, expressions in kernels.items():
            if len(nodes := self._placements.owners(names)) > 1:
                yield {
                    "nodes": [node.name for node in nodes],
                    "op_types": [node.op_type for node in nodes],
                    "kernels": list(expressions),
                }

    def _refused_fusions(self) -> Iterator[dict[str, str]]:
        """The broken assumptions, and then what the passes refused in the graphs that these feeds enter."""
        segments, placements = self._segments, self._placements
        subgraphs = dict.fromkeys(subgraph for segment in segments for subgraph in segment.subgraphs)
        fused = {task.node.name for subgraph in subgraphs for task in subgraph.unfused_tasks}
        analysis = segments[0].subgraphs[0].analysis
        refusals = [refusal for segment in segments for refusal in segment.broken]
        refusals += [refusal for refusal in analysis.refusals if analysis.fuses and refusal.node in fused]
        firsts: dict[tuple[str, str], dict[str, str]] = {}
        for refusal in refusals:
            for node in placements.owners([refusal.node]):
                record = refusal._replace(
                    node=node.name, op_type=node.op_type, reason=printable(refusal.reason)
                )
                firsts.setdefault((node.name, refusal.fusion), record._asdict())
        return iter(firsts.values())

    def __str__(self) -> str:
        facts = self.to_dict()
        kernels = Counter(launch["kernel"] for launch in facts["launches"])
        places = Counter(node["placement"] for node in facts["nodes"])
        on_cpu = [node for node in facts["nodes"] if node["placement"] == NodePlacement.CPU]
        lines = [
            f"Device: {self._device}",
            f"Arena: {facts['arena_bytes']:,} bytes ({facts['live_bytes']:,} live at the peak)",
            f"Weights: {facts['weight_bytes']:,} bytes",
            f"Waits for the device before the end: {facts['host_syncs']}",
            *(
                ["Serves caches of {} to {} rows".format(*served)]
                if (served := facts["cache_lengths"])
                else []
            ),
            f"Nodes: {', '.join(f'{places[p]} {p}' for p in NodePlacement if places[p]) or 0}",
            f"Fusions: {len(facts['fusions'])}",
            f"Not fused: {len(facts['refused_fusions'])}",
            *("  {node} ({op_type}), {fusion}: {reason}".format_map(r) for r in facts["refused_fusions"]),
            f"Launches: {len(facts['launches'])}",
            *(f"  {line}" for line in describe_work(facts["launches"])),
            *(f"  {count:4} x {kernel}" for kernel, count in kernels.most_common()),
            *describe_conditionals(facts["conditionals"]),
            *([f"Launches in the first run alone: {len(once)}"] if (once := facts["setup_launches"]) else []),
            f"Nodes on the CPU: {len(on_cpu)}",
            *("  {node} ({op_type}): {reason}".format_map(node) for node in on_cpu),
            *([f"Widened to float32: {len(facts['widened'])}"] if facts["widened"] else []),
            *("  {node} ({op_type}): {reason}".format_map(node) for node in facts["widened"]),
            f"In place: {len(facts['inplace'])}",
            *("  {node} ({op_type}): {output} overwrites {input}".format_map(r) for r in facts["inplace"]),
            f"Not in place: {len(facts['refused_inplace'])}",
            *("  {node} ({op_type}): {reason}".format_map(r) for r in facts["refused_inplace"]),
        ]
        return "\n".join(map(printable, lines))


def describe_work(launches: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Sums up a report's launches."""
    if launches:
        depths: list[int] = []
        for launch in launches:
            depths.append(1 + max((depths[earlier] for earlier in launch["after"]), default=0))
        flops, nbytes = (sum(launch[key] for launch in launches) for key in ("flops", "bytes"))
        yield f"Longest chain of launches: {max(depths):,}"
        yield f"Work: {flops:,} FLOPs in products, {nbytes:,} bytes read and written"
        yield f"Launches that only move data: {sum(launch['only_moves'] for launch in launches):,}"


def describe_conditionals(records: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if records:
        yield f"Control flow on the device: {len(records)}"
    for record in records:
        body, otherwise = (len(range(*record[key] or [0])) for key in ("body", "else"))
        work = f"repeats {body:,}" if record["kind"] == "while" else f"runs {body:,} or else {otherwise:,}"
        yield f"  {record['node']}: {work} of the launches"


class Decision(NamedTuple):
    """What the planner made of one output's MayInplace declarations."""

    node: Node
    output: str
    buffer: Buffer  # the output's
    taken: str | None  # the input that it overwrites
    refusals: list[tuple[str, str]]  # (input, reason) for each that was tried in vain

    def to_record(self) -> dict[str, str]:
        record = {"node": self.node.name, "op_type": self.node.op_type}
        if self.taken is not None:
            return record | {"input": self.taken, "output": self.output}
        reasons = (f"input '{name}': {why}" for name, why in self.refusals)
        return record | {"reason": printable("; ".join(reasons))}


def decisions(segment: Segment) -> Iterator[Decision]:
    """The parts of a composed op have in-place candidates that no report mentions."""
    for (node, positions, output), found in zip(segment.inplace_sites, segment.memory.decisions, strict=True):
        if output is not None:
            names = [(value.name or "") if (value := node.inputs[index]) else "" for index in positions]
            taken = names[len(found.refusals)] if found.taken else None
            refusals = list(dict.fromkeys(zip(names, map(str, found.refusals), strict=False)))
            yield Decision(node, node.outputs[output].name or "", found.output, taken, refusals)
