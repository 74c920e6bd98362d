"""PyTorch as a peer, and as the way to cuBLAS."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from bench.models import LAYER_NORM_EPSILON, Config
from bench.rig import Contender, PeerMissingError, Problem, Rig
from ep_cuda.core.dtypes import Array

# By a peer's name: whether it is compiled, and whether it is replayed as a CUDA graph.
MODES = {"torch": (False, False), "torch-graph": (False, True), "torch-compile": (True, True)}
_RUNS_BEFORE_CAPTURE = 3  # cuBLAS and cuDNN set themselves up in the first ones, which a capture would refuse

Forward = Callable[[], Any]


class Torch:
    """The module, set to a precision and to the rig's stream."""

    def __init__(self, rig: Rig, precision: str) -> None:
        import torch

        self.module, self._rig = torch, rig
        self.dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32)
        if not rig.rehearsal:
            if not torch.cuda.is_available():
                raise PeerMissingError(f"torch {torch.__version__} cannot use the GPU")
            torch.cuda.set_stream(torch.cuda.ExternalStream(rig.stream_handle))
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "fp32"
            torch.backends.cudnn.benchmark = True

    def place(self, array: Array) -> Any:
        return self.module.tensor(array, device="cpu" if self._rig.rehearsal else "cuda")

    def place_weight(self, array: Array) -> Any:
        """Floats take the precision's type."""
        return (
            self.place(array)
            if array.dtype.kind == "i"
            else self.place(array.astype(np.float32)).to(self.dtype)
        )

    def compiled(self, forward: Forward, mode: str | None = None) -> Forward:
        self.module.compiler.reset()  # after a few recompilations of one function it would silently give up
        # A rehearsal traces the model, but generates no C++.
        options = {"backend": "aot_eager"} if self._rig.rehearsal else {"mode": mode}
        result: Forward = self.module.compile(forward, fullgraph=True, dynamic=False, **options)
        return result

    def captured(self, run: Callable[[], None]) -> Callable[[], None]:
        """Captured by hand, a replay costs less than with mode="reduce-overhead", which checks and copies."""
        if self._rig.rehearsal:
            return run
        for _ in range(_RUNS_BEFORE_CAPTURE):
            run()
        graph = self.module.cuda.CUDAGraph()
        with self.module.cuda.graph(graph):
            run()
        replay: Callable[[], None] = graph.replay
        return replay

    def contender(self, forward: Forward, problem: Problem, mode: str) -> Contender:
        torch, (is_compiled, is_captured) = self.module, MODES[mode]
        output: Any = None
        if is_compiled:
            forward = self.compiled(forward)

        def run() -> None:
            nonlocal output
            with torch.no_grad():
                output = forward()

        def fetch() -> Array:
            array: Array = output.cpu().double().numpy()
            return array.astype(problem.expected.dtype)

        return Contender(self.captured(run) if is_captured else run, fetch, forward)


def product(rig: Rig, problem: Problem, b: Array) -> Contender:
    """B lies transposed, as a Linear's weight does. cuBLAS is at its best that way, and int8 needs it."""
    torch = Torch(rig, problem.precision)
    left, right = torch.place_weight(problem.feeds["a"]), torch.place_weight(b).T.contiguous().T
    multiply = torch.module._int_mm if problem.precision == "int8" else torch.module.mm
    return torch.contender(lambda: multiply(left, right), problem, "torch-graph")


def model(rig: Rig, problem: Problem, build: Callable[[Torch, Problem], Forward], mode: str) -> Contender:
    torch = Torch(rig, problem.precision)
    return torch.contender(build(torch, problem), problem, mode)


def _tensors(torch: Torch, problem: Problem) -> dict[str, Any]:
    weights = problem.model.graph.initializer
    tensors = {weight.name: torch.place_weight(numpy_helper.to_array(weight)) for weight in weights}
    return tensors | {name: torch.place(array) for name, array in problem.feeds.items()}


def encoder(config: Config, torch: Torch, problem: Problem) -> Forward:
    """Written for speed: one product for Q, K and V, and fused attention, LayerNorm and GELU."""
    functional, tensors, dtype = torch.module.nn.functional, _tensors(torch, problem), torch.dtype
    for layer in range(config.layers):
        for part in ("weight", "bias"):
            parts = [tensors.pop(f"{layer}.{name}.{part}") for name in ("query", "key", "value")]
            tensors[f"{layer}.qkv.{part}"] = torch.module.cat(parts, dim=-1)
        for name in ("qkv", "merge", "expand", "contract"):
            tensors[f"{layer}.{name}.weight"] = tensors[f"{layer}.{name}.weight"].T.contiguous()
    batch, tokens = problem.feeds["input_ids"].shape

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, tensors[f"{name}.weight"], tensors[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        scale, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
        return functional.layer_norm(x, (config.hidden,), scale, bias, LAYER_NORM_EPSILON)

    def forward() -> Any:
        # Additive, or each layer would convert it again.
        mask = tensors["attention_mask"].to(dtype).log()[:, None, None, :]
        x = functional.embedding(tensors["input_ids"], tensors["words"])
        x = x + functional.embedding(tensors["token_type_ids"], tensors["token_types"])
        x = norm(x + tensors["positions"][:tokens], "embedding_norm")
        for layer in range(config.layers):
            by_head = linear(x, f"{layer}.qkv").view(batch, tokens, 3, config.heads, -1)
            query, key, value = by_head.permute(2, 0, 3, 1, 4).unbind()
            mixed = functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)
            merged = linear(mixed.transpose(1, 2).reshape(batch, tokens, -1), f"{layer}.merge")
            x = norm(merged + x, f"{layer}.attention_norm")
            change = linear(functional.gelu(linear(x, f"{layer}.expand")), f"{layer}.contract")
            x = norm(change + x, f"{layer}.output_norm")
        return x.float()

    return forward


def resnet(torch: Torch, problem: Problem) -> Forward:
    """The graph's nodes one by one, channels-last, with sums and activations in place."""
    functional, tensors, dtype = torch.module.nn.functional, _tensors(torch, problem), torch.dtype
    channels_last, image = torch.module.channels_last, tensors.pop("pixel_values")
    for name, weight in tensors.items():
        tensors[name] = weight.contiguous(memory_format=channels_last) if weight.ndim == 4 else weight
    functions: dict[str, Callable[..., Any]] = {
        "Conv": lambda x, w, b, kernel_shape, strides, pads: functional.conv2d(x, w, b, strides, pads[:2]),
        "MaxPool": lambda x, kernel_shape, strides, pads: functional.max_pool2d(
            x, kernel_shape, strides, pads[:2]
        ),
        "Relu": lambda x: x.relu_(),
        "Add": lambda x, shortcut: x.add_(shortcut),
        "GlobalAveragePool": lambda x: x.mean((2, 3)),
        "Flatten": lambda x: x,
        "Gemm": lambda x, w, b, **transposition: functional.linear(x, w, b),
    }
    steps = [
        (
            functions[node.op_type],
            list(node.input),
            {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute},
            node.output[0],
        )
        for node in problem.model.graph.node
    ]

    def forward() -> Any:
        values = {**tensors, "pixel_values": image.to(dtype=dtype, memory_format=channels_last)}
        for function, inputs, attributes, output in steps:
            values[output] = function(*[values[name] for name in inputs], **attributes)
        return values["logits"].float()

    return forward
