"""GEMM on the tensor cores."""

import numpy as np
import pytest

from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.gpu.device import open_gpu
from ep_cuda.registry.base.target import Target
from ep_cuda.registry.gemm import choice, plans
from ep_cuda.registry.gemm.split_k import GemmShape
from tests.harness import assert_same, launches, session_on
from tests.models import Sample, build, dtypes, f32, one_node, random
from tests.ops.gemm.cases import (
    in_each_layout,
    matmul,
    mma_tiles,
    operand,
    templates,
    use_mma_tile,
    uses_split_k,
)

FACTORS = ["float16", "float32", "bfloat16"]


@pytest.fixture
def align_everything(monkeypatch):
    monkeypatch.setattr(choice, "_MULTIPLY_ADDS_WORTH_A_COPY", 0)


def with_weights(a, b):
    return one_node("MatMul", {"a": a}, {"b": b}), {"a": a}, [matmul(a, b)]


@pytest.mark.parametrize("dtype", dtypes(FACTORS, ["float16", "float32"]))
@pytest.mark.parametrize("tile", mma_tiles(quick=[(16, 32)]))
def test_each_tile_with_each_operand_layout(check, monkeypatch, tile, dtype):
    use_mma_tile(monkeypatch, *tile)
    model, feeds, results = in_each_layout(136, 328, 264, dtype)
    assert templates(model, feeds, precision="tf32") == {"matmul_mma"}
    check(model, feeds, results, precision="tf32")


@pytest.mark.parametrize("tile", mma_tiles(quick=[(128, 256), (64, 64)]))
@pytest.mark.parametrize("sizes", [(131, 328, 264), (129, 8, 37)], ids=str)
def test_each_tile_against_weights(check, monkeypatch, tile, sizes):
    use_mma_tile(monkeypatch, *tile)
    model, feeds, results = with_weights(operand(sizes[:2], "float16"), operand(sizes[1:], "float16", 1))
    assert templates(model, feeds) == {"matmul_mma"}
    check(model, feeds, results)


def test_bands_of_tiles_cover_a_batch(check, monkeypatch):
    use_mma_tile(monkeypatch, 32, 32)
    feeds = {"a": operand((2, 1, 19 * 32 - 5, 16), "float16"), "b": operand((3, 16, 72), "float16", 1)}
    check(one_node("MatMul", feeds), feeds, [matmul(*feeds.values())])


@pytest.mark.parametrize(("side", "splits"), [(32, 2), (32, 11), (64, 3)])
def test_split_k_reduces_in_the_same_launch(check, monkeypatch, side, splits):
    use_mma_tile(monkeypatch, side, side, splits)
    model, feeds, results = with_weights(operand((70, 1352), "float16"), operand((1352, 72), "float16", 1))
    assert len(launches(model, feeds)) == 1
    assert uses_split_k(model, feeds)
    check(model, feeds, results)


@pytest.mark.parametrize("dtype", dtypes(FACTORS, ["float16"]))
def test_unaligned_operands_are_copied(check, align_everything, dtype):
    model, feeds, results = in_each_layout(131, 243, 67, dtype)
    assert templates(model, feeds, precision="tf32") == {"matmul_align", "matmul_wgmma"}
    check(model, feeds, results, precision="tf32")


def test_a_batch_of_unaligned_views_is_copied(check, align_everything):
    feeds = {"x": operand((2, 1, 20, 33), "float16"), "b": operand((3, 32, 11), "float16", 1)}
    nodes = "s = Constant <value_ints = [0, 0, 0, 1]> ()  e = Shape(x)  a = Slice(x, s, e)  y = MatMul(a, b)"
    check(build(nodes, feeds), feeds, [matmul(feeds["x"][..., 1:], feeds["b"])])


@pytest.mark.parametrize(
    ("sizes", "precision", "template"),
    [
        ((128, 64, 128), "tf32", "matmul_wgmma"),
        ((128, 64, 128), "fp32", "matmul"),
        ((64, 64, 64), "tf32", "matmul"),
        ((128, 65, 128), "tf32", "matmul"),
        ((8, 512, 512), "tf32", "matvec"),
    ],
    ids=str,
)
def test_float32_takes_the_tensor_cores_where_it_may_and_gains(sizes, precision, template):
    model, feeds, _ = with_weights(operand(sizes[:2]), operand(sizes[1:]))
    assert templates(model, feeds, precision=precision) == {template}


