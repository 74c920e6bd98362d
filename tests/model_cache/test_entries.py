"""Entries are disposable, bounded and private, and hold only data."""

import errno
import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device import cache, compiler, mapped_entries
from ep_cuda.device.mapped_entries import read_mapped_entry, store_mapped_entry
from ep_cuda.executor import model_cache
from tests.cli.commands import document, invoke
from tests.mocks.mock_cupy import MockCuda
from tests.model_cache.models import FEEDS, X, assert_right, entries, layer, opened, saved, weights
from tests.models import build


@pytest.fixture(autouse=True, params=["mapped"])
def small_blocks(request, monkeypatch):
    monkeypatch.setattr(mapped_entries, "_BLOCK_BYTES", 5000)
    monkeypatch.setattr(mapped_entries, "_FEWEST_MAPPED_BYTES", 1 if request.param == "mapped" else 2**40)


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 0x40]) + data[position + 1 :]


def replace_file(path, data):
    path.unlink()
    path.write_bytes(data)
    path.chmod(0o600)


def test_the_weights_are_stored_as_they_are_uploaded(folder):
    opened(saved(folder))
    assert weights().T.tobytes() in entries(folder)[0].read_bytes()


@pytest.mark.parametrize("small_blocks", ["mapped", "read"], indirect=True)
def test_damage_anywhere_is_noticed(folder):
    opened(saved(folder))
    whole = (entry := entries(folder)[0]).read_bytes()
    assert read_mapped_entry(entry.name)
    for position in (*range(0, len(whole), 499), *range(len(whole) - 48, len(whole))):
        for damaged in (flipped(whole, position), whole[:position], whole[:position] + whole):
            replace_file(entry, damaged)
            assert read_mapped_entry(entry.name) is None or damaged == whole


@pytest.mark.parametrize("damage", [lambda data: flipped(data, 103), lambda data: data[:-1], lambda _: b""])
def test_a_damaged_entry_is_replaced(folder, analysed, damage):
    opened(path := saved(folder))
    for entry in entries(folder):
        replace_file(entry, damage(entry.read_bytes().ljust(104)))
    assert_right(opened(path))
    assert_right(opened(path))
    assert len(analysed) == 2


@pytest.mark.parametrize(
    ("tag", "module", "name"),
    [
        ("op", "os", "getpid"),
        ("op", "ep_cuda.registry.base.table", "entries"),
        ("class", "subprocess", "Popen"),
        ("class", "ep_cuda.core.mapped", "MappedFile"),
        ("constant", "ep_cuda.core.mapped", "os"),
        ("function", "eval", None),
    ],
)
def test_a_table_names_only_what_is_listed(folder, analysed, tag, module, name):
    """Its last row is repeated after the added ones, so that it is otherwise sound."""
    opened(path := saved(folder))
    entry = read_mapped_entry(key := entries(folder)[0].name)
    rows = json.loads(entry.table)
    at = max(rows[-1][1:]) + 2  # the number of the next row
    numbers = {"op": [at, at + 1, at + 2, at + 3], "function": [at]}.get(tag, [at, at + 1])
    for added, analyses in (([], 1), ([[tag, *numbers]], 2)):
        table = json.dumps([*rows, module, name, ["tuple"], ["dict"], *added, rows[-1]]).encode()
        store_mapped_entry(key, [entry.data], entry.data.size, table)
        assert_right(opened(path))
        assert len(analysed) == analyses


def test_they_stay_private_when_the_rest_is_shared(folder):
    opened(saved(folder))
    cache.write_entry(kernel := cache.cache_key("nvrtc", ""), b"")
    with cache.open_folder() as found:
        cache.share(found)
    assert {stat.S_IMODE(path.stat().st_mode) for path in entries(folder)} == {0o600}
    assert stat.S_IMODE((folder / kernel).stat().st_mode) == 0o644


def test_one_that_others_can_write_is_ignored(folder, analysed):
    opened(path := saved(folder))
    entries(folder)[0].chmod(0o666)
    opened(path)
    assert len(analysed) == 2


