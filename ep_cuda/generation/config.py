"""What the files beside a model say of generation, and the sampling that follows from them and the caller."""

import json
import math
import secrets
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ep_cuda.core.errors import InputError, ModelError, printable
from ep_cuda.registry.generators.sampling import Sampling

_GENAI, _GENERATION, _MODEL = "genai_config.json", "generation_config.json", "config.json"
# Within these, float32 holds every product and quotient that the kernels form.
_COLDEST, _HOTTEST = 1e-6, 1e6


def is_whole(number: object) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


def _is_real(number: object) -> bool:
    return isinstance(number, Real) and not isinstance(number, bool) and math.isfinite(number)


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (lambda x: _is_real(x) and x >= 0, "a number from 0"),
    "top_k": (lambda x: is_whole(x) and x >= 0, "a whole number from 0"),
    "top_p": (lambda x: _is_real(x) and 0 <= x <= 1, "a number from 0 to 1"),
    "repetition_penalty": (lambda x: _is_real(x) and 1e-6 <= x <= 1e6, "a number from 1e-6 to 1e6"),
}


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(printable(f"Cannot read {path}: {error}.")) from error
    if not isinstance(document, dict):
        raise ModelError(printable(f"Cannot read {path}: it holds no JSON object."))
    return document


class Config:
    """onnxruntime-genai's file comes before those of transformers."""

    def __init__(self, folder: Path | None) -> None:
        # Repositories on Hugging Face keep their models in a folder of this name, and these files above it.
        folders = [folder, *[folder.parent] * (folder.name == "onnx")] if folder else []
        self._files = {
            name: next(filter(None, (read_json(place / name) for place in folders)), {})
            for name in (_GENAI, _GENERATION, _MODEL)
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self._files == other._files

    def _find(self, file: str, path: str) -> Any:
        found: Any = self._files[file]
        for key in path.split("."):
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def _size(self, genai_path: str, *keys: str) -> int | None:
        found = [self._find(_MODEL, prefix + key) for prefix in ("", "text_config.") for key in keys]
        return next((n for n in (self._find(_GENAI, genai_path), *found) if is_whole(n) and n > 0), None)

    @property
    def context(self) -> int | None:
        return self._size("model.context_length", "max_position_embeddings", "n_positions", "max_seq_len")

    @property
    def head_size(self) -> int | None:
        return self._size("model.decoder.head_size", "head_dim")

    @property
    def vocabulary(self) -> int | None:
        return self._size("model.vocab_size", "vocab_size")

    @property
    def filename(self) -> str | None:
        name = self._find(_GENAI, "model.decoder.filename")
        return name if isinstance(name, str) else None

    def name_of(self, role: str, kind: str = "inputs") -> str:
        name = self._find(_GENAI, f"model.decoder.{kind}.{role}")
        return name if isinstance(name, str) else role

    @property
    def stop_tokens(self) -> list[int]:
        for file, path in (
            (_GENAI, "model.eos_token_id"),
            (_GENERATION, "eos_token_id"),
            (_MODEL, "eos_token_id"),
        ):
            if (found := self._find(file, path)) is not None:
                tokens = found if isinstance(found, list) else [found]
                if not all(map(is_whole, tokens)):
                    raise ModelError(f"eos_token_id in {file} must be token ids, not {found!r}.")
                return tokens
        return []

    def sampling(self, given: dict[str, Any], seed: Any, stop_tokens: Iterable[int]) -> Sampling:
        """`given` has the caller's value, or None, for each setting."""
        file, prefix = (_GENAI, "search.") if self._files[_GENAI] else (_GENERATION, "")
        samples = bool(self._find(file, prefix + "do_sample"))
        chosen: dict[str, Any] = {}
        for name, (is_valid, wanted) in _RULES.items():
            value, place = given[name], ""
            # A file that does not sample still lists values, such as top_k = 1, which nobody chose.
            if value is None and (samples or name == "repetition_penalty"):
                value, place = self._find(file, prefix + name), f" in {file}"
            if value is not None and not is_valid(value):
                raise InputError(f"{name}{place} must be {wanted}, not {value!r}.")
            chosen |= {} if value is None else {name: value}
        if seed is not None and not (is_whole(seed) and 0 <= seed < 2**64):
            raise InputError(f"seed must be a whole number from 0 to 2**64 - 1, not {seed!r}.")
        temperature = chosen.get("temperature", samples or "top_k" in chosen or "top_p" in chosen)
        is_greedy = temperature < _COLDEST or chosen.get("top_k") == 1
        return Sampling(
            0.0 if is_greedy else min(float(temperature), _HOTTEST),
            int(chosen.get("top_k", 0)),
            float(chosen.get("top_p", 1)),
            float(chosen.get("repetition_penalty", 1)),
            secrets.randbits(64) if seed is None else int(seed),
            tuple(stop_tokens),
        )
