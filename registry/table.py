"""Finds the entry for a node. Each module of the registry lists its entries in OPS."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ep_cuda.registry.call import Call
from ep_cuda.registry.declaration import Declaration
from ep_cuda.registry.op import Op


@functools.cache
def entries() -> dict[tuple[str, str], list[Op]]:
    """By domain and name."""
    found: dict[tuple[str, str], list[Op]] = {}
    for op in _listed("OPS"):
        found.setdefault((op.domain, op.name), []).append(op)
    return found


@functools.cache
def declarations() -> dict[tuple[str, str], Declaration]:
    """By domain and name."""
    return {(found.domain, found.name): found for found in _listed("DECLARATIONS")}


def _listed(name: str) -> Iterator[Any]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        yield from getattr(importlib.import_module(f"{__package__}.{module.name}"), name, ())


def find_entry(domain: str, call: Call) -> Op | str:
    """The entry that fits the call, or else the reason why there is none."""
    candidates = entries().get((domain, call.op_type))
    if not candidates:
        return "no kernel"
    candidates = [op for op in candidates if op.since <= call.version <= op.until]
    if not candidates:
        return f"no kernel for opset {call.version}"
    for op in candidates:
        dtypes_fit = all(
            value is None or value.dtype in op.dtypes[min(index, len(op.dtypes) - 1)]
            for index, value in enumerate(call.inputs)
        )
        if dtypes_fit and (op.accepts is None or op.accepts(call)):
            return op
    return "no kernel for these types"
