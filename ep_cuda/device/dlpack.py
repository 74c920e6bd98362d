"""Borrows and lends arrays through DLPack. The structs are those of dlpack.h, version 1.

NumPy and CuPy refuse most types of ml_dtypes, and CuPy calls float8_e5m2 an IEEE float of 8 bits. So those
types pass through them as unsigned integers.
"""

import ctypes
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ep_cuda.core.dtypes import BFLOAT16, BOOL, FLOATS, INTEGERS, NARROW, DType
from ep_cuda.core.errors import InputError
from ep_cuda.core.tensor import dense_strides

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
HOST_DEVICES = (CPU, 3)  # the second is pinned memory
LEGACY_DEFAULT_STREAM = 1
PER_THREAD_STREAM = 2  # another stream in each thread
# Its spellings. The protocol forbids 0, but PyTorch has used it.
DEFAULT_STREAMS = frozenset({None, 0, LEGACY_DEFAULT_STREAM})
_READ_ONLY = 1
_FLOAT8_CODES = {10: "e4m3fn", 11: "e4m3fnuz", 12: "e5m2", 13: "e5m2fnuz", 14: "e8m0fnu"}
_DTYPES: dict[tuple[int, int], DType] = {
    **{("iuf".index(dtype.kind), 8 * dtype.itemsize): dtype for dtype in (INTEGERS | FLOATS) - {BFLOAT16}},
    **{(code, 8): np.dtype(f"float8_{form}") for code, form in _FLOAT8_CODES.items()},
    (4, 16): BFLOAT16,
    (6, 8): BOOL,
}
_EXTENSION_CODES = {dtype: code for (code, _), dtype in _DTYPES.items() if code == 4 or code in _FLOAT8_CODES}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ImportedArray(NamedTuple):
    # It is left unconsumed, so it keeps the memory alive and releases it when it is collected.
    capsule: object
    address: int  # of the first element
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_read_only: bool


class Capsule:
    """A bare capsule as a producer. Whoever made it has chosen the stream."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        tensor, _ = contents(self._capsule)
        return tensor.device_type, tensor.device_id

    def __dlpack__(self, **options: Any) -> object:
        return self._capsule


def stream_handle(stream: Any) -> int:
    """From CUDA's stream protocol, a stream of PyTorch or CuPy, or the bare number."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, Integral) or isinstance(handle, bool) or not 0 <= int(handle) < 2**63:
        raise InputError(
            f"stream must be a CUDA stream of PyTorch or CuPy, or its handle, not {stream!r:.80}."
        )
    return int(handle) or LEGACY_DEFAULT_STREAM


def borrow(array: Any, stream: int | None) -> ImportedArray:
    """The producer makes `stream` wait for its own work on the array. Raises BufferError if it cannot."""
    try:
        return _borrow(array, stream)
    except BufferError:
        dtype = getattr(array, "dtype", None)
        if not (isinstance(dtype, np.dtype) and dtype in _EXTENSION_CODES and hasattr(array, "view")):
            raise
    return _borrow(array.view(_unsigned(dtype)), stream)._replace(dtype=dtype)


def lend(dtype: DType, export: Callable[[DType], object]) -> object:
    """A capsule of `dtype`. `export` makes one of the same bytes, in the type that it is given."""
    if dtype in NARROW and dtype not in _EXTENSION_CODES:
        raise BufferError(f"DLPack packs {dtype}, but here each element has a byte. Use numpy(), or a Cast.")
    if dtype not in _EXTENSION_CODES:
        return export(dtype)
    capsule = export(_unsigned(dtype))
    contents(capsule)[0].code = _EXTENSION_CODES[dtype]
    return capsule


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _borrow(array: Any, stream: int | None) -> ImportedArray:
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # as the protocol prescribes for producers from before version 1
        capsule = array.__dlpack__(stream=stream)
    tensor, flags = contents(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise BufferError(f"its DLPack type, code {tensor.code} with {tensor.bits} bits, is not supported")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    # CuPy 14.0 divides a negative stride by the item's size as if it were unsigned.
    strides = tuple(ctypes.c_int64(stride * dtype.itemsize).value // dtype.itemsize for stride in strides)
    address = (tensor.data or 0) + tensor.byte_offset
    return ImportedArray(capsule, address, dtype, shape, strides, bool(flags & _READ_ONLY))


def contents(capsule: object) -> tuple[DLTensor, int]:
    """The tensor and its flags."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return DLTensor.from_address(_pointer_in(capsule, name)), 0
    managed = _Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise BufferError(f"it speaks version {managed.major} of DLPack")
    return managed.tensor, managed.flags
