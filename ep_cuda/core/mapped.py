"""Files that are mapped into memory. Reading one that has been cut short would kill the process."""

import mmap
import os
import weakref
from typing import BinaryIO

import numpy as np

from ep_cuda.core.dtypes import Array
from ep_cuda.core.errors import ModelError, printable

_FEWEST_BYTES_WORTH_RELEASING = 1 << 20


class MappedFile:
    def __init__(self, path: str, file: BinaryIO) -> None:
        self._path, self._status = path, os.fstat(file.fileno())
        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.bytes: Array = np.frombuffer(self._mapping, np.uint8)
        _mappings[id(self._mapping)] = self._mapping

    def check(self) -> None:
        """A file that was deleted, or replaced by a rename, is still whole behind its mapping."""
        before = self._status
        try:
            now = os.stat(self._path)
        except OSError:
            now = before
        is_rewritten = os.path.samestat(now, before) and now.st_mtime_ns != before.st_mtime_ns
        if self._mapping.size() != before.st_size or (is_rewritten and not self._is_intact()):
            raise ModelError(
                printable(
                    f"The weights in '{self._path}' were changed after the model was loaded. Load it again. "
                    "To update a file that is in use, write a new one and rename it over the old."
                )
            )
        if is_rewritten:
            self._status = now

    def _is_intact(self) -> bool:
        """Whether it is known to hold what it did, though its time has changed."""
        return False


_mappings = weakref.WeakValueDictionary[int, mmap.mmap]()


def release_pages(nbytes_read: int) -> None:
    """Call after copying weights: mapped pages would else count as the process's memory, beside the copy."""
    if nbytes_read >= _FEWEST_BYTES_WORTH_RELEASING and hasattr(mmap, "MADV_DONTNEED"):
        for reference in _mappings.valuerefs():  # a copy, as other threads may map files meanwhile
            if (mapping := reference()) is not None:
                mapping.madvise(mmap.MADV_DONTNEED)
