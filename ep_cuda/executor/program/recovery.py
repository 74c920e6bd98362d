"""How a program goes on where an assumption fails at a binder, after fused tasks have run already.

The unfused tasks take over, from those of the model's own values that the fused ones have computed by then.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from ep_cuda.graph.ir.facts import Role, Task


class Recovery:
    def __init__(self, fused: Sequence[Task], unfused: Sequence[Task], outputs: Sequence[ir.Value]) -> None:
        """Positions are among `fused`, which has each binder of `unfused`."""
        never, unfused = len(fused), list(_sharing_counts(unfused, fused))
        computed = {value: position for position, task in enumerate(fused) for value in task.node.outputs}
        self._binders = [position for position, task in enumerate(fused) if task.binds]
        # A value serves after this position: it is computed, and the outlines behind it are confirmed.
        self._ready: dict[ir.Value, int] = {}
        confirmed: dict[ir.Value, int] = {}
        for task in unfused:
            last = max((confirmed.get(value, -1) for value in task.node.reads), default=-1)
            for value in task.node.outputs:
                position = -1 if task.role is Role.SYMBOLIC else computed.get(value, never)
                self._ready[value] = max(position, last)
                confirmed[value] = self._ready[value] if task.binds else last
        # The last position at which a failure makes a task run, or needs a value, or its elements.
        self._runs_until: dict[Task, int] = {}
        self._used_until, self._read_until = dict.fromkeys(outputs, never), dict[ir.Value, int]()
        for task in reversed(unfused):
            until = max(min(self._used_until.get(v, -1), self._ready[v]) for v in task.node.outputs)
            self._runs_until[task] = until
            for ends in (self._used_until, self._read_until)[: 1 + task.reads_elements]:
                ends |= {value: max(ends.get(value, -1), until) for value in task.node.reads}

    def tasks_from(self, position: int) -> list[Task]:
        return [task for task, until in reversed(self._runs_until.items()) if position <= until]

    def kept(self, elements: bool) -> Iterator[tuple[ir.Value, int]]:
        """Each value that a failure would take up, or whose elements it would, with the last such binder."""
        for value, until in (self._read_until if elements else self._used_until).items():
            count = bisect.bisect_right(self._binders, until)
            if count and self._binders[count - 1] > self._ready.get(value, -1):
                yield value, self._binders[count - 1]


def _sharing_counts(unfused: Sequence[Task], fused: Sequence[Task]) -> Iterator[Task]:
    """Tasks that share a count when fused do so here too, since each further count is a wait.

    They must count the very same values. Others may be equal only by the assumption that has failed.
    """
    shared = {task.node.outputs[0]: task.node.captured for task in fused if task.op and task.op.measure}
    earlier: dict[ir.Value, Task] = {}
    for task in unfused:
        captured = shared.get(task.node.outputs[0])
        first = earlier.get(captured[0]) if captured and captured != task.node.captured else None
        if first and first.node.inputs == task.node.inputs:
            task = replace(task, node=replace(task.node, captured=first.node.outputs))
        earlier[task.node.outputs[0]] = task
        yield task
