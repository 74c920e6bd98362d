"""onnxruntime's gates around linear attention and experts, defined by standard ops."""

from ep_cuda.core.dtypes import FLOAT32
from ep_cuda.registry.base.declaration import Declaration
from ep_cuda.registry.base.function_builder import FunctionBuilder
from ep_cuda.registry.base.strided_rows import shape_of_rank


def _wide(function: FunctionBuilder, index: int) -> str:
    return function.cast(function.input(index), function.dtype(index), FLOAT32)


def _linear_attention_gate(function: FunctionBuilder) -> list[str | None]:
    function.require(function.has(3) or not function.wants(1), "beta needs b")
    rates = function.add("Softplus", function.add("Add", _wide(function, 0), function.input(1)))
    decay = function.cast(function.add("Mul", rates, function.input(2)), FLOAT32, function.dtype(0))
    return [decay, function.add("Sigmoid", function.input(3)) if function.wants(1) else None]


def _gated_rms_norm(function: FunctionBuilder) -> list[str]:
    (size,), (*leading, width) = shape_of_rank(function, 1, "scale", 1), function.shape(0)
    groups, kept = int(width) // max(int(size), 1), [0] * len(leading)
    function.require(
        groups * int(size) == int(width) > 0, f"rows of {width} do not divide into groups of {size}"
    )
    # No reshape stands between the casts and the norm, so they are one kernel.
    grouped = (function.add("Reshape", function.input(n), [*kept, groups, int(size)]) for n in (0, 2))
    x, gate = (function.cast(rows, function.dtype(0), FLOAT32) for rows in grouped)
    y = function.add("RMSNormalization", x, _wide(function, 1), epsilon=function.attributes["epsilon"])
    opened = function.add("Sigmoid", gate)
    if function.attributes["activation"] != "sigmoid":
        opened = function.add("Mul", gate, opened)
    y = function.cast(function.add("Mul", y, opened), FLOAT32, function.dtype(0))
    return [function.add("Reshape", y, [*kept, int(width)])]


def _gated_add(function: FunctionBuilder) -> list[str]:
    x, y, gate, weights = map(function.input, range(4))
    if weights:
        gate = function.add("Sigmoid", function.add("MatMul", gate, weights))
    return [function.add("Add", x, function.add("Mul", y, gate))]


DECLARATIONS = [
    Declaration(name="GatedAdd", inputs="X Y gate gate_weight?", define=_gated_add),
    Declaration(
        name="GatedRMSNorm",
        inputs="X scale gate",
        attributes={"activation": "silu", "epsilon": 1e-5},
        choices={"activation": ("silu", "swish", "sigmoid")},
        define=_gated_rms_norm,
    ),
    Declaration(
        name="LinearAttentionGate",
        inputs="a dt_bias:F decay_scale:F b?",
        outputs="decay beta?",
        types={"F": frozenset({FLOAT32})},
        define=_linear_attention_gate,
    ),
]
