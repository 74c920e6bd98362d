"""The QuantizeLinear and DequantizeLinear that are left become regions, and then fuse as any region does."""

from typing import cast

import numpy as np
import onnx_ir as ir

from ep_cuda.core.dtypes import FLOAT32, HALVES
from ep_cuda.graph.ir.editor import Editor
from ep_cuda.graph.ir.facts import Task
from ep_cuda.graph.passes.fusion.regions import Region, RegionBuilder, region_of
from ep_cuda.graph.passes.rewriting import rewrites
from ep_cuda.registry.base.formula import Formula
from ep_cuda.registry.elementwise.pointwise import region_op
from ep_cuda.registry.gemm.requantise import MAY_KEEP_DIGITS, UNROUNDED
from ep_cuda.registry.quantization.formulas import dequantised, inverses, quantised
from ep_cuda.registry.quantization.quantize import (
    check_parameters,
    division_dtype,
    is_elementwise,
    is_per_tensor,
    scaled_axis,
)


@rewrites("Cast")
def skip_own_roundings(editor: Editor, task: Task) -> None:
    """Like any other half, a scaled product or a dequantised tensor is rounded only where it is stored."""
    (x,), (result,) = task.node.reads, task.node.outputs
    if MAY_KEEP_DIGITS in task.node.attributes and editor.dtype(result) in HALVES:
        formula = Formula.of(UNROUNDED, editor.dtype(result), editor.dtype(x))
        editor.add_fused(region_op(formula), x, like=task, outputs=[result])


@rewrites("QuantizeLinear", "DequantizeLinear")
def quantisers_to_regions(editor: Editor, task: Task) -> None:
    region = region_of(editor, task) or _with_operands(editor, task)
    if region is None:
        return
    (result,), op = task.node.outputs, region_op(region.formula)
    if editor.is_op(task, "DequantizeLinear"):
        # Each reader that can do so dequantises for itself, so that only the levels are ever stored.
        fusing = [r for r in editor.readers(result) if r.op and (r.op.formula or r.op.row_formula)]
        for reader in fusing[not editor.is_returned(result) and len(fusing) == len(editor.readers(result)) :]:
            (own,) = editor.add_fused(op, *region.operands, like=task).node.outputs
            editor.rewire(reader, [own if value is result else value for value in reader.node.inputs])
    editor.add_fused(op, *region.operands, like=task, outputs=[result])


def _with_operands(editor: Editor, task: Task) -> Region | None:
    """For scales along an axis, and for those that are not constants."""
    call, (x, scales, zeros) = editor.call(task), (*task.node.inputs, None)[:3]
    if not (x and scales and task.shapes and is_elementwise(call)):
        return None
    check_parameters(call)
    if call.guards:  # only the op's own kernel checks its parameters again
        return None
    shape = () if is_per_tensor(call) else (-1, *[1] * (len(call.shape(0)) - 1 - scaled_axis(call)))
    builder, result = RegionBuilder(editor, x), editor.dtype(task.node.outputs[0])

    def spread(value: ir.Value) -> int:
        (view,) = editor.add("Reshape", value, np.array(shape, np.int64), like=task)
        return builder.read(view)

    known_scales, known_zeros = editor.array(scales), editor.array(zeros)
    has_zeros = zeros is not None and (known_zeros is None or known_zeros.astype(FLOAT32).any())
    zero = spread(cast(ir.Value, zeros)) if has_zeros else None
    if editor.is_op(task, "DequantizeLinear"):
        return builder.finish(dequantised(builder, result, builder.read(x), spread(scales), zero))
    precision, inverse = division_dtype(call), None
    with np.errstate(over="ignore"):
        found = None if known_scales is None else inverses(known_scales.astype(precision).astype(FLOAT32))
    if found is not None:
        inverse = spread(editor.constant(np.asarray(found), f"constant of {task.node.name}"))
    saturates = bool(call.attributes.get("saturate", 1))
    return builder.finish(
        quantised(builder, result, precision, saturates, builder.read(x), spread(scales), inverse, zero)
    )
