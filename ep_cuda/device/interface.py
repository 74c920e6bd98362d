"""The contract between the runtime and a device. All logic lives above it."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ep_cuda.core.dtypes import DType
from ep_cuda.device.dlpack import CPU, DEFAULT_STREAMS, LEGACY_DEFAULT_STREAM, ImportedArray
from ep_cuda.device.kernel import Kernel, Parameter
from ep_cuda.device.library import Library
from ep_cuda.device.tensor_map import TmaLayout

Dim3 = tuple[int, int, int]
Bytes = NDArray[np.uint8]  # one-dimensional and contiguous
Order = Sequence[Sequence[int]]  # a graph's edges: for each node, the earlier ones that it waits for

# cudaMalloc's guarantee, kept by every device and by every buffer in the arena.
ALIGNMENT = 256
# A block may use more shared memory, static and dynamic together, only after Function.allow_shared.
DEFAULT_SHARED_LIMIT = 48 * 1024
_FIRST_DRIVER_WITH_WHILE_NODES = 12040


def chain(count: int) -> list[tuple[int, ...]]:
    return [(index - 1,) if index else () for index in range(count)]


class Access(Enum):
    READ = "read"  # never written through this argument
    WRITE = "write"  # the launch writes every byte, and reads none before it has
    UPDATE = "update"  # the launch may read or write any part


@dataclass(frozen=True, slots=True)
class Region:
    """The memory that a launch may reach through one pointer.

    In place, a READ and a WRITE region cover the same bytes.
    """

    name: str
    start: int
    nbytes: int
    access: Access
    # Where the pointer lies in the argument bytes; None if the kernel finds it in the parameter block.
    pointer_at: int | None
    # No launch writes it, so a kernel may read it before its predecessors have ended.
    is_constant: bool = False
    has_gaps: bool = False  # between its elements, which another launch may be writing


class Function:
    """A kernel loaded on a device."""

    name: str
    signature: tuple[Parameter, ...]
    needs_regions = False  # whether its launches must say which memory they may reach

    def allow_shared(self, nbytes: int) -> None:
        """Opt in to launches with up to `nbytes` of dynamic shared memory. It never lowers the limit."""

    def encode(self, layout: TmaLayout, address: int) -> bytes:
        """A TMA descriptor, as an argument of this function."""
        raise NotImplementedError(f"{self.name} takes no tensor map")


@dataclass(slots=True)
class BoundLaunch:
    """A launch with its addresses filled in. Only the emulator needs `regions` and `undefined`."""

    function: Function
    grid: Dim3
    block: Dim3
    shared_bytes: int
    arguments: bytes  # laid out as function.signature says
    regions: tuple[Region, ...]
    # (start, nbytes) of buffers whose lifetime begins at this launch: their bytes count as unwritten.
    undefined: tuple[tuple[int, int], ...] = ()
    # Where pointers or sizes change between runs: the regions of the run that is being queued.
    more_regions: Callable[[], Iterable[Region]] | None = None

    def current_regions(self) -> tuple[Region, ...]:
        return (*self.regions, *self.more_regions()) if self.more_regions else self.regions


class ExportedArray(NamedTuple):
    """An array in device memory that `owner` keeps alive. The offset and strides count bytes."""

    owner: object
    address: int
    nbytes: int
    offset: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Memory:
    """Device memory, released by `free` or when the object is collected."""

    def __init__(self, address: int, nbytes: int, release: Callable[[], None]) -> None:
        self.address = address
        self.nbytes = nbytes
        self._finalizer = weakref.finalize(self, release)
        self._finalizer.atexit = False

    def free(self) -> None:
        self._finalizer()


@dataclass(frozen=True, eq=False)
class Graph:
    """Captured work, with every address and argument baked in. It keeps no memory alive."""

    replay: Callable[[], None]  # enqueues the work on the stream that captured it


@dataclass(frozen=True, eq=False)
class Event:
    """A point in the work of the stream that made it."""

    record: Callable[[], None]  # moves the point behind all that is queued
    wait: Callable[[], None]  # as Stream.synchronize, for the work before the point
    # Any thread may call these, and `wait`.
    is_reached: Callable[[], bool]
    hold: Callable[[int], None]  # makes later work on the stream with this handle wait for the point


class Body(NamedTuple):
    """Of a conditional node, as `Stream.capture` takes a graph."""

    enqueue: Callable[[], None]
    after: Order


class ConditionalNode(NamedTuple):
    flag: int  # the address of a 32-bit word, which a launch before the node sets, and a loop's body again
    repeats: bool  # `then` for as long as the flag is set
    then: Body
    otherwise: Body  # empty for a loop
    setter: Function  # SET_CONDITIONALS of conditionals.py


class Stream(ABC):
    """An ordered queue of asynchronous work, used by one thread at a time.

    The caller keeps memory alive, and leaves pinned arrays alone, until `synchronize` returns.
    """

    handle = 0
    behind: int | None = None  # the caller's stream that its work is being queued behind

    @abstractmethod
    def upload(self, address: int, host: Bytes) -> None:
        """Copy to the device. Under capture `host` must be pinned."""

    @abstractmethod
    def download(self, host: Bytes, address: int) -> None:
        """Copy from the device. Under capture `host` must be pinned."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    def copy_rows(self, target: tuple[int, int], source: tuple[int, int], nbytes: int, rows: int) -> None:
        """Each side is an address, and the bytes from one row to the next."""
        for row in range(rows):
            self.copy(target[0] + row * target[1], source[0] + row * source[1], nbytes)

    def borrow(self, array: Any) -> ImportedArray:
        """Another library's array on this device. Later work waits for what that library has queued."""
        raise BufferError("this device shares no memory with other libraries")

    def follow(self, consumers: Collection[int | None]) -> None:
        """Make later work wait for the default stream and for `behind`, if DLPack consumers named them."""
        if self.behind is not None and self.behind in consumers:
            self.wait_for(self.behind)
        if not DEFAULT_STREAMS.isdisjoint(consumers):
            self.wait_for(LEGACY_DEFAULT_STREAM)

    def wait_for(self, handle: int) -> None:  # noqa: B027
        """Make later work wait for what is queued on another library's CUDA stream."""

    @abstractmethod
    def launch(self, launch: BoundLaunch) -> None: ...

    @abstractmethod
    def capture(self, enqueue: Callable[[], None], after: Order | None = None) -> Graph:
        """Record, without running, the launches and copies that `enqueue` hands to this object.

        Each waits only for those that `after` lists, or else for the one before. Empty copies do not count.
        Meanwhile the calling thread may not allocate or synchronise. If `enqueue` raises, the capture
        ends and the stream stays usable. So it does after a VoidCaptureError.
        """

    @abstractmethod
    def add_conditional(self, node: ConditionalNode) -> None:
        """Only under capture, where it counts as one node. A body holds launches and such nodes.

        The last node of a loop's body waits for all its others.
        """

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for this stream alone, and raise what its work ran into."""

    @abstractmethod
    def poll(self, seconds: float) -> bool:
        """As `synchronize`, but for about that long at most, and open to Ctrl-C. Whether all is done."""

    @abstractmethod
    def create_event(self) -> Event: ...

    @abstractmethod
    def elapsed_ms(self, enqueue: Callable[[], None]) -> float:
        """Run what `enqueue` puts on this stream and return the device's time for it."""


