"""Mixtures of experts from onnxruntime-genai's builder. test_genai_models.py has gpt-oss's usual forms."""

import numpy as np
import onnx
import pytest

import ep_cuda
from ep_cuda.device.emulator import EmulatorDevice
from tests.harness import session_on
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
