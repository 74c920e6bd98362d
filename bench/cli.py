"""The command line: which groups run, what is printed, and the exit status."""

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import ep_cuda
from bench import bandwidth, decode, decode_host, endurance, gemm, host, inference, scale, targets, traffic
from bench.record import Results, ResultsFile, Row, Timing, results_path
from bench.rig import Rig

_GPU_GROUPS: dict[str, Callable[[Rig], Iterable[Row]]] = {
    "bandwidth": bandwidth.rows,
    "gemm": gemm.rows,
    "model": inference.rows,
    "decode": decode.rows,
}
_HOST_GROUPS: dict[str, Sequence[Callable[..., None]]] = {
    "host": (host.report, decode_host.report),
    "scale": (scale.report,),
    "endurance": (endurance.report,),
    "traffic": (traffic.report,),
}
_REHEARSAL_NOTICE = (
    "Rehearsal at tiny sizes, on the emulator and with the peers on the CPU.\n"
    "Results are checked, but the times and verdicts are not GPU figures, and nothing is saved."
)


def _print_row(row: Row, timing: Timing) -> None:
    peers = "".join(f"; {name} {ms:.3f} ms" for name, ms in (timing.peers_ms | timing.context_ms).items())
    print(f"{row.label}{timing.ours_ms:9.3f} ms  {timing.rate}{peers}", flush=True)
    for name, reason in timing.absent_peers.items():
        print(f"    {name} {reason}", flush=True)


def measure_rows(rows: Iterable[Row], results: Results) -> list[str]:
    """Measure, print and record each row. Returns the labels of those that failed."""
    failed = []
    for row in rows:
        try:
            timing = row.measure()
        except Exception as error:  # time on a GPU is scarce, so the other rows still get their turn
            print(f"{row.label}FAILED: {type(error).__name__}: {error}", flush=True)
            failed.append(row.title)
            continue
        _print_row(row, timing)
        results.add(row, timing)
    return failed


def _open_results(rig: Rig, options: argparse.Namespace) -> Results:
    if options.rehearse or options.kernels:
        return Results()
    results = ResultsFile(results_path(options.out, rig.device.name), rig.device.name)
    print(f"{rig.device.name}; saving to {results.path}, with {len(results.rows)} earlier rows", flush=True)
    if results.header["commit"] == "unknown":
        print("The commit is unknown, so no later run can add to this one. Set EP_CUDA_COMMIT.")
    return results


def _run_on_device(groups: Sequence[str], options: argparse.Namespace) -> list[str]:
    rig = Rig(rehearsal=options.rehearse, by_kernel=options.kernels)
    titles = [row.title for group in groups for row in _GPU_GROUPS[group](rig)]
    if not any(map(options.rows.search, titles)):
        print("The rows are:", *titles, sep="\n", file=sys.stderr)
        return [f"no row matches {options.rows.pattern!r}"]
    results = _open_results(rig, options)
    rows = (
        row
        for group in groups
        for row in _GPU_GROUPS[group](rig)
        if options.rows.search(row.title) and not (options.missing and results.position(row) is not None)
    )
    failed = measure_rows(rows, results)
    for verdict in targets.verdicts(results.rows):
        print(verdict)
    return failed


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Check results, then time them.")
    known = [*_GPU_GROUPS, *_HOST_GROUPS]
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(known)} (default: those for a GPU)"
    )
    parser.add_argument(
        "--out", type=Path, help="the results file, or a directory for <card>.json (default: bench/results)"
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes on the emulator; saves nothing")
    parser.add_argument(
        "--rows", type=_pattern, default="", metavar="REGEX", help="only these, as 'BERT-base, batch 1 fp16'"
    )
    parser.add_argument("--missing", action="store_true", help="only the rows that the file lacks")
    parser.add_argument(
        "--kernels", action="store_true", help="print each launch's time; runs no peers and saves nothing"
    )
    options = parser.parse_intermixed_args(arguments)
    if unknown := [group for group in options.groups if group not in known]:
        parser.error(f"there is no group {unknown[0]!r}; choose from {', '.join(known)}")
    options.groups = list(dict.fromkeys(options.groups or _GPU_GROUPS))
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    if options.rehearse:
        print(_REHEARSAL_NOTICE)
    failed = []
    if on_device := [group for group in options.groups if group in _GPU_GROUPS]:
        try:
            failed += _run_on_device(on_device, options)
        except ep_cuda.Error as error:
            print(
                f"{error}\nOnly {', '.join(_HOST_GROUPS)} and --rehearse work without a GPU.", file=sys.stderr
            )
            return 1
    for group in options.groups:
        try:
            for report in _HOST_GROUPS.get(group, ()):
                report(rehearsal=options.rehearse)
        except Exception as error:
            print(f"{group} FAILED: {type(error).__name__}: {error}")
            failed.append(group)
    if failed:
        print(f"\n{len(failed)} failed: {'; '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0
