"""Rotary embeddings (RoPE): ONNX's op, and the entry for those that a graph spells out."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from ep_cuda.core.dtypes import FLOAT64, FLOATS, INT64, DType
from ep_cuda.core.runtime_sizes import most
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.attention.new_token import Rope, is_kept_by
from ep_cuda.registry.attention.spelling import spelling
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import require_broadcast, require_shape
from ep_cuda.registry.base.formula import Formula
from ep_cuda.registry.base.launching import THREADS, ceil_div, divisor, index_type, instance, vector_length
from ep_cuda.registry.base.op import Layout, Op, op_factory
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import head_size, input_rows, shape_of_rank, split_heads, strided_rows
from ep_cuda.registry.base.traits import HALF_SAFE
from ep_cuda.registry.elementwise.launches import coalescible, map_into
from ep_cuda.registry.elementwise.pointwise import region_op

_X, _COSINES, _SINES, _POSITIONS = range(4)


class RopeNote(NamedTuple):
    """Rows of `out` and `source` are heads. The angles and the positions have axes for those rows first."""

    out: Tensor
    source: Tensor
    rope: Rope


def _shape(call: Call) -> list[Shape]:
    shape = shape_of_rank(call, _X, "X", 3, 4)
    size, tokens = shape[-1], (shape[0], shape[-2])
    if len(shape) == 3:
        heads = call.attributes.get("num_heads", 0)
        call.require(heads > 0, "an input of rank 3 needs a positive num_heads")
        size = head_size(call, "X", size, heads)
    rotated = call.attributes["rotary_embedding_dim"] or size
    for condition in (rotated >= 0, rotated <= size, rotated % 2 == 0):
        call.require(condition, f"{rotated} elements of a head of {size} cannot be rotated in pairs")
    cache_rows = shape_of_rank(call, _COSINES, "cos_cache", 2 if call.has(_POSITIONS) else 3)[:-1]
    require_shape(call, _COSINES, "cos_cache", (*cache_rows, rotated // 2))
    require_shape(call, _SINES, "sin_cache", (*cache_rows, rotated // 2))
    if call.has(_POSITIONS):
        require_broadcast(call, "position_ids", call.shape(_POSITIONS), tokens)
    else:
        require_broadcast(call, "cos_cache", cache_rows, tokens)
    return [shape]


def rotation_of(dtype: DType, size: int, rotated: int, interleaved: bool) -> tuple[int, Argument]:
    """The threads for a head's row, and a Rotation."""
    vector = vector_length(dtype)
    rotating_tasks = ceil_div(rotated if interleaved else rotated // 2, vector)
    copying_tasks = ceil_div(size - rotated, vector)
    return rotating_tasks + copying_tasks, (rotating_tasks, rotated, size, int(interleaved))


def _lower(step: Step) -> list[Tensor]:
    out = step.new_output()
    if not out.size:
        return [out]
    x, *caches = filter(None, (input_rows(step, index) for index in (_X, _COSINES, _SINES)))
    tokens, is_packed = (x.shape[0], x.shape[-2]), len(x.shape) == 3
    target, source = (split_heads(t, step.attributes["num_heads"]) if is_packed else t for t in (out, x))

    def shared_by_heads(tensor: Tensor, *row: int) -> Tensor:
        batch, token, *inner = tensor.broadcast_to((*tokens, *row)).strides
        outer = (batch, token, 0) if is_packed else (batch, 0, token)
        return tensor.view((*target.shape[:3], *row), (*outer, *inner))

    size, pairs, is_interleaved = target.shape[3], caches[0].shape[-1], bool(step.attributes["interleaved"])
    if step.has(_POSITIONS):
        positions, cache_rows = shared_by_heads(step.tensor(_POSITIONS)), caches[0].shape[0]
        cosines, sines = (cache.broadcast_to((*target.shape[:3], *cache.shape)) for cache in caches)
    else:
        positions, cache_rows = None, 1
        cosines, sines = (_for_any_position(shared_by_heads(cache, pairs)) for cache in caches)

    row_tasks, rotation = rotation_of(x.dtype, size, 2 * pairs, is_interleaved)
    error = step.error_word(f"a position is out of range for a cache of {cache_rows} rows")
    tasks = math.prod(target.shape[:3]) * row_tasks
    step.launch_threads(
        instance("attention/rotary.cu", "rotate_pairs", x.dtype, caches[0].dtype, THREADS, index_type(out)),
        most(tasks),
        strided_rows(write, target, 3),
        strided_rows(read, source, 3),
        *(strided_rows(read, tensor, 3) for tensor in (cosines, sines, positions)),
        cache_rows,
        *(cache.strides[0] for cache in caches),
        tasks,
        *map(divisor, (row_tasks, target.shape[2], target.shape[1])),
        rotation,
        error,
    )
    rope = Rope(cosines, sines, 2 * pairs, is_interleaved)
    if positions:
        rope = rope._replace(rows=cache_rows, positions=positions, bad_position=error)
    step.note_launch(RopeNote(target, source, rope))
    return [out]


def _for_any_position(angles: Tensor) -> Tensor:
    (*rows, count), (*strides, stride) = angles.shape, angles.strides
    return angles.view((*rows, 1, count), (*strides, 0, stride))


def _roles(formula: Formula) -> tuple[int, ...] | None:
    """Which operands are the sines and the two other factors, if it is no more than a rotation."""
    found = spelling(formula, len(formula.dtypes) - 1, formula.operands[0])
    for sines, a, b in itertools.permutations(range(2, 5)):
        if found == f"Add(Mul(v0,v1,v{sines}),Mul(v{a},v{b}))" and len(formula.operands) == 5:
            return sines, a, b
    return None


@op_factory
def fused_rope(formula: Formula, distance: int) -> Op:
    """A region that reads its first operand with the columns of each pair swapped. The second is their signs.

    A column's partner is `distance` away: half a row, or 1. Rows are viewed as (pairs, 2, distance).
    """

    roles = _roles(formula)

    def in_pairs(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        *outer, stride = tensor.broadcast_to(shape).strides
        sizes = (*shape[:-1], shape[-1] // (2 * distance), 2, distance)
        return tensor.view(sizes, (*outer, 2 * distance * stride, distance * stride, stride))

    def lower(step: Step) -> list[Tensor]:
        out = step.new_output()
        operands = [coalescible(step, tensor).broadcast_to(out.shape) for tensor in step.inputs]
        first, *others = (in_pairs(tensor, out.shape) for tensor in operands)
        swapped = first.sliced(-2, 1, 2, -1)
        map_into(step, formula.functor, in_pairs(out, out.shape), [swapped, *others])
        if roles and out.size and is_kept_by(first.dtype, out.dtype):
            sines, *factors = (operands[n] for n in roles)
            if len(cosines := [factor for factor in factors if factor != operands[0]]) == 1:
                rope = Rope(
                    _for_any_position(cosines[0]), _for_any_position(sines), out.shape[-1], distance == 1
                )
                step.note_launch(RopeNote(out, operands[0], rope))
        return [out]

    return replace(region_op(formula), name="Rotation", lower=lower, formula=None, may_inplace=())


ROTARY_EMBEDDING = Op(
    name="RotaryEmbedding",
    since=23,
    dtypes=(*[FLOATS - {FLOAT64}] * 3, frozenset({INT64})),
    traits=HALF_SAFE,
    shape=_shape,
    lower=_lower,
    takes_runtime_sizes=True,
    reads=Layout.STRIDED,
    writes=Layout.STRIDED,
    may_inplace=((_X, 0),),
)
OPS = [ROTARY_EMBEDDING]
