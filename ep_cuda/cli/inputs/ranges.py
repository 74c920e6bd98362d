"""The sizes that --range steps through."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import typer

_ITEM = re.compile(r"(\d{1,18})(?:\.\.(\d{1,18})(?::(x?)([1-9]\d{0,17}))?)?")
_SHAPE = re.compile(r"\d+(?:x\d+)+")
_MOST_VALUES = 1_000_000


def expand_ranges(ranges: Sequence[str]) -> list[tuple[str, ...]]:
    """Every combination, as values of --shape. Ranges of one size add up."""
    axes: dict[str, dict[str, None]] = defaultdict(dict)
    for written in ranges:
        name, _, values = written.rpartition("=")
        for item in map(str.strip, values.split(",")):
            sizes = [item] if _SHAPE.fullmatch(item) else read_numbers(item)
            if not name or not sizes:
                raise typer.BadParameter(
                    f"cannot read {written!r}. Write it like batch=1..8, batch=1,8,32, batch=1..64:x2 "
                    "or past=0..2048:64.",
                    param_hint="--range",
                )
            axes[name] |= dict.fromkeys(f"{name}={size}" for size in sizes)
    if math.prod(map(len, axes.values())) > _MOST_VALUES:
        raise typer.BadParameter(f"that makes more than {_MOST_VALUES:,} shapes.", param_hint="--range")
    return list(itertools.product(*axes.values()))


def read_numbers(item: str) -> list[int]:
    """N, FIRST..LAST, FIRST..LAST:STEP or FIRST..LAST:xFACTOR, with LAST always. Empty for anything else."""
    if not (match := _ITEM.fullmatch(item)):
        return []
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[4] or 1)
    if first > last or (match[3] and (first == 0 or step == 1)):
        return []
    below = _multiples(first, last, step) if match[3] else range(first, last, step)
    return [*itertools.islice(below, _MOST_VALUES), last]


def _multiples(number: int, end: int, factor: int) -> Iterator[int]:
    while number < end:
        yield number
        number *= factor
