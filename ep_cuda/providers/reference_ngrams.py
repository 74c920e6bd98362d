"""TfIdfVectorizer for the CPU provider."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from ep_cuda.core.dtypes import FLOAT32, Array


class TfIdfVectorizer(OpRun):
    """The reference takes the weights to be those of the columns, not of the n-grams."""

    pool_int64s: list[int] | None
    pool_strings: list[str] | None
    ngram_counts: list[int]

    @functools.cached_property
    def _numbers(self) -> dict[tuple[Any, ...], int]:
        """Of the pool's n-grams."""
        pool: Sequence[Any] = self.pool_strings or self.pool_int64s or []
        sections = enumerate(itertools.pairwise([*self.ngram_counts, len(pool)]), 1)
        grams = (tuple(pool[at : at + n]) for n, (start, end) in sections for at in range(start, end, n))
        return {gram: number for number, gram in enumerate(grams)}

    def _occurrences(self, row: list[Any], attributes: Any) -> Iterator[int]:
        longest = min(attributes["max_gram_length"], len(self.ngram_counts))
        for n in range(attributes["min_gram_length"], longest + 1):
            for step in range(1, 2 if n == 1 else min(attributes["max_skip_count"] + 2, len(row))):
                grams = zip(*(row[at * step :] for at in range(n)), strict=False)
                yield from (self._numbers[gram] for gram in grams if gram in self._numbers)

    def _run(self, x: Array, **attributes: Any) -> tuple[Array]:
        mode, columns, weights = (attributes[name] for name in ("mode", "ngram_indexes", "weights"))
        y = np.zeros((*x.shape[:-1], max(columns) + 1), FLOAT32)
        for out, row in zip(np.atleast_2d(y), np.atleast_2d(x).tolist(), strict=True):
            terms = collections.defaultdict(list)
            for number, count in collections.Counter(self._occurrences(row, attributes)).items():
                weight = weights[number] if weights and mode != "TF" else 1
                terms[columns[number]].append(weight if mode == "IDF" else weight * count)
            for column, found in terms.items():
                out[column] = max(found) if mode == "IDF" else sum(found)
        return (y,)
