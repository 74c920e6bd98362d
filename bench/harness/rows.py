"""What is to be measured: rows, and the contenders in each."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from bench.harness.rig import Rig

# A row, or a launch, as the file has it.
Record = dict[str, Any]
UNTUNED, TUNED = "ours-untuned", "ours-tuned"
IN_FLOAT16 = "ours-fp16"  # the peer of a quantised model
FROM_ONE_THREAD = "ours-one-thread"  # the peer of several threads
OURS = UNTUNED, TUNED, IN_FLOAT16, FROM_ONE_THREAD
LAUNCHES = "launches"


class Role(Enum):
    OURS = "what users get by default"
    TUNED = "the same after tune"
    PEER = "the targets count it"
    CONTEXT = "no target counts it"


@dataclass(frozen=True, eq=False)
class Contender:
    """It is prepared once, in a process of its own, for all the rows that list it."""

    name: str
    role: Role
    prepare: Callable[[Rig], Any]
    absence: str | None = None  # why it cannot run on this machine
    is_slow: bool = False  # it takes minutes to prepare
    is_solitary: bool = False  # it times kernels while it is prepared, and cannot take turns for that


class Timing(NamedTuple):
    ms: float
    rate: str = ""  # printed, and not recorded
    warnings: tuple[str, ...] = ()  # such as that a kernel was rejected


@dataclass(frozen=True, eq=False)
class Row:
    """`measure` is given a prepared contender, and raises CheckError if its result is wrong."""

    group: str
    name: str
    precision: str
    contenders: Sequence[Contender]
    measure: Callable[[Any], Timing]
    further_keys: dict[str, str | int] = field(default_factory=dict)
    is_headline: bool = False
    saves_launches: bool = False

    @property
    def title(self) -> str:
        batch = f", batch {self.further_keys['batch']}" if "batch" in self.further_keys else ""
        return f"{self.group} {self.name}{batch} {self.precision}"

    @property
    def keys(self) -> Record:
        return {"group": self.group, "name": self.name, "precision": self.precision, **self.further_keys}


def not_installed(*modules: str) -> str | None:
    """Without importing them: the process that forks the others stays clear of their threads and of CUDA."""
    return next((f"{name} is not installed" for name in modules if not importlib.util.find_spec(name)), None)
