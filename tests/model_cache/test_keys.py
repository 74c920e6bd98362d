"""When a stored analysis is used, and when it must not be."""

import os
import pickle
import threading

import numpy as np
import pytest

import ep_cuda
from ep_cuda import ort
from ep_cuda.core import own_code
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor import executor, model_cache
from ep_cuda.executor.tuning.record import ProblemKey, TuningResult
from tests.api.custom_ops import REVERSE, model, own_registry, register  # noqa: F401
from tests.harness import session_on
from tests.mocks.mock_cupy import MockCuda
from tests.model_cache.models import FEEDS, X, assert_right, entries, layer, opened, saved, weights
from tests.models import build


@pytest.fixture
def dry_runs(monkeypatch):
    started, expected = [], executor.expected_kernels
    monkeypatch.setattr(executor, "expected_kernels", lambda *given: started.append(1) or expected(*given))
    return started


def test_the_second_load_neither_analyses_nor_plans_but_has_the_same_kernels(folder, analysed, dry_runs):
    first, second = RecordingDevice(), RecordingDevice()
    session_on(first, saved(folder))
    session_on(second, saved(folder).rename(folder.parent / "under another name.onnx"))
    assert (len(analysed), len(dry_runs)) == (1, 1)
    assert list(second.functions) == list(first.functions) != []


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "location": "data"}])
def test_other_weights_with_the_same_size_and_time(folder, analysed, options):
    assert_right(opened(path := saved(folder, **options)))
    assert_right(opened(path))
    before = {file: file.stat() for file in folder.parent.iterdir() if file.is_file()}
    (folder.parent / "data").unlink(missing_ok=True)
    saved(folder, layer(seed=2), **options)
    for file, status in before.items():
        assert file.stat().st_size == status.st_size
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_right(opened(path), seed=2)
    assert len(analysed) == 2


@pytest.mark.usefixtures("no_dry_runs")
def test_each_option_and_each_kind_of_card_has_its_own(folder, analysed):
    path, fewer = saved(folder), RecordingDevice()
    fewer.multiprocessors = 114
    changes = {"precision": "fp16", "keep_float32": ["p"], "inplace": False, "fuse": False}
    changes |= {"memory_limit": 10**9}
    defaults = ep_cuda.InferenceSession.__init__.__kwdefaults__
    assert {*changes, *model_cache._IRRELEVANT_OPTIONS} == {*defaults, "provider"}
    for _ in range(2):
        for device in (RecordingDevice(), RecordingDevice(80), fewer):
            session_on(device, path)
        for name, value in changes.items():
            session_on(RecordingDevice(), path, **{name: value})
        assert len(analysed) == 3 + len(changes)


def test_tuning_renews_only_the_list_of_kernels(folder, analysed, dry_runs):
    session = session_on(RecordingDevice(), saved(folder))
    session._executor._device_provider.autotuner.add(ProblemKey(1, "some GEMM"), TuningResult(["plain"], {}))
    for _ in range(2):
        session_on(RecordingDevice(), saved(folder))
    assert (len(analysed), len(dry_runs)) == (1, 2)


def test_other_code_or_libraries(folder, analysed, monkeypatch):
    opened(path := saved(folder))
    monkeypatch.setattr(model_cache, "code_digest", lambda: "of another release")
    opened(path)
    monkeypatch.setattr(np, "__version__", "9.0")
    opened(path)
    assert len(analysed) == 3


def test_the_digest_follows_every_source_and_knows_of_an_upgrade_under_way(tmp_path, monkeypatch):
    (tmp_path / "package/kernels").mkdir(parents=True)
    monkeypatch.setattr(own_code, "_PACKAGE", str(tmp_path / "package"))
    (source := tmp_path / "package/kernels/a.cu").write_text("one")
    assert own_code.code_digest.__wrapped__() is None
    monkeypatch.setattr(own_code, "_IMPORTED_AT", 2**63)
    first = own_code.code_digest.__wrapped__()
    source.write_text("two")
    assert own_code.code_digest.__wrapped__() not in (first, None)


def test_constants_from_kernels_hold_only_for_the_device_that_ran_them(folder, analysed):
    """The recording device gives zeros for them."""
    path = saved(folder, build("e = Softmax(w)  y = MatMul(x, e)", FEEDS, "y", {"w": weights()}))
    recording, emulator = RecordingDevice(), ep_cuda.session.open_device("emulator", 0)
    recording.multiprocessors, recording.architecture = emulator.multiprocessors, emulator.architecture
    assert session_on(recording, path)._executor.model_cache.is_device_bound
    expected = X @ (np.exp(weights()) / np.exp(weights()).sum(-1, keepdims=True))
    for _ in range(2):
        np.testing.assert_allclose(opened(path).run(None, FEEDS)[0], expected, atol=1e-5)
    assert len(analysed) == 2


def test_a_model_with_a_registered_op_is_not_stored(folder):
    register("Reverse", REVERSE)
    path = saved(folder, model("(float[4] x) => (float[4] y)", "y = my.Reverse(x)"))
    assert "registered ops" in opened(path)._executor.model_cache.why_not and not entries(folder)
    opened(saved(folder))
    assert entries(folder)


def test_what_is_not_on_disk_already_stays_off_it_unless_asked_for(folder, analysed, monkeypatch):
    pickle.loads(pickle.dumps(opened(layer().SerializeToString())))
    opened(layer())
    assert not entries(folder)
    monkeypatch.setenv("EP_CUDA_CACHE_MODELS", "all")
    analysed.clear()
    assert_right(pickle.loads(pickle.dumps(opened(layer().SerializeToString()))))
    assert len(analysed) == 1


def test_nor_is_a_pipe_or_a_memfd_on_disk(folder):
    os.mkfifo(pipe := folder.parent / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[layer().SerializeToString()])
    writer.start()
    assert_right(opened(pipe))
    writer.join()
    with open(os.memfd_create("model"), "wb", buffering=0) as file:
        file.write(layer().SerializeToString())
        assert_right(opened(f"/proc/self/fd/{file.fileno()}"))
    assert not entries(folder)
    (link := folder.parent / "link.onnx").symlink_to(saved(folder))
    opened(link)
    assert entries(folder)


@pytest.mark.parametrize("policy", ["files", "all"])
def test_initializers_that_override_the_files(folder, monkeypatch, policy):
    monkeypatch.setenv("EP_CUDA_CACHE_MODELS", policy)
    MockCuda().install(monkeypatch)
    providers = ["CUDAExecutionProvider"]
    assert_right(ort.InferenceSession(path := saved(folder), providers=providers))
    before, options = entries(folder), ort.SessionOptions()
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(weights(seed=2)))
    assert_right(ort.InferenceSession(path, options, providers), seed=2)
    assert before and (entries(folder) == before) == (policy == "files")


def test_it_can_be_turned_off(folder, analysed, monkeypatch):
    opened(path := saved(folder))
    before = entries(folder)
    monkeypatch.setenv("EP_CUDA_CACHE_MODELS", "none")
    opened(path), opened(path, fuse=False)
    assert (len(analysed), entries(folder)) == (3, before)
    monkeypatch.setenv("EP_CUDA_CACHE_MODELS", "off")
    with pytest.raises(ep_cuda.Error, match="EP_CUDA_CACHE_MODELS must be one of"):
        opened(path)


def test_a_tiny_model_leaves_nothing(folder, monkeypatch):
    monkeypatch.setattr(model_cache, "_FEWEST_NODES", 3)
    opened(saved(folder))
    assert not entries(folder)
