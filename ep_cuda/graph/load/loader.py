"""From a path, bytes or a ModelProto to a Model."""

import contextlib
import math
import os
import threading
from collections.abc import Callable
from typing import Self

import onnx
import onnx_ir as ir

from ep_cuda.core.dtypes import ValueType
from ep_cuda.core.errors import Error, ModelError, OutOfMemoryError, printable
from ep_cuda.core.limits import DEEPEST_SUBGRAPH, HIGHEST_RANK, MOST_ELEMENTS
from ep_cuda.core.threads import started
from ep_cuda.graph.ir.model import Model, Port, declared_type
from ep_cuda.graph.ir.source import Source
from ep_cuda.graph.load.captured_weights import copy_dequantisers_inwards
from ep_cuda.graph.load.convert import Converter
from ep_cuda.graph.load.inlining import inlined
from ep_cuda.graph.load.nchwc import unblock_channels
from ep_cuda.graph.load.normalise import decode_names, normalise
from ep_cuda.graph.load.protos import LoadError
from ep_cuda.graph.load.source import ModelSource, describe_origin, read_source
from ep_cuda.graph.load.structure import check_extent, check_versions, check_wiring
from ep_cuda.graph.load.unsupported import refuse_unsupported
from ep_cuda.registry.base.declaration import MICROSOFT
from ep_cuda.registry.base.table import registered

_TOO_DEEP = f"Its subgraphs may nest at most {DEEPEST_SUBGRAPH} deep: flatten its control flow."


class Reading:
    """A model's bytes on their way. A file is read by another thread, while the caller opens the device."""

    def __init__(self, source: "ModelSource | Source | Model", on_read: Callable[[Source], None]) -> None:
        """`on_read` may start work on the bytes, which then overlaps the rest of loading."""
        self._source, self._on_read = source, on_read
        self._thread: threading.Thread | None = None
        self._read: Source | None = None
        if isinstance(source, str | os.PathLike) and os.path.isfile(source):
            self._thread = started(self._try)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._thread:
            self._thread.join()

    def _try(self) -> None:
        with contextlib.suppress(Exception):  # `result` meets it again, in the caller's thread
            self._read = self._now()

    def _now(self) -> Source:
        assert not isinstance(self._source, Model)
        self._on_read(read := read_source(self._source))
        return read

    def result(self) -> Source:
        if self._thread:
            self._thread.join()
        return self._read or self._now()


def load_model(
    source: "ModelSource | Source | Model", memory_limit: int | None = None, reading: Reading | None = None
) -> Model:
    if isinstance(source, Model):  # `run --check` opens sessions on parts of one
        return source
    origin = describe_origin(source)
    try:
        return _convert(reading.result() if reading else read_source(source), memory_limit)
    except Error:
        raise
    except LoadError as error:
        raise ModelError(f"Cannot load {printable(origin)}: {error}") from None
    except MemoryError as error:
        raise OutOfMemoryError(printable(f"The host has too little memory to load {origin}.")) from error
    except OSError as error:
        raise ModelError(printable(f"Cannot read {origin}: {error}. Check the path.")) from error
    # protobuf and onnx-ir report a damaged model with many kinds of exception.
    except Exception as error:
        cause = error
        while isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        remedy = _TOO_DEEP if "MaxDepth" in str(cause) else "Download or export it again."
        raise ModelError(printable(f"Cannot load {origin} as ONNX: {cause}. {remedy}")) from error


def _convert(source: Source, memory_limit: int | None) -> Model:
    proto = source.proto()
    if not proto.graph.output:
        raise ValueError("it has no graph with outputs")
    if not proto.opset_import:
        raise ValueError("it imports no opset")
    decode_names(proto)
    check_versions(proto)
    _settle_input_types(proto.graph)
    normalise(proto, memory_limit)
    check_extent(proto)
    check_wiring(proto)
    model = ir.serde.deserialize_model(proto)
    for key in [key for key in model.functions if key[:2] in registered()]:
        del model.functions[key]  # a user's kernel takes the place of the model's own definition
    graph = inlined(model) if model.functions else model.graph
    source.attach(graph)
    graph.sort()
    # onnxruntime's optimizer does not always import its own domain, nor do converters of trees ONNX's.
    opsets = {MICROSOFT: 1, "": onnx.defs.onnx_opset_version(), **model.opset_imports}

    refuse_unsupported(graph, opsets)
    unblock_channels(graph)
    _drop_undefined_precisions(graph)
    copy_dequantisers_inwards(graph)
    converter = Converter(opsets)
    return Model(
        converter.body(graph).nodes,
        {port.name: port for port in map(_port, graph.inputs, proto.graph.input)},
        {port.name: port for port in map(_port, graph.outputs, proto.graph.output)},
        tuple(graph.outputs),
        converter.constants,
        opsets,
        source,
    )


def _settle_input_types(graph: onnx.GraphProto) -> None:
    """Each must be one that a feed could have. An input that declares none takes that of its default."""
    defaults = {tensor.name: tensor for tensor in graph.initializer}
    for port in graph.input:
        sizes = [size.dim_value for size in port.type.tensor_type.shape.dim if size.dim_value > 0]
        if math.prod(sizes[:HIGHEST_RANK]) > MOST_ELEMENTS:
            raise LoadError(f"its input '{port.name}' is declared with more than {MOST_ELEMENTS:,} elements")
        held = port.type.optional_type.elem_type if port.type.HasField("optional_type") else port.type
        held = held.sequence_type.elem_type if held.HasField("sequence_type") else held
        if held.WhichOneof("value") in (None, "tensor_type") and ValueType.from_proto(held).dtype is None:
            if port.name not in defaults:
                raise LoadError(f"its input '{port.name}' has no type that ONNX knows")
            port.type.tensor_type.elem_type = defaults[port.name].data_type


def _drop_undefined_precisions(graph: ir.Graph) -> None:
    """Some converters write 0, which is no type, where they mean the default. onnxruntime takes it so."""
    for node in graph.all_nodes():
        for key in "stash_type", "softmax_precision":
            attribute = node.attributes.get(key)
            is_undefined = (
                attribute is not None and attribute.type == ir.AttributeType.INT and attribute.value == 0
            )
            if is_undefined and not node.domain and ("", node.op_type) not in registered():
                del node.attributes[key]


def _port(value: ir.Value, declaration: onnx.ValueInfoProto) -> Port:
    """In onnx-ir, an output or a value_info of the same name overwrites what an input declares."""
    declared = ir.serde.deserialize_value_info_proto(declaration, None)

    def size(dimension: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dimension, int):
            return dimension if dimension >= 0 else None
        return dimension.value or None

    shape = None if declared.shape is None else tuple(map(size, declared.shape))
    return Port(declaration.name, value, declared_type(declared), shape)
