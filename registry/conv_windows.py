"""The host side of kernels/conv_windows.cuh, which Conv and ConvTranspose share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from ep_cuda.core.sizes import Size, provable
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read
from ep_cuda.registry.call import Call
from ep_cuda.registry.launching import THREADS, ceil_div, divisor
from ep_cuda.registry.product_arithmetic import Family, codec
from ep_cuda.registry.product_tiles import Operand, Output
from ep_cuda.registry.step import Step

# With no more filters in a group, or no more depth, even the smallest tile is mostly empty.
_FEW_FILTERS = 8
_SHALLOW = 7
# A thread of the direct kernel walks the whole depth. Past this, that pays only if the threads fill the GPU.
LONGEST_WALK = 512


class _Run(IntEnum):
    SCALARS = 0
    ALONG_TAPS = 1
    ALONG_PIXELS = 2


@dataclass(frozen=True)
class Axis:
    """Tap t of the window at position p is the element origin + p * stride + t * dilation, if any."""

    positions: int = 1
    taps: int = 1
    size: int = 1
    origin: int = 0
    stride: int = 1
    dilation: int = 1

    @property
    def reach(self) -> int:
        """No coordinate is further from zero."""
        return abs(self.origin) + self.positions * self.stride + self.taps * abs(self.dilation)

    @property
    def is_unpadded(self) -> bool:
        last = (self.positions - 1) * self.stride + (self.taps - 1) * self.dilation
        return self.origin == 0 and 0 <= last < self.size and (self.dilation > 0 or self.taps == 1)

    @property
    def is_pointwise(self) -> bool:
        return self.taps == self.stride == 1 and self.is_unpadded

    def argument(self) -> Argument:
        return divisor(self.positions), divisor(self.taps), self.size, self.origin, self.stride, self.dilation


@dataclass(frozen=True)
class Windows:
    """A dense [image, channel, ...] tensor, as a [lines, depth] matrix for each group."""

    tensor: Tensor
    groups: int
    axes: Sequence[Axis]  # outermost first
    zero_point: Tensor | None = None

    @property
    def channels(self) -> int:
        return self.tensor.shape[1] // self.groups

    @property
    def lines(self) -> int:
        return self.tensor.shape[0] * math.prod(axis.positions for axis in self.axes)

    @property
    def depth(self) -> int:
        return self.channels * math.prod(axis.taps for axis in self.axes)

    @property
    def largest_index(self) -> int:
        return max(self.tensor.size, self.depth, *(axis.reach for axis in self.axes))

    def argument(self) -> Argument:
        return (
            *codec(self.tensor, self.zero_point and self.zero_point.broadcast_to((1, 1)), 1),
            read(self.tensor),
            self.lines,
            self.channels,
            self.groups,
            int(self._run()),
            *(axis.argument() for axis in reversed(self.axes)),
        )

    def _run(self) -> _Run:
        inner = self.axes[-1]
        if inner.is_pointwise and inner.positions % 4 == 0:
            return _Run.ALONG_PIXELS
        if inner.is_unpadded and inner.dilation == 1 and inner.taps % 4 == inner.stride % 4 == 0:
            return _Run.ALONG_TAPS
        return _Run.SCALARS


def group_count(call: Call) -> int:
    groups = int(call.attributes["group"])
    call.require(groups > 0, "group must be positive")
    return groups


def kernel_shape(call: Call, x: Sequence[Size], w: Sequence[Size]) -> Sequence[Size]:
    """The weights' spatial sizes, which the attribute may only repeat."""
    call.require(len(x) > 2, f"the input has shape {x}, without a spatial axis")
    call.require(len(w) == len(x), f"the weights have rank {len(w)}, but the input has rank {len(x)}")
    declared = call.attributes.get("kernel_shape") or w[2:]
    complaint = f"kernel_shape is {list(declared)}, but the weights have shape {w}"
    call.require(len(declared) == len(w) - 2, complaint)
    for size, actual in zip(declared, w[2:], strict=True):
        call.require(size == actual, complaint)
    return w[2:]


def require_bias(call: Call, index: int, channels: Size) -> None:
    if call.has(index):
        shape = call.shape(index)
        complaint = f"the bias has shape {shape}, but there are {channels} output channels"
        call.require(len(shape) == 1 and shape[0] == channels, complaint)


def by_filter(values: Tensor, groups: int, filters: int) -> Tensor:
    """A scalar, or a dense value for each output channel, as [group, filter, 1]."""
    step = int(values.size > 1)
    return values.view((groups, filters, 1), (filters * step, step, 0))


def may_be_direct(filters: Size, depth: Size) -> bool:
    return provable(filters <= _FEW_FILTERS) or provable(depth <= _SHALLOW)


def is_direct(step: Step, windows: Windows, filters: int) -> bool:
    fills_gpu = windows.groups * windows.lines >= step.target.multiprocessors * THREADS
    return may_be_direct(filters, windows.depth) and (windows.depth <= LONGEST_WALK or fills_gpu)


def launch_direct(
    step: Step, family: Family, template: str, weights: Operand, windows: Windows, output: Output
) -> None:
    filter_vectors = ceil_div(weights.matrices.shape[1], 4)
    threads = windows.groups * filter_vectors * windows.lines
    step.launch(
        family.kernel(f"{template}_direct"),
        ceil_div(threads, THREADS),
        THREADS,
        divisor(windows.lines),
        divisor(filter_vectors),
        threads,
        weights.argument(1),
        windows.argument(),
        output,
    )
