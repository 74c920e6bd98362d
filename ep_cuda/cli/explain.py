"""`ep-cuda explain`: what a run would do, without doing it where that is possible."""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ep_cuda.cli import options as o
from ep_cuda.cli.output import emit, note
from ep_cuda.core.errors import Error, FallbackWarning

if TYPE_CHECKING:
    from ep_cuda.device.interface import Device
    from ep_cuda.executor.report import Report

_DEFAULT_ARCHITECTURE = 90
_OLDEST_ARCHITECTURE = 75


def _parse_architecture(text: str) -> int:
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", text.lower())
    if not match or int(match[1] + match[2]) < _OLDEST_ARCHITECTURE:
        raise typer.BadParameter(f"{text!r} is not an architecture from sm_75 on, such as sm_80 or sm_90.")
    return int(match[1] + match[2])


def _names_option(flag: str, help: str) -> Any:
    return typer.Option(
        flag, metavar="NAME", help=f"{help} May hold *. Repeatable.", rich_help_panel="Inputs"
    )


def explain(
    model: o.ModelArgument,
    inputs: o.InputOption = None,
    shapes: o.ShapeOption = None,
    seed: o.SeedOption = 0,
    donate: Annotated[
        list[str] | None, _names_option("--donate", "An input that is on the device, and may be overwritten.")
    ] = None,
    on_device: Annotated[
        list[str] | None, _names_option("--on-device", "An output that stays on the device.")
    ] = None,
    provider: Annotated[
        o.Provider | None,
        typer.Option(
            "--provider", "-p", help="The default is the GPU, if there is one.", rich_help_panel="Session"
        ),
    ] = None,
    architecture: Annotated[
        int | None,
        typer.Option(
            "--arch",
            parser=_parse_architecture,
            metavar="SM",
            help="Plan for this architecture, such as sm_80, and use no GPU.",
            rich_help_panel="Session",
        ),
    ] = None,
    precision: o.PrecisionOption = o.Precision.tf32,
    fuse: o.FuseOption = True,
    inplace: o.InplaceOption = True,
    device_id: o.DeviceIdOption = 0,
    memory_limit: o.MemoryLimitOption = None,
    html: Annotated[
        Path | None,
        typer.Option("--html", dir_okay=False, metavar="FILE", help="Also draw the plan as one HTML page."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="List every launch, node and decision.")
    ] = False,
    as_json: o.JsonOption = False,
) -> None:
    """Show where the nodes run, what is fused, and what works in place. Needs no GPU."""
    from ep_cuda.cli.explanation import describe_feeds, show_explanation
    from ep_cuda.cli.feeds import make_feeds
    from ep_cuda.cli.models import find_model
    from ep_cuda.cli.page import render_page
    from ep_cuda.cli.planning import without_gpu
    from ep_cuda.cli.sessions import open_session

    if architecture and provider:
        raise typer.BadParameter(
            "it plans without a provider, so leave one of them out.", param_hint="--arch"
        )
    if html and not html.parent.is_dir():
        raise typer.BadParameter(f"there is no folder '{html.parent}'.", param_hint="--html")
    if not (architecture or provider or device_id or _has_gpu()):
        architecture = _DEFAULT_ARCHITECTURE
    source = find_model(model) if architecture else model
    feeds: dict[str, Any] = {}

    def plan(device: "Device | None") -> "Report":
        options = provider or o.Provider.cuda, precision, fuse, inplace, device_id, memory_limit
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # they are listed anyway
            session = open_session(source, *options, device=device)
        with session:
            feeds.update(feeds or make_feeds(session, inputs, shapes, seed))
            outputs = [port.name for port in session.get_outputs()]
            donated, staying = _chosen(donate, list(feeds)), _chosen(on_device, outputs)
            return session.explain(feeds, donate=donated, on_device=staying)

    if html and html.exists() and Path(source).exists() and html.samefile(source):
        raise typer.BadParameter("that is the model's own file.", param_hint="--html")
    if architecture:
        report, basis = without_gpu(architecture, plan)
    else:
        report = plan(None)
        basis = f"Planned on the device '{report._device}'."
    notes = [basis, describe_feeds(feeds)]
    if html:
        title = "/".join(Path(model).parts[-2:])
        html.write_text(render_page(report, title, notes), encoding="utf-8", newline="\n")
        note(str(html), "Wrote", "green")
    facts = report.to_dict()
    emit(as_json, {"planned": basis, **facts}, lambda: show_explanation(report, facts, notes, everything))


def _has_gpu() -> bool:
    from ep_cuda.device.gpu import open_gpu

    try:
        open_gpu(0)
    except Error:
        return False
    return True


def _chosen(patterns: list[str] | None, names: list[str]) -> list[str]:
    """A pattern that matches nothing is passed on, for the session to refuse by name."""
    chosen = []
    for pattern in patterns or ():
        expression = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
        matches = [] if pattern in names else list(filter(expression.fullmatch, names))
        chosen += matches or [pattern]
    return chosen
