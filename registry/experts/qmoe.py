"""QMoE: a mixture of experts with quantised weights. They are tiled at load, and never expanded."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, INT64, UINT8
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.compose import apply
from ep_cuda.registry.base.declaration import MICROSOFT, Declaration
from ep_cuda.registry.base.launching import is_aligned, vector_length
from ep_cuda.registry.base.op import Op, op_factory
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.elementwise.launches import copy_into
from ep_cuda.registry.experts import moe
from ep_cuda.registry.experts.codes import E4M3, E8M0, KINDS, Stored
from ep_cuda.registry.experts.layer import Layer, Matrices, X, quantised_positions
from ep_cuda.registry.experts.projections import Product, launch_experts, uses_tensor_cores
from ep_cuda.registry.experts.reference import compute
from ep_cuda.registry.experts.tiles import tile_experts
from ep_cuda.registry.quantization.packed_gemm import packed_tiles
from ep_cuda.registry.quantization.weight_tiles import TiledWeights, TileFormat

_CODES, _SCALES = frozenset({UINT8, E4M3}), moe.DTYPES | {E8M0, E4M3}
_ALL_INPUTS, _ROUNDED_INPUTS = frozenset(range(21)), {X, 4, 7, 10}  # to float16: the rows and the biases
_STATIC_SHARED_BYTES = 1024  # the routes of a tile, and the padding after them


def _shape(call: Call) -> list[Shape]:
    layer = Layer.of(call)
    for matrices in layer.matrices:
        Stored.of(call, layer, matrices)
    return [layer.output_shape(call)]


def _product(
    step: Step, layer: Layer, formats: Sequence[TileFormat], matrices: Sequence[Matrices], rows: int
) -> Product:
    target, dtype, form = step.target, step.dtype(X), formats[matrices[0] is layer.second]
    offered = packed_tiles(target, dtype, form, uses_tensor_cores(step, layer), False)
    tile = [offered[0], *(each for each in offered if each.rows <= rows)][-1]
    if tile.shared_bytes + _STATIC_SHARED_BYTES > target.shared_bytes:
        tile = replace(tile, stages=tile.stages - 1).fitted(target, dtype, form) or tile
    tiles, scales = step.tensor(matrices[0].weights), matrices[0].expert_scales
    return Product(
        "packed",
        (form.parameter, tile.parameter),
        tile.rows,
        tile.columns,
        tile.threads,
        tile.shared_bytes,
        TiledWeights(form, tiles, sum(each.n for each in matrices)).argument,
        tiles.nbytes // layer.experts,
        step.tensor(scales) if step.has(scales) else None,
    )


def _in_vectors(step: Step, x: Tensor) -> Tensor:
    """The same rows, aligned and padded with zeros to whole vectors."""
    if lacking := -x.shape[1] % vector_length(x.dtype):
        return apply(step, "Pad", x, np.array([0, 0, 0, lacking], INT64))
    if is_aligned(x):
        return x
    copy = step.new_scratch(x.dtype, x.shape)
    copy_into(step, copy, x)
    return copy


def _lower_tiled(layer: Layer, formats: Sequence[TileFormat], step: Step) -> list[Tensor]:
    out, hidden = step.new_output(), layer.second.n
    if out.size:
        x = _in_vectors(step, step.tensor(X).view((out.size // hidden, hidden), (hidden, 1)))
        launch_experts(step, layer, x, functools.partial(_product, step, layer, formats), out)
    return [out]


def _lower(step: Step) -> list[Tensor]:
    """For a node that the pass could not tile, since its sizes were not known at load."""
    layer = Layer.of(step)
    formats, arrays = tile_experts(step, layer)
    inputs = dict(enumerate(step.inputs))
    inputs |= {
        n: None if x is None else Tensor.constant(f"weights of {step.label}", x) for n, x in arrays.items()
    }
    return _lower_tiled(layer, formats, replace(step, inputs=[inputs.get(n) for n in range(max(inputs) + 1)]))


QMOE = Op(
    name="QMoE",
    domain=MICROSOFT,
    since=1,
    dtypes=(moe.DTYPES, _CODES | _SCALES),
    accepts=lambda call: all(call.inputs[n].data is not None for n in quantised_positions() if call.has(n)),
    traits=replace(moe.TRAITS, stay_float32=_ALL_INPUTS - _ROUNDED_INPUTS),
    shape=_shape,
    lower=_lower,
)
OPS = [QMOE]


@op_factory
def tiled_qmoe(layer: Layer, formats: tuple[TileFormat, TileFormat]) -> Op:
    """Its inputs are those of `tile_experts`."""
    lower = functools.partial(_lower_tiled, layer, formats)
    return replace(QMOE, accepts=None, shape=lambda call: [layer.output_shape(call)], lower=lower)


_BITS = [f"{name}expert_weight_bits" for name in ("", "fc1_", "fc2_", "fc3_")]
DECLARATIONS = [
    Declaration(
        name="QMoE",
        inputs="input router_probs fc1_experts_weights:Q fc1_scales?:S fc1_experts_bias? "
        "fc2_experts_weights:Q fc2_scales?:S fc2_experts_bias? "
        "fc3_experts_weights?:Q fc3_scales?:S fc3_experts_bias? "
        "fc1_zero_points?:Q fc2_zero_points?:Q fc3_zero_points?:Q router_weights? "
        "fc1_global_scale?:F fc2_global_scale?:F fc1_act_scale?:F fc2_act_scale?:F "
        "fc1_act_block_scale?:S fc2_act_block_scale?:S",
        types={"T": moe.DTYPES, "Q": _CODES, "S": _SCALES, "F": frozenset({FLOAT32})},
        # accuracy_level permits rounding the activations, which is never done.
        attributes=moe.ATTRIBUTES
        | dict.fromkeys(_BITS, int)
        | {_BITS[0]: 4, "block_size": int, "quant_type": "int", "weights_prepacked": -1, "accuracy_level": 0},
        choices=moe.CHOICES
        | dict.fromkeys(_BITS, (2, 3, 4, 8))
        | {"quant_type": list(KINDS), "weights_prepacked": (-1, 0, 1)},
        compute=compute,
    )
]
