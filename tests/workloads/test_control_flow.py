"""Loops, branches and recurrent layers as torch's exporters write them stay on the device."""

import numpy as np
import onnxruntime
import pytest

import ep_cuda
from tests.models import f32, i64, random

pytestmark = pytest.mark.workload
X = random((6, 8))


def with_counts(*counts):
    return [{"x": X, "n": i64(n)} for n in counts]


def of(*arrays):
    return [{"x": f32(x)} for x in arrays]


SEQUENCES = of(*(random((3, 100, 8), seed=seed) for seed in range(3)))
CASES = {
    ("Counted", "script"): with_counts(3, 0, 40, 400),
    ("Converging", "script"): of(X, X * 1e2, np.ones_like(X), X / 10),
    ("Cell", "script"): of(*(random((40, 8), seed=seed) for seed in range(3))),
    ("Branching", "script"): with_counts(3, 0, 40),
    ("Cond", "dynamo"): of(abs(X), -abs(X), abs(X)),
    ("WhileLoop", "dynamo"): with_counts(3, 0, 40, 400),
} | {(layer, exporter): SEQUENCES for layer in ("LSTM", "GRU") for exporter in ("trace", "dynamo")}


@pytest.mark.parametrize(("module", "exporter"), CASES)
def test_one_program_serves_all_feeds_without_a_wait(provider, module, exporter, tmp_path):
    from tests.workloads.torch_control_flow import export

    every_feeds, path = CASES[module, exporter], str(tmp_path / "model.onnx")
    export(module, exporter, every_feeds[0], path)
    session = ep_cuda.InferenceSession(path, provider, precision="fp32", cpu_fallback=False)
    oracle = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for feeds in every_feeds:
        for actual, expected in zip(session.run(None, feeds), oracle.run(None, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    programs, report = session.stats()["programs_built"], session.explain(every_feeds[-1])
    facts = report.to_dict()
    assert (programs, facts["host_syncs"], bool(facts["conditionals"])) == (1, 0, True), facts["nodes"]
