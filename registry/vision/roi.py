"""Pools over regions of interest."""

import math
from collections.abc import Sequence

import numpy as np

from ep_cuda.core.dtypes import FLOATS, INT64
from ep_cuda.core.runtime_sizes import most
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import choice, require_shape
from ep_cuda.registry.base.launching import THREADS, ceil_div, divisor, index_for, instance
from ep_cuda.registry.base.op import Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import EXACT_PARAMETERS

_CHANNELS_PER_THREAD = 4
# A bin takes the square of this many samples, so much more would seem to hang the device.
_LARGEST_SAMPLING_RATIO = 4096


def _pooled_shape(call: Call, box_length: int, bins: Sequence[int]) -> list[Shape]:
    shape, boxes = call.shape(0), call.shape(1)
    call.require(len(shape) == 4, f"the input has shape {shape}, but must have 4 axes")
    call.require(len(boxes) == 2, f"rois has shape {boxes}, but must have 2 axes")
    require_shape(call, 1, "rois", (boxes[0], box_length))
    call.require(len(bins) == 2 and min(bins) > 0, "the output's height and width must be two positive sizes")
    return [(boxes[0], shape[1], *bins)]


def _launch(step: Step, template: str, parameters: Sequence[int], *arguments: Argument) -> list[Tensor]:
    source, boxes, out = step.tensor(0), step.tensor(1), step.new_output()
    count, channels, rows, columns = out.shape
    groups = ceil_div(channels, _CHANNELS_PER_THREAD)
    tasks = math.prod((count, groups, rows, columns))
    regions = (
        *(write(out), read(source), read(boxes)),
        *source.shape,
        *map(divisor, (rows, columns, groups)),
        tasks,
        step.error_word(f"a batch index is out of range for a batch of {source.shape[0]}"),
        np.float32(step.attributes["spatial_scale"]),
    )
    # A bin may visit two points for each pixel of an axis.
    index = index_for(max(map(most, (out.size, source.size, boxes.size, *(2 * n for n in source.shape[2:])))))
    kernel = instance("vision/roi.cu", template, out.dtype, *parameters, THREADS, _CHANNELS_PER_THREAD, index)
    step.launch_threads(kernel, most(tasks), regions, *arguments)
    return [out]


def _is_max(call: Call) -> bool:
    return choice(call, "mode", ("avg", "max"), "avg") == "max"


def _is_half_pixel(call: Call) -> bool:
    """Opset 10 has no such attribute, and does not shift."""
    modes = ("half_pixel", "output_half_pixel")
    return choice(call, "coordinate_transformation_mode", modes, "output_half_pixel") == "half_pixel"


def _aligned_shape(call: Call) -> list[Shape]:
    _is_max(call)
    _is_half_pixel(call)
    ratio, largest = call.attributes["sampling_ratio"], _LARGEST_SAMPLING_RATIO
    call.require(ratio <= largest, f"sampling_ratio is {ratio}, but must be at most {largest}")
    shapes = _pooled_shape(call, 4, [call.attributes["output_height"], call.attributes["output_width"]])
    require_shape(call, 2, "batch_indices", shapes[0][:1])
    return shapes


def _lower_align(step: Step) -> list[Tensor]:
    # Some exporters write -1 for an adaptive ratio.
    ratio = max(step.attributes["sampling_ratio"], 0)
    return _launch(
        step, "roi_align", [int(_is_max(step))], read(step.tensor(2)), ratio, int(_is_half_pixel(step))
    )


OPS = [
    Op(
        name="RoiAlign",
        since=10,
        dtypes=(FLOATS, FLOATS, frozenset({INT64})),
        traits=EXACT_PARAMETERS,
        shape=_aligned_shape,
        lower=_lower_align,
        takes_runtime_sizes=True,
    ),
    Op(
        name="MaxRoiPool",
        since=1,
        dtypes=(FLOATS,),
        traits=EXACT_PARAMETERS,
        shape=lambda call: _pooled_shape(call, 5, call.attributes["pooled_shape"]),
        lower=lambda step: _launch(step, "max_roi_pool", []),
        takes_runtime_sizes=True,
    ),
]
