"""What `explain` returns."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ep_cuda.core.errors import printable
from ep_cuda.executor.program import Segment


class Report:
    """The program that `run` executes for some feeds. `str(report)` is for people."""

    def __init__(self, segments: Sequence[Segment], device: str) -> None:
        self._segments = tuple(segments)
        self._device = device

    def to_dict(self) -> dict[str, Any]:
        """The same facts, ready for JSON."""
        segments = self._segments
        records = [record for segment in segments for record in _inplace_records(segment)]
        return {
            "launches": [
                {"kernel": launch.kernel.expression, "nodes": list(nodes)}
                for segment in segments
                for launch, nodes in zip(segment.launches, segment.launch_nodes, strict=True)
            ],
            "fallback_nodes": [task.node.name for s in segments if s.pause for task in s.pause.tasks],
            "inplace": [record for record in records if "reason" not in record],
            "refused_inplace": [record for record in records if "reason" in record],
            "arena_bytes": max(segment.memory.arena_bytes for segment in segments),
            "live_bytes": max(segment.memory.live_bytes for segment in segments),
            "host_syncs": sum(segment.uses_device for segment in segments[:-1]),
            "cache_lengths": [lengths[0], lengths[-1]] if (lengths := segments[0].lengths) else None,
        }

    def __str__(self) -> str:
        facts = self.to_dict()
        kernels = Counter(launch["kernel"] for launch in facts["launches"])
        lines = [
            f"Device: {self._device}",
            f"Arena: {facts['arena_bytes']:,} bytes ({facts['live_bytes']:,} live at the peak)",
            f"Waits for the device before the end: {facts['host_syncs']}",
            *(
                ["Serves caches of {} to {} rows".format(*served)]
                if (served := facts["cache_lengths"])
                else []
            ),
            f"Launches: {len(facts['launches'])}",
            *(f"  {count:4} x {kernel}" for kernel, count in kernels.most_common()),
            f"Nodes on the CPU: {len(facts['fallback_nodes'])}",
            *(f"  {name}" for name in facts["fallback_nodes"]),
            f"In place: {len(facts['inplace'])}",
            *("  {node} ({op_type}): {output} overwrites {input}".format_map(r) for r in facts["inplace"]),
            f"Not in place: {len(facts['refused_inplace'])}",
            *("  {node} ({op_type}): {reason}".format_map(r) for r in facts["refused_inplace"]),
        ]
        return "\n".join(map(printable, lines))


def _inplace_records(segment: Segment) -> Iterator[dict[str, str]]:
    """The parts of a composed op make offers that no report mentions."""
    for (node, positions, output), verdict in zip(segment.declarations, segment.memory.verdicts, strict=True):
        if output is None:
            continue
        record = {"node": node.name, "op_type": node.op_type}
        names = [(value.name or "") if (value := node.inputs[index]) else "" for index in positions]
        if verdict.taken is not None:
            yield record | {"input": names[verdict.taken], "output": node.outputs[output].name or ""}
        else:
            reasons = (f"input '{name}': {why}" for name, why in zip(names, verdict.refusals, strict=True))
            yield record | {"reason": printable("; ".join(dict.fromkeys(reasons)))}
