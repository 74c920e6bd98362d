"""Small tensors whose elements follow counts, and how values pass from one segment's counts to the next's."""

import itertools
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ep_cuda.core.counts import Counts
from ep_cuda.core.dtypes import INT32, INT64, DType
from ep_cuda.core.runtime_sizes import NeedsFixedLength, RuntimeSize
from ep_cuda.core.sizes import Undecided
from ep_cuda.core.tensor import Buffer, Tensor, TensorSequence, Value, dense_strides, tensors_in
from ep_cuda.executor.analysis.constant_folding import MOST_SYMBOLIC_ELEMENTS
from ep_cuda.executor.program.resume import ResumePoint
from ep_cuda.registry.base.op import Op
from ep_cuda.registry.base.step import Step


def size_tensor(name: str, dtype: DType, shape: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Kernels find its elements among the parameter block's 64-bit words.

    If that is not its layout, the buffer takes no bytes, and only rules can read it.
    """
    if RuntimeSize not in map(type, sizes):
        return Tensor.constant(name, np.array(sizes).astype(dtype).reshape(shape))
    is_readable = dtype == INT64 or (dtype == INT32 and len(sizes) == 1)
    buffer = Buffer(name, len(sizes) * dtype.itemsize * is_readable, np.fromiter(sizes, object))
    return Tensor(buffer, dtype, tuple(shape), dense_strides(shape))


def folded_sizes(op: Op, step: Step, is_required: bool) -> Tensor | None:
    """Shape arithmetic on counts. None if a kernel should compute it."""
    if op.fold and step.output_shapes:
        shape, dtype = step.output_shapes[0], step.output_dtypes[0]
        is_small = RuntimeSize not in map(type, shape) and math.prod(shape) <= MOST_SYMBOLIC_ELEMENTS
        is_known = op.lower is None or all(x is None or _is_known(x) for x in step.inputs)
        if is_small and is_known:
            with suppress(Undecided, NeedsFixedLength, TypeError), np.errstate(all="ignore"):
                found = op.fold(step, shape)
                sizes = [found] if isinstance(found, RuntimeSize) else np.asarray(found).ravel().tolist()
                tensor = size_tensor(step.output_names[0], dtype, shape, sizes)
                if is_required or tensor.buffer.nbytes:
                    return tensor
    if is_required:
        raise NeedsFixedLength
    return None


def _is_known(value: Value) -> bool:
    return isinstance(value, Tensor) and value.data is not None and value.size <= MOST_SYMBOLIC_ELEMENTS


def settled(shape: Sequence[int]) -> tuple[int, ...]:
    """With plain integers for the sizes that a guard makes 0 or 1, since no kernel expects those to vary."""
    return tuple([0 if size == 0 else 1 if size == 1 else size for size in shape])


def sizes_in(values: Iterable[Value]) -> list[int]:
    """All that describe the tensors, and those that they hold."""
    sizes: list[int] = []
    # What a loop has settled follows no count, and may be long.
    groups = (value.loose if isinstance(value, TensorSequence) else tensors_in(value) for value in values)
    for tensor in itertools.chain.from_iterable(groups):
        sizes += tensor.offset, *tensor.shape, *tensor.strides
        if tensor.buffer.holds_runtime_sizes and tensor.buffer.contents is not None:
            sizes += tensor.buffer.contents.flat
    return sizes


def resumed(start: ResumePoint, counts: Counts) -> ResumePoint:
    """In terms of the next segment's counts, of which some may have narrower ranges or be fixed."""
    following = counts if any(len(span) > 1 for span in counts.ranges) else None
    if start.counts is None:
        return replace(start, counts=following)

    def adopted(tensor: Tensor) -> Tensor:
        if not tensor.changes:
            return tensor
        buffer = tensor.buffer
        if buffer.holds_runtime_sizes and buffer.contents is not None:
            sizes = list(map(counts.adopted, buffer.contents.flat))
            buffer = size_tensor(buffer.name, tensor.dtype, (len(sizes),), sizes).buffer
        shape, strides = (tuple(map(counts.adopted, sizes)) for sizes in (tensor.shape, tensor.strides))
        return Tensor(buffer, tensor.dtype, shape, strides, counts.adopted(tensor.offset))

    def adopted_value(value: Value) -> Value:
        if isinstance(value, TensorSequence):
            return replace(value, loose=tuple(map(adopted, value.loose)))
        return adopted(value) if isinstance(value, Tensor) else value

    return replace(
        start,
        counts=following,
        sizes={name: counts.adopted(size) for name, size in start.sizes.items()},
        values={value: adopted_value(found) for value, found in start.values.items()},
    )
