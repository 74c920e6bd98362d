"""Tensors that stay in device memory between runs."""

import math
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, Array, DType
from ep_cuda.core.errors import InputError
from ep_cuda.core.tensor import Buffer, Tensor, dense_strides
from ep_cuda.device import dlpack
from ep_cuda.device.interface import Device, ExportedArray, Memory, Stream
from ep_cuda.device.pending import PendingRun, wait_for_contents

_MOST_ZEROS_UPLOADED = 1 << 16
# Held while memory starts or stops being shared, since any thread or session may have its arrays.
_sharing = threading.RLock()


class ArrayLayout(NamedTuple):
    """How an array lies in its memory. The strides and the offset count elements."""

    dtype: DType
    strides: tuple[int, ...]
    offset: int
    nbytes: int  # of the memory
    room: tuple[int, int] | None = None  # for a KV cache: the axis that it may grow along, and how far


class ArrayStorage:
    """Keeps the device memory at `address` alive."""

    __slots__ = (
        "__weakref__",
        "address",
        "consumers",
        "device",
        "has_clear_room",
        "is_read_only",
        "origin",
        "owner",
        "readers",
        "shared_rows",
        "widened",
        "writer",
    )

    def __init__(self, device: Device, address: int, owner: object, is_read_only: bool = False) -> None:
        self.device, self.address, self.owner, self.is_read_only = device, address, owner, is_read_only
        self.consumers: set[int | None] = set()  # the streams that it was lent to, as DLPack names them
        self.has_clear_room = False  # whether a KV cache's spare rows have been zeroed
        # For a KV cache that grew without being donated: its longest array's rows. The others are prefixes.
        self.shared_rows: int | None = None
        # For a float32 KV cache that is held in a half type: makes a float32 copy of an array.
        self.widened: Callable[[DeviceArray], DeviceArray] | None = None
        self.origin: object = None  # another library's array, if this was borrowed before its run began
        self.writer: PendingRun | None = None
        self.readers: set[PendingRun] = set()

    @property
    def is_private(self) -> bool:
        """Whether no other library can reach it."""
        return type(self.owner) is Memory and not self.consumers

    def claim_rows(self, start: int, stop: int) -> bool:
        """Whether a run may write these spare rows, which no other then may."""
        with _sharing:
            is_free = not self.consumers and self.shared_rows in (None, start)
            if is_free:
                self.shared_rows = stop
            return is_free


