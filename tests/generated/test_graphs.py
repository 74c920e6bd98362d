"""Generated graphs give the same results however they are run, from plans that the verifier accepts."""

import itertools
from dataclasses import replace

import onnx
import pytest
from hypothesis import HealthCheck, given, settings

from tests.generated.__main__ import main
from tests.generated.agreement import check_case, check_plan
from tests.generated.cases import (
    CHANNELS_LAST,
    COUNTS,
    DECODERS,
    EVERYTHING,
    PLAIN,
    QDQ,
    SIZES,
    STRAIGHT,
    WINDOWED,
    case_of,
    cases,
)


def seeded(examples):
    """A compile can take seconds, and the same graphs are drawn each time."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@seeded(20)
@given(case=cases(PLAIN))
def test_results_agree(provider, case):
    check_case(case, provider)


@pytest.mark.parametrize("examples", [4, pytest.param(12, marks=pytest.mark.full)])
def test_results_agree_with_caches_under_control_flow(provider, examples):
    @seeded(examples)
    @given(case=cases(DECODERS))
    def agrees(case):
        check_case(case, provider)

    agrees()


@pytest.mark.full
@seeded(300)
@given(case=cases(EVERYTHING))
def test_results_agree_with_all_families(provider, case):
    check_case(case, provider)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(20))
def test_results_agree_with_quantisation(provider, seed):
    check_case(case_of(seed, QDQ), provider)


@pytest.mark.full
@seeded(60)
@given(case=cases(CHANNELS_LAST))
def test_results_agree_along_channels_last_chains(provider, case):
    check_case(case, provider)


@seeded(10)
@given(case=cases(CHANNELS_LAST))
def test_plans_of_channels_last_chains_are_sound(case):
    check_plan(case)


@seeded(10)
@given(case=cases(QDQ))
def test_plans_with_quantisation_are_sound(case):
    check_plan(case)


@pytest.mark.full
@pytest.mark.usefixtures("no_dry_runs")
def test_results_agree_around_windows(provider):
    met = set().union(*(check_case(case_of(seed, WINDOWED), provider) for seed in range(30)))
    assert {"moves in a row kernel", "setup launches"} <= met


@seeded(10)
@given(case=cases(WINDOWED))
def test_plans_around_windows_are_sound(case):
    check_plan(case)


def test_results_agree_behind_unnamed_sizes(provider):
    """Until a guard has failed in the middle of a program, and one program has a subgraph."""
    missing = {"a late symbol", "unfused tasks after a late guard", "a subgraph"}
    for seed in range(50):
        if not (missing := missing - check_case(case_of(seed, SIZES), provider)):
            break
    assert not missing


@pytest.mark.full
@seeded(150)
@given(case=cases(SIZES))
def test_results_agree_behind_many_unnamed_sizes(provider, case):
    check_case(case, provider)


@pytest.mark.full
@pytest.mark.parametrize("first", [0, 30])
def test_results_agree_behind_counts(provider, first):
    met = set().union(*(check_case(case_of(seed, COUNTS), provider) for seed in range(first, first + 30)))
    assert "one program for two counts" in met


@seeded(60)
@given(case=cases(STRAIGHT))
def test_plans_are_sound(case):
    check_plan(case)


def test_each_feature_is_met(provider):
    """So that the generator cannot lose one unnoticed. The first seeds need few kernels."""
    missing = {
        "an output in place",
        "a refusal to work in place",
        "several segments",
        "launches side by side",
        "a subgraph",
        "values that a loop collects",
        "a sequence",
        "an empty feed",
        "changing shapes",
        "several dtypes",
        "an input that is an output",
        "a donated buffer overwritten",
        "an output left on the device",
    }
    firsts = (case_of(seed, PLAIN) for seed in (40, 9, 5, 1, 38))
    others = (case_of(seed, replace(PLAIN, on_device=100)) for seed in range(200))
    for case in itertools.chain(firsts, others):
        if not (missing := missing - check_case(case, provider)):
            break
    assert not missing


def test_the_graphs_are_valid():
    for seed in range(50):
        onnx.checker.check_model(case_of(seed).model, full_check=True)
        onnx.checker.check_model(case_of(seed, QDQ).model, full_check=True)


def test_the_long_run_resumes_and_reports_failures(tmp_path, monkeypatch, capsys):
    checked, broken = [], {4}

    def check(seed, provider):
        checked.append(seed)
        assert seed not in broken
        return {"a feature"}

    monkeypatch.setattr("tests.generated.__main__.case_of", lambda seed, vocabulary: seed)
    monkeypatch.setattr("tests.generated.__main__.check_case", check)
    options = ["--seed", "3", "--log", str(tmp_path / "log")]
    assert main([*options, "--graphs", "3"]) == 1
    assert "1 failed: [4]" in capsys.readouterr().out
    broken.clear()
    assert main([*options, "--graphs", "4"]) == 0
    assert checked == [3, 4, 5, 4, 6]
    assert "4 with a feature" in capsys.readouterr().out
