"""Implicit GEMM on Hopper: the launches of kernels/conv/wgmma.cu, and the trial of each instance."""

import functools
import math

from ep_cuda.core.dtypes import FLOAT32, INT32, DType
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.tensor_map import IM2COL_BITS, LONGEST_STEP
from ep_cuda.registry.base.candidates import Candidate, HopperKernel, TuningProblem
from ep_cuda.registry.base.launching import ceil_div, divisor, instance
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.tensor_maps import has_steady_address, tensor_map
from ep_cuda.registry.conv.epilogue import ConvEpilogue, EpilogueType
from ep_cuda.registry.conv.implicit_gemm import Axis, Im2col, ImplicitGemm
from ep_cuda.registry.conv.phases import interleaved
from ep_cuda.registry.conv.simt import launch_simt
from ep_cuda.registry.conv.zero_points import bordered
from ep_cuda.registry.gemm.operands import Operand
from ep_cuda.registry.gemm.plans import Plan
from ep_cuda.registry.gemm.tiles import K_TILE_BYTES, WgmmaTile
from ep_cuda.registry.gemm.wgmma import LARGEST_K, register_run, shuffled_rows, trial_epilogue, trial_sides
from ep_cuda.registry.shape.channels_last import channels_last

# Of the K tiles that a tap's channels take. With less, mma.sync wins, whose K tiles run on into the next tap.
_LEAST_FILLED = 3 / 4
_HALF_ROW = K_TILE_BYTES // 2  # as of the 64 channels with which a quantised ResNet starts


def suits_tma(conv: ImplicitGemm) -> bool:
    x, bits = conv.image.tensor, IM2COL_BITS.get(len(conv.image.axes))
    if not (bits and row_bytes(conv.image) and conv.shape.k <= LARGEST_K):
        return False
    if conv.has_zero_points:  # TMA pads with 0
        return False
    is_copied = x.strides[1] != 1  # to channels-last
    repeats = any(size > 1 and not stride for size, stride in zip(x.shape, x.strides, strict=True))
    if not (
        has_steady_address(conv.weights.matrices) and (is_copied or (has_steady_address(x) and not repeats))
    ):
        return False
    return all(
        axis.stride <= LONGEST_STEP
        and (axis.taps - 1) * abs(axis.dilation) < 1 << bits
        and all(-(1 << bits - 1) <= corner < 1 << bits - 1 for corner in _corners(axis))
        for axis in conv.image.axes
    )


