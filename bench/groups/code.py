"""Group `code`: instructions in the hot sm_90 kernels. See docs/contributing/machine-code.md."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.groups import inference
from bench.groups.sass import Code, disassemble, find_nvdisasm
from bench.harness.figures import Figure
from bench.harness.rig import SessionOn
from bench.models import bert, resnet
from ep_cuda.core.dtypes import (
    BFLOAT16,
    FLOAT4_E2M1,
    FLOAT8_E4M3,
    FLOAT16,
    FLOAT32,
    UINT8,
    Array,
    DType,
    bit_width,
)
from ep_cuda.device.kernel import HOPPER, Kernel
from ep_cuda.device.launch import Launch
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor.compile import assemble
from ep_cuda.executor.report.profile import short_name

_MOST_FOR_LAYER_NORM = 250
_MOST_FOR_GELU = 32
_MOST_BEFORE_LOAD, _MOST_IN_EPILOGUE = 180, 400
_MOST_IN_NORMALISING_EPILOGUE = 500
_LAUNCHES_IN_A_LAYER, _MOST_FOR_THE_CHECK, _MOST_FOR_A_CHECKED_FLOAT = 7, 0.16, 2.1
_MOST_STEM_WORK = 1.2
_MOST_TO_DEQUANTISE, _MOST_FOR_A_WEIGHT = 2, 3
_MOST_TO_DEQUANTISE_Q4_K = 2.2  # its scales are quantised too

_WEIGHT_ONLY = [("int8", np.dtype(np.int8), 128), ("NVFP4", FLOAT4_E2M1, 16), ("MXFP8", FLOAT8_E4M3, 32)]

_ROWS, _HIDDEN = 32 * inference.TOKENS, bert.BERT_BASE.hidden
# (M, K, N): BERT-base's at batch 1 and 32, and others that reach the remaining tiles.
_GEMMS = [
    *((rows, *sizes) for rows in (128, _ROWS) for sizes in ((768, 2304), (768, 768), (3072, 768))),
    (128, 384, 384),
    (48, 384, 1152),
    (1024, 768, 768),
    (_ROWS, 768, 3072),
    (25088, 512, 128),
    (4096, 4096, 4096),
]
_ROW_OPS = {
    "LayerNormalization": "y = LayerNormalization(x, scale, bias)",
    "LayerNormalization of a sum": "s = Add(x, skip)  y = LayerNormalization(s, scale, bias)",
    "RMSNormalization": "y = RMSNormalization(x, scale)",
    "Softmax": "y = Softmax(x)",
}
_PAIR = "l = QuantizeLinear(h, s, z)  d = DequantizeLinear(l, s, z)"
# From h to g, and the limit for int8.
_REQUANTISATIONS = {
    "a Relu": ("g = Relu(h)", 16),
    "a Q, a DQ and a residual": (f"{_PAIR}  e = DequantizeLinear(r, s, z)  g = Add(d, e)", 28),
    "a Q, a DQ and a Gelu": (f"{_PAIR}  g = Gelu(d)", 22),
}
# From h to y, and the limit.
_ACTIVATIONS = {
    "Gelu": ("y = Gelu(h)", _MOST_FOR_GELU),
    "GELU spelled with Erf": (
        "a = Div(h, root)  b = Erf(a)  c = Add(b, one)  d = Mul(h, c)  y = Mul(d, half)",
        _MOST_FOR_GELU,
    ),
    "Gelu with tanh": ('y = Gelu<approximate="tanh">(h)', _MOST_FOR_GELU),
    "SiLU": ("s = Sigmoid(h)  y = Mul(h, s)", None),
}


def _launches(
    model: onnx.ModelProto, feeds: Mapping[str, Array], precision: str = "tf32", architecture: int = HOPPER
) -> list[tuple[Launch, tuple[str, ...]]]:
    """Those of a run, by default on an H100, each with the names of its nodes."""
    with SessionOn(RecordingDevice(architecture, cubins=True), model, precision) as session:
        (segment,) = session.explain(feeds)._segments
    return list(zip(segment.launches, segment.launch_nodes, strict=True))


def _kernel_of(
    nodes: str,
    feeds: Mapping[str, Array],
    constants: Mapping[str, Array],
    architecture: int = HOPPER,
    opset: int = 23,
) -> Kernel:
    """The one kernel of some nodes in ONNX's text syntax."""
    graph = onnx.parser.parse_graph(f"g () => () {{ {nodes} }}")
    used = {name for node in graph.node for name in node.input}
    feeds = {name: x for name, x in feeds.items() if name in used}
    graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    )
    graph.output.append(helper.make_empty_tensor_value_info("y"))
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())
    model = helper.make_model(
        graph,
        ir_version=11,
        opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)],
    )
    ((launch, _),) = _launches(model, feeds, architecture=architecture)
    return launch.kernel


