"""Control flow that the host follows: which body runs next, and on what. The executor runs the bodies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from ep_cuda.core.dtypes import INT64
from ep_cuda.core.tensor import Tensor, TensorLog, TensorSequence, Value
from ep_cuda.registry.base.call import Call, Signature
from ep_cuda.registry.base.op import Visit
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.control.scan_outputs import collect, settle, stack
from ep_cuda.registry.shape.views import reshape

Outcome = Visit | Sequence[Value]


@dataclass(frozen=True, slots=True)
class Unrolled:
    iteration: int  # the one that is running
    logs: tuple[TensorLog, ...]  # what the earlier ones gave for each collected output


def signature(call: Call, name: str = "body") -> Signature:
    return cast(Signature, call.attributes[name])


def _only_element(step: Step, value: Value, what: str) -> Any:
    data = value.data if isinstance(value, Tensor) else None
    step.require(data is not None and data.size == 1, f"{what} must be a tensor of one element")
    return cast(Any, data).item()


def _next(step: Step, progress: Unrolled | None, results: Sequence[Value], carried: int) -> Unrolled:
    """The results after the first `carried` are collected."""
    if progress is None:
        return Unrolled(0, tuple(TensorLog() for _ in signature(step).output_types[carried:]))
    rows = zip(progress.logs, cast(Sequence[Tensor], results[carried:]), strict=True)
    return Unrolled(progress.iteration + 1, tuple(log.appended(collect(step, row)) for log, row in rows))


def stacked(step: Step, rows: Sequence[Tensor], output: int, axis: int = 0) -> Tensor:
    """One of the body's outputs over all iterations. Without any, a size that it leaves open counts as 0."""
    if rows:
        return stack(step, rows, axis)
    shape = list(signature(step).output_shapes[output])
    shape.insert(step.axis(axis, len(shape) + 1), 0)
    return Tensor.constant(step.label, np.empty(shape, signature(step).output_types[output].dtype))


def advance_if(step: Step, has_run: bool | None, results: Sequence[Value]) -> Outcome:
    if has_run:
        return results
    return Visit("then_branch" if _only_element(step, step.inputs[0], "cond") else "else_branch", (), True)


def advance_loop(step: Step, state: tuple[Unrolled, list[int]] | None, results: Sequence[Value]) -> Outcome:
    count, (before, lengths) = len(step.inputs[2:]), state or (None, [])
    progress = _next(step, before, results, 1 + count)
    condition = step.inputs[1] if step.has(1) else Tensor.constant("cond", np.array(True))
    carried = step.inputs[2:]
    if before is not None:
        # A sequence that does not grow stays in the arena, where its tensors' places are reused.
        pairs = zip(results[1 : 1 + count], lengths, strict=True)
        carried = [settle(step, v) if isinstance(v, TensorSequence) and v.length > n else v for v, n in pairs]
        condition = results[0]
    has_trips_left = not step.has(0) or progress.iteration < _only_element(step, step.inputs[0], "M")
    # The body's condition counts without a cond input too: that is how onnxscript writes `for ... break`.
    if has_trips_left and _only_element(step, condition, "cond"):
        shape = [1] * len(signature(step).input_shapes[0])
        iteration = Tensor.constant("iteration", np.full(shape, progress.iteration, INT64))
        lengths = [value.length if isinstance(value, TensorSequence) else 0 for value in carried]
        return Visit("body", (iteration, condition, *carried), (progress, lengths))
    return [*carried, *(stacked(step, log.items, i) for i, log in enumerate(progress.logs, 1 + count))]


def scan_inputs(call: Call) -> tuple[Sequence[Any], Sequence[Any]]:
    """The states and the scanned inputs. Opset 8 has the sequence lengths before them."""
    inputs, scanned = call.inputs[call.version == 8 :], call.attributes["num_scan_inputs"]
    call.require(0 < scanned <= len(inputs), f"num_scan_inputs is {scanned}, of {len(inputs)} inputs")
    return inputs[:-scanned], inputs[-scanned:]


def for_each(call: Call, name: str, count: int) -> list[int]:
    values = list(call.attributes.get(name) or [0] * count)
    call.require(len(values) == count, f"{name} has {len(values)} entries, but needs {count}")
    return values


def _common_length(step: Step, lengths: Sequence[int], what: str) -> int:
    step.require(len(set(lengths)) == 1, f"{what} must agree, but are {list(lengths)}")
    return lengths[0]


