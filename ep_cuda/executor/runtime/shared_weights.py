"""Lets the sessions of a process share one copy of a model's weights on each device.

A later session compares its weights with what the device holds, byte for byte. So the first pays nothing for
a digest, and it does not matter what has become of its files or arrays.
"""

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ep_cuda.core.arrays import pieces
from ep_cuda.core.dtypes import Array
from ep_cuda.core.mapped import release_pages
from ep_cuda.device.interface import Device, Memory, Stream

_SAMPLED = 4  # elements at each end of an array, which tell most models of one architecture apart


class Upload:
    """Where like arrays lie on a device. Those that share them hold it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # sessions that load at once upload once
        self._copies = weakref.WeakSet[Memory]()

    def find_or_make(
        self, arrays: Sequence[tuple[int, Array]], stream: Stream, make: Callable[[], Memory]
    ) -> Memory:
        """Each array comes with its offset."""
        with self._lock:
            for memory in list(self._copies):
                if _holds(memory, arrays, stream):
                    return memory
            self._copies.add(memory := make())
            return memory


_uploads = weakref.WeakValueDictionary[Hashable, Upload]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_uploads.clear)


def upload_of(device: Device, arrays: Sequence[tuple[int, Array]]) -> Upload:
    ends = ((x.nbytes, x.flat[:_SAMPLED].tobytes(), x.flat[-_SAMPLED:].tobytes()) for _, x in arrays)
    return _uploads.setdefault((device.memory_space, hash(tuple(ends)), len(arrays)), Upload())


def _holds(memory: Memory, arrays: Sequence[tuple[int, Array]], stream: Stream) -> bool:
    for offset, array in arrays:
        if offset + array.nbytes > memory.nbytes:
            return False
        for piece in pieces(array):
            held = np.empty_like(piece)
            try:
                stream.download(held, memory.address + offset)
            finally:
                stream.synchronize()
            if not np.array_equal(held, piece):
                return False
            offset += piece.size
            release_pages(piece.size)
    return True
