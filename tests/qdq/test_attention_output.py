"""An attention of halves takes over the QuantizeLinear that follows it."""

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.compiler import compile_kernel
from tests.executor.test_trials import assert_trials_tell
from tests.harness import assert_runs_as_written, launched_kernels
from tests.kernels.test_compile_gate import local_memory_bytes
from tests.models import f32, i64, random
from tests.ops.attention.test_attention_wgmma import two_blocks  # noqa: F401
from tests.qdq.graphs import Quantised, assert_within_a_step, rounded, templates

FULL = pytest.mark.full
SCALE, ZERO = 0.0043, np.int8(-3)


def case(zero=ZERO, size=64, queries=150, real="float32", is_op=False):
    """With the levels that float64 gives."""
    g = Quantised(real)
    feeds = {name: random((2, 2, queries, size), real, seed) for seed, name in enumerate("qkv")}
    q, k, v = (g.op("Neg", name) for name in feeds)
    if is_op:
        heads = g.op("Attention", q, k, v)
    else:
        scores = g.op("MatMul", q, g.op("Transpose<perm = [0, 1, 3, 2]>", k))
        heads = g.op("MatMul", g.op("Softmax", g.op("Mul", scores, np.array(size**-0.5, real))), v)
    g.levels(
        g.op("Reshape", g.op("Transpose<perm = [0, 2, 1, 3]>", heads), i64([2, queries, -1])), SCALE, zero
    )
    q, k, v = (-x.astype("float64") for x in feeds.values())
    weights = np.exp(q @ k.swapaxes(2, 3) / size**0.5)
    reals = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(2, queries, -1)
    scale = np.array(SCALE, real)
    return g.model(feeds, opset=23), feeds, np.rint(rounded(reals, scale, zero) / f32(scale)) + zero


def attention_onwards(model, feeds):
    names = templates(model, feeds, precision="fp16")
    return names[[name.startswith("attend") for name in names].index(True) :]


@pytest.mark.usefixtures("two_blocks")
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"zero": np.uint8(90), "size": 80, "is_op": True}, marks=FULL),
        pytest.param({"real": "float16", "size": 32}, marks=FULL),
    ],
)
def test_wgmma_stores_the_levels(provider, options):
    model, feeds, wanted = case(**options)
    assert attention_onwards(model, feeds) == ["attend_wgmma"]
    (levels,) = ep_cuda.InferenceSession(model, provider, precision="fp16").run(None, feeds)
    assert_within_a_step(levels, wanted, 1, share=0.04)


@pytest.mark.usefixtures("two_blocks")
@pytest.mark.parametrize(
    ("options", "kernel"),
    [({"queries": 20}, "attend_mma"), pytest.param({"size": 24}, "attend_wgmma", marks=FULL)],
)
def test_other_kernels_and_ragged_heads_take_a_second_launch(provider, options, kernel):
    model, feeds, wanted = case(**options)
    assert attention_onwards(model, feeds) == [kernel, "map_flat"]
    (levels,) = ep_cuda.InferenceSession(model, provider, precision="fp16").run(None, feeds)
    assert_within_a_step(levels, wanted, 1, share=0.04)


@FULL
@pytest.mark.usefixtures("two_blocks")
def test_its_trial_tells_right_from_wrong(monkeypatch):
    assert_trials_tell(*case(real="float16")[:2], monkeypatch)


@FULL
@pytest.mark.usefixtures("two_blocks")
@pytest.mark.parametrize("size", [64, 128, 256])
def test_it_builds_without_spills(size):
    kernels = launched_kernels(*case(size=size)[:2], cubins=True, precision="fp16")
    (compiled,) = (compile_kernel(k, 90, cubin=True) for k in kernels if "Levels" in k.expression)
    assert local_memory_bytes(compiled) == 0
    assert_runs_as_written(compiled)
