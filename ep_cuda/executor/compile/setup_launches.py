"""Constant folding by launches: those that read only constants run once, before a segment's first run.

That covers what depends on weights and shapes and has no `fold`, such as a table of positions, and the
copies of constants that a lowering makes. Their results stay on the device, as the segment's tables.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from ep_cuda.core.dtypes import BOOL
from ep_cuda.core.tensor import COLLECTED, Buffer
from ep_cuda.device.launch import ERROR_WORDS, PARAMETER_BLOCK, Launch
from ep_cuda.executor.program.segments import Setup
from ep_cuda.memory.overlap import Overlap
from ep_cuda.memory.packing import aligned
from ep_cuda.memory.places import Place, Slot
from ep_cuda.memory.planner import plan_memory
from ep_cuda.registry.base.conditionals import Conditional


def find_setup(
    launches: Sequence[Launch],
    outliving: Collection[Buffer],
    keeps: Callable[[int], bool],
    conditionals: Sequence[Conditional] = (),
) -> tuple[list[int], list[Buffer]]:
    """The launches' positions, and the tables. `keeps` grants the bytes of each.

    `outliving` are the buffers that are there before the launches or needed after them.
    """
    handed = [b for found in conditionals for handover in found.handovers for b in handover if b]
    staying = {time for found in conditionals for time in found.tests}
    # A body that does not run must not report its faults.
    inside = (time for found in conditionals for time in range(found.test, found.stop))
    staying.update(time for time in inside if ERROR_WORDS in launches[time].buffers)
    once, fixed = _reading_constants(launches, [*outliving, *handed], staying)
    if not once:
        return [], []
    users: dict[Buffer, list[tuple[int, bool]]] = defaultdict(list)
    for time, launch in enumerate(launches):
        if not fixed.keys().isdisjoint(launch.buffers):
            for buffer, writes in launch.accesses():
                users[buffer].append((time, writes))

    def give_up(first: Buffer) -> None:
        waiting = [first]
        while waiting:
            if fixed.pop(buffer := waiting.pop(), False):
                for time in once.intersection(time for time, _ in users[buffer]):
                    once.remove(time)
                    waiting += (written for written, writes in launches[time].accesses() if writes)

    granted: set[Buffer] = set()
    while True:
        before = len(fixed)
        for buffer in reversed(list(fixed)):
            steady = [time for time, _ in users[buffer] if time not in once]
            if buffer not in fixed or not steady:
                continue
            is_final = all(time < steady[0] for time, writes in users[buffer] if writes)
            if is_final and (buffer in granted or keeps(buffer.nbytes)):
                granted.add(buffer)
            else:
                give_up(buffer)
        if len(fixed) == before:
            tables = [buffer for buffer in fixed if buffer in granted]
            return (sorted(once), tables) if tables else ([], [])


def _reading_constants(
    launches: Sequence[Launch], outliving: Collection[Buffer], staying: Collection[int]
) -> tuple[set[int], dict[Buffer, bool]]:
    """The launches that read only constants and each other's results, and those results in order."""
    once, fixed = set[int](), dict[Buffer, bool]()
    varying = {COLLECTED, PARAMETER_BLOCK, *outliving}
    for time, launch in enumerate(launches):
        new = [b for b in launch.buffers if b.contents is None and b not in fixed and b is not ERROR_WORDS]
        if varying.isdisjoint(new) and time not in staying and _is_repeatable(launch):
            once.add(time)
            fixed |= dict.fromkeys(new, True)
        else:
            varying.update(new)
    return once, fixed


def _is_repeatable(launch: Launch) -> bool:
    """A user's kernel may keep state, and quantised weights are meant to stay small."""
    if launch.kernel.source.is_users or launch.runtime_sizes():
        return False
    for tensor in (pointer.tensor for pointer in launch.pointers()):
        buffer = tensor.buffer
        is_quantised = buffer.is_weight and tensor.dtype.itemsize == 1 and tensor.dtype != BOOL
        if tensor.changes or is_quantised or buffer.host_index is not None or buffer.device_index is not None:
            return False
    return True


def plan_setup(
    launches: list[Launch],
    nodes: Sequence[tuple[str, ...]],
    tables: Sequence[Buffer],
    inherited: Mapping[Buffer, Place],
) -> Setup:
    """What lies between the launches borrows the arena, around what earlier segments have left there."""
    *offsets, nbytes = itertools.accumulate((aligned(table.nbytes) for table in tables), initial=0)
    places = {table: (Slot.TABLES, offset) for table, offset in zip(tables, offsets, strict=True)}
    memory = plan_memory(
        launches,
        [""] * len(launches),
        [],
        inherited={**inherited, **places},
        uploaded=(),
        kept=dict.fromkeys(inherited, ""),
        left_on_device=(),
        collected=range(0),
        inplace=False,
        overlap=Overlap(launches, (), may_grow=False),
    )
    return Setup(tuple(launches), tuple(nodes), memory, places, nbytes)
