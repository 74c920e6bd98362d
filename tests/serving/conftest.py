import functools
import gc
import sys

import pytest

from ep_cuda.device.gpu import device as gpu
from ep_cuda.executor import executor
from tests.mocks.mock_cupy import MockCuda


@pytest.fixture
def cuda(monkeypatch):
    """A mock of CUDA whose sessions share their device, as those of a process do."""
    cuda = MockCuda().install(monkeypatch)
    cuda.checks_arguments = False
    cuda.device = gpu.open_gpu(0)
    monkeypatch.setattr(gpu, "open_gpu", lambda device_id: cuda.device)
    return cuda


@pytest.fixture(autouse=True)
def quick_collections():
    """A collection takes a tenth of a second if it must visit all that the other tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.fixture
def fixed_counts(monkeypatch):
    """Each count gets a program of its own, as where an op cannot follow it."""
    monkeypatch.setattr(executor, "Call", functools.partial(executor.Call, fixes_counts=True))
