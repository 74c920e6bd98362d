"""A session's calls. Each takes the session lock, asks the program cache for a program, and runs it."""

import contextlib
import copy
import functools
import gc
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ep_cuda.core.dtypes import FLOAT16, Array
from ep_cuda.core.errors import InputError, OutOfMemoryError
from ep_cuda.device.arrays import DeviceArray
from ep_cuda.executor.analysis.analysis import Settings
from ep_cuda.executor.calls import Call, path_of, request_for, run_call
from ep_cuda.executor.compile.precompile import expected_kernels
from ep_cuda.executor.compile.program_cache import ProgramCache
from ep_cuda.executor.program.run import Watcher
from ep_cuda.executor.program.segment_cache import SegmentCache
from ep_cuda.executor.report.report import Report
from ep_cuda.executor.runtime.context import Context
from ep_cuda.executor.runtime.storage import Allocator
from ep_cuda.executor.session_lock import SessionLock
from ep_cuda.executor.tuning.candidates import ProblemCollector
from ep_cuda.executor.tuning.record import TuningCache
from ep_cuda.executor.tuning.trials import Trials
from ep_cuda.executor.tuning.tuner import tune
from ep_cuda.graph.ir.model import Model, Node

_FEWEST_WEIGHT_BYTES_TO_COLLECT = 1 << 20


class Executor:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._device_provider = provider = settings.device_provider
        self.device = provider.device if provider else None
        self.device_name = provider.device.name if provider else "cpu"
        self._weight_bytes = sum(array.nbytes for array in model.constants.values())
        context = trials = None
        if provider:
            context = Context(Allocator(provider.device, settings.memory_limit), model.source.check)
            trials = Trials(context.allocator, provider.target)
            provider.autotuner = provider.autotuner or TuningCache(provider.device, trials.trusts)
        # Nothing in it refers back to this object, so dropping a session frees its device memory at once.
        programs = ProgramCache(model, settings, functools.partial(_run_on_constants, model, settings))
        self._lock = SessionLock(programs, context)
        try:
            self._lock.take(_load, trials)
        except BaseException:
            del context, programs  # the traceback would keep the stream
            self._lock.close()
            raise

    @property
    def lock(self) -> SessionLock:
        return self._lock

    @property
    def programs(self) -> ProgramCache:
        return self._lock.programs

    @property
    def model(self) -> Model:
        return self.programs.model

    def run(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        donate: Collection[str] = (),
        on_device: bool | Collection[str] = False,
        watcher: Watcher | None = None,
        should_stop: Callable[[], bool] | None = None,
    ) -> list[Any]:
        """`should_stop` is asked before each segment, and ends the run with a StoppedError."""
        return self._lock.take(run_call, Call(feeds, names, donate, on_device), watcher, should_stop)

    def explain(
        self, feeds: Mapping[str, Any], donate: Collection[str], on_device: bool | Collection[str]
    ) -> Report:
        return Report(self._lock.take(path_of, Call(feeds, None, donate, on_device)), self.device_name)

    def to_device(self, array: Array) -> Array | DeviceArray:
        def upload(_: ProgramCache, context: Context | None) -> Array | DeviceArray:
            return context.arrays.upload(array, context.stream) if context else array.copy()

        return self._lock.take(upload)

    def tune(self, feeds: Mapping[str, Any]) -> list[dict[str, Any]]:
        self._lock.take(path_of, Call(feeds))
        provider, programs = self._device_provider, self.programs
        if provider is None:
            return []
        assert isinstance(provider.autotuner, TuningCache)
        # A fork builds the program afresh, whatever is cached, and meets no other thread's problems.
        collecting = copy.copy(provider)
        collecting.autotuner = collector = ProblemCollector(provider.device, provider.autotuner)
        self._lock.take(lambda own, context: path_of(own.fork(collecting), context, Call(feeds)))
        try:
            return tune(collector.problems, provider.autotuner, provider.device, self._lock)
        finally:
            programs.segments = SegmentCache()  # a program that is being built goes into the old one

    def time_on_device(self, feeds: Mapping[str, Any], repeats: int, launches: int | None) -> list[float]:
        """For benchmarks: milliseconds for each replay of the first `launches`, without host transfers."""

        def measure(programs: ProgramCache, context: Context | None) -> list[float]:
            request = request_for(programs, context, Call(feeds))
            segment = programs.program(request)
            if segment.pause or context is None:
                raise InputError("Only a program that runs wholly on the device can be timed there.")
            return context.time_launches(segment, request.run, repeats, launches)

        return self._lock.take(measure)

    def configure(
        self,
        *,
        replays: bool = True,
        caller_stream: int | None = None,
        scalars_take_arrays: bool = False,
        may_hold_halves: bool = True,
    ) -> None:
        """`replays` makes graphs of recurring runs. Each run waits for the work on `caller_stream`."""

        def apply(programs: ProgramCache, context: Context | None) -> None:
            programs.scalars_take_arrays, programs.may_hold_halves = scalars_take_arrays, may_hold_halves
            programs.steady_steps.clear()
            if context:
                context.replays, context.caller_stream = replays, caller_stream

        self._lock.take(apply)

    def close(self) -> None:
        self._lock.close()
        held, self._weight_bytes = self._weight_bytes, 0
        if held >= _FEWEST_WEIGHT_BYTES_TO_COLLECT:
            gc.collect()  # the graph, which holds the host's weights and their mapped files, has cycles


def _load(programs: ProgramCache, context: Context | None, trials: Trials | None) -> None:
    subgraph = programs.subgraph(None, {})
    if context and trials:
        context.weights.add(subgraph.analysis.weights, context.stream)
        if context.device.compiles_ahead:
            with trials.postponed():
                kernels = expected_kernels(programs, subgraph, context.device)
            trials.load(kernels)


def _run_on_constants(
    whole: Model,
    settings: Settings,
    nodes: Sequence[Node],
    constants: dict[ir.Value, Array],
    wanted: Sequence[ir.Value],
) -> list[Array] | None:
    """Run nodes that read only constants. Whatever stops them, or overflows, is left for a run to report."""
    model = Model(tuple(nodes), {}, {}, tuple(wanted), constants, whole.opsets, whole.source)
    with contextlib.suppress(InputError, OutOfMemoryError):
        arrays = Executor(model, replace(settings, inplace=True, fuse=False, narrowing=None)).run(None, {})
        if not (settings.narrowing and any(x.dtype == FLOAT16 and np.isinf(x).any() for x in arrays)):
            return arrays
    return None
