import pytest

from ep_cuda.device import compiler
from ep_cuda.device.emulator import builder
from ep_cuda.executor import model_cache
from ep_cuda.executor.analysis import analysis

_KERNELS = {}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache that takes models of any size. Kernels are kept apart, and from one test to the next."""
    monkeypatch.setenv("EP_CUDA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("EP_CUDA_CACHE_MB", raising=False)
    monkeypatch.delenv("EP_CUDA_CACHE_MODELS")
    monkeypatch.setattr(model_cache, "_FEWEST_NODES", 0)
    for module in (compiler, builder):
        monkeypatch.setattr(module, "read_entry", _KERNELS.get)
        monkeypatch.setattr(module, "write_entry", _KERNELS.__setitem__)
    return tmp_path / "cache"


@pytest.fixture
def analysed(monkeypatch):
    """The models that have been analysed, and not restored. Runs on constants are left out."""
    models, make = [], analysis._analyse

    def noted(model, *rest):
        models.extend([model] if model.inputs else [])
        return make(model, *rest)

    monkeypatch.setattr(analysis, "_analyse", noted)
    return models
