"""Input binding: turns a call's feeds into the values that its program is given."""

import itertools
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import onnx_ir as ir

from ep_cuda.core.dtypes import STORABLE, Array
from ep_cuda.core.tensor import dense_strides
from ep_cuda.device.arrays import ArrayLayout, ArrayStorage, DeviceArray
from ep_cuda.executor.analysis.analysis import Analysis
from ep_cuda.executor.io.device_feeds import adopt, check_donations, ready_storage
from ep_cuda.executor.io.feeds import convert_feed
from ep_cuda.executor.io.kv_cache_growth import KVGrowth, Terms, grow_kv_caches
from ep_cuda.executor.io.loop_detection import LoopDetector
from ep_cuda.executor.runtime.lease import Lease
from ep_cuda.graph.ir.model import Port


class DonationMode(Enum):
    """What becomes of the donated feeds."""

    REAL = "those on the device are given up"
    PLAN = "nothing runs, and all count as being on the device"
    COPIES = "copies on the device stand in for them"


def convert_feeds(
    ports: Sequence[Port], feeds: Mapping[str, Any], donated: frozenset[str], lease: Lease | None
) -> tuple[list[Any], bool, bool]:
    """A value for each port, whether any is on the device, and whether any is held in a half type."""
    adopted, has_halves = [], False

    def take(name: str, fed: Any) -> Array | DeviceArray:
        if lease is None:
            return adopt(name, fed, None, None).numpy()
        adopted.append(array := adopt(name, fed, lease.device, lease.stream))
        return array

    values, consumers = [], set[int | None]()
    for port in ports:
        fed = feeds.get(port.name)
        if type(fed) is DeviceArray and lease and (storage := ready_storage(fed, port.type, lease.device)):
            has_halves = has_halves or storage.widened is not None
            # Another thread's export would move the caller's array.
            if storage.shared_rows is not None or (storage.widened and port.name not in donated):
                fed = fed._twin()
            elif storage.consumers:
                consumers |= storage.consumers
            adopted.append(fed)
        else:
            fed = convert_feed(port, fed, take)
        values.append(fed)
    if consumers and lease:
        lease.stream.follow(consumers)
    return values, bool(adopted), has_halves


def bind_device_feeds(
    analysis: Analysis, values: list[Any], donated: frozenset[str], lease: Lease, mode: DonationMode
) -> None:
    """Puts `values` where the program wants them."""
    ports = analysis.ports
    if donated:
        check_donations(ports, values, donated)
    for number in itertools.compress(itertools.count(), analysis.keyed_inputs):
        if type(values[number]) is DeviceArray:
            lease.stream.synchronize()  # it may be waiting for the array's producer
            values[number] = values[number].numpy()
    if mode is not DonationMode.REAL:
        for number, keyed in enumerate(analysis.keyed_inputs):
            if not keyed and ports[number].name in donated:
                values[number] = _stand_in(values[number], lease, mode)


def bind_kv_caches(
    analysis: Analysis,
    values: list[Any],
    donated: frozenset[str],
    staying: frozenset[ir.Value],
    lease: Lease,
    mode: DonationMode,
    loops: LoopDetector,
) -> KVGrowth | None:
    """Makes room in the KV caches among `values` for what the program appends."""
    is_real, outgrown = mode is DonationMode.REAL, list[DeviceArray]()
    # A program for many lengths takes memory for the longest.
    is_in_loop = loops.is_in_loop(analysis.kv_caches, values, is_real) and not lease.pool.is_short_of_memory
    lease.pool.is_short_of_memory = False
    is_in_loop &= not lease.is_queued  # a failure would spoil the past, which shares its present's memory
    if not (donated or is_in_loop):
        return None

    def enlarge(array: DeviceArray, layout: ArrayLayout) -> DeviceArray:
        if mode is DonationMode.PLAN:
            return DeviceArray(array._live_storage(), layout, array.shape)
        outgrown.append(array)
        return array._copied(lease.arrays.take(layout.nbytes, lease.stream), layout, lease.stream)

    try:
        terms = Terms(donated, staying, is_in_loop, not is_real)
        return grow_kv_caches(analysis.kv_caches, analysis.ports, values, terms, enlarge)
    finally:
        if outgrown:
            lease.stream.synchronize()  # before their memory can go


def _stand_in(value: Any, lease: Lease, mode: DonationMode) -> Any:
    if not isinstance(value, np.ndarray | DeviceArray) or value.dtype not in STORABLE:
        return [_stand_in(item, lease, mode) for item in value] if isinstance(value, list) else value
    if mode is DonationMode.COPIES:
        lease.stream.synchronize()
        return lease.arrays.upload(np.asarray(value), lease.stream)
    if isinstance(value, DeviceArray):
        return value
    layout = ArrayLayout(value.dtype, dense_strides(value.shape), 0, value.nbytes)
    return DeviceArray(ArrayStorage(lease.device, 0, None), layout, value.shape)
