"""Progress bars, on stderr and only on a terminal."""

import contextlib
import sys
from collections.abc import Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from ep_cuda.cli.output import console
from ep_cuda.device import progress


@contextlib.contextmanager
def showing_compiles() -> Iterator[None]:
    """A bar that is there only while a compiler works, so that a command may print within the block."""
    if not sys.stderr.isatty():
        yield
        return
    columns = "Compiling kernels", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False)
    task, earlier_builds = bar.add_task(""), 0

    def update(counts: progress.Progress) -> None:
        nonlocal earlier_builds
        bar.update(task, total=counts.queued, completed=counts.done)
        if counts.done == counts.queued:
            earlier_builds = counts.builds
            bar.live.stop()
        elif counts.builds > earlier_builds:
            bar.live.start(refresh=True)

    try:
        with progress.observing(update):
            yield
    finally:
        bar.live.stop()
