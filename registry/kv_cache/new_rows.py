"""The host side of kernels/kv_cache/new_rows.cuh, and the tensors that it reads and writes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, update
from ep_cuda.registry.attention.problem import heads_first
from ep_cuda.registry.attention.rotary import rotation_of
from ep_cuda.registry.base.launching import divisor
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import input_rows, strided_rows
from ep_cuda.registry.elementwise.launches import copy_into
from ep_cuda.registry.kv_cache.heads import (
    BAD_POSITION,
    PASTS,
    Inputs,
    K,
    Q,
    V,
    epsilons,
    heads_of,
    is_interleaved,
    rotates,
)
from ep_cuda.registry.shape.views import split


class NewRows(NamedTuple):
    argument: Argument
    token_threads: int


def new_tokens(step: Step) -> list[Tensor]:
    """Q, K and V as [batch, head, token, element]. Packed tokens are a batch of one."""
    (heads, key_heads), rows = heads_of(step), filter(None, (input_rows(step, n) for n in (Q, K, V)))
    counts, given = (heads, key_heads, key_heads), [x.broadcast_to((1, *x.shape)[-3:]) for x in rows]
    if step.has(K):
        return list(map(heads_first, given, counts))
    return split(heads_first(given[0], sum(counts)), 1, counts)


def present_of(step: Step, output: int, shape: tuple[int, ...], past: Tensor | None) -> Tensor:
    """With the rows of `past` in it."""
    dtype = step.dtype(PASTS[output] if step.has(PASTS[output]) else Q)
    present = step.new_output(output) if step.wants(output) else step.new_scratch(dtype, shape)
    if past and past.buffer is not present.buffer:
        copy_into(step, present.sliced(2, 0, past.shape[2]), past)
        if past.shape == shape:
            step.allow_inplace(present, [PASTS[output]], output if step.wants(output) else None)
    return present


def new_rows(step: Step, inputs: Inputs, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> NewRows:
    """A target that is its source is left alone."""
    cosines, sines = (input_rows(step, n) if rotates(step) else None for n in (inputs.cosines, inputs.sines))
    positions, pairs = cosines.shape if cosines else (0, 0)
    row_tasks, rotation = rotation_of(step.dtype(Q), sources[Q].shape[3], 2 * pairs, is_interleaved(step))
    norms = zip(
        (input_rows(step, inputs.q_norm), input_rows(step, inputs.k_norm), None),
        (*epsilons(step), 0),
        strict=True,
    )
    copies: list[Argument] = []
    heads = 0
    for target, source, (weight, epsilon) in zip(targets, sources, norms, strict=True):
        pair, count = ((None, None), 0) if target is source else ((target, source), source.shape[1])
        rows = strided_rows(update, pair[0], 3), strided_rows(read, pair[1], 3)
        copies.append((*rows, count, strided_rows(read, weight, 0), np.float32(epsilon)))
        heads += count
    error = step.error_word(BAD_POSITION.format(rows=positions)) if cosines else (0, 0)
    angles = strided_rows(read, cosines, 1), strided_rows(read, sines, 1), positions, error
    return NewRows((*copies, angles, rotation, divisor(row_tasks), divisor(heads)), heads * row_tasks)
