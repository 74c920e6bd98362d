"""Finds the inputs that hold a KV cache's length, as GroupQueryAttention's total_sequence_length may.

Each becomes a symbol, like the size of an axis, so that its values need no programs of their own.
"""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ep_cuda.core.dtypes import INDICES
from ep_cuda.graph.ir.model import Model, Node, Port, with_bodies
from ep_cuda.registry.base.table import entries

_KEEP_THE_VALUE = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def fed_lengths(model: Model, ports: Sequence[Port]) -> list[Port]:
    nodes = list(with_bodies(model.nodes))
    direct = [value for node in nodes for value in _lengths_read(node)]
    if not direct:
        return []
    lengths = set(direct)
    for node in reversed(nodes):
        if not node.domain and node.op_type in _KEEP_THE_VALUE and node.outputs[0] in lengths:
            lengths.update(node.reads[:1])

    def has_one_element(port: Port) -> bool:
        if port.shape is not None:
            return all(size == 1 for size in port.shape)
        # Its rank is unknown, which only such an op does not mind.
        uses = [*model.returned, *(value for node in nodes for value in node.reads)]
        return uses.count(port.value) == direct.count(port.value)

    candidates = (port for port in ports if port.value in lengths and port.type.is_tensor)
    return [port for port in candidates if port.type.dtype in INDICES and has_one_element(port)]


def _lengths_read(node: Node) -> Iterator[ir.Value]:
    for op in entries().get((node.domain, node.op_type), ())[:1]:
        if op.overwrites:
            yield from (value for n, value in enumerate(node.inputs) if value and n in op.host_inputs)
