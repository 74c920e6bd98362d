"""Memory for the arrays that stay on the device. Allocating and freeing would each stall the whole GPU."""

import collections
import contextlib
import weakref

import numpy as np

from ep_cuda.core.arrays import flattened
from ep_cuda.core.dtypes import Array
from ep_cuda.core.errors import OutOfMemoryError
from ep_cuda.core.tensor import dense_strides
from ep_cuda.device.arrays import DeviceArray, Form, Holding
from ep_cuda.device.dlpack import DEFAULT_STREAMS
from ep_cuda.device.interface import Memory, Stream
from ep_cuda.executor.storage import Allocator

_MOST_IDLE_BYTES = 256 << 20
_MOST_IDLE_ARRAYS = 256
# Sizes are rounded up to this many leading bits, so that outputs of similar shapes share memory.
_SIZE_BITS = 4

# Each with the streams that it was lent to.
_Idle = collections.deque[tuple[Memory, set[int | None]]]


def _give_back(pool: "weakref.ref[ArrayPool]", memory: Memory, consumers: set[int | None]) -> None:
    # Another stream may be gone before we can wait for it. Freeing the memory waits for them all.
    if consumers <= DEFAULT_STREAMS and (alive := pool()):
        alive._returned.append((memory, consumers))


class ArrayPool:
    """Used under the lease of a context. Loans may come back from any thread, at any moment."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._returned: _Idle = collections.deque(maxlen=_MOST_IDLE_ARRAYS)
        self._idle: dict[int, _Idle] = collections.defaultdict(collections.deque)
        self._idle_bytes = 0

    def take(self, nbytes: int, stream: Stream) -> Holding:
        """Memory that is free for what `stream` does from now on."""
        if self._allocator.limit is None:
            nbytes += -nbytes % (1 << max(nbytes.bit_length() - _SIZE_BITS, 8))
        self._collect()
        if idle := self._idle.get(nbytes):
            memory, consumers = idle.pop()
            self._idle_bytes -= nbytes
            stream.follow(consumers)
        else:
            memory = self._allocate(nbytes)
        loan = Holding(self._allocator.device, memory.address, memory)
        weakref.finalize(loan, _give_back, weakref.ref(self), memory, loan.consumers).atexit = False
        return loan

    def upload(self, array: Array, stream: Stream) -> DeviceArray:
        holding, flat = self.take(array.nbytes, stream), flattened(array)
        stream.upload(holding.address, flat.view(np.uint8))
        stream.synchronize()
        return DeviceArray(
            holding, Form(array.dtype, dense_strides(array.shape), 0, array.nbytes), array.shape
        )

    def clear(self) -> None:
        self._returned.clear()
        self._idle.clear()
        self._idle_bytes = 0

    def _collect(self) -> None:
        while self._returned:
            memory, consumers = self._returned.popleft()
            if self._idle_bytes > _MOST_IDLE_BYTES:
                self._idle.clear()
                self._idle_bytes = 0
            self._idle[memory.nbytes].append((memory, consumers))
            self._idle_bytes += memory.nbytes

    def _allocate(self, nbytes: int) -> Memory:
        purpose = "an array on the device"
        with contextlib.suppress(OutOfMemoryError):
            return self._allocator.allocate(nbytes, purpose)
        self.clear()
        return self._allocator.allocate(nbytes, purpose)
