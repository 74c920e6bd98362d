"""From onnx-ir's graphs to the executor's nodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ep_cuda.core.dtypes import Array, ValueType
from ep_cuda.graph.model import Body, Node, declared_type
from ep_cuda.graph.validate import schema_of


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


class Converter:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self.constants: dict[ir.Value, Array] = {}  # of all graphs converted, subgraphs included

    def body(self, graph: ir.Graph) -> Body:
        self.constants |= {value: _array(value.const_value) for value in graph.initializers.values()}
        nodes = []
        for position, original in enumerate(graph):
            if (original.op_type, standard_domain(original.domain)) == ("Constant", ""):
                self.constants[original.outputs[0]] = _array(
                    ir.convenience.get_const_tensor(original.outputs[0])
                )
            else:
                nodes.append(self._node(original, position))
        # Before IR version 4, a graph lists its initializers among its inputs.
        inputs = tuple(value for value in graph.inputs if value not in self.constants)
        return Body(tuple(nodes), inputs, tuple(graph.outputs))

    def _node(self, original: ir.Node, position: int) -> Node:
        name, domain = original.name or f"{original.op_type}_{position}", standard_domain(original.domain)
        schema = schema_of(original, name, domain, self._opsets)
        attributes = {
            key: _attribute(ir.serde.deserialize_attribute(declared.default_value))
            for key, declared in (schema.attributes.items() if schema else ())
            if declared.default_value.type
        }
        subgraphs: list[ir.Graph] = []
        bodies = {}
        for key, attribute in original.attributes.items():
            if attribute.type == ir.AttributeType.GRAPH:
                subgraphs.append(attribute.value)
                bodies[key] = self.body(attribute.value)
            elif attribute.type == ir.AttributeType.GRAPHS:
                subgraphs += attribute.value
            else:
                attributes[key] = _attribute(attribute)
        return Node(
            name,
            domain,
            original.op_type,
            schema,
            attributes,
            tuple(original.inputs),
            _captured(subgraphs),
            tuple(original.outputs),
            bodies,
            original,
        )


def _array(tensor: ir.TensorProtocol | None) -> Array:
    if tensor is None:
        raise ValueError("a constant has no value")
    if isinstance(tensor, ir.StringTensor):
        return np.array([text.decode() for text in tensor.string_data()], object).reshape(
            tensor.shape.numpy()
        )
    return tensor.numpy()


def _attribute(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return _array(attribute.value)
    if attribute.type == ir.AttributeType.TYPE_PROTO:
        return declared_type(ir.Value(type=attribute.value.type)) if attribute.value.type else ValueType(None)
    return attribute.value


def _captured(subgraphs: list[ir.Graph]) -> tuple[ir.Value, ...]:
    defined: set[ir.Value] = set()
    used: list[ir.Value | None] = []
    for subgraph in subgraphs:
        for graph in (subgraph, *subgraph.subgraphs()):
            defined.update(graph.inputs, graph.initializers.values())
            used.extend(graph.outputs)
            for node in graph:
                defined.update(node.outputs)
                used.extend(node.inputs)
    return tuple(value for value in dict.fromkeys(used) if value is not None and value not in defined)
