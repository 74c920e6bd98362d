"""The command `ep-cuda`. Each command imports what is slow to load only when it runs."""

from typing import Annotated

import typer

import ep_cuda
from ep_cuda.cli import cache
from ep_cuda.cli.doctor.command import doctor
from ep_cuda.cli.explain import explain
from ep_cuda.cli.failures import Commands
from ep_cuda.cli.ops import ops
from ep_cuda.cli.progress import showing_compiles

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


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run, explain and time ONNX models on NVIDIA GPUs."""
    context.with_resource(showing_compiles())


app.command()(explain)
app.command()(doctor)
app.command()(ops)
app.add_typer(cache.app)
