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
# A row as the file has it.
Record = dict[str, Any]
_MEASURED = ("ours_ms", "peers_ms", "context_ms")


@dataclass(frozen=True)
class Timing:
    ours_ms: float
    peers_ms: dict[str, float]
    rate: str = ""  # printed, and not recorded
    absent_peers: dict[str, str] = field(default_factory=dict)  # likewise: why each has no time
    context_ms: dict[str, float] = field(default_factory=dict)  # times that no target is about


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

    @property
    def title(self) -> str:
        return " ".join(self.label.split())

    @property
    def keys(self) -> Record:
        return {"group": self.group, "name": self.name, "precision": self.precision, **self.further_keys}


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


class Results:
    """The rows measured so far, each once."""

    def __init__(self) -> None:
        self.rows: list[Record] = []

    def position(self, row: Row) -> int | None:
        keys = [{key: value for key, value in found.items() if key not in _MEASURED} for found in self.rows]
        return keys.index(row.keys) if row.keys in keys else None

    def add(self, row: Row, timing: Timing) -> None:
        record = row.keys | {"ours_ms": timing.ours_ms, "peers_ms": timing.peers_ms}
        if timing.context_ms:
            record["context_ms"] = timing.context_ms
        if (position := self.position(row)) is None:
            self.rows.append(record)
        else:
            self.rows[position] = record


class ResultsFile(Results):
    """Rewritten after each row, so that a run that is cut short keeps what it measured.

    It goes on from the rows of the same card, driver and commit: in the file, or else in bench/results.
    """

    def __init__(self, path: Path, gpu: str) -> None:
        super().__init__()
        self.path = path
        driver = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        self.header = {"gpu": gpu, "driver": driver, "commit": _commit()}
        self.rows = self._rows_in(path) or self._rows_in(results_path(None, gpu))

    def add(self, row: Row, timing: Timing) -> None:
        super().add(row, timing)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(f"{self.path.name}.partial")
        partial.write_text(json.dumps({**self.header, "rows": self.rows}, indent=1) + "\n", encoding="utf-8")
        partial.replace(self.path)

    def _rows_in(self, path: Path) -> list[Record]:
        try:
            earlier = json.loads(path.read_text(encoding="utf-8"))
            is_same = all(earlier[key] == value for key, value in self.header.items())
            return list(earlier["rows"]) if is_same and self.header["commit"] != "unknown" else []
        except (OSError, ValueError, KeyError, TypeError):
            return []
