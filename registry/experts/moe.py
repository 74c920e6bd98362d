"""MoE: a mixture of experts with float weights, which are read where they lie."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ep_cuda.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.base.declaration import MICROSOFT, Declaration
from ep_cuda.registry.base.launching import is_aligned, vector_length
from ep_cuda.registry.base.op import Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import Traits
from ep_cuda.registry.experts.layer import ACTIVATIONS, LOGITS, Layer, Matrices, X
from ep_cuda.registry.experts.projections import (
    FEW_ROWS,
    Product,
    launch_experts,
    paired_columns,
    uses_tensor_cores,
)
from ep_cuda.registry.experts.reference import compute
from ep_cuda.registry.gemm.tiles import FIRST_WITH_CP_ASYNC, K_TILE_BYTES, MmaTile

DTYPES = frozenset({FLOAT16, BFLOAT16, FLOAT32})
# Rounding the logits could change the choice of experts.
TRAITS = Traits(multiplies=True, needs_digits=(LOGITS,), stay_float32=(LOGITS,))
ATTRIBUTES: dict[str, Any] = {
    "k": 1,
    "activation_type": "relu",
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
    "swiglu_fusion": 0,
    "swiglu_limit": float,
    "swiglu_limit_after_activation": 0,
    "normalize_routing_weights": 0,
    "use_sparse_mixer": 0,
}
CHOICES: dict[str, Sequence[int | str]] = {
    "activation_type": list(ACTIVATIONS),
    "swiglu_fusion": (0, 1, 2),
    **dict.fromkeys(
        ("swiglu_limit_after_activation", "normalize_routing_weights", "use_sparse_mixer"), (0, 1)
    ),
}
# By their rows. The smallest keeps 40 KiB of weights in flight.
_TILES = {
    FEW_ROWS: MmaTile(FEW_ROWS, 64, 1, 4, 6, 3, 0),
    64: MmaTile(64, 128, 2, 2, 4, 2, 0),
    128: MmaTile(128, 128, 2, 2, 3, 2, 0),
}
_SIMT_COLUMNS, _SIMT_THREADS = 16, 128


def _product(step: Step, layer: Layer, matrices: Sequence[Matrices], rows: int) -> Product:
    weights = paired_columns(step, layer, matrices, "weights")
    nbytes = sum(each.n * each.k for each in matrices) * step.dtype(X).itemsize
    operands = X, *(each.weights for each in layer.matrices)
    is_in_chunks = all(each.k % vector_length(step.dtype(X)) == 0 for each in layer.matrices)
    is_in_chunks &= all(is_aligned(step.tensor(index)) for index in operands)
    if not (is_in_chunks and uses_tensor_cores(step, layer)):
        return Product("simt", (), FEW_ROWS, _SIMT_COLUMNS, _SIMT_THREADS, 0, weights, nbytes)
    # Without cp.async a K tile passes through registers, which the largest tile lacks.
    tile = _TILES[rows if step.target.architecture >= FIRST_WITH_CP_ASYNC else min(rows, 64)]
    fitting = step.target.shared_bytes // ((tile.rows + tile.columns) * K_TILE_BYTES)
    tile = replace(tile, stages=min(tile.stages, fitting))
    sizes = tile.rows, tile.columns, tile.threads, tile.shared_bytes
    return Product("mma", (tile.parameter,), *sizes, weights, nbytes)


def _lower(step: Step) -> list[Tensor]:
    layer, out = Layer.of(step), step.new_output()
    if out.size:
        x = step.tensor(X).view((out.size // layer.second.n, layer.second.n), (layer.second.n, 1))
        launch_experts(step, layer, x, functools.partial(_product, step, layer), out)
    return [out]


OPS = [
    Op(
        name="MoE",
        domain=MICROSOFT,
        since=1,
        dtypes=(DTYPES,),
        traits=TRAITS,
        shape=lambda call: [Layer.of(call).output_shape(call)],
        lower=_lower,
    )
]

DECLARATIONS = [
    Declaration(
        name="MoE",
        inputs="input router_probs fc1_experts_weights fc1_experts_bias? fc2_experts_weights "
        "fc2_experts_bias? fc3_experts_weights? fc3_experts_bias?",
        types={"T": DTYPES},
        attributes=ATTRIBUTES,
        choices=CHOICES,
        compute=compute,
    )
]
