"""What a model may ask for. docs/errors.md states these limits."""

import os

from ep_cuda.core.errors import OutOfMemoryError

MOST_NODES = 500_000  # with those of subgraphs, once functions are inlined
DEEPEST_SUBGRAPH = 30  # protobuf reads no deeper
DEEPEST_FUNCTION = 100  # as in ONNX's checker
DEEPEST_TYPE = 8
HIGHEST_RANK = 64  # NumPy's
MOST_ELEMENTS = 2**48
# Of an input that a rule reads, such as a shape or a list of sizes.
LONGEST_LIST = 2**20
# What is folded though a kernel could compute it, in all: at load, and again for each segment.
FOLDED_BYTES = 128 << 20
# Shape arithmetic is never refused.
_FREE_BYTES = 512
# An op needs its inputs, its output and some temporaries at once.
HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4 if os.name == "posix" else 4 << 30


class Allowance:
    """The bytes that the host may spend on values that it computes. It is asked before they are made."""

    def __init__(self, memory_limit: int | None = None, total: int = HOST_BYTES) -> None:
        """No value may exceed `memory_limit`, nor all of them together `total`."""
        self._memory_limit, self._left = memory_limit, min(total, HOST_BYTES)

    def affords(self, nbytes: int) -> bool:
        """For a value that could also be left to a kernel. The bytes count as spent if the answer is yes."""
        if nbytes <= _FREE_BYTES:
            return True
        if nbytes > self._left or self._breaks_limit(nbytes):
            return False
        self._left -= nbytes
        return True

    def spend(self, nbytes: int, label: str) -> None:
        """For a value that only the host can compute."""
        if self.affords(nbytes):
            return
        if self._breaks_limit(nbytes):
            room = f"memory_limit={self._memory_limit:,}. Raise the limit or use smaller sizes."
        else:
            room = f"the host has {self._left:,} to spare. Use smaller sizes."
        raise OutOfMemoryError(f"{nbytes:,} bytes are needed for {label}, and {room}")

    def _breaks_limit(self, nbytes: int) -> bool:
        return self._memory_limit is not None and nbytes > self._memory_limit
