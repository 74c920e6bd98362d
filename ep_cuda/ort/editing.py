"""What SessionOptions change in a model before it is loaded, and the copy that they may ask for."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from ep_cuda.core.dtypes import ONNX_DTYPES, Array
from ep_cuda.graph.load import load_model
from ep_cuda.graph.source import ModelSource, Source
from ep_cuda.ort.exceptions import bad_argument, unsupported
from ep_cuda.ort.options import SessionOptions

_MOST_INLINE_BYTES = 2**31 - 2**24


def edited(model: ModelSource, options: SessionOptions) -> "ModelSource | Source":
    if not (options._initializers or options._sizes_by_name or options._sizes_by_denotation):
        return model
    if options._initializers and not isinstance(model, str | os.PathLike):
        # Its external data has no folder to be found in, so that must be replaced first.
        return _with_sizes(load_model(_with_initializers(model, options._initializers)).source, options)
    source = _with_sizes(load_model(model).source, options)
    proto, blobs = source.proto(), dict(source.blobs)
    for tensor in proto.graph.initializer:
        if _replace(tensor, options._initializers) and len(tensor.raw_data) >= 2**16:
            blobs[key := f"given {len(blobs)}"] = np.frombuffer(tensor.raw_data, np.uint8)
            onnx.external_data_helper.set_external_data(tensor, key)
            tensor.ClearField("raw_data")
    return replace(source, skeleton=proto.SerializeToString(), blobs=blobs)


def _with_initializers(model: ModelSource, arrays: Mapping[str, Array]) -> ModelSource:
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    except Exception:
        return model  # loading it says what is wrong
    for tensor in proto.graph.initializer:
        _replace(tensor, arrays)
    return proto


def _replace(tensor: onnx.TensorProto, arrays: Mapping[str, Array]) -> bool:
    if (array := arrays.get(tensor.name)) is None:
        return False
    dtype, shape = ONNX_DTYPES.get(tensor.data_type), tuple(tensor.dims)
    if (array.dtype, array.shape) != (dtype, shape):
        raise bad_argument(
            f"The initializer {tensor.name!r} has dtype {dtype} and shape {list(shape)}, "
            f"but the one in the SessionOptions has {array.dtype} and {list(array.shape)}."
        )
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return True


def _with_sizes(source: Source, options: SessionOptions) -> Source:
    proto = source.proto()
    for declared in proto.graph.input:
        for size in declared.type.tensor_type.shape.dim:
            given = options._sizes_by_denotation.get(size.denotation.lower())
            given = options._sizes_by_name.get(size.dim_param, given) if size.dim_param else given
            if given is None:
                continue
            if size.HasField("dim_value") and 0 <= size.dim_value != given:
                raise bad_argument(
                    f"The size {size.denotation!r} of input {declared.name!r} is fixed at {size.dim_value}, "
                    f"so it cannot be overridden with {given}."
                )
            size.dim_value = given
    return replace(source, skeleton=proto.SerializeToString())


def save(source: Source, options: SessionOptions) -> None:
    """Fused kernels have no spelling in ONNX, so the optimised model is the model as it was loaded."""
    path = Path(options.optimized_model_filepath)
    if options._entries.get("session.save_model_format", path.suffix[1:]).upper() == "ORT":
        raise unsupported("the .ort format", "Give optimized_model_filepath the suffix .onnx.")
    data = options._entries.get("session.optimized_model_external_initializers_file_name")
    if sum(blob.nbytes for blob in source.blobs.values()) > _MOST_INLINE_BYTES:
        data = data or f"{path.name}.data"
    model = ir.serde.deserialize_model(source.proto())
    source.attach(model.graph)
    try:
        ir.save(model, path, format="protobuf", external_data=data)
    except OSError as error:
        raise bad_argument(f"Cannot write optimized_model_filepath: {error}.") from error
