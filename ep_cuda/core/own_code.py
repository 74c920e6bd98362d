"""Identifies the code that this process runs, for what is cached of its results."""

import functools
import hashlib
import os
import time
from collections.abc import Iterator

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_IMPORTED_AT = time.time_ns()


@functools.cache
def code_digest() -> str | None:
    """Of the package's files. None if one has changed since the import, so that it may not be what runs."""
    digest = hashlib.sha256()
    try:
        for path in _files(_PACKAGE):
            with open(path, "rb", buffering=0) as file:
                contents = file.read()
                # A time in the future comes from another machine's clock.
                if _IMPORTED_AT < os.fstat(file.fileno()).st_ctime_ns <= time.time_ns():
                    return None
            digest.update(b"%s\0%d\0%s" % (os.fsencode(path[len(_PACKAGE) :]), len(contents), contents))
    except OSError:
        return None
    return digest.hexdigest()


def _files(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _files(entry.path) if entry.name != "__pycache__" else ()
        elif entry.name.endswith((".py", ".pyc", ".cu", ".cuh", ".h", ".cpp")):
            yield entry.path
