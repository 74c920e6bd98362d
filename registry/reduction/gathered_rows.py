"""The entry for a group that also does the moves before and after it: kernels/reduction/gathered_rows.cu.

Moves that turn out to be views, or that no table describes, run on their own.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ep_cuda.core.dtypes import ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.base.launching import instance
from ep_cuda.registry.base.op import Layout, Op, op_factory
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.elementwise.launches import dense, is_transposed
from ep_cuda.registry.reduction.row_groups import RowGroup, placements_of
from ep_cuda.registry.reduction.row_launches import configure
from ep_cuda.registry.shape.run_tables import Chain, RunTable, Sizes


class Link(NamedTuple):
    """A chain, with the places of its inputs and its shapes among the entry's."""

    chain: Chain
    inputs: slice  # without the first
    shapes: slice

    def given(self, step: Step, first: Tensor) -> tuple[Step, list[Tensor], Sequence[Sizes]]:
        return step, [first, *step.inputs[self.inputs]], step.output_shapes[self.shapes]


@op_factory
def gathering_op(
    group: RowGroup,
    before: Mapping[int, Chain],
    after: tuple[int, Chain] | None,
    kept: Sequence[int],
    shapes: Sequence[Shape],
) -> Op:
    """`before` has a chain for some operands, and `after` one for an output. Its end follows those `kept`.

    The inputs are the operands or their chains' first inputs, and then each chain's others. `shapes` are
    those of the outputs, then of the group's own, and then of each chain's moves.
    """
    program, chains = group.plan.program, [*before.values(), *(after[1:] if after else ())]
    stored = [*kept, *(after[:1] if after else ())]
    links, inputs, first = [], len(program.formula.operands), len(stored) + len(program.results)
    host_inputs: list[int] = []
    for chain in chains:
        end, last = inputs + chain.input_count - 1, first + sum(move.output_count for move in chain.moves)
        links.append(Link(chain, slice(inputs, end), slice(first, last)))
        host_inputs += range(inputs + chain.sources - 1, end)
        inputs, first = end, last
    storing = replace(program, results=tuple(program.results[output] for output in stored))
    lowering = _Lowering(
        group,
        replace(group, plan=replace(group.plan, program=storing, code=storing.code)),
        dict(zip(before, links, strict=False)),
        links[-1] if after else None,
        stored,
    )
    moves = [move for chain in chains for move in chain.moves]
    return Op(
        name="Group",
        since=1,
        dtypes=(),
        result=lambda call: [ValueType(program.formula.dtypes[value]) for value in storing.results],
        shape=lambda call: shapes,
        lower=lambda step: lowering.as_one(step) or lowering.apart(step),
        takes_runtime_sizes=all(part.op.takes_runtime_sizes for part in (*group.parts, *moves)),
        reads=Layout.STRIDED,
        host_inputs=tuple(host_inputs),
    )


@dataclass(frozen=True)
class _Lowering:
    group: RowGroup
    storing: RowGroup  # with a result for each of the entry's outputs
    before: Mapping[int, Link]
    after: Link | None
    stored: Sequence[int]  # for each of those, the group's output that it comes from

    def apart(self, step: Step) -> list[Tensor]:
        program, count = self.group.plan.program, len(self.stored)
        operands = list(step.inputs[: len(program.formula.operands)])
        for number, link in self.before.items():
            operands[number] = link.chain.lower(*link.given(step, operands[number]))
        indices = {output: index for index, output in enumerate(self.stored[: count - bool(self.after)])}
        outputs = range(len(program.results))
        inner = replace(
            step,
            inputs=operands,
            output_names=[step.output_names[indices.get(output, -1)] for output in outputs],
            output_dtypes=tuple(program.formula.dtypes[value] for value in program.results),
            output_shapes=self._own_shapes(step),
        )
        results = self.group(inner)
        for output in () if inner.has_own_inplace else outputs:
            positions = [operand for operand, other in self.group.may_inplace if other == output]
            inner.allow_inplace(results[output], positions, indices.get(output))
        found = [results[output] for output in self.stored]
        if self.after:
            found[-1] = self.after.chain.lower(*self.after.given(step, found[-1]))
        return found

    def as_one(self, step: Step) -> list[Tensor] | None:
        plan, dtypes = self.storing.plan, self.storing.plan.program.formula.operands
        program, operands = plan.program, list(step.inputs[: len(dtypes)])
        if any(tensor.changes for tensor in step.inputs):
            return None
        tables: dict[int, RunTable] = {}
        for number, link in self.before.items():
            if not (table := link.chain.table(*link.given(step, operands[number]))):
                return None
            tables[number] = table
            operands[number] = Tensor.allocate("", dtypes[number], _last_shape(step, link))
        shapes = [self._own_shapes(step)[output] for output in self.stored]
        whole = operands[next(iter(tables))].shape if tables else shapes[-1]
        length, rows, route = math.prod(whole[len(whole) - plan.axes :]), None, None
        if self.after:
            if not (route := self._route(step, self.after, shapes[-1], length)):
                return None
            rows = route.batch * route.entries.size
        every = [*tables.values(), *([route] if route else [])]

        copied = [n for n, x in enumerate(operands) if is_transposed(x) and not program.per_row[n]]
        if copied and not plan.axes:
            return None  # a region follows that operand's order
        if not all(operands[n].buffer.is_weight and n not in copied for n in program.weights):
            return None
        placements = placements_of(operands, copied, program.width)
        in_vectors = all(table.is_in_vectors(program.width) for table in every)
        config = configure(plan, placements, step.target.multiprocessors, rows, in_vectors)
        if config is None or config.output_sizes != list(map(math.prod, shapes)):
            return None
        if any(operands[number].shape != config.shape for number in tables) or whole != config.shape:
            return None

        operands = [dense(step, x) if n in copied else x for n, x in enumerate(operands)]
        outputs = [step.new_output(index) for index in range(len(shapes))]
        arguments = [table.argument(step) for table in tables.values()]
        arguments += [route.argument(step, first=1)] if route else []
        scattered = len(operands) + len(outputs) - 1 if self.after else -1
        parameters = sum(1 << number for number in tables), scattered, outputs[-1].dtype, len(arguments)
        kernel = instance("reduction/gathered_rows.cu", "gathered_rows", *parameters, *config.parameters)
        layout = config.layout([None if n in tables else x for n, x in enumerate(operands)], outputs)
        step.launch(kernel, config.blocks, config.threads, program.formula.members, layout, tuple(arguments))
        for index, output in enumerate(outputs[: len(outputs) - bool(self.after)]):
            positions = [n for n, other in self.storing.may_inplace if other == index and n not in tables]
            step.allow_inplace(output, positions, index)
        return outputs

    def _route(self, step: Step, link: Link, shape: Sizes, length: int) -> RunTable | None:
        """For each row of the last output, the group's own."""
        result = Tensor.allocate("", step.output_dtypes[-1], shape)
        table = link.chain.table(*link.given(step, result), length)
        # The other outputs need every row, and one that works in place must be written only once.
        if table is None or table.run != length or (len(self.stored) > 1 and not table.takes_each_run_once()):
            return None
        return table

    def _own_shapes(self, step: Step) -> tuple[Sizes, ...]:
        return step.output_shapes[len(self.stored) :][: len(self.group.outputs)]


def _last_shape(step: Step, link: Link) -> Sizes:
    move = link.chain.moves[-1]
    return step.output_shapes[link.shapes][move.output - move.output_count]
