"""What loading can tell of the loops that the device repeats."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ep_cuda.core.sizes import Outline, size_key
from ep_cuda.graph.ir.facts import Fact, Origin, Role, Task
from ep_cuda.registry.control.bodies import LoopBody

_Facts = Mapping[ir.Value, Fact]


def describe_body(task: Task, facts: _Facts) -> LoopBody:
    if not (body := task.node.bodies.get("body")):
        return LoopBody()
    sources, read = {value: n for n, value in enumerate(body.inputs)}, set(body.outputs)
    for node in (inner.node for inner in task.bodies["body"]):
        read.update(node.reads)
        if (node.domain, node.op_type) == ("", "Identity") and node.reads[0] in sources:
            sources[node.outputs[0]] = sources[node.reads[0]]
    origins = [facts[value].origin for value in body.outputs]
    return LoopBody(
        list(map(sources.get, body.outputs)),
        [origin is Origin.CONSTANTS for origin in origins],
        [origin is Origin.DATA for origin in origins],
        [n for n, value in enumerate(body.inputs) if value not in read],
    )


def read_on_host(task: Task, facts: _Facts) -> list[ir.Value]:
    """The values whose elements it needs, but for a trip count and conditions that the device can follow.

    One program then serves all that are fed. If a body turns out to need unrolling, that only costs a wait.
    """
    values = [*task.host_inputs, *task.host_results]
    if task.bodies and task.node.op_type == "Loop" and _has_steady_shapes(task, facts, set(), True):
        return [value for value in values if facts[value].origin is not Origin.DATA]
    return values


def _has_steady_shapes(task: Task, facts: _Facts, varying: set[ir.Value], is_repeated: bool) -> bool:
    """`varying` gains the values whose elements the host would not know."""
    node = task.node
    if node.op_type == "If":
        then, otherwise = (body.outputs for body in node.bodies.values())
        if is_repeated and not _are_alike(then, otherwise, facts):
            return False
    elif node.op_type == "Loop":
        body, passed_on = node.bodies["body"], describe_body(task, facts).passed_on
        carried = len(body.inputs) - 2
        is_counted = not is_repeated and (
            passed_on[0] == 1 or facts[body.outputs[0]].origin is Origin.CONSTANTS
        )
        if len(node.outputs) > carried and not is_counted:
            return False
        if not _are_alike(body.inputs[2:], body.outputs[1 : 1 + carried], facts):
            return False
        varying.add(body.inputs[0])
        for n in range(2, len(body.inputs)):
            if passed_on[n - 1] != n or node.inputs[n] in varying:
                varying.add(body.inputs[n])
    else:
        varying.update(value for body in node.bodies.values() for value in body.inputs)
    for inner in (inner for tasks in task.bodies.values() for inner in tasks):
        varies = inner.reads_elements and not varying.isdisjoint(inner.node.reads)
        needs_elements = not varying.isdisjoint(inner.host_inputs)
        if inner.bodies:
            if not _has_steady_shapes(inner, facts, varying, needs_elements):
                return False
        elif (
            inner.role is Role.FALLBACK
            or needs_elements
            or (varies if inner.op is None else inner.op.measure)
        ):
            return False
        if varies:
            varying.update(inner.node.outputs)
    return True


def _are_alike(some: Sequence[ir.Value], others: Sequence[ir.Value], facts: _Facts) -> bool:
    def key(outline: Outline | None) -> object:
        return object() if outline is None else [object() if n is None else size_key(n) for n in outline]

    return len(some) == len(others) and all(
        facts[a].type.is_tensor and key(facts[a].likely_shape) == key(facts[b].likely_shape)
        for a, b in zip(some, others, strict=True)
    )
