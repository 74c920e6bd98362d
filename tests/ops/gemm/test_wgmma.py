"""GEMM and convolution on Hopper. Small whole numbers keep every sum exact."""

import itertools
import re

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.registry.base.target import Target
from ep_cuda.registry.gemm.plans import GemmKind, best_plan
from ep_cuda.registry.gemm.split_k import GemmShape
from ep_cuda.registry.gemm.tiles import WGMMA_TILES
from tests.harness import assert_same, launches, session_on
from tests.models import Sample, build, dtypes, f32, one_node, random
from tests.ops.conv.test_conv_layouts import case as conv_case
from tests.ops.gemm.cases import (
    in_each_layout,
    matmul,
    operand,
    templates,
    tiles_to_force,
)
from tests.ops.gemm.test_tensor_cores import integer_case, rounding_case

FULL = pytest.mark.full
TILES = [(tile.rows, tile.columns) for tile in WGMMA_TILES]
H100 = Target(132, 90, True)


def layer(rows, k, columns, dtype):
    feeds = {"a": operand((rows, k), dtype), "r": operand((rows, columns), dtype, 3)}
    weights = {"b": operand((k, columns), dtype, 1), "c": operand((columns,), dtype, 2)}
    a, r, b, c = (x.astype(float) for x in (feeds | weights).values())
    model = build("p = MatMul(a, b)  q = Add(p, c)  s = Add(q, r)  y = Relu(s)", feeds, "y", weights)
    return model, feeds, [np.maximum(a @ b + c + r, 0).astype(dtype)]


@pytest.mark.parametrize("dtype", dtypes(["float16", "float32", "bfloat16"], ["float16"]))
@pytest.mark.parametrize("tile", tiles_to_force(TILES, TILES))
def test_each_tile_with_a_bias_and_a_residual_in_place(check, use, tile, dtype):
    use(*tile)
    model, feeds, results = layer(2 * tile[0] + 3, 328, 2 * tile[1] + 8, dtype)
    (kernel,) = launches(model, feeds)
    assert kernel.startswith("matmul_wgmma<") and "Vectorised" in kernel
    check(model, feeds, results, precision="tf32")


def cluster_and_run(model, feeds, **options):
    (found,) = re.findall(r"WgmmaTile<.*?(\d+), (\d+)>", " ".join(launches(model, feeds, **options)))
    return tuple(map(int, found))


@pytest.mark.parametrize("dtype", dtypes(["float16", "float32", "bfloat16"], ["float16"]))
@pytest.mark.parametrize("tile", tiles_to_force(TILES, [(128, 192), (128, 64), (192, 128), (64, 64)]))
def test_whole_groups_of_columns_are_stored_from_the_registers(check, use, tile, dtype):
    """Four tiles across, so that those of 128 rows pair up. The last of each side is partly filled."""
    use(*tile)
    model, feeds, results = layer(2 * tile[0] + 3, 328, 3 * tile[1] + 32, dtype)
    assert cluster_and_run(model, feeds) == (1 + (tile[0] == 128), 4 if dtype == "float32" else 8)
    check(model, feeds, results, precision="tf32")


@pytest.mark.parametrize("k", [8, 64, 1352])
def test_a_cluster_ends_cleanly_whether_or_not_its_ring_has_filled(check, use, k):
    use(128, 64)
    check(*layer(9, k, 128, "float16"))


@pytest.mark.parametrize("dtype", dtypes(["float16", "bfloat16"], ["float16"]))
@pytest.mark.parametrize("tile", tiles_to_force(TILES[:-1], [(128, 128)]))
def test_halves_in_each_layout(check, use, tile, dtype):
    use(*tile)
    model, feeds, results = in_each_layout(136, 200, 264, dtype)
    assert templates(model, feeds) == {"matmul_wgmma"}
    check(model, feeds, results)


@pytest.mark.parametrize("tile", tiles_to_force(TILES, [(128, 64)]))
def test_rows_that_are_not_whole_vectors(check, use, tile):
    use(*tile)
    model, feeds, results = layer(131, 8, 37, "float16")
    assert "Vectorised" not in launches(model, feeds)[0]
    check(model, feeds, results)


@pytest.mark.parametrize(("tile", "splits"), [((64, 32), 2), ((64, 32), 11), ((64, 64), 3)], ids=str)
def test_split_k(check, use, tile, splits):
    use(*tile, splits)
    check(*layer(70, 1352, 72 if splits > 2 else 96, "float16"))


def test_tf32_rounds_to_nearest_and_keeps_what_is_not_finite(use):
    use(64, 32)
    model, feeds, results = rounding_case()
    assert templates(model, feeds, "tf32") == {"matmul_wgmma"}
    assert_same(session_on(EmulatorDevice(check=True), model).run(None, feeds), results)


def test_batches_that_broadcast_and_interleave(check, use):
    """The heads lie between the rows, and B is shared by one axis and A by another."""
    use(64, 64)
    feeds = {"x": operand((2, 1, 19 * 64 - 5, 3, 16), "float16"), "b": operand((2, 3, 16, 72), "float16", 1)}
    model = build("a = Transpose <perm = [0, 1, 3, 2, 4]> (x)  y = MatMul(a, b)", feeds)
    assert templates(model, feeds) == {"matmul_wgmma"}
    check(model, feeds, [matmul(feeds["x"].swapaxes(2, 3), feeds["b"])])


