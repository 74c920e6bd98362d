"""Conditional nodes over the mock of CUDA, the host in their place, and what ends a loop."""

import _thread
import contextlib
import functools
import itertools
import time

import numpy as np
import pytest

import ep_cuda
from ep_cuda.core.errors import CompileError, DeviceError, StoppedError
from ep_cuda.device.conditionals import SET_CONDITIONALS
from ep_cuda.device.gpu import device as gpu
from ep_cuda.executor.report.profile import GraphTimer, Profile
from tests.harness import assert_same, session_on
from tests.mocks.mock_cupy import MockCuda
from tests.mocks.mock_graphs import NOT_SUPPORTED
from tests.models import build, f32, i64
from tests.ops.control.test_control import on_onnxruntime
from tests.ops.control.test_on_device import CASES, X, feeds_of, loop, model_of
from tests.serving.subjects import in_threads

BRANCHING = model_of(CASES["a branch in a loop"][0])
ENDLESS = feeds_of(0) | {"n": i64(2**63 - 1)}


@pytest.fixture
def cuda(monkeypatch):
    return MockCuda().install(monkeypatch)


def run_thrice(session, model=BRANCHING):
    for feeds in map(feeds_of, (3, 4, 0, 5)):
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


def calls_of(cuda, work):
    calls = []
    cuda.before_call = calls.append
    work()
    cuda.before_call = lambda name: None
    return calls


def kinds(nodes):
    return [(node.kind, kinds(node.body)) if node.body else node.kind for node in nodes]


@pytest.mark.parametrize("driver", [12040, 13000])
def test_a_recurring_run_is_one_graph(cuda, monkeypatch, driver):
    monkeypatch.setattr(gpu, "nvrtc_version", lambda: (12, 0))
    cuda.driver_version = driver
    run_thrice(session := ep_cuda.InferenceSession(BRANCHING, "cuda"))
    (body,) = (found[1] for found in kinds(cuda.instantiated[-1]) if isinstance(found, tuple))
    assert [found[0] for found in body if isinstance(found, tuple)] == ["if", "if"]
    calls = calls_of(cuda, lambda: session.run(None, feeds_of(40)))
    assert calls.count("graphLaunch") == calls.count("streamSynchronize") == 1 and "memcpyAsync" not in calls
    session.close()
    assert not cuda.held()


@pytest.mark.parametrize("case", ["nested", "a branch that passes a value on", "rows until a condition"])
def test_the_driver_takes_other_forms(cuda, case):
    run_thrice(ep_cuda.InferenceSession(model := model_of(CASES[case][0]), "cuda"), model)
    assert any(node.body for graph in cuda.instantiated for node in graph)


@pytest.mark.parametrize("driver", [12020, 12030])
def test_without_conditional_nodes_the_host_replays_the_body(cuda, monkeypatch, driver):
    monkeypatch.setattr(gpu, "nvrtc_version", lambda: (12, 0))
    cuda.driver_version = driver
    run_thrice(session := ep_cuda.InferenceSession(BRANCHING, "cuda"))
    calls = calls_of(cuda, lambda: session.run(None, feeds_of(6)))
    assert calls.count("streamSynchronize") == 2 * 6 + 2
    assert not {"launchKernel", "cuLaunchKernelEx", "graphInstantiate"} & set(calls)


@pytest.mark.parametrize("call", ["cuGraphConditionalHandleCreate", "cuGraphAddNode"])
def test_a_driver_may_refuse_the_graph(cuda, call):
    def refuse(name):
        if name.startswith(call):
            cuda.failures[name] = NOT_SUPPORTED

    session, cuda.before_call = ep_cuda.InferenceSession(BRANCHING, "cuda"), refuse
    run_thrice(session)
    assert not any(node.body for graph in cuda.instantiated for node in graph)
    session.close()
    assert not cuda.held()


@pytest.mark.parametrize("failure", [CompileError, DeviceError])
def test_the_kernel_that_sets_the_nodes_may_not_compile_or_load(cuda, monkeypatch, failure):
    def load(device, kernels, real=gpu.GpuDevice.load):
        if SET_CONDITIONALS in kernels:
            raise failure("Unresolved extern function 'cudaGraphSetConditional'")
        return real(device, kernels)

    monkeypatch.setattr(gpu.GpuDevice, "load", load)
    run_thrice(ep_cuda.InferenceSession(BRANCHING, "cuda"))
    assert cuda.instantiated and not any(node.body for graph in cuda.instantiated for node in graph)


def test_loading_compiles_the_kernel_that_sets_the_nodes(cuda):
    assert SET_CONDITIONALS in ep_cuda.InferenceSession(BRANCHING, "cuda")._executor.device._functions


@pytest.fixture(params=["steered by the host", "as a graph"])
def looping(request, provider):
    session = ep_cuda.InferenceSession(BRANCHING, provider)
    if request.param == "as a graph":
        run_thrice(session)
    yield session
    run_thrice(session)


def test_a_request_to_stop_ends_an_endless_loop(looping):
    answers = iter([False] * 4 + [True])
    with pytest.raises(StoppedError):
        looping._executor.run(None, ENDLESS, should_stop=answers.__next__)


