"""onnxruntime's CausalConvWithState and its form for packed tokens: kernels/conv/causal_channels_last.cu.

Their models transpose a GEMM's result into the op and back, so the channels are last in memory either way.
"""

from typing import Any, NamedTuple, cast

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, Array
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import require_shape
from ep_cuda.registry.base.declaration import MICROSOFT, Declaration
from ep_cuda.registry.base.launching import THREADS, ceil_div, divisor, index_for, instance, vector_length
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.packed_tokens import packed_tokens, spans_of
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import input_rows, shape_of_rank, strided_rows, with_contiguous_rows
from ep_cuda.registry.conv.causal import APPLIES_SILU, history_of

_INPUT, _WEIGHT, _STARTS = range(3)


class _Form(NamedTuple):
    is_packed: bool
    bias: int
    past: int
    # Turns the input's or a state's axes into [batch, time, channel], and back.
    order: tuple[int, int, int]


def _form(call: Call) -> _Form:
    if call.op_type == "VarlenCausalConvWithState":
        return _Form(True, 3, 4, (0, 2, 1))
    return _Form(False, 2, 3, (0, 1, 2) if call.attributes["channels_last"] else (0, 2, 1))


def _shapes(call: Call) -> list[Shape]:
    form = _form(call)
    shape = shape_of_rank(call, _INPUT, "input", 2 if form.is_packed else 3)
    if form.is_packed:
        batch, channels = shape_of_rank(call, _STARTS, "cumulative_sequence_length", 1)[0] - 1, shape[1]
        call.require(batch > 0, "cumulative_sequence_length must describe a sequence")
    else:
        batch, channels = shape[0], shape[form.order[2]]
    sizes = batch, history_of(call, channels), channels
    state = tuple(sizes[axis] for axis in form.order)
    require_shape(call, form.bias, "bias", (channels,))
    require_shape(call, form.past, "the state", state)
    return [shape, state]


def _lower(step: Step) -> list[Tensor]:
    form = _form(step)
    out, present = step.new_output(0, None if form.is_packed else form.order), step.new_output(1)
    (batch, history, channels), taps = present.permuted(form.order).shape, step.tensor(_WEIGHT).shape[2]
    if not channels:
        return [out, present]
    if form.is_packed:
        x = with_contiguous_rows(step, step.tensor(_INPUT))
        y, x = (rows.view((1, *rows.shape), (0, *rows.strides)) for rows in (out, x))
    else:
        y, x = out.permuted(form.order), with_contiguous_rows(step, step.tensor(_INPUT).permuted(form.order))
    past = step.tensor(form.past).permuted(form.order) if step.has(form.past) else None
    weights = with_contiguous_rows(step, step.tensor(_WEIGHT).selected(1, 0).permuted((1, 0)))
    # Without a history, a row for each sequence still checks its start.
    state_rows, row_vectors = max(history, int(form.is_packed)), ceil_div(channels, vector_length(out.dtype))
    rows = out.size // channels + batch * state_rows
    index_type = index_for(out.size + present.size + batch * channels)
    step.launch_threads(
        instance("conv/causal_channels_last.cu", "causal_conv_channels_last", out.dtype, THREADS, index_type),
        rows * row_vectors,
        strided_rows(write, y, 2),
        strided_rows(write, present.permuted(form.order), 3),
        strided_rows(read, x, 2),
        strided_rows(read, past, 3),
        strided_rows(read, weights, 1),
        strided_rows(read, input_rows(step, form.bias), 1),
        packed_tokens(step, step.tensor(_STARTS) if form.is_packed else None, y.shape[1]),
        out.size // channels,
        rows,
        *map(divisor, (row_vectors, y.shape[1], state_rows)),
        channels,
        taps,
        step.attributes["dilation"],
        int(APPLIES_SILU[step.attributes["activation"]]),
        multiply_adds=out.size * taps,
    )
    return [out, present]


def _compute(call: Call) -> list[Array]:
    form, x, weights = _form(call), call.data(_INPUT), call.data(_WEIGHT).astype(FLOAT32)
    out, present = (np.zeros(cast(tuple[int, ...], shape), x.dtype) for shape in _shapes(call))
    past = call.data(form.past) if call.has(form.past) else np.zeros_like(present)
    bias = call.data(form.bias).astype(FLOAT32) if call.has(form.bias) else 0
    if form.is_packed:
        sequences = [(x[span], out[span]) for span in spans_of(call, _STARTS, len(x))]
    else:
        sequences = list(zip(x.transpose(form.order), out.transpose(form.order), strict=True))
    for n, (tokens, results) in enumerate(sequences):
        joined = np.concatenate([past.transpose(form.order)[n], tokens])
        taps = (joined[tap * call.attributes["dilation"] :][: len(tokens)] for tap in range(weights.shape[2]))
        sums = bias + sum(rows.astype(FLOAT32) * weights[:, 0, tap] for tap, rows in enumerate(taps))
        results[:] = sums / (1 + np.exp(-sums)) if APPLIES_SILU[call.attributes["activation"]] else sums
        present.transpose(form.order)[n] = joined[len(tokens) :]
    return [out, present]


_TYPES = {"T": FLOATS - {FLOAT64}, "M": frozenset({INT32})}
_SHARED: dict[str, Any] = {"activation": "none", "dilation": 1}
# These serve speculative decoding, or layouts that only onnxruntime's own passes make.
_FIXED = {
    "ndim": 1,
    "state_window": 0,
    "state_update_capacity": 0,
    "state_channels_last": -1,
    "state_length": 0,
    "input_channels": 0,
    "input_channel_offset": 0,
}
_FIXED_IF_PACKED = {"state_update_capacity": 0, "delta_offset": 0, "group_size": 1}

DECLARATIONS = [
    Declaration(
        name="CausalConvWithState",
        inputs="input weight bias? past_state?",
        outputs="output present_state state_update?",
        types=_TYPES,
        attributes=_SHARED | _FIXED | {"channels_last": 0},
        choices={"channels_last": (0, 1), **{name: (value,) for name, value in _FIXED.items()}},
        unsupported=("state_update",),
        compute=_compute,
    ),
    Declaration(
        name="VarlenCausalConvWithState",
        inputs="input weight cumulative_sequence_length:M bias? initial_state capture_count?:M kernel_delta? "
        "previous_mask?",
        outputs="output final_state state_update?",
        types=_TYPES,
        attributes=_SHARED | _FIXED_IF_PACKED,
        choices={name: (value,) for name, value in _FIXED_IF_PACKED.items()},
        unsupported=("capture_count", "kernel_delta", "previous_mask", "state_update"),
        compute=_compute,
    ),
]

OPS = [
    Op(
        name=name,
        domain=MICROSOFT,
        since=1,
        dtypes=[_TYPES[letter] for letter in types],
        shape=_shapes,
        lower=_lower,
        reads=Layout.STRIDED,
        weight_orders=lambda call: {_WEIGHT: (2, 1, 0)} if len(call.shape(_WEIGHT)) == 3 else {},
    )
    for name, types in (("CausalConvWithState", "T"), ("VarlenCausalConvWithState", "TTMT"))
]
