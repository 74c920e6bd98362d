"""A launch described without addresses, and its binding to a function and to memory."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, TypeAlias

import numpy as np

from ep_cuda.core.errors import DeviceError
from ep_cuda.core.footprint import Footprint, footprint
from ep_cuda.core.runtime_sizes import RuntimeSize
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
from ep_cuda.device.interface import Access, BoundLaunch, Dim3, Function, Region, Stream
from ep_cuda.device.kernel import Kernel, Parameter
from ep_cuda.device.library import LibraryCall
from ep_cuda.device.tensor_map import TENSOR_MAP_BYTES, TmaLayout

# The parameter block: 64-bit words in device memory, refreshed when they change.
PARAMETER_BLOCK = Buffer("parameter block", 256)
RUN_COUNTER_WORD = 0
# A 32-bit word for each fault that a segment can report. Kernels write them straight into the host's memory.
ERROR_WORDS = Buffer("error words", 0)
_IN_BLOCK = 1 << 62  # see kernels/base/arguments.cuh
_STEADY_SIZES = "#define EP_STEADY_SIZES"
_WORD_MASK = 2**64 - 1
_store_word = struct.Struct("<Q").pack_into


@dataclass(slots=True, unsafe_hash=True)
class Pointer:
    """A Pointer<T> argument: the tensor's first element. The kernel may reach the tensor's extent."""

    tensor: Final[Tensor]
    access: Final[Access]


class BarePointer(Pointer):
    """A plain T* argument, whose address cannot come from the parameter block."""

    __slots__ = ()


class SpendingPointer(Pointer):
    """Through it a launch drops or moves what a donated input held, which a failed run then invalidates."""

    __slots__ = ()


class PrefetchPointer(Pointer):
    """Through it a launch only prefetches a constant that a later one reads."""

    __slots__ = ()


@dataclass(slots=True, unsafe_hash=True)
class TensorMap:
    """A TMA descriptor through which the kernel reads the tensor. Its address is baked in."""

    tensor: Final[Tensor]
    layout: Final[TmaLayout]


# Inside a struct, which is a tuple, an int is 64 bits wide and a NumPy scalar keeps its width.
# Bytes are 64-bit words that were packed beforehand.
Argument: TypeAlias = (
    "int | float | bytes | np.generic | Pointer | TensorMap | RuntimeSize | tuple[Argument, ...]"
)


def read(tensor: Tensor) -> Pointer:
    return Pointer(tensor, Access.READ)


def write(tensor: Tensor) -> Pointer:
    """The launch writes every element of the tensor."""
    return Pointer(tensor, Access.WRITE if tensor.is_packed else Access.UPDATE)


def update(tensor: Tensor) -> Pointer:
    return Pointer(tensor, Access.UPDATE)


def prefetch(tensor: Tensor) -> Pointer:
    return PrefetchPointer(tensor, Access.READ)


def spend(tensor: Tensor) -> Pointer:
    return SpendingPointer(tensor, Access.UPDATE)


# A pointer's position, whether the launch may write through it, and which part of the buffer.
Use: TypeAlias = tuple[int, bool, Footprint | None]


class _Packed(NamedTuple):
    """An address is known by its place among the bytes, and by its distance from its buffer's start."""

    blank: bytes  # with zeros in place of the addresses
    pointers: list[tuple[int, int]]
    runtime_sizes: Sequence[int]


class _Arguments:
    """An argument list, flattened. Launches that differ only in their buffers share it and its packing."""

    __slots__ = ("_given", "_packed", "_tokens", "_uses", "_values", "maps", "pointers", "runtime_sizes")

    def __init__(self, given: tuple[Argument, ...]) -> None:
        self._given = given
        self._tokens: list[Token] = []
        self._values: list[int | float | bytes] = []
        self._packed: _Packed | None = None
        self._uses: list[Use] | None = None
        self.pointers: list[Pointer] = []
        self.maps: dict[int, TmaLayout] = {}  # by the position among the pointers
        self.runtime_sizes: list[RuntimeSize] = []
        self._add(given)

    def _add(self, arguments: tuple[Argument, ...]) -> None:
        tokens, values = self._tokens, self._values
        for argument in arguments:
            if isinstance(argument, int):
                tokens.append(INTEGER)
                values.append(argument & _WORD_MASK)
            elif isinstance(argument, tuple):
                tokens.append(OPEN)
                self._add(argument)
                tokens.append(CLOSE)
            elif isinstance(argument, Pointer):
                tokens.append(POINTER)
                self.pointers.append(argument)
            elif isinstance(argument, bytes):
                tokens.append(len(argument))
                values.append(argument)
            elif isinstance(argument, float):
                tokens.append(REAL)
                values.append(argument)
            elif isinstance(argument, RuntimeSize):
                tokens.append(BLOCK_WORD)
                self.runtime_sizes.append(argument)
            elif isinstance(argument, TensorMap):
                self.maps[len(self.pointers)] = argument.layout
                self._add(((read(argument.tensor), bytes(TENSOR_MAP_BYTES - 8)),))
            else:
                tokens.append(argument.itemsize)
                values.append(argument.tobytes())

    @property
    def has_marked_number(self) -> bool:
        return any(type(value) is int and value >> 62 == 1 for value in self._values)

    def uses(self) -> list[Use]:
        if self._uses is None:
            self._uses = [
                (index, writes, footprint(pointer.tensor, writes))
                for index, pointer in enumerate(self.pointers)
                if (writes := pointer.access is not Access.READ) or pointer.tensor.buffer.contents is None
            ]
        return self._uses

    def packed(self, function: Function) -> _Packed:
        if self._packed is None:
            layout = layout_of(function.name, function.signature, tuple(self._tokens))
            for value, position in layout.numbers:
                self._values[value] = _number(self._given[position], function.signature[position], function)
            shifts = [pointer.tensor.offset * pointer.tensor.dtype.itemsize for pointer in self.pointers]
            self._packed = _Packed(
                layout.format.pack(*self._values),
                list(zip(layout.pointers_at, shifts, strict=True)),
                layout.block_words_at,
            )
        return self._packed


