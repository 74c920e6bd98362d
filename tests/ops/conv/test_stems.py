"""Convolutions over a few channels. Small whole numbers keep every sum exact."""

import numpy as np
import pytest
from onnx import helper

from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.registry.conv.stem_tiles import Stem
from tests.harness import assert_same, launches, session_on
from tests.models import Sample, build, f32, i64, random
from tests.ops.gemm.cases import convolution, operand, per_channel

RESNET = {"strides": [2, 2], "pads": [3, 3, 3, 3]}


def case(x, w, dtype="float16", is_last=True, shapes=None, **attributes):
    """With a NaN, which must reach only the windows that cover it."""
    x, w, bias = operand(x, dtype), operand(w, dtype, 1), operand(w[:1], dtype, 2)
    x[(-1, 0, *(size // 2 for size in x.shape[2:]))] = x[0].flat[0] = np.nan
    expected = (convolution(x, w, **attributes) + per_channel(bias, x.ndim).astype(float)).astype(dtype)
    order = [0, *range(2, x.ndim), 1] if is_last else range(x.ndim)
    nodes = [
        helper.make_node("Conv", ["x", "w", "b"], ["maps"], **attributes),
        helper.make_node("Transpose", ["maps"], ["y"], perm=order),
    ]
    model = build(nodes, {"x": x}, "y", {"w": w, "b": bias}, shapes=shapes and {"x": shapes})
    return model, {"x": x}, [expected.transpose(order)]


def templates_of(model, feeds, **options):
    return [kernel.partition("<")[0] for kernel in launches(model, feeds, **options)]


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("x", "w", "dtype", "is_last", "attributes"),
    [
        ((2, 3, 37, 41), (64, 3, 7, 7), "float16", True, RESNET),
        (
            (2, 3, 19, 35),
            (104, 3, 3, 3),
            "float16",
            True,
            {"pads": [1, 0, 2, 1]},
        ),  # odd windows start mid-word
        ((1, 3, 10, 270), (64, 3, 4, 4), "float16", True, {"strides": [4, 4]}),
        ((2, 3, 50, 48), (20, 3, 5, 5), "float32", False, {"strides": [2, 1], "pads": [2] * 4}),
        full((2, 3, 37, 41), (64, 3, 7, 7), "float32", True, RESNET),
        full((2, 3, 37, 41), (64, 3, 7, 7), "float16", False, RESNET),
        full((1, 3, 67, 67), (64, 3, 11, 11), "float16", True, {"strides": [4, 4], "pads": [2] * 4}),
        full((1, 3, 67, 67), (64, 3, 11, 11), "float32", True, {"strides": [4, 4], "pads": [2] * 4}),
        full((3, 1, 700), (130, 1, 10), "bfloat16", True, {"strides": [5]}),
        full((3, 1, 28, 28), (16, 1, 3, 3), "float16", False, {"pads": [1] * 4}),
        full((1, 2, 9, 9), (11, 2, 2, 3), "float16", True, {"strides": [3, 1], "pads": [5, 0, 0, 7]}),
        full((1, 4, 20, 20), (32, 4, 3, 3), "bfloat16", True, {"pads": [1] * 4}),
        full((1, 7, 1, 1), (24, 7, 3, 3), "float16", True, {"pads": [1] * 4}),
    ],
    ids=str,
)
def test_one_launch(check, x, w, dtype, is_last, attributes):
    model, feeds, expected = case(x, w, dtype, is_last, **attributes)
    assert templates_of(model, feeds) == ["conv_stem"]
    check(model, feeds, expected, precision="tf32")


@pytest.mark.parametrize(
    ("x", "w", "dtype", "attributes"),
    [
        ((3, 3, 37, 41), (64, 3, 7, 7), "float16", RESNET),
        ((2, 3, 37, 41), (64, 3, 7, 7), "float32", RESNET),  # a lane's pixels are neighbours
        ((2, 3, 19, 35), (104, 3, 3, 3), "float16", {"pads": [1] * 4}),  # a block keeps to its filters
        ((3, 3, 67, 67), (24, 3, 11, 11), "float16", {"strides": [4, 4]}),  # several rounds of loads
    ],
    ids=str,
)
def test_a_block_takes_several_tiles(check, monkeypatch, x, w, dtype, attributes):
    monkeypatch.setattr(Stem, "resident_blocks", lambda stem, target, shared_bytes: 2 * stem.groups)
    model, feeds, expected = case(x, w, dtype, **attributes)
    assert "StemStore::RUNS" in launches(model, feeds)[0]
    check(model, feeds, expected, precision="tf32")


@pytest.mark.full
def test_before_asynchronous_copies():
    model, feeds, expected = case((2, 3, 37, 41), (64, 3, 7, 7), **RESNET)
    assert_same(session_on(EmulatorDevice(architecture=75, check=True), model).run(None, feeds), expected)


@pytest.mark.full
def test_tf32_rounds_both_factors_to_the_nearest(check):
    x, w = f32(1 + 3 * 2**-12), f32(1 + 2**-11 + 2**-20)
    feeds = {"x": np.full((1, 1, 100, 100), x)}
    model = build("y = Conv(x, w)", feeds, "y", {"w": np.full((32, 1, 2, 4), w)})
    check(model, feeds, [np.full((1, 32, 99, 97), f32(8 * (1 + 2**-10) ** 2))], precision="tf32")


def test_small_float32_work_keeps_every_digit(check):
    x, w = random((1, 3, 6, 6)), random((16, 3, 3, 3), seed=1)
    model = build("y = Conv(x, w)", {"x": x}, "y", {"w": w})
    check(model, {"x": x}, [f32(convolution(x, w))], atol=1e-5, precision="tf32")


@pytest.mark.parametrize("step", [1, full(-1)])
def test_it_reads_a_view_of_a_float32_image_in_place_of_its_cast(check, step):
    x, w = operand((2, 21, 40, 4)), operand((32, 3, 3, 3), "float16", 1)
    feeds = {"x": x + f32(2**-14) * (x > 0), "r": operand((2, 32, 10, 19), "float16", 2)}
    nodes = """t = Transpose <perm = [0, 3, 1, 2]> (x)  s = Slice(t, start, end, axis, step)
               h = Cast <to = 10> (s)  c = Conv <strides = [2, 2]> (h, w)  a = Add(c, r)  y = Relu(a)"""
    bounds = {"start": i64([2 - step]), "end": i64([2 + 2 * step]), "axis": i64([1]), "step": i64([step])}
    model = build(nodes, feeds, "y", {"w": w, **bounds})
    assert templates_of(model, feeds)[step < 0 :] == ["conv_stem"]
    sums = convolution(x.transpose(0, 3, 1, 2)[:, 1:][:, ::step], w, strides=[2, 2])
    check(model, feeds, [np.maximum(sums + feeds["r"], 0).astype("float16")])


@pytest.mark.parametrize(
    ("x", "w", "dtype"),
    [
        ((2, 3, 30, 45), (24, 3, 14, 14), "float16"),  # K is not whole vectors
        full((2, 3, 32, 64), (192, 3, 16, 16), "float32"),
        full((1, 3, 4, 8, 12), (16, 3, 2, 4, 4), "float16"),
    ],
    ids=str,
)
def test_a_patch_embedding_is_a_copy_and_a_gemm(check, x, w, dtype):
    model, feeds, expected = case(x, w, dtype, strides=w[2:])
    copy, gemm = templates_of(model, feeds)
    assert copy.startswith("map_") and gemm.startswith("matmul")
    check(model, feeds, expected, precision="tf32")


@pytest.mark.parametrize("dtype", ["float16", full("float32")])
def test_new_sizes_need_no_compile(dtype):
    model, _, _ = case((1, 3, 8, 8), (64, 3, 7, 7), dtype, shapes=["n", 3, "h", "w"], **RESNET)
    session = session_on(device := RecordingDevice(), model)
    loaded = set(device.functions)
    for batch, height, width in (1, 1, 1), (1, 3, 1), (1, 2, 900), (8, 224, 224), (0, 8, 8):
        session.run(None, {"x": np.zeros((batch, 3, height, width), dtype)})
    assert set(device.functions) == loaded


SAMPLES = [
    Sample(
        "m = Conv <strides = [2, 2], pads = [3, 3, 3, 3]> (x, w, b)  y = Transpose <perm = [0, 2, 3, 1]> (m)",
        {"x": (1, 3, 64, 64)},
        {"w": random((64, 3, 7, 7), dtype), "b": random(64, dtype)},
        dtypes=(dtype,),
        sectors=1.1,
        conflicts=conflicts,
    )
    # Windows start 3 or 6 words apart, and some of a lane's words lie in the next row.
    for dtype, conflicts in (("float16", 0.25), ("float32", 0.5))
]
