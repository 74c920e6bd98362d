"""Where a rule puts the launches for one node, once all shapes are known."""

import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ep_cuda.core.dtypes import INT32, INT64, DType
from ep_cuda.core.limits import Allowance
from ep_cuda.core.tensor import Buffer, Tensor, TensorSequence
from ep_cuda.device.interface import Dim3
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import (
    ERROR_WORDS,
    PARAMETER_BLOCK,
    RUN_COUNTER_WORD,
    Argument,
    Launch,
    read,
    update,
)
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.conditionals import Conditional
from ep_cuda.registry.base.formula import CONVERSION, Functor
from ep_cuda.registry.base.launching import THREADS, ceil_div

if TYPE_CHECKING:
    from ep_cuda.registry.base.candidates import Autotuner

_WORKING_BYTES_PER_ENTRY = 48  # a few temporaries of 64 bits
_BYTES_PER_PART = 2048
_RUN_COUNTER = Tensor(PARAMETER_BLOCK, INT64, (), (), RUN_COUNTER_WORD)


@dataclass(slots=True, eq=False)
class InplaceCandidate:
    """A kernel's MayInplace declarations for one output."""

    output: Tensor
    sources: Sequence[Tensor]  # in order of preference
    others: Sequence[Tensor]  # the remaining operands, which any thread may read
    positions: Sequence[int]  # of the sources among the inputs
    index: int | None  # of the output among the node's; None in a part of a composed op

    def moved(self, buffers: Mapping[Buffer, Buffer]) -> "InplaceCandidate":
        sources = [tensor.moved(buffers) for tensor in self.sources]
        others = [tensor.moved(buffers) for tensor in self.others]
        return InplaceCandidate(self.output.moved(buffers), sources, others, self.positions, self.index)


class Dispensable:
    """The note of a launch whose readers may have gone round it. It is dropped if none is left."""


class ElementwiseLaunch(NamedTuple):
    """What horizontal fusion needs to know of one. The operands have the output's shape."""

    functor: Functor
    out: Tensor
    operands: Sequence[Tensor]
    blocks: int

    @property
    def only_moves(self) -> bool:
        return self.functor == CONVERSION and self.operands[0].dtype == self.out.dtype


@dataclass
class SegmentRecording:
    """What the steps of one segment share. What a step adds here, a CachedLowering must be able to repeat."""

    collected_bytes: int = 0  # in use in COLLECTED, by earlier segments too
    most_collected: int = 0
    launches: list[Launch] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # faults[i] explains error word i
    dense_copies: dict[Tensor, Tensor] = field(default_factory=dict)
    # By all that they follow from. None only notes that a mask was read.
    mask_summaries: dict[Hashable, tuple[Tensor, Tensor] | None] = field(default_factory=dict)
    inplace_candidates: list[InplaceCandidate] = field(default_factory=list)
    # By position: the launches that only copy (target, source), and are dropped if the two share a place.
    plain_copies: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    elementwise: dict[int, ElementwiseLaunch] = field(default_factory=dict)  # by position
    joined: set[Buffer] = field(default_factory=set)  # the outputs of Concats, whose parts are written once
    checks_overflow: bool = False  # see overflow.py
    draws: int = 0  # random streams handed out
    # What tells their draws apart from those of other runs, and in a loop's body from other iterations'.
    run_counter: Tensor = _RUN_COUNTER
    conditionals: list[Conditional] = field(default_factory=list)  # each after those inside it
    allowance: Allowance = field(default_factory=Allowance)


