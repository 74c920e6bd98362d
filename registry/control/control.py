"""If, Loop, Scan and SequenceMap: their types and outlines, and their entries."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ep_cuda.core.dtypes import BOOL, INT64, STORABLE, ValueType
from ep_cuda.core.sizes import Outline, Size, common_outline
from ep_cuda.core.tensor import Value
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.op import Control, Layout, Op, Visit
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.control.bodies import Bodies, DeviceControl, Ending, Suspension
from ep_cuda.registry.control.on_device import if_on_device, loop_on_device, scan_on_device
from ep_cuda.registry.control.scan_outputs import release
from ep_cuda.registry.control.unrolling import (
    Outcome,
    advance_batched_scan,
    advance_if,
    advance_loop,
    advance_map,
    advance_scan,
    for_each,
    scan_inputs,
    signature,
)


def _body_types(call: Call, initial: Sequence[Any], first: int = 0) -> Sequence[ValueType]:
    """The body's outputs from `first` on: one for each initial value, and then the scan outputs."""
    types, carried = signature(call).output_types, first + len(initial)
    call.require(len(types) >= carried, f"its body gives {len(types)} outputs, but needs at least {carried}")
    is_tensors = all(not (found.sequence or found.optional) for found in types[carried:])
    call.require(is_tensors, "its body must give tensors for the outputs that are collected")
    for fact, found in zip(initial, types[first:], strict=False):
        complaint = f"a value starts as a {fact.type}, but its body makes it a {found}"
        call.require((fact.dtype, fact.type.sequence) == (found.dtype, found.sequence), complaint)
    return types[first:]


def _if_types(call: Call) -> list[ValueType]:
    then, otherwise = (signature(call, name).output_types for name in ("then_branch", "else_branch"))
    agree = [(t.dtype, t.sequence) for t in then] == [(t.dtype, t.sequence) for t in otherwise]
    call.require(agree, f"its branches give {list(map(str, then))} and {list(map(str, otherwise))}")
    return [a if a.optional else b for a, b in zip(then, otherwise, strict=True)]


def _element_types(facts: Sequence[Any]) -> list[ValueType]:
    return [ValueType(fact.dtype) for fact in facts]


def _scan_types(call: Call) -> Sequence[ValueType]:
    return _body_types(call, scan_inputs(call)[0])


def _loop_types(call: Call) -> Sequence[ValueType]:
    return _body_types(call, call.inputs[2:], first=1)  # after the condition


def _map_types(call: Call) -> Sequence[ValueType]:
    return [replace(found, sequence=True) for found in _body_types(call, ())]


def _if_outlines(call: Call) -> Sequence[Outline | None]:
    then, otherwise = (signature(call, name).output_outlines for name in ("then_branch", "else_branch"))
    if (condition := call.inputs[0].data) is not None and condition.dtype == BOOL:
        return then if condition.all() else otherwise
    return list(map(common_outline, then, otherwise))


def _loop_input_outlines(call: Call) -> list[Outline | None]:
    return [None, None, *map(call.outline, range(2, len(call.inputs)))]


def _stacked_outline(call: Call, row: Outline | None, length: Size | None, axis: int = 0) -> Outline | None:
    at = call.axis(axis, len(row) + 1) if row is not None else 0
    return None if row is None else (*row[:at], length, *row[at:])


def _loop_outlines(call: Call) -> list[Outline | None]:
    initial, results = _loop_input_outlines(call)[2:], signature(call).output_outlines[1:]
    stacks = [_stacked_outline(call, row, None) for row in results[len(initial) :]]
    # An empty sequence has no outline.
    return [*(common_outline(a or b, b) for a, b in zip(initial, results, strict=False)), *stacks]


def _scanned_outlines(call: Call) -> list[tuple[Outline | None, Size | None]]:
    """For each scanned input, that of a row and the number of rows."""
    scanned, found = scan_inputs(call)[1], list[tuple[Outline | None, Size | None]]()
    for fact, axis in zip(scanned, for_each(call, "scan_input_axes", len(scanned)), strict=True):
        whole = fact.likely_shape
        is_valid = whole is not None and -len(whole) <= axis < len(whole)
        found.append((whole[:axis] + whole[axis:][1:], whole[axis]) if is_valid else (None, None))
    return found


