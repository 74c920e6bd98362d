"""From a path, bytes or a ModelProto to a Model."""

import copy
import math
import os
from typing import TypeAlias

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ep_cuda.core.errors import Error, InputError, ModelError, printable
from ep_cuda.graph.convert import Converter, standard_domain
from ep_cuda.graph.model import Model, Port, declared_type
from ep_cuda.graph.normalise import normalise
from ep_cuda.graph.validate import check_definitions, check_opsets
from ep_cuda.registry.declaration import MICROSOFT

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"
_FEWEST_WEIGHT_ELEMENTS = 4096


def load_model(source: ModelSource) -> Model:
    origin = f"'{os.fspath(source)}'" if isinstance(source, str | os.PathLike) else "the model"
    try:
        directory = os.path.dirname(source) if isinstance(source, str | os.PathLike) else ""
        return _convert(*_without_weights(_read(source)), directory)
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
    return copy.deepcopy(source)  # loading changes it


def _without_weights(proto: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """The nodes keep parts of the message, and any part keeps all of its memory, even what was cleared."""
    weights: dict[str, ir.TensorProtocol] = {}
    for tensor in proto.graph.initializer:
        is_large = math.prod(tensor.dims) >= _FEWEST_WEIGHT_ELEMENTS
        if is_large and tensor.HasField("raw_data") and tensor.data_location != tensor.EXTERNAL:
            weights[tensor.name] = ir.Tensor(ir.serde.TensorProtoTensor(tensor).numpy())
            tensor.ClearField("raw_data")
    return copy.deepcopy(proto) if weights else proto, weights


def _convert(proto: onnx.ModelProto, weights: dict[str, ir.TensorProtocol], directory: str) -> Model:
    if not proto.graph.output:
        raise ValueError("it has no graph with outputs")
    defaulted = {tensor.name for tensor in proto.graph.initializer}
    for declaration in proto.graph.input:
        if not declaration.type.WhichOneof("value") and declaration.name not in defaulted:
            raise ValueError(f"its input '{declaration.name}' has no type")
    normalise(proto)
    model = ir.serde.deserialize_model(proto)
    graph = model.graph
    for name in weights.keys() & graph.initializers.keys():
        graph.initializers[name].const_value = weights[name]
    if model.functions:
        InlinePass()(model)
    ir.external_data.set_base_dir(graph, os.path.abspath(directory))
    graph.sort()
    opsets = {standard_domain(domain): version for domain, version in model.opset_imports.items()}
    opsets.setdefault(MICROSOFT, 1)  # onnxruntime's optimizer does not always import it
    check_opsets(opsets)

    converter = Converter(opsets)
    converted = Model(
        converter.body(graph).nodes,
        {port.name: port for port in map(_port, graph.inputs, proto.graph.input)},
        {port.name: port for port in map(_port, graph.outputs, proto.graph.output)},
        tuple(graph.outputs),
        converter.constants,
        opsets,
    )
    check_definitions(converted)
    return converted


def _port(value: ir.Value, declaration: onnx.ValueInfoProto) -> Port:
    """In onnx-ir, an output or a value_info of the same name overwrites what an input declares."""
    declared = ir.serde.deserialize_value_info_proto(declaration, None)

    def size(dimension: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dimension, int):
            return dimension if dimension >= 0 else None
        return dimension.value or None

    shape = None if declared.shape is None else tuple(map(size, declared.shape))
    return Port(declaration.name, value, declared_type(declared), shape)
