"""GroupQueryAttention's windowed and quantised KV caches, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest

import ep_cuda
from tests.harness import assert_same, check_with_the_cpu, launches
from tests.models import Sample, random
from tests.ops.contrib.test_contrib_attention import CLOSE, arrays, i32
from tests.ops.kv_cache.test_group_query_attention import (
    PASTS,
    STEPS,
    assert_same_where_specified,
    assert_the_reference_matches_onnxruntime,
    check_step,
    node,
    operands,
    padded_chunks,
)
from tests.ops.sequence_models import assert_refused, by_onnxruntime


def resident(length, capacity, window):
    """As the op's documentation defines it."""
    evicted = capacity - window + 1
    return length if length <= capacity else length - evicted * int(np.ceil((length - capacity) / evicted))


def windowed(window):
    return {"sliding_window_cache": 1, "local_window_size": window}


@pytest.mark.parametrize(
    ("lengths", "tokens", "capacity", "window"),
    [
        ([3, 2], 1, 4, 4),
        ([9, 4, 5], 1, 4, 4),
        ([7, 10, 11], 1, 6, 4),
        ([5, 3], 1, 1, 1),
        ([590, 561], 1, 560, 560),
        ([9, 9], 9, 4, 4),
        ([14], 3, 6, 4),
        ([20], 11, 6, 4),
    ],
    ids=str,
)
def test_a_window(provider, lengths, tokens, capacity, window):
    feeds = operands(lengths, tokens, capacity)
    rows = [resident(length, capacity, window) for length in lengths]
    assert_same_where_specified(provider, feeds, rows, **windowed(window))


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_window_with_a_bias_and_positions(provider, tokens):
    feeds = operands([11], tokens, 5) | arrays(bias=(1, 4, tokens, 11))
    feeds["positions"] = 7 * np.arange(1, tokens + 1)[None]
    assert_same_where_specified(provider, feeds, [resident(11, 5, 4)], **windowed(4))


def test_a_window_with_padded_chunks(provider):
    feeds = padded_chunks([12, 2, 9], [3, 2, 0], 3, 4)
    assert_same_where_specified(provider, feeds, [4, 2, 4], **windowed(4))


def test_the_reference_of_a_window_with_padded_chunks_matches_onnxruntime():
    feeds = padded_chunks([12, 2, 9], [3, 2, 0], 3, 4)
    assert_the_reference_matches_onnxruntime(feeds, [4, 2, 4], **windowed(4))


@pytest.mark.parametrize("capacity", [4, 7])
def test_a_donated_window_gives_what_a_full_cache_does(provider, capacity):
    caches = {name: np.zeros((2, 2, capacity, 32), "float32") for name in PASTS}
    full = {name: x[:, :, :0] for name, x in caches.items()}
    sessions = {}
    for total, tokens in [(9, 9), *((n, 1) for n in range(10, 15))]:
        feeds = operands([total, total - 6], tokens, capacity) | {"q": random((2, tokens, 128), seed=total)}
        expected, *presents = by_onnxruntime(node(feeds | full, local_window_size=4), feeds | full)
        if tokens not in sessions:
            sessions[tokens] = ep_cuda.InferenceSession(
                node(feeds, **windowed(4)), provider, precision="fp32"
            )
            caches = {name: sessions[tokens].to_device(x) for name, x in caches.items()}
        y, *held = sessions[tokens].run(None, feeds | caches, donate=PASTS, on_device=["keys", "values"])
        assert_same(y[0], expected[0], **CLOSE)
        assert_same(y[1, :3], expected[1, :3], **CLOSE)
        caches, full = (dict(zip(PASTS, found, strict=True)) for found in (held, presents))


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("capacity", [4, 4096])
def test_a_failed_run_invalidates_a_window_whose_rows_may_have_moved(provider, capacity, tokens):
    """No length that shares this run's program fills the larger one."""
    total = 9
    feeds = operands([total], tokens, capacity) | {"positions": np.full((1, tokens), 600)}
    session = ep_cuda.InferenceSession(node(feeds, **windowed(4)), provider)
    caches = {name: session.to_device(feeds[name]) for name in PASTS}
    with pytest.raises(ep_cuda.Error, match="position is out of range"):
        session.run(None, feeds | caches, donate=PASTS, on_device=True)
    for name, cache in caches.items():
        if total > capacity:
            with pytest.raises(ep_cuda.Error, match="donated"):
                cache.numpy()
        else:
            assert_same(cache.numpy()[:, :, : total - tokens], feeds[name][:, :, : total - tokens])