def scanned_axes(step: Step) -> tuple[list[tuple[Tensor, int]], int]:
    """Each scanned input with its axis, and their length."""
    scanned = scan_inputs(step)[1]
    named_axes = zip(scanned, for_each(step, "scan_input_axes", len(scanned)), strict=True)
    sources = [(tensor, step.axis(axis, len(tensor.shape))) for tensor, axis in named_axes]
    return sources, _common_length(step, [x.shape[axis] for x, axis in sources], "the scanned lengths")


def advance_scan(step: Step, before: Unrolled | None, results: Sequence[Value]) -> Outcome:
    count = len(initial := scan_inputs(step)[0])
    progress, states = _next(step, before, results, count), results[:count] if before else initial
    sources, length = scanned_axes(step)
    if (at := progress.iteration) < length:
        directions = zip(sources, for_each(step, "scan_input_directions", len(sources)), strict=True)
        rows = [x.selected(axis, length - 1 - at if backwards else at) for (x, axis), backwards in directions]
        return Visit("body", (*states, *rows), progress)
    axes, backwards = (
        for_each(step, f"scan_output_{key}", len(progress.logs)) for key in ("axes", "directions")
    )
    stacks = [
        stacked(step, log.items[:: -1 if backwards[i] else 1], count + i, axes[i])
        for i, log in enumerate(progress.logs)
    ]
    return [*states, *stacks]


@dataclass(frozen=True, slots=True)
class _BatchProgress:
    example: int
    steps: Unrolled  # its logs run through all examples
    finals: tuple[TensorLog, ...]  # for each state


def advance_batched_scan(step: Step, before: _BatchProgress | None, results: Sequence[Value]) -> Outcome:
    """Opset 8 scans axis 1 for each example of axis 0 in turn."""
    initial, scanned = scan_inputs(step)
    count, has_axes = len(initial), all(len(x.shape) > 1 for x in scanned) and all(x.shape for x in initial)
    step.require(has_axes, "states need a batch axis, and scanned inputs a sequence axis too")
    batch = _common_length(step, [x.shape[0] for x in (*initial, *scanned)], "the batch sizes")
    longest = _common_length(step, [x.shape[1] for x in scanned], "the scanned lengths")
    if before is None:
        step.reserve_parts(batch * max(longest, 1))
    lengths = step.data(0).ravel().tolist() if step.has(0) else [longest] * batch
    fits = len(lengths) == batch and all(0 <= length <= longest for length in lengths)
    step.require(fits, f"sequence_lens must be {batch} lengths up to {longest}")

    steps = _next(step, before.steps if before else None, results, count)
    example, finals = (before.example, before.finals) if before else (0, tuple(TensorLog() for _ in initial))
    while example < batch:
        at, length = steps.iteration, lengths[example]
        states = cast(Sequence[Tensor], results[:count] if at else [x.selected(0, example) for x in initial])
        if at < length:
            directions = zip(scanned, for_each(step, "directions", len(scanned)), strict=True)
            rows = [
                x.selected(0, example).selected(0, length - 1 - at if back else at) for x, back in directions
            ]
            return Visit("body", (*states, *rows), _BatchProgress(example, steps, finals))
        finals = tuple(log.appended(collect(step, x)) for log, x in zip(finals, states, strict=True))
        example, steps = example + 1, replace(steps, iteration=0)

    def padded(output: int, log: TensorLog) -> Tensor:
        shape = log.at(0).shape if log.length else signature(step).output_shapes[output]
        zeros = Tensor.constant(step.label, np.zeros(shape, step.output_dtypes[output]))
        rows = iter(log.items)
        every = [next(rows) if at < length else zeros for length in lengths for at in range(longest)]
        return reshape(step, stacked(step, every, output), (batch, longest, *shape))

    states = [stack(step, log.items, 0) for log in finals] if batch else initial
    return [*states, *(padded(output, log) for output, log in enumerate(steps.logs, count))]


def advance_map(step: Step, before: Unrolled | None, results: Sequence[Value]) -> Outcome:
    progress = _next(step, before, results, 0)
    lengths = [value.length for value in step.inputs if isinstance(value, TensorSequence)]
    if (at := progress.iteration) < _common_length(step, lengths, "the sequences' lengths"):
        inputs = [value.at(at) if isinstance(value, TensorSequence) else value for value in step.inputs]
        return Visit("body", inputs, progress)
    return [TensorSequence(d, (), log) for d, log in zip(step.output_dtypes, progress.logs, strict=False)]
