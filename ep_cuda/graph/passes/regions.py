"""Joins elementwise tasks into regions, each of which is one generated kernel.

A task joins a region if all its readers are in it, so a region has one output and computes nothing twice.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import onnx_ir as ir

from ep_cuda.core.dtypes import BOOL, NUMBERS
from ep_cuda.core.sizes import Undecided
from ep_cuda.graph.editor import Editor
from ep_cuda.graph.facts import Task
from ep_cuda.registry.call import RuleError
from ep_cuda.registry.formula import Formula, FormulaBuilder
from ep_cuda.registry.pointwise import region_op

# Each operand holds vectors in registers, and each term is compiled once for each of their elements.
MOST_OPERANDS = 8
MOST_TERMS = 96


class Region(NamedTuple):
    """The output is the formula of the operands, which broadcast to it. Scalar constants are terms."""

    formula: Formula
    operands: tuple[ir.Value, ...]


def region_of(editor: Editor, task: Task | None) -> Region | None:
    """What an elementwise task computes, be it a single op or a region."""
    if not (task and task.op and task.op.formula and editor.is_on_device(task)):
        return None
    try:
        formula = task.op.formula(editor.call(task))
    except (Undecided, RuleError):  # a run that reaches the node will complain
        return None
    if formula is None or not all(dtype in NUMBERS or dtype == BOOL for dtype in formula.dtypes):
        return None
    inputs = [value for value in task.node.inputs if value is not None]
    scalars = {v: array for v in inputs if (array := editor.array(v)) is not None and array.size == 1}
    used = inputs[: len(formula.operands)]
    rank = max((len(editor.shape(value) or ()) for value in used if value not in scalars), default=-1)
    # A scalar with more axes than the operands have would change the output's rank.
    if rank < 0 or any(array.ndim > rank for array in scalars.values()):
        return None
    builder = FormulaBuilder()
    arguments = [
        builder.constant(scalars[value]) if value in scalars else builder.operand(value, editor.dtype(value))
        for value in used
    ]
    return finish(builder, builder.inline(formula, arguments))


def finish(builder: FormulaBuilder, result: int) -> Region:
    """For a builder whose keys are values."""
    return Region(builder.build(result), cast(tuple[ir.Value, ...], tuple(builder.keys)))


def fuse_regions(editor: Editor) -> None:
    regions = {task: region for task in editor if (region := region_of(editor, task))}
    for root in reversed(editor):
        if root in regions and len(members := _grow(editor, root, regions)) > 1:
            region = _joined(editor, members, regions)
            editor.add_fused(
                region_op(region.formula), *region.operands, like=root, outputs=root.node.outputs
            )


def _grow(editor: Editor, root: Task, regions: dict[Task, Region]) -> list[Task]:
    """The members, in order."""
    members, operands, terms = {root}, set(regions[root].operands), len(regions[root].formula.terms)
    while joiners := [
        task
        for value in operands
        if (task := editor.producer(value)) in regions
        and not editor.is_returned(value)
        and members.issuperset(editor.readers(value))
        and len(operands.union(regions[task].operands)) - 1 <= MOST_OPERANDS
        and terms + len(regions[task].formula.terms) <= MOST_TERMS
    ]:
        task = max(joiners, key=editor.position)
        members.add(task)
        operands = operands.union(regions[task].operands).difference(task.node.outputs)
        terms += len(regions[task].formula.terms)
    return sorted(members, key=editor.position)


def _joined(editor: Editor, members: Sequence[Task], regions: dict[Task, Region]) -> Region:
    builder, results = FormulaBuilder(), dict[ir.Value, int]()
    for task in members:
        formula, operands = regions[task]
        arguments = [results[v] if v in results else builder.operand(v, editor.dtype(v)) for v in operands]
        results[task.node.outputs[0]] = builder.inline(formula, arguments)
    return finish(builder, results[members[-1].node.outputs[0]])
