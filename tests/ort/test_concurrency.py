"""run_async, runs that are only queued, and ep-cuda's own methods."""

import threading
from concurrent.futures import Future

import numpy as np
import pytest

import ep_cuda.ort
from tests.harness import assert_same
from tests.serving.subjects import ENDLESS, PATIENCE, counter, lookup, lookup_case
from tests.serving.test_caller_streams import WAITS, calls_from_now

CUDA = "CUDAExecutionProvider"


def called_back(session, feeds, options=None):
    heard = Future()
    session.run_async(
        None, feeds, lambda *given: heard.set_result((*given, threading.get_ident())), 7, options
    )
    return heard


def test_many_async_runs_share_a_few_threads(ort):
    session, cases = ort.InferenceSession(lookup()), [lookup_case(3, seed) for seed in range(100)]
    heard = [future.result(PATIENCE) for future in [called_back(session, feeds) for feeds, _ in cases]]
    for (outputs, data, complaint, _), (_, expected) in zip(heard, cases, strict=True):
        assert (data, complaint) == (7, "")
        assert_same(outputs, [expected])
    threads = {thread for *_, thread in heard}
    assert threading.get_ident() not in threads and len(threads) <= 30
    assert session.stats()["runs"] == 100


def test_terminate_stops_an_async_run(ort):
    session, options = ort.InferenceSession(counter()), ort.RunOptions()
    heard, options.terminate = called_back(session, ENDLESS, options), True
    assert "asked to stop" in heard.result(PATIENCE)[2]


def test_explain_tune_and_close(cuda):
    session, (feeds, _) = ep_cuda.ort.InferenceSession(lookup()), lookup_case()
    assert session.explain(feeds | {"x": ep_cuda.ort.OrtValue.ortvalue_from_numpy(feeds["x"])}).to_dict()[
        "launches"
    ]
    assert session.tune(feeds) == []
    with pytest.raises(ep_cuda.ort.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.explain({"unknown": feeds["x"]})
    session.run(None, feeds)
    session.close()
    assert not cuda.held()
    for use in lambda: session.run(None, feeds), lambda: called_back(session, feeds):
        with pytest.raises(RuntimeError, match="closed"):
            use()


class Client:
    """Binds by address, and does its own work on its stream, as PyTorch programs do."""

    def __init__(self, cuda, is_preallocated):
        cuda.setDevice(0)
        self.cuda, self.stream = cuda, cuda.streamCreateWithFlags(1)
        providers = [(CUDA, {"user_compute_stream": str(self.stream)})]
        self.session = ep_cuda.ort.InferenceSession(lookup(), providers=providers)
        self.binding, self.options = self.session.io_binding(), ep_cuda.ort.RunOptions()
        self.options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.targets = []  # of copies that are still queued
        self.addresses = {name: cuda.malloc(96) for name in "xiy"}
        for name, fed in lookup_case()[0].items():
            self.binding.bind_input(name, "cuda", 0, fed.dtype, fed.shape, self.addresses[name])
        given = (np.float32, (3, 8), self.addresses["y"]) if is_preallocated else ()
        self.binding.bind_output("y", "cuda", 0, *given)

    def request(self, feeds, options):
        for name, fed in feeds.items():
            self.cuda.memcpyAsync(self.addresses[name], fed.ctypes.data, fed.nbytes, 1, self.stream)
        self.session.run_with_iobinding(self.binding, options)
        self.targets.append(y := np.zeros((3, 8), np.float32))
        self.cuda.memcpyAsync(
            y.ctypes.data, self.binding.get_outputs()[0].data_ptr(), y.nbytes, 2, self.stream
        )
        return y


@pytest.mark.parametrize("is_preallocated", [True, False])
def test_without_synchronisation_a_bound_run_is_only_queued(cuda, is_preallocated):
    client, cases = Client(cuda, is_preallocated), [lookup_case(3, seed) for seed in range(5)]
    for _ in range(2):
        client.request(cases[0][0], client.options)
    calls = calls_from_now(cuda)
    results = [client.request(feeds, client.options) for feeds, _ in cases]
    assert not WAITS.intersection(calls)
    assert_same(client.binding.copy_outputs_to_cpu(), [cases[-1][1]])
    cuda.streamSynchronize(client.stream)
    assert_same(results, [expected for _, expected in cases])
    client.request(cases[0][0], None)
    assert "streamSynchronize" in calls


@pytest.mark.parametrize("is_preallocated", [True, False])
@pytest.mark.parametrize("reader", ["synchronize_outputs", "copy_outputs_to_cpu"])
def test_its_error_surfaces_when_the_result_is_read(cuda, is_preallocated, reader):
    client, (feeds, expected) = Client(cuda, is_preallocated), lookup_case()
    client.request(feeds | {"i": feeds["i"] + 5}, client.options)
    with pytest.raises(RuntimeError, match="Gather"):
        getattr(client.binding, reader)()
    for options in client.options, None:
        client.request(feeds, options)
        client.binding.synchronize_outputs()
        assert_same(client.binding.copy_outputs_to_cpu(), [expected])


def test_memory_that_is_both_an_output_and_an_input_serves_again_after_an_error(cuda):
    client, (feeds, expected) = Client(cuda, is_preallocated=True), lookup_case()
    value = ep_cuda.ort.OrtValue.ortvalue_from_numpy(feeds["x"], "cuda")
    client.addresses["x"] = value.data_ptr()
    client.binding.bind_ortvalue_input("x", value)
    client.binding.bind_ortvalue_output("y", value)
    client.request(feeds | {"i": feeds["i"] + 5}, client.options)
    with pytest.raises(RuntimeError, match="Gather"):
        client.binding.synchronize_outputs()
    client.request(feeds, client.options)
    assert_same(value.numpy(), expected)
