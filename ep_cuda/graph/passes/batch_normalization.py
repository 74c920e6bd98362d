"""Folds what scales and shifts each channel by constants into the weights of the product before it.

Afterwards an inference BatchNormalization with constant statistics is gone: if no product could take it,
it is a Mul and an Add, which join regions. New constants are computed in float64 and rounded once.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ep_cuda.core.dtypes import FLOAT16, FLOAT64, FLOATS, ONNX_CODES, Array, DType
from ep_cuda.core.sizes import provable
from ep_cuda.graph.editor import Editor
from ep_cuda.graph.facts import Task
from ep_cuda.registry.formula import held

_CONVOLUTIONS = ("Conv", "ConvTranspose")
# Sixteen times the smallest normal number.
_SMALLEST_FLOAT16_SCALE = 2.0**-10


class _Affine(NamedTuple):
    """source * factors + shifts, with one number of each for every channel."""

    source: ir.Value
    factors: Array
    shifts: Array


def fold_batch_normalization(editor: Editor) -> None:
    with np.errstate(all="ignore"):
        for task in editor:
            if task.shapes is None:
                continue
            if editor.is_op(task, "BatchNormalization"):
                affine = _normalization(editor, task)
                if affine and not _fold(editor, task, affine):
                    _spell_out(editor, task, affine)
            elif editor.is_op(task, "Mul", "Add") and (affine := _after_convolution(editor, task)):
                _fold(editor, task, affine)


def _normalization(editor: Editor, task: Task) -> _Affine | None:
    node = task.node
    source, arrays = node.inputs[0], [editor.array(value) for value in node.inputs[1:]]
    statistics = [array.astype(FLOAT64) for array in arrays if array is not None and array.ndim == 1]
    is_inference = len(node.outputs) == 1 and not node.attributes.get("training_mode")
    if not (source and is_inference and len(statistics) == 4 and len(editor.shape(source) or ()) > 1):
        return None
    scale, bias, mean, variance = statistics
    factors = scale / np.sqrt(variance + node.attributes["epsilon"])
    return _Affine(source, factors, bias - mean * factors) if factors.size else None


def _after_convolution(editor: Editor, task: Task) -> _Affine | None:
    for source, other in task.node.inputs, task.node.inputs[::-1]:
        array, shape = editor.array(other), source and editor.shape(source)
        if not (source and shape and editor.producer(source, *_CONVOLUTIONS)) or array is None:
            continue
        sizes, channels = (1,) * (len(shape) - array.ndim) + array.shape, shape[1]
        is_by_channel = len(sizes) == len(shape) and array.size == sizes[1]
        if is_by_channel and isinstance(channels, int) and array.size in (1, channels):
            values = np.broadcast_to(array.astype(FLOAT64).ravel(), channels)
            if task.node.op_type == "Mul":
                return _Affine(source, values, np.zeros(channels))
            return _Affine(source, np.ones(channels), values)
    return None


def _fold(editor: Editor, task: Task, affine: _Affine) -> bool:
    product = editor.producer(affine.source, *_CONVOLUTIONS, "Gemm", "MatMul")
    if not product or product.shapes is None or editor.only_reader(affine.source) is not task:
        return False
    op_type, attributes, dtype = product.node.op_type, product.node.attributes, editor.dtype(affine.source)
    x, w, b = (*product.node.inputs, None)[:3]
    weights, bias = editor.array(w), editor.array(b) if b else np.zeros(())
    if weights is None or bias is None or dtype not in FLOATS or not weights.size:
        return False
    if op_type not in _CONVOLUTIONS and not (x and len(editor.shape(x) or ()) == weights.ndim == 2):
        return False
    if not provable(product.shapes[0][1] == affine.factors.size):
        return False
    scaled = _narrowed(_scaled_weights(product, weights.astype(FLOAT64), affine.factors), dtype)
    shifts = _narrowed(
        bias.astype(FLOAT64) * attributes.get("beta", 1) * affine.factors + affine.shifts, dtype
    )
    if scaled is None or shifts is None:
        return False
    if op_type not in _CONVOLUTIONS:
        op_type, attributes = "Gemm", {**attributes, "beta": 1.0}
    new_weights = w if (affine.factors == 1).all() else scaled
    editor.add(op_type, x, new_weights, shifts, like=product, outputs=task.node.outputs, **attributes)
    return True


def _scaled_weights(product: Task, weights: Array, factors: Array) -> Array:
    node = product.node
    if node.op_type == "ConvTranspose":
        groups = node.attributes["group"]
        by_group = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        return np.reshape(by_group * factors.reshape(groups, 1, -1, 1), weights.shape)
    filters_lead = node.op_type == "Conv" or node.attributes.get("transB")
    return weights * (factors.reshape(-1, *[1] * (weights.ndim - 1)) if filters_lead else factors)


def _narrowed(array: Array, dtype: DType) -> Array | None:
    """None if the values are not finite in that type, or all so small that they would lose digits."""
    narrowed = array.astype(dtype)
    keeps_digits = dtype != FLOAT16 or not 0 < np.abs(array).max() < _SMALLEST_FLOAT16_SCALE
    return narrowed if keeps_digits and np.isfinite(narrowed).all() else None


def _spell_out(editor: Editor, task: Task, affine: _Affine) -> None:
    dtype, rank = editor.dtype(affine.source), len(editor.shape(affine.source) or ())
    wide, shape = held(dtype), (-1, *[1] * (rank - 2))
    factors, shifts = _narrowed(affine.factors, wide), _narrowed(affine.shifts, wide)
    if factors is None or shifts is None:
        return
    value, is_half = affine.source, wide != dtype
    if is_half:
        (value,) = editor.add("Cast", value, like=task, to=ONNX_CODES[wide])
    (value,) = editor.add("Mul", value, factors.reshape(shape), like=task)
    outputs = task.node.outputs
    (value,) = editor.add("Add", value, shifts.reshape(shape), like=task, outputs=1 if is_half else outputs)
    if is_half:
        editor.add("Cast", value, like=task, outputs=outputs, to=ONNX_CODES[dtype])
