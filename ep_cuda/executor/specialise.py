"""Builds one segment of a program, for concrete sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from ep_cuda.core.dtypes import Array, DType
from ep_cuda.core.errors import InputError, printable
from ep_cuda.core.sizes import Undecided, evaluate
from ep_cuda.core.tensor import Buffer, Tensor, TensorSequence, Value, tensors_in
from ep_cuda.executor.facts import Role, Task, blaming, call_of, fold, is_worth_folding
from ep_cuda.executor.program import Frontier, Pause, Route, Segment
from ep_cuda.memory.planner import MemoryPlan, Offer, plan_memory
from ep_cuda.providers.interface import DeviceProvider
from ep_cuda.registry.step import Recording, Step

_Shapes = tuple[tuple[int, ...], ...]


class Specialiser:
    def __init__(
        self,
        route: Route,
        frontier: Frontier,
        arrivals: Mapping[ir.Value, Value],
        provider: DeviceProvider | None,
        inplace: bool,
    ) -> None:
        self._route, self._analysis = route, route.analysis
        self._provider, self._inplace = provider, inplace
        self._position, self._inherited = frontier.position, frontier.places
        self._values = {**frontier.values, **arrivals}
        self._sizes = dict(frontier.sizes)
        self._trusts_symbols = frontier.trusts_symbols
        self._recording = Recording(provider.device.multiprocessors if provider else 0)
        self._launch_names: list[tuple[str, str]] = []  # the node's name and label
        # With the task, the sources and the output, unless the offer is for a part of a composed op.
        self._offers: dict[Buffer, tuple[Offer, tuple[Task, list[ir.Value], ir.Value] | None]] = {}
        self._producers: dict[ir.Value, Task] = {}

    def build(self) -> Segment:
        tasks = self._route.tasks
        while self._position < len(tasks):
            task = tasks[self._position]
            if task.role is Role.FALLBACK:
                return self._pause_for_fallbacks()
            if unknown := self._unknown_host_inputs(task):
                return self._finish(unknown, (), unknown)
            self._confirm_guards(task)
            if task.role is not Role.SYMBOLIC or not self._trusts_symbols:
                with blaming(task.node, InputError):
                    self._values.update(zip(task.node.outputs, self._compute(task), strict=True))
                self._producers |= dict.fromkeys(task.node.outputs, task)
            self._position += 1
        return self._finish(self._route.outputs, (), None)

    def _value(self, value: ir.Value) -> Value:
        """Shape arithmetic is evaluated only when something asks for its result."""
        if value not in self._values:
            tensor = self._analysis.constant(value)
            if tensor is None:
                fact = self._analysis.facts[value]
                assert fact.data is not None
                sizes = [evaluate(size, self._sizes) for size in fact.data.flat]
                tensor = Tensor.constant(
                    value.name or "", np.array(sizes).astype(fact.dtype).reshape(fact.data.shape)
                )
            self._values[value] = tensor
        return self._values[value]

    def _unknown_host_inputs(self, task: Task) -> list[ir.Value]:
        return [value for value in dict.fromkeys(task.host_inputs) if _data(self._value(value)) is None]

    def _confirm_guards(self, task: Task) -> None:
        """After a failure the rules run again on concrete sizes, and either cope or say what is wrong."""
        try:
            self._trusts_symbols = self._trusts_symbols and all(
                guard.holds(self._sizes) for guard in task.guards
            )
        except Undecided:
            self._trusts_symbols = False

    def _compute(self, task: Task) -> Sequence[Value]:
        node, op = task.node, task.op
        names = tuple(value.name or "" for value in node.outputs)
        if task.on_host is not None:
            results = task.on_host({value: _data(self._value(value)) for value in node.reads})
            return [
                None if array is None else Tensor.constant(n, array)
                for n, array in zip(names, results, strict=True)
            ]

        assert op is not None and self._provider is not None
        inputs = [None if value is None else self._value(value) for value in node.inputs]
        dtypes = tuple(cast(DType, self._analysis.facts[value].dtype) for value in node.outputs)
        if task.shapes is not None and self._trusts_symbols:
            shapes = tuple(tuple([evaluate(size, self._sizes) for size in shape]) for shape in task.shapes)
        else:
            shapes = cast(_Shapes, tuple(op.shape(call_of(node, inputs)))) if op.shape else ()
        step = Step(
            node.op_type,
            node.version,
            node.attributes,
            inputs,
            names,
            recording=self._recording,
            label=node.label,
            output_dtypes=dtypes,
            output_shapes=shapes,
        )
        if op.measure:
            step.measured = [tensor for value in node.captured for tensor in tensors_in(self._value(value))]
        if task.role is not Role.DEVICE or (op.fold and shapes and self._folds(task, shapes[0], dtypes[0])):
            return [Tensor.constant(names[0], fold(op, step, shapes[0], dtypes[0]))]
        outputs = self._provider.lower(op, step)
        self._name_launches(node.name, node.label)
        self._offer(task, step, outputs)
        return outputs

    def _folds(self, task: Task, shape: tuple[int, ...], dtype: DType) -> bool:
        """A value that depends only on what the program fixes is computed once, here."""
        values = [self._value(value) for value in task.node.reads]
        if not all(isinstance(value, Tensor) and value.buffer.contents is not None for value in values):
            return False
        return is_worth_folding(shape, dtype, cast(list[Array], list(map(_data, values))))

    def _name_launches(self, name: str, label: str) -> None:
        self._launch_names += [(name, label)] * (len(self._recording.launches) - len(self._launch_names))

    def _offer(self, task: Task, step: Step, outputs: Sequence[Value]) -> None:
        pairs, offers = task.op.may_inplace if task.op else (), self._offers
        while self._recording.inner_offers:
            part, sources = self._recording.inner_offers.pop(0)
            if _needs_a_buffer(part, sources):
                offers.setdefault(part.buffer, (Offer(part, sources), None))
        for index, output in enumerate(outputs):
            positions = [i for i, o in pairs if o == index and step.has(i)]
            sources = tuple(map(step.tensor, positions))
            if isinstance(output, Tensor) and _needs_a_buffer(output, sources):
                values = cast(list[ir.Value], [task.node.inputs[position] for position in positions])
                offers[output.buffer] = Offer(output, sources), (task, values, task.node.outputs[index])

    def _pause_for_fallbacks(self) -> Segment:
        """Neighbouring CPU nodes pass values among themselves without visiting the device."""
        route, first = self._route, self._position
        while self._position < len(route.tasks) and route.tasks[self._position].role is Role.FALLBACK:
            self._position += 1
        tasks = route.tasks[first : self._position]
        computed = dict.fromkeys(value for task in tasks for value in task.node.outputs)
        reads = dict.fromkeys(value for task in tasks for value in task.node.reads if value not in computed)
        yields = [value for value in computed if route.last_use.get(value, -1) >= self._position]
        return self._finish(list(reads), tasks, yields)

    def _for_host(self, wanted: ir.Value) -> Value:
        """The value with each of its tensors dense, so that one copy fetches it."""
        value, task = self._value(wanted), self._producers.get(wanted)
        name, label = (
            (task.node.name, task.node.label) if task else (wanted.name or "", f"the copy of {wanted.name!r}")
        )

        def dense(tensor: Tensor) -> Tensor:
            if tensor.is_dense or tensor.buffer.contents is not None:
                return tensor
            assert self._provider is not None
            copy = self._provider.dense(
                Step("", 0, {}, (), (), recording=self._recording, label=label), tensor
            )
            self._name_launches(name, label)
            return copy

        if isinstance(value, TensorSequence):
            return replace(value, items=tuple(map(dense, value.items)))
        return dense(value) if isinstance(value, Tensor) else value

    def _finish(
        self, reads: Sequence[ir.Value], tasks: Sequence[Task], yields: Sequence[ir.Value] | None
    ) -> Segment:
        route, position = self._route, self._position
        results = tuple(map(self._for_host, reads))
        fetched = [tensor for result in results for tensor in tensors_in(result)]
        why_fetched = "its buffer is returned" if yields is None else "its buffer is read later by the host"
        kept = {tensor.buffer: why_fetched for tensor in fetched}
        carried = {v: value for v, value in self._values.items() if route.last_use.get(v, -1) >= position}
        needed_later: dict[Buffer, str] = {}
        for graph_value, value in carried.items():
            if (last := route.last_read.get(graph_value, -1)) >= position and yields is not None:
                why = (
                    f"read later by {route.tasks[last].node.label}" if last < len(route.tasks) else "returned"
                )
                needed_later |= {tensor.buffer: f"its buffer is {why}" for tensor in tensors_in(value)}

        launches = tuple(self._recording.launches)
        accesses = [launch.pointers() for launch in launches]
        touched = dict.fromkeys(pointer.tensor.buffer for pointers in accesses for pointer in pointers)
        uploads = tuple(b for b in touched if b.host_index is not None and b not in self._inherited)
        memory = plan_memory(
            accesses,
            [label for _, label in self._launch_names],
            [offer for offer, _ in self._offers.values()],
            inherited=self._inherited,
            uploaded=uploads,
            kept=kept | needed_later,
            inplace=self._inplace,
        )
        pause = None
        if yields is not None:
            places = {buffer: memory.places[buffer] for buffer in needed_later if buffer in memory.places}
            frontier = Frontier(position, carried, self._sizes, self._trusts_symbols, places)
            keyed = tuple(value in self._analysis.wanted_on_host for value in yields)
            pause = Pause(
                tuple(reads), tuple(tasks), _releases(tasks, yields), tuple(yields), keyed, frontier
            )
        on_device = (
            t for t in fetched if t.size and t.buffer.contents is None and t.buffer.host_index is None
        )
        idle = {time for time, copy in self._recording.plain_copies.items() if memory.coincide(*copy)}
        needed = [time for time in range(len(launches)) if time not in idle]
        return Segment(
            tuple(launches[time] for time in needed),
            tuple(self._launch_names[time][0] for time in needed),
            tuple(self._recording.faults),
            bool(self._recording.draws),
            replace(memory, births=[memory.births[time] for time in needed]),
            self._inherited,
            uploads,
            tuple(buffer for buffer in touched if buffer.contents is not None),
            results,
            tuple(dict.fromkeys(on_device)),
            *self._inplace_records(memory),
            pause,
        )

    def _inplace_records(
        self, memory: MemoryPlan
    ) -> tuple[tuple[dict[str, str], ...], tuple[dict[str, str], ...]]:
        honoured: list[dict[str, Any]] = []
        refused: list[dict[str, Any]] = []
        for (_, declaration), verdict in zip(self._offers.values(), memory.verdicts, strict=True):
            if declaration is None:
                continue
            task, sources, output = declaration
            record = {"node": task.node.name, "op_type": task.node.op_type}
            if verdict.taken is not None:
                honoured.append(record | {"input": sources[verdict.taken].name, "output": output.name})
            else:
                reasons = (
                    f"input '{v.name}': {why}" for v, why in zip(sources, verdict.refusals, strict=True)
                )
                refused.append(record | {"reason": printable("; ".join(dict.fromkeys(reasons)))})
        return tuple(honoured), tuple(refused)


def _needs_a_buffer(output: Tensor, sources: Sequence[Tensor]) -> bool:
    """An empty output has no launch, and a view or a constant has its buffer already."""
    is_whole = (
        output.is_dense and output.nbytes == output.buffer.nbytes > 0 and output.buffer.contents is None
    )
    return is_whole and bool(sources) and all(output.buffer is not source.buffer for source in sources)


def _data(value: Value) -> Array | None:
    return value.data if isinstance(value, Tensor) else None


def _releases(tasks: Sequence[Task], yields: Sequence[ir.Value]) -> tuple[tuple[ir.Value, ...], ...]:
    seen, releases = set(yields), []
    for task in reversed(tasks):
        releases.append(tuple({*task.node.reads, *task.node.outputs} - seen))
        seen.update(releases[-1])
    return tuple(releases[::-1])