def rounding_case(has_tf32=True):
    """Multiplying by the identity shows what TF32 makes of each element."""
    a = random((128, 128))
    a[a.view(np.uint32) & 0x1FFF == 0x1000] = 0  # ties may go either way
    nearest = ((a.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) if has_tf32 else a.copy()
    for row, bits in enumerate([0x7F800000, 0xFF800000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]):
        a[row], nearest[row] = 0, np.nan
        a.view(np.uint32)[row, 0] = bits
    nearest[:2, 0] = np.inf, -np.inf
    return one_node("MatMul", {"a": a}, {"b": f32(np.eye(128))}), {"a": a}, [nearest]


def test_tf32_rounds_to_nearest_and_keeps_what_is_not_finite(check, provider):
    has_tf32 = provider != "cuda" or open_gpu(0).architecture >= 80
    check(*rounding_case(has_tf32), precision="tf32")


def check_on(architecture, model, feeds, expected, template):
    session = session_on(EmulatorDevice(architecture=architecture, check=True), model, cpu_fallback=False)
    assert {
        launch["kernel"].partition("<")[0] for launch in session.explain(feeds).to_dict()["launches"]
    } == {template}
    assert_same(session.run(None, feeds), expected)


def test_tf32_rounds_alike_before_sm_90():
    check_on(86, *rounding_case(), "matmul_mma")


def test_tf32_rounds_nothing_before_sm_80():
    check_on(75, *rounding_case(has_tf32=False), "matmul")


@pytest.mark.parametrize(
    ("architecture", "tile"),
    [
        (75, (32, 32)),
        (75, (128, 128)),
        *(pytest.param(86, tile, marks=pytest.mark.full) for tile in [(128, 128), (128, 64)]),
    ],
    ids=str,
)
def test_cards_with_less_shared_memory(monkeypatch, architecture, tile):
    use_mma_tile(monkeypatch, *tile)
    case = with_weights(operand((131, 328), "float16"), operand((328, 136), "float16", 1))
    check_on(architecture, *case, "matmul_mma")


@pytest.mark.parametrize("dtype", dtypes(["float32", "bfloat16"], ["float32"]))
def test_sm_75_leaves_other_floats_to_the_cuda_cores(dtype):
    check_on(75, *with_weights(operand((128, 64), dtype), operand((64, 128), dtype, 1)), "matmul")


def integer_case(a_type, b_type, rows, k, columns):
    feeds = {"a": random((rows, k), a_type), "p": random((rows,), a_type, 1)}
    weights = {"b": random((k, columns), b_type, 2), "q": random((columns,), b_type, 3)}
    sums = (feeds["a"].astype(int) - feeds["p"][:, None]) @ (weights["b"].astype(int) - weights["q"])
    return build("y = MatMulInteger(a, b, p, q)", feeds, "y", weights), feeds, [sums.astype(np.int32)]


@pytest.mark.parametrize(
    ("a_type", "b_type", "tile"),
    [
        ("uint8", "int8", (32, 32, 3)),
        ("int8", "uint8", (64, 64)),
        pytest.param("int8", "int8", (128, 128), marks=pytest.mark.full),
        pytest.param("uint8", "uint8", (128, 64), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_bytes_less_their_zero_points_are_exact(check, monkeypatch, a_type, b_type, tile):
    use_mma_tile(monkeypatch, *tile)
    model, feeds, results = integer_case(a_type, b_type, 131, 656, 132)
    assert templates(model, feeds) == {"matmul_mma_bytes"}
    check(model, feeds, results)


def test_bytes_on_sm_75():
    check_on(75, *integer_case("uint8", "int8", 35, 272, 37), "matmul_mma_bytes")


@pytest.mark.parametrize("instruction", ["mma", "wgmma"])
def test_fed_bytes_are_transposed_and_have_zero_points_for_each_matrix(
    check, monkeypatch, align_everything, instruction
):
    use_mma_tile(monkeypatch, 64, 64, instruction=instruction)
    shapes = {"a": (2, 35, 50), "b": (2, 50, 20), "p": (2, 35, 1), "q": (2, 1, 20)}
    a, b, p, q = (
        feeds := {n: random(s, "uint8" if n in "ap" else "int8") for n, s in shapes.items()}
    ).values()
    model = build("x = MatMulInteger(a, b, p, q)  y = MatMulInteger(a, b)", feeds, "x y")
    assert templates(model, feeds) == {"matmul_align", f"matmul_{instruction}_bytes"}
    check(model, feeds, [(a.astype("i4") - p) @ (b.astype("i4") - q), a.astype("i4") @ b])


@pytest.mark.parametrize("dtype", dtypes(["float16", "float32"], ["float16"]))
@pytest.mark.parametrize("tile", mma_tiles(quick=[(16, 32)]))
def test_no_layout_meets_a_bank_conflict_or_wastes_a_sector(monkeypatch, tile, dtype):
    use_mma_tile(monkeypatch, *tile)
    model, feeds, _ = in_each_layout(128, 128, 256, dtype)
    device = EmulatorDevice(check=True, profile=True)
    session_on(device, model).run(None, feeds)
    assert len(device.profiles) == 4
    for profile in device.profiles:
        assert (profile.bank_conflicts, profile.sectors) == (0, profile.least_sectors)
        assert set(profile.global_widths) == {16}


def test_a_small_gemm_fills_most_of_the_gpu():
    target, shape = Target(132, 90, True), GemmShape(1, 128, 384, 384)
    for dtype in FACTORS:
        plan = plans.best_plan(target, plans.GemmKind(np.dtype(dtype)), shape)
        assert 96 <= plan.tiles * plan.shape.splits <= 132


@pytest.mark.parametrize(
    ("a", "b", "a_scale", "b_scale"),
    [
        ((35, 48), (48, 40), (35,), (40,)),
        ((48,), (2, 48, 5), (), (2, 1, 5)),
        ((2, 5, 48), (48,), (2, 5, 1), ()),
    ],
    ids=str,
)
def test_requantised_gemms_with_weights(check, a, b, a_scale, b_scale):
    x, w = random(a, "uint8"), random(b, "int8")
    s, t = (f32(2.0 ** -(random(shape, "uint8") % 3 + 4.0)) for shape in (a_scale, b_scale))
    p, q = np.full(a_scale, 120, np.uint8), np.full(b_scale, -3, np.int8)
    constants = {"s": s, "p": p, "w": w, "t": t, "q": q, "u": f32(0.5), "z": np.int8(-5)}
    real = ((x - 120.0) * (s[:, None] if s.ndim == 1 else s)) @ ((w + 3.0) * t)
    expected = np.clip(np.rint(real / 0.5) - 5, -128, 127).astype(np.int8)
    check(one_node("QLinearMatMul", {"x": x}, constants), {"x": x}, [expected])


def weights(k, columns, dtype):
    return {"b": random((k, columns), dtype), "c": random((columns,), dtype)}


LAYER = "p = MatMul(a, b)  q = Add(p, c)  y = Add(q, r)"
# A small tile with split-K, larger ones, MN-major operands, bytes, and an unaligned operand.
SAMPLES = [
    Sample(
        LAYER,
        {"a": (64, 2048), "r": (64, 64)},
        weights(2048, 64, "float32"),
        dtypes=("float32",),
        sectors=1.01,
    ),
    Sample(LAYER, {"a": (640, 64), "r": (640, 768)}, weights(64, 768, "float16"), dtypes=("float16",)),
    Sample("y = Gemm(a, b, c)", {"a": (1408, 64)}, weights(64, 3072, "float16"), dtypes=("float16",)),
    Sample("y = Gemm <transA = 1> (a, b)", {"a": (64, 128), "b": (64, 128)}),
    Sample(
        "y = MatMulInteger(a, b)", {"a": (128, 1920)}, {"b": random((1920, 768), "int8")}, dtypes=("uint8",)
    ),
    # Rows of 8 bytes, which only mma.sync takes.
    Sample(
        "y = MatMulInteger(a, b)",
        {"a": (4096, 24)},
        {"b": random((24, 256), "int8")},
        dtypes=("uint8",),
        sectors=1.2,
        wide=0.8,
        conflicts=1.4,
    ),
    Sample(
        "y = MatMul(a, b)",
        {"a": (256, 1023)},
        {"b": random((1023, 264), "float16")},
        dtypes=("float16",),
        sectors=1.7,
        wide=0.8,
    ),
]
