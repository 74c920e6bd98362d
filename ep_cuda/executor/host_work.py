"""What the host computes while it specialises a segment, and the memory that this may take."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import onnx_ir as ir

from ep_cuda.core.dtypes import Array
from ep_cuda.core.limits import FOLDED_BYTES, HOST_BYTES, Allowance
from ep_cuda.core.tensor import Tensor, Value
from ep_cuda.graph.facts import Role, Task, fold, is_worth_folding
from ep_cuda.graph.foresight import foreseen_bytes
from ep_cuda.registry.step import Step

# The dry run at load gives up beyond this, since it only looks for kernels to compile.
_TRIAL_BYTES = 64 << 20


class HostWork:
    def __init__(self, memory_limit: int | None, is_trial: bool) -> None:
        total = _TRIAL_BYTES if is_trial else HOST_BYTES
        self._needed, self._optional = Allowance(memory_limit, total), Allowance(memory_limit, FOLDED_BYTES)
        self.for_lowerings = Allowance(None, total)

    def compute(self, task: Task, arrays: Mapping[ir.Value, Any]) -> list[Value]:
        """With the CPU provider."""
        assert task.on_host is not None
        node = task.node
        self._needed.spend(
            foreseen_bytes(node, [value and arrays[value] for value in node.inputs]), node.label
        )
        return [
            None if array is None else Tensor.constant(value.name or "", array)
            for value, array in zip(node.outputs, task.on_host(arrays), strict=True)
        ]

    def folds(self, step: Step, values: Sequence[Value]) -> bool:
        """A value that depends only on what the program fixes is computed once, if it is small."""
        if not all(isinstance(value, Tensor) and value.buffer.contents is not None for value in values):
            return False
        arrays = cast(list[Array], [cast(Tensor, value).data for value in values])
        return is_worth_folding(step.output_shapes[0], step.output_dtypes[0], arrays, self._optional)

    def fold(self, task: Task, step: Step) -> list[Value]:
        assert task.op is not None
        shape, dtype = step.output_shapes[0], step.output_dtypes[0]
        if task.role is not Role.DEVICE:
            self._needed.spend(math.prod(shape) * dtype.itemsize, step.label)
        return [Tensor.constant(step.output_names[0], fold(task.op, step, shape, dtype))]
