"""What `install` has chosen for the process, and the functions that describe it to clients."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ep_cuda

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
# The release of onnxruntime whose interface this follows. Clients compare it with their minimum.
VERSION = "1.30.0"
# The keywords of ep_cuda.InferenceSession.
DEFAULT_SETTINGS: dict[str, Any] = dict(ep_cuda.InferenceSession.__init__.__kwdefaults__ or {})


@dataclass
class Installed:
    provider: str | None = None  # None leaves the choice to each session's `providers`
    options: Mapping[str, Any] = field(default_factory=dict)  # for ep_cuda.InferenceSession


installed = Installed()


def get_available_providers() -> list[str]:
    """Clients take the first as the place for their own tensors, so it is one that they can reach."""
    if installed.provider == "cpu":
        return [CPU]
    torch_build = getattr(sys.modules.get("torch"), "version", None)
    has_cpu_torch = torch_build is not None and torch_build.cuda is None
    if installed.provider == "emulator" or (installed.provider and has_cpu_torch):
        return [CPU, CUDA]
    return [CUDA, CPU]


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_device() -> str:
    return "GPU" if installed.provider in (None, "cuda") else "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"ep-cuda {ep_cuda.__version__}, with the interface of onnxruntime {VERSION}"


def set_default_logger_severity(severity: int) -> None:
    """No effect: ep-cuda logs nothing, and warns through Python's `warnings`."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """No effect."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: Any = None) -> None:
    """No effect: CuPy finds NVRTC, and no other library is needed."""


def disable_telemetry_events() -> None:
    """No effect: there is no telemetry."""


def enable_telemetry_events() -> None:
    """No effect: there is no telemetry."""
