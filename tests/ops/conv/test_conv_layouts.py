"""Convolutions of channels-last images, and on the tensor cores. Small whole numbers keep every sum exact."""

import numpy as np
import pytest
from onnx import helper

from ep_cuda.device.emulator import EmulatorDevice
from tests.harness import assert_same, launches, session_on
from tests.models import Sample, build, dtypes, random
from tests.ops.gemm.cases import (
    convolution,
    mma_tiles,
    operand,
    per_channel,
    transposed_convolution,
    use_mma_tile,
)

ORACLES = {"Conv": convolution, "ConvTranspose": transposed_convolution}
FULL = pytest.mark.full


def between_transposes(op_type, feeds, constants, is_last, **attributes):
    """x is channels-last, and so is y if `is_last`."""
    rank = feeds["x"].ndim
    nodes = [
        helper.make_node("Transpose", ["x"], ["image"], perm=[0, rank - 1, *range(1, rank - 1)]),
        helper.make_node(op_type, ["image", *constants], ["maps"], **attributes),
        helper.make_node(
            "Transpose", ["maps"], ["y"], perm=[0, *range(2, rank), 1] if is_last else range(rank)
        ),
    ]
    return build(nodes if is_last else nodes[:2], feeds, "y" if is_last else "maps", constants)


def case(x, w, dtype="float16", is_last=True, op_type="Conv", **attributes):
    x, w = operand(x, dtype), operand(w, dtype, 1)
    sums = ORACLES[op_type](x, w, **attributes)
    bias = operand(sums.shape[1:2], dtype, 2)
    expected = (sums + per_channel(bias, x.ndim).astype(float)).astype(dtype)
    feeds = {"x": np.moveaxis(x, 1, -1).copy()}
    model = between_transposes(op_type, feeds, {"w": w, "b": bias}, is_last, **attributes)
    return model, feeds, [np.moveaxis(expected, 1, -1) if is_last else expected]


def templates_of(model, feeds, **options):
    return [kernel.partition("<")[0] for kernel in launches(model, feeds, **options)]


UNEVEN = {"strides": [2, 1], "dilations": [1, 3], "pads": [0, 3, 2, 1]}


@pytest.mark.parametrize("dtype", dtypes(["float16", "bfloat16"], ["float16"]))
@pytest.mark.parametrize(
    ("x", "w", "is_last", "attributes"),
    [
        ((3, 24, 9, 7), (40, 24, 3, 3), True, {"pads": [1, 1, 1, 1]}),
        ((2, 16, 11, 9), (22, 8, 3, 2), True, {"group": 2, **UNEVEN}),
        ((2, 16, 11, 9), (22, 8, 3, 2), False, {"group": 2, **UNEVEN}),
        ((2, 72, 9, 9), (16, 72, 1, 1), True, {"strides": [2, 2]}),
        ((1, 80, 3, 3), (16, 80, 7, 7), True, {"pads": [3, 3, 3, 3]}),
        ((2, 8, 50), (16, 8, 5), True, {"dilations": [6], "pads": [12, 12]}),
        pytest.param((2, 8, 4, 5, 6), (16, 8, 2, 3, 2), True, {"pads": [1, 0, 1, 0, 2, 1]}, marks=FULL),
    ],
    ids=["padded", "groups", "row-major", "strided pointwise", "split-K", "one axis", "three axes"],
)
def test_tensor_cores(check, dtype, x, w, is_last, attributes):
    model, feeds, expected = case(x, w, dtype, is_last, **attributes)
    assert templates_of(model, feeds) == ["conv_mma"]
    check(model, feeds, expected)


@pytest.mark.parametrize("is_last", [True, pytest.param(False, marks=FULL)])
@pytest.mark.parametrize("tile", mma_tiles(quick=[(128, 64)]))
def test_each_tile(check, monkeypatch, tile, is_last):
    use_mma_tile(monkeypatch, *tile)
    check(*case((2, 16, 12, 12), (136, 16, 3, 3), is_last=is_last, pads=[1] * 4))


@pytest.mark.parametrize(("precision", "template"), [("tf32", "conv_mma"), ("fp32", "conv")])
def test_float32_follows_the_precision(check, precision, template):
    model, feeds, expected = case((2, 20, 15, 14), (24, 20, 3, 3), "float32", pads=[1, 0, 1, 2])
    assert templates_of(model, feeds, precision=precision) == [template]
    check(model, feeds, expected, precision=precision)


def test_before_asynchronous_copies():
    model, feeds, expected = case((2, 16, 11, 9), (22, 8, 3, 2), group=2, **UNEVEN)
    assert_same(session_on(EmulatorDevice(architecture=75, check=True), model).run(None, feeds), expected)


