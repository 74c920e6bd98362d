"""A call of cuBLASLt is the one thing that a graph gets by stream capture, which other work can void."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.gpu import cublaslt
from ep_cuda.device.gpu import device as gpu
from ep_cuda.executor.tuning import tuner
from tests.harness import assert_same
from tests.mocks.mock_cublaslt import MockCublasLt
from tests.mocks.mock_cupy import CAPTURE_UNSUPPORTED, RUNTIME, UNKNOWN
from tests.models import build, random
from tests.serving.subjects import assert_looks_up, elsewhere, open_lookup
from tests.serving.test_faults import SELECTING, sweep

W, BIAS = random((32, 16)), random(16)


def open_product():
    model = build("y = Gemm(x, w, bias)", {"x": random((4, 32))}, "y", {"w": W, "bias": BIAS})
    return ep_cuda.InferenceSession(model)


def assert_multiplies(session, seed=0):
    x = random((4, 32), seed=seed)
    assert_same(session.run(None, {"x": x}), [x @ W + BIAS], 1e-5, 1e-5)


@pytest.fixture(autouse=True)
def the_library_has_won(cuda, monkeypatch):
    library = MockCublasLt(cuda)
    monkeypatch.setattr(cublaslt, "load_shared_library", lambda: library)
    monkeypatch.setattr(tuner, "_time", lambda harness, names: {n: 2 - n.endswith("#1") for n in names})
    with open_product() as session:
        assert session.tune({"x": random((4, 32))})[0]["winner"].startswith("cuBLASLt")
    gc.collect()


def in_a_capture(cuda, action):
    """Calls `action` once, between two calls of the capturing thread."""

    def before_call(name):
        if name == "streamEndCapture" and cuda.captures:
            cuda.before_call = lambda name: None
            action()

    cuda.before_call = before_call


def refused(call):
    with pytest.raises(RUNTIME.CUDARuntimeError) as caught:
        call()
    assert caught.value.status == CAPTURE_UNSUPPORTED


def test_only_the_librarys_call_is_captured(cuda):
    session, captured = open_product(), []
    cuda.before_call = lambda name: captured.extend([name] * (bool(cuda.captures) and name not in SELECTING))
    for seed in range(3):
        assert_multiplies(session, seed)
    assert captured == ["streamEndCapture"]
    assert [(node.kind, node.edges) for node in cuda.instantiated[-1]] == [
        ("copy", {}),
        ("child", {0: False}),
        ("copy", {1: False}),
    ]


def test_a_failure_of_each_call_in_turn_leaks_nothing(cuda, no_collector):
    def life(attempt):
        with attempt(open_product) as session:
            for seed in range(3):
                attempt(lambda: assert_multiplies(session, seed))  # noqa: B023

    reported = sweep(cuda, life, UNKNOWN, lambda name: name not in SELECTING)
    assert {"streamBeginCapture", "streamEndCapture", "cuGraphAddChildGraphNode"} <= reported


def test_a_whole_life_of_another_session_fits_into_a_capture(cuda):
    session = open_product()

    def live():
        with open_lookup() as other:
            for rows in (3, 3, 900):
                assert_looks_up(other, rows)
            assert_same(other.to_device(np.arange(3)).numpy(), np.arange(3))

    in_a_capture(cuda, lambda: elsewhere(live))
    for seed in range(2):
        assert_multiplies(session, seed)
    assert cuda.held()["executable"] == 1


@pytest.mark.parametrize("owner", [0, 1])
def test_memory_that_is_collected_during_a_capture_is_freed_after_it(cuda, owner):
    session, memory = open_product(), (gpu.GpuDevice(1) if owner else cuda.device).allocate(8)
    in_a_capture(cuda, memory.free)
    for seed in range(2):
        assert_multiplies(session, seed)
    assert memory.address not in cuda.live and cuda.held()["executable"] == 1


def test_a_session_that_is_collected_during_a_capture_is_freed_after_it(cuda, no_collector):
    session, garbage = open_product(), open_product()
    for seed in range(2):
        assert_multiplies(garbage, seed)
    alone = cuda.held()
    garbage.cycle = garbage, garbage.to_device(np.arange(3))
    del garbage
    in_a_capture(cuda, gc.collect)
    for seed in range(2):
        assert_multiplies(session, seed)
    assert cuda.held() == alone - type(alone)(stream=1)


@pytest.mark.parametrize("culprit", ["a thread that waits for the GPU", "a finaliser that frees"])
def test_a_capture_that_another_library_spoils_costs_no_run(cuda, culprit):
    session = open_product()
    foreign = cuda.malloc(8)
    if "thread" in culprit:
        in_a_capture(cuda, lambda: elsewhere(lambda: (cuda.setDevice(0), refused(cuda.deviceSynchronize))))
    else:
        in_a_capture(cuda, lambda: refused(lambda: cuda.free(foreign)))
    graphs = []
    for seed in range(4):
        assert_multiplies(session, seed)
        graphs.append(cuda.held()["executable"])
    assert graphs == [0, 0, 1, 1]


def test_captures_that_always_fail_are_tried_ever_more_rarely(cuda):
    session, attempts = open_product(), []

    def spoil(name):
        if name == "streamEndCapture" and cuda.captures:
            attempts.append(name)
            refused(cuda.deviceSynchronize)

    cuda.before_call = spoil
    for seed in range(40):
        assert_multiplies(session, seed)
    assert len(attempts) == 6


def test_our_own_wait_for_the_gpu_lets_a_capture_finish(cuda):
    session = open_product()
    with ThreadPoolExecutor(1) as pool:
        waits = []

        def start_waiting():
            waits.append(pool.submit(cuda.device.synchronize))
            with pytest.raises(TimeoutError):
                waits[0].result(0.05)

        in_a_capture(cuda, start_waiting)
        for seed in range(2):
            assert_multiplies(session, seed)
        waits[0].result()
    assert cuda.held()["executable"] == 1
