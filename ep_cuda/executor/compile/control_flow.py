"""Follows control flow while a segment is built.

A branch that is taken is inlined and a loop is unrolled, so the planner reuses buffers across iterations as
it does across nodes.
"""

from collections.abc import Sequence
from typing import Any

from ep_cuda.core.errors import InputError
from ep_cuda.core.runtime_sizes import NeedsFixedLength
from ep_cuda.core.tensor import Value
from ep_cuda.executor.compile.specialiser import Specialiser
from ep_cuda.executor.program.resume import Caller
from ep_cuda.executor.program.segments import Segment
from ep_cuda.graph.ir.facts import Task, blaming
from ep_cuda.registry.base.op import Visit

# A loop's segment ends after this many launches or iterations, so that a long loop needs bounded memory.
_LONGEST_UNROLLING = 2048


class ControlFlowSpecialiser(Specialiser):
    def _steer(self, task: Task, state: Any, results: Sequence[Value]) -> None:
        assert task.op and task.op.control
        if self._start.lengths and task.node.op_type != "If":
            raise NeedsFixedLength
        with blaming(task.node.label, InputError):
            outcome = task.op.control.advance(self._step(task), state, results)
        self._assembler.attribute(task.node)
        if not isinstance(outcome, Visit):
            self._complete(task, outcome[: len(task.node.outputs)])
            return
        before = len(self._sizes), self._trusts_symbols
        self._callers.append(Caller(self._subgraph, self._position, outcome.state, *before))
        self._enter(self._subgraph.bodies[task, outcome.body])
        self._assembler.body_tasks += 1 + len(self._subgraph.tasks)
        self._values.update(zip(task.node.bodies[outcome.body].inputs, outcome.inputs, strict=True))

    def _leave_body(self) -> Segment | None:
        body, caller = self._subgraph, self._callers[-1]
        task = caller.subgraph.tasks[caller.position]
        if unknown := self._unknown(task.host_results):
            return self._finish(unknown, (), unknown)
        if self._visits and max(self._visits, len(self._recording.launches)) >= _LONGEST_UNROLLING:
            return self._finish((), (), ())
        self._visits += 1
        results = [None if value is None else self._value(value) for value in body.results]
        for value in body.computed:
            self._values.pop(value, None)
        while len(self._sizes) > caller.bindings:  # the next visit binds the body's symbols anew
            self._sizes.popitem()
        self._callers.pop()
        self._trusts_symbols = caller.trusts_symbols
        self._subgraph, self._position = caller.subgraph, caller.position
        self._steer(task, caller.state, results)
        return None
