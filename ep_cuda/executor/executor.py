"""Finds or builds the program for a call, and walks it."""

import collections
import contextlib
import copy
import itertools
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ep_cuda.core.dtypes import Array
from ep_cuda.core.errors import InputError, OutOfMemoryError
from ep_cuda.core.sizes import Undecided
from ep_cuda.core.tensor import Value
from ep_cuda.device.arrays import DeviceArray
from ep_cuda.executor import results
from ep_cuda.executor.analysis import Analysis
from ep_cuda.executor.context import Context, ContextPool
from ep_cuda.executor.device_feeds import arrays_in, spend
from ep_cuda.executor.feeds import admit, check_names, describe, stand_in
from ep_cuda.executor.program import Frontier, Pause, Route, Segment, SegmentCache
from ep_cuda.executor.reception import Stakes, receive
from ep_cuda.executor.report import Report
from ep_cuda.executor.request import Request
from ep_cuda.executor.run import Run, Watcher
from ep_cuda.executor.specialise import specialise
from ep_cuda.executor.storage import Allocator, Constants
from ep_cuda.executor.tuning.entries import Scout
from ep_cuda.executor.tuning.record import Record
from ep_cuda.executor.tuning.tuner import tune
from ep_cuda.executor.weights import Weights
from ep_cuda.graph.facts import Task
from ep_cuda.graph.model import Model, Node
from ep_cuda.providers.interface import DeviceProvider, HostProvider

# The size of each open dimension in the dry run at load that finds the kernels to compile.
_TRIAL_SIZE = 8
_CACHED_ROUTES = 64
_REMEMBERED_REFUSALS = 32


