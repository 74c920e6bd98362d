"""Tensors in memory that a client names by address, and device memory that belongs to no session."""

import contextlib
import ctypes
import functools
import math
import operator
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ep_cuda.core.arrays import flattened
from ep_cuda.core.dtypes import ONNX_CODES, ONNX_DTYPES, STORABLE, Array, DType, bit_width
from ep_cuda.core.tensor import dense_strides
from ep_cuda.device import dlpack
from ep_cuda.device.arrays import ArrayLayout, DeviceArray, clear
from ep_cuda.device.interface import Device
from ep_cuda.device.pending import wait_for_contents, wait_to_overwrite
from ep_cuda.executor.io.device_feeds import adopt, array_of
from ep_cuda.executor.runtime.array_pool import ArrayPool
from ep_cuda.executor.runtime.storage import Allocator
from ep_cuda.ort.environment import installed
from ep_cuda.ort.exceptions import bad_argument, unsupported
from ep_cuda.session import open_device

Tensor = Array | DeviceArray  # dense, once it shares no memory with a KV cache


class Gpu:
    """A device, with a stream for copies. Each method returns when its work is done."""

    def __init__(self, device: Device, number: int) -> None:
        self.device, self.number = device, number
        self._stream, self._lock = device.create_stream(), threading.Lock()
        self._arrays = ArrayPool(Allocator(device, None))

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        nbytes = math.prod(shape) * dtype.itemsize
        with self._lock:
            storage = self._arrays.take(nbytes, self._stream)
            self._stream.synchronize()
        return DeviceArray(storage, ArrayLayout(dtype, dense_strides(shape), 0, nbytes), shape)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        array = self.empty(shape, dtype)
        with self._lock:
            clear(self._stream, address_of(array), nbytes_of(array))
        return array

    def borrow(self, array: Any) -> DeviceArray:
        with self._lock:
            borrowed = adopt("from_dlpack", array, self.device, self._stream)
            self._stream.synchronize()
        return exposed(borrowed)

    def copy(self, pairs: Sequence[tuple[DeviceArray, Tensor]]) -> None:
        """Each pair is a target and a source of as many bytes."""
        sources = [source if isinstance(source, DeviceArray) else flattened(source) for _, source in pairs]
        arrays = [array for pair in pairs for array in pair if isinstance(array, DeviceArray)]
        for array in arrays:
            array._unshare()
        for target, source in pairs:
            if isinstance(source, DeviceArray):
                wait_for_contents(source._live_storage())
            wait_to_overwrite(target._live_storage())
        with self._lock:
            try:
                self._stream.follow(
                    {stream for array in arrays for stream in array._live_storage().consumers}
                )
                for (target, _), source in zip(pairs, sources, strict=True):
                    if isinstance(source, np.ndarray):
                        self._stream.upload(address_of(target), source.view(np.uint8))
                    elif address_of(source) != address_of(target):
                        self._stream.copy(address_of(target), address_of(source), nbytes_of(target))
            finally:
                self._stream.synchronize()


def find_gpu(device_type: str, device_id: int, provider: str | None = None) -> Gpu | None:
    """None for host memory. `provider` is ep-cuda's, and by default the installed one."""
    if device_type == "cpu":
        return None
    if device_type not in ("cuda", "gpu"):
        raise unsupported(f"the device type {device_type!r}", 'Use "cuda" or "cpu".')
    if not hasattr(device_id, "__index__") or device_id < 0:
        raise bad_argument(f"device_id must be a whole number from 0, not {device_id!r}.", TypeError)
    return gpu_of(provider or installed.provider or "cuda", int(device_id))


@functools.cache
def gpu_of(provider: str, device_id: int) -> Gpu:
    device = open_device(provider, device_id)
    if device is None:
        raise bad_argument('The provider "cpu" has no device memory. Use the device type "cpu".')
    return Gpu(device, device_id)


def exposed(array: DeviceArray) -> DeviceArray:
    """Other libraries can reach it, so whatever touches it from now on waits for the default stream."""
    array._lend_to(dlpack.LEGACY_DEFAULT_STREAM)
    return array


def address_of(tensor: Tensor) -> int:
    if isinstance(tensor, DeviceArray):
        return tensor._address
    return tensor.ctypes.data


def nbytes_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def is_read_only(tensor: Tensor) -> bool:
    return (
        tensor._live_storage().is_read_only if isinstance(tensor, DeviceArray) else not tensor.flags.writeable
    )


def tensor_at(
    gpu: Gpu | None, address: int, shape: tuple[int, ...], dtype: DType, owner: Any = None
) -> Tensor:
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype) if gpu is None else gpu.empty(shape, dtype)
    if not hasattr(address, "__index__") or address <= 0 or address % dtype.itemsize:
        raise bad_argument(f"{address!r} is not the address of a tensor of {dtype} and shape {list(shape)}.")
    if gpu:
        borrowed = dlpack.ImportedArray(owner, int(address), dtype, shape, dense_strides(shape), False)
        return exposed(array_of(borrowed, gpu.device))
    memory: Any = (ctypes.c_uint8 * nbytes).from_address(int(address))
    memory.owner = owner
    return np.ndarray(shape, dtype, memory)


def dtype_of(element_type: Any) -> DType:
    """From a NumPy type or an ONNX code."""
    try:
        is_code = isinstance(element_type, int | np.integer)
        dtype = ONNX_DTYPES[int(element_type) if is_code else ONNX_CODES[np.dtype(element_type)]]
    except (KeyError, TypeError):
        dtype = None
    if dtype is None or element_type is None or dtype not in STORABLE:
        raise bad_argument(f"{element_type!r} is not the NumPy type or the ONNX code of a numeric tensor.")
    if bit_width(dtype) < 8:
        raise unsupported(f"packed buffers of {dtype}", "Feed an array of ml_dtypes to run().")
    return dtype


def shape_of(shape: Any) -> tuple[int, ...]:
    with contextlib.suppress(TypeError):
        if min(sizes := tuple(map(operator.index, shape)), default=0) >= 0:
            return sizes
    raise bad_argument(f"A shape must be a list of whole numbers from 0, not {shape!r}.")
