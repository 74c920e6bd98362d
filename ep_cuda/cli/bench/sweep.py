"""`ep-cuda bench` with --range or --threads: a row for each shape and number of threads."""

import contextlib
import io
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ep_cuda.cli.bench.timing import Bench, runs_to_make, spread
from ep_cuda.cli.common.options import InputOptions
from ep_cuda.cli.common.progress import counting
from ep_cuda.cli.common.summaries import summarise_inputs
from ep_cuda.cli.inputs.feeds import make_feeds
from ep_cuda.core.errors import Error
from ep_cuda.session import InferenceSession


class Sweep:
    """All rows share the session, as a server's requests would."""

    def __init__(
        self, session: InferenceSession, inputs: InputOptions, runs: int | None, warmup: int, *, nvtx: bool
    ) -> None:
        self._session, self._inputs = session, inputs
        self._runs, self._warmup, self._nvtx = runs, warmup, nvtx
        self._has_made_feeds = False

    def rows(self, shapes: Sequence[Sequence[str]], threads: Sequence[int]) -> Iterator[dict[str, Any]]:
        """A row that fails, as for lack of memory, has an `error` and costs the others nothing."""
        for sizes in counting(shapes, "Shapes"):
            for count in threads:
                row: dict[str, Any] = {"sizes": _by_name(sizes), "threads": count}
                try:
                    row |= self._measure(sizes, count)
                except Error as error:
                    if not self._has_made_feeds:  # the options are at fault
                        raise
                    row["error"] = str(error)
                yield row

    def _measure(self, sizes: Sequence[str], threads: int) -> dict[str, Any]:
        inputs = replace(self._inputs, shapes=[*(self._inputs.shapes or ()), *sizes])
        # Each row would repeat the notes.
        with contextlib.redirect_stderr(io.StringIO() if self._has_made_feeds else sys.stderr):
            feeds, origins = make_feeds(self._session, inputs)
        self._has_made_feeds = True
        timed, built = Bench(self._session, feeds, nvtx=self._nvtx), self._session.stats()["programs_built"]
        (first_ms,) = timed.whole_runs(1, "first run")
        warm, _ = timed.runs_in_threads(self._warmup, threads, "warm-up")
        runs = self._runs or runs_to_make(statistics.median(warm))
        times, seconds = timed.runs_in_threads(runs, threads, "timed run")
        return {
            "inputs": summarise_inputs(feeds, origins),
            "first_run_ms": first_ms,
            "runs": len(times),
            "run_ms": spread(times) | {"p99": float(np.percentile(times, 99))},
            "runs_per_second": len(times) / seconds,
            "programs_built": self._session.stats()["programs_built"] - built,
        }


def _by_name(sizes: Sequence[str]) -> Mapping[str, int | list[int]]:
    pairs = (size.rpartition("=") for size in sizes)
    return {name: list(map(int, size.split("x"))) if "x" in size else int(size) for name, _, size in pairs}
