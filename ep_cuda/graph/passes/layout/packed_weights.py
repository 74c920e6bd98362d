"""Brings every GEMM with constant, quantised weights into one form, which later passes merge and tile.

That is MATMUL_NBITS with a note of its Coding, and codes in their plain order.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ep_cuda.core.dtypes import FLOAT32, UINT8, Array
from ep_cuda.core.errors import ModelError
from ep_cuda.core.sizes import provable
from ep_cuda.graph.ir.editor import Editor
from ep_cuda.graph.ir.facts import Origin, Task
from ep_cuda.registry.base.declaration import MICROSOFT
from ep_cuda.registry.base.launching import ceil_div
from ep_cuda.registry.gemm.gemv import GEMV_DTYPES
from ep_cuda.registry.quantization.act_order import ONE_MORE_ZERO, ActOrder
from ep_cuda.registry.quantization.block_gathers import BLOCK_GATHER, tile_gather
from ep_cuda.registry.quantization.block_tables import CODING, Coding, is_legal_block
from ep_cuda.registry.quantization.gguf import FORMATS
from ep_cuda.registry.quantization.matmul_nbits import BIAS, G_IDX, MATMUL_NBITS, groups_of
from ep_cuda.registry.quantization.packed_codes import in_pairs
from ep_cuda.registry.quantization.packed_gemm import packed_tiles
from ep_cuda.registry.quantization.prepacked import unprepacked
from ep_cuda.registry.quantization.weight_tiles import LONGEST_BLOCK, tile_format, tiled


class _Weights(NamedTuple):
    coding: Coding
    tables: Sequence[ir.Value]  # codes, and any scales and zero points. Their first axis is N.
    k: int


def keep_weights_packed(editor: Editor) -> None:
    made: dict[Hashable, _Weights] = {}
    sorted_rows: dict[Hashable, ir.Value] = {}
    lookups = [task for task in editor if task.op is BLOCK_GATHER]
    for task in editor:
        node = task.node
        # What follows from constants alone is folded instead.
        if not (task.shapes and editor.is_on_device(task)) or not any(
            editor.facts[value].origin is Origin.DATA for value in node.reads
        ):
            continue
        if (node.domain, node.op_type) == (MICROSOFT, "MatMulNBits"):
            _sort_codes(editor, task, sorted_rows, lookups)
        elif editor.is_op(task, "MatMul", "Gemm"):
            _multiply_packed(editor, task, made)
        elif editor.is_op(task, "Gather") and node.attributes["axis"] in (0, -2):
            _gather_packed(editor, task, made)


def _replace(
    editor: Editor, task: Task, rows: ir.Value | None, weights: _Weights, bias: ir.Value | None
) -> None:
    inputs = rows, *weights.tables, *([*[None] * (BIAS - 1 - len(weights.tables)), bias] if bias else ())
    editor.note(task, {CODING: weights.coding, "K": weights.k})
    editor.add_fused(MATMUL_NBITS, *inputs, like=task, outputs=task.node.outputs)


def _sort_codes(
    editor: Editor, task: Task, sorted_rows: dict[Hashable, ir.Value], lookups: Sequence[Task]
) -> None:
    """Undoes prepacking and g_idx. Layers with the same g_idx share their sorted rows, and so may merge."""
    rows, *given, g_idx, bias = (*task.node.inputs, None, None, None)[:6]
    values, call = [value for value in given if value], editor.call(task)
    tables = [array for value in values if (array := editor.array(value)) is not None and array.size]
    if len(tables) < len(values) or (g_idx and editor.array(g_idx) is None):
        return
    coding, k, n = Coding.of(call, 1), call.attributes["K"], len(tables[0])
    tables = as_given = [table.reshape(n, -1) for table in tables]
    if layout := call.attributes["weight_prepacked"]:
        tables = [unprepacked(tables[0], coding.bits, layout), *tables[1:]]
        if _is_looked_up(editor, as_given[0], lookups) and not np.array_equal(tables[0], as_given[0]):
            raise ModelError(
                f"A GatherBlockQuantized reads the prepacked weights of {task.node.label} as if they were "
                "plain, which scrambles the embeddings. Build the model with shared_embeddings=false, or "
                "without matmulnbits_weights_prepacked."
            )
    if call.has(G_IDX) and not (order := ActOrder.of(groups_of(call), coding.block)).is_plain(
        k, coding.block
    ):
        tables = order.sorted_tables(coding, k, *tables)
        if (key := (rows, order.sources.tobytes())) not in sorted_rows:
            padded = editor.add("Pad", rows, *ONE_MORE_ZERO, like=task)[0] if len(order.sources) > k else rows
            sorted_rows[key] = editor.add("Gather", padded, order.sources, like=task, axis=-1)[0]
        rows, k = sorted_rows[key], len(order.sources)
    values = [
        value if table is before else editor.constant(table, f"weights of {task.node.name}")
        for value, table, before in zip(values, tables, as_given, strict=True)
    ]
    _replace(editor, task, rows, _Weights(coding, values, k), bias)


def _is_looked_up(editor: Editor, codes: Array, lookups: Sequence[Task]) -> bool:
    tables = (editor.array(task.node.inputs[0]) for task in lookups)
    return any(table is not None and np.array_equal(table, codes) for table in tables)


def _multiply_packed(editor: Editor, task: Task, made: dict[Hashable, _Weights]) -> None:
    (rows, matrix, bias), attributes = (*task.node.inputs, None)[:3], task.node.attributes
    if attributes.get("transA") or attributes.get("alpha", 1) != 1 or not task.shapes:
        return
    if bias:
        shape = editor.shape(bias) or ()
        if attributes["beta"] != 1 or len(shape) != 1 or not provable(shape[0] == task.shapes[0][-1]):
            return
    if weights := _dequantised(editor, matrix, int(bool(attributes.get("transB"))), made):
        _replace(editor, task, rows, weights, bias)


def _gather_packed(editor: Editor, task: Task, made: dict[Hashable, _Weights]) -> None:
    table, indices = task.node.inputs
    if weights := _dequantised(editor, table, 1, made):
        arrays = [x.reshape(len(x), -1) for x in map(editor.array, weights.tables) if x is not None]
        op = tile_gather(weights.coding, len(arrays[0]), weights.k)
        editor.add_fused(op, tiled(weights.coding, *arrays), indices, like=task, outputs=task.node.outputs)


def _dequantised(
    editor: Editor, matrix: ir.Value | None, k_axis: int, made: dict[Hashable, _Weights]
) -> _Weights | None:
    """The weights that a matrix is dequantised from, if their blocks run along `k_axis`."""
    if matrix is None or len(editor.shape(matrix) or ()) != 2 or editor.dtype(matrix) not in GEMV_DTYPES:
        return None
    dtype = editor.dtype(matrix)
    while task := editor.producer(matrix, "Transpose", "Cast", "CastLike", "Identity"):
        matrix = task.node.inputs[0]
        if task.node.op_type == "Transpose":
            k_axis = task.node.attributes.get("perm", (1, 0))[k_axis]
        elif matrix is None or editor.dtype(matrix) not in (FLOAT32, dtype):
            return None  # a rounding that the model asks for
    if not (task := editor.producer(matrix, "DequantizePacked", "DequantizeLinear")) or not task.shapes:
        return None
    arrays = [editor.array(value) for value in task.node.inputs if value]
    tables = [array for array in arrays if array is not None and array.size]
    if len(tables) == len(arrays) and (task, k_axis, dtype) not in made:
        find = _gguf if task.node.op_type == "DequantizePacked" else _four_bit_levels
        found = find(task, k_axis, Coding(dtype, UINT8, None, 4, 0), *tables)
        if found and packed_tiles(editor.target, dtype, tile_format(found[0]), False, False):
            values = [editor.constant(table, f"weights of {task.node.name}") for table in found[1]]
            made[task, k_axis, dtype] = _Weights(found[0], values, int(task.shapes[0][k_axis]))
    return made.get((task, k_axis, dtype))


def _gguf(task: Task, k_axis: int, coding: Coding, *tables: Array) -> tuple[Coding, list[Array]] | None:
    name, (n, _) = task.node.attributes["format"], task.node.attributes["shape"]
    coding = coding._replace(block=FORMATS[name].elements, gguf=name)
    return (coding, [tables[0].reshape(n, -1)]) if k_axis == 1 else None


def _four_bit_levels(
    task: Task, k_axis: int, coding: Coding, *tables: Array
) -> tuple[Coding, list[Array]] | None:
    """As quantisers write them in the QDQ format, with a scale for each block, each column or all."""
    codes, scales, *zeros = (table if k_axis else table.T for table in tables)
    if codes.dtype.name not in ("int4", "uint4") or scales.dtype not in (FLOAT32, coding.dtype):
        return None
    (n, k), span = codes.shape, task.node.attributes.get("block_size", 0)
    is_along_k = task.node.attributes.get("axis", 1) % 2 == k_axis
    if scales.size > 1 and is_along_k != bool(span):
        return None
    span = span or k
    # The longest block in which the scale never changes.
    block = math.gcd(span, LONGEST_BLOCK) if span < k else LONGEST_BLOCK
    if not is_legal_block(block):
        return None

    def for_each_block(factors: Array) -> Array:
        if factors.size == 1:
            return np.full((n, ceil_div(k, block)), factors.ravel()[0])
        spread: Array = factors.reshape(n, -1).take(np.arange(0, k, block) // span, 1)
        return spread

    # Bytes imply a zero point of 8, which only signed codes get by being shifted.
    if codes.dtype.name == "uint4" and not zeros:
        zeros = [np.zeros((), codes.dtype)]
    coding = coding._replace(zeros=UINT8 if zeros else None, block=block)
    scales, zeros = for_each_block(scales.astype(coding.dtype)), [in_pairs(for_each_block(x)) for x in zeros]
    return coding, [in_pairs(codes), scales, *zeros]
