"""Node placement: what became of each of the model's nodes in one program."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import onnx_ir as ir

from ep_cuda.core.errors import printable
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.program.subgraph import Subgraph
from ep_cuda.graph.ir.facts import Origin, Role, Task, with_nested
from ep_cuda.graph.ir.model import Node, with_bodies


class NodePlacement(StrEnum):
    """A node that was taken apart counts as the first of these that one of its parts is."""

    CPU = "cpu"
    DEVICE = "device"
    CONTROL = "control"
    HOST = "host"
    VIEW = "view"
    FOLDED = "folded"
    SKIPPED = "skipped"
    CONSTANT = "constant"


class Assignment(NamedTuple):
    where: NodePlacement
    reason: str


_ALONE = Assignment(NodePlacement.DEVICE, "it has launches of its own")
_FUSED = Assignment(NodePlacement.DEVICE, "it shares a launch with other nodes")
_SETUP = Assignment(
    NodePlacement.DEVICE, "its inputs are fixed in the program, so only the first run launches it"
)
_UNROLLED = Assignment(NodePlacement.CONTROL, "its subgraph is inlined into the program")
_REPEATED = Assignment(NodePlacement.CONTROL, "its subgraph is planned once, and the device repeats it")
_CHOSEN = Assignment(NodePlacement.CONTROL, "both subgraphs are planned, and the device chooses")
_ARITHMETIC = Assignment(NodePlacement.HOST, "it is shape arithmetic")
_ONCE = Assignment(NodePlacement.HOST, "its inputs are fixed in the program, so it is computed once")
_VIEW = Assignment(NodePlacement.VIEW, "its result lies in its input's buffer")
_NO_WORK = Assignment(NodePlacement.VIEW, "its result is empty, or is in its place already")
_FOLDED = Assignment(NodePlacement.FOLDED, "it depends on constants alone, and is computed at load")
_UNVISITED = Assignment(NodePlacement.SKIPPED, "these feeds do not enter its subgraph")
_UNNEEDED = Assignment(NodePlacement.SKIPPED, "no output needs it")
_REDUNDANT = Assignment(NodePlacement.SKIPPED, "it changes nothing, or other nodes give its readers the same")
_CONSTANT = Assignment(NodePlacement.CONSTANT, "it is kept as a weight is")
_RANK = {where: rank for rank, where in enumerate(NodePlacement)}


class Placements:
    """Launches name their nodes, and names may repeat, so a node's own task decides wherever it has one."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        subgraphs = dict.fromkeys(subgraph for segment in segments for subgraph in segment.subgraphs)
        first = segments[0].subgraphs[0]
        self._analysis = analysis = first.analysis
        self.nodes = list(with_bodies(analysis.model.nodes))
        self.positions = {node: position for position, node in enumerate(self.nodes)}
        self._originals = {node.original for node in self.nodes}
        self._named = {node.name: node for node in reversed(self.nodes)}
        self._named |= _launchers(subgraphs, self.nodes)

        self._inferred = self._by_node(with_nested(analysis.unfused_tasks))
        self._needed = self._by_node(Subgraph(analysis, analysis.unfused_tasks, first.outputs).all_tasks())
        tasks = [task for subgraph in subgraphs for task in subgraph.tasks]
        self._planned = self._by_node(tasks)
        self._absorbers = {self.owner(name): task for task in tasks for name in task.node.absorbed}
        self._folded = {task for segment in segments for task in segment.folded}
        self._entered = {subgraph.outputs for subgraph in subgraphs}

        self._steered = {s.launch_nodes[x.test][-1]: x.repeats for s in segments for x in s.conditionals}
        self._inlined = {node.original: why for segment in segments for node, why in segment.inlined}

        groups = dict.fromkeys(names for segment in segments for names in segment.launch_nodes)
        self._launched = {name for names in groups for name in names}
        self._of_launched: dict[str, Assignment] = {}  # of the launched nodes, by the model's names
        for owners in map(self.owners, groups):
            for node in owners:
                if self._of_launched.get(node.name) is not _FUSED:
                    self._of_launched[node.name] = _FUSED if len(owners) > 1 else _ALONE
        for names in (names for s in segments if s.setup for names in s.setup.launch_nodes):
            self._launched.update(names)
            for node in self.owners(names):
                self._of_launched.setdefault(node.name, _SETUP)

    def owner(self, name: str) -> str:
        """The name of the model's node, given its own or that of a part of its definition."""
        whole = name
        while whole and whole not in self._named:
            whole = whole.rpartition("/")[0]
        return whole or name

    def owners(self, names: Iterable[str]) -> list[Node]:
        """The model's nodes behind a launch, in the model's order. The copy of a feed has none."""
        found = {self._named[whole] for name in names if (whole := self.owner(name)) in self._named}
        return sorted(found, key=self.positions.__getitem__)

    def records(self) -> Iterator[dict[str, str]]:
        """For each of `nodes`, and then for the Constant nodes, which loading turns into weights."""
        model = self._analysis.model
        named = [(node.name, node.op_type) for node in self.nodes]
        rows = list(zip(named, self._assignments_in(model.nodes, None), strict=True))
        for value in model.constants:
            if producer := value.producer():
                rows.append(((producer.name or value.name or "", producer.op_type), _CONSTANT))
        for (name, op_type), (where, reason) in rows:
            yield {"node": name, "op_type": op_type, "placement": where.value, "reason": reason}

    def _by_node(self, tasks: Iterable[Task]) -> dict[ir.Node, list[Task]]:
        found = defaultdict(list)
        for task in (task for task in tasks if not task.binds):
            node: Node | None = task.node
            if task.node.original not in self._originals:
                node = self._named.get(self.owner(task.node.name))
            if node:
                found[node.original].append(task)
        return dict(found)

    def _assignments_in(self, nodes: Iterable[Node], imposed: Assignment | None) -> Iterator[Assignment]:
        for node in nodes:
            yield (assignment := imposed or self._of_node(node))
            for name, body in node.bodies.items():
                if assignment.where is NodePlacement.CPU:
                    inner: Assignment | None = Assignment(NodePlacement.CPU, f"it is inside {node.label}")
                elif imposed or node.original not in self._planned:
                    inner = assignment
                else:
                    inner = None if self._enters(node, name) else _UNVISITED
                yield from self._assignments_in(body.nodes, inner)

    def _enters(self, node: Node, body: str) -> bool:
        tasks = self._planned[node.original]
        return any(task.bodies and task.node.bodies[body].outputs in self._entered for task in tasks)

    def _of_node(self, node: Node) -> Assignment:
        if node.original not in self._inferred:
            return _FOLDED
        if node.original not in self._needed:
            return _UNNEEDED
        assignments = list(map(self._of_task, self._planned.get(node.original, ())))
        if not assignments and all(task.role is not Role.DEVICE for task in self._needed[node.original]):
            return _ARITHMETIC
        is_constant = all(self._analysis.facts[value].origin < Origin.DATA for value in node.outputs)
        if absorber := self._absorbers.get(node.name):
            assignments.append(self._of_launched.get(node.name) or self._of_task(absorber))
        default = _FOLDED if is_constant else _REDUNDANT
        return min(assignments, key=lambda found: _RANK[found.where], default=default)

    def _of_task(self, task: Task) -> Assignment:
        if task.role is Role.FALLBACK:
            return Assignment(NodePlacement.CPU, task.why_no_op)
        # What follows from an iteration's number is launched if the device repeats the body.
        is_launched = task.role is Role.STATIC and self._steered and task.node.name in self._launched
        if task.role is not Role.DEVICE and not is_launched:
            return _ARITHMETIC
        if task.bodies and task.node.name in self._steered:
            return _REPEATED if self._steered[task.node.name] else _CHOSEN
        if task.bodies:
            why = self._inlined.get(task.node.original)
            return (
                _UNROLLED._replace(reason=f"{_UNROLLED.reason}, since {printable(why)}") if why else _UNROLLED
            )
        is_view = bool(task.op and task.op.alias)
        namesake = self._named.get(task.node.name, task.node)
        if task.node.name in self._launched and not (is_view and namesake.op_type != task.node.op_type):
            return self._of_launched.get(self.owner(task.node.name), _ALONE)
        if task in self._folded:
            return _ONCE
        return _VIEW if is_view else _NO_WORK


def _launchers(subgraphs: Iterable[Subgraph], nodes: Iterable[Node]) -> dict[str, Node]:
    """Of nodes that share a name, a launch means one that the program reaches, and rather not a view."""
    originals = {node.original: node for node in nodes}
    tasks = [task for each in subgraphs for task in each.unfused or each.tasks if task.role is Role.DEVICE]
    tasks.sort(key=lambda task: not (task.op and task.op.alias))
    return {node.name: node for task in tasks if (node := originals.get(task.node.original))}
