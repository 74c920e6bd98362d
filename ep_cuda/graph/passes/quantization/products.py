"""A MatMul, Gemm or convolution of dequantised operands multiplies their levels, on the 8-bit tensor cores.

Its sums are scaled afterwards, by standard ops that become its epilogue with whatever else follows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ep_cuda.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64, ONNX_CODES, Array
from ep_cuda.core.sizes import Size, product, provable
from ep_cuda.graph.ir.editor import Editor
from ep_cuda.graph.ir.facts import Origin, Task
from ep_cuda.graph.passes.quantization.levels import Grid, before_casts, levels_of
from ep_cuda.graph.passes.rewriting import rewrites
from ep_cuda.registry.gemm.operands import BYTES, FLOAT8_FACTORS, WIDE_SUMS
from ep_cuda.registry.gemm.requantise import MAY_KEEP_DIGITS

_FUSION = "8-bit products"
PRODUCTS = "MatMul", "Gemm", "Conv", "ConvTranspose"
_LARGEST_SUM = 2**31 - 1


class _Factor(NamedTuple):
    value: ir.Value
    grid: Grid

    @property
    def zeros(self) -> Array | None:
        return self.grid.zeros if self.grid.zeros.astype(FLOAT32).any() else None

    @property
    def most_steps(self) -> int:
        """The farthest that an integer level can lie from its zero point."""
        limits, zeros = np.iinfo(self.grid.dtype), self.grid.zeros
        return max(int(zeros.max()) - limits.min, limits.max - int(zeros.min()))


class _Product(NamedTuple):
    """Each grid's parameters broadcast as the op's zero points do."""

    op_type: str
    a: _Factor
    b: _Factor
    k: Size
    scales: list[Array]  # their product broadcasts to the sums
    attributes: dict[str, Any]


@rewrites(*PRODUCTS)
def multiply_weight_levels(editor: Editor, task: Task) -> None:
    """Before constant folding expands the weights."""
    if any(editor.facts[value].origin is not Origin.DATA for value in task.node.reads[:2]):
        _multiply(editor, task)


@rewrites(*PRODUCTS)
def multiply_levels(editor: Editor, task: Task) -> None:
    """The products of two activations that attention has left."""
    _multiply(editor, task)


def _multiply(editor: Editor, task: Task) -> None:
    (result,), inputs = task.node.outputs, task.node.inputs
    if not task.shapes or editor.facts[result].origin is not Origin.DATA or editor.dtype(result) == FLOAT64:
        return None
    left, right = (levels_of(editor, value) for value in inputs[:2])
    if not (left and right):
        producers = (before_casts(editor, value)[0] for value in inputs[:2])
        if all(found and editor.is_op(found, "DequantizeLinear") for found in producers):
            editor.refuse(task, _FUSION, "its operands need 8 bits, and constant scales that are not blocked")
        return None
    a, b = _Factor(left.value, left.grid), _Factor(right.value, right.grid)
    is_float8 = all(x.grid.dtype in FLOAT8_FACTORS and x.zeros is None for x in (a, b))
    if not (is_float8 or {a.grid.dtype, b.grid.dtype} <= BYTES):
        return editor.refuse(
            task, _FUSION, "the tensor cores take two integers, or two float8 without zero points"
        )
    found = (_matrices if editor.is_op(task, "MatMul", "Gemm") else _convolution)(editor, task, a, b)
    if found is None:
        return editor.refuse(task, _FUSION, "a scale changes along the axis that it sums over")
    limits = np.finfo(FLOAT32)
    if not all(
        ((abs(x) >= limits.smallest_normal) & (abs(x) <= limits.max) | (x == 0)).all() for x in found.scales
    ):
        return editor.refuse(task, _FUSION, "the product of its scales is beyond float32")
    room = 0 if is_float8 else _room_in_sums(editor, task, found)
    if room < 0:
        return editor.refuse(task, _FUSION, "its sums could overflow int32")

    value, scales = _add_product(editor, task, found), [x.astype(FLOAT32) for x in found.scales]
    bias, beta = (*inputs, None)[2], task.node.attributes.get("beta", 1)
    spread = (-1, *[1] * (len(task.shapes[0]) - 2)) if found.op_type != "MatMulInteger" else None
    steps = None if is_float8 or beta != 1 else _bias_in_steps(editor, bias, scales, spread)
    if steps is not None and abs(steps.astype(INT64)).max() <= room:
        (value,), bias = editor.add("Add", value, steps, like=task), None
    value = as_float32(editor, value, task)
    for factor in scales:
        (value,) = editor.add("Mul", value, factor, like=task)
    if bias and beta:
        if (unrounded := editor.facts[bias].unrounded) is not None:
            bias = editor.constant(unrounded, f"bias of {task.node.name}")
        addend = as_float32(editor, bias, task)
        if spread:
            (addend,) = editor.add("Reshape", addend, np.array(spread, INT64), like=task)
        if beta != 1:
            (addend,) = editor.add("Mul", addend, np.array(beta, FLOAT32), like=task)
        (value,) = editor.add("Add", value, addend, like=task)
    if editor.dtype(result) == FLOAT32:
        last = editor.producer(value)
        assert last is not None
        editor.add_copy(last, last.node.inputs, [result])
    else:
        attributes: dict[str, Any] = {"to": ONNX_CODES[editor.dtype(result)], MAY_KEEP_DIGITS: True}
        editor.add("Cast", value, like=task, outputs=[result], **attributes)
    return None


def _add_product(editor: Editor, task: Task, found: _Product) -> ir.Value:
    a, b, attributes = found.a, found.b, {**found.attributes, WIDE_SUMS: True}
    return editor.add(found.op_type, a.value, b.value, a.zeros, b.zeros, like=task, **attributes)[0]


def as_float32(editor: Editor, value: ir.Value, like: Task) -> ir.Value:
    if editor.dtype(value) == FLOAT32:
        return value
    return editor.add("Cast", value, like=like, to=ONNX_CODES[FLOAT32])[0]


def _along(factor: _Factor, later_axes: int) -> _Factor:
    grid, shape = factor.grid, (-1, *[1] * later_axes)
    return factor._replace(
        grid=grid._replace(scales=grid.scales.reshape(shape), zeros=grid.zeros.reshape(shape))
    )


def _matrices(editor: Editor, task: Task, *factors: _Factor) -> _Product | None:
    attributes, both = task.node.attributes, []
    ranks = [len(editor.shape(factor.value) or ()) for factor in factors]
    for factor, rank, flag, summed in zip(factors, ranks, ("transA", "transB"), (1, 2), strict=True):
        order, axis = list(range(rank)), factor.grid.axis
        if attributes.get(flag) and rank > 1:
            order[-2:] = rank - 1, rank - 2
            factor = factor._replace(value=editor.add("Transpose", factor.value, like=task, perm=order)[0])
        if axis is not None:
            if min(ranks) < 2 or order[axis] == rank - summed:
                return None
            factor = _along(factor, rank - 1 - order[axis])
        both.append(factor)
    a, b = both
    k = (editor.shape(a.value) or ())[-1]
    return _Product(
        "MatMulInteger", a, b, k, _scales(a.grid.scales, b.grid.scales, attributes.get("alpha", 1)), {}
    )


def _convolution(editor: Editor, task: Task, x: _Factor, w: _Factor) -> _Product | None:
    shape, groups, grid = editor.shape(w.value) or (), task.node.attributes["group"], w.grid
    is_transposed = editor.is_op(task, "ConvTranspose")
    channels = shape[0] // groups if is_transposed else shape[1]
    if x.grid.axis is not None:
        return None
    if is_transposed and grid.axis == 1:  # the groups share them
        w = w._replace(
            grid=grid._replace(scales=np.tile(grid.scales, groups), zeros=np.tile(grid.zeros, groups))
        )
    elif is_transposed and grid.axis == 0 and provable(channels == 1) and isinstance(count := shape[1], int):
        w = w._replace(grid=grid._replace(scales=grid.scales.repeat(count), zeros=grid.zeros.repeat(count)))
    elif grid.axis is not None and (is_transposed or grid.axis != 0):
        return None
    of_filters = w.grid.scales if grid.axis is None else _along(w, len(shape) - 2).grid.scales
    op_type, k = "ConvTranspose" if is_transposed else "ConvInteger", channels * product(shape[2:])
    return _Product(op_type, x, w, k, _scales(x.grid.scales, of_filters), dict(task.node.attributes))


def _scales(a: Array, b: Array, alpha: float = 1) -> list[Array]:
    """As one factor, unless that would be a matrix."""
    a = np.asarray(a.astype(FLOAT64) * alpha)
    return [a, b.astype(FLOAT64)] if a.ndim and b.ndim else [np.asarray(a * b)]


def _room_in_sums(editor: Editor, task: Task, found: _Product) -> int:
    """What can be added to any sum within int32. Negative if the sums themselves may not fit."""
    a, b, k = found.a, found.b, found.k
    if not isinstance(k, int):
        return 0 if editor.assume(task, k <= _LARGEST_SUM // (a.most_steps * b.most_steps)) else -1
    largest, weights = k * a.most_steps * b.most_steps, editor.array(b.value)
    if largest > _LARGEST_SUM // 2 and weights is not None and found.op_type != "ConvTranspose":
        # Few weights lie at the ends of their range.
        is_matrix = found.op_type == "MatMulInteger"
        zeros = b.grid.zeros if is_matrix else b.grid.zeros.reshape(-1, *[1] * (weights.ndim - 1))
        summed = (max(weights.ndim - 2, 0),) if is_matrix else tuple(range(1, weights.ndim))
        steps = np.abs(np.subtract(weights, zeros, dtype=np.int16))
        largest = a.most_steps * int(steps.sum(summed, INT64).max(initial=0))
    return _LARGEST_SUM - largest


def _bias_in_steps(
    editor: Editor, bias: ir.Value | None, scales: Sequence[Array], spread: Sequence[int] | None
) -> Array | None:
    """Quantisers give a bias the scale of the sums, so that it can be added to them exactly."""
    task, _ = before_casts(editor, bias)
    if not (task and editor.is_op(task, "DequantizeLinear")) or len(scales) > 1:
        return None
    arrays = [editor.array(value) for value in task.node.reads]
    if any(array is None or array.ndim > 1 for array in arrays) or task.node.attributes.get("block_size"):
        return None
    steps, own, *zeros = (array.reshape(spread or -1) for array in arrays if array is not None)
    if steps.dtype != INT32 or not steps.size or own.dtype not in FLOATS or any(map(np.any, zeros)):
        return None
    if own.size not in (1, steps.size) or scales[0].ndim not in (0, own.ndim):
        return None
    return steps if (own == scales[0]).all() else None
