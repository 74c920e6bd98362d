"""Epilogue fusion: the kernel of a GEMM or convolution applies the next region, also across a reshape."""

from dataclasses import replace

import onnx_ir as ir

from ep_cuda.core.dtypes import FLOAT8S, FLOATS
from ep_cuda.core.sizes import Shape, are_same, provable
from ep_cuda.graph.ir.editor import Editor
from ep_cuda.graph.ir.facts import Task
from ep_cuda.graph.passes.fusion.regions import (
    Region,
    RegionBuilder,
    depths_of,
    fits_epilogue,
    region_of,
    takes_epilogue,
)
from ep_cuda.graph.passes.rewriting import is_reshape, needed_elsewhere
from ep_cuda.registry.base.formula import Formula
from ep_cuda.registry.base.op import Op, op_factory
from ep_cuda.registry.gemm.epilogue import EpilogueOp, with_epilogue
from ep_cuda.registry.gemm.operands import BYTES

_FUSION = "epilogues"


def fuse_epilogues(editor: Editor) -> None:
    depths = depths_of(editor)
    for task in editor:
        region = region_of(editor, task)
        if region is None:
            continue
        found = [(gemm, v) for v in region.operands if (gemm := gemm_behind(editor, v, task))]
        if not found:
            _refuse_shared(editor, task, region)
        elif not fits_epilogue(editor, region.operands):
            count = len(region.operands) - 1
            editor.refuse(
                found[0][0], _FUSION, f"{task.node.label} and its region have {count} more operands"
            )
        else:
            # The one that ends the longest branch, so that the others can run beside that branch.
            last = max(found, key=lambda pair: (depths.get(pair[1], 0), editor.position(pair[0])))
            _fuse(editor, *last, task, region)


def _refuse_shared(editor: Editor, task: Task, region: Region) -> None:
    for value in region.operands:
        gemm = editor.producer(value)
        if gemm and (gemm.node.name, _FUSION) in editor.refusals:
            continue
        if not (gemm and editor.is_on_device(gemm) and takes_epilogue(editor, gemm)) or editor.only_reader(
            value
        ):
            continue
        # A row kernel will take the region instead.
        joins_rows = any(reader.op and reader.op.row_formula for reader in editor.readers(value))
        if not joins_rows and are_same(editor.shape(value), editor.shape(task.node.outputs[0])):
            editor.refuse(gemm, _FUSION, needed_elsewhere(editor, value, task))


def gemm_behind(editor: Editor, value: ir.Value, reader: Task) -> Task | None:
    """The GEMM whose result `value` is a view of, if only `reader` needs it and does not broadcast it."""
    shape, final = editor.shape(value), editor.shape(reader.node.outputs[0])
    if shape is not None and final is not None and _is_smaller(shape, final):
        return None
    while editor.only_reader(value) is reader and (task := editor.producer(value)):
        if task.op and task.op.takes_epilogue and editor.is_on_device(task):
            is_direct = not is_reshape(editor, reader)
            is_known = task.shapes is not None and are_same(shape, final)
            return task if (is_direct or is_known) and task.op.takes_epilogue(editor.call(task)) else None
        if not is_reshape(editor, task) or task.node.inputs[0] is None:
            break
        reader, value = task, task.node.inputs[0]
    return None


def _is_smaller(shape: Shape, final: Shape) -> bool:
    padded = (1,) * (len(final) - len(shape)) + shape
    return any(provable(a == 1) and not provable(b == 1) for a, b in zip(padded, final, strict=True))


@op_factory
def _with_shapes(op: Op, shapes: tuple[Shape, ...]) -> Op:
    return replace(op, shape=lambda call: shapes)


def _fuse(editor: Editor, gemm: Task, result: ir.Value, task: Task, region: Region) -> None:
    assert gemm.op is not None
    builder = RegionBuilder(editor, result)
    formula, (_, *others) = builder.finish(builder.add(region))
    inputs, is_reshaped = gemm.node.inputs, result is not gemm.node.outputs[0]
    quantiser, levels = (not is_reshaped and _quantiser(editor, gemm, task)) or (None, None)
    op = with_epilogue(gemm.op, len(inputs), EpilogueOp(formula, levels=levels))
    if is_reshaped:
        assert task.shapes is not None and gemm.shapes is not None
        op = _with_shapes(op, (task.shapes[0], gemm.shapes[0]))
    editor.add_fused(
        op,
        *inputs,
        *others,
        like=gemm,
        outputs=[*task.node.outputs, *(quantiser.node.outputs if quantiser else ())],
    )


def _quantiser(editor: Editor, gemm: Task, task: Task) -> tuple[Task, Formula] | None:
    """Where an 8-bit product's result is needed both as floats and as levels, the task that makes those."""
    (result,), shape = task.node.outputs, editor.shape(gemm.node.outputs[0])
    is_wide = editor.is_op(gemm, "MatMulInteger", "ConvInteger") and editor.dtype(result) in FLOATS
    if not (is_wide and are_same(shape, editor.shape(result))):
        return None
    for reader in editor.readers(result):
        region = region_of(editor, reader)
        if region and len(region.operands) == 1 and region.formula.dtype in BYTES | FLOAT8S:
            return reader, region.formula
    return None
