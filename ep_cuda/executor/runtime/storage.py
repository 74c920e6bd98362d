"""A session's device memory: its limit, and the constants that live in it."""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import cast

from ep_cuda.core.arrays import PIECE_BYTES, pieces
from ep_cuda.core.dtypes import Array
from ep_cuda.core.errors import OutOfMemoryError
from ep_cuda.core.mapped import release_pages
from ep_cuda.core.tensor import Buffer
from ep_cuda.device.interface import Device, Memory, Stream
from ep_cuda.executor.runtime.shared_weights import Upload, upload_of
from ep_cuda.memory.packing import aligned

_PURPOSE = "weights and constants"


class MemoryLimitError(OutOfMemoryError):
    """The session alone is beyond its limit or the device, so freeing others' memory would not help."""


class Allocator:
    """Keeps the bytes that one session holds within its limit. Memory is returned by dropping it."""

    def __init__(self, device: Device, limit: int | None) -> None:
        self.device = device
        self.limit = limit
        self._held: weakref.WeakSet[Memory] = weakref.WeakSet()
        self._lock = threading.RLock()

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(memory.nbytes for memory in self._held)

    def allocate(self, nbytes: int, purpose: str) -> Memory:
        with self._lock:
            self._check_room(nbytes, purpose)
            memory = self.device.allocate(nbytes)
            self._held.add(memory)
            return memory

    def share(self, memory: Memory, purpose: str) -> None:
        """Counts memory that another session may have allocated."""
        with self._lock:
            if memory not in self._held:
                self._check_room(memory.nbytes, purpose)
                self._held.add(memory)

    def forget(self, memory: Memory) -> None:
        with self._lock:
            self._held.discard(memory)

    def _check_room(self, nbytes: int, purpose: str) -> None:
        held = self.held_bytes
        if self.limit is not None and held + nbytes > self.limit:
            raise MemoryLimitError(
                f"{nbytes:,} bytes are needed for {purpose}, with {held:,} in use and memory_limit="
                f"{self.limit:,}. Raise the limit or use smaller inputs."
            )
        if (capacity := self.device.memory_bytes) is not None and held + nbytes > capacity:
            raise MemoryLimitError(
                f"{nbytes:,} bytes are needed for {purpose}, with {held:,} in use, but the "
                f"{self.device.name} has {capacity:,} in all. Use smaller inputs or a smaller model."
            )


class Constants:
    """Read-only buffers, uploaded in batches of one allocation each. Threads may add to them at once."""

    def __init__(
        self, allocator: Allocator, check_files: Callable[[], None], is_shared: bool = False
    ) -> None:
        """`is_shared` lets other sessions use the same allocation for an equal batch."""
        self._allocator, self.check_files, self._is_shared = allocator, check_files, is_shared
        self._memory: list[Memory] = []
        self._uploads: list[Upload] = []
        self.addresses: dict[Buffer, int] = {}
        self._lock = threading.RLock()

    def add(self, buffers: Collection[Buffer], stream: Stream) -> None:
        if not all(map(self.addresses.__contains__, buffers)):
            with self._lock:
                self._add(
                    [buffer for buffer in dict.fromkeys(buffers) if buffer not in self.addresses], stream
                )

    def _add(self, missing: Sequence[Buffer], stream: Stream) -> None:
        if not missing:
            return
        self.check_files()
        *offsets, nbytes = itertools.accumulate((aligned(buffer.nbytes) for buffer in missing), initial=0)
        arrays = [(at, cast(Array, buffer.contents)) for buffer, at in zip(missing, offsets, strict=True)]
        make = functools.partial(_uploaded, self._allocator, arrays, nbytes, stream)
        if self._is_shared:
            shared = upload_of(self._allocator.device, arrays)
            self._allocator.share(memory := shared.find_or_make(arrays, stream, make), _PURPOSE)
            self._uploads.append(shared)
        else:
            memory = make()
        self._memory.append(memory)
        added = {buffer: memory.address + at for buffer, at in zip(missing, offsets, strict=True)}
        self.addresses = self.addresses | added  # another thread may be reading the old one

    def reserve(self, nbytes: int) -> int:
        """The address of bytes that launches will fill."""
        self._memory.append(self._allocator.allocate(nbytes, "a program's tables"))
        return self._memory[-1].address

    def clear(self) -> None:
        for memory in self._memory:
            self._allocator.forget(memory)  # another session may keep it alive
        self._memory, self._uploads, self.addresses = [], [], {}


def _uploaded(
    allocator: Allocator, arrays: Sequence[tuple[int, Array]], nbytes: int, stream: Stream
) -> Memory:
    memory = allocator.allocate(nbytes, _PURPOSE)
    upload([(memory.address + at, array) for at, array in arrays], stream)
    return memory


def upload(arrays: Iterable[tuple[int, Array]], stream: Stream) -> None:
    """Copies each array to its address, in row-major order, and waits. Little is in flight at a time."""
    in_flight: list[Array] = []
    nbytes = 0
    for address, array in arrays:
        for piece in pieces(array):
            in_flight.append(piece)
            stream.upload(address, piece)
            address += piece.size
            nbytes += piece.size
            if nbytes >= PIECE_BYTES:
                stream.synchronize()
                release_pages(nbytes)
                in_flight, nbytes = [], 0
    stream.synchronize()
    release_pages(nbytes)
