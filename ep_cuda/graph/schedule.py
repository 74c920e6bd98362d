"""Reorders nodes so that more of them can work in place.

Takes and returns a topological order, and departs from it only to run a buffer's other readers before
a node that could then overwrite it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from ep_cuda.graph.model import Node

# Bounds the search, and how much longer the moved nodes' outputs can live.
_MOST_NODES_MOVED = 16


def readers_first(
    nodes: Sequence[Node],
    returned: Collection[ir.Value],
    *,
    viewed_input: Callable[[Node], ir.Value | None],
    reads_elements: Callable[[Node], bool],
    could_overwrite: Callable[[Node], list[ir.Value]],
) -> list[Node]:
    position = {node: index for index, node in enumerate(nodes)}
    producer = {value: node for node in nodes for value in node.outputs}
    owner: dict[ir.Value, ir.Value] = {}  # for a view, the value whose buffer it shows
    pending: dict[ir.Value, dict[Node, None]] = defaultdict(dict)
    for node in nodes:
        if (viewed := viewed_input(node)) is not None:
            owner.update(dict.fromkeys(node.outputs, owner.get(viewed, viewed)))
        if reads_elements(node):
            for value in node.reads:
                pending[owner.get(value, value)][node] = None
    pinned = {owner.get(value, value) for value in returned}
    order: dict[Node, None] = {}

    def targets(node: Node) -> list[ir.Value]:
        return [
            buffer for value in could_overwrite(node) if (buffer := owner.get(value, value)) not in pinned
        ]

    def obstacles(node: Node, buffer: ir.Value) -> set[Node] | None:
        """What must run for `node` to be the buffer's last reader, if that is possible and a gain."""
        last = next(reversed(pending[buffer]))
        if len(pending[buffer]) > _MOST_NODES_MOVED or (last is not node and buffer in targets(last)):
            return None
        found: set[Node] = set()
        todo = [reader for reader in pending[buffer] if reader is not node]
        while todo:
            if (needed := todo.pop()) in order or needed in found:
                continue
            if needed is node or len(found) == _MOST_NODES_MOVED:
                return None
            found.add(needed)
            todo += [producer[value] for value in needed.reads if value in producer]
        return found

    for node in nodes:
        if node in order:
            continue
        options = [found for buffer in targets(node) if (found := obstacles(node, buffer)) is not None]
        for emitted in (*sorted(min(options, key=len) if options else (), key=position.__getitem__), node):
            order[emitted] = None
            for value in emitted.reads:
                pending[owner.get(value, value)].pop(emitted, None)
    return list(order)
