"""Reads a model from a path, bytes or a ModelProto, and sets its weights apart."""

import contextlib
import copy
import math
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from ep_cuda.core.dtypes import Array
from ep_cuda.core.errors import InputError, ModelError, printable
from ep_cuda.graph.ir.source import Source
from ep_cuda.graph.load.embedded import Contents, FileContents, MemoryContents, gathered, parse_around_weights
from ep_cuda.graph.load.external import LFS_POINTER, LFS_REMEDY, open_files
from ep_cuda.graph.load.normalise import drop_idle_initializers

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"
_FEWEST_WEIGHT_ELEMENTS = 4096
_MOST_PROTOBUF_BYTES = 2**31 - 1
_HEAD_BYTES = 64
_EMBEDDED = "embedded"  # the location of the weights that were inside the file


def describe_origin(model: "ModelSource | Source") -> str:
    return f"'{os.fspath(model)}'" if isinstance(model, str | os.PathLike) else "the model"


def read_source(model: "ModelSource | Source") -> Source:
    if isinstance(model, Source):
        return model
    blobs: dict[str, Array] = {}
    placed: list[tuple[onnx.TensorProto, int]] = []
    if isinstance(model, onnx.ModelProto):
        proto = copy.deepcopy(model)  # reading changes it
    else:
        with _opened(model) as contents:
            proto, placed = _parse(contents, blobs)
    drop_idle_initializers(proto)  # while they can still be compared
    tensors = list(_tensors(proto))
    locations = {_entries(tensor).get("location", "") for tensor, _ in tensors if _is_external(tensor)}
    files, mapped = open_files(locations, os.fspath(model) if isinstance(model, str | os.PathLike) else None)
    numbers = {location: number for number, location in enumerate(sorted(locations))}
    for number, (tensor, may_be_apart) in enumerate(tensors):
        is_large = may_be_apart and math.prod(tensor.dims) >= _FEWEST_WEIGHT_ELEMENTS
        if _is_external(tensor):
            location = _entries(tensor).get("location", "")
            key, blob = f"file {numbers[location]}", files[location]
            start, end = _span(tensor, blob.size)
        elif is_large and tensor.HasField("raw_data"):
            key, blob, start = f"tensor {number}", np.frombuffer(tensor.raw_data, np.uint8), 0
            if (end := _nbytes(tensor)) != blob.size:
                raise ValueError(f"its tensor '{tensor.name}' has {blob.size:,} bytes instead of {end:,}")
        else:
            continue
        for field in ("external_data", "data_location", "raw_data"):
            tensor.ClearField(field)
        if is_large:
            blobs[key] = blob
            _place(tensor, key, start)
        else:
            tensor.raw_data = blob[start:end].tobytes()
    for tensor, start in placed:
        _place(tensor, _EMBEDDED, start)
    source = Source(proto.SerializeToString(), blobs, mapped)
    return source.read_from_files() if _is_stored_file(model) else source


def _is_stored_file(model: object) -> bool:
    """A pipe or a memfd has a path too, and is how a decrypted model is kept off the disk."""
    if isinstance(model, str | os.PathLike):
        with contextlib.suppress(OSError):
            status = os.stat(model)
            return stat.S_ISREG(status.st_mode) and status.st_nlink > 0
    return False


def _place(tensor: onnx.TensorProto, key: str, start: int) -> None:
    tensor.ClearField("external_data")
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value=key)
    tensor.external_data.add(key="offset", value=str(start))


def _parse(
    contents: Contents, blobs: dict[str, Array]
) -> tuple[onnx.ModelProto, list[tuple[onnx.TensorProto, int]]]:
    """With the tensors whose elements it has put in `blobs`, and their offsets."""
    proto, embedded = parse_around_weights(contents)
    names, weights = Counter(tensor.name for tensor in proto.graph.initializer), []
    for weight in embedded:
        tensor, start, end = weight
        if tensor.name and names[tensor.name] == 1 and _is_plain_weight(tensor, end - start):
            tensor.ClearField("raw_data")
            weights.append(weight)
        else:
            tensor.raw_data = contents.read(start, end)
    if not weights:
        return proto, []
    blobs[_EMBEDDED], offsets = gathered(contents, weights)
    return proto, [(weight.tensor, offset) for weight, offset in zip(weights, offsets, strict=True)]


