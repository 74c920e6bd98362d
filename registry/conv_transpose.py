"""Transposed convolution. kernels/conv_transpose.cu explains the phases into which its taps fall."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from ep_cuda.core.dtypes import FLOATS
from ep_cuda.core.sizes import Shape, Size, maximum
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Pointer, update, write
from ep_cuda.registry.call import Call
from ep_cuda.registry.conv_windows import (
    Axis,
    Windows,
    by_filter,
    group_count,
    is_direct,
    kernel_shape,
    launch_direct,
    may_be_direct,
    require_bias,
)
from ep_cuda.registry.launching import ceil_div, index_for
from ep_cuda.registry.mapping import copy_into, dense
from ep_cuda.registry.op import Op
from ep_cuda.registry.product_arithmetic import Arithmetic, Family, term
from ep_cuda.registry.product_operands import swapped
from ep_cuda.registry.product_parts import Work
from ep_cuda.registry.product_tiles import Operand, launch_tiles, tiled_kernels
from ep_cuda.registry.step import Step
from ep_cuda.registry.windows import Window, auto_pad, pads, split_padding, steps


@dataclass(frozen=True)
class _Phases:
    """The phases of an axis that have equally many taps: phase f has the taps first + f + t * period."""

    first: int
    period: int
    reads: Axis  # of the input; its taps are those of one phase
    writes: Axis  # of the output; its taps are the phases


def _windows(call: Call) -> list[Window[Size]]:
    """Those of the convolution that this op transposes, whose input is this op's output."""
    x = call.shape(0)
    kernel, rank, mode = kernel_shape(call, x, call.shape(1)), len(x) - 2, auto_pad(call)
    extras = list(call.attributes.get("output_padding") or [0] * rank)
    call.require(len(extras) == rank, f"output_padding has {len(extras)} entries for {rank} spatial axes")
    wanted = list(call.attributes.get("output_shape") or ())
    call.require(len(wanted) in (0, rank), f"output_shape has {len(wanted)} entries for {rank} axes")
    strides, dilations, padding = (
        steps(call, "strides", rank),
        steps(call, "dilations", rank),
        pads(call, rank),
    )
    result: list[Window[Size]] = []
    for axis, (size, taps, stride, dilation) in enumerate(
        zip(x[2:], kernel, strides, dilations, strict=True)
    ):
        call.require(taps > 0, "the kernel's sizes must be positive")
        call.require(
            0 <= extras[axis] < max(stride, dilation),
            "output_padding must be below the stride or the dilation",
        )
        unpadded = stride * (size - 1) + extras[axis] + (taps - 1) * dilation + 1
        before: Size = padding[axis][0]
        after: Size = padding[axis][1]
        length = unpadded - before - after
        if wanted or mode.startswith("SAME"):
            length = wanted[axis] if wanted else size * stride
            before, after = split_padding(maximum(unpadded - length, 0), mode)
        call.require(length >= 0, f"the output would have a size of {length}")
        result.append(Window(length, size, taps, stride, dilation, before, after))
    return result


def _shape(call: Call) -> list[Shape]:
    x, w, groups = call.shape(0), call.shape(1), group_count(call)
    sizes = [window.input for window in _windows(call)]
    call.require(x[1] == w[0], f"the input has {x[1]} channels, but the weights have {w[0]}")
    call.require(w[0] % groups == 0, f"{w[0]} input channels cannot be divided into {groups} groups")
    require_bias(call, 2, w[1] * groups)
    return [(x[0], w[1] * groups, *sizes)]


