"""MatMulNBits, against its definition and onnxruntime."""

import re
from pathlib import Path

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.recording import RecordingDevice, RecordingStream
from ep_cuda.registry.base.launching import instance
from ep_cuda.registry.quantization import packed_gemm
from tests.harness import assert_same, check_with_the_cpu, launched_kernels, launches, session_on
from tests.models import Sample, build, random
from tests.ops.quantization.block_cases import layer, oracle, packed, planned

TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 3e-2}
GEMV, GEMM = ["matvec_packed"], ["matmul_packed"]


def case(shape, columns, **options):
    nodes, constants, compute = layer("y", "x", shape[-1], columns, **options)
    x = random(shape, options.get("dtype", "float32"))
    return build(nodes, {"x": x}, constants=constants), {"x": x}, compute(x).astype(x.dtype)


def templates(model, feeds, **options):
    return [name.partition("<")[0] for name in launches(model, feeds, **options)]


def assert_right(check, shape, columns, **options):
    model, feeds, expected = case(shape, columns, **options)
    tolerance = TOLERANCES[expected.dtype.name]
    check_with_the_cpu(check, model, feeds, [expected], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("shape", "columns", "options", "kernels"),
    [
        ((1, 1, 576), 70, {"zeros": None}, GEMV),
        ((200,), 7, {"block": 16, "bias": True}, GEMV),
        ((1, 3000), 5, {"bits": 8, "block": 128}, GEMV),
        ((1, 80), 33, {"bits": 2, "block": 16}, GEMV),
        ((2, 3, 168), 37, {"block": 64, "zeros": "float"}, GEMM),
        ((19, 168), 1100, {"block": 256, "zeros": "float"}, GEMM),
        ((1, 101), 9, {"bias": True}, ["matmul_align", *GEMV]),
        ((2, 20, 104), 45, {"bits": 8, "zeros": None}, GEMM),
    ],
    ids=str,
)
def test_float32_agrees_with_onnxruntime(check, shape, columns, options, kernels):
    model, feeds, expected = case(shape, columns, **options)
    assert templates(model, feeds, precision="fp32") == kernels
    assert_same(oracle(model, feeds), [expected], 1e-5, 1e-5)
    assert_right(check, shape, columns, **options)


@pytest.mark.parametrize(
    ("shape", "columns", "options", "tile"),
    [
        ((1, 2120), 45, {"bias": True}, "matvec_packed"),
        ((1, 200), 45, {"dtype": "bfloat16", "bits": 8}, "matvec_packed"),
        ((3, 1096), 45, {"dtype": "bfloat16", "bias": True}, "16, BY_MMA"),
        ((40, 712), 140, {"block": 128, "zeros": "float"}, "PackedTile"),
    ],
    ids=str,
)
def test_halves(check, shape, columns, options, tile):
    options = {"dtype": "float16"} | options
    (kernel,) = launches(*case(shape, columns, **options)[:2])
    assert tile in kernel
    assert_right(check, shape, columns, **options)


def only_tiles_of(monkeypatch, rows):
    """Or else the largest that the card has."""
    usual = packed_gemm.packed_tiles
    monkeypatch.setattr(
        packed_gemm, "packed_tiles", lambda *key: tuple(t for t in usual(*key) if t.rows <= rows)[-1:]
    )


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        (256, "float16"),
        (64, "float32"),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [(128, "bfloat16"), (64, "float16"), (16, "float32")]
        ),
    ],
)
def test_each_tile(check, monkeypatch, rows, dtype):
    only_tiles_of(monkeypatch, rows)
    model, feeds, expected = case((rows + 9, 584), 140, dtype=dtype, zeros=None)
    (kernel,) = launches(model, feeds)
    assert f"PackedTile<{rows}, BY_{'MMA' if dtype == 'float32' else 'WGMMA'}" in kernel
    tolerance = TOLERANCES["float16" if dtype == "float32" else dtype]  # TF32 has its digits
    check(model, feeds, [expected], rtol=tolerance, atol=tolerance, precision="tf32")