def test_the_least_recently_used_go_and_leave_kernels_their_share(folder, analysed, monkeypatch):
    opened(saved(folder))
    limit = 3.5 * entries(folder)[0].stat().st_size
    monkeypatch.setenv("EP_CUDA_CACHE_MB", str(limit / 1e6))
    cache.write_entry(kernel := cache.cache_key("nvrtc", ""), bytes(round(limit / 10)))
    os.utime(folder / kernel, (0, 0))
    for seed in (2, 1, 3, 1, 4, 1):
        assert_right(opened(saved(folder, layer(seed))), seed)
        assert sum(path.stat().st_size for path in folder.iterdir()) <= limit
    assert len(analysed) == 4 and (folder / kernel).exists()


def test_a_model_beyond_the_limit_is_not_even_hashed(folder, monkeypatch):
    monkeypatch.setenv("EP_CUDA_CACHE_MB", "0.02")
    monkeypatch.setattr(model_cache.Source, "digest", None)
    assert_right(session := opened(saved(folder)))
    assert "too large" in session._executor.model_cache.why_not and not entries(folder)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_costs_nothing_but_time(folder, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    path = saved(folder)
    monkeypatch.setattr(cache.os, "replace", refuse)
    assert_right(opened(path))
    assert not list(folder.iterdir())


def test_sessions_that_fill_one_entry_at_once(folder, analysed):
    with ThreadPoolExecutor(4) as pool:
        sessions = list(pool.map(opened, [path := saved(folder)] * 4))
    analysed.clear()
    for session in (*sessions, opened(path)):
        assert_right(session)
    assert not analysed and len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("event", ["cleared", "touched", "read by another"])
def test_a_live_session_outlives_its_entry(folder, event):
    opened(path := saved(folder))
    session = opened(path)
    assert session._executor.model.source.mapped
    if event == "cleared":
        assert document("cache", "clear")["removed_entries"] == 2
    elif event == "touched":
        os.utime(entries(folder)[0], (0, 0))
    else:
        opened(path)
    assert_right(session)
    np.testing.assert_allclose(session.run(["p"], FEEDS)[0], X @ weights(), atol=1e-4)


@pytest.mark.parametrize("damage", [lambda data: flipped(data, 103), lambda data: data[:10]])
def test_damage_under_a_live_session_is_an_error_and_not_a_crash(folder, damage):
    opened(path := saved(folder))
    session, entry = opened(path), entries(folder)[0]
    entry.write_bytes(damage(entry.read_bytes()))
    os.utime(entry, (0, 0))
    with pytest.raises(ep_cuda.Error, match="Load it again"):
        assert_right(session)


@pytest.fixture
def filled(folder, monkeypatch):
    def fill(model, *options):
        arguments = (
            "cache",
            "fill",
            saved(folder, model),
            "--arch",
            "sm_80",
            "--multiprocessors",
            132,
            *options,
        )
        return document(*arguments)["analysis"], invoke(*arguments).stdout

    monkeypatch.setattr(compiler, "is_cached", lambda *_: True)
    return fill


def test_a_gpu_starts_on_what_fill_has_left(folder, filled, analysed, monkeypatch):
    assert filled(layer(), "--memory-limit", "1GB")[0] == {"stored": True, "reason": ""}
    assert document("cache")["kinds"]["models"]["entries"] == 2
    analysed.clear()
    cuda = MockCuda().install(monkeypatch)
    cuda.architecture = 80
    monkeypatch.setattr(compiler, "_run_nvrtc", None)
    assert_right(ep_cuda.InferenceSession(saved(folder), memory_limit=10**9, cpu_fallback=False))
    assert not analysed


def test_fill_says_what_it_cannot_prepare(folder, filled):
    result, said = filled(build("e = Softmax(w)  y = MatMul(x, e)", FEEDS, "y", {"w": weights()}))
    assert not result["stored"] and "the GPU itself" in " ".join(said.split())
    assert all(read_mapped_entry(path.name) is None for path in entries(folder))
