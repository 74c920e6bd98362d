"""The shapes of the constants among which an If chooses, as it does among LongRoPE's tables by the length.

Without them no later node would have a symbolic shape, which passes and growing KV caches need.
"""

import operator
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from ep_cuda.core.sizes import Condition, Shape, Size, maximum, minimum
from ep_cuda.graph.ir.facts import Fact, Origin
from ep_cuda.graph.ir.model import Node

ORDERINGS = {
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}


def chosen_shapes(node: Node, facts: Mapping[ir.Value, Fact]) -> Iterator[tuple[ir.Value, Shape]]:
    if node.op_type != "If" or (holds := _truth(node.inputs[0], facts)) is None:
        return
    branches = (node.bodies[name].outputs for name in ("then_branch", "else_branch"))
    for value, *choices in zip(node.outputs, *branches, strict=False):
        a, b = (facts[v].shape if facts[v].origin is Origin.CONSTANTS else None for v in choices)
        if a is not None and b is not None and len(a) == len(b):
            yield value, tuple(m + (n - m) * holds for n, m in zip(a, b, strict=True))


def _truth(condition: ir.Value | None, facts: Mapping[ir.Value, Fact]) -> Size | None:
    """1 or 0, if it compares two sizes."""
    comparison = condition.producer() if condition else None
    if comparison is None or comparison.domain or comparison.op_type not in ORDERINGS:
        return None
    arrays = [facts[value].data if value and value in facts else None for value in comparison.inputs]
    sizes = [x.item() for x in arrays if x is not None and x.size == 1 and x.dtype.kind in "iO"]
    if len(sizes) == 2 and isinstance(found := ORDERINGS[comparison.op_type](*sizes), Condition):
        return minimum(maximum(found.size + 1, 0), 1)  # it holds where that size is not negative
    return None
