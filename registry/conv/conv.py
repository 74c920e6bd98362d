"""Conv, as an implicit GEMM, a plain GEMM if it is pointwise, or depthwise. Its input is never unfolded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ep_cuda.core.dtypes import FLOATS
from ep_cuda.core.sizes import Shape, Size
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import assume_equal
from ep_cuda.registry.base.launching import vector_length
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import MULTIPLIES
from ep_cuda.registry.conv.choice import is_direct, laid_out, launch_implicit_gemm
from ep_cuda.registry.conv.epilogue import ConvEpilogue, biased_epilogue, write_feature_maps
from ep_cuda.registry.conv.grouped_bytes import launch_grouped_bytes
from ep_cuda.registry.conv.implicit_gemm import Axis, Im2col, ImplicitGemm
from ep_cuda.registry.conv.paths import (
    HALF_VECTOR,
    UNPADDED_CHANNELS,
    WEIGHTS,
    Path,
    group_count,
    is_plain_gemm,
    path_of,
    takes_dp4a,
    takes_taps_first,
    weights_shape,
)
from ep_cuda.registry.conv.simt import (
    fits_depthwise,
    launch_depthwise,
    launch_depthwise_by_pixel,
    taps_then_channels,
)
from ep_cuda.registry.conv.windows import auto_pad, concrete_windows, windows
from ep_cuda.registry.conv.zero_points import bordered
from ep_cuda.registry.elementwise.launches import dense
from ep_cuda.registry.gemm.capacity import Paddable, at_capacity
from ep_cuda.registry.gemm.choice import launch_gemm
from ep_cuda.registry.gemm.epilogue import Epilogue
from ep_cuda.registry.gemm.operands import Gemm, Operand
from ep_cuda.registry.gemm.split_k import GemmShape
from ep_cuda.registry.shape.channels_last import (
    channels_last,
    expects_channels_last,
    in_vectors,
    pixel_rows,
    writes_channels_last,
)


def kernel_shape(call: Call, x: Shape, w: Shape) -> Shape:
    """The weights' spatial sizes, which the attribute may only repeat."""
    call.require(len(x) > 2, f"the input has shape {x}, without a spatial axis")
    call.require(len(w) == len(x), f"the weights have rank {len(w)}, but the input has rank {len(x)}")
    declared = call.attributes.get("kernel_shape") or w[2:]
    complaint = f"kernel_shape is {list(declared)}, but the weights have shape {w}"
    call.require(assume_equal(call, declared, w[2:]), complaint)
    return w[2:]


def require_bias(call: Call, index: int, channels: Size) -> None:
    if call.has(index):
        shape = call.shape(index)
        complaint = f"the bias has shape {shape}, but there are {channels} output channels"
        call.require(len(shape) == 1 and shape[0] == channels, complaint)


def conv_shape(call: Call, bias_index: int | None = None) -> Shape:
    x, w = call.shape(0), call.shape(WEIGHTS[call.op_type])
    kernel, groups = kernel_shape(call, x, w), group_count(call)
    channels = call.attributes.get(UNPADDED_CHANNELS, w[1])
    call.require(
        x[1] == channels * groups, f"the input has {x[1]} channels, not {groups} groups of {channels}"
    )
    call.require(w[0] % groups == 0, f"{w[0]} output channels cannot be divided into {groups} groups")
    if bias_index is not None:
        require_bias(call, bias_index, w[0])
    return x[0], w[0], *(window.output for window in windows(call, x[2:], kernel))


def conv_weight_orders(call: Call) -> Mapping[int, Sequence[int]]:
    index, rank = WEIGHTS[call.op_type], len(weights_shape(call))
    if _is_depthwise_by_pixel(call):
        return {index: taps_then_channels(rank)}
    return {index: channels_last(rank)} if takes_taps_first(call) else {}


