"""When each buffer is in use, counted in launches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ep_cuda.core.tensor import Buffer
from ep_cuda.device.launch import Launch
from ep_cuda.registry.base.conditionals import Conditional


@dataclass(slots=True)
class Lifetime:
    """Both ends are included. -1 is before the first launch, and the number of launches is after the last."""

    first: int
    last: int


def lifetimes(
    launches: Sequence[Launch], present: Iterable[Buffer], kept: Iterable[Buffer]
) -> dict[Buffer, Lifetime]:
    """Lifetimes belong to buffers, so a read through any view or sequence extends them.

    `present` buffers hold data before the first launch, and `kept` ones are needed after the last.
    Constants have no lifetime.
    """
    found = {buffer: Lifetime(-1, -1) for buffer in present}
    for time, launch in enumerate(launches):
        for buffer in launch.buffers:
            if buffer in found:
                found[buffer].last = time
            elif buffer.contents is None:
                found[buffer] = Lifetime(time, time)
    for buffer in kept:
        if buffer in found:
            found[buffer].last = len(launches)
    return found


def span_conditionals(
    lives: Mapping[Buffer, Lifetime], launches: Sequence[Launch], conditionals: Iterable[Conditional]
) -> None:
    """What a body shares with the launches around it lives through all of it, since it may run again.

    Not so what it hands over: a carried value's place is free from its last read until the next is written.
    """
    for found in conditionals:
        own = {buffer for handover in found.handovers for buffer in handover}
        for buffer in {b for launch in launches[found.test : found.stop] for b in launch.buffers} - own:
            life, is_fed = lives.get(buffer), buffer.device_index is not None
            if life and (is_fed or life.first <= found.test or life.last >= found.stop):
                life.first, life.last = min(life.first, found.test), max(life.last, found.stop - 1)
        for target, _ in found.handovers if found.repeats else ():
            if life := lives.get(target):
                life.last = max(life.last, found.stop - 1)
