"""Memory for the arrays that stay on the device. Allocating and freeing would each stall the whole GPU."""

import contextlib
import weakref

from ep_cuda.core.dtypes import Array
from ep_cuda.core.errors import OutOfMemoryError
from ep_cuda.core.tensor import dense_strides
from ep_cuda.device.arrays import ArrayLayout, ArrayStorage, DeviceArray
from ep_cuda.device.dlpack import DEFAULT_STREAMS
from ep_cuda.device.interface import Memory, Stream
from ep_cuda.executor.runtime.storage import Allocator, upload

_MOST_IDLE_BYTES = 256 << 20
_MOST_IDLE_ARRAYS = 256
# Sizes are rounded up to this many leading bits, so that outputs of similar shapes share memory.
_SIZE_BITS = 4


def _give_back(pool: "weakref.ref[ArrayPool]", memory: Memory, consumers: set[int | None]) -> None:
    # Any other stream may be gone before we can wait for it. Freeing the memory waits for them all.
    if (alive := pool()) and (not consumers or consumers - DEFAULT_STREAMS <= alive.caller_streams):
        alive.keep(memory, consumers)


class ArrayPool:
    """Threads may share it. Memory may come back from any of them, at any moment."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        # Oldest first, each with the streams that it was lent to. Only atomic operations touch it.
        self._idle: dict[Memory, set[int | None]] = {}
        self.caller_streams: set[int] = set()  # those that runs were queued behind

    def take(self, nbytes: int, stream: Stream) -> ArrayStorage:
        """Memory that is free for what `stream` does from now on."""
        if self._allocator.limit is None:
            nbytes += -nbytes % (1 << max(nbytes.bit_length() - _SIZE_BITS, 8))
        for memory, lent_to in self._idle.copy().items():
            # Only a call that was given a stream knows that it still exists.
            if memory.nbytes != nbytes or (lent_to and not lent_to - DEFAULT_STREAMS <= {stream.behind}):
                continue
            if self._idle.get(memory) is lent_to and self._idle.pop(memory, None) is not None:
                if lent_to:
                    stream.follow(lent_to)
                break
        else:
            memory = self._allocate(nbytes)
        storage = ArrayStorage(self._allocator.device, memory.address, memory)
        weakref.finalize(storage, _give_back, weakref.ref(self), memory, storage.consumers).atexit = False
        return storage

    def upload(self, array: Array, stream: Stream) -> DeviceArray:
        storage = self.take(array.nbytes, stream)
        upload([(storage.address, array)], stream)
        return DeviceArray(
            storage, ArrayLayout(array.dtype, dense_strides(array.shape), 0, array.nbytes), array.shape
        )

    def keep(self, memory: Memory, consumers: set[int | None]) -> None:
        """Older memory is freed to make room, so a large output is reused and many are not hoarded."""
        older, nbytes = list(self._idle), memory.nbytes
        self._idle[memory] = consumers
        for count, other in enumerate(reversed(older), 2):
            nbytes += other.nbytes
            if nbytes > _MOST_IDLE_BYTES or count > _MOST_IDLE_ARRAYS:
                self._idle.pop(other, None)

    def clear(self) -> None:
        self._idle.clear()

    def _allocate(self, nbytes: int) -> Memory:
        purpose = "an array on the device"
        with contextlib.suppress(OutOfMemoryError):
            return self._allocator.allocate(nbytes, purpose)
        self.clear()
        return self._allocator.allocate(nbytes, purpose)
