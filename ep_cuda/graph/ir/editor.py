"""The tasks of one graph, as a pass sees and changes them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ep_cuda.core.dtypes import INT64, Array, DType, ValueType
from ep_cuda.core.mapped import release_pages
from ep_cuda.core.sizes import Condition, Shape, is_late_symbol, late_symbols
from ep_cuda.graph.ir.facts import Fact, Origin, Refusal, Role, Targets, Task, call_on, is_fixed
from ep_cuda.graph.ir.model import Node
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.compose import definition
from ep_cuda.registry.base.op import Op

# Records the facts of a node's outputs, and makes its task unless they are constants.
Infer = Callable[[Node, Op | None], Task | None]
# The one output of a standard op for these inputs, which may have any shapes, by the CPU provider.
Evaluate = Callable[[Node, Sequence[Array | None]], Array]
# Rewiring takes time for each input, so a task with more is rewired once for each pass.
_MOST_INPUTS_REWIRED_AT_ONCE = 64
_SIZES = Op(name="Sizes", since=1, dtypes=(), shape=None, lower=None)


class Editor:
    """A pass adds tasks, which may take over the outputs of others. What nothing needs then goes.

    A pass may rely on the symbolic shapes: inputs that break a guard take the tasks as they were before.
    It must not change the facts of an existing value, which those tasks share.
    """

    def __init__(
        self,
        tasks: Iterable[Task],
        returned: Collection[ir.Value],
        facts: dict[ir.Value, Fact],
        infer: Infer,
        evaluate: Evaluate,
        targets: Targets,
    ) -> None:
        self.facts, self.evaluate, self.target, self._targets = facts, evaluate, targets.usual, targets
        self.refusals: dict[tuple[str, str], Refusal] = {}  # by node and fusion
        self._returned, self._infer = frozenset(returned), infer
        self._positions: dict[Task, int] = {}
        self._producers: dict[ir.Value, Task] = {}
        self._readers: dict[ir.Value, dict[Task, None]] = defaultdict(dict)
        self._fixed: set[ir.Value] = set()  # computed on the host, once for each program
        self._computed: set[ir.Value] = set()  # by any task, though it may have gone since
        self._made: set[ir.Value] = set()  # the constants of passes
        self._postponed: dict[Task, dict[ir.Value | None, ir.Value]] = defaultdict(dict)
        tasks = list(tasks)
        self._unfused = {value: task for task in tasks for value in task.node.outputs}
        self._binders: dict[str, Task] = {}  # the first of each late symbol
        for position, task in enumerate(map(replace, tasks)):
            self._insert(task, position)
            if task.binds and task.shapes:
                for size in filter(is_late_symbol, task.shapes[0]):
                    self._binders.setdefault(repr(size), task)
        self.tidy()

    def __iter__(self) -> Iterator[Task]:
        """The tasks as of the last `tidy`, in order, except those that have gone since."""
        return (task for task in self._order if task in self._positions)

    def __reversed__(self) -> Iterator[Task]:
        return (task for task in reversed(self._order) if task in self._positions)

    def position(self, task: Task) -> int:
        return self._positions[task]

    def call(self, task: Task) -> Call:
        return call_on(self.facts, task.node, self._targets.of(task.node))

    def dtype(self, value: ir.Value) -> DType:
        dtype = self.facts[value].dtype
        assert dtype is not None
        return dtype

    def shape(self, value: ir.Value) -> Shape | None:
        return self.facts[value].shape

    def array(self, value: ir.Value | None) -> Array | None:
        """The elements of a constant."""
        data = None if value is None else self.facts[value].data
        return None if data is None or data.dtype == object else data

    def is_on_device(self, task: Task) -> bool:
        """Whether each run launches or views something for it."""
        is_plain = task.role is Role.DEVICE and not (task.bodies or task.binds)
        return is_plain and self._fixed.isdisjoint(task.node.outputs)

    def is_op(self, task: Task, *op_types: str) -> bool:
        """Whether it is one of these standard ops, on the device."""
        node = task.node
        return not node.domain and node.op_type in op_types and self.is_on_device(task)

    def is_returned(self, value: ir.Value) -> bool:
        return value in self._returned

    def producer(self, value: ir.Value | None, *op_types: str) -> Task | None:
        task = None if value is None else self._producers.get(value)
        return task if task and (not op_types or self.is_op(task, *op_types)) else None

    def readers(self, value: ir.Value) -> list[Task]:
        return list(self._readers[value])

    def only_reader(self, value: ir.Value, *op_types: str) -> Task | None:
        """The task that reads the value, if nothing else needs it."""
        if value in self._returned or len(self._readers[value]) != 1:
            return None
        (task,) = self._readers[value]
        return task if not op_types or self.is_op(task, *op_types) else None

    def constant(self, array: Array, name: str, order: Sequence[int] | None = None) -> ir.Value:
        """`order` lists its axes as they are to lie in memory, outermost first."""
        release_pages(array.nbytes)
        value = ir.Value(name=name)
        self.facts[value] = Fact(ValueType(array.dtype), Origin.CONSTANTS, array.shape, array, order)
        self._made.add(value)
        return value

    def discard(self, values: Iterable[ir.Value | None]) -> None:
        """Free those that are constants of a pass and have no reader left. No pass may use them again."""
        for value in self._made.intersection(values):
            if not self._is_needed(value):
                self._made.remove(value)
                del self.facts[value]

    def sizes(self, shape: Shape) -> ir.Value:
        """A list of sizes, such as the target of a Reshape."""
        if is_fixed(shape):
            return self.constant(np.array(shape, INT64), "sizes")
        value = ir.Value(name="sizes")
        self.facts[value] = Fact(ValueType(INT64), Origin.SIZES, (len(shape),), np.array(shape, object))
        if binders := [self._binders[name] for name in late_symbols(shape) if name in self._binders]:
            node = replace(binders[0].node, outputs=(value,))
            task = after_binders(node, [binder.node.outputs[0] for binder in binders])
            self._insert(task, max(map(self.position, binders)))
        return value

    def add(
        self,
        op_type: str,
        *inputs: ir.Value | Array | None,
        like: Task,
        outputs: int | Sequence[ir.Value] = 1,
        absorbs: Iterable[Task] = (),
        **attributes: Any,
    ) -> list[ir.Value]:
        """A standard op at its newest version, with the name of `like` and near its place.

        `outputs` is a number of new values, or else existing ones, which their producers give up.
        """
        node = as_standard(self._node(like, inputs, outputs, absorbs), op_type, **attributes)
        self._put(node, None, like)
        return list(node.outputs)

    def add_fused(
        self,
        op: Op,
        *inputs: ir.Value | Array | None,
        like: Task,
        outputs: int | Sequence[ir.Value] = 1,
        absorbs: Iterable[Task] = (),
    ) -> Task:
        """As `add`, for an entry that no model can name. Its rules see the attributes of `like`."""
        task = self._put(replace(self._node(like, inputs, outputs, absorbs), domain=FUSED), op, like)
        assert task is not None
        return task

    def add_copy(
        self, task: Task, inputs: Sequence[ir.Value | Array | None], outputs: int | Sequence[ir.Value] = 1
    ) -> list[ir.Value]:
        """As `add`, for the task's own op on inputs of other types or shapes, which its entry must take."""
        node = self._node(task, inputs, outputs, ())
        self._put(node, task.op, task)
        return list(node.outputs)

    def assume(self, task: Task, condition: Condition | bool) -> bool:
        """Whether a pass may rely on it, as a guard of the model's node that has the task's result."""
        call, node = self.call(task), self._unfused.get(task.node.outputs[0])
        holds = call.assume(condition)
        if node:
            node.guards = (*node.guards, *call.guards)
        return holds and bool(node or not call.guards)

    def note(self, task: Task, notes: Mapping[str, object]) -> None:
        """Give a task attributes that no schema admits, for its entry to read."""
        task.node = replace(task.node, attributes={**task.node.attributes, **notes})

    def refuse(self, task: Task, fusion: str, reason: str) -> None:
        """Tell `explain` of a near miss: the pattern is there, but a limit or another reader is in the way.

        `fusion` is the pass as the docs name it. `reason` is a clause: "its heads are wider than 256".
        """
        node = task.node
        self.refusals[node.name, fusion] = Refusal(node.name, node.op_type, fusion, reason)

    def rewire(
        self, task: Task, inputs: Sequence[ir.Value | None], captured: Sequence[ir.Value] = ()
    ) -> None:
        """Give a task other inputs of the same types and shapes, and perhaps other values to capture."""
        before = task.node.reads
        task.node = replace(task.node, inputs=tuple(inputs), captured=tuple(captured) or task.node.captured)
        for value in task.node.reads:
            self._readers[value][task] = None
        self._release(task, set(before).difference(task.node.reads))

    def substitute(self, value: ir.Value, equal: ir.Value) -> None:
        """Have the readers of a task's output read another value, at the latest after the next `tidy`."""
        readers = self.readers(value)
        is_needed_by_name = value in self._returned or any(value in task.node.captured for task in readers)
        for task in readers:
            if len(task.node.inputs) > _MOST_INPUTS_REWIRED_AT_ONCE:
                self._postponed[task][value] = equal
            else:
                self.rewire(task, [equal if found is value else found for found in task.node.inputs])
        if is_needed_by_name:
            self.add("Identity", equal, like=self._producers[value], outputs=[value])

    def tidy(self) -> None:
        """Drop what nothing needs, and order the rest. The pipeline does this after each pass."""
        while self._postponed:
            task, equals = self._postponed.popitem()
            if task in self._positions:
                left = {a: b for a, b in equals.items() if b in self._producers or b not in self._computed}
                self.rewire(task, [left.get(value, value) for value in task.node.inputs])
        for task in list(self._positions):
            self._drop_if_idle(task)
        order: dict[Task, None] = {}
        for root in sorted(self._positions, key=self._positions.__getitem__):
            stack = [(root, map(self._producers.get, root.node.reads))]
            while stack:
                if waiting := next((task for task in stack[-1][1] if task and task not in order), None):
                    assert len(stack) <= len(self._positions), "a pass made a cycle"
                    stack.append((waiting, map(self._producers.get, waiting.node.reads)))
                else:
                    order[stack.pop()[0]] = None
        self._order = list(order)
        self._positions = {task: position for position, task in enumerate(order)}
        self._last_positions = dict(self._positions)

    def _node(
        self,
        like: Task,
        inputs: Sequence[ir.Value | Array | None],
        outputs: int | Sequence[ir.Value],
        absorbs: Iterable[Task],
    ) -> Node:
        name = like.node.name
        return replace(
            like.node,
            inputs=tuple(
                value if isinstance(value, ir.Value | None) else self.constant(value, f"constant of {name}")
                for value in inputs
            ),
            captured=(),
            outputs=tuple(
                [ir.Value(name=f"result of {name}") for _ in range(outputs)]
                if isinstance(outputs, int)
                else outputs
            ),
            absorbed=_names(absorbs),
        )

    def _put(self, node: Node, op: Op | None, like: Task) -> Task | None:
        known = {value: self.facts[value] for value in node.outputs if value in self.facts}
        task = self._infer(node, op)
        self.facts |= known
        if task is None:
            assert not known, "a constant cannot take over an output"
            return None
        former = [self._producers[value] for value in node.outputs if value in self._producers]
        self._insert(task, self._positions.get(like, self._last_positions.get(like, 0)))
        gone = [dropped for old in former for dropped in self._drop_if_idle(old)]
        assert not any(old in self._positions for old in former), "a task gave up only some of its outputs"
        names = dict.fromkeys([*_names(reversed(gone)), *node.absorbed])
        task.node = replace(node, absorbed=tuple(name for name in names if name != node.name))
        return task

    def _insert(self, task: Task, position: int) -> None:
        node = task.node
        self._positions[task] = position
        self._producers |= dict.fromkeys(node.outputs, task)
        self._computed.update(node.outputs)
        for value in node.reads:
            self._readers[value][task] = None
        folds = task.op and task.op.fold and all(map(self._is_fixed, node.reads))
        if folds or task.role in (Role.STATIC, Role.SYMBOLIC):
            self._fixed.update(node.outputs)

    def _is_fixed(self, value: ir.Value) -> bool:
        return value in self._fixed or self.facts[value].data is not None

    def _is_needed(self, value: ir.Value) -> bool:
        return value in self._returned or bool(self._readers[value])

    def _release(self, reader: Task, values: Iterable[ir.Value]) -> None:
        for value in values:
            del self._readers[value][reader]
            if value in self._producers:
                self._drop_if_idle(self._producers[value])

    def _drop_if_idle(self, first: Task) -> list[Task]:
        dropped, suspects = [], [first]
        while suspects:
            task = suspects.pop()
            own = [value for value in task.node.outputs if self._producers.get(value) is task]
            if task.binds or task not in self._positions or any(map(self._is_needed, own)):
                continue
            dropped.append(task)
            del self._positions[task]
            for value in own:
                del self._producers[value]
            for value in dict.fromkeys(task.node.reads):
                del self._readers[value][task]
                suspects += filter(None, [self._producers.get(value)])
        return dropped


# The domain of the nodes whose entry a pass made.
FUSED = "fused"


def as_standard(node: Node, op_type: str, /, **attributes: Any) -> Node:
    """With its name and values, but of a standard op at its newest version."""
    attributes = definition(op_type)[1] | attributes
    return replace(node, domain="", op_type=op_type, schema=_schema(op_type), attributes=attributes)


def after_binders(node: Node, bound: Sequence[ir.Value]) -> Task:
    """A task that does nothing, but keeps the readers of the node's shape arithmetic behind some binders."""
    node = replace(node, domain=FUSED, op_type=_SIZES.name, inputs=tuple(bound), captured=())
    return Task(node, Role.SYMBOLIC, _SIZES)


def _names(tasks: Iterable[Task]) -> tuple[str, ...]:
    tasks = (task for task in tasks if task.role is not Role.SYMBOLIC)
    return tuple(name for task in tasks for name in (*task.node.absorbed, task.node.name))


@functools.cache
def _schema(op_type: str) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(op_type)
