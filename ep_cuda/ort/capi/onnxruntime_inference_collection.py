"""Where onnxruntime defines its Python classes."""

from ep_cuda.ort.binding import IOBinding
from ep_cuda.ort.session import InferenceSession
from ep_cuda.ort.values import OrtValue

Session = InferenceSession
__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
