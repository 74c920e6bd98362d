"""NonMaxSuppression (NMS): sort by score, mask the overlaps by IoU, then choose greedily."""

import math
import operator
from dataclasses import replace

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, INT32, INT64, ValueType
from ep_cuda.core.runtime_sizes import greater, lesser, most
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import read, update, write
from ep_cuda.registry.base.launching import THREADS, ceil_div, divisor, instance
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.scalars import is_given, scalar_input
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import EXACT
from ep_cuda.registry.elementwise.launches import dense
from ep_cuda.registry.indexing.compaction import known_count, measured_count, running_totals
from ep_cuda.registry.indexing.sorting import sorted_order

_WARP = 32
# A stage of n candidates needs n * n bits for each row. It is as long as this budget allows.
_MASK_BITS = 8 * (32 << 20)
_LONGEST_STAGE = 4096
_BLOCKS_PER_MULTIPROCESSOR = 8


def _sizes(step: Step) -> tuple[int, ...]:
    """Images, classes and boxes."""
    boxes, scores, centred = step.tensor(0).shape, step.tensor(1).shape, step.attributes["center_point_box"]
    step.require(
        len(scores) == 3 and boxes == (scores[0], scores[2], 4),
        f"boxes of shape {boxes} do not fit scores of shape {scores}",
    )
    step.require(centred in (0, 1), f"center_point_box is {centred} and not 0 or 1")
    return scores


def _measure(step: Step) -> list[Tensor]:
    images, classes, count = _sizes(step)
    longest = most(count)
    limit = min(step.data(2).item(), longest) if is_given(step, 2, "max_output_boxes_per_class") else 0
    rows = operator.index(images * classes)
    if limit <= 0 or not rows:
        return known_count(0)
    boxes, scores = dense(step, step.tensor(0)), dense(step, step.tensor(1))
    order = sorted_order(step, scores, descending=True)
    length = min(max(math.isqrt(_MASK_BITS // rows) // _WARP, 1) * _WARP, _LONGEST_STAGE, longest)
    words = ceil_div(length, _WARP)
    chosen, counts = step.new_scratch(INT64, (rows, limit)), step.new_scratch(INT64, (rows,))
    masks = step.new_scratch(INT32, (rows, words, length))

    tensors = read(scores), read(order), update(chosen), update(counts), update(masks)
    has_threshold = int(is_given(step, 4, "score_threshold"))
    threshold = has_threshold, scalar_input(step, 4, "score_threshold", np.float32(0))
    row_blocks = min(
        ceil_div(step.target.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR, rows),
        ceil_div(length * _WARP, THREADS),
    )
    comparing = (
        read(boxes),
        step.attributes["center_point_box"],
        scalar_input(step, 3, "iou_threshold", np.float32(0)),
        divisor(row_blocks),
        divisor(classes),
    )
    mask_overlaps = instance("vision/nms.cu", "mask_overlaps", THREADS)
    choose_boxes = instance("vision/nms.cu", "choose_boxes", THREADS, _LONGEST_STAGE // _WARP)
    for first in range(0, longest, length):
        stage = *tensors, count, limit, first, greater(lesser(length, count - first), 0), words, *threshold
        step.launch(mask_overlaps, rows * row_blocks, THREADS, stage, *comparing)
        step.launch(choose_boxes, rows, THREADS, stage)
    return [*running_totals(step, counts), chosen]


def _lower(step: Step) -> list[Tensor]:
    out = Tensor.allocate(step.output_names[0], INT64, (measured_count(step), 3))
    if len(step.measured) > 1:
        _, ends, chosen = step.measured
        sources = read(chosen), chosen.shape[1], read(ends), divisor(_sizes(step)[1])
        step.launch(
            instance("vision/nms.cu", "list_boxes", THREADS), ends.size, THREADS, write(out), *sources
        )
    return [out]


OPS = [
    Op(
        name="NonMaxSuppression",
        since=10,
        dtypes=tuple(frozenset({dtype}) for dtype in (FLOAT32, FLOAT32, INT64, FLOAT32)),
        result=lambda call: ValueType(INT64),
        traits=replace(EXACT, counts=1),
        shape=None,
        measure=_measure,
        lower=_lower,
        takes_runtime_sizes=True,
        reads=Layout.STRIDED,
        host_inputs=(2,),
    ),
]
