"""What passes may change about attention's output: its dtype, a quantiser, and its order in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ep_cuda.core.dtypes import DType, ValueType
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.attention.output_levels import QUANTISER
from ep_cuda.registry.base.formula import Formula
from ep_cuda.registry.base.op import Op, op_factory
from ep_cuda.registry.base.step import Step


@dataclass(frozen=True)
class AttentionLowering:
    """The `lower` of an entry that runs flash attention, by which passes recognise it."""

    lower_into: Callable[[Step, Tensor], Sequence[Tensor | None]]  # given output 0
    order: tuple[int, ...] | None = None
    takes_quantiser: bool = False  # whether flash_attention alone writes output 0

    def __call__(self, step: Step) -> Sequence[Tensor | None]:
        return self.lower_into(step, step.new_output(order=self.order))


@op_factory
def with_output_dtype(op: Op, dtype: DType) -> Op:
    return replace(op, result=lambda call: [ValueType(dtype), *op.result_types(call)[1:]])


@op_factory
def with_output_quantiser(op: Op, quantiser: Formula) -> Op:
    """Output 0 holds the levels."""
    assert isinstance(op.lower, AttentionLowering)
    own = op.lower.lower_into

    def lower_into(step: Step, y: Tensor) -> Sequence[Tensor | None]:
        return own(replace(step, attributes={**step.attributes, QUANTISER: quantiser}), y)

    lower = AttentionLowering(lower_into, op.lower.order)
    return replace(with_output_dtype(op, quantiser.dtype), lower=lower)


@op_factory
def with_output_order(op: Op, order: tuple[int, ...]) -> Op:
    """Outermost axis first. The last axis must stay last, since the kernels write contiguous rows."""
    assert isinstance(op.lower, AttentionLowering)
    return replace(op, lower=replace(op.lower, order=order))
