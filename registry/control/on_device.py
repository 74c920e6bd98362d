"""Control flow that the device follows: an If with equal shapes, and a Loop or Scan whose shapes stay."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ep_cuda.core.dtypes import BOOL
from ep_cuda.core.tensor import Tensor, Value
from ep_cuda.registry.base.conditionals import Handover
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.control.bodies import Bodies, Ending, NeedsHost, Suspension
from ep_cuda.registry.control.carrying import Carried, hand_over, like, tensors
from ep_cuda.registry.control.conditions import ENDLESS, Iteration, record_branches, record_loop
from ep_cuda.registry.control.rows import load_row, store_row
from ep_cuda.registry.control.scan_outputs import stack
from ep_cuda.registry.control.unrolling import (
    Unrolled,
    for_each,
    scan_inputs,
    scanned_axes,
    signature,
    stacked,
)
from ep_cuda.registry.elementwise.launches import copy_into

# So many iterations are unrolled if that takes no wait: they need no tests, and their launches overlap.
MOST_UNROLLED = 16


def if_on_device(step: Step, has_run: bool | None, results: Sequence[Value], bodies: Bodies) -> Ending | None:
    if has_run or _element(condition := step.tensor(0)) is not None:
        return None
    wanted, outputs = sorted(bodies.wanted), dict[int, Tensor]()

    def record_branch(holds: bool) -> list[Handover]:
        found, handovers = bodies.lower("then_branch" if holds else "else_branch", (), True), []
        for n, result in zip(wanted, tensors([found[n] for n in wanted]), strict=True):
            if (other := outputs.get(n)) and other.shape != result.shape:
                raise NeedsHost(f"its branches give the shapes {other.shape} and {result.shape}")
            outputs[n] = like(other or result, step.output_names[n])
            if result.size:
                handovers.append(hand_over(step, outputs[n], result, other))
        return handovers

    record_branches(step, condition, record_branch)
    return [outputs.get(n) for n in range(step.output_count)]


def loop_on_device(
    step: Step, state: tuple[Unrolled, Any] | None, results: Sequence[Value], bodies: Bodies
) -> Ending | None:
    before, count = state[0] if state else None, len(step.inputs[2:])
    first = before.iteration + 1 if before else 0
    if first not in (0, 1, MOST_UNROLLED):  # the first iteration may still change a shape or a layout
        return None
    given = step.inputs[1] if step.has(1) else Tensor.constant("cond", np.array(True))
    condition, *initial = results[: 1 + count] if before else (given, *step.inputs[2:])
    (condition,) = tensors([condition])
    holds, trips = _element(condition), _trips(step)
    if holds is False or (trips is not None and trips <= first):
        return None
    if holds and trips is not None:
        is_counted = bodies.loop.passed_on[0] == 1 or bodies.loop.is_constant[0]
        is_long = (is_counted or first == MOST_UNROLLED) and trips - first > MOST_UNROLLED
        # A counter among the carried values may let the host work the condition out.
        has_counter = any(isinstance(x, Tensor) and x.dtype.kind in "iub" and _is_known(x) for x in initial)
        will_wait = (
            not first and bodies.loop.follows_data[0] and not (is_counted or has_counter) and trips > 1
        )
        if not (is_long or will_wait):
            return None
    earlier = _earlier_rows(step, before, results[1 + count :])
    return _repeat_loop(step, bodies, first, condition, initial, earlier)


def _repeat_loop(
    step: Step,
    bodies: Bodies,
    first: int,
    condition: Tensor,
    initial: Sequence[Value],
    earlier: Sequence[Value],
) -> Ending:
    """`earlier` has the rows that the iterations before `first` gave for each scan output."""
    count, trips = len(initial), _trips(step)
    may_not_run = trips is None or not _is_known(condition)
    carried = Carried(step, initial, [n for n in range(count) if bodies.loop.passed_on[1 + n] == 2 + n])
    scanned = [n - count for n in sorted(bodies.wanted) if n >= count]
    stacks: list[Tensor | None] = [None] * len(step.output_names[count:])
    end, is_counted = ENDLESS if trips is None else trips, False

    def record_body(iteration: Tensor) -> Iteration:
        nonlocal end, is_counted
        number = iteration.broadcast_to((1,) * len(signature(step).input_shapes[0]))
        holds = Tensor.constant("cond", np.ones(condition.shape, BOOL))
        found = bodies.lower("body", (number, holds, *carried.inputs), may_not_run and not first)
        goes_on, *nexts = tensors(found[: 1 + count])
        if goes_on.shape != condition.shape and 1 not in bodies.loop.unread:
            raise NeedsHost(f"an iteration changes a shape from {condition.shape} to {goes_on.shape}")
        if not (first or may_not_run) and carried.changes_layout(nexts):
            raise NeedsHost("the first iteration changes a layout")
        always = _element(goes_on) is True
        is_counted = always and not may_not_run
        rows = tensors([found[1 + count + n] for n in scanned])
        if rows and not is_counted:
            room = bodies.spare_bytes // max(sum(row.nbytes for row in rows), 1)
            end = min(end, max(room, 2 * first, first + 2))
        for n, row in zip(scanned, rows, strict=True):
            stacks[n] = whole = Tensor.allocate(step.output_names[count + n], row.dtype, (end, *row.shape))
            store_row(step, whole, row, iteration)
        return Iteration(end, None if always else carried.detached(goes_on), carried.carry_on(nexts))

    progress = record_loop(
        step,
        record_body,
        first=first,
        count=step.tensor(0) if trips is None else None,
        condition=None if _is_known(condition) else condition,
    )
    _prepend(step, stacks, earlier)
    if is_counted or not scanned:
        return [*carried.outputs, *stacks]
    values = progress.condition.broadcast_to(condition.shape), *carried.outputs, *stacks
    return Suspension(progress.iteration, values, functools.partial(_resume_loop, end))


def _resume_loop(end: int, step: Step, iterations: int, values: Sequence[Value], bodies: Bodies) -> Ending:
    """Once the scan outputs are full, the loop goes on with more room."""
    count = len(step.inputs[2:])
    (condition,), carried, stacks = tensors(values[:1]), values[1 : 1 + count], values[1 + count :]
    if iterations == end != _trips(step):
        return _repeat_loop(step, bodies, iterations, condition, carried, stacks)

    def filled(output: int, whole: Value) -> Value:
        if not isinstance(whole, Tensor):
            return None
        return whole.sliced(0, 0, iterations) if iterations else stacked(step, (), output)

    return [*carried, *(filled(output, whole) for output, whole in enumerate(stacks, 1 + count))]


def scan_on_device(
    step: Step, before: Unrolled | None, results: Sequence[Value], bodies: Bodies
) -> Ending | None:
    first = before.iteration + 1 if before else 0
    if first > 1:
        return None
    (sources, length), count = scanned_axes(step), len(initial := scan_inputs(step)[0])
    if length - first <= MOST_UNROLLED:
        return None
    earlier = _earlier_rows(step, before, results[count:])
    unchanged = [n for n in range(count) if bodies.loop.passed_on[n] == n]
    carried = Carried(step, results[:count] if before else initial, unchanged)
    directions = for_each(step, "scan_input_directions", len(sources))
    collected = len(signature(step).output_types) - count
    axes, backwards = (for_each(step, f"scan_output_{key}", collected) for key in ("axes", "directions"))
    outputs: list[Tensor | None] = [None] * len(step.output_names[count:])
    stacks = list(outputs)

    def record_body(iteration: Tensor) -> Iteration:
        scanned = (_in_scan_order(x, axis, back) for (x, axis), back in zip(sources, directions, strict=True))
        inputs = *carried.inputs, *(load_row(step, rows, iteration) for rows in scanned)
        found = tensors(bodies.lower("body", inputs, False))
        if not first and carried.changes_layout(found):
            raise NeedsHost("the first iteration changes a layout")
        for n in (n - count for n in sorted(bodies.wanted) if n >= count):
            row = found[count + n]
            axis = step.axis(axes[n], len(row.shape) + 1)
            shape = (*row.shape[:axis], length, *row.shape[axis:])
            outputs[n] = whole = Tensor.allocate(step.output_names[count + n], row.dtype, shape)
            stacks[n] = rows = _in_scan_order(whole, axis, backwards[n])
            store_row(step, rows, row, iteration)
        return Iteration(length, None, carried.carry_on(found[:count]))

    record_loop(step, record_body, first=first)
    _prepend(step, stacks, earlier)
    return [*carried.outputs, *outputs]


def _in_scan_order(tensor: Tensor, axis: int, is_backwards: int) -> Tensor:
    rows = tensor.permuted([axis, *(other for other in range(len(tensor.shape)) if other != axis)])
    return rows.sliced(0, rows.shape[0] - 1, rows.shape[0], -1) if is_backwards else rows


def _earlier_rows(step: Step, before: Unrolled | None, latest: Sequence[Value]) -> list[Value]:
    logs = zip(before.logs if before else (), tensors(latest), strict=True)
    return [stack(step, [*log.items, row], 0) for log, row in logs]


def _prepend(step: Step, stacks: Sequence[Tensor | None], earlier: Sequence[Value]) -> None:
    for whole, rows in zip(stacks, earlier, strict=False):
        if whole and isinstance(rows, Tensor):
            if rows.shape[1:] != whole.shape[1:]:
                raise NeedsHost(f"an iteration changes a shape from {rows.shape[1:]} to {whole.shape[1:]}")
            copy_into(step, whole.sliced(0, 0, rows.shape[0]), rows)


def _trips(step: Step) -> int | None:
    """None if only the device knows."""
    trips = _element(step.tensor(0)) if step.has(0) else ENDLESS
    return None if trips is None else min(trips, ENDLESS)


def _is_known(tensor: Tensor) -> bool:
    return tensor.buffer.contents is not None and not tensor.changes


def _element(tensor: Tensor) -> Any:
    """None if only the device knows it."""
    if tensor.size != 1:
        raise NeedsHost("a trip count or a condition has not one element")
    return None if (data := tensor.data) is None else data.item()
