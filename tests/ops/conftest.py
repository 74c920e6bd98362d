"""What the op tests check on the emulator, they check on the CPU provider too: if small, or with --full."""

import re

import numpy as np
import pytest

import ep_cuda
from ep_cuda.core.errors import ModelError
from ep_cuda.registry.gemm.tiles import WgmmaTile
from tests.harness import assert_same
from tests.ops.gemm.cases import use_mma_tile

SMALL_BYTES = 8192
HALVES = ("float16", "bfloat16")
EXEMPT = {"test_the_product_may_leave_the_range_on_its_way": "it wants exactly 3, and NumPy sums logarithms"}


def tensors_in(values):
    for value in values:
        if value is not None:
            yield from tensors_in(value) if isinstance(value, list) else [np.asarray(value)]


def check_on_the_cpu(model, feeds, expected, **tolerances):
    try:
        session = ep_cuda.InferenceSession(model, "cpu")
    except ModelError as error:
        # Kernels take a few types and opsets that ONNX's checker does not.
        if not re.search("has (unsupported type|inconsistent type|been deprecated)", str(error)):
            raise
    else:
        assert_same(session.run(None, feeds), list(expected), **tolerances)


@pytest.fixture
def check(check, provider, request):
    if provider != "emulator" or request.node.originalname in EXEMPT:
        return check

    def check_both(model, feeds, expected, *, precision="fp32", **tolerances):
        check(model, feeds, expected, precision=precision, **tolerances)
        tensors = list(tensors_in([*feeds.values(), *expected]))
        is_wanted = request.config.getoption("--full") or sum(x.nbytes for x in tensors) <= SMALL_BYTES
        # The CPU provider rounds after each node, and fused kernels only once.
        rounds_more = len(model.graph.node) > 1 and any(x.dtype.name in HALVES for x in tensors)
        if is_wanted and precision == "fp32" and not rounds_more:
            check_on_the_cpu(model, feeds, expected, **tolerances)

    return check_both


@pytest.fixture
def use(monkeypatch):
    """Forces a tile. One of wgmma gets two clusters, so that each walks several, with the ring running on."""

    def force(rows, columns, splits=1, instruction="wgmma"):
        use_mma_tile(monkeypatch, rows, columns, splits, instruction)
        monkeypatch.setattr(WgmmaTile, "blocks", lambda self, tiles, _: min(tiles, 2) * self.cluster)

    return force
