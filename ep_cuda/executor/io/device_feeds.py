"""Feeds that are already on the device: adopting them, and the rules of donation."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ep_cuda.core.dtypes import FLOAT32, ValueType
from ep_cuda.core.errors import InputError, printable
from ep_cuda.core.tensor import Buffer, Tensor, dense_strides
from ep_cuda.device import dlpack
from ep_cuda.device.arrays import ArrayLayout, ArrayStorage, DeviceArray, arrays_in
from ep_cuda.device.interface import Device, Memory, Stream
from ep_cuda.graph.ir.model import Port

# The widest access of a kernel. An array's distance from such a boundary is its offset.
_ALIGNMENT = 16


def is_on_a_device(fed: Any) -> bool:
    if type(fed) is DeviceArray:
        return True
    return hasattr(fed, "__dlpack_device__") and fed.__dlpack_device__()[0] not in dlpack.HOST_DEVICES


def ready_storage(fed: DeviceArray, declared: ValueType, device: Device) -> ArrayStorage | None:
    """Its memory, if the feed needs no conversion. A decoder brings dozens of these to each run."""
    storage = fed._storage
    dtype = FLOAT32 if storage and storage.widened else fed._layout.dtype
    fits = storage and storage.device is device and dtype is declared.dtype
    return storage if fits and not declared.sequence else None


def adopt(name: str, fed: Any, device: Device | None, stream: Stream | None) -> DeviceArray:
    """The feed as an array that `stream` may use from now on. Nothing is copied."""
    if type(fed) is DeviceArray:
        storage = fed._storage
        if storage is None:
            raise InputError(f"Input {name!r} was donated to an earlier run. Feed that run's output instead.")
        if device and storage.device.memory_space is not device.memory_space:
            raise _elsewhere(name, f"on another device ({storage.device.name})")
        if storage.consumers and stream:
            stream.follow(storage.consumers)
        return storage.widened(fed) if storage.widened and stream else fed
    return _borrowed(name, fed, device, stream.borrow if stream else None)


def _borrowed(
    name: str, fed: Any, device: Device | None, borrow: Callable[[Any], dlpack.ImportedArray] | None
) -> DeviceArray:
    kind, number = fed.__dlpack_device__()
    is_cuda = kind in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    if device is None or borrow is None or not is_cuda or (dlpack.CUDA, number) != device.dlpack_device:
        raise _elsewhere(name, f"on GPU {number}" if is_cuda else f"on a device of DLPack type {int(kind)}")
    try:
        borrowed = borrow(fed)
    except (BufferError, RuntimeError, ValueError, TypeError) as error:
        raise InputError(f"Input {name!r} cannot be read through DLPack: {printable(str(error))}") from error
    if borrowed.address % (dtype := borrowed.dtype).itemsize:
        raise InputError(f"Input {name!r} starts at an address that does not suit {dtype}. Copy it first.")
    return array_of(borrowed, device)


def borrowed_for_any_thread(feeds: Mapping[str, Any], device: Device | None) -> dict[str, Any]:
    """A library's current stream is its thread's own, so its arrays are taken now, for the default one."""

    def borrowed(name: str, fed: Any) -> Any:
        if isinstance(fed, list | tuple) and fed and is_on_a_device(fed[0]):
            return [borrowed(name, item) for item in fed]
        if type(fed) is DeviceArray or device is None or not is_on_a_device(fed):
            return fed
        try:
            array = _borrowed(name, fed, device, device.borrow)
        except InputError:
            return fed  # the run reports it
        (storage := array._live_storage()).consumers.add(dlpack.LEGACY_DEFAULT_STREAM)
        storage.origin = fed
        return array

    return {name: borrowed(name, fed) for name, fed in feeds.items()}


def array_of(borrowed: dlpack.ImportedArray, device: Device) -> DeviceArray:
    dtype, shape = borrowed.dtype, borrowed.shape
    strides = dense_strides(shape)
    view = Tensor(Buffer("", 0), dtype, shape, borrowed.strides)
    first, nbytes = view.extent
    base = (borrowed.address + first) // _ALIGNMENT * _ALIGNMENT
    before = borrowed.address - base
    layout = ArrayLayout(
        dtype, strides if view.is_dense else view.strides, before // dtype.itemsize, before + first + nbytes
    )
    return DeviceArray(ArrayStorage(device, base, borrowed.capsule, borrowed.is_read_only), layout, shape)


def _elsewhere(name: str, place: str) -> InputError:
    return InputError(
        f"Input {name!r} is {place}, which this session does not use. Move it, or feed a NumPy array."
    )


def check_donations(ports: Sequence[Port], values: Sequence[Any], donated: frozenset[str]) -> None:
    """What may be overwritten must be writeable, must not be fed twice, and must be no other array's."""
    arrays = arrays_in(values)
    owners = {
        storage.owner
        for array in arrays
        if (storage := array._storage) and type(storage.owner) is Memory and storage.shared_rows is None
    }
    if len(owners) == len(arrays):
        return  # each has an allocation of ours to itself
    spans = []
    for port, value in zip(ports, values, strict=True):
        is_donated = port.name in donated
        for array in arrays_in([value]):
            if is_donated:
                array._unshare()
            storage, layout = array._storage, array._layout
            assert storage is not None
            if is_donated and storage.is_read_only:
                raise InputError(f"Input {port.name!r} is read-only, so it cannot be donated.")
            first, nbytes = Tensor(
                Buffer("", 0), layout.dtype, array.shape, layout.strides, layout.offset
            ).extent
            if nbytes:
                spans.append(
                    (storage.address + first, storage.address + first + nbytes, is_donated, port.name)
                )
    spans.sort()
    if all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans)):
        return
    for (_, end, is_donated, name), (start, _, is_too, other) in itertools.combinations(spans, 2):
        if start < end and (is_donated or is_too):
            raise InputError(f"Inputs {name!r} and {other!r} share memory, so neither can be donated.")


def invalidate(arrays: Iterable[DeviceArray]) -> None:
    for array in arrays:
        array._storage = None
