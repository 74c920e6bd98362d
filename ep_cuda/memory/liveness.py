"""When each buffer is in use, counted in launches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ep_cuda.core.tensor import Buffer
from ep_cuda.device.launch import Launch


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
