"""On a GPU, each Hopper kernel is compared once with the plain kernel before it serves.

A wrong descriptor gives wrong numbers without an error, and only a card can show that. The verdict is kept in
the disk cache, for one kind of card, driver and compiler.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ep_cuda.core.errors import FatalDeviceError, OutOfMemoryError, TuningWarning
from ep_cuda.device.cache import cache_key, read_entry, write_entry
from ep_cuda.device.dlpack import CUDA
from ep_cuda.device.kernel import Kernel
from ep_cuda.executor.runtime.storage import Allocator
from ep_cuda.executor.tuning.candidates import FAILED, CandidateLaunches, record_candidates
from ep_cuda.executor.tuning.checking import check_alternatives
from ep_cuda.executor.tuning.harness import Harness
from ep_cuda.executor.tuning.record import card_of, sources_digest
from ep_cuda.registry.base.candidates import HopperKernel
from ep_cuda.registry.base.step import SegmentRecording, Step
from ep_cuda.registry.base.target import Target

# Why each kernel is rejected, or "", by its key. They hold even if the cache cannot be written.
_verdicts: dict[str, str] = {}
_one_at_a_time = threading.RLock()


def candidates_of(kernel: HopperKernel, target: Target) -> CandidateLaunches:
    """As for one multiprocessor, so that a persistent block walks several tiles."""
    step = Step(
        "", 0, {}, (), (), replace(target, multiprocessors=1), recording=SegmentRecording(), label="a trial"
    )
    problem = kernel.trial(step)
    return record_candidates(step, problem, problem.alternatives)


def kernels_for_trials(kernels: Iterable[Kernel], target: Target) -> list[Kernel]:
    """All that the trials of the Hopper kernels among these launch."""
    trials = (candidates_of(kernel, target) for kernel in kernels if isinstance(kernel, HopperKernel))
    return [launch.kernel for trial in trials for launches in trial.launches.values() for launch in launches]


class Trials:
    """One session's view of the verdicts."""

    def __init__(self, allocator: Allocator, target: Target) -> None:
        self._allocator, self._device, self._target = allocator, allocator.device, target
        self._trusted: dict[HopperKernel, bool] = {}
        self._is_postponed = False

    @contextlib.contextmanager
    def postponed(self) -> Iterator[None]:
        """For plans that will not run."""
        self._is_postponed = True
        try:
            yield
        finally:
            self._is_postponed = False

    def load(self, kernels: list[Kernel]) -> None:
        """Loads them, and runs the trials that are due, so that no run waits for one."""
        self._device.load([*kernels, *kernels_for_trials(self.untried(kernels), self._target)])
        for kernel in self._subject_to_trial(kernels):
            self.trusts(kernel)

    def untried(self, kernels: Iterable[Kernel]) -> list[HopperKernel]:
        return [k for k in self._subject_to_trial(kernels) if self._known(self._key(k)) is None]

    def _subject_to_trial(self, kernels: Iterable[Kernel]) -> list[HopperKernel]:
        return [k for k in kernels if isinstance(k, HopperKernel)] if self._device.is_card else []

    def trusts(self, kernel: HopperKernel) -> bool:
        if self._is_postponed or self._device.dlpack_device[0] != CUDA:
            return True
        if kernel not in self._trusted:
            try:
                with _one_at_a_time:
                    known = self._known(key := self._key(kernel))
                    why = self._run_trial(kernel, key) if known is None else known
            except OutOfMemoryError:  # a later program may have the room
                self._warn(kernel, "there is no memory for its trial")
                return False
            self._trusted[kernel] = not why
            if why:
                self._warn(kernel, why)
        return self._trusted[kernel]

    def _warn(self, kernel: HopperKernel, why: str) -> None:
        message = f"On this {self._device.name}, mma.sync stands in for {kernel.expression}: {why}."
        warnings.warn(message, TuningWarning, stacklevel=3)

    def _key(self, kernel: HopperKernel) -> str:
        return cache_key(
            "tuning", repr(card_of(self._device)), sources_digest(), kernel.source.text, kernel.expression
        )

    @staticmethod
    def _known(key: str) -> str | None:
        if key not in _verdicts and (entry := read_entry(key)) is not None:
            _verdicts[key] = entry.decode()
        return _verdicts.get(key)

    def _run_trial(self, kernel: HopperKernel, key: str) -> str:
        candidates = candidates_of(kernel, self._target)
        rejected, name = candidates.failures, candidates.problem.alternatives[0].name
        try:
            with Harness(
                candidates, self._allocator, self._device.create_stream(), has_cold_weights=False
            ) as harness:
                if name in candidates.launches and not harness.has_room_for(name):
                    raise OutOfMemoryError("There is no room for a trial.")
                check_alternatives(harness, candidates.problem, [name], rejected)
        except FatalDeviceError as error:
            if name not in rejected:
                raise
            _remember(key, rejected[name])
            raise FatalDeviceError(
                f"{error} It arose in the trial of {kernel.expression}, which later processes leave out."
            ) from error
        why = rejected.get(name, "")
        if not why.startswith(FAILED):  # a call that CUDA refused may work another time
            _remember(key, why)
        return why


def _remember(key: str, why: str) -> None:
    _verdicts[key] = why
    write_entry(key, why.encode())