class Device(ABC):
    """Safe to share between threads."""

    name: str
    architecture: int  # compute capability, as 90 for sm_90
    multiprocessors: int
    memory_bytes: int | None = None  # all that it has, unless `allocate` itself looks before it tries
    dlpack_device = (CPU, 0)
    driver_version = 0
    is_card = False  # whether it is a GPU, or compiles all that one would
    compiles_ahead = True  # whether loading a model compiles the kernels that its runs are expected to need

    @property
    def memory_space(self) -> object:
        """The same for devices that can read each other's arrays."""
        return self

    @property
    def has_conditional_nodes(self) -> bool:
        return not 0 < self.driver_version < _FIRST_DRIVER_WITH_WHILE_NODES

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all that other libraries have queued. No run needs this."""

    def borrow(self, array: Any) -> ImportedArray:
        """As Stream.borrow, for the default stream."""
        raise BufferError("this device shares no memory with other libraries")

    def is_capturing(self, handle: int) -> bool:
        """Whether another library is recording a graph on its stream."""
        return False

    def require_usable(self) -> None:  # noqa: B027
        """Raises FatalDeviceError if this process can no longer use the device or its pinned memory."""

    def export(self, array: ExportedArray, options: Mapping[str, Any]) -> Any:
        """A DLPack capsule. `options` are those of `__dlpack__`, without the stream."""
        raise BufferError(f"The {self.name} holds no data.")

    @abstractmethod
    def load(self, kernels: Sequence[Kernel]) -> list[Function]:
        """Compile what is not cached, in parallel, and load it. A kernel is loaded once per device."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """At least one byte, uninitialised, aligned to ALIGNMENT."""

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> Bytes:
        """Page-locked host memory, released when the array and all its views are collected."""

    @abstractmethod
    def allocate_mapped(self, nbytes: int) -> tuple[Bytes, int]:
        """The same, with an address at which kernels may write it. That is slow, but needs no copy."""

    @abstractmethod
    def create_stream(self) -> Stream: ...

    def library(self) -> Library | None:
        """Its GEMM library, if one is installed. The first call loads it. `load` takes its calls."""
        return None
