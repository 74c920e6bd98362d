"""KV caches that are held in the half type, and are float32 to the caller.

A cache is converted when it is first donated, and again if its program no longer holds it in that type.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ep_cuda.core.dtypes import FLOAT16, FLOAT32, DType
from ep_cuda.device.arrays import ArrayLayout, ArrayStorage, DeviceArray
from ep_cuda.executor.analysis.analysis import Analysis
from ep_cuda.executor.program.subgraph import Subgraph
from ep_cuda.executor.runtime.lease import Lease
from ep_cuda.executor.runtime.recast import recast, widened

_LARGEST = float(np.finfo(FLOAT16).max)


def may_hold_halves(analysis: Analysis, values: Sequence[Any], donated: Collection[str]) -> bool:
    """Not if a cache lies where another library sees it, which expects the new rows there."""
    for port in analysis.holdable_ports:
        value = values[port]
        storage = value._storage if type(value) is DeviceArray else None
        if storage and storage.widened:
            continue
        if analysis.ports[port].name not in donated or (storage and not storage.is_private):
            return False
    return bool(analysis.holdable_ports)


def convert_caches(analysis: Analysis, values: list[Any], lease: Lease, is_planned: bool) -> set[str]:
    """Gives each of `values` the type of its port. Returns the names of those that were too large for it."""
    unfit = [
        (number, port.name, dtype)
        for number, (port, value) in enumerate(zip(analysis.ports, values, strict=True))
        if (dtype := port.type.dtype) is not None
        and (value._layout.dtype if type(value) is DeviceArray else getattr(value, "dtype", dtype)) != dtype
    ]
    if not unfit:
        return set()
    is_checked = bool(analysis.narrowed and analysis.narrowed.may_overflow)
    mapped, address = lease.device.allocate_mapped(4 * len(unfit))
    (words := mapped.view(np.uint32)).fill(0)
    sources = list(values)
    try:
        for word, (number, _, dtype) in enumerate(unfit):
            value, checks = sources[number], is_checked and dtype != FLOAT32
            if type(value) is not DeviceArray:
                with np.errstate(over="ignore"):
                    values[number] = value.astype(dtype)
                words[word] = checks and (np.isfinite(value) & (np.abs(value) > _LARGEST)).any()
                continue
            layout = _retyped(value._layout, dtype)
            if is_planned:
                values[number] = DeviceArray(ArrayStorage(lease.device, 0, None), layout, value.shape)
                continue
            values[number] = DeviceArray(lease.arrays.take(layout.nbytes, lease.stream), layout, value.shape)
            recast(lease.stream, values[number], value, address + 4 * word if checks else None)
    finally:
        lease.stream.synchronize()  # before the words or the sources go
    return {name for (_, name, _), word in zip(unfit, words, strict=False) if word}


def show_as_float32(subgraph: Subgraph, outputs: list[Any]) -> None:
    held = subgraph.analysis.held
    for number, output in enumerate(outputs if held else ()):
        if subgraph.outputs[number] in held:
            if type(output) is DeviceArray:
                output._live_storage().widened = widened
            else:
                outputs[number] = output.astype(FLOAT32)


def _retyped(layout: ArrayLayout, dtype: DType) -> ArrayLayout:
    return layout._replace(dtype=dtype, nbytes=layout.nbytes // layout.dtype.itemsize * dtype.itemsize)
