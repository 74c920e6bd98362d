"""Runs tests in a process for each core, since compiling takes most of their time. Needs no pytest-xdist.

A test that hangs, crashes or leaves a sticky CUDA error fails by name, and a fresh process goes on.
usage: python -m ci.gpu.runner [OPTION ...] -- PYTEST_ARGUMENT ...
"""

import argparse
import contextlib
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from ci.gpu.worker import MARK

UNFINISHED = 3  # the status when nothing failed, but time ran out
_MOST_PROCESSES = 16  # each holds a CUDA context
_STARTING_SECONDS, _TICK_SECONDS = 120, 0.1
_LINES_SHOWN = 60
_MOST_MBARRIERS = 128  # in a block
# By default all sanitizers try the same ten ports. These lie below those that Linux hands out.
_FIRST_PORT, _PORTS = 21000, 10
_SANITIZER = "========="
_NO_FINDING = re.compile(r"=+ *(COMPUTE-SANITIZER|\w+ SUMMARY:.*|Target application returned an error)?$")


class Tally:
    def __init__(self) -> None:
        self.collected = 0
        self.outcomes: dict[str, str] = {}
        self.failures: dict[str, str] = {}  # why, in a line

    def fail(self, test: str, why: str, details: str = "") -> None:
        self.failures.setdefault(test, why)
        print(f"FAILED {test}: {why}\n{details}\n", flush=True)

    def conclude(self) -> int:
        good = [outcome for test, outcome in self.outcomes.items() if test not in self.failures]
        left = self.collected - len(self.outcomes)
        print("== Results")
        for test, why in self.failures.items():
            print(f"FAILED {test}: {why}")
        counts = good.count("passed"), good.count("skipped"), len(self.failures), left
        print("{} passed, {} skipped, {} failed, {} not run".format(*counts))
        return 1 if self.failures or "passed" not in good else UNFINISHED if left else 0


class Process:
    """One pytest, and its log. The plugin's events lie there among all that it and a sanitizer print."""

    def __init__(self, slot: int, folder: str, options: argparse.Namespace, tally: Tally) -> None:
        self.slot, self._options, self._tally = slot, options, tally
        self.test, self._is_in_test, self._is_done = "", False, False
        self._heard, self._lines, self._unread = time.monotonic(), list[str](), b""
        descriptor, path = tempfile.mkstemp(".log", dir=folder)
        self._log = open(descriptor, "rb")  # noqa: SIM115
        command = [
            *(_sanitizer(options.sanitizer, slot, options.jobs) if options.sanitizer else ()),
            *(
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "--tb=short",
                "-p",
                "ci.gpu.worker",
                "-p",
                "no:cacheprovider",
            ),
            f"--worker-log={path}",
            f"--worker-start={slot / options.jobs}",
            f"--basetemp={path}.tmp",
            f"--override-ini=faulthandler_timeout={0.9 * options.test_seconds}",  # prints where it hangs
            *options.arguments,
        ]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        with open(path, "ab") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, process_group=0
            )

    @property
    def needs_successor(self) -> bool:
        return bool(self.test) and not self._is_done

    def has_ended(self) -> bool:
        """Reads what it has written, and kills it if it hangs."""
        status = self._process.poll()
        self._read()
        limit = self._options.test_seconds if self._is_in_test else _STARTING_SECONDS
        if status is None and time.monotonic() - self._heard < limit:
            return False
        self.stop()
        why = f"it hung for {limit:g} s" if status is None else f"its process ended with status {status}"
        details = "\n".join(self._lines[-_LINES_SHOWN:])
        if self._is_in_test:
            self._tally.outcomes[self.test] = "failed"
            self._tally.fail(self.test, why, details)
        elif not self.test and not self._is_done:
            self._tally.fail("the start of pytest", why, details)
        elif status and not self._tally.failures:
            self._tally.fail("the end of pytest", why, details)
        return True

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
            self._process.wait(5)
        self._read()
        self._report_findings()
        self._log.close()

    def _read(self) -> None:
        *lines, self._unread = (self._unread + self._log.read()).split(b"\n")
        for line in (line.decode(errors="replace") for line in lines):
            if line.startswith(MARK):
                self._heed(*json.loads(line.removeprefix(MARK)))
            elif line:
                self._lines.append(line)

    def _heed(self, event: str, text: str) -> None:
        self._heard, self._is_in_test = time.monotonic(), event == "started"
        if event == "started":
            self._report_findings()
            self.test, self._lines = text, []
        elif event == "collected":
            self._tally.collected = int(text)
        elif event == "done":
            self._is_done = True
        else:
            self._tally.outcomes[self.test] = event
            if event == "failed":
                self._tally.fail(self.test, *text.split("\n", 1))

    def _report_findings(self) -> None:
        """pytest's own rules are lines of equals signs too, but longer ones."""
        said = [
            line[found.start() :]
            for line in self._lines
            if (found := re.search(f"(?<!=){_SANITIZER} ", line))
        ]
        if self._options.sanitizer and not all(map(_NO_FINDING.match, said)):
            why = f"{self._options.sanitizer} reports a fault"
            self._tally.fail(self.test or "the start of pytest", why, "\n".join(said[:_LINES_SHOWN]))


def _sanitizer(tool: str, slot: int, jobs: int) -> Iterator[str]:
    yield from ("compute-sanitizer", "--tool", tool, "--error-exitcode", "1")
    yield from ("--port", str(_FIRST_PORT + slot * _PORTS), "--max-connections", str(_PORTS))
    # The tests' children are compilers, and it would give up on a Python that is slow to start.
    yield from ("--target-processes", "application-only", "--launch-timeout", str(_STARTING_SECONDS))
    # The package turns a refused API call into an exception, which is the tests' to judge.
    yield from ("--report-api-errors", "no", "--show-backtrace", "device")
    # Its own estimate is too low for a kernel with a ring in each warp.
    yield from ("--num-cuda-barriers", str(_MOST_MBARRIERS))
    yield from ("--racecheck-num-workers", str(max(len(os.sched_getaffinity(0)) // jobs, 1)))


def run(options: argparse.Namespace) -> int:
    tally, deadline, running = Tally(), time.monotonic() + options.seconds, list[Process]()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.suppress(KeyboardInterrupt),
    ):
        try:
            running += (Process(slot, folder, options, tally) for slot in range(options.jobs))
            while running and time.monotonic() < deadline:
                time.sleep(_TICK_SECONDS)
                for process in filter(Process.has_ended, list(running)):
                    running.remove(process)
                    if process.needs_successor:
                        running.append(Process(process.slot, folder, options, tally))
        finally:
            for process in running:
                process.stop()
                if process.test and process.test not in tally.outcomes:
                    print(f"Time ran out in {process.test}")
    return tally.conclude()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.gpu.runner")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), _MOST_PROCESSES))
    parser.add_argument("--seconds", type=float, default=math.inf, help="for all the tests")
    parser.add_argument("--test-seconds", type=float, default=120, help="after which a test is taken to hang")
    parser.add_argument("--sanitizer", metavar="TOOL", help="run under this tool of compute-sanitizer")
    parser.add_argument("arguments", nargs="*", metavar="PYTEST_ARGUMENT")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return run(parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
