"""An ONNX runtime for NVIDIA GPUs."""

from ep_cuda.core.errors import Error

__version__ = "0.1.0"
__all__ = ["Error"]
