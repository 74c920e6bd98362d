import pytest

import ep_cuda.ort
import ep_cuda.session
from ep_cuda.device.interface import Device
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.ort import memory


@pytest.fixture(autouse=True)
def compiling_on_demand(monkeypatch):
    """So that each kernel counts when a loop first needs it."""
    monkeypatch.setattr(Device, "compiles_ahead", False)
    memory.gpu_of.cache_clear()
    yield
    memory.gpu_of.cache_clear()


@pytest.fixture
def ort(provider, monkeypatch):
    installed = ep_cuda.ort.environment.installed
    monkeypatch.setattr(installed, "provider", provider)
    monkeypatch.setattr(installed, "options", {"precision": "fp32", "cpu_fallback": False})
    return ep_cuda.ort


@pytest.fixture
def recorded(monkeypatch):
    """The device of all sessions and OrtValues."""
    device = RecordingDevice()
    for module in ep_cuda.session, memory:
        monkeypatch.setattr(module, "open_device", lambda *_: device)
    return device
