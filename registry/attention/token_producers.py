"""Finds the launches that normalise, rotate and append a new token, for flash decoding to take over."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Launch
from ep_cuda.registry.attention.new_token import HeadNorm, NewToken, Rope, is_kept_by
from ep_cuda.registry.attention.rotary import RopeNote
from ep_cuda.registry.attention.score_rule import constants_of
from ep_cuda.registry.attention.spelling import spelling
from ep_cuda.registry.base.formula import CONVERSION
from ep_cuda.registry.base.launching import axes_of
from ep_cuda.registry.base.vertical_fusion import Producers
from ep_cuda.registry.reduction.row_launches import RowsNote
from ep_cuda.registry.reduction.row_program import RowProgram


class _Row(NamedTuple):
    """How [batch, head, element] comes about."""

    source: Tensor
    launches: Sequence[int] = ()  # the last first
    rope: Rope | None = None
    norm: tuple[Tensor, float] | None = None  # the weights and epsilon


def appended_token(producers: Producers, q: Tensor, k: Tensor, v: Tensor) -> NewToken | None:
    """For a KV cache whose last row another launch writes. Takes that launch, and those before it."""
    # The blocks read all other rows while that one is written, so none of them may be the same.
    if k.buffer is v.buffer or 0 in (k.strides[2], v.strides[2]):
        return None
    key, value = (_written(producers, x.selected(2, x.shape[2] - 1)) for x in (k, v))
    if not (key and value) or value.rope:
        return None
    token = NewToken(k.dtype)
    if not key.rope and key.source.dtype == q.dtype:
        return _after_any_rope(producers, token, _Row(q), key, value, [])
    if not (query := _written(producers, q)):
        return None
    return (_taken if key.rope or query.rope else _after_any_rope)(producers, token, query, key, value, [q])


def transformed_token(producers: Producers, token: NewToken) -> NewToken | None:
    """For one that is appended anyway."""
    query, key, value = map(_Row, token.sources)
    return None if token.norm else _after_any_rope(producers, token, query, key, value, [])


def _after_any_rope(
    producers: Producers, token: NewToken, query: _Row, key: _Row, value: _Row, unwritten: Sequence[Tensor]
) -> NewToken | None:
    rotated = [query.source, key.source]
    a, b = (None if token.rope else _written(producers, x) for x in rotated)
    if a and b and a.rope:
        a, b = (x._replace(launches=(*after.launches, *x.launches)) for x, after in ((a, query), (b, key)))
        if found := _taken(producers, token, a, b, value, [*unwritten, *rotated]):
            return found
    return _taken(producers, token, query, key, value, unwritten)


def _taken(
    producers: Producers, token: NewToken, query: _Row, key: _Row, value: _Row, unwritten: Sequence[Tensor]
) -> NewToken | None:
    """With the norms if they can be taken too. Nothing will write the `unwritten` tensors."""
    if (query.rope and query.rope[:-1]) != (key.rope and key.rope[:-1]):  # but for their error words
        return None
    choices = [(query, key, unwritten)]
    if (a := _normalised(producers, query)) and (b := _normalised(producers, key)):
        choices.insert(0, (a, b, [*unwritten, query.source, key.source]))
    for a, b, gone in choices:
        norm = HeadNorm((a.norm[0], b.norm[0]), (a.norm[1], b.norm[1])) if a.norm and b.norm else None
        found = token._replace(
            sources=(a.source, b.source, value.source), norm=norm, rope=token.rope or a.rope
        )
        launches = {*a.launches, *b.launches, *value.launches}
        if launches and found.suits_kernel and producers.take(launches, [x.buffer for x in gone]):
            return found
    return None


def _written(producers: Producers, target: Tensor) -> _Row | None:
    """By a copy or a cast, by RoPE, or by RoPE of the first elements and a copy of the others."""
    size = target.shape[2]
    first = _piece(producers, target)
    if first is None or (width := first.source.shape[2]) == size:
        return first
    rest, source = _piece(producers, target.sliced(2, width, size - width)), first.source
    whole = source.view(target.shape, source.strides)
    if first.rope and rest and not rest.rope and _coincide(rest.source, whole.sliced(2, width, size - width)):
        return _Row(whole, (*first.launches, *rest.launches), first.rope)
    return None


def _piece(producers: Producers, target: Tensor) -> _Row | None:
    """What writes the target's first columns."""
    (batch, heads, size), recording = target.shape, producers.recording
    for position in producers.writers(target.buffer):
        launch, rope = recording.launches[position], None
        if isinstance(note := launch.note, RopeNote):
            out, source = launch.own(note.out), launch.own(note.source)
            if not (rope := _rope_of(launch, note, batch, heads)):
                continue
        elif (job := recording.elementwise.get(position)) and job.functor == CONVERSION:
            out, source = job.out, job.operands[0]
            if out.dtype == source.dtype:
                source = replace(source, dtype=target.dtype)  # a copy moves bits
            elif out.dtype != target.dtype or not is_kept_by(source.dtype, out.dtype):
                continue
        else:
            continue
        if out.offset != target.offset or not isinstance(out.size, int) or out.size % (batch * heads):
            continue
        width = out.size // (batch * heads)
        rows = source.reshaped((batch, heads, width))
        if rows and width <= size and _coincide(out, target.sliced(2, 0, width)):
            return _Row(rows, (position,), rope)
    return None


