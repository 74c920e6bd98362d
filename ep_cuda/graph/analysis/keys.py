"""Hash keys for attributes, constants and entries, by which passes find nodes that do the same."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from ep_cuda.core.sizes import Expr
from ep_cuda.registry.base.op import Op

# Comparing weights would cost more than it finds.
_MOST_COMPARED_ELEMENTS = 4096


def exact_key(thing: Any) -> tuple[type, Hashable]:
    """Equal only for what is surely the same. `==` will not do: it confuses 0.0 with -0.0, and 1 with 1.0."""
    content: Hashable = id(thing)
    if isinstance(thing, (int, str, bytes, frozenset, np.dtype)):
        content = thing
    elif isinstance(thing, (tuple, list, dict)):
        content = tuple(map(exact_key, thing.items() if isinstance(thing, dict) else thing))
    elif isinstance(thing, Expr):
        content = thing.text
    elif isinstance(thing, Op):
        content = content if thing.key is None else (thing.name, exact_key(thing.key))
    elif isinstance(thing, (float, np.generic, np.ndarray)):
        if (array := np.asarray(thing)).size <= _MOST_COMPARED_ELEMENTS:
            elements = exact_key(array.tolist()) if array.dtype == object else array.tobytes()
            content = array.dtype, array.shape, elements
    elif (names := _frozen_fields(thing.__class__)) is not None:
        content = tuple([exact_key(getattr(thing, name)) for name in names])
    return type(thing), content


@functools.cache
def _frozen_fields(kind: Any) -> list[str] | None:
    is_frozen = hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.frozen
    return [field.name for field in dataclasses.fields(kind)] if is_frozen else None
