"""A short run of the loader's fuzzer, and proof that it notices each kind of fault."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")

SABOTAGE = """
import os, sys
import ep_cuda.session
from tests.mutants import __main__ as fuzzer

def sabotaged(*arguments):
    if number == 0: raise KeyError("leaked")
    if number == 1: os.abort()
    if number == 2: bytearray(2 << 30)
    while number == 3: pass
    raise ep_cuda.Error("\\x1b[2J")

def make_case(case, groups):
    global number
    number = case
    return b"", {}, "tf32", "sabotage"

ep_cuda.session.load_model, fuzzer.make_case, fuzzer._CPU_SECONDS = sabotaged, make_case, 0.1
sys.exit(fuzzer.main())
"""


def fuzz(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "options",
    [
        "--cases 800",
        pytest.param("--cases 20000 --node-tests", marks=pytest.mark.full),
        pytest.param("--cases 300 --provider emulator", marks=pytest.mark.full),
    ],
)
def test_damaged_models_load_or_are_refused(options):
    ended = fuzz("-m", "tests.mutants", "--seconds", "3600", *options.split())
    assert ended.returncode == 0, ended.stdout + ended.stderr
    accepted, refused = (int(part.split()[0]) for part in ended.stdout.splitlines()[-1].split(", ")[:2])
    assert min(accepted, refused) > (accepted + refused) / 5


def test_the_fuzzer_notices_each_kind_of_fault():
    ended = fuzz("-c", SABOTAGE, "--cases", "5")
    places = [line.partition(": ")[2] for line in ended.stdout.splitlines() if line.startswith("fault ")]
    assert [place.split()[0] for place in places] == ["KeyError", "a", "MemoryError", "Overtime", "Error"]
    assert ended.returncode == 1
