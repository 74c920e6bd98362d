"""Recorded rows, held against the project's targets."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from bench.harness.record import Results
from bench.harness.rows import FROM_ONE_THREAD, IN_FLOAT16, Record, Row

# It is the strongest peer on some cards, but few machines have it beside torch.
_REQUIRED_WHERE_INSTALLED = "onnxruntime-gpu-graph"
_TORCH = ("torch-compile", "torch-graph")
MEMORY_LIMIT = "memory-limit"  # the contender whose time is that of reading a token's bytes


@dataclass(frozen=True)
class Target:
    """The fastest peer's time over ours, untuned."""

    name: str
    least: float
    covers: Callable[[Row], bool]
    required: tuple[str, ...]  # the strongest peers, without whose times it is not met
    is_for_each_row: bool = False  # or else for their geometric mean
    is_of_memory_limit: bool = False  # that time stands in for the peers'


def _rows(group: str, *, headline: bool = False, **keys: str | int) -> Callable[[Row], bool]:
    return lambda row: row.group == group and row.is_headline >= headline and keys.items() <= row.keys.items()


_LLM_TOKENS = _rows("llm", timed="token", batch=1)
TARGETS = (
    Target("Headline models at batch 1", 1.25, _rows("model", headline=True, batch=1), _TORCH),
    Target("Headline models at batch 32", 1.1, _rows("model", headline=True, batch=32), _TORCH),
    Target("A decoder's token", 1.5, _rows("decode"), ("transformers-compile-graph",)),
    Target("Each larger decoder's token", 1.5, _LLM_TOKENS, _TORCH, True),
    Target("Each larger decoder's bandwidth", 0.7, _LLM_TOKENS, (MEMORY_LIMIT,), True, True),
    Target("Eight threads on one session beside one thread", 2.5, _rows("threads"), (FROM_ONE_THREAD,)),
    Target("The square GEMM in fp16", 0.9, _rows("gemm", headline=True), ("cuBLAS",)),
    Target("Attention", 0.9, _rows("attention"), ("SDPA", "SDPA-cudnn")),
    Target("All models at batch 1", 1.25, _rows("model", batch=1), _TORCH),
    Target("All models at batch 32", 1.1, _rows("model", batch=32), _TORCH),
    Target("Each int8 model beside our float16", 1.5, _rows("int8"), (IN_FLOAT16,), True),
    Target("Each elementwise kernel", 0.9, _rows("bandwidth", kind="elementwise"), ("copy",), True),
    Target("Each other memory-bound kernel", 0.8, _rows("bandwidth", kind="other"), ("copy",), True),
)


def speedup(record: Record) -> float | None:
    if "ours_ms" not in record or not record["peers_ms"]:
        return None
    return float(min(record["peers_ms"].values()) / record["ours_ms"])


def share_of_memory_limit(record: Record) -> float | None:
    if "ours_ms" not in record or MEMORY_LIMIT not in record["context_ms"]:
        return None
    return float(record["context_ms"][MEMORY_LIMIT] / record["ours_ms"])


def _lacking(target: Target, row: Row, record: Record) -> list[str]:
    required = list(target.required)
    if any(
        contender.name == _REQUIRED_WHERE_INSTALLED and not contender.absence for contender in row.contenders
    ):
        required.append(_REQUIRED_WHERE_INSTALLED)
    return ["ours"] * ("ours_ms" not in record) + [
        name for name in required if name not in record["peers_ms"] | record["context_ms"]
    ]


def _verdict(target: Target, rows: Sequence[Row], results: Results) -> str | None:
    ratio, unit = speedup, "times the fastest peer's speed"
    if target.is_of_memory_limit:
        ratio, unit = share_of_memory_limit, "of the memory limit"
    speedups = {row: found for row in rows if (found := ratio(results.of(row)))}
    if not speedups:
        return None
    lowest = min(speedups, key=speedups.__getitem__)
    measured = speedups[lowest] if target.is_for_each_row else statistics.geometric_mean(speedups.values())
    lacking = dict.fromkeys(name for row in rows for name in _lacking(target, row, results.of(row)))
    # A further peer can only lower a speedup, but a further row may raise the mean.
    if measured < target.least and (target.is_for_each_row or len(speedups) == len(rows)):
        standing = f"MISSES {target.least}"
    elif lacking:
        standing = f"{target.least} is NOT SETTLED without {', '.join(lacking)}"
    else:
        standing = f"meets {target.least}"
    return (
        f"{target.name}: {measured:.2f} {unit}, {standing} "
        f"({len(speedups)} of {len(rows)} rows; lowest: {lowest.title}, {speedups[lowest]:.2f})"
    )


def verdicts(every_row: Sequence[Row], results: Results) -> Iterator[str]:
    """A line for each target."""
    for target in TARGETS:
        verdict = _verdict(target, list(filter(target.covers, every_row)), results)
        yield verdict or f"{target.name}: unmeasured"
