"""Tiny random models as optimum-onnx exports them, stored with the logits that transformers gives.

`python -m tests.loops.exports` writes them again, in an environment with the extra `clients`.
"""

import functools
import lzma
import tempfile
from pathlib import Path

import numpy as np

STORED = Path(__file__).parent / "stored"
MERGED = "decoder_model_merged"
FILES = {
    "llama": [MERGED],
    "t5": ["encoder_model", MERGED, "decoder_with_past_model"],
    "whisper": ["encoder_model", MERGED],
}
TASKS = {"llama": "text-generation", "t5": "text2text-generation", "whisper": "automatic-speech-recognition"}
VOCABULARY, STEPS = 56, 20
PROMPT_LENGTHS = {"llama": 5, "t5": 1, "whisper": 3}


@functools.cache
def stored(name, file=MERGED):
    return lzma.decompress((STORED / f"{name}-{file}.onnx.xz").read_bytes())


def logits_of(name):
    return np.load(STORED / f"{name}-logits.npy")


def text(name):
    """A prompt and the tokens that follow it, with their mask. The second row of Llama's is padded."""
    tokens = np.random.default_rng(1).integers(3, VOCABULARY, (2, PROMPT_LENGTHS[name] + STEPS))
    mask = np.ones_like(tokens)
    mask[1, :2] = name != "llama"
    return tokens, mask


def source(name, length=9):
    """The encoder's feeds. The second row of T5's is padded."""
    rng = np.random.default_rng(2)
    if name == "whisper":
        return {"input_features": rng.standard_normal((2, 8, 40), np.float32)}
    mask = np.ones((2, length), np.int64)
    mask[1, -3:] = 0
    return {"input_ids": rng.integers(3, VOCABULARY, mask.shape), "attention_mask": mask}


def random_model(name):
    import torch
    import transformers

    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if name == "llama":
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
        config = transformers.LlamaConfig(**tokens, **sizes, **heads, initializer_range=0.3)
        return transformers.LlamaForCausalLM(config).eval()
    if name == "t5":
        sizes = {
            "d_model": 16,
            "d_kv": 8,
            "d_ff": 24,
            "num_layers": 1,
            "num_decoder_layers": 2,
            "num_heads": 2,
        }
        config = transformers.T5Config(**tokens, **sizes, decoder_start_token_id=0, initializer_factor=1.5)
        return transformers.T5ForConditionalGeneration(config).eval()
    sizes = {"num_mel_bins": 8, "d_model": 16, "max_source_positions": 20, "max_target_positions": 64}
    for part, layers in ("encoder", 1), ("decoder", 2):
        sizes |= {f"{part}_layers": layers, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 24}
    config = transformers.WhisperConfig(
        **tokens, **sizes, decoder_start_token_id=1, init_std=0.3, begin_suppress_tokens=None
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


def export(name, model, folder):
    from optimum.exporters import onnx as exporter
    from optimum.exporters.onnx.model_configs import LlamaOnnxConfig
    from optimum.onnx import merge_decoders

    frames = {"nb_max_frames": 40, "feature_size": 8} if name == "whisper" else {}
    exporter.onnx_export_from_model(
        model, folder, task=f"{TASKS[name]}-with-past", do_validation=False, **frames
    )
    if name == "llama":  # the exporter merges only an encoder-decoder's files by itself
        config = LlamaOnnxConfig(model.config, task=TASKS[name], use_past=True, use_past_in_inputs=False)
        exporter.export(model, config, folder / "first.onnx", opset=18)
        merge_decoders(folder / "first.onnx", folder / "model.onnx", save_path=folder / f"{MERGED}.onnx")


def by_transformers(name, model):
    """All positions in one pass, without a cache."""
    import torch

    tokens, mask = text(name)
    feeds = {"input_ids": tokens, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask}
    if name != "llama":
        feeds = source(name) | {"decoder_input_ids": tokens}
    with torch.no_grad():
        return model(**{key: torch.from_numpy(array) for key, array in feeds.items()}).logits.numpy()


if __name__ == "__main__":
    for name, files in FILES.items():
        np.save(STORED / f"{name}-logits.npy", by_transformers(name, model := random_model(name)))
        with tempfile.TemporaryDirectory() as folder:
            export(name, model, Path(folder))
            for file in files:
                packed = lzma.compress((Path(folder) / f"{file}.onnx").read_bytes())
                (STORED / f"{name}-{file}.onnx.xz").write_bytes(packed)
