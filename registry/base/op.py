"""A registry entry: everything that an op promises."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, ParamSpec

from ep_cuda.core.dtypes import Array, DType, ValueType
from ep_cuda.core.sizes import Outline, Shape
from ep_cuda.core.tensor import Tensor, Value
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.formula import Formula
from ep_cuda.registry.base.row_formula import RowFormula
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import NO_TRAITS, Traits

# The newest opset that the entries were read against. An op that ONNX redefines later is not claimed.
NEWEST_OPSET = 29

Fold = Callable[[Call, Shape], Array]
_Arguments = ParamSpec("_Arguments")


class Layout(Enum):
    DENSE = "dense"  # row-major at any offset; the provider copies other inputs first
    STRIDED = "strided"  # any view


def same_type(call: Call) -> ValueType:
    return ValueType(call.dtype(0))


def same_shape(call: Call) -> list[Shape]:
    return [call.shape(0)]


@dataclass(frozen=True, slots=True)
class Visit:
    """Asks the executor to run a subgraph."""

    body: str
    inputs: Sequence[Value]
    state: Any  # immutable, since several branches of a program may go on from it


@dataclass(frozen=True)
class Control:
    """How an op runs its subgraphs."""

    input_types: Callable[[Call], Sequence[ValueType]]  # of each subgraph
    # From the last visit's state and results (None and nothing at first) to the next visit or the outputs.
    advance: Callable[[Step, Any, Sequence[Value]], Visit | Sequence[Value]]
    # Those of a subgraph's inputs in its first visit.
    input_outlines: Callable[[Call], Sequence[Outline | None]] = lambda call: ()
    # (input, output) of a subgraph, where each visit's output is the next one's input.
    carries: Callable[[Call], Iterable[tuple[int, int]]] = lambda call: ()
    known_inputs: tuple[int, ...] = ()  # a subgraph's inputs that are always constants
    host_results: tuple[int, ...] = ()  # its outputs whose elements `advance` reads


@dataclass(frozen=True, kw_only=True)
class Op:
    name: str
    domain: str = ""
    since: int
    until: int = NEWEST_OPSET
    # For each input; the last set also covers any further inputs.
    dtypes: Sequence[frozenset[DType]]
    # For what `dtypes` cannot say, such as the target of a Cast.
    accepts: Callable[[Call], bool] | None = None
    traits: Traits = NO_TRAITS
    # Set by `op_factory`. `replace` drops it, so a derived entry is not mistaken for its original.
    key: tuple[Any, ...] | None = field(default=None, init=False)

    # One type for all outputs, or one for each. Here and below, what the node does not ask for is ignored.
    result: Callable[[Call], ValueType | Sequence[ValueType]] = same_type
    # None if only `lower` can tell, as for a tensor taken out of a sequence.
    shape: Callable[[Call], Sequence[Shape]] | None
    # Where `shape` must wait for a run: what the shapes are likely to be. By default ONNX's inference says.
    outline: Callable[[Call], Sequence[Outline | None]] | None = None
    # Adds the launches and returns the outputs. None if the op looks at no elements: `fold` then always runs.
    lower: Callable[[Step], Sequence[Value]] | None
    # In place of `lower`, for an op with subgraphs.
    control: Control | None = None
    # For shapes that depend on data: launches that run first. The host then reads the first tensor returned,
    # and `lower` finds all of them in `step.measured`. The inputs come as any views.
    measure: Callable[[Step], Sequence[Tensor]] | None = None
    # The one output, given its shape, for inputs that are known on the host. It must agree with the kernel.
    fold: Fold | None = None

    # For an elementwise op: what it computes from its first inputs, those omitted aside. This lets it fuse.
    formula: Callable[[Call], Formula | None] | None = None
    # The same for the first output of an op that reduces along trailing axes, if this node does.
    row_formula: Callable[[Call], RowFormula | None] | None = None
    # Whether `lower` applies whatever Epilogue.of gives it.
    takes_epilogue: Callable[[Call], bool] | None = None
    # By input: the order of axes in memory, outermost first, that a constant is given at load.
    weight_orders: Callable[[Call], Mapping[int, Sequence[int]]] | None = None

    # By output: the (input, axis) that it repeats with more rows. If that input is a donated KV cache,
    # `new_output` gives a longer view of it, and only the new rows need writing.
    appends: Callable[[Call], Mapping[int, tuple[int, int]]] | None = None
    # Whether it may also change that input's own rows. Then the cache may be a buffer that only fills up.
    overwrites: bool = False
    # Whether `lower` takes a RuntimeSize: it launches for the `most`, and passes the size on as an argument.
    takes_runtime_sizes: bool = False

    reads: Layout = Layout.DENSE
    # STRIDED if output 0 may be a slice of a larger tensor.
    writes: Layout = Layout.DENSE
    # Inputs that the rules read on the host. Their values are part of a program's key.
    host_inputs: tuple[int, ...] = ()
    # (input, output): the kernel stays right if the output is laid over the input.
    may_inplace: tuple[tuple[int, int], ...] = ()
    # (input, output): the output is, or may be, a view of the input or hold one.
    alias: tuple[tuple[int, int], ...] = ()

    def result_types(self, call: Call) -> Sequence[ValueType]:
        result = self.result(call)
        return [result] * call.output_count if isinstance(result, ValueType) else result[: call.output_count]


# All that the model cache may call to restore an entry.
FACTORIES: set[Callable[..., Op]] = set()


def op_factory(make: Callable[_Arguments, Op]) -> Callable[_Arguments, Op]:
    """For a function that makes a pass's entry, which must depend on the arguments alone.

    The entry's key is the call. Those of equal keys share a lowering, and the model cache stores just that.
    """

    @functools.wraps(make)
    def keyed(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Op:
        op = replace(make(*arguments, **keywords))
        object.__setattr__(op, "key", (keyed, arguments, keywords))
        return op

    FACTORIES.add(keyed)
    return keyed
