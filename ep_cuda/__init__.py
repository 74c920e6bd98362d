"""An ONNX runtime for NVIDIA GPUs.

The names below and ep_cuda.backend are the whole public interface. Every other submodule is private.
"""

from ep_cuda.core.errors import Error, FallbackWarning, TuningWarning
from ep_cuda.device.arrays import DeviceArray
from ep_cuda.executor.report import Report
from ep_cuda.session import InferenceSession, ValueInfo

__version__ = "0.1.0"
__all__ = [
    "DeviceArray",
    "Error",
    "FallbackWarning",
    "InferenceSession",
    "Report",
    "TuningWarning",
    "ValueInfo",
]
