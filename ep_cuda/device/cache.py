"""A disposable disk cache of build products, addressed by everything that went into them.

An entry is a file that starts with the SHA-256 of the rest, and appears under its name only when complete.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import stat
from pathlib import Path

from ep_cuda.device.cache_folder import Folder, chosen_directory, open_folder, why_untrusted
from ep_cuda.device.cache_upkeep import limit_bytes, make_room

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    """For other downloads and exports. They do not count towards the limit, and are never deleted."""
    return chosen_directory()


def cache_key(kind: str, *ingredients: str) -> str:
    """A kind that is stored must be one that cache_upkeep knows for ours."""
    return f"{hashlib.sha256(repr(ingredients).encode()).hexdigest()}.{kind}"


def read_entry(key: str) -> bytes | None:
    """The stored bytes, or None if the entry is missing or damaged, or another user may have written it."""
    try:
        with open_folder() as folder, open(key, "rb", opener=functools.partial(_open_in, folder)) as file:
            status = os.fstat(file.fileno())
            if why_untrusted(status) or not stat.S_ISREG(status.st_mode):
                return None
            digest, payload = file.read(_DIGEST_BYTES), file.read()
            with contextlib.suppress(OSError):  # a read-only cache need not know what was used
                os.utime(file.fileno())
    except OSError:
        return None
    return payload if hashlib.sha256(payload).digest() == digest else None


def write_entry(key: str, payload: bytes) -> None:
    """A cache that cannot be written only costs the next process a compile."""
    with contextlib.suppress(OSError):
        store_entry(key, payload)


def store_entry(key: str, payload: bytes) -> None:
    """Atomically, unless it exceeds the limit by itself. Raises OSError."""
    nbytes, limit = _DIGEST_BYTES + len(payload), limit_bytes()
    if nbytes > limit:
        return
    partial = f"{key}.{os.urandom(8).hex()}.partial"
    with open_folder(create=True) as folder:
        make_room(folder, nbytes, limit)
        try:
            with open(partial, "xb", opener=functools.partial(_open_in, folder)) as file:
                with contextlib.suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                file.write(hashlib.sha256(payload).digest() + payload)
                file.flush()
                os.replace(partial, key, src_dir_fd=folder.descriptor, dst_dir_fd=folder.descriptor)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(partial, dir_fd=folder.descriptor)
            raise


def check_writable() -> Path:
    """The folder that entries go to, once a write there has worked. Raises OSError."""
    key = cache_key("nvrtc", "a trial")
    store_entry(key, b"")
    with open_folder(create=True) as folder:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(key, dir_fd=folder.descriptor)
        return folder.path


def _open_in(folder: Folder, name: str, flags: int) -> int:
    """Without blocking, in case a pipe has taken an entry's place."""
    return os.open(name, flags | os.O_NONBLOCK, 0o600, dir_fd=folder.descriptor)
