"""Runs a case in every way that should give the same results, and verifies each plan that it runs."""

import contextlib
import copy
import re
import warnings
from typing import ClassVar
from unittest import mock

import numpy as np

import ep_cuda
from ep_cuda.core.tensor import COLLECTED
from ep_cuda.device.interface import chain
from ep_cuda.executor.compile import control_flow
from ep_cuda.executor.compile.precompile import expected_kernels
from ep_cuda.executor.io.loop_detection import LoopDetector
from ep_cuda.executor.program.resume import CountHistory
from ep_cuda.executor.runtime.lease import Lease
from ep_cuda.graph.analysis import schedule
from ep_cuda.memory import packing
from tests.generated.verifier import Verifier
from tests.harness import as_bytes, assert_same
from tests.unit_strides import scrambled

_EXPLAINED_CALL, _REPEATED_CALL = 2, 3


class _Session(ep_cuda.InferenceSession):
    """Sessions share a device, which spares them reading each kernel from the disk again."""

    _devices: ClassVar = {}

    def _open_device(self, provider, device_id):
        if provider not in self._devices:
            self._devices[provider] = super()._open_device(provider, device_id)
        return self._devices[provider]


def check_case(case, provider="emulator"):
    """Raises if anything disagrees. Returns the names of the features that the case turned out to have."""
    model = case.model.SerializeToString()
    oracle = ep_cuda.InferenceSession(model, "cpu")
    expected = []
    for number, call in enumerate(case.calls):
        expected.append(expected[0] if number == _REPEATED_CALL else oracle.run(call.outputs, call.feeds))
    results, paths = {}, {}
    for inplace, fuse in ((True, True), (True, False), (False, case.fused_twin)):
        with _noting(f"with inplace={inplace}, fuse={fuse}"):
            results[inplace, fuse], paths[inplace, fuse] = _run_calls(case, model, provider, inplace, fuse)
            _compare(case, results[inplace, fuse], expected)
    with _noting(f"between inplace=True and inplace=False, with fuse={case.fused_twin}"):
        assert as_bytes(results[True, case.fused_twin]) == as_bytes(results[False, case.fused_twin])
    with _noting("between fuse=True and fuse=False"):
        _compare(case, results[True, True], results[True, False])
    return _features(case, paths[True, True], paths[True, False])


def check_plan(case, fuse=True):
    """Only verifies the first call's plan, which runs and compiles nothing unless it depends on data."""
    call = case.calls[0]
    with _verifying(case) as verifier:
        session = _open_session(case.model, "emulator", True, fuse, rehearses=False)
        report = session.explain(_feeds(session, call), donate=call.donate, on_device=call.on_device)
        verifier.verify(report._segments)


def _open_session(model, provider, inplace, fuse, *, rehearses):
    """Loading makes its dry run, but compiles nothing ahead: most of those kernels would never run."""

    def dry_run(*arguments):
        if rehearses:
            expected_kernels(*arguments)
        return []

    with warnings.catch_warnings(), mock.patch("ep_cuda.executor.executor.expected_kernels", dry_run):
        warnings.simplefilter("ignore", ep_cuda.FallbackWarning)
        return _Session(model, provider, precision="fp32", inplace=inplace, fuse=fuse)


@contextlib.contextmanager
def _verifying(case):
    with contextlib.ExitStack() as patches:
        if case.as_if_large:
            patches.enter_context(mock.patch.object(control_flow, "_LONGEST_UNROLLING", 1))
            patches.enter_context(mock.patch.object(packing, "_neighbours", lambda blocks: None))
            patches.enter_context(mock.patch.object(schedule, "_MOST_WAITS", 1))
        if case.as_if_in_loop:
            patches.enter_context(mock.patch.object(LoopDetector, "is_in_loop", lambda *_: True))
        if case.as_if_counts_vary:
            patches.enter_context(mock.patch.object(CountHistory, "varies", lambda *_: True))
        if case.unit_strides:
            patches.enter_context(scrambled(case.unit_strides))
        yield patches.enter_context(Verifier().watching())


def _feeds(session, call):
    on_device = {name: _each(session.to_device, call.feeds[name]) for name in call.device_feeds}
    return copy.deepcopy(call.feeds) | on_device


