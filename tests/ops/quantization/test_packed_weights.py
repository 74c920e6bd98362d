"""Weights that stay packed though the model dequantises them, and embeddings that are tied to a layer."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import ep_cuda
from ep_cuda.core.errors import ModelError
from tests.models import Sample, build, dtypes, random
from tests.ops.quantization.block_cases import layer, oracle, planned
from tests.ops.quantization.test_gguf import FORMATS

needs_gguf = pytest.mark.skipif(not FORMATS, reason="this onnx lacks DequantizePacked")
TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 3e-2}


def gguf(name, n, k, dtype="float32", result="w"):
    """The node, its payload and its matrix. Blocks are random, but for those whose numbers are extreme."""
    elements, nbytes = FORMATS[name]

    def node(shape, dtype):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        attributes = f'format = "gguf:{name}", shape = {list(shape)}, output_dtype = {code}'
        return f"{result} = DequantizePacked <{attributes}> ({result}_bytes) "

    blocks = random((4000, nbytes), "uint8", ord(result[0]))
    feeds = {f"{result}_bytes": blocks.ravel()}
    with np.errstate(all="ignore"):
        model = build(node((len(blocks), elements), "float32"), feeds, result, opset=29)
        (values,) = ReferenceEvaluator(model).run(None, feeds)
    largest = np.abs(values).max(1)
    chosen = np.resize(np.flatnonzero((largest > 0.1) & (largest < 8)), n * k // elements)
    return node((n, k), dtype), {f"{result}_bytes": blocks[chosen].ravel()}, values[chosen].reshape(n, k)


def assert_packed(model, feeds, constants, kernels, **options):
    report = planned(model, feeds, **options)
    assert [launch["kernel"].partition("<")[0] for launch in report["launches"]] == kernels
    assert report["weight_bytes"] <= 1.1 * sum(x.nbytes for x in constants.values())


def check_gguf(check, name, rows, dtype):
    nodes, constants, weights = gguf(name, 21, 768, dtype)
    feeds = {"x": (random((rows, 768)) / 64).astype(dtype)}
    model = build(nodes + "t = Transpose(w) y = MatMul(x, t)", feeds, constants=constants, opset=29)
    assert all("_packed" in launch["kernel"] for launch in planned(model, feeds)["launches"])
    expected = (feeds["x"].astype(float) @ weights.T).astype(dtype)
    check(model, feeds, [expected], rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


@needs_gguf
@pytest.mark.parametrize("name", dtypes(FORMATS, ["q4_0", "q8_0", "q4_k"]))
def test_a_row_times_each_format(check, name):
    check_gguf(check, name, 1, "float16")


@needs_gguf
@pytest.mark.parametrize(
    ("name", "rows", "dtype"),
    [
        ("q6_k", 5, "float16"),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [
                ("q4_k", 300, "float16"),
                ("q4_k", 5, "float16"),
                ("q4_k", 1, "float32"),
                ("q4_k", 3, "float32"),
                ("q4_k", 1, "bfloat16"),
                ("q4_k", 70, "bfloat16"),
                ("iq4_nl", 3, "float32"),
                ("q4_0", 40, "bfloat16"),
                ("q5_k", 1, "float32"),
            ]
        ),
    ],
)
def test_rows_times_gguf(check, name, rows, dtype):
    check_gguf(check, name, rows, dtype)


@needs_gguf
@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"fuse": False}], ids=str)
@pytest.mark.parametrize("name", ["q4_0", "q4_k", "q6_k"])
def test_gguf_keeps_its_size(name, options):
    nodes, constants, _ = gguf(name, 64, 512)
    feeds = {"x": np.zeros((2048, 512), np.float32)}
    model = build(nodes + "y = Gemm <transB = 1> (x, w)", feeds, constants=constants, opset=29)
    report = planned(model, feeds, **options)
    assert sum(launch["kernel"].startswith("matmul_packed") for launch in report["launches"]) == 1
    assert report["weight_bytes"] <= 1.1 * constants["w_bytes"].nbytes


@needs_gguf
@pytest.mark.parametrize("name", dtypes(FORMATS, ["q4_k"]))
def test_an_embedding_is_dequantised_exactly(check, name):
    nodes, constants, table = gguf(name, 21, 512)
    feeds = {"ids": np.arange(21)[::-1].copy()}
    model = build(nodes + "y = Gather(w, ids)", feeds, constants=constants, opset=29)
    assert [launch["kernel"].partition("<")[0] for launch in planned(model, feeds)["launches"]] == [
        "gather_tiles"
    ]
    check(model, feeds, [table[::-1]], rtol=0, atol=0)


@needs_gguf
def test_gguf_layers_merge_and_an_embedding_shares_their_bytes(check):
    (table, constants, w), (gate, of_gate, g), (up, of_up, u) = (
        gguf("q4_0", n, 256, result=name) for name, n in (("w", 480), ("g", 256), ("u", 256))
    )
    constants |= of_gate | of_up | {"bias": random((480,)), "small": np.float32(1 / 1024)}
    nodes = """e = Gather(w, ids)  a = Gemm <transB = 1> (e, g)  b = Gemm <transB = 1> (e, u)
        s = Mul(b, small)  t = Sign(a)  h = Mul(t, s)  y = Gemm <transB = 1> (h, w, bias)"""
    feeds = {"ids": np.array([-3])}
    model = build(table + gate + up + nodes, feeds, constants=constants, opset=29)
    assert_packed(model, feeds, constants, ["gather_tiles", "matvec_packed", "matvec_packed"])
    e = w[feeds["ids"]].astype(float)
    expected = (np.sign(e @ g.T) * (e @ u.T) / 1024) @ w.T + constants["bias"]
    check(model, feeds, [expected.astype(np.float32)], rtol=1e-5, atol=1e-5)


@needs_gguf
@pytest.mark.parametrize(
    ("stored", "step", "is_packed"),
    [
        ("float16", "Identity(w)", True),
        ("float32", "CastLike(w, x)", True),
        ("bfloat16", "CastLike(w, x)", False),  # the model asks for that rounding
    ],
)
def test_steps_between_gguf_and_its_layer(stored, step, is_packed):
    nodes, constants, _ = gguf("q4_0", 64, 512, stored)
    feeds = {"x": np.zeros((1, 512), np.float16)}
    model = build(nodes + f"v = {step}  y = Gemm <transB = 1> (x, v)", feeds, constants=constants, opset=29)
    assert planned(model, feeds)["launches"][-1]["kernel"].startswith("matvec_packed") == is_packed


def levels(shape, codes, seed):
    return ((random(shape, "uint8", seed) >> 4).astype(np.int8) - 8 * (codes == "int4")).astype(codes)


@pytest.mark.parametrize(
    ("codes", "has_zeros", "is_transposed"),
    [("int4", False, False), ("uint4", True, True), ("uint4", False, False)],
)
def test_qdq_with_four_bits(check, codes, has_zeros, is_transposed):
    constants = {"q": levels((192, 48), codes, 0), "s": random((6, 48)) / 64} | (
        {"z": levels((6, 48), codes, 1)} if has_zeros else {}
    )
    nodes = f"w = DequantizeLinear <axis = {-is_transposed}, block_size = 32> ({', '.join(constants)}) "
    if is_transposed:
        constants = {name: x.T.copy() for name, x in constants.items()}
    feeds = {"x": random((1, 192))}
    model = build(
        nodes + ("t = Transpose(w) y = MatMul(x, t)" if is_transposed else "y = MatMul(x, w)"),
        feeds,
        constants=constants,
    )
    report = planned(model, feeds)
    assert [launch["kernel"].partition("<")[0] for launch in report["launches"]] == ["matvec_packed"]
    assert report["weight_bytes"] < 0.7 * constants["q"].size
    check(model, feeds, ReferenceEvaluator(model).run(None, feeds), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("attributes", "scales", "is_packed"),
    [
        ("axis = 0, block_size = 376", (1, 48), True),  # as onnxruntime quantises channel-wise
        ("axis = 0, block_size = 96", (4, 48), True),
        ("axis = -1", (48,), True),
        ("axis = 0", (), True),
        ("axis = 0", (376,), False),
        ("axis = 0, block_size = 24", (16, 48), False),
        ("axis = 1, block_size = 16", (376, 3), False),
    ],
)
def test_qdq_at_each_granularity(check, attributes, scales, is_packed):
    constants = {
        "q": levels((376, 48), "uint4", 0),
        "s": random(scales) / 64,
        "z": levels(scales, "uint4", 1),
    }
    feeds = {"x": random((1, 376))}
    nodes = f"w = DequantizeLinear <{attributes}> (q, s, z)  y = MatMul(x, w)"
    model = build(nodes, feeds, constants=constants)
    assert (planned(model, feeds)["weight_bytes"] < 0.7 * constants["q"].size) == is_packed
    check(model, feeds, ReferenceEvaluator(model).run(None, feeds), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("length", [1, 48])
def test_a_bias_whose_length_is_not_known_at_load(check, length):
    constants = {"q": levels((64, 48), "int4", 0), "s": random((48,)) / 64}
    feeds = {"x": random((2, 64)), "b": random((length,))}
    model = build("w = DequantizeLinear(q, s)  y = Gemm(x, w, b)", feeds, constants=constants)
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "length"
    check(model, feeds, ReferenceEvaluator(model).run(None, feeds), rtol=1e-5, atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("QOperator", {}),
        ("QOperator", {"bits": 2, "block_size": 32}),
        ("QOperator", {"bits": 8, "is_symmetric": True}),
        ("QDQ", {"block_size": 32}),
        ("QDQ", {"is_symmetric": True, "channel_wised_quantize": True}),
    ],
    ids=str,
)
def test_what_onnxruntimes_quantiser_writes(check, form, options):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    feeds = {"x": random((3, 384))}
    plain = build("[layer] y = MatMul(x, w)", feeds, constants={"w": random((384, 160)) / 20})
    quantiser = MatMulNBitsQuantizer(plain, quant_format=QuantFormat[form], **options)
    quantiser.process()
    model = quantiser.model.model
    assert planned(model, feeds)["weight_bytes"] <= 1.1 * model.ByteSize()
    check(
        model,
        feeds,
        ReferenceEvaluator(model).run(None, feeds) if form == "QDQ" else oracle(model, feeds),
        rtol=1e-5,
        atol=1e-5,
    )


def tied(dtype="float32", zeros=None):
    """As onnxruntime-genai's builder ties them."""
    head, constants, _ = layer("y", "e", 192, 48, zeros=zeros, dtype=dtype)
    factors = "y_scales, y_zeros" if zeros else "y_scales"
    lookup = f"""table = Reshape(y_codes, flat)
        e = com.microsoft.GatherBlockQuantized <block_size = 32> (table, ids, {factors}) """
    return lookup + head, constants | {"flat": np.array([48, 96])}


