"""Follows control flow while a segment is built. See docs/contributing/control-flow.md.

A body whose shapes stay the same is lowered once, and the device repeats or skips it. Otherwise the branch
that is taken is inlined and a loop is unrolled.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir

from ep_cuda.core.errors import InputError, OutOfMemoryError
from ep_cuda.core.runtime_sizes import NeedsFixedLength
from ep_cuda.core.sizes import Undecided
from ep_cuda.core.tensor import Tensor, Value, next_serial
from ep_cuda.executor.analysis.repeatable_loops import describe_body
from ep_cuda.executor.compile.concat_outputs import ConcatOutputs
from ep_cuda.executor.compile.specialiser import Specialiser
from ep_cuda.executor.program.resume import Caller
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.program.subgraph import Subgraph
from ep_cuda.graph.ir.facts import Role, Task, blaming
from ep_cuda.registry.base.op import Visit
from ep_cuda.registry.control.bodies import Bodies, DeviceControl, Ending, LoopBody, NeedsHost, Suspension

# A loop's segment ends after this many launches or iterations, so that a long loop needs bounded memory.
_LONGEST_UNROLLING = 2048
# The most bytes for rows that a loop may never fill, and for one tensor of a body that may never run.
_SPARE_ROW_BYTES, _SPARE_TENSOR_BYTES = 4 << 20, 256 << 20
_SHARE_OF_LIMIT = 32  # each is at most this part of a memory_limit


class _Waiting(NamedTuple):
    """A caller's state while the host reads a loop's number of iterations."""

    resume: Callable[..., Ending]


class ControlFlowSpecialiser(Specialiser):
    # While a body is lowered for the device: the visits before the outermost such body.
    _visits_outside: int | None = None

    def _take_task(self, task: Task) -> Segment | None:
        if self._visits_outside is not None and task.role is Role.STATIC and task.reads_elements:
            task = self._for_device(task) if self._unknown(task.node.reads) else task
        if task.bodies and (ending := self._try_on_device(task, None, ())) is not None:
            return self._end(task, ending)
        return super()._take_task(task)

    def _steer(self, task: Task, state: Any, results: Sequence[Value]) -> None:
        assert task.op and task.op.control
        if self._start.lengths and task.node.op_type != "If":
            raise NeedsFixedLength
        with blaming(task.node.label, InputError):
            outcome = task.op.control.advance(self._step(task), state, results)
        self._assembler.attribute(task.node)
        if isinstance(outcome, Visit):
            self._enter_body(task, outcome)
        else:
            self._complete(task, outcome[: len(task.node.outputs)])

    def _leave_body(self) -> Segment | None:
        caller, results = self._callers[-1], self._results()
        task = caller.subgraph.tasks[caller.position]
        if isinstance(caller.state, _Waiting):
            return self._resume(task, caller.state, results)
        unknown, go_back = self._unknown(task.host_results), self._return_to_caller()
        if (ending := self._try_on_device(task, caller.state, results)) is not None:
            return self._end(task, ending)
        if self._visits_outside is None:
            is_long = self._visits and max(self._visits, len(self._recording.launches)) >= _LONGEST_UNROLLING
        else:
            is_long = self._visits - self._visits_outside >= _LONGEST_UNROLLING
        if unknown or is_long:
            go_back()
            return self._finish(unknown, (), unknown)
        self._visits += 1
        self._steer(task, caller.state, results)
        return None

    def _finish(
        self, reads: Sequence[ir.Value], tasks: Sequence[Task], yields: Sequence[ir.Value] | None
    ) -> Segment:
        if self._visits_outside is None:
            return super()._finish(reads, tasks, yields)
        if tasks:
            raise NeedsHost(f"{tasks[0].node.label} runs on the CPU")
        raise NeedsHost(f"the host must read {reads[0].name!r}" if reads else "a loop inside it is unrolled")

    def _call(self, state: Any) -> None:
        before = len(self._sizes), self._trusts_symbols
        self._callers.append(Caller(self._subgraph, self._position, state, *before))

    def _enter_body(self, task: Task, visit: Visit) -> None:
        self._call(visit.state)
        self._enter(self._callers[-1].subgraph.bodies[task, visit.body])
        self._assembler.body_tasks += 1 + len(self._subgraph.tasks)
        self._values.update(zip(task.node.bodies[visit.body].inputs, visit.inputs, strict=True))

    def _results(self) -> list[Value]:
        return [None if value is None else self._value(value) for value in self._subgraph.results]

    def _return_to_caller(self) -> Callable[[], None]:
        """What it returns goes back to the end of the body."""
        body, position, trusts_symbols = self._subgraph, self._position, self._trusts_symbols
        caller, values, sizes = self._callers.pop(), self._values, self._sizes
        results = {value: values[value] for value in body.outputs if value in values}
        for value in body.computed:
            values.pop(value, None)
        # The next visit binds the body's symbols anew.
        bound = [sizes.popitem() for _ in range(len(sizes) - caller.bindings)]
        self._subgraph, self._position = caller.subgraph, caller.position
        self._trusts_symbols = caller.trusts_symbols

        def go_back() -> None:
            self._callers.append(caller)
            self._subgraph, self._position, self._trusts_symbols = body, position, trusts_symbols
            values.update(results)
            sizes.update(reversed(bound))

        return go_back

    def _try_on_device(self, task: Task, state: Any, results: Sequence[Value]) -> Ending | None:
        """None if the host should or must follow it. Then nothing has been recorded."""
        control = task.op and task.op.control
        if not isinstance(control, DeviceControl) or not self._may_stay_on_device(task):
            return None
        assembler, depth, visits = self._assembler, len(self._callers), self._visits
        roll_back = assembler.checkpoint()
        try:
            with blaming(task.node.label, InputError):
                return control.on_device(self._step(task), state, results, self._bodies(task))
        # A body that never runs may be invalid for these sizes. One that does run will say so itself.
        except (InputError, OutOfMemoryError, Undecided, NeedsFixedLength) as error:
            why = str(error) if isinstance(error, NeedsHost) else "a subgraph cannot be planned ahead"
        while len(self._callers) > depth:
            self._return_to_caller()
        roll_back()
        self._visits = visits
        assembler.inlined[task.node] = why
        return None

    def _may_stay_on_device(self, task: Task) -> bool:
        if task.node.op_type == "If":
            # The host would only wait a little later.
            is_awaited = not self._analysis.wanted_on_host.isdisjoint(task.node.outputs)
            if is_awaited and self._visits_outside is None:
                return False
        elif self._start.lengths:
            return False
        if self._start.lengths and not self._subgraph.is_optimised:
            return False
        read = (self._values.get(value) for value in task.node.reads)
        if any(tensor.changes for tensor in read if isinstance(tensor, Tensor)):
            return False
        # A KV cache that grows where it lies would be copied out of the body.
        return not self._extended or self._extended.keys().isdisjoint(
            value
            for name in task.bodies
            for inner in self._subgraph.bodies[task, name].all_tasks()
            for value in inner.node.outputs
        )

    def _bodies(self, task: Task) -> Bodies:
        wanted = {n for n, value in enumerate(task.node.outputs) if value in self._subgraph.last_use}
        lower = functools.partial(self._lower_body, task)
        return Bodies(lower, wanted, self._spare(_SPARE_ROW_BYTES), self._describe(task))

    @functools.cached_property
    def _describe(self) -> Callable[[Task], LoopBody]:
        return functools.cache(functools.partial(describe_body, facts=self._analysis.facts))

    def _spare(self, nbytes: int) -> int:
        limit = self._analysis.memory_limit
        return nbytes if limit is None else min(nbytes, limit // _SHARE_OF_LIMIT)

    def _lower_body(self, task: Task, name: str, inputs: Sequence[Value], may_not_run: bool) -> list[Value]:
        first, serial, depth = len(self._recording.launches), next_serial(), len(self._callers) + 1
        outer = self._visits_outside, self._concats
        self._assembler.attribute(task.node)
        self._enter_body(task, Visit(name, inputs, None))
        self._visits_outside = self._visits if outer[0] is None else outer[0]
        self._concats = ConcatOutputs(self._sizes, self._extended)
        try:
            while len(self._callers) > depth or self._position < len(self._subgraph.tasks):
                self._advance()
        finally:
            self._visits_outside, self._concats = outer
        results = self._results()
        self._return_to_caller()
        for launch in self._recording.launches[first:] if may_not_run else ():
            if launch.kernel.source.is_users:
                raise NeedsHost("a registered op's kernel may not suit a subgraph that never runs")
            if any(b.serial > serial and b.nbytes > self._spare(_SPARE_TENSOR_BYTES) for b in launch.buffers):
                raise NeedsHost("a subgraph that may never run needs much memory")
        return results

    def _for_device(self, task: Task) -> Task:
        """It follows from an iteration's number, which the host knows only while it unrolls."""
        if task.op is None:
            raise NeedsHost(f"{task.node.label} runs on the CPU")
        return replace(task, role=Role.DEVICE, on_host=None)

    def _end(self, task: Task, ending: Ending) -> Segment | None:
        self._assembler.attribute(task.node)
        self._assembler.inlined.pop(task.node, None)
        if not isinstance(ending, Suspension):
            self._complete(task, ending[: len(task.node.outputs)])
            return None
        # It waits at the end of an empty body, whose results therefore outlast the segment.
        number = task.node.bodies["body"].inputs[0]
        kept = [ir.Value(name=f"value {n} of {task.node.label}") for n in range(len(ending.values))]
        self._call(_Waiting(ending.resume))
        self._subgraph, self._position = Subgraph(self._analysis, (), [number, *kept]), 0
        self._values.update(zip(self._subgraph.outputs, [ending.iterations, *ending.values], strict=True))
        return self._finish([number], (), [number])

    def _resume(self, task: Task, waiting: _Waiting, results: Sequence[Value]) -> Segment | None:
        number, *values = results
        assert isinstance(number, Tensor) and number.data is not None
        for value in self._subgraph.outputs:
            del self._values[value]
        self._return_to_caller()
        with blaming(task.node.label, InputError):
            ending = waiting.resume(self._step(task), number.data.item(), values, self._bodies(task))
        return self._end(task, ending)
