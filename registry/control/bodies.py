"""What the executor and a control op tell each other, so that a body is lowered once for all its visits."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ep_cuda.core.errors import InputError
from ep_cuda.core.tensor import Tensor, Value
from ep_cuda.registry.base.op import Control
from ep_cuda.registry.base.step import Step


class NeedsHost(InputError):
    """The host must follow this control flow. No caller sees it: the executor unrolls the body instead."""


@dataclass(frozen=True)
class LoopBody:
    """What loading knows of it. The first three have an entry for each output."""

    passed_on: Sequence[int | None] = ()  # the input that it only repeats
    is_constant: Sequence[bool] = ()
    follows_data: Sequence[bool] = ()
    unread: Collection[int] = ()  # of the inputs


@dataclass(frozen=True)
class Bodies:
    """A node's subgraphs."""

    # From a name and inputs to results. The flag says that it may never run, and so must not be able to fail.
    lower: Callable[[str, Sequence[Value], bool], Sequence[Value]]
    wanted: Collection[int]  # of the node's outputs
    spare_bytes: int  # for rows that a loop may never fill
    loop: LoopBody


@dataclass(frozen=True)
class Suspension:
    """The host must read how many iterations have run. The executor keeps `values` meanwhile."""

    iterations: Tensor
    values: Sequence[Value]
    resume: Callable[[Step, int, Sequence[Value], Bodies], "Ending"]


Ending: TypeAlias = Sequence[Value] | Suspension


@dataclass(frozen=True, kw_only=True)
class DeviceControl(Control):
    # As `advance`, but it records all visits that are left. None where unrolling is better.
    on_device: Callable[[Step, Any, Sequence[Value], Bodies], Ending | None]
