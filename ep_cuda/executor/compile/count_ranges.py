"""Finds or builds the segment after a pause: for the counts that the host has read, or for ranges of them.

A count is a constant of the program until it has been seen to change. From then on it gets a range, which is
wide where the excess costs next to nothing and narrow where it takes memory or multiply-adds.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ep_cuda.core.counts import Counts, counts_in
from ep_cuda.core.dtypes import INDICES
from ep_cuda.core.errors import InputError, OutOfMemoryError
from ep_cuda.core.runtime_sizes import NeedsFixedLength, least, most
from ep_cuda.core.sizes import Undecided
from ep_cuda.core.tensor import Buffer, Value
from ep_cuda.executor.compile.size_tensors import resumed, size_tensor, sizes_in
from ep_cuda.executor.io.feeds import describe, program_value
from ep_cuda.executor.program.planning import PlanningLock
from ep_cuda.executor.program.resume import Pause, ResumePoint
from ep_cuda.executor.program.run import Run
from ep_cuda.executor.program.segment_cache import SegmentCache
from ep_cuda.executor.program.segments import Segment

Specialise = Callable[[ResumePoint, Mapping[ir.Value, Value]], Segment]

# Sizes of 0 and 1 have a meaning, so they get segments of their own.
_LEAST_COUNT = 2
# By the ratio between the ends of a range: the end of the first. Each range lies within one of a wider ratio.
_WIDE, _MEDIUM, _NARROW = 16, 4, 2
_FIRST_ENDS = {_WIDE: 256, _MEDIUM: 16, _NARROW: 16}
_LARGEST_WHOLE_BOUND = 4096  # up to which one wide range serves all counts
# What a segment may waste in a wide range. A few microseconds of a GPU go into this many multiply-adds.
_SPARE_BYTES, _SPARE_MULTIPLY_ADDS = 64 << 20, 1 << 28
_SPARE_SHARE_OF_LIMIT = 16
_LONGEST_LIST = 8  # of sizes that are taken for counts, such as the target of a Reshape
_MOST_COUNTS = 512  # in one run
_MOST_KEYS, _MOST_VARIANTS = 256, 32  # that a pause remembers, and for each of those keys


class _Count(NamedTuple):
    site: Hashable  # the same in each branch of the program
    value: int
    limits: range | None  # of any range that it gets. None if it is a constant.


class Successor:
    """For one run at one pause."""

    def __init__(
        self, pause: Pause, yields: Sequence[Any], run: Run, segments: SegmentCache, planning: PlanningLock
    ) -> None:
        self._pause, self._yields, self._run = pause, yields, run
        self._segments, self._planning = segments, planning
        self._first_index = len(run.values)
        self._described = tuple(map(describe, yields, pause.keyed, itertools.repeat(run.values)))

    def segment(self, specialise: Specialise) -> Segment:
        pause, start = self._pause, self._pause.resume_at
        if start.counts is None and (segment := self._segments.find((pause, self._described))):
            return segment
        self._specialise, self._place = specialise, (start.subgraph, start.position)
        self._lists, self._counts = self._find_counts()
        self._run.counts = tuple([count.value for count in self._counts])
        fixed = known = start.history.fixed.get(self._place, frozenset())
        while True:
            varying = [n for n, count in enumerate(self._counts) if count.limits and count.site not in fixed]
            try:
                segment = self._serving(varying)
                break
            # An error of the request itself recurs for its own counts.
            except (NeedsFixedLength, Undecided, InputError, OutOfMemoryError) as error:
                if not varying:
                    raise
                fixed |= {self._counts[number].site for number in self._blamed(error, varying)}
        if fixed is not known:
            start.history.fixed[self._place] = fixed
        if varying:
            self._run.history = start.history
        return segment

    def _find_counts(self) -> tuple[dict[int, int], list[_Count]]:
        """For each yield that holds some, the number of its first; and all, after those of earlier pauses."""
        pause, earlier, history = self._pause, self._pause.resume_at.counts, self._pause.resume_at.history
        lists, counts = dict[int, int](), list[_Count]()
        if earlier:
            limits = (span if len(span) > 1 else None for span in earlier.ranges)
            counts = list(map(_Count, earlier.sites, self._run.counts, limits))
        if not pause.bounds or self._run.fixes_counts or history.is_short_of_memory:
            return lists, counts
        for position, (array, bound) in enumerate(zip(self._yields, pause.bounds, strict=True)):
            is_list = pause.keyed[position] and isinstance(array, np.ndarray) and array.dtype in INDICES
            if not is_list or array.size > _LONGEST_LIST or len(counts) >= _MOST_COUNTS:
                continue
            lists[position] = len(counts)
            for element, value in enumerate(array.ravel().tolist()):
                site = pause.yields[position], element
                # What is counted after one count has changed most likely changes too.
                varies = history.varies(site, value) or bool(earlier and bound)
                end = bound if bound and bound >= value else (1 << 8 * array.itemsize - 1) - 1
                is_free = varies and value >= _LEAST_COUNT
                counts.append(_Count(site, value, range(_LEAST_COUNT, end + 1) if is_free else None))
        return lists, counts

    def _blamed(self, error: Exception, varying: Sequence[int]) -> set[int]:
        """Those that the failure names, or else those that the segment started with, or else all."""
        named = counts_in(error.sizes if isinstance(error, NeedsFixedLength) else ())
        alive = counts_in(sizes_in(self._pause.resume_at.values.values()))
        alive.update(range(min(self._lists.values(), default=len(self._counts)), len(self._counts)))
        return named.intersection(varying) or alive.intersection(varying) or set(varying)

    def _serving(self, varying: Sequence[int]) -> Segment:
        pause = self._pause
        if not pause.resume_at.is_worth_caching:
            return self._planning.run(lambda: self._build({}))
        if not varying:
            inherited = self._run.counts if pause.resume_at.counts else ()
            return self._segments.get((pause, self._described, *inherited), lambda: self._build({}))
        constants: list[int | None] = list(self._run.counts)
        for number in varying:
            constants[number] = None
        key = *(x[:2] if n in self._lists else x for n, x in enumerate(self._described)), *constants
        return self._find(key) or self._planning.run(lambda: self._find(key) or self._add(key, varying))

    def _find(self, key: Hashable) -> Segment | None:
        for counts in self._pause.variants.get(key, ()):
            if counts.admits(self._run.counts) and (segment := self._segments.find((self._pause, counts))):
                return segment
        return None

    def _add(self, key: Hashable, varying: Sequence[int]) -> Segment:
        start, variants = self._pause.resume_at, self._pause.variants
        ratios, limit = start.history.ratios, start.subgraph.analysis.memory_limit
        wide = {n: (self._place, self._counts[n].site, _range(self._counts[n], _WIDE).stop) for n in varying}

        def ranges() -> dict[int, range]:
            return {n: _range(self._counts[n], ratios.get(wide[n], _WIDE)) for n in varying}

        segment = self._build(tried := ranges())
        for number, ratio in _narrower_ratios(segment, limit).items():
            ratios[wide[number]] = min(ratio, ratios.get(wide[number], _WIDE))
        if ranges() != tried:
            segment = self._build(ranges())
        counts = self._built
        self._segments.get((self._pause, counts), lambda: segment)
        variants[key] = counts, *variants.pop(key, ())[: _MOST_VARIANTS - 1]
        if len(variants) > _MOST_KEYS:
            del variants[next(iter(variants))]
        return segment

    def _build(self, ranges: Mapping[int, range]) -> Segment:
        pause, counter = self._pause, itertools.count(self._first_index)
        spans = [ranges.get(n, range(value, value + 1)) for n, value in enumerate(self._run.counts)]
        counts = self._built = Counts(self._run.counts, spans, [count.site for count in self._counts])
        facts, inputs = pause.resume_at.subgraph.analysis.facts, dict[ir.Value, Value]()
        for position, (value, found) in enumerate(zip(pause.yields, self._yields, strict=True)):
            name, keyed = value.name or "", pause.keyed[position]
            inputs[value] = program_value(name, found, facts[value].type, keyed, False, counter)
            if (first := self._lists.get(position)) is not None:
                sizes = counts.sizes[first : first + found.size]
                inputs[value] = size_tensor(name, found.dtype, found.shape, sizes)
        try:
            return self._specialise(resumed(pause.resume_at, counts), inputs)
        finally:
            counts.close()


def _range(count: _Count, ratio: int) -> range:
    assert count.limits is not None
    if ratio == _WIDE and count.limits[-1] <= _LARGEST_WHOLE_BOUND:
        return count.limits
    first, last = _LEAST_COUNT, _FIRST_ENDS[ratio]
    while last < count.value:
        first, last = last + 1, last * ratio
    return range(max(first, count.limits.start), min(last + 1, count.limits.stop))


def _narrower_ratios(segment: Segment, memory_limit: int | None) -> dict[int, int]:
    """By count, for those whose ranges make the segment costly."""
    spare: dict[Buffer, int] = {}  # the bytes of each that the smallest counts leave unused
    padded: dict[Buffer, set[int]] = {}  # the counts behind each, which a fixed launch may read in full
    followed, multiplied, multiply_adds = set[int](), set[int](), 0
    for launch in segment.launches:
        own, behind = counts_in(launch.runtime_sizes()), set[int]()
        for buffer in launch.buffers:
            behind |= padded.get(buffer, set())
        if launch.multiply_adds and (own or behind):
            multiplied |= own | behind
            multiply_adds += most(launch.multiply_adds)
        for pointer, (buffer, writes) in zip(launch.pointers(), launch.accesses(), strict=True):
            if writes and (own or behind):
                nbytes = pointer.tensor.nbytes
                spare[buffer] = buffer.nbytes - (least(nbytes) if pointer.tensor.has_runtime_size else 0)
                followed |= own
                if not pointer.tensor.has_runtime_size:
                    padded[buffer] = own or behind
    # Buffers take turns in the arena.
    wasted = min(sum(spare.values()), segment.memory.arena_bytes + sum(segment.memory.results))
    ratios: dict[int, int] = {}
    if memory_limit is not None and wasted > memory_limit // _SPARE_SHARE_OF_LIMIT:
        ratios = dict.fromkeys(followed, _NARROW)
    elif wasted > _SPARE_BYTES:
        ratios = dict.fromkeys(followed, _MEDIUM if wasted < _WIDE * _SPARE_BYTES else _NARROW)
    return ratios | dict.fromkeys(multiplied if multiply_adds > _SPARE_MULTIPLY_ADDS else (), _NARROW)
