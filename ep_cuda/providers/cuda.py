"""The CUDA provider: the registry's kernels on a device, be it a GPU or the emulator."""

from collections.abc import Sequence

from ep_cuda.core.tensor import Tensor, Value
from ep_cuda.device.interface import Device
from ep_cuda.graph.model import Node
from ep_cuda.providers.interface import DeviceProvider
from ep_cuda.registry.call import Call
from ep_cuda.registry.mapping import dense
from ep_cuda.registry.op import Layout, Op
from ep_cuda.registry.step import Step
from ep_cuda.registry.table import ENTRIES


class CudaProvider(DeviceProvider):
    def __init__(self, device: Device) -> None:
        self.device = device

    def claim(self, node: Node, call: Call) -> Op | str:
        entries = ENTRIES.get((node.domain, node.op_type))
        if not entries:
            return "no kernel"
        entries = [op for op in entries if op.since <= node.version <= op.until]
        if not entries:
            return f"no kernel for opset {node.version}"
        for op in entries:
            dtypes_fit = all(
                fact is None or fact.dtype in op.dtypes[min(index, len(op.dtypes) - 1)]
                for index, fact in enumerate(call.inputs)
            )
            if dtypes_fit and (op.accepts is None or op.accepts(call)):
                return op
        return "no kernel for these types"

    def lower(self, op: Op, step: Step) -> Sequence[Value]:
        assert op.lower is not None
        if op.reads is Layout.DENSE:
            step.inputs = [
                dense(step, value) if isinstance(value, Tensor) and index not in op.host_inputs else value
                for index, value in enumerate(step.inputs)
            ]
        return op.lower(step)

    def dense(self, step: Step, tensor: Tensor) -> Tensor:
        return dense(step, tensor)
