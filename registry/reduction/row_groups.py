"""The entry for a fused group of elementwise ops and row reductions. Rows that do not fit run unfused."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar, cast

from ep_cuda.core.dtypes import Array, DType, ValueType
from ep_cuda.core.runtime_sizes import common_factor
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor, dense_strides
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.compose import lower_part
from ep_cuda.registry.base.op import Layout, Op, op_factory
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.elementwise.launches import dense, is_transposed
from ep_cuda.registry.elementwise.pointwise import coalescible_in_order, leading_order
from ep_cuda.registry.reduction.row_launches import Placement, RowPlan, configure
from ep_cuda.registry.shape.views import reshape_op

_Call = TypeVar("_Call", bound=Call)


@dataclass(frozen=True)
class Part:
    """One op of a group. A number among its inputs counts the group's inputs, and then the parts' results."""

    op: Op
    op_type: str
    version: int
    attributes: Mapping[str, Any]
    inputs: tuple[int | Array | None, ...]
    dtype: DType

    def call(self, whole: _Call, values: Sequence[Any], name: str) -> _Call:
        inputs = [
            values[x] if isinstance(x, int) else None if x is None else Tensor.constant(f"axes of {name}", x)
            for x in self.inputs
        ]
        own = {"op_type": self.op_type, "version": self.version, "attributes": self.attributes}
        return replace(whole, **cast(Any, own), inputs=inputs, output_names=(name,))


class _Shaped(NamedTuple):
    dtype: DType
    shape: Shape
    data: None = None


@dataclass(frozen=True)
class RowGroup:
    """The `lower` of a group. Its inputs are the program's operands."""

    plan: RowPlan
    parts: Sequence[Part]
    outputs: Sequence[int]  # numbered as the parts' inputs are

    def __call__(self, step: Step) -> list[Tensor]:
        is_lone_region = not self.plan.axes and len(self.parts) == 1
        return (not is_lone_region and _lower_as_one(step, self.plan)) or self._lower_one_by_one(step)

    @property
    def may_inplace(self) -> tuple[tuple[int, int], ...]:
        program = self.plan.program
        return tuple(
            (operand, output)
            for output, value in enumerate(program.results)
            for operand, dtype in enumerate(program.formula.operands)
            if dtype.itemsize == program.formula.dtypes[value].itemsize
            and not (program.per_row[operand] or program.per_row[value])
        )

    def _lower_one_by_one(self, step: Step) -> list[Tensor]:
        values, names = list(step.inputs), dict(zip(self.outputs, step.output_names, strict=True))
        for part in self.parts:
            name = names.get(len(values), f"{part.op_type} in {step.label}")
            values.append(lower_part(part.op, part.call(step, values, name)))
        step.has_own_inplace = True
        return [values[number] for number in self.outputs]


@op_factory
def group_op(group: RowGroup) -> Op:
    program = group.plan.program

    def shape(call: Call) -> list[Shape]:
        values = list(call.inputs)
        for part in group.parts:
            assert part.op.shape is not None
            values.append(_Shaped(part.dtype, part.op.shape(part.call(call, values, part.op_type))[0]))
        return [values[number].shape for number in group.outputs]

    return Op(
        name="Group",
        since=1,
        dtypes=(),
        result=lambda call: [ValueType(program.formula.dtypes[value]) for value in program.results],
        shape=shape,
        lower=group,
        takes_runtime_sizes=all(part.op.takes_runtime_sizes for part in group.parts),
        reads=Layout.STRIDED,
        may_inplace=group.may_inplace,
    )


@op_factory
def unsqueeze_op(count: int) -> Op:
    """The part that appends axes of size 1."""
    return reshape_op("Unsqueeze", 1, lambda call: [call.shape(0) + (1,) * count])


def placements_of(operands: Sequence[Tensor], copied: Collection[int], width: int) -> tuple[Placement, ...]:
    """As they will be once those that are `copied` are dense."""
    return tuple(
        (x.shape, dense_strides(x.shape), 0)
        if n in copied
        else (x.shape, x.strides, common_factor(x.offset) % width)
        for n, x in enumerate(operands)
    )


def _lower_as_one(step: Step, plan: RowPlan) -> list[Tensor] | None:
    program, shape, operands = plan.program, step.output_shapes[0], step.inputs
    if len(shape) < plan.axes:
        return None  # a scalar, which a reduction may take to have one axis
    order = None if plan.axes else leading_order(shape, operands)
    if order:
        operands = [coalescible_in_order(step, tensor, shape, order) for tensor in operands]
    copied = [n for n, tensor in enumerate(operands) if is_transposed(tensor) and not program.per_row[n]]
    if copied and all(program.per_row[value] for value in program.results):
        return None  # a plain reduction can do without the copy
    if not all(operands[n].buffer.is_weight and n not in copied for n in program.weights):
        return None  # the kernel would read it before it is ready
    config = configure(plan, placements_of(operands, copied, program.width), step.target.multiprocessors)
    if config is None or config.output_sizes != list(map(math.prod, step.output_shapes)):
        return None
    operands = [dense(step, tensor) if n in copied else tensor for n, tensor in enumerate(operands)]
    outputs = [step.new_output(index, order) for index in range(step.output_count)]
    config.launch(step, program, operands, [x.permuted(order) for x in outputs] if order else outputs)
    return outputs
