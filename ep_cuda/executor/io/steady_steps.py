"""Spares the steps of a decoding loop most of input binding, which takes time for each of dozens of caches.

A step whose feeds differ from an earlier one's only in the caches' length would pass the same checks and get
the same key. So it is only compared with that one. Any other call is bound in full, which reports its errors.
"""

import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ep_cuda.core.dtypes import STRING
from ep_cuda.device.arrays import DeviceArray
from ep_cuda.device.interface import Device, Memory
from ep_cuda.executor.io.request import Request
from ep_cuda.graph.load.tensors import with_plain_truths


class Names(NamedTuple):
    """All of a call but the values of its feeds."""

    outputs: tuple[str, ...]
    feeds: tuple[str, ...]
    donated: frozenset[str]
    staying: bool | frozenset[str]


def names_of(
    outputs: Sequence[str] | None,
    feeds: Mapping[str, Any],
    donate: Collection[str],
    on_device: bool | Collection[str],
) -> Names | None:
    try:
        staying = on_device if isinstance(on_device, bool) else frozenset(on_device)
        return Names(tuple(outputs or ()), tuple(feeds), frozenset(donate), staying)
    except TypeError:
        return None  # one is no name


class SteadyStep:
    """What was found of one step's feeds. It keeps none of them, so their memory goes when they do."""

    def __init__(
        self, names: Names, request: Request, lengths: range, device: Device, holds_halves: bool
    ) -> None:
        """`request` must be one that `can_recur`. Its program serves `lengths`."""
        analysis, values, growth = request.subgraph.analysis, request.run.values, request.growth
        assert growth is not None
        self.names, self.holds_halves, self._lengths, self._device = names, holds_halves, lengths, device
        self._request, self._ports = request.with_feeds([], 0), [port.name for port in analysis.ports]
        self._first, length, axes = growth.appends[0], growth.cache.length, growth.cache.axes
        self._first_layout = values[self._first.port]._layout

        self._on_device = [n for n, value in enumerate(values) if type(value) is DeviceArray]
        self._layouts = [values[n]._layout for n in self._on_device]
        self._widened = [values[n]._storage.widened for n in self._on_device]
        self._on_host = [(n, value.dtype) for n, value in enumerate(values) if type(value) is np.ndarray]
        self._counts = [(n, values[n].item() - length) for n in axes if None in axes[n]]
        self._elements = [
            (n, values[n].tobytes())
            for n, _ in self._on_host
            if analysis.keyed_inputs[n] and None not in axes.get(n, ())
        ]
        # Most caches are alike, so each kind of shape is worked out once.
        kinds: dict[Hashable, int] = {}
        self._kinds: list[int] = []
        self._sizes: list[list[tuple[int, bool]]] = []  # at a length of 0, and whether each grows with it
        for n, value in enumerate(values):
            growing = tuple(axes.get(n, ()))
            self._kinds.append(kind := kinds.setdefault((value.shape, growing), len(kinds)))
            if kind == len(self._sizes):
                sizes = enumerate(value.shape)
                self._sizes.append([(size - length * (a in growing), a in growing) for a, size in sizes])
        sources = analysis.kv_caches.sources.values()
        self._rows_may_vary = any(axis is None or axis in axes.get(n, ()) for n, axis in sources)

    def request_for(self, feeds: Mapping[str, Any]) -> Request | None:
        """For a call with the same names. None unless its feeds are of the same kind."""
        first = feeds.get(self._ports[self._first.port])
        if type(first) is not DeviceArray or first._layout != self._first_layout:
            return None
        if (length := first._shape[self._first.axis]) not in self._lengths:
            return None
        values: list[Any] = list(map(feeds.get, self._ports))
        for n, dtype in self._on_host:
            if type(values[n]) is not np.ndarray or values[n].dtype != dtype:
                return None
            if dtype.kind == "b":
                values[n] = with_plain_truths(values[n])
        if not self._are_as_before(list(map(values.__getitem__, self._on_device))):
            return None
        shapes = [value._shape if type(value) is DeviceArray else value.shape for value in values]
        expected = [tuple([size + length * grows for size, grows in sizes]) for sizes in self._sizes]
        if shapes != [expected[kind] for kind in self._kinds]:
            return None
        if self._counts and any(values[n].item() != length + more for n, more in self._counts):
            return None
        if self._elements and any(values[n].tobytes() != elements for n, elements in self._elements):
            return None
        request = self._request.with_feeds(values, length)
        assert request.growth is not None
        kv_caches = request.subgraph.analysis.kv_caches
        return None if self._rows_may_vary and kv_caches.new_rows(values) != request.growth.rows else request

    def _are_as_before(self, arrays: Sequence[Any]) -> bool:
        """Whether each has its old layout, and to itself an allocation that no other library can reach."""
        device = self._device
        owners = {
            storage.owner
            for array, layout, widened in zip(arrays, self._layouts, self._widened, strict=True)
            if type(array) is DeviceArray
            and (storage := array._storage)
            and array._layout == layout
            and storage.device is device
            and storage.widened is widened
            and storage.shared_rows is None
            and type(storage.owner) is Memory
            and not storage.consumers
        }
        return len(owners) == len(arrays)


def can_recur(request: Request, feeds: Mapping[str, Any], donated: frozenset[str]) -> bool:
    """Whether all caches are donated and grow where they lie, and binding left every feed as it came."""
    analysis, values, growth = request.subgraph.analysis, request.run.values, request.growth
    ports, appends = analysis.ports, analysis.kv_caches.appends
    if not growth or analysis.kv_caches.encoder_length or len(growth.appends) != len(appends):
        return False
    fed, axes = [feeds.get(port.name) for port in ports], growth.cache.axes
    return (
        len(values) == len(fed)
        and all(map(operator.is_, values, fed))
        and appends[0].port in axes
        and all(ports[append.port].name in donated for append in appends)
        and all(_can_recur(value, n in axes) for n, value in enumerate(values))
    )


def _can_recur(value: Any, grows: bool) -> bool:
    if type(value) is not DeviceArray:
        return type(value) is np.ndarray and value.dtype != STRING
    # Without room, the layout changes with the length.
    return value._live_storage().is_private and not (grows and value._layout.room is None)
