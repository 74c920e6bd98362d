"""The program cache: finds or builds the analysis, the subgraph and the segments that a call needs."""

import bisect
import collections
import contextlib
import copy
import functools
import itertools
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ep_cuda.core.errors import InputError
from ep_cuda.core.limits import MOST_PER_AXIS
from ep_cuda.core.runtime_sizes import CACHE_LENGTH, ENCODER_LENGTH, NeedsFixedLength
from ep_cuda.core.sizes import DependsOnData, Undecided
from ep_cuda.core.tensor import Value
from ep_cuda.executor.analysis.analysis import Analysis, Settings, analyse
from ep_cuda.executor.analysis.constant_folding import RunKernels
from ep_cuda.executor.analysis.declared_shapes import DeclaredShapes, Relaxation
from ep_cuda.executor.analysis.weights import Weights
from ep_cuda.executor.compile.count_ranges import Successor
from ep_cuda.executor.compile.specialise import specialise
from ep_cuda.executor.io.feeds import check_names, named_values
from ep_cuda.executor.io.kv_cache_growth import LEAST_SHARED_LENGTH, KVGrowth
from ep_cuda.executor.io.loop_detection import LoopDetector
from ep_cuda.executor.io.repeated_calls import RepeatedCalls
from ep_cuda.executor.io.request import Request
from ep_cuda.executor.io.steady_steps import SteadyStep
from ep_cuda.executor.program.parameter_block import ParameterBlock
from ep_cuda.executor.program.planning import PlanningLock, aside
from ep_cuda.executor.program.resume import Pause, ResumePoint
from ep_cuda.executor.program.run import Run
from ep_cuda.executor.program.segment_cache import SegmentCache
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.program.subgraph import Subgraph
from ep_cuda.executor.runtime import results
from ep_cuda.graph.ir.model import Model
from ep_cuda.graph.passes.precision.narrowing import Narrowing
from ep_cuda.providers.interface import DeviceProvider

_CACHED_SUBGRAPHS = 64
_ANALYSES_WITH_INTERMEDIATES = 4
_REMEMBERED_REFUSALS = 64
# Threads may take turns with loops whose caches have different capacities.
_REMEMBERED_STEPS = 8
# A comparison that changes its answer more often than this is periodic, and would leave nothing to share.
_MOST_CUTS = 2
_GUESSED_COUNT = 33  # by a dry run, for a count that changes


