"""A task's computation by the CPU provider."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ep_cuda.core.dtypes import ValueType
from ep_cuda.graph.ir.model import Node
from ep_cuda.providers.interface import HostProvider


class OnHost:
    """It keeps what it was prepared from, for the model cache."""

    def __init__(self, node: Node, types: Mapping[ir.Value, ValueType], provider: HostProvider) -> None:
        self.node, self.types = node, types
        self._reads, self._compute = node.reads, provider.prepare(node, types)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        return self._compute(dict(zip(self._reads, values, strict=True)))
