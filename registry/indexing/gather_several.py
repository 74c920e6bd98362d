"""The entry that graph/passes/fusion/sibling_gathers.py makes, and the launch of its kernel."""

import math

from ep_cuda.core.dtypes import ValueType
from ep_cuda.core.runtime_sizes import most
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.launching import THREADS, ceil_div, divisor, index_type, instance
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.shape.views import reshape

MOST_TABLES = 8


def _shapes(call: Call) -> list[Shape]:
    leading = call.shape(0)[:-1] if call.op_type == "GatherND" else call.shape(0)
    return [(*leading, *call.shape(index)[1:]) for index in range(1, len(call.inputs))]


def _lower(step: Step) -> list[Tensor]:
    indices = reshape(step, step.tensor(0), (step.tensor(0).size,))
    outputs = [step.new_output(index) for index in range(step.output_count)]
    if not indices.size:
        return outputs
    tables, blocks = list[Argument](), 0
    for out, data in zip(outputs, step.inputs[1:], strict=True):
        rows, columns = data.shape[0], math.prod(data.shape[1:])
        matrix = reshape(step, data, (rows, columns))
        sizes = out.dtype.itemsize, rows, *matrix.strides, divisor(columns)
        tables.append((blocks, write(out), read(matrix), *sizes))
        blocks += ceil_div(most(out.size), THREADS)
    tables += [(blocks, *[0] * 6, divisor(1))] * (MOST_TABLES - len(tables))
    parameters = indices.dtype, MOST_TABLES, THREADS, index_type(*outputs)
    shortest = min((data.shape[0] for data in step.inputs[1:]), key=most)
    step.launch(
        instance("indexing/gather_several.cu", "gather_several", *parameters),
        blocks,
        THREADS,
        *(tuple(tables), read(indices), indices.size, indices.strides[0]),
        step.error_word(f"an index is out of range for an axis of size {shortest}"),
        nbytes=2 * sum(out.nbytes for out in outputs) + indices.nbytes,
        only_moves=True,
    )
    return outputs


# Its inputs are the indices of a Gather or a GatherND, and then the tensors whose first axis they address.
GATHER_SEVERAL = Op(
    name="GatherSeveral",
    since=1,
    dtypes=(),
    result=lambda call: [ValueType(call.dtype(index)) for index in range(1, len(call.inputs))],
    shape=_shapes,
    lower=_lower,
    takes_runtime_sizes=True,
    reads=Layout.STRIDED,
)
