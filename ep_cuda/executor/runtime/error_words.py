"""The words in which kernels report bad data. They lie in the host's memory, so no run copies them."""

import numpy as np

from ep_cuda.device.interface import Device

_FEWEST = 64
_WORD_BYTES = 4


class ErrorWords:
    """Changed only while the stream is idle."""

    def __init__(self) -> None:
        self.count = self.address = 0
        self._words = np.empty(0, np.uint32)

    def grow(self, device: Device, count: int) -> None:
        count = max(2 * count, _FEWEST)
        host, address = device.allocate_mapped(count * _WORD_BYTES)
        self._words, self.count, self.address = host.view(np.uint32), count, address

    def clear(self) -> None:
        self._words.fill(0)

    def first_raised(self) -> int:
        """The number of the earliest fault, or 0. Later ones may only follow from it."""
        return int(self._words[self._words.nonzero()[0][0]]) if np.count_nonzero(self._words) else 0
