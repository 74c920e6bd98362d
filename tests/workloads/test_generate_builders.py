"""`generate` on the files of onnxruntime-genai's builder. The oracles take each text whole and alone."""

import numpy as np
import pytest

import ep_cuda
from tests.cli.commands import invoke
from tests.generation.toys import opened
from tests.workloads.genai_builder import FAMILIES, SHORT_CONTEXT, TOKENS, built, transformers_logits
from tests.workloads.test_genai_models import onnxruntimes, unchecked  # noqa: F401

pytestmark = pytest.mark.workload
PROMPTS = [TOKENS[0, :13], TOKENS[1, :1], TOKENS[1, :6]]


def greedy(logits_after, prompts, count):
    texts = [list(prompt) for prompt in prompts]
    for text in texts * count:
        text.append(int(logits_after(np.array([text])).argmax()))
    return [text[-count:] for text in texts]


def by_onnxruntime(name, prompts, count):
    oracle = onnxruntimes(name, 1)
    empty = oracle.state

    def logits_after(text):
        oracle.state = empty
        return oracle.padded(text, [text.size], 0)[0][-1]

    return greedy(logits_after, prompts, count)


def ours(provider, name, prompts, count, **options):
    session = opened(provider, built(name) / "model.onnx", precision="fp32", cpu_fallback=False)
    return ep_cuda.generate(session, prompts, max_new_tokens=count, stop_tokens=[], **options).tokens()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokens_of_onnxruntime(provider, family):
    name = f"{family}-cpu-fp32"
    assert ours(provider, name, PROMPTS, 20, chunk_size=8) == by_onnxruntime(name, PROMPTS, 20)


def test_past_the_capacity_of_a_windowed_cache(provider, monkeypatch):
    monkeypatch.setattr("ep_cuda.generation.caches._WINDOW_SLACK", 2)
    name = "gemma2-cpu-fp32"
    assert ours(provider, name, PROMPTS, 20, chunk_size=8) == by_onnxruntime(name, PROMPTS, 20)


def test_each_row_changes_its_rotary_tables_at_its_own_length(provider):
    prompts = [np.tile(TOKENS[0], 3)[: SHORT_CONTEXT + more] for more in (-9, -2, 1, 4)]
    assert ours(provider, "phi4-cpu-fp32", prompts, 6, chunk_size=64) == by_onnxruntime(
        "phi4-cpu-fp32", prompts, 6
    )


@pytest.mark.parametrize(
    "name", ["llama-cuda-fp16-pruned", "llama-cpu-fp16", "qwen2-cuda-int4", "lfm2-cuda-bf16"]
)
def test_in_half_precision_a_token_is_among_the_likeliest_of_transformers(provider, name):
    lengths, logits = (31, 9), transformers_logits(name.partition("-")[0])
    found = ours(
        provider, name, [text[:n] for text, n in zip(TOKENS, lengths, strict=True)], 3, chunk_size=32
    )
    for row, length, tokens in zip(logits, lengths, found, strict=True):
        assert row[length - 1, tokens[0]] > row[length - 1].max() - 0.1 * row.std()


def test_the_tokens_of_transformers_with_a_repetition_penalty(provider):
    import torch
    import transformers

    name, options = "qwen2-cpu-fp32", {"repetition_penalty": 1.3}
    model = transformers.AutoModelForCausalLM.from_pretrained(built(name).with_name("checkpoint"))
    expected = [
        model.generate(torch.tensor(p[None]), max_new_tokens=20, eos_token_id=-1, **options)[
            0, len(p) :
        ].tolist()
        for p in PROMPTS
    ]
    assert ours(provider, name, PROMPTS, 20, **options) == expected


def test_chat_takes_the_builders_folder():
    import transformers

    folder, question = built("llama-cpu-fp32"), [{"role": "user", "content": "Hi"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    expected = tokenizer.decode(by_onnxruntime("llama-cpu-fp32", [prompt], 8)[0], skip_special_tokens=True)
    shown = invoke("chat", folder, "Hi", "--tokens", 8, "-p", "cpu").stdout.strip()
    assert shown and shown == "".join(filter(str.isprintable, expected)).rstrip("\ufffd").strip()
