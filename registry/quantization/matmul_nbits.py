"""MatMulNBits: a GEMM with weights that are quantised in blocks along K, and stay packed."""

import math
from dataclasses import replace

from ep_cuda.core.dtypes import FLOAT32, INT32, UINT8, Array
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import assume_equal
from ep_cuda.registry.base.declaration import MICROSOFT, Declaration
from ep_cuda.registry.base.launching import ceil_div, cuda_type, index_for, is_aligned, vector_length
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import MULTIPLIES
from ep_cuda.registry.elementwise.launches import copy_into, dense
from ep_cuda.registry.gemm.choice import multiply, write_output
from ep_cuda.registry.gemm.epilogue import Epilogue
from ep_cuda.registry.gemm.gemv import GEMV_DTYPES
from ep_cuda.registry.gemm.operands import Operand, swapped
from ep_cuda.registry.quantization.block_tables import BlockTable, Coding
from ep_cuda.registry.quantization.packed_rows import ROWS_IN_BLOCK, WeightKind, launch_gemv

A, CODES, SCALES, ZEROS, _, BIAS = range(6)
# Each group of rows takes about 13 instructions a weight. In the time of 43, an H100 can expand a weight
# into scratch and read it back for the tensor cores.
_MOST_GEMV_ROWS = 3 * ROWS_IN_BLOCK
# A longer chunk would need more registers for its share of a row than a thread has.
_LONGEST_CHUNK = 32
_CHUNK_BITS = 128


def _shape(call: Call) -> list[Shape]:
    coding, k = Coding.of(call, CODES), call.attributes["K"]
    if call.has(ZEROS):
        call.require(coding.zeros in (UINT8, coding.dtype), "zero_points must be uint8 or of A's type")
    codes, blocks = call.shape(CODES), ceil_div(k, coding.block)
    blob = coding.block // coding.in_byte
    call.require(len(codes) == 3, f"B has rank {len(codes)}, not 3")
    n = codes[0]
    complaint = f"B has shape {codes}, and needs (N, {blocks}, {blob})"
    call.require(assume_equal(call, codes[1:], (blocks, blob)), complaint)
    # Older quantisers flatten these.
    per_column = {
        SCALES: ("scales", blocks),
        ZEROS: ("zero_points", coding.zeros_in_row(blocks)),
        BIAS: ("bias", 1),
    }
    for index, (name, count) in per_column.items():
        if call.has(index):
            size = math.prod(call.shape(index))
            call.require(size == n * count, f"{name} has {size} elements, not {n * count}")
    a = call.shape(A)
    call.require(len(a) > 0 and a[-1] == k, f"A has shape {a}, but K is {k}")
    return [(*a[:-1], n)]


def _shape_with_n(call: Call) -> list[Shape]:
    shapes, n = _shape(call), call.attributes["N"]
    call.require(shapes[0][-1] == n, f"B has shape {call.shape(CODES)}, but N is {n}")
    return shapes


def _lower(step: Step) -> list[Tensor]:
    a, coding = step.tensor(A), Coding.of(step, CODES)
    codes, scales = dense(step, step.tensor(CODES)), dense(step, step.tensor(SCALES))
    zeros, bias = (dense(step, step.tensor(index)) if step.has(index) else None for index in (ZEROS, BIAS))
    n, blocks, _ = codes.shape
    table = BlockTable(coding, codes, scales, zeros, (n, blocks * coding.block), 1)
    epilogue = Epilogue.of(step, a.dtype).after_affine(bias and bias.reshaped((n,)))
    m, k = math.prod(a.shape[:-1]), a.shape[-1]
    if not m * n:
        return [step.new_output()]
    is_small = index_for(max(scales.size, table.shape[1])) == "i32"
    if m > _MOST_GEMV_ROWS or not (is_small and k and k % vector_length(a.dtype) == 0 and is_aligned(codes)):
        return [multiply(step, a, swapped(table.dequantized(step).sliced(1, 0, k)), epilogue)]

    rows, chunk = _in_vectors(step, a, m), min(coding.block, _CHUNK_BITS // coding.bits, _LONGEST_CHUNK)
    kind = WeightKind(
        f"PackedWeights<{cuda_type(a.dtype)}, {coding.bits}, {chunk}, {coding.zero_point}>", chunk
    )
    return [write_output(step, lambda out: launch_gemv(step, rows, kind, table.members, epilogue, out))]


def _in_vectors(step: Step, a: Tensor, rows: int) -> Tensor:
    """As one matrix whose rows are whole, aligned vectors."""
    shape = rows, a.shape[-1]
    matrix = a.reshaped(shape)
    if matrix and matrix.strides[1] == 1 and Operand(matrix).is_in_chunks:
        return matrix
    copy = step.new_scratch(a.dtype, a.shape)
    copy_into(step, copy, a)
    return copy.view(shape, (shape[1], 1))


def _compute(call: Call) -> list[Array]:
    _shape_with_n(call)
    coding, a, (n, blocks, blob) = Coding.of(call, CODES), call.data(A), call.data(CODES).shape
    codes = call.data(CODES).reshape(n, blocks * blob)
    scales = call.data(SCALES).reshape(n, blocks)
    zeros = call.data(ZEROS).reshape(n, coding.zeros_in_row(blocks)) if call.has(ZEROS) else None
    y = a.astype(FLOAT32) @ coding.decoded(codes, scales, zeros, 1)[:, : a.shape[-1]].T
    if call.has(BIAS):
        y += call.data(BIAS).ravel()
    return [y.astype(a.dtype)]


# For passes that join several nodes: the codes tell N.
MATMUL_NBITS = Op(
    name="MatMulNBits",
    domain=MICROSOFT,
    since=1,
    dtypes=(GEMV_DTYPES | {UINT8},),
    traits=MULTIPLIES,
    shape=_shape,
    lower=_lower,
    takes_epilogue=lambda call: True,
    reads=Layout.STRIDED,
    writes=Layout.STRIDED,
)
OPS = [replace(MATMUL_NBITS, shape=_shape_with_n)]

DECLARATIONS = [
    Declaration(
        name="MatMulNBits",
        inputs="A B:Q scales zero_points?:Z g_idx?:G bias?",
        types={
            "T": GEMV_DTYPES,
            "Q": frozenset({UINT8}),
            "Z": GEMV_DTYPES | {UINT8},
            "G": frozenset({INT32}),
        },
        # accuracy_level permits rounding A, which is never done.
        attributes={
            "K": int,
            "N": int,
            "block_size": int,
            "bits": 4,
            "accuracy_level": 0,
            "weight_prepacked": 0,
        },
        required=("K", "N", "block_size"),
        choices={"weight_prepacked": (0,)},
        unsupported=("g_idx",),
        compute=_compute,
    )
]
