"""The decoders of bench/models/llama.py in torch and in onnxruntime, each with a KV cache of fixed size."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness.rig import Rig
from bench.models.decoders import EPSILON
from bench.models.llama import BLOCK, Weights, save
from bench.peers import onnxruntime_peer
from bench.peers.torch_peer import Torch
from ep_cuda.core.dtypes import Array

# From the prompts and a number of tokens to those tokens, on the host.
Generate = Callable[[Array, int], Array]
_INNER_K_TILES = 8


class TorchLlama:
    """In the manner of gpt-fast: a step is one CUDA graph that feeds its token to the next on the device.

    4-bit weights go through the kernel that torchao calls, which wants bfloat16. That kernel is for a few
    rows, so a prompt dequantises each matrix for cuBLAS instead.
    """

    def __init__(self, rig: Rig, weights: Weights, *, compiled: bool) -> None:
        self._rig, self._llama, self._is_compiled = rig, weights.llama, compiled
        self._torch = Torch(rig, "fp16")
        torch, windows = self._torch.module, weights.windows
        self._dtype = torch.bfloat16 if self._llama.is_quantised else torch.float16
        pools = {name: self._torch.place(pool) for name, pool in weights.pools.items()}
        pools = {name: pool if name == "codes" else pool.to(self._dtype) for name, pool in pools.items()}

        def matrix(*names: str) -> Any:
            parts = [windows[name].of(pools) for name in names]
            if not self._llama.is_quantised:
                return torch.cat([part.T for part in parts]).contiguous()
            scales = [windows[f"{name}.scales"].of(pools) for name in names]
            return *self._packed(torch.cat(parts), torch.cat(scales)), parts, scales

        norms = (windows[name].of(pools).clone() for name in self._llama.norms())
        self._layers = [
            (
                next(norms),
                matrix(f"{layer}.self_attn.qkv_proj"),
                matrix(f"{layer}.self_attn.o_proj"),
                next(norms),
                matrix(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                matrix(f"{layer}.mlp.down_proj"),
            )
            for layer in (f"layers.{n}" for n in range(self._llama.config.layers))
        ]
        self._embeddings, self._norm = windows["embed_tokens"].of(pools), next(norms)
        self._head = matrix("lm_head")

    def _packed(self, codes: Any, scales: Any) -> tuple[Any, Any]:
        torch, codes = self._torch.module, codes.flatten(1)
        if self._rig.rehearsal:
            spread = torch.stack([codes & 15, codes >> 4], -1).flatten(1).int()
            packed = torch._convert_weight_to_int4pack_for_cpu(spread, _INNER_K_TILES)
        else:  # the first code of a byte is its high half
            packed = torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, _INNER_K_TILES)
        return packed, torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()

    def _linear(self, x: Any, matrix: Any, is_prompt: bool = False) -> Any:
        torch = self._torch.module
        if self._llama.is_quantised and not is_prompt:
            multiply = torch._weight_int4pack_mm_for_cpu if self._rig.rehearsal else torch._weight_int4pack_mm
            return multiply(x.contiguous(), matrix[0], BLOCK, matrix[1])
        if self._llama.is_quantised:
            codes, scales = torch.cat(matrix[2]), torch.cat(matrix[3])
            spread = torch.stack([codes & 15, codes >> 4], -1).flatten(2).to(self._dtype)
            matrix = ((spread - 8) * scales[..., None]).flatten(1)
        return torch.nn.functional.linear(x, matrix)

    def _normal(self, x: Any, gain: Any) -> Any:
        return self._torch.module.nn.functional.rms_norm(x, gain.shape, gain, EPSILON)

    def _layer(self, x: Any, weights: Any, cache: Any, waves: Any, position: Any, mask: Any) -> Any:
        """x has a row for each token. Without a position they are the prompts."""
        torch, config, is_prompt = self._torch.module, self._llama.config, position is None
        functional, (keys, values) = torch.nn.functional, cache
        first_norm, qkv, merge, second_norm, gate_up, down = weights
        packed = self._linear(self._normal(x, first_norm), qkv, is_prompt)
        heads = packed.view(len(keys), len(waves), -1, config.width).transpose(1, 2)
        turning, v = heads[:, : -config.cache_heads], heads[:, -config.cache_heads :]
        a, b = turning.chunk(2, -1)
        turned = turning * waves[:, 0] + torch.cat([b, a], -1) * waves[:, 1]
        q, k = turned[:, : config.heads], turned[:, config.heads :]
        rows = slice(len(waves)) if is_prompt else position
        keys[:, :, rows], values[:, :, rows] = k, v
        if is_prompt:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            mixed = mixed.transpose(1, 2)
        else:  # the heads that share a cache stand in for a sequence, so that it is read once
            grouped = q.reshape(len(keys), config.cache_heads, -1, config.width)
            mixed = functional.scaled_dot_product_attention(grouped, keys, values, mask)
        x = x + self._linear(mixed.reshape(x.shape), merge, is_prompt)
        gate, up = self._linear(self._normal(x, second_norm), gate_up, is_prompt).chunk(2, -1)
        return x + self._linear(functional.silu(gate) * up, down, is_prompt)

    def _compiled_layer(self, *, is_tuned: bool) -> Any:
        """All layers share it. Tuned, inductor writes its own matrix-vector kernels, and fuses into them."""
        from torch._inductor.runtime.benchmarking import benchmarker

        benchmarker.benchmark_gpu = self._torch.in_turns(benchmarker.benchmark_gpu)
        tuning = {"options": {"coordinate_descent_tuning": is_tuned}}
        options = {"backend": "aot_eager"} if self._rig.rehearsal else tuning
        return self._torch.module.compile(self._layer, fullgraph=True, dynamic=False, **options)

    def prepare(self, batch: int, prompted: int, generated: int) -> Generate:
        """Only the timed part is compiled: the prompt if one token follows it, and else the later steps."""
        torch, config, place = self._torch.module, self._llama.config, self._torch.place
        rows = prompted + generated
        cos, sin = (wave[:rows] for wave in self._llama.waves())
        waves = place(np.stack([np.hstack([cos, cos]), np.hstack([-sin, sin])], 1)).to(self._dtype)
        masks = place(np.triu(np.full((rows, rows), -np.inf, np.float32), 1)).to(self._dtype)
        tokens, latest, position = (place(np.zeros(shape, np.int64)) for shape in ((batch, rows), batch, 1))
        shape = batch, config.cache_heads, rows, config.width
        caches = [(waves.new_zeros(shape), waves.new_zeros(shape)) for _ in self._layers]
        timed = self._compiled_layer(is_tuned=batch == 1 < generated) if self._is_compiled else self._layer

        def choose(x: Any) -> None:
            torch.argmax(self._linear(self._normal(x, self._norm), self._head), -1, out=latest)
            tokens.index_copy_(1, position, latest[:, None])

        def read_prompts() -> None:
            layer = timed if generated == 1 else self._layer
            x = self._embeddings.index_select(0, tokens[:, :prompted].flatten())
            for weights, cache in zip(self._layers, caches, strict=True):
                x = layer(x, weights, cache, waves[:prompted], None, None)
            position.fill_(prompted)
            choose(x.view(batch, prompted, -1)[:, -1])

        def step() -> None:
            x, here = self._embeddings.index_select(0, latest), waves.index_select(0, position)
            mask = masks.index_select(0, position)[None, None]
            for weights, cache in zip(self._layers, caches, strict=True):
                x = timed(x, weights, cache, here, position, mask)
            position.add_(1)
            choose(x)

        first = self._torch.ready(read_prompts, captured=True)
        later = self._torch.ready(step, captured=True) if generated > 1 else step

        # The graphs know the tensors only by their addresses, so the functions that own those must stay.
        def generate(prompts: Array, count: int, owners: object = (read_prompts, step)) -> Array:
            tokens[:, :prompted] = place(prompts)
            first()
            for _ in range(count - 1):
                later()
            return np.array(tokens[:, prompted : prompted + count].cpu().numpy())

        return generate


class OnnxruntimeLlama:
    """As onnxruntime-genai drives it: past and present share a buffer, and a step's mask keeps its shape."""

    def __init__(self, rig: Rig, weights: Weights, *, captured: bool) -> None:
        self._config, self._graphs = weights.llama.config, 0
        with tempfile.TemporaryDirectory() as folder:
            path = save(weights, Path(folder), chooses=True)
            self._session, self._device = onnxruntime_peer.load(rig, path, {"enable_cuda_graph": captured})

    def prepare(self, batch: int, prompted: int, generated: int) -> Generate:
        import onnxruntime

        def placed(array: Array) -> Any:
            return onnxruntime.OrtValue.ortvalue_from_numpy(array, self._device, 0)

        config, rows = self._config, prompted + generated
        shape = batch, config.cache_heads, rows, config.width
        caches = [placed(np.zeros(shape, np.float16)) for _ in config.caches()]
        chosen = placed(np.zeros((batch, 1), np.int64))

        def runner(count: int, total: int, graph: int) -> Callable[[Array, int], Array]:
            """A CUDA graph is tied to its buffers, so each has a number. With -1 nothing is captured."""
            binding, options = self._session.io_binding(), onnxruntime.RunOptions()
            options.add_run_config_entry("gpu_graph_id", str(graph))
            tokens, mask = (placed(np.zeros((batch, length), np.int64)) for length in (count, total))
            binding.bind_ortvalue_input("input_ids", tokens)
            binding.bind_ortvalue_input("attention_mask", mask)
            binding.bind_ortvalue_output("next", chosen)
            for past, present, cache in zip(config.caches(), config.caches("present"), caches, strict=True):
                binding.bind_ortvalue_input(past, cache)
                binding.bind_ortvalue_output(present, cache)

            def run(given: Array, length: int) -> Array:
                tokens.update_inplace(given)
                mask.update_inplace(np.tile(np.arange(total) < length, (batch, 1)).astype(np.int64))
                self._session.run_with_iobinding(binding, options)
                return np.array(chosen.numpy())

            return run

        self._graphs += 1
        first, later = runner(prompted, prompted, -1), runner(1, rows, self._graphs)

        def generate(prompts: Array, count: int) -> Array:
            steps = [first(prompts, prompted)]
            for length in range(prompted + 1, prompted + count):
                steps.append(later(steps[-1], length))
            return np.hstack(steps)

        return generate
