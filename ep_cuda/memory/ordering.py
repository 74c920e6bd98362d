"""Which launches must wait for which: every two that touch the same bytes, unless both only read.

Sets of launches are the bits of an integer, counted from the start of their span.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ep_cuda.core.footprint import Footprint
from ep_cuda.core.tensor import Buffer
from ep_cuda.device.launch import ERROR_WORDS, Launch
from ep_cuda.memory.places import OUTSIDE, Place

# These two keep the work linear in the number of launches. All of one span end before the next begins,
# and after so many parts of one buffer, the next write waits for them all.
_SPAN = 4096
_MOST_PARTS = 64


class _Users:
    """The launches that the next one to touch a buffer may have to wait for."""

    __slots__ = ("buffer", "parts", "readers", "writers")

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.readers, self.writers = buffer, 0, 0
        self.parts: list[tuple[Footprint, bool, int]] = []  # since the last write of all of it

    def add(self, launch: int, writes: bool, part: Footprint | None) -> int:
        """Returns those that it waits for."""
        awaited = self.writers | self.readers if writes else self.writers
        if len(self.parts) >= _MOST_PARTS:
            part = None
        for other, has_written, user in self.parts:
            if (writes or has_written) and (part is None or part.meets(other)):
                awaited |= user
        if part is not None:
            self.parts.append((part, writes, launch))
        elif writes:
            self.readers, self.writers, self.parts = 0, launch, []
        else:
            self.readers |= launch
        return awaited

    def inherit(self, former: "_Users") -> None:
        self.readers |= former.readers
        self.writers |= former.writers
        for _, has_written, user in former.parts:
            if has_written:
                self.writers |= user
            else:
                self.readers |= user


class _Space:
    """The last buffer to have held each byte of a slot or an allocation."""

    def __init__(self) -> None:
        self._starts = [0]
        self._occupants: list[_Users | None] = [None]

    def move_in(self, users: _Users, start: int, stop: int) -> list[_Users]:
        """Returns those that it displaces."""
        starts, occupants = self._starts, self._occupants
        first, last = bisect.bisect_left(starts, start), bisect.bisect_right(starts, stop)
        former = occupants[bisect.bisect_right(starts, start) - 1 : bisect.bisect_left(starts, stop)]
        starts[first:last], occupants[first:last] = (start, stop), (users, occupants[last - 1])
        return [occupant for occupant in former if occupant]


class Ordering:
    def __init__(self, launches: Sequence[Launch], places: Mapping[Buffer, Place] | None = None) -> None:
        """Without `places`, the order that the data alone needs, as if no buffer or counter were shared."""
        self._places = places
        self.after: list[tuple[int, ...]] = []  # for each launch; none of them waits for another of them
        self.counters: list[tuple[int, Buffer]] = []  # without places: each launch that writes a constant
        self._ancestors: list[int] = []
        for start in range(0, len(launches), _SPAN):
            self._add_span(launches[start : start + _SPAN], start)

    def _add_span(self, launches: Sequence[Launch], start: int) -> None:
        current: dict[Buffer, _Users] = {}
        spaces: dict[object, _Space] = defaultdict(_Space)
        latest: dict[str, int] = {}  # by the source of a registered op
        for number, launch in enumerate(launches):
            bit, awaited = 1 << number, 1 if start else 0
            if (source := launch.kernel.source).is_users:  # no argument shows its __device__ variables
                awaited |= latest.get(source.text, 0)
                latest[source.text] = bit
            for index, writes, part in launch.uses():
                buffer = launch.buffers[index]
                if buffer is ERROR_WORDS:  # each launch has its own
                    continue
                if buffer.contents is not None and self._places is None:
                    self.counters.append((start + number, buffer))
                    continue
                users = current.get(buffer) or self._admit(buffer, current, spaces)
                awaited |= users.add(bit, writes, part)
            self._append(awaited & ~bit, start)
        if start:
            self.after[start] = tuple(last_of(self.after, start - _SPAN, start))

    def _admit(self, buffer: Buffer, current: dict[Buffer, _Users], spaces: dict[object, _Space]) -> _Users:
        """A buffer that is touched after another has taken its bytes, as in place, is admitted anew."""
        users = _Users(buffer)
        if self._places is not None and buffer.contents is None and buffer.nbytes:
            slot, offset = place = self._places[buffer]
            space, offset = (spaces[place], 0) if slot in OUTSIDE else (spaces[slot], offset)
            for former in space.move_in(users, offset, offset + buffer.nbytes):
                users.inherit(former)
                current.pop(former.buffer, None)
        current[buffer] = users
        return users

    def _append(self, awaited: int, start: int) -> None:
        direct, ancestors = [], 0
        while awaited:
            latest = awaited.bit_length() - 1
            direct.append(start + latest)
            ancestors |= self._ancestors[start + latest] | 1 << latest
            awaited &= ~ancestors
        self.after.append(tuple(direct[::-1]))
        self._ancestors.append(ancestors)

    def precedes(self, earlier: int, later: int) -> bool:
        start = later - later % _SPAN
        return earlier < start or bool(self._ancestors[later] >> earlier - start & 1)

    def beside(self, time: int, reach: int) -> Iterator[int]:
        """Those of the `reach` launches before this one that it does not wait for."""
        count = min(reach, time % _SPAN)
        others = ~self._ancestors[time] >> time % _SPAN - count & (1 << count) - 1
        while others:
            yield time - count + (latest := others.bit_length() - 1)
            others ^= 1 << latest


def last_of(after: Sequence[Sequence[int]], start: int, stop: int) -> list[int]:
    """Those of these launches that no other of them waits for."""
    awaited = {earlier for time in range(start, stop) for earlier in after[time]}
    return [time for time in range(start, stop) if time not in awaited]


def in_sequence(orders: Iterable[Sequence[Sequence[int]]]) -> list[tuple[int, ...]]:
    """The order of several groups of nodes, each of which waits for all of the one before."""
    after, before = list[tuple[int, ...]](), tuple[int, ...]()
    for order in orders:
        start = len(after)
        after += [tuple([start + n for n in awaited]) or before for awaited in order]
        before = tuple(last_of(after, start, len(after))) or before
    return after
