"""Sums of values times constants, whose constants are combined in float64."""

from typing import NamedTuple

import numpy as np

from ep_cuda.core.dtypes import Array

_ONE = np.ones(())


class Addend(NamedTuple):
    handle: int  # of a FormulaBuilder
    factor: Array
    most: float  # the magnitude that the value cannot exceed


class Affine(NamedTuple):
    """Each operation gives None where it would need larger constants than it is given, or more of them."""

    addends: tuple[Addend, ...]
    shift: Array | None = None

    @staticmethod
    def of(handle: int, most: float = np.inf) -> "Affine":
        return Affine((Addend(handle, _ONE, most),))

    @property
    def most(self) -> float:
        """The magnitude that it cannot exceed. NaN or infinite if none is known."""
        shift = 0 if self.shift is None else np.abs(self.shift).max(initial=0)
        return float(sum(np.abs(factor).max() * most for _, factor, most in self.addends) + shift)

    def times(self, factor: Array) -> "Affine | None":
        own = self.shift, *(addend.factor for addend in self.addends)
        if (factor.size > 1 and len(self.addends) > 1) or any(_make_matrix(x, factor) for x in own):
            return None
        addends = tuple(addend._replace(factor=addend.factor * factor) for addend in self.addends)
        return Affine(addends, None if self.shift is None else self.shift * factor)

    def plus(self, other: "Affine") -> "Affine | None":
        addends = *self.addends, *other.addends
        if self.shift is None or other.shift is None:
            return Affine(addends, other.shift if self.shift is None else self.shift)
        return None if _make_matrix(self.shift, other.shift) else Affine(addends, self.shift + other.shift)


def _make_matrix(a: Array | None, b: Array) -> bool:
    """As one for each row and one for each column would."""
    return a is not None and np.broadcast(a, b).size > max(a.size, b.size)
