"""What the examples share: fetching files, choosing a device, and the command line."""

import argparse
import sys

import ep_cuda


def download(repository: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, name)
    except Exception as error:  # the hub's errors, its HTTP client's and the disk's have no common base
        raise ep_cuda.Error(
            f"Could not download {name} of {repository}. The first run needs to reach huggingface.co, "
            f"and room on the disk.\n{error}"
        ) from error


def open_session(path: str, provider: str | None) -> ep_cuda.InferenceSession:
    if provider is not None:
        return ep_cuda.InferenceSession(path, provider)
    try:
        return ep_cuda.InferenceSession(path, "cuda")
    except ep_cuda.Error as error:
        print(f"{error}\nUsing the emulator instead.\n", file=sys.stderr)
        return ep_cuda.InferenceSession(path, "emulator")


def parser_for(example: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m ep_cuda.examples.{example}", description=description)
    parser.add_argument(
        "--provider",
        choices=("cuda", "emulator", "cpu"),
        help="use this one or fail (default: cuda if a GPU is usable, else emulator)",
    )
    return parser


def count(argument: str) -> int:
    if not argument.isdecimal() or not int(argument):
        raise argparse.ArgumentTypeError(f"{argument!r} is not a whole number from 1")
    return int(argument)


def port(argument: str) -> int:
    if not argument.isdecimal() or not 1024 <= int(argument) <= 65535:
        raise argparse.ArgumentTypeError(f"{argument!r} is not a port from 1024 to 65535")
    return int(argument)


def valid_text(argument: str) -> str:
    """Bytes that the locale cannot decode arrive as surrogates, which a tokeniser refuses."""
    return argument.encode(errors="replace").decode()


def report_failure(error: ImportError | ep_cuda.Error, extra: str = "examples") -> int:
    """Returns the exit status."""
    advice = f'. Install ep-cuda with its "{extra}" extra.' if isinstance(error, ImportError) else ""
    print(f"{error}{advice}", file=sys.stderr)
    return 1
