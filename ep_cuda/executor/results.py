"""Turns a segment's results into host values that the receiver owns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ep_cuda.core.dtypes import Array
from ep_cuda.core.tensor import HostObject, Tensor, TensorSequence, Value
from ep_cuda.executor.program import Segment

Reader = Callable[[Sequence[Any]], Any]  # from a run's host values


def readers(segment: Segment, staged: Mapping[Tensor, Array]) -> list[Reader]:
    """`staged` says where each download lands. The readers do not keep the segment alive."""
    is_for_caller = segment.pause is None

    def reader(value: Value) -> Reader:
        if value is None:
            return lambda host: None
        if isinstance(value, HostObject):
            return lambda host: host[value.host_index]
        if isinstance(value, TensorSequence):
            items = [reader(item) for item in value.items]
            return lambda host: [item(host) for item in items]
        if not value.size:
            return lambda host: np.empty(value.shape, value.dtype)
        if (index := value.buffer.host_index) is not None:
            part = slice(value.offset, value.offset + value.size)
            return lambda host: host[index].reshape(-1)[part].reshape(value.shape).copy()
        known = value.data
        if known is not None and not is_for_caller:
            return lambda host: known  # a weight is read-only, so the CPU provider can borrow it
        source = staged[value] if known is None else known
        return lambda host: source.copy()

    return [reader(value) for value in segment.results]


def stand_in(value: Value) -> Any:
    """A host value of the same shape, for planning without running."""
    if isinstance(value, TensorSequence):
        return [stand_in(item) for item in value.items]
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if isinstance(value, Tensor) else value