def _number(number: Argument, parameter: Parameter, function: Function) -> bytes:
    bits = 8 * parameter.nbytes
    if parameter.type.startswith("f"):
        return np.array(number, f"float{bits}").tobytes()
    if not isinstance(number, int) or not -(1 << bits - 1) <= number < 1 << bits:
        raise DeviceError(f"{function.name} takes a {bits}-bit integer, but got {number!r}.")
    return number.to_bytes(parameter.nbytes, "little", signed=number < 0)


class Launch:
    __slots__ = (
        "_arguments",
        "block",
        "buffers",
        "grid",
        "kernel",
        "multiply_adds",
        "nbytes",
        "note",
        "only_moves",
        "shared_bytes",
    )

    def __init__(
        self,
        kernel: Kernel,
        grid: Dim3,
        block: Dim3,
        arguments: tuple[Argument, ...],
        shared_bytes: int = 0,
        multiply_adds: int = 0,
        nbytes: int | None = None,
        only_moves: bool = False,
    ) -> None:
        """For reports: `multiply_adds` are those of a GEMM, a convolution or attention, and `nbytes` what a
        launch reads and writes if that is only a small part of its operands. It `only_moves` if all that it
        stores are copies of elements, or of a constant.
        """
        self.multiply_adds, self.nbytes, self.only_moves = multiply_adds, nbytes, only_moves
        self.note: object = None  # what it computes, for those that fuse launches
        self.kernel, self.grid, self.block, self.shared_bytes = kernel, grid, block, shared_bytes
        self._arguments = _Arguments(arguments)
        self.buffers = [pointer.tensor.buffer for pointer in self._arguments.pointers]  # one for each pointer

    def runtime_sizes(self) -> Sequence[RuntimeSize]:
        return self._arguments.runtime_sizes

    def uses(self) -> Sequence[Use]:
        """Of all pointers but those that read a constant."""
        return self._arguments.uses()

    @property
    def can_read_parameter_block(self) -> bool:
        """Not a library, nor a kernel with bare pointers, or with a number that has the bit _IN_BLOCK."""
        if isinstance(self.kernel, LibraryCall) or self._arguments.has_marked_number:
            return False
        if BarePointer in map(type, self._arguments.pointers):
            return False
        return not (self.runtime_sizes() and _STEADY_SIZES in self.kernel.source.text)

    def baked_tensors(self) -> list[Tensor]:
        """Those whose address and sizes must be the same in every run."""
        if not self.can_read_parameter_block:
            return [pointer.tensor for pointer in self.pointers()]
        return [self._arguments.pointers[n].tensor.on(self.buffers[n]) for n in self._arguments.maps]

    def moved(self, buffers: Mapping[Buffer, Buffer]) -> "Launch":
        """The same launch, with some buffers standing in for others of their size and kind."""
        twin = Launch.__new__(Launch)
        twin.kernel, twin.grid, twin.block = self.kernel, self.grid, self.block
        twin.shared_bytes, twin._arguments = self.shared_bytes, self._arguments
        twin.multiply_adds, twin.nbytes, twin.note = self.multiply_adds, self.nbytes, self.note
        twin.only_moves = self.only_moves
        twin.buffers = list(map(buffers.get, self.buffers, self.buffers))
        return twin

    def own(self, tensor: Tensor) -> Tensor:
        """A tensor of its note, which may be that of the launch that this one was moved from."""
        for pointer, buffer in zip(self._arguments.pointers, self.buffers, strict=True):
            if pointer.tensor.buffer is tensor.buffer:
                return tensor.on(buffer)
        return tensor

    def ending_with(self, kernel: Kernel, argument: Argument, shared_bytes: int) -> "Launch":
        """With another kernel, and another last argument."""
        *kept, last = self._arguments._given
        costs = self.multiply_adds, self.nbytes
        other = Launch(kernel, self.grid, self.block, (*kept, argument), shared_bytes, *costs)
        count = len(self.buffers) - len(pointers_in(last))
        other.buffers[:count] = self.buffers[:count]
        return other

    def starting_with(self, argument: Argument) -> "Launch":
        """With another first argument, in place of one without pointers."""
        other = self.moved({})
        other._arguments = _Arguments((argument, *self._arguments._given[1:]))
        other.buffers[:0] = [pointer.tensor.buffer for pointer in pointers_in(argument)]
        return other

    def followed_by(self, kernel: Kernel, argument: Argument) -> "Launch":
        """With another kernel, which takes one more argument."""
        other = self.moved({})
        other.kernel, other._arguments = kernel, _Arguments((*self._arguments._given, argument))
        other.buffers += [pointer.tensor.buffer for pointer in other._arguments.pointers[len(self.buffers) :]]
        return other

    def accesses(self) -> list[tuple[Buffer, bool]]:
        """For each pointer, its buffer and whether the launch may write there."""
        pairs = zip(self._arguments.pointers, self.buffers, strict=True)
        return [(buffer, pointer.access is not Access.READ) for pointer, buffer in pairs]

    def pointers(self) -> list[Pointer]:
        pairs = zip(self._arguments.pointers, self.buffers, strict=True)
        return [Pointer(pointer.tensor.on(buffer), pointer.access) for pointer, buffer in pairs]

    def operands(self) -> list[Pointer]:
        """The pointers but those that only prefetch."""
        pairs = zip(self._arguments.pointers, self.pointers(), strict=True)
        return [own for given, own in pairs if type(given) is not PrefetchPointer]

    def spent_buffers(self) -> list[Buffer]:
        pointers = self._arguments.pointers
        if SpendingPointer not in map(type, pointers):
            return []
        return [
            buffer for x, buffer in zip(pointers, self.buffers, strict=True) if type(x) is SpendingPointer
        ]

    def views_of(self, buffer: Buffer) -> list[Tensor]:
        pointers = self._arguments.pointers
        return [pointers[n].tensor.on(buffer) for n, found in enumerate(self.buffers) if found is buffer]


