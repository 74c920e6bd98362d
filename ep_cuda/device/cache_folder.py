"""Where the disk cache lies, and whether its contents may be trusted: they are code that we load."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ROOT = 0


class Folder(NamedTuple):
    """Files are reached through the descriptor, so nobody can swap the folder once it has been checked."""

    path: Path
    descriptor: int


def chosen_directory() -> Path:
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
    path = chosen_directory()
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
