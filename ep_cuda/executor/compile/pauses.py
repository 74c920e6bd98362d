"""What must outlast the end of a segment."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ep_cuda.core.tensor import Buffer, TensorSequence, Value, tensors_in
from ep_cuda.executor.program.resume import Caller
from ep_cuda.graph.ir.facts import Task


def still_needed(
    values: Mapping[ir.Value, Value], callers: Sequence[Caller]
) -> tuple[dict[ir.Value, Value], dict[Buffer, str]]:
    """The values that later segments use, and why each buffer of theirs must be kept."""
    carried: dict[ir.Value, Value] = {}
    reasons: dict[Buffer, str] = {}
    for subgraph, position, *_ in callers:
        for graph_value, value in values.items():
            if subgraph.last_use.get(graph_value, -1) >= position:
                carried[graph_value] = value
            if (last := subgraph.last_read.get(graph_value, -1)) >= position:
                is_read = last < len(subgraph.tasks)
                why = f"read later by {subgraph.tasks[last].node.label}" if is_read else "returned"
                tensors = value.loose if isinstance(value, TensorSequence) else tensors_in(value)
                reasons |= {tensor.buffer: why for tensor in tensors}
    return carried, reasons


def releases(tasks: Sequence[Task], yields: Sequence[ir.Value]) -> tuple[tuple[ir.Value, ...], ...]:
    seen, freed = set(yields), []
    for task in reversed(tasks):
        freed.append(tuple({*task.node.reads, *task.node.outputs} - seen))
        seen.update(freed[-1])
    return tuple(freed[::-1])
