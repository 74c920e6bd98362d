"""Launches of the kernels that visit each element once: elementwise functions and layout copies."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ep_cuda.core.dtypes import BFLOAT16, BOOL, FLOAT16
from ep_cuda.core.runtime_sizes import most
from ep_cuda.core.tensor import Tensor, collapse
from ep_cuda.device.launch import read, write
from ep_cuda.registry.base.formula import Functor
from ep_cuda.registry.base.launching import (
    THREADS,
    axes_of,
    bits_of,
    ceil_div,
    divisor,
    index_type,
    instance,
    is_aligned,
    max_rank,
    vector_length,
    view,
    views,
)
from ep_cuda.registry.base.overflow import may_narrow
from ep_cuda.registry.base.step import ElementwiseLaunch, Step

_SOURCE = "elementwise/elementwise.cu"
# With 2,048 threads resident, two vectors each keep 64 KB in flight on a multiprocessor.
VECTORS = 2
_BYTE_VALUES = 256
# Rows of a tile are 128 or 256 bytes long.
_TILE_SIDES = {1: 128, 2: 64, 4: 64, 8: 32}
# Below this, a tile is mostly empty, and strided reads already share their cache lines.
_NARROWEST_TRANSPOSE = 8


def map_into(step: Step, functor: Functor, out: Tensor, operands: Sequence[Tensor]) -> None:
    """out = functor(operands), broadcast."""
    operands = [operand.broadcast_to(out.shape) for operand in operands]
    dtypes = [tensor.dtype for tensor in (out, *operands)]
    blocks = ceil_div(most(out.size), THREADS * VECTORS * vector_length(*dtypes))
    job = ElementwiseLaunch(functor, out, operands, blocks)
    if blocks:
        step.recording.elementwise[len(step.recording.launches)] = job
    if _suits_table(job):
        kernel = instance(_SOURCE, "map_by_table", functor.name, VECTORS, *dtypes)
        # The check for overflow would see values that the tensor does not hold.
        if not any(may_narrow(kernel, half) for half in (FLOAT16, BFLOAT16)):
            step.launch(
                kernel, blocks, _BYTE_VALUES, functor.members, out.size, write(out), *map(read, operands)
            )
            return
    if _is_flat(out) and all(_is_flat(operand) or _is_scalar(operand) for operand in operands):
        flats = [(read(operand), int(not _is_flat(operand))) for operand in operands]
        kernel = instance(_SOURCE, "map_flat", functor.name, THREADS, VECTORS, *dtypes)
        step.launch(
            kernel, blocks, THREADS, functor.members, out.size, write(out), *flats, only_moves=job.only_moves
        )
        return
    (rank, tensors), index = views(write(out), *map(read, operands)), index_type(out, *operands)
    kernel = instance(_SOURCE, "map_strided", functor.name, THREADS, VECTORS, index, rank, *dtypes)
    step.launch(kernel, blocks, THREADS, functor.members, out.size, *tensors, only_moves=job.only_moves)


def copy_into(step: Step, target: Tensor, source: Tensor) -> None:
    """Costs nothing if the planner lays the target over the source, which lets an op update in place."""
    bits = bits_of(source.dtype)
    target, source = replace(target, dtype=bits), replace(source, dtype=bits)
    axes = collapse(target.shape, target.strides, source.strides)
    crossing = None if target.has_runtime_size or source.has_runtime_size else _crossing_axes(axes)
    if crossing is None:
        if target.size and target.is_dense and source.is_dense:
            step.recording.plain_copies[len(step.recording.launches)] = target, source
        map_into(step, Functor("Identity"), target, [source])
        return
    (rows, _, source_row_stride), (columns, target_column_stride, _) = (axes[axis] for axis in crossing)
    batch = [axis for position, axis in enumerate(axes) if position not in crossing]
    side, rank = _TILE_SIDES[bits.itemsize], max_rank(batch)
    row_tiles, column_tiles = ceil_div(rows, side), ceil_div(columns, side)
    step.launch(
        instance("shape/transpose.cu", "transpose_tiles", bits, THREADS, side, rank),
        math.prod(size for size, _, _ in batch) * row_tiles * column_tiles,
        THREADS,
        view(write(target), [(size, stride) for size, stride, _ in batch], rank),
        view(read(source), [(size, stride) for size, _, stride in batch], rank),
        rows,
        columns,
        source_row_stride,
        target_column_stride,
        divisor(row_tiles),
        divisor(column_tiles),
        only_moves=True,
    )


def fill(step: Step, target: Tensor, value: float) -> None:
    constant = Tensor.constant(f"constant of {step.label}", np.array(value, target.dtype))
    copy_into(step, target, constant.broadcast_to(target.shape))


def dense(step: Step, tensor: Tensor) -> Tensor:
    """With exactly the row-major strides: a view, or else a copy, made once however many nodes ask."""
    if tensor.is_dense:
        return tensor.with_dense_strides()
    copies = step.recording.dense_copies
    if tensor not in copies:
        copies[tensor] = copied(step, tensor)
    return copies[tensor]


def copied(step: Step, tensor: Tensor) -> Tensor:
    copy = Tensor.allocate(f"dense copy of {tensor.buffer.name}", tensor.dtype, tensor.shape)
    copy_into(step, copy, tensor)
    return copy


def coalescible(step: Step, tensor: Tensor) -> Tensor:
    """The tensor in a layout that can be read in row-major order without wasting memory transactions."""
    return dense(step, tensor) if is_transposed(tensor) else tensor


def is_transposed(tensor: Tensor) -> bool:
    """Whether its contiguous axis is another than the last."""
    if tensor.is_dense:
        return False
    axes = axes_of(tensor)
    return abs(axes[-1][1]) > 1 and any(stride == 1 for _, stride in axes)


def _crossing_axes(axes: Sequence[tuple[int, ...]]) -> tuple[int, int] | None:
    """The axes that are contiguous in the target and in the source, if tiles should bridge them."""
    wide = [(position, axis) for position, axis in enumerate(axes) if axis[0] >= _NARROWEST_TRANSPOSE]
    in_target = next((position for position, axis in wide if axis[1] == 1), None)
    in_source = next((position for position, axis in wide if axis[2] == 1), None)
    if in_target is None or in_source is None or in_target == in_source:
        return None
    return in_target, in_source


def _suits_table(job: ElementwiseLaunch) -> bool:
    """From bytes and constant scalars to bytes. A user's function gets only the values that it is fed."""
    source, *others = job.operands
    return (
        all(x.dtype.itemsize == 1 for x in (job.out, *job.operands))
        and source.dtype != BOOL
        and _is_flat(job.out)
        and _is_flat(source)
        and all(_is_scalar(x) and x.buffer.contents is not None for x in others)
        and not (job.only_moves or job.functor.is_users)
    )


def _is_flat(tensor: Tensor) -> bool:
    return tensor.is_dense and is_aligned(tensor)


def _is_scalar(tensor: Tensor) -> bool:
    return most(tensor.extent[1]) == tensor.dtype.itemsize
