"""What the verifier's checks share: the address of each element, and their error."""

import numpy as np

from ep_cuda.core.runtime_sizes import RuntimeSize, Table


class UnsoundPlanError(AssertionError):
    pass


def demand(condition, complaint):
    if not condition:
        raise UnsoundPlanError(complaint)


def longest(sizes):
    """A program for many lengths of a cache is checked at the greatest, and one for counts at its first."""
    return [_checked(size.values) if isinstance(size, RuntimeSize) else size for size in sizes]


def _checked(values):
    return values.at(-1 if isinstance(values, Table) else values.counts.first)


def element_starts(tensor):
    """Where in its buffer each element starts, in row-major order."""
    offsets = np.array(longest([tensor.offset]))
    for size, stride in zip(longest(tensor.shape), longest(tensor.strides), strict=True):
        offsets = (offsets[:, None] + stride * np.arange(size)).ravel()
    return offsets * tensor.dtype.itemsize


def every_byte(tensor):
    return (element_starts(tensor)[:, None] + np.arange(tensor.dtype.itemsize)).ravel()
