"""A session's calls. Each passes the session lock, asks the program cache for a program, and runs it."""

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
from ep_cuda.core.errors import CompileError, DeviceError, InputError, OutOfMemoryError
from ep_cuda.device.arrays import DeviceArray
from ep_cuda.device.conditionals import SET_CONDITIONALS
from ep_cuda.device.dlpack import CUDA
from ep_cuda.device.interface import Device
from ep_cuda.executor.analysis.analysis import Settings
from ep_cuda.executor.async_runs import AsyncRuns, RunFuture
from ep_cuda.executor.calls import Call, path_of, queue_copies, request_for, run_call
from ep_cuda.executor.compile.precompile import expected_kernels
from ep_cuda.executor.compile.program_cache import ProgramCache
from ep_cuda.executor.io.device_feeds import borrowed_for_any_thread
from ep_cuda.executor.model_cache import ModelCache
from ep_cuda.executor.program.run import Watcher
from ep_cuda.executor.program.segment_cache import SegmentCache
from ep_cuda.executor.report.report import Report
from ep_cuda.executor.runtime.context_pool import ContextPool
from ep_cuda.executor.runtime.lease import Lease
from ep_cuda.executor.runtime.storage import Allocator
from ep_cuda.executor.session_lock import SessionLock
from ep_cuda.executor.tuning.candidates import ProblemCollector
from ep_cuda.executor.tuning.record import TuningCache
from ep_cuda.executor.tuning.trials import Trials
from ep_cuda.executor.tuning.tuner import tune
from ep_cuda.graph.ir.model import Model, Node

_FEWEST_WEIGHT_BYTES_TO_COLLECT = 1 << 20


