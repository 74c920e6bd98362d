"""The places of what a body leaves behind: a loop's carried values, and the outputs of an If."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ep_cuda.core.tensor import Buffer, Tensor
from ep_cuda.memory.liveness import Lifetime
from ep_cuda.registry.base.conditionals import Conditional


class _Copy(NamedTuple):
    time: int
    target: Buffer
    anchor: Buffer | None
    source: Buffer | None  # if the copy is not needed once this lies in the target's place
    body_start: int


class Handovers:
    """Each target takes its anchor's place. Whatever works in place there must be gone by then."""

    def __init__(
        self,
        conditionals: Sequence[Conditional] = (),
        lives: Mapping[Buffer, Lifetime] | None = None,
        copies: Mapping[int, tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        self._lives, self._copies = lives or {}, list[_Copy]()
        self._due: dict[
            Buffer, _Copy
        ] = {}  # for each buffer in a carried value's place, the copy that ends it
        for found in conditionals:
            for target, anchor in found.handovers:
                time = self._lives[target].first
                _, source = (copies or {}).get(time, (None, None))
                whole = source.buffer if source and source.buffer.nbytes == target.nbytes else None
                start = found.test + 1 if time < found.middle else found.middle
                self._copies.append(_Copy(time, target, anchor, whole, start))
                if anchor and found.repeats:
                    self._due[anchor] = self._copies[-1]
        self._successors = {anchor: copy.target for anchor, copy in self._due.items()}

    def final(self, buffer: Buffer) -> Buffer:
        """What a carried value has become after its loop."""
        return self._successors.get(buffer, buffer)

    def needs_back(self, buffer: Buffer, output: Buffer) -> bool:
        """Whether an output in the buffer's place would be in the way of a loop's next carried value."""
        if not (copy := self._due.get(buffer)):
            return False
        last = self._lives[output := self.final(output)].last
        return last > copy.time or (last == copy.time and output is not copy.source)

    def note_taken(self, buffer: Buffer, output: Buffer) -> None:
        if copy := self._due.get(buffer):
            self._due[self.final(output)] = copy

    def join(self, roots: dict[Buffer, Buffer], inplace: bool) -> None:
        """Gives each target its anchor's root, and its source too where that spares the copy."""
        lives, members = self._lives, defaultdict(list)
        for buffer, root in roots.items() if self._copies else ():
            members[root].append(buffer)

        def merge(earlier: Buffer, later: Buffer) -> None:
            if (root := roots[earlier]) is not roots[later]:
                members[root] += (joining := members.pop(roots[later]))
                roots.update(dict.fromkeys(joining, root))

        def end_of(buffer: Buffer) -> int:
            return max(lives[member].last for member in members[roots[buffer]])

        for time, target, anchor, source, body_start in sorted(self._copies, key=lambda copy: copy.time):
            if inplace and source is not None and source in roots:
                first = lives[roots[source]].first
                is_own = first >= body_start and end_of(source) == time
                if is_own and (anchor is None or end_of(anchor) < first):
                    merge(source, target)
            if anchor:
                merge(anchor, target)
