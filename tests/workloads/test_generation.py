"""Real decoders generate what onnxruntime does, from an empty cache that is donated."""

import itertools

import pytest
from tokenizers import Tokenizer

import ep_cuda
from ep_cuda.examples import chat, common
from tests.networks import generation
from tests.workloads import exports
from tests.workloads.genai_builder import published

pytestmark = [pytest.mark.workload, pytest.mark.download]
BOTH = ["torchscript", "dynamo"]
BATCHES = [["Once upon a time"], ["The capital of France is", "Cats are"]]


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """The quick tests run the same kernels under the emulator's checks, which would cost minutes here."""
    monkeypatch.setenv("EP_CUDA_EMULATOR_CHECK", "0")


@pytest.mark.parametrize("exporter", BOTH)
@pytest.mark.parametrize("model", [exports.DISTILGPT2, exports.SMOLLM2], ids=["distilgpt2", "SmolLM2"])
def test_the_same_32_tokens_as_onnxruntime(provider, model, exporter):
    path, tokenizer = (
        model.exported(exporter),
        Tokenizer.from_file(common.download(model.repository, "tokenizer.json")),
    )
    session = ep_cuda.InferenceSession(path, provider, precision="fp32", cpu_fallback=False)
    for texts in BATCHES:
        prompts = [tokenizer.encode(text).ids for text in texts]
        assert generation.ours(session, prompts, 32) == generation.onnxruntimes(path, prompts, 32)


@pytest.mark.parametrize(
    ("exporter", "precision"),
    [
        *itertools.product([*BOTH, "dynamo-23"], ["tf32", "fp16"]),
        *itertools.product(["builder"], ["fp16", "int4"]),
    ],
)
def test_what_a_thousand_tokens_of_smollm2_cost(exporter, precision):
    if exporter == "builder":
        path, options = published(exports.SMOLLM2.repository, "cuda", precision) / "model.onnx", {}
    else:
        path, options = exports.SMOLLM2.exported(exporter), {"precision": precision}
    launches, programs, compiles = generation.costs_of_a_thousand_tokens(path, **options)
    assert 0 < launches <= 160
    assert programs <= 12
    assert compiles == 0


def test_the_example_exports_its_model_and_answers(provider, capsys):
    assert chat.main(["What is the capital of France?", "--tokens", "7", "--provider", provider]) == 0
    assert "Paris" in capsys.readouterr().out
