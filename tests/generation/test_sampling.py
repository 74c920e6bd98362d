"""The choice of a token, on a decoder whose logits never change."""

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.compiler import compile_kernel
from ep_cuda.device.kernel import HOPPER, uses_pdl
from ep_cuda.device.recording import RecordingDevice
from tests.generation.toys import SAMPLING_TEMPLATES, opened, steady
from tests.harness import ARCHITECTURES, session_on
from tests.kernels.test_compile_gate import local_memory_bytes

VOCABULARY = 4099  # three blocks, and rows that are not aligned


def logits_of(size, spread=1.0, dtype="float32"):
    return (np.random.default_rng(size).standard_normal(size) * spread).astype(dtype)


def drawn(provider, logits, rows, steps, prompt=(0,), **options):
    session = opened(provider, steady(logits))
    return np.array(ep_cuda.generate(session, [prompt] * rows, max_new_tokens=steps, **options).tokens())


def probabilities(logits, temperature=1, top_k=0, top_p=1):
    """As transformers has them, by a full sort."""
    order = np.argsort(-logits.astype(float), kind="stable")[: top_k or None]
    odds = np.exp((logits[order].astype(float) - logits.max()) / temperature)
    odds *= odds.cumsum() - odds < top_p * odds.sum()
    found = np.zeros(len(logits))
    found[order] = odds / odds.sum()
    return found


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.full)])
@pytest.mark.parametrize("places", [[0], [2047, 2048], [4098], [3000, 77, 4098]])
def test_greedy_takes_the_first_of_the_largest(any_provider, places, dtype):
    logits = logits_of(VOCABULARY, dtype=dtype)
    logits[places], logits[5] = 9, -np.inf
    assert (drawn(any_provider, logits, 3, 2) == min(places)).all()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"temperature": 2, "top_k": 5},
        {"top_p": 0.8},
        {"temperature": 1.5, "top_k": 9, "top_p": 0.7},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(any_provider, monkeypatch, options):
    monkeypatch.setenv("EP_CUDA_EMULATOR_CHECK", "1" if any_provider != "emulator" else "0")
    logits = logits_of(21, 1.5)
    tokens = drawn(any_provider, logits, 30, 40, seed=1, **options)
    expected = tokens.size * probabilities(logits, **options)
    counts = np.bincount(tokens.ravel(), minlength=len(logits))
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all(), (counts, expected)
    # Neither rows nor steps share their random numbers.
    chance = (probabilities(logits, **options) ** 2).sum()
    for first, second in (tokens[1:], tokens[:-1]), (tokens[:, 1:], tokens[:, :-1]):
        assert abs((first == second).mean() - chance) < 0.06


@pytest.mark.parametrize("size", [VOCABULARY, pytest.param(262_147, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("options", "kept"), [({"top_k": 3}, 3), ({"top_p": 0.35}, 3), ({"top_k": 4, "top_p": 0.45}, 2)], ids=str
)
def test_the_cut_falls_between_neighbouring_logits(any_provider, size, options, kept):
    """Seven tokens stand out, in one thread and in others, and differ by the last digit of float32."""
    logits, places = logits_of(size), [size - 1, 9, 8, 2500, 10, 0, 2048]
    logits[places] = 30 - np.arange(7) * np.spacing(np.float32(30))
    assert set(probabilities(logits, **options).nonzero()[0]) == set(places[:kept])
    assert set(drawn(any_provider, logits, 2, 12, seed=0, **options).ravel()) == set(places[:kept])


@pytest.mark.parametrize("options", [{"top_k": 40}, {"top_k": 700}, {"top_p": 0.3}], ids=str)
def test_a_long_list_of_candidates(any_provider, options):
    logits = logits_of(VOCABULARY, 0.05)
    count = np.count_nonzero(probabilities(logits, **options))
    ranks = np.argsort(np.argsort(-logits))[drawn(any_provider, logits, 3, 12, seed=0, **options)]
    assert 0.85 * count < ranks.max() < count


def test_top_p_counts_the_tokens_that_are_too_unlikely_to_be_listed(any_provider):
    logits = np.full(VOCABULARY, -9.3, np.float32)  # 0.37 of the first one's odds in all
    logits[:2] = 0, -0.01
    assert set(drawn(any_provider, logits, 2, 8, seed=0, top_p=0.46).ravel()) == {0, 1}


def test_ties_with_the_last_token_kept_are_kept(any_provider):
    logits = np.float32([1, 0, 0, -1e-3, 0, -np.inf])
    assert set(drawn(any_provider, logits, 4, 12, seed=0, top_k=2).ravel()) == {0, 1, 2, 4}


@pytest.mark.parametrize("options", [{}, {"top_k": 2, "temperature": 1e-4}], ids=["greedy", "top_k"])
@pytest.mark.parametrize("shift", [0, -9])
def test_the_penalty_counts_the_prompt_and_each_new_token_once(any_provider, shift, options):
    logits = logits_of(VOCABULARY) + np.float32(shift)
    text = [int(logits.argmax())] * 2
    for _ in range(9):
        scores = logits.copy()
        scores[text] = np.where(logits[text] > 0, logits[text] / 1.1, logits[text] * 1.1)
        text.append(int(scores.argmax()))
    assert 2 < len(set(text[2:])) < 9
    tokens = drawn(any_provider, logits, 2, 9, text[:2], repetition_penalty=1.1, seed=0, **options)
    assert tokens.tolist() == [text[2:]] * 2


@pytest.mark.parametrize("options", [{"temperature": 1}, {"top_p": 0.9}], ids=str)
def test_a_seed_fixes_the_draws_of_a_row_whatever_follows_it(any_provider, options):
    session = opened(any_provider, steady(logits_of(99)))

    def first_row(prompts, seed):
        return ep_cuda.generate(session, prompts, max_new_tokens=8, seed=seed, **options).tokens()[0]

    assert first_row([[1]], 2**64 - 1) == first_row([[1], [2, 3]], 2**64 - 1) != first_row([[1]], 0)
    assert first_row([[1]], None) != first_row([[1]], None)


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"top_p": 0.5}], ids=str)
def test_infinity_wins_and_nan_is_an_error(any_provider, options):
    logits = logits_of(VOCABULARY)
    logits[4000] = np.inf
    assert (drawn(any_provider, logits, 2, 2, **options) == 4000).all()
    logits[3000] = -np.nan
    with pytest.raises(ep_cuda.Error, match="logits of prompt 0 hold NaN"):
        drawn(any_provider, logits, 2, 2, **options)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernels_pass_the_compile_gate(architecture):
    device = RecordingDevice(architecture)
    device.compiles_ahead = False
    session = session_on(device, steady(logits_of(99, dtype="float16")))
    for options in {}, {"top_k": 5}:
        ep_cuda.generate(session, [1], max_new_tokens=1, **options).tokens()
    kernels = [kernel for kernel in device.functions if kernel.expression.startswith(SAMPLING_TEMPLATES)]
    assert {kernel.expression.partition("<")[0] for kernel in kernels} == set(SAMPLING_TEMPLATES)
    for kernel in kernels:
        compiled = compile_kernel(kernel, architecture, cubin=True)
        assert uses_pdl(compiled) == (architecture >= HOPPER)
        assert local_memory_bytes(compiled) == 0, compiled.log