def test_an_image_gains_channels_in_its_one_copy(check):
    feeds, w = {"x": operand((2, 11, 17, 15), "float16")}, operand((16, 11, 7, 7), "float16", 1)
    feeds["x"][1, 2, 0, 0] = np.nan
    nodes = "m = Conv <strides = [2, 2], pads = [3, 3, 3, 3]> (x, w)  y = Transpose <perm = [0, 2, 3, 1]> (m)"
    model = build(nodes, feeds, "y", {"w": w})
    assert templates_of(model, feeds) == ["pad_channels", "conv_mma"]
    sums = convolution(feeds["x"], w, strides=[2, 2], pads=[3] * 4)
    check(model, feeds, [np.moveaxis(sums, 1, -1).astype("float16")])


@pytest.mark.parametrize(("x", "template"), [((2, 24, 5, 7), "matmul_wgmma"), ((2, 24, 1, 1), "matmul_thin")])
def test_pointwise_is_a_plain_gemm(check, x, template):
    model, feeds, expected = case(x, (16, 24, 1, 1))
    assert templates_of(model, feeds) == [template]
    check(model, feeds, expected)


@pytest.mark.parametrize(
    ("channels", "filters", "group", "is_last", "signs"),
    [
        (16, 24, 1, True, ("uint8", "int8")),
        (5, 11, 1, False, ("int8", "uint8")),
        (32, 32, 32, True, ("int8", "int8")),
    ],
    ids=["whole chunks", "padded channels", "depthwise"],
)
def test_the_padding_of_bytes_is_their_zero_point(check, channels, filters, group, is_last, signs):
    x, w = random((2, channels, 7, 6), signs[0]), random((filters, channels // group, 3, 3), signs[1])
    constants = {"w": w, "xz": random((), signs[0], 1), "wz": random((filters,), signs[1], 2)}
    centred = x.astype(int) - constants["xz"], w.astype(int) - per_channel(constants["wz"], 5)
    sums = convolution(*centred, group, pads=[1, 2, 0, 1]).astype("int32")
    feeds = {"x": np.moveaxis(x, 1, -1).copy()}
    model = between_transposes("ConvInteger", feeds, constants, is_last, group=group, pads=[1, 2, 0, 1])
    assert templates_of(model, feeds)[-1] == ("conv_mma" if group == 1 else "conv_depthwise_channels_last")
    check(model, feeds, [np.moveaxis(sums, 1, -1) if is_last else sums])


@pytest.mark.parametrize("dtype", dtypes(["float32", "float16", "float64"], ["float32"]))
@pytest.mark.parametrize(
    ("sizes", "taps", "attributes"),
    [
        ((7, 9), (3, 3), {"pads": [1, 1, 1, 1]}),
        ((9, 14), (3, 5), {"strides": [2, 2], "pads": [0, 2, 1, 1]}),
        ((41,), (9,), {"strides": [3], "dilations": [2], "pads": [7, 4]}),
    ],
    ids=["plain", "strided", "a tap at a time"],
)
def test_depthwise(check, dtype, sizes, taps, attributes):
    model, feeds, expected = case((2, 24, *sizes), (24, 1, *taps), dtype, group=24, **attributes)
    assert templates_of(model, feeds) == ["conv_depthwise_channels_last"]
    check(model, feeds, expected)


@pytest.mark.parametrize(("dtype", "template"), [("float16", "conv_mma"), ("float32", "conv")])
@pytest.mark.parametrize("is_last", [True, False])
@pytest.mark.parametrize(
    ("w", "attributes", "count"),
    [
        ((16, 8, 4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1], "group": 2}, 1),
        ((8, 16, 3, 4), {"strides": [2, 4], "pads": [1, 0, 0, 1], "output_padding": [1, 0]}, 2),
    ],
    ids=["even", "uneven phases"],
)
def test_transposed_with_its_weights_packed_at_load(check, dtype, template, is_last, w, attributes, count):
    model, feeds, expected = case((2, w[0], 5, 6), w, dtype, is_last, "ConvTranspose", **attributes)
    assert templates_of(model, feeds, precision="fp32") == [template] * count
    check(model, feeds, expected)


def sample(attributes, x, w, dtype="float16", first="[0, 3, 1, 2]", **limits):
    nodes = f"""t = Transpose <perm = {first}> (x)  m = Conv <{attributes}> (t, w, b)
                y = Transpose <perm = [0, 2, 3, 1]> (m)"""
    return Sample(
        nodes, {"x": x}, {"w": random(w, dtype), "b": random(w[:1], dtype)}, dtypes=(dtype,), **limits
    )


# Halves, TF32, padded channels, and depthwise.
SAMPLES = [
    sample("pads = [1, 1, 1, 1]", (1, 16, 16, 32), (64, 32, 4, 4), sectors=1.01),
    sample("pads = [1, 1, 1, 1]", (1, 16, 16, 16), (32, 16, 4, 4), "float32", sectors=1.02),
    sample("dilations = [2, 2]", (1, 3, 32, 32), (32, 3, 4, 4), first="[0, 1, 2, 3]", sectors=1.01),
    sample("group = 64, pads = [1, 1, 1, 1]", (1, 16, 16, 64), (64, 1, 3, 3)),
]
