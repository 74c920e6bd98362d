"""What one run carries from segment to segment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ep_cuda.device.arrays import ArrayStorage
from ep_cuda.device.interface import BoundLaunch, Stream
from ep_cuda.executor.program.segments import Segment

# Puts a segment's launches on the stream itself, in place of the graph, so as to observe them.
Watcher = Callable[[Segment, Stream, Sequence[BoundLaunch]], None]


@dataclass(slots=True)
class Run:
    # The feeds, and then what the host has yielded at pauses. Buffers name them by their position.
    values: list[Any] = field(default_factory=list)
    position: int = 0  # of the KV caches' length, among those that the program serves
    encoder_position: int = 0
    results: list[ArrayStorage] = field(default_factory=list)  # for the outputs that stay on the device
    overwritten: set[int] = field(default_factory=set)  # the donated values that launches may have changed
    watcher: Watcher | None = None
    should_stop: Callable[[], bool] | None = None
    too_large: set[str] | None = None  # in a probe, which notes the values that overflow and goes on

    @property
    def positions(self) -> tuple[int, int]:
        return self.position, self.encoder_position
