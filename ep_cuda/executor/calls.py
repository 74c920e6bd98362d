"""What a call does once it is admitted: binds its feeds, finds their program, and runs its segments."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx_ir as ir

from ep_cuda.core.errors import InputError, OutOfMemoryError, StoppedError
from ep_cuda.core.limits import Allowance
from ep_cuda.core.sizes import DependsOnData
from ep_cuda.device.arrays import ArrayStorage, DeviceArray, arrays_in
from ep_cuda.device.pending import PendingRun
from ep_cuda.executor.analysis.declared_shapes import Relaxation
from ep_cuda.executor.compile.program_cache import ProgramCache
from ep_cuda.executor.io.device_feeds import invalidate
from ep_cuda.executor.io.feeds import check_names
from ep_cuda.executor.io.half_caches import convert_caches, may_hold_halves, show_as_float32
from ep_cuda.executor.io.input_binding import DonationMode, bind_device_feeds, bind_kv_caches, convert_feeds
from ep_cuda.executor.io.repeated_calls import signature_of
from ep_cuda.executor.io.request import Request
from ep_cuda.executor.io.steady_steps import Names, SteadyStep, can_recur, names_of
from ep_cuda.executor.program.run import Watcher
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.runtime import results
from ep_cuda.executor.runtime.lease import Lease
from ep_cuda.executor.runtime.overflow import Overflow
from ep_cuda.executor.widening import SpentCaches, repeat_wider
from ep_cuda.graph.analysis.output_sizes import estimate_output_bytes
from ep_cuda.graph.ir.facts import Task, blaming

_Result = TypeVar("_Result")
# A loop that ends when it has converged may never do so in bfloat16.
_MOST_SEGMENTS_PROBED = 4096


class _Overtaken(Exception):
    """Other calls may have used the feeds since they were bound."""


@dataclass(slots=True)
class Call:
    """The arguments of `InferenceSession.run`."""

    feeds: Mapping[str, Any]
    names: Sequence[str] | None = None
    donate: Collection[str] = ()
    on_device: bool | Collection[str] = False
    # The rest outlasts an attempt that overflows.
    holds_halves: bool = False  # as KV caches
    lost: list[DeviceArray] = field(default_factory=list)  # the donated arrays that failure invalidates
    too_large: set[str] | None = None  # see Run
    fixes_counts: bool = False  # likewise, once an attempt has run out of memory


def run_call(
    programs: ProgramCache,
    lease: Lease | None,
    call: Call,
    watcher: Watcher | None,
    should_stop: Callable[[], bool] | None,
) -> list[Any]:
    try:
        outputs = _overcoming_overflow(programs, lease, call, _run_once, watcher, should_stop)
    except BaseException:
        invalidate(call.lost)
        raise
    if call.donate and lease:
        invalidate(_donated(call))
    return outputs


def _overcoming_overflow(
    programs: ProgramCache, lease: Lease | None, call: Call, work: Callable[..., _Result], *more: Any
) -> _Result:
    """`work(programs, lease, call, *more)`. A repetition draws the same random numbers."""
    while True:
        narrowing = programs.narrowing
        try:
            return work(programs, lease, call, *more)
        except Overflow as overflow:
            values = set(overflow.values)
        assert lease is not None
        lease.start_over()
        if programs.narrowing is narrowing:  # or else another call has widened the model meanwhile
            attempt = functools.partial(work, programs, lease, call, *more)
            return repeat_wider(programs, lease, values, attempt, functools.partial(_probe, lease, call))


def _run_once(
    programs: ProgramCache,
    lease: Lease | None,
    call: Call,
    watcher: Watcher | None,
    should_stop: Callable[[], bool] | None,
) -> list[Any]:
    if lease and PendingRun.any_exists:
        _follow_queued_runs(lease, call)
    names = names_of(call.names, call.feeds, call.donate, call.on_device) if call.donate else None
    steady = _steady_request(programs, lease, call, names) if names and lease else None
    request = steady or (request_for if call.donate else _repeated_request)(programs, lease, call)
    request.run.watcher, narrowed = watcher, request.subgraph.analysis.narrowed
    spent = SpentCaches(lease) if lease and call.donate and narrowed and narrowed.may_overflow else None
    try:
        segment = programs.program(request)
        # It may be unable to start over when a later segment needs the memory of other runs.
        is_limited = segment.pause and call.donate and lease and lease.pool.shared.allocator.limit is not None
        if is_limited and lease and lease.exclude_others():
            raise _Overtaken
        if (
            not steady
            and names
            and lease
            and segment.lengths
            and can_recur(request, call.feeds, names.donated)
        ):
            step = SteadyStep(names, request, segment.lengths, lease.device, call.holds_halves)
            programs.steady_steps.appendleft(step)
        return _walk(programs, lease, request, segment, should_stop, spent=spent)
    except _Overtaken:
        pass
    except BaseException as error:
        request.add_likely_cause(error)
        if spent and isinstance(error, Overflow):
            spent.restore()
        if isinstance(error, OutOfMemoryError):
            call.fixes_counts = True
            request.run.note_lack_of_memory()
        # What no launch has overwritten is still good, such as the rows that a KV cache had.
        lost = {id(request.run.values[index]) for index in request.run.overwritten}
        call.lost += [array for array in _donated(call) if id(array) in lost]
        raise
    return _run_once(programs, lease, call, watcher, should_stop)


def _repeated_request(programs: ProgramCache, lease: Lease | None, call: Call) -> Request:
    signature = lease and signature_of(call.names, call.feeds, call.on_device, lease.device)
    if signature and (request := programs.repeated_calls.request_for(signature, call.feeds)):
        request.run.fixes_counts = call.fixes_counts
        return request
    request = request_for(programs, lease, call)
    if signature:
        programs.repeated_calls.remember(signature, request, call.feeds)
    return request


def _steady_request(programs: ProgramCache, lease: Lease, call: Call, names: Names) -> Request | None:
    if lease.pool.is_short_of_memory:
        return None  # binding heeds that
    for step in programs.steady_steps.copy():
        if step.names == names and (request := step.request_for(call.feeds)):
            call.holds_halves = step.holds_halves
            programs.loops.is_in_loop(request.subgraph.analysis.kv_caches, request.run.values, remembers=True)
            return request
    return None


def _probe(lease: Lease, call: Call, programs: ProgramCache, too_large: set[str]) -> None:
    asked = Call(call.feeds, call.names, holds_halves=call.holds_halves, too_large=too_large)
    segments = itertools.count()
    request = request_for(programs, lease, asked)
    should_stop = functools.partial(_has_probed_enough, segments)
    _walk(programs, lease, request, programs.program(request), should_stop)


def _has_probed_enough(segments: Iterator[int]) -> bool:
    return next(segments) >= _MOST_SEGMENTS_PROBED


def start_run(
    programs: ProgramCache,
    lease: Lease | None,
    names: Sequence[str],
    feeds: Mapping[str, Any],
    donate: Collection[str],
) -> tuple[list[Any], Request]:
    """For a RunQueue. The outputs stay on the device, and the donated arrays valid: the run needs them."""
    request = request_for(programs, lease, Call(feeds, names, donate, True))
    return _walk(programs, lease, request, programs.program(request)), request


def queue_copies(_: ProgramCache, lease: Lease, pairs: Sequence[tuple[DeviceArray, DeviceArray]]) -> None:
    """The targets are the caller's memory, and other libraries may read them."""
    targets, sources = ([pair[side] for pair in pairs] for side in (0, 1))
    for array in (*targets, *sources):
        array._unshare()
    lease.follow([x._live_storage() for x in sources], [x._live_storage() for x in targets])
    lease.context().make_way_in_queue()
    lease.stream.follow({stream for x in targets for stream in x._live_storage().consumers})
    for target, source in pairs:
        lease.stream.copy(target._address, source._address, math.prod(source.shape) * source.dtype.itemsize)
    lease.hand_over(sources, targets, None).is_lent = True


