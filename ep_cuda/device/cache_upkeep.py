"""Listing, bounding and clearing the disk cache. Its folder may hold other files, which are left alone."""

import contextlib
import fcntl
import math
import os
import re
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ep_cuda.core.errors import InputError
from ep_cuda.device.cache_folder import Folder

DEFAULT_LIMIT_MB = 2000
_OUR_NAME = re.compile(r"[0-9a-f]{64}\.(nvrtc|emulator|emulator-runtime|tuning)(\.[0-9a-f]{16}\.partial)?")
# A sweep makes this much room, and a process writes no more before its next one.
_SLACK = 0.1
_LONGEST_WRITE_SECONDS = 600

# What this process may still write before it must look at a folder again.
_allowances: dict[tuple[Path, int], float] = {}


class Entry(NamedTuple):
    name: str
    kind: str  # the key's, or "partial" for a write that has not finished
    status: os.stat_result  # its modification time is that of its last use


def limit_bytes() -> int:
    given = os.environ.get("EP_CUDA_CACHE_MB") or DEFAULT_LIMIT_MB
    with contextlib.suppress(ValueError):
        if 0 <= (nbytes := float(given) * 1e6) < math.inf:
            return round(nbytes)
    raise InputError(f"EP_CUDA_CACHE_MB must be a number of megabytes, such as 500, not {given!r}.")


def list_entries(folder: Folder) -> list[Entry]:
    entries = []
    for name in os.listdir(folder.descriptor):
        if match := _OUR_NAME.fullmatch(name):
            with contextlib.suppress(FileNotFoundError):  # another process was quicker
                status = os.lstat(name, dir_fd=folder.descriptor)
                if stat.S_ISREG(status.st_mode):
                    entries.append(Entry(name, "partial" if match[2] else match[1], status))
    return entries


def total_bytes(entries: Iterable[Entry]) -> int:
    return sum(entry.status.st_size for entry in entries)


def remove(folder: Folder, entry: Entry) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(entry.name, dir_fd=folder.descriptor)


def make_room(folder: Folder, nbytes: int, limit: int) -> None:
    """Before a write. A process lists the folder at its first, and then only after many more."""
    key = folder.path, limit
    _allowances[key] = _allowances.get(key, 0) - nbytes
    if _allowances[key] < 0:
        _allowances[key] = _SLACK * limit  # so that other threads do not sweep as well
        _allowances[key] = min(_SLACK * limit, _sweep(folder, limit - nbytes, _SLACK * limit))


def _sweep(folder: Folder, most: int, slack: float) -> int:
    """Drop what dead writers left and, beyond `most` bytes, the least recently used. Returns the room."""
    entries = []
    for entry in list_entries(folder):
        if entry.kind != "partial":
            entries.append(entry)
        elif _is_abandoned(folder, entry):
            remove(folder, entry)
    room = most - total_bytes(entries)
    if room < 0:
        entries.sort(key=lambda entry: entry.status.st_mtime_ns, reverse=True)
        while entries and room < slack:
            remove(folder, oldest := entries.pop())
            room += oldest.status.st_size
    return room


def _is_abandoned(folder: Folder, entry: Entry) -> bool:
    """A writer locks its file before the first byte, and the lock ends with its process."""
    if time.time() - entry.status.st_mtime > _LONGEST_WRITE_SECONDS:
        return True
    with contextlib.suppress(OSError), open(folder.path / entry.name, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return entry.status.st_size > 0
    return False


def share(folder: Folder) -> None:
    """Let every user read the entries that there are now."""
    for entry in list_entries(folder):
        with contextlib.suppress(FileNotFoundError):
            os.chmod(entry.name, 0o644, dir_fd=folder.descriptor)
    os.chmod(folder.descriptor, stat.S_IMODE(os.fstat(folder.descriptor).st_mode) | 0o055)
