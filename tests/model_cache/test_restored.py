"""A session from the cache behaves as one that was analysed. `pytest --restored` tries that on every test."""

import dataclasses
import json
import lzma
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ep_cuda
from bench.models.decoders import TINY, decoder, decoder_weights
from ep_cuda.executor.analysis import analysis
from ep_cuda.executor.analysis.stored_arrays import StoredArrays, array_at
from ep_cuda.graph.passes import pipeline
from tests.harness import assert_same
from tests.model_cache.models import FEEDS, X, assert_right, entries, opened, saved, weights
from tests.models import build
from tests.networks.generation import onnxruntimes, ours
from tests.vision import exports as vision

TESTS = Path(__file__).parent.parent


def restored(path, analysed, **options):
    opened(path, **options)
    analysed.clear()
    session = opened(path, **options)
    assert not analysed
    return session


def test_reports_intermediates_and_pickles(folder, analysed):
    fresh = opened(path := saved(folder))
    session = restored(path, analysed)
    assert session.explain(FEEDS).to_dict() == fresh.explain(FEEDS).to_dict()
    assert_same(session.run(["p", "y"], FEEDS), fresh.run(["p", "y"], FEEDS))
    assert_right(pickle.loads(pickle.dumps(session)))


def test_the_warning_of_a_fallback(folder, analysed):
    text = {"x": np.array(["a"], object)}
    path = saved(folder, build("y = StringConcat(x, c)", text, "y", {"c": np.array(["é"], object)}))
    for _ in range(2):
        with pytest.warns(ep_cuda.FallbackWarning, match="StringConcat") as warned:
            assert opened(path).run(None, text)[0].tolist() == ["aé"]
        assert warned[0].filename.endswith("models.py")
        with pytest.raises(ep_cuda.Error, match="cannot run on the device"):
            opened(path, cpu_fallback=False)
    assert len(analysed) == 1


def spoil_an_entry(task):
    task.op = dataclasses.replace(task.op)


def spoil_a_task(task):
    task.note = "no field"


def spoil_an_attribute(task):
    task.node = dataclasses.replace(task.node, attributes={**task.node.attributes, "rule": lambda: 1})


@pytest.mark.parametrize("spoil", [spoil_an_entry, spoil_a_task, spoil_an_attribute])
def test_what_a_pass_leaves_that_is_not_data_keeps_the_model_out(folder, monkeypatch, spoil):
    monkeypatch.setattr(pipeline, "_ALWAYS", (*pipeline._ALWAYS, lambda editor: spoil(next(iter(editor)))))
    assert_right(session := opened(saved(folder)))
    assert "its analysis holds" in session._executor.model_cache.why_not and not entries(folder)


def test_a_new_attribute_of_an_analysis_comes_back_exactly(folder, analysed, monkeypatch):
    shared = [np.float16(-0.0)]
    odd = {(1, True): [1, True, 1.0, -0.0, float("nan"), 2**70, b"\xff", "\ud800"], None: (shared, shared)}
    make = analysis.Analysis.__init__
    monkeypatch.setattr(
        analysis.Analysis, "__init__", lambda a, *rest: make(a, *rest) or setattr(a, "odd", odd)
    )
    found = restored(saved(folder), analysed)._executor.programs.subgraph(None, {}).analysis.odd
    assert found is not odd and repr(found) == repr(odd) and found[None][0] is found[None][1]


@st.composite
def views(draw, base):
    steps = draw(st.tuples(*[st.sampled_from([slice(None), slice(1, 2), slice(None, None, -2)])] * 3))
    view = base[steps].transpose(draw(st.permutations(range(3))))
    shape = [draw(st.sampled_from([1, 0, 3])) if size == 1 else size for size in view.shape]
    return np.broadcast_to(view, shape)


CONSTANT, MADE = np.arange(60, dtype=np.int16).reshape(3, 4, 5), -np.arange(60.0).reshape(5, 3, 4)


@settings(deadline=None, max_examples=60)
@given(st.lists(views(CONSTANT) | views(MADE), min_size=1, max_size=6), st.integers(0, 3))
def test_any_view_comes_back(arrays, uploaded):
    stored = StoredArrays([CONSTANT], arrays[:uploaded])
    places = list(map(stored.place, arrays))
    data = np.frombuffer(b"".join(stored.pieces()), np.uint8)
    assert data.size == stored.nbytes
    for array, (base, offset, strides) in zip(arrays, places, strict=True):
        found = array_at(data if base is None else base, array.dtype, array.shape, offset, strides)
        np.testing.assert_array_equal(found, array, strict=True)


@pytest.mark.full
def test_an_overflow_is_widened(folder, analysed):
    constants = {"w": weights() * 250, "v": weights(seed=2).T / 4000}
    path = saved(folder, build("p = MatMul(x, w)  y = MatMul(p, v)", FEEDS, "y", constants))
    session = restored(path, analysed, precision="fp16")
    feeds = {"x": X * 200}
    expected = feeds["x"] @ constants["w"] @ constants["v"]
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=0.01 * np.abs(expected).max())
    assert session.explain(FEEDS).to_dict()["widened"]


@pytest.mark.full
@pytest.mark.usefixtures("no_dry_runs")
def test_generate(folder, analysed):
    path, prompts = saved(folder, decoder(TINY, decoder_weights(TINY), "float32")), [[5, 9, 2], [7]]
    assert ours(restored(path, analysed, precision="fp32"), prompts, 6) == onnxruntimes(path, prompts, 6)


@pytest.mark.full
@pytest.mark.parametrize(("precision", "start"), [("tf32", 0), ("tf32", 1), ("fp16", 0), ("fp16", 1)])
@pytest.mark.parametrize("family", ["loops", "modelopt", "vision"])
def test_another_process_plans_the_same_for_real_exports(tmp_path, family, precision, start):
    paths = []
    for packed in sorted((TESTS / family / "stored").glob("*.onnx.xz"))[start::2]:
        paths.append(tmp_path / packed.stem)
        paths[-1].write_bytes(
            vision._with_weights(packed) if family == "vision" else lzma.decompress(packed.read_bytes())
        )
    command = [sys.executable, "-m", "tests.model_cache.plans", precision, *paths]
    first, second = (
        json.loads(
            subprocess.check_output(command, cwd=TESTS.parent, env=os.environ | {"PYTHONHASHSEED": seed})
        )
        for seed in "12"
    )
    assert paths and [found.pop("source") for found in first] == ["analysed"] * len(paths)
    assert [found.pop("source") for found in second] == ["restored"] * len(paths)
    assert first == second