def path_of(programs: ProgramCache, lease: Lease | None, call: Call) -> list[Segment]:
    """The segments that a run would take. They run only if that depends on data."""
    return _overcoming_overflow(programs, lease, call, _path_once)


def _path_once(programs: ProgramCache, lease: Lease | None, call: Call) -> list[Segment]:
    if lease and PendingRun.any_exists:
        _follow_queued_runs(lease, call)
    request = request_for(programs, lease, call, DonationMode.PLAN)
    try:
        with contextlib.suppress(DependsOnData):
            return list(programs.predict_segments(programs.program(request), request.run))
        path: list[Segment] = []
        request = request_for(programs, lease, call, DonationMode.COPIES)
        _walk(programs, lease, request, programs.program(request), path=path)
        return path
    except InputError as error:
        request.add_likely_cause(error)
        raise


def request_for(
    programs: ProgramCache, lease: Lease | None, call: Call, mode: DonationMode = DonationMode.REAL
) -> Request:
    names, feeds, on_device = call.names, call.feeds, call.on_device
    model, subgraph = programs.model, programs.subgraph(names, feeds)
    staying: frozenset[ir.Value] = frozenset(subgraph.outputs if on_device is True else ())
    if not isinstance(on_device, bool):
        ports = subgraph.analysis.model.outputs  # with the intermediate values that are asked for
        check_names(on_device, ports, "output")
        staying = frozenset(ports[name].value for name in on_device)
    check_names(call.donate, model.inputs, "input")
    donated = frozenset(call.donate)
    values, has_device_arrays, has_halves = convert_feeds(subgraph.analysis.ports, feeds, donated, lease)
    declared, growth = programs.declared_shapes[subgraph.analysis], None
    relaxation = declared.relaxation(values, programs.scalars_take_arrays)
    if (
        (left_out := subgraph.analysis.kv_caches.left_out)
        and declared.repeats_names
        and (programs.loops.ends or not donated.isdisjoint(left_out))
    ):
        # A KV cache and its new rows share a name for their lengths, which agree only by chance.
        relaxation = (relaxation or Relaxation())._replace(names=True)
    if relaxation:
        subgraph = programs.subgraph(names, feeds, relaxation)
    if subgraph.analysis.narrowed and programs.may_hold_halves and call.too_large is None:
        call.holds_halves = may_hold_halves(subgraph.analysis, values, donated)
    if call.holds_halves:
        subgraph = programs.subgraph(names, feeds, relaxation, holds_halves=True)
    if lease and (has_device_arrays or (donated and mode is not DonationMode.REAL)):
        bind_device_feeds(subgraph.analysis, values, donated, lease, mode)
    if lease and (has_halves or call.holds_halves):
        too_large = convert_caches(subgraph.analysis, values, lease, mode is DonationMode.PLAN)
        if call.too_large is not None:
            call.too_large |= too_large
        elif too_large:
            raise Overflow(too_large)
    if lease and subgraph.analysis.kv_caches.appends:
        growth = bind_kv_caches(subgraph.analysis, values, donated, staying, lease, mode, programs.loops)
    relaxed = declared if relaxation else None
    request = Request(subgraph, values, donated, staying if lease else frozenset(), growth, relaxed)
    request.run.too_large, request.run.fixes_counts = call.too_large, call.fixes_counts
    return request


