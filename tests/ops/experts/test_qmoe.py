import re

import numpy as np
import onnxruntime
import pytest

import ep_cuda
from bench.groups.sass import disassemble
from ep_cuda.device.emulator import EmulatorDevice
from tests.harness import assert_same, check_with_the_cpu, launched_kernels, launches, session_on
from tests.models import Sample, dtypes, random
from tests.ops.experts.cases import (
    GPT_OSS,
    biases_of,
    expected_of,
    feeds_of,
    model_of,
    sizes_of,
    tolerances_of,
)

FULL = pytest.mark.full
EXPERTS = 5


def in_bytes(codes, bits):
    """Along the last axis, from the low bits up."""
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def quantised(name, n, k, dtype, attributes, has_zeros):
    """The inputs that hold one matrix of each expert, and the weights that they stand for."""
    kind, rng = attributes.get("quant_type", "int"), np.random.default_rng(int(name))
    bits = attributes.get(f"fc{name}_expert_weight_bits", attributes.get("expert_weight_bits", 4))
    bits = 8 if kind == "fp8" else bits
    block = {"fp4": 32, "nvfp4": 16}.get(kind) or attributes.get("block_size", k)
    codes, blocks = rng.integers(2**bits, size=(EXPERTS, n, k), dtype=np.uint8), np.arange(k) // block
    scales = rng.uniform(0.2, 1, (EXPERTS, n, blocks[-1] + 1))
    if kind == "int":
        scales = (scales * rng.choice([-4, 4], scales.shape) / 2**bits / k**0.5).astype(dtype)
        zeros = rng.integers(2**bits, size=scales.shape, dtype=np.uint8)
        weights = (codes - (zeros[..., blocks] + 0.0 if has_zeros else 2.0 ** (bits - 1))) * scales[
            ..., blocks
        ]
        if "block_size" not in attributes:
            scales, zeros = scales[..., 0], zeros[..., 0]
        return {"w": in_bytes(codes, bits), "s": scales} | (
            {"z": in_bytes(zeros, bits)} if has_zeros else {}
        ), weights
    overall = np.float32(rng.uniform(0.5, 1, EXPERTS) / k**0.5)
    if kind == "fp8":
        values = np.where(codes % 128 == 127, 0, codes).view("float8_e4m3fn")
        if "block_size" not in attributes:
            return {"w": values, "g": overall / 100}, values.astype(float) * (overall / 100)[:, None, None]
        scales = np.float32(scales[:, : -(-n // block)] / 100 / k**0.5)
        return {"w": values, "s": scales}, values.astype(float) * scales[:, np.arange(n) // block][
            ..., blocks
        ]
    # Scales that float16 cannot hold.
    scales = (scales * 2**20).astype("float8_e8m0fnu") if kind == "fp4" else scales.astype("float8_e4m3fn")
    overall /= 2**20 if kind == "fp4" else 1
    weights = (
        codes.view("float4_e2m1fn").astype(float) * scales.astype(float)[..., blocks] * overall[:, None, None]
    )
    stored = in_bytes(codes if attributes.get("weights_prepacked") == 1 else codes.mT, 4)
    return {"w": stored.reshape(EXPERTS, k, n // 2), "s": scales, "g": overall}, weights


def case(tokens, hidden, inner, dtype="float16", *, has_fc3=False, zeros="", has_mixing=False, **attributes):
    """The feeds, constants and attributes, and the result."""
    attributes, sizes = {"k": 2} | attributes, sizes_of(hidden, inner, attributes, has_fc3)
    feeds, biases = feeds_of(tokens, hidden, EXPERTS, dtype), biases_of(sizes, EXPERTS, dtype)
    feeds |= {"mixing": abs(random(feeds["logits"].shape, dtype, 1))} if has_mixing else {}
    constants, plain = dict(biases), dict(biases)
    for name, (n, k) in sizes.items():
        inputs, plain[f"w{name}"] = quantised(name, n, k, dtype, attributes, name in zeros)
        constants |= {f"{letter}{name}": array for letter, array in inputs.items()}
    return feeds, constants, attributes, expected_of(feeds | plain, attributes)


def check_qmoe(check, feeds, constants, attributes, expected, precision="fp32"):
    model, tolerances = model_of("QMoE", feeds, constants, **attributes), tolerances_of(expected, precision)
    check(model, feeds, [expected], precision=precision, **tolerances)
    assert_same(ep_cuda.InferenceSession(model, "cpu").run(None, feeds), [expected], **tolerances)


def named(options):
    return "-".join(map(str, options.values()))


@pytest.mark.parametrize("tokens", [1, 16, *(pytest.param(n, marks=FULL) for n in (17, 70, 150))])
@pytest.mark.parametrize("dtype", dtypes(["float16", "bfloat16", "float32"], ["float16"]))
def test_each_dtype_and_tile(check, dtype, tokens):
    check_qmoe(check, *case(tokens, 160, 96, dtype, block_size=32, **GPT_OSS))


@FULL
@pytest.mark.parametrize("tokens", [16, 70])
def test_tf32(check, tokens):
    check_qmoe(check, *case(tokens, 160, 96, "float32", block_size=32, **GPT_OSS), "tf32")


FORMATS = [
    {"quant_type": "fp4"},
    {"expert_weight_bits": 8, "zeros": "12"},
    *(
        pytest.param(options, marks=FULL, id=named(options))
        for options in (
            {},
            {"zeros": "12"},
            {"block_size": 16, "zeros": "12"},
            {"block_size": 256, "zeros": "12"},
            {"block_size": 64, "expert_weight_bits": 2, "fc2_expert_weight_bits": 8, "zeros": "1"},
            {"block_size": 32, "expert_weight_bits": 3, "weights_prepacked": 0, "zeros": "2"},
            {"quant_type": "nvfp4"},
            {"quant_type": "nvfp4", "weights_prepacked": 1},
            {"quant_type": "fp8", "expert_weight_bits": 8},
            {"quant_type": "fp8", "expert_weight_bits": 8, "block_size": 128},
        )
    ),
]


@pytest.mark.parametrize("options", FORMATS, ids=named)
def test_formats(check, options):
    check_qmoe(check, *case(3, 288, 96, **GPT_OSS, **options))


@FULL
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "options", [{"quant_type": "fp4"}, {"quant_type": "fp8", "expert_weight_bits": 8}], ids=named
)
def test_float_codes_in_other_dtypes(check, options, dtype):
    check_qmoe(check, *case(3, 96, 64, dtype, **GPT_OSS, **options))


LAYERS = [
    {"activation_type": "gelu"},
    {"activation_type": "geglu", "swiglu_fusion": 2},
    {"activation_type": "silu", "has_fc3": True, "use_sparse_mixer": 1},
    {"activation_type": "silu", "has_fc3": True, "zeros": "23", "expert_weight_bits": 8},
    {"has_mixing": True},
    {"has_mixing": True, "normalize_routing_weights": 1},
]


@pytest.mark.parametrize("options", LAYERS, ids=named)
def test_gates_and_routing_at_sizes_off_the_vector_width(check, options):
    blocks = {} if "zeros" in options else {"block_size": 32}
    check_qmoe(check, *case((2, 2), 70, 38, **blocks, **options))


def test_the_second_projection_is_split_along_k(check):
    check_qmoe(check, *case(1, 32, 2080, block_size=32))


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 32},
        {"block_size": 32, "has_mixing": True},
        {"expert_weight_bits": 8, "zeros": "12"},
        pytest.param({"zeros": "12"}, marks=FULL),
        pytest.param({"block_size": 16, "zeros": "12"}, marks=FULL),
    ],
    ids=named,
)
def test_against_onnxruntime(check, options):
    feeds, constants, attributes, _ = case(5, 96, 64, **GPT_OSS, **options)
    model = model_of("QMoE", feeds, constants, **attributes)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    check_with_the_cpu(check, model, feeds, expected, **tolerances_of(expected[0]))


def prepacked(codes):
    """4-bit codes in the order of CUTLASS's mixed GEMM for sm_80, and in the builder's shape."""
    experts, n, k = *codes.shape[:2], 2 * codes.shape[2]
    fields = np.stack([codes & 15, codes >> 4], -1).reshape(experts, n, k // 32, 32)
    fields = fields[
        ..., [8 * word + 2 * lane + half for lane in range(4) for word in range(4) for half in (0, 1)]
    ]
    interleaved = fields.reshape(experts, n // 4, 4, k // 64, 8, 8).swapaxes(2, 3)
    return in_bytes(interleaved[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(experts, k, n), 4)


@pytest.mark.parametrize("said", [{}, {"weights_prepacked": 1}], ids=named)
def test_prepacked_weights_are_told_by_their_shape(check, said):
    feeds, constants, attributes, expected = case(2, 128, 128, block_size=32, **GPT_OSS)
    constants |= {name: prepacked(constants[name]) for name in ("w1", "w2")}
    check_qmoe(check, feeds, constants, attributes | said, expected)


@pytest.mark.parametrize(
    ("dtype", "options", "is_transposed"),
    [
        pytest.param("float16", {"block_size": 32}, False, id="square"),
        pytest.param("float16", GPT_OSS, False, marks=FULL, id="as-older-builders-wrote-gpt-oss"),
        pytest.param("float32", GPT_OSS | {"block_size": 32}, True, marks=FULL, id="float32-for-cuda"),
    ],
)
def test_a_layout_that_could_be_either_must_be_stated(provider, dtype, options, is_transposed):
    feeds, plain, attributes, expected = case(2, 64, 64, dtype, **options)
    codes = {name: prepacked(plain[name]) for name in ("w1", "w2")}
    codes = {name: x if is_transposed else x.reshape(plain[name].shape) for name, x in codes.items()}
    with pytest.raises(ep_cuda.Error, match="Set the attribute weights_prepacked"):
        ep_cuda.InferenceSession(model_of("QMoE", feeds, plain | codes, **attributes), provider)
    for said, constants in enumerate([plain, plain | codes]):
        model = model_of("QMoE", feeds, constants, weights_prepacked=said, **attributes)
        found = ep_cuda.InferenceSession(model, provider, precision="fp32").run(None, feeds)
        assert_same(found, [expected], **tolerances_of(expected))


@FULL
@pytest.mark.parametrize("options", [GPT_OSS, {"quant_type": "fp4", "has_mixing": True}], ids=named)
def test_a_float32_file_in_half_precision(provider, options):
    feeds, constants, attributes, expected = case(2, 64, 64, "float32", **options)
    model = model_of("QMoE", feeds, constants, **attributes)
    session = ep_cuda.InferenceSession(model, provider, precision="fp16", cpu_fallback=False)
    assert_same(session.run(None, feeds), [expected], **tolerances_of(expected, "tf32"))
    assert "experts_packed<__half" in "".join(launches(model, feeds, precision="fp16"))


@pytest.mark.parametrize("options", [{"block_size": 32}, {"quant_type": "fp4"}], ids=named)
def test_weights_stay_packed_and_only_the_chosen_are_read(options):
    feeds, constants, attributes, _ = case(1, 256, 512, **GPT_OSS, **options)
    device, in_file = EmulatorDevice(profile=True), sum(array.nbytes for array in constants.values())
    session = session_on(device, model_of("QMoE", feeds, constants, **attributes))
    session.run(None, feeds)
    report = session.explain(feeds).to_dict()
    assert (len(report["launches"]), report["host_syncs"]) == (3, 0)
    assert report["weight_bytes"] <= 1.1 * in_file
    assert 2 <= sum(launch.bytes_read for launch in device.profiles) / in_file * EXPERTS < 3


@pytest.mark.disassembly
@pytest.mark.parametrize("options", [{"block_size": 32}, {"quant_type": "fp4"}], ids=named)
def test_a_token_takes_a_tight_loop_of_which_two_blocks_are_resident(options):
    feeds, constants, attributes, _ = case(1, 128, 128, **GPT_OSS, **options)
    kernels = launched_kernels(model_of("QMoE", feeds, constants, **attributes), feeds, cubins=True)
    _, *projections = kernels
    assert len(projections) == 2
    for kernel in projections:
        assert re.search(r"PackedTile<[^>]*, 2>", kernel.expression)
        loop = disassemble(kernel, 90).main_loop()
        # With the copies and the MMAs. A thread decodes four weights for each of those.
        assert len(loop) <= 3.25 * 4 * len(loop.matching("HMMA.*"))


@pytest.mark.parametrize("kind", ["fp4", "fp8"])
def test_an_input_whose_rank_is_not_declared(check, kind):
    """The scales of fp8 do not tell the hidden size, so its weights are tiled only in the run."""
    feeds, constants, attributes, expected = case(2, 96, 64, quant_type=kind, **GPT_OSS)
    model = model_of("QMoE", feeds, constants, **attributes)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    check(model, feeds, [expected], **tolerances_of(expected))


def test_weights_that_are_fed_take_the_cpu(provider):
    feeds, constants, attributes, expected = case(2, 96, 64, block_size=32)
    feeds |= constants
    with pytest.warns(ep_cuda.FallbackWarning, match="QMoE"):
        session = ep_cuda.InferenceSession(model_of("QMoE", feeds, {}, **attributes), provider)
    assert_same(session.run(None, feeds), [expected], **tolerances_of(expected))


@pytest.mark.parametrize(
    ("changed", "attributes", "words"),
    [
        ({"s1": np.zeros((5, 64, 2), np.float16)}, {}, "fc1_scales has shape"),
        ({"s1": None}, {}, "fc1_scales is missing"),
        ({"z2": np.zeros((5, 96, 2), np.uint8)}, {}, "fc2_zero_points has shape"),
        ({}, {"block_size": 24}, "power of two"),
        ({}, {"expert_weight_bits": 5}, "expert_weight_bits"),
        ({}, {"expert_weight_bits": 8}, "fc1_experts_weights has shape"),
        ({}, {"weights_prepacked": 1}, "cannot have been prepacked"),
        ({}, {"quant_type": "fp4"}, "needs weights of shape"),
    ],
)
def test_weights_that_do_not_fit_their_description(changed, attributes, words):
    feeds, constants, given, _ = case(2, 96, 64, block_size=32)
    constants = {name: array for name, array in (constants | changed).items() if array is not None}
    with pytest.raises(ep_cuda.Error, match=words):
        ep_cuda.InferenceSession(model_of("QMoE", feeds, constants, **given | attributes), "emulator")


def sample(tokens, options, **limits):
    _, constants, attributes, _ = case(1, 256, 256, **GPT_OSS, **options)
    listed = ", ".join(f"{name} = {value!r}".replace("'", '"') for name, value in attributes.items())
    rest = ', ""' * 7 + ", g1, g2" if "g1" in constants else ""
    nodes = f"y = com.microsoft.QMoE <{listed}> (x, r, w1, s1, b1, w2, s2, b2{rest})"
    return Sample(
        nodes, {"x": (tokens, 256), "r": (tokens, EXPERTS)}, constants, dtypes=("float16",), **limits
    )


# Each warp fetches the biases, which shows beside so short a K.
SAMPLES = [
    sample(1, {"quant_type": "fp4"}, sectors=1.3, wide=0.8),
    sample(64, {"block_size": 32}, sectors=1.1, wide=0.7),
]
