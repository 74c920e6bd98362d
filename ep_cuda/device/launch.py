"""A launch described without addresses, and its binding to a function and to memory."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, TypeAlias

import numpy as np

from ep_cuda.core.errors import DeviceError
from ep_cuda.core.tensor import Buffer, Tensor
from ep_cuda.device.argument_layout import (
    BLOCK_WORD,
    CLOSE,
    INTEGER,
    OPEN,
    POINTER,
    REAL,
    Token,
    layout_of,
)
from ep_cuda.device.interface import DEFAULT_SHARED_LIMIT, Access, BoundLaunch, Dim3, Function, Region
from ep_cuda.device.kernel import Kernel, Parameter

# The parameter block: 64-bit words in device memory, refreshed before each run. Word 0 is the error word.
PARAMETER_BLOCK = Buffer("parameter block", 256)
RUN_COUNTER_WORD = 1
_IN_BLOCK = 1 << 62  # see kernels/arguments.cuh
_WORD_MASK = 2**64 - 1
_store_word = struct.Struct("<Q").pack_into


@dataclass(slots=True, unsafe_hash=True)
class Pointer:
    """A Pointer<T> argument: the tensor's first element, with leave to reach the tensor's extent."""

    tensor: Final[Tensor]
    access: Final[Access]


@dataclass(frozen=True, slots=True)
class BlockWord:
    """A Size or Pointer<T> argument that the kernel reads from the parameter block when it runs."""

    index: int


# Inside a struct, which is a tuple, an int is 64 bits wide and a NumPy scalar keeps its width.
Argument: TypeAlias = "int | float | np.generic | Pointer | BlockWord | tuple[Argument, ...]"


def read(tensor: Tensor) -> Pointer:
    return Pointer(tensor, Access.READ)


def write(tensor: Tensor) -> Pointer:
    """The launch writes every element of the tensor."""
    return Pointer(tensor, Access.WRITE if tensor.is_packed else Access.UPDATE)


def update(tensor: Tensor) -> Pointer:
    return Pointer(tensor, Access.UPDATE)


class _Packed(NamedTuple):
    """An address is known by its place among the bytes, and by its distance from its buffer's start."""

    blank: bytes  # with zeros in place of the addresses
    pointers: list[tuple[int, int]]
    block_words: list[tuple[int, int]]


class _Arguments:
    """An argument list, flattened. Launches that differ only in their buffers share it and its packing."""

    __slots__ = ("_form", "_given", "_packed", "_values", "block_words", "pointers")

    def __init__(self, given: tuple[Argument, ...]) -> None:
        self._given = given
        self._form: list[Token] = []
        self._values: list[int | float | bytes] = []
        self._packed: _Packed | None = None
        self.pointers: list[Pointer] = []
        self.block_words: list[BlockWord] = []
        self._add(given)

    def _add(self, arguments: tuple[Argument, ...]) -> None:
        form, values = self._form, self._values
        for argument in arguments:
            if isinstance(argument, int):
                form.append(INTEGER)
                values.append(argument & _WORD_MASK)
            elif isinstance(argument, tuple):
                form.append(OPEN)
                self._add(argument)
                form.append(CLOSE)
            elif isinstance(argument, Pointer):
                form.append(POINTER)
                self.pointers.append(argument)
            elif isinstance(argument, float):
                form.append(REAL)
                values.append(argument)
            elif isinstance(argument, BlockWord):
                form.append(BLOCK_WORD)
                self.block_words.append(argument)
            else:
                form.append(argument.itemsize)
                values.append(argument.tobytes())

    def packed(self, function: Function) -> _Packed:
        if self._packed is None:
            layout = layout_of(function.name, function.signature, tuple(self._form))
            for value, position in layout.numbers:
                self._values[value] = _number(self._given[position], function.signature[position], function)
            shifts = [pointer.tensor.offset * pointer.tensor.dtype.itemsize for pointer in self.pointers]
            self._packed = _Packed(
                layout.format.pack(*self._values),
                list(zip(layout.pointers_at, shifts, strict=True)),
                [(at, 8 * self.block_words[n].index) for n, at in enumerate(layout.block_words_at)],
            )
        return self._packed


def _number(number: Argument, parameter: Parameter, function: Function) -> bytes:
    bits = 8 * parameter.nbytes
    if parameter.type.startswith("f"):
        return np.array(number, f"float{bits}").tobytes()
    if not isinstance(number, int) or not -(1 << bits - 1) <= number < 1 << bits:
        raise DeviceError(f"{function.name} takes a {bits}-bit integer, but got {number}.")
    return number.to_bytes(parameter.nbytes, "little", signed=number < 0)


class Launch:
    __slots__ = ("_arguments", "block", "buffers", "grid", "kernel", "shared_bytes")

    def __init__(
        self, kernel: Kernel, grid: Dim3, block: Dim3, arguments: tuple[Argument, ...], shared_bytes: int = 0
    ) -> None:
        self.kernel, self.grid, self.block, self.shared_bytes = kernel, grid, block, shared_bytes
        self._arguments = _Arguments(arguments)
        self.buffers = [pointer.tensor.buffer for pointer in self._arguments.pointers]  # one for each pointer

    def moved(self, buffers: Mapping[Buffer, Buffer]) -> "Launch":
        """The same launch, with some buffers standing in for others."""
        twin = Launch.__new__(Launch)
        twin.kernel, twin.grid, twin.block = self.kernel, self.grid, self.block
        twin.shared_bytes, twin._arguments = self.shared_bytes, self._arguments
        twin.buffers = list(map(buffers.get, self.buffers, self.buffers))
        return twin

    def pointers(self) -> list[Pointer]:
        pairs = zip(self._arguments.pointers, self.buffers, strict=True)
        return [Pointer(pointer.tensor.on(buffer), pointer.access) for pointer, buffer in pairs]

    def views_of(self, buffer: Buffer) -> list[Tensor]:
        pointers = self._arguments.pointers
        return [pointers[n].tensor.on(buffer) for n, found in enumerate(self.buffers) if found is buffer]


def bind(
    launch: Launch,
    function: Function,
    address_of: Callable[[Buffer], int],
    undefined: Sequence[Buffer] = (),
) -> BoundLaunch:
    """Pack the arguments as the compiled signature declares them."""
    blank, pointers, block_words = launch._arguments.packed(function)
    packed = bytearray(blank)
    for index, buffer in enumerate(launch.buffers):
        at, shift = pointers[index]
        _store_word(packed, at, address_of(buffer) + shift)
    regions: tuple[Region, ...] = ()
    for at, shift in block_words:
        if not launch.kernel.reads_parameter_block:
            raise DeviceError(f"{launch.kernel.expression} is not compiled to read the parameter block.")
        address = address_of(PARAMETER_BLOCK) + shift
        _store_word(packed, at, address | _IN_BLOCK)
        regions += (Region(PARAMETER_BLOCK.name, address, 8, Access.READ, at),)
    junk: tuple[tuple[int, int], ...] = ()
    if function.needs_regions:
        for pointer, (at, _) in zip(launch.pointers(), pointers, strict=True):
            buffer, (first, nbytes) = pointer.tensor.buffer, pointer.tensor.extent
            regions += (Region(buffer.name, address_of(buffer) + first, nbytes, pointer.access, at),)
        junk = tuple((address_of(buffer), buffer.nbytes) for buffer in undefined)
    if launch.shared_bytes > DEFAULT_SHARED_LIMIT:
        function.allow_shared(launch.shared_bytes)
    return BoundLaunch(function, launch.grid, launch.block, launch.shared_bytes, bytes(packed), regions, junk)
