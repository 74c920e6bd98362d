"""Whatever stops a command becomes one message and an exit status."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from ep_cuda.cli.common.output import note, print_json
from ep_cuda.core.errors import Error

FAILED, MISUSED, MISMATCHED, INTERRUPTED = 1, 2, 3, 130
# Typer exports only this subclass, and its versions differ in where the base comes from.
_UsageError: Any = typer.BadParameter.__base__
# The library's messages advise in terms of Python's arguments. An input or a file may have such a name too.
_AS_OPTIONS = (
    (r'\bprovider="(\w+)"', r"--provider \1"),
    (r'\bprecision="(\w+)"', r"--precision \1"),
    (r"\bdevice_id=(?=\d)", "--device-id "),
    (r"\ba smaller device_id\b", "a smaller --device-id"),
    (r"\bmemory_limit=(?=\d)", "--memory-limit "),
    (r"\bexplain\(\) lists its nodes", "`ep-cuda explain` lists its nodes"),
    (r" explain\(\) lists them all.*", " `ep-cuda explain` lists them all."),
)


class Commands(TyperGroup):
    def main(self, args: Sequence[str] | None = None, *others: Any, **options: Any) -> NoReturn:
        arguments = list(sys.argv[1:] if args is None else args) or ["--help"]
        as_json, options["standalone_mode"] = "--json" in arguments, False
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: note(in_options(str(message)), "Warning")
                status = super().main(arguments, *others, **options)
        except _UsageError as error:
            advice = f"\nSee `{error.ctx.command_path} --help`." if error.ctx else ""
            _fail(error.format_message() + advice, MISUSED, as_json)
        except Exception as error:
            if os.environ.get("EP_CUDA_TRACEBACK") == "1":
                raise
            _fail(_describe(error), FAILED, as_json)
        if status == INTERRUPTED:  # what typer makes of Ctrl-C
            _fail("Interrupted.", INTERRUPTED, as_json)
        sys.exit(status or 0)


def _describe(error: Exception) -> str:
    if isinstance(error, Error):
        return in_options(str(error))
    if isinstance(error, OSError):
        place = f": {str(error.filename)!r}" if error.filename else ""
        return f"{error.strerror or error}{place}."
    if isinstance(error, MemoryError):
        return f"The host is out of memory. {error}"
    return (
        f"ep-cuda failed unexpectedly, with {type(error).__name__}: {error}\n"
        "EP_CUDA_TRACEBACK=1 shows where, for a bug report."
    )


def in_options(message: str) -> str:
    for pattern, replacement in _AS_OPTIONS:
        message = re.sub(pattern, replacement, message)
    return message


def _fail(message: str, status: int, as_json: bool) -> NoReturn:
    note(message, "Error", "bold red")
    if as_json:
        with contextlib.suppress(OSError):  # stdout itself may be what failed
            print_json({"error": message})
    sys.exit(status)