def _run_calls(case, model, provider, inplace, fuse):
    """Results are read after the last call, so that one which a later run overwrites shows."""
    results, paths, kept = [], [], []
    execute = Lease.execute

    def traced(lease, segment, *arguments):
        paths[-1].append(segment)
        return execute(lease, segment, *arguments)

    with _verifying(case) as verifier:
        session = _open_session(model, provider, inplace, fuse, rehearses=inplace and fuse)
        for number, call in enumerate(case.calls):
            feeds, manner = _feeds(session, call), {"donate": call.donate, "on_device": call.on_device}
            paths.append([])
            # explain plans for all outputs, and takes a donated feed to be on the device.
            is_comparable = not call.outputs and set(call.donate) <= set(call.device_feeds)
            is_explained = number == _EXPLAINED_CALL and inplace and fuse and is_comparable
            report = session.explain(feeds, **manner) if is_explained else None
            with _noting(f"in call {number}"), mock.patch.object(Lease, "execute", traced):
                results.append(session.run(call.outputs, feeds, **manner))
                if paths[-1] not in paths[:-1]:
                    verifier.verify(paths[-1], inplace)
            if report:
                explained = [launch["kernel"] for launch in report.to_dict()["launches"]]
                assert explained == _kernels(paths[-1]), "explain describes another program"
            spent = set(call.donate) & set(call.device_feeds)
            kept += [(name, feeds[name], call.feeds[name]) for name in feeds if name not in spent]
    for name, fed, original in kept:
        assert as_bytes(_each(_on_host, fed)) == as_bytes(original), f"the feed {name} has changed"
    results = _each(_on_host, results)
    assert as_bytes(results[_REPEATED_CALL]) == as_bytes(results[0]), "a replay differs from the first run"
    return results, paths


def _each(change, value):
    return [_each(change, item) for item in value] if isinstance(value, list) else change(value)


def _on_host(array):
    return array.numpy() if isinstance(array, ep_cuda.DeviceArray) else array


def _compare(case, results, expected):
    for number, call in enumerate(case.calls):
        for name, got, wanted in zip(
            call.outputs or case.tolerances, results[number], expected[number], strict=True
        ):
            if as_bytes(got) != as_bytes(wanted) or _each(_form, got) != _each(_form, wanted):
                with _noting(f"at output {name} of call {number}"):
                    assert_same(got, wanted, atol=case.tolerances[name])


def _form(array):
    return array.dtype, array.shape


@contextlib.contextmanager
def _noting(circumstance):
    try:
        yield
    except Exception as error:
        error.add_note(circumstance)
        raise


def _features(case, paths, unfused_paths):
    segments = {segment for path in paths for segment in path}
    launches = [launch for segment in segments for launch in segment.launches]
    decisions = [decision for segment in segments for decision in segment.memory.decisions]
    graph = case.model.graph
    feeds = [x for call in case.calls for value in call.feeds.values() for x in _listed(value)]
    found = {
        "an output in place": any(decision.taken for decision in decisions),
        "a refusal to work in place": not all(decision.taken for decision in decisions),
        "a generated kernel": any("Fused_" in launch.kernel.expression for launch in launches),
        "fewer launches with fusion": len(_kernels(paths[0])) < len(_kernels(unfused_paths[0])),
        "moves in a row kernel": any("gathered_rows" in launch.kernel.expression for launch in launches),
        "setup launches": any(segment.setup for segment in segments),
        "several segments": any(len(path) > 1 for path in paths),
        "launches side by side": any(list(s.after) != chain(len(s.launches)) for s in segments),
        "a late symbol": any(task.binds for s in segments for each in s.subgraphs for task in each.tasks),
        "unfused tasks after a late guard": any(
            "what follows" in x.reason for s in segments for x in s.broken
        ),
        "a subgraph": any(a.HasField("g") for node in graph.node for a in node.attribute),
        "values that a loop collects": any(COLLECTED in launch.buffers for launch in launches),
        "a sequence": bool(case.moves & {"make_sequence"}),
        "an empty feed": any(not x.size for x in feeds),
        "changing shapes": _each(_form, [*case.calls[0].feeds.values()])
        != _each(_form, [*case.calls[2].feeds.values()]),
        "several dtypes": len({value.type.tensor_type.elem_type for value in graph.output} - {0}) > 1,
        "an input that is an output": bool({x.name for x in graph.input} & set(case.tolerances)),
        "an output that rounds": any(case.tolerances.values()),
        "a subset of the outputs": any(call.outputs for call in case.calls),
        "a feed on the device": any(call.device_feeds for call in case.calls),
        "a donated buffer overwritten": any(segment.memory.overwritten for segment in segments),
        "an output left on the device": any(segment.left_on_device for segment in segments),
        "a donated KV cache under an If": "grow_cache_in_a_branch" in case.moves
        and bool(case.calls[0].donate),
        "a product of 8-bit levels": any(
            launch.multiply_adds
            and re.search(r"<(\w+<)?(i8|u8|f8|QUANTISED|FLOAT8)", launch.kernel.expression)
            for launch in launches
        ),
        "a KV cache that a loop keeps": case.as_if_in_loop,
        "odd strides on axes of length 1": bool(case.unit_strides),
        "a range of counts": any(segment.follows_counts for segment in segments),
        "one program for two counts": paths[0] == paths[2]
        and any(segment.follows_counts for segment in paths[0][-1:])
        and any(
            not np.array_equal(x, case.calls[2].feeds[n])
            for n, x in case.calls[0].feeds.items()
            if "mask_" in n
        ),
        "one program for many lengths": any(segment.lengths for segment in segments),
    }
    return {feature for feature, is_there in found.items() if is_there}


def _listed(value):
    return value if isinstance(value, list) else [np.asarray(value)]


def _kernels(path):
    return [launch.kernel.expression for segment in path for launch in segment.launches]
