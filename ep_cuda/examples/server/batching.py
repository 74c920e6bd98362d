"""Embeds a batch of texts with a fixed set of shapes, so that no request waits for a program to be built."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import ep_cuda
from ep_cuda.examples import embed

_FEWEST_TOKENS = 16


class Embedding(NamedTuple):
    vector: NDArray[np.float64]
    tokens: int


class Embedder:
    def __init__(self, session: ep_cuda.InferenceSession, tokenizer: Any, max_batch: int) -> None:
        self.session, self._tokenizer = session, tokenizer
        self._rows, self._lengths = _doubling(1, max_batch), _doubling(_FEWEST_TOKENS, embed.MOST_TOKENS)
        self._is_gpu = session.device_name not in ("emulator", "cpu")
        self._batches = self._texts = 0

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The largest first: the session's memory then grows once, and no CUDA graph is dropped for that."""
        shapes = [(rows, length) for rows in self._rows for length in self._lengths]
        return sorted(shapes, key=lambda shape: -shape[0] * shape[1])

    def warm_up(self) -> None:
        """On a GPU, a shape's first run builds its program, and the second its CUDA graph."""
        for rows, length in self.shapes:
            feeds = embed.padded([], rows, length)
            if self._is_gpu:
                for _ in range(2):
                    embed.embed(self.session, feeds)
            else:  # running every shape would take the emulator minutes
                self.session.explain(feeds)

    def embed(self, texts: Sequence[str]) -> list[Embedding]:
        """One run for each padded length, so that a long text does not slow the short ones' run."""
        encodings = self._tokenizer.encode_batch(list(texts))
        by_length = defaultdict(list)
        for number, encoding in enumerate(encodings):
            by_length[_round_up(len(encoding), self._lengths)].append(number)
        vectors: dict[int, NDArray[np.float64]] = {}
        for length, numbers in by_length.items():
            rows = _round_up(len(numbers), self._rows)
            feeds = embed.padded([encodings[number] for number in numbers], rows, length)
            vectors.update(zip(numbers, embed.embed(self.session, feeds), strict=False))
        self._batches += 1
        self._texts += len(texts)
        return [Embedding(vectors[number], len(encoding)) for number, encoding in enumerate(encodings)]

    def stats(self) -> dict[str, Any]:
        return {
            "device": self.session.device_name,
            "is_gpu": self._is_gpu,
            "batches": self._batches,
            "texts": self._texts,
            "session": self.session.stats(),
        }


def _doubling(first: int, last: int) -> list[int]:
    return [first, *_doubling(2 * first, last)] if first < last else [last]


def _round_up(size: int, sizes: Sequence[int]) -> int:
    return sizes[bisect.bisect_left(sizes, size)]