def convolve(
    step: Step,
    epilogue: Epilogue,
    x_zero: Tensor | None = None,
    w_zeros: Tensor | None = None,
    borders: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The step's output. `x_zero` is a scalar, and `w_zeros` a scalar or one for each filter.

    An implicit GEMM that writes channels-last may have `borders` instead: `x_zero`, and its `border_sums`.
    """
    return write_feature_maps(step, lambda out: _convolve(step, epilogue, out, x_zero, w_zeros, borders))


def _is_depthwise_by_pixel(call: Call) -> bool:
    return expects_channels_last(call) and path_of(call) is Path.DEPTHWISE


def _convolve(
    step: Step,
    epilogue: Epilogue,
    out: Tensor,
    x_zero: Tensor | None,
    w_zeros: Tensor | None,
    borders: tuple[Tensor, Tensor] | None,
) -> None:
    x, w, groups = step.tensor(0), step.tensor(WEIGHTS[step.op_type]), group_count(step)
    filters, rank = w.shape[0] // groups, len(w.shape)
    axes = [
        Axis(window.output, window.taps, window.input, -window.before, window.stride, window.dilation)
        for window in concrete_windows(step, x.shape[2:], w.shape[2:])
    ]
    if w_zeros:
        stride = w_zeros.strides[0] if w_zeros.size > 1 else 0
        w_zeros = w_zeros.view((groups, filters, 1), (filters * stride, stride, 0))
    if is_plain_gemm(step):
        return launch_gemm(step, _as_plain_gemm(step, epilogue, out, x_zero, w_zeros))
    if _is_depthwise_by_pixel(step):
        length = HALF_VECTOR if x.shape[1] % vector_length(x.dtype) else None
        image = Im2col(in_vectors(step, x, length=length), groups, axes, zero_point=x_zero)
        if takes_dp4a(step):
            return launch_grouped_bytes(step, image, w, epilogue, out)
        bound = ConvEpilogue.of(step, epilogue, out, by_pixel=True)
        return launch_depthwise_by_pixel(step, image, w, w_zeros, bound)

    image = Im2col(laid_out(step, x, x_zero), groups, axes, takes_taps_first(step), zero_point=x_zero)
    if path_of(step) is Path.TENSOR_CORES:
        w = in_vectors(step, w)
    w, k = dense(step, w.permuted(channels_last(rank)) if image.taps_first else w), image.k
    weights = Operand(w.view((groups, filters, k), (filters * k, k, 1)), w_zeros)
    goes_direct = is_direct(step, image, filters)
    if goes_direct and filters == 1 and fits_depthwise(axes[-1]):
        bound = ConvEpilogue.of(step, epilogue, out, by_pixel=False)
        return launch_depthwise(step, ImplicitGemm(image, weights, bound))
    by_pixel = goes_direct or writes_channels_last(step)
    image = replace(_as_one_row(image), by_image=not by_pixel)
    bound = ConvEpilogue.of(step, epilogue, out, by_pixel, groups)
    if borders:
        bound = bordered(bound, axes, *borders)
    return launch_implicit_gemm(step, ImplicitGemm(image, weights, bound))


def _as_plain_gemm(
    step: Step, epilogue: Epilogue, out: Tensor, x_zero: Tensor | None, w_zeros: Tensor | None
) -> Gemm:
    x, w = step.tensor(0), dense(step, step.tensor(WEIGHTS[step.op_type]))
    (n, k), m, order = w.shape[:2], out.size // w.shape[0], channels_last(len(out.shape))
    pixels = pixel_rows(x) or dense(step, x.permuted(order)).view((m, k), (k, 1))
    a = Operand(pixels, x_zero and x_zero.broadcast_to((m, 1)))
    b = Operand(w.view((n, k), (k, 1)), w_zeros and w_zeros.selected(0, 0))
    operands = tuple(operand.broadcast_to(out.shape).permuted(order) for operand in epilogue.operands)
    return Gemm(a, b, GemmShape(1, m, n, k), Epilogue(epilogue.op, operands), out.permuted(order))


def _as_one_row(image: Im2col) -> Im2col:
    """So the row-major image of a pointwise convolution holds whole vectors more often."""
    x, rank = image.tensor, len(image.axes)
    if image.taps_first or not all(a.is_pointwise and a.positions == a.size for a in image.axes):
        return image
    pixels = math.prod(x.shape[2:])
    row = x.reshaped((*x.shape[:2], *[1] * (rank - 1), pixels))
    axes = [*[Axis()] * (rank - 1), Axis(positions=pixels, size=pixels)]
    return replace(image, tensor=row, axes=axes) if row else image


def paddable_image(step: Step) -> list[Paddable]:
    """Zeros after the image are its padding, unless the padding before it depends on its size."""
    is_strided = any(stride > 1 for stride in step.attributes.get("strides") or ())
    is_centred = step.attributes.get("output_shape") or (auto_pad(step).startswith("SAME") and is_strided)
    return [Paddable(independent=(0,), slid_along=() if is_centred else range(2, len(step.shape(0))))]


OPS = [
    at_capacity(
        Op(
            name="Conv",
            since=1,
            dtypes=(FLOATS,),
            traits=MULTIPLIES,
            shape=lambda call: [conv_shape(call, bias_index=2)],
            lower=lambda step: [convolve(step, biased_epilogue(step, step.dtype(0)))],
            takes_epilogue=lambda call: True,
            weight_orders=conv_weight_orders,
            reads=Layout.STRIDED,
            writes=Layout.STRIDED,
        ),
        paddable_image,
    ),
]
