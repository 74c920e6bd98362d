"""Shape inference: visits each node once, for types, symbolic shapes and constants, and makes it a task."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np
import onnx
import onnx_ir as ir

from ep_cuda.core.dtypes import INT64, STORABLE, Array, DType, ValueType
from ep_cuda.core.errors import ModelError
from ep_cuda.core.sizes import Expr, Outline, Shape, Size, Undecided, are_same, is_late_symbol, symbol
from ep_cuda.core.tensor import TensorSequence, Value
from ep_cuda.executor.analysis.chosen_constants import chosen_shapes
from ep_cuda.executor.analysis.constant_folding import ConstantFolder
from ep_cuda.executor.analysis.declared_shapes import input_facts
from ep_cuda.executor.analysis.on_host import OnHost
from ep_cuda.executor.analysis.outlines import Outlines
from ep_cuda.executor.analysis.size_values import SizeValues
from ep_cuda.graph.analysis.definitions import declaration_of, defining_model
from ep_cuda.graph.analysis.functions import Expansion, expand, inline
from ep_cuda.graph.ir.editor import as_standard
from ep_cuda.graph.ir.facts import Fact, Origin, Role, Task, blaming, call_on, check_host_inputs, check_shapes
from ep_cuda.graph.ir.model import Model, Node, Port, declared_type
from ep_cuda.graph.load.validate import check_input_types
from ep_cuda.providers.interface import DeviceProvider, HostProvider
from ep_cuda.registry.base.call import Call, Signature
from ep_cuda.registry.base.op import Control, Layout, Op, op_factory
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.target import NO_DEVICE

# Each inference of a graph may fix sizes that let the next one fix more.
_MOST_REFINEMENTS = 3


class ShapeInference:
    def __init__(
        self,
        model: Model,
        ports: Collection[Port],
        device_provider: DeviceProvider | None,
        host_provider: HostProvider,
    ) -> None:
        self._device_provider, self._host_provider = device_provider, host_provider
        self.target = device_provider.target if device_provider else NO_DEVICE
        self._opset = model.opsets.get("", 0)
        weight_bytes = sum({id(array): array.nbytes for array in model.constants.values()}.values())
        self.folder = ConstantFolder(host_provider.memory_limit, weight_bytes)
        self._depth = 0  # of subgraphs
        self.facts: dict[ir.Value, Fact] = {}
        self._add_constants(model.constants)
        self._symbols = map(symbol, itertools.count())
        named: dict[str, Expr] = {}
        self.facts |= dict(input_facts(ports, self._symbols, named))
        self.symbol_names = {size.text: name for name, size in named.items()}  # for people
        for port in ports:
            self._name_symbols(port.name, self.facts[port.value].shape or ())
        self._outlines = Outlines(self.facts, named, host_provider)
        self._values = SizeValues(
            self.facts,
            self.folder,
            functools.partial(_prepare_on_host, self.facts, host_provider),
            self._outlines.symbol_for,
        )
        self._bound: dict[
            ir.Value, ir.Value
        ] = {}  # in this graph, the binder's output for each outlined value
        self._fixed_here: dict[str, Size] = {}  # the outer symbols that this graph allows only one value
        self._final: dict[Node, list[Task]] = {}  # of the nodes that no outline bears on

    def take_as_size(self, port: Port) -> str:
        """Gives the only element of an input a symbol."""
        size, shape = next(self._symbols), (1,) * len(port.shape or ())
        self.facts[port.value] = Fact(
            port.type, Origin.SIZES, shape, np.fromiter([size], object).reshape(shape)
        )
        self.symbol_names[size.text] = port.name
        return size.text

    def infer_graph(
        self,
        nodes: Sequence[Node],
        enter: Callable[[], None] = lambda: None,
        carried: Sequence[tuple[ir.Value, ir.Value]] = (),
        outside: Collection[str] = (),
    ) -> list[Task]:
        """Again and again, until its outlines stay as they are.

        `enter` gives its inputs their facts, and `outside` are the late symbols of the graphs around it.
        """
        outlines, refinements = self._outlines, _MOST_REFINEMENTS
        outer, self._fixed_here = (self._bound, self._fixed_here), {}
        while True:
            self._bound, fixed = {}, dict(outlines.fixed)
            enter()
            tasks = self._infer_all(nodes)
            if sum(outlines.carry(*pair) for pair in carried):
                outlines.fixed = fixed  # what inner graphs fixed holds for the first iteration alone
            elif (
                refinements and (self._bound or outside) and outlines.learn(tasks, outside, self._fixed_here)
            ):
                refinements -= 1
            else:
                self._bound, self._fixed_here = outer
                return tasks

    def _infer_all(self, nodes: Iterable[Node]) -> list[Task]:
        return [task for node in nodes for task in self._infer_once(node)]

    def _infer_once(self, node: Node) -> list[Task]:
        if node in self._final:
            return self._final[node]
        tasks = self._infer(node)
        facts = [self.facts[value] for value in (*node.reads, *node.outputs)]
        if not node.bodies and all(fact.shape is not None and not fact.is_assumed for fact in facts):
            self._final[node] = tasks
        return tasks

    def infer_new(self, node: Node, op: Op | None) -> Task | None:
        """For a node that a pass made: of a standard op that has a kernel, or else with its own entry."""
        assert self._device_provider is not None
        call = self.call(node)
        claimed = op or self._device_provider.claim(node, call)
        assert isinstance(claimed, Op), f"{node.label}: {claimed}"
        return next(iter(self._infer_claimed(node, claimed, call, may_be_invalid=True)), None)

    def call(self, node: Node) -> Call:
        return call_on(self.facts, node, self.target)

    def _add_constants(self, constants: Mapping[ir.Value, Array]) -> None:
        for value, array in constants.items():
            self.facts[value] = Fact(ValueType(array.dtype), Origin.CONSTANTS, array.shape, array)

    def _types(self, *values: ir.Value) -> Mapping[ir.Value, ValueType]:
        return {value: self.facts[value].type for value in values}

    def prepare_on_host(self, task: Task) -> None:
        _prepare_on_host(self.facts, self._host_provider, task)

    def evaluate(self, node: Node, inputs: Sequence[Array | None]) -> Array:
        """A pass may have made the node, so its `original` does not tell what it computes."""
        assert node.schema is not None
        values = tuple(None if array is None else ir.Value(name=f"x{n}") for n, array in enumerate(inputs))
        arrays = {
            value: array for value, array in zip(values, inputs, strict=True) if value and array is not None
        }
        attributes = {name: x for name, x in node.attributes.items() if name in node.schema.attributes}
        result = ir.Value(name="y")
        original = ir.node(node.op_type, values, attributes, outputs=[result])
        types = {value: ValueType(array.dtype) for value, array in arrays.items()}
        types[result] = self.facts[node.outputs[0]].type
        alone = replace(node, inputs=values, outputs=(result,), original=original)
        return cast(Array, self._host_provider.prepare(alone, types)(arrays)[0])

    def _infer(self, node: Node) -> list[Task]:
        """Record the facts of the node's outputs. There is no task if they are constants."""
        call = self._certain_call(node)
        check_input_types(node, [fact and fact.type for fact in call.inputs])
        with blaming(node.label, ModelError):
            claimed = self._device_provider.claim(node, call) if self._device_provider else 'provider="cpu"'
        if isinstance(claimed, str):
            parts = self._infer_definition(node)
            return self._infer_unclaimed(node, claimed) if parts is None else parts
        for index in claimed.host_inputs:
            if call.has(index):
                self._values.settle(cast(ir.Value, node.inputs[index]))
        if claimed.control:
            return self._infer_control(node, claimed, claimed.control)
        binders = [task for value in dict.fromkeys(node.reads) if (task := self._binder(value, node))]
        if any(value in self._bound for value in node.reads):
            node = replace(node, inputs=tuple(v and self._bound.get(v, v) for v in node.inputs))
        # A branch that these sizes never take may well be invalid for them, and an outline may be wrong.
        may_be_invalid = self._depth > 0 or self._is_assumed(node.inputs)
        tasks = self._infer_claimed(node, claimed, self.call(node), may_be_invalid)
        if tasks:
            self._values.add(tasks[-1])
            if not tasks[-1].shapes:
                self._outlines.find(node, claimed, self.call(node), self._values)
        return [*binders, *tasks]

    def _binder(self, value: ir.Value, reader: Node) -> Task | None:
        """The task that gives an outlined value its shape, when the first kernel reads it."""
        fact = self.facts[value]
        likely = fact.likely_shape if self._fixed_here else fact.outline
        if likely is None or not fact.type.is_tensor or value in self._bound:
            return None
        shape = tuple(self._fixed_here.get(repr(size), size) for size in cast(Shape, likely))
        if are_same(shape, fact.shape):
            return None
        assert self._device_provider is not None
        bound = ir.Value(name=value.name)
        node = as_standard(replace(reader, inputs=(value,), outputs=(bound,)), "Identity")
        if isinstance(op := self._device_provider.claim(node, self.call(node)), str):
            return None
        self.facts[bound], self._bound[value] = Fact(fact.type, fact.origin, shape, is_assumed=True), bound
        self._name_symbols(value.name or "", [size if is_late_symbol(size) else 0 for size in shape])
        return Task(node, Role.DEVICE, op, shapes=[shape], binds=True)

    def _name_symbols(self, name: str, shape: Sequence[Size]) -> None:
        for axis, size in enumerate(shape):
            if isinstance(size, Expr):
                self.symbol_names.setdefault(size.text, f"{name}.shape[{axis}]")

    def _is_assumed(self, values: Iterable[ir.Value | None]) -> bool:
        return any(self.facts[value].is_assumed for value in values if value)

    def _certain_call(self, node: Node) -> Call:
        """For what the unfused tasks rely on too, and so must hold however the outlines turn out."""
        call = self.call(node)
        call.inputs = [x and (Fact(x.type, x.origin) if x.is_assumed else x) for x in call.inputs]
        return call

    def _infer_claimed(self, node: Node, op: Op, call: Call, may_be_invalid: bool) -> list[Task]:
        task = Task(node, Role.DEVICE if op.lower else Role.STATIC, op)
        with blaming(node.label, ModelError):
            results = op.result_types(call)
        origin = self._origin(node, results) if op.lower else Origin.SIZES
        if origin is Origin.CONSTANTS and may_be_invalid and self._is_computed(node.outputs[0]):
            origin, op = Origin.SIZES, _without_fold(op)  # its readers count on a task
        data = None
        excused = (Undecided, ModelError) if may_be_invalid else (Undecided,)
        with suppress(*excused), blaming(node.label, ModelError):
            check_host_inputs(op, call)
            if op.shape:
                task.shapes = op.shape(call)
                check_shapes(task.shapes)
            if op.fold and task.shapes and origin < Origin.DATA:
                dtype = cast(DType, results[0].dtype)
                data = self.folder.by_entry(task, call, task.shapes[0], dtype, is_required=False)
        task.guards = call.guards
        if data is None:
            origin = max(origin, Origin.SIZES)
        is_assumed = self._is_assumed(node.inputs)
        for index, value in enumerate(node.outputs):
            shape = task.shapes[index] if task.shapes else None
            self.facts[value] = Fact(results[index], origin, shape, data, is_assumed=is_assumed)
        if data is not None:
            task.role = Role.SYMBOLIC
        if op.measure:
            return self._measure_first(task, op)
        return [] if origin is Origin.CONSTANTS else [task]

    def _is_computed(self, value: ir.Value) -> bool:
        """Whether a pass is replacing the task that computes it."""
        return value in self.facts and self.facts[value].origin is Origin.SIZES

    def _infer_definition(self, node: Node) -> list[Task] | None:
        """The tasks of the function that defines the op, if there is one."""
        if not self._device_provider or any(self.facts[value].dtype not in STORABLE for value in node.reads):
            return None
        self._host_provider.output_types(node, self._types(*node.reads))  # refuses types that the op forbids
        expansion = self._expand(node)
        if expansion is None:
            return None
        self._add_constants(expansion[1])
        self.facts |= {value: Fact(ValueType(None), Origin.DATA) for value in node.outputs}
        return self._infer_all(expansion[0])

    def _expand(self, node: Node) -> Expansion | None:
        declaration, inputs = declaration_of(node), self._certain_call(node).inputs
        if declaration and declaration.define:
            with suppress(Undecided), blaming(node.label, ModelError):
                model = defining_model(node, declaration, inputs)
                return inline(node, ir.serde.deserialize_model(model))
        protos = [onnx.TypeProto() if fact is None else _type_proto(fact) for fact in inputs]
        return expand(node, protos, self._opset)

    def _infer_control(self, node: Node, op: Op, control: Control) -> list[Task]:
        bodies, signatures = {}, {}
        self._depth += 1
        for name, body in node.bodies.items():
            bodies[name] = self._infer_body(node, name, control)
            signatures[name] = Signature(
                [self.facts[value].type for value in body.outputs],
                list(map(self._likely_shape, body.outputs)),
                list(map(self._likely_shape, body.inputs)),
                [self.facts[value].likely_shape for value in body.outputs],
            )
        self._depth -= 1
        if any(found.dtype not in STORABLE for body in signatures.values() for found in body.output_types):
            return self._infer_unclaimed(node, "no kernel for these types")
        node = replace(node, attributes={**node.attributes, **signatures})
        with blaming(node.label, ModelError):
            results = op.result_types(self.call(node))
        if len(results) < len(node.outputs):
            raise ModelError(f"The subgraph of {node.label} gives too few outputs.")
        self.facts |= {v: Fact(found, Origin.DATA) for v, found in zip(node.outputs, results, strict=True)}
        for value, shape in chosen_shapes(node, self.facts):
            self.facts[value].shape, self.facts[value].is_assumed = shape, self._is_assumed(node.inputs)
        self._outlines.find(node, op, self.call(node), self._values)
        return [Task(node, Role.DEVICE, op, bodies=bodies)]

    def _infer_body(self, node: Node, name: str, control: Control) -> list[Task]:
        body, call = node.bodies[name], self.call(node)
        with blaming(node.label, ModelError):
            types = control.input_types(call)
        if len(body.inputs) != len(types) or len(body.outputs) < len(control.host_results):
            raise ModelError(f"The {name} of {node.label} has the wrong number of inputs or outputs.")
        outlines, carried = dict[int, Outline | None](), list[tuple[ir.Value, ir.Value]]()
        with suppress(ModelError), blaming(node.label, ModelError):  # a run that reaches it will complain
            outlines |= enumerate(control.input_outlines(call))
            carried = [(body.inputs[i], body.outputs[o]) for i, o in control.carries(call)]

        def enter() -> None:
            for index, (value, given) in enumerate(zip(body.inputs, types, strict=True)):
                passed = replace(given, optional=given.optional or declared_type(value).optional)
                is_known = index in control.known_inputs
                self.facts[value] = Fact(passed, Origin.SIZES if is_known else Origin.DATA)
                if not is_known:
                    self._outlines.enter(value, outlines.get(index), node)
                elif given.dtype == INT64:  # the iteration's number. A condition may change its rank.
                    self.facts[value].outline = (1,) * len(value.shape or ())

        return self.infer_graph(body.nodes, enter, carried, self._outlines.symbols_of(node.reads))

    def _likely_shape(self, value: ir.Value) -> tuple[int, ...]:
        shape = self.facts[value].shape if value.shape is None else value.shape
        return tuple(max(size, 0) if isinstance(size, int) else 0 for size in shape or ())

    def _measure_first(self, task: Task, op: Op) -> list[Task]:
        """Two tasks, with a wait for the device between them."""
        node = task.node
        sizes, rest = (ir.Value(name=f"{part} of {node.label}") for part in ("sizes", "scratch"))
        self.facts |= {value: Fact(ValueType(None), Origin.DATA) for value in (sizes, rest)}
        task.node = replace(node, captured=(sizes, rest))
        return [Task(replace(node, outputs=(sizes, rest)), Role.DEVICE, _measuring(op)), task]

    def _infer_unclaimed(self, node: Node, why: str) -> list[Task]:
        types = self._host_provider.output_types(node, self._types(*node.reads))
        origin = self._origin(node, types)
        task, arrays = Task(node, Role.FALLBACK if origin is Origin.DATA else Role.STATIC, None, why), None
        for value, found in zip(node.outputs, types, strict=True):
            self.facts[value] = Fact(found, max(origin, Origin.SIZES))
        if origin is Origin.CONSTANTS:
            self.prepare_on_host(task)
            with blaming(node.label, ModelError):
                inputs = {value: self.facts[value].data for value in node.reads}
                arrays = self.folder.by_cpu_provider(task, inputs, is_required=False)
        if arrays is None:
            if self._device_provider:
                self._outlines.find(node, None, self.call(node), self._values)
            return [task]
        for value, found, array in zip(node.outputs, types, arrays, strict=True):
            self.facts[value] = Fact(found, origin, None if array is None else array.shape, array)
        return []

    def _origin(self, node: Node, results: Collection[ValueType]) -> Origin:
        """The schemas count control flow, as well as random ops, as not deterministic."""
        may_vary = node.schema is None or node.schema.non_deterministic  # type: ignore[attr-defined]
        # The host must be able to compute whatever is not data, and a user's op may have only its kernel.
        needs_device = (own := declaration_of(node)) and own.registration and not own.compute
        if may_vary or needs_device or not all(result.is_tensor for result in results):
            return Origin.DATA
        return max((self.facts[value].origin for value in node.reads), default=Origin.CONSTANTS)


@op_factory
def _without_fold(op: Op) -> Op:
    return replace(op, fold=None)


@op_factory
def _measuring(op: Op) -> Op:
    def measure(step: Step) -> list[Value]:
        assert op.measure is not None
        first, *others = op.measure(step)
        return [first, TensorSequence(first.dtype, tuple(others))]

    return replace(
        op, lower=measure, measure=None, shape=None, fold=None, reads=Layout.STRIDED, may_inplace=(), alias=()
    )


def _prepare_on_host(facts: Mapping[ir.Value, Fact], provider: HostProvider, task: Task) -> None:
    node = task.node
    task.on_host = OnHost(node, {v: facts[v].type for v in (*node.reads, *node.outputs)}, provider)


def _type_proto(fact: Fact) -> onnx.TypeProto:
    sizes = tuple(None if isinstance(size, Expr) else size for size in fact.shape or ())
    return fact.type.to_proto(None if fact.shape is None else sizes)