class DeviceArray:
    """A tensor on the device, from InferenceSession.to_device or from a run.

    Feed it to any session on the same device, hand it to CuPy or PyTorch with their `from_dlpack`, or copy it
    to the host with `numpy()`. Once it is donated to a run it can no longer be used. If its run was only
    queued, each of these uses waits for that run, and `numpy()` raises what it has run into.
    """

    __slots__ = ("_layout", "_shape", "_storage")

    def __init__(self, storage: ArrayStorage, layout: ArrayLayout, shape: tuple[int, ...]) -> None:
        """Private."""
        self._storage: ArrayStorage | None = storage
        self._layout, self._shape = layout, shape

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return FLOAT32 if self._storage and self._storage.widened else self._layout.dtype

    def __repr__(self) -> str:
        place = self._storage.device.name if self._storage else "donated"
        return f"DeviceArray(shape={self._shape}, dtype={self.dtype}, {place})"

    def numpy(self) -> Array:
        """A copy on the host."""
        storage, (dtype, strides, offset, _, _) = self._live_storage(), self._layout
        wait_for_contents(storage)
        if 0 in self._shape:
            return np.empty(self._shape, self.dtype)
        first, nbytes = Tensor(Buffer("", 0), dtype, self._shape, strides, offset).extent
        fetched, stream = np.empty(nbytes, np.uint8), storage.device.create_stream()
        stream.follow(storage.consumers)
        stream.download(fetched, storage.address + first)
        stream.synchronize()
        steps = [stride * dtype.itemsize for stride in strides]
        held = np.ndarray(self._shape, dtype, fetched, offset * dtype.itemsize - first, steps)
        return np.asarray(held, FLOAT32 if storage.widened else dtype, order="C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A DeviceArray cannot become a NumPy array without a copy.")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> NoReturn:
        """A shallow copy would share the memory, and stay usable after a run has overwritten it."""
        raise TypeError("A DeviceArray cannot be copied or pickled. Use session.to_device(array) or numpy().")

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._live_storage().device.dlpack_device

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        storage = self._lend_to(stream)
        dtype, strides, offset, nbytes, room = self._layout
        if room and not storage.has_clear_room:
            wait_for_contents(storage, to_write=True)
            self._clear_room(storage, *room)
        steps = tuple(stride * dtype.itemsize for stride in strides)
        lent = ExportedArray(
            storage, storage.address, nbytes, offset * dtype.itemsize, dtype, self._shape, steps
        )
        return dlpack.lend(dtype, lambda passed: storage.device.export(lent._replace(dtype=passed), options))

    @property
    def _address(self) -> int:
        """Of the first element."""
        return self._live_storage().address + self._layout.offset * self._layout.dtype.itemsize

    def _twin(self) -> "DeviceArray":
        """Over the same memory. It stays there when this array is moved or donated."""
        return DeviceArray(self._live_storage(), self._layout, self._shape)

    def _lend_to(self, stream: int | None) -> ArrayStorage:
        """That stream then waits for the queued runs that use it. DLPack's -1 asks for no wait."""
        storage = self._live_storage()
        if storage.widened or storage.shared_rows is not None:
            wait_for_contents(storage)
        if writer := storage.writer:
            writer.is_lent = True
            writer.poll()
            writer.check()
        for run in () if stream == -1 else filter(None, (writer, *storage.readers.copy())):
            run.hold(stream or dlpack.LEGACY_DEFAULT_STREAM)
        with _sharing:
            if widened := self._live_storage().widened:
                wide = widened(self)
                self._storage, self._layout = wide._storage, wide._layout
            self._unshare()
            (storage := self._live_storage()).consumers.add(stream)
            return storage

    def _unshare(self) -> None:
        """Copy on write: before anything may change it, it moves to dense memory of its own."""
        with _sharing:
            if (storage := self._live_storage()).shared_rows is None:
                return
            wait_for_contents(storage)
            device, dtype = storage.device, self._layout.dtype
            nbytes = math.prod(self._shape) * dtype.itemsize
            memory, stream = device.allocate(nbytes), device.create_stream()
            layout = ArrayLayout(dtype, dense_strides(self._shape), 0, nbytes)
            own = self._copied(ArrayStorage(device, memory.address, memory), layout, stream)
            stream.synchronize()
            self._storage, self._layout = own._storage, layout

    def _copied(self, storage: ArrayStorage, layout: ArrayLayout, stream: Stream) -> "DeviceArray":
        """A KV cache in other memory, with more or less room."""
        copy, itemsize = DeviceArray(storage, layout, self._shape), layout.dtype.itemsize
        storage.widened = self._live_storage().widened
        axis, _ = layout.room or self._layout.room or (0, 0)
        target_pitch, source_pitch = ((each._pitch(axis) or 0) * itemsize for each in (copy, self))
        stream.copy_rows(
            (storage.address, target_pitch),
            (self._live_storage().address + self._layout.offset * itemsize, source_pitch),
            math.prod(self._shape[axis:]) * itemsize,
            math.prod(self._shape[:axis]),
        )
        return copy

    def _pitch(self, axis: int) -> int | None:
        """The elements from one run of rows to the next, if the array is dense but for its room."""
        shape, room = list(self._shape), self._layout.room
        if room and room[0] == axis:
            shape[axis] = room[1]
        return math.prod(shape[axis:]) if self._layout.strides == dense_strides(shape) else None

    def _clear_room(self, storage: ArrayStorage, axis: int, capacity: int) -> None:
        """The spare rows lie between the elements, so a consumer has them: torch.save would write them."""
        row = math.prod(self._shape[axis + 1 :]) * self.dtype.itemsize
        used, pitch = self._shape[axis] * row, capacity * row
        stream = storage.device.create_stream()
        clear(stream, storage.address + used, pitch - used, math.prod(self._shape[:axis]), pitch)
        storage.has_clear_room = True

    def _live_storage(self) -> ArrayStorage:
        if self._storage is None:
            raise InputError("This array was donated to a run. Use the outputs of that run instead.")
        return self._storage


def arrays_in(values: Iterable[Any]) -> list[DeviceArray]:
    """Those in sequences too."""
    arrays = []
    for value in values:
        if type(value) is DeviceArray:
            arrays.append(value)
        elif isinstance(value, list | tuple):
            arrays += [item for item in value if type(item) is DeviceArray]
    return arrays


def clear(stream: Stream, address: int, nbytes: int, runs: int = 1, pitch: int = 0) -> None:
    """Zeroes `runs` runs of `nbytes`, and waits. Each copy on the device doubles what is done."""
    if not (nbytes and runs):
        return
    zeros = np.zeros(done := min(nbytes, _MOST_ZEROS_UPLOADED), np.uint8)
    stream.upload(address, zeros)
    while done < nbytes:
        stream.copy(address + done, address, min(done, nbytes - done))
        done *= 2
    done = 1
    while done < runs:
        stream.copy_rows((address + done * pitch, pitch), (address, pitch), nbytes, min(done, runs - done))
        done *= 2
    stream.synchronize()
