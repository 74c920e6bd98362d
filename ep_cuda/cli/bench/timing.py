"""The measurements of `ep-cuda bench`."""

import contextlib
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ep_cuda.cli.common.progress import counting
from ep_cuda.executor.program.run import Watcher
from ep_cuda.executor.report.profile import (
    GraphTimer,
    Profile,
    TimedLaunch,
    TimedRun,
    launch_in_ranges,
    nvtx_range,
)
from ep_cuda.session import InferenceSession

_AIMED_MILLISECONDS, _FEWEST_RUNS, _MOST_RUNS = 2000, 3, 1000
_MOST_WATCHED_RUNS = 10


class Bench:
    def __init__(self, session: InferenceSession, feeds: Mapping[str, Any], *, nvtx: bool) -> None:
        self._session, self._feeds, self._nvtx = session, feeds, nvtx

    def whole_runs(self, count: int, label: str) -> list[float]:
        """Milliseconds for each, as a caller sees them: from host arrays to host arrays."""
        return [self._whole_run(label) for _ in counting(range(count), label.capitalize())]

    def runs_in_threads(self, count: int, threads: int, label: str) -> tuple[list[float], float]:
        """Each thread makes `count` runs. Gives the milliseconds of each, and the seconds of them all."""
        go, stop = threading.Event(), threading.Event()

        def work() -> list[float]:
            go.wait()
            try:
                return [self._whole_run(label) for _ in range(count) if not stop.is_set()]
            except BaseException:
                stop.set()
                raise

        with ThreadPoolExecutor(threads) as pool:
            try:
                futures = [pool.submit(work) for _ in range(threads)]
                start = time.perf_counter()
                go.set()
                times = [ms for future in futures for ms in future.result()]
                return times, time.perf_counter() - start
            finally:  # Ctrl-C reaches only this thread
                stop.set()
                go.set()

    def device_times(self, runs: int) -> list[float]:
        """Milliseconds for each run's launches, replayed as graphs, without transfers and host work."""
        timer, times = GraphTimer(self._session._executor), []
        for _ in counting(range(min(runs, _MOST_WATCHED_RUNS)), "Timing the device"):
            timer.milliseconds = 0.0
            self._watch(timer, "device time")
            times.append(timer.milliseconds)
        return times

    def profile(self, runs: int) -> Profile:
        profile = Profile(self._session._executor)
        for _ in counting(range(min(runs, _MOST_WATCHED_RUNS)), "Timing each kernel"):
            with profile.recording() as watcher:
                self._watch(watcher, "kernel times")
        return profile

    def label_launches(self) -> None:
        self._watch(launch_in_ranges, "launches by node")

    def _whole_run(self, label: str) -> float:
        with self._range(label):
            start = time.perf_counter()
            self._session.run(None, self._feeds)
            return 1000 * (time.perf_counter() - start)

    def _watch(self, watcher: Watcher | None, label: str) -> None:
        with self._range(label):
            self._session._executor.run(None, self._feeds, watcher=watcher)

    def _range(self, label: str) -> contextlib.AbstractContextManager[None]:
        return nvtx_range(label) if self._nvtx else contextlib.nullcontext()


def runs_to_make(milliseconds: float) -> int:
    return max(_FEWEST_RUNS, min(_MOST_RUNS, int(_AIMED_MILLISECONDS / max(milliseconds, 1e-3))))


def spread(times: Sequence[float]) -> dict[str, float]:
    return {
        "median": statistics.median(times),
        "min": min(times),
        "p95": float(np.percentile(times, 95)),
        "mean": statistics.fmean(times),
    }


def launch_medians(runs: Sequence[TimedRun]) -> list[dict[str, Any]]:
    """Where data decides the program, runs may differ. Only those that are like the last one count."""

    def form(launch: TimedLaunch) -> dict[str, Any]:
        return {key: getattr(launch, key) for key in ("kernel", "nodes", "grid", "block")}

    forms = list(map(form, runs[-1].launches))
    alike = [run.launches for run in runs if list(map(form, run.launches)) == forms]
    return [
        entry | {"ms": statistics.median(launch.duration_us for launch in launches) / 1000}
        for entry, *launches in zip(forms, *alike, strict=True)
    ]


def by_kernel(launches: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The slowest first."""
    groups = defaultdict(list)
    for launch in launches:
        groups[launch["kernel"]].append(launch)
    total = sum(launch["ms"] for launch in launches)
    kernels = [
        {
            "kernel": kernel,
            "launches": len(group),
            "ms": (ms := sum(launch["ms"] for launch in group)),
            "share": ms / total if total else 0.0,
            "slowest_nodes": max(group, key=lambda launch: launch["ms"])["nodes"],
        }
        for kernel, group in groups.items()
    ]
    return sorted(kernels, key=lambda entry: -entry["ms"])
