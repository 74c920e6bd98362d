"""Reads an analysis back from its stored form.

Records are filled in without running any code of their classes, and entries are made by FACTORIES alone.
"""

import dataclasses
import functools
import importlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ep_cuda.core.dtypes import Array
from ep_cuda.core.sizes import Expr
from ep_cuda.core.tensor import Buffer, next_serial
from ep_cuda.executor.analysis.analysis import Analysis
from ep_cuda.executor.analysis.constant_folding import RunKernels
from ep_cuda.executor.analysis.on_host import OnHost
from ep_cuda.executor.analysis.stored_arrays import array_at
from ep_cuda.executor.analysis.stored_form import FUNCTIONS, PACKAGES, anchors, fingerprint, is_data_class
from ep_cuda.executor.analysis.weights import Weights
from ep_cuda.graph.ir.model import Model
from ep_cuda.providers.interface import HostProvider
from ep_cuda.registry.base.op import FACTORIES
from ep_cuda.registry.base.table import declarations


def decode(
    table: bytes, data: Array, model: Model, weights: Weights, run: RunKernels, host_provider: HostProvider
) -> Analysis:
    """Also fills `weights`, unless it raises: a table that does not fit may raise anything."""
    builders = dict(_BUILDERS)
    builders["array"] = lambda base, *place: array_at(data if base is None else base, *place)
    builders["on host"] = lambda node, types: OnHost(node, types, host_provider)
    analysis = object.__new__(Analysis)
    things: list[Any] = [analysis, weights, run, *anchors(model)]
    expected, thing_at = fingerprint(things[3:]), things.__getitem__
    for row in json.loads(table):
        things.append(builders[row[0]](*map(thing_at, row[1:])) if type(row) is list else row)
    found, of_analysis, of_weights = things[-1]
    _require(found == expected)
    vars(analysis).update(of_analysis)
    vars(weights).update(of_weights)
    return analysis


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("The stored analysis does not fit this model or this version.")


def _member_of(module: str, name: str) -> Any:
    _require(module.startswith(PACKAGES))
    return vars(importlib.import_module(module))[name]


def _class(module: str, name: str) -> Any:
    _require(is_data_class(found := _member_of(module, name)))
    return found


def _constant(module: str, name: str, position: int | None = None, op_type: str = "") -> Any:
    found = _member_of(module, name) if position is None else _member_of(module, name)[position]
    _require(is_data_class(type(found)) and (position is None or found.name == op_type))
    return found


def _op(module: str, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    _require((factory := _member_of(module, name)) in FACTORIES)
    return factory(*arguments, **keywords)


@functools.cache
def _fields(kind: Any) -> list[str]:
    _require(is_data_class(kind))
    return [field.name for field in dataclasses.fields(kind)]


def _record(kind: Any, *values: Any) -> Any:
    names, record = _fields(kind), object.__new__(kind)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(record, name, value)
    if kind is Buffer:
        object.__setattr__(record, "serial", next_serial())
    return record


def _dict(*items: Any) -> dict[Any, Any]:
    half = len(items) // 2
    return dict(zip(items[:half], items[half:], strict=True))


def _expression(text: str, *terms: Any) -> Expr:
    size = object.__new__(Expr)
    size.text, size.terms = text, _dict(*terms)
    return size


def _declared_value(name: str | None, proto: bytes) -> ir.Value:
    return ir.serde.deserialize_value_info_proto(onnx.ValueInfoProto.FromString(proto), ir.Value(name=name))


def _node(serialised: bytes, output_count: int) -> ir.Node:
    """One of a function's body. Only its attributes and the names of its values are ever read."""
    proto = onnx.NodeProto.FromString(serialised)
    proto.output.extend([""] * (output_count - len(proto.output)))
    return ir.Node(
        proto.domain,
        proto.op_type,
        [ir.Value(name=name) if name else None for name in proto.input],
        list(map(ir.serde.deserialize_attribute, proto.attribute)),
        outputs=[ir.Value(name=name) for name in proto.output],
        name=proto.name or None,
    )


_BUILDERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "dict": _dict,
    "range": range,
    "slice": slice,
    "bytes": bytes.fromhex,
    "float": lambda data: float(np.frombuffer(data)[0]),
    "dtype": np.dtype,
    "scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
    "objects": lambda shape, *items: np.fromiter(items, object, len(items)).reshape(shape),
    "class": _class,
    "record": _record,
    "named": lambda kind, *values: tuple.__new__(kind, values),
    "member": lambda kind, name: kind[name],
    "constant": _constant,
    "op": _op,
    "function": FUNCTIONS.__getitem__,
    "expression": _expression,
    "value": lambda name: ir.Value(name=name),
    "declared value": _declared_value,
    "node": _node,
    "schema": onnx.defs.get_schema,
    "declared schema": lambda domain, name: declarations()[domain, name].schema,
}
