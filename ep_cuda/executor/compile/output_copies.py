"""Puts a segment's results in the form in which they leave it, copying only where they are not."""

import functools
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from ep_cuda.core.dtypes import STORABLE
from ep_cuda.core.limits import Allowance
from ep_cuda.core.runtime_sizes import RuntimeSize, most
from ep_cuda.core.tensor import COLLECTED, Buffer, Tensor, Value, each_tensor
from ep_cuda.executor.program.resume import ResumePoint


class OutputCopies:
    def __init__(
        self, start: ResumePoint, copy: Callable[[ir.Value, Tensor], Tensor], host: Allowance, may_keep: bool
    ) -> None:
        """`may_keep` lets a kernel write an output straight into the memory that the caller receives."""
        self._start, self._copy, self._host, self._may_keep = start, copy, host, may_keep
        self._rooms = dict(start.extended.values())
        self._dense: dict[Tensor, Tensor] = {}
        self._claimed: set[Buffer] = set()
        self.left_on_device: dict[Tensor, tuple[int, int] | None] = {}

    def prepare(
        self, wanted: Sequence[ir.Value], find: Callable[[ir.Value], Value], on_device: Collection[ir.Value]
    ) -> tuple[Value, ...]:
        results: list[Value] = [None] * len(wanted)
        for position in sorted(range(len(wanted)), key=lambda position: wanted[position] in on_device):
            value = wanted[position]
            send = self._for_device if value in on_device else self._for_host
            results[position] = each_tensor(find(value), functools.partial(send, value))
        return tuple(results)

    def _for_host(self, value: ir.Value, tensor: Tensor) -> Tensor:
        """Dense, so that one copy fetches it."""
        if not _can_be_fetched(tensor):
            if tensor not in self._dense:
                self._dense[tensor] = self._copy(value, tensor)
            tensor = self._dense[tensor]
        elif tensor.buffer.contents is not None and tensor.nbytes > tensor.buffer.nbytes:
            self._host.spend(tensor.nbytes, f"the value {value.name!r}")  # a broadcast takes its full size
        self._claimed.add(tensor.buffer)
        return tensor

    def _for_device(self, value: ir.Value, tensor: Tensor) -> Tensor:
        """Alone in its memory, since the caller may donate it."""
        if tensor.dtype not in STORABLE:
            return self._for_host(value, tensor)
        room = self._rooms.get(tensor)
        if tensor.buffer in self._claimed or not (room or self._can_stay(tensor)):
            tensor, room = self._copy(value, tensor), None
        elif not room:
            tensor = tensor.with_dense_strides()
        self._claimed.add(tensor.buffer)
        self.left_on_device[tensor] = room
        return tensor

    def _can_stay(self, tensor: Tensor) -> bool:
        buffer = tensor.buffer
        if most(tensor.offset) or not tensor.is_dense or most(tensor.nbytes) != buffer.nbytes:
            return False
        if buffer.device_index is not None:
            return buffer.is_donated
        is_new = buffer.contents is None and buffer.host_index is None and buffer not in self._start.places
        return self._may_keep and is_new and buffer is not COLLECTED


def _can_be_fetched(tensor: Tensor) -> bool:
    buffer = tensor.buffer
    if not tensor.changes:
        return tensor.is_dense or buffer.contents is not None
    is_computed = buffer.contents is None and buffer.host_index is None and buffer.device_index is None
    if not (is_computed and tensor.is_dense) or isinstance(tensor.offset, RuntimeSize):
        return False
    # The download is as long as the range allows, and the range of a count may outgrow what it divides.
    return tensor.offset * tensor.dtype.itemsize + most(tensor.nbytes) <= buffer.nbytes
