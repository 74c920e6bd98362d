"""A disposable disk cache of build products, addressed by everything that went into them.

An entry is a file that appears under its name only when complete. It starts with the SHA-256 of the rest,
unless it is one of mapped_entries.py.

Entries are code that we load, so those that another user could have written are ignored. The folder may hold
other files, which are left alone.
"""

import contextlib
import fcntl
import functools
import hashlib
import math
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ep_cuda.core.errors import InputError

DEFAULT_LIMIT_MB = 2000
MODEL = "model"  # the kind that holds a model's graph and weights, and so is never shared
# Of the limit. The rest is left to kernels, which take far longer to make again for each byte.
_MODELS_SHARE = 0.75
_OUR_NAME = re.compile(
    r"[0-9a-f]{64}\.(nvrtc|emulator|emulator-runtime|tuning|model)(\.[0-9a-f]{16}\.partial)?"
)
# A sweep makes this much room, and a process writes no more before its next one.
_SLACK = 0.1
_LONGEST_WRITE_SECONDS = 600
_DIGEST_BYTES = hashlib.sha256().digest_size
_ROOT = 0

# What this process may still write before it must look at a folder again.
_allowances: dict[tuple[Path, int], float] = {}


class Entry(NamedTuple):
    name: str
    kind: str  # the key's, or "partial" for a write that has not finished
    status: os.stat_result

    @property
    def last_use(self) -> int:
        """Sessions watch the modification time of what they have mapped, so a use leaves that alone."""
        return max(self.status.st_mtime_ns, self.status.st_atime_ns if self.kind == MODEL else 0)


class Folder(NamedTuple):
    """Files are reached through the descriptor, so nobody can swap the folder once it has been checked."""

    path: Path
    descriptor: int


