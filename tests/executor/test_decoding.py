"""A tiny grouped-query decoder, generating with its cache on the device."""

import itertools

import numpy as np
import pytest

import ep_cuda
from bench.models.decoders import TINY, decoder, decoder_weights, token_feeds
from ep_cuda.device.emulator import EmulatorDevice
from tests.harness import session_on
from tests.networks import generation


def tiny(dtype="float32"):
    return decoder(TINY, decoder_weights(TINY), dtype).SerializeToString()


def prompts_of(*lengths):
    return [np.random.default_rng(length).integers(TINY.vocabulary, size=length) for length in lengths]


@pytest.mark.parametrize("lengths", [(2,), (251, 3)], ids=["short", "padded, past 256 rows"])
def test_the_same_tokens_as_onnxruntime(provider, lengths):
    session = ep_cuda.InferenceSession(tiny(), provider, precision="fp32", cpu_fallback=False)
    expected = generation.onnxruntimes(tiny(), prompts_of(*lengths), 10)
    assert all(len(set(tokens)) > 4 for tokens in expected)  # a model that is stuck would prove little
    assert generation.ours(session, prompts_of(*lengths), 10) == expected


def test_a_thousand_tokens_take_few_programs_and_no_compile():
    launches, programs, compiles = generation.costs_of_a_thousand_tokens(tiny())
    assert 0 < launches <= 5 * TINY.layers + 10
    assert (programs, compiles) == (2, 0)  # for the prompt, and for the steps, whose room is reserved


def test_a_token_writes_only_its_own_rows_of_the_cache():
    device = EmulatorDevice(profile=True)
    session, written = session_on(device, tiny(), precision="fp32"), []
    for length in (4, 300):
        caches = {
            name: np.ones((1, TINY.cache_heads, length, TINY.width), np.float32) for name in TINY.caches()
        }
        feeds = token_feeds([7], length) | {name: session.to_device(x) for name, x in caches.items()}
        launches = session.explain(feeds, donate=list(caches)).to_dict()["launches"]
        device.profiles.clear()
        session.run(None, feeds, donate=list(caches))
        appends = [not set(TINY.caches("present")).isdisjoint(launch["nodes"]) for launch in launches]
        assert len(appends) == len(device.profiles)
        written.append(sum(profile.bytes_written for profile in itertools.compress(device.profiles, appends)))
    rows = len(caches) * TINY.cache_heads * TINY.width * 4
    attended = TINY.layers * TINY.hidden * 4  # the launch that appends also attends
    assert rows <= written[0] == written[1] <= rows + attended
