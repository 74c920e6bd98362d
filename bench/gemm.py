"""Group `gemm`: our MatMul against cuBLAS, both in strict float32."""

import functools
from collections.abc import Iterator

import numpy as np

from bench import torch_peer
from bench.record import Row, Timing
from bench.rig import Rig, SessionOn, one_node

# (rows, columns, depth): two squares, then BERT-base's and MiniLM's products at 32 x 128 and 1 x 128 tokens.
_SIZES = [(4096, 4096, 4096), (1024, 1024, 1024), (4096, 3072, 768), (4096, 768, 3072), (128, 1536, 384)]
_REHEARSAL_SIZES = [(24, 40, 32)]
_TOLERANCE = 5e-5  # TF32 does not meet it, so neither side can use that unnoticed


def _measure(rig: Rig, height: int, width: int, depth: int) -> Timing:
    generator = np.random.default_rng(0)
    a, b = (generator.standard_normal(shape, np.float32) for shape in ((height, depth), (depth, width)))
    expected = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)
    session = SessionOn(rig.device, one_node("MatMul", {"a": a}, {"b": b}))
    ours = rig.time_ours(session, {"a": a}, expected, _TOLERANCE)
    peers, absent = rig.time_peers({"cuBLAS": lambda: torch_peer.product(rig, a, b)}, expected, _TOLERANCE)
    return Timing(ours, peers, f"{2 * height * width * depth / ours / 1e9:.1f} TFLOP/s", absent)


def rows(rig: Rig) -> Iterator[Row]:
    for sizes in _REHEARSAL_SIZES if rig.rehearsal else _SIZES:
        name = "MatMul {}x{}x{}".format(*sizes)
        yield Row("gemm", name, "fp32", functools.partial(_measure, rig, *sizes))