@pytest.mark.parametrize("zeros", [None, "packed"])
def test_a_tied_embedding_has_no_copy_of_its_own(check, zeros):
    (nodes, constants), feeds = tied(zeros=zeros), {"ids": np.array([[0, 9, 47], [-1, 24, 9]])}
    model = build(nodes, feeds, "e y", constants)
    assert_packed(model, feeds, constants, ["gather_tiles", "matmul_packed"], precision="fp32")
    check(model, feeds, oracle(model, feeds), rtol=1e-5, atol=1e-5)


def test_an_embedding_that_is_tied_to_prepacked_weights_is_refused():
    """The builder writes that, and no runtime gets the embeddings out of it."""
    (nodes, constants), feeds = tied(), {"ids": np.array([5])}
    model = build(nodes.replace("<K", "<weight_prepacked = 1, K"), feeds, "y", constants)
    with pytest.raises(ModelError, match="shared_embeddings=false"):
        planned(model, feeds)


def test_an_index_beyond_a_tied_embedding(provider):
    (nodes, constants), feeds = tied(), {"ids": np.array([48])}
    session = ep_cuda.InferenceSession(build(nodes, feeds, "y", constants), provider)
    with pytest.raises(ep_cuda.Error, match="an index is out of range"):
        session.run(None, feeds)


SAMPLES = [
    Sample(tied("float16")[0], {"ids": np.array([5])}, tied("float16")[1], dtypes=("float16",), wide=0.8)
]
