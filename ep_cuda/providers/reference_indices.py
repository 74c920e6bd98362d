"""Ops whose indices the reference hands to NumPy unchecked, so that negative ones wrap and slices clip."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op


def _checked(op_type: str, position: int, noun: str, is_bad: Callable[..., Any]) -> type[OpRun]:
    """`is_bad` takes the indices at `position`, the first input, and the attributes."""
    unchecked = load_op("", op_type)

    def run(self: OpRun, *inputs: Any, **attributes: Any) -> Any:
        indices = inputs[position] if position < len(inputs) else None
        if indices is not None and np.any(is_bad(indices, inputs[0], attributes)):
            raise ValueError(f"{noun} is out of range")
        return unchecked._run(self, *inputs, **attributes)

    return type(op_type, (unchecked,), {"_run": run})


CHECKED_OPS = [
    *(
        _checked(name, 1, "a label", lambda i, _, given: (i < 0) & (i != given.get("ignore_index")))
        for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    ),
    _checked(
        "ReverseSequence", 1, "a length", lambda i, x, given: (i < 0) | (i > x.shape[given["time_axis"]])
    ),
    _checked("RoiAlign", 2, "a batch index", lambda i, *_: i < 0),
    _checked("RotaryEmbedding", 3, "a position", lambda i, *_: i < 0),
    _checked("TensorScatter", 2, "a write index", lambda i, _, given: (i < 0) & (given["mode"] == "linear")),
]
