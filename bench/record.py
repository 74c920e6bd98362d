"""Rows of measurements, and the file that records them."""

import json
import os
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Timing:
    ours_ms: float
    peers_ms: dict[str, float]
    # These two are printed and not recorded.
    rate: str = ""
    absent_peers: dict[str, str] = field(default_factory=dict)  # why each has no time


@dataclass(frozen=True)
class Row:
    """One line of the results, yet to be measured. `measure` raises if our result is wrong."""

    group: str
    name: str
    precision: str
    measure: Callable[[], Timing]
    further_keys: dict[str, str | int] = field(default_factory=dict)

    @property
    def label(self) -> str:
        batch = f", batch {self.further_keys['batch']}" if "batch" in self.further_keys else ""
        return f"{self.group:10}{self.name + batch:32}{self.precision:5}"


def results_path(out: Path | None, gpu: str) -> Path:
    """`out` itself, unless it is a directory or None: then the file is named after the card."""
    if out is not None and not out.is_dir():
        return out
    card = re.sub("[^a-z0-9]+", "-", gpu.lower()).strip("-")
    return (out or ROOT / "bench" / "results") / f"{card}.json"


def _first_line(*command: str) -> str:
    try:
        printed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return printed.strip().partition("\n")[0] or "unknown"


def _commit() -> str:
    if given := os.environ.get("EP_CUDA_COMMIT"):
        return given
    # Without its own .git, a checkout would be given the commit of whatever repository surrounds it.
    if not (ROOT / ".git").exists():
        return "unknown"
    return _first_line(
        "git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"
    )


class ResultsFile:
    """Rewritten after each row, so that a run that is cut short keeps what it measured."""

    def __init__(self, path: Path, gpu: str) -> None:
        self.path = path
        self._rows: list[dict[str, Any]] = []
        driver = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        self._document = {"gpu": gpu, "driver": driver, "commit": _commit(), "rows": self._rows}

    def add(self, row: Row, timing: Timing) -> None:
        keys = {"group": row.group, "name": row.name, "precision": row.precision, **row.further_keys}
        self._rows.append({**keys, "ours_ms": timing.ours_ms, "peers_ms": timing.peers_ms})
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(f"{self.path.name}.partial")
        partial.write_text(json.dumps(self._document, indent=1) + "\n", encoding="utf-8")
        partial.replace(self.path)
