"""The choice among several ways to compute one product."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ep_cuda.core.tensor import Tensor
from ep_cuda.device.library import Library
from ep_cuda.registry.step import Step


@dataclass(frozen=True, slots=True)
class Candidate:
    name: str  # stable between processes, and unique in its contest
    # Records launches, with any scratch of their own, that fill the contest's output.
    launch: Callable[[Step], None]


@dataclass(frozen=True, slots=True)
class Contest:
    problem: str  # all that the candidates' speeds depend on: sizes, dtypes, layouts, the epilogue
    plain: Candidate  # on CUDA cores; the others must agree with it
    rivals: Sequence[Candidate]
    output: Tensor  # every candidate writes all of it
    depth: int  # the terms in the longest sum
    tf32: bool = False  # whether a rival may round float32 operands to TF32
    library_rivals: Callable[[Library], Sequence[Candidate]] | None = None  # asked only if they are needed


class Choices(ABC):
    """Overrules the heuristics."""

    @abstractmethod
    def pick(self, step: Step, favourite: Candidate, contest: Callable[[], Contest]) -> Candidate: ...


def launch_best(step: Step, favourite: Candidate, contest: Callable[[], Contest]) -> None:
    """`favourite` is the heuristic's choice. `contest` is called only where timings are wanted or known."""
    (step.choices.pick(step, favourite, contest) if step.choices else favourite).launch(step)
