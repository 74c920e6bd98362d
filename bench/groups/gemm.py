"""Group `gemm`: our own kernels against cuBLAS. Tuning may choose among them, but never cuBLASLt."""

import functools
from collections.abc import Iterator

import numpy as np
from onnx import numpy_helper

from bench.harness.rig import Rig, one_node
from bench.harness.rows import Row
from bench.harness.runners import Problem, Runner, ours, repeats_for
from bench.peers import torch_peer
from ep_cuda.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, Array, DType

# (M, N, K)
_SQUARE = 4096, 4096, 4096
# BERT-base's four GEMMs at 32 x 128 tokens, those with its largest K and N at 1 x 128, and MiniLM's widest.
_TRANSFORMERS = [
    *((4096, columns, k) for columns, k in ((2304, 768), (768, 768), (3072, 768), (768, 3072))),
    *((128, columns, k) for columns, k in ((3072, 768), (768, 3072), (1536, 384))),
]
_REHEARSAL_SIZES = 24, 40, 32
# By precision: the operands' type, the tolerance, and the sizes. TF32 does not meet the tolerance of fp32.
_PRECISIONS: dict[str, tuple[DType, float, list[tuple[int, int, int]]]] = {
    "fp16": (FLOAT16, 2e-3, [_SQUARE, (1024, 1024, 1024), *_TRANSFORMERS]),
    "bf16": (BFLOAT16, 1.6e-2, [_SQUARE]),
    "tf32": (FLOAT32, 2e-3, [_SQUARE, *_TRANSFORMERS]),
    "int8": (np.dtype(np.int8), 0, [_SQUARE]),
    "fp32": (FLOAT32, 5e-5, [_SQUARE]),
}


def _pose(name: str, precision: str, sizes: tuple[int, int, int], rig: Rig) -> Problem:
    generator, (dtype, tolerance, _) = np.random.default_rng(0), _PRECISIONS[precision]
    (height, width, k), is_whole = sizes, dtype.kind == "i"

    def draw(*shape: int) -> Array:
        drawn = generator.integers(-128, 128, shape) if is_whole else generator.standard_normal(shape)
        return drawn.astype(dtype)

    def multiply() -> Array:
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(INT32 if is_whole else dtype)

    a, b, operations = draw(height, k), draw(k, width), 2 * height * width * k
    return Problem(
        one_node("MatMulInteger" if is_whole else "MatMul", {"a": a}, {"b": b}),
        {"a": a},
        lambda: rig.shared(f"{name} {precision}", multiply),
        precision,
        tolerance,
        lambda ms: f"{operations / ms / 1e9:.1f} {'TOP' if is_whole else 'TFLOP'}/s",
        repeats_for(operations, rehearsal=rig.rehearsal),
    )


def _cublas(torch: torch_peer.Torch, problem: Problem) -> torch_peer.Forward:
    """B lies transposed, as a Linear's weight does. cuBLAS is at its best that way, and int8 needs it."""
    (b,) = problem.model.graph.initializer
    left, right = torch.place_feeds(problem)["a"], torch.place(numpy_helper.to_array(b)).T.contiguous().T
    multiply = torch.module._int_mm if problem.precision == "int8" else torch.module.mm
    return lambda: multiply(left, right)


def rows(rehearsal: bool) -> Iterator[Row]:
    for precision, (_, _, every_sizes) in _PRECISIONS.items():
        for sizes in [_REHEARSAL_SIZES] if rehearsal else every_sizes:
            name = "MatMul {}x{}x{}".format(*sizes)
            pose = functools.partial(_pose, name, precision, sizes)
            contenders = [
                ours(pose),
                ours(pose, tuned=True, has_library=False),
                torch_peer.contender("cuBLAS", pose, _cublas, "torch-graph"),
            ]
            is_headline = precision == "fp16" and sizes in (_SQUARE, _REHEARSAL_SIZES)
            yield Row("gemm", name, precision, contenders, Runner.on_device, is_headline=is_headline)
