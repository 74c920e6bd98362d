"""`ep-cuda bench`: the time of a run, and of each kernel in it, or of runs over several shapes."""

import time
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from ep_cuda.cli.common import options as o
from ep_cuda.cli.common.destinations import Destination, destination_parser, replacing
from ep_cuda.cli.common.failures import FAILED, in_options
from ep_cuda.cli.common.output import emit, note, say, show_table
from ep_cuda.cli.inputs.ranges import expand_ranges, read_numbers

_option, _sweep_option = o.panel("Timing"), o.panel("Sweep")
_MOST_THREADS = 1024
_KERNELS_SHOWN = 12
_CAVEATS = {
    o.Provider.emulator: "These are times of the emulator, on the CPU. They say nothing about a GPU.",
    o.Provider.cpu: "These are times of NumPy, on the CPU. They say nothing about a GPU.",
}


@o.expand_groups
def bench(
    model: o.ModelArgument,
    *,
    inputs: o.InputOptions,
    runs: Annotated[
        int | None,
        _option(
            "--runs",
            "-n",
            min=1,
            help="Timed runs of a thread. By default, 2 seconds' worth, from 3 to 1000.",
        ),
    ] = None,
    warmup: Annotated[int, _option(min=1, help="Untimed runs after the first.")] = 3,
    trace: Annotated[
        Destination | None,
        _option(
            parser=destination_parser(".json", advice="Name a .json file."),
            metavar="FILE",
            help="Write each launch as a Chrome trace, for Perfetto or chrome://tracing.",
        ),
    ] = None,
    nvtx: Annotated[
        bool, _option("--nvtx", help="Label runs and launches with NVTX ranges, for Nsight.")
    ] = False,
    everything: Annotated[bool, _option("--all", "-a", help="List every kernel, by its full name.")] = False,
    ranges: Annotated[
        list[str] | None,
        _sweep_option(
            "--range",
            metavar="NAME=SIZES",
            help="A row for each size, as in batch=1,8,32, batch=1..64:x2 or past=0..2048:512. Repeatable.",
        ),
    ] = None,
    threads: Annotated[
        str | None,
        _sweep_option(metavar="COUNTS", help="A row for each number of threads on one session, as in 1,8."),
    ] = None,
    provider: o.ProviderOption = o.Provider.cuda,
    options: o.SessionOptions,
    as_json: o.JsonOption = False,
) -> None:
    """Time a model's runs, and each of its kernels, or sweep over shapes and threads."""
    from ep_cuda.cli.bench.sweep import Sweep
    from ep_cuda.cli.bench.timing import Bench, by_kernel, launch_medians, runs_to_make, spread
    from ep_cuda.cli.common.models import find_model
    from ep_cuda.cli.common.sessions import open_session, require_device
    from ep_cuda.cli.common.summaries import summarise_inputs
    from ep_cuda.cli.inputs.feeds import make_feeds

    is_sweep = bool(ranges) or threads is not None
    if is_sweep and (trace or everything):
        raise typer.BadParameter("--range and --threads time no kernels, so leave out --trace and --all.")
    shapes, counts = expand_ranges(ranges or ()), [1] if threads is None else _thread_counts(threads)
    require_device(provider, options.device_id)
    path = find_model(model)
    start = time.perf_counter()
    with open_session(path, provider, options) as session:
        document: dict[str, Any] = {
            "device": session.device_name,
            "is_gpu": provider not in _CAVEATS,
            "caveat": _CAVEATS.get(provider),
            "precision": options.precision,
            "load_ms": 1000 * (time.perf_counter() - start),
        }
        if is_sweep:
            rows = list(Sweep(session, inputs, runs, warmup, nvtx=nvtx).rows(shapes, counts))
            _report_sweep(document | {"rows": rows, "stats": session.stats()}, as_json)
            return
        feeds, origins = make_feeds(session, inputs)
        timed = Bench(session, feeds, nvtx=nvtx)
        (first_ms,) = timed.whole_runs(1, "first run")
        warm_ms = min(timed.whole_runs(warmup, "warm-up"))
        runs = runs or runs_to_make(warm_ms)
        run_ms = spread(timed.whole_runs(runs, "timed run"))
        device_ms = None if provider is o.Provider.cpu else spread(timed.device_times(runs))
        profile = timed.profile(runs)
        if nvtx:
            timed.label_launches()
        launches = launch_medians(profile.runs)
        document |= {
            "inputs": summarise_inputs(feeds, origins),
            "first_run_ms": first_ms,
            "runs": runs,
            "run_ms": run_ms,
            "device_ms": device_ms,
            "kernels": by_kernel(launches),
            "launches": launches,
        }
    if trace:
        with replacing(trace.path) as temporary:
            profile.write_trace(temporary)
        note(str(trace.path), "Wrote", "green")
    emit(as_json, document, lambda: _show(document, everything))


