"""GatherBlockQuantized: a Gather that dequantises only what it picks."""

from dataclasses import replace
from typing import cast

import numpy as np

from ep_cuda.core.dtypes import INDICES, UINT8, Array, ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import assume_equal
from ep_cuda.registry.base.declaration import MICROSOFT, Declaration
from ep_cuda.registry.base.op import Op, op_factory
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import Indices, Traits
from ep_cuda.registry.gemm.gemv import GEMV_DTYPES
from ep_cuda.registry.quantization.block_tables import BlockTable, Coding
from ep_cuda.registry.quantization.weight_tiles import TiledWeights, tile_format

DATA, CHOSEN, SCALES, ZEROS = range(4)
_CODES = frozenset({UINT8, np.dtype("int4"), np.dtype("uint4")})


def axes_of_table(call: Call) -> tuple[int, int]:
    """The gathered one and the quantised one."""
    rank = len(call.shape(DATA))
    return call.axis(call.attributes["gather_axis"], rank), call.axis(call.attributes["quantize_axis"], rank)


def _shape(call: Call) -> list[Shape]:
    coding, (gathered, quantised) = Coding.of(call, DATA), axes_of_table(call)
    *leading, last = call.shape(DATA)
    if coding.in_byte > 1:
        complaint = "in packed data, quantize_axis must be the last axis and gather_axis another"
        call.require(gathered < quantised == len(leading), complaint)
    table = *leading, last * coding.in_byte
    blocks = (table[quantised] + coding.block - 1) // coding.block
    zeros = (blocks + coding.in_byte - 1) // coding.in_byte
    for index, name, count in ((SCALES, "scales", blocks), (ZEROS, "zero_points", zeros)):
        if call.has(index):
            shape, wanted = call.shape(index), (*table[:quantised], count, *table[quantised + 1 :])
            call.require(assume_equal(call, shape, wanted), f"{name} has shape {shape}, not {wanted}")
    return [(*table[:gathered], *call.shape(CHOSEN), *table[gathered + 1 :])]


def _lower(step: Step) -> list[Tensor]:
    coding, (gathered, quantised), codes = Coding.of(step, DATA), axes_of_table(step), step.tensor(DATA)
    zeros, out = step.tensor(ZEROS) if step.has(ZEROS) else None, step.new_output()
    shape = *codes.shape[:-1], codes.shape[-1] * coding.in_byte
    table = BlockTable(coding, codes, step.tensor(SCALES), zeros, shape, quantised)
    table.gather_into(step, out, step.tensor(CHOSEN), gathered)
    return [out]


def _compute(call: Call) -> list[Array]:
    (shape,), coding, (gathered, quantised) = _shape(call), Coding.of(call, DATA), axes_of_table(call)
    chosen = call.data(CHOSEN).ravel()
    count = call.data(DATA).shape[gathered]
    call.require(bool(np.all((chosen >= -count) & (chosen < count))), "an index is out of range")

    def needed(index: int) -> Array:
        """A whole table of embeddings would take gigabytes in float32."""
        return call.data(index) if gathered == quantised else call.data(index).take(chosen, gathered)

    zeros = needed(ZEROS) if call.has(ZEROS) else None
    weights = coding.decoded(needed(DATA), needed(SCALES), zeros, quantised)
    picked = weights.take(chosen, gathered) if gathered == quantised else weights
    return [picked.reshape(cast(tuple[int, ...], shape)).astype(coding.dtype)]


BLOCK_GATHER = Op(
    name="GatherBlockQuantized",
    domain=MICROSOFT,
    since=1,
    dtypes=(_CODES, INDICES, GEMV_DTYPES, _CODES),
    result=lambda call: ValueType(call.dtype(SCALES)),
    traits=Traits(half_safe=True, looks_up=True, scales=True, indices=(Indices(),)),
    shape=_shape,
    lower=_lower,
)
OPS = [BLOCK_GATHER]


@op_factory
def tile_gather(coding: Coding, n: int, k: int) -> Op:
    """The entry that picks rows of an [N, K] table which is tiled for a GEMM, as a tied embedding is."""

    def lower(step: Step) -> list[Tensor]:
        out = step.new_output()
        TiledWeights(tile_format(coding), step.tensor(DATA), n).gather_into(step, out, step.tensor(CHOSEN))
        return [out]

    return replace(
        BLOCK_GATHER,
        result=lambda call: ValueType(coding.dtype),
        shape=lambda call: [(*call.shape(CHOSEN), k)],
        lower=lower,
    )


DECLARATIONS = [
    Declaration(
        name="GatherBlockQuantized",
        inputs="data:Q indices:I scales zero_points?:Q",
        types={"T": GEMV_DTYPES, "Q": _CODES},
        attributes={"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
        compute=_compute,
    )
]
