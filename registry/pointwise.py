"""Builds the entry of an op that computes each element from the same position of its broadcast inputs."""

from collections.abc import Callable

import numpy as np

from ep_cuda.core.dtypes import Array, DType, ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.registry.call import Call
from ep_cuda.registry.mapping import Functor, coalescible, flat_kernel, map_into
from ep_cuda.registry.op import NEWEST_OPSET, Layout, Op, same_type
from ep_cuda.registry.step import Step

Fold = Callable[[Call, Shape], Array]
# The functor for a node, and how many of the node's inputs it takes.
Choice = Callable[[Call], tuple[Functor, int]]


def elementwise(
    name: str,
    since: int,
    *dtypes: frozenset[DType],
    until: int = NEWEST_OPSET,
    functor: str = "",
    members: tuple[str, ...] = (),
    choose: Choice | None = None,
    fold: Fold | None = None,
    result: Callable[[Call], ValueType] = same_type,
    shape: Callable[[Call], list[Shape]] | None = None,
) -> Op:
    """An op with one input for each of `dtypes`.

    Unless `choose` is given, its functor is `functor` or bears the op's name, and the attributes named
    in `members` are its float members.
    """

    def plain(call: Call) -> tuple[Functor, int]:
        values = tuple(np.float32(call.attributes[member]) for member in members)
        return Functor(functor or name, values), len(dtypes)

    functor_for = choose or plain

    def lower(step: Step) -> list[Tensor]:
        chosen, arity = functor_for(step)
        out = step.new_output()
        map_into(step, chosen, out, operands(step, arity))
        return [out]

    def anticipate(call: Call) -> list[Kernel]:
        chosen, arity = functor_for(call)
        return [flat_kernel(chosen, result(call).dtype or call.dtype(0), *map(call.dtype, range(arity)))]

    return Op(
        name=name,
        since=since,
        until=until,
        dtypes=dtypes,
        result=result,
        shape=shape or broadcast_shape,
        lower=lower,
        fold=fold,
        anticipate=anticipate,
        reads=Layout.STRIDED,
        may_inplace=over_any_of(len(dtypes)),
    )


def broadcast_shape(call: Call) -> list[Shape]:
    return [call.broadcast(*map(call.shape, range(len(call.inputs))))]


def operands(step: Step, count: int) -> list[Tensor]:
    return [coalescible(step, step.tensor(index)) for index in range(count)]


def over_any_of(inputs: int) -> tuple[tuple[int, int], ...]:
    return tuple((index, 0) for index in range(inputs))


def on_numbers(function: Callable[..., Array]) -> Fold:
    """A fold through a NumPy function."""
    return lambda call, shape: function(*map(call.data, range(len(call.inputs))))


def on_sizes(function: Callable[..., Array]) -> Fold:
    """A fold through a NumPy function that works on symbolic sizes too."""
    return lambda call, shape: function(*map(call.symbolic_data, range(len(call.inputs))))