class ProgramCache:
    """All that a session holds on the host. Threads find programs side by side, and take turns to build."""

    def __init__(self, model: Model, settings: Settings, run_kernels: RunKernels) -> None:
        self.model, self._settings, self._run_kernels = model, settings, run_kernels
        self._defaulted = frozenset(p.name for p in model.inputs.values() if p.value in model.constants)
        self.scalars_take_arrays = False
        self.may_hold_halves = True  # as KV caches
        self._reported_fallbacks: set[object] = set()
        self.loops, self.planning = LoopDetector(), PlanningLock()
        self.host_lock = threading.RLock()  # some ops of onnx.reference keep state while they run
        self.start_afresh(settings.narrowing)

    @property
    def narrowing(self) -> Narrowing | None:
        return self._settings.narrowing

    def start_afresh(self, narrowing: Narrowing | None) -> None:
        """Forgets all analyses and programs, and the weights that they made."""
        self._settings = replace(self._settings, narrowing=narrowing)
        self.segments, self._weights = SegmentCache(self.planning), Weights()
        self._analyses: dict[
            tuple[frozenset[str], Relaxation | None, bool, frozenset[ir.Value]], Analysis
        ] = {}
        self.declared_shapes = weakref.WeakKeyDictionary[Analysis, DeclaredShapes]()
        self._subgraphs: dict[tuple[Any, ...], Subgraph] = {}
        self.repeated_calls = RepeatedCalls()
        self.steady_steps = collections.deque[SteadyStep](maxlen=_REMEMBERED_STEPS)  # the newest first
        # For the ranges that one program could not serve: which length to divide, and where its parts start.
        self._refusals: dict[Hashable, tuple[int, Sequence[int]]] = {}

    def forget_calls(self) -> None:
        """The next ones are bound in full."""
        self.steady_steps.clear()
        self.repeated_calls.clear()

    def fork(self, provider: DeviceProvider | None) -> "ProgramCache":
        """One that shares the analyses, and builds each program afresh with `provider`."""
        fork = copy.copy(self)
        fork.segments, fork._settings = (
            SegmentCache(self.planning),
            replace(self._settings, device_provider=provider),
        )
        return fork

    def twin(self, narrowing: Narrowing) -> "ProgramCache":
        """One that analyses the model for another half type."""
        twin = copy.copy(self)
        twin.loops = LoopDetector()
        twin.start_afresh(narrowing)
        return twin

    def subgraph(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        relaxation: Relaxation | None = None,
        holds_halves: bool = False,
    ) -> Subgraph:
        key = tuple(names or ()), relaxation, holds_halves, *feeds
        if (subgraph := self._subgraphs.get(key)) is not None:
            return subgraph
        check_names(feeds, self.model.inputs, "input")
        outputs = named_values(self.model, names) if names else self.model.returned
        return self.planning.run(lambda: self._add_subgraph(key, outputs, feeds, relaxation, holds_halves))

    def _add_subgraph(
        self,
        key: tuple[Any, ...],
        outputs: tuple[ir.Value, ...],
        feeds: Mapping[str, Any],
        relaxation: Relaxation | None,
        holds_halves: bool,
    ) -> Subgraph:
        intermediates = frozenset(outputs).difference(self.model.returned)
        analysis = self._analysis(
            self._defaulted.intersection(feeds), relaxation, holds_halves, intermediates
        )
        # Feeds in another order, or with an empty optional left out, share a subgraph and its programs.
        known = (s for s in self._subgraphs.values() if (s.analysis, s.outputs) == (analysis, outputs))
        subgraph = next(known, None) or Subgraph(analysis, analysis.tasks, outputs, analysis.unfused_tasks)
        if len(self._subgraphs) == _CACHED_SUBGRAPHS:
            del self._subgraphs[next(iter(self._subgraphs))]
        self._subgraphs[key] = subgraph
        return subgraph

    def program(self, request: Request) -> Segment:
        """One for as many lengths of the KV caches and the encoder as the model allows."""
        if (growth := request.growth) is None:
            return self.segments.get(request.key, lambda: self._specialise(*request.start()))
        length, known = growth.cache.length, len(self.segments)
        segment, ranges = self._serving(request, growth, length)
        request.run.position = length - ranges[CACHE_LENGTH].start
        request.run.encoder_position = growth.encoder.length - ranges[ENCODER_LENGTH].start
        if length + 1 == LEAST_SHARED_LENGTH and len(self.segments) != known and not growth.is_planned:
            self._compile_next(request, growth)
        return segment

    def _serving(self, request: Request, growth: KVGrowth, length: int) -> tuple[Segment, list[range]]:
        """With the ranges that it serves, which are divided until one program can."""
        current = length, growth.encoder.length
        ranges = [growth.cache.lengths, growth.encoder.lengths]
        ranges = [found if n in found else range(n, n + 1) for n, found in zip(current, ranges, strict=True)]
        while True:
            if length != growth.cache.length and len(ranges[CACHE_LENGTH]) == 1:
                raise NeedsFixedLength  # that takes the feeds of its own run
            key = request.key, *ranges
            if not (refusal := self._refusals and self._refusals.get(key)):
                try:
                    return self.segments.get(key, lambda: self._specialise(*request.start(ranges))), ranges
                # A rule that asks for elements that vary is Undecided. An InputError recurs for one length.
                except (NeedsFixedLength, Undecided, InputError) as error:
                    if len(ranges[CACHE_LENGTH]) == len(ranges[ENCODER_LENGTH]) == 1:
                        raise
                    refusal = self._refusals[key] = _division(error, ranges)
                for oldest in list(self._refusals.copy())[:-_REMEMBERED_REFUSALS]:
                    self._refusals.pop(oldest, None)
            which, starts = refusal
            part = bisect.bisect_right(starts, current[which])
            ranges[which] = range(starts[part - 1], starts[part])

    def _compile_next(self, request: Request, growth: KVGrowth) -> None:
        """A loop that starts from one token would otherwise still compile for its third."""
        assert self._settings.device_provider is not None
        with contextlib.suppress(NeedsFixedLength):
            segment, _ = self._serving(request, growth, LEAST_SHARED_LENGTH)
            aside(
                functools.partial(self._settings.device_provider.device.load, ParameterBlock(segment).kernels)
            )

    def successor(self, pause: Pause, yields: Sequence[Any], run: Run) -> Segment:
        return Successor(pause, yields, run, self.segments, self.planning).segment(self._specialise)

    def predict_segments(self, segment: Segment, run: Run, guess: int | None = None) -> Iterator[Segment]:
        """Those that a run would take. Data that decides this is `guess`, or else raises DependsOnData."""
        yield segment
        predict = self._settings.host_provider.predict
        while pause := segment.pause:
            if any(pause.keyed) and guess is None:
                raise DependsOnData
            bounds = dict(zip(pause.yields, pause.bounds, strict=False))
            guesses = (min(guess or 0, bounds.get(value) or _GUESSED_COUNT) for value in pause.reads)
            pairs = zip(segment.results, guesses, strict=True)
            stand_ins = [results.stand_in(result, element, run.positions) for result, element in pairs]
            yields = pause.resume(stand_ins, lambda task, values: predict(task.node, values))
            keyed = itertools.compress(yields, pause.keyed)
            if any(isinstance(value, np.ndarray) and value.size > MOST_PER_AXIS for value in keyed):
                raise DependsOnData  # guessing so many elements would only take memory
            segment = self.successor(pause, yields, run)
            yield segment

    def dry_run(self, request: Request, guess: int, host_bytes: int) -> Iterator[Segment]:
        """As `predict_segments`, but for segments that will not run, and so are not kept.

        Those for counts of 1 are followed by those for a range, whose kernels read the parameter block.
        """
        start, inputs = request.start()
        first = self._specialise(replace(start, dry_run_bytes=host_bytes), inputs)
        fork, seen = self.fork(self._settings.device_provider), start.history.first
        yield from fork.predict_segments(first, request.run, guess)
        if guess == 1 and seen:
            seen |= dict.fromkeys(seen)
            yield from itertools.islice(fork.predict_segments(first, request.run, _GUESSED_COUNT), 1, None)

    def _specialise(self, start: ResumePoint, inputs: Mapping[ir.Value, Value]) -> Segment:
        self.model.source.check()
        segment = specialise(start, inputs, self._settings.device_provider, self._settings.inplace)
        self.planning.programs_built += start.dry_run_bytes is None
        return segment

    def _analysis(
        self,
        overridden: frozenset[str],
        relaxation: Relaxation | None,
        holds_halves: bool,
        intermediates: frozenset[ir.Value],
    ) -> Analysis:
        """An input with a default is a constant unless it is fed. No pass may remove `intermediates`."""
        if (key := (overridden, relaxation, holds_halves, intermediates)) not in self._analyses:
            model, settings, constant = self.model, self._settings, self._defaulted - overridden
            model.source.check()
            if intermediates:
                self._make_room_for_intermediates()
                model = model.also_returning(sorted(intermediates, key=lambda value: value.name or ""))
            ports = [p for p in model.inputs.values() if p.name not in constant]
            if holds_halves and settings.narrowing:
                settings = replace(settings, narrowing=replace(settings.narrowing, holds_caches=True))
            ports = list(map(relaxation.applied_to, ports)) if relaxation else ports
            analysis = analyse(model, ports, settings, self._weights, self._run_kernels)
            tasks = Subgraph(analysis, analysis.tasks, model.returned).fallbacks()
            fallbacks = [task for task in tasks if task.node.original not in self._reported_fallbacks]
            if fallbacks and settings.device_provider:
                settings.on_fallback(fallbacks)
                self._reported_fallbacks.update(task.node.original for task in fallbacks)
            self.declared_shapes[analysis] = DeclaredShapes(analysis.ports)
            self._analyses[key] = analysis
        return self._analyses[key]

    def _make_room_for_intermediates(self) -> None:
        """An analysis may hold a copy of the weights, and a user may ask for each value in turn."""
        keys = [key for key in self._analyses if key[-1]]
        for key in keys[: 1 - _ANALYSES_WITH_INTERMEDIATES]:
            analysis = self._analyses.pop(key)
            for stale in [k for k, subgraph in self._subgraphs.items() if subgraph.analysis is analysis]:
                del self._subgraphs[stale]
            self.segments.drop(analysis)
            self._refusals.clear()
            self.forget_calls()


def _division(error: Exception, ranges: Sequence[range]) -> tuple[int, Sequence[int]]:
    """Where a comparison changes its answer. Failing that, into single lengths, the encoder's first."""
    if isinstance(error, NeedsFixedLength) and 0 < len(error.cuts) <= _MOST_CUTS:
        lengths = ranges[error.follows]
        return error.follows, [lengths.start, *(lengths[cut] for cut in error.cuts), lengths.stop]
    which = ENCODER_LENGTH if len(ranges[ENCODER_LENGTH]) > 1 else CACHE_LENGTH
    return which, range(ranges[which].start, ranges[which].stop + 1)
