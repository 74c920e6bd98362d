"""A convolution that does the work of the Pad before it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ep_cuda.core.sizes import Shape, Size
from ep_cuda.core.tensor import Value
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.compose import lower
from ep_cuda.registry.base.op import Op, op_factory
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.conv.windows import auto_pad, pads
from ep_cuda.registry.shape.padding import pads_of

C = TypeVar("C", bound=Call)


def as_own_pads(call: Call, amounts: Sequence[tuple[Size, Size]]) -> dict[str, Any]:
    """The attributes with which a convolution or pool adds these itself, if there are any such."""
    ends = [end for pair in amounts for end in pair if isinstance(end, int) and end >= 0]
    if len(ends) < 2 * len(amounts) or any(ends[:4]) or auto_pad(call).startswith("SAME"):
        return {}
    own = pads(call, len(amounts) - 2)
    sums = [pair[side] + ends[2 * axis + side] for side in (0, 1) for axis, pair in enumerate(own, 2)]
    return {"pads": sums, "auto_pad": "NOTSET"}


@op_factory
def with_pad(conv: Op, count: int, pad: Op, version: int) -> Op:
    """The entry for a convolution of `count` inputs, followed by those of the Pad that gives it its first.

    It reads the Pad's input instead, if it can. The Pad's launch is dropped if nothing else needs it.
    """

    def own(call: C) -> C:
        return replace(call, inputs=call.inputs[:count])

    def shape(call: Call) -> Sequence[Shape]:
        assert conv.shape is not None
        return conv.shape(own(call))

    def lower_both(step: Step) -> Sequence[Value]:
        inner, padding = own(step), Call("Pad", version, {}, step.inputs[count:], ())
        if notes := as_own_pads(step, pads_of(padding)):
            inner.inputs = [step.inputs[count], *inner.inputs[1:]]
            inner.attributes = {**step.attributes, **notes}
        return lower(conv, inner)

    host_inputs = *conv.host_inputs, *(count + index for index in pad.host_inputs)
    return replace(conv, shape=shape, lower=lower_both, host_inputs=host_inputs)