def with_steps_reversed(*arguments):
    kernel, fault = (
        instance(*arguments),
        '#include "arch/wgmma.cuh"\n#define after_steps(n) after_steps(3 - n)\n',
    )
    return kernel._replace(source=kernel.source._replace(text=fault + kernel.source.text))


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "tail"), [("float16", "y = Add(p, u)"), ("bfloat16", "y = Mul(p, u)")])
def test_the_trial_of_a_wgmma_tile_tells_right_from_wrong(monkeypatch, dtype, tail):
    from tests.executor.test_trials import verdict_on_the_emulator  # it imports this module, for its samples

    def verdict():
        (kernel,) = launched_kernels(model, feeds)
        return verdict_on_the_emulator(kernel)

    only_tiles_of(monkeypatch, 64)
    (first, constants, _), (second, others, _) = (layer(name, "x", 64, 8, dtype=dtype) for name in "pu")
    feeds = {"x": random((64, 64), dtype)}
    model = build(first + second + tail, feeds, constants=constants | others)
    assert verdict() is None
    monkeypatch.setattr(packed_gemm, "_kernel", packed_gemm._kernel.__wrapped__)
    monkeypatch.setattr(packed_gemm, "instance", with_steps_reversed)
    assert "results differ" in verdict()


def test_a_block_takes_several_strips_for_one_row(check):
    assert_right(check, (1, 328), 4500, dtype="float16", zeros=None)


@pytest.mark.parametrize(
    ("k", "columns", "dtype", "block", "bits", "zeros"),
    [
        (2568, 40, "float16", 32, 4, None),  # each strip ends in a short stage
        (2056, 20, "bfloat16", 128, 8, "packed"),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [
                (2120, 4500, "float16", 32, 4, "packed"),  # the rings wrap, and runs cross strips
                (9000, 20, "bfloat16", 64, 4, None),
                (2048, 33, "float16", 256, 2, "packed"),
                (2304, 17, "float16", 32, 8, None),
                (2120, 20, "float16", 16, 4, None),
                (2120, 20, "float16", 32, 4, "float"),
                (2120, 20, "float32", 32, 4, None),
            ]
        ),
    ],
)
def test_a_long_row(check, k, columns, dtype, block, bits, zeros):
    assert_right(check, (1, k), columns, dtype=dtype, block=block, bits=bits, zeros=zeros)


@pytest.mark.parametrize(("k", "blocks"), [(2048, 1), (1024, 2)])
def test_blocks_of_a_long_row_that_start_early_cannot_share_a_multiprocessor(monkeypatch, k, blocks):
    model, feeds, _ = case((1, k), 64, dtype="float16")
    session, seen = session_on(RecordingDevice(), model), []
    monkeypatch.setattr(RecordingStream, "launch", lambda _, launch: seen.append(launch))
    session.run(None, feeds)
    (launch,), capacity = seen, 228 << 10
    assert capacity // (launch.shared_bytes + 1024) == blocks


@pytest.mark.parametrize(
    ("architecture", "rows", "dtype", "name"),
    [
        (75, 1, "float16", "matvec_packed"),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [
                (80, 128, "bfloat16", "128, BY_MMA"),
                (120, 64, "float16", "64, BY_MMA"),
                (75, 64, "float16", "64, BY_MMA"),
                (75, 1, "bfloat16", "matvec_packed"),
                (75, 9, "bfloat16", "8, BY_FMA"),
            ]
        ),
    ],
)
def test_other_cards(monkeypatch, architecture, rows, dtype, name):
    only_tiles_of(monkeypatch, rows)
    model, feeds, expected = case((rows, 584), 140, dtype=dtype)
    session = session_on(EmulatorDevice(architecture=architecture, check=True), model, cpu_fallback=False)
    (launch,) = session.explain(feeds).to_dict()["launches"]
    assert name in launch["kernel"]
    assert_same(session.run(None, feeds), [expected], TOLERANCES[dtype], TOLERANCES[dtype])


@pytest.mark.full
@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize(("dtype", "block"), [("float32", 16), ("float16", 32), ("bfloat16", 128)])
@pytest.mark.parametrize(
    ("bits", "zeros"), [(2, None), (2, "packed"), (4, "float"), (8, "packed"), (8, "float")]
)
def test_other_codings(check, rows, dtype, block, bits, zeros):
    assert_right(check, (rows, 328), 13, dtype=dtype, block=block, bits=bits, zeros=zeros)


