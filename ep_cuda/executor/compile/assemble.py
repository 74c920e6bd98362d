"""Collects the launches of one segment, and has their memory planned."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ep_cuda.core.tensor import Buffer, Tensor, Value, tensors_in
from ep_cuda.device.launch import Launch
from ep_cuda.executor.compile.overflow_checks import with_overflow_checks
from ep_cuda.executor.compile.setup_launches import find_setup, plan_setup
from ep_cuda.executor.program.segments import Segment, Setup
from ep_cuda.executor.program.subgraph import Subgraph
from ep_cuda.graph.ir.facts import Refusal, Task
from ep_cuda.graph.ir.model import Node
from ep_cuda.graph.passes.precision.narrowing import Narrowed
from ep_cuda.memory.overlap import Overlap
from ep_cuda.memory.places import Place, Slot
from ep_cuda.memory.planner import plan_memory
from ep_cuda.registry.base.conditionals import among, crossing_buffers, straight_runs
from ep_cuda.registry.base.step import Dispensable, InplaceCandidate, SegmentRecording
from ep_cuda.registry.base.vertical_fusion import Fusion, in_place_after, vertical_fusions
from ep_cuda.registry.control.conditions import watch_error_words
from ep_cuda.registry.elementwise.horizontal_fusion import mergeable_runs, merged_launch
from ep_cuda.registry.gemm.weight_stream import link_weight_streams


class Assembler:
    def __init__(
        self,
        inherited: Mapping[Buffer, Place],
        collected_bytes: int,
        *,
        fuses: bool,
        may_grow: bool,
        narrowed: Narrowed | None,
    ) -> None:
        """`may_grow` lets the planner spend memory so that independent launches can overlap."""
        self._fuses, self._may_grow = fuses, may_grow
        self._checked = narrowed if narrowed and narrowed.may_overflow else None
        self.recording = SegmentRecording(collected_bytes, collected_bytes)
        self.recording.checks_overflow = self._checked is not None
        self._inherited, self._collected_before = inherited, collected_bytes
        self._owners: list[tuple[tuple[str, ...], str]] = []  # for each launch, its nodes' names and a label
        self._candidate_nodes: list[Node] = []  # for each in-place candidate
        self.subgraphs: dict[Subgraph, None] = {}
        self.folded: list[Task] = []
        self.broken: dict[tuple[str, str], Refusal] = {}  # the first at each node
        self.inlined: dict[Node, str] = {}
        self.body_tasks = 0
        self.keeps_table: Callable[[int], bool] = lambda nbytes: False

    def attribute_launches(self, label: str, *names: str) -> None:
        """Those recorded since the last call."""
        self._owners += [(names, label)] * (len(self.recording.launches) - len(self._owners))

    def attribute(self, node: Node) -> None:
        """The launches and in-place candidates recorded since the last call."""
        self.attribute_launches(node.label, *node.absorbed, node.name)
        self._candidate_nodes += [node] * (
            len(self.recording.inplace_candidates) - len(self._candidate_nodes)
        )

    def attribute_copies(self, view: Node, count: int) -> None:
        """The first `count` of the launches recorded since the last call."""
        self._owners += [((*view.absorbed, view.name), view.label)] * count

    def checkpoint(self) -> Callable[[], None]:
        """What it returns forgets all that has been recorded since."""
        recording, before = self.recording, copy.copy(self.recording)
        before.dense_copies, before.mask_summaries = dict(before.dense_copies), dict(before.mask_summaries)
        lists: list[list[Any]] = [recording.launches, recording.faults, recording.inplace_candidates]
        lists += recording.conditionals, self._owners, self._candidate_nodes, self.folded
        dicts: list[dict[Any, Any]] = [
            recording.plain_copies,
            recording.elementwise,
            self.subgraphs,
            self.broken,
        ]
        list_lengths, dict_lengths = list(map(len, lists)), list(map(len, dicts))

        def roll_back() -> None:
            vars(recording).update(vars(before))
            for items, length in zip(lists, list_lengths, strict=True):
                del items[length:]
            for entries, length in zip(dicts, dict_lengths, strict=True):
                while len(entries) > length:
                    entries.popitem()

        return roll_back

    def assemble(
        self,
        results: tuple[Value, ...],
        kept: Mapping[Buffer, str],
        inplace: bool,
        left_on_device: Mapping[Tensor, tuple[int, int] | None],
    ) -> Segment:
        """`kept` says why a buffer must outlive the launches. The segment has no pause yet."""
        recording, inherited = self.recording, self._inherited
        self._drop_unread(kept)
        if setup := self._take_setup(kept) if self._fuses else None:
            inherited = {**inherited, **setup.tables}
            kept = {**kept, **dict.fromkeys(setup.tables, "computed once for the program")}
        if self._fuses:
            self._merge_maps(is_token=self._absorb_producers(kept))
            link_weight_streams(recording.launches)
        launches = recording.launches
        watch_error_words(launches, recording.conditionals, len(recording.faults))
        overlap = Overlap(launches, recording.plain_copies, self._may_grow)
        overlap.separate_counters()
        every = [*setup.launches, *launches] if setup else launches
        touched = dict.fromkeys([buffer for launch in every for buffer in launch.buffers])
        uploads = tuple(b for b in touched if b.host_index is not None and b not in self._inherited)
        candidates: dict[Buffer, tuple[InplaceCandidate, Node]] = {}
        for candidate, node in zip(recording.inplace_candidates, self._candidate_nodes, strict=True):
            if candidate.index is not None or candidate.output.buffer not in candidates:
                candidates[candidate.output.buffer] = candidate, node
        memory = plan_memory(
            launches,
            [label for _, label in self._owners],
            [candidate for candidate, _ in candidates.values()],
            inherited=inherited,
            uploaded=uploads,
            kept=kept,
            left_on_device=dict.fromkeys(t.buffer for t in left_on_device if t.buffer.device_index is None),
            collected=range(self._collected_before, recording.most_collected),
            inplace=inplace,
            overlap=overlap,
            repeatable=self._repeatable(candidates.values()),
            conditionals=recording.conditionals,
            copies=recording.plain_copies,
        )
        if setup:
            memory.extents[Slot.ARENA] = max(plan.extents[Slot.ARENA] for plan in (memory, setup.memory))
        idle = {time for time, pair in recording.plain_copies.items() if memory.coincide(*pair)}
        needed = [time for time in range(len(launches)) if time not in idle]
        fetched = (
            tensor
            for result in results
            for tensor in tensors_in(result)
            if tensor not in left_on_device and tensor.size
        )
        downloads = (t for t in fetched if t.buffer.contents is None and t.buffer.host_index is None)
        segment = Segment(
            tuple(launches[time] for time in needed),
            tuple(self._owners[time][0] for time in needed),
            tuple(recording.faults),
            bool(recording.draws),
            replace(memory, births=[memory.births[time] for time in needed]),
            uploads,
            tuple(buffer for buffer in touched if buffer.is_weight),
            tuple(buffer for buffer in touched if buffer.contents is not None and not buffer.is_weight),
            results,
            tuple(dict.fromkeys(downloads)),
            tuple([(node, candidate.positions, candidate.index) for candidate, node in candidates.values()]),
            left_on_device,
            setup,
            body_tasks=self.body_tasks,
            conditionals=tuple(among(recording.conditionals, needed)),
            inlined=tuple(self.inlined.items()),
            subgraphs=tuple(self.subgraphs),
            folded=tuple(self.folded),
            broken=tuple(self.broken.values()),
        )
        return with_overflow_checks(segment, self._checked) if self._checked else segment

    def _repeatable(self, candidates: Iterable[tuple[InplaceCandidate, Node]]) -> set[Buffer] | None:
        if self._checked is None:
            return None
        values = self._checked.repeatable
        return {
            x.output.buffer
            for x, node in candidates
            if x.index is not None and node.outputs[x.index] in values
        }

    def _drop_unread(self, kept: Collection[Buffer]) -> None:
        launches = self.recording.launches
        if times := [time for time, launch in enumerate(launches) if isinstance(launch.note, Dispensable)]:
            users = Counter(buffer for launch in launches for buffer in set(launch.buffers))
            written = (
                (time, buffer) for time in times for buffer, writes in launches[time].accesses() if writes
            )
            self._remove({time for time, buffer in written if users[buffer] == 1 and buffer not in kept})

    def _take_setup(self, kept: Collection[Buffer]) -> Setup | None:
        """Out of the recording."""
        recording = self.recording
        outliving = [*self._inherited, *kept]
        times, tables = find_setup(recording.launches, outliving, self.keeps_table, recording.conditionals)
        if not times:
            return None
        launches, nodes = [recording.launches[t] for t in times], [self._owners[t][0] for t in times]
        written = {buffer for launch in launches for buffer, writes in launch.accesses() if writes}
        self._keep_candidates(
            [None if x.output.buffer in written else x for x in recording.inplace_candidates]
        )
        self._remove(set(times))
        return plan_setup(launches, nodes, tables, self._inherited)

    def _straight_runs(self) -> Iterator[tuple[int, SegmentRecording]]:
        """Launches fuse only with those that always run with them. Each comes with its first position."""
        whole = self.recording
        if not whole.conditionals:
            yield 0, whole
            return
        candidates = {x.output.buffer: x for x in whole.inplace_candidates}
        for run in straight_runs(whole.conditionals, len(whole.launches)):
            if len(run) > 1:
                part = SegmentRecording(joined=whole.joined, checks_overflow=whole.checks_overflow)
                part.launches = whole.launches[run.start : run.stop]
                part.elementwise = {
                    n: whole.elementwise[t] for n, t in enumerate(run) if t in whole.elementwise
                }
                part.plain_copies = {
                    n: whole.plain_copies[t] for n, t in enumerate(run) if t in whole.plain_copies
                }
                written = (job.out.buffer for job in part.elementwise.values())
                part.inplace_candidates = [candidates[b] for b in written if b in candidates]
                yield run.start, part

    def _absorb_producers(self, kept: Collection[Buffer]) -> bool:
        """Returns whether any launch did."""
        launches, conditionals = self.recording.launches, self.recording.conditionals
        if conditionals:
            kept = {*kept, *crossing_buffers(launches, straight_runs(conditionals, len(launches)))}
        fusions = [
            Fusion([start + time for time in times], launch)
            for start, part in self._straight_runs()
            for times, launch in vertical_fusions(part, kept)
        ]
        if fusions:
            self._keep_candidates(in_place_after(self.recording, fusions))
            self._replace([(times[-1], times, launch) for times, launch in fusions])
        return bool(fusions)

    def _merge_maps(self, is_token: bool) -> None:
        jobs = self.recording.elementwise
        runs = [
            [start + time for time in run]
            for start, part in self._straight_runs()
            for run in mergeable_runs(part, is_token)
        ]
        if is_token:
            merged = {jobs[time].out.buffer for run in runs for time in run}
            candidates = self.recording.inplace_candidates
            self._keep_candidates([None if x.output.buffer in merged else x for x in candidates])
        self._replace([(run[0], run, merged_launch([jobs[time] for time in run])) for run in runs])

    def _keep_candidates(self, candidates: Sequence[InplaceCandidate | None]) -> None:
        """One for each of the recording's."""
        left = [(x, node) for x, node in zip(candidates, self._candidate_nodes, strict=True) if x]
        self.recording.inplace_candidates = [candidate for candidate, _ in left]
        self._candidate_nodes = [node for _, node in left]

    def _replace(self, groups: Sequence[tuple[int, Sequence[int], Launch]]) -> None:
        """Each launch takes a position, and does the work of those listed."""
        recording, owners = self.recording, self._owners
        launches, copies, jobs = recording.launches, recording.plain_copies, recording.elementwise
        gone = set[int]()
        for position, times, launch in groups:
            names = dict.fromkeys(name for time in times for name in owners[time][0])
            launches[position], owners[position] = launch, (tuple(names), owners[times[-1]][1])
            copies.pop(position, None)
            jobs.pop(position, None)
            gone.update(time for time in times if time != position)
        if gone:
            self._remove(gone)

    def _remove(self, gone: Collection[int]) -> None:
        recording, owners = self.recording, self._owners
        launches, copies, jobs = recording.launches, recording.plain_copies, recording.elementwise
        left = [time for time in range(len(launches)) if time not in gone]
        recording.plain_copies = {new: copies[old] for new, old in enumerate(left) if old in copies}
        recording.elementwise = {new: jobs[old] for new, old in enumerate(left) if old in jobs}
        recording.launches, self._owners = [launches[t] for t in left], [owners[t] for t in left]
        recording.conditionals = among(recording.conditionals, left)