def test_a_window_that_is_not_full_costs_no_launch():
    feeds = operands([8], 1, 8)
    assert launches(node(feeds, **windowed(4)), feeds) == launches(node(feeds, local_window_size=4), feeds)


def quantised(step, dtype, mode):
    """Scales are powers of two, so that no engine rounds a quotient. They leave some values out of range."""
    feeds, bits = operands(*STEPS[step], rotated=0), 4 if dtype == "uint8" else 8
    is_used = feeds["past_key"][..., : 4 * bits] != 0
    for n, (name, scale) in enumerate(zip(PASTS, ("k_scale", "v_scale"), strict=True)):
        rng = np.random.default_rng(n)
        feeds[name] = (rng.integers(0, 256, is_used.shape) * is_used).astype(dtype)
        exponents = rng.integers(0, 2, 1 if mode == "PER_TENSOR" else (1, 2, 1, 32))
        feeds[scale] = np.float32(2.0 ** (exponents + 2 - bits))
    return feeds, {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": bits}


@pytest.mark.parametrize("step", ["prompt with an empty past", "chunk into a buffer", "token"])
@pytest.mark.parametrize("mode", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantised_cache(check, dtype, mode, step):
    feeds, attributes = quantised(step, dtype, mode)
    if step.startswith("prompt"):
        feeds["last"] = i32([4, 4])
    check_step(check, feeds, **attributes)


@pytest.mark.parametrize("window", [{}, windowed(3)], ids=["whole", "windowed"])
def test_a_donated_quantised_cache(provider, window):
    feeds, attributes = quantised("chunk into a buffer", "int8", "PER_CHANNEL")
    feeds |= {name: feeds[name][:, :, :4].copy() for name in PASTS if window}
    model, rows = node(feeds, **attributes, **window), resident(9, 4, 3) if window else 9
    session = ep_cuda.InferenceSession(model, provider, precision="fp32")
    on_device = {name: session.to_device(feeds[name]) for name in PASTS}
    y, *presents = session.run(None, feeds | on_device, donate=PASTS, on_device=["keys", "values"])
    expected = by_onnxruntime(model, feeds)
    assert_same(y, expected[0], **CLOSE)
    assert_same([x.numpy()[:, :, :rows] for x in presents], [x[:, :, :rows] for x in expected[1:]])


def test_a_cache_of_float8(check):
    """onnxruntime has it only on GPUs, so it gets the values that the cache stands for."""
    feeds, scale = operands(*STEPS["token"], rotated=0), np.float32([2**-8])

    def codes(x):
        return (x / scale).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)

    rounded = feeds | {name: codes(feeds[name]).astype("float32") * scale for name in ("k", "v", *PASTS)}
    y, *presents = by_onnxruntime(node(rounded), rounded)
    feeds |= {name: codes(feeds[name]) for name in PASTS} | {"k_scale": scale, "v_scale": scale}
    model = node(feeds, k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR", kv_cache_bit_width=8)
    check_with_the_cpu(check, model, feeds, [y, *map(codes, presents)], **CLOSE)


@pytest.mark.parametrize("last", [[-1, 2], [9, 2], [2**31 - 1, 2]])
@pytest.mark.parametrize("tokens", [1, 2])
def test_bad_lengths_for_a_window(provider, tokens, last):
    feeds = operands([9, 3], tokens, 4) | {"last": i32(last)}
    for name in (provider, "cpu"):
        assert_refused(name, node(feeds, **windowed(4)), feeds, "seqlens_k is out of range")


def test_bad_quantised_caches(provider):
    feeds, attributes = quantised("token", "int8", "PER_CHANNEL")
    for changes, complaint in [
        (arrays(k_scale=(3,)), "k_scale needs 64"),
        ({"last": i32([8, 2]), "total": i32(9)}, "seqlens_k"),
    ]:
        for name in (provider, "cpu"):
            assert_refused(name, node(feeds | changes, **attributes), feeds | changes, complaint)


_WINDOWED = """y, keys, values = com.microsoft.GroupQueryAttention<
    num_heads=9, kv_num_heads=3, local_window_size=128, sliding_window_cache=1>(
        q, "", "", past_key, past_value, last, total)"""
SAMPLES = [
    Sample(
        _WINDOWED,
        {"q": (1, tokens, 960), "last": i32([255]), **dict.fromkeys(PASTS, (1, 3, 128, 64))},
        constants={"total": i32(256)},
        outputs="y keys values",
        dtypes=("float16",),
        sectors=1.1,
    )
    for tokens in (1, 64)
]
