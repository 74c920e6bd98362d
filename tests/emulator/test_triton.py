"""An independent check: PTX from another compiler, whose authors read the fragment layouts for themselves."""

import ml_dtypes
import numpy as np
import pytest

from ep_cuda.device.kernel import CompiledKernel
from tests.emulator.harness import output, run, source_of

pytestmark = pytest.mark.triton
DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "i8": np.int8, "i32": np.int32}
TILE, WARPS = 64, 4


def compile_matmul(element, total, slab):
    import triton
    from triton.backends.compiler import GPUTarget

    from tests.emulator.triton_kernels import matmul

    signature = {"a": f"*{element}", "b": f"*{element}", "c": f"*{total}", "columns": "i32", "depth": "i32"}
    constants = {"TILE": TILE, "SLAB": slab}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    source = triton.compiler.ASTSource(
        matmul, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    return triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": WARPS, "num_stages": 3})


@pytest.mark.parametrize(
    ("element", "total", "slab", "form"),
    [
        ("fp16", "fp32", 32, "m16n8k16.row.col.f32.f16.f16.f32"),
        ("fp16", "fp16", 32, "m16n8k16.row.col.f16.f16.f16.f16"),
        ("bf16", "fp32", 32, "m16n8k16.row.col.f32.bf16.bf16.f32"),
        ("fp32", "fp32", 32, "m16n8k8.row.col.f32.tf32.tf32.f32"),
        ("i8", "i32", 64, "m16n8k32.row.col.satfinite.s32.s8.s8.s32"),
    ],
)
def test_tritons_matmul(either, monkeypatch, tmp_path, element, total, slab, form):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = compile_matmul(element, total, slab)
    ptx = compiled.asm["ptx"]
    for instruction in (f"mma.sync.aligned.{form}", "ldmatrix.sync", "cp.async.wait_group"):
        assert instruction in ptx

    # Small integers make every format and every order of summation exact. The last slab is ragged.
    rows, columns, depth = 128, 192, 208
    generator = np.random.default_rng(0)
    a, b = generator.integers(-3, 4, (rows, depth)), generator.integers(-3, 4, (depth, columns))
    result = output((rows, columns), DTYPES[total])
    function = either.load_compiled(CompiledKernel("matmul", compiled.metadata.name, ptx))
    arguments = [
        *(source_of(x.astype(DTYPES[element])) for x in (a, b)),
        result,
        np.int32(columns),
        np.int32(depth),
    ]
    arguments += [np.uint64(0)] * (len(function.signature) - len(arguments))  # scratch buffers that go unused
    run(
        either,
        function,
        (rows // TILE, columns // TILE),
        32 * WARPS,
        *arguments,
        shared=compiled.metadata.shared,
    )
    np.testing.assert_array_equal(result.array, a @ b)
