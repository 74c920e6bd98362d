"""The decoding loop of one batch, which keeps the device several steps ahead of the tokens that it yields."""

import collections
import math
from collections.abc import Generator
from typing import Any

from ep_cuda.core.errors import Error, InputError, ModelError, OutOfMemoryError, detached
from ep_cuda.executor.executor import Executor
from ep_cuda.executor.run_queue import RunQueue
from ep_cuda.executor.runtime.backlog import QUEUE_DEPTH
from ep_cuda.generation.decoder import Decoder
from ep_cuda.generation.prefill import Prefill
from ep_cuda.generation.samplers import DeviceSampler, HostSampler, Report, Rows
from ep_cuda.registry.generators.sampling import Sampling


def reports(
    executor: Executor,
    decoder: Decoder,
    sampling: Sampling,
    rows: Rows,
    chunk_size: int,
    has_overflowed: bool,
) -> Generator[Report, None, None]:
    """One for each step, until all rows have ended.

    After an overflow the host waits for each run, until it is past those that were queued then.
    """
    queue, has_device = RunQueue(executor), executor.device is not None
    queue.waits = has_overflowed
    try:
        sampler = (
            queue.call(DeviceSampler, queue, decoder, sampling, rows)
            if has_device
            else HostSampler(decoder, sampling, rows)
        )
        prefill = Prefill(queue, decoder, chunk_size, rows.texts)
        steps = _Steps(queue, decoder, sampler, prefill.caches(rows.steps), len(rows.texts))
        tickets: collections.deque[int] = collections.deque()
        failure: Error | None = None
        for step in range(rows.steps):
            # The first token should not wait for the host to plan many steps.
            ahead = min(step + 2, QUEUE_DEPTH) if has_device else 1
            queue.waits = has_overflowed and step <= QUEUE_DEPTH
            try:
                while len(tickets) < ahead and step + len(tickets) < rows.steps and not failure:
                    tickets.append(steps.queue(step + len(tickets)))
            except (InputError, OutOfMemoryError) as error:
                failure = detached(error)  # the rows may end before they need that step
            if failure and not tickets:
                raise detached(failure)
            queue.wait(tickets.popleft())
            yield (report := sampler.report(step))
            if all(report[1]):
                return
    finally:
        queue.close()


class _Steps:
    def __init__(
        self,
        queue: RunQueue,
        decoder: Decoder,
        sampler: DeviceSampler | HostSampler,
        caches: dict[str, Any],
        batch: int,
    ) -> None:
        self._queue, self._sampler, self._caches = queue, sampler, caches
        self._names = [decoder.logits, *(cache.present for cache in decoder.caches.values())]
        self._shape = batch, decoder.vocabulary
        self._has_repeated = False

    def queue(self, step: int) -> int:
        """Returns its ticket."""
        queue, sampler = self._queue, self._sampler
        if step < sampler.steps_with_room and queue.repeat():
            self._has_repeated, logits = True, None
        else:
            if self._has_repeated:
                self._caches = dict(zip(self._caches, queue.repeated_outputs()[1:], strict=True))
                self._has_repeated = False
            logits, *presents = queue.run(self._names, sampler.feeds(step) | self._caches, list(self._caches))
            self._caches = dict(zip(self._caches, presents, strict=True))
            if (math.prod(logits.shape[:-1]), *logits.shape[-1:]) != self._shape:
                raise ModelError(
                    f"For one token of each prompt, the output {self._names[0]!r} must have {self._shape[0]} "
                    f"rows of {self._shape[1]} logits, but its shape is {list(logits.shape)}."
                )
        sampler.sample(logits)
        return queue.ticket
