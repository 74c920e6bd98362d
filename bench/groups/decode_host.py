"""The decoder's part of the group `host`: what a generation costs outside the GPU."""

import statistics
import time
from collections.abc import Iterator

import ep_cuda
from bench.harness.figures import Figure, print_table, seconds_for
from bench.harness.rig import SessionOn
from bench.models.decoders import SMOLLM2, TINY, Config, decoder, decoder_weights, empty_caches, token_feeds
from ep_cuda.device.recording import RecordingDevice

_PROMPT = range(16)
_TOKENS = 1000
_WARM_UP_TOKENS = 2


def figures(config: Config) -> Iterator[Figure]:
    device = RecordingDevice()
    session = SessionOn(device, decoder(config, decoder_weights(config), "float16"))
    caches = {name: session.to_device(empty) for name, empty in empty_caches(config, "float16").items()}
    times, compiled, launches, past = [], [], [], 0
    for tokens in [_PROMPT, *[[0]] * _TOKENS]:
        feeds = token_feeds(tokens, past) | caches
        start = time.perf_counter()
        _, *longer, _ = session.run(None, feeds, donate=caches.keys())
        times.append(time.perf_counter() - start)
        caches, past = dict(zip(caches, longer, strict=True)), past + len(tokens)
        compiled.append(len(device.functions))
        if past % 100 == 0:
            report = session.explain(token_feeds([0], past) | caches, donate=caches.keys())
            launches.append(len(report.to_dict()["launches"]))

    yield Figure("Launches for a token", max(launches), "", 160)
    yield Figure(f"Programs for a prompt and {_TOKENS:,} tokens", session.programs, "", 12)
    yield Figure(
        f"Compiles after the first {_WARM_UP_TOKENS} tokens", compiled[-1] - compiled[_WARM_UP_TOKENS], "", 0
    )
    yield Figure(
        f"Python in a token's run, with {len(caches)} donated caches",
        1e3 * statistics.median(times),
        "ms",
        0.3,
    )
    yield Figure(
        "The mean, with building the programs and enlarging the caches",
        1e3 * statistics.mean(times[1:]),
        "ms",
    )


def generating(config: Config) -> Iterator[Figure]:
    """From the first token on. A session's first generation also builds its programs."""
    session = SessionOn(RecordingDevice(), decoder(config, decoder_weights(config), "float16"))

    def mean_ms() -> float:
        steps = ep_cuda.generate(session, list(_PROMPT), max_new_tokens=1 + _TOKENS, temperature=0)
        next(steps)
        return 1e3 * seconds_for(steps.tokens) / _TOKENS

    yield Figure("Python's mean for a token of `generate`, in a session's first call", mean_ms(), "ms", 0.1)
    yield Figure("The same in its second call", mean_ms(), "ms", 0.1)


def report(*, rehearsal: bool) -> None:
    config = TINY if rehearsal else SMOLLM2
    subject = f"{config.name} in float16, built from its config with random weights"
    print_table(subject, figures(config), generating(config))
