"""Convolution, which kernels/conv.cu computes without unfolding its input."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ep_cuda.core.dtypes import FLOATS, DType
from ep_cuda.core.sizes import Shape, product, provable
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import write
from ep_cuda.registry.call import Call
from ep_cuda.registry.conv_windows import (
    LONGEST_WALK,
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
from ep_cuda.registry.launching import THREADS, ceil_div, divisor, index_for
from ep_cuda.registry.op import Op
from ep_cuda.registry.product_arithmetic import Arithmetic, Family, Finish, affine
from ep_cuda.registry.product_parts import Work
from ep_cuda.registry.product_tiles import Operand, launch_tiles, tiled_kernels
from ep_cuda.registry.step import Step
from ep_cuda.registry.windows import concrete_windows, windows

# The depthwise kernel keeps a row of four windows in registers. With longer strides they hardly overlap.
_MOST_DEPTHWISE_TAPS = 31
_LONGEST_DEPTHWISE_STRIDE = 2


def conv_shape(call: Call, x: Shape, w: Shape, bias_index: int | None = None) -> Shape:
    kernel, groups = kernel_shape(call, x, w), group_count(call)
    call.require(x[1] == w[1] * groups, f"the input has {x[1]} channels, not {groups} groups of {w[1]}")
    call.require(w[0] % groups == 0, f"{w[0]} output channels cannot be divided into {groups} groups")
    if bias_index is not None:
        require_bias(call, bias_index, w[0])
    return x[0], w[0], *(window.output for window in windows(call, x[2:], kernel))


def conv_kernels(call: Call, w: Shape, arithmetic: Arithmetic, dtype: DType) -> Iterator[Kernel]:
    """All that `convolve` may choose for these weights."""
    family = Family("conv.cu", arithmetic, dtype, len(w) - 2)
    filters, depth = w[0] // group_count(call), product(w[1:])
    if not (may_be_direct(filters, depth) and provable(depth <= LONGEST_WALK)):
        yield from tiled_kernels(family, "conv")
    if may_be_direct(filters, depth):
        inner = windows(call, call.shape(0)[2:], w[2:])[-1]
        axis = Axis(
            taps=int(inner.taps), origin=-int(inner.before), stride=inner.stride, dilation=inner.dilation
        )
        yield _depthwise_kernel(family, int(filters), axis) or family.kernel("conv_direct")


def convolve(
    step: Step,
    x: Tensor,
    w: Tensor,
    finish: Finish,
    x_zero: Tensor | None = None,
    w_zeros: Tensor | None = None,
) -> Tensor:
    """The step's output. All is dense; `w_zeros` and the finish's terms are scalars or per channel."""
    out, groups = step.new_output(), group_count(step)
    if not out.size:
        return out
    source = Windows(x, groups, _axes(step, x, w), x_zero)
    filters, depth = w.shape[0] // groups, source.depth
    weights = Operand(
        w.view((groups, filters, depth), (filters * depth, depth, 1)),
        w_zeros and by_filter(w_zeros, groups, filters),
    )
    finish = finish.with_terms(lambda term: by_filter(term, groups, filters))
    index = index_for(max(out.size, w.size, source.largest_index))
    family = Family("conv.cu", finish.arithmetic, out.dtype, len(source.axes), index)
    pixels = math.prod(out.shape[2:])
    output = write(out), divisor(pixels), filters, out.shape[1] * pixels, finish.argument(1)
    if not is_direct(step, source, filters):
        work = Work(groups, filters, source.lines, depth)
        launch_tiles(step, family, "conv", work, weights.argument(1), source.argument(), output)
    elif depthwise := _depthwise_kernel(family, filters, source.axes[-1]):
        _launch_depthwise(step, depthwise, weights, source, out, finish)
    else:
        launch_direct(step, family, "conv", weights, source, output)
    return out


def _axes(step: Step, x: Tensor, w: Tensor) -> list[Axis]:
    axes = [
        Axis(window.output, window.taps, window.input, -window.before, window.stride, window.dilation)
        for window in concrete_windows(step, x.shape[2:], w.shape[2:])
    ]
    if not all(axis.is_pointwise for axis in axes):
        return axes
    # As one row, an image holds whole vectors more often.
    pixels = math.prod(x.shape[2:])
    return [*[Axis()] * (len(axes) - 1), Axis(positions=pixels, size=pixels)]


def _depthwise_kernel(family: Family, filters: int, inner: Axis) -> Kernel | None:
    is_compact = inner.dilation == 1 and inner.stride <= _LONGEST_DEPTHWISE_STRIDE
    if filters == 1 and is_compact and -inner.origin < inner.taps <= _MOST_DEPTHWISE_TAPS:
        return family.kernel("conv_depthwise", inner.taps, inner.stride, -inner.origin)
    return None


def _launch_depthwise(
    step: Step, kernel: Kernel, weights: Operand, source: Windows, out: Tensor, finish: Finish
) -> None:
    *outer, inner = source.axes
    source = replace(source, axes=[*outer, replace(inner, positions=ceil_div(inner.positions, 4))])
    threads = source.groups * source.lines
    step.launch(
        kernel,
        ceil_div(threads, THREADS),
        THREADS,
        divisor(source.lines // out.shape[0]),
        divisor(source.groups),
        inner.positions,
        threads,
        weights.argument(1),
        source.argument(),
        write(out),
        finish.argument(1),
    )


def _lower_conv(step: Step) -> list[Tensor]:
    bias = step.tensor(2) if step.has(2) else None
    return [convolve(step, step.tensor(0), step.tensor(1), affine(step.dtype(0), bias))]


OPS = [
    Op(
        name="Conv",
        since=1,
        dtypes=(FLOATS,),
        shape=lambda call: [conv_shape(call, call.shape(0), call.shape(1), bias_index=2)],
        lower=_lower_conv,
        anticipate=lambda call: conv_kernels(call, call.shape(1), Arithmetic.PLAIN, call.dtype(0)),
    ),
]
