"""Unmodified packages give the same results after ep_cuda.ort.install() as with the real onnxruntime."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = [pytest.mark.client, pytest.mark.download]


def results(program, provider, folder, *flags):
    folder.mkdir()
    command = [sys.executable, "-m", "tests.clients.onnxruntime_programs", program, provider, folder, *flags]
    environment = os.environ | {"EP_CUDA_EMULATOR_CHECK": "0"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "will run on the CPU" not in done.stderr
    with np.load(folder / "results.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize(
    ("program", "limit", "real_package"),
    [
        ("piper", 1e-3, "alone"),
        ("sentence_transformers", 1e-4, "beside"),
        ("optimum_encoder", 1e-4, "alone"),
        ("optimum_decoder", 1e-4, "beside"),
        ("optimum_llama", 1e-4, "beside"),
        ("optimum_t5", 1e-4, "beside"),
        ("optimum_whisper", 1e-4, "beside"),
        ("fastembed", 1e-4, "alone"),
        ("silero_vad", 1e-4, "alone"),
        ("faster_whisper", 1e-4, "alone"),
        ("rapidocr", 1e-4, "alone"),
        ("magika", 1e-4, "alone"),
    ],
)
def test_a_client(provider, tmp_path, program, limit, real_package):
    expected = results(program, "real", tmp_path / "real")
    for name, actual in results(program, provider, tmp_path / "ours", real_package).items():
        wanted = expected.pop(name)
        assert actual.shape == wanted.shape and wanted.any(), name
        difference = np.abs(actual - wanted).max()
        print(f"{program}: {name} of shape {wanted.shape} differ by at most {difference:.1e}")
        assert difference <= limit, name
    assert not expected