def _walk(
    programs: ProgramCache,
    lease: Lease | None,
    request: Request,
    segment: Segment,
    should_stop: Callable[[], bool] | None = None,
    path: list[Segment] | None = None,
    spent: SpentCaches | None = None,
) -> list[Any]:
    run = request.run
    run.should_stop = should_stop
    while True:
        if should_stop and should_stop():
            raise StoppedError("The run was asked to stop.")
        if path is not None:
            path.append(segment)
            if segment.pause is None:
                return []  # the path is known, so the last segment need not run
        if segment.reads_weights_on_host:
            programs.model.source.check()
        if spent and segment.spent and not (lease and lease.only_queues(segment, run)):
            spent.save(run.values[index] for index in segment.spent)
        if lease and segment.uses_device:
            fetched = lease.execute(segment, run)
        else:
            fetched = [read(run) for read in results.readers(segment, {})]
        if segment.pause is None:
            show_as_float32(request.subgraph, fetched)
            return fetched
        with programs.host_lock if segment.pause.tasks else contextlib.nullcontext():
            yields = segment.pause.resume(fetched, _compute_fallback)
        segment = programs.successor(segment.pause, yields, run)


def _compute_fallback(task: Task, values: Mapping[ir.Value, Any]) -> list[Any]:
    # The shape rule refuses what it would refuse on the device, some of which NumPy would let pass.
    with blaming(task.node.label, InputError):
        Allowance().spend(estimate_output_bytes(task.node, values), task.node.label)
    return task.compute_on_host(values)


def _donated(call: Call) -> list[DeviceArray]:
    return arrays_in(map(call.feeds.get, call.donate))


def _follow_queued_runs(lease: Lease, call: Call) -> None:
    """Binding reports a donation that is no name."""
    donated = (call.feeds.get(name) for name in call.donate if isinstance(name, str))
    lease.follow(_storages(call.feeds.values()), set(_storages(donated)))


def _storages(feeds: Iterable[Any]) -> list[ArrayStorage]:
    return [storage for array in arrays_in(feeds) if (storage := array._storage)]
