"""An ONNX runtime for NVIDIA GPUs.

The names below, ep_cuda.ort, ep_cuda.ray and ep_cuda.backend are the whole public interface. Every other
submodule is private.
"""

import concurrent.futures.thread  # noqa: F401  (a thread that outlives the main one could not import it)
import importlib
from typing import TYPE_CHECKING, Any

from ep_cuda.core.errors import Error, FallbackWarning, FatalDeviceError, OutOfMemoryError, TuningWarning

if TYPE_CHECKING:
    from ep_cuda.custom import register_op
    from ep_cuda.device.arrays import DeviceArray
    from ep_cuda.executor.async_runs import RunFuture
    from ep_cuda.executor.report.report import Report
    from ep_cuda.generation.api import Generation, generate
    from ep_cuda.registry.custom.launches import Launch
    from ep_cuda.session import InferenceSession, ValueInfo

__version__ = "0.1.0"
__all__ = [
    "DeviceArray",
    "Error",
    "FallbackWarning",
    "FatalDeviceError",
    "Generation",
    "InferenceSession",
    "Launch",
    "OutOfMemoryError",
    "Report",
    "RunFuture",
    "TuningWarning",
    "ValueInfo",
    "generate",
    "register_op",
]
# Imported on first use, so that the command starts at once, and its doctor starts whatever is broken.
_HOMES = {
    "DeviceArray": "device.arrays",
    "Generation": "generation.api",
    "InferenceSession": "session",
    "Launch": "registry.custom.launches",
    "Report": "executor.report.report",
    "RunFuture": "executor.async_runs",
    "ValueInfo": "session",
    "generate": "generation.api",
    "register_op": "custom",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("backend", "ort", "ray"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = found = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
