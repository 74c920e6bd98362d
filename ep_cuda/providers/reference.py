"""onnx.reference, with the ops replaced where it departs from the specification or from our numeric rules."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops.op_batch_normalization import BatchNormalization_14
from onnx.reference.ops.op_dequantize_linear import DequantizeLinear_25
from onnx.reference.ops.op_layer_normalization import LayerNormalization as ReferenceLayerNormalization

from ep_cuda.core.dtypes import FLOAT32, INTEGERS, Array
from ep_cuda.providers.ml import ML_OPS
from ep_cuda.providers.reference_control import Loop, Scan, SequenceMap
from ep_cuda.providers.reference_indices import CHECKED_OPS
from ep_cuda.providers.reference_recurrent import RECURRENT_OPS
from ep_cuda.providers.reference_resize import Resize


class SequenceInsert(OpRun):
    """The reference prepends at position n, and divides by zero on an empty sequence."""

    def _run(self, sequence: list[Array], tensor: Array, position: Array | None = None) -> tuple[list[Array]]:
        at = len(sequence) if position is None else position.item()
        if abs(at) > len(sequence):
            raise ValueError(f"position {at} is out of range for a sequence of {len(sequence)}")
        return ([*sequence[:at], tensor, *sequence[at:]],)


class Optional(OpRun):
    """The reference wraps the value in a list, which its other optional ops do not expect."""

    def _run(self, value: Any = None, **attributes: Any) -> tuple[Any]:
        return (value,)

    def _check_and_fix_outputs(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        return results  # the check refuses None


class Identity(Optional):
    """The reference cannot pass an empty optional on."""


class Shrink(OpRun):
    """The reference computes integers through floats."""

    def _run(self, x: Array, bias: float, lambd: float) -> tuple[Array]:
        if x.dtype not in INTEGERS:
            wide = x.astype(np.promote_types(x.dtype, FLOAT32))
            shrunk = np.where(wide < -lambd, wide + bias, np.where(wide > lambd, wide - bias, 0))
            return (shrunk.astype(x.dtype),)
        shift, edge = Fraction(float(bias)), float(lambd)
        exact = [
            math.trunc(n + shift if n < -edge else n - shift if n > edge else 0) for n in x.ravel().tolist()
        ]
        return (np.array([n % 2**64 for n in exact], np.uint64).astype(x.dtype).reshape(x.shape),)


class LayerNormalization(ReferenceLayerNormalization):
    """The reference ignores stash_type, so squares of float16 overflow."""

    def _run(self, x: Array, *parameters: Array | None, **attributes: Any) -> tuple[Array, ...]:  # type: ignore[override]
        wide = np.promote_types(x.dtype, FLOAT32)
        widened = [None if array is None else array.astype(wide) for array in (x, *parameters)]
        y, mean, inverse_deviation = super()._run(*widened, **attributes)  # type: ignore[no-untyped-call]
        return y.astype(x.dtype), mean.astype(FLOAT32), inverse_deviation.astype(FLOAT32)


class BatchNormalization(BatchNormalization_14):
    """Before opset 14, the reference takes a node with a momentum to be training."""

    def _run(self, x: Array, *parameters: Array, **attributes: Any) -> Any:
        options = {name: attributes[name] for name in ("epsilon", "momentum", "training_mode")}
        options["training_mode"] |= sum(map(bool, self.onnx_node.output)) > 1
        return super()._run(x, *parameters, **options)  # type: ignore[no-untyped-call]


class DequantizeLinear(DequantizeLinear_25):
    """The reference lacks the opsets before 19, which the later ones only extend."""


class Flatten(OpRun):
    """The reference fails on an empty tensor."""

    def _run(self, x: Array, axis: int) -> tuple[Array]:
        return (x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),)


class GatherElements(OpRun):
    """Before onnx 1.24, the reference fails on a negative axis."""

    def _run(self, x: Array, indices: Array, axis: int) -> tuple[Array]:
        reached = tuple(slice(None if a == axis % x.ndim else size) for a, size in enumerate(indices.shape))
        return (np.take_along_axis(x[reached], indices, axis),)


class _AlongRows(OpRun):
    """The reference misses that before opset 13 these span every axis from `axis` on, which defaults to 1."""

    def _run(self, x: Array, **_: Any) -> tuple[Array]:
        spans_the_rest = self.run_params["opsets"][""] < 13
        axis = next((a.i for a in self.onnx_node.attribute), 1 if spans_the_rest else -1) % x.ndim
        rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])) if spans_the_rest else x
        rows = np.moveaxis(rows.astype(np.promote_types(x.dtype, FLOAT32)), axis, -1)
        result = np.moveaxis(self._each(rows) if x.size else rows, -1, axis)
        return (result.reshape(x.shape).astype(x.dtype),)

    def _each(self, rows: Array) -> Any:
        raise NotImplementedError


class LogSoftmax(_AlongRows):
    def _each(self, rows: Array) -> Any:
        shifted = rows - rows.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


class Softmax(_AlongRows):
    def _each(self, rows: Array) -> Any:
        powers = np.exp(rows - rows.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)


class Hardmax(_AlongRows):
    def _each(self, rows: Array) -> Any:
        return np.arange(rows.shape[-1]) == rows.argmax(-1, keepdims=True)


class AveragePool(OpRun):
    """The reference misreads uneven pads in ceil mode."""

    def _run(self, x: Array, **attributes: Any) -> tuple[Array]:
        mean, rank = x.astype(np.promote_types(x.dtype, FLOAT32)), x.ndim - 2
        pads, auto_pad = attributes.get("pads") or [0] * 2 * rank, attributes.get("auto_pad") or "NOTSET"
        strides, dilations = (attributes.get(name) or [1] * rank for name in ("strides", "dilations"))
        # A window is a box, so its mean is a mean of means, one axis after another.
        for axis, (size, taps) in enumerate(zip(x.shape[2:], attributes["kernel_shape"], strict=True)):
            stride, span = strides[axis], (taps - 1) * dilations[axis] + 1
            before, after = (pads[axis], pads[axis + rank]) if auto_pad == "NOTSET" else (0, 0)
            if auto_pad.startswith("SAME"):
                total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
                before = (total + (auto_pad == "SAME_LOWER")) // 2
                after = total - before
            last_start = size + after - span
            if attributes.get("ceil_mode") and auto_pad == "NOTSET":
                last_start = max(last_start, min(last_start + stride - 1, size - 1))
            positions = np.arange(-before, last_start + 1, stride)[:, None] + np.arange(
                0, span, dilations[axis]
            )
            inside = (positions >= 0) & (positions < size)
            counted = positions < size + after if attributes.get("count_include_pad") else inside
            windows = np.moveaxis(mean, axis + 2, -1)[..., positions.clip(0, size - 1)]
            mean = np.moveaxis(np.where(inside, windows, 0).sum(-1) / counted.sum(-1), -1, axis + 2)
        return (mean.astype(x.dtype),)


_REPLACEMENTS: list[type[OpRun]] = [
    AveragePool,
    BatchNormalization,
    DequantizeLinear,
    Flatten,
    GatherElements,
    Hardmax,
    Identity,
    LayerNormalization,
    LogSoftmax,
    Loop,
    Optional,
    Resize,
    Scan,
    SequenceInsert,
    SequenceMap,
    Shrink,
    Softmax,
    *CHECKED_OPS,
    *ML_OPS,
    *RECURRENT_OPS,
]


class Evaluator(ReferenceEvaluator):
    """Subgraphs and function bodies are given evaluators of the same class, and so the same replacements."""

    replacements: Sequence[type[OpRun]] = _REPLACEMENTS

    def __init__(self, proto: Any, **options: Any) -> None:
        options["new_ops"] = list(self.replacements)
        super().__init__(proto, **options)


def evaluator_class(nodes: Sequence[tuple[onnx.NodeProto, Callable[..., list[Any]]]]) -> type[Evaluator]:
    """One that also computes these nodes, whose ops the reference does not know, each with its function."""
    if not nodes:
        return Evaluator

    class Declared(Optional):
        op_schema = None  # whatever standard op has the same name

        def _run(self, *inputs: Any, **attributes: Any) -> Any:
            return tuple(next(function for proto, function in nodes if proto == self.onnx_node)(*inputs))

    names = dict.fromkeys((proto.domain, proto.op_type) for proto, _ in nodes)
    ops = [type(name, (Declared,), {"op_domain": domain}) for domain, name in names]
    return type("Evaluator", (Evaluator,), {"replacements": [*_REPLACEMENTS, *ops]})
