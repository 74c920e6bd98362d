"""Concats that undo a split, and slices that undo a Concat. Either would copy what lies in place already."""

from typing import NamedTuple

import onnx_ir as ir

from ep_cuda.core.sizes import Size, are_same, provable
from ep_cuda.graph.ir.editor import Editor
from ep_cuda.graph.ir.facts import Task
from ep_cuda.graph.passes.rewriting import rewrites
from ep_cuda.registry.shape.views import slices_of

# Finding a part takes time for each of them.
_MOST_PARTS = 64


class _Range(NamedTuple):
    """A run of neighbouring positions along one axis of a value."""

    source: ir.Value
    start: Size
    stop: Size


@rewrites("Concat")
def simplify_concats(editor: Editor, task: Task) -> None:
    if not task.shapes or len(task.node.inputs) > _MOST_PARTS:
        return
    axis = _axis(task, 1)
    parts = [_part_of_concat(editor, value, axis) or value for value in task.node.reads]
    ranges, joined, first = [_range_of(editor, value, axis) for value in parts], [], 0
    while first < len(parts):
        count, whole = _whole_at(editor, ranges[first:], axis)
        joined.append(whole or parts[first])
        first += count
    if len(joined) == 1:
        editor.substitute(task.node.outputs[0], joined[0])
    elif all(editor.array(value) is not None for value in joined):
        return  # it would be folded, and a constant cannot take over an output
    elif joined != task.node.reads:
        editor.add("Concat", *joined, like=task, outputs=task.node.outputs, axis=axis)


def _axis(task: Task, default: int) -> int:
    assert task.shapes is not None
    return int(task.node.attributes.get("axis", default)) % len(task.shapes[0])


def _length(editor: Editor, value: ir.Value, axis: int) -> Size:
    shape = editor.shape(value)
    assert shape is not None
    return shape[axis]


def _range_of(editor: Editor, value: ir.Value, axis: int) -> _Range | None:
    task = editor.producer(value, "Slice", "Split")
    if not (task and task.shapes) or len(task.shapes) > _MOST_PARTS:
        return None
    if editor.is_op(task, "Split"):
        if _axis(task, 0) != axis:
            return None
        start: Size = sum(shape[axis] for shape in task.shapes[: task.node.outputs.index(value)])
    else:
        slices = slices_of(editor.call(task))
        if list(slices) != [axis] or slices[axis][2] != 1:
            return None
        start = slices[axis][0]
    return _Range(task.node.reads[0], start, start + _length(editor, value, axis))


def _whole_at(editor: Editor, ranges: list[_Range | None], axis: int) -> tuple[int, ir.Value | None]:
    """The value that the first few make up, and their number."""
    reached: Size = 0
    for count, found in enumerate(ranges, 1):
        if not (
            found and ranges[0] and found.source is ranges[0].source and provable(found.start == reached)
        ):
            break
        if provable((reached := found.stop) == _length(editor, found.source, axis)):
            return count, found.source
    return 1, None


def _part_of_concat(editor: Editor, value: ir.Value, axis: int) -> ir.Value | None:
    """The input of an earlier Concat that it was cut out of again."""
    found = _range_of(editor, value, axis)
    concat = editor.producer(found.source, "Concat") if found else None
    if not (found and concat and concat.shapes) or _axis(concat, 1) != axis:
        return None
    start: Size = 0
    for part in concat.node.reads[:_MOST_PARTS]:
        if provable(start == found.start) and are_same(editor.shape(part), editor.shape(value)):
            return part
        start += _length(editor, part, axis)
    return None