def test_ctrl_c_ends_an_endless_loop(looping):
    deadline = time.monotonic() + 0.05

    def press_once():
        nonlocal deadline
        if time.monotonic() > deadline:
            deadline = np.inf
            _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt):
        looping._executor.run(None, ENDLESS, should_stop=press_once)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ep_cuda.Error])
def test_a_graph_comes_to_rest_when_the_wait_for_it_fails(cuda, failure):
    def fail_once(name):
        if name == "streamQuery" and not (countdown.pop() if countdown else True):
            if failure is KeyboardInterrupt:
                raise KeyboardInterrupt
            cuda.failures[name] = 999

    run_thrice(session := ep_cuda.InferenceSession(BRANCHING, "cuda"))
    countdown, cuda.before_call = [False, True], fail_once
    with pytest.raises(failure):
        session.run(None, ENDLESS)
    run_thrice(session)


def test_a_failure_at_any_call_leaves_the_session_usable(cuda):
    """Of a first run, of the one that builds the graph, and of a replay. The driver may only refuse nodes."""
    cuda.checks_arguments, feeds = False, feeds_of(2)
    expected, device = on_onnxruntime(BRANCHING, feeds), gpu.open_gpu(0)

    def attempt(failing):
        calls, session = itertools.count(), session_on(device, BRANCHING)

        def fail(name):
            if name.startswith(("cuGraph", "graph", "stream", "memcpy")) and next(calls) == failing:
                cuda.failures[name] = 999

        cuda.before_call = fail
        for _ in range(3):
            with contextlib.suppress(ep_cuda.Error):
                assert_same(session.run(None, feeds), expected)
        cuda.before_call = lambda name: None
        assert_same(session.run(None, feeds), expected)
        session.close()
        assert not cuda.held()
        return next(calls)

    for failing in range(attempt(-1)):
        attempt(failing)


def test_threads_loop_side_by_side(provider):
    session = ep_cuda.InferenceSession(model_of(CASES["in place"][0]), provider)

    def work(number):
        for n in range(number, number + 40, 10):
            assert_same(session.run(None, feeds_of(n)), [X + n])

    in_threads(work, 8)


def test_an_overflow_ends_the_loop_and_widens_the_value(provider):
    """In float16 the value would stay infinite, and the loop never end."""
    body = """p = MatMul(u0, gain)  v0 = MatMul(p, loss)
              m = ReduceMax <keepdims = 0> (v0)  c2 = Greater(m, floor)"""
    constants = {"gain": 1024 * np.eye(4, dtype="float32"), "loss": np.eye(4, dtype="float32") / 2048}
    constants |= {"floor": f32(1), "go": np.array(True)}
    model = build(loop(body, count="", condition="go"), {"x": X}, "y", constants)
    session = ep_cuda.InferenceSession(model, provider, precision="fp16")
    for x in (X, X, X, 64 * X):
        assert not session.explain({"x": x}).to_dict()["widened"]
        assert_same(session.run(None, {"x": x}), on_onnxruntime(model, {"x": x}))
    report = session.explain({"x": X}).to_dict()
    assert report["widened"] and report["conditionals"]


def test_a_profile_has_each_launch_that_ran(provider):
    session = ep_cuda.InferenceSession(model := model_of(CASES["in place"][0]), provider)
    run_thrice(session, model)
    run = functools.partial(session._executor.run, None, feeds_of(3))
    with (profile := Profile(session._executor)).recording() as watcher:
        assert_same(run(watcher=watcher), [X + 3])
    names = [launch.kernel.partition("<")[0] for launch in profile.runs[0].launches]
    assert names == ["test_condition", *["map_flat", "test_condition"] * 3]
    assert_same(run(watcher=(timer := GraphTimer(session._executor))), [X + 3])
    assert timer.milliseconds > 0


def test_a_loop_is_not_queued_behind_the_callers_stream(cuda):
    """Only a host that waits for it can stop it."""
    session = ep_cuda.InferenceSession(model := model_of(CASES["in place"][0]), "cuda")
    with session._executor.device._calls.to("create a stream"):
        stream = cuda.streamCreateWithFlags(1)
    for n in (2, 3, 4):
        feeds = {name: session.to_device(x) for name, x in feeds_of(n).items()}
        (y,) = session.run(None, feeds, on_device=True, stream=stream)
        assert not any(found.queue for found in cuda._all("stream").values())
        assert_same([y.numpy()], on_onnxruntime(model, feeds_of(n)))


def test_the_report_describes_it():
    text = str(report := ep_cuda.InferenceSession(BRANCHING, "emulator").explain(feeds_of(2)))
    assert "Control flow on the device: 2" in text and "If_2: runs 1 or else 1 of the launches" in text
    reasons = [node["reason"] for node in report.to_dict()["nodes"] if node["placement"] == "control"]
    assert ["repeats" in reasons[0], "chooses" in reasons[1]] == [True, True]


def test_the_driver_takes_the_conditional_nodes(provider):
    """The other tests would pass on a card that refuses them, with the host in their place."""
    session = ep_cuda.InferenceSession(BRANCHING, provider)
    run_thrice(session)
    before, has_nodes = session.stats()["programs_replayed"], session._executor.device.has_conditional_nodes
    assert_same(session.run(None, feeds_of(300)), on_onnxruntime(BRANCHING, feeds_of(300)))
    assert session.stats()["programs_replayed"] - before == has_nodes
