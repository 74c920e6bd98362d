"""What ptxas makes of the hot kernels: tensor-core instructions, fed by wide accesses, in a tight loop."""

import importlib.metadata
import re
import subprocess
from collections import Counter

import numpy as np
import pytest

from ep_cuda.device.compiler import compile_kernel
from tests.harness import launched_kernels
from tests.models import build
from tests.test_compile_gate import local_memory_bytes

pytestmark = pytest.mark.disassembly


def disassemble(compiled, directory):
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    (nvdisasm,) = (file.locate() for file in files if file.name == "nvdisasm")
    (cubin := directory / "kernel.cubin").write_bytes(compiled.cubin)
    return subprocess.run(
        [nvdisasm, "--print-code", cubin], capture_output=True, text=True, check=True
    ).stdout


def opcodes(text):
    return Counter(re.findall(r"/\*[0-9a-f]+\*/\s+(?:@!?U?P\d )?([A-Z][\w.]*)", text))


def count(found, pattern):
    return sum(number for opcode, number in found.items() if re.fullmatch(pattern, opcode))


def main_loop(text):
    """From the label before the first mma to the branch back to it."""
    before = text[: re.search(r"[HI]MMA", text).start()]
    label = re.findall(r"^(\.L_\w+):", before, re.MULTILINE)[-1]
    return text[text.index(f"{label}:") : text.rindex(f"({label})")]


@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (1024, 768, 768), (128, 384, 384)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "architecture", "instruction"),
    [
        ("float16", 90, r"HMMA\.16816\.F32"),
        ("bfloat16", 90, r"HMMA\.16816\.F32\.BF16"),
        ("float32", 90, r"HMMA\.1688\.F32\.TF32"),
        ("int8", 90, r"IMMA\.16832\.S8\.S8"),
        ("float32", 80, r"HMMA\.1688\.F32\.TF32"),
        ("float16", 120, r"HMMA\.16816\.F32"),
        ("float16", 75, r"HMMA\.1688\.F32"),
        ("int8", 75, r"IMMA\.8816\.S8\.S8"),
    ],
)
def test_products(tmp_path, sizes, dtype, architecture, instruction):
    rows, depth, columns = sizes
    op, sums = ("MatMulInteger", "int32") if dtype == "int8" else ("MatMul", dtype)
    feeds = {"a": np.zeros((rows, depth), dtype), "r": np.zeros((rows, columns), sums)}
    model = build(f"p = {op}(a, b)  y = Add(p, r)", feeds, "y", {"b": np.zeros((depth, columns), dtype)})
    (kernel,) = launched_kernels(model, feeds, architecture, cubins=True)
    compiled = compile_kernel(kernel, architecture, cubin=True)
    assert local_memory_bytes(compiled) == 0

    text = disassemble(compiled, tmp_path)
    loop = opcodes(main_loop(text))
    assert count(loop, instruction) >= count(loop, r"LDSM.*\.4") > 0
    assert count(loop, r"BAR.*") == 1
    wide = r"LDGSTS.*\.128" if architecture >= 80 else r"LDG.*\.128.*"
    assert count(loop, wide) == count(loop, r"LDG(STS)?\..*") > 0
    assert count(opcodes(text), r"LDG\..*\.128.*") > 0
    assert count(opcodes(text), r"STG.*\.128.*") > 0
    if rows == 4096 and architecture == 90:
        sums_of_lines = count(loop, r"IDP.*")
        assert loop.total() - sums_of_lines <= 3 * count(loop, instruction), loop