def row_bytes(image: Im2col) -> int:
    """What a copy takes of each pixel, or 0 if nothing suits. None may reach into the next group."""
    size = image.tensor.dtype.itemsize
    padded = image.channels + -image.channels % (K_TILE_BYTES // size)
    if image.channels >= (padded if image.groups > 1 else _LEAST_FILLED * padded):
        return K_TILE_BYTES
    return _HALF_ROW if size == 1 and image.channels % _HALF_ROW == 0 else 0


def run_of(conv: ImplicitGemm) -> int:
    """As `register_run`. Shuffled filters have no axis of taps, so no K tile may be filled up."""
    image, kind = conv.image, conv.epilogue.type
    if image.by_image or kind.phases or image.channels * image.tensor.dtype.itemsize % row_bytes(image):
        return 0
    return register_run(kind.op, kind.broadcasts, conv.filters, image.k)


def _first_tap(axis: Axis) -> int:
    """From the lowest corner of its window. A transposed convolution's taps run backwards."""
    return max(-axis.dilation * (axis.taps - 1), 0)


def _corners(axis: Axis) -> tuple[int, int]:
    """Where the first window starts, from the image's first pixel, and where the last does, from its last."""
    lower = axis.origin - _first_tap(axis)
    return lower, lower + (axis.positions - 1) * axis.stride - (axis.size - 1)


def _windows_and_filters(sides: tuple[int, int], windows_are_rows: bool) -> tuple[int, int]:
    return sides if windows_are_rows else sides[::-1]


def launch_wgmma(conv: ImplicitGemm, kernel: HopperKernel, plan: Plan, step: Step) -> None:
    conv = conv.in_chunks(step)
    image, x, w, axes = conv.image, conv.image.tensor, conv.weights.matrices, conv.image.axes[::-1]
    tile_k, row = K_TILE_BYTES // x.dtype.itemsize, row_bytes(image) // x.dtype.itemsize
    copies_in_tap = ceil_div(image.channels, row)
    tile = plan.tile
    assert isinstance(tile, WgmmaTile)
    windows, filters = _windows_and_filters(tile.boxes, not image.by_image)
    lower, upper = zip(*map(_corners, axes), strict=True)
    x_axes = [(x.shape[n], x.strides[n]) for n in reversed(channels_last(len(x.shape)))]
    steps = tuple([axis.stride for axis in axes])
    im2col = {"lower_corner": lower, "upper_corner": upper, "steps": steps, "swizzle": row_bytes(image)}
    x_map = tensor_map(x, x_axes, (row, windows), **im2col)
    tap, all_filters = image.channels if row == tile_k else image.k, (image.groups * conv.filters, image.k)
    if tile.run:
        w_map = shuffled_rows(w, all_filters, image.k, tile.run, filters)
    else:
        w_map = tensor_map(w, ((tap, 1), (image.k // tap, tap), all_filters), (tile_k, 1, filters))
    geometry = (
        divisor(image.groups),
        divisor(copies_in_tap),
        image.channels,
        conv.filters,
        int(w.buffer.contents is not None),
        *(
            (divisor(a.positions), divisor(a.taps), corner, a.stride, _first_tap(a), a.dilation)
            for a, corner in zip(axes, lower, strict=True)
        ),
    )
    padded = plan.shape._replace(k=image.taps * copies_in_tap * row).split_k(plan.shape.splits, tile_k)
    arguments = x_map, w_map, geometry, conv.epilogue.argument
    Plan(plan.tile, padded).launch(step, kernel, *arguments, multiply_adds=plan.shape.multiply_adds)


@functools.lru_cache(maxsize=4096)
def wgmma_kernel(
    dtypes: tuple[DType, DType],
    rank: int,
    kind: EpilogueType,
    windows_are_rows: bool,
    row: int,
    tile: WgmmaTile,
) -> HopperKernel:
    dtype = dtypes[0]

    def trial(kernel: HopperKernel, step: Step) -> TuningProblem:
        """Two images with padding, a stride and a dilation. No two axes are alike, and K wraps the ring."""
        splits, tile_k = 1 + tile.allows_split_k, K_TILE_BYTES // dtype.itemsize
        windows, filters = _windows_and_filters(trial_sides(tile), windows_are_rows)
        taps = 2 if row == K_TILE_BYTES else 3  # an odd number of half rows ends inside a K tile
        outer = [Axis(4, taps, 5, -1, 1, 2), Axis(3, taps, 2, -1)][: rank - 1]
        width = ceil_div(windows // 2 + 12, math.prod(axis.positions for axis in outer))
        axes = [*outer, Axis(width, 3, 2 * width - 2, -2, 2)]
        k_tiles_in_tap = ceil_div(splits * (tile.stages + 1), math.prod(axis.taps for axis in axes))
        groups, channels = 1, k_tiles_in_tap * tile_k - (0 if tile.run else tile_k // 4)
        if row < K_TILE_BYTES:
            groups, channels = 2, k_tiles_in_tap * tile_k + row
        order = channels_last(rank + 2)
        x = Tensor.in_order("image", dtype, (2, groups * channels, *(axis.size for axis in axes)), order)
        image = Im2col(x, groups, axes, taps_first=True, by_image=not windows_are_rows)

        by_pixel = kind.phases[1] if kind.phases else windows_are_rows
        shape = 2, groups * filters, *(axis.positions for axis in axes)
        out = Tensor.in_order("results", kind.op.formula.dtype, shape, order if by_pixel else None)
        epilogue = ConvEpilogue.of(step, trial_epilogue(kind.op, kind.broadcasts, out), out, by_pixel)
        if kind.phases:
            one_phase = [Axis(axis.positions, 1, axis.positions) for axis in axes]
            epilogue = interleaved(epilogue, one_phase, filters, by_pixel)
        if kind.borders:
            table = Tensor.allocate("sums of weights", INT32, (*[taps + 1] * 2 * rank, groups * filters))
            epilogue = bordered(epilogue, axes, Tensor.allocate("zero point", kind.borders[0], ()), table)
        weights = Operand(Tensor.allocate("filters", dtypes[1], (groups, filters, image.k)))
        conv = ImplicitGemm(image, weights, epilogue)
        plan = Plan(tile, conv.shape.split_k(splits, tile_k))
        plain = Candidate("tiles", functools.partial(launch_simt, conv, True))
        on_trial = Candidate(plan.name, functools.partial(launch_wgmma, conv, kernel, plan))
        return TuningProblem(kernel.expression, plain, [on_trial], out, image.k, dtype == FLOAT32)

    parameters = *dtypes, rank, kind.parameter(for_tensor_cores=True), int(windows_are_rows), tile.parameter
    return HopperKernel.of(tile.in_clusters(instance("conv/wgmma.cu", "conv_wgmma", *parameters, row)), trial)
