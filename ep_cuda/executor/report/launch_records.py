"""What a report says of each launch, and of the constants that the launches read."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ep_cuda.core.runtime_sizes import most
from ep_cuda.device.interface import Access
from ep_cuda.device.launch import ERROR_WORDS, PARAMETER_BLOCK, Launch, Pointer
from ep_cuda.executor.program.segments import Segment
from ep_cuda.memory.ordering import last_of


def launch_records(segments: Sequence[Segment]) -> Iterator[dict[str, Any]]:
    """The host waits for a whole segment, so the next one's first launches come after its last."""
    start, before = 0, list[int]()
    for segment in segments:
        for launch, nodes, awaited in zip(segment.launches, segment.launch_nodes, segment.after, strict=True):
            yield {
                "kernel": launch.kernel.expression,
                "nodes": list(nodes),
                "after": [start + earlier for earlier in awaited] or list(before),
                "grid": list(map(int, launch.grid)),
                "block": list(map(int, launch.block)),
                "flops": 2 * int(most(launch.multiply_adds)),
                "bytes": _bytes_of(launch),
                "only_moves": launch.only_moves,
            }
        before = [start + last for last in last_of(segment.after, 0, len(segment.launches))] or before
        start += len(segment.launches)


def conditional_records(segments: Sequence[Segment]) -> Iterator[dict[str, Any]]:
    """Each with its launches' positions, from the first to after the last."""
    start = 0
    for segment in segments:
        for found in sorted(segment.conditionals, key=lambda found: found.test):
            body, otherwise = ([start + arm.start, start + arm.stop] for arm in found.arms)
            record = {
                "node": segment.launch_nodes[found.test][-1],
                "kind": "while" if found.repeats else "if",
            }
            yield record | {
                "test": start + found.test,
                "body": body,
                "else": None if found.repeats else otherwise,
            }
        start += len(segment.launches)


def setup_records(segments: Sequence[Segment]) -> Iterator[dict[str, Any]]:
    for setup in filter(None, (segment.setup for segment in segments)):
        for launch, nodes in zip(setup.launches, setup.launch_nodes, strict=True):
            yield {"kernel": launch.kernel.expression, "nodes": list(nodes)}


def _bytes_of(launch: Launch) -> int:
    """Each operand once for reading and once for writing, however many pointers lead to it."""
    if launch.nbytes is not None:
        return int(most(launch.nbytes))
    operands = {}
    for pointer in launch.operands():
        tensor = pointer.tensor
        if tensor.buffer not in (PARAMETER_BLOCK, ERROR_WORDS) and not _is_counter(pointer):
            axes = zip(map(most, tensor.shape), map(most, map(abs, tensor.strides)), strict=True)
            nbytes = (
                math.prod(size if stride else min(size, 1) for size, stride in axes) * tensor.dtype.itemsize
            )
            operands[tensor.buffer, tensor.offset, nbytes, pointer.access is Access.READ] = nbytes
    return int(sum(operands.values()))


def _is_counter(pointer: Pointer) -> bool:
    return pointer.tensor.buffer.contents is not None and pointer.access is not Access.READ


def weight_bytes(segments: Sequence[Segment]) -> int:
    """Loading uploads the weights of every branch, whichever these feeds take."""
    held = set(segments[0].subgraphs[0].analysis.weights)
    for segment in segments:
        pointers = (pointer for launch, _ in segment.every_launch for pointer in launch.pointers())
        counters = {pointer.tensor.buffer for pointer in pointers if _is_counter(pointer)}
        held.update(
            segment.weights, (b for b in segment.constants if not (b in counters or b.holds_runtime_sizes))
        )
    return sum(buffer.nbytes for buffer in held) + sum(segment.table_bytes for segment in segments)
