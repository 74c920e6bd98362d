"""A launch described without addresses, and its binding to a function and to memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ep_cuda.core.errors import DeviceError
from ep_cuda.core.tensor import Buffer, Tensor
from ep_cuda.device.interface import DEFAULT_SHARED_LIMIT, Access, BoundLaunch, Dim3, Function, Region
from ep_cuda.device.kernel import Kernel, Parameter

# The parameter block: 64-bit words in device memory, refreshed before each run. Word 0 is the error word.
PARAMETER_BLOCK = Buffer("parameter block", 256)
RUN_COUNTER_WORD = 1
_IN_BLOCK = 1 << 62  # see kernels/arguments.cuh


@dataclass(frozen=True, slots=True)
class Pointer:
    """A Pointer<T> argument: the tensor's first element, with leave to reach the tensor's extent."""

    tensor: Tensor
    access: Access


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


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: Kernel
    grid: Dim3
    block: Dim3
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0

    def pointers(self) -> list[Pointer]:
        return [leaf for leaf in _leaves(self.arguments) if isinstance(leaf, Pointer)]


def bind(
    launch: Launch,
    function: Function,
    address_of: Callable[[Buffer], int],
    undefined: Sequence[Buffer] = (),
) -> BoundLaunch:
    """Pack the arguments as the compiled signature declares them. CUDA itself checks none of this."""
    if len(launch.arguments) != len(function.signature):
        raise DeviceError(
            f"{function.name} takes {len(function.signature)} arguments, but got {len(launch.arguments)}."
        )
    packer = _Packer(launch.kernel, address_of)
    for position, (argument, parameter) in enumerate(zip(launch.arguments, function.signature, strict=True)):
        nbytes = packer.add_parameter(argument, parameter)
        if nbytes != parameter.nbytes:
            raise DeviceError(
                f"Argument {position} of {function.name} is {parameter.nbytes} bytes wide, but got {nbytes}."
            )
    if launch.shared_bytes > DEFAULT_SHARED_LIMIT:
        function.allow_shared(launch.shared_bytes)
    return BoundLaunch(
        function,
        launch.grid,
        launch.block,
        launch.shared_bytes,
        bytes(packer.packed),
        tuple(packer.regions),
        tuple((address_of(buffer), buffer.nbytes) for buffer in undefined),
    )


class _Packer:
    def __init__(self, kernel: Kernel, address_of: Callable[[Buffer], int]) -> None:
        self._kernel = kernel
        self._address_of = address_of
        self.packed = bytearray()
        self.regions: list[Region] = []

    def add_parameter(self, argument: Argument, parameter: Parameter) -> int:
        self.packed += bytes(parameter.offset - len(self.packed))
        if parameter.type != "struct" and isinstance(argument, int | float):
            argument = self._scalar(argument, parameter)
        self._add(argument)
        return len(self.packed) - parameter.offset

    def _scalar(self, number: int | float, parameter: Parameter) -> np.generic:
        bits = 8 * parameter.nbytes
        if parameter.type.startswith("f"):
            return np.array(number, f"float{bits}").flat[0]  # type: ignore[no-any-return]
        if not isinstance(number, int) or not -(2 ** (bits - 1)) <= number < 2**bits:
            raise DeviceError(f"{self._kernel.expression} takes a {bits}-bit integer, but got {number}.")
        return np.array(number % 2**bits, f"uint{bits}").flat[0]  # type: ignore[no-any-return]

    def _add(self, argument: Argument) -> None:
        alignment = _alignment(argument)
        self._align(alignment)
        if isinstance(argument, int):
            self.packed += (argument % 2**64).to_bytes(8, "little")
        elif isinstance(argument, tuple):
            for member in argument or [np.uint8(0)]:  # an empty struct still takes a byte
                self._add(member)
            self._align(alignment)
        elif isinstance(argument, Pointer):
            tensor = argument.tensor
            base, (first, nbytes) = self._address_of(tensor.buffer), tensor.extent
            self._add_region(tensor.buffer.name, base + first, nbytes, argument.access)
            self._add(base + tensor.offset * tensor.dtype.itemsize)
        elif isinstance(argument, BlockWord):
            if not self._kernel.reads_parameter_block:
                raise DeviceError(f"{self._kernel.expression} is not compiled to read the parameter block.")
            address = self._address_of(PARAMETER_BLOCK) + 8 * argument.index
            self._add_region(PARAMETER_BLOCK.name, address, 8, Access.READ)
            self._add(address | _IN_BLOCK)
        else:
            self.packed += np.asarray(argument).tobytes()

    def _add_region(self, name: str, start: int, nbytes: int, access: Access) -> None:
        self.regions.append(Region(name, start, nbytes, access, len(self.packed)))

    def _align(self, alignment: int) -> None:
        self.packed += bytes(-len(self.packed) % alignment)


def _alignment(argument: Argument) -> int:
    if isinstance(argument, tuple):
        if argument and isinstance(argument[0], int | Pointer):
            return 8
        return max(map(_alignment, argument), default=1)
    return argument.itemsize if isinstance(argument, np.generic) else 8


def _leaves(arguments: tuple[Argument, ...]) -> Iterator[Argument]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _leaves(argument)
        else:
            yield argument
