"""The benchmark's file, its order of work and its verdicts, with contenders that only name a time."""

import dataclasses
import json
import os
import shutil
import time
import warnings

import numpy as np
import pytest

from bench import cli
from bench.harness import record, schedule, targets
from bench.harness.checks import require_close
from bench.harness.record import Results
from bench.harness.rig import Rig
from bench.harness.rows import UNTUNED, Contender, Role, Row, Timing
from bench.harness.runners import Peer, Problem
from ep_cuda import TuningWarning
from ep_cuda.device.recording import RecordingDevice

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
CARD, FILE = "NVIDIA H100 80GB", "nvidia-h100-80gb.json"


def taking(name, ms):
    """`ms` may be a function, which is called in the contender's process."""
    role = Role.OURS if name == UNTUNED else Role.PEER
    return Contender(name, role, lambda rig: ms() if callable(ms) else ms)


def row_of(*contenders, name="net"):
    return Row("model", name, "fp16", contenders, Timing, {"batch": 1}, is_headline=True)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Without .git."""
    shutil.copytree(record.ROOT / "bench", tmp_path / "checkout" / "bench", ignore=lambda *_: ["results"])
    for folder in ("bench/results", "kernels"):
        (tmp_path / "checkout" / folder).mkdir(parents=True)
    monkeypatch.setattr(record, "ROOT", tmp_path / "checkout")
    monkeypatch.delenv("EP_CUDA_COMMIT", raising=False)
    return tmp_path / "checkout"


@pytest.fixture
def bench(checkout, tmp_path, monkeypatch):
    """Runs the command on a made-up card, and gives its status and its file."""
    device = RecordingDevice()
    device.name, device.memory_bytes = CARD, 80 << 30
    for module in ("cli", "harness.rig"):
        monkeypatch.setattr(f"bench.{module}.open_device", lambda *_: device)

    def run(rows, *options):
        monkeypatch.setattr(cli, "every_row", lambda rehearsal: rows)
        status = cli.main(["--out", str(tmp_path), *options])
        return status, json.loads((tmp_path / FILE).read_text())

    return run


def test_a_peer_without_a_time_is_recorded_with_the_reason(bench, capsys):
    right = np.float32([1, 2])

    def giving(name, output):
        def prepare(rig: Rig):
            problem = Problem(None, {}, lambda: right, "fp32", 0.01, str)
            return Peer(rig, problem, tuple, tuple, lambda: output).from_numpy().ms + 3

        return Contender(name, Role.PEER, prepare)

    row = row_of(
        taking(UNTUNED, 1.5),
        giving("torch-graph", right),
        giving("torch-compile", right + 1),
        taking("broken", lambda: 1 / 0),
        taking("crashing", lambda: os._exit(7)),
        taking("hanging", lambda: time.sleep(99)),
        dataclasses.replace(taking("elsewhere", 1), absence="it is not installed"),
    )
    status, saved = bench([row], "--contender-seconds", "2")
    (found,) = saved["rows"]
    assert (status, found["ours_ms"], list(found["peers_ms"])) == (0, 1.5, ["torch-graph"])
    assert found["missing"] == {
        "torch-compile": "wrong: an element is off by 1, and 0.02 is allowed",
        "broken": "failed: ZeroDivisionError: division by zero",
        "crashing": "failed: its process died (status 7). ",
        "hanging": "timed out: it needed more than 2 s",
        "elsewhere": "absent: it is not installed",
    }
    printed = capsys.readouterr().out
    assert "1.25 is NOT SETTLED without torch-compile" in printed and "meets" not in printed


def test_a_wrong_result_of_ours_fails_the_run_and_takes_the_earlier_time_away(bench):
    bench([row_of(taking(UNTUNED, 1.5))])
    wrong = taking(UNTUNED, lambda: require_close(np.float32([1, np.nan]), np.float32([1, 2]), 0.1))
    status, saved = bench([row_of(wrong), row_of(taking(UNTUNED, 2), name="other")])
    assert (status, [row["name"] for row in saved["rows"]]) == (1, ["other"])
    assert saved["rows_without_ours"][0]["missing"][UNTUNED].startswith("wrong")


def test_a_warning_of_ours_is_recorded_with_its_time(bench, capsys):
    ours = taking(UNTUNED, lambda: warnings.warn("mma.sync stands in", TuningWarning, stacklevel=1) or 1.5)
    assert bench([row_of(ours)])[1]["rows"][0]["warnings"] == {UNTUNED: ["mma.sync stands in"]}
    assert "ours-untuned warns: mma.sync stands in" in capsys.readouterr().out
    assert bench([row_of(taking(UNTUNED, 1))])[1]["rows"][0]["warnings"] == {}


def test_a_run_that_is_cut_off_goes_on_in_another_checkout(bench, checkout, tmp_path):
    def hang():
        shutil.copy(tmp_path / FILE, tmp_path / "meanwhile.json")
        time.sleep(99)

    first = row_of(taking(UNTUNED, 1.5), taking("torch-compile", hang), taking("torch-graph", 3))
    status, saved = bench([first], "--seconds", "3", "--jobs", "1")
    (meanwhile,) = json.loads((tmp_path / "meanwhile.json").read_text())["rows"]
    assert (meanwhile["ours_ms"], list(meanwhile["missing"])) == (1.5, ["torch-compile", "torch-graph"])
    reasons = [reason.partition(":")[0] for reason in saved["rows"][0]["missing"].values()]
    assert (status, saved["commit"], reasons) == (cli.UNFINISHED, "unknown", ["cut off", "not run"])

    (tmp_path / FILE).rename(checkout / "bench" / "results" / FILE)
    second = row_of(taking(UNTUNED, 9), taking("torch-compile", 2), taking("torch-graph", 3))
    status, saved = bench([second], "--missing")
    (found,) = saved["rows"]
    assert (status, saved["runs"], found["ours_ms"], found["missing"]) == (0, 2, 1.5, {})
    assert found["peers_ms"] == {"torch-compile": 2, "torch-graph": 3}


def test_a_time_is_kept_only_while_what_it_measured_is_unchanged(bench, checkout, monkeypatch):
    def times(ms):
        (found,) = bench([row_of(taking(UNTUNED, ms), taking("torch", ms))], "--missing")[1]["rows"]
        return found["ours_ms"], found["peers_ms"]["torch"]

    assert times(1) == times(2) == (1, 1)
    (checkout / "kernels" / "gemm.cu").write_text("faster")
    assert times(3) == (3, 1)
    monkeypatch.setattr(record, "_packages", lambda: {"torch": "99"})
    assert times(4) == (3, 4)
    (checkout / "bench" / "groups" / "gemm.py").write_text("another_group = True")
    assert times(5) == (3, 4)
    (checkout / "bench" / "models" / "bert.py").write_text("larger = True")
    assert times(6) == (6, 6)


def test_the_headline_starts_first_with_ours_and_then_the_slow_peers():
    rows = cli.every_row(rehearsal=False)
    entries = schedule.in_order(schedule.entries_for(rows, Results(), missing=False, kernels=False), 16)
    order = [(entry.steps[0][0].title, entry.contender.name) for entry in entries]
    five = [f"model {name}, batch {batch} fp16" for name in ("BERT-base", "ResNet-50") for batch in (1, 32)]
    five.append("decode SmolLM2-135M, batch 1 fp16")
    assert order[:5] == [(title, UNTUNED) for title in five]
    assert [title for title, name in order[:17] if "compile" in name] == [*five, five[-1]]
    assert all(("launches" in dict(entry.steps).values()) for entry in entries[:5])
    is_headline = [entry.steps[0][0].is_headline for entry in entries if not entry.contender.is_solitary]
    assert is_headline == sorted(is_headline, reverse=True)


def verdict(target, every_peers, *, installed=()):
    """Ours takes 1 ms in each of the target's first rows."""
    rows = [
        dataclasses.replace(row, contenders=[taking(name, 0) for name in installed])
        for row in cli.every_row(rehearsal=False)
    ]
    (covers,), results = (found.covers for found in targets.TARGETS if found.name == target), Results()
    for row, peers in zip(filter(covers, rows), every_peers, strict=False):
        for name, ms in {UNTUNED: 1, **peers}.items():
            results.add(row, taking(name, ms), Timing(ms))
        for contender in (
            Contender("ours-tuned", Role.TUNED, None),
            Contender("TensorRT", Role.CONTEXT, None),
        ):
            results.add(row, contender, Timing(0.01))
    (line,) = (line for line in targets.verdicts(rows, results) if line.startswith(f"{target}:"))
    return line


