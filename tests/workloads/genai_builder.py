"""Tiny random language models as onnxruntime-genai's builder writes them, with transformers' logits.

`python -m tests.workloads.genai_builder llama-cuda-fp16 qwen3-cpu-int4` builds some and prints their folders.
"""

import contextlib
import io
import json
import shutil
import sys
import zlib
from importlib.metadata import version

import numpy as np
from filelock import FileLock

from ep_cuda.device.cache import cache_directory

# One set of sizes, so that the families share kernels. The builder takes any layer that is as wide as
# the vocabulary for the head.
VOCABULARY, WINDOW, CONTEXT, SHORT_CONTEXT, PAGE = 448, 8, 256, 64, 16
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, (2, 32))

_LOCAL_AND_GLOBAL = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
# The builder rounds the root of the hidden size, which scales the embeddings, to two decimals.
_GEMMA = _LOCAL_AND_GLOBAL | {"query_pre_attn_scalar": 64, "hidden_size": 256}
_LONG_ROPE = {
    "type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": np.linspace(1, 2, 24).tolist(),
    "long_factor": np.linspace(2, 8, 24).tolist(),
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1.5e5,
    "factor": 4.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 256,
}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 128}
# The class in transformers, and what its config has besides the sizes.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", {"sliding_window": WINDOW}),
    "qwen2": ("Qwen2ForCausalLM", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", {}),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", _QWEN3_5),
    "gemma2": ("Gemma2ForCausalLM", _GEMMA | {"attn_logit_softcapping": 5.0}),
    "gemma3": ("Gemma3ForCausalLM", _GEMMA),
    "phi3": ("Phi3ForCausalLM", {"original_max_position_embeddings": CONTEXT, "sliding_window": WINDOW}),
    "phi4": (
        "Phi3ForCausalLM",
        {
            "original_max_position_embeddings": SHORT_CONTEXT,
            "rope_parameters": _LONG_ROPE,
            "num_attention_heads": 2,  # its config counts the factors from the hidden size
            "num_key_value_heads": 1,
            "tie_word_embeddings": True,
        },
    ),
    "gptoss": (
        "GptOssForCausalLM",
        _LOCAL_AND_GLOBAL | _EXPERTS | {"rope_parameters": _YARN, "max_position_embeddings": 1024},
    ),
    "lfm2": (
        "Lfm2ForCausalLM",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
}
_ROUTED = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
MIXTURES = {
    "qwen3.5moe": (
        "Qwen3_5MoeForConditionalGeneration",
        _QWEN3_5 | _ROUTED | {"shared_expert_intermediate_size": 64},
    ),
    "lfm2moe": (
        "Lfm2MoeForCausalLM",
        _ROUTED | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 0},
    ),
}
# The builder takes this one's MLP for the head, and writes a file that no runtime loads.
MISTAKEN = {"mistaken": (FAMILIES["gemma2"][0], FAMILIES["gemma2"][1] | {"intermediate_size": VOCABULARY})}
# The builder's extra options, by the word that stands for them in a model's name.
OPTIONS = {
    "paged": ["use_paged_attention=true", f"paged_block_size={PAGE}"],
    "prepacked": ["matmulnbits_weights_prepacked=1"],
    "prepacked90": ["matmulnbits_weights_prepacked=2", "block_size=64"],
    "bf16": ["use_cuda_bf16=true"],
    "unwindowed": ["windowed_kv_cache=false"],
    "pruned": ["prune_lm_head=true"],
    "graph": ["enable_cuda_graph=true"],
    "qdq": ["use_qdq=true"],
    "normsapart": ["fuse_qk_norm_gqa=false"],
    "mxfp4": ["moe_quant_type=mxfp4"],
    "experts8": ["moe_quant_type=int8"],
    "experts2": ["moe_quant_type=int2", "qmoe_block_size=64"],
    "rawexperts": ["qmoe_weights_prepacked=0"],
    "percolumn": ["qmoe_block_size=0"],
    "deltanet": ["linear_attn_op=gated_delta_net"],
}
_TWICE_MXFP4 = [0, 1, 2, 3, 4, 6, 8, 12]
_CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def built(name):
    """The folder of FAMILY-TARGET-PRECISION[-OPTION...], which is kept in the cache."""
    family, target, precision, *options = name.split("-")
    source = _checkpoint(family)
    return _built(source, source.parent / name, target, precision, options)


def published(repository, target, precision):
    """The folder of a real model."""
    from huggingface_hub import snapshot_download

    folder = _exports() / repository / f"{target}-{precision}"
    return _built(snapshot_download(repository), folder, target, precision, ())


