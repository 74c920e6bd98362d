"""Where a rule puts the launches for one node, once all shapes are known."""

from dataclasses import dataclass, field

from ep_cuda.core.dtypes import INT32, DType
from ep_cuda.core.tensor import Tensor, TensorSequence
from ep_cuda.device.interface import Dim3
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import PARAMETER_BLOCK, Argument, Launch, update
from ep_cuda.registry.call import Call

# The error word keeps its largest value, so counting down makes the earliest fault win.
FIRST_FAULT_CODE = 2**32 - 1


@dataclass
class Recording:
    """What the steps of one segment share."""

    multiprocessors: int
    launches: list[Launch] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # faults[i] explains the code FIRST_FAULT_CODE - i
    dense_copies: dict[Tensor, Tensor] = field(default_factory=dict)


@dataclass(kw_only=True)
class Step(Call):
    recording: Recording
    label: str  # the node, as errors name it
    output_names: tuple[str, ...]
    output_dtypes: tuple[DType, ...]
    output_shapes: tuple[tuple[int, ...], ...]  # empty if the op has no shape rule

    def tensor(self, index: int) -> Tensor:
        tensor: Tensor = self.inputs[index]
        self.require(isinstance(tensor, Tensor), f"input {index} is not a tensor")
        return tensor

    def sequence(self, index: int) -> TensorSequence:
        sequence: TensorSequence = self.inputs[index]
        self.require(isinstance(sequence, TensorSequence), f"input {index} is not a sequence")
        return sequence

    def new_output(self, index: int = 0) -> Tensor:
        """A dense tensor in a buffer of its own. The planner may later lay it over an input."""
        return Tensor.allocate(self.output_names[index], self.output_dtypes[index], self.output_shapes[index])

    def new_scratch(self, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        return Tensor.allocate(f"scratch of {self.label}", dtype, shape)

    def launch(
        self, kernel: Kernel, blocks: int, threads: int | Dim3, *arguments: Argument, shared_bytes: int = 0
    ) -> None:
        """Add a launch with a one-dimensional grid, unless it is empty."""
        self.require(blocks < 2**31, f"the tensors need {blocks:,} blocks, more than a launch can have")
        if blocks:
            block = (threads, 1, 1) if isinstance(threads, int) else threads
            self.recording.launches.append(Launch(kernel, (blocks, 1, 1), block, arguments, shared_bytes))

    def error_word(self, complaint: str) -> Argument:
        """An ErrorWord argument. If the kernel raises it, the run fails with `complaint`."""
        faults = self.recording.faults
        faults.append(f"{self.label}: {complaint}")
        return update(Tensor(PARAMETER_BLOCK, INT32, (), ())), FIRST_FAULT_CODE - (len(faults) - 1)