def cache_directory() -> Path:
    """Downloads and exports go there too. They do not count towards the limit, and are never deleted."""
    if chosen := os.environ.get("EP_CUDA_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "ep-cuda")
    # A container's user may have neither HOME nor a line in /etc/passwd.
    return Path(os.environ.get("TMPDIR") or "/tmp", f"ep-cuda-{os.geteuid()}")


def why_untrusted(status: os.stat_result) -> str | None:
    """Root is trusted, since it can change any of our files. So an image's cache serves its service."""
    if status.st_uid not in (os.geteuid(), _ROOT):
        return f"belongs to user {status.st_uid}"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "can be written by other users"
    return None


@contextlib.contextmanager
def open_folder(*, create: bool = False) -> Iterator[Folder]:
    """The chosen directory or, if others can change that, a folder of our own in it. Raises OSError."""
    path = cache_directory()
    if create:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as opened:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        opened.callback(os.close, descriptor)
        if why_untrusted(os.fstat(descriptor)):
            path /= f"user-{os.geteuid()}"
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(path.name, 0o700, dir_fd=descriptor)
            descriptor = os.open(path.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
            opened.callback(os.close, descriptor)
            if reason := why_untrusted(os.fstat(descriptor)):
                raise PermissionError(f"{path} {reason}")
        yield Folder(path, descriptor)


def cache_key(kind: str, *ingredients: str) -> str:
    """A kind that is stored must be one that _OUR_NAME lists."""
    return f"{hashlib.sha256(repr(ingredients).encode()).hexdigest()}.{kind}"


@contextlib.contextmanager
def open_entry(key: str) -> Iterator[tuple[Path, BinaryIO]]:
    """Raises OSError if the entry is missing, or another user may have written it."""
    with open_folder() as folder, open(key, "rb", opener=functools.partial(_open_in, folder)) as file:
        status = os.fstat(file.fileno())
        if why_untrusted(status) or not stat.S_ISREG(status.st_mode):
            raise PermissionError(key)
        with contextlib.suppress(OSError):  # a read-only cache need not know what was used
            if key.endswith(MODEL):
                os.utime(file.fileno(), ns=(time.time_ns(), status.st_mtime_ns))
            else:
                os.utime(file.fileno())
        yield folder.path / key, file


def read_entry(key: str) -> bytes | None:
    """The stored bytes, or None if the entry is missing or damaged, or another user may have written it."""
    try:
        with open_entry(key) as (_, file):
            digest, payload = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return payload if hashlib.sha256(payload).digest() == digest else None


def write_entry(key: str, payload: bytes) -> None:
    """A cache that cannot be written only costs the next process a compile."""
    with contextlib.suppress(OSError):
        store_entry(key, payload)


def store_entry(key: str, payload: bytes) -> None:
    store_pieces(key, [hashlib.sha256(payload).digest() + payload], _DIGEST_BYTES + len(payload))


def store_pieces(key: str, pieces: Iterable[bytes | memoryview], nbytes: int) -> bool:
    """Atomically. Returns False if their `nbytes` alone exceed the limit. Raises OSError."""
    limit, is_model = limit_bytes(), key.endswith(MODEL)
    if nbytes > (model_limit_bytes() if is_model else limit):
        return False
    partial = f"{key}.{os.urandom(8).hex()}.partial"
    with open_folder(create=True) as folder:
        if is_model:
            _sweep(folder, model_limit_bytes() - nbytes, 0, MODEL)
        _make_room(folder, nbytes, limit)
        try:
            with open(partial, "xb", opener=functools.partial(_open_in, folder)) as file:
                with contextlib.suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                file.writelines(pieces)
                file.flush()
                os.replace(partial, key, src_dir_fd=folder.descriptor, dst_dir_fd=folder.descriptor)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(partial, dir_fd=folder.descriptor)
            raise
    return True


def check_writable() -> Path:
    """The folder that entries go to, once a write there has worked. Raises OSError."""
    key = cache_key("nvrtc", "a trial")
    store_entry(key, b"")
    with open_folder(create=True) as folder:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(key, dir_fd=folder.descriptor)
        return folder.path


def may_write() -> bool:
    """So that nothing is prepared for a cache that is read-only."""
    with contextlib.suppress(OSError), open_folder(create=True) as folder:
        return os.access(".", os.W_OK, dir_fd=folder.descriptor, effective_ids=True)
    return False


def _open_in(folder: Folder, name: str, flags: int) -> int:
    """Without blocking, in case a pipe has taken an entry's place."""
    return os.open(name, flags | os.O_NONBLOCK, 0o600, dir_fd=folder.descriptor)


def limit_bytes() -> int:
    given = os.environ.get("EP_CUDA_CACHE_MB") or DEFAULT_LIMIT_MB
    with contextlib.suppress(ValueError):
        if 0 <= (nbytes := float(given) * 1e6) < math.inf:
            return round(nbytes)
    raise InputError(f"EP_CUDA_CACHE_MB must be a number of megabytes, such as 500, not {given!r}.")


def model_limit_bytes() -> int:
    return round(_MODELS_SHARE * limit_bytes())


def list_entries(folder: Folder, kind: str = "") -> list[Entry]:
    """All, or those of one kind."""
    entries = []
    for name in os.listdir(folder.descriptor):
        if name.endswith(kind) and (match := _OUR_NAME.fullmatch(name)):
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


def _make_room(folder: Folder, nbytes: int, limit: int) -> None:
    """Before a write. A process lists the folder at its first, and then only after many more."""
    key = folder.path, limit
    _allowances[key] = _allowances.get(key, 0) - nbytes
    if _allowances[key] < 0:
        _allowances[key] = _SLACK * limit  # so that other threads do not sweep as well
        _allowances[key] = min(_SLACK * limit, _sweep(folder, limit - nbytes, _SLACK * limit))


def _sweep(folder: Folder, most: int, slack: float, kind: str = "") -> int:
    """Drop what dead writers left and, beyond `most` bytes, the least recently used. Returns the room."""
    entries = []
    for entry in list_entries(folder, kind):
        if entry.kind != "partial":
            entries.append(entry)
        elif _is_abandoned(folder, entry):
            remove(folder, entry)
    room = most - total_bytes(entries)
    if room < 0:
        entries.sort(key=lambda entry: entry.last_use, reverse=True)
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
    """Let every user read the entries that there are now, except those of models."""
    for entry in list_entries(folder):
        with contextlib.suppress(FileNotFoundError):
            if entry.kind not in (MODEL, "partial"):
                os.chmod(entry.name, 0o644, dir_fd=folder.descriptor)
    os.chmod(folder.descriptor, stat.S_IMODE(os.fstat(folder.descriptor).st_mode) | 0o055)
