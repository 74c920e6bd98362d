"""Puts a graph behind counts: a Compress cuts each axis of a feed that may change out of a longer one."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper

_SPARE = 3
_JUNK = 77  # no value of a graph, and no index, is so large


def behind_counts(case):
    """Its calls then have feeds of one shape, and differ in their counts."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, calls, cuts, masks = model.graph, [dict(call.feeds) for call in case.calls], [], {}
    names = {}
    for declared in graph.input:
        name, dims = declared.name, declared.type.tensor_type.shape.dim
        axes = [axis for axis, dim in enumerate(dims) if not dim.HasField("dim_value")]
        if not axes:
            continue
        source = declared.name = names[name] = f"{name}_longer"
        arrays = [feeds.pop(name) for feeds in calls]
        for axis in axes:
            counts = tuple(array.shape[axis] for array in arrays)
            length = dims[axis].dim_value = max(counts) + _SPARE
            mask = masks.setdefault(counts, f"mask_{len(masks)}")
            target = name if axis == axes[-1] else f"{name}_cut_{axis}"
            cuts.append(helper.make_node("Compress", [source, mask], [target], target, axis=axis))
            source, arrays = target, [_lengthened(array, axis, length) for array in arrays]
        for feeds, array in zip(calls, arrays, strict=True):
            feeds[names[name]] = array
    for counts, mask in masks.items():
        graph.input.append(helper.make_tensor_value_info(mask, TensorProto.BOOL, [max(counts) + _SPARE]))
        for feeds, count in zip(calls, counts, strict=True):
            feeds[mask] = _mask(count, max(counts) + _SPARE)
    nodes = [*cuts, *graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes)

    def renamed(old):
        return tuple(names.get(name, name) for name in old)

    new_calls = [
        replace(call, feeds=feeds, device_feeds=renamed(call.device_feeds), donate=renamed(call.donate))
        for call, feeds in zip(case.calls, calls, strict=True)
    ]
    return replace(case, model=model, calls=new_calls, as_if_counts_vary=True)


def _mask(count, length):
    return (np.arange(length) > 0) & (np.arange(length) <= count)


def _lengthened(array, axis, length):
    widths = [(0, 0)] * array.ndim
    widths[axis] = 1, length - 1 - array.shape[axis]
    return np.pad(array, widths, constant_values=_JUNK)