def _scan_input_outlines(call: Call) -> list[Outline | None]:
    return [*(fact.likely_shape for fact in scan_inputs(call)[0]), *(x for x, _ in _scanned_outlines(call))]


def _scan_outlines(call: Call) -> list[Outline | None]:
    initial, results = [fact.likely_shape for fact in scan_inputs(call)[0]], signature(call).output_outlines
    rows, (_, length) = results[len(initial) :], _scanned_outlines(call)[0]
    stacks = zip(rows, for_each(call, "scan_output_axes", len(rows)), strict=True)
    return [
        *map(common_outline, initial, results),
        *(_stacked_outline(call, x, length, n) for x, n in stacks),
    ]


def _batched_scan_input_outlines(call: Call) -> list[Outline | None]:
    groups = enumerate(scan_inputs(call), 1)
    return [fact.likely_shape and fact.likely_shape[axes:] for axes, facts in groups for fact in facts]


def _scan_carries(call: Call) -> list[tuple[int, int]]:
    return [(index, index) for index in range(len(scan_inputs(call)[0]))]


def _control(name: str, since: int, control: Control, result: Callable[[Call], Any], **fields: Any) -> Op:
    """When the op finishes, later loops get the room that its scan outputs took."""

    def advance(step: Step, state: tuple[int, Any] | None, results: Sequence[Value]) -> Outcome:
        start, inner = state or (step.recording.collected_bytes, None)
        outcome = control.advance(step, inner, results)
        if isinstance(outcome, Visit):
            return replace(outcome, state=(start, outcome.state))
        return release(step, outcome, start)

    def on_device(
        step: Step, state: tuple[int, Any] | None, results: Sequence[Value], bodies: Bodies
    ) -> Ending | None:
        assert isinstance(control, DeviceControl)
        start, inner = state or (step.recording.collected_bytes, None)
        ending = control.on_device(step, inner, results, bodies)
        if isinstance(ending, Suspension):
            return replace(ending, values=release(step, ending.values, start))
        return None if ending is None else release(step, ending, start)

    more: dict[str, Any] = {"on_device": on_device} if isinstance(control, DeviceControl) else {}
    fields |= {"control": replace(control, advance=advance, **more), "reads": Layout.STRIDED}
    return Op(name=name, since=since, result=result, shape=None, lower=None, **fields)


_COUNT, _CONDITION = frozenset({INT64}), frozenset({BOOL})
_IF = DeviceControl(lambda call: [], advance_if, on_device=if_on_device)
_LOOP = DeviceControl(
    lambda call: [ValueType(INT64), ValueType(BOOL), *(fact.type for fact in call.inputs[2:])],
    advance_loop,
    _loop_input_outlines,
    lambda call: [(index, index - 1) for index in range(2, len(call.inputs))],
    known_inputs=(0, 1),
    host_results=(0,),
    on_device=loop_on_device,
)
_SCAN_8 = Control(
    lambda call: _element_types(call.inputs[1:]),
    advance_batched_scan,
    _batched_scan_input_outlines,
    _scan_carries,
)
_SCAN = DeviceControl(
    lambda call: _element_types(call.inputs),
    advance_scan,
    _scan_input_outlines,
    _scan_carries,
    on_device=scan_on_device,
)
_MAP = Control(
    lambda call: _element_types(call.inputs), advance_map, lambda call: [x.likely_shape for x in call.inputs]
)

OPS = [
    _control("If", 1, _IF, _if_types, outline=_if_outlines, dtypes=(_CONDITION,), host_inputs=(0,)),
    _control(
        "Loop",
        1,
        _LOOP,
        _loop_types,
        outline=_loop_outlines,
        dtypes=(_COUNT, _CONDITION, STORABLE),
        host_inputs=(0, 1),
    ),
    _control("Scan", 8, _SCAN_8, _scan_types, until=8, dtypes=(_COUNT, STORABLE), host_inputs=(0,)),
    _control("Scan", 9, _SCAN, _scan_types, outline=_scan_outlines, dtypes=(STORABLE,)),
    _control(
        "SequenceMap",
        17,
        _MAP,
        _map_types,
        outline=lambda call: signature(call).output_outlines,
        dtypes=(STORABLE,),
    ),
]
