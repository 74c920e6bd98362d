"""What the emulator raises."""

from dataclasses import dataclass
from enum import StrEnum

from ep_cuda.core.errors import CompileError, DeviceError
from ep_cuda.device.interface import Dim3


class UnsupportedPtxError(CompileError):
    """The PTX holds an instruction, modifier or directive that the emulator does not implement."""


class FaultKind(StrEnum):
    # The runtime names these by their values.
    OUT_OF_BOUNDS = "out-of-bounds"
    SHARED_OUT_OF_BOUNDS = "shared-out-of-bounds"
    MISALIGNED = "misaligned"
    READ_ONLY_WRITE = "read-only-write"
    UNINITIALISED_READ = "uninitialised-read"
    UNINITIALISED_SHARED_READ = "uninitialised-shared-read"
    UNWRITTEN_OUTPUT = "unwritten-output"
    GLOBAL_RACE = "global-race"
    SHARED_RACE = "shared-race"
    READ_ONLY_CACHE = "read-only-cache"
    DIVERGENT_BARRIER = "divergent-barrier"
    MISSING_LANES = "missing-lanes"
    ASYNC_COPY = "async-copy"
    ENDLESS_LOOP = "endless-loop"
    TRAP = "trap"
    EARLY_ACCESS = "early-access"
    BARRIER_MISUSE = "barrier-misuse"
    ABSENT_BLOCK = "absent-block"
    DEADLOCK = "deadlock"
    WGMMA_REGISTER = "wgmma-register"
    # These are found before any thread runs.
    INVALID_LAUNCH = "invalid-launch"
    INVALID_CAPTURE = "invalid-capture"
    FREED_MEMORY = "freed-memory"


@dataclass(frozen=True, slots=True)
class SourceLine:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class KernelFault(DeviceError):
    """Work that a GPU would refuse, or whose result there is undefined.

    `file` and `line` lie in the kernel's own source; `header` is where the instruction was written, if
    it was inlined from another file. An attribute is None where it does not apply or is not known.
    """

    def __init__(
        self,
        kind: FaultKind,
        detail: str,
        kernel: str | None = None,
        source: SourceLine | None = None,
        header: SourceLine | None = None,
        block: Dim3 | None = None,
        thread: Dim3 | None = None,
    ) -> None:
        super().__init__(kind, detail, kernel, source, header, block, thread)
        self.kind = kind
        self.detail = detail
        self.kernel = kernel
        self.file = source.file if source else None
        self.line = source.line if source else None
        self.header = header
        self.block = block
        self.thread = thread

    def __str__(self) -> str:
        place = (
            f" in {self.kernel}" * bool(self.kernel)
            + f" at {self.file}:{self.line}" * bool(self.file)
            + f" (inlined from {self.header})" * bool(self.header)
            + f", block {self.block}" * bool(self.block)
            + f", thread {self.thread}" * bool(self.thread)
        )
        return f"{self.kind}{place}: {self.detail}"
