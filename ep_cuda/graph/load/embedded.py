"""Reads the large weights that lie inside a model's file straight into one array.

Protobuf would copy each three times, and has no way to skip a field. So the few fields on the way to them are
walked here, and it gets the rest. They are read and not mapped, so the file may change under a session.
"""

import itertools
import mmap
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import onnx

from ep_cuda.core.dtypes import Array
from ep_cuda.core.threads import in_threads

# From a model to the elements of its main graph's initializers.
_PATH = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_LONGEST_VARINT = 10
_FEWEST_BYTES = 16 << 10
# A tensor with more has one for each element, and protobuf walks those over 100 times as fast.
_MOST_TENSOR_FIELDS = 256
_ALIGNMENT = 64
_READ_AT_ONCE = 8 << 20


class Contents(Protocol):
    nbytes: int

    def read(self, start: int, end: int) -> bytes: ...

    def fill(self, target: Array, start: int) -> None: ...


class FileContents:
    def __init__(self, descriptor: int, nbytes: int) -> None:
        self._descriptor, self.nbytes = descriptor, nbytes

    def read(self, start: int, end: int) -> bytes:
        data = np.empty(end - start, np.uint8)
        self.fill(data, start)
        return data.tobytes()

    def fill(self, target: Array, start: int) -> None:
        while target.size:
            if not (count := os.preadv(self._descriptor, [target.data], start)):
                raise ValueError("it was cut short while it was being read")
            target, start = target[count:], start + count


class MemoryContents:
    def __init__(self, data: bytes) -> None:
        self._data, self.nbytes = data, len(data)

    def read(self, start: int, end: int) -> bytes:
        return self._data[start:end]

    def fill(self, target: Array, start: int) -> None:
        target[:] = np.frombuffer(self._data, np.uint8, target.size, start)


class Embedded(NamedTuple):
    """An initializer without its raw_data, and where that lies."""

    tensor: onnx.TensorProto
    start: int
    end: int


class _Field(NamedTuple):
    number: int  # 0 unless it is delimited
    start: int
    payload: int
    end: int


class _Irregular(Exception):
    """Protobuf is left to read it, or to say what is wrong."""


def parse_around_weights(contents: Contents) -> tuple[onnx.ModelProto, list[Embedded]]:
    spans: list[_Field | None] = []  # for each initializer
    try:
        rest = _stripped(contents, 0, contents.nbytes, _PATH, spans)
    except _Irregular:
        return onnx.load_model_from_string(contents.read(0, contents.nbytes)), []
    proto = onnx.load_model_from_string(rest)
    pairs = zip(proto.graph.initializer, spans, strict=True)
    return proto, [Embedded(tensor, span.payload, span.end) for tensor, span in pairs if span]


def gathered(contents: Contents, weights: Sequence[Embedded]) -> tuple[Array, list[int]]:
    """Their bytes, each aligned and with zeros between, and where each starts."""
    sizes = [weight.end - weight.start for weight in weights]
    *offsets, total = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    try:
        # NumPy would ask for huge pages, which take five times as long to fault in on some virtual machines.
        blob = np.frombuffer(mmap.mmap(-1, total, mmap.MAP_PRIVATE), np.uint8)
    except OSError as error:
        raise MemoryError from error
    reads = [
        (blob[offset + at : offset + min(at + _READ_AT_ONCE, size)], weight.start + at)
        for weight, offset, size in zip(weights, offsets, sizes, strict=True)
        for at in range(0, size, _READ_AT_ONCE)
    ]
    in_threads(lambda read: contents.fill(*read), reads)
    blob.flags.writeable = False
    return blob, offsets


def _stripped(
    contents: Contents, start: int, end: int, path: Sequence[int], spans: list[_Field | None]
) -> bytes:
    """The message without the large fields at the end of `path`."""
    parts, kept_from = list[bytes](), start
    for count, field in enumerate(_fields(contents, start, end)):
        if len(path) == 1 and count == _MOST_TENSOR_FIELDS:
            spans[-1] = None
            return contents.read(start, end)
        if field.number != path[0]:
            continue
        is_large = field.end - field.payload >= _FEWEST_BYTES
        if len(path) == 2:
            spans.append(None)
            if not is_large:
                continue
        if len(path) == 1:
            if spans[-1]:
                raise _Irregular  # the later would hold
            if not is_large:
                continue
            spans[-1], inner = field, b""
        else:
            inner = _stripped(contents, field.payload, field.end, path[1:], spans)
        parts += contents.read(kept_from, field.start), _varint(path[0] << 3 | _DELIMITED)
        parts += _varint(len(inner)), inner
        kept_from = field.end
    return b"".join([*parts, contents.read(kept_from, end)])


def _fields(contents: Contents, start: int, end: int) -> Iterator[_Field]:
    window, base = b"", start
    while start < end:
        if start + 2 * _LONGEST_VARINT > base + len(window):
            window, base = contents.read(start, min(start + 4096, end)), start
        tag, at = _read_varint(window, start - base)
        kind = tag & 7
        if kind in (_VARINT, _DELIMITED):
            number, at = _read_varint(window, at)
            size = number if kind == _DELIMITED else 0
        elif kind in (_FIXED64, _FIXED32):
            size = 8 if kind == _FIXED64 else 4
        else:
            raise _Irregular
        field = _Field(tag >> 3 if kind == _DELIMITED else 0, start, base + at, base + at + size)
        if field.end > end:
            raise _Irregular
        yield field
        start = field.end


def _read_varint(window: bytes, start: int) -> tuple[int, int]:
    """With the position after it."""
    number = 0
    for count, byte in enumerate(window[start : start + _LONGEST_VARINT]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, start + count + 1
    raise _Irregular


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
