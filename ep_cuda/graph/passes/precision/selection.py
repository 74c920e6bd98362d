"""Selects the tasks that run in a half type: the GEMMs, and what carries a result from one to the next."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ep_cuda.core.dtypes import FLOAT32
from ep_cuda.graph.ir.facts import Origin, Role, Task, with_nested
from ep_cuda.graph.ir.model import Model, Node
from ep_cuda.graph.passes.precision.dataflow import (
    Facts,
    FloatUse,
    Need,
    before_gemms,
    before_quantised_norms,
    float_uses,
    needs_of,
    running_sums,
    sharing_elements,
)
from ep_cuda.graph.passes.precision.kv_caches import LayerCaches, find_layer_caches
from ep_cuda.graph.passes.precision.narrowing import Narrowing
from ep_cuda.graph.passes.precision.ranges import Ranges


class Selection(NamedTuple):
    tasks: set[Task]
    caches: set[ir.Value]  # see Narrowed
    held: set[ir.Value]  # those of them that are halves
    widened: list[tuple[Node, str]]  # see Narrowed


def narrowed_inputs(task: Task, facts: Facts) -> dict[int, ir.Value]:
    """By position, the inputs that are halves if the task runs in it."""
    on_host, stay_float32 = task.op.host_inputs if task.op else (), task.node.traits.stay_float32
    return {
        index: value
        for index, value in enumerate(task.node.inputs)
        if value and index not in on_host and index not in stay_float32 and facts[value].dtype == FLOAT32
    }


def select_half_tasks(
    model: Model,
    tasks: Sequence[Task],
    facts: Facts,
    has_kernel: Callable[[Task], bool],
    narrowing: Narrowing,
    kept: Collection[Task],
) -> Selection:
    uses = list(float_uses(tasks, facts))
    barred = _overflowing(uses, narrowing.overflowed) | dict.fromkeys(kept, "keep_float32 names it")
    selector = _Selector(uses, model.returned, facts, has_kernel, narrowing)
    holdable = _holdable(model, tasks, facts) & selector.for_gemms if narrowing.holds_caches else set()
    selected, held = selector.select(holdable, barred)
    lost = selector.select(holdable, ())[0] - selected if barred else ()
    beside = "it lies beside nodes that were widened"
    widened = [(t.node, barred.get(t, beside)) for t in with_nested(tasks) if t in lost]
    return Selection(selected, selector.for_gemms, held, widened)


def _overflowing(uses: Sequence[FloatUse], names: Collection[str]) -> dict[Task, str]:
    """Those that read or write a value that is too large, each with a reason."""
    touched = {use.task: (*use.task.node.outputs, *use.inputs) for use in uses if names and use.task}
    found = sharing_elements(uses, [v for values in touched.values() for v in values if v.name in names])
    return {
        task: f"'{found[value].name}' overflowed float16"
        for task, values in touched.items()
        for value in reversed(values)
        if value in found
    }


def _holdable(model: Model, tasks: Sequence[Task], facts: Facts) -> set[ir.Value]:
    """The values whose type can change: no loop carries them, and no other provider makes them."""
    values = [port.value for port in model.inputs.values() if port.value not in model.constants]
    for task in with_nested(tasks):
        if task.role is Role.DEVICE and (not task.bodies or task.node.op_type == "If"):
            values += task.node.outputs
    return {v for v in values if facts[v].dtype == FLOAT32 and facts[v].type.is_tensor}


class _Selector:
    def __init__(
        self,
        uses: Sequence[FloatUse],
        returned: Collection[ir.Value],
        facts: Facts,
        has_kernel: Callable[[Task], bool],
        narrowing: Narrowing,
    ) -> None:
        self._uses, self._returned, self._facts, self._has_kernel = uses, returned, facts, has_kernel
        self._caches, self._needs = find_layer_caches(uses, returned, facts), needs_of(uses, facts)
        self._ranges, self._lacks_range = Ranges(uses, facts, self._needs), narrowing.lacks_range
        self._sums = set() if narrowing.lacks_range else running_sums(uses, facts)
        self._feed_gemms = before_gemms(uses) | before_quantised_norms(uses)
        # What grows like a KV cache but reaches no GEMM, such as the samples so far, would only lose digits.
        self.for_gemms = {
            value for layer in self._caches if layer.values & self._feed_gemms for value in layer.values
        }

    def select(self, holdable: set[ir.Value], barred: Collection[Task]) -> tuple[set[Task], set[ir.Value]]:
        """With the KV caches that are halves: those on which every task is safe."""
        held, excluded = list[LayerCaches](), set(barred)
        use_of = {use.task: use for use in self._uses}
        for layer in self._caches:
            if layer.values <= holdable and all(self._is_safe(use_of[task], barred) for task in layer.tasks):
                held.append(layer)
            else:
                excluded |= layer.tasks
        values = {value for layer in held for value in layer.values}
        given = {task for layer in held for task in layer.tasks}
        given |= set(self._after_head_norms(given, excluded))
        selected = set(self._from_gemm_to_gemm(given, excluded))
        # A move that only halves read takes halves, so that the Cast meets the op that computes them.
        read_as_float32 = set(self._returned) - values
        for use in reversed(self._uses):
            task, is_for_halves = use.task, read_as_float32.isdisjoint(use.outputs)
            if task and use.traits.moves and is_for_halves and self._is_safe(use, excluded):
                selected.add(task)
            narrowed = narrowed_inputs(task, self._facts).values() if task and task in selected else ()
            read_as_float32.update(set(use.inputs).difference(narrowed, values))
        return selected, values

    def _after_head_norms(self, on_caches: Collection[Task], excluded: Collection[Task]) -> Iterator[Task]:
        """Q and K go on as halves from a norm that is spelled out, as they do from one that is an op."""
        wanted, normalised = set[ir.Value](), set[ir.Value]()
        for use in reversed(self._uses if on_caches else ()):
            if use.task in on_caches or not (use.is_gemm or wanted.isdisjoint(use.outputs)):
                wanted.update(use.inputs)
        for use in self._uses:
            if not use.task or use.is_gemm or wanted.isdisjoint(use.outputs):
                continue
            reads_norm = not normalised.isdisjoint(use.inputs)
            is_affine = sum(self._facts[v].origin is not Origin.CONSTANTS for v in use.inputs) == 1
            if self._ranges.normalises(use) or (reads_norm and is_affine and not use.traits.moves):
                normalised.update(use.outputs)
            elif reads_norm and (use.traits.moves or use.traits.half_safe) and self._is_safe(use, excluded):
                yield use.task

    def _from_gemm_to_gemm(self, given: Collection[Task], excluded: Collection[Task]) -> Iterator[Task]:
        """After the last GEMM float32 costs little, and the outputs need it anyway."""
        halves, facts = set[ir.Value](), self._facts

        def gains(use: FloatUse, task: Task) -> bool:
            if use.is_gemm:
                return facts[task.node.outputs[0]].origin is Origin.DATA
            follows_half = not halves.isdisjoint(use.inputs)
            if use.traits.follows_half:
                return follows_half
            is_lookup = use.traits.looks_up and any(facts[value].origin < Origin.DATA for value in use.inputs)
            is_between = not self._feed_gemms.isdisjoint(use.outputs)
            return (use.traits.moves or use.traits.half_safe) and is_between and (follows_half or is_lookup)

        for use in self._uses:
            if (task := use.task) and (task in given or (gains(use, task) and self._is_safe(use, excluded))):
                halves.update(use.outputs)
                yield task

    def _is_safe(self, use: FloatUse, excluded: Collection[Task]) -> bool:
        task, facts, ranges = use.task, self._facts, self._ranges
        assert task is not None
        node, operands = task.node, list(narrowed_inputs(task, facts).values())
        if task.role is not Role.DEVICE or not operands or task in excluded:
            return False
        # What a GEMM gives cannot be had any better, short of running the GEMM in float32.
        tolerated = Need.RANGE if use.is_gemm else Need.NOTHING
        most_outputs = node.traits.half_outputs
        return (
            all(self._needs.get(value, Need.NOTHING) <= tolerated for value in use.outputs)
            and all(facts[value].type.is_tensor for value in operands)
            and all(facts[value].dtype == FLOAT32 for value in use.outputs)
            and all(map(ranges.fits, use.outputs))
            and ranges.operands_fit(use, operands)
            and not (self._lacks_range and ranges.has_tiny_factor(use))
            and self._sums.isdisjoint(use.outputs)
            and not (most_outputs and any(value.name for value in node.outputs[most_outputs:]))
            and self._has_kernel(task)
        )
