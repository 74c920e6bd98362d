"""The CPU provider: NumPy and onnx.reference, node by node."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir

from ep_cuda.core.dtypes import INDICES, ONNX_CODES, STRING, ValueType
from ep_cuda.core.errors import InputError, ModelError, OutOfMemoryError, printable
from ep_cuda.core.limits import MOST_PER_AXIS
from ep_cuda.core.sizes import DependsOnData, Expr, Outline, Size
from ep_cuda.graph.analysis.definitions import declaration_of, declared_nodes, declared_types, defining_model
from ep_cuda.graph.ir.facts import Fact, Origin, blaming
from ep_cuda.graph.ir.model import HostFunction, Node, declared_type, with_bodies
from ep_cuda.graph.load.protos import scopes, subgraphs
from ep_cuda.providers.interface import HostProvider
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.declaration import MICROSOFT, Declaration
from ep_cuda.registry.base.function_builder import FUNCTION_OPSET
from ep_cuda.registry.contrib.text import tokenizer_has_patterns

_INFERENCE_ERRORS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    RuntimeError,
    ValueError,
)


class CpuProvider(HostProvider):
    def __init__(self, opsets: Mapping[str, int], memory_limit: int | None = None) -> None:
        self._opsets, self.memory_limit = dict(opsets), memory_limit

    def output_types(self, node: Node, types: Mapping[ir.Value, ValueType]) -> list[ValueType]:
        if declaration := declaration_of(node):
            dtypes = [None if value is None else types[value].dtype for value in node.inputs]
            return declared_types(node, declaration, dtypes)
        inferred = [ValueType(None)] * len(node.outputs)
        if all(types[value].dtype is not None for value in node.reads):
            try:
                protos = self._infer(node, {value: types[value].to_proto() for value in node.reads})
                inferred = [ValueType.from_proto(proto) for proto in protos]
            except _INFERENCE_ERRORS as error:
                # Some ops, also in subgraphs, insist on shapes, which are not known yet.
                is_about_types = "[TypeInferenceError]" in str(error) and not node.bodies
                if is_about_types or not isinstance(error, onnx.shape_inference.InferenceError):
                    raise ModelError(
                        f"The types at {node.label} are not valid: {printable(str(error))}"
                    ) from None
        return [
            found if found.dtype is not None else declared_type(value)
            for found, value in zip(inferred, node.outputs, strict=True)
        ]

    def outlines(self, node: Node, facts: Mapping[ir.Value, Fact]) -> list[Outline | None]:
        shapes = {value: facts[value].likely_shape for value in node.reads}
        if all(shape is None for shape in shapes.values()) or any(facts[v].dtype is None for v in shapes):
            return []
        symbolic = {
            size.text: size for shape in shapes.values() for size in shape or () if type(size) is Expr
        }
        types = {
            value: facts[value].type.to_proto(
                None if shape is None else tuple(n.text if isinstance(n, Expr) else n for n in shape)
            )
            for value, shape in shapes.items()
        }
        arrays = {value: data for value in shapes if (data := facts[value].data) is not None}
        lists = {v: x for v, x in arrays.items() if x.dtype in INDICES and x.size <= MOST_PER_AXIS}
        try:
            protos = self._infer(node, types, lists)
        except _INFERENCE_ERRORS:
            return []

        def size(found: onnx.TensorShapeProto.Dimension) -> Size | None:
            is_number = found.HasField("dim_value") and found.dim_value >= 0
            return found.dim_value if is_number else symbolic.get(found.dim_param)

        tensors = (proto.tensor_type for proto in protos)
        return [tuple(map(size, found.shape.dim)) if found.HasField("shape") else None for found in tensors]

    def predict(self, node: Node, values: Mapping[ir.Value, Any]) -> list[Any]:
        arrays = {value: values[value] for value in node.reads}
        if node.captured or not all(
            isinstance(a, np.ndarray) and a.dtype in ONNX_CODES for a in arrays.values()
        ):
            raise DependsOnData
        try:
            protos = self._infer(node, {v: ValueType(a.dtype).to_proto(a.shape) for v, a in arrays.items()})
        except _INFERENCE_ERRORS as error:
            raise DependsOnData from error
        stand_ins = []
        for proto in protos:
            found, sizes = ValueType.from_proto(proto), proto.tensor_type.shape.dim
            is_known = proto.tensor_type.HasField("shape") and all(
                size.HasField("dim_value") for size in sizes
            )
            if not (found.is_tensor and is_known and all(size.dim_value >= 0 for size in sizes)):
                raise DependsOnData
            stand_ins.append(np.broadcast_to(np.zeros((), found.dtype), [size.dim_value for size in sizes]))
        return stand_ins

    def prepare(self, node: Node, types: Mapping[ir.Value, ValueType]) -> HostFunction:
        # Imported here because it takes a while, and a model that runs wholly on the device never needs it.
        from ep_cuda.providers.cpu.reference import Evaluator, declared_ops

        for found in with_bodies([node]):
            _check_for_re2(found)
        declared = {
            found: _declared_function(found, declaration) for found, declaration in declared_nodes([node])
        }
        if function := declared.get(node):
            return lambda values: function(*(value and values[value] for value in node.inputs))
        nested = [(self._proto(found), function) for found, function in declared.items() if function]

        def declare(value: ir.Value) -> onnx.ValueInfoProto:
            return onnx.helper.make_value_info(value.name or "", types[value].to_proto())

        reads, named = list(dict.fromkeys(node.reads)), [value for value in node.outputs if value.name]
        graph = onnx.helper.make_graph(
            [self._proto(node)], "node", list(map(declare, reads)), list(map(declare, named))
        )
        try:
            evaluator = Evaluator(graph, declared_ops(nested), opsets=self._opsets_of(node))
        # onnx.reference raises what it pleases, here and below.
        except Exception as error:
            op = printable(
                f"{node.domain or 'ai.onnx'}::{node.op_type} (opset {self._opsets.get(node.domain)})"
            )
            cause = str(error).partition(" in\n")[0]  # the ops that it does know would follow
            raise ModelError(
                f"Cannot run {node.label}: {op} has no CUDA kernel, and the CPU provider cannot compute it "
                f"({printable(cause[:160])}). Export the model without it."
            ) from error

        return lambda values: _evaluate(node, evaluator, {v.name or "": values[v] for v in reads}, types)

    def _opsets_of(self, node: Node) -> dict[str, int]:
        """A node that comes from a definition may be newer than the model."""
        return self._opsets | {node.domain: max(self._opsets.get(node.domain, 0), node.version)}

    def _proto(self, node: Node) -> onnx.NodeProto:
        proto = ir.serde.serialize_node(node.original)
        proto.domain = node.domain
        return proto

    def _infer(
        self, node: Node, types: Mapping[ir.Value, onnx.TypeProto], constants: Mapping[ir.Value, Any] = {}
    ) -> list[onnx.TypeProto]:
        inferred: dict[str, onnx.TypeProto] = {}
        if node.schema is not None:
            # A pass may have given the node other inputs than those that its proto names.
            named = [*zip(node.original.inputs, node.inputs, strict=True), *((v, v) for v in node.captured)]
            infer = functools.partial(
                onnx.shape_inference.infer_node_outputs,
                node.schema,
                input_types={old.name or "": types[new] for old, new in named if old and new},
                input_data={
                    old.name or "": onnx.numpy_helper.from_array(constants[new])
                    for old, new in named
                    if old and new and new in constants
                },
                opset_imports=[onnx.helper.make_opsetid(*opset) for opset in self._opsets_of(node).items()],
            )
            if node.bodies:
                # A ValueError comes where a body returns its input, which leaves that output without a type.
                with contextlib.suppress(ValueError, *_INFERENCE_ERRORS):
                    inferred = infer(_undeclared(self._proto(node)))
            found = (inferred.get(value.name or "", onnx.TypeProto()) for value in node.outputs if value.name)
            if not all(ValueType.from_proto(proto).dtype is not None for proto in found):
                inferred = infer(self._proto(node))
        return [inferred.get(value.name or "", onnx.TypeProto()) for value in node.outputs]


def _check_for_re2(node: Node) -> None:
    """It is imported on first use, so a run would otherwise be the first to miss it."""
    op = node.domain, node.op_type
    if op == ("", "RegexFullMatch") or (
        op == (MICROSOFT, "Tokenizer") and tokenizer_has_patterns(node.attributes)
    ):
        try:
            importlib.import_module("re2")
        except ImportError as error:
            raise ModelError(
                f"Cannot run {node.label}: its regular expressions need RE2 ({error}). "
                "Install the package google-re2."
            ) from error


def _undeclared(node: onnx.NodeProto) -> onnx.NodeProto:
    """Without what its subgraphs declare of their values, which may be stale."""
    for scope, _ in scopes(*subgraphs(node)):
        graph = cast(onnx.GraphProto, scope)
        graph.ClearField("value_info")
        for port in (*graph.input, *graph.output):
            port.ClearField("type")
    return node


def _declared_function(node: Node, declaration: Declaration) -> Callable[..., list[Any]] | None:
    """From the node's inputs, with None for those omitted, to its outputs."""
    if declaration.define or declaration.compute:
        return functools.partial(_compute_declared, node, declaration)
    if declaration.registration:
        raise ModelError(
            f"Cannot run {node.label} on the CPU: its op was registered without a reference. "
            'Pass reference= to ep_cuda.register_op, or use provider="emulator".'
        )
    return None