def _rope_of(launch: Launch, note: RopeNote, batch: int, heads: int) -> Rope | None:
    """If it rotates one token of so many heads, all by the same angles."""

    def shared_by_heads(tensor: Tensor, *inner: int) -> Tensor | None:
        rows = launch.own(tensor).reshaped((batch, heads, *inner))
        if rows is None or (heads > 1 and rows.strides[1]):
            return None
        return rows.selected(1, 0).broadcast_to((batch, *inner))

    rope, table = note.rope, note.rope.cosines.shape[-2:]
    if rope.cosines.has_runtime_size or math.prod(note.out.shape[:-1]) != batch * heads:
        return None
    cosines, sines = (shared_by_heads(x, *table) for x in (rope.cosines, rope.sines))
    positions = rope.positions and shared_by_heads(rope.positions)
    if not (cosines and sines) or bool(positions) != bool(rope.positions):
        return None
    return rope._replace(cosines=cosines, sines=sines, positions=positions)


def _coincide(a: Tensor, b: Tensor) -> bool:
    """Whether they meet the same elements in the same order."""
    is_alike = a.buffer is b.buffer and a.dtype.itemsize == b.dtype.itemsize
    return is_alike and a.offset == b.offset and axes_of(a) == axes_of(b)


def _normalised(producers: Producers, row: _Row) -> _Row | None:
    target, writers = row.source, producers.writers(row.source.buffer)
    if len(writers) != 1:
        return None
    launch, size = producers.recording.launches[writers[0]], target.shape[2]
    if not isinstance(note := launch.note, RowsNote) or note.length != size:
        return None
    if not (found := _as_rms_norm(note.program)):
        return None
    (first, epsilon), (*operands, out) = found, map(launch.own, note.tensors)
    x, weights = operands[first], operands[1 - first]
    if not (_coincide(out, target) and x.shape == out.shape and weights.size == size == weights.shape[-1]):
        return None
    source, vector = x.reshaped(target.shape), weights.reshaped((size,))
    if not (source and vector):
        return None
    return _Row(source, (*row.launches, writers[0]), row.rope, (vector, epsilon))


@functools.lru_cache(maxsize=64)
def _as_rms_norm(program: RowProgram) -> tuple[int, float] | None:
    """Which of two operands it normalises, and epsilon. The other is the weights."""
    formula = program.formula
    numbers = [number for number in constants_of(formula).values() if number != 1]
    if len(formula.operands) != 2 or len(program.results) != 1 or len(numbers) != 1:
        return None
    for n, x in enumerate(("v0", "v1")):
        means = f"MeanSquare<float>({x})", f"Mean<float>(Square({x}))", f"Mean<float>(Mul({x},{x}))"
        norms = (f"Mul(InverseSqrt(Add({mean},c)),v0,v1)" for mean in means)
        if spelling(formula, program.results[0], formula.operands[n]) in norms:
            return n, numbers[0]
    return None
