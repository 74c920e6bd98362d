"""The work done once at load: types, symbolic shapes, constants, and who computes each node."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import cast

import onnx_ir as ir

from ep_cuda.core.dtypes import STRING, Array, ValueType
from ep_cuda.core.errors import ModelError
from ep_cuda.core.sizes import Expr, Shape, Size, Undecided, product, provable, symbol
from ep_cuda.core.tensor import Tensor, TensorSequence, Value
from ep_cuda.device.kernel import Kernel
from ep_cuda.executor.facts import Fact, Origin, Role, Task, blaming, call_of, fold, is_worth_folding
from ep_cuda.graph.model import Model, Node, Port
from ep_cuda.graph.schedule import readers_first
from ep_cuda.graph.validate import check_input_types
from ep_cuda.providers.interface import DeviceProvider, HostFunction, HostProvider
from ep_cuda.registry.call import Call
from ep_cuda.registry.op import Layout, Op
from ep_cuda.registry.step import Step

# Shape arithmetic has about one element for each axis.
_MOST_SYMBOLIC_ELEMENTS = 64


class Analysis:
    """A model, given which of its inputs are fed."""

    def __init__(
        self,
        model: Model,
        ports: Collection[Port],
        device_provider: DeviceProvider | None,
        host_provider: HostProvider,
        tensors: dict[ir.Value, Tensor],
    ) -> None:
        """`tensors` holds the model's own constants, so that all analyses share their buffers."""
        self.ports = tuple(ports)
        self._device_provider = device_provider
        self._host_provider = host_provider
        self._model, self._model_tensors = model, tensors
        self._folded_tensors: dict[ir.Value, Tensor] = {}

        self.facts = {
            value: Fact(ValueType(array.dtype), Origin.CONSTANTS, array.shape, array)
            for value, array in model.constants.items()
        }
        self.facts |= dict(_input_facts(ports))
        tasks = [task for node in model.nodes for task in self._examine(node)]
        # Values whose elements the host must know while specialising. Fed ones are in the program's key.
        self.wanted_on_host = self._move_to_host(tasks)
        for task in tasks:
            if task.role in (Role.STATIC, Role.FALLBACK) and not (task.op and task.op.fold):
                task.on_host = self._prepare(task.node)
        self.tasks = self._schedule(tasks)

    def constant(self, value: ir.Value) -> Tensor | None:
        """The value, if it is the same for all sizes."""
        fact = self.facts[value]
        if fact.data is None or (fact.data.dtype == object and fact.dtype != STRING):
            return None
        tensors = self._model_tensors if value in self._model.constants else self._folded_tensors
        if value not in tensors:
            tensors[value] = Tensor.constant(value.name or "", fact.data)
        return tensors[value]

    def weights(self) -> Iterator[Tensor]:
        """The constants that kernels read."""
        for task in self.tasks:
            for index, value in enumerate(task.node.inputs):
                is_read = task.role is Role.DEVICE and task.op and index not in task.op.host_inputs
                if is_read and value is not None and (tensor := self.constant(value)):
                    yield tensor

    def anticipated_kernels(self) -> Iterator[Kernel]:
        """Instances for the nodes whose sizes can change between runs."""
        for task in self.tasks:
            if task.role is Role.DEVICE and task.op and task.op.anticipate:
                values = (*task.node.reads, *task.node.outputs)
                if not all(_is_fixed(self.facts[value].shape) for value in values):
                    with suppress(Undecided), blaming(task.node, ModelError):
                        yield from task.op.anticipate(self._call(task.node))

    def _call(self, node: Node) -> Call:
        return call_of(node, [None if value is None else self.facts[value] for value in node.inputs])

    def _types(self, *values: ir.Value) -> Mapping[ir.Value, ValueType]:
        return {value: self.facts[value].type for value in values}

    def _prepare(self, node: Node) -> HostFunction:
        return self._host_provider.prepare(node, self._types(*node.reads, *node.outputs))

    def _examine(self, node: Node) -> list[Task]:
        """Record the facts of the node's outputs. There is no task if they are constants."""
        call = self._call(node)
        check_input_types(node, [fact and fact.type for fact in call.inputs])
        claimed = self._device_provider.claim(node, call) if self._device_provider else 'provider="cpu"'
        if isinstance(claimed, str):
            return self._examine_unclaimed(node, claimed)
        op, task = claimed, Task(node, Role.DEVICE if claimed.lower else Role.STATIC, claimed)
        with blaming(node, ModelError):
            results = op.result_types(call)
        result = results[0]
        origin = self._origin(node, results) if op.lower else Origin.SIZES
        data = None
        with suppress(Undecided), blaming(node, ModelError):
            if op.shape:
                task.shapes = op.shape(call)
            if op.fold and task.shapes and origin < Origin.DATA and self._may_fold(task, result):
                assert result.dtype is not None
                data = fold(op, call, task.shapes[0], result.dtype)
        task.guards = call.guards
        if data is None:
            origin = max(origin, Origin.SIZES)
        for index, value in enumerate(node.outputs):
            self.facts[value] = Fact(
                results[index], origin, task.shapes[index] if task.shapes else None, data
            )
        if data is not None:
            task.role = Role.SYMBOLIC
        if op.measure:
            return self._measure_first(task, op)
        return [] if origin is Origin.CONSTANTS else [task]

    def _measure_first(self, task: Task, op: Op) -> list[Task]:
        """Two tasks, with a wait for the device between them."""
        node = task.node
        sizes, rest = (ir.Value(name=f"{part} of {node.label}") for part in ("sizes", "scratch"))
        self.facts |= {value: Fact(ValueType(None), Origin.DATA) for value in (sizes, rest)}

        def measure(step: Step) -> list[Value]:
            assert op.measure is not None
            first, *others = op.measure(step)
            return [first, TensorSequence(first.dtype, tuple(others))]

        measuring = replace(
            op,
            lower=measure,
            measure=None,
            shape=None,
            fold=None,
            reads=Layout.STRIDED,
            may_inplace=(),
            alias=(),
        )
        task.node = replace(node, captured=(sizes, rest))
        return [Task(replace(node, outputs=(sizes, rest)), Role.DEVICE, measuring), task]

    def _examine_unclaimed(self, node: Node, why: str) -> list[Task]:
        types = self._host_provider.output_types(node, self._types(*node.reads))
        origin = self._origin(node, types)
        self.facts |= {value: Fact(found, origin) for value, found in zip(node.outputs, types, strict=True)}
        if origin > Origin.CONSTANTS:
            return [Task(node, Role.FALLBACK if origin is Origin.DATA else Role.STATIC, None, why)]
        results = self._prepare(node)({value: self.facts[value].data for value in node.reads})
        for value, array in zip(node.outputs, results, strict=True):
            self.facts[value].shape, self.facts[value].data = array.shape, array
        return []

    def _origin(self, node: Node, results: Collection[ValueType]) -> Origin:
        """The schemas count control flow, as well as random ops, as not deterministic."""
        may_vary = node.schema is None or node.schema.non_deterministic  # type: ignore[attr-defined]
        if may_vary or not all(result.is_tensor for result in results):
            return Origin.DATA
        return max((self.facts[value].origin for value in node.reads), default=Origin.CONSTANTS)

    def _may_fold(self, task: Task, result: ValueType) -> bool:
        assert task.shapes and result.dtype is not None
        if not _is_fixed(task.shapes[0]):
            return False
        shape = cast(tuple[int, ...], task.shapes[0])
        inputs = [self.facts[value].data for value in task.node.reads] if task.reads_elements else []
        if any(array is None for array in inputs):
            return False
        arrays = cast(list[Array], inputs)
        if any(array.dtype == object for array in arrays):
            return math.prod(shape) <= _MOST_SYMBOLIC_ELEMENTS
        return is_worth_folding(shape, result.dtype, arrays)

    def _move_to_host(self, tasks: list[Task]) -> set[ir.Value]:
        """Compute on the host what rules will ask for, wherever that spares a wait for the device."""
        computable = {value for value, fact in self.facts.items() if fact.origin < Origin.DATA}
        computable.update(port.value for port in self.ports if self._is_small(port.value))
        for task in tasks:
            node = task.node
            if (
                task.op
                and task.op.fold
                and computable.issuperset(node.reads)
                and self._is_small(node.outputs[0])
            ):
                computable.add(node.outputs[0])
        wanted: set[ir.Value] = set()
        for task in reversed(tasks):
            node = task.node
            if task.role is Role.DEVICE and any(
                value in wanted and value in computable for value in node.outputs
            ):
                task.role = Role.STATIC
            if task.role in (Role.STATIC, Role.SYMBOLIC) and task.reads_elements:
                wanted.update(node.reads)
            elif task.role is Role.DEVICE and task.op:
                wanted.update(task.host_inputs)
        return wanted

    def _is_small(self, value: ir.Value) -> bool:
        shape = self.facts[value].shape
        return shape is not None and _is_fixed(shape) and provable(product(shape) <= _MOST_SYMBOLIC_ELEMENTS)

    def _schedule(self, tasks: list[Task]) -> list[Task]:
        task_of = {task.node: task for task in tasks}

        def viewed_input(node: Node) -> ir.Value | None:
            op = task_of[node].op
            return node.inputs[op.alias[0][0]] if op and op.alias and node.inputs else None

        def could_overwrite(node: Node) -> list[ir.Value]:
            op = task_of[node].op
            declared = op.may_inplace if op and task_of[node].role is Role.DEVICE else ()
            pairs = [(i, o) for i, o in declared if o < len(node.outputs)]
            return [
                value
                for index, value in enumerate(node.inputs)
                if value and any(i == index and self._could_share(value, node.outputs[o]) for i, o in pairs)
            ]

        order = readers_first(
            list(task_of),
            self._model.returned,
            viewed_input=viewed_input,
            reads_elements=lambda node: task_of[node].reads_elements,
            could_overwrite=could_overwrite,
        )
        return [task_of[node] for node in order]

    def _could_share(self, source: ir.Value, output: ir.Value) -> bool:
        a, b = self.facts[source], self.facts[output]
        if (
            a.origin < Origin.DATA
            or a.dtype is None
            or b.dtype is None
            or a.dtype.itemsize != b.dtype.itemsize
        ):
            return False
        return a.shape is None or b.shape is None or _spelled(a.shape) == _spelled(b.shape)


def _spelled(shape: Shape) -> list[str]:
    """Equal for shapes that surely have equally many elements."""
    return sorted(text for size in shape if (text := repr(size)) != "1")


def _is_fixed(shape: Shape | None) -> bool:
    return shape is not None and not any(isinstance(size, Expr) for size in shape)


def _input_facts(ports: Collection[Port]) -> Iterator[tuple[ir.Value, Fact]]:
    """Dimensions with one name share a symbol, and each unnamed one has its own."""
    numbers = itertools.count()
    named: dict[str, Expr] = {}

    def size(declared: int | str | None) -> Size:
        if isinstance(declared, int):
            return declared
        fresh = symbol(next(numbers))
        # Some exporters write "?" or "-1" to mean unnamed.
        return named.setdefault(declared, fresh) if declared and any(map(str.isalpha, declared)) else fresh

    for port in ports:
        is_shaped = port.shape is not None and port.type.is_tensor
        shape = tuple(map(size, port.shape or ())) if is_shaped else None
        yield port.value, Fact(port.type, Origin.DATA, shape)
