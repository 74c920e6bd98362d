"""Every kernel template builds to a cubin for each architecture, keeps its values in registers, and waits."""

import re

import numpy as np
import pytest

from ep_cuda.device.compiler import compile_kernel
from ep_cuda.device.kernel import HOPPER, KERNEL_DIRECTORY, Kernel, Source, uses_pdl
from tests.generation.toys import SAMPLING_TEMPLATES
from tests.harness import ARCHITECTURES, assert_runs_as_written, launched_kernels
from tests.models import build, needs_newest_onnx
from tests.ops.gemm.cases import use_mma_tile
from tests.samples import EVERY_SAMPLE


def local_memory_bytes(compiled):
    """Stack frame and spills, as ptxas reports them."""
    sizes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", compiled.log)
    assert sizes, compiled.log
    return sum(map(int, sizes))


# The oldest card lacks the most instructions, and Hopper has kernels of its own.
@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(n, marks=() if n in (ARCHITECTURES[0], HOPPER) else pytest.mark.full)
        for n in ARCHITECTURES
    ],
)
@pytest.mark.parametrize(("sample", "dtype"), EVERY_SAMPLE)
def test_sample_builds_without_local_memory(sample, dtype, architecture):
    kernels = launched_kernels(*sample.build(dtype), architecture, cubins=True, precision=sample.precision)
    assert kernels
    for kernel in kernels:
        compiled = compile_kernel(kernel, architecture, cubin=True)
        assert compiled.cubin.startswith(b"\x7fELF")
        assert uses_pdl(compiled) == (architecture >= HOPPER), kernel.expression
        assert local_memory_bytes(compiled) == 0, f"{kernel.expression}\n{compiled.log}"
        assert_runs_as_written(compiled)


def test_the_largest_tile_follows_device_arrays_without_local_memory(monkeypatch):
    use_mma_tile(monkeypatch, 128, 128)
    feeds = {"a": np.zeros((2048, 256), np.float16), "b": np.zeros((256, 2048), np.float16)}
    model = build("p = MatMul(a, b) y = Add(p, bias)", feeds, constants={"bias": np.ones(2048, np.float16)})
    (kernel,) = launched_kernels(model, feeds)
    assert "MmaTile<128, 128" in kernel.expression
    assert (
        local_memory_bytes(compile_kernel(kernel._replace(reads_parameter_block=True), 90, cubin=True)) == 0
    )


def test_float8_arrays_on_the_device_compile():
    """The stage `oldest` runs this with NVRTC 13.0, which is particular about pointers to them."""
    feeds = {"x": np.zeros(64, np.float32)}
    (kernel,) = launched_kernels(build("y = Cast <to = 17> (x)", feeds), feeds)
    assert compile_kernel(kernel._replace(reads_parameter_block=True), 90, cubin=True).cubin


@needs_newest_onnx
def test_every_template_has_a_sample():
    texts = [path.read_text(encoding="utf-8") for path in KERNEL_DIRECTORY.rglob("*.cu")]
    declared = r"__global__\s+void\s+(?:(?:__launch_bounds__\(.*\)|WGMMA_LAUNCH_BOUNDS)\s+)?(\w+)\("
    templates = [name for text in texts for name in re.findall(declared, text)]
    assert len(templates) == sum(text.count("__global__") for text in texts)
    sampled = {
        kernel.expression.partition("<")[0]
        for sample, dtype in (case.values for case in EVERY_SAMPLE)
        for kernel in launched_kernels(*sample.build(dtype), cubins=True, precision=sample.precision)
    }
    # No op launches those of `generate`, which tests/generation/test_sampling.py holds to the same rules.
    assert set(templates) == sampled | set(SAMPLING_TEMPLATES)


def test_the_gate_sees_local_memory():
    text = """__global__ void kernel(int* p) {
      int table[64];
      for (int i = 0; i < 64; ++i) table[i] = p[i];
      for (int i = 0; i < p[64]; ++i) ++table[p[i + 65]];
      *p = table[p[1]];
    }"""
    assert (
        local_memory_bytes(compile_kernel(Kernel(Source("test.cu", text), "kernel"), 90, cubin=True)) >= 256
    )
