"""Where one segment of a program ends and the next begins."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from ep_cuda.core.counts import Counts
from ep_cuda.core.sizes import Bindings
from ep_cuda.core.tensor import Buffer, Tensor, Value
from ep_cuda.executor.program.subgraph import Subgraph
from ep_cuda.graph.ir.facts import Task
from ep_cuda.memory.places import Place

CACHE_BUDGET = 65_536  # of the program cache, in launches


class Caller(NamedTuple):
    """A control op that is waiting for its subgraph."""

    subgraph: Subgraph
    position: int
    state: Any
    # How things stood before the visit.
    bindings: int = 0  # their number
    trusts_symbols: bool = True


@dataclass
class CountHistory:
    """What the runs of one program have shown of its counts. It only steers which segments are built."""

    first: dict[Hashable, int | None] = field(default_factory=dict)  # by site; None once it has changed
    # By the place of a pause: the sites of the counts that the next segment needs as constants.
    fixed: dict[Hashable, frozenset[Hashable]] = field(default_factory=dict)
    ratios: dict[Hashable, int] = field(default_factory=dict)  # for the wide ranges that proved costly
    is_short_of_memory: bool = False  # then no count gets a range

    def varies(self, site: Hashable, count: int) -> bool:
        if self.first.setdefault(site, count) != count:
            self.first[site] = None
        return self.first[site] is None


@dataclass(frozen=True)
class ResumePoint:
    """Where specialising stopped, with all that it needs to go on."""

    subgraph: Subgraph
    sizes: Bindings
    on_device: frozenset[ir.Value]  # the outputs that stay there
    # The results that are donated KV caches with more rows, each with its axis and capacity.
    extended: Mapping[ir.Value, tuple[Tensor, tuple[int, int] | None]]
    lengths: range | None  # of the KV caches, if the program serves several
    position: int = 0
    callers: tuple[Caller, ...] = ()
    values: Mapping[ir.Value, Value] = field(default_factory=dict)
    # False once a guard has failed: the symbolic shapes from there on do not describe these inputs.
    trusts_symbols: bool = True
    places: Mapping[Buffer, Place] = field(default_factory=dict)
    collected_bytes: int = 0
    cost: int = 0  # of the segments that lead here
    dry_run_bytes: int | None = None  # what the host may compute for each segment of a dry run
    counts: Counts | None = None  # if the sizes and values follow any
    history: CountHistory = field(default_factory=CountHistory)

    @property
    def is_worth_caching(self) -> bool:
        """The end of a run that outgrows the program cache would only evict its own beginning."""
        return self.cost < CACHE_BUDGET * 3 // 4


@dataclass(frozen=True, eq=False)
class Pause:
    """The host takes `reads`, runs `tasks` (perhaps none) on them, and hands `yields` to the next segment."""

    reads: tuple[ir.Value, ...]
    tasks: tuple[Task, ...]
    releases: tuple[tuple[ir.Value, ...], ...]  # for each task, the values that it is the last to need
    yields: tuple[ir.Value, ...]
    keyed: tuple[bool, ...]  # for each yield, whether the next segment depends on its elements
    resume_at: ResumePoint
    # For each yield, the most that it can be if it is a count. Empty if none may get a range.
    bounds: tuple[int | None, ...] = ()
    # By the rest of their keys: what each of the next segments that have ranges assumes, the newest first.
    variants: dict[Hashable, tuple[Counts, ...]] = field(default_factory=dict)

    def resume(
        self, fetched: Sequence[Any], compute: Callable[[Task, Mapping[ir.Value, Any]], list[Any]]
    ) -> list[Any]:
        values = dict(zip(self.reads, fetched, strict=True))
        for task, releases in zip(self.tasks, self.releases, strict=True):
            values.update(zip(task.node.outputs, compute(task, values), strict=True))
            for value in releases:
                del values[value]
        return [values[value] for value in self.yields]
