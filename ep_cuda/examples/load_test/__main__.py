"""Put load on the example server, over loopback, and report its throughput and latency.

python -m ep_cuda.examples.load_test [--provider NAME | --port N] [--clients N ...] [--seconds N] [--json]
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ep_cuda
from ep_cuda.examples import common
from ep_cuda.examples.server import processes

LOOPBACK = "127.0.0.1"
_STOPPING_SECONDS = 30
_COLUMNS = {
    "clients": ("clients", ","),
    "requests": ("requests", ","),
    "requests_per_second": ("requests/s", ",.1f"),
    "p50_ms": ("p50 ms", ",.1f"),
    "p99_ms": ("p99 ms", ",.1f"),
    "errors": ("errors", ","),
    "mean_batch": ("mean batch", ".1f"),
    "programs_built": ("programs built", ","),
}


@contextlib.contextmanager
def started_server(provider: str | None) -> Iterator[int]:
    """Gives its port once it is ready. What it prints goes to stderr."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen(
        [sys.executable, "-m", "ep_cuda.examples.server", f"--port={port}"]
        + ([f"--provider={provider}"] if provider else []),
        stdout=sys.stderr,
        env={name: value for name, value in os.environ.items() if name != "LIT_SERVER_API_KEY"},
        preexec_fn=lambda: processes.signal_at_parents_death(signal.SIGTERM),
    )
    try:
        while not _is_listening(port):
            if server.poll() is not None:
                raise ep_cuda.Error("The server did not start.")
            time.sleep(0.1)
        yield port
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(_STOPPING_SECONDS)
        server.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def print_report(report: Mapping[str, Any]) -> None:
    print(f"Device: {report['device']}")
    print(*(f"{title:>10}" for title, _ in _COLUMNS.values()), sep="  ")
    for row in report["rows"]:
        cells = (
            ("-" if row[key] is None else format(row[key], form)).rjust(max(len(title), 10))
            for key, (title, form) in _COLUMNS.items()
        )
        print(*cells, sep="  ")
    for row in report["rows"]:
        for kind, count in row["errors_by_kind"].items():
            print(f"With {row['clients']} clients, {count:,} times: {kind}")
    if not report["is_gpu"]:
        print("The model ran on the CPU, so these figures say nothing about a GPU.")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common.parser_for("load_test", "Measure the example server's throughput and latency.")
    add = parser.add_argument
    add("--port", type=common.port, metavar="N", help=f"of a server on {LOOPBACK} (default: start one)")
    add("--clients", type=common.count, nargs="+", default=[1, 8, 64], metavar="N", help="(default: 1 8 64)")
    add("--seconds", type=common.count, default=10, metavar="N", help="for each of those (default: 10)")
    add("--json", action="store_true", help="print one JSON document")
    options = parser.parse_args(arguments)
    if options.port and options.provider:
        parser.error("the server at --port has its provider already")
    try:
        from ep_cuda.examples.load_test import clients

        server = contextlib.nullcontext(options.port) if options.port else started_server(options.provider)
        with server as port:
            url, expected = f"http://{LOOPBACK}:{port}", clients.expected_embeddings()
            report = asyncio.run(clients.measure(url, expected, options.clients, options.seconds))
    except (ImportError, ep_cuda.Error) as error:
        return common.report_failure(error, "server")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return int(any(row["errors"] for row in report["rows"]))


if __name__ == "__main__":
    sys.exit(main())