class Executor:
    def __init__(self, model: Model, settings: Settings, concurrent_runs: int = 1) -> None:
        self._device_provider = provider = settings.device_provider
        self.device = provider.device if provider else None
        self.device_name = provider.device.name if provider else "cpu"
        self._weight_bytes = sum(array.nbytes for array in model.constants.values())
        self.model_cache = settings.cache if isinstance(settings.cache, ModelCache) else None
        self._runs = 0
        self._async_runs = AsyncRuns(2 * concurrent_runs - 1)
        pool = trials = None
        if provider:
            pool = ContextPool(
                Allocator(provider.device, settings.memory_limit), model.source.check, concurrent_runs
            )
            trials = Trials(pool.shared.allocator, provider.target)
            provider.autotuner = provider.autotuner or TuningCache(provider.device, trials.trusts)
        # Nothing in it refers back to this object, so dropping a session frees its device memory at once.
        programs = ProgramCache(model, settings, functools.partial(_run_on_constants, model, settings))
        self._lock = SessionLock(programs, pool)
        try:
            self._lock.take(_load, trials, settings, self.model_cache)
        except BaseException:
            del pool, programs  # the traceback would keep the stream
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
        stream: int | None = None,
        may_plan: bool = True,
    ) -> list[Any]:
        """`should_stop` is asked before each segment, and ends the run with a StoppedError.

        With the handle of a caller's `stream`, the run is queued behind it, if it does not need the host.
        """
        if stream is not None:
            self._check_stream(stream)
        call = Call(feeds, names, donate, on_device)
        outputs = self._lock.take(
            run_call,
            call,
            watcher,
            should_stop,
            feeds=feeds,
            donate=donate,
            queues_behind=stream,
            may_plan=may_plan,
        )
        self._runs += 1
        return outputs

    def run_async(self, run: Callable[..., list[Any]], feeds: Mapping[str, Any], future: RunFuture) -> None:
        """Another thread calls `run(feeds=, should_stop=, may_plan=)`, with the feeds that there are now."""
        self._lock.require_open()
        own = borrowed_for_any_thread(feeds, self.device)
        self._async_runs.submit(functools.partial(run, feeds=own), future)

    def copy_behind(self, stream: int, pairs: Sequence[tuple[DeviceArray, DeviceArray]]) -> None:
        """Queues a copy into each target from its dense source of as many bytes."""
        self._lock.take(queue_copies, pairs, queues_behind=stream)

    def synchronize(self) -> None:
        """Waits for the queued runs, and raises the first failure among them that nobody has heard of."""
        self._lock.take(lambda _, lease: lease and lease.pool.synchronize())

    def _check_stream(self, stream: int) -> None:
        if self.device and self.device.is_capturing(stream):
            raise InputError("The stream is being captured into a CUDA graph, which cannot hold a run.")
        if pool := self._lock.pool:
            pool.report_lent_failures(stream)

    def stats(self) -> dict[str, int]:
        programs, pool = self.programs, self._lock.pool
        contexts = pool.contexts.copy() if pool else []
        return {
            "runs": self._runs,
            "programs_built": programs.planning.programs_built,
            "programs_replayed": sum(context.replayed for context in contexts),
            "programs_cached": len(programs.segments),
            "contexts": len(contexts),
            "device_bytes": pool.shared.allocator.held_bytes if pool else 0,
        }

    def explain(
        self, feeds: Mapping[str, Any], donate: Collection[str], on_device: bool | Collection[str]
    ) -> Report:
        return Report(
            self._lock.take(path_of, Call(feeds, None, donate, on_device), feeds=feeds), self.device_name
        )

    def to_device(self, array: Array) -> Array | DeviceArray:
        def upload(_: ProgramCache, lease: Lease | None) -> Array | DeviceArray:
            return lease.arrays.upload(array, lease.stream) if lease else array.copy()

        return self._lock.take(upload)

    def tune(self, feeds: Mapping[str, Any]) -> list[dict[str, Any]]:
        self._lock.take(path_of, Call(feeds), feeds=feeds)
        provider, programs = self._device_provider, self.programs
        if provider is None:
            return []
        assert isinstance(provider.autotuner, TuningCache)
        # A fork builds the program afresh, whatever is cached, and meets no other thread's problems.
        collecting = copy.copy(provider)
        collecting.autotuner = collector = ProblemCollector(provider.device, provider.autotuner)
        self._lock.take(lambda own, lease: path_of(own.fork(collecting), lease, Call(feeds)), feeds=feeds)
        try:
            return tune(collector.problems, provider.autotuner, provider.device, self._lock)
        finally:
            # A program that is being built goes into the old one.
            programs.segments = SegmentCache(programs.planning)

    def time_on_device(self, feeds: Mapping[str, Any], repeats: int, launches: int | None) -> list[float]:
        """For benchmarks: milliseconds for each replay of the first `launches`, without host transfers."""

        def measure(programs: ProgramCache, lease: Lease | None) -> list[float]:
            request = request_for(programs, lease, Call(feeds))
            segment = programs.program(request)
            if segment.pause or lease is None:
                raise InputError("Only a program that runs wholly on the device can be timed there.")
            return lease.context().time_launches(segment, request.run, repeats, launches)

        return self._lock.take(measure, is_exclusive=True)

    def configure(
        self,
        *,
        replays: bool = True,
        caller_stream: int | None = None,
        scalars_take_arrays: bool = False,
        may_hold_halves: bool = True,
    ) -> None:
        """`replays` makes graphs of recurring runs. Each run waits for the work on `caller_stream`."""

        def apply(programs: ProgramCache, lease: Lease | None) -> None:
            programs.scalars_take_arrays, programs.may_hold_halves = scalars_take_arrays, may_hold_halves
            programs.forget_calls()
            if lease:
                lease.pool.shared.replays, lease.pool.caller_stream = replays, caller_stream

        self._lock.take(apply, is_exclusive=True)

    def close(self) -> None:
        try:
            self._lock.close()
        finally:
            self._async_runs.close()
            held, self._weight_bytes = self._weight_bytes, 0
            if held >= _FEWEST_WEIGHT_BYTES_TO_COLLECT:
                gc.collect()  # the graph, which holds the host's weights and their mapped files, has cycles


def _load(
    programs: ProgramCache,
    lease: Lease | None,
    trials: Trials | None,
    settings: Settings,
    cache: ModelCache | None,
) -> None:
    subgraph = programs.subgraph(None, {})
    if lease and trials:
        lease.pool.shared.weights.add(subgraph.analysis.weights, lease.stream)
        if lease.device.compiles_ahead:
            find = functools.partial(expected_kernels, programs, subgraph, lease.device)
            with trials.postponed():
                kernels = cache.kernels(settings, trials, find) if cache else find()
            trials.load([kernel for kernel in kernels if kernel != SET_CONDITIONALS])
            if SET_CONDITIONALS in kernels:
                _load_conditionals(lease.device)


def _load_conditionals(device: Device) -> None:
    """A device that only compiles for a card cannot tell what that card's driver will have."""
    if device.has_conditional_nodes or (device.is_card and device.dlpack_device[0] != CUDA):
        with contextlib.suppress(CompileError, DeviceError):  # the host then reads the conditions
            device.load([SET_CONDITIONALS])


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
        arrays = Executor(model, replace(settings, inplace=True, fuse=False, narrowing=None, cache=None)).run(
            None, {}
        )
        if not (settings.narrowing and any(x.dtype == FLOAT16 and np.isinf(x).any() for x in arrays)):
            return arrays
    return None
