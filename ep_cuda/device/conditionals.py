"""The kernel that hands a flag in device memory to the conditional nodes of a graph."""

import struct

from ep_cuda.device.interface import Access, BoundLaunch, Function, Region
from ep_cuda.device.kernel import Kernel, Source

# The function is the driver's own, which resolves it when it loads the module: there is nothing to link. So
# this kernel is apart from those that compute the flag, which must also load where the driver lacks it.
_SOURCE = """
#include "base/arguments.cuh"

extern "C" __device__ void cudaGraphSetConditional(u64 handle, u32 value);

__global__ void set_conditionals(Pointer<u32> flag, u64 then, u64 other, u32 has_then, u32 has_other) {
  wait_for_predecessors();
  const bool is_set = *flag();
  if (has_then) cudaGraphSetConditional(then, is_set);
  if (has_other) cudaGraphSetConditional(other, !is_set);
}
"""
SET_CONDITIONALS = Kernel(Source("set_conditionals.cu", _SOURCE), "set_conditionals")
FLAG_BYTES = HANDLE_BYTES = 4  # the latter of a handle's value


def setter_launch(setter: Function, flag: int, then: int | None, otherwise: int | None) -> BoundLaunch:
    """A body that is left out has no handle. The regions are for the emulator, where it is an address."""
    handles = then, otherwise
    arguments = struct.pack("<3Q2I", flag, *(x or 0 for x in handles), *(x is not None for x in handles))
    regions = [Region("the flag", flag, FLAG_BYTES, Access.READ, None)]
    regions += [Region("a handle", x, HANDLE_BYTES, Access.WRITE, None) for x in handles if x is not None]
    return BoundLaunch(setter, (1, 1, 1), (1, 1, 1), 0, arguments, tuple(regions))
