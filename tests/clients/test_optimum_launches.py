"""SmolLM2 as optimum exports it. tests/workloads/test_generation.py has the other exporters."""

import subprocess
import sys

import pytest

from tests.networks.generation import costs_of_a_thousand_tokens
from tests.workloads.exports import SMOLLM2

pytestmark = [pytest.mark.client, pytest.mark.download]


def test_what_a_thousand_tokens_cost(tmp_path):
    command = [sys.executable, "-m", "optimum.exporters.onnx", "--model", SMOLLM2.repository, tmp_path]
    subprocess.run([*command, "--task", "text-generation-with-past"], check=True)
    for precision in ("tf32", "fp16"):
        launches, programs, compiles = costs_of_a_thousand_tokens(
            tmp_path / "model.onnx", precision=precision
        )
        assert 0 < launches <= 160
        assert programs <= 12
        assert compiles == 0