def torch(ms):
    return {"torch-compile": ms, "torch-graph": 99}


@pytest.mark.parametrize(
    ("target", "peers", "words"),
    [
        (
            "Headline models at batch 1",
            [torch(4), torch(1)],
            "2.00 times the fastest peer's speed, meets 1.25",
        ),
        ("Headline models at batch 1", [torch(4), {"torch-graph": 9}], "NOT SETTLED without torch-compile"),
        ("Headline models at batch 1", [torch(4)], "NOT SETTLED without ours"),
        ("Headline models at batch 1", [torch(1)], "NOT SETTLED without ours"),
        ("Headline models at batch 1", [{"torch": 1}] * 2, "MISSES 1.25"),
        ("Headline models at batch 1", [torch(4) | {"onnxruntime-gpu": 1}] * 2, "MISSES 1.25"),
        ("Headline models at batch 1", [{}, {}], "unmeasured"),
        ("Headline models at batch 32", [torch(1.05)] * 2, "MISSES 1.1"),
        ("All models at batch 32", [torch(1.2)] * 8, "meets 1.1 (8 of 8 rows"),
        ("A decoder's token", [{"transformers-graph": 3}], "NOT SETTLED without transformers-compile-graph"),
        (
            "The square GEMM in fp16",
            [{"cuBLAS": 0.89}],
            "MISSES 0.9 (1 of 1 rows; lowest: gemm MatMul 4096x4096x4096",
        ),
        ("Attention", [{"SDPA": 2, "SDPA-cudnn": 0.91}] * 4, "meets 0.9"),
        ("Attention", [{"SDPA": 2}] * 4, "NOT SETTLED without SDPA-cudnn"),
        ("Each elementwise kernel", [{"copy": 2}, {"copy": 0.8}], "MISSES 0.9"),
    ],
)
def test_the_verdicts(target, peers, words):
    assert words in verdict(target, peers)


def test_onnxruntime_is_required_where_it_is_installed():
    line = verdict("Headline models at batch 1", [torch(4)] * 2, installed=["onnxruntime-gpu-graph"])
    assert "NOT SETTLED without onnxruntime-gpu-graph" in line


def test_each_required_peer_is_a_contender_in_its_targets_rows():
    for target in targets.TARGETS:
        rows = list(filter(target.covers, cli.every_row(rehearsal=False)))
        assert rows and all({*target.required} <= {peer.name for peer in row.contenders} for row in rows)
