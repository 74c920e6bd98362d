"""Group `host`: what MiniLM costs outside the GPU. It runs anywhere, and is printed as a Markdown table."""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import ep_cuda
from bench.checks import CheckError, oracle, require_close
from bench.models import MINILM, TINY, encoder, encoder_feeds
from bench.record import ROOT
from bench.rig import SessionOn, one_node
from ep_cuda.core.dtypes import Array
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.examples.embed import REPOSITORY, download

_TOKENS = 128


@dataclass(frozen=True)
class _Figure:
    name: str
    value: float
    unit: str
    most: float | None = None

    def __str__(self) -> str:
        target = ""
        if self.most is not None:
            target = f"{self.most:g} {self.unit}, {'met' if self.value <= self.most else 'MISSED'}"
        return f"| {self.name} | {self.value:.2f} {self.unit} | {target} |"


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class _Subject:
    def __init__(self, scratch: Path, rehearsal: bool) -> None:
        self._config, self._repeats = (TINY, 1) if rehearsal else (MINILM, 5)
        self._feeds = encoder_feeds(self._config, 1, _TOKENS)
        self.description = f"{self._config.name}, built from its config with random weights"
        if not rehearsal:
            try:
                self._path, self.description = download("onnx/model.onnx"), REPOSITORY
                return
            except (ImportError, ep_cuda.Error):
                self.description += f", because {REPOSITORY} could not be downloaded"
        self._path = str(scratch / "model.onnx")
        onnx.save(encoder(self._config), self._path)

    def on_emulator(self) -> Iterator[_Figure]:
        unchecked, checked = self._time_on_emulator(self._path, self._feeds)
        yield _Figure(f"A run at 1 x {_TOKENS} tokens on the emulator", unchecked, "s", 3)
        yield _Figure("The same run with the emulator's checks", checked / unchecked, "times", 6)
        # Checks cost most where a kernel does little besides moving memory.
        feeds = {"x": np.linspace(-1, 1, 2**24, dtype=np.float32)}
        unchecked, checked = self._time_on_emulator(one_node("Relu", feeds, {}), feeds)
        yield _Figure("Relu of 64 MiB in place, checked against unchecked", checked / unchecked, "times", 6)

    def _time_on_emulator(self, model: onnx.ModelProto | str, feeds: Mapping[str, Array]) -> Iterator[float]:
        """Median seconds for the launches, without checks and then with."""
        for check in (False, True):
            session = SessionOn(EmulatorDevice(check=check), model)
            require_close(session.run(None, feeds)[0], oracle(model)(feeds), 1e-4)
            yield statistics.median(session.time_on_device(feeds, self._repeats)) / 1000

    def on_recording_device(self) -> Iterator[_Figure]:
        device = RecordingDevice()
        session = SessionOn(device, self._path)
        run = functools.partial(session.run, None, self._feeds)
        run()
        run()  # captures
        device.calls.clear()
        times = [_seconds(run) for _ in range(1000 * self._repeats)]
        if device.calls != {"replay": len(times), "synchronize": len(times)}:
            raise CheckError(f"{len(times)} runs should be one replay each, but made {dict(device.calls)}")
        yield _Figure("Python in a replayed run", 1e6 * statistics.median(times), "µs", 50)

        unseen = [encoder_feeds(self._config, 1, _TOKENS - 1 - step) for step in range(4 * self._repeats)]
        times = [_seconds(functools.partial(session.run, None, feeds)) for feeds in unseen]
        yield _Figure("Python in the first run of a new shape", 1e3 * statistics.median(times), "ms")

        report = session.explain(encoder_feeds(self._config, 8, _TOKENS)).to_dict()
        yield _Figure(f"Arena at 8 x {_TOKENS} tokens", report["arena_bytes"] / 1e6, "MB", 16.6)

    def in_fresh_processes(self) -> Iterator[_Figure]:
        """The other two measurements have warmed the disk cache for both devices."""
        imports = []
        for device, place in (("recording", "the recording device"), ("emulator", "the emulator")):
            command = [sys.executable, "-m", "bench.load_time", self._path, device]
            pairs = [
                subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout.split()
                for _ in range(self._repeats)
            ]
            imports += [float(seconds) for seconds, _ in pairs]
            load = statistics.median(float(seconds) for _, seconds in pairs)
            yield _Figure(f"Loading with a warm cache, on {place}", load, "s", 1.5)
        yield _Figure("Importing ep_cuda and CuPy, before that", statistics.median(imports), "s")


def report(*, rehearsal: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subject = _Subject(Path(scratch), rehearsal)
        print(f"\nHost figures for {subject.description}:\n")
        print("| figure | measured | at most |\n| --- | --- | --- |")
        for measure in (subject.on_emulator, subject.on_recording_device, subject.in_fresh_processes):
            for figure in measure():
                print(figure, flush=True)
