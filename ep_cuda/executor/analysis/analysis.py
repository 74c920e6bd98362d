"""The work done once at load: what is known of each value, who computes each node, and in which order."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import onnx_ir as ir

from ep_cuda.core.dtypes import FLOATS, STRING
from ep_cuda.core.errors import ModelError
from ep_cuda.core.sizes import product, provable
from ep_cuda.core.tensor import Tensor
from ep_cuda.executor.analysis.constant_folding import MOST_SYMBOLIC_ELEMENTS, RunKernels
from ep_cuda.executor.analysis.declared_shapes import DeclaredShapes, Relaxation
from ep_cuda.executor.analysis.fed_lengths import fed_lengths
from ep_cuda.executor.analysis.kv_caches import find_kv_caches
from ep_cuda.executor.analysis.repeatable_loops import read_on_host
from ep_cuda.executor.analysis.weights import Weights
from ep_cuda.graph.analysis.late_sizes import without_shape_arithmetic
from ep_cuda.graph.analysis.schedule import readers_first, waits_together
from ep_cuda.graph.ir.editor import Editor
from ep_cuda.graph.ir.facts import Origin, Refusal, Role, Targets, Task, blaming, is_fixed, with_nested
from ep_cuda.graph.ir.model import Model, Port
from ep_cuda.graph.passes.precision.kept import kept_tasks
from ep_cuda.graph.passes.precision.narrowing import Narrowed, Narrowing
from ep_cuda.providers.interface import DeviceProvider, HostProvider

# Inference and the passes are imported where they are used, since a model from the cache needs neither.
if TYPE_CHECKING:
    from ep_cuda.executor.analysis.shape_inference import ShapeInference


@dataclass(frozen=True)
class Settings:
    device_provider: DeviceProvider | None
    host_provider: HostProvider
    inplace: bool
    fuse: bool
    narrowing: Narrowing | None  # for precision="fp16" and "bf16"
    keep_float32: frozenset[str]
    memory_limit: int | None
    on_fallback: Callable[[list[Task]], None]  # hears once of each node that goes to the CPU, and may raise
    cache: "AnalysisCache | None" = None


class AnalysisCache(Protocol):
    def get(
        self, model: Model, settings: Settings, weights: Weights, run: RunKernels, make: "Analyser"
    ) -> "Analysis":
        """The stored one, which also fills `weights`, or else what `make` gives."""


Analyser = Callable[[RunKernels], "Analysis"]


class Analysis:
    """A model, given which of its inputs are fed."""

    @blaming("the analysis of the model", ModelError)
    def __init__(
        self, model: Model, ports: Collection[Port], settings: Settings, weights: Weights, run: RunKernels
    ) -> None:
        """All analyses of a model share `weights`."""
        from ep_cuda.executor.analysis.shape_inference import ShapeInference
        from ep_cuda.graph.passes.precision.conversion import convert_to_half

        self.model, self.ports, self.memory_limit = model, tuple(ports), settings.memory_limit
        self.fuses = settings.fuse and settings.device_provider is not None
        self._store, self._run_kernels = weights, run
        self._tensors: dict[ir.Value, Tensor] = {}

        inference = ShapeInference(model, ports, settings.device_provider, settings.host_provider)
        self.facts, self.symbol_names = inference.facts, inference.symbol_names
        self.refusals: list[Refusal] = []
        # By port, the symbol that stands for its only element.
        self.fed_lengths = {
            self.ports.index(port): inference.take_as_size(port)
            for port in (fed_lengths(model, self.ports) if settings.device_provider else ())
        }
        tasks = inference.infer_graph(model.nodes)
        kept = kept_tasks(model, tasks, settings.keep_float32)
        self.targets = Targets(
            inference.target, frozenset(t.node.name for t in kept if t.node.traits.multiplies)
        )
        self.narrowed: Narrowed | None = None
        if (narrowing := settings.narrowing) and (provider := settings.device_provider):
            tasks, self.narrowed = convert_to_half(
                model, tasks, self.facts, inference.infer_new, provider.claim, narrowing, kept, weights.halves
            )
        self._computable = self._computable_on_host(list(with_nested(tasks)))
        # Values whose elements the host must know while specialising. Fed ones are in the program's key.
        self.wanted_on_host = self._move_to_host(list(with_nested(tasks)))
        self.wanted_on_host.update(self.ports[number].value for number in self.fed_lengths)
        self.keyed_inputs = tuple(port.value in self.wanted_on_host for port in ports)
        for task in with_nested(tasks):
            if task.role in (Role.STATIC, Role.FALLBACK) and not (task.op and task.op.fold):
                inference.prepare_on_host(task)
            for name, body in task.bodies.items():
                task.bodies[name] = self._schedule(body, task.node.bodies[name].outputs)
        # For inputs that break a guard. Each task confirms its own, and then may run its rules again.
        self.unfused_tasks = self._schedule(tasks, model.returned)
        self.tasks = self._optimise(inference, tasks, model.returned)
        self.kv_caches = find_kv_caches(
            self.ports,
            self.tasks,
            self.unfused_tasks,
            model.returned,
            self.facts,
            model.inputs,
            self.fed_lengths,
        )
        self.held = self.narrowed.held if self.narrowed else frozenset[ir.Value]()
        caches = self.narrowed.caches if self.narrowed else ()
        self.holdable_ports = [number for number, port in enumerate(ports) if port.value in caches]
        self.ports = tuple(
            replace(p, type=self.facts[p.value].type) if p.value in self.held else p for p in ports
        )
        self.weights = dict.fromkeys(tensor.buffer for tensor in self._weights())

    def constant(self, value: ir.Value) -> Tensor | None:
        """The value, if it is the same for all sizes."""
        if tensor := self._tensors.get(value):
            return tensor
        fact = self.facts[value]
        if fact.data is None or (fact.data.dtype == object and fact.dtype != STRING):
            return None
        if value in self.model.constants:
            tensor = self._store.of_model(value, fact.data)
        else:
            tensor = self._store.tensor(value.name or "", fact.data, fact.order)
        return self._tensors.setdefault(value, tensor)

    def _optimise(
        self, inference: "ShapeInference", tasks: list[Task], returned: Collection[ir.Value]
    ) -> list[Task]:
        """The tasks for inputs that meet all guards. Shape arithmetic needs none: it is an expression."""
        from ep_cuda.graph.passes.pipeline import run_passes, run_passes_before_folding

        def with_optimised_bodies(task: Task) -> Task:
            bodies = {
                name: self._optimise(inference, body, task.node.bodies[name].outputs)
                for name, body in task.bodies.items()
            }
            return replace(task, bodies=bodies, unfused=task) if bodies else task

        kept = map(with_optimised_bodies, without_shape_arithmetic(tasks, returned))
        editor = Editor(kept, returned, self.facts, inference.infer_new, inference.evaluate, self.targets)
        inference.folder.quantised_weights(editor, inference.prepare_on_host)
        run_passes_before_folding(editor, self.fuses)
        if self.fuses:
            inference.folder.by_kernels(editor, self._run_kernels)
        run_passes(editor, self.fuses)
        self.refusals += editor.refusals.values()
        return self._schedule(list(editor), returned)

    def _weights(self) -> Iterator[Tensor]:
        """The constants that kernels read."""
        for task in with_nested(self.tasks):
            for index, value in enumerate(task.node.inputs):
                is_read = task.role is Role.DEVICE and task.op and index not in task.op.host_inputs
                if is_read and value is not None and (tensor := self.constant(value)):
                    yield tensor

    def _computable_on_host(self, tasks: list[Task]) -> set[ir.Value]:
        computable = {value for value, fact in self.facts.items() if fact.origin < Origin.DATA}
        # Not what is computed from fed floats: those are data, and each new value would take a new program.
        computable.update(
            p.value for p in self.ports if self._is_small(p.value) and p.type.dtype not in FLOATS
        )
        for task in tasks:
            node = task.node
            if (
                task.op
                and task.op.fold
                and computable.issuperset(node.reads)
                and self._is_small(node.outputs[0])
            ):
                computable.add(node.outputs[0])
        return computable

    def _move_to_host(self, tasks: list[Task]) -> set[ir.Value]:
        """Compute on the host what rules will ask for, wherever that spares a wait for the device."""
        wanted: set[ir.Value] = set()
        for task in reversed(tasks):
            node = task.node
            if task.binds:
                wanted.update(node.reads if node.outputs[0] in wanted else ())
                continue
            if task.role is Role.DEVICE and any(
                value in wanted and value in self._computable for value in node.outputs
            ):
                task.role = Role.STATIC
            if task.role in (Role.STATIC, Role.SYMBOLIC) and task.reads_elements:
                wanted.update(node.reads)
            elif task.role is Role.DEVICE and task.op:
                wanted.update(read_on_host(task, self.facts))
        return wanted

    def _is_small(self, value: ir.Value) -> bool:
        shape = self.facts[value].shape
        return shape is not None and is_fixed(shape) and provable(product(shape) <= MOST_SYMBOLIC_ELEMENTS)

    def _schedule(self, tasks: list[Task], returned: Collection[ir.Value]) -> list[Task]:
        order = readers_first(tasks, returned, self.facts)
        return waits_together(order, self.awaited) if self.memory_limit is None else order

    def awaited(self, task: Task) -> list[ir.Value]:
        """What its rules read on the host, but only the device can compute."""
        return [
            v for v in task.host_inputs if self.facts[v].origin is Origin.DATA and v not in self._computable
        ]


def analyse(
    model: Model, ports: Sequence[Port], settings: Settings, weights: Weights, run: RunKernels
) -> Analysis:
    make = functools.partial(_analyse, model, ports, settings, weights)
    return settings.cache.get(model, settings, weights, run, make) if settings.cache else make(run)


def _analyse(
    model: Model, ports: Sequence[Port], settings: Settings, weights: Weights, run: RunKernels
) -> Analysis:
    try:
        return Analysis(model, ports, settings, weights, run)
    except ModelError:
        if not DeclaredShapes(ports).repeats_names:
            raise
    # The sizes of one name may be unable to agree, as a KV cache's and its mask's are.
    return _analyse(model, list(map(Relaxation(names=True).applied_to, ports)), settings, weights, run)