@pytest.mark.parametrize("columns", [136, 112], ids=["staged", "from the registers"])
def test_a_gated_epilogue_takes_two_sums(check, use, columns):
    use(128, 128)
    feeds = {"a": operand((150, 72), "float16") / np.float16(16)}
    weights = {name: operand((72, columns), "float16", n) / np.float16(16) for n, name in enumerate("gu", 1)}
    model = build("p = MatMul(a, g)  q = MatMul(a, u)  r = Relu(p)  y = Mul(r, q)", feeds, "y", weights)
    assert len(launches(model, feeds)) == 1
    gate, up = (feeds["a"].astype(float) @ w.astype(float) for w in weights.values())
    check(model, feeds, [(np.maximum(gate, 0) * up).astype("float16")], rtol=1e-3)


@pytest.mark.parametrize("columns", [72, 96], ids=["staged", "from the registers"])
def test_operands_for_each_row_and_for_each_matrix(check, use, columns):
    use(64, 64)
    shapes = {"a": (3, 50, 64), "row": (3, 50, 1), "table": (50, columns), "one": ()}
    feeds = {name: operand(shape, "float16", n) for n, (name, shape) in enumerate(shapes.items())}
    b = operand((64, columns), "float16", 9)
    model = build(
        "p = MatMul(a, b)  q = Add(p, row)  r = Sub(q, table)  y = Add(r, one)", feeds, "y", {"b": b}
    )
    (kernel,) = launches(model, feeds)
    assert all(f"Spread::{name}" in kernel for name in ("ANY", "MATRIX", "SCALAR"))
    a, row, table, one = (x.astype(float) for x in feeds.values())
    check(model, feeds, [(a @ b + row - table + one).astype("float16")])


@pytest.mark.parametrize(
    ("a_type", "b_type", "tile"),
    [
        ("uint8", "int8", (128, 128)),
        ("int8", "uint8", (64, 32, 3)),
        pytest.param("int8", "int8", (128, 64), marks=FULL),
        pytest.param("uint8", "uint8", (64, 64), marks=FULL),
    ],
    ids=str,
)
def test_bytes_less_their_zero_points_are_exact(check, use, a_type, b_type, tile):
    use(*tile)
    model, feeds, results = integer_case(a_type, b_type, 259, 656, 260)
    assert templates(model, feeds) == {"matmul_wgmma_bytes"}
    check(model, feeds, results)


def test_requantised_bytes(check, use):
    use(64, 64)
    x, w = random((70, 144), "uint8"), random((144, 72), "int8")
    constants = {"s": f32(2**-6), "p": np.uint8(120), "w": w, "t": f32(2**-5), "q": np.int8(0)}
    model = one_node("QLinearMatMul", {"x": x}, constants | {"u": f32(0.5), "z": np.int8(-5)})
    assert templates(model, {"x": x}) == {"matmul_wgmma_bytes"}
    check(model, {"x": x}, [np.clip(np.rint((x - 120.0) @ w / 2**10) - 5, -128, 127).astype(np.int8)])


UNEVEN = {"strides": [2, 1], "dilations": [1, 3], "pads": [2, 0, 1, 4]}
CONVOLUTIONS = {
    "padded": ((3, 64, 9, 11), (72, 64, 3, 3), {"pads": [1] * 4}),
    "uneven": ((2, 120, 12, 13), (40, 120, 3, 2), UNEVEN),
    "strided pointwise": ((2, 64, 15, 14), (72, 64, 1, 1), {"strides": [2, 2]}),
    "groups": ((2, 128, 8, 7), (48, 64, 2, 3), {"group": 2, "pads": [0, 1, 1, 0]}),
    "one pixel wide": ((3, 64, 40, 1), (24, 64, 3, 3), {"pads": [1] * 4}),
    "more padding than taps": ((1, 64, 5, 4), (24, 64, 2, 2), {"pads": [3, 4, 5, 2], "strides": [3, 2]}),
    "one axis": ((2, 56, 90), (24, 56, 5), {"dilations": [70], "pads": [140, 140]}),
    "three axes": ((2, 64, 4, 5, 6), (24, 64, 2, 3, 2), {"pads": [1, 0, 1, 0, 2, 1], "strides": [1, 2, 3]}),
    "transposed": (
        (2, 64, 7, 6),
        (64, 24, 4, 4),
        {"op_type": "ConvTranspose", "strides": [2, 2], "pads": [1] * 4},
    ),
    "transposed unevenly": ((2, 64, 7, 6), (64, 24, 3, 2), {"op_type": "ConvTranspose", **UNEVEN}),
}


