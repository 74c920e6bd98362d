"""Rewrites the tasks of a float32 model for precision="fp16" or "bf16".

A value keeps its type. A task that runs in the half type reads and writes half versions of its values, and a
Cast makes whichever of the two is missing. Fusion later joins those Casts to their neighbours. Only a KV
cache that is held changes its type, and it is the float32 version that is then made where it is needed.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ep_cuda.core.dtypes import FLOAT16, FLOAT32, ONNX_CODES, Array, DType, ValueType
from ep_cuda.core.mapped import release_pages
from ep_cuda.graph.ir.editor import Infer, as_standard
from ep_cuda.graph.ir.facts import Fact, Origin, Task, call_on, with_nested
from ep_cuda.graph.ir.model import Model, Node
from ep_cuda.graph.passes.precision.narrowing import Narrowed, Narrowing
from ep_cuda.graph.passes.precision.repeatable import repeatable_results
from ep_cuda.graph.passes.precision.selection import narrowed_inputs, select_half_tasks
from ep_cuda.graph.passes.precision.tiny_channels import raised_channels
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.op import Op
from ep_cuda.registry.base.target import NO_DEVICE
from ep_cuda.registry.gemm.requantise import MAY_KEEP_DIGITS

Claim = Callable[[Node, Call], Op | str]


class _Chosen(NamedTuple):
    op: Op
    call: Call
    inputs: dict[int, ir.Value]  # by position, those that become halves


def convert_to_half(
    model: Model,
    tasks: list[Task],
    facts: dict[ir.Value, Fact],
    infer: Infer,
    claim: Claim,
    narrowing: Narrowing,
    kept: Collection[Task],
    arrays: dict[ir.Value, Array],
) -> tuple[list[Task], Narrowed]:
    """`arrays` are the constants in the half type, which all analyses of the model share."""
    entries: dict[Task, _Chosen] = {}

    def has_kernel(task: Task) -> bool:
        call = _in_half(task, facts, narrowing.dtype)
        if isinstance(op := claim(task.node, call), Op):
            entries[task] = _Chosen(op, call, narrowed_inputs(task, facts))
        return task in entries

    selected, caches, held, widened = select_half_tasks(model, tasks, facts, has_kernel, narrowing, kept)
    results: dict[str, list[str]] = defaultdict(list)
    chosen, values, own = {}, set[ir.Value](), set[str]()
    for task in with_nested(tasks):
        node = task.node
        if task in selected:
            chosen[task] = entries[task]
            results[node.name] += [value.name for value in node.outputs if value.name]
            values.update(node.outputs, entries[task].inputs.values())
        elif any(facts[value].dtype == narrowing.dtype for value in (*node.reads, *node.outputs)):
            own.add(node.name)
    narrowed = Narrowed(
        narrowing,
        frozenset(value.name for value in values if value.name and facts[value].dtype == FLOAT32),
        dict(results),
        frozenset(own),
        widened,
        frozenset(caches),
        frozenset(held),
        frozenset(repeatable_results(tasks, selected, facts)),
    )
    for value in held:
        facts[value] = replace(facts[value], type=ValueType(narrowing.dtype))
    return _Graph(chosen, held, facts, infer, narrowing.dtype, arrays).convert(
        tasks, model.returned
    ), narrowed


def _in_half(task: Task, facts: dict[ir.Value, Fact], dtype: DType) -> Call:
    call, narrowed = call_on(facts, task.node, NO_DEVICE), narrowed_inputs(task, facts)
    call.inputs = [
        replace(f, type=ValueType(dtype)) if i in narrowed else f for i, f in enumerate(call.inputs)
    ]
    if call.op_type == "Cast":
        call.attributes = {**call.attributes, "to": ONNX_CODES[dtype]}
    return call


@dataclass
class _Graph:
    """The main graph or a subgraph, whose inputs and outputs stay float32."""

    _chosen: dict[Task, _Chosen]
    _held: Collection[ir.Value]
    _facts: dict[ir.Value, Fact]
    _infer: Infer
    _dtype: DType
    _arrays: dict[ir.Value, Array]
    # In the half type. All graphs share these, since `replace` passes them on.
    _constants: dict[ir.Value, ir.Value] = field(default_factory=dict)
    _raised_constants: dict[Hashable, Sequence[ir.Value]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._halves: dict[ir.Value, ir.Value] = {}
        self._only_half: dict[ir.Value, Node] = {}  # with the node that computes the half version
        self._wides: dict[ir.Value, ir.Value] = {}  # of the held values
        self._dequantised: set[ir.Value] = set()  # in each run
        self._tasks: list[Task] = []

    def convert(self, tasks: Iterable[Task], returned: Iterable[ir.Value]) -> list[Task]:
        for task in tasks:
            if task in self._chosen:
                self._narrow(task)
            else:
                self._keep(task)
        self._widen(returned)
        return self._tasks

    def _keep(self, task: Task) -> None:
        node = task.node
        if node.op_type == "DequantizeLinear" and self._facts[node.outputs[0]].origin is Origin.DATA:
            self._dequantised.update(node.outputs)
        if not task.reads_elements:
            inputs = tuple(v and (self._halves[v] if v in self._only_half else v) for v in node.inputs)
            self._tasks.append(replace(task, node=replace(node, inputs=inputs)))
            return
        if (
            node.op_type == "CastLike"
            and task.op
            and (node.inputs[1] in self._only_half or node.inputs[1] in self._held)
        ):
            node = self._with_constant_example(node)
        self._widen(node.reads)
        bodies = {
            name: replace(self).convert(body, node.bodies[name].outputs) for name, body in task.bodies.items()
        }
        given = node
        if not self._held_among(node):
            self._tasks.append(replace(task, node=node, bodies=bodies))
            return
        node = replace(node, inputs=tuple(value and self._wide(value, given) for value in node.inputs))
        if not bodies:
            results = [value for value in node.outputs if value in self._held]
            for value in results:
                self._wides[value] = self._new(
                    value.name, replace(self._facts[value], type=ValueType(FLOAT32))
                )
            captured = tuple(self._wide(value, given) for value in node.captured)
            node = replace(
                node, captured=captured, outputs=tuple(self._wides.get(v, v) for v in node.outputs)
            )
        self._tasks.append(replace(task, node=node, bodies=bodies))
        for wide, value in zip(node.outputs, given.outputs, strict=True):
            if wide is not value:
                self._cast(wide, value, self._dtype, given)

    def _held_among(self, node: Node) -> bool:
        return any(value in self._held for value in (*node.reads, *node.outputs))

    def _wide(self, value: ir.Value, reader: Node) -> ir.Value:
        if value in self._held and value not in self._wides:
            self._wides[value] = ir.Value(name=value.name)
            self._cast(value, self._wides[value], FLOAT32, reader)
        return self._wides.get(value, value)

    def _narrow(self, task: Task) -> None:
        node, (op, call, narrowed) = task.node, self._chosen[task]
        if node.op_type == "CastLike":
            node = self._with_constant_example(node)
            narrowed = dict(enumerate(node.reads))
        self._widen(value for index, value in enumerate(node.inputs) if value and index not in narrowed)
        raised = self._raised(node)
        own = node.inputs[:1] if raised else node.inputs  # the raised constants replace the others
        inputs = [
            self._half(narrowed[i], node) if i in narrowed else v and self._wide(v, node)
            for i, v in enumerate(own)
        ]
        outputs = list(node.outputs)
        for index, (value, result) in enumerate(zip(node.outputs, op.result_types(call), strict=True)):
            if result != self._facts[value].type:
                half = self._new(value.name, replace(self._facts[value], type=result))
                outputs[index] = self._halves[value] = half
                self._only_half[value] = node
        node = replace(
            node, attributes=call.attributes, inputs=(*inputs, *raised[:-1]), outputs=tuple(outputs)
        )
        if raised:
            sums = self._new(f"sums of {node.name}", replace(self._facts[outputs[0]]))
            self._tasks.append(replace(task, node=replace(node, outputs=(sums,)), op=op))
            self._add("Mul", (sums, raised[-1]), outputs[0], node)
        else:
            self._tasks.append(replace(task, node=node, op=op))

    def _raised(self, node: Node) -> Sequence[ir.Value]:
        """For a GEMM with tiny channels: its constants, and then the factors that lower its result."""
        if self._dtype != FLOAT16:
            return ()
        key = node.op_type, *map(node.attributes.get, ("transB", "group", "alpha", "beta")), *node.reads[1:]
        if key not in self._raised_constants and (found := raised_channels(node, self._facts)):
            self._raised_constants[key] = [
                self._new(f"constant of {node.name}", Fact(ValueType(x.dtype), Origin.CONSTANTS, x.shape, x))
                for x in found
            ]
        return self._raised_constants.get(key, ())

    def _with_constant_example(self, node: Node) -> Node:
        """CastLike reads only the type of its second input, which is not worth a Cast."""
        fact = Fact(ValueType(FLOAT32), Origin.CONSTANTS, (), np.zeros((), FLOAT32))
        return replace(node, inputs=(node.inputs[0], self._new(f"type of {node.name}", fact)))

    def _half(self, value: ir.Value, reader: Node) -> ir.Value:
        fact = self._facts[value]
        if value in self._held:
            return value
        if fact.origin is Origin.CONSTANTS and fact.data is not None:
            if value not in self._constants:
                if (data := self._arrays.get(value)) is None:
                    data = self._arrays[value] = fact.data.astype(self._dtype)
                    release_pages(data.nbytes)
                self._constants[value] = self._new(
                    value.name, replace(fact, type=ValueType(self._dtype), data=data, unrounded=fact.data)
                )
            return self._constants[value]
        if value not in self._halves:
            self._halves[value] = ir.Value(name=value.name)
            notes = {MAY_KEEP_DIGITS: True} if value in self._dequantised else {}
            self._add("Cast", (value,), self._halves[value], reader, to=ONNX_CODES[self._dtype], **notes)
        return self._halves[value]

    def _widen(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            if producer := self._only_half.pop(value, None):
                self._cast(self._halves[value], value, FLOAT32, producer)

    def _cast(self, source: ir.Value, result: ir.Value, dtype: DType, like: Node) -> None:
        self._add("Cast", (source,), result, like, to=ONNX_CODES[dtype])

    def _add(
        self, op_type: str, inputs: tuple[ir.Value, ...], result: ir.Value, like: Node, **attributes: Any
    ) -> None:
        node = as_standard(replace(like, inputs=inputs, outputs=(result,)), op_type, **attributes)
        if task := self._infer(node, None):
            self._tasks.append(task)

    def _new(self, name: str | None, fact: Fact) -> ir.Value:
        value = ir.Value(name=name)
        self._facts[value] = fact
        return value
