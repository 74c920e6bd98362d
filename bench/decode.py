"""Group `decode`: the wall-clock time for each token of a greedy generation, at batch 1 in float16."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bench import decode_peers
from bench.checks import CheckError, require_close
from bench.decode_peers import Generator
from bench.decoders import SMOLLM2, TINY, Config, decoder, decoder_weights, empty_caches, token_feeds
from bench.inference import UNTUNED
from bench.record import Row, Timing
from bench.rig import Rig, SessionOn
from ep_cuda.core.dtypes import Array

_TOLERANCE = 2e-2


class _Ours(Generator):
    """The plain export, with its caches donated."""

    def __init__(self, session: SessionOn, config: Config) -> None:
        self._session, self._config = session, config
        self.restart()

    def restart(self) -> None:
        empty = empty_caches(self._config, "float16")
        self._caches = {name: self._session.to_device(array) for name, array in empty.items()}
        self._length = 0

    def step(self, token: int) -> int:
        feeds = token_feeds([token], self._length) | self._caches
        self._logits, *longer, likeliest = self._session.run(
            None, feeds, donate=self._caches.keys(), on_device=("logits",)
        )
        self._caches, self._length = dict(zip(self._caches, longer, strict=True)), self._length + 1
        return int(likeliest.item())

    def logits(self) -> Array:
        return np.asarray(self._logits)

    def tune(self) -> None:
        self._session.tune(token_feeds([0], self._length) | self._caches)


@dataclass(frozen=True)
class Text:
    """A prompt, what the oracle makes of it, and the oracle's logits after each token of both."""

    prompt: Sequence[int]
    sequel: Sequence[int]
    logits: Sequence[Array]

    def check(self, generator: Generator) -> None:
        """It is fed the oracle's tokens: in float16, a near tie may rightly fall the other way."""
        generator.restart()
        for token, expected in zip([*self.prompt, *self.sequel], self.logits, strict=True):
            chosen, logits = generator.step(token), generator.logits().astype(np.float32)
            require_close(logits, expected, _TOLERANCE)
            if logits.flat[chosen] != logits.max():
                raise CheckError(f"token {chosen} was chosen, but is not the likeliest")

    def milliseconds(self, generator: Generator) -> float:
        """For each token after the prompt."""
        generator.restart()
        *_, token = map(generator.step, self.prompt)
        start = time.perf_counter()
        for _ in self.sequel:
            token = generator.step(token)
        return 1000 * (time.perf_counter() - start) / len(self.sequel)


def oracles_text(config: Config, weights: Mapping[str, Array], prompted: int, generated: int) -> Text:
    """As onnxruntime computes it in float32 on the CPU."""
    import onnxruntime

    source = decoder(config, weights, "float32").SerializeToString()
    oracle = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    tokens = np.random.default_rng(0).integers(config.vocabulary, size=prompted).tolist()
    caches, every_logits = empty_caches(config, "float32"), []
    for past in range(prompted + generated):
        logits, *longer, likeliest = oracle.run(None, token_feeds([tokens[past]], past) | caches)
        caches = dict(zip(caches, longer, strict=True))
        every_logits.append(logits)
        if len(tokens) == past + 1:
            tokens.append(likeliest.item())
    return Text(tokens[:prompted], tokens[prompted:-1], every_logits)


def _measure(rig: Rig, config: Config) -> Timing:
    prompted, generated, repeats = (3, 4, 1) if rig.rehearsal else (128, 256, 5)
    weights = decoder_weights(config)
    text = oracles_text(config, weights, prompted, generated)

    def check_and_time(generator: Generator) -> float:
        text.check(generator)
        text.milliseconds(generator)  # by now every program has been compiled and captured
        return statistics.median(text.milliseconds(generator) for _ in range(repeats))

    ours = _Ours(SessionOn(rig.device, decoder(config, weights, "float16")), config)
    untuned = check_and_time(ours)
    ours.tune()
    tuned = check_and_time(ours)

    peers: dict[str, Callable[[], Generator]] = {
        name + "-graph" * captured: functools.partial(peer, rig, config, weights, len(text.logits), captured)
        for name, peer in decode_peers.PEERS.items()
        for captured in (False, True)
    }
    times, absent = rig.try_peers(peers, check_and_time)
    return Timing(tuned, times, f"{1000 / tuned:,.0f} tokens/s", absent, {UNTUNED: untuned})


def rows(rig: Rig) -> Iterator[Row]:
    config = TINY if rig.rehearsal else SMOLLM2
    yield Row("decode", config.name, "fp16", functools.partial(_measure, rig, config), {"batch": 1})
