"""What autotuning has found for one kind of card. It is kept in the disk cache, and may be lost."""

import contextlib
import functools
import hashlib
import json
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ep_cuda.core.errors import CompileError, DeviceError
from ep_cuda.device.cache import cache_key, read_entry, write_entry
from ep_cuda.device.compiler import nvrtc_version
from ep_cuda.device.interface import Device
from ep_cuda.registry.base.candidates import Autotuner, Candidate, HopperKernel, TuningProblem
from ep_cuda.registry.base.step import Step

# The files that decide what a candidate's name stands for, and how it was judged.
_SOURCES = "kernels/**/*.cu*", "registry/**/*.py", "device/gpu/cublaslt.py", "executor/tuning/*.py"


class ProblemKey(NamedTuple):
    # The elements that the node gives. This rules out most untuned problems before they are described.
    size: int
    description: str

    @staticmethod
    def of(step: Step, problem: TuningProblem) -> "ProblemKey":
        return ProblemKey(_size(step), problem.problem + " (TF32 allowed)" * problem.tf32)


class TuningResult(NamedTuple):
    ranking: list[str]  # the fastest first
    rejected: dict[str, str]  # why, by name


_UNTUNED = TuningResult([], {})


class TuningCache(Autotuner):
    """One session's view of the results. It reads the disk when first needed, and again when tuning."""

    def __init__(self, device: Device, trusts: Callable[[HopperKernel], bool]) -> None:
        self._device, self._trusts = device, trusts
        self._own: dict[ProblemKey, TuningResult] = {}  # these hold even if the cache cannot be written
        self._results: dict[ProblemKey, TuningResult] = {}
        self._sizes: set[int] | None = None
        self._lock = threading.Lock()

    def pick(self, step: Step, default: Candidate, describe: Callable[[], TuningProblem]) -> Candidate:
        if self._sizes is None:
            self._refresh()
        if not self._sizes or _size(step) not in self._sizes:
            return default
        problem = describe()
        result = self._results.get(ProblemKey.of(step, problem), _UNTUNED)
        built_in = {c.name: c for c in (problem.plain, *problem.alternatives, default)}
        for name in result.ranking:
            if candidate := built_in.get(name) or self._from_library(problem, name):
                return candidate
        return problem.plain if default.name in result.rejected else default

    def trusts(self, kernel: HopperKernel) -> bool:
        return self._trusts(kernel)

    def latest(self, key: ProblemKey) -> TuningResult:
        self._refresh()
        return self._results.get(key, _UNTUNED)

    def describe(self) -> str:
        """All that steers `pick`."""
        self._refresh()
        return repr(sorted(self._results.items()))

    def add(self, key: ProblemKey, result: TuningResult) -> None:
        self._own[key] = result
        self._refresh()
        write_entry(self._key, json.dumps(list(self._results.items())).encode())

    def _from_library(self, problem: TuningProblem, name: str) -> Candidate | None:
        """A name holds the library's version, so another version has none like it."""
        with contextlib.suppress(DeviceError):
            if problem.library_alternatives and (library := self._device.library()):
                return next((c for c in problem.library_alternatives(library) if c.name == name), None)
        return None

    def _refresh(self) -> None:
        with self._lock:
            stored = []
            with contextlib.suppress(CompileError):  # the key needs NVRTC, and planning does not
                stored = json.loads(read_entry(self._key) or "[]")
            self._results = {ProblemKey(*key): TuningResult(*result) for key, result in stored} | self._own
            self._sizes = {key.size for key in self._results}

    @property
    def _key(self) -> str:
        return cache_key("tuning", repr(card_of(self._device)), sources_digest())


def card_of(device: Device) -> tuple[object, ...]:
    return device.name, device.architecture, device.multiprocessors, device.driver_version, nvrtc_version()


def _size(step: Step) -> int:
    return math.prod(step.output_shapes[0]) if step.output_shapes else 0


@functools.cache
def sources_digest() -> str:
    package = Path(__file__).parents[2]
    paths = (path for pattern in _SOURCES for path in sorted(package.glob(pattern)))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
