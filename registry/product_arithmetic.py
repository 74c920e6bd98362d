"""The host side of kernels/product_arithmetic.cuh: what happens before and after the sums of a product."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, DType
from ep_cuda.core.tensor import Tensor, collapse
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument, read
from ep_cuda.registry.launching import Axes, Generated, bits_of, instance, view


class Arithmetic(Enum):
    PLAIN = "operands and results of one type"
    QUANTISED = "bytes less their zero points, summed into int32"
    REQUANTISED = "the same, scaled back to bytes"


@dataclass(frozen=True)
class Family:
    """The instances of the templates of one file that agree in their leading parameters."""

    source: str
    arithmetic: Arithmetic
    dtype: DType  # of the results
    rank: int
    index: str = "i32"
    trailing: tuple[Generated, ...] = ()  # after each template's own parameters

    def kernel(self, template: str, *parameters: int) -> Kernel:
        dtype = bits_of(self.dtype) if self.arithmetic is Arithmetic.REQUANTISED else self.dtype
        return instance(
            self.source,
            template,
            self.arithmetic.name,
            dtype,
            self.rank,
            self.index,
            *parameters,
            *self.trailing,
        )


@dataclass(frozen=True)
class Finish:
    """What becomes of the sums. `terms` broadcast to the matrices of results, and `rest` follows them."""

    arithmetic: Arithmetic
    terms: tuple[Tensor | None, ...]
    rest: tuple[Argument, ...]

    def with_terms(self, change: Callable[[Tensor], Tensor]) -> "Finish":
        return replace(self, terms=tuple(tensor and change(tensor) for tensor in self.terms))

    def argument(self, rank: int) -> Argument:
        return *(term(tensor, rank) for tensor in self.terms), *self.rest


def sum_dtype(dtype: DType) -> DType:
    """Wrapping<T>."""
    if dtype in FLOATS:
        return FLOAT64 if dtype == FLOAT64 else FLOAT32
    return np.dtype(np.uint64 if dtype.itemsize == 8 else np.uint32)


def affine(dtype: DType, addend: Tensor | None = None) -> Finish:
    """sum + addend."""
    number = sum_dtype(dtype).type
    return Finish(Arithmetic.PLAIN, (addend,), ((number(1), number(addend is not None)),))


def integer_sums() -> Finish:
    """The sums of quantised operands as they are."""
    return replace(affine(INT32), arithmetic=Arithmetic.QUANTISED)


def requantise(
    row_bias: Tensor | None, row_scales: Tensor, column_scales: Tensor, scale: Tensor, zero_point: Tensor
) -> Finish:
    """The scales are float32."""
    rest = read(scale), read(zero_point), _sign_bit(zero_point)
    return Finish(Arithmetic.REQUANTISED, (row_bias, row_scales, column_scales), rest)


def codec(operand: Tensor, zero_points: Tensor | None, rank: int) -> tuple[Argument, ...]:
    """The members of the operand's codec. Only quantised ops multiply bytes."""
    return (term(zero_points, rank), _sign_bit(operand)) if operand.dtype.itemsize == 1 else ()


def batch_axes(matrices: Tensor) -> Axes:
    return collapse(matrices.shape[:-2], matrices.strides[:-2])


def _sign_bit(tensor: Tensor) -> int:
    return 0x80 if tensor.dtype.kind == "i" else 0


def term(matrices: Tensor | None, rank: int) -> Argument:
    """A Term."""
    if matrices is None:
        return 0, (0, 1, *[((1, 0), 0)] * rank), 0, 0
    return 1, view(read(matrices), batch_axes(matrices), rank), *matrices.strides[-2:]
