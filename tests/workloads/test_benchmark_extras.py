"""The parts of the benchmark that need torch or matplotlib."""

import json
from xml.etree import ElementTree

import pytest

from bench import chart
from tests.test_benchmark import rehearse

pytestmark = pytest.mark.workload


def test_torch_gives_the_right_results_as_a_peer(capsys):
    printed = rehearse(capsys, "gemm", "model", "--rows", "gemm|batch 1")
    assert (printed.count("; torch-compile "), printed.count("; cuBLAS ")) == (4, 5)


def test_transformers_gives_the_right_results_as_a_peer(capsys):
    assert rehearse(capsys, "decode").count("; transformers-compile") == 2


def test_the_chart(tmp_path):
    results, out = tmp_path / "card.json", tmp_path / "chart.svg"
    assert chart.main([str(results), "--out", str(out)]) == 1
    row = {"group": "model", "precision": "fp16", "ours_ms": 1.5, "peers_ms": {"torch": 2}}
    rows = [
        row | {"name": "one", "batch": 1},
        row | {"name": "two", "batch": 32, "context_ms": {"TensorRT": 1}},
        row | {"group": "decode", "name": "three", "batch": 1, "peers_ms": {"transformers-compile": 3}},
    ]
    results.write_text(json.dumps({"gpu": "Card", "driver": "1", "commit": "abc", "rows": rows}))
    assert chart.main([str(results), "--out", str(out)]) == 0
    assert ElementTree.parse(out).getroot().tag.endswith("svg")
    assert all(
        text in out.read_text()
        for text in ("two, fp16, batch 32", "three, fp16, a token", "TensorRT", "Card, driver 1")
    )
