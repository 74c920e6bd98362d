"""Attention on wgmma and TMA."""

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.registry.attention import flash_wgmma
from ep_cuda.registry.attention.flash_mma import MmaTiles
from ep_cuda.registry.base.candidates import HopperKernel
from tests.harness import assert_same, launched_kernels, launches, session_on
from tests.models import Sample, build, dtypes, f32, i64, random
from tests.ops.attention.test_attention import attention, operands
from tests.ops.attention.test_attention_mma import CLOSE
from tests.ops.gemm.cases import templates
from tests.ops.kv_cache import test_group_query_attention as grouped
from tests.ops.sequence_models import by_onnxruntime, by_reference

FULL = pytest.mark.full


@pytest.fixture
def two_blocks(monkeypatch):
    """Forces wgmma on two blocks, so that each walks several tiles, with the rings running on."""
    monkeypatch.setattr(MmaTiles, "choose", lambda self, attention, multiprocessors: self.usual)
    monkeypatch.setattr(flash_wgmma, "_blocks", lambda tiles, target: min(tiles, 2))


@pytest.fixture
def on_wgmma(check, two_blocks):
    def verify(model, feeds, expected=None, dtype="float16"):
        assert "attend_wgmma" in templates(model, feeds)
        check(model, feeds, expected or by_reference(model, feeds, dtype), **CLOSE[dtype])

    return verify


def halves(batch=1, heads=2, key_heads=1, queries=150, keys=200, size=64, value_size=64, **more):
    return operands(
        more.pop("dtype", "float16"), batch, heads, key_heads, queries, keys, size, value_size, **more
    )


WINDOWS = {
    "all": {},
    "causal": {"is_causal": 1},
    "window": {"left_window_size": 140, "right_window_size": 3},
    "huge scale": {"scale": 2.0**40},
}


@pytest.mark.parametrize("name", WINDOWS)
def test_grouped_heads_after_a_past(on_wgmma, name):
    feeds = halves(2, 2, 1, queries=131, keys=131, past=530)
    on_wgmma(attention(feeds, **WINDOWS[name]), feeds)


def test_a_negative_scale(on_wgmma):
    """ONNX's evaluator takes its root."""
    feeds = halves()
    expected = by_reference(attention(feeds, scale=0.125), feeds | {"q": -feeds["q"]}, "float16")
    on_wgmma(attention(feeds, scale=-0.125), feeds, expected)


def test_sections_of_heads_cover_every_tile(on_wgmma, monkeypatch):
    monkeypatch.setattr(flash_wgmma, "_SECTION_BYTES", 2 * 260 * 256)
    feeds = halves(1, 5, 5, queries=260, keys=260)
    on_wgmma(attention(feeds, is_causal=1), feeds)


SIZES = [(128, 128), (56, 40), (16, 16), (32, 32), (80, 80), (96, 48), (192, 128), (160, 160), (256, 256)]


@pytest.mark.parametrize("dtype", dtypes(["float16", "bfloat16"], ["float16"]))
@pytest.mark.parametrize("sizes", [*SIZES[:2], *(pytest.param(s, marks=FULL) for s in SIZES[2:])], ids=str)
def test_head_sizes(on_wgmma, sizes, dtype):
    feeds = halves(queries=130, keys=300, size=sizes[0], value_size=sizes[1], dtype=dtype)
    feeds["n"] = i64([290])
    on_wgmma(attention(feeds, is_causal=1), feeds, dtype=dtype)


