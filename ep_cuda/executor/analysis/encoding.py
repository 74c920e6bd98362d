"""Writes an analysis in its stored form. Whatever is not known to be plain data is refused."""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Hashable, Iterator
from enum import Enum
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ep_cuda.core.sizes import Expr
from ep_cuda.executor.analysis.analysis import Analysis
from ep_cuda.executor.analysis.constant_folding import RunKernels
from ep_cuda.executor.analysis.on_host import OnHost
from ep_cuda.executor.analysis.stored_arrays import StoredArrays
from ep_cuda.executor.analysis.stored_form import (
    FUNCTIONS,
    PACKAGES,
    Unstorable,
    anchors,
    fingerprint,
    is_data_class,
)
from ep_cuda.executor.analysis.weights import Weights
from ep_cuda.registry.base.declaration import DeclaredSchema
from ep_cuda.registry.base.op import FACTORIES, Op

_ATOMS = str, int, bool, type(None)
_COLLECTIONS = tuple, list, set, frozenset
# Beyond this, reading a list back would take longer than it saves.
_MOST_OBJECTS_IN_ARRAY = 1 << 20
_Row = tuple[Any, ...]  # a tag and objects


def encode(analysis: Analysis, weights: Weights, run: RunKernels) -> tuple[bytes, StoredArrays]:
    """`weights` and `run` are those that it was made with. Raises Unstorable."""
    uploaded = (buffer.contents for buffer in analysis.weights if buffer.contents is not None)
    arrays = StoredArrays(analysis.model.constants.values(), uploaded)
    given = [analysis, weights, run, *anchors(analysis.model)]
    encoder = _Encoder(given, arrays)
    try:
        encoder.number([fingerprint(given[3:]), vars(analysis), vars(weights)])
    except Unstorable:
        raise
    except Exception as error:  # objects in a cycle, say. The session itself is sound.
        raise Unstorable(f"something that raised {error!r:.80}") from error
    return json.dumps(encoder.rows, separators=(",", ":")).encode(), arrays


class _Encoder:
    def __init__(self, given: list[Any], arrays: StoredArrays) -> None:
        self.rows: list[Any] = []
        self._arrays, self._first, self._constants = arrays, len(given), dict(_module_constants())
        self._by_id = {id(thing): number for number, thing in enumerate(given)}
        self._by_value: dict[Hashable, int] = {}
        self._alive = list(given)  # or an id might come to mean something else

    def number(self, thing: Any) -> int:
        """That of its row. What was one object is restored as one."""
        kind: Any = type(thing)
        if kind in _ATOMS:
            return self._shared((kind, thing), thing)
        if (number := self._by_id.get(id(thing))) is None:
            tag, *parts = self._describe(thing)
            row = tag, *map(self.number, parts)
            number = self._shared(row, row) if _is_only_a_value(kind) else self._added(row)
            self._by_id[id(thing)] = number
            self._alive.append(thing)
        return number

    def _added(self, row: Any) -> int:
        self.rows.append(row)
        return self._first + len(self.rows) - 1

    def _shared(self, key: Hashable, row: Any) -> int:
        if key not in self._by_value:
            self._by_value[key] = self._added(row)
        return self._by_value[key]

    def _describe(self, thing: Any) -> _Row:
        kind = type(thing)
        if kind in _COLLECTIONS:
            return kind.__name__, *thing
        if kind is dict:
            return "dict", *thing, *thing.values()
        if where := self._constants.get(id(thing)):
            return "constant", *where
        if kind is Op:
            if thing.key is None or thing.key[0] not in FACTORIES:
                raise Unstorable(f"an entry for {thing.name} that no op_factory made")
            factory, arguments, keywords = thing.key
            return "op", *_name(factory), arguments, keywords
        if is_data_class(kind):
            return _record(thing)
        if kind is np.ndarray:
            return self._array(thing)
        if is_data_class(thing):
            return "class", *_name(thing)
        return _other(thing)

    def _array(self, array: Any) -> _Row:
        if array.dtype != object:
            base, offset, strides = self._arrays.place(array)
            return "array", base, array.dtype, array.shape, offset, strides
        if array.size > _MOST_OBJECTS_IN_ARRAY:
            raise Unstorable("a long array of strings")
        return "objects", array.shape, *array.flat


def _record(thing: Any) -> _Row:
    kind = type(thing)
    if isinstance(thing, Enum):
        return "member", kind, thing.name
    names = kind._fields if isinstance(thing, tuple) else [field.name for field in dataclasses.fields(kind)]
    for name in getattr(thing, "__dict__", ()):
        if name not in names and not isinstance(getattr(kind, name, None), functools.cached_property):
            raise Unstorable(f"a {kind.__name__} with the attribute {name}, which is no field")
    return "named" if isinstance(thing, tuple) else "record", kind, *(getattr(thing, name) for name in names)


def _other(thing: Any) -> _Row:
    kind = type(thing)
    if kind is float:
        return "float", np.float64(thing).tobytes()
    if kind is bytes:
        return "bytes", thing.hex()
    if kind in (range, slice):
        return kind.__name__, thing.start, thing.stop, thing.step
    if kind is Expr:
        return "expression", thing.text, *thing.terms, *thing.terms.values()
    if kind is OnHost:
        return "on host", thing.node, thing.types
    if kind is ir.Value and thing.type is None and thing.shape is None:
        return "value", thing.name
    if kind is ir.Value:
        return "declared value", thing.name, ir.serde.serialize_value(thing).SerializeToString()
    if kind is ir.Node:
        return "node", ir.serde.serialize_node(thing).SerializeToString(), len(thing.outputs)
    if kind is DeclaredSchema and not thing.declaration.registration:
        return "declared schema", thing.domain, thing.name
    if kind is onnx.defs.OpSchema:
        return "schema", thing.name, thing.since_version, thing.domain
    if isinstance(thing, np.dtype) and thing.isnative and thing.type not in (np.str_, np.bytes_, np.void):
        return "dtype", thing.name
    if isinstance(thing, np.generic):
        return "scalar", thing.dtype, thing.tobytes()
    if FUNCTIONS.get(name := getattr(thing, "__name__", "")) is thing:
        return "function", name
    raise Unstorable(f"{thing!r:.80}, a {kind.__name__}")


def _name(thing: type | Callable[..., Any]) -> tuple[str, str]:
    if getattr(sys.modules[thing.__module__], thing.__qualname__, None) is not thing:
        raise Unstorable(f"{thing.__qualname__}, which its module does not list")
    return thing.__module__, thing.__qualname__


@functools.cache
def _is_only_a_value(kind: Any) -> bool:
    """Whether equal ones may become one object."""
    if dataclasses.is_dataclass(kind):
        options = kind.__dataclass_params__  # type: ignore[union-attr]
        return bool(options.frozen and options.eq)
    return issubclass(
        kind, tuple | frozenset | float | bytes | Expr | np.dtype | np.generic | onnx.defs.OpSchema
    )


def _module_constants() -> Iterator[tuple[int, _Row]]:
    """By id: the entries and other records that modules define, which code may recognise by `is`.

    Of the modules that have one, the last yielded counts: that which finished its import first.
    """
    for module in reversed([name for name in list(sys.modules) if name.startswith(PACKAGES)]):
        for name, found in list(vars(sys.modules[module]).items()):
            if name == "OPS":
                yield from ((id(op), (module, name, n, op.name)) for n, op in enumerate(found))
            elif name.isupper() and is_data_class(type(found)):
                yield id(found), (module, name)
