"""PyTorch as a peer, and as the way to cuBLAS."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx
from onnx import numpy_helper

from bench.models import LAYER_NORM_EPSILON, Config
from bench.rig import Contender, PeerMissingError, Rig
from ep_cuda.core.dtypes import Array

_RUNS_BEFORE_CAPTURE = 3  # cuBLAS sets itself up in the first ones, which a capture would refuse


class _Torch:
    """The module, set to a precision and to the rig's stream."""

    def __init__(self, rig: Rig, precision: str) -> None:
        import torch

        self.module, self._rig = torch, rig
        if not rig.rehearsal:
            if not torch.cuda.is_available():
                raise PeerMissingError(f"torch {torch.__version__} cannot use the GPU")
            torch.cuda.set_stream(torch.cuda.ExternalStream(rig.stream_handle))
            torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")

    def place(self, array: Array) -> Any:
        return self.module.tensor(array, device="cpu" if self._rig.rehearsal else "cuda")

    def contender(self, function: Callable[[], Any], *, captured: bool) -> Contender:
        output: Any = None

        def run() -> None:
            nonlocal output
            with self.module.inference_mode():
                output = function()

        def fetch() -> Array:
            array: Array = output.cpu().numpy()
            return array

        if not captured or self._rig.rehearsal:
            return Contender(run, fetch)
        for _ in range(_RUNS_BEFORE_CAPTURE):
            run()
        graph = self.module.cuda.CUDAGraph()
        with self.module.cuda.graph(graph):
            run()

        # A graph holds only the addresses of its inputs. The default argument keeps the tensors alive.
        def replay(owner_of_inputs: object = function) -> None:
            graph.replay()

        return Contender(replay, fetch)


def product(rig: Rig, a: Array, b: Array) -> Contender:
    torch = _Torch(rig, "fp32")
    left, right = torch.place(a), torch.place(b)
    return torch.contender(lambda: left @ right, captured=True)


def encoder(
    rig: Rig,
    config: Config,
    model: onnx.ModelProto,
    feeds: Mapping[str, Array],
    precision: str,
    *,
    captured: bool,
) -> Contender:
    """Written for speed: one product for Q, K and V, and fused attention, LayerNorm and GELU."""
    torch = _Torch(rig, precision)
    functional, cat = torch.module.nn.functional, torch.module.cat
    weights = {tensor.name: torch.place(numpy_helper.to_array(tensor)) for tensor in model.graph.initializer}
    for layer in range(config.layers):
        for part in ("weight", "bias"):
            parts = [weights.pop(f"{layer}.{name}.{part}") for name in ("query", "key", "value")]
            weights[f"{layer}.qkv.{part}"] = cat(parts, dim=-1)
        for name in ("qkv", "merge", "expand", "contract"):
            weights[f"{layer}.{name}.weight"] = weights[f"{layer}.{name}.weight"].T.contiguous()
    inputs = {name: torch.place(array) for name, array in feeds.items()}
    batch, tokens = feeds["input_ids"].shape

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        scale, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return functional.layer_norm(x, (config.hidden,), scale, bias, LAYER_NORM_EPSILON)

    def forward() -> Any:
        # Additive, or each layer would convert it again.
        mask = inputs["attention_mask"].float().log()[:, None, None, :]
        x = functional.embedding(inputs["input_ids"], weights["words"])
        x = x + functional.embedding(inputs["token_type_ids"], weights["token_types"])
        x = norm(x + weights["positions"][:tokens], "embedding_norm")
        for layer in range(config.layers):
            by_head = linear(x, f"{layer}.qkv").view(batch, tokens, 3, config.heads, -1)
            query, key, value = by_head.permute(2, 0, 3, 1, 4).unbind()
            mixed = functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)
            merged = linear(mixed.transpose(1, 2).reshape(batch, tokens, -1), f"{layer}.merge")
            x = norm(merged + x, f"{layer}.attention_norm")
            change = linear(functional.gelu(linear(x, f"{layer}.expand")), f"{layer}.contract")
            x = norm(change + x, f"{layer}.output_norm")
        return x

    return torch.contender(forward, captured=captured)
