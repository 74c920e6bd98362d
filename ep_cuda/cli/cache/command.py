"""`ep-cuda cache`: show, clear and fill the disk cache of kernels and analysed models."""

import contextlib
import functools
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from ep_cuda.cli.cache.summary import describe, entry_count, megabytes, summarise
from ep_cuda.cli.common import options as o
from ep_cuda.cli.common.output import emit, note, say, show_table
from ep_cuda.core.errors import Error
from ep_cuda.device import cache

app = typer.Typer(name="cache", help="Show, clear or fill the cache of compiled kernels and analysed models.")

_card_option, _run_option = o.panel("Card"), o.panel("Runs")


@dataclass(frozen=True, kw_only=True)
class FillOptions(o.KernelOptions):
    memory_limit: Annotated[
        int | None,
        o.session_option(parser=o.parse_bytes, metavar="SIZE", help="That of the sessions, such as 2GiB."),
    ] = None


@app.callback(invoke_without_command=True)
def _default(context: typer.Context, as_json: o.JsonOption = False) -> None:
    if context.invoked_subcommand is None:
        show(as_json)
    elif as_json:
        raise typer.BadParameter(f"write --json after {context.invoked_subcommand}.")


@app.command()
def show(as_json: o.JsonOption = False) -> None:
    """Say where the cache is, what it holds, and its limit."""
    summary = summarise()

    def for_people() -> None:
        say(describe(summary))
        held = {kind: sums for kind, sums in summary["kinds"].items() if sums["entries"]}
        if rows := [[kind, f"{sums['entries']:,}", megabytes(sums["bytes"])] for kind, sums in held.items()]:
            show_table(["kind", "entries", "size"], rows, right=["entries", "size"])
        if unusable := summary["unusable_entries"]:
            note(f"{unusable:,} of them are ignored because of their owner or mode. See `ep-cuda doctor`.")

    emit(as_json, summary, for_people)


@app.command()
def clear(as_json: o.JsonOption = False) -> None:
    """Delete the kernels, the analysed models and the results of tuning. Other files in the folder stay."""
    directory, entries = cache.cache_directory(), []
    with contextlib.suppress(FileNotFoundError), cache.open_folder() as folder:
        directory, entries = folder.path, cache.list_entries(folder)
        try:
            for entry in entries:
                cache.remove(folder, entry)
        except OSError as error:
            raise Error(f"The cache in {directory} cannot be cleared: {error.strerror}.") from error
    nbytes = cache.total_bytes(entries)
    result = {"directory": directory, "removed_entries": len(entries), "removed_bytes": nbytes}
    message = f"Removed {entry_count(len(entries))} ({megabytes(nbytes)}) from {directory}."
    emit(as_json, result, lambda: say(message))


@app.command()
@o.expand_groups
def fill(
    model: o.ModelArgument,
    *,
    architectures: Annotated[
        list[str] | None,
        _card_option("--arch", metavar="sm_90", help="By default that of the GPU here. Repeatable."),
    ] = None,
    multiprocessors: Annotated[
        list[int] | None,
        _card_option(metavar="N", min=1, help="By default, of the architecture's usual cards. Repeatable."),
    ] = None,
    runs: o.RunOptions,
    ranges: Annotated[
        list[str] | None,
        _run_option(
            "--range", metavar="NAME=SIZES", help="Each size, as in batch=1..8 or batch=1,8,32. Repeatable."
        ),
    ] = None,
    device_arrays: Annotated[
        bool, _run_option("--device-arrays", help="Also for feeds and outputs on the device.")
    ] = False,
    options: FillOptions,
    shared: Annotated[
        bool, typer.Option("--shared", help="As root: let every user read the cache, such as a service's.")
    ] = False,
    as_json: o.JsonOption = False,
) -> None:
    """Analyse a model and compile its kernels ahead, for a card that need not be here."""
    from ep_cuda.cli.cache.filling import Workload
    from ep_cuda.cli.common.cards import choose_cards
    from ep_cuda.cli.common.dry_run import DryRun
    from ep_cuda.cli.common.models import find_model
    from ep_cuda.cli.common.sessions import open_session
    from ep_cuda.cli.inputs.ranges import expand_ranges
    from ep_cuda.device.compiler import is_cached, nvrtc_version

    sizes = expand_ranges(ranges or ())
    cards = choose_cards(architectures or (), multiprocessors or ())
    _prepare_folder(shared)
    open_on = functools.partial(open_session, find_model(model), o.Provider.cuda, options)
    workload = Workload(open_on, runs, sizes, device_arrays)
    notice = "The choice of kernels depends on what the model computes, so the emulator runs it."
    dry_run, depends_on_data = DryRun(notice, compiles_ahead=True), False
    for card in cards:
        depends_on_data |= dry_run.on(card, workload.compile_for)
    kernels = dry_run.compiled
    if lost := sum(not is_cached(*built) for built in kernels):
        raise Error(
            f"The cache did not keep {lost} of the {len(kernels)} kernels. {describe(summarise())}. "
            "Raise EP_CUDA_CACHE_MB, or make room on the disk."
        )
    why_not = workload.why_not_analysed()
    if shared:
        with cache.open_folder() as folder:
            cache.share(folder)
    if depends_on_data:
        note("Shapes or branches depend on data, so other values may need more kernels. --input gives some.")
    result = {
        "cards": [{"arch": f"sm_{number}", "multiprocessors": count} for number, count in cards],
        "nvrtc": "{}.{}".format(*nvrtc_version()),
        "precision": options.precision,
        "shapes": len(sizes),
        "kernels": len(kernels),
        "analysis": {"stored": not why_not, "reason": why_not},
        "depends_on_data": depends_on_data,
        "shared": shared,
        "cache": summarise(),
    }
    emit(as_json, result, lambda: _show_filled(result))


def _prepare_folder(shared: bool) -> None:
    """So that a useless place is reported before the compiling."""
    if shared and os.geteuid() != 0:
        raise Error(
            "--shared needs root, since users trust no other's kernels. Or fill as the service's user."
        )
    try:
        used = cache.check_writable()
    except OSError as error:
        raise Error(
            f"The cache in {cache.cache_directory()} cannot be written: {error.strerror or error}. "
            "Set EP_CUDA_CACHE_DIR to a folder of your own, with room."
        ) from error
    if shared and used != cache.cache_directory():
        reason = cache.why_untrusted(used.parent.stat())
        raise Error(
            f"Nobody would trust a shared cache in {used.parent}, which {reason}. "
            "Set EP_CUDA_CACHE_DIR to a folder that only root can write."
        )
    if shared and (closed := [up for up in used.resolve().parents if not up.stat().st_mode & stat.S_IXOTH]):
        raise Error(
            f"Other users cannot reach {used}, since {closed[0]} is closed to them. "
            "Set EP_CUDA_CACHE_DIR to a folder such as /opt/ep-cuda."
        )


def _show_filled(result: Mapping[str, Any]) -> None:
    cards = ", ".join(
        "{arch} ({multiprocessors} multiprocessors)".format_map(card) for card in result["cards"]
    )
    say(f"Kernels ready for {cards}: {result['kernels']:,}.")
    say(f"They hold for NVRTC {result['nvrtc']} and the precision {result['precision']}.")
    if reason := result["analysis"]["reason"]:
        say(f"The model's analysis is not stored, since {reason}.")
    else:
        say("The analysed graph and its packed weights are ready too, for this user alone.")
    say(describe(result["cache"]))
    if os.geteuid() == 0 and not result["shared"]:
        note("Only root can read them. If another user will run the model, add --shared.")
