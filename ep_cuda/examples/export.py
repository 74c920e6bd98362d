"""Exports a Hugging Face decoder of the Llama family to ONNX, once, into the user's cache folder."""

import sys
import tempfile
import warnings
from pathlib import Path

import ep_cuda
from ep_cuda.device.cache import cache_directory


def exported(repository: str) -> Path:
    """The file appears only when it is complete."""
    path = cache_directory() / "models" / repository / "model.onnx"
    if path.exists():
        return path
    print(f"Exporting {repository} to {path}. This happens once.", file=sys.stderr)
    try:
        cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, suffix=".partial") as scratch:
            _export(repository, partial := Path(scratch) / path.name)
            partial.replace(path)
    except ImportError as error:
        raise ep_cuda.Error(
            f'{error}. Install ep-cuda with its "export" extra, or pass an ONNX file with --model.'
        ) from error
    except Exception as error:  # those of the hub, the exporter and the disk have no common base
        raise ep_cuda.Error(
            f"Could not export {repository}. That needs to reach huggingface.co, and about 1 GB of disk.\n"
            f"{type(error).__name__}: {error}"
        ) from error
    return path


def _export(repository: str, path: Path) -> None:
    """With the inputs and outputs that optimum would give it, but logits for the last token alone."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(repository).float()
    config = model.config
    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]

    class Flat(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            tokens, mask, positions, *past = tensors
            cache = transformers.DynamicCache()
            for layer in range(config.num_hidden_layers):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            result = model(tokens, mask, positions, cache, logits_to_keep=1)
            return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    # Tracing takes a padded batch with a past, so that no shortcut for a simpler case gets into the graph.
    mask = torch.tensor([[1] * 8, [0] * 2 + [1] * 6])
    past = [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in parts]
    inputs = {
        "input_ids": {0: "batch", 1: "tokens"},
        "attention_mask": {0: "batch", 1: "total"},
        "position_ids": {0: "batch", 1: "tokens"},
        **{f"past_key_values.{part}": {0: "batch", 2: "past"} for part in parts},
    }
    outputs = {"logits": {0: "batch"}, **{f"present.{part}": {0: "batch", 2: "total"} for part in parts}}
    with warnings.catch_warnings(action="ignore"):  # the tracer warns of every size that Python looks at
        torch.onnx.export(
            Flat().eval(),
            (torch.ones(2, 3, dtype=torch.int64), mask, mask.cumsum(1)[:, 5:] - 1, *past),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=inputs | outputs,
            opset_version=17,
            dynamo=False,  # takes a fraction of the time, and writes a single file
        )