class Executor:
    def __init__(
        self,
        model: Model,
        device_provider: DeviceProvider | None,
        host_provider: HostProvider,
        *,
        inplace: bool,
        fuse: bool,
        memory_limit: int | None,
        on_fallback: Callable[[list[Task]], None],
        half: bool = False,
    ) -> None:
        """`on_fallback` hears once of each node that goes to the CPU, and may raise."""
        self.model = model
        self.device_name = device_provider.device.name if device_provider else "cpu"
        self._device_provider, self._host_provider = device_provider, host_provider
        self._inplace, self._fuse, self._on_fallback = inplace, fuse, on_fallback
        self._memory_limit, self._half = memory_limit, half
        self._defaulted = frozenset(
            name for name, port in model.inputs.items() if port.value in model.constants
        )
        self._tensors = Weights()
        self._analyses: dict[frozenset[str], Analysis] = {}
        self._routes: dict[tuple[Any, ...], Route] = {}
        self._reported_fallbacks: set[object] = set()
        self._programs = SegmentCache()
        self._unstretchable: collections.deque[Hashable] = collections.deque(maxlen=_REMEMBERED_REFUSALS)
        self._lock = threading.Lock()
        self._pool: ContextPool | None = None
        if device_provider:
            device_provider.choices = device_provider.choices or Record(device_provider.device)
            self._allocator = allocator = Allocator(device_provider.device, memory_limit)
            self._weights = Constants(allocator, model.source.check)
            self._pool = ContextPool(allocator, self._weights)
        self._compile_ahead(self._route(None, {}))

    def run(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        donate: Collection[str] = (),
        on_device: bool | Collection[str] = False,
        watcher: Watcher | None = None,
    ) -> list[Any]:
        route = self._route(names, feeds)
        with self._lease() as context:
            request = self._request(route, feeds, donate, on_device, context)
            request.run.watcher = watcher
            try:
                outputs = self._walk(self._program(request), request.run, context)
            except BaseException:
                # What no launch has overwritten is still good, such as the rows that a cache had.
                lost = {id(request.run.values[index]) for index in request.run.overwritten}
                spend(array for array in _donated(feeds, donate) if id(array) in lost)
                raise
            if donate and context:
                spend(_donated(feeds, donate))
            return outputs

    def explain(
        self,
        feeds: Mapping[str, Any],
        donate: Collection[str] = (),
        on_device: bool | Collection[str] = False,
    ) -> Report:
        route = self._route(None, feeds)
        with self._lease() as context:
            request = self._request(route, feeds, donate, on_device, context, Stakes.PLAN)
            try:
                path = list(self._foresee(self._program(request), request.run.values))
            except Undecided:
                request, path = self._request(route, feeds, donate, on_device, context, Stakes.COPIES), []
                self._walk(self._program(request), request.run, context, path)
        return Report(path, self.device_name)

    def to_device(self, array: Array) -> Array | DeviceArray:
        with self._lease() as context:
            return context.arrays.upload(array, context.stream) if context else array.copy()

    def tune(self, feeds: Mapping[str, Any]) -> list[dict[str, Any]]:
        self.explain(feeds)
        provider = self._device_provider
        if provider is None or self._pool is None:
            return []
        assert isinstance(provider.choices, Record)
        # A twin builds the program afresh, whatever is cached, and meets no other thread's products.
        twin, scout = copy.copy(self), Scout(provider.device, provider.choices)
        twin._programs, twin._device_provider = SegmentCache(), copy.copy(provider)
        twin._device_provider.choices = scout
        twin.explain(feeds, ())
        try:
            return tune(scout.entries, provider.choices, self._allocator, self._pool)
        finally:
            self._programs = SegmentCache()  # a program that is being built goes into the old one

    def time_on_device(self, feeds: Mapping[str, Any], repeats: int, launches: int | None) -> list[float]:
        """For benchmarks: milliseconds for each replay of the first `launches`, without host transfers."""
        route = self._route(None, feeds)
        with self._lease() as context:
            request = self._request(route, feeds, (), False, context)
            segment = self._program(request)
            if segment.pause or context is None:
                raise InputError("Only a program that runs wholly on the device can be timed there.")
            return context.time_launches(segment, request.run, repeats, launches)

    def configure(self, *, replays: bool = True, caller_stream: int | None = None) -> None:
        """Whether recurring runs become graphs, and a stream whose work each run waits for."""
        if self._pool:
            self._pool.replays, self._pool.caller_stream = replays, caller_stream

    def close(self) -> None:
        self._pool, self._programs = None, SegmentCache()

    def _lease(self) -> contextlib.AbstractContextManager[Context | None]:
        return self._pool.lease() if self._pool else contextlib.nullcontext()

    def _request(
        self,
        route: Route,
        feeds: Mapping[str, Any],
        donate: Collection[str],
        on_device: bool | Collection[str],
        context: Context | None,
        stakes: Stakes = Stakes.REAL,
    ) -> Request:
        staying: frozenset[ir.Value] = frozenset(route.outputs if on_device is True else ())
        if not isinstance(on_device, bool):
            check_names(on_device, self.model.outputs, "output")
            staying = frozenset(self.model.outputs[name].value for name in on_device)
        check_names(donate, self.model.inputs, "input")
        donated = frozenset(donate)
        values, growth = receive(route.analysis, feeds, donated, context, stakes)
        return Request(route, values, donated, staying if context else frozenset(), growth)

    def _program(self, request: Request) -> Segment:
        """One for many lengths of the donated caches if the model allows, and else one for these sizes."""
        growth = request.growth
        if growth and growth.length in growth.lengths and len(growth.lengths) > 1:
            key: Hashable = request.key, growth.lengths
            if key not in self._unstretchable:
                request.run.position = growth.length - growth.lengths.start
                try:
                    return self._programs.get(key, lambda: self._specialise(*request.frontier(True)))
                except (Undecided, InputError):  # the latter is raised again, with plain sizes
                    self._unstretchable.append(key)
        key = request.key, growth and growth.length
        return self._programs.get(key, lambda: self._specialise(*request.frontier(False)))

    def _walk(
        self, segment: Segment, run: Run, context: Context | None, path: list[Segment] | None = None
    ) -> list[Any]:
        while True:
            if path is not None:
                path.append(segment)
                if segment.pause is None:
                    return []  # the path is known, so the last segment need not run
            if segment.reads_weights_on_host:
                self.model.source.check()
            if context and segment.uses_device:
                fetched = context.execute(segment, run)
            else:
                fetched = [read(run) for read in results.readers(segment, {})]
            if segment.pause is None:
                return fetched
            segment = self._successor(
                segment.pause, segment.pause.resume(fetched, _compute_on_host), run.values
            )

    def _foresee(self, segment: Segment, host: list[Any]) -> Iterator[Segment]:
        """The segments that a run would take. Raises Undecided where that depends on data."""
        yield segment
        while pause := segment.pause:
            if any(pause.keyed):
                raise Undecided
            stand_ins = list(map(results.stand_in, segment.results))
            yields = pause.resume(
                stand_ins, lambda task, values: self._host_provider.predict(task.node, values)
            )
            segment = self._successor(pause, yields, host)
            yield segment

    def _specialise(self, frontier: Frontier, arrivals: Mapping[ir.Value, Value]) -> Segment:
        self.model.source.check()
        return specialise(frontier, arrivals, self._device_provider, self._inplace)

    def _successor(self, pause: Pause, yields: Sequence[Any], host: list[Any]) -> Segment:
        facts, counter = pause.frontier.route.analysis.facts, itertools.count(len(host))
        key = tuple([describe(value, keyed, host) for value, keyed in zip(yields, pause.keyed, strict=True)])

        def build() -> Segment:
            arrivals = {
                value: admit(value.name or "", found, facts[value].type, keyed, False, counter)
                for value, found, keyed in zip(pause.yields, yields, pause.keyed, strict=True)
            }
            return self._specialise(pause.frontier, arrivals)

        return self._programs.get((pause, key), build) if pause.frontier.is_worth_caching else build()

    def _route(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> Route:
        key = tuple(names or ()), *feeds
        route = self._routes.get(key)
        if route is not None:
            return route
        check_names(feeds, self.model.inputs, "input")
        check_names(names or (), self.model.outputs, "output")
        with self._lock:
            outputs = [self.model.outputs[name].value for name in names] if names else self.model.returned
            analysis = self._analysis(self._defaulted.intersection(feeds))
            # Feeds in another order, or with an empty optional left out, share a route and its programs.
            known = (
                r for r in self._routes.values() if r.analysis is analysis and r.outputs == tuple(outputs)
            )
            route = next(known, None) or Route(analysis, analysis.tasks, outputs, analysis.unfused_tasks)
            if len(self._routes) == _CACHED_ROUTES:
                del self._routes[next(iter(self._routes))]
            self._routes[key] = route
        return route

    def _analysis(self, overridden: frozenset[str]) -> Analysis:
        """An input with a default is a constant unless it is fed."""
        if overridden not in self._analyses:
            self.model.source.check()
            ports = [
                p
                for name, p in self.model.inputs.items()
                if name in overridden or name not in self._defaulted
            ]
            analysis = Analysis(
                self.model,
                ports,
                self._device_provider,
                self._host_provider,
                self._tensors,
                self._fuse,
                self._evaluate,
                self._half,
            )
            tasks = Route(analysis, analysis.tasks, self.model.returned).fallbacks()
            fallbacks = [task for task in tasks if task.node not in self._reported_fallbacks]
            if self._pool:
                if fallbacks:
                    self._on_fallback(fallbacks)
                    self._reported_fallbacks.update(task.node for task in fallbacks)
                with self._pool.lease() as context:
                    self._weights.add(analysis.weights, context.stream)
            self._analyses[overridden] = analysis
        return self._analyses[overridden]

    def _evaluate(
        self, nodes: Sequence[Node], constants: dict[ir.Value, Array], wanted: Sequence[ir.Value]
    ) -> list[Array] | None:
        """Run nodes that read only constants. Whatever stops them is left for a run to report."""
        model = Model(tuple(nodes), {}, {}, tuple(wanted), constants, self.model.opsets, self.model.source)
        with contextlib.suppress(InputError, OutOfMemoryError):
            return Executor(
                model,
                self._device_provider,
                self._host_provider,
                inplace=True,
                fuse=False,
                memory_limit=self._memory_limit,
                on_fallback=self._on_fallback,
            ).run(None, {}, ())
        return None

    def _compile_ahead(self, route: Route) -> None:
        """Compile what a dry run at made-up sizes launches, and what the entries expect of other sizes."""
        if self._device_provider is None or not self._device_provider.device.compiles_ahead:
            return
        kernels = list(route.analysis.anticipated_kernels())
        values = [stand_in(port, _TRIAL_SIZE) for port in route.analysis.ports]
        # The model may refuse the made-up inputs. Whatever is missed is compiled by the first run to need it.
        with contextlib.suppress(InputError, Undecided):
            request = Request(route, values)
            for segment in self._foresee(self._specialise(*request.frontier(False)), request.run.values):
                kernels += [launch.kernel for launch in segment.launches]
                if segment.pause and segment.pause.frontier.callers:
                    break  # a loop could go on for long
        self._device_provider.device.load(list(dict.fromkeys(kernels)))


def _donated(feeds: Mapping[str, Any], donate: Collection[str]) -> list[DeviceArray]:
    return arrays_in(map(feeds.get, donate))


def _compute_on_host(task: Task, values: Mapping[ir.Value, Any]) -> list[Any]:
    assert task.on_host is not None
    return task.on_host(values)