def _phases(window: Window[int]) -> list[_Phases]:
    """At most two sets. Tap k of input i reaches the output i * stride + k * dilation - before."""
    stride, dilation = window.stride, window.dilation
    common = math.gcd(stride, dilation)
    period = stride // common
    fewest, longer = divmod(window.taps, period)
    found = []
    for first, count, taps in (0, longer, fewest + 1), (longer, period - longer, fewest):
        start = first * dilation - window.before
        lowest = ceil_div(-start - (count - 1) * dilation, stride)
        positions = (window.input - 1 - start) // stride + 1 - lowest
        if count and taps and positions > 0:
            reads = Axis(positions, taps, window.output, lowest, 1, -dilation // common)
            writes = Axis(positions, count, window.input, start + lowest * stride, stride, dilation)
            found.append(_Phases(first, period, reads, writes))
    return found


def _reaches_every_output(window: Window[int]) -> bool:
    return window.taps >= window.stride and math.gcd(window.stride, window.dilation) == 1


def _weights(step: Step, groups: int, phases: Sequence[_Phases]) -> Operand:
    """[group, filter x phases, channel x taps], which as a rule takes a copy of the weights."""
    w = step.tensor(1)
    channels, filters, pitches = w.shape[0] // groups, w.shape[1], w.strides[2:]
    taps, counts = [axis.reads.taps for axis in phases], [axis.writes.taps for axis in phases]
    spaced = [axis.period * pitch for axis, pitch in zip(phases, pitches, strict=True)]
    chosen = w.view(
        (groups, channels, *taps, filters, *counts),
        (channels * w.strides[0], w.strides[0], *spaced, w.strides[1], *pitches),
        sum(axis.first * pitch for axis, pitch in zip(phases, pitches, strict=True)),
    )
    depth, columns = channels * math.prod(taps), filters * math.prod(counts)
    matrices = dense(step, chosen).view((groups, depth, columns), (depth * columns, columns, 1))
    return Operand(swapped(matrices))


def _family(call: Call, index: str = "i32") -> Family:
    return Family("conv_transpose.cu", Arithmetic.PLAIN, call.dtype(0), len(call.shape(1)) - 2, index)


def _launch(step: Step, out: Pointer, phases: Sequence[_Phases]) -> None:
    groups, filters = group_count(step), step.tensor(1).shape[1]
    source = Windows(step.tensor(0), groups, [axis.reads for axis in phases])
    weights = _weights(step, groups, phases)
    work = Work(groups, source.lines, weights.matrices.shape[1], source.depth)
    sizes = out.tensor.size, weights.matrices.size, groups * work.rows * work.columns, source.largest_index
    family = _family(step, index_for(max(*sizes, *(axis.writes.reach for axis in phases))))
    bias = by_filter(step.tensor(2), groups, filters) if step.has(2) else None
    output = out, filters, groups * filters, term(bias, 1), *(axis.writes.argument() for axis in phases[::-1])
    if is_direct(step, source, work.columns):
        launch_direct(step, family, "conv_transpose", weights, source, output)
    else:
        launch_tiles(step, family, "conv_transpose", work, source.argument(), weights.argument(1), output)


def _lower(step: Step) -> list[Tensor]:
    out = step.new_output()
    if not out.size:
        return [out]
    windows = cast(list[Window[int]], _windows(step))
    sets = list(itertools.product(*map(_phases, windows)))
    is_covered = all(map(_reaches_every_output, windows))
    if not is_covered:
        bias = step.tensor(2) if step.has(2) else Tensor.constant("zero", np.zeros(1, out.dtype))
        column = bias.view((bias.size, *[1] * len(windows)), (1, *[0] * len(windows)))
        copy_into(step, out, column.broadcast_to(out.shape))
    for phases in sets:
        _launch(step, write(out) if is_covered and len(sets) == 1 else update(out), phases)
    return [out]


def _anticipate(call: Call) -> list[Kernel]:
    w, family = call.shape(1), _family(call)
    may_walk = may_be_direct(w[1], w[0] // group_count(call))
    return [*tiled_kernels(family, "conv_transpose"), *[family.kernel("conv_transpose_direct")] * may_walk]


OPS = [
    Op(name="ConvTranspose", since=1, dtypes=(FLOATS,), shape=_shape, lower=_lower, anticipate=_anticipate),
]
