"""Group `threads`: one session's throughput at batch 1 from several threads, beside that from one."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from bench.groups import inference
from bench.groups.inference import Workload
from bench.harness.rig import Rig, SessionOn, launch_nothing
from bench.harness.rows import FROM_ONE_THREAD, UNTUNED, Contender, Role, Row, Timing
from ep_cuda.core.dtypes import Array

THREADS = 8
_PRECISION = "tf32"
_REHEARSED_TOKENS = 8
# For each sentence, in one sample. Beside so many, starting the threads and their uneven ends count little.
_RUNS, _REHEARSED_RUNS = 64, 2


class Callers:
    """Threads that share out the same runs, of as many sentences as there are threads at most."""

    def __init__(self, workload: Workload, threads: int, rig: Rig) -> None:
        self._rig, self._threads = rig, threads
        self._runs = _REHEARSED_RUNS if rig.rehearsal else _RUNS
        self._problem = workload.pose(_PRECISION, THREADS, rig)
        self._feeds = [
            {name: batch[number : number + 1] for name, batch in self._problem.feeds.items()}
            for number in range(THREADS)
        ]
        self.session = SessionOn(rig.device, self._problem.model, _PRECISION)
        self.session.run_watched(self._feeds[0], launch_nothing)

    def measure(self) -> Timing:
        """The wall-clock time for a run. Every result is checked first, and the last timed ones again."""
        expected, last = self._problem.expected, {}

        def check(number: int, output: Array) -> None:
            self._problem.check(output, expected[number : number + 1], self._problem.tolerance)

        def call_and_keep(number: int) -> list[Array]:
            return [self.session.run(None, self._feeds[number])[0] for _ in range(self._runs)]

        def call(number: int) -> None:
            for _ in range(self._runs):
                last[number] = self.session.run(None, self._feeds[number])[0]

        with self._rig.turn(), ThreadPoolExecutor(self._threads) as pool:
            for number, outputs in enumerate(list(pool.map(call_and_keep, range(THREADS)))):
                for output in outputs:
                    check(number, output)
            ms = self._rig.wall_ms(lambda: list(pool.map(call, range(THREADS)))) / (THREADS * self._runs)
        for number, output in last.items():
            check(number, output)
        return Timing(ms, f"{1000 / ms:,.0f} sentences/s")


def rows(rehearsal: bool) -> Iterator[Row]:
    workload, *_ = inference.workloads(
        _REHEARSED_TOKENS if rehearsal else inference.TOKENS, rehearsal=rehearsal
    )
    contenders = (
        Contender(UNTUNED, Role.OURS, functools.partial(Callers, workload, THREADS)),
        Contender(FROM_ONE_THREAD, Role.PEER, functools.partial(Callers, workload, 1)),
    )
    keys: dict[str, str | int] = {"batch": 1, "threads": THREADS}
    yield Row("threads", workload.name, _PRECISION, contenders, Callers.measure, keys, is_headline=True)
