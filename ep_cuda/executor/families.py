"""Finds the tasks that do the same to different values, as those of a network's repeated layers do."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ep_cuda.core.sizes import Expr
from ep_cuda.graph.facts import Fact, Role, Task

# Comparing weights would cost more than it finds.
_MOST_COMPARED_ELEMENTS = 4096


class Member(NamedTuple):
    """A task that differs from the others of its family only in its operands."""

    family: Hashable
    operands: tuple[ir.Value, ...]
    settled: tuple[ir.Value, ...]  # the other inputs, whose elements are the same throughout the family


def find_families(tasks: Iterable[Task], facts: Mapping[ir.Value, Fact]) -> dict[Task, Member]:
    numbering = _Numbering()
    found: dict[int, list[tuple[Task, list[ir.Value], list[ir.Value]]]] = defaultdict(list)
    for task in tasks:
        node, op = task.node, task.op
        if not (task.role is Role.DEVICE and op and op.lower) or node.captured or task.placement:
            continue
        if not all(facts[value].type.is_tensor for value in (*node.reads, *node.outputs)):
            continue
        operands: list[ir.Value] = []
        settled: list[ir.Value] = []
        inputs = []
        for index, value in enumerate(node.inputs):
            if value is not None:
                data = facts[value].data
                is_settled = data is not None and (data.dtype == object or index in op.host_inputs)
                (settled if is_settled else operands).append(value)
                inputs.append((index, facts[value].dtype, data if is_settled else None))
        outputs = [(facts[value].dtype, bool(value.name)) for value in node.outputs]
        traits = (
            op,
            node.op_type,
            node.version,
            node.attributes,
            len(node.inputs),
            inputs,
            outputs,
            task.shapes,
        )
        found[numbering.of(traits)].append((task, operands, settled))
    return {
        task: Member(members[0][0], tuple(operands), tuple(settled))
        for members in found.values()
        if len(members) > 1
        for task, operands, settled in members
    }


class _Numbering:
    """Gives the same number to things that behave the same, and when in doubt another.

    A pass builds a new entry for each task that it fuses, so functions are compared by their code and by
    what they have captured. `==` will not do for numbers either: it confuses 0.0 with -0.0.
    """

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}
        self._seen: dict[int, tuple[int, Any]] = {}  # by id, which holding the thing keeps unique

    def of(self, thing: Any) -> int:
        if id(thing) not in self._seen:
            self._seen[id(thing)] = -id(thing), thing  # for parts that refer back to it
            traits = type(thing), self._traits(thing)
            self._seen[id(thing)] = self._numbers.setdefault(traits, len(self._numbers)), thing
        return self._seen[id(thing)][0]

    def _traits(self, thing: Any) -> Hashable:
        if isinstance(thing, (int, str, bytes, frozenset, np.dtype)):
            return thing
        if isinstance(thing, (float, Expr)):
            return repr(thing)
        if isinstance(thing, (np.ndarray, np.generic)) and thing.size <= _MOST_COMPARED_ELEMENTS:
            return (
                thing.dtype,
                thing.shape,
                self.of(thing.tolist()) if thing.dtype == object else thing.tobytes(),
            )
        parts = _parts(thing)
        return id(thing) if parts is None else tuple(map(self.of, parts))


def _parts(thing: Any) -> Iterable[Any] | None:
    if isinstance(thing, (tuple, list)):
        return thing
    if isinstance(thing, dict):
        return *thing, *thing.values()
    if isinstance(thing, FunctionType):
        captured = (None if cell == CellType() else cell.cell_contents for cell in thing.__closure__ or ())
        return thing.__code__, thing.__defaults__, thing.__kwdefaults__, *captured
    if isinstance(thing, MethodType):
        return thing.__func__, thing.__self__
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if hasattr(type(thing), "__dataclass_params__") and thing.__dataclass_params__.frozen:
        return [getattr(thing, field.name) for field in dataclasses.fields(thing)]
    return None
