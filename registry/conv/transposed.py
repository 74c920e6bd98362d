"""Transposed convolution. kernels/conv/phases.cuh explains the phases into which its taps fall."""

from typing import Any, cast

import numpy as np

from ep_cuda.core.dtypes import FLOATS
from ep_cuda.core.sizes import Shape, Size, Undecided, maximum
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import update
from ep_cuda.registry.base.call import Call, RuleError
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import MULTIPLIES
from ep_cuda.registry.conv.choice import laid_out, launch_implicit_gemm
from ep_cuda.registry.conv.conv import kernel_shape, paddable_image, require_bias
from ep_cuda.registry.conv.epilogue import ConvEpilogue, biased_epilogue, per_channel, write_feature_maps
from ep_cuda.registry.conv.implicit_gemm import Im2col, ImplicitGemm
from ep_cuda.registry.conv.paths import group_count, takes_taps_first
from ep_cuda.registry.conv.phases import Taps, interleaved, phase_matrices, reaches_every_output, tap_sets
from ep_cuda.registry.conv.windows import Window, auto_pad, pads, split_padding, steps
from ep_cuda.registry.elementwise.launches import copy_into, dense
from ep_cuda.registry.gemm.capacity import at_capacity
from ep_cuda.registry.gemm.epilogue import Epilogue
from ep_cuda.registry.gemm.operands import Operand
from ep_cuda.registry.shape.channels_last import writes_channels_last


def _windows(call: Call) -> list[Window[Size]]:
    """Those of the convolution that this op transposes, whose input is this op's output."""
    x = call.shape(0)
    kernel, rank, mode = kernel_shape(call, x, call.shape(1)), len(x) - 2, auto_pad(call)
    extras = list(call.attributes.get("output_padding") or [0] * rank)
    call.require(len(extras) == rank, f"output_padding has {len(extras)} entries for {rank} spatial axes")
    wanted = list(call.attributes.get("output_shape") or ())
    call.require(len(wanted) in (0, rank), f"output_shape has {len(wanted)} entries for {rank} axes")
    strides, dilations = steps(call, "strides", rank), steps(call, "dilations", rank)
    axes = zip(x[2:], kernel, strides, dilations, extras, pads(call, rank), strict=True)
    result: list[Window[Size]] = []
    for axis, (size, taps, stride, dilation, extra, ends) in enumerate(axes):
        call.require(taps > 0, "the kernel's sizes must be positive")
        call.require(
            0 <= extra < max(stride, dilation), "output_padding must be below the stride or the dilation"
        )
        unpadded = stride * (size - 1) + extra + (taps - 1) * dilation + 1
        before: Size = ends[0]
        after: Size = ends[1]
        length = unpadded - before - after
        if wanted or mode.startswith("SAME"):
            length = wanted[axis] if wanted else size * stride
            before, after = split_padding(maximum(unpadded - length, 0), mode)
        call.require(length >= 0, f"the output would have a size of {length}")
        result.append(Window(length, size, taps, stride, dilation, before, after))
    return result


def transposed_shape(call: Call) -> list[Shape]:
    x, w, groups = call.shape(0), call.shape(1), group_count(call)
    sizes = [window.input for window in _windows(call)]
    call.require(x[1] == w[0], f"the input has {x[1]} channels, but the weights have {w[0]}")
    call.require(w[0] % groups == 0, f"{w[0]} input channels cannot be divided into {groups} groups")
    if call.dtype(0) in FLOATS:
        require_bias(call, 2, w[1] * groups)
    return [(x[0], w[1] * groups, *sizes)]


def convolve_transposed(
    step: Step,
    fused: Epilogue,
    bias: Tensor | None,
    x_zero: Tensor | None = None,
    w_zeros: Tensor | None = None,
) -> Tensor:
    """The step's output. `x_zero` is a scalar, and `w_zeros` a scalar or one for each output channel."""
    return write_feature_maps(step, lambda out: _convolve(step, fused, out, bias, x_zero, w_zeros))


def _convolve(
    step: Step,
    fused: Epilogue,
    out: Tensor,
    bias: Tensor | None,
    x_zero: Tensor | None,
    w_zeros: Tensor | None,
) -> None:
    windows, sets = cast(list[Window[int]], _windows(step)), tap_sets(step)
    is_covered, by_pixel = reaches_every_output(step), writes_channels_last(step)
    if not is_covered:
        bias = bias or Tensor.constant("zero", np.zeros(1, out.dtype))
        order = out.memory_order
        copy_into(step, out.permuted(order), per_channel(step, bias).broadcast_to(out.shape).permuted(order))
    epilogue = ConvEpilogue.of(step, fused, out, by_pixel)
    if not is_covered or len(sets) > 1:  # each launch keeps what others wrote
        (_, *plane), *rest = cast(Any, epilogue.argument)
        epilogue = epilogue._replace(argument=((update(out), *plane), *rest), writes_all=False)
    x, groups, filters = laid_out(step, step.tensor(0)), group_count(step), step.tensor(1).shape[1]
    for number, tap_set in enumerate(sets):
        reads, writes = zip(*map(Taps.axes, tap_set, windows), strict=True)
        if all(axis.positions > 0 for axis in reads):
            image = Im2col(x, groups, reads, takes_taps_first(step), zero_point=x_zero)
            scatter = interleaved(epilogue, writes, filters, by_pixel)
            matrices = phase_matrices(step, sets, number).matrices
            zeros = w_zeros and _for_each_column(step, w_zeros, matrices.shape, filters)
            launch_implicit_gemm(step, ImplicitGemm(image, Operand(matrices, zeros), scatter))


def _for_each_column(step: Step, zeros: Tensor, matrices: tuple[int, ...], filters: int) -> Tensor:
    """Each phase of a filter has that filter's zero point."""
    groups, columns, _ = matrices
    if zeros.size == 1:
        return zeros.view((groups, columns, 1), (0, 0, 0))
    stride = zeros.strides[0]
    spread = zeros.view((groups, columns // filters, filters), (filters * stride, 0, stride))
    spread = dense(step, spread if writes_channels_last(step) else spread.permuted((0, 2, 1)))
    return spread.view((groups, columns, 1), (columns, 1, 0))


def _lower(step: Step) -> list[Tensor]:
    bias = step.tensor(2) if step.has(2) else None
    return [convolve_transposed(step, biased_epilogue(step, step.dtype(0)), bias)]


def covers_output(call: Call) -> bool:
    """An output that no tap reaches is only filled with the bias."""
    try:
        return reaches_every_output(call)
    except (Undecided, RuleError):  # a run that reaches the node will complain
        return False


OPS = [
    at_capacity(
        Op(
            name="ConvTranspose",
            since=1,
            dtypes=(FLOATS,),
            traits=MULTIPLIES,
            shape=transposed_shape,
            lower=_lower,
            takes_epilogue=covers_output,
            reads=Layout.STRIDED,
            writes=Layout.STRIDED,
        ),
        paddable_image,
    ),
]
