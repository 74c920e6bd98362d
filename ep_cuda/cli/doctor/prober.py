"""Runs probes in a child process, since a broken driver or binary package may crash or never return."""

import contextlib
import json
import queue
import signal
import subprocess
import sys
import threading
from typing import Any

ANSWER = "ep-cuda probe: "  # marks our lines among whatever libraries print
PATIENCE_SECONDS = 120.0
_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from ep_cuda.cli.doctor.probes import serve; serve()"


class ProbeError(Exception):
    """The probe raised, crashed or hung."""


class Prober:
    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def ask(self, probe: str, *arguments: Any) -> Any:
        """What that function of probes.py returns."""
        child = self._child or self._start()
        assert child.stdin
        with contextlib.suppress(BrokenPipeError):  # its last words say why
            child.stdin.write(json.dumps([probe, arguments]).encode() + b"\n")
        last_words = ""
        try:
            while (line := self._lines.get(timeout=PATIENCE_SECONDS)) is not None:
                if line.startswith(ANSWER):
                    answer = json.loads(line.removeprefix(ANSWER))
                    if "error" in answer:
                        raise ProbeError(answer["error"])
                    return answer["result"]
                last_words = line.strip() or last_words
        except queue.Empty:
            self.close()
            raise ProbeError(f"no answer within {PATIENCE_SECONDS:.0f} seconds") from None
        status = child.wait()
        self.close()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise ProbeError(f"the process died ({cause}). {last_words}".strip())

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            assert child.stdin
            child.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):  # inside a hung driver it cannot die
                child.wait(5)

    def _start(self) -> "subprocess.Popen[bytes]":
        command, pipe = [sys.executable, "-c", _SERVE, *sys.path], subprocess.PIPE
        self._child = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
        self._lines: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=_relay, args=(self._child.stdout, self._lines), daemon=True).start()
        return self._child


def _relay(pipe: Any, lines: "queue.Queue[str | None]") -> None:
    with pipe:
        for line in pipe:
            lines.put(line.decode(errors="replace"))
    lines.put(None)
