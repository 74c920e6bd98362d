"""Group `llm`: greedy generation with Llama's larger shapes, by the wall clock."""

import functools
import operator
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

import ep_cuda
from bench.harness import kernel_times
from bench.harness.rig import Rig, SessionOn
from bench.harness.rows import UNTUNED, Contender, Record, Role, Row, Timing, not_installed
from bench.models.llama import LLAMAS, TINY_LLAMAS, Llama, Weights, save, step_feeds
from bench.models.llama_oracle import Oracle
from bench.peers import onnxruntime_peer
from bench.peers.llama_peer import Generate, OnnxruntimeLlama, TorchLlama
from ep_cuda.core.dtypes import Array
from ep_cuda.executor.program.run import Watcher

# In standard deviations of the logits. The likeliest of 128,256 tokens stands out by about 4.4.
_FLOAT16_TOLERANCE, _BFLOAT16_TOLERANCE = 0.1, 0.6
_COPIED_BYTES, _FILLER_BYTES = 1 << 30, 1 << 20


@dataclass(frozen=True)
class Setting:
    """With one token generated, that is timed with its prompt. With more, each of the others is."""

    batch: int
    prompted: int
    generated: int

    def rate(self, llama: Llama, ms: float) -> str:
        if self.generated == 1:
            return f"{1000 * self.prompted / ms:,.0f} tokens/s of the prompt"
        return f"{1000 * self.batch / ms:,.0f} tokens/s, {self.nbytes(llama) / ms / 1e6:,.0f} GB/s"

    def nbytes(self, llama: Llama) -> float:
        return llama.bytes_for_a_token(self.batch, self.prompted + self.generated / 2)


class Engine(Protocol):
    def prepare(self, batch: int, prompted: int, generated: int) -> Generate: ...


class Ours:
    def __init__(self, rig: Rig, weights: Weights) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.session = SessionOn(rig.device, save(weights, Path(folder)))

    def prepare(self, batch: int, prompted: int, generated: int) -> Generate:
        def generate(prompts: Array, count: int) -> Array:
            steps = ep_cuda.generate(self.session, prompts, max_new_tokens=count, temperature=0)
            return np.array(list(steps), np.int64).T

        return generate


class Generating:
    def __init__(self, llama: Llama, make: Callable[[Rig, Weights], Engine], rig: Rig) -> None:
        self._rig, self._llama, weights = rig, llama, Weights(llama)
        self._engine, self._oracle = make(rig, weights), Oracle(rig, weights)
        is_bfloat16 = llama.is_quantised and isinstance(self._engine, TorchLlama)
        self._tolerance = _BFLOAT16_TOLERANCE if is_bfloat16 else _FLOAT16_TOLERANCE
        self._measured: list[Setting] = []

    def measure(self, setting: Setting) -> Timing:
        """The tokens that are checked are those of the last timed generation."""
        shape, repeats = (setting.batch, setting.prompted), 1 if self._rig.rehearsal else 5
        prompts = np.random.default_rng(0).integers(self._llama.config.vocabulary, size=shape)
        generate = self._engine.prepare(*shape, setting.generated)
        counts, medians = sorted({1, setting.generated}), []
        for count in counts:  # this compiles and plans, which needs no turn
            generate(prompts, count)
        with self._rig.turn():
            for count in counts:
                times = []
                for _ in range(repeats if self._rig.rehearsal else 2 + repeats):
                    start = time.perf_counter()
                    tokens = generate(prompts, count)
                    times.append(1000 * (time.perf_counter() - start))
                medians.append(statistics.median(times[-repeats:]))
        self._oracle.require_greedy(prompts, tokens, self._tolerance)
        self._measured.append(setting)
        # Steps are queued ahead, so the arrival of the first token does not mark the start of the second.
        ms = (medians[1] - medians[0]) / (setting.generated - 1) if setting.generated > 1 else medians[0]
        return Timing(ms, setting.rate(self._llama, ms))

    def launches(self) -> list[Record]:
        """For each measured row in turn: those of a plain run on the whole prompt, or on the next token."""
        assert isinstance(self._engine, Ours)
        session, setting = self._engine.session, self._measured.pop(0)
        past, count = (0, setting.prompted) if setting.generated == 1 else (setting.prompted, 1)
        feeds, caches = step_feeds(self._llama.config, np.zeros((setting.batch, count), np.int64), past)

        def run(watcher: Watcher | None) -> None:
            donated = {name: session.to_device(cache) for name, cache in caches.items()}
            session.run_watched(feeds | donated, watcher, donated.keys(), ("logits",))

        return kernel_times.alone(self._rig, session, run)


class _MemoryLimit:
    """The time in which a copy on this card moves as many bytes as a token must read."""

    def __init__(self, llama: Llama, rig: Rig) -> None:
        nbytes = _FILLER_BYTES if rig.rehearsal else _COPIED_BYTES
        source, target = rig.device.allocate(nbytes), rig.device.allocate(nbytes)
        # Zeros can move faster than real data.
        filler = np.resize(np.random.default_rng(0).integers(256, size=_FILLER_BYTES, dtype=np.uint8), nbytes)
        rig.stream.upload(source.address, filler)
        ms = rig.device_ms(lambda: rig.stream.copy(target.address, source.address, nbytes))
        self._llama, self._bytes_in_a_ms = llama, 2 * nbytes / ms

    def measure(self, setting: Setting) -> Timing:
        ms = setting.nbytes(self._llama) / self._bytes_in_a_ms
        return Timing(ms, setting.rate(self._llama, ms))


def rows(rehearsal: bool) -> Iterator[Row]:
    long, short, generated = (40, 5, 5) if rehearsal else (2048, 128, 128)
    settings = Setting(1, short, generated), Setting(16, short, generated), Setting(1, long, 1)

    def peer(llama: Llama, name: str, *, compiled: bool) -> Contender:
        prepare = functools.partial(Generating, llama, functools.partial(TorchLlama, compiled=compiled))
        return Contender(name, Role.PEER, prepare, not_installed("torch"), is_slow=compiled)

    def onnxruntimes(llama: Llama) -> Iterator[Contender]:
        for name, captured in onnxruntime_peer.NAMES.items():
            make = functools.partial(OnnxruntimeLlama, captured=captured)
            absence = onnxruntime_peer.absence(rehearsal=rehearsal)
            yield Contender(name, Role.PEER, functools.partial(Generating, llama, make), absence)

    for llama in TINY_LLAMAS if rehearsal else LLAMAS:
        ours = Contender(UNTUNED, Role.OURS, functools.partial(Generating, llama, Ours))
        uncompiled = peer(llama, "torch-graph", compiled=False), *onnxruntimes(llama)
        limit = Contender("memory-limit", Role.CONTEXT, functools.partial(_MemoryLimit, llama))
        for setting in settings:
            is_prompt = setting.generated == 1
            # Each row's compiler gets a process of its own.
            contenders = [
                ours,
                *uncompiled,
                peer(llama, "torch-compile", compiled=True),
                *[limit] * (not is_prompt),
            ]
            name = f"{llama.config.name} {f'first token after {long}' if is_prompt else 'token'}"
            keys: dict[str, str | int] = {"batch": setting.batch, "timed": "prompt" if is_prompt else "token"}
            measure = operator.methodcaller("measure", setting)
            yield Row("llm", name, llama.precision, contenders, measure, keys)
