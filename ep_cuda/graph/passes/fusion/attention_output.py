"""Has attention write its output as the Cast, Q or Transposes that follow want it, which saves a launch."""

from ep_cuda.core.dtypes import FLOAT32, HALVES
from ep_cuda.graph.ir.editor import Editor
from ep_cuda.graph.ir.facts import Task
from ep_cuda.graph.passes.fusion.regions import region_of
from ep_cuda.graph.passes.rewriting import is_reshape, rewrites
from ep_cuda.graph.passes.simplify.views import transpose_order
from ep_cuda.registry.attention.output import (
    AttentionLowering,
    with_output_dtype,
    with_output_order,
    with_output_quantiser,
)
from ep_cuda.registry.attention.output_levels import is_quantiser


@rewrites()
def fuse_attention_cast(editor: Editor, task: Task) -> None:
    if not (task.op and isinstance(task.op.lower, AttentionLowering) and task.shapes):
        return
    result, *others = task.node.outputs
    cast = editor.only_reader(result, "Cast")
    if cast and editor.dtype(result) == FLOAT32 and (half := editor.dtype(cast.node.outputs[0])) in HALVES:
        op = with_output_dtype(task.op, half)
        editor.add_fused(op, *task.node.inputs, like=task, outputs=[*cast.node.outputs, *others])


@rewrites()
def fuse_attention_quantiser(editor: Editor, task: Task) -> None:
    """The views between them then move levels. Only wgmma stores those itself."""
    if not (task.op and isinstance(task.op.lower, AttentionLowering) and task.op.lower.takes_quantiser):
        return
    value, *others = task.node.outputs
    if others or not (task.shapes and editor.target.has_wgmma and editor.dtype(value) in HALVES):
        return
    views = []
    while (reader := editor.only_reader(value)) and (
        is_reshape(editor, reader) or editor.is_op(reader, "Transpose")
    ):
        views.append(reader)
        value = reader.node.outputs[0]
    if not (reader and (region := region_of(editor, reader)) and is_quantiser(region.formula)):
        return
    op, end = with_output_quantiser(task.op, region.formula), reader.node.outputs
    (value,) = editor.add_fused(
        op, *task.node.inputs, like=task, outputs=1 if views else end, absorbs=[reader]
    ).node.outputs
    for view in views:
        (value,) = editor.add_copy(view, [value, *view.node.inputs[1:]], end if view is views[-1] else 1)


@rewrites()
def fuse_attention_transpose(editor: Editor, task: Task) -> None:
    if not (task.op and isinstance(task.op.lower, AttentionLowering) and task.op.name == "Attention"):
        return
    value = task.node.outputs[0]
    order = tuple(range(rank := len(editor.shape(value) or ())))
    while rank and (reader := editor.only_reader(value, "Transpose")) and reader.shapes:
        order, value = tuple(order[axis] for axis in transpose_order(reader, rank)), reader.node.outputs[0]
    if rank in (3, 4) and order[-1] == rank - 1:
        task.op = with_output_order(task.op, order)
