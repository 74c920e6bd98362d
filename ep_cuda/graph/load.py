"""From a path, bytes or a ModelProto to a Model."""

import copy
import os
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ep_cuda.core.dtypes import Array, ValueType
from ep_cuda.core.errors import Error, InputError, ModelError, printable
from ep_cuda.graph.model import Model, Node, Port, declared_type
from ep_cuda.graph.validate import check_definitions, check_opsets, schema_of

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"

_GRAPH_ATTRIBUTES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def load_model(source: ModelSource) -> Model:
    origin = f"'{os.fspath(source)}'" if isinstance(source, str | os.PathLike) else "the model"
    try:
        directory = os.path.dirname(source) if isinstance(source, str | os.PathLike) else ""
        return _convert(_read(source), directory)
    except Error:
        raise
    except OSError as error:
        raise ModelError(printable(f"Cannot read {origin}: {error}. Check the path.")) from error
    # protobuf and onnx-ir report a damaged model with many kinds of exception.
    except Exception as error:
        cause = error
        while isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        raise ModelError(
            printable(f"Cannot load {origin} as ONNX: {cause}. Download or export it again.")
        ) from error


def _read(source: ModelSource) -> onnx.ModelProto:
    if isinstance(source, str | os.PathLike):
        return onnx.load(source, format="protobuf", load_external_data=False)
    if isinstance(source, bytes | bytearray | memoryview):
        return onnx.load_model_from_string(bytes(source))
    if not isinstance(source, onnx.ModelProto):
        raise InputError(f"model must be a path, bytes or an onnx.ModelProto, not {type(source).__name__}.")
    return copy.deepcopy(source)  # onnx-ir renames tensors inside the proto that it reads


def _convert(proto: onnx.ModelProto, directory: str) -> Model:
    model = ir.serde.deserialize_model(proto)
    graph = model.graph
    ir.external_data.set_base_dir(graph, os.path.abspath(directory))
    if not graph.outputs:
        raise ValueError("it has no graph with outputs")
    for declaration in proto.graph.input:
        if not declaration.type.WhichOneof("value") and declaration.name not in graph.initializers:
            raise ValueError(f"its input '{declaration.name}' has no type")
    if model.functions:
        InlinePass()(model)
    graph.sort()
    opsets = {_domain(domain): version for domain, version in model.opset_imports.items()}
    check_opsets(opsets)

    constants = {value: _array(value.const_value) for value in graph.initializers.values()}
    nodes = []
    for position, original in enumerate(graph):
        if (original.op_type, original.domain) == ("Constant", ""):
            constants[original.outputs[0]] = _array(ir.convenience.get_const_tensor(original.outputs[0]))
        else:
            nodes.append(_node(original, position, opsets))
    converted = Model(
        tuple(nodes),
        {port.name: port for port in map(_port, graph.inputs, proto.graph.input)},
        {port.name: port for port in map(_port, graph.outputs, proto.graph.output)},
        tuple(graph.outputs),
        constants,
        opsets,
    )
    check_definitions(converted)
    return converted


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _array(tensor: ir.TensorProtocol | None) -> Array:
    if tensor is None:
        raise ValueError("a constant has no value")
    if isinstance(tensor, ir.StringTensor):
        return np.array([text.decode() for text in tensor.string_data()], object).reshape(
            tensor.shape.numpy()
        )
    return tensor.numpy()


def _port(value: ir.Value, declaration: onnx.ValueInfoProto) -> Port:
    """In onnx-ir, an output or a value_info of the same name overwrites what an input declares."""
    declared = ir.serde.deserialize_value_info_proto(declaration, None)

    def size(dimension: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dimension, int):
            return dimension if dimension >= 0 else None
        return dimension.value or None

    shape = None if declared.shape is None else tuple(map(size, declared.shape))
    return Port(declaration.name, value, declared_type(declared), shape)


def _node(original: ir.Node, position: int, opsets: dict[str, int]) -> Node:
    name, domain = original.name or f"{original.op_type}_{position}", _domain(original.domain)
    schema = schema_of(original, name, domain, opsets)
    attributes = {
        key: _attribute(ir.serde.deserialize_attribute(declared.default_value))
        for key, declared in (schema.attributes.items() if schema else ())
        if declared.default_value.type
    }
    subgraphs: list[ir.Graph] = []
    for key, attribute in original.attributes.items():
        if attribute.type in _GRAPH_ATTRIBUTES:
            subgraphs += [attribute.value] if attribute.type == ir.AttributeType.GRAPH else attribute.value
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
        original,
    )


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
