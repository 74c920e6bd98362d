"""The example server as a real process on loopback, and plain requests to it."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
JSON = {"Content-Type": "application/json"}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Example:
    """A command in a session of its own, which all its descendants share. It starts in an empty folder."""

    def __init__(self, folder, name, *options, start_up=""):
        """Each of its Python processes first runs the code `start_up`."""
        self.folder, site = folder / "current", folder / "site"
        self.temporary = Path(tempfile.mkdtemp())  # short enough for the name of a socket
        for made in (self.folder, site):
            made.mkdir(parents=True)
        (site / "sitecustomize.py").write_text(start_up)
        self._log = folder / "log"
        variables = {
            "PYTHONPATH": f"{site}:{ROOT}",
            "TMPDIR": str(self.temporary),
            "EP_CUDA_EMULATOR_CHECK": "0",
        }
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", f"ep_cuda.examples.{name}", *map(str, options)],
                cwd=self.folder,
                env=os.environ | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        shutil.rmtree(self.temporary)

    @property
    def log(self):
        return self._log.read_text()

    def processes(self):
        """The command line of each living one, by its id."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getsid(int(entry.name)) == self.process.pid and _status(entry.name)[0] != "Z":
                    found[int(entry.name)] = (entry / "cmdline").read_text()
        return found

    def cpu_seconds(self):
        ticks = sum(int(field) for pid in self.processes() for field in _status(pid)[11:13])
        return ticks / os.sysconf("SC_CLK_TCK")

    def wait_for(self, words):
        wait_until(lambda: words in self.log or self.process.poll() is not None, 900)
        assert words in self.log, self.log

    def end(self, seconds=60):
        """Its exit status, once none of its processes is left."""
        status = self.process.wait(seconds)
        wait_until(lambda: not self.processes())
        return status


def _status(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


class Server(Example):
    def __init__(self, folder, *options, port=None, start_up=""):
        self.port = port or free_port()
        super().__init__(folder, "server", "--port", self.port, *options, start_up=start_up)

    def ready(self):
        self.wait_for("Ready at")
        return self

    @property
    def worker(self):
        return next((pid for pid, command in self.processes().items() if "spawn_main" in command), None)

    @contextlib.contextmanager
    def paused(self):
        """Requests gather meanwhile, and then form one batch."""
        worker = self.worker
        os.kill(worker, signal.SIGSTOP)
        try:
            wait_until(lambda: _status(worker)[0] == "T")
            yield
            for _ in range(
                10
            ):  # the server takes its connections in turn, so the earlier ones are read by now
                self.stats()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGCONT)

    def send(self, body, headers=JSON, method="POST", path="/embed"):
        """Does not wait for the answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        with contextlib.suppress(ConnectionError):  # it may refuse a long body before the end
            connection.request(method, path, body, headers)
        return connection

    def ask(self, text):
        return self.send(json.dumps({"text": text}))

    def stats(self):
        return answer(self.send(None, method="GET", path="/stats"))[1]


def answer(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, json.loads(response.read())
