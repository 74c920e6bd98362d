"""Log(ReduceSum(Exp(x))) as one ReduceLogSumExp.

That takes one pass over x, and neither overflows nor loses a small result to the rounding of a sum near 1.
"""

from collections.abc import Mapping
from dataclasses import replace

import onnx
import onnx_ir as ir

from ep_cuda.graph.model import Node

_VERSION = 18  # takes the axes as ReduceSum does in any version


def fuse_log_sum_exp(node: Node, producers: Mapping[ir.Value, Node]) -> Node | None:
    """A node in place of the Log, if nothing else needs the two before it."""

    def private_producer(reader: Node, op_type: str) -> Node | None:
        value = reader.inputs[0]
        if value is None or value not in producers or len(value.uses()) > 1 or value.is_graph_output():
            return None
        return (
            producers[value] if (producers[value].domain, producers[value].op_type) == ("", op_type) else None
        )

    total = private_producer(node, "ReduceSum") if (node.domain, node.op_type) == ("", "Log") else None
    power = total and private_producer(total, "Exp")
    if not (total and power):
        return None
    return replace(
        node,
        op_type="ReduceLogSumExp",
        schema=onnx.defs.get_schema("ReduceLogSumExp", _VERSION),
        attributes=total.attributes,
        inputs=(power.inputs[0], *total.inputs[1:]),
        absorbed=(power.name, total.name),
    )
