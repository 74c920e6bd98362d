"""The host side of kernels/generators/sampling.cu. No op names it: `ep_cuda.generate` launches it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ep_cuda.core.dtypes import BOOL, FLOAT32, INT32, Array, DType
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, Launch, read, update, write
from ep_cuda.registry.base.launching import THREADS, ceil_div, divisor, instance

_SOURCE = "generators/sampling.cu"
_TOKENS_OF_A_BLOCK = 8 * THREADS
_COUNTERS = 3
_NEGLIGIBLE_NATS = 32  # odds of e^-32 add up to less than 1e-8 over any vocabulary
_WORD = np.dtype(np.uint64)


class Status(IntEnum):
    RUNNING = 0
    STOPPED = 1
    NOT_A_NUMBER = 2


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1
    repetition_penalty: float = 1
    seed: int = 0
    stop_tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class NextInputs:
    """What the launches rewrite for the decoder's next step."""

    tokens: Tensor
    counters: Sequence[Tensor]
    mask: Tensor | None  # flat, with room for longer ones
    mask_length: int  # of the mask after the step that is counted as 0


class SamplingState:
    """What lasts from one step to the next. The caller gives each tensor memory, and uploads `initial`."""

    def __init__(
        self,
        sampling: Sampling,
        vocabulary: int,
        texts: Sequence[Array],
        rows: Array,
        padding: Array,
        step: int,
    ) -> None:
        """`rows` and `step` number the random draws. `padding` has the zeros before and after each row."""
        self._sampling, self._vocabulary, count = sampling, vocabulary, len(texts)
        self._blocks = ceil_div(vocabulary, _TOKENS_OF_A_BLOCK)
        self.initial: dict[Tensor, Array] = {}
        self.scratch: list[Tensor] = []
        self._steps, self._statuses = (
            self._hold(np.full(count, step, _WORD)),
            self._hold(np.zeros(count, INT32)),
        )
        self._rows, self._padding = self._hold(rows.astype(INT32)), self._hold(padding.astype(INT32))
        self._stop_tokens = self._hold(np.array([*sampling.stop_tokens, -1], INT32))
        self._bests = self._scratch(_WORD, count * self._blocks * THREADS // 32)
        self._seen: Tensor | None = None
        if sampling.repetition_penalty != 1:
            seen = np.zeros((count, self._blocks * _TOKENS_OF_A_BLOCK), bool)
            for row, text in zip(seen, texts, strict=True):
                row[text] = True
            self._seen = self._hold(np.packbits(seen, 1, "little"))
        is_narrowed = 0 < sampling.top_k < vocabulary or sampling.top_p < 1
        self._filter = self._filter_for(count) if sampling.temperature and is_narrowed else None

    def _hold(self, array: Array) -> Tensor:
        tensor = Tensor.allocate("the sampler's state", array.dtype, array.shape)
        self.initial[tensor] = array
        return tensor

    def _scratch(self, dtype: DType, size: int) -> Tensor:
        self.scratch.append(Tensor.allocate("the sampler's scratch", dtype, (size,)))
        return self.scratch[-1]

    def _filter_for(self, count: int) -> Argument:
        sampling, vocabulary = self._sampling, self._vocabulary
        top_k, nats = sampling.top_k * (sampling.top_k < vocabulary), float(_NEGLIGIBLE_NATS)
        if not top_k:  # all tokens with lower odds than these together weigh less than 1 - top_p
            nats = min(nats, math.log(vocabulary / (1 - sampling.top_p)))
        counts, arrivals = (update(self._hold(np.zeros(count, INT32))) for _ in range(2))
        return (
            *(update(self._scratch(dtype, count * vocabulary)) for dtype in (FLOAT32, INT32)),
            counts,
            update(self._scratch(_WORD, count * self._blocks)),
            (divisor(self._blocks), 0, 0, arrivals),
            top_k,
            *np.array(
                [max(sampling.top_p, 1e-9), sampling.temperature, nats * sampling.temperature], FLOAT32
            ),
        )

    def launches(self, logits: Tensor, inputs: NextInputs, reports: Tensor) -> list[Launch]:
        """`logits` is dense, and `reports` is [slots, 2, rows]. The first launch may be repeated."""
        sampling, count, mask = self._sampling, self._steps.size, inputs.mask
        seen = update(self._seen) if self._seen else 0
        scores = read(logits), self._vocabulary, self._blocks, seen, np.float32(sampling.repetition_penalty)
        rows = update(self._steps), read(self._rows), sampling.seed
        counters = [*map(_integers, inputs.counters), *[(0, 0, 0)] * _COUNTERS][:_COUNTERS]
        next_step = (
            _integers(inputs.tokens),
            *counters,
            read(self._stop_tokens),
            len(sampling.stop_tokens),
            update(self._statuses),
            update(reports),
            reports.shape[0],
        )
        grid, block = (count * self._blocks, 1, 1), (THREADS, 1, 1)
        noise = 0.0 if self._filter else float(sampling.temperature)
        masking = update(mask) if mask else 0, read(self._padding), inputs.mask_length
        return [
            Launch(
                instance(_SOURCE, "rank_tokens", logits.dtype, mask.dtype if mask else BOOL),
                grid,
                block,
                (scores, rows, _integers(inputs.tokens), noise, write(self._bests), masking),
            ),
            Launch(
                instance(_SOURCE, "pick_token", logits.dtype, "Filter" if self._filter else "NoFilter"),
                grid if self._filter else (count, 1, 1),
                block,
                (scores, rows, read(self._bests), self._filter or (np.uint8(0),), next_step),
            ),
        ]


def _integers(tensor: Tensor) -> Argument:
    return update(tensor), tensor.size, tensor.dtype.itemsize // 4