def _thread_counts(written: str) -> list[int]:
    items = [read_numbers(item.strip()) for item in written.split(",")]
    if not all(item and item[0] >= 1 and item[-1] <= _MOST_THREADS for item in items):
        raise typer.BadParameter(
            f"cannot read {written!r}. Write numbers from 1 to {_MOST_THREADS}, like 8, 1,8 or 1..16:x2.",
            param_hint="--threads",
        )
    return list(dict.fromkeys(count for item in items for count in item))


def _report_sweep(document: Mapping[str, Any], as_json: bool) -> None:
    failed = [row for row in document["rows"] if "error" in row]
    for row in failed:
        row["error"] = in_options(row["error"])
    emit(as_json, document, lambda: _show_sweep(document))
    for row in failed:
        sizes = [f"{name}={_size(size)}" for name, size in row["sizes"].items()]
        note(
            f"{', '.join([*sizes, 'threads={threads}'.format_map(row)])}: {row['error']}", "Error", "bold red"
        )
    if failed:
        raise typer.Exit(FAILED)


def _show_sweep(document: Mapping[str, Any]) -> None:
    def figures(row: Mapping[str, Any]) -> list[str]:
        if "error" in row:
            return ["failed"]
        times = row["first_run_ms"], *(row["run_ms"][key] for key in ("median", "p95", "p99"))
        return [*map(_figure, (*times, row["runs_per_second"])), f"{row['programs_built']:,}"]

    rows, unit = document["rows"], "ms" if document["is_gpu"] else f"{document['device']} ms"
    say(f"Device: {document['device']}")
    say(f"Loading took {_figure(document['load_ms'])} ms. Times are in {unit}, from and to host arrays.")
    say()
    headers = [*rows[0]["sizes"], "threads", "first run", "median", "p95", "p99", "runs/s", "programs built"]
    cells = [[*map(_size, row["sizes"].values()), row["threads"], *figures(row)] for row in rows]
    show_table(headers, cells, right=headers)
    _show_caveat(document)


def _size(size: int | list[int]) -> str:
    return "x".join(map(str, size)) if isinstance(size, list) else str(size)


def _show(document: Mapping[str, Any], everything: bool) -> None:
    from ep_cuda.cli.common.summaries import show_device_and_inputs

    show_device_and_inputs(document)
    load, first = _figure(document["load_ms"]), _figure(document["first_run_ms"])
    say(f"Loading took {load} ms and the first run {first} ms. Timed runs: {document['runs']:,}.")
    say()
    unit = "ms" if document["is_gpu"] else f"{document['device']} ms"
    spreads = {"whole run": document["run_ms"], "kernels only": document["device_ms"]}
    rows = [[label, *map(_figure, times.values())] for label, times in spreads.items() if times]
    show_table([unit, *document["run_ms"]], rows, right=document["run_ms"])
    if document["kernels"]:
        say()
        _show_kernels(document["kernels"], unit, everything)
    _show_caveat(document)


def _show_caveat(document: Mapping[str, Any]) -> None:
    if document["caveat"]:
        say()
        say(document["caveat"], "bold yellow")


def _show_kernels(kernels: list[dict[str, Any]], unit: str, everything: bool) -> None:
    from ep_cuda.executor.report.profile import short_name

    def figures(group: list[dict[str, Any]]) -> list[str]:
        ms, share, launches = (sum(entry[key] for entry in group) for key in ("ms", "share", "launches"))
        return [_figure(ms), f"{share:.1%}", f"{launches:,}"]

    shown = kernels if everything else kernels[:_KERNELS_SHOWN]
    name = str if everything else short_name
    rows = [[*figures([k]), name(k["kernel"]), "".join(k["slowest_nodes"][-1:])] for k in shown]
    if rest := kernels[len(shown) :]:
        rows.append([*figures(rest), f"{len(rest)} more: see --all", ""])
    numbers = [unit, "share", "launches"]
    show_table([*numbers, "kernel", "slowest at node"], rows, right=numbers)


def _figure(milliseconds: float) -> str:
    return f"{milliseconds:,.{0 if milliseconds >= 100 else 2 if milliseconds >= 1 else 4}f}"
