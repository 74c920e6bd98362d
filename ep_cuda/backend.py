"""The standard `onnx.backend` interface. The module itself serves as the backend:

    outputs = ep_cuda.backend.prepare(model, "CUDA").run([x])

The device "CUDA" or "CUDA:1" is a GPU, and "CPU" runs the same kernels on the emulator.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from ep_cuda.core.errors import Error, InputError
from ep_cuda.session import InferenceSession

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _PreparedModel(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._input_names = [info.name for info in session.get_inputs()]
        self._outputs = namedtupledict("Outputs", [info.name for info in session.get_outputs()])

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the order of the model's inputs, or the only input's array."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(self._input_names):
                raise InputError(f"The model's inputs are {self._input_names}, but {len(values)} were given.")
            inputs = dict(zip(self._input_names, values, strict=True))
        return self._outputs(*self._session.run(None, inputs))


def prepare(model: onnx.ModelProto, device: str = "CUDA", **options: Any) -> BackendRep:
    """`options` are those of InferenceSession."""
    named = re.fullmatch(r"CPU|CUDA(?::(\d+))?", device)
    if named is None:
        raise InputError(f'device must be "CUDA", "CUDA:<number>" or "CPU", not {device!r}.')
    placement: dict[str, Any] = {
        "provider": "emulator" if device == "CPU" else "cuda",
        "device_id": int(named[1] or 0),
    }
    # ONNX's test runner passes a case's tolerances on as options.
    options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
    return _PreparedModel(InferenceSession(model, **placement | options))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CUDA", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CUDA",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """`inputs` has a value for each input that the node does not omit."""
    names = [name for name in node.input if name]
    if len(inputs) != len(names):
        raise InputError(f"The node's inputs are {names}, but {len(inputs)} were given.")
    feeds = dict(inputs) if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
    graph = onnx.helper.make_graph(
        [node],
        "node",
        [_declare(name, value) for name, value in feeds.items()],
        [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    newest = onnx.defs.get_schema(node.op_type, node.domain).since_version if opset_version is None else 0
    opset = onnx.helper.make_opsetid(node.domain, opset_version or newest)
    return run_model(onnx.helper.make_model(graph, opset_imports=[opset]), feeds, device, **options)


def supports_device(device: str) -> bool:
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ())
    try:
        prepare(onnx.helper.make_model(onnx.helper.make_graph([], "probe", [x], [x])), device)
    except Error:
        return False
    return True


is_compatible = Backend.is_compatible


def _declare(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        code = onnx.helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return onnx.helper.make_tensor_sequence_value_info(name, code, None)
    array = np.asarray(value)
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
    )
