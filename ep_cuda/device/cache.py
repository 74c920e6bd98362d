"""A disposable disk cache of build products, addressed by everything that went into them."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    if chosen := os.environ.get("EP_CUDA_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ep-cuda"


def cache_key(kind: str, *ingredients: str) -> str:
    return f"{hashlib.sha256(repr(ingredients).encode()).hexdigest()}.{kind}"


def read_entry(key: str) -> bytes | None:
    """The stored bytes, or None if the entry is missing or damaged."""
    try:
        stored = (cache_directory() / key).read_bytes()
    except OSError:
        return None
    digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == digest else None


def write_entry(key: str, payload: bytes) -> None:
    """Store atomically. A cache that cannot be written only costs the next process a compile."""
    directory = cache_directory()
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory, suffix=".partial") as scratch:
            partial = Path(scratch) / key
            partial.write_bytes(hashlib.sha256(payload).digest() + payload)
            partial.replace(directory / key)
