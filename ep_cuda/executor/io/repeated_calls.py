"""Spares a call input binding if an earlier one had the same names, dtypes and shapes, and needed none.

That is most of a small model's time in Python, all of it under the GIL. Decoding loops, whose shapes never
repeat, have steady_steps.py instead.
"""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ep_cuda.device.arrays import DeviceArray
from ep_cuda.device.interface import Device
from ep_cuda.executor.io.request import Request

_REMEMBERED = 1024


def signature_of(
    outputs: Sequence[str] | None, feeds: Mapping[str, Any], on_device: object, device: Device
) -> Hashable | None:
    """Of a call that donates nothing. None unless all feeds are plain arrays, on the host or on `device`."""
    if type(on_device) is not bool:
        return None
    parts: list[object] = [tuple(outputs or ()), on_device, *feeds]
    for fed in feeds.values():
        if type(fed) is np.ndarray:
            parts += fed.dtype, fed.shape
        elif type(fed) is DeviceArray and (storage := fed._storage) and storage.device is device:
            if storage.consumers or storage.widened or storage.shared_rows is not None:
                return None
            parts += fed._layout, fed._shape
        else:
            return None
    return tuple(parts)


class RepeatedCalls:
    """It keeps no feed. Threads may share it."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Request, list[str]]] = {}

    def request_for(self, signature: Hashable, feeds: Mapping[str, Any]) -> Request | None:
        known = self._known.get(signature)
        return known[0].with_feeds(list(map(feeds.get, known[1]))) if known else None

    def remember(self, signature: Hashable, request: Request, feeds: Mapping[str, Any]) -> None:
        """Unless binding has changed a feed, or depends on its elements or on earlier calls."""
        analysis, values = request.subgraph.analysis, request.run.values
        names = [port.name for port in analysis.ports]
        if analysis.kv_caches.appends or any(analysis.keyed_inputs) or len(values) != len(names):
            return
        are_checked = any(type(x) is np.ndarray and x.dtype.kind in "bO" for x in values)
        if not are_checked and all(map(operator.is_, values, map(feeds.get, names))):
            if len(self._known) >= _REMEMBERED:
                self.clear()
            self._known[signature] = request.with_feeds([]), names

    def clear(self) -> None:
        self._known.clear()