def _is_plain_weight(tensor: onnx.TensorProto, nbytes: int) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # its type may have no width
        is_large = math.prod(tensor.dims) >= _FEWEST_WEIGHT_ELEMENTS
        return is_large and not _is_external(tensor) and _nbytes(tensor) == nbytes
    return False


@contextlib.contextmanager
def _opened(model: object) -> Iterator[Contents]:
    if isinstance(model, bytes | bytearray | memoryview):
        yield _checked("The model", MemoryContents(bytes(model)))
        return
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model must be a path, bytes or an onnx.ModelProto, not {type(model).__name__}.")
    if Path(model).is_dir():
        found = sorted(path.name for path in Path(model).glob("*.onnx"))
        raise ModelError(printable(f"'{model}' is a folder. Name one of its models: {found}."))
    with open(model, "rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_size:
            yield _checked(describe_origin(model), FileContents(file.fileno(), status.st_size))
        else:  # a pipe, say
            yield _checked(describe_origin(model), MemoryContents(file.read()))


def _checked(subject: str, contents: Contents) -> Contents:
    _refuse_other_contents(subject, contents.read(0, min(_HEAD_BYTES, contents.nbytes)), contents.nbytes)
    return contents


def _refuse_other_contents(subject: str, head: bytes, nbytes: int) -> None:
    if not head:
        complaint = "is empty. Download or export it again."
    elif head.startswith(LFS_POINTER):
        complaint = LFS_REMEDY
    elif head[4:8] == b"ORTM":
        complaint = "is in onnxruntime's own .ort format. Use the .onnx file that it was converted from."
    elif head.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        complaint = "is an archive or a PyTorch checkpoint. Unpack it, or export the model to ONNX."
    elif head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        complaint = "is a web page. Download the raw file instead."
    elif nbytes > _MOST_PROTOBUF_BYTES:
        complaint = f"has {nbytes:,} bytes, and an ONNX file ends at 2 GB. Save the model with external data."
    else:
        return
    raise ModelError(printable(f"{subject} {complaint}"))


def _tensors(model: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, bool]]:
    """Every tensor, and whether `attach` would find it."""
    graphs = [model.graph]
    attributes = [a for f in model.functions for node in f.node for a in node.attribute]
    attributes += [a for f in model.functions for a in f.attribute_proto]

    def of_sparse(sparse: Iterable[onnx.SparseTensorProto]) -> Iterator[tuple[onnx.TensorProto, bool]]:
        return ((part, False) for tensor in sparse for part in (tensor.values, tensor.indices))

    while graphs or attributes:
        while attributes:
            attribute = attributes.pop()
            graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
            if attribute.HasField("t"):
                yield attribute.t, attribute.name == "value"
            yield from ((tensor, False) for tensor in attribute.tensors)
            if attribute.HasField("sparse_tensor"):
                yield from of_sparse([attribute.sparse_tensor])
        if graphs:
            graph = graphs.pop()
            yield from ((tensor, True) for tensor in graph.initializer)
            yield from of_sparse(graph.sparse_initializer)
            attributes += [attribute for node in graph.node for attribute in node.attribute]


def _is_external(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == tensor.EXTERNAL)


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _nbytes(tensor: onnx.TensorProto) -> int:
    return -(-math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8)


def _span(tensor: onnx.TensorProto, file_bytes: int) -> tuple[int, int]:
    entries, nbytes = _entries(tensor), _nbytes(tensor)
    start = int(entries.get("offset", 0))
    if min(start, *tensor.dims, 0) < 0 or int(entries.get("length", 0)) not in (0, nbytes):
        raise ValueError(f"the place of its tensor '{tensor.name}' does not fit that tensor's shape")
    if start + nbytes > file_bytes:
        raise ValueError(
            f"its external data '{entries['location']}' is truncated: it has {file_bytes:,} bytes, "
            f"and the tensor '{tensor.name}' ends at {start + nbytes:,}"
        )
    return start, start + nbytes
