"""CumSum, CumProd and LogCumSumExp, as parallel scans (prefix sums)."""

import numpy as np

from ep_cuda.core.dtypes import FLOATS, INDICES, WIDE_INTEGERS, Array, DType
from ep_cuda.core.runtime_sizes import most
from ep_cuda.core.sizes import Shape, product
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.formula import compute_dtype
from ep_cuda.registry.base.launching import THREADS, index_type, instance
from ep_cuda.registry.base.op import Fold, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import ALL, GROWS, Traits
from ep_cuda.registry.reduction.partition import Partition, around
from ep_cuda.registry.reduction.reduce_launches import Reducer, launch_pass
from ep_cuda.registry.reduction.reductions import foldable

# Splitting the axis means reading it twice, which pays only when whole rows leave the GPU this empty.
_ENOUGH_BLOCKS_PER_MULTIPROCESSOR = 4


def _axis(call: Call) -> int:
    axis = int(call.data(1).item()) if call.has(1) else call.attributes["axis"]
    return call.axis(axis, len(call.shape(0)))


def _shape(call: Call) -> list[Shape]:
    call.require(len(call.shape(0)) > 0, "the input cannot be a scalar")
    if call.has(1):
        call.require(
            product(call.shape(1)) == 1, f"the axis must be one number, but has shape {call.shape(1)}"
        )
    if not call.has(1) or call.inputs[1].data is not None:
        _axis(call)  # a bad one is reported at load
    return [call.shape(0)]


def _scan_into(step: Step, reducer: Reducer, out: Tensor, source: Tensor) -> None:
    """A split axis takes three launches: reduce the chunks, scan their totals, and scan each chunk."""
    is_exclusive, is_reversed = (int(bool(step.attributes.get(name))) for name in ("exclusive", "reverse"))

    def launch(
        partition: Partition, dtype: DType | None, target: Tensor, source: Tensor, *rest: Argument
    ) -> None:
        template = "scan_rows" if partition.by_rows else "scan_columns"
        types = f"reducer::{reducer.name}", reducer.accumulator, reducer.element(dtype)
        kernel = instance("reduction/cumulative.cu", template, *types, THREADS, index_type(source))
        partition.launch(step, kernel, (reducer.setting,), write(target), read(source), *rest)

    axis = _axis(step)
    partition = reducer.partition(step, around(source.shape, axis, axis + 1), source.dtype)
    if partition.blocks < _ENOUGH_BLOCKS_PER_MULTIPROCESSOR * step.target.multiprocessors:
        partition = partition.split(step)
    carries: Argument = 0
    if most(partition.chunks) > 1:
        totals, earlier = (reducer.new_totals(step, partition.totals) for _ in range(2))
        launch_pass(step, reducer, partition, (source.dtype, source.dtype), totals, source)
        launch(reducer.partition(step, partition.totals, None), None, earlier, totals, 0, (1, is_reversed))
        carries = read(earlier)
    launch(partition, source.dtype, out, source, carries, (is_exclusive, is_reversed))


def _fold(function: np.ufunc) -> Fold:
    def fold(call: Call, shape: Shape) -> Array:
        axis, direction = _axis(call), -1 if call.attributes["reverse"] else 1
        data = np.moveaxis(foldable(call), axis, 0)[::direction]
        if call.attributes["exclusive"]:
            data = np.concatenate([np.full_like(data[:1], function.identity), data[:-1]])
        return np.moveaxis(function.accumulate(data, 0)[::direction], 0, axis)

    return fold


def _cumulative(
    name: str,
    since: int,
    reducer_name: str,
    *dtypes: frozenset[DType],
    function: np.ufunc | None = None,
    traits: Traits = GROWS,
) -> Op:
    def lower(step: Step) -> list[Tensor]:
        out = step.new_output()
        if out.size:
            _scan_into(step, Reducer(reducer_name, compute_dtype(out.dtype)), out, step.tensor(0))
        return [out]

    return Op(
        name=name,
        since=since,
        dtypes=dtypes,
        traits=traits,
        shape=_shape,
        lower=lower,
        fold=_fold(function) if function else None,
        takes_runtime_sizes=True,
        host_inputs=tuple(range(1, len(dtypes))),
        may_inplace=((0, 0),),
    )


OPS = [
    _cumulative("CumProd", 26, "Product", FLOATS | WIDE_INTEGERS, INDICES, function=np.multiply),
    _cumulative("CumSum", 11, "Sum", FLOATS | WIDE_INTEGERS, INDICES, function=np.add),
    _cumulative("LogCumSumExp", 29, "LogSumExp", FLOATS, traits=Traits(needs_range=ALL)),
]
