"""RoPE fusion: the region that reads Concat(-b, a), for halves a and b of x, reads x itself.

The halves may also be the even and the odd columns, stacked and flattened again.
"""

import numpy as np
import onnx_ir as ir

from ep_cuda.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from ep_cuda.core.sizes import are_same
from ep_cuda.graph.ir.editor import Editor
from ep_cuda.graph.ir.facts import Task
from ep_cuda.graph.passes.fusion.columns import columns_of
from ep_cuda.graph.passes.fusion.regions import Region, RegionBuilder, region_of
from ep_cuda.graph.passes.rewriting import before_reshape, is_reshape, rewrites
from ep_cuda.registry.attention.rotary import ROTARY_EMBEDDING, fused_rope
from ep_cuda.registry.base.formula import Formula, Functor


@rewrites("RotaryEmbedding")
def fuse_rope_casts(editor: Editor, task: Task) -> None:
    """The kernel computes in float32 anyway, so only the angles need be that wide."""
    (x, *others), result = task.node.inputs, task.node.outputs[0]
    widening, narrowing = editor.producer(x, "Cast"), editor.only_reader(result, "Cast")
    if (
        widening
        and narrowing
        and task.shapes
        and editor.is_on_device(task)
        and editor.dtype(result) == FLOAT32
    ):
        source, outputs = widening.node.reads[0], narrowing.node.outputs
        if editor.dtype(source) == editor.dtype(outputs[0]) in (FLOAT16, BFLOAT16):
            editor.add_fused(ROTARY_EMBEDDING, source, *others, like=task, outputs=outputs)


@rewrites("Concat")
def fuse_rope(editor: Editor, concat: Task) -> None:
    result, inputs = concat.node.outputs[0], concat.node.inputs
    shape = editor.shape(result)
    if len(inputs) != 2 or not shape or concat.node.attributes["axis"] not in (-1, len(shape) - 1):
        return
    unstacked, flatten = tuple(before_reshape(editor, value) for value in inputs), editor.only_reader(result)
    is_stacked = all(unstacked) and are_same(shape[-1:], (2,))
    if is_stacked and flatten and is_reshape(editor, flatten):
        result, inputs = flatten.node.outputs[0], unstacked
    negation = editor.producer(inputs[0], "Neg")
    a, b = columns_of(editor, inputs[1]), negation and columns_of(editor, negation.node.inputs[0])
    if not (a and b and a.source is b.source and editor.dtype(result) in FLOATS):
        return
    half, columns = a.width // 2, range(a.width)
    halves = (columns[::2], columns[1::2]) if is_stacked else (columns[:half], columns[half:])
    if a.width % 2 or (a.taken, b.taken) != halves:
        return
    if are_same(editor.shape(result), editor.shape(a.source)):
        _fuse(editor, result, a.source, a.width, 1 if is_stacked else half)


def _fuse(editor: Editor, rotated: ir.Value, source: ir.Value, width: int, distance: int) -> None:
    """`rotated` has (-b, a) wherever `source` has (a, b), in columns that are `distance` apart."""
    dtype, task = editor.dtype(rotated), editor.only_reader(rotated)
    region = region_of(editor, task)
    if region is None:
        task, region = editor.producer(rotated), Region(Formula((dtype,)), (rotated,))
    assert task is not None
    signs = np.resize(np.repeat([-1, 1], distance), width).astype(dtype)
    # The first operand is the source with its pairs swapped, which lacks only the signs.
    builder = RegionBuilder(editor, rotated, editor.constant(signs, f"constant of {task.node.name}"))
    builder.handles[rotated] = builder.apply(Functor("Mul"), dtype, *builder.handles.values())
    formula, (_, *others) = builder.finish(builder.add(region))
    editor.add_fused(fused_rope(formula, distance), source, *others, like=task, outputs=task.node.outputs)