def scattered(k, block, is_even=True):
    rng = np.random.default_rng(0)
    return (rng.permutation(k) // block if is_even else rng.integers(1, k // block, k)).astype(np.int32)


@pytest.mark.parametrize(
    ("groups", "zeros", "launched"),
    [
        (np.arange(200, dtype=np.int32) // 32, None, 1),
        (scattered(200, 32), "packed", 2),
        (scattered(200, 32, False), "float", 4),
    ],
    ids=["in order", "act-order", "uneven"],
)
@pytest.mark.parametrize("is_fed", [False, True])
def test_g_idx(check, groups, zeros, launched, is_fed):
    nodes, weights, compute = layer("y", "x", 200, 20, zeros=zeros, groups=groups)
    feeds = {"x": random((1, 200))} | ({"y_groups": weights.pop("y_groups")} if is_fed else {})
    model, expected = build(nodes, feeds, constants=weights), compute(feeds["x"]).astype(np.float32)
    if zeros != "packed":  # beside g_idx, onnxruntime's kernel for the CPU ignores those
        assert_same(oracle(model, feeds), [expected], 1e-5, 1e-5)
    assert len(launches(model, feeds)) <= launched + is_fed
    check_with_the_cpu(check, model, feeds, [expected], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("bits", "layout", "is_fed"), [(4, 1, False), (4, 2, False), (8, 1, False), (8, 2, False), (4, 1, True)]
)
def test_prepacked_weights(check, bits, layout, is_fed):
    """As prepack.py had onnxruntime pack them."""
    recorded = np.load(Path(__file__).with_name("prepacked.npz"))
    codes, scales = recorded["codes"] >> 8 - bits, random((16, 2)) / 2**bits
    weights = (codes.reshape(16, 2, 64) - 2.0 ** (bits - 1)) * scales[..., None]
    constants = {"b": recorded[f"bits_{bits}_layout_{layout}"].reshape(16, 2, -1), "scales": scales}
    assert not np.array_equal(constants["b"].ravel(), packed(codes, bits).ravel())
    feeds = {"x": random((1, 128))} | ({"b": constants.pop("b")} if is_fed else {})
    attributes = f"K = 128, N = 16, bits = {bits}, block_size = 64, weight_prepacked = {layout}"
    model = build(f"y = com.microsoft.MatMulNBits <{attributes}> (x, b, scales)", feeds, constants=constants)
    expected = (feeds["x"] @ weights.reshape(16, -1).T).astype(np.float32)
    check_with_the_cpu(check, model, feeds, [expected], rtol=1e-5, atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("bits", "block", "zeros", "dtype"),
    [
        (2, 16, "packed", "float16"),
        (8, 16, "packed", "float32"),
        (4, 256, "float", "bfloat16"),
        (8, 128, None, "float16"),
    ],
)
def test_fed_weights_give_the_bits_of_constant_ones(provider, bits, block, zeros, dtype):
    nodes, weights, _ = layer("y", "x", 328, 21, bits=bits, block=block, zeros=zeros, dtype=dtype)
    rows = {"x": random((1, 328), dtype)}
    fed = ep_cuda.InferenceSession(build(nodes, rows | weights), provider).run(None, rows | weights)
    assert_same(
        fed, ep_cuda.InferenceSession(build(nodes, rows, constants=weights), provider).run(None, rows)
    )


@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize("block", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_weights_keep_their_size_and_nothing_is_expanded(bits, block, zeros):
    nodes, constants, _ = layer("y", "x", 1024, 256, bits=bits, block=block, zeros=zeros, dtype="float16")
    feeds = {"x": np.zeros((2048, 1024), np.float16)}
    report = planned(build(nodes, feeds, constants=constants), feeds)
    assert report["weight_bytes"] <= 1.1 * sum(x.nbytes for x in constants.values())
    assert len(report["launches"]) == 1


@pytest.mark.parametrize(("rows", "tile"), [(2, 16), (16, 16), (2048, 64)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_rows_take_the_tensor_cores_and_a_prompt_tall_tiles(dtype, rows, tile):
    nodes = "y = com.microsoft.MatMulNBits <K = 4096, N = 4096, block_size = 32> (x, codes, scales)"
    constants = {"codes": np.zeros((4096, 128, 16), np.uint8), "scales": np.ones((4096, 128), dtype)}
    feeds = {"x": np.zeros((rows, 4096), dtype)}
    (launch,) = planned(build(nodes, feeds, constants=constants), feeds)["launches"]
    found = re.search(r"PackedTile<(\d+), BY_(WG)?MMA", launch["kernel"])
    assert found and tile <= int(found[1]) <= max(rows, tile)


def test_no_rows(check):
    assert_right(check, (2, 0, 64), 9)


def test_weights_may_be_fed_and_flat_and_rows_may_be_misaligned(check):
    nodes, weights, compute = layer("y", "s", 96, 10, bias=True)
    feeds = {name: x if x.ndim == 3 else x.ravel() for name, x in weights.items()}
    feeds["x"] = random((1, 97))
    constants = {"start": [1], "end": [97], "axis": [1]}
    model = build("s = Slice(x, start, end, axis) " + nodes, feeds, constants=constants)
    check_with_the_cpu(
        check, model, feeds, [compute(feeds["x"][:, 1:]).astype(np.float32)], rtol=1e-5, atol=1e-5
    )


def test_nothing_is_compiled_after_loading():
    nodes, constants, _ = layer("y", "x", 128, 96, dtype="float16", bias=True)
    model = build(nodes, {"x": random((1, 128), "float16")}, constants=constants, shapes={"x": ("rows", 128)})
    device = RecordingDevice()
    session = session_on(device, model)
    loaded = set(device.functions)
    for rows in (1, 2, 16, 17, 300, 5000):
        session.run(None, {"x": random((rows, 128), "float16")})
    assert set(device.functions) == loaded


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("y_zeros", "y_zeros, groups", "g_idx names a block"),
        ("y_zeros", "y_zeros, short", "g_idx has shape"),
        ("<", "<weight_prepacked = 1, ", "weight_prepacked needs multiples"),
        ("<", "<weight_prepacked = 3, ", "weight_prepacked"),
        ("bits = 4", "bits = 3", "bits is 3"),
        ("block_size = 32", "block_size = 24", "block_size is 24"),
        ("block_size = 32", "block_size = 16", "B has shape"),
        ("N = 9", "N = 8", "N is 8"),
        ("K = 64", "K = 60", "K is 60"),
        ("y_scales", "few", "scales has 3 elements"),
        ("y_zeros", "y_codes", "zero_points has"),
    ],
)
def test_what_is_refused_at_load(old, new, complaint):
    nodes, constants, _ = layer("y", "x", 64, 9)
    constants |= {"groups": np.full(64, 2, np.int32), "short": np.zeros(9, np.int32), "few": random((3,))}
    feeds = {"x": random((1, 64))}
    model = build(nodes.replace(old, new), feeds, constants=constants)
    with pytest.raises(ep_cuda.Error, match=complaint):
        session_on(RecordingDevice(), model)
    with pytest.raises(ep_cuda.Error, match=complaint):
        ep_cuda.InferenceSession(model, "cpu").run(None, feeds)


def sample(rows, k, columns, dtype, is_fed=False, precision="tf32", **limits):
    nodes, weights, _ = layer("y", "x", k, columns, dtype=dtype)
    inputs = {"x": (rows, k)} | ({"y_codes": weights.pop("y_codes")} if is_fed else {})
    return Sample(nodes, inputs, weights, dtypes=(dtype,), precision=precision, **limits)


SAMPLES = [
    sample(1, 2048, 576, "float16"),
    # Weights that are fed are tiled in each run, code by code.
    sample(1, 1024, 576, "float32", is_fed=True, sectors=3.5, wide=0.25),
    sample(2, 1024, 576, "float32", precision="fp32"),
    sample(8, 1024, 576, "float16"),
    # A lane stores four results, which for so short a K are much of the traffic.
    sample(512, 128, 1280, "float16", wide=0.55),
]
