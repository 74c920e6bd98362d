"""Autotunes each problem: checks its candidates against the plain kernel, and then times them."""

import contextlib
import math
import statistics
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ep_cuda.core.errors import CompileError, TuningWarning
from ep_cuda.device.interface import Device
from ep_cuda.executor.runtime.lease import Lease
from ep_cuda.executor.session_lock import SessionLock
from ep_cuda.executor.tuning.candidates import CandidateLaunches
from ep_cuda.executor.tuning.checking import check_alternatives
from ep_cuda.executor.tuning.cold_weights import outgrows_l2
from ep_cuda.executor.tuning.harness import Harness
from ep_cuda.executor.tuning.record import ProblemKey, TuningCache, TuningResult

# A sample repeats the launches until the microseconds that its graph and events take no longer matter.
_SAMPLE_MS, _MOST_REPEATS = 1.0, 200
_WARM_UPS, _SAMPLES = 1, 5

# Two tunings at once would time each other.
_one_at_a_time = threading.Lock()


def tune(
    problems: Mapping[ProblemKey, CandidateLaunches], cache: TuningCache, device: Device, lock: SessionLock
) -> list[dict[str, Any]]:
    """Adds each result to the tuning cache as it is reached. The session's runs go on between problems."""
    given = {tensor.buffer for candidates in problems.values() for tensor in candidates.given}
    problems = {key: found for key, found in problems.items() if len(found.launches) > 1 or found.failures}
    with contextlib.suppress(CompileError):  # whose it was comes out when each is loaded alone
        every = (launches for candidates in problems.values() for launches in candidates.launches.values())
        device.load([launch.kernel for launches in every for launch in launches])

    shortages: dict[ProblemKey, str | None] = {}

    def tune_locked(_: object, lease: Lease, key: ProblemKey, rejected: dict[str, str]) -> dict[str, Any]:
        is_cold = outgrows_l2(
            device, sum(buffer.nbytes for buffer in given.union(lease.pool.shared.weights.addresses))
        )
        with Harness(
            problems[key], lease.pool.shared.allocator, lease.stream, has_cold_weights=is_cold
        ) as harness:
            summary = _tune_one(key, problems[key], harness, cache, rejected)
        shortages[key] = harness.shortage
        return summary

    def warn(message: str) -> None:
        warnings.warn(message, TuningWarning, stacklevel=5)

    summaries = []
    for key, candidates in problems.items():
        rejected = dict(candidates.failures)
        try:
            with _one_at_a_time:
                summaries.append(lock.take(tune_locked, key, rejected, is_exclusive=True))
        finally:
            for name, why in rejected.items():
                warn(f"The candidate {name!r} for {key.description} is rejected: {why}.")
            if shortage := shortages.get(key):
                warn(f"{key.description} was timed with its weights in the L2 cache. {shortage}")
    return summaries


def _tune_one(
    key: ProblemKey,
    candidates: CandidateLaunches,
    harness: Harness,
    cache: TuningCache,
    rejected: dict[str, str],
) -> dict[str, Any]:
    ranking, earlier = cache.latest(key)
    rejected |= earlier  # these stand, since a race may not show twice
    try:
        names = [name for name in candidates.launches if harness.has_room_for(name)]
        check_alternatives(harness, candidates.problem, names[1:], rejected)
        times = _time(harness, [name for name in names if name not in rejected])
        ranking = sorted(times, key=times.__getitem__)
    finally:
        cache.add(key, TuningResult([name for name in ranking if name not in rejected], rejected))
    return {
        "problem": key.description,
        "milliseconds": {name: times.get(name) for name in candidates.launches if name not in rejected},
        "winner": ranking[0],
        "rejected": dict(rejected),
    }


def _repeats(harness: Harness, names: Sequence[str]) -> int:
    graphs = [harness.capture(name, 1) for name in names]
    quickest = min(map(harness.elapsed_ms, graphs * 2))  # twice, since a graph's first launch also uploads it
    return math.ceil(_SAMPLE_MS / max(quickest, _SAMPLE_MS / _MOST_REPEATS))


def _time(harness: Harness, names: Sequence[str]) -> dict[str, float]:
    """The median milliseconds of each. They alternate, so that a drifting clock favours none."""
    repeats = _repeats(harness, names)
    harness.make_room_for(repeats)
    graphs = {name: harness.capture(name, repeats) for name in names}
    samples: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(_WARM_UPS + _SAMPLES):
        for name, graph in graphs.items():
            samples[name].append(harness.elapsed_ms(graph))
    return {name: statistics.median(found[_WARM_UPS:]) / repeats for name, found in samples.items()}
