"""Resize for the CPU provider, from the same tables as the kernels."""

from typing import Any

import numpy as np
import onnx
from onnx.reference.op_run import OpRun

from ep_cuda.core.dtypes import FLOAT64, Array
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.call import Call
from ep_cuda.registry.resize_filters import (
    Filter,
    extrapolated_axes,
    extrapolation_value,
    interpolation_filter,
    nearest_indices,
    rounded,
)
from ep_cuda.registry.resize_geometry import changed_axes, mode, resized_shape


class Resize(OpRun):
    """The reference lacks opset 10, misses exact ties, and copies int64 through doubles."""

    def _run(self, x: Array, *inputs: Array | None, **attributes: Any) -> tuple[Array]:
        schema = onnx.defs.get_schema("Resize", self.run_params["opsets"][""])
        # The defaults come from the newest schema, whatever the model's opset.
        known = {name: value for name, value in attributes.items() if name in schema.attributes}
        tensors = [
            None if array is None else Tensor.constant("", np.asarray(array)) for array in (x, *inputs)
        ]
        call = Call("Resize", schema.since_version, known, tensors, ["y"])
        (shape,) = resized_shape(call)
        if 0 in shape:
            return (np.empty(shape, x.dtype),)
        y, axes = x, changed_axes(call)
        if mode(call) == "nearest":
            for axis in axes:
                y = y.take(nearest_indices(call, axis), axis.index)
        elif axes:
            for axis in axes:
                y = _filtered(y.astype(FLOAT64, copy=False), interpolation_filter(call, axis))
            y = rounded(y, x.dtype)
        for axis in extrapolated_axes(call, axes):
            lines, inside = np.moveaxis(y, axis.index, 0), axis.inside()
            lines[: inside.start] = lines[inside.stop :] = extrapolation_value(call)
        return (np.array(y, order="C"),)


def _filtered(x: Array, filter: Filter) -> Array:
    lines = np.moveaxis(x, filter.axis.index, -1)
    total = np.zeros((*lines.shape[:-1], filter.axis.length))
    for tap, weights in enumerate(filter.weights):
        total += np.where(weights == 0, 0, lines[..., filter.first + tap]) * weights
    return np.moveaxis(total, -1, filter.axis.index)
