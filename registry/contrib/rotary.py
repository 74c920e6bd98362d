"""onnxruntime's rotary embeddings (RoPE), defined by standard ops."""

from typing import Any

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT64
from ep_cuda.registry.base.checks import require_shape
from ep_cuda.registry.base.declaration import Declaration
from ep_cuda.registry.base.function_builder import FunctionBuilder
from ep_cuda.registry.base.strided_rows import shape_of_rank

_X, _POSITIONS, _COSINES, _SINES = range(4)


def _positions(function: FunctionBuilder) -> str:
    """Of rank 2. A single number is the first token's position."""
    rank = len(shape_of_rank(function, _POSITIONS, "position_ids", 0, 1, 2))
    if rank == 2:
        return function.input(_POSITIONS)
    require_shape(function, _POSITIONS, "position_ids", (1,) * rank)
    first = function.add("Reshape", function.input(_POSITIONS), [1, 1])
    return function.add("Add", first, function.positions_along(function.input(_X), -2))


def _fixed_size(function: FunctionBuilder, index: int) -> int | None:
    """Of the last axis."""
    shape = function.inputs[index].shape
    return shape[-1] if shape and isinstance(shape[-1], int) else None


def _define(function: FunctionBuilder) -> list[str]:
    attributes, is_packed = function.attributes, len(shape_of_rank(function, _X, "input", 3, 4)) == 3
    heads, rotated = attributes["num_heads"], attributes["rotary_embedding_dim"]
    width, pairs = _fixed_size(function, _X), _fixed_size(function, _COSINES)
    if is_packed and not heads:
        function.require(not rotated, "rotary_embedding_dim needs num_heads")
        width, pairs = int(function.shape(_X)[-1]), int(function.shape(_COSINES)[-1])
        heads = width // max(2 * pairs, 1)
    if pairs and width == 2 * pairs * (heads if is_packed else 1) and rotated in (0, 2 * pairs):
        return [_rotate_whole_heads(function, pairs, heads if is_packed else 0)]
    operands = *map(function.input, (_X, _COSINES, _SINES)), _positions(function)
    settings = {"interleaved": attributes["interleaved"], "num_heads": heads, "rotary_embedding_dim": rotated}
    return [function.add("RotaryEmbedding", *operands, **settings)]


def _rotate_whole_heads(function: FunctionBuilder, pairs: int, packed_heads: int) -> str:
    """As exporters spell it: all layers then share the rows of angles, and queries and keys one launch."""
    dtype, positions, size = function.dtype(_X), _positions(function), 2 * pairs
    is_interleaved = bool(function.attributes["interleaved"])

    def joined(first: str, second: str, outer: list[int]) -> str:
        if not is_interleaved:
            return function.add("Concat", first, second, axis=-1)
        stacked = function.add(
            "Concat", *(function.add("Unsqueeze", v, [-1]) for v in (first, second)), axis=-1
        )
        return function.add("Reshape", stacked, [*outer, size])

    def times(value: str, cache: int) -> str:
        rows = function.add("Gather", function.input(cache), positions)
        angles = function.add("Unsqueeze", joined(rows, rows, [0, 0]), [2 if packed_heads else 1])
        return function.add("Mul", *(function.cast(factor, dtype, FLOAT32) for factor in (value, angles)))

    x = function.input(_X)
    if packed_heads:
        x = function.add("Reshape", x, [0, 0, packed_heads, size])
    spans = ((0, size, 2), (1, size, 2)) if is_interleaved else ((0, pairs, 1), (pairs, size, 1))
    real, imaginary = (function.add("Slice", x, [start], [end], [-1], [step]) for start, end, step in spans)
    rotated = joined(function.add("Neg", imaginary), real, [0, 0, 0])
    y = function.cast(function.add("Add", times(x, _COSINES), times(rotated, _SINES)), FLOAT32, dtype)
    return function.add("Reshape", y, [0, 0, packed_heads * size]) if packed_heads else y


def _define_multimodal(function: FunctionBuilder) -> list[str]:
    """Each pair takes its position from one of three streams. All layers share the rows of angles."""
    attributes, sections = function.attributes, function.attributes["mrope_section"]
    pairs = int(shape_of_rank(function, _COSINES, "cos_cache", 2)[1])
    shape_of_rank(function, _POSITIONS, "position_ids", 3)
    is_split = len(sections) == 3 and min(sections) >= 0 and sum(sections) == pairs
    function.require(is_split, f"mrope_section must divide {pairs} pairs into three")
    columns = np.arange(pairs)
    if attributes["mrope_layout"]:
        streams = np.where(columns // 3 < np.array(sections)[columns % 3], columns % 3, 0)
    else:
        streams = np.repeat(np.arange(3), sections)
    by_token = function.add("Transpose", function.input(_POSITIONS), perm=[1, 2, 0])
    rows = function.add("Mul", function.add("Gather", by_token, streams, axis=2), [pairs])
    places = function.add("Add", rows, columns)
    angles = (
        function.scaled(
            function.add("Gather", function.add("Reshape", function.input(n), [-1]), places),
            attributes["scale"],
        )
        for n in (_COSINES, _SINES)
    )
    heads, rotated = attributes["num_heads"], attributes["rotary_embedding_dim"]
    settings = {"interleaved": attributes["interleaved"], "num_heads": heads, "rotary_embedding_dim": rotated}
    return [function.add("RotaryEmbedding", function.input(_X), *angles, **settings)]


_TYPES = {"T": FLOATS - {FLOAT64}, "M": frozenset({INT64})}
_ATTRIBUTES: dict[str, Any] = {
    "interleaved": 0,
    "is_packed_batching": 0,  # only lifts a check of the number of tokens
    "num_heads": 0,
    "rotary_embedding_dim": 0,
    "scale": 1.0,
}

DECLARATIONS = [
    Declaration(
        name="RotaryEmbedding",
        inputs="input position_ids:M cos_cache sin_cache",
        types=_TYPES,
        attributes=_ATTRIBUTES,
        choices={"scale": (1.0,)},
        define=_define,
    ),
    Declaration(
        name="MRotaryEmbedding",
        inputs="input position_ids:M cos_cache sin_cache",
        types=_TYPES,
        attributes=_ATTRIBUTES | {"mrope_section": list[int], "mrope_layout": 0},
        required=("mrope_section",),
        choices={"mrope_layout": (0, 1)},
        define=_define_multimodal,
    ),
]
