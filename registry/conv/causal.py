"""CausalConvWithState: one launch gives the output and the next state."""

from ep_cuda.core.dtypes import FLOAT64, FLOATS
from ep_cuda.core.sizes import Shape, Size
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import require_shape
from ep_cuda.registry.base.launching import THREADS, ceil_div, divisor, index_for, instance, vector_length
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import input_rows, shape_of_rank, strided_rows
from ep_cuda.registry.base.traits import MULTIPLIES

_INPUT, _WEIGHT, _BIAS, _PAST = range(4)
APPLIES_SILU = {"none": False, "silu": True, "swish": True}


def _dilation(call: Call) -> int:
    return int(call.attributes.get("dilation", 1))


def history_of(call: Call, channels: Size) -> Size:
    """The positions that a state holds."""
    activation, dilation = call.attributes["activation"], _dilation(call)
    call.require(activation in APPLIES_SILU, f"the activation {activation!r} is unknown")
    call.require(dilation > 0, f"dilation must be positive, not {dilation}")
    taps = shape_of_rank(call, _WEIGHT, "weight", 3)[2]
    call.require(taps > 0, "weight must have at least one tap")
    history = (taps - 1) * dilation
    call.require(history < 2**63 - 1, f"{taps} taps with dilation {dilation} reach too far back")
    require_shape(call, _WEIGHT, "weight", (channels, 1, taps))
    return history


def _shapes(call: Call) -> list[Shape]:
    batch, channels, _ = shape = shape_of_rank(call, _INPUT, "input", 3)
    history = history_of(call, channels)
    require_shape(call, _BIAS, "bias", (channels,))
    require_shape(call, _PAST, "past_state", (batch, channels, history))
    return [shape, (batch, channels, history)]


def _lower(step: Step) -> list[Tensor]:
    out, present = step.new_output(0), step.new_output(1)
    (batch, channels, length), history = out.shape, present.shape[2]
    row_tasks = sum(ceil_div(count, vector_length(out.dtype)) for count in (length, history))
    tasks = batch * channels * row_tasks
    step.launch_threads(
        instance("conv/causal.cu", "causal_conv", out.dtype, THREADS, index_for(out.size + present.size)),
        tasks,
        *(strided_rows(write, output, 2) for output in (out, present)),
        *(strided_rows(read, input_rows(step, index), 2) for index in (_INPUT, _PAST)),
        *(strided_rows(read, input_rows(step, index), 1) for index in (_WEIGHT, _BIAS)),
        tasks,
        divisor(row_tasks),
        divisor(channels),
        length,
        step.tensor(_WEIGHT).shape[2],
        _dilation(step),
        int(APPLIES_SILU[step.attributes["activation"]]),
        multiply_adds=out.size * step.tensor(_WEIGHT).shape[2],
    )
    return [out, present]


OPS = [
    Op(
        name="CausalConvWithState",
        since=27,
        dtypes=(FLOATS - {FLOAT64},),
        traits=MULTIPLIES,
        shape=_shapes,
        lower=_lower,
        reads=Layout.STRIDED,
    )
]
