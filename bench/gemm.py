"""Group `gemm`: our own kernels against cuBLAS. Tuning may choose among them, but never cuBLASLt."""

import functools
from collections.abc import Iterator

import numpy as np

from bench import torch_peer
from bench.record import Row, Timing
from bench.rig import Problem, Rig, one_node
from ep_cuda.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, Array, DType

# (rows, columns, depth)
_SQUARE = 4096, 4096, 4096
# BERT-base's four products at 32 x 128 tokens, its two deepest and widest at 1 x 128, and MiniLM's widest.
_TRANSFORMERS = [
    *((4096, columns, depth) for columns, depth in ((2304, 768), (768, 768), (3072, 768), (768, 3072))),
    *((128, columns, depth) for columns, depth in ((3072, 768), (768, 3072), (1536, 384))),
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
_NAME = "MatMul {}x{}x{}"
SQUARE = _NAME.format(*_SQUARE)


def _measure(rig: Rig, precision: str, height: int, width: int, depth: int) -> Timing:
    generator, (dtype, tolerance, _) = np.random.default_rng(0), _PRECISIONS[precision]
    is_whole = dtype.kind == "i"

    def draw(*shape: int) -> Array:
        drawn = generator.integers(-128, 128, shape) if is_whole else generator.standard_normal(shape)
        return drawn.astype(dtype)

    a, b = draw(height, depth), draw(depth, width)
    expected = (a.astype(np.float64) @ b.astype(np.float64)).astype(INT32 if is_whole else dtype)
    model = one_node("MatMulInteger" if is_whole else "MatMul", {"a": a}, {"b": b})
    problem = Problem(model, {"a": a}, expected, precision, tolerance)
    with rig.own_kernels_only():
        untuned, ours = rig.time_tuned(problem)
    peers, absent = rig.time_peers({"cuBLAS": lambda: torch_peer.product(rig, problem, b)}, problem)
    rate = f"{2 * height * width * depth / ours / 1e9:.1f} {'TOP' if is_whole else 'TFLOP'}/s"
    share = f", {peers['cuBLAS'] / ours:.0%} of cuBLAS" if peers else ""
    return Timing(ours, peers, f"{rate}{share}, untuned {untuned:.3f} ms", absent)


def rows(rig: Rig) -> Iterator[Row]:
    for precision, (_, _, every_sizes) in _PRECISIONS.items():
        for sizes in [_REHEARSAL_SIZES] if rig.rehearsal else every_sizes:
            measure = functools.partial(_measure, rig, precision, *sizes)
            yield Row("gemm", _NAME.format(*sizes), precision, measure)
