"""Proves that no value is read after another node has written over it within their common buffer.

Lifetimes cannot show this: they belong to buffers, and a KV cache shares one with its new rows.
"""

import contextlib
from collections import defaultdict

import numpy as np

from ep_cuda.core.tensor import COLLECTED, tensors_in
from ep_cuda.device.interface import Access
from ep_cuda.executor.compile.specialiser import Specialiser
from tests.generated.addresses import demand, every_byte
from tests.generated.sabotage import replaced

_READ, _MADE, _OVERWRITTEN = range(3)


class Overwrites:
    def __init__(self):
        # By the id of a segment's recording, which the Verifier keeps alive.
        self._events, self._launches_seen = {}, {}

    @contextlib.contextmanager
    def watching(self):
        def watched_start(start, specialiser, *arguments):
            start(specialiser, *arguments)
            self._events[id(specialiser._recording)], self._launches_seen[id(specialiser._recording)] = [], 0

        def watched_value(value_of, specialiser, value):
            self._events[id(specialiser._recording)].append((_READ, value, None))
            return value_of(specialiser, value)

        def watched_complete(complete, specialiser, task, outputs):
            if not specialiser._start.dry_run_bytes:  # a dry run's tensors are too large to follow
                self._note(specialiser._recording, specialiser._values, task)
            complete(specialiser, task, outputs)

        with (
            replaced(Specialiser.__init__, watched_start),
            replaced(Specialiser._value, watched_value),
            replaced(Specialiser._complete, watched_complete),
        ):
            yield

    def _note(self, recording, values, task):
        events, written = self._events[id(recording)], defaultdict(list)
        for launch in recording.launches[self._launches_seen[id(recording)] :]:
            for pointer in launch.pointers():
                if pointer.access is not Access.READ and pointer.tensor.buffer is not COLLECTED:
                    written[pointer.tensor.buffer].append(pointer.tensor)
        self._launches_seen[id(recording)] = len(recording.launches)
        # A Concat's launch names its whole output, and skips the inputs that lie there already.
        skips = task.op and task.op.appends and not task.op.overwrites
        skipped = [x for value in task.node.reads if skips for x in tensors_in(values.get(value))]
        for value, found in values.items():
            for tensor in tensors_in(found):
                if tensor.buffer in written:
                    kept = _bytes(x for x in skipped if x.buffer is tensor.buffer)
                    changed = np.setdiff1d(_bytes(written[tensor.buffer]), kept)
                    if np.intersect1d(changed, every_byte(tensor)).size:
                        is_kept = tensor.buffer.device_index is not None and not tensor.buffer.is_donated
                        demand(not is_kept, f"{value.name!r} is written, but was not donated")
                        events.append((_OVERWRITTEN, value, task.node.label))
        events += [(_MADE, value, None) for value in task.node.outputs]

    def check(self, recordings):
        """Those of a run's segments, in order."""
        lost = {}
        for kind, value, culprit in (event for each in recordings for event in self._events[id(each)]):
            if kind == _READ:
                demand(value not in lost, f"{value.name!r} is needed after {lost.get(value)} wrote over it")
            elif kind == _MADE:
                lost.pop(value, None)
            else:
                lost[value] = culprit


def _bytes(tensors):
    return np.concatenate([np.empty(0, int), *map(every_byte, tensors)])
