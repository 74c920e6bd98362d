"""The dataflow of floats through a model, its subgraphs included, and what their readers need of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import onnx_ir as ir

from ep_cuda.core.dtypes import FLOATS, INTEGERS
from ep_cuda.graph.ir.facts import Fact, Origin, Task
from ep_cuda.registry.base.traits import NO_TRAITS, Traits

Facts = Mapping[ir.Value, Fact]
_CASTS = "Cast", "CastLike"
_NORMS = "LayerNormalization", "RMSNormalization"


class Need(IntEnum):
    """How much of a value must survive."""

    NOTHING = 0
    # Its tiny and huge elements matter, from the last GEMM or reduction on.
    RANGE = 1
    # Every digit matters, unless GEMMs in series have made it an estimate anyway.
    DIGITS = 2


class FloatUse(NamedTuple):
    """The floats that a task reads and writes. Without a task, a value enters or leaves a subgraph."""

    task: Task | None
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    is_carried: bool = False  # to the next iteration

    @property
    def op_type(self) -> str:
        """Empty unless it is a standard op."""
        return self.task.node.op_type if self.task and not self.task.node.domain else ""

    @property
    def traits(self) -> Traits:
        return self.task.node.traits if self.task else NO_TRAITS

    @property
    def is_gemm(self) -> bool:
        """Convolutions and attention count."""
        return self.traits.multiplies and len(self.inputs) > 1


def float_uses(tasks: Iterable[Task], facts: Facts) -> Iterator[FloatUse]:
    """In order, but for those that are carried."""

    def floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
        return [value for value in values if value is not None and facts[value].dtype in FLOATS]

    def edges(
        sources: Sequence[ir.Value | None], ends: Sequence[ir.Value], carried: bool
    ) -> Iterator[FloatUse]:
        pairs = zip(sources, ends, strict=False)
        return (FloatUse(None, floats([source]), floats([end]), carried) for source, end in pairs)

    for task in tasks:
        node = task.node
        if not task.bodies:
            read = node.inputs[:1] if node.op_type == "CastLike" else node.reads
            yield FloatUse(task, floats(read) if task.reads_elements else [], floats(node.outputs))
        for name, body_tasks in task.bodies.items():
            body, conditions = node.bodies[name], int(node.op_type == "Loop")
            results = body.outputs[conditions:]
            yield from edges(node.inputs[::-1], body.inputs[::-1], False)
            yield from float_uses(body_tasks, facts)
            if node.op_type in ("Loop", "Scan"):
                states = body.inputs[2 * conditions : -node.attributes.get("num_scan_inputs", 0) or None]
                yield from edges(results, states, True)
                yield from edges(states, node.outputs, False)  # there may be no iteration
            yield from edges(results, node.outputs, False)


def iterate_to_fixpoint(uses: Sequence[FloatUse], visit: Callable[[FloatUse], bool]) -> None:
    """Visit each use, and all of them again while a visit changes something that a loop may carry."""
    has_loops = any(use.is_carried for use in uses)
    while sum(map(visit, uses)) and has_loops:
        pass


def before_gemms(uses: Sequence[FloatUse]) -> set[ir.Value]:
    return _spread([f._replace(inputs=f.outputs, outputs=f.inputs) for f in reversed(uses)])


def before_quantised_norms(uses: Sequence[FloatUse]) -> set[ir.Value]:
    """What reaches a normalisation that a QuantizeLinear then makes the operand of a GEMM.

    That is stored, and so is worth halving. What lies between there and the QuantizeLinear is not.
    """
    operands = before_gemms(uses)
    dequantising = (u for u in uses if u.op_type == "DequantizeLinear" and not operands.isdisjoint(u.outputs))
    levels = {use.task.node.inputs[0] for use in dequantising if use.task}
    quantised, stored = set[ir.Value](), set[ir.Value]()
    for use in reversed(uses if levels else ()):
        if not stored.isdisjoint(use.outputs):
            stored.update(use.inputs)
        elif use.op_type == "QuantizeLinear" and use.task and use.task.node.outputs[0] in levels:
            quantised.update(use.inputs)
        elif not quantised.isdisjoint(use.outputs):
            if use.traits.averages or use.op_type in _NORMS:
                stored.update(use.inputs, use.outputs)  # or the Cast would join the op before it
            else:
                quantised.update(use.inputs)
    return stored


def _spread(uses: Sequence[FloatUse]) -> set[ir.Value]:
    """The outputs of GEMMs, and all that is computed from them."""
    found: set[ir.Value] = set()

    def visit(use: FloatUse) -> bool:
        count = len(found)
        if use.traits.multiplies or not found.isdisjoint(use.inputs):
            found.update(use.outputs)
        return len(found) > count

    iterate_to_fixpoint(uses, visit)
    return found


def running_sums(uses: Sequence[FloatUse], facts: Facts) -> set[ir.Value]:
    """The results of a chain of Adds of activations, such as the residual stream of a pre-norm transformer.

    Each would be rounded anew, so the errors of all layers would add up in it.
    """
    sums, found = set[ir.Value](), set[ir.Value]()
    for use in uses:
        if use.op_type == "Add" and sum(facts[value].origin is Origin.DATA for value in use.inputs) == 2:
            if earlier := sums.intersection(use.inputs):
                found.update(earlier, use.outputs)
            sums.update(use.outputs)
    return found


def sharing_elements(uses: Sequence[FloatUse], values: Iterable[ir.Value]) -> dict[ir.Value, ir.Value]:
    """These values and all that they were moved from or to, each with the one that it stands for."""
    found = {value: value for value in values}

    def spread(sources: Sequence[ir.Value], ends: Sequence[ir.Value]) -> bool:
        new = {
            end: found[source] for source in sources if source in found for end in ends if end not in found
        }
        found.update(new)
        return bool(new)

    moves = [use for use in uses if found and (not use.task or use.traits.moves or use.op_type in _CASTS)]
    for use in reversed(moves):
        if use.task and len(use.inputs) == 1:
            spread(use.outputs, use.inputs)
    iterate_to_fixpoint(moves, lambda use: spread(use.inputs, use.outputs))
    return found


def needs_of(uses: Sequence[FloatUse], facts: Facts) -> dict[ir.Value, Need]:
    """The values that must be computed in float32 for the sake of their readers."""
    estimates, needs = _spread(uses), dict[ir.Value, Need]()
    limits = {
        value: Need.RANGE
        for use in uses
        if use.is_gemm and not estimates.isdisjoint(use.inputs)
        for value in use.outputs
    }

    def visit(use: FloatUse) -> bool:
        need = max((needs.get(value, Need.NOTHING) for value in use.outputs), default=Need.NOTHING)
        if need is Need.RANGE and (use.is_gemm or use.traits.averages or use.traits.sums):
            need = Need.NOTHING
        is_changed = False
        for value, wanted in (*((value, need) for value in use.inputs), *_own_needs(use, facts)):
            if value and (allowed := min(wanted, limits.get(value, wanted))) > needs.get(value, 0):
                needs[value], is_changed = allowed, True
        return is_changed

    iterate_to_fixpoint(uses[::-1], visit)
    return needs


def _own_needs(use: FloatUse, facts: Facts) -> Iterator[tuple[ir.Value | None, Need]]:
    if use.is_carried:  # it may be a long sum
        yield from ((value, Need.RANGE) for value in use.inputs)
    if use.task is None or not use.inputs:
        return
    inputs, op_type = use.task.node.inputs, use.op_type
    for need, positions in (Need.RANGE, use.traits.needs_range), (Need.DIGITS, use.traits.needs_digits):
        yield from ((value, need) for position, value in enumerate(inputs) if position in positions)
    yield from ((value, Need.DIGITS) for value in use.task.host_inputs)
    if op_type in _CASTS and facts[use.task.node.outputs[0]].dtype in INTEGERS:
        yield inputs[0], Need.DIGITS
    elif op_type == "Pow" and (exponent := exponent_of(use, facts)) is not None and exponent < 1:
        yield inputs[0], Need.RANGE


def exponent_of(use: FloatUse, facts: Facts) -> float | None:
    """That of a Pow, if it is one constant."""
    value = use.task.node.inputs[1] if use.task else None
    data = None if value is None else facts[value].data
    return None if data is None or data.dtype == object or data.size != 1 else float(data.item())
