"""The benchmark's row of several threads on one session."""

import contextlib
import itertools
import threading

import pytest

from bench import cli
from bench.groups import threads
from bench.harness import summary, targets
from bench.harness.checks import CheckError
from bench.harness.record import Results
from bench.harness.rig import Rig
from bench.harness.rows import Timing
from tests.bench.test_benchmark import pytestmark, rehearse  # noqa: F401
from tests.mocks.mock_cupy import MockCuda

TARGET = "Eight threads on one session beside one thread: "
(ROW,) = (row for row in cli.every_row(rehearsal=False) if row.group == "threads")


def prepared(number, folder, *, rehearsal=True):
    (row,) = threads.rows(rehearsal=True)
    return row.contenders[number].prepare(Rig(contextlib.nullcontext, folder, rehearsal=rehearsal))


@pytest.mark.full
def test_a_rehearsal(capsys):
    printed = rehearse(capsys, "--headline", "--rows", "threads")
    assert all(f"threads tiny, batch 1 tf32: ours-{side} " in printed for side in ("untuned", "one-thread"))
    assert TARGET in printed and f"{TARGET}unmeasured" not in printed


@pytest.mark.full
@pytest.mark.parametrize(("contender", "count"), [(0, 8), (1, 1)])
def test_each_side_has_its_threads_in_one_session_at_once(contender, count, tmp_path, monkeypatch):
    MockCuda().install(monkeypatch)
    monkeypatch.setattr(threads, "_RUNS", 2)
    monkeypatch.setattr("bench.harness.rig._SAMPLES", 1)
    callers, seen = prepared(contender, tmp_path, rehearsal=False), set()
    run, together = callers.session.run, threading.Barrier(count, timeout=60)

    def watched(names, feeds):
        together.wait()
        seen.add((threading.get_ident(), len(feeds["input_ids"])))
        return run(names, feeds)

    callers.session.run = watched
    assert callers.measure().ms > 0
    assert [batch for _, batch in seen] == [1] * count


@pytest.mark.full
@pytest.mark.parametrize("spoilt", [range(3, 4), range(16, 32)], ids=["one before the timing", "the timed"])
def test_another_threads_result_fails_the_check(spoilt, tmp_path):
    callers, calls = prepared(0, tmp_path), itertools.count()
    run, (first, second, *_) = callers.session.run, callers._feeds

    def mixed_up(names, feeds):
        return run(names, (second if feeds is first else first) if next(calls) in spoilt else feeds)

    callers.session.run = mixed_up
    with pytest.raises(CheckError, match="off by"):
        callers.measure()


@pytest.mark.parametrize(
    ("times", "words"),
    [((), "unmeasured"), ((2,), "unmeasured"), ((2, 5), "meets 2.5"), ((2, 4.9), "MISSES 2.5")],
)
def test_the_verdict(times, words):
    results = Results()
    for contender, ms in zip(ROW.contenders, times, strict=False):
        results.add(ROW, contender, Timing(ms))
    (line,) = (line for line in targets.verdicts([ROW], results) if line.startswith(TARGET))
    assert words in line and ROW.title == "threads MiniLM, batch 1 tf32"


def test_a_wrong_result_from_one_thread_is_our_failure():
    results = Results()
    results.fail(ROW, ROW.contenders[1].name, "wrong: an element is off")
    assert summary.failures([ROW], results) == [ROW.title]
