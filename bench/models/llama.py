"""Decoders of Llama's larger shapes, spelled as onnxruntime-genai's builder does, with random weights.

Gigabytes of them must be ready in a second. So each tensor is a window into one of a few pools of random
bits, and the model's external data is those pools. Every contender copies each window to memory of its own.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from bench.models.decoders import EPSILON, Config, DecoderGraph
from ep_cuda.core.dtypes import Array

BLOCK = 32  # the weights that share a scale, as the builder has it by default
CONTEXT = 4096
_CONTRIB = "com.microsoft"
_WINDOWS_APART = 273 * 256  # elements; no multiple of a row
_CODES_RMS, _BINADES_RMS = 4.64, 7.04


@dataclass(frozen=True)
class Llama:
    config: Config
    precision: str  # of the matrices: fp16 or int4. All else is float16.

    @property
    def is_quantised(self) -> bool:
        return self.precision == "int4"

    def matrices(self) -> Iterator[tuple[str, int, int]]:
        """Each one's name, inputs and outputs."""
        config, hidden = self.config, self.config.hidden
        for layer in range(config.layers):
            yield f"layers.{layer}.self_attn.qkv_proj", hidden, hidden + 2 * config.cache_heads * config.width
            yield f"layers.{layer}.self_attn.o_proj", hidden, hidden
            yield f"layers.{layer}.mlp.gate_proj", hidden, config.intermediate
            yield f"layers.{layer}.mlp.up_proj", hidden, config.intermediate
            yield f"layers.{layer}.mlp.down_proj", config.intermediate, hidden
        yield "lm_head", hidden, config.vocabulary

    def norms(self) -> list[str]:
        """In the order of their use."""
        layers, places = range(self.config.layers), ("input", "post_attention")
        return [*(f"layers.{layer}.{place}_layernorm" for layer in layers for place in places), "norm"]

    def bytes_for_a_token(self, batch: int, cached: float) -> float:
        """What a step must read: all weights but the embeddings, and `cached` rows of each KV cache."""
        config = self.config
        weights = sum(k * n for _, k, n in self.matrices()) * (0.5 + 2 / BLOCK if self.is_quantised else 2)
        caches = len(config.caches()) * batch * config.cache_heads * cached * config.width
        return weights + 2 * (len(self.norms()) * config.hidden + caches)

    def waves(self) -> tuple[Array, Array]:
        """RoPE's cosines and sines."""
        angles = np.arange(CONTEXT, dtype=np.float32)[:, None] * self.config.frequencies
        return np.cos(angles).astype(np.float16), np.sin(angles).astype(np.float16)


LLAMAS = (
    Llama(Config("Llama-3.2-1B", 16, 2048, 32, cache_heads=8, intermediate=8192, vocabulary=128256), "fp16"),
    Llama(Config("Llama-3.1-8B", 32, 4096, 32, cache_heads=8, intermediate=14336, vocabulary=128256), "int4"),
)
_TINY = Config("tiny Llama", 2, 256, 4, cache_heads=2, intermediate=384, vocabulary=320)
TINY_LLAMAS = Llama(_TINY, "fp16"), Llama(_TINY, "int4")


class Window(NamedTuple):
    pool: str
    start: int
    shape: tuple[int, ...]

    def of(self, pools: Mapping[str, Any]) -> Any:
        """The pools may be NumPy's or torch's."""
        return pools[self.pool][self.start : self.start + math.prod(self.shape)].reshape(self.shape)


