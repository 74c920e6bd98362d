"""Fills a batch's caches with all but the last token of each prompt.

These runs ask only for the caches, so the head is not computed. The last tokens then take an ordinary step.
No token ever attends to padding: it follows a row's tokens, and is dropped afterwards. A state or a full
window cannot drop anything, so a model that has one takes the prompts of each length apart.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, Array
from ep_cuda.core.errors import InputError
from ep_cuda.device.arrays import DeviceArray
from ep_cuda.executor.run_queue import RunQueue
from ep_cuda.executor.runtime.lease import Lease
from ep_cuda.executor.runtime.overflow import Overflow
from ep_cuda.generation.caches import can_drop_rows, copy_row, new_cache, truncated
from ep_cuda.generation.decoder import HAS_PAST, TOKENS, Decoder, Padding
from ep_cuda.registry.base.launching import next_power_of_two

_Caches = dict[str, Any]
_LEAST_CAPACITY = 256
_MOST_STEPS_RESERVED = 1024  # beyond them, a KV cache doubles when it is full
_LEAST_GRANULE = 8


class Prefill:
    def __init__(self, queue: RunQueue, decoder: Decoder, chunk_size: int, prompts: Sequence[Array]) -> None:
        self._queue, self._decoder, self._chunk_size, self._prompts = queue, decoder, chunk_size, prompts
        longest = max(map(len, prompts)) * 5 // 4 + _LEAST_GRANULE  # with what `_rounded_up` may add
        self._may_pad = all(can_drop_rows(cache, longest) for cache in decoder.caches.values())

    def caches(self, steps: int) -> _Caches:
        """As long as the longest prompt less one, with room for `steps`."""
        prompts = self._prompts
        lengths = [len(prompt) - 1 for prompt in prompts]
        capacity = _capacity(max(lengths) + min(steps, _MOST_STEPS_RESERVED))
        is_in_place = self._may_pad and self._decoder.padding is Padding.RIGHT
        if is_in_place or min(lengths) == max(lengths):
            return self._run(prompts, capacity)
        order = sorted(range(len(prompts)), key=lengths.__getitem__, reverse=True)
        groups = (
            [order] if self._may_pad else [list(g) for _, g in itertools.groupby(order, lengths.__getitem__)]
        )
        whole: _Caches = {}
        for rows in groups:
            if not lengths[rows[0]]:
                break  # `whole` starts as zeros, and no run would give their caches its types
            part = self._run([prompts[row] for row in rows], _capacity(lengths[rows[0]]))
            whole = whole or self._queue.call(self._allocate, len(prompts), capacity, part)
            self._queue.call(self._move, whole, part, rows, lengths)
        return whole

    def _allocate(self, lease: Lease | None, batch: int, capacity: int, like: _Caches) -> _Caches:
        caches = {}
        for name, cache in self._decoder.caches.items():
            length = like[name].shape[cache.axis or 0] if like else 0
            half = self._queue.cache_dtype if cache.axis and cache.dtype == FLOAT32 else None
            if like and type(part := like[name]) is DeviceArray:
                half = part._layout.dtype if part._live_storage().widened else None
            caches[name] = new_cache(lease, cache, batch, length, capacity, half)
        return caches

    def _run(self, prompts: Sequence[Array], capacity: int) -> _Caches:
        """A model with a square causal mask takes several tokens only without a past, and so in one run."""
        length, size = max(map(len, prompts)) - 1, max(self._chunk_size // len(prompts), 1)
        # A merged decoder's branch with a past was traced for single tokens, and may not even complain.
        if length > size and HAS_PAST not in self._decoder.inputs:
            with contextlib.suppress(InputError):  # any other cause will recur
                return self._run_chunks(prompts, capacity, size)
        return self._run_chunks(prompts, capacity, max(length, size))

    def _run_chunks(self, prompts: Sequence[Array], capacity: int, size: int) -> _Caches:
        decoder, batch, length = self._decoder, len(prompts), max(map(len, prompts)) - 1
        caches = self._queue.call(self._allocate, batch, capacity, {})
        ends = self._chunk_ends(size, length)
        tokens = np.stack([prompt.take(np.arange(ends[-1]), mode="clip") for prompt in prompts])
        names = [cache.present for cache in decoder.caches.values()]
        for start, end in itertools.pairwise(ends):
            by_role = decoder.feeds(tokens[:, start:end], start, np.zeros(batch, int))
            feeds = {decoder.inputs[role].name: array for role, array in by_role.items()}
            caches = dict(zip(caches, self._queue.run(names, feeds | caches, list(caches)), strict=True))
        for name, cache in decoder.caches.items():
            if cache.axis and cache.only_grows and ends[-1] > length:
                caches[name] = truncated(caches[name], cache.axis, length)
        return caches

    def _chunk_ends(self, size: int, length: int) -> list[int]:
        """From 0. The last may lie beyond `length`, so that prompts of similar lengths share a program."""
        decoder = self._decoder
        if (decoder.inputs[TOKENS].shape or ())[1:] == (1,):
            return list(range(length + 1))
        first, limit = size, decoder.context or 2 * length + _LEAST_GRANULE
        if decoder.switch is not None and length >= decoder.switch:
            first = max(size, decoder.switch + 1)  # all keys must be turned by the tables for long texts
        elif decoder.switch is not None:
            limit = min(limit, decoder.switch)
        starts = [0, *range(first, length, size)]
        count = length - starts[-1]
        if self._may_pad and count:
            count += length == decoder.switch
            count = min(_rounded_up(count), max(size, count), limit - starts[-1])
        return [*starts, starts[-1] + count] if count else starts

    def _move(
        self, lease: Lease, whole: _Caches, part: _Caches, rows: Sequence[int], lengths: Sequence[int]
    ) -> None:
        is_left = self._decoder.padding is Padding.LEFT
        for name, cache in self._decoder.caches.items():
            target: DeviceArray = whole[name]
            source, axis = part[name], cache.axis or 1
            if source._layout.dtype != target._layout.dtype:
                raise Overflow  # this cache was widened after the first group of prompts
            for number, row in enumerate(rows):
                count = source.shape[axis]
                if cache.axis and not cache.window:
                    count = min(count, lengths[row])
                place = (target.shape[axis] - count) * is_left
                copy_row(lease.stream, axis, count, (target, row, place), (source, number))
        lease.stream.synchronize()  # before the part's memory goes


def _rounded_up(count: int) -> int:
    return count + -count % max(next_power_of_two(count) // 8, _LEAST_GRANULE)


def _capacity(length: int) -> int:
    return max(next_power_of_two(length), _LEAST_CAPACITY)