@pytest.mark.parametrize("keys", [128, 203])
@pytest.mark.parametrize("size", [64, *(pytest.param(size, marks=FULL) for size in (128, 192))])
@pytest.mark.parametrize("dtype", dtypes(["bool", "float32", "float16", "int32"], ["bool", "float32"]))
def test_masks(on_wgmma, dtype, size, keys):
    feeds = halves(2, keys=keys, size=size, value_size=size)
    mask = (
        random((2, 1, 150, keys), "bool")
        if dtype == "bool"
        else (3 * random((2, 1, 150, keys))).astype(dtype)
    )
    if dtype == "bool":
        mask[0, 0, 5] = False
    elif dtype != "int32":
        mask[0, 0, 5] = mask[0, 0, 6, :-2] = -np.inf
        mask[1, 0, 7] = np.finfo(dtype).min if dtype == "float32" else -np.inf
    model = attention(feeds | {"mask": mask})
    expected = by_reference(model, feeds | {"mask": f32(mask) if dtype == "int32" else mask}, "float16")
    if dtype == "bool":  # any byte but zero is true
        mask = (mask * np.arange(1, keys + 1, dtype=np.uint8)).view(bool)
    on_wgmma(model, feeds | {"mask": mask}, expected)


@pytest.mark.parametrize(
    ("size", "keys"), [(64, 203), (32, 700), *(pytest.param(n, 331, marks=FULL) for n in (128, 192, 256))]
)
@pytest.mark.parametrize("dtype", dtypes(["bool", "float32", "float16"], ["bool", "float32"]))
def test_a_padding_mask_is_staged_with_the_keys(on_wgmma, dtype, size, keys):
    """Long ones have tiles that are plain, and tiles that are hidden."""
    feeds = halves(3, keys=keys, size=size, value_size=size)
    is_shown = np.arange(keys) < i64([keys - 1, keys // 2, 70]).reshape(3, 1, 1, 1)
    bias = random(is_shown.shape) * i64([0, 0, 3]).reshape(3, 1, 1, 1)
    mask = is_shown if dtype == "bool" else np.where(is_shown, bias, -np.inf).astype(dtype)
    model = attention(feeds | {"mask": mask})
    assert launches(model, feeds | {"mask": mask})[-1].endswith(f", {mask.itemsize}>>")
    whole = np.broadcast_to(mask, (3, 1, 150, keys))
    if dtype == "bool":  # any byte but zero is true
        mask = (mask * (np.arange(keys) % 255 + 1).astype(np.uint8)).view(bool)
    on_wgmma(model, feeds | {"mask": mask}, by_reference(model, feeds | {"mask": whole}, "float16"))


def test_a_mask_and_a_bias_of_the_keys_are_staged_side_by_side(on_wgmma):
    feeds = halves(2, 2, 2) | {"mask": random((2, 1, 1, 200), "bool"), "bias": random((2, 1, 200), "float16")}
    nodes = """t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul(q, t)  e = Mul(s, scale)  b = Add(e, bias)
               m = Where(mask, b, hidden)  p = Softmax(m)  y = MatMul(p, v)"""
    model = build(nodes, feeds, constants={"scale": np.float16(0.125), "hidden": np.float16(-np.inf)})
    assert launches(model, feeds)[-1].endswith(", 3>>")
    q, k, v, bias = (feeds[name].astype(float) for name in ("q", "k", "v", "bias"))
    weights = np.exp(q @ k.swapaxes(2, 3) / 8 + bias) * feeds["mask"]
    on_wgmma(model, feeds, [(weights @ v / weights.sum(3, keepdims=True)).astype("float16")])


@pytest.mark.parametrize("shape", [(150, 1), (150, 2), (150, 67), (150, 129), (1, 131)], ids=str)
def test_rows_of_booleans_that_start_and_end_anywhere(on_wgmma, shape):
    """Until opset 24, one key stands for all."""
    feeds = halves(keys=131 if shape[1] == 1 else shape[1]) | {"mask": random(shape, "bool")}
    model = attention(feeds, opset=23)
    whole = feeds | {"mask": np.broadcast_to(feeds["mask"], (150, feeds["k"].shape[2]))}
    on_wgmma(model, feeds, by_reference(model, whole, "float16"))


@pytest.mark.parametrize(
    "attributes", [{}, {"is_causal": 1}, {"left_window_size": 20, "right_window_size": 2}], ids=str
)
def test_an_external_cache_whose_padding_holds_nan(on_wgmma, attributes):
    feeds = halves(4, 1, 1, queries=140, keys=400) | {"n": i64([300, 3, 0, 400])}
    model = attention(feeds, **attributes)
    expected = by_reference(model, feeds, "float16")
    for k, v, length in zip(feeds["k"], feeds["v"], feeds["n"], strict=True):
        k[:, length:] = v[:, length:] = np.nan
        if "left_window_size" in attributes:
            k[:, : max(length - 160, 0)] = v[:, : max(length - 160, 0)] = np.nan
    on_wgmma(model, feeds, expected)


def test_keys_after_the_last_query_may_hold_nan(on_wgmma):
    feeds = halves(queries=70, keys=200)
    model = attention(feeds, is_causal=1)
    expected = by_reference(model, feeds, "float16")
    feeds["k"][:, :, 70:] = feeds["v"][:, :, 70:] = np.nan
    on_wgmma(model, feeds, expected)


def test_a_row_of_nan_does_not_reach_the_next_tile(on_wgmma):
    feeds = halves(heads=6, key_heads=6, queries=100, keys=100)
    feeds["q"][0, 0, 3] = feeds["v"][0, 1, 4, 5] = np.nan
    on_wgmma(attention(feeds), feeds)


def test_slices_of_one_gemm_and_the_transpose_after_cost_nothing(on_wgmma):
    feeds = {"packed": random((3, 100, 3, 2, 64), "float16")}
    nodes = """t = Transpose <perm = [2, 0, 3, 1, 4]> (packed)
               q = Gather(t, zero)  k = Gather(t, one)  v = Gather(t, two)  a = Attention(q, k, v)
               b = Transpose <perm = [0, 2, 1, 3]> (a)  y = Reshape(b, shape)"""
    constants = {"zero": i64(0), "one": i64(1), "two": i64(2), "shape": i64([3, 100, 128])}
    model = build(nodes, feeds, constants=constants, opset=23)
    on_wgmma(model, feeds)
    assert len(launches(model, feeds)) == 1


@pytest.mark.parametrize(
    "batches", [[(2, 3), (1, 3), (2, 1)], [(1, 1), (2, 3), (2, 3)], [(2, 3), (), ()]], ids=str
)
def test_broadcast_factors(on_wgmma, batches):
    feeds = {
        n: random((*batch, 70, 64), "float16", ord(n)) / 2 for n, batch in zip("qkv", batches, strict=True)
    }
    order = [*range(len(batches[1])), len(batches[1]) + 1, len(batches[1])]
    nodes = f"t = Transpose <perm = {order}> (k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)"
    on_wgmma(build(nodes, feeds), feeds)


def test_a_prompt_whose_cache_stays_on_the_device(provider, two_blocks):
    """The second sequence leaves the end of its cache unwritten."""
    wide = grouped.operands([150, 90], 150, None, packed=True)
    feeds = {name: x.astype("float16") if x.dtype.kind == "f" else x for name, x in wide.items()}
    wide = {name: x.astype(wide[name].dtype) for name, x in feeds.items()}
    model, expected = grouped.node(feeds), by_onnxruntime(grouped.node(wide), wide)
    assert "attend_wgmma" in templates(model, feeds)
    session = ep_cuda.InferenceSession(model, provider)
    for _ in range(3):
        y, keys, _ = session.run(None, feeds, on_device=["keys", "values"])
        assert_same(f32(y[:, :90]), expected[0][:, :90], rtol=4e-3, atol=4e-3)
        assert_same(f32(keys.numpy()[0]), expected[1][0], rtol=4e-3, atol=4e-3)


def zeros(*shape, dtype="float16"):
    return dict.fromkeys("qkv", np.zeros(shape, dtype))


@pytest.mark.parametrize(
    ("feeds", "template"),
    [
        (zeros(32, 12, 128, 64), "attend_wgmma"),
        (zeros(1, 16, 1024, 128, dtype="bfloat16"), "attend_wgmma"),
        (zeros(1, 12, 128, 64), "attend_mma"),
        (zeros(64, 12, 64, 64), "attend_mma"),
        (zeros(32, 12, 128, 64, dtype="float32"), "attend_mma"),
        (zeros(32, 12, 128, 64) | {"mask": np.zeros((128, 128), "int8")}, "attend_mma"),
    ],
    ids=["many", "long", "few", "short", "tf32", "a mask of bytes"],
)
def test_the_heuristic(feeds, template):
    assert templates(attention(feeds), feeds, "tf32") == {template}


def test_keys_that_run_backwards_take_mma_sync():
    feeds = zeros(32, 12, 128, 64)
    constants = {"last": [-1], "end": [-999], "axis": [2]}
    model = build(
        "r = Slice(k, last, end, axis, last)  y = Attention(q, r, v)", feeds, constants=constants, opset=23
    )
    assert templates(model, feeds) == {"attend_mma"}


@pytest.mark.parametrize(("name", "template"), [("mask", "attend_wgmma"), ("k", "attend_mma")])
def test_a_callers_array_is_not_baked_in(provider, two_blocks, name, template):
    feeds = halves() | {"mask": random((150, 200))}
    model = attention(feeds)
    session, held = ep_cuda.InferenceSession(model, provider), []
    for seed in range(3):
        feeds[name] = random(feeds[name].shape, feeds[name].dtype.name, seed)
        held.append(feeds | {name: session.to_device(feeds[name])})
        assert_same(session.run(None, held[-1]), by_reference(model, feeds, "float16"), **CLOSE["float16"])
    (launch,) = session.explain(held[0]).to_dict()["launches"]
    assert launch["kernel"].startswith(template)


def test_the_kernel_is_compiled_at_load_with_its_trial():
    feeds, device = zeros(32, 12, 128, 64), RecordingDevice()
    model = build("y = Attention(q, k, v)", feeds, shapes=dict.fromkeys("qkv", ("b", 12, "n", 64)), opset=23)
    session_on(device, model)
    (launched,) = launched_kernels(model, feeds)
    assert [type(kernel) for kernel in device.functions if kernel == launched] == [HopperKernel]


@FULL
def test_tuning_rejects_no_kernel():
    feeds = halves() | {"mask": random((150, 200))}
    (summary,) = session_on(EmulatorDevice(check=True), attention(feeds)).tune(feeds)
    assert not summary["rejected"]
    assert "wgmma 128x128" in summary["milliseconds"]


@FULL
@pytest.mark.parametrize(
    ("dtype", "size", "mask"),
    [
        ("bfloat16", 64, "float32"),
        ("bfloat16", 128, "bool"),
        ("float16", 80, "float16"),
        ("float16", 256, "bool"),
    ],
)
@pytest.mark.parametrize("rows", [128, 1])
def test_a_trial_tells_right_from_wrong(monkeypatch, dtype, size, mask, rows):
    from tests.executor.test_trials import assert_trials_tell  # it imports this module, for its samples

    feeds = zeros(8, 8, 128, size, dtype=dtype) | {"mask": np.zeros((rows, 128), mask)}
    assert_trials_tell(attention(feeds), feeds, monkeypatch)


def sample(size, mask=None, **limits):
    inputs = {"q": (1, 33, 128, size), "k": (1, 1, 128, size), "v": (1, 1, 128, size)}
    inputs |= {"m": mask} if mask is not None else {}
    return Sample(f"y = Attention({', '.join(inputs)})", inputs, opset=23, dtypes=("float16",), **limits)


SAMPLES = [sample(64, random((128, 128), "bool")), sample(64, random((1, 128), "float16")), sample(128)]
