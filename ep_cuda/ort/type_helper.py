"""Stands for onnxruntime.transformers.io_binding_helper where the real package is not installed."""

import importlib
from typing import Any

from ep_cuda.core.dtypes import ONNX_CODES, DType, ValueType
from ep_cuda.ort.exceptions import bad_argument

_DTYPES = {str(ValueType(dtype)): dtype for dtype in ONNX_CODES}


class TypeHelper:
    """From type strings such as tensor(float)."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _dtype(ort_type).type

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return ONNX_CODES[_dtype(ort_type)]

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        torch, name = importlib.import_module("torch"), _dtype(ort_type).name
        if not hasattr(torch, name):
            raise bad_argument(f"PyTorch has no dtype for {ort_type}.", ValueError)
        return getattr(torch, name)

    @staticmethod
    def get_io_numpy_type_map(ort_session: Any) -> dict[str, Any]:
        ports = (*ort_session.get_inputs(), *ort_session.get_outputs())
        return {port.name: _dtype(port.type).type for port in ports}


def _dtype(ort_type: str) -> DType:
    if ort_type not in _DTYPES:
        raise bad_argument(f"{ort_type!r} is not the type of a tensor.", ValueError)
    return _DTYPES[ort_type]
