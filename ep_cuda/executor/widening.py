"""Repeats a call that overflowed float16, with the values that were too large kept in float32 from then on.

The first infinity hides every later overflow. So a probe takes the same feeds through bfloat16, which needs
no more memory, and reports all the values that float16 could not hold. A call therefore runs three times
however many layers overflow, and again only if the wider program narrows something new that is too large.
"""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from ep_cuda.core.dtypes import BFLOAT16
from ep_cuda.core.errors import InputError, OutOfMemoryError, StoppedError
from ep_cuda.device.arrays import ArrayStorage, DeviceArray
from ep_cuda.executor.compile.program_cache import ProgramCache
from ep_cuda.executor.runtime.lease import Lease
from ep_cuda.executor.runtime.overflow import Overflow

_Result = TypeVar("_Result")
# Runs the call's feeds, leaves them as they are, and adds the values that were too large to the set.
Probe = Callable[[ProgramCache, set[str]], object]


class SpentCaches:
    """Copies of the donated KV caches that slide in place, which a repetition would slide again."""

    def __init__(self, lease: Lease) -> None:
        self._lease, self._copies = lease, dict[DeviceArray, ArrayStorage]()

    def save(self, arrays: Iterable[DeviceArray]) -> None:
        lease = self._lease
        for array in arrays:
            if array not in self._copies:
                self._copies[array] = copy = lease.arrays.take(array._layout.nbytes, lease.stream)
                lease.stream.copy(copy.address, array._live_storage().address, array._layout.nbytes)

    def restore(self) -> None:
        for array, copy in self._copies.items():
            self._lease.stream.copy(array._live_storage().address, copy.address, array._layout.nbytes)
        self._lease.stream.synchronize()


def repeat_wider(
    programs: ProgramCache,
    lease: Lease,
    values: set[str],
    attempt: Callable[[], _Result],
    probe: Probe,
) -> _Result:
    """`values` overflowed in the first attempt. Each round widens at least one more, so this ends."""
    before = programs.narrowing
    assert before is not None
    while True:
        narrowing = programs.narrowing or before
        _drop_programs(lease)
        try:
            # Without the probe's findings it only takes more rounds.
            with contextlib.suppress(InputError, OutOfMemoryError, StoppedError):
                probe(programs.twin(replace(narrowing, dtype=BFLOAT16, is_probe=True)), values)
        finally:
            _drop_programs(lease)
        programs.start_afresh(replace(narrowing, overflowed=narrowing.overflowed | values))
        try:
            return attempt()
        except Overflow as overflow:
            values = set(overflow.values)
        except OutOfMemoryError as error:
            _drop_programs(lease)
            programs.start_afresh(before)  # it still serves the feeds that do not overflow
            error.args = (f"These feeds overflow float16, and the wider program does not fit. {error}",)
            raise


def _drop_programs(lease: Lease) -> None:
    lease.start_over()
    lease.pool.drop_programs()
