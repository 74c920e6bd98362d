"""The part of a model, or of a control op's body, that some outputs need."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ep_cuda.core.sizes import Bindings, size_key
from ep_cuda.executor.analysis.analysis import Analysis
from ep_cuda.executor.analysis.repeated_layers import find_repeats
from ep_cuda.graph.ir.facts import Role, Task


class Subgraph:
    def __init__(
        self,
        analysis: Analysis,
        every_task: Sequence[Task],
        results: Sequence[ir.Value | None],
        unfused: Sequence[Task] | None = None,
    ) -> None:
        """A result that nothing needs is None. With `unfused`, the passes made the tasks of these."""
        self.results, outputs = results, [value for value in results if value is not None]
        self.analysis, self.unfused, self.is_optimised = analysis, unfused, unfused is not None
        self.outputs, self.tasks = tuple(outputs), _needed(every_task, outputs)
        assumed = () if unfused is None else (*_needed(unfused, outputs), *self.tasks)
        self._guards = list({(size_key(g.size), g.relation): g for t in assumed for g in t.guards}.values())
        # The position of the last task that needs a value at all, and of the last that needs its elements.
        self.last_use: dict[ir.Value, int] = {}
        self.last_read: dict[ir.Value, int] = {}
        # By op type, the values for which the host must wait.
        self.awaited: dict[str, set[ir.Value]] = defaultdict(set)
        self.bodies: dict[tuple[Task, str], Subgraph] = {}
        for position, task in enumerate(self.tasks):
            self.last_use |= dict.fromkeys(task.node.reads, position)
            if task.reads_elements:
                self.last_read |= dict.fromkeys(task.node.reads, position)
            self.awaited[task.node.op_type].update(analysis.awaited(task))
        for uses in (self.last_use, self.last_read):
            uses |= dict.fromkeys(outputs, len(self.tasks))
        for task in self.tasks:
            for name, body in task.bodies.items():
                wanted: Sequence[ir.Value | None] = task.node.bodies[name].outputs
                if task.node.op_type == "If":  # a loop's results may be needed by its next iteration
                    pairs = zip(wanted, task.node.outputs, strict=False)
                    wanted = [inner if outer in self.last_use else None for inner, outer in pairs]
                plain = task.unfused.bodies[name] if task.unfused else None
                self.bodies[task, name] = Subgraph(analysis, body, wanted, plain)
        self.repeats = find_repeats(self.tasks, self.last_use, analysis) if self.is_optimised else {}
        self.computed = [value for task in self.tasks for value in task.node.outputs]

    def fitted(self, sizes: Bindings, trusts_symbols: bool = True) -> "Subgraph":
        """This one if the sizes are as the passes assumed, and else the one without their work."""
        if not self.is_optimised or (trusts_symbols and all(guard.holds(sizes) for guard in self._guards)):
            return self
        return self._plain

    @functools.cached_property
    def _plain(self) -> "Subgraph":
        return Subgraph(self.analysis, self.unfused or (), self.results)

    def all_tasks(self) -> Iterator[Task]:
        """Those of its bodies too."""
        yield from self.tasks
        for body in self.bodies.values():
            yield from body.all_tasks()

    def fallbacks(self) -> list[Task]:
        return [task for task in self.all_tasks() if task.role is Role.FALLBACK]


def _needed(every_task: Sequence[Task], outputs: Sequence[ir.Value]) -> list[Task]:
    needed, tasks = set(outputs), []
    for task in reversed(every_task):
        if not needed.isdisjoint(task.node.outputs):
            needed.update(task.node.reads)
            tasks.append(task)
    return tasks[::-1]
