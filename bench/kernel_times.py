"""Where a program's time goes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ep_cuda.executor.profile import short_name

_MOST_NODES_NAMED = 2


def table(launches: Sequence[Mapping[str, Any]], finished_ms: Sequence[float]) -> Iterator[str]:
    """`finished_ms` has, for each launch, the time of a graph that ends with it.

    So each is timed with the caches as the others leave them, and the times add up to the program's.
    """
    counts, totals = Counter(launch["kernel"] for launch in launches), dict[str, float]()
    yield "    launch        us  kernel; last nodes"
    for number, (launch, start, end) in enumerate(
        zip(launches, [0, *finished_ms], finished_ms, strict=False)
    ):
        kernel, nodes = launch["kernel"], ", ".join(launch["nodes"][-_MOST_NODES_NAMED:])
        totals[kernel] = totals.get(kernel, 0) + end - start
        yield f"    {number:6}{1000 * (end - start):10.1f}  {short_name(kernel)}; {nodes}"
    yield "     count        us  share  kernel"
    for kernel, ms in sorted(totals.items(), key=lambda item: -item[1]):
        yield f"    {counts[kernel]:6}{1000 * ms:10.1f}{ms / finished_ms[-1]:7.1%}  {kernel}"
