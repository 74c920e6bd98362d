"""What the disk cache holds, for `cache` and `doctor`."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from ep_cuda.device import cache

_KINDS = {
    "nvrtc": "kernels",
    "emulator": "emulator",
    "emulator-runtime": "emulator",
    "tuning": "tuning",
    cache.MODEL: "models",
    "partial": "unfinished",
}


def summarise() -> dict[str, Any]:
    """Raises OSError if there is a cache that cannot be read."""
    directory, entries = cache.cache_directory(), []
    with contextlib.suppress(FileNotFoundError), cache.open_folder() as folder:
        directory, entries = folder.path, cache.list_entries(folder)
    kinds = {kind: {"entries": 0, "bytes": 0} for kind in _KINDS.values()}
    for entry in entries:
        kinds[_KINDS[entry.kind]]["entries"] += 1
        kinds[_KINDS[entry.kind]]["bytes"] += entry.status.st_size
    return {
        "directory": str(directory),
        "entries": len(entries),
        "bytes": cache.total_bytes(entries),
        "limit_bytes": cache.limit_bytes(),
        "unusable_entries": sum(
            bool(cache.why_untrusted(entry.status)) or not os.access(directory / entry.name, os.R_OK)
            for entry in entries
            if entry.kind != cache.MODEL  # no change of mode should share those
        ),
        "kinds": kinds,
    }


def describe(summary: Mapping[str, Any]) -> str:
    used, limit = megabytes(summary["bytes"]), megabytes(summary["limit_bytes"])
    return f"{summary['directory']}: {entry_count(summary['entries'])}, {used} of at most {limit}"


def entry_count(count: int) -> str:
    return "1 entry" if count == 1 else f"{count:,} entries"


def megabytes(nbytes: int) -> str:
    """The unit of EP_CUDA_CACHE_MB."""
    return f"{nbytes / 1e6:,.1f} MB".replace(".0 ", " ")
