"""Products of float8 operands, and ConvTranspose of bytes, which only a pass can ask for."""

import numpy as np
import pytest

from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.registry.gemm.tiles import FLOAT8_WGMMA_TILES
from tests.harness import assert_same, launches, session_on
from tests.models import Sample, build, f32, one_node, random
from tests.ops.conv.test_conv_layouts import UNEVEN
from tests.ops.gemm.cases import convolution, tiles_to_force, transposed_convolution
from tests.ops.quantization.test_byte_kernels import PADDED

FULL = pytest.mark.full
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
TILES = [(tile.rows, tile.columns) for tile in FLOAT8_WGMMA_TILES]
LEVELS = "a = DequantizeLinear(x, one)  b = DequantizeLinear(w, one)"


def small(shape, dtype, seed=0):
    """Whole numbers of three bits, so that no K tile's sum loses any."""
    return (random(shape, "int8", seed) // 17).astype(dtype)


def product(x, w):
    with np.errstate(invalid="ignore"):
        sums = f32(np.einsum("...k,kn", x.astype(float), w.astype(float)))
    return build(f"{LEVELS}  y = MatMul(a, b)", {"x": x}, "y", {"w": w, "one": f32(1)}), {"x": x}, [sums]


@pytest.mark.parametrize("tile", tiles_to_force(TILES, [(128, 128)]))
def test_each_tile_promotes_its_sums(check, use, tile):
    """They reach 16 bits, of which wgmma alone would keep 14."""
    use(*tile, 2)
    x, w = np.abs(small((tile[0] + 3, 4112), "int8")), np.abs(small((4112, tile[1] + 8), "int8", 1))
    model, feeds, results = product(x.astype(E4M3), w.astype(E4M3))
    (kernel,) = launches(model, feeds)
    assert kernel.startswith("matmul_wgmma_bytes<f8e4m3fn, f8e4m3fn, 0,") and results[0].max() > 2**15
    check(model, feeds, results)


@pytest.mark.parametrize(
    ("architecture", "formats"),
    [
        (80, (E4M3, E5M2)),
        (89, (E5M2, E4M3)),
        *(pytest.param(n, (a, a), marks=FULL) for n in (75, 89, 90, 120) for a in (E4M3, E5M2)),
        pytest.param(90, (E4M3, E5M2), marks=FULL),
    ],
    ids=str,
)
def test_every_code_on_each_card(use, architecture, formats):
    """Each row holds one code, denormals, infinities and NaNs among them."""
    use(64, 64, instruction="wgmma" if architecture == 90 else "mma")
    codes = np.arange(256, dtype=np.uint8)
    x = np.zeros((256, 48), np.uint8)
    x[codes, codes % 48] = codes
    model, feeds, results = product(x.view(formats[0]), np.tile(codes, (48, 1)).view(formats[1]))
    device = EmulatorDevice(architecture=architecture, check=True, profile=True)
    assert_same(session_on(device, model).run(None, feeds), results)
    assert ["mma_bytes<f8" in profile.kernel for profile in device.profiles] == [True]


@pytest.mark.parametrize(
    ("sizes", "start"),
    [
        ((35, 45, 38), "matmul<FLOAT8"),
        pytest.param((3, 131, 17), "matmul_thin<FLOAT8", marks=FULL),
        ((3, 400, 72), "matvec<MmaSums<f8e4m3fn, 8, f8e5m2>"),
        pytest.param((70, 24, 40), "matmul_mma_bytes<f8e4m3fn, f8e5m2, 0, 8,", marks=FULL),
    ],
    ids=str,
)
def test_odd_shapes(check, sizes, start):
    model, feeds, results = product(small(sizes[:2], E4M3), small(sizes[1:], E5M2, 1))
    (kernel,) = launches(model, feeds)
    assert kernel.startswith(start)
    check(model, feeds, results)


def test_a_residual_of_every_code(check):
    x, w = small((32, 48), E4M3), small((48, 32), E4M3, 1)
    feeds = {"x": x, "r": np.resize(np.arange(256, dtype=np.uint8), (32, 32)).view(E4M3)}
    nodes = f"{LEVELS}  p = MatMul(a, b)  d = DequantizeLinear(r, one)  y = Add(p, d)"
    model = build(nodes, feeds, "y", {"w": w, "one": f32(1)})
    assert len(launches(model, feeds)) == 1
    check(model, feeds, [f32(x) @ f32(w) + f32(feeds["r"])])


@pytest.mark.parametrize("result", [E4M3, pytest.param("int8", marks=FULL)])
def test_qlinear_matmul(check, result):
    x, w, scales = small((32, 48), E4M3), small((48, 32), E5M2, 1), f32(2.0 ** -(np.arange(32) % 3))
    constants = {"s": f32(0.5), "p": np.zeros((), E4M3), "w": w, "t": scales, "q": np.zeros(32, E5M2)}
    model = one_node("QLinearMatMul", {"x": x}, constants | {"u": f32(0.25), "z": np.zeros((), result)})
    (kernel,) = launches(model, {"x": x})
    assert "mma_bytes<f8e4m3fn, f8e5m2" in kernel
    real = f32(x) @ f32(w) * scales * 2
    check(
        model,
        {"x": x},
        [(real.clip(-448, 448) if result == E4M3 else np.rint(real).clip(-128, 127)).astype(result)],
    )


@FULL
@pytest.mark.parametrize("architecture", [75, 89])
def test_a_gemv_on_other_cards(architecture):
    model, feeds, results = product(small((13, 2064), E4M3), small((2064, 40), E4M3, 1))
    device = EmulatorDevice(architecture=architecture, check=True, profile=True)
    assert_same(session_on(device, model).run(None, feeds), results)
    assert [profile.kernel.startswith("matvec<") for profile in device.profiles] == [True]


def conv_case(op_type, x, w, sums, attributes, levels=LEVELS, is_last=True, **constants):
    listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    order = [0, 2, 3, 1] if is_last else [0, 1, 2, 3]
    nodes = f"""x = Transpose <perm = [0, 3, 1, 2]> (i)  {levels}  m = {op_type} <{listed}> (a, b)
                y = Transpose <perm = {order}> (m)"""
    feeds = {"i": np.moveaxis(x, 1, -1).copy()}
    return build(nodes, feeds, "y", {"w": w, "one": f32(1)} | constants), feeds, [f32(sums).transpose(order)]


@pytest.mark.parametrize(
    ("x", "w", "attributes", "template"),
    [
        ((2, 64, 9, 11), (72, 64, 3, 3), PADDED, "conv_wgmma"),
        *(
            pytest.param(*case, marks=FULL)
            for case in [
                ((2, 112, 12, 13), (40, 112, 3, 2), UNEVEN, "conv_wgmma"),
                ((2, 24, 9, 11), (40, 24, 3, 3), PADDED, "conv_mma"),
                ((2, 3, 21, 38), (64, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}, "conv_stem_bytes"),
                ((2, 24, 7, 9), (24, 1, 3, 3), {"group": 24, **PADDED}, "conv_depthwise_channels_last"),
                ((2, 6, 9, 7), (22, 3, 3, 3), {"group": 2, **PADDED}, "conv"),
                ((2, 4, 9, 11), (10, 2, 2, 3), {"group": 2, **PADDED}, "conv_direct"),
            ]
        ),
    ],
    ids=str,
)
def test_convolutions(check, use, x, w, attributes, template):
    use(64, 64, 2, "wgmma" if template == "conv_wgmma" else "mma")
    x, w = small(x, E4M3), small(w, E5M2, 1)
    model, feeds, results = conv_case("Conv", x, w, convolution(x, w, **attributes), attributes)
    assert launches(model, feeds)[-1].startswith(f"{template}<")
    check(model, feeds, results)


UPSAMPLING = {"strides": [2, 2], **PADDED}


@pytest.mark.parametrize(
    ("channels", "zeros", "attributes", "is_last", "template"),
    [
        (64, (0, 0), UPSAMPLING, True, "conv_wgmma"),
        pytest.param(32, (93, 0), UNEVEN, True, "conv_mma", marks=FULL),
        pytest.param(32, (93, None), UPSAMPLING, True, "conv_mma", marks=FULL),
        pytest.param(32, (0, None), UPSAMPLING, False, "conv_mma", marks=FULL),
        pytest.param(6, (93, 5), {"strides": [5, 1]}, False, "conv", marks=FULL),
    ],
    ids=str,
)
def test_transposed_convolutions_of_bytes(check, use, channels, zeros, attributes, is_last, template):
    use(64, 64, 1, "wgmma" if template == "conv_wgmma" else "mma")
    x, w = random((2, channels, 7, 6), "uint8"), random((channels, 24, 4, 3), "int8")
    z, q = np.uint8(zeros[0]), random(24, "int8") if zeros[1] is None else np.full(24, zeros[1], "int8")
    sums = transposed_convolution(x - f32(z), w - f32(q)[:, None, None], **attributes)
    levels = "a = DequantizeLinear(x, one, z)  b = DequantizeLinear(w, ones, q)"
    constants = {"z": z, "q": q, "ones": f32([1] * 24)}
    model, feeds, results = conv_case("ConvTranspose", x, w, sums, attributes, levels, is_last, **constants)
    assert any(kernel.startswith(f"{template}<u8") for kernel in launches(model, feeds))
    check(model, feeds, results)


SAMPLES = [
    Sample(
        f"{LEVELS}  y = MatMul(a, b)",
        {"x": small((2048, 128), E4M3)},
        {"w": small((128, 1024), E4M3), "one": f32(1)},
        dtypes=(E4M3,),
    )
]
