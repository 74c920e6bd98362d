"""`ep-cuda bench` over several shapes and numbers of threads."""

import itertools
import os
import signal
import threading
import time

import pytest

from ep_cuda import InferenceSession
from ep_cuda.cli.bench.timing import Bench
from ep_cuda.cli.inputs.ranges import expand_ranges
from tests.cli.commands import document, failure, invoke, saved
from tests.mocks.mock_cupy import MockCuda
from tests.models import build, random

MODEL = build("y = Neg(x)", {"x": random((3, 16))}, shapes={"x": ["batch", "width"]})


@pytest.fixture
def bench(tmp_path, no_dry_runs):
    return "bench", saved(MODEL, tmp_path), "--runs", 2, "--warmup", 1


def before_each_run(monkeypatch, action):
    run = InferenceSession.run
    monkeypatch.setattr(InferenceSession, "run", lambda *call: (action(call[2]), run(*call))[1])


@pytest.mark.parametrize(
    ("written", "sizes"),
    [
        ("8", "8"),
        ("32, 1,8,1", "32 1 8"),
        ("1..3,8", "1 2 3 8"),
        ("0..10:4", "0 4 8 10"),
        ("1..8:x2", "1 2 4 8"),
        ("3..100:x4", "3 12 48 100"),
        ("1x3x8,2x3x16", "1x3x8 2x3x16"),
    ],
)
def test_the_forms_of_a_range(written, sizes):
    assert expand_ranges([f"a=b={written}"]) == [(f"a=b={size}",) for size in sizes.split()]


def test_each_combination_has_a_row_and_builds_its_program_once(bench, monkeypatch):
    MockCuda().install(monkeypatch)
    fed = []
    before_each_run(monkeypatch, lambda feeds: fed.append(feeds["x"].shape))
    found = document(*bench, "--range", "batch=1,3", "--range", "width=16..32:x2", "--threads", "1,2")
    shapes = list(itertools.product([1, 3], [16, 32]))
    assert [
        (row["sizes"], row["inputs"][0]["shape"], row["threads"], row["runs"], row["programs_built"])
        for row in found["rows"]
    ] == [
        ({"batch": batch, "width": width}, [batch, width], threads, 2 * threads, int(threads == 1))
        for batch, width in shapes
        for threads in (1, 2)
    ]
    assert fed == [shape for shape in shapes for _ in range((1 + 3) + (1 + 2 * 3))]
    assert (found["is_gpu"], found["stats"]["runs"], found["stats"]["programs_built"]) == (True, len(fed), 4)


def test_the_threads_run_at_once(bench, monkeypatch):
    """Sleeping takes at least as long as asked, so these bounds hold on any machine."""
    together, calls = threading.Barrier(4, timeout=60), itertools.count()
    before_each_run(monkeypatch, lambda _: (next(calls) and together.wait(), time.sleep(0.02)))
    (row,) = document(*bench, "-p", "cpu", "--threads", 4)["rows"]
    times = row["run_ms"]
    assert row["first_run_ms"] >= 20 and 20 <= times["min"] <= times["median"] <= times["p95"] <= times["p99"]
    assert 0 < row["runs_per_second"] <= 4 * 1000 / times["mean"]


def test_a_rows_figures(bench, monkeypatch):
    monkeypatch.setattr(Bench, "runs_in_threads", lambda *_: (list(range(101)), 0.5))
    (row,) = document(*bench, "-p", "cpu", "--threads", 2)["rows"]
    assert row["run_ms"] == {"median": 50, "min": 0, "p95": 95, "mean": 50, "p99": 99}
    assert (row["runs"], row["runs_per_second"]) == (101, 202)


def test_the_table_names_whole_shapes_and_the_device(bench):
    shown = invoke(*bench, "-p", "cpu", "--range", "x=1x16,3x32").stdout
    lines = [line.split() for line in shown.splitlines()]
    assert " ".join(lines[3]) == "x threads first run median p95 p99 runs/s programs built"
    assert [line[:2] for line in lines[5:7]] == [["1x16", "1"], ["3x32", "1"]]
    assert "cpu ms" in shown and "nothing about a GPU" in shown


def test_a_note_is_not_repeated_for_each_row(bench):
    assert invoke(*bench, "-p", "cpu", "--range", "batch=1..3").stderr.count("Taking 1 for 'width'") == 1


def test_a_shape_that_does_not_fit_costs_only_its_row(bench):
    arguments = (
        *bench,
        "-p",
        "emulator",
        "-s",
        "width=16",
        "--range",
        "batch=1,100000,3",
        "--memory-limit",
        "1MB",
    )
    rows = document(*arguments, status=1)["rows"]
    assert [("run_ms" in row, "error" in row) for row in rows] == [
        (True, False),
        (False, True),
        (True, False),
    ]
    result = invoke(*arguments)
    assert "failed" in result.stdout and f"batch=100000, threads=1: {rows[1]['error']}" in result.stderr
    assert "--memory-limit" in rows[1]["error"]


def test_ctrl_c_stops_all_threads(bench, monkeypatch, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    calls, threads = itertools.count(), threading.active_count()
    before_each_run(monkeypatch, lambda _: next(calls) == 20 and os.kill(os.getpid(), signal.SIGINT))
    assert failure(*bench, "-p", "cpu", "--threads", 4, "--runs", 10**6, status=130) == "Interrupted."
    assert next(calls) < 10**6 and threading.active_count() <= threads


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        *(
            (["--range", written], 2, "batch=1,8,32")
            for written in (
                "batch",
                "=1",
                "batch=",
                "batch=1,",
                "batch=8..1",
                "batch=0..8:x2",
                "batch=1..8:x1",
            )
        ),
        (["--range", "batch=1..99999999999"], 2, "more than 1,000,000 shapes"),
        (["--range", "bacth=1,2"], 1, "Did you mean 'batch'?"),
        (["--range", "batch=1,2", "-s", "batch=7"], 1, "'batch' is given twice"),
        *((["--threads", written], 2, "from 1 to 1024") for written in ("0", "", "2,many", "5000")),
        (["--threads", "2", "--all"], 2, "leave out --trace and --all"),
    ],
)
def test_mistakes(bench, options, status, words):
    assert words in failure(*bench, "-p", "cpu", *options, status=status)
