"""The benchmark: rehearsed on the emulator, with its file and its verdicts."""

import dataclasses
import json

import numpy as np
import pytest

from bench import cli, decode, decode_peers, decoders, long_graphs, record, resnet, targets
from bench.checks import CheckError, require_close
from bench.record import ResultsFile, Row, Timing, results_path
from bench.rig import Contender, Problem, Rig

CARD = "NVIDIA H100 80GB"


def rehearse(capsys, *arguments):
    assert cli.main([*arguments, "--rehearse"]) == 0
    printed = capsys.readouterr().out
    assert "not GPU figures" in printed and " failed" not in printed
    return printed


def model_row(name="net", batch=1, ours_ms=1.5):
    return Row("model", name, "fp16", lambda: Timing(ours_ms, {"torch": 2.0}), {"batch": batch})


@pytest.fixture
def open_results(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "ROOT", tmp_path / "checkout")

    def opened(commit="abc", out=tmp_path):
        monkeypatch.setenv("EP_CUDA_COMMIT", commit)
        return ResultsFile(results_path(out, CARD), CARD)

    return opened


def test_a_rehearsal_runs_the_chosen_rows_and_saves_nothing(tmp_path, capsys):
    printed = rehearse(capsys, "--rows", "Softmax fp32|x32 fp16|tiny, batch 1 fp16", "--out", str(tmp_path))
    assert all(word in printed for word in ("GB/s", "TFLOP/s", "sentences/s", "ours-untuned", "Batch 1,"))
    assert "images/s" not in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.full
def test_a_rehearsal_of_every_row(capsys):
    printed = rehearse(capsys)
    assert (printed.count("sentences/s"), printed.count("images/s"), printed.count("OP/s")) == (4, 4, 5)
    assert printed.count("geometric mean of 4 rows") == 2


@pytest.mark.full
def test_a_rehearsal_of_decoding(capsys):
    printed = rehearse(capsys, "decode")
    assert all(
        word in printed for word in ("tokens/s", "; onnxruntime-gpu-graph ", "A token of tiny decoder")
    )


@pytest.mark.full
def test_a_rehearsal_of_scaling(capsys):
    printed = rehearse(capsys, "scale")
    assert (printed.count("| 15 times, "), printed.count("| 1.3 times, ")) == (len(long_graphs.FORMS), 2)


@pytest.mark.full
def test_a_rehearsal_of_endurance(capsys):
    assert rehearse(capsys, "endurance").count("after closing | 0 bytes | 0 bytes, met") == 2


@pytest.mark.full
def test_a_rehearsal_of_traffic(capsys):
    printed = rehearse(capsys, "traffic")
    assert printed.count("Traffic of ") == printed.count("| all | ") == 5
    assert all(f"| {kernel} | " in printed for kernel in ("matmul_mma", "conv_mma", "matvec", "attend_token"))


def test_a_generator_that_forgets_its_cache_is_not_timed():
    weights = decoders.decoder_weights(decoders.TINY)
    text = decode.oracles_text(decoders.TINY, weights, 2, 2)
    generator = decode_peers.PEERS["onnxruntime-gpu"](Rig(rehearsal=True), decoders.TINY, weights, 4, False)
    text.check(generator)
    step = generator.step
    generator.step = lambda token: generator.restart() or step(token)
    with pytest.raises(CheckError, match="off by"):
        text.check(generator)


def test_the_times_of_single_kernels(capsys):
    printed = rehearse(capsys, "model", "--rows", "tiny, batch 1 fp16", "--kernels")
    assert "share  kernel" in printed and "MatMul_" in printed and "torch" not in printed


def test_a_pattern_that_matches_no_row_fails_and_lists_them(capsys):
    assert cli.main(["model", "--rehearse", "--rows", "GPT"]) == 1
    assert "model tiny ResNet, batch 32 tf32" in capsys.readouterr().err


