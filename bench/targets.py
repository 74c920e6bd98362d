"""Recorded rows, held against the project's targets."""

import statistics
from collections.abc import Iterator, Sequence

from bench.gemm import SQUARE
from bench.record import Record

# By batch: the geometric mean of the fastest peer's time over ours.
_SPEEDUPS = {1: 1.25, 32: 0.9}
_ROWS_PER_BATCH = 6
_SHARE_OF_CUBLAS = 0.6
_DECODING_SPEEDUP = 1.5


def _speedup(row: Record) -> float:
    return float(min(row["peers_ms"].values()) / row["ours_ms"])


def _verdict(measured: float, target: float) -> str:
    return f"{measured:.2f} times, {'meets' if measured >= target else 'MISSES'} {target}"


def verdicts(rows: Sequence[Record]) -> Iterator[str]:
    """A line for each target that some row bears on."""
    compared = [row for row in rows if row["peers_ms"]]
    for batch, target in _SPEEDUPS.items():
        if found := [row for row in compared if row["group"] == "model" and row["batch"] == batch]:
            mean, worst = statistics.geometric_mean(map(_speedup, found)), min(found, key=_speedup)
            so_far = "" if len(found) == _ROWS_PER_BATCH else f" so far, of {_ROWS_PER_BATCH}"
            yield (
                f"Batch {batch}, against the fastest peer's speed: {_verdict(mean, target)} "
                f"(geometric mean of {len(found)} rows{so_far}; "
                f"lowest: {worst['name']} {worst['precision']}, {_speedup(worst):.2f})"
            )
    for row in compared:
        if (row["group"], row["name"], row["precision"]) == ("gemm", SQUARE, "fp16"):
            yield f"{SQUARE} fp16, against cuBLAS's speed: {_verdict(_speedup(row), _SHARE_OF_CUBLAS)}"
        if row["group"] == "decode":
            fastest = min(row["peers_ms"], key=row["peers_ms"].get)
            yield (
                f"A token of {row['name']}, against the fastest peer's speed ({fastest}): "
                f"{_verdict(_speedup(row), _DECODING_SPEEDUP)}"
            )
