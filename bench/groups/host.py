"""Group `host`: what MiniLM and BERT-base cost outside the GPU, as Markdown tables. It runs anywhere."""

import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import ep_cuda
from bench.harness.checks import CheckError, oracle, require_close
from bench.harness.figures import Figure, print_table, seconds_for
from bench.harness.record import ROOT
from bench.harness.rig import SessionOn, one_node
from bench.models.bert import BERT_BASE, MINILM, TINY, Config, encoder, encoder_feeds
from ep_cuda.cli.common.cards import has_gpu
from ep_cuda.core.dtypes import Array
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.examples.embed import REPOSITORY, download

_TOKENS = 128
_BATCH = 8
_SWEPT_BATCHES = (1, 2, 3, 8, 32, 64)
_SWEPT_LENGTHS = (1, 2, 7, 16, 33, 64, 100, 128, 257, 384, 512)


class _Start(NamedTuple):
    """Seconds since a process was started."""

    imported: float
    ready: float
    ran: float
    busy: float  # of the processor, until it was ready

    @property
    def load(self) -> float:
        return self.ready - self.imported


class _Subject:
    def __init__(self, config: Config, scratch: Path, rehearsal: bool) -> None:
        self._config, self._repeats = (TINY, 1) if rehearsal else (config, 5)
        self._feeds, self._scratch = encoder_feeds(self._config, 1, _TOKENS), scratch
        self.description = f"{self._config.name}, built from its config with random weights"
        if self._config is MINILM:
            try:
                self._path, self.description = download("onnx/model.onnx"), REPOSITORY
                return
            except (ImportError, ep_cuda.Error):
                self.description += f", because {REPOSITORY} could not be downloaded"
        self._path = str(scratch / f"{config.name}.onnx")
        onnx.save(encoder(self._config), self._path)

    def on_emulator(self) -> Iterator[Figure]:
        unchecked, checked = self._time_on_emulator(self._path, self._feeds)
        yield Figure(f"A run at 1 x {_TOKENS} tokens on the emulator", unchecked, "s", 3)
        yield Figure("The same run with the emulator's checks", checked / unchecked, "times", 6)
        # Checks cost most where a kernel does little besides moving memory.
        feeds = {"x": np.linspace(-1, 1, 2**24, dtype=np.float32)}
        unchecked, checked = self._time_on_emulator(one_node("Relu", feeds, {}), feeds)
        yield Figure("Relu of 64 MiB in place, checked against unchecked", checked / unchecked, "times", 6)

    def _time_on_emulator(self, model: onnx.ModelProto | str, feeds: Mapping[str, Array]) -> Iterator[float]:
        """Median seconds for the launches, without checks and then with."""
        for check in (False, True):
            session = SessionOn(EmulatorDevice(check=check), model)
            require_close(session.run(None, feeds)[0], oracle(model)(feeds), 1e-4)
            yield statistics.median(session.time_on_device(feeds, self._repeats)) / 1000

    def on_recording_device(self, most_launches: int, most_megabytes: float) -> Iterator[Figure]:
        device = RecordingDevice()
        session = SessionOn(device, self._path, "tf32")
        loaded = len(device.functions)
        run = functools.partial(session.run, None, self._feeds)
        run()
        run()  # captures
        device.calls.clear()
        times = [seconds_for(run) for _ in range(1000 * self._repeats)]
        if device.calls != {"replay": len(times), "synchronize": len(times)}:
            raise CheckError(f"{len(times)} runs should be one replay each, but made {dict(device.calls)}")
        yield Figure("Python in a replayed run", 1e6 * statistics.median(times), "µs", 50)

        unseen = [encoder_feeds(self._config, 1, _TOKENS - 1 - step) for step in range(8 * self._repeats)]
        times = [seconds_for(functools.partial(session.run, None, feeds)) for feeds in unseen]
        yield Figure("Python in the first run of a new shape", 1e3 * statistics.median(times), "ms", 10)

        report = session.explain(encoder_feeds(self._config, _BATCH, _TOKENS)).to_dict()
        yield Figure(f"Launches at {_BATCH} x {_TOKENS} tokens", len(report["launches"]), "", most_launches)
        yield Figure("The arena for them", report["arena_bytes"] / 1e6, "MB", most_megabytes)

        lengths = [length for length in _SWEPT_LENGTHS if length <= self._config.positions]
        shapes = list(itertools.product(_SWEPT_BATCHES, lengths))
        for batch, length in shapes:
            session.run(None, encoder_feeds(self._config, batch, length))
        yield Figure("Kernels compiled at load", loaded, "")
        yield Figure(f"Further compiles for {len(shapes)} new shapes", len(device.functions) - loaded, "", 0)

    def started_warm(self, most_times: float) -> Iterator[Figure]:
        """Medians of fresh processes, which take turns. The first of each fills the caches."""
        engine, place = ("cuda", "the GPU") if has_gpu() else ("recording", "the recording device")
        turns = [(self._start(engine), self._start("onnxruntime")) for _ in range(2 * self._repeats)]
        ours, theirs = (_Start(*np.median(starts[1:], axis=0)) for starts in zip(*turns, strict=True))
        yield Figure(f"From a fresh process to a session on {place}, with a warm cache", ours.ready, "s")
        yield Figure("Of that, starting Python and importing ep_cuda", ours.imported, "s")
        yield Figure("The same for onnxruntime on the CPU", theirs.ready, "s")
        yield Figure("Start-up against onnxruntime", ours.ready / theirs.ready, "times", most_times)
        yield Figure("From a fresh process to the end of the first run", ours.ran, "s")
        yield Figure("The same for onnxruntime", theirs.ran, "s")

    def loaded_on_emulator(self) -> Iterator[Figure]:
        loads = [self._start("emulator").load for _ in range(1 + self._repeats)]
        yield Figure("Loading with a warm cache, on the emulator", statistics.median(loads[1:]), "s", 1.5)

    def started_cold(self) -> Iterator[Figure]:
        empty = str(self._scratch / "cache")
        cold = self._start("cubins", EP_CUDA_CACHE_DIR=empty)
        yield Figure("Loading with a cold cache on two cores, with cubins for sm_90", cold.load, "s", 8)
        yield Figure("From a fresh process to that session", cold.ready, "s")
        yield Figure("The processor's time for that", cold.busy, "s")
        again = self._start("cubins", EP_CUDA_CACHE_DIR=empty)
        yield Figure("From a fresh process again, as after `cache fill`: trials are due", again.ready, "s")

    def _start(self, engine: str, **variables: str) -> _Start:
        """With bytecode, as pip leaves a package."""
        environment = os.environ | {"PYTHONPYCACHEPREFIX": str(self._scratch / "bytecode"), **variables}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        tokens = min(_TOKENS, self._config.positions)
        command = [sys.executable, "-m", "bench.groups.load_time", self._path, str(tokens), engine]
        start = time.monotonic()
        done = subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE)
        imported, ready, ran, busy = map(float, done.stdout.split())
        return _Start(imported - start, ready - start, ran - start, busy)


def report(*, rehearsal: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        small = _Subject(MINILM, Path(scratch), rehearsal)
        print_table(
            small.description,
            small.on_emulator(),
            small.on_recording_device(50, 10),
            small.loaded_on_emulator(),
            small.started_warm(3),
        )
        large = _Subject(BERT_BASE, Path(scratch), rehearsal)
        print_table(
            large.description,
            large.on_recording_device(95, 20),
            large.started_warm(1.5),
            large.started_cold(),
        )
