"""The larger decoders' part of the group `traffic`: how often a token reads the weights."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.harness.figures import Figure, print_table
from bench.harness.rig import SessionOn
from bench.models.llama import LLAMAS, TINY_LLAMAS, Llama, Weights, save, step_feeds
from ep_cuda.device.emulator import EmulatorDevice

_SECTOR_BYTES, _CACHED_TOKENS, _VOCABULARY = 32, 16, 8000


def passes_over_weights(llama: Llama, batch: int) -> float:
    """The distinct sectors that each launch of a step touches, over the bytes that the step must read.

    Those include the activations and all that is written, but not what one launch reads twice.
    """
    device = EmulatorDevice(profile=True)
    with tempfile.TemporaryDirectory() as folder:
        session = SessionOn(device, save(Weights(llama), Path(folder)))
    with session:
        feeds, caches = step_feeds(llama.config, np.zeros((batch, 1), np.int64), _CACHED_TOKENS)
        donated = {name: session.to_device(cache) for name, cache in caches.items()}
        device.profiles.clear()
        session.run(None, feeds | donated, donate=donated.keys())
    sectors = sum(launch.distinct_sectors for launch in device.profiles)
    return _SECTOR_BYTES * sectors / llama.bytes_for_a_token(batch, _CACHED_TOKENS)


def _figures(rehearsal: bool) -> Iterator[Figure]:
    for llama in TINY_LLAMAS if rehearsal else LLAMAS:
        vocabulary = min(llama.config.vocabulary, _VOCABULARY)
        short = replace(llama, config=replace(llama.config, layers=1, vocabulary=vocabulary))
        name = f"{llama.config.name} in {llama.precision}: reads of its weights for a token"
        yield Figure(name, passes_over_weights(short, 1), "", 1.05)


def report(*, rehearsal: bool) -> None:
    print_table(f"one layer and the logits of at most {_VOCABULARY:,} tokens", _figures(rehearsal))