def test_a_peer_that_is_wrong_or_breaks_is_left_out():
    right = np.float32([1, 2])
    peers = {
        "wrong": lambda: Contender(lambda: None, lambda: right + 1),
        "broken": lambda: 1 / 0,
        "right": lambda: Contender(lambda: None, lambda: right),
    }
    times, absent = Rig(rehearsal=True).time_peers(peers, Problem(None, {}, right, "fp32", 0.01))
    assert list(times) == ["right"]
    assert "off by" in absent["wrong"] and "ZeroDivisionError" in absent["broken"]


def test_each_row_is_saved_as_it_finishes_and_a_wrong_result_is_not(tmp_path, open_results):
    results, saved_meanwhile = open_results(), []

    def wrong():
        saved_meanwhile.extend(json.loads(results.path.read_text())["rows"])
        require_close(np.float32([1, np.nan]), np.float32([1, 2]), 0.1)

    last = Row("model", "net", "tf32", lambda: Timing(3, {}, context_ms={"TensorRT": 1}), {"batch": 1})
    failed = cli.measure_rows([model_row(), Row("gemm", "wrong", "fp32", wrong), last], results)
    row = {"group": "model", "name": "net", "precision": "fp16", "batch": 1, "ours_ms": 1.5}
    row["peers_ms"] = {"torch": 2.0}
    saved = json.loads((tmp_path / "nvidia-h100-80gb.json").read_text())
    assert (failed, saved_meanwhile, saved["rows"][0]) == (["gemm wrong fp32"], [row], row)
    assert saved["rows"][1]["context_ms"] == {"TensorRT": 1}
    assert list(saved) == ["gpu", "driver", "commit", "rows"]


def test_a_later_run_adds_to_the_rows_of_the_same_commit(open_results):
    cli.measure_rows([model_row(), model_row(batch=32)], open_results(out=None))  # as if checked in
    cli.measure_rows([model_row(ours_ms=1.0)], open_results())
    cli.measure_rows([model_row("other")], open_results())
    found = [(row["name"], row["batch"], row["ours_ms"]) for row in open_results().rows]
    assert found == [("net", 1, 1.0), ("net", 32, 1.5), ("other", 1, 1.5)]
    assert open_results("another").rows == []
    cli.measure_rows([model_row()], open_results("unknown"))
    assert open_results("unknown").rows == []


def test_the_verdicts_are_geometric_means_against_the_fastest_peer():
    common = {"group": "model", "name": "net", "precision": "fp16", "ours_ms": 2}
    rows = [
        common | {"batch": 1, "peers_ms": {"torch": 99, "onnxruntime-gpu": 8}, "context_ms": {"TensorRT": 1}},
        common | {"batch": 1, "peers_ms": {"torch": 2}},
        common | {"batch": 1, "peers_ms": {}},
        common | {"batch": 32, "peers_ms": {"torch": 1}},
        common | {"group": "gemm", "name": "MatMul 4096x4096x4096", "peers_ms": {"cuBLAS": 1.3}},
        common | {"group": "decode", "batch": 1, "peers_ms": {"transformers": 9, "onnxruntime-gpu": 2.8}},
    ]
    small, large, square, token = targets.verdicts(rows)
    assert "2.00 times, meets 1.25 (geometric mean of 2 rows so far" in small
    assert "0.50 times, MISSES 0.9" in large and "0.65 times, meets 0.6" in square
    assert "(onnxruntime-gpu): 1.40 times, MISSES 1.5" in token


def test_the_resnet_has_the_published_size():
    """25,557,032 parameters, less one for each of the 26,560 channels whose normalisation is folded."""
    weights = resnet.resnet(resnet.RESNET_50).graph.initializer
    assert sum(np.prod(weight.dims) for weight in weights) == 25_557_032 - 26_560


def test_the_decoder_has_the_published_size():
    """Each layer has as many parameters as the first."""
    config = decoders.SMOLLM2
    weights = decoders.decoder_weights(dataclasses.replace(config, layers=1))
    assert (
        sum(x.size * (config.layers if "layers" in name else 1) for name, x in weights.items()) == 134_515_008
    )


def test_the_check_can_fail():
    with pytest.raises(CheckError, match="off by"):
        require_close(np.float32([1, 2.1]), np.float32([1, 2]), 0.01)