@pytest.mark.parametrize("is_last", [True, False], ids=["channels-last", "planar"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(check, use, name, is_last):
    use(64, 32, 2)
    x, w, attributes = CONVOLUTIONS[name]
    model, feeds, expected = conv_case(x, w, is_last=is_last, **attributes)
    assert "conv_wgmma" in templates(model, feeds)
    check(model, feeds, expected)


@pytest.mark.parametrize("dtype", dtypes(["float16", "float32", "bfloat16"], ["float32"]))
@pytest.mark.parametrize("is_last", [True, pytest.param(False, marks=FULL)])
@pytest.mark.parametrize("tile", tiles_to_force(TILES, [(128, 128)]))
def test_each_tile_convolves(check, use, tile, is_last, dtype):
    use(*tile)
    check(*conv_case((2, 64, 13, 12), (136, 64, 3, 3), dtype, is_last, pads=[1] * 4), precision="tf32")


@pytest.mark.parametrize(
    ("x", "w", "attributes", "run"),
    [
        ((3, 128, 9, 11), (96, 128, 3, 2), UNEVEN, 8),
        ((2, 128, 13, 12), (192, 64, 2, 3), {"group": 2, "pads": [0, 1, 1, 0]}, 8),
        ((2, 120, 12, 13), (96, 120, 3, 2), {}, 0),
        ((1, 64, 5, 4), (128, 64, 3, 3), {}, 8),
    ],
    ids=["uneven", "groups", "K tiles that are filled up", "windows for one block only"],
)
def test_a_cluster_shares_its_windows(check, use, x, w, attributes, run):
    use(128, 64)
    model, feeds, expected = conv_case(x, w, "float16", True, **attributes)
    assert cluster_and_run(model, feeds) == (2, run)
    check(model, feeds, expected)


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((1, 32, 40, 40), (64, 32, 3, 3), {}),
        ((1, 192, 40, 40), (128, 96, 3, 3), {"group": 2}),
        ((1, 64, 200, 200), (64, 64, 3, 3), {"strides": [9, 1]}),
        ((1, 64, 300, 20), (64, 64, 3, 3), {"dilations": [128, 1]}),
        ((1, 64, 20, 20), (64, 64, 3, 3), {"pads": [129, 0, 0, 0]}),
    ],
    ids=["half-empty K tiles", "K tiles across groups", "a long stride", "far taps", "a far corner"],
)
def test_what_tma_cannot_unfold_takes_mma_sync(x, w, attributes):
    assert templates(*conv_case(x, w, **attributes)[:2]) == {"conv_mma"}


def test_a_callers_array_is_not_baked_into_a_map(provider):
    model, feeds, results = layer(4000, 72, 136, "float16")
    assert templates(model, feeds) == {"matmul_wgmma"}
    session, held = ep_cuda.InferenceSession(model, provider), []
    for _ in range(3):
        held.append({name: session.to_device(x) for name, x in feeds.items()})
        assert_same(session.run(None, held[-1]), results)
    (launch,) = session.explain(held[0]).to_dict()["launches"]
    assert launch["kernel"].startswith("matmul_mma<")


@pytest.mark.parametrize(
    "sizes",
    [(4096, 4096, 4096), (4096, 2304, 768), (4096, 768, 768), (4096, 3072, 768), (4096, 768, 3072)],
    ids=str,
)
def test_the_last_wave_is_full(sizes):
    plan = best_plan(H100, GemmKind(np.dtype("float16"), has_tma=True), GemmShape(1, *sizes))
    assert plan.tile.instruction == "wgmma"
    tiles = plan.tiles * plan.tile.cluster
    assert tiles / (-(-tiles // 132) * 132) > 0.95


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "float8_e4m3fn"])
def test_every_kind_of_gemm_has_a_tile(dtype):
    for has_tma, is_mn_major, has_zero_points, n in itertools.product(*[(False, True)] * 3, (9, 24, 33, 600)):
        kind = GemmKind(np.dtype(dtype), has_tma, is_mn_major, 4, has_zero_points)
        assert (best_plan(H100, kind, GemmShape(1, 20, n, 16)).tile.instruction == "wgmma") == has_tma


def test_a_costly_epilogue_hides_behind_another_main_loop():
    kind = GemmKind(np.dtype("float16"), has_tma=True, instructions=20)
    assert best_plan(H100, kind, GemmShape(1, 4096, 3072, 768)).tile.is_ping_pong


def halves(*shape):
    return random(shape, "float16")


ONLY_HALVES = {"dtypes": ("float16",)}
LAYER = "p = MatMul(a, b)  q = Add(p, c)  y = Add(q, r)"
IMAGE = "i = Transpose <perm = [0, 3, 1, 2]> (x)  m = Conv <pads = [1, 1, 1, 1]> (i, w, c)"
SAMPLES = [
    Sample(
        LAYER, {"a": (1024, 64), "r": (1024, 512)}, {"b": halves(64, 512), "c": halves(512)}, **ONLY_HALVES
    ),
    Sample(
        "y = MatMulInteger(a, b)", {"a": (1024, 128)}, {"b": random((128, 512), "int8")}, dtypes=("uint8",)
    ),
    Sample(
        f"{IMAGE}  y = Transpose <perm = [0, 2, 3, 1]> (m)",
        {"x": (4, 32, 32, 64)},
        {"w": halves(64, 64, 3, 3), "c": halves(64)},
        **ONLY_HALVES,
    ),
]