def pointers_in(argument: Argument) -> list[Pointer]:
    return _Arguments((argument,)).pointers


def bind(
    launch: Launch,
    function: Function,
    address_of: Callable[[Buffer], int],
    undefined: Sequence[Buffer] = (),
    word_address: Callable[[Tensor | RuntimeSize], int | None] | None = None,
) -> BoundLaunch:
    """Pack the arguments as the compiled signature declares them.

    `word_address` says where the kernel finds each size or pointer that changes between runs. With it, the
    regions of the tensors are left for the caller to supply on each run.
    """
    blank, pointers, runtime_sizes = launch._arguments.packed(function)
    packed, regions = bytearray(blank), []
    if word_address is None:
        assert not runtime_sizes
        for index, buffer in enumerate(launch.buffers):
            at, shift = pointers[index]
            _store_word(packed, at, address_of(buffer) + shift)
    else:
        words = [
            (at, word_address(size)) for at, size in zip(runtime_sizes, launch.runtime_sizes(), strict=True)
        ]
        for (at, shift), pointer in zip(pointers, launch.pointers(), strict=True):
            words.append((at, address := word_address(pointer.tensor)))
            if address is None:
                _store_word(packed, at, address_of(pointer.tensor.buffer) + shift)
        for at, address in words:
            if address is not None:
                _store_word(packed, at, address | _IN_BLOCK)
                regions.append(Region(PARAMETER_BLOCK.name, address, 8, Access.READ, None, is_constant=True))
    for index, layout in launch._arguments.maps.items():
        at, shift = pointers[index]
        packed[at : at + TENSOR_MAP_BYTES] = function.encode(
            layout, address_of(launch.buffers[index]) + shift
        )
    unwritten: tuple[tuple[int, int], ...] = ()
    if function.needs_regions:
        regions += () if word_address else regions_of(launch, function, address_of)
        unwritten = tuple((address_of(buffer), buffer.nbytes) for buffer in undefined)
    if launch.shared_bytes:  # however few, since the kernel's static ones count towards the default limit
        function.allow_shared(launch.shared_bytes)
    return BoundLaunch(
        function, launch.grid, launch.block, launch.shared_bytes, bytes(packed), tuple(regions), unwritten
    )


def launch_all(stream: Stream, launches: Sequence[BoundLaunch]) -> None:
    for launch in launches:
        stream.launch(launch)


def regions_of(
    launch: Launch,
    function: Function,
    address_of: Callable[[Buffer], int],
    current: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> list[Region]:
    regions = []
    for pointer, (at, _) in zip(launch.pointers(), launch._arguments.packed(function).pointers, strict=True):
        tensor = current(pointer.tensor)
        buffer, (first, nbytes) = tensor.buffer, tensor.extent
        is_constant = buffer.contents is not None and pointer.access is Access.READ
        start, has_gaps = address_of(buffer) + first, tensor.nbytes < nbytes
        regions.append(Region(buffer.name, start, nbytes, pointer.access, at, is_constant, has_gaps))
    return regions
