"""The command line: which groups run, what is printed, and the exit status."""

import argparse
import contextlib
import math
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import ep_cuda
from bench.groups import (
    attention,
    bandwidth,
    code,
    decode,
    decode_host,
    endurance,
    gemm,
    host,
    inference,
    int8,
    llm,
    llm_traffic,
    scale,
    threads,
    traffic,
    vision,
)
from bench.harness import schedule, summary, targets
from bench.harness.record import Results, ResultsFile, results_path
from bench.harness.rows import Row
from bench.harness.workers import Ended, Job, Limits, Link, run_jobs
from ep_cuda.session import open_device

UNFINISHED = 3  # the status when nothing of ours failed, but time ran out
_GPU_GROUPS = {
    "model": inference,
    "decode": decode,
    "llm": llm,
    "vision": vision,
    "run": inference,
    "threads": threads,
    "int8": int8,
    "gemm": gemm,
    "attention": attention,
    "bandwidth": bandwidth,
}
_HOST_GROUPS: dict[str, Sequence[Callable[..., None]]] = {
    "host": (host.report, decode_host.report),
    "scale": (scale.report,),
    "endurance": (endurance.report,),
    "traffic": (traffic.report, llm_traffic.report),
    "code": (code.report,),
}
_REHEARSAL_NOTICE = (
    "Rehearsal at tiny sizes, on the emulator and with the peers on the CPU.\n"
    "Results are checked, but the times and verdicts are not GPU figures, and nothing is saved."
)
_MOST_PROCESSES, _GPU_BYTES_FOR_A_PROCESS = 16, 4 << 30
_TURN_SECONDS = 45


def every_row(*, rehearsal: bool) -> list[Row]:
    rows = [row for module in dict.fromkeys(_GPU_GROUPS.values()) for row in module.rows(rehearsal)]
    return sorted(rows, key=lambda row: (not row.is_headline, list(_GPU_GROUPS).index(row.group)))


def _describe_gpu() -> tuple[str, int]:
    """Its name and its bytes, which a child finds out: this process must be able to fork."""

    def describe(link: Link) -> None:
        try:
            device = open_device("cuda", 0)
            link.send((device.name, device.memory_bytes) if device else None)
        except ep_cuda.Error as error:
            link.send(Ended(str(error)))

    with contextlib.closing(run_jobs([Job(describe)], Limits(1, _TURN_SECONDS * 2))) as messages:
        _, answer = next(messages)
    if isinstance(answer, Ended):
        raise ep_cuda.Error(answer.trouble)
    assert isinstance(answer, tuple)
    return answer


def _run_on_device(groups: Sequence[str], options: argparse.Namespace) -> tuple[list[str], bool]:
    """What failed, and whether something is left for another run."""
    deadline, known = time.monotonic() + options.seconds, every_row(rehearsal=options.rehearse)
    offered = [row for row in known if row.group in groups and row.is_headline >= options.headline]
    if not (rows := [row for row in offered if options.rows.search(row.title)]):
        print("The rows are:", *(row.title for row in offered), sep="\n", file=sys.stderr)
        return [f"no row matches {options.rows.pattern!r}"], False

    results, processes = Results(), min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    if not options.rehearse:
        gpu, nbytes = _describe_gpu()
        processes = max(min(processes, nbytes // _GPU_BYTES_FOR_A_PROCESS), 1)
        if not options.kernels:
            results = ResultsFile(results_path(options.out, gpu), gpu, _GPU_GROUPS)
            print(f"{gpu}; saving to {results.path}, with {len(results.records)} earlier rows", flush=True)
    turn_seconds = math.inf if options.rehearse else _TURN_SECONDS
    limits = Limits(options.jobs or processes, options.contender_seconds, turn_seconds, deadline)
    entries = schedule.entries_for(rows, results, missing=options.missing, kernels=options.kernels)
    entries = [entry for entry in entries if options.contenders.search(entry.contender.name)]
    with contextlib.suppress(KeyboardInterrupt):
        schedule.measure(entries, results, limits, rehearsal=options.rehearse, kernels=options.kernels)

    print(
        *summary.lines(rows, results),
        *(() if options.kernels else targets.verdicts(known, results)),
        sep="\n",
    )
    is_unfinished = summary.is_unfinished(rows, results)
    if is_unfinished and isinstance(results, ResultsFile):
        print(
            f"To go on, run again with --missing. On another machine, put {results.path.name} "
            "in bench/results first."
        )
    return summary.failures(rows, results), is_unfinished


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Check results, then time them.")
    known, add = [*_GPU_GROUPS, *_HOST_GROUPS], parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(known)} (default: those for a GPU)")
    add("--out", type=Path, help="the results file, or a directory for <card>.json (default: bench/results)")
    add("--rehearse", action="store_true", help="tiny sizes on the emulator; saves nothing")
    add("--headline", action="store_true", help="only the headline rows")
    add("--rows", type=_pattern, default="", metavar="REGEX", help="only these, as 'BERT-base, batch 1 fp16'")
    add("--contenders", type=_pattern, default="", metavar="REGEX", help="only these, as 'untuned|cuBLAS'")
    add("--missing", action="store_true", help="only the times that the file lacks")
    add("--kernels", action="store_true", help="print each launch's time; runs no peers and saves nothing")
    add("--seconds", type=_positive, default=math.inf, metavar="N", help="stop after so long, and sum up")
    add(
        "--contender-seconds",
        type=_positive,
        default=900,
        metavar="N",
        help="the limit for each (default: 900)",
    )
    add("--jobs", type=_positive, metavar="N", help="how many contenders are prepared at once")
    options = parser.parse_intermixed_args(arguments)
    if unknown := [group for group in options.groups if group not in known]:
        parser.error(f"there is no group {unknown[0]!r}; choose from {', '.join(known)}")
    options.groups = list(dict.fromkeys(options.groups or _GPU_GROUPS))
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    if options.rehearse:
        print(_REHEARSAL_NOTICE, flush=True)
    failed: list[str] = []
    is_unfinished = False
    if on_device := [group for group in options.groups if group in _GPU_GROUPS]:
        try:
            failed, is_unfinished = _run_on_device(on_device, options)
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
    return 1 if failed else UNFINISHED if is_unfinished else 0