def _built(source, destination, target, precision, options):
    def build(folder):
        from onnxruntime_genai.models import builder

        arguments = None, str(source), str(folder), precision, target, str(folder / "temporary")
        extra = ["hf_token=false", *(option for word in options for option in OPTIONS[word])]
        with contextlib.redirect_stdout(io.StringIO()):
            parsed = builder.parse_extra_options(*arguments, extra)
            _spell_for_the_builder(parsed["hf_details"]["hf_config"])
            builder.create_model(*arguments, **parsed)

    return _cached(destination, build)


def transformers_logits(family):
    """For TOKENS, in float32."""
    return np.load(_checkpoint(family) / "logits.npy")


def _spell_for_the_builder(config):
    """It takes windows only from layer_types, and Gemma 3's RoPE only as transformers 4 had it."""
    if getattr(config, "sliding_window", None) and not getattr(config, "layer_types", None):
        config.layer_types = ["sliding_attention"] * config.num_hidden_layers
    if local := getattr(config, "rope_parameters", {}).get("sliding_attention"):
        config.rope_local_base_freq = local["rope_theta"]
        config.rope_parameters = config.rope_parameters["full_attention"]


def _cached(folder, make):
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):  # against pytest's other workers
        if not (folder / "done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / "done").touch()
    return folder


def _checkpoint(family):
    recipe = (FAMILIES | MIXTURES | MISTAKEN)[family]

    def save(folder):
        import torch
        import transformers

        kind, settings = getattr(transformers, recipe[0]), SIZES | recipe[1]
        if "vision_config" in kind.config_class.sub_configs:
            settings = {"text_config": settings, "vision_config": _VISION}
        model = kind(kind.config_class(**settings, attn_implementation="eager")).eval()
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                parameter.copy_(torch.from_numpy(_weights(family, name, parameter.numpy())).bfloat16())
            np.save(folder / "logits.npy", model(torch.from_numpy(TOKENS), use_cache=False).logits.numpy())
        model.save_pretrained(folder)
        if family == "gptoss":
            _save_experts_as_mxfp4(model, folder)
        _tokenizer(transformers).save_pretrained(folder)

    digest = zlib.crc32(repr([SIZES, recipe]).encode())
    return _cached(_exports() / f"{family}-{digest:08x}" / "checkpoint", save)


def _exports():
    versions = "-".join(f"{package}-{version(package)}" for package in ("onnxruntime-genai", "transformers"))
    return cache_directory() / "exports" / versions


def _weights(family, name, initial):
    """Matrices lie on the grid of 4-bit blocks, so one set of logits serves every precision."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if "norm" in name:  # whether it multiplies by the weight, or by 1 more
        return initial + rng.integers(-16, 17, initial.shape) / 64
    is_mxfp4 = "experts" in name and family == "gptoss"
    shape = initial.mT.shape if is_mxfp4 else initial.shape
    if len(shape) < 2 or "bias" in name or shape[-1] % 32:
        return rng.normal(0, 1 if "sinks" in name else 0.3, initial.shape)
    levels = [n for n in range(-7, 8) if not is_mxfp4 or abs(n) in _TWICE_MXFP4]
    codes = rng.choice(levels, (initial.size // 32, 32))
    codes[np.arange(len(codes)), rng.integers(0, 32, len(codes))] = -8
    matrix = codes.reshape(shape) / (64 if shape[-1] <= 128 else 128)
    return np.ascontiguousarray(matrix.mT if is_mxfp4 else matrix)


def _save_experts_as_mxfp4(model, folder):
    """The builder quantises gpt-oss's experts only from the format that they were published in."""
    from safetensors.numpy import save_file

    tensors = {}
    for name, parameter in model.named_parameters():
        if "experts" in name and "bias" not in name:
            blocks = parameter.detach().numpy().mT.reshape(*parameter.shape[::2], -1, 32)
            units = abs(blocks).max(-1) / 8
            codes = np.searchsorted(_TWICE_MXFP4, abs(blocks) / units[..., None]) + 8 * (blocks < 0)
            tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).astype(np.uint8, order="C")
            tensors[f"{name}_scales"] = (np.log2(2 * units) + 127).astype(np.uint8, order="C")
    save_file(tensors, folder / "experts.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "experts.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _tokenizer(transformers):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"w{n}" for n in range(len(words), VOCABULARY)]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=_CHAT_TEMPLATE, **special
    )


if __name__ == "__main__":
    for model_name in sys.argv[1:]:
        print(built(model_name))
