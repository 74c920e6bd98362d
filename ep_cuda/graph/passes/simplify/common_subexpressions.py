"""Computes once what the model computes several times, and drops what changes nothing.

Afterwards no Identity, and no Cast to the same type, stands between two tasks.
"""

from collections.abc import Hashable

import onnx_ir as ir

from ep_cuda.graph.analysis.keys import exact_key
from ep_cuda.graph.ir.editor import Editor
from ep_cuda.graph.ir.facts import Role, Task

# Exporters repeat small constants and sizes. Comparing weights would cost more than it finds.
_MOST_COMPARED_ELEMENTS = 64


def share_common_subexpressions(editor: Editor) -> None:
    first_of: dict[Hashable, Task] = {}
    for task in editor:
        node = task.node
        if task.role is not Role.DEVICE or task.bodies or node.captured or not _is_deterministic(task):
            continue
        if task.binds:
            continue
        if (source := _unchanged_input(editor, task)) is not None:
            editor.substitute(node.outputs[0], source)
            continue
        key = (
            node.domain,
            node.op_type,
            node.version,
            exact_key(sorted(node.attributes.items())),
            tuple(_identity(editor, value) for value in node.inputs),
            tuple(bool(value.name) for value in node.outputs),
        )
        first = first_of.setdefault(key, task)
        if first is task or editor.producer(first.node.outputs[0]) is not first:
            continue
        if task.op and task.op.traits.counts is not None:
            # Exporters write a NonZero for each tensor that a mask indexes. They share a count and a wait.
            for reader in list(editor.readers(node.outputs[0])):
                editor.rewire(reader, reader.node.inputs, first.node.outputs)
        elif _is_shareable(editor, task):
            for value, equal in zip(node.outputs, first.node.outputs, strict=True):
                editor.substitute(value, equal)


def drop_identities(editor: Editor) -> None:
    """Among them those around an expanded definition, which would hide its nodes from their neighbours."""
    for task in editor:
        if editor.is_op(task, "Identity") and (source := _unchanged_input(editor, task)) is not None:
            editor.substitute(task.node.outputs[0], source)


def _is_shareable(editor: Editor, task: Task) -> bool:
    """Further outputs may be scalars, such as a scale, but not caches or the parts of a Split."""
    return all(editor.shape(value) == () for value in task.node.outputs[1:])


def _is_deterministic(task: Task) -> bool:
    schema = task.node.schema
    return schema is not None and not schema.non_deterministic  # type: ignore[attr-defined]


def _unchanged_input(editor: Editor, task: Task) -> ir.Value | None:
    if not editor.is_op(task, "Identity", "Cast", "CastLike") or (source := task.node.inputs[0]) is None:
        return None
    before, after = editor.facts[source].type, editor.facts[task.node.outputs[0]].type
    return source if before == after and before.is_tensor and editor.array(source) is None else None


def _identity(editor: Editor, value: ir.Value | None) -> Hashable:
    data = None if value is None else editor.facts[value].data
    if value is None or data is None:
        return value
    if data.size > _MOST_COMPARED_ELEMENTS:  # each expanded definition has its own name for a weight
        return editor.facts[value].type, data.ctypes.data, data.shape, data.strides
    return editor.facts[value].type, exact_key(data)
