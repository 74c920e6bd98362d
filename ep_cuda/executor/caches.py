"""Finds the inputs that a model returns with new rows appended, as a decoder does with its cache."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import onnx_ir as ir

from ep_cuda.core.sizes import Expr, Size, Undecided
from ep_cuda.graph.facts import Fact, Role, Task, call_on, with_nested
from ep_cuda.graph.model import Port
from ep_cuda.registry.call import RuleError
from ep_cuda.registry.target import NO_DEVICE

_SYMBOL = re.compile(r"\bs\d+\b")


class Append(NamedTuple):
    port: int
    axis: int
    rows: Size  # how many a run adds
    output: ir.Value
    extended: tuple[ir.Value, ...]  # the results of the ops that append, in whichever branch runs


class Caches(NamedTuple):
    appends: list[Append]
    sources: dict[str, tuple[int, int]]  # the port and axis of each symbol that the new rows depend on
    # By port: the open axes that may keep step with the caches' length, as that of a padding mask does.
    followers: dict[int, tuple[int, ...]]


def find_caches(
    ports: Sequence[Port], tasks: Sequence[Task], returned: Sequence[ir.Value], facts: Mapping[ir.Value, Fact]
) -> Caches:
    producers: dict[ir.Value, list[Task]] = {}
    for task in with_nested(tasks):
        for value in task.node.outputs:
            producers.setdefault(value, []).append(task)
    numbers = {port.value: number for number, port in enumerate(ports)}
    appends: dict[int, Append] = {}
    for output in dict.fromkeys(returned):
        found = [
            Append(numbers[past], axis, rows, output, (present,))
            for present, past, axis, rows in _appending(output, producers, facts)
            if past in numbers
        ]
        if found:
            alike = (other.extended[0] for other in found if repr(other[:3]) == repr(found[0][:3]))
            appends.setdefault(found[0].port, found[0]._replace(extended=tuple(alike)))

    shapes = [facts[port.value].shape or () for port in ports]
    places = {
        repr(size): (port, axis) for port, shape in enumerate(shapes) for axis, size in enumerate(shape)
    }
    lengths = {repr(shapes[append.port][append.axis]) for append in appends.values()}
    usable = [append for append in appends.values() if lengths.isdisjoint(_symbols(append.rows))]
    sources = {symbol: places[symbol] for append in usable for symbol in _symbols(append.rows)}
    steady = {repr(size) for append in usable for size in shapes[append.port]}.union(sources) - lengths
    followers = {
        port: tuple(
            axis for axis, size in enumerate(shape) if isinstance(size, Expr) and size.text not in steady
        )
        for port, shape in enumerate(shapes)
    }
    return Caches(usable, sources, followers)


def _symbols(size: Size) -> list[str]:
    return _SYMBOL.findall(repr(size))


def _appending(
    output: ir.Value, producers: Mapping[ir.Value, list[Task]], facts: Mapping[ir.Value, Fact]
) -> Iterator[tuple[ir.Value, ir.Value, int, Size]]:
    """(present, past, axis, rows) for each way in which the output may come about."""
    suspects, seen = [output], set()
    while suspects:
        if (value := suspects.pop()) in seen:
            continue
        seen.add(value)
        for task in producers.get(value, ()):
            node, index = task.node, task.node.outputs.index(value)
            if task.role is not Role.DEVICE or not task.op:
                continue
            if (node.domain, node.op_type) == ("", "If"):
                suspects += [body.outputs[index] for body in node.bodies.values()]
            elif (node.domain, node.op_type) == ("", "Identity"):
                suspects += node.reads
            elif task.op.appends and task.shapes:
                with suppress(Undecided, RuleError, KeyError):
                    position, axis = task.op.appends(call_on(facts, node, NO_DEVICE))[index]
                    past = node.inputs[position]
                    if past and (shape := facts[past].shape) and isinstance(shape[axis], Expr):
                        yield value, past, axis, task.shapes[index][axis] - shape[axis]
