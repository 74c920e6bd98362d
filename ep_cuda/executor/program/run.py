"""What one run carries from segment to segment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ep_cuda.core.runtime_sizes import Positions
from ep_cuda.device.arrays import ArrayStorage
from ep_cuda.device.interface import BoundLaunch, Stream
from ep_cuda.executor.program.resume import CountHistory
from ep_cuda.executor.program.segments import Segment

# Puts a segment's launches on the stream itself, in place of the graph, so as to observe them.
Watcher = Callable[[Segment, Stream, Sequence[BoundLaunch]], None]


@dataclass(slots=True)
class Run:
    # The feeds, and then what the host has yielded at pauses. Buffers name them by their position.
    values: list[Any] = field(default_factory=list)
    position: int = 0  # of the KV caches' length, among those that the program serves
    encoder_position: int = 0
    counts: tuple[int, ...] = ()  # what the host has read at pauses, as the segment under way numbers them
    fixes_counts: bool = False  # so that no range takes spare memory
    history: CountHistory | None = None  # of the program, once a count has a range
    results: list[ArrayStorage] = field(default_factory=list)  # for the outputs that stay on the device
    overwritten: set[int] = field(default_factory=set)  # the donated values that launches may have changed
    watcher: Watcher | None = None
    should_stop: Callable[[], bool] | None = None
    too_large: set[str] | None = None  # in a probe, which notes the values that overflow and goes on

    @property
    def positions(self) -> Positions:
        return self.position, self.encoder_position, self.counts

    def note_lack_of_memory(self) -> None:
        """If ranges had a part in it, later runs do without them, rather than fail and start over."""
        if self.history:
            self.history.is_short_of_memory = True
