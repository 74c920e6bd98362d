"""Samplers: they hold a step's inputs other than the caches, and advance them with each token."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ep_cuda.core.dtypes import INT32, Array
from ep_cuda.core.tensor import Buffer, Tensor, dense_strides
from ep_cuda.device.arrays import ArrayLayout, ArrayStorage, DeviceArray
from ep_cuda.device.interface import BoundLaunch
from ep_cuda.device.launch import bind
from ep_cuda.executor.run_queue import RunQueue
from ep_cuda.executor.runtime.backlog import QUEUE_DEPTH
from ep_cuda.executor.runtime.lease import Lease
from ep_cuda.executor.runtime.storage import upload
from ep_cuda.generation.decoder import COUNTERS, MASK, ON_HOST, TOKENS, Decoder, Padding
from ep_cuda.memory.packing import aligned
from ep_cuda.registry.generators.sampling import NextInputs, Sampling, SamplingState, Status

# For each row, its token, or -1 once it has ended; and its Status.
Report = Sequence[list[int]]
_MOST_STEPS_RESERVED = 4096  # in the mask


@dataclass(frozen=True)
class Rows:
    """Texts that take their steps together."""

    texts: Sequence[Array]
    numbers: Sequence[int]  # among the caller's prompts
    first_step: int  # how many of each text's tokens were generated
    steps: int  # the most to take

    @property
    def past(self) -> int:
        return max(map(len, self.texts)) - 1

    @property
    def padding(self) -> Array:
        return np.array([self.past + 1 - len(text) for text in self.texts])

    @property
    def last_tokens(self) -> Array:
        return np.array([text[-1:] for text in self.texts])


class DeviceSampler:
    """Steps count from 0. Those of the last QUEUE_DEPTH have a report, once the queue has waited for them."""

    def __init__(
        self, lease: Lease, queue: RunQueue, decoder: Decoder, sampling: Sampling, rows: Rows
    ) -> None:
        self._queue, self._decoder, self._rows = queue, decoder, rows
        self._past, self._padding, self._last_tokens = rows.past, rows.padding, rows.last_tokens
        sides = np.outer(self._padding, (0, 1) if decoder.padding is Padding.RIGHT else (1, 0))
        self._state = state = SamplingState(
            sampling, decoder.vocabulary, rows.texts, np.array(rows.numbers), sides, rows.first_step
        )
        first = {role: x for role, x in self._on_host(0).items() if role in (TOKENS, *COUNTERS)}
        self._inputs = {role: Tensor.allocate(role, x.dtype, x.shape) for role, x in first.items()}
        initial = state.initial | {self._inputs[role]: array for role, array in first.items()}
        buffers = [tensor.buffer for tensor in (*initial, *state.scratch)]
        *offsets, nbytes = itertools.accumulate((aligned(buffer.nbytes) for buffer in buffers), initial=0)
        self._memory = lease.arrays.take(nbytes, lease.stream)
        self._addresses = {b: self._memory.address + at for b, at in zip(buffers, offsets, strict=True)}
        upload([(self._addresses[tensor.buffer], array) for tensor, array in initial.items()], lease.stream)

        self._reports = Tensor.allocate("the tokens for the host", INT32, (QUEUE_DEPTH, 2, len(rows.texts)))
        mapped, self._addresses[self._reports.buffer] = lease.device.allocate_mapped(self._reports.nbytes)
        self._reported = mapped.view(INT32).reshape(self._reports.shape)
        self._mask: ArrayStorage | None = None
        self._launches: list[BoundLaunch] = []
        self._bound_to: object = None
        self.steps_with_room = 0 if MASK in decoder.inputs else rows.steps  # in the mask
        if MASK in decoder.inputs:
            self._enlarge_mask(lease, 0)

    def _on_host(self, step: int) -> dict[str, Array]:
        """The tokens are those of step 0."""
        return self._decoder.feeds(self._last_tokens, self._past + step, self._padding)

    def _enlarge_mask(self, lease: Lease, step: int) -> None:
        mask = self._on_host(step)[MASK]
        steps = min(2 * step + _MOST_STEPS_RESERVED, self._rows.steps)
        storage = lease.arrays.take(len(mask) * (self._past + 1 + steps) * mask.itemsize, lease.stream)
        upload([(storage.address, mask)], lease.stream)
        self._mask, self.steps_with_room = storage, steps

    def feeds(self, step: int) -> dict[str, Any]:
        if step >= self.steps_with_room:
            self._queue.call(self._enlarge_mask, step)
        feeds: dict[str, Any] = {}
        for role, like in self._on_host(step).items():
            name = self._decoder.inputs[role].name
            if role in ON_HOST:
                feeds[name] = like
                continue
            storage = self._mask if role == MASK else self._part(self._inputs[role].buffer)
            assert storage is not None
            layout = ArrayLayout(like.dtype, dense_strides(like.shape), 0, like.nbytes)
            feeds[name] = DeviceArray(storage, layout, like.shape)
        return feeds

    def _part(self, buffer: Buffer) -> ArrayStorage:
        return ArrayStorage(self._memory.device, self._addresses[buffer], self._memory)

    def sample(self, logits: DeviceArray | None) -> None:
        """Behind the run that was just queued. Without `logits`, they lie where the last ones did."""
        if logits is not None and (place := (logits._live_storage().address, self._mask)) != self._bound_to:
            self._launches, self._bound_to = self._queue.call(self._bind, logits), place
        self._queue.launch(self._launches, (self._memory, self._mask, self._reported, logits))

    def _bind(self, lease: Lease, logits: DeviceArray) -> list[BoundLaunch]:
        scores = Tensor.allocate("the logits", logits.dtype, logits.shape)
        addresses, mask = self._addresses | {scores.buffer: logits._live_storage().address}, None
        if self._mask:
            dtype = self._decoder.inputs[MASK].dtype
            mask = Tensor.allocate(MASK, dtype, (len(self._padding), self._past + 1 + self.steps_with_room))
            addresses[mask.buffer] = self._mask.address
        counters = [tensor for role, tensor in self._inputs.items() if role in COUNTERS]
        inputs = NextInputs(self._inputs[TOKENS], counters, mask, self._past + 2 - self._rows.first_step)
        launches = self._state.launches(scores, inputs, self._reports)
        functions = lease.device.load([launch.kernel for launch in launches])
        return [bind(*pair, addresses.__getitem__) for pair in zip(launches, functions, strict=True)]

    def report(self, step: int) -> Report:
        report: Report = self._reported[(self._rows.first_step + step) % QUEUE_DEPTH].tolist()
        return report


class HostSampler:
    """The same in NumPy, for provider="cpu". It has its own random numbers, and keeps one report."""

    def __init__(self, decoder: Decoder, sampling: Sampling, rows: Rows) -> None:
        self._decoder, self._sampling, self._rows = decoder, sampling, rows
        self._tokens, self._statuses = rows.last_tokens, [0] * len(rows.texts)
        self._seen = np.zeros((len(rows.texts), decoder.vocabulary), bool)
        for seen, text in zip(self._seen, rows.texts, strict=True):
            seen[text] = True
        self._report: Report = ()
        self.steps_with_room = 0

    def feeds(self, step: int) -> dict[str, Any]:
        by_role = self._decoder.feeds(self._tokens, self._rows.past + step, self._rows.padding)
        return {self._decoder.inputs[role].name: array for role, array in by_role.items()}

    def sample(self, logits: Any) -> None:
        scores, penalty = logits.reshape(self._seen.shape).astype(float), self._sampling.repetition_penalty
        scores = np.where(self._seen, np.where(scores > 0, scores / penalty, scores * penalty), scores)
        tokens = list(map(self._draw, scores, self._rows.numbers))
        shown = [-1 if status else token for token, status in zip(tokens, self._statuses, strict=True)]
        for row, token in enumerate(tokens):
            status = Status.STOPPED if token in self._sampling.stop_tokens else Status.RUNNING
            self._statuses[row] = self._statuses[row] or (
                Status.NOT_A_NUMBER if np.isnan(scores[row, token]) else status
            )
            self._seen[row, token] = True
        self._tokens, self._report = np.array(tokens)[:, None], (shown, self._statuses)
        self._rows = replace(self._rows, first_step=self._rows.first_step + 1)

    def _draw(self, scores: Array, number: int) -> int:
        sampling = self._sampling
        if not (sampling.temperature and np.isfinite(scores.max())):
            return int(scores.argmax())
        descending = -np.sort(-scores)
        kept = descending[descending >= descending[min(sampling.top_k, len(scores)) - 1]]
        totals = np.exp((kept - kept[0]) / sampling.temperature).cumsum()
        least = kept[np.searchsorted(totals, sampling.top_p * totals[-1])]
        noise = np.random.default_rng([sampling.seed, number, self._rows.first_step]).gumbel(size=len(scores))
        return int(np.where(scores >= least, scores + sampling.temperature * noise, -np.inf).argmax())

    def report(self, step: int) -> Report:
        return self._report