def layer_norms() -> Iterator[Figure]:
    config = replace(bert.BERT_BASE, layers=2, vocabulary=64)
    model = bert.encoder(config)
    for batch in inference.BATCHES:
        launches = _launches(model, bert.encoder_feeds(config, batch, inference.TOKENS), "fp16")
        norms = [launch for launch, nodes in launches if any(n.startswith("ReduceMean") for n in nodes)]
        # The first also adds up the embeddings, and the last two serve the float32 output.
        count = max(len(disassemble(launch.kernel)) for launch in norms[1:-2])
        yield Figure(f"BERT-base's LayerNorm in fp16, batch {batch}", count, "", _MOST_FOR_LAYER_NORM)


def overflow_checks() -> Iterator[Figure]:
    """What precision="fp16" adds to each kernel of a layer of BERT-base, at batch 32."""
    config = replace(bert.BERT_BASE, layers=2, vocabulary=64)
    run = bert.encoder(config), bert.encoder_feeds(config, 32, inference.TOKENS), "fp16"
    with mock.patch.object(assemble, "with_overflow_checks", lambda segment, narrowed: segment):
        plain = _launches(*run)
    pairs = [(old.kernel, new.kernel) for (old, _), (new, _) in zip(plain, _launches(*run), strict=True)]
    # The layer starts with its first GEMM, and the next one repeats its kernels.
    first = next(n for n, (launch, _) in enumerate(plain) if launch.multiply_adds)
    for old, new in dict.fromkeys(pairs[first : first + _LAUNCHES_IN_A_LAYER]):
        before, after = len(disassemble(old)), len(disassemble(new))
        name = f"The check for overflow in {short_name(old.expression)} of {before} instructions"
        # An unrolled epilogue is little but its results, so its limit is for each narrowed float.
        floats = 2 * len(disassemble(old).matching(r"F2FP.*")) * old.expression.startswith("matmul_wgmma")
        most = floats * _MOST_FOR_A_CHECKED_FLOAT if floats else before * _MOST_FOR_THE_CHECK
        yield Figure(name, after - before, "", most)


def row_ops() -> Iterator[Figure]:
    x, weights = np.zeros((_ROWS, _HIDDEN), FLOAT16), np.ones(_HIDDEN, FLOAT16)
    for name, nodes in _ROW_OPS.items():
        kernel = _kernel_of(nodes, {"x": x, "skip": x}, {"scale": weights, "bias": weights})
        most = _MOST_FOR_LAYER_NORM if name == "LayerNormalization" else None
        yield Figure(f"{name}, {_HIDDEN} halves", len(disassemble(kernel)), "", most)


def _gemm_operands(rows: int, k: int, columns: int) -> tuple[dict[str, Array], dict[str, Array]]:
    constants = {"w": np.zeros((k, columns), FLOAT16), "bias": np.ones(columns, FLOAT16)}
    return {"x": np.zeros((rows, k), FLOAT16)}, constants


def _activations(dtype: DType, in_epilogue: bool) -> Iterator[Figure]:
    before, feeds, constants = "", {"h": np.zeros((_ROWS, _HIDDEN), dtype)}, dict[str, Array]()
    if in_epilogue:
        before = "p = MatMul(x, w)  h = Add(p, bias)"
        feeds, constants = _gemm_operands(_ROWS, _HIDDEN, bert.BERT_BASE.intermediate)
    constants |= {name: np.array(x, dtype) for name, x in (("root", math.sqrt(2)), ("one", 1), ("half", 0.5))}

    def kernel(nodes: str) -> Kernel:
        return _kernel_of(f"{before} {nodes}", feeds, constants)

    # Floor is an instruction that nothing else needs. Neg is one instruction, and changes nothing around it.
    plain = kernel("y = Floor(h)"), kernel("y = Neg(h)")
    place = "in a GEMM's epilogue" if in_epilogue else "alone"
    for name, (nodes, most) in _ACTIVATIONS.items():
        own = kernel(nodes)
        floor, neg = (disassemble(_with_epilogue_of(other, own) if in_epilogue else other) for other in plain)
        count = 1 + (len(disassemble(own)) - len(neg)) / len(floor.matching(r"FRND\..*"))
        yield Figure(f"{name}, {dtype}, {place}", count, "an element", most)


