"""The group `llm`: its models, its oracle and its figures."""

import contextlib
import dataclasses

import numpy as np
import pytest

from bench import cli
from bench.groups import llm, llm_traffic
from bench.harness import summary, targets
from bench.harness.checks import CheckError, cpu_session, require_close
from bench.harness.record import Results
from bench.harness.rig import Rig
from bench.harness.rows import UNTUNED, Timing
from bench.models.llama import LLAMAS, TINY_LLAMAS, Weights, save, step_feeds
from bench.models.llama_oracle import Oracle

PROMPTS = np.random.default_rng(0).integers(320, size=(2, 6))
each_precision = pytest.mark.parametrize("llama", TINY_LLAMAS, ids=lambda llama: llama.precision)


@pytest.fixture
def rig(tmp_path):
    return Rig(lambda quiet=True: contextlib.nullcontext(), tmp_path, rehearsal=True)


@pytest.mark.parametrize(
    ("llama", "tables", "published"), [(LLAMAS[0], 0, 1_235_814_400), (LLAMAS[1], 1, 8_030_261_248)]
)
def test_the_decoders_have_the_published_sizes(llama, tables, published):
    """The smaller one's logits use its embeddings, and the larger has a table of each."""
    read = dataclasses.replace(llama, precision="fp16").bytes_for_a_token(1, 0) / 2
    assert read + tables * llama.config.vocabulary * llama.config.hidden == published


@each_precision
def test_the_oracle_agrees_with_onnxruntime_and_finds_a_forgotten_cache(rig, tmp_path, llama):
    weights = Weights(llama)
    oracle, session = Oracle(rig, weights), cpu_session(save(weights, tmp_path))

    def logits(tokens):
        feeds, caches = step_feeds(llama.config, tokens, 0)
        return session.run(["logits"], feeds | caches)[0][:, -1].astype(np.float32)

    def greedy(remembered):
        tokens = PROMPTS
        for _ in range(4):
            tokens = np.column_stack([tokens, logits(tokens[:, -remembered:]).argmax(-1)])
        return tokens[:, -4:]

    require_close(logits(PROMPTS), np.asarray(oracle.logits(PROMPTS, 1)), 0.01)
    oracle.require_greedy(PROMPTS, greedy(99), 0.1)
    with pytest.raises(CheckError, match="off by"):
        oracle.require_greedy(PROMPTS, greedy(1), 0.6)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_the_times_of_a_tokens_kernels(capsys):
    assert cli.main(["llm", "--rehearse", "--kernels", "--rows", "batch 1 fp16"]) == 0
    assert capsys.readouterr().out.count("launches timed") == 2


@pytest.mark.full
@each_precision
def test_a_token_reads_the_weights_once(llama):
    assert 1 <= llm_traffic.passes_over_weights(llama, 1) <= 1.1


@pytest.mark.parametrize(("limit", "words"), [(0.71, "meets 0.7"), (0.69, "MISSES 0.7")])
def test_the_share_of_the_memory_limit(limit, words):
    rows, results = list(llm.rows(rehearsal=False)), Results()
    for row in rows:
        for contender in row.contenders:
            ms = {UNTUNED: 1, targets.MEMORY_LIMIT: limit}.get(contender.name, 2)
            results.add(row, contender, Timing(ms))
    verdicts = "\n".join(targets.verdicts(cli.every_row(rehearsal=False), results))
    assert f"bandwidth: {limit} of the memory limit, {words} (2 of 2 rows" in verdicts
    assert "larger decoder's token: 2.00 times the fastest peer's speed, meets 1.5 (2 of 2 rows" in verdicts
    assert f"16,000 tokens/s, {limit:.0%} of the memory limit" in "\n".join(summary.lines(rows, results))
