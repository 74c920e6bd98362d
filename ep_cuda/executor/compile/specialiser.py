"""Lowers the tasks of one segment of a program, for concrete sizes."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from ep_cuda.core.dtypes import FLOAT16, Array, DType
from ep_cuda.core.errors import InputError
from ep_cuda.core.runtime_sizes import NeedsFixedLength, RuntimeSize, most
from ep_cuda.core.sizes import evaluate, late_symbols
from ep_cuda.core.tensor import Buffer, Tensor, Value, each_tensor, tensors_in
from ep_cuda.executor.analysis.chosen_constants import ORDERINGS
from ep_cuda.executor.analysis.constant_folding import ConstantFolder, evaluated
from ep_cuda.executor.analysis.repeated_layers import Repeat
from ep_cuda.executor.compile.assemble import Assembler
from ep_cuda.executor.compile.concat_outputs import ConcatOutputs
from ep_cuda.executor.compile.lowering_reuse import CachedLowering, Checkpoint, lowering_key
from ep_cuda.executor.compile.output_copies import OutputCopies
from ep_cuda.executor.compile.pauses import releases, still_needed
from ep_cuda.executor.compile.size_tensors import folded_sizes, settled, sizes_in
from ep_cuda.executor.program.guards import bind, broken_guard, broken_outline
from ep_cuda.executor.program.resume import Caller, Pause, ResumePoint
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.program.subgraph import Subgraph
from ep_cuda.graph.ir.facts import Refusal, Role, Task, blaming, check_host_inputs, check_shapes
from ep_cuda.memory.places import Place, Slot
from ep_cuda.providers.interface import DeviceProvider
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.target import NO_DEVICE

_Shapes = tuple[tuple[int, ...], ...]


class Specialiser(ABC):
    """Goes through the tasks. Subgraphs are a subclass's business."""

    def __init__(
        self,
        start: ResumePoint,
        inputs: Mapping[ir.Value, Value],
        provider: DeviceProvider | None,
        inplace: bool,
        copied_places: Collection[Place],
    ) -> None:
        """`copied_places` are among those that runs bring. A launch that bakes its addresses needs a copy."""
        if copied_places:
            fed = {index for slot, index in copied_places if slot is Slot.CALLER}
            kept = {v: x for v, x in start.extended.items() if x[0].buffer.device_index not in fed}
            start = replace(start, extended=kept)
        self._start, self._copied_places = start, copied_places
        self._subgraph, self._position, self._callers = start.subgraph, start.position, list(start.callers)
        self._analysis, self._provider, self._inplace = start.subgraph.analysis, provider, inplace
        self._values = {**start.values, **inputs}
        self._sizes = dict(start.sizes)
        self._trusts_symbols = start.trusts_symbols
        self._target = provider.target if provider else NO_DEVICE
        self._assembler = Assembler(
            start.places,
            start.collected_bytes,
            fuses=self._analysis.fuses,
            may_grow=self._analysis.memory_limit is None,
            narrowed=self._analysis.narrowed,
        )
        self._recording = self._assembler.recording
        if start.position or start.callers:
            self._assembler.subgraphs[self._subgraph] = None
        else:
            self._enter(start.subgraph)
        self._folder = ConstantFolder(self._analysis.memory_limit, most_required=start.dry_run_bytes)
        self._recording.allowance = self._folder.required
        self._assembler.keeps_table = self._folder.keeps_table
        self._producers: dict[ir.Value, Task] = {}
        self._lowerings: dict[Hashable, CachedLowering | None] = {}
        self._extended = {value: tensor for value, (tensor, _) in start.extended.items()}
        self._recording.joined.update(tensor.buffer for tensor in self._extended.values())
        self._concats = ConcatOutputs(self._sizes, self._extended)
        self._visits = 0

    def build(self) -> Segment:
        for value, found in self._values.items() if self._copied_places else ():
            self._values[value] = each_tensor(found, functools.partial(self._copy_if_needed, value))
        while not (segment := self._advance()):
            pass
        return segment

    def _advance(self) -> Segment | None:
        if self._position < len(self._subgraph.tasks):
            task = self._subgraph.tasks[self._position]
            # A loop keeps tensors in its own state, where the next segment's counts cannot adopt them.
            if self._start.counts and _is_loop(task) and (sizes := self._counted_sizes(task)):
                raise _needing_fixed(sizes)
            repeat = self._subgraph.repeats.get(task)
            if repeat and not (self._extended and self._appends(repeat)):
                return self._take_repeat(repeat)
            return self._take_task(task)
        return self._leave_body() if self._callers else self._finish(self._subgraph.outputs, (), None)

    def _take_task(self, task: Task) -> Segment | None:
        if self._start.lengths and not self._subgraph.is_optimised:
            raise NeedsFixedLength
        if task.binds:
            self._bind(task)
            return None
        if task.role is Role.FALLBACK:
            return self._pause_for_fallbacks()
        if unknown := self._unknown(task.host_inputs):
            # Others of its kind share the wait. A count would make a steady condition's segment recur less.
            ready = filter(self._subgraph.awaited[task.node.op_type].__contains__, self._values)
            unknown = self._unknown([*unknown, *ready])
            return self._finish(unknown, (), unknown)
        if task.bodies:
            self._steer(task, None, ())
            return None
        if self._trusts_symbols and not self._subgraph.is_optimised:
            # After a failure the rules run again on concrete sizes, and either cope or say what is wrong.
            self._trusts_symbols = all(guard.holds(self._sizes) for guard in task.guards)
        if task.role is Role.SYMBOLIC and self._trusts_symbols:
            self._position += 1
            return None
        with blaming(task.node.label, InputError):
            self._complete(task, self._compute(task))
        return None

    def _counted_sizes(self, task: Task) -> list[int]:
        """Those that it meets and that follow counts."""
        sizes = sizes_in(map(self._value, task.node.reads))
        if self._subgraph.is_optimised or self._trusts_symbols:
            sizes += [evaluate(size, self._sizes) for shape in task.shapes or () for size in shape]
        return [size for size in sizes if isinstance(size, RuntimeSize)]

    def _enter(self, subgraph: Subgraph) -> None:
        """Start on its tasks if the sizes are as the passes assumed, and else on those without their work."""
        if subgraph.is_optimised and not self._trusts_symbols:
            subgraph = subgraph.plain
        elif guard := subgraph.guards.broken(self._sizes):
            self._note(broken_guard(guard, self._sizes, self._analysis.symbol_names))
            subgraph = subgraph.plain
        self._subgraph, self._position = subgraph, 0
        self._assembler.subgraphs[subgraph] = None

    def _bind(self, task: Task) -> None:
        """Give the late symbols of a tensor their sizes. If that breaks an assumption, go on unfused."""
        tensor, subgraph, names = self._value(task.node.reads[0]), self._subgraph, self._analysis.symbol_names
        assert task.shapes is not None
        if not isinstance(tensor, Tensor):  # an empty optional, from a loop that did not run
            self._trusts_symbols = False
        elif self._trusts_symbols:
            if (bound := bind(task.shapes[0], tensor.shape, self._sizes)) is None:
                self._note(broken_outline(task, tensor.shape, names))
                self._trusts_symbols = False
            elif guard := subgraph.guards.broken(self._sizes, bound):
                self._note(broken_guard(guard, self._sizes, names))
                self._trusts_symbols = False
        if self._trusts_symbols or not subgraph.is_optimised:
            self._complete(task, [tensor])
        else:
            self._concats = ConcatOutputs(self._sizes, self._extended)
            self._enter(subgraph.recovered(self._position))

    def _note(self, refusal: Refusal) -> None:
        if self._analysis.fuses:
            self._assembler.broken.setdefault((refusal.node, refusal.op_type), refusal)

    def _appends(self, repeat: Repeat) -> bool:
        return any(value in self._extended for task in repeat.tasks for value in task.node.outputs)

    def _take_repeat(self, repeat: Repeat) -> Segment | None:
        key, given = lowering_key(repeat, cast("list[Tensor]", [self._value(v) for v in repeat.operands]))
        if repeat.symbols:
            key = key, *map(self._sizes.get, repeat.symbols)
        cached, last = self._lowerings.get(key), repeat.tasks[-1]
        outputs = cached and cached.replay(self._recording, last.node, given)
        if not (cached and outputs):
            return self._lower_and_cache(repeat, key, given)
        for index, count in cached.early_launches:
            self._assembler.attribute_copies(repeat.tasks[index].node, count)
        self._assembler.attribute(last.node)
        self._position += len(repeat.tasks) - 1
        self._complete(last, outputs)
        return None

    def _lower_and_cache(self, repeat: Repeat, key: Hashable, given: Sequence[Buffer]) -> Segment | None:
        recording, early_launches = self._recording, []
        start = Checkpoint.of(recording, given)
        for index, task in enumerate(repeat.tasks):
            before = len(recording.launches)
            if segment := self._take_task(task):
                return segment
            if task is not repeat.tasks[-1] and len(recording.launches) > before:
                early_launches.append((index, len(recording.launches) - before))
        outputs = [self._values[value] for value in repeat.tasks[-1].node.outputs]
        tensors = [output for output in outputs if isinstance(output, Tensor)]
        # Where one buffer plays two parts, it is unclear which of another layer's should stand in for it.
        constants = {tensor.buffer for value in repeat.constants for tensor in tensors_in(self._value(value))}
        operands = set(given[: len(repeat.operands)])
        is_clear = constants.isdisjoint(given) and operands.isdisjoint(repeat.weights)
        if is_clear and len(tensors) == len(outputs) and key not in self._lowerings:
            self._lowerings[key] = CachedLowering.since(start, recording, given, tensors, early_launches)
        return None

    def _complete(self, task: Task, outputs: Sequence[Value]) -> None:
        assert len(outputs) == len(task.node.outputs)
        for index, value in enumerate(task.node.outputs):
            self._values[value], self._producers[value] = outputs[index], task
        self._position += 1

    @abstractmethod
    def _steer(self, task: Task, state: Any, results: Sequence[Value]) -> None:
        """Enter the body that a control op wants next, or take its outputs."""

    @abstractmethod
    def _leave_body(self) -> Segment | None: ...

    def _value(self, value: ir.Value) -> Value:
        """Shape arithmetic is evaluated only when something asks for its result."""
        if value in self._values:
            return self._values[value]
        fact = self._analysis.facts[value]
        tensor = self._analysis.constant(value) or evaluated(value.name or "", fact, self._sizes)
        # In a loop, late symbols change.
        if fact.data is None or fact.data.dtype != object or not late_symbols(fact.data.flat):
            self._values[value] = tensor
        return tensor

    def _unknown(self, wanted: Iterable[ir.Value]) -> list[ir.Value]:
        return [value for value in dict.fromkeys(wanted) if _data(self._value(value)) is None]

    def _step(self, task: Task) -> Step:
        node = task.node
        return Step(
            node.op_type,
            node.version,
            node.attributes,
            [None if value is None else self._value(value) for value in node.inputs],
            [value.name or "" for value in node.outputs],
            self._analysis.targets.of(node),
            recording=self._recording,
            label=node.label,
            output_dtypes=tuple([cast(DType, self._analysis.facts[value].dtype) for value in node.outputs]),
        )

    def _compute(self, task: Task) -> Sequence[Value]:
        if not (counted := self._start.counts and self._counted_sizes(task)):
            return self._fold_or_lower(task, meets_counts=False)
        if self._is_in_loop:
            raise _needing_fixed(counted)
        try:
            return self._fold_or_lower(task, meets_counts=True)
        except Exception as error:  # if the request is at fault, that recurs for its own counts
            raise _needing_fixed(counted) from error

    def _fold_or_lower(self, task: Task, meets_counts: bool) -> Sequence[Value]:
        node, op = task.node, task.op
        if meets_counts and (task.on_host or not op or (op.lower and not op.takes_runtime_sizes)):
            raise NeedsFixedLength
        has_runtime_size = self._start.lengths is not None and self._meets_runtime_sizes(task)
        if task.on_host is not None:
            inputs = {value: _data(self._value(value)) for value in node.reads}
            arrays = self._folder.by_cpu_provider(task, inputs, is_required=True) or ()
            named = zip(node.outputs, arrays, strict=True)
            return [None if x is None else Tensor.constant(value.name or "", x) for value, x in named]

        assert op is not None and self._provider is not None
        step = self._step(task)
        if task.shapes is not None and (self._subgraph.is_optimised or self._trusts_symbols):
            shapes = tuple(tuple([evaluate(size, self._sizes) for size in shape]) for shape in task.shapes)
        else:
            check_host_inputs(op, step)
            shapes = cast(_Shapes, tuple(op.shape(step))) if op.shape else ()
        step.output_shapes = shapes = tuple(map(settled, shapes)) if meets_counts else shapes
        check_shapes(shapes)
        if op.measure:
            step.measured = [tensor for value in node.captured for tensor in tensors_in(self._value(value))]
        is_required = task.role is not Role.DEVICE
        if meets_counts:
            if sizes := folded_sizes(op, step, is_required):
                self._assembler.folded.append(task)
                return [sizes]
        elif is_required or (op.fold and shapes and not has_runtime_size and _are_constants(step.inputs)):
            array = self._folder.by_entry(task, step, shapes[0], step.output_dtypes[0], is_required)
            if array is not None and (is_required or not self._has_overflowed(step, array)):
                self._assembler.folded.append(task)
                return [Tensor.constant(step.output_names[0], array)]
        if task.placement and self._concats.is_known(task.placement):
            step.destination = self._concats.destination(task.placement, step)
        if self._extended and op.appends:
            # Their rows were counted from symbolic shapes, which a failed guard makes wrong.
            planned = zip(map(self._extended.get, node.outputs), shapes, strict=False)
            step.extended = {n: x for n, (x, shape) in enumerate(planned) if x and x.shape == shape}
        outputs = self._provider.lower(op, step)
        if task.placement:
            self._concats.close(node.outputs[0])
        for index, output in enumerate(outputs if op.may_inplace and not step.has_own_inplace else ()):
            if isinstance(output, Tensor):
                step.allow_inplace(
                    output, [i for i, o in op.may_inplace if o == index and step.has(i)], index
                )
        self._assembler.attribute(node)
        return [each_tensor(output, _with_settled_shape) for output in outputs] if meets_counts else outputs

    def _has_overflowed(self, step: Step, folded: Array) -> bool:
        """Then a kernel computes it instead, which reports that."""
        if not (self._recording.checks_overflow and folded.dtype == FLOAT16 and np.isinf(folded).any()):
            return False
        return all(x is None or np.isfinite(x.data).all() for x in step.inputs)

    def _meets_runtime_sizes(self, task: Task) -> bool:
        """Whether it meets sizes that change between runs. Raises NeedsFixedLength if it cannot take them."""
        tensors = [tensor for value in task.node.reads for tensor in tensors_in(self._value(value))]
        sizes = [evaluate(size, self._sizes) for shape in task.shapes or () for size in shape]
        if RuntimeSize not in map(type, sizes) and not any(tensor.changes for tensor in tensors):
            return False
        if task.node.op_type in ORDERINGS and task.op and not any(x.has_runtime_size for x in tensors):
            return True  # on the host it has one answer for all lengths, or says where to divide them
        # A shape rule would compare them too loosely.
        has_shapes = task.shapes is not None or task.node.op_type == "Identity"
        if not (task.role is Role.DEVICE and task.op and task.op.takes_runtime_sizes and has_shapes):
            raise NeedsFixedLength
        return True

    def _pause_for_fallbacks(self) -> Segment:
        """Neighbouring CPU nodes pass values among themselves without visiting the device."""
        subgraph, first = self._subgraph, self._position
        while self._position < len(subgraph.tasks) and subgraph.tasks[self._position].role is Role.FALLBACK:
            self._position += 1
        tasks = subgraph.tasks[first : self._position]
        computed = dict.fromkeys(value for task in tasks for value in task.node.outputs)
        reads = dict.fromkeys(value for task in tasks for value in task.node.reads if value not in computed)
        yields = [value for value in computed if subgraph.last_use.get(value, -1) >= self._position]
        return self._finish(list(reads), tasks, yields)

    def _copy_if_needed(self, value: ir.Value, tensor: Tensor) -> Tensor:
        place = self._start.places.get(tensor.buffer, (Slot.CALLER, tensor.buffer.device_index))
        return self._copy(value, tensor) if place in self._copied_places else tensor

    def _copy(self, value: ir.Value, tensor: Tensor) -> Tensor:
        assert self._provider is not None
        name, label = value.name or "", f"the copy of {value.name!r}"
        if task := self._producers.get(value):
            name, label = task.node.name, task.node.label
        with blaming(label, InputError):
            step = Step("", 0, {}, (), (), self._target, recording=self._recording, label=label)
            copy = self._provider.copy(step, tensor)
        self._assembler.attribute_launches(label, name)
        return copy

    def _finish(
        self, reads: Sequence[ir.Value], tasks: Sequence[Task], yields: Sequence[ir.Value] | None
    ) -> Segment:
        start = self._start
        if start.lengths and yields is not None:
            raise NeedsFixedLength
        may_keep = not any(slot is Slot.RESULTS for slot, _ in self._copied_places)
        copies = OutputCopies(start, self._copy, self._folder.required, may_keep)
        results = copies.prepare(reads, self._value, start.on_device if yields is None else frozenset())
        why = "returned" if yields is None else "read later by the host"
        kept = {tensor.buffer: why for result in results for tensor in tensors_in(result)}
        if yields is None:
            segment = self._assemble(results, kept, copies.left_on_device)
            return replace(segment, lengths=start.lengths) if start.lengths else segment

        callers = (*self._callers, Caller(self._subgraph, self._position, None))
        carried, needed_later = still_needed(self._values, callers)
        segment = self._assemble(results, kept | needed_later, {})
        resume_at = replace(
            start,
            subgraph=self._subgraph,
            sizes=self._sizes,
            position=self._position,
            callers=tuple(self._callers),
            values=carried,
            trusts_symbols=self._trusts_symbols,
            places={buffer: place for buffer in needed_later if (place := segment.memory.places.get(buffer))},
            collected_bytes=self._recording.collected_bytes,
            cost=start.cost + segment.cost,
        )
        keyed = tuple(not tasks or value in self._analysis.wanted_on_host for value in yields)
        bounds = () if self._is_in_loop else tuple(map(self._bound, yields))
        freed = releases(tasks, yields)
        pause = Pause(tuple(reads), tuple(tasks), freed, tuple(yields), keyed, resume_at, bounds)
        return replace(segment, pause=pause)

    @property
    def _is_in_loop(self) -> bool:
        return any(_is_loop(caller.subgraph.tasks[caller.position]) for caller in self._callers)

    def _bound(self, value: ir.Value) -> int | None:
        """If it is what an op's `measure` has counted."""
        task = self._producers.get(value)
        if not (task and task.op) or task.op.measure or task.op.traits.counts is None:
            return None
        return most(cast(Tensor, self._value(task.node.reads[task.op.traits.counts])).size)

    def _assemble(
        self,
        results: tuple[Value, ...],
        kept: Mapping[Buffer, str],
        left_on_device: Mapping[Tensor, tuple[int, int] | None],
    ) -> Segment:
        segment = self._assembler.assemble(results, kept, self._inplace, left_on_device)
        if self._start.counts is None:
            return segment
        for launch in segment.launches:
            if RuntimeSize in map(type, (*launch.grid, *launch.block, launch.shared_bytes)):
                raise _needing_fixed([*launch.grid, *launch.block, launch.shared_bytes])
        for buffer in segment.constants:
            if buffer.holds_runtime_sizes and buffer.contents is not None and not buffer.nbytes:
                raise _needing_fixed(list(buffer.contents.flat))
        for tensor in segment.downloads:
            _ = tensor.extent  # binding asks for it, when no guard can be added any more
        return replace(segment, follows_counts=True)


def _is_loop(task: Task) -> bool:
    return bool(task.bodies) and task.node.op_type != "If"


def _needing_fixed(sizes: Sequence[int]) -> NeedsFixedLength:
    error = NeedsFixedLength()
    error.sizes = sizes
    return error


def _with_settled_shape(tensor: Tensor) -> Tensor:
    return tensor.view(settled(tensor.shape), tensor.strides) if tensor.has_runtime_size else tensor


def _are_constants(inputs: Iterable[Value]) -> bool:
    return all(x is None or (isinstance(x, Tensor) and x.buffer.contents is not None) for x in inputs)


def _data(value: Value) -> Array | None:
    return value.data if isinstance(value, Tensor) else None