def _with_epilogue_of(other: Kernel, gemm: Kernel) -> Kernel:
    """The epilogue has a say in the choice of a tile, and counts compare only for the same tile."""
    wanted, replaced = (re.findall(r"Fused_\w+", kernel.expression)[0] for kernel in (other, gemm))
    text = gemm.source.text.partition(f"struct {replaced}")[0]
    text += other.source.text[other.source.text.index(f"struct {wanted}") :]
    return Kernel(gemm.source._replace(text=text), gemm.expression.replace(replaced, wanted))


def activations() -> Iterator[Figure]:
    yield from _activations(FLOAT32, in_epilogue=False)
    yield from _activations(FLOAT16, in_epilogue=False)
    yield from _activations(FLOAT16, in_epilogue=True)


def _gemm_codes(nodes: str) -> Iterator[tuple[str, Code]]:
    """Those that an H100 launches, and the mma.sync ones that an A100 would, all compiled for sm_90."""
    kernels = (_kernel_of(nodes, *_gemm_operands(*sizes), card) for card in (HOPPER, 80) for sizes in _GEMMS)
    for kernel in dict.fromkeys(kernels):
        tile = re.search(r"Tile<(\d+), (\d+)", kernel.expression)
        yield (
            short_name(kernel.expression) + (f", {tile[1]} x {tile[2]}" if tile else ""),
            disassemble(kernel),
        )


def gemms() -> Iterator[Figure]:
    for name, code in _gemm_codes("p = MatMul(x, w)  y = Add(p, bias)"):
        yield Figure(f"{name}, before its first load", len(code.before_first_load()), "", _MOST_BEFORE_LOAD)
        yield Figure(f"{name}, in a bias epilogue", len(code.epilogue()), "", _MOST_IN_EPILOGUE)
    for name, code in _gemm_codes("p = MatMul(x, w)  y = BatchNormalization(p, bias, bias, bias, bias)"):
        count = len(code.epilogue())
        yield Figure(f"{name}, in a BatchNormalization epilogue", count, "", _MOST_IN_NORMALISING_EPILOGUE)


def requantisations() -> Iterator[Figure]:
    """Layers as onnxruntime's quantiser writes them, with a scale for each column."""
    k, columns = _HIDDEN, bert.BERT_BASE.intermediate
    for dtype in np.dtype(np.int8), FLOAT8_E4M3:
        feeds = {"x": np.zeros((_ROWS, k), dtype), "r": np.zeros((_ROWS, columns), dtype)}
        constants = {
            "q": np.zeros((k, columns), dtype),
            "z": np.zeros((), dtype),
            "bias": np.ones(columns, FLOAT32),
        }
        constants |= {"scales": np.ones(columns, FLOAT32), "s": np.array(0.0371, FLOAT32)}
        layer = (
            "a = DequantizeLinear(x, s)  w = DequantizeLinear(q, scales)  p = MatMul(a, w)  h = Add(p, bias)"
        )
        for name, (nodes, most) in _REQUANTISATIONS.items():
            code = disassemble(_kernel_of(f"{layer}  {nodes}  y = QuantizeLinear(g, s, z)", feeds, constants))
            results = sum(
                bits // 8 * len(code.epilogue().matching(rf"STG\..*{bits}.*")) for bits in (64, 128)
            )
            limit = most if dtype.kind == "i" else None
            yield Figure(
                f"{dtype} GEMM's epilogue with {name}", len(code.epilogue()) / results, "a result", limit
            )