@dataclass(kw_only=True)
class Step(Call):
    recording: SegmentRecording
    label: str  # the node, as errors name it
    output_dtypes: tuple[DType, ...] = ()
    output_shapes: tuple[tuple[int, ...], ...] = ()  # empty if the op has no shape rule
    measured: Sequence[Tensor] = ()  # what Op.measure returned; the first now has `data`
    # Where output 0 belongs, given the order of its axes in memory. Only for entries that write any view.
    destination: Callable[[Sequence[int] | None], Tensor] | None = None
    autotuner: "Autotuner | None" = None  # without one, the heuristics choose
    has_own_inplace: bool = False  # its calls of `allow_inplace` stand in for the entry's `may_inplace`
    # By output: a donated input that has room for it. Its first rows are there already. See Op.appends.
    extended: Mapping[int, Tensor] | None = None

    def tensor(self, index: int) -> Tensor:
        tensor: Tensor = self.inputs[index]
        self.require(isinstance(tensor, Tensor), f"input {index} is not a tensor")
        return tensor

    def sequence(self, index: int) -> TensorSequence:
        sequence: TensorSequence = self.inputs[index]
        self.require(isinstance(sequence, TensorSequence), f"input {index} is not a sequence")
        return sequence

    def new_output(self, index: int = 0, order: Sequence[int] | None = None) -> Tensor:
        """A tensor in a buffer of its own, with its axes in `order` or else row-major.

        The planner may later lay it over an input. An entry that writes any view may get a part of a Concat.
        """
        if self.extended and index in self.extended:
            return self.extended[index]
        if self.destination and index == 0:
            return self.destination(order)
        name, dtype, shape = self.output_names[index], self.output_dtypes[index], self.output_shapes[index]
        return Tensor.in_order(name, dtype, shape, order)

    def allow_inplace(self, output: Tensor, positions: Sequence[int], index: int | None = None) -> None:
        """Let the planner lay the output over one of these inputs.

        An empty output has no launch, and a view, a constant or a KV cache's new rows have a buffer already.
        """
        buffer, sources = output.buffer, [self.tensor(position) for position in positions]
        is_new = buffer.contents is None and buffer.device_index is None
        is_whole = is_new and output.nbytes == buffer.nbytes > 0 and output.is_packed
        if is_whole and sources and all(buffer is not source.buffer for source in sources):
            others = [x for n, x in enumerate(self.inputs) if n not in positions and isinstance(x, Tensor)]
            candidate = InplaceCandidate(output, sources, others, positions, index)
            self.recording.inplace_candidates.append(candidate)

    def new_scratch(self, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        return Tensor.allocate(f"scratch of {self.label}", dtype, shape)

    def reserve_table(self, entries: int) -> None:
        """Call before the host computes a table whose length follows a size, which may be huge."""
        working_bytes = entries * _WORKING_BYTES_PER_ENTRY
        self.recording.allowance.spend(entries * INT32.itemsize, f"a table of {self.label}", working_bytes)

    def reserve_parts(self, count: int) -> None:
        """Call before making launches or views whose number follows a size."""
        self.recording.allowance.spend(0, f"the {count:,} parts of {self.label}", count * _BYTES_PER_PART)

    def launch(
        self,
        kernel: Kernel,
        blocks: int,
        threads: int | Dim3,
        *arguments: Argument,
        shared_bytes: int = 0,
        multiply_adds: int = 0,
        nbytes: int | None = None,
        only_moves: bool = False,
    ) -> None:
        """Add a launch with a one-dimensional grid, unless it is empty."""
        self.require(blocks < 2**31, f"the tensors need {blocks:,} blocks, more than a launch can have")
        if blocks:
            block = (threads, 1, 1) if isinstance(threads, int) else threads
            costs = multiply_adds, nbytes, only_moves
            launch = Launch(kernel, (blocks, 1, 1), block, arguments, shared_bytes, *costs)
            self.recording.launches.append(launch)

    def note_launch(self, note: object) -> None:
        """Say what the last launch computes. See vertical_fusion.py."""
        self.recording.launches[-1].note = note

    def launch_threads(self, kernel: Kernel, threads: int, *arguments: Argument, **costs: Any) -> None:
        """Launch at least this many threads, in blocks of THREADS. `costs` are keywords of `launch`."""
        self.launch(kernel, ceil_div(threads, THREADS), THREADS, *arguments, **costs)

    def error_word(self, complaint: str) -> Argument:
        """An ErrorWord argument. If the kernel raises it, the run fails with `complaint`."""
        faults = self.recording.faults
        faults.append(f"{self.label}: {complaint}")
        return update(Tensor(ERROR_WORDS, INT32, (), (), len(faults) - 1)), len(faults)

    def random_stream(self) -> Argument:
        """A RandomStream argument, which follows the attribute `seed` if the node has one."""
        seed = self.attributes.get("seed")
        # With its top bits clear, a fresh key is never taken for the mark of a word, which would cost a copy.
        key = secrets.randbits(62) if seed is None else int(np.float64(seed).view(np.uint64))
        self.recording.draws += 1
        return read(self.recording.run_counter), key, self.recording.draws