class Weights:
    """A float matrix is [inputs, outputs]. One of 4 bits is [outputs, blocks, bytes], with `NAME.scales`."""

    def __init__(self, llama: Llama) -> None:
        config, generator = llama.config, np.random.default_rng(0)
        self.llama, self.windows = llama, dict[str, Window]()
        lengths: dict[str, int] = {}

        def add(name: str, pool: str, *shape: int) -> None:
            start = len(self.windows) * _WINDOWS_APART
            self.windows[name] = Window(pool, start, shape)
            lengths[pool] = max(lengths.get(pool, 0), start + math.prod(shape))

        def draw(pool: str) -> Array:
            raw = generator.bit_generator.random_raw(lengths[pool] // (8 if pool == "codes" else 4) + 1)
            if pool == "codes":
                return raw.view(np.uint8)
            # Either sign, and four binades. The low bits are cleared, so that bfloat16 has the same numbers.
            rms = {"units": 1, "matrices": config.hidden**-0.5, "scales": config.hidden**-0.5 / _CODES_RMS}
            bits = raw.view(np.uint16)
            bits &= 0x8FF8
            bits += 15 + round(math.log2(rms[pool] / _BINADES_RMS)) << 10
            return bits.view(np.float16)

        add("embed_tokens", "units", config.vocabulary, config.hidden)
        for name in llama.norms():
            add(name, "units", config.hidden)
        for name, k, n in llama.matrices():
            if llama.is_quantised:
                add(name, "codes", n, k // BLOCK, BLOCK // 2)
                add(f"{name}.scales", "scales", n, k // BLOCK)
            else:
                add(name, "matrices", k, n)
        self.pools = {pool: draw(pool) for pool in lengths}


class _Built(DecoderGraph):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights.llama.config, {}, "float16")
        self._weights = weights

    def weight(self, name: str) -> str:
        window = self._weights.windows[name]
        dtype = self._weights.pools[window.pool].dtype
        tensor = TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(dtype), dims=window.shape)
        tensor.data_location = TensorProto.EXTERNAL
        offset, length = window.start * dtype.itemsize, math.prod(window.shape) * dtype.itemsize
        for key, value in {"location": window.pool, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        self._constants.append(tensor)
        return name

    def linear(self, x: str, *names: str, output: str = "") -> str:
        (name,) = names
        if not self._weights.llama.is_quantised:
            return self.op("MatMul", x, self.weight(name), output=output)
        n, blocks, _ = self._weights.windows[name].shape
        sizes: dict[str, Any] = {"K": blocks * BLOCK, "N": n, "bits": 4, "block_size": BLOCK}
        inputs = x, self.weight(name), self.weight(f"{name}.scales")
        return self.op("MatMulNBits", *inputs, output=output, domain=_CONTRIB, **sizes)

    def add_and_norm(self, x: str, change: str, name: str) -> tuple[str, str]:
        inputs = x, change, self.weight(name)
        normal = self.op("SkipSimplifiedLayerNormalization", *inputs, domain=_CONTRIB, epsilon=EPSILON)
        self.nodes[-1].output.extend(["", "", f"{normal}_sum"])
        return f"{normal}_sum", normal

    def lengths(self) -> tuple[str, str]:
        """GroupQueryAttention's seqlens_k and total_sequence_length."""
        counts = self.op("ReduceSum", "attention_mask", self.whole([1]), keepdims=0)
        total = self.op("Gather", self.op("Shape", "attention_mask"), self.whole(1), axis=0)
        last = self.op("Sub", counts, self.whole([1]))
        return self.op("Cast", last, to=TensorProto.INT32), self.op("Cast", total, to=TensorProto.INT32)

    def model(self, *, chooses: bool) -> onnx.ModelProto:
        config, llama, declare = self.config, self._weights.llama, helper.make_tensor_value_info
        shared, norms = (*self.lengths(), *map(self.constant, llama.waves())), iter(llama.norms())
        heads: dict[str, Any] = {"num_heads": config.heads, "kv_num_heads": config.cache_heads}
        x = self.op("Gather", self.weight("embed_tokens"), "input_ids")
        normal = self.op("SimplifiedLayerNormalization", x, self.weight(next(norms)), epsilon=EPSILON)
        for layer in range(config.layers):
            packed = self.linear(normal, f"layers.{layer}.self_attn.qkv_proj")
            past, present = (config.caches(name)[2 * layer :][:2] for name in ("past_key_values", "present"))
            mixed = self.op(
                "GroupQueryAttention", packed, "", "", *past, *shared, domain=_CONTRIB, do_rotary=1, **heads
            )
            self.nodes[-1].output.extend(present)
            merged = self.linear(mixed, f"layers.{layer}.self_attn.o_proj")
            x, normal = self.add_and_norm(x, merged, next(norms))
            x, normal = self.add_and_norm(x, self.feed_forward(normal, layer), next(norms))
        if chooses:
            last = self.op("Gather", normal, self.whole([-1]), axis=1)
            self.op("ArgMax", self.linear(last, "lm_head"), output="next", axis=2, keepdims=0)
            result = declare("next", TensorProto.INT64, ["batch", 1])
        else:
            self.linear(normal, "lm_head", output="logits")
            result = declare("logits", self.code, ["batch", "tokens", config.vocabulary])

        def caches(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
            shape: list[str | int] = ["batch", config.cache_heads, length, config.width]
            return [declare(name, self.code, shape) for name in config.caches(prefix)]

        inputs = [
            declare("input_ids", TensorProto.INT64, ["batch", "tokens"]),
            declare("attention_mask", TensorProto.INT64, ["batch", "total"]),
            *caches("past_key_values", "past"),
        ]
        outputs = [result, *caches("present", "total")]
        graph = helper.make_graph(self.nodes, config.name, inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def save(weights: Weights, folder: Path, *, chooses: bool = False) -> str:
    """Returns the model's path. One that `chooses` gives the likeliest next token in place of the logits."""
    for name, pool in weights.pools.items():
        pool.tofile(folder / name)
    (folder / "model.onnx").write_bytes(_Built(weights).model(chooses=chooses).SerializeToString())
    return str(folder / "model.onnx")


def step_feeds(config: Config, tokens: Array, past: int) -> tuple[dict[str, Array], dict[str, Array]]:
    """The feeds of a run that adds `tokens` to `past` others, and its caches, which are zeros."""
    batch, count = tokens.shape
    cache = np.zeros((batch, config.cache_heads, past, config.width), np.float16)
    feeds = {"input_ids": tokens, "attention_mask": np.ones((batch, past + count), np.int64)}
    return feeds, dict.fromkeys(config.caches(), cache)
