"""What encoding.py and decoding.py agree on.

An analysis is stored as a JSON list, in which each row describes one object. A row is a string, an integer, a
boolean or null, or else a list of a tag and the numbers of earlier rows. The first numbers belong to the
*anchors*, which both sides have anyway. No row holds code, or names a function that is not listed for it.
"""

import dataclasses
import hashlib
import operator
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

from ep_cuda.core import sizes
from ep_cuda.graph.ir.model import Model, with_bodies

# Whose records, enums and constants a row may name.
PACKAGES = (
    "ep_cuda.core.",
    "ep_cuda.device.interface",
    "ep_cuda.device.launch",
    "ep_cuda.registry.",
    "ep_cuda.graph.",
    "ep_cuda.executor.analysis.",
)
# Those in symbolic sizes and conditions.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (operator.eq, operator.ne, operator.ge, min, max, sizes._quotient, sizes._other_than_one)
}


class Unstorable(Exception):
    """It could not be restored as it is, so the model is not cached."""


def anchors(model: Model) -> Iterator[Any]:
    """The objects of a loaded model, in an order that each load of the same bytes repeats."""
    yield model
    for node in with_bodies(model.nodes):
        yield from (node, node.original, node.attributes, node.schema, node.bodies)
        yield from (*node.inputs, *node.captured, *node.outputs, node.inputs, node.outputs)
        for body in node.bodies.values():
            yield from (body, *body.inputs, *body.outputs)
    for port in (*model.inputs.values(), *model.outputs.values()):
        yield from (port, port.value)
    yield from (*model.constants, *model.constants.values())


def fingerprint(found: list[Any]) -> str:
    """Tells if that order has changed after all."""
    names = [getattr(thing, "name", None) for thing in found]
    return hashlib.sha256(repr(names).encode()).hexdigest()


def is_data_class(kind: object) -> bool:
    """Whether it is one of our dataclasses, named tuples or enums."""
    return (
        isinstance(kind, type)
        and kind.__module__.startswith(PACKAGES)
        and (dataclasses.is_dataclass(kind) or issubclass(kind, Enum) or hasattr(kind, "_fields"))
    )
