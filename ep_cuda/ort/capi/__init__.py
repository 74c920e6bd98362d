"""The inner modules of onnxruntime from which clients import its classes and exceptions."""

from ep_cuda.ort.capi import onnxruntime_inference_collection, onnxruntime_pybind11_state

_pybind_state = onnxruntime_pybind11_state
__all__ = ["onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