def _compute_declared(node: Node, declaration: Declaration, *arrays: Any) -> list[Any]:
    from ep_cuda.providers.cpu.reference import Evaluator

    facts = [None if a is None else Fact(ValueType(a.dtype), Origin.DATA, a.shape, a) for a in arrays]
    types = declared_types(node, declaration, [fact.dtype if fact else None for fact in facts])
    with blaming(node.label, InputError):
        if declaration.compute:
            names = [value.name or "" for value in node.outputs]
            return list(declaration.compute(Call(node.op_type, node.version, node.attributes, facts, names)))
        graph = defining_model(node, declaration, facts).graph
    feeds = dict(zip((port.name for port in graph.input), (a for a in arrays if a is not None), strict=True))
    evaluator = Evaluator(graph, opsets={"": FUNCTION_OPSET})
    return _evaluate(node, evaluator, feeds, dict(zip(node.outputs, types, strict=True)))


def _evaluate(
    node: Node, evaluator: Any, feeds: Mapping[str, Any], types: Mapping[ir.Value, ValueType]
) -> list[Any]:
    try:
        with np.errstate(all="ignore"):
            results = evaluator.run(None, feeds)
        by_value = dict(zip((value for value in node.outputs if value.name), results, strict=True))
        return [_as_declared(by_value[v], types[v]) if v.name else None for v in node.outputs]
    except MemoryError as error:
        raise OutOfMemoryError(f"The host ran out of memory at {node.label}. Use smaller sizes.") from error
    except Exception as error:
        cause: BaseException = error
        while type(cause) is TypeError and cause.__cause__:  # the reference blames types for any fault
            cause = cause.__cause__
        raise InputError(f"The CPU provider failed at {node.label}: {printable(str(cause))}") from error


def _as_declared(result: Any, declared: ValueType) -> Any:
    """The reference sometimes returns scalars, or widens a dtype. A masked array holds only defaults."""
    if result is None and declared.is_tensor:
        raise ValueError("it gave no value for one of its outputs")
    if isinstance(result, np.ma.MaskedArray):
        return np.full(result.shape, "" if declared.dtype == STRING else 0, declared.dtype)
    if result is None or declared.dtype is None:
        return np.asarray(result) if isinstance(result, np.generic) else result
    if declared.sequence:
        return [np.asarray(item, declared.dtype) for item in result]
    return np.asarray(result, declared.dtype)
