"""Builds one segment of a program, for concrete sizes."""

from collections.abc import Mapping

import onnx_ir as ir

from ep_cuda.core.errors import InputError
from ep_cuda.core.runtime_sizes import NeedsFixedLength
from ep_cuda.core.tensor import Value
from ep_cuda.executor.compile.control_flow import ControlFlowSpecialiser
from ep_cuda.executor.program.resume import ResumePoint
from ep_cuda.executor.program.segments import Segment
from ep_cuda.graph.ir.facts import blaming
from ep_cuda.memory.places import OUTSIDE, Place
from ep_cuda.providers.interface import DeviceProvider


@blaming("the planning of the program", InputError)
def specialise(
    start: ResumePoint, inputs: Mapping[ir.Value, Value], provider: DeviceProvider | None, inplace: bool
) -> Segment:
    """Raises NeedsFixedLength if `start` has several KV cache lengths, and one program cannot serve them."""
    copied_places: set[Place] = set()
    while True:
        segment = ControlFlowSpecialiser(start, inputs, provider, inplace, copied_places).build()
        if not segment.has_runtime_parameters:
            return segment
        tensors = [tensor for launch in segment.launches for tensor in launch.baked_tensors()]
        rigid = [x for x in segment.launches if x.runtime_sizes() and not x.can_read_parameter_block]
        if rigid or any(tensor.has_runtime_size for tensor in tensors):
            raise NeedsFixedLength
        places = (segment.memory.places.get(tensor.buffer) for tensor in tensors)
        if not (clashing := {place for place in places if place and place[0] in OUTSIDE}):
            return segment
        assert not clashing <= copied_places
        copied_places |= clashing
