"""`ep-cuda cache`, and that a GPU then finds all that `fill` promised."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import ep_cuda
from ep_cuda.cli.inputs.ranges import expand_ranges
from ep_cuda.device import compiler
from ep_cuda.device.cache import cache_key, write_entry
from tests.cli.commands import document, invoke
from tests.device.test_kernel_cache import SERVICE, as_root
from tests.executor import test_kv_caches
from tests.mocks.mock_cupy import MockCuda
from tests.models import build, random

H100 = "--arch", "sm_90", "--multiprocessors", 132


@pytest.fixture
def folder(monkeypatch):
    """Where other users can reach it, unlike pytest's folders."""
    parent = Path(tempfile.mkdtemp())
    parent.chmod(0o755)
    monkeypatch.setenv("EP_CUDA_CACHE_DIR", str(parent / "cache"))
    monkeypatch.delenv("EP_CUDA_CACHE_MB", raising=False)
    yield parent / "cache"
    shutil.rmtree(parent)


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that NVRTC has been run for."""
    kernels, run_nvrtc = [], compiler._run_nvrtc
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda k, *rest: kernels.append(k) or run_nvrtc(k, *rest))
    return kernels


def save(folder, nodes):
    path = folder.parent / "model.onnx"
    onnx.save(build(nodes, {"x": random((2, 8))}, shapes={"x": ["batch", 8]}), path)
    return path


@contextlib.contextmanager
def acting_as(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def test_show_and_clear_leave_other_files_alone(folder):
    assert (document("cache")["entries"], document("cache", "clear")["removed_entries"]) == (0, 0)
    assert not folder.exists()
    for kind in ("nvrtc", "emulator", "emulator-runtime", "tuning"):
        write_entry(cache_key(kind, ""), bytes(968))
    (folder / "notes.txt").write_text("mine")
    shown = document("cache", "show")
    assert (shown["directory"], shown["bytes"], shown["limit_bytes"]) == (str(folder), 4000, 2 * 10**9)
    counts = {kind: sums["entries"] for kind, sums in shown["kinds"].items()}
    assert counts == {"kernels": 1, "emulator": 2, "tuning": 1, "models": 0, "unfinished": 0}
    assert "4 entries" in invoke("cache").stdout
    assert document("cache", "clear") == {
        "directory": str(folder),
        "removed_entries": 4,
        "removed_bytes": 4000,
    }
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_a_session_compiles_only_what_was_not_filled(folder, compiled, monkeypatch):
    model, x = save(folder, "y = Neg(x)"), random((3, 8))
    filled = document("cache", "fill", model, *H100, "--range", "batch=1..4")
    assert (filled["kernels"], filled["shapes"]) == (len(compiled), 4)
    compiled.clear()
    cuda = MockCuda().install(monkeypatch)
    session = ep_cuda.InferenceSession(model)
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], -x)
    assert not compiled
    cuda.architecture = 80
    ep_cuda.InferenceSession(model)
    assert compiled


def test_sm_90_means_what_an_h100_plans_and_compiles(folder, monkeypatch):
    """In a GEMM this large the tiles follow the multiprocessors, and Hopper has instructions of its own."""
    feeds, model = {"x": np.zeros((1280, 256), np.float16)}, folder.parent / "model.onnx"
    onnx.save(build("y = MatMul(x, w)", feeds, "y", {"w": random((256, 1536), "float16")}), model)
    options, run_nvrtc = [], compiler._run_nvrtc
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *job: options.append(job[2]) or run_nvrtc(*job))
    cards = document("cache", "fill", model, "--arch", "sm_90")["cards"]
    planned = document("explain", model, "--arch", "sm_90")
    assert {"arch": "sm_90", "multiprocessors": 132} in cards and "132 multiprocessors" in planned["planned"]
    assert options and all("--gpu-architecture=sm_90a" in each for each in options)
    options.clear()
    cuda = MockCuda().install(monkeypatch)
    for name in ("launchKernel", "cuLaunchKernelEx"):  # the results do not matter here
        monkeypatch.setattr(cuda, name, lambda *_: None)
    session = ep_cuda.InferenceSession(model)
    session.run(None, feeds)
    assert session.explain(feeds).to_dict()["launches"] == planned["launches"]
    assert not options


def test_arrays_on_the_device_need_their_flag(folder, compiled, monkeypatch):
    model, x = save(folder, "y = Neg(x)"), random((3, 8))
    plain = document("cache", "fill", model, *H100, "-s", "batch=3")["kernels"]
    assert document("cache", "fill", model, *H100, "-s", "batch=3", "--device-arrays")["kernels"] > plain
    compiled.clear()
    MockCuda().install(monkeypatch)
    session = ep_cuda.InferenceSession(model)
    (y,) = session.run(None, {"x": session.to_device(x)}, on_device=True)
    np.testing.assert_array_equal(session.run(None, {"x": y})[0], x)
    assert not compiled


def test_kernels_behind_a_shape_that_depends_on_data_are_found(folder, compiled, monkeypatch):
    model, x = save(folder, "i = NonZero(x)  y = Neg(i)"), random((3, 8))
    assert document("cache", "fill", model, *H100, "-s", "batch=3")["depends_on_data"]
    compiled.clear()
    MockCuda().install(monkeypatch)
    np.testing.assert_array_equal(
        ep_cuda.InferenceSession(model).run(None, {"x": x})[0], -np.array(x.nonzero())
    )
    assert not compiled


@as_root
@pytest.mark.parametrize("shared", [True, False])
def test_an_image_that_root_filled_serves_a_user_who_cannot_write_it(folder, compiled, monkeypatch, shared):
    model, x = save(folder, "y = Neg(x)"), random((3, 8))
    MockCuda().install(monkeypatch)
    ep_cuda.InferenceSession(model).run(None, {"x": x})  # the user may be unable to read Python's own files
    document("cache", "clear")
    document("cache", "fill", model, *H100, "-s", "batch=3", *["--shared"] * shared)
    before, content = sorted(folder.iterdir()), model.read_bytes()
    compiled.clear()
    with acting_as(SERVICE), contextlib.suppress(*[ep_cuda.Error] * (not shared)):  # nor CUDA's headers
        np.testing.assert_array_equal(ep_cuda.InferenceSession(content).run(None, {"x": x})[0], -x)
    assert (not compiled, sorted(folder.iterdir())) == (shared, before)


@as_root
def test_sharing_is_refused_where_it_would_not_work(folder):
    def refusal():
        return document("cache", "fill", "model.onnx", *H100, "--shared", status=1)["error"]

    folder.parent.chmod(0o700)
    assert "cannot reach" in refusal()
    folder.chmod(0o777)
    assert "Nobody would trust" in refusal()
    with acting_as(SERVICE):
        assert "needs root" in refusal()


@pytest.mark.parametrize(
    ("options", "status", "said"),
    [
        (["--arch", "sm_60"], 2, "the choices are sm_75"),
        (["--arch", "hopper"], 2, "the choices are sm_75"),
        (["--arch", "8.7"], 2, "sm_87 needs --multiprocessors"),
        ([*H100, "--range", "batch=8..1"], 2, "batch=1..8"),
        ([*H100, "--range", "batch=1..2", "-s", "batch=7"], 1, "'batch' is given twice"),
        ([*H100, "--donate", "past*"], 1, "matches none"),
        ([*H100, "--on-device", "x"], 1, "matches none"),
    ],
)
def test_bad_options(folder, options, status, said):
    model = save(folder, "y = Identity(x)")
    assert said in document("cache", "fill", model, *options, status=status)["error"]


def test_ranges_of_one_size_add_up():
    runs = expand_ranges(["a=1..2", "b=5..5", "a=2..8:6"])
    assert runs == [("a=1", "b=5"), ("a=2", "b=5"), ("a=8", "b=5")]


def test_some_outputs_may_stay_on_the_device(folder, compiled, monkeypatch):
    model, x = folder.parent / "two.onnx", random((3, 8))
    onnx.save(build("y = Neg(x)  z = Abs(y)", {"x": x}, "y z"), model)
    document("cache", "fill", model, *H100, "--on-device", "z", "--seed", 1)
    compiled.clear()
    MockCuda().install(monkeypatch)
    y, z = ep_cuda.InferenceSession(model).run(None, {"x": x}, on_device=["z"])
    np.testing.assert_array_equal([y, z.numpy()], [-x, abs(x)])
    assert not compiled


def test_a_cache_that_cannot_keep_the_kernels_fails_the_build(folder, monkeypatch):
    model = save(folder, "y = Neg(x)")
    monkeypatch.setenv("EP_CUDA_CACHE_MB", "0.001")
    assert "did not keep" in document("cache", "fill", model, *H100, status=1)["error"]
    monkeypatch.setenv("EP_CUDA_CACHE_DIR", str(model / "cache"))
    assert "cannot be written" in document("cache", "fill", model, *H100, status=1)["error"]


def test_a_decoder_compiles_nothing_while_its_kv_cache_grows(folder, compiled, monkeypatch):
    model = folder.parent / "decoder.onnx"
    onnx.save(test_kv_caches.model_of(test_kv_caches.APPEND), model)
    document("cache", "fill", model, *H100, "--donate", "pa*", "--range", "n=0..300:20", "-s", "s=1,t=1")
    compiled.clear()
    MockCuda().install(monkeypatch)
    session, rows = ep_cuda.InferenceSession(model), test_kv_caches.rows
    past = session.to_device(rows(0))
    for token in range(260):
        (past,) = session.run(None, test_kv_caches.feeds_for(past, rows(1, token)), donate=["past"])
    np.testing.assert_array_equal(past.numpy(), -np.concatenate([rows(1, n) for n in range(260)], 2))
    assert not compiled


def test_nor_does_a_loop_that_donates_nothing(folder, compiled, monkeypatch):
    model = folder.parent / "decoder.onnx"
    onnx.save(test_kv_caches.model_of(test_kv_caches.APPEND), model)
    document("cache", "fill", model, *H100, "--device-arrays", "--range", "n=0..8", "-s", "s=1,t=1")
    compiled.clear()
    MockCuda().install(monkeypatch)
    session, rows = ep_cuda.InferenceSession(model), test_kv_caches.rows
    for place, on_device in (np.asarray, False), (session.to_device, True):
        past, others = place(rows(0)), {"new": place(rows(1)), "mask": place(np.ones((2, 1), np.int64))}
        for _ in range(8):
            (past,) = session.run(None, {"past": past} | others, on_device=on_device)
        assert past.shape[2] == 8
    assert not compiled
