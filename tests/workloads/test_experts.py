"""Mixtures of experts from onnxruntime-genai's builder. test_genai_models.py has gpt-oss's usual forms."""

import numpy as np
import onnx
import pytest

import ep_cuda
from ep_cuda.device.emulator import EmulatorDevice
from tests.harness import assert_same, session_on
from tests.ops.experts.cases import model_of, tolerances_of
from tests.workloads.genai_builder import MIXTURES, TOKENS, built, transformers_logits
from tests.workloads.test_genai_models import (
    PADDED,
    STEPS,
    TOLERANCES,
    UNPADDED,
    Decoder,
    assert_close,
    onnxruntimes,
    ours,
    unchecked,  # noqa: F401
)

pytestmark = pytest.mark.workload


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"{family}-{kind}"
            for family in MIXTURES
            for kind in ("cuda-fp16", "cuda-bf16", "cuda-int4", "cpu-int4")
        ),
        *(f"gptoss-cuda-int4-{option}" for option in ("bf16", "experts8", "rawexperts", "percolumn")),
        "gptoss-cuda-int4-mxfp4-bf16",
    ],
)
def test_the_logits_of_transformers(provider, name):
    family, decoder = name.partition("-")[0], ours(provider, name, 2)
    found = decoder.padded(TOKENS, UNPADDED if family in MIXTURES else PADDED, STEPS)  # those are recurrent
    assert_close(found, transformers_logits(family), TOLERANCES[decoder.dtype])


@pytest.mark.parametrize("family", MIXTURES)
def test_a_padded_batch_gives_the_logits_of_onnxruntime(provider, family):
    name, run = f"{family}-cpu-fp32", (TOKENS, PADDED, STEPS)
    expected = onnxruntimes(name, 2).padded(*run)
    assert_close(ours(provider, name, 2).padded(*run), expected, TOLERANCES["float32"])


@pytest.mark.parametrize(
    "name", ["gptoss-cuda-int4", "gptoss-cuda-int4-mxfp4", *(f"{family}-cuda-int4" for family in MIXTURES)]
)
def test_generate_takes_what_onnxruntime_finds_likeliest(provider, name):
    """The 4-bit weights are exact, so the float32 file is the same model."""
    prompts = [row[:length].tolist() for row, length in zip(TOKENS, PADDED, strict=True)]
    options = {"max_new_tokens": STEPS, "temperature": 0, "stop_tokens": []}
    sequels = ep_cuda.generate(ours(provider, name, 2).session, prompts, **options).tokens()
    for prompt, sequel in zip(prompts, sequels, strict=True):
        engine = onnxruntimes(f"{name.partition('-')[0]}-cpu-fp32", 1)
        (logits,) = engine.padded(np.array([prompt + sequel]), [len(prompt)], STEPS - 1)
        logits = logits[len(prompt) - 1 :]
        shortfalls = logits.max(1) - logits[range(STEPS), sequel]
        assert shortfalls.max() <= TOLERANCES["float16"] * logits.std()


def test_a_layer_of_phi_gives_the_result_of_transformers(provider):
    """The builder cannot read this class, and onnxruntime has no sparse mixer for the CPU."""
    import torch
    from onnxruntime_genai.models.quantization.cuda_quantizer import CudaQuantizer
    from transformers.models.phimoe.modeling_phimoe import PhimoeConfig, PhimoeSparseMoeBlock

    rng = np.random.default_rng(0)
    layer = PhimoeSparseMoeBlock(PhimoeConfig(hidden_size=128, intermediate_size=192)).eval()
    # Logits that float16 holds, of which some are near enough to share.
    x, router = rng.integers(0, 4, (1, 20, 128)) / 2, rng.integers(0, 3, (16, 128)) / 16
    with torch.no_grad():
        layer.router.weight.copy_(torch.from_numpy(router))
        for matrices in layer.experts.parameters():
            matrices.copy_(torch.from_numpy(rng.integers(-7, 8, matrices.shape) / 64))
            matrices[..., 0] = -8 / 64
        expected = layer(torch.from_numpy(x).float()).half().numpy()
    constants, gate_and_up = {}, layer.experts.gate_up_proj.chunk(2, 1)
    for name, matrices in zip("132", (*gate_and_up, layer.experts.down_proj), strict=True):
        quantised = (CudaQuantizer.qmoe_per_channel_quantize(each, 4, prepack=True) for each in matrices)
        codes, scales = map(np.stack, zip(*quantised, strict=True))
        constants |= {f"w{name}": codes, f"s{name}": scales.astype(np.float16)}
    feeds = {"x": np.float16(x), "logits": np.float16(x[0] @ router.T)}
    model = model_of("QMoE", feeds, constants, k=2, activation_type="silu", use_sparse_mixer=1)
    found = ep_cuda.InferenceSession(model, provider, cpu_fallback=False).run(None, feeds)
    assert_same(found, [expected], **tolerances_of(expected))


@pytest.mark.parametrize(
    "name", ["gptoss-cuda-fp16", "gptoss-cuda-int4", "gptoss-cuda-int4-mxfp4", "qwen3.5moe-cuda-int4"]
)
def test_weights_stay_packed_and_a_token_reads_only_its_experts(name):
    folder, device = built(name), EmulatorDevice(profile=True)
    graph = onnx.load(folder / "model.onnx").graph
    arrays = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    layers = [node for node in graph.node if node.op_type.endswith("MoE")]
    in_expert = sum(arrays[name][0].nbytes for node in layers for name in node.input if name in arrays)
    k = onnx.helper.get_node_attr_value(layers[0], "k")

    session = session_on(device, folder / "model.onnx", cpu_fallback=False)
    decoder, ids = Decoder(session, folder, 1), TOKENS[:1, :1]
    feeds = {"input_ids": ids, "attention_mask": ids**0, "position_ids": decoder.positions(0 * ids)}
    feeds = {name: x for name, x in feeds.items() if name in decoder.inputs} | decoder.state
    session.run(None, feeds)
    launches = [each for each in device.profiles if "experts" in each.kernel.partition("<")[0]]
    assert len(launches) == 3 * len(layers)
    # The rows and the biases, which many blocks read, come to less than one more expert.
    assert k <= sum(each.bytes_read for each in launches) / in_expert < k + 1
    report = session.explain(feeds).to_dict()
    assert report["weight_bytes"] <= 1.1 * sum(array.nbytes for array in arrays.values())
    assert report["host_syncs"] == 0
