"""The words in which kernels report bad data and overflows. The host holds them, so no run copies them."""

import numpy as np

from ep_cuda.core.dtypes import INT32
from ep_cuda.core.errors import Error, InputError
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.interface import BoundLaunch, Device
from ep_cuda.device.kernel import Kernel, Source
from ep_cuda.device.launch import Launch, bind, update
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.runtime.overflow import overflow_in

_FEWEST = 64
_WORD_BYTES = 4
_MOVE_THREADS = 128
# A kernel, since CUDA may make the host wait for a copy from host memory to host memory.
_MOVE_SOURCE = """
#include "base/arguments.cuh"

__global__ void move_error_words(Pointer<unsigned> to, Pointer<unsigned> from, Size count) {
  const i64 word = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (word >= count()) return;
  const unsigned raised = from()[word];
  to()[word] = raised;
  if (raised) from()[word] = 0;
}
"""
MOVE = Kernel(Source("move_error_words.cu", _MOVE_SOURCE), "move_error_words")


class ErrorWords:
    """Changed only while the stream is idle."""

    def __init__(self) -> None:
        self.count = self.address = 0
        self._words = np.empty(0, np.uint32)

    def grow(self, device: Device, count: int, headroom: int = 2) -> None:
        count = max(headroom * count, _FEWEST)
        host, address = device.allocate_mapped(count * _WORD_BYTES)
        host.fill(0)
        self._words, self.count, self.address = host.view(np.uint32), count, address

    def clear(self) -> None:
        self._words.fill(0)

    def stop_loops(self) -> None:
        """The one change to make while the stream is busy. A loop ends once any word is raised."""
        self._words[0] = 1

    def raised(self, first: int = 0, count: int | None = None) -> list[int]:
        """Their positions from `first` on, in order."""
        words = self._words if count is None else self._words[first : first + count]
        return words.nonzero()[0].tolist() if np.count_nonzero(words) else []

    def move_to(self, device: Device, target: "ErrorWords", first: int) -> BoundLaunch:
        """A launch that copies them and clears them, so that the next run may follow at once."""
        to, source = (Tensor.allocate("error words", INT32, (self.count,)) for _ in range(2))
        addresses = {to.buffer: target.address + first * _WORD_BYTES, source.buffer: self.address}
        grid = -(-self.count // _MOVE_THREADS), 1, 1
        launch = Launch(MOVE, grid, (_MOVE_THREADS, 1, 1), (update(to), update(source), self.count))
        return bind(launch, device.load([MOVE])[0], addresses.__getitem__)


def fault_of(segment: Segment, raised: list[int]) -> Error | None:
    """An overflow, or else the earliest fault. The others may only follow from it."""
    if not raised:
        return None
    if raised[-1] < (faults := len(segment.faults)):
        return InputError(f"At {segment.faults[raised[0]]}.")
    return overflow_in(segment, [word - faults for word in raised if word >= faults])
