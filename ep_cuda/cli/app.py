"""The command `ep-cuda`. Each command imports what is slow to load only when it runs."""

import contextlib
import importlib
import runpy
import sys
from typing import Annotated

import typer

import ep_cuda
from ep_cuda.cli.bench.command import bench
from ep_cuda.cli.cache import command as cache
from ep_cuda.cli.chat import chat
from ep_cuda.cli.common.failures import Commands
from ep_cuda.cli.common.progress import showing_compiles
from ep_cuda.cli.doctor.command import doctor
from ep_cuda.cli.explain.command import explain
from ep_cuda.cli.ops import ops
from ep_cuda.cli.run.command import run
from ep_cuda.core.errors import Error

app = typer.Typer(
    name="ep-cuda",
    cls=Commands,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"ep-cuda {ep_cuda.__version__}")
        raise typer.Exit


def _import_user_module(name: str) -> None:
    """The working folder comes last, so that nothing there stands in for an installed package."""
    if "" not in sys.path:
        sys.path.append("")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for the result
            if name.endswith(".py"):
                runpy.run_path(name)
            else:
                importlib.import_module(name)
    except Exception as error:  # it may raise anything
        raise Error(f"Cannot import {name!r}: {type(error).__name__}: {error}") from error


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
    modules: Annotated[
        list[str] | None,
        typer.Option(
            "--import", metavar="MODULE", help="A module or .py file that registers your own ops. Repeatable."
        ),
    ] = None,
) -> None:
    """Run, explain and time ONNX models on NVIDIA GPUs."""
    context.with_resource(showing_compiles())
    for module in modules or ():
        _import_user_module(module)


for command in run, chat, explain, bench, doctor, ops:
    app.command()(command)
app.add_typer(cache.app)