def four_bits() -> Iterator[Figure]:
    """A square layer of an 8B model, in blocks of 32. An mma takes eight weights of each lane."""
    size, blocks = 4096, 128
    for dtype, has_zeros, rows in itertools.product((FLOAT16, BFLOAT16), (False, True), (1, 16)):
        constants = {"w": np.zeros((size, blocks, 16), UINT8), "scales": np.ones((size, blocks), dtype)}
        constants |= {"zeros": np.zeros((size, blocks // 2), UINT8)} if has_zeros else {}
        node = f"com.microsoft.MatMulNBits<K={size}, N={size}, block_size=32>(x, {', '.join(constants)})"
        kernel = _kernel_of(f"y = {node}", {"x": np.zeros((rows, size), dtype)}, constants)
        yield from _for_a_weight(f"4-bit weights{' with zero points' * has_zeros}, {dtype}", kernel, rows)
    for rows in (1, 16) if onnx.defs.has("DequantizePacked") else ():
        attributes = (
            f'format = "gguf:q4_k", shape = [{size}, {size}], output_dtype = {onnx.TensorProto.FLOAT16}'
        )
        nodes = f"w = DequantizePacked <{attributes}> (blocks)  y = Gemm <transB = 1> (x, w)"
        constants = {"blocks": np.zeros(size * size // 256 * 144, UINT8)}
        kernel = _kernel_of(nodes, {"x": np.zeros((rows, size), FLOAT16)}, constants, opset=29)
        yield from _for_a_weight("GGUF's Q4_K, float16", kernel, rows, _MOST_TO_DEQUANTISE_Q4_K)


def other_codes() -> Iterator[Figure]:
    """The same layer behind a DequantizeLinear, for a token."""
    size = 4096
    for name, codes, block in _WEIGHT_ONLY:
        for dtype in FLOAT16, BFLOAT16:
            constants = {"q": np.zeros((size, size), codes), "s": np.ones((size, size // block), dtype)}
            nodes = f"w = DequantizeLinear <block_size = {block}> (q, s)  y = Gemm <transB = 1> (x, w)"
            kernel = _kernel_of(nodes, {"x": np.zeros((1, size), dtype)}, constants)
            yield from _for_a_weight(f"{name}, {dtype}", kernel, 1, nibbles=bit_width(codes) // 4)


def _for_a_weight(
    subject: str, kernel: Kernel, rows: int, most: float = _MOST_TO_DEQUANTISE, nibbles: int = 1
) -> Iterator[Figure]:
    """The limits are for 4 bits. A byte takes twice as long to arrive."""
    loop, name = disassemble(kernel).main_loop(), f"{subject}, batch {rows}"
    weights = 8 * len(loop.matching(r"HMMA\..*")) / math.ceil(rows / 8)
    decoding = len(loop.matching(r"(LOP3|SHF|PRMT|HADD2|HMUL2|HFMA2|F2FP?|I2FP?|FADD|FMUL|FFMA)(\..*)?"))
    yield Figure(f"{name}, to dequantise", decoding / weights, "a weight", most * nibbles)
    yield Figure(
        f"{name}, in all",
        len(loop) / weights,
        "a weight",
        _MOST_FOR_A_WEIGHT * nibbles if rows == 1 else None,
    )


def stems() -> Iterator[Figure]:
    config = replace(resnet.RESNET_50, blocks=(1,))
    model = resnet.resnet(config)
    stem, filters = model.graph.node[0], model.graph.initializer[0]
    for precision in inference.PRECISIONS:
        launches = _launches(model, resnet.resnet_feeds(config, 32), precision)
        *_, launch = (launch for launch, nodes in launches if stem.name in nodes)
        read = max(p.tensor.size for p in launch.pointers() if p.tensor.buffer.contents is not None)
        name = f"ResNet-50's stem in {precision}, multiply-adds over the useful ones"
        yield Figure(name, read / math.prod(filters.dims), "times", _MOST_STEM_WORK)


def report(*, rehearsal: bool) -> None:
    """A rehearsal takes only the first row, and passes without nvdisasm."""
    if rehearsal and find_nvdisasm() is None:
        print("\nThe machine code is skipped: nvdisasm was not found.")
        return
    print("\nInstructions for sm_90:\n\n| code | count | at most |\n| --- | --- | --- |")
    for figures in (
        row_ops(),
        layer_norms(),
        overflow_checks(),
        activations(),
        gemms(),
        requantisations(),
        four_bits(),
        other_codes(),
        stems(),
    ):
        for figure in figures:
            print(figure, flush=True)
            if rehearsal:
                return
