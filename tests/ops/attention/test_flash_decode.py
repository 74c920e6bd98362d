"""Flash decoding: attention of one query, which has a kernel of its own."""

import numpy as np
import pytest

from ep_cuda.device.emulator import EmulatorDevice
from tests.harness import launches, session_on
from tests.models import Sample, build, dtypes, f32, i64, random
from tests.ops.attention.test_attention import CLOSE, attention, check_attention, operands
from tests.ops.sequence_models import by_reference

# In a batch of two, these are enough query heads for a block to take a whole group.
GROUPED = {"queries": 1, "heads": 9, "key_heads": 3, "size": 64, "value_size": 64}


def is_one_launch(model, feeds):
    return [kernel.split("<")[0] for kernel in launches(model, feeds)] == ["attend_token"]


@pytest.mark.parametrize("dtype", dtypes(["float32", "float16", "bfloat16"], ["float32", "float16"]))
@pytest.mark.parametrize("keys", [2, 131, 777])
def test_a_group_of_heads_with_a_bias_for_each(check, keys, dtype):
    feeds = operands(dtype, keys=keys, **GROUPED) | {"mask": random((2, 9, 1, keys), dtype)}
    assert is_one_launch(attention(feeds), feeds)
    check_attention(check, feeds)


@pytest.mark.parametrize(
    ("dtype", "heads", "size", "value_size", "keys"),
    [
        ("float32", 1, 128, 100, 2100),
        pytest.param("float32", 7, 4, 12, 1100, marks=pytest.mark.full),
        pytest.param("float32", 16, 128, 128, 400, marks=pytest.mark.full),
        pytest.param("float16", 8, 256, 256, 400, marks=pytest.mark.full),
        pytest.param("float16", 8, 80, 96, 400, marks=pytest.mark.full),
    ],
)
def test_other_heads_and_many_splits(check, dtype, heads, size, value_size, keys):
    feeds = operands(dtype, 1 if heads == 1 else 3, heads, 1, 1, keys, size, value_size)
    assert is_one_launch(attention(feeds), feeds)
    check_attention(check, feeds)


@pytest.mark.parametrize("window", [-1, 0, 300])
def test_each_row_of_a_batch_has_its_own_length_and_the_padding_is_not_read(check, window):
    feeds = operands(batch=4, keys=600, **GROUPED) | {"n": i64([599, 193, 1, 0])}
    model = attention(feeds, is_causal=1, left_window_size=window)
    expected = by_reference(model, feeds, "float32")
    for k, v, length in zip(feeds["k"], feeds["v"], feeds["n"], strict=True):
        k[:, length:] = v[:, length:] = np.nan
    check(model, feeds, expected, **CLOSE)


def test_masked_splits_large_scores_and_nan(check):
    feeds = operands(keys=400, **GROUPED) | {"mask": random((2, 9, 1, 400))}
    feeds["q"], feeds["k"] = np.rint(feeds["q"] * 30), np.rint(feeds["k"] * 30)
    feeds["mask"][:, 0, :, :300] = feeds["mask"][:, 1] = -np.inf
    feeds["mask"][:, 2, :, 70] = np.nan
    check_attention(check, feeds)


def test_undefined_rows_that_the_graph_zeroes(check):
    feeds = operands(heads=4, key_heads=4, queries=1, keys=1100) | {"mask": random((4, 1, 1100))}
    feeds["mask"][0], feeds["mask"][1, :, 7], feeds["mask"][2, :, 1000] = -np.inf, np.nan, np.inf
    nodes = """t = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, t) m = Add(s, mask) p = Softmax(m)
               bad = IsNaN(p) w = Where(bad, zero, p) y = MatMul(w, v)"""
    model = build(nodes, feeds, constants={"zero": f32(0)})
    assert is_one_launch(model, feeds)
    expected = by_reference(build(nodes, feeds, constants={"zero": np.float64(0)}), feeds, "float32")
    check(model, feeds, expected, **CLOSE)


@pytest.mark.parametrize("length", [100, 2000])
def test_what_is_read_and_handed_over_follows_the_length_and_not_the_capacity(length):
    feeds = operands(keys=4096, **GROUPED) | {"n": i64([length, length])}
    device = EmulatorDevice(profile=True)
    session_on(device, attention(feeds)).run(None, feeds)
    (launch,), used = device.profiles, 2 * feeds["k"][:, :, :length].nbytes
    assert used < 32 * launch.distinct_sectors < 1.05 * used
    assert 32 * launch.sectors < 1.5 * used  # each warp reads Q too
    assert launch.bytes_written < (1.01 * feeds["q"].nbytes if length == 100 else 0.03 * used)


SAMPLES = [
    Sample(
        "y = Attention(q, k, v)",
        {"q": (2, 9, 1, 64), "k": (2, 3, 512, 64), "v": (2, 3, 512, 64)},
        dtypes=("float32", "float16"),
        opset=23,
        sectors=1.02,
        wide=0.98,
    ),
    Sample(
        """qn = RMSNormalization(q, w) kn = RMSNormalization(k, w) qr = RotaryEmbedding(qn, cos, sin)
           kr = RotaryEmbedding(kn, cos, sin) y, keys, values = Attention(qr, kr, v, , past_k, past_v)""",
        {"q": (1, 32, 1, 128), "k": (1, 8, 1, 128), "v": (1, 8, 1, 128), "cos": (1, 1, 64), "sin": (1, 1, 64)}
        | dict.fromkeys(["past_k", "past_v"], (1, 8, 255, 128)),
        {"w": random((128,), "float16")},
        dtypes=("float16",),
        opset=23,
        sectors=1.02,
    ),
]
