"""From a path, bytes or a ModelProto to a Model."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ep_cuda.core.errors import Error, ModelError, printable
from ep_cuda.graph.convert import Converter, standard_domain
from ep_cuda.graph.model import Model, Port, declared_type
from ep_cuda.graph.normalise import normalise
from ep_cuda.graph.source import ModelSource, Source, describe_origin, read_source
from ep_cuda.graph.validate import check_definitions, check_opsets
from ep_cuda.registry.declaration import MICROSOFT
from ep_cuda.registry.table import registered


def load_model(source: "ModelSource | Source") -> Model:
    origin = describe_origin(source)
    try:
        return _convert(read_source(source))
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


def _convert(source: Source) -> Model:
    proto = source.proto()
    if not proto.graph.output:
        raise ValueError("it has no graph with outputs")
    defaulted = {tensor.name for tensor in proto.graph.initializer}
    for declaration in proto.graph.input:
        if not declaration.type.WhichOneof("value") and declaration.name not in defaulted:
            raise ValueError(f"its input '{declaration.name}' has no type")
    normalise(proto)
    model = ir.serde.deserialize_model(proto)
    graph = model.graph
    for key in [key for key in model.functions if key[:2] in registered()]:
        del model.functions[key]  # a user's kernel takes the place of the model's own definition
    if model.functions:
        InlinePass()(model)
    source.attach(graph)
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
        source,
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
