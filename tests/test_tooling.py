"""The wheel and the GPU script."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ci.gpu.smoke import smoke

ROOT = Path(__file__).parent.parent
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable}


@pytest.mark.checkout
def test_the_wheel_holds_every_source_file(tmp_path):
    junk = shutil.ignore_patterns("__pycache__")
    for name in ("ep_cuda", "kernels", "registry"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=junk)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    expected = {
        (Path(folder) / name).relative_to(tmp_path).as_posix()
        for folder, _, names in os.walk(tmp_path / "ep_cuda", followlinks=True)
        for name in names
    }
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_smoke_stage(provider, capsys):
    smoke(provider)
    assert capsys.readouterr().out.count("matched onnxruntime") == 3


@pytest.mark.parametrize("command", [["ci/gpu.sh"], [sys.executable, "-m", "bench"]], ids=["script", "bench"])
def test_without_a_gpu_nothing_is_green_or_recorded(tmp_path, command):
    done = subprocess.run([*command, "--out", tmp_path], cwd=ROOT, env=NO_GPU, capture_output=True, text=True)
    assert done.returncode == 1
    assert "No usable GPU" in done.stderr
    assert not list(tmp_path.glob("*.json"))


def test_gpu_stages_go_on_after_a_failure_and_a_sanitizer_that_refuses_the_card(tmp_path):
    scripts = {
        "python": 'case "$*" in *probe) echo Card ;; "-m pytest"*) exit 1 ;; esac',
        "compute-sanitizer": 'echo "========= Error: Device not supported."; exit 1',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PYTHON": str(tmp_path / "python"),
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }

    def run_stages(*stages):
        command = ["ci/gpu.sh", "--out", tmp_path / "out", *stages]
        status = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True).returncode
        lines = (tmp_path / "out" / "summary.txt").read_text().splitlines()[1:]
        return status, [line.rpartition(" (")[0] for line in lines]

    refusal = "sanitizer: NOT RUN: compute-sanitizer refuses this card: Error: Device not supported."
    assert run_stages() == (1, ["smoke: passed", "tests: FAILED with status 1", refusal, "bench: passed"])
    assert run_stages("sanitizer", "bench") == (0, [refusal, "bench: passed"])
    assert run_stages("sanitizer") == (1, [refusal])
