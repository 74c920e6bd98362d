"""Rewrites what onnx-ir cannot read, or inline, into an equal form that it can."""

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from ep_cuda.graph.validate import find_schema


def normalise(model: onnx.ModelProto) -> None:
    for graph in _graphs(model.graph):
        for declaration in (*graph.input, *graph.output, *graph.value_info):
            if _holds_a_map(declaration.type):
                declaration.ClearField("type")
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        for node in graph.node:
            if node.op_type == "Constant" and [a.name for a in node.attribute] == ["sparse_value"]:
                value = _dense(node.attribute[0].sparse_tensor)
                node.attribute[0].CopyFrom(onnx.helper.make_attribute("value", value))
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    for function in model.functions:
        for opset in function.opset_import:
            # A function may import another version, as long as its ops mean the same in both.
            ours = opsets.setdefault(opset.domain, opset.version)
            if all(
                _since(node, opset.version) == _since(node, ours)
                for node in function.node
                if node.domain == opset.domain and node.op_type != "Constant"
            ):
                opset.version = ours


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _graphs(attribute.g)


def _holds_a_map(proto: onnx.TypeProto) -> bool:
    return any(part.HasField("map_type") for part in (proto, proto.sequence_type.elem_type))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    shape = tuple(sparse.dims)
    flat = np.zeros(math.prod(shape), values.dtype)
    flat[np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices] = values
    return numpy_helper.from_array(flat.reshape(shape), sparse.values.name)


def _since(node: onnx.NodeProto, opset: int) -> int | None:
    schema = find_schema(node.op_type, opset, node.domain)
    return schema.since_version if schema else None
