"""The entries that graph/passes/layout/stems.py makes for convolutions over a few channels."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, DType, ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor, dense_strides
from ep_cuda.device.launch import Argument, read
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.compose import cast
from ep_cuda.registry.base.formula import CONVERSION, Formula
from ep_cuda.registry.base.launching import Generated, ceil_div, divisor, index_for, index_type, instance
from ep_cuda.registry.base.op import Layout, Op, op_factory
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.conv.conv import conv_shape, convolve
from ep_cuda.registry.conv.epilogue import ConvEpilogue, biased_epilogue, write_feature_maps
from ep_cuda.registry.conv.stem_tiles import WARPS, Stem, Store
from ep_cuda.registry.conv.windows import Window, at_least_2d, concrete_windows, windows
from ep_cuda.registry.elementwise.launches import dense, map_into
from ep_cuda.registry.gemm.epilogue import Epilogue
from ep_cuda.registry.shape.channels_last import channels_last, writes_channels_last

PACKED_WEIGHTS = 3


@op_factory
def stem_op(stem: Stem) -> Op:
    """A Conv whose image may be wider than its weights, and whose last input is those weights, packed."""
    return Op(
        name="Stem",
        since=1,
        dtypes=(),
        result=lambda call: ValueType(stem.dtype),
        shape=lambda call: [conv_shape(call, bias_index=2)],
        lower=lambda step: [_lower_stem(step, stem)],
        takes_epilogue=lambda call: True,
        reads=Layout.STRIDED,
        writes=Layout.STRIDED,
    )


def _lower_stem(step: Step, stem: Stem) -> Tensor:
    x, epilogue = step.tensor(0), biased_epilogue(step, stem.dtype)
    if suits_stem(step, stem, epilogue):
        return launch_stem(step, stem, epilogue, "conv_stem", stem.dtype)
    x = x if x.dtype == stem.dtype else cast(step, x, stem.dtype)
    return convolve(replace(step, inputs=[x, *step.inputs[1:PACKED_WEIGHTS]]), epilogue)


def _windows(step: Step) -> list[Window[int]]:
    return at_least_2d(concrete_windows(step, step.tensor(0).shape[2:], step.tensor(1).shape[2:]))


def _multiply_adds(step: Step, stem: Stem) -> int:
    return math.prod(step.output_shapes[0]) * stem.channels * math.prod(stem.taps)


def suits_stem(step: Step, stem: Stem, epilogue: Epilogue) -> bool:
    x, multiply_adds = step.tensor(0), _multiply_adds(step, stem)
    is_large = stem.dtype != FLOAT32 or step.target.uses_tf32(multiply_adds)
    # Tiles count on past the output's end, and coordinates past the image's.
    reach = max(math.prod(step.output_shapes[0]), *(w.before + w.input + w.after for w in _windows(step)))
    fits_i32 = index_for(8 * reach) == index_type(x, *epilogue.operands) == "i32"
    return bool(fits_i32 and x.size and multiply_adds and is_large)


def launch_stem(
    step: Step,
    stem: Stem,
    epilogue: Epilogue,
    template: str,
    staged: DType,
    last_parameters: Sequence[DType | str | Generated] = (),
    last_arguments: Sequence[Argument] = (),
) -> Tensor:
    """The step's output. `staged` is the type of the image's patch in shared memory."""
    x, shape, found = step.tensor(0), step.output_shapes[0], _windows(step)
    x = x if min(x.strides) >= 0 else dense(step, x)
    by_pixel, tile = writes_channels_last(step), stem.best_tile(step.target, *(w.output for w in found))
    tiles = [ceil_div(window.output, size) for window, size in zip(found, tile[:2], strict=True)]
    axes: list[Argument] = [
        (window.input, pitch, window.output, window.stride, window.before, divisor(count), size)
        for window, pitch, count, size in zip(found, (0, *x.strides[2:])[-2:], tiles, tile[:2], strict=True)
    ]
    tasks = shape[0] * math.prod(tiles) * stem.groups

    def launch(out: Tensor) -> None:
        bound = ConvEpilogue.of(step, epilogue, out, by_pixel)
        store = Store.STAGED_FILTERS if by_pixel else Store.STAGED_PIXELS
        if by_pixel and bound.type.broadcasts and bound.type.op.sums == 1:
            store = Store.RUNS
        shared_bytes = stem.shared_bytes(tile, store)
        parameters = x.dtype, staged, stem.channels, stem.group_size, stem.steps, store.value
        of_epilogue = bound.type.parameter(for_tensor_cores=True)
        step.launch(
            instance("conv/stem.cu", template, *parameters, of_epilogue, *last_parameters),
            min(tasks, stem.resident_blocks(step.target, shared_bytes)) if store is Store.RUNS else tasks,
            32 * WARPS,
            (read(x), *x.strides[:2], *axes),
            tile.argument(),
            (read(step.tensor(PACKED_WEIGHTS)), *stem.filters_members()),
            tasks,
            bound.argument,
            *last_arguments,
            shared_bytes=shared_bytes,
            multiply_adds=_multiply_adds(step, stem),
        )

    return write_feature_maps(step, launch)


@op_factory
def unfolding_op(dtype: DType, weights: tuple[int, ...], k: int, formula: Formula | None = None) -> Op:
    """im2col: copies each unpadded window to the `k` channels of one pixel, padded with zeros.

    Each element passes through the `formula`, if there is one.
    """
    _, channels, *taps = weights

    def shape(call: Call) -> list[Shape]:
        x = call.shape(0)
        call.require(len(x) == len(weights) and x[1] == channels, f"{x} does not fit weights of {weights}")
        return [(x[0], k, *(window.output for window in windows(call, x[2:], taps)))]

    def lower(step: Step) -> list[Tensor]:
        x, order = step.tensor(0), channels_last(len(weights))
        out, used = step.new_output(order=order), math.prod(weights[1:])
        pixels, found = out.permuted(order), concrete_windows(step, x.shape[2:], taps)
        between = (pitch * window.stride for pitch, window in zip(x.strides[2:], found, strict=True))
        source = x.view((*pixels.shape[:-1], *weights[1:]), (x.strides[0], *between, *x.strides[1:]))
        target = pixels.view(source.shape, (*pixels.strides[:-1], *dense_strides(weights[1:])))
        if out.size:
            map_into(step, formula.functor if formula else CONVERSION, target, [source])
        if out.size and used < k:
            step.recording.joined.add(out.buffer)  # so that the two maps share a launch
            zero = Tensor.constant(f"zero of {step.label}", np.zeros((), dtype))
            map_into(step, CONVERSION, pixels.sliced(-1, used, k - used), [zero])
        return [out]

    return Op(
        name="Unfold",
        since=1,
        dtypes=(),
        result=lambda call: ValueType(dtype),
        shape=shape,
        lower=lower,
        reads=Layout.STRIDED,
    )
