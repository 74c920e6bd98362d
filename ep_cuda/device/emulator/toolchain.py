"""The system's C++ compiler, and loading what it builds."""

import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ep_cuda.core.errors import CompileError

RUNTIME_DIRECTORY = Path(__file__).parent / "runtime"

_REMEDY = "Install g++ 11 or clang 10 or newer (for example `apt install g++`), or set CXX to one."
# Contraction would fuse a multiply and an add that the PTX keeps apart.
_FLAGS = (
    *("-std=c++17", "-fPIC", "-shared", "-pipe", "-w", "-fno-plt", "-fno-exceptions", "-fno-stack-protector"),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"),
)
# NVRTC has already optimised, so kernels gain little from -O2 or from these passes of GCC's, which take a
# quarter of its time. The runtime and its libm are in the process already; Arm needs libgcc for atomics.
_KERNEL_FLAGS = ("-O1", "-nostdlib", "-lgcc", "-fno-asynchronous-unwind-tables", "-s")
_IDLE_GCC_PASSES = (
    *("tree-pta", "tree-dominator-opts", "tree-loop-optimize", "tree-ccp", "tree-sink", "tree-slsr"),
    *("tree-reassoc", "ipa-modref", "ipa-pure-const", "ipa-reference", "move-loop-invariants", "dse"),
)
# Baseline x86-64 lacks a fused multiply-add and rounding instructions; baseline Arm has them.
_X86_FEATURES = ("avx2", "fma", "bmi2", "popcnt")


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name in chosen[:1] or ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return [path, *chosen[1:]]
    cause = f"CXX names {chosen[0]}, which was not found" if chosen else "none is on PATH"
    raise CompileError(f"The emulator needs a C++ compiler, and {cause}. {_REMEDY}")


@functools.cache
def _processor_flags() -> tuple[str, ...]:
    try:
        present = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split()
    except OSError:
        return ()
    return tuple(f"-m{name}" for name in _X86_FEATURES if name in present and platform.machine() == "x86_64")


class Toolchain:
    def __init__(self) -> None:
        self._command = [*_find_compiler(), *_FLAGS, *_processor_flags()]
        self.kernel_flags = list(_KERNEL_FLAGS)
        if re.search(r"\bg\+\+", Path(self._command[0]).resolve().name):
            self.kernel_flags += [f"-fno-{name}" for name in _IDLE_GCC_PASSES]
        # The file's size and date stand for its version, which it would take a subprocess to ask for.
        status = os.stat(self._command[0])
        self.identity = repr((self._command, status.st_size, status.st_mtime_ns, platform.machine()))

    def build(self, name: str, source: str, flags: Sequence[str]) -> bytes:
        """A shared library from C++ text, which may include the runtime's files."""
        try:
            with tempfile.TemporaryDirectory(prefix="ep-cuda-") as scratch:
                library = Path(scratch) / "library.so"
                command = [*self._command, f"-I{RUNTIME_DIRECTORY}", "-xc++", "-", *flags, "-o", str(library)]
                # In the scratch directory no stray header can stand in for one of the runtime's.
                run = subprocess.run(command, input=source, capture_output=True, text=True, cwd=scratch)
                if run.returncode == 0:
                    return library.read_bytes()
                cause = run.stderr[:2000]
        except OSError as error:
            cause = str(error)
        raise CompileError(f"{self._command[0]} could not build {name} for the emulator. {_REMEDY}\n{cause}")


def open_library(image: bytes, *, exported: bool = False) -> ctypes.CDLL:
    """When `exported`, libraries that are opened later can link to its symbols."""
    try:
        with tempfile.NamedTemporaryFile(prefix="ep-cuda-", suffix=".so") as file:
            file.write(image)
            file.flush()
            return ctypes.CDLL(file.name, ctypes.RTLD_GLOBAL if exported else ctypes.RTLD_LOCAL)
    except OSError as error:
        raise CompileError(
            f"The emulator cannot load its code: {error}. "
            "Set TMPDIR to a directory that may be written and executed."
        ) from error
