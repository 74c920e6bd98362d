"""What a model may ask for. docs/errors.md states these limits."""

import contextlib
import os
from pathlib import Path

from ep_cuda.core.errors import OutOfMemoryError

MOST_NODES = 500_000  # with those of subgraphs, once functions are inlined
DEEPEST_SUBGRAPH = 30  # protobuf reads no deeper
DEEPEST_FUNCTION = 100  # as in ONNX's checker
DEEPEST_TYPE = 8
HIGHEST_RANK = 64  # NumPy's
MOST_ELEMENTS = 2**48
MOST_PER_AXIS = 16 * HIGHEST_RANK  # entries in a list of sizes, axes or pads
# Of any input that a rule reads, such as SplitToSequence's lengths.
LONGEST_LIST = 2**20
# What is folded though a kernel could compute it, in all: at load, and again for each segment.
FOLDED_BYTES = 128 << 20
# Shape arithmetic is never refused.
_FREE_BYTES = 512
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _host_memory() -> int:
    """A container that outgrows its share is killed, and gets no MemoryError."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 16 << 30]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # it may be absent, or say "max"
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


# An op needs its inputs, its output and some temporaries at once.
HOST_BYTES = _host_memory() // 4


class Allowance:
    """The bytes that the host may spend on values that it computes. It is asked before they are made."""

    def __init__(self, memory_limit: int | None = None, total: int | None = None) -> None:
        """No value may exceed `memory_limit`, nor all of them together `total`."""
        self._memory_limit, self._left = memory_limit, min(total or HOST_BYTES, HOST_BYTES)

    def affords(self, nbytes: int) -> bool:
        """For a value that could also be left to a kernel. The bytes count as spent if the answer is yes."""
        with contextlib.suppress(OutOfMemoryError):
            self.spend(nbytes, "a value")
            return True
        return False

    def spend(self, nbytes: int, label: str, working_bytes: int = 0) -> None:
        """For a value that only the host can compute. `working_bytes` never reach the device."""
        total = nbytes + working_bytes
        if total <= _FREE_BYTES:
            return
        if self._memory_limit is not None and nbytes > max(self._memory_limit, _FREE_BYTES):
            raise OutOfMemoryError(
                f"{nbytes:,} bytes are needed for {label}, and memory_limit={self._memory_limit:,}. "
                "Raise the limit or use smaller sizes."
            )
        if total > self._left:
            raise OutOfMemoryError(
                f"{total:,} bytes are needed for {label}, which is too large for the host: it has "
                f"{self._left:,} to spare. Use smaller sizes."
            )
        self._left -= total
