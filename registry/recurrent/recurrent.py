"""RNN, GRU and LSTM: one GEMM projects the inputs of all time steps, and then each step is a launch."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ep_cuda.core.dtypes import FLOATS, INT32
from ep_cuda.core.runtime_sizes import NeedsFixedLength, RuntimeSize, follow_counts, most
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, Pointer, read, update, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import require_shape
from ep_cuda.registry.base.compose import apply, cast
from ep_cuda.registry.base.formula import compute_dtype
from ep_cuda.registry.base.launching import ceil_div, divisor, instance
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import (
    input_rows,
    shape_of_rank,
    split_heads,
    strided_rows,
    with_contiguous_rows,
)
from ep_cuda.registry.base.traits import Traits
from ep_cuda.registry.control.conditions import Iteration, record_loop
from ep_cuda.registry.elementwise.launches import dense

_X, _W, _R, _BIAS, _LENGTHS, _INITIAL_H, _INITIAL_C, _PEEPHOLES = range(8)
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# A GRU that resets before its GEMM needs the update and the reset gate first, and takes two launches a step.
_CELL_GATES = _GATES | {"GRU_GATES": 2, "GRU_CANDIDATE": 1}
# How many directions there are, and the first of them that runs backwards.
_DIRECTIONS = {"forward": (1, 1), "reverse": (1, 0), "bidirectional": (2, 1)}
# A block's hidden units fill a sector of the state, and its sequences share each load of R.
_UNITS, _ROWS = 8, 8
# A longer sequence is a loop on the device. Its body has enough steps to hide the cost of the test between
# two iterations, and an even number, since the states alternate between two buffers.
_MOST_UNROLLED_STEPS, _STEPS_PER_ITERATION = 64, 32
# In the order of the kernel's enum: the default alpha and beta, or None where the function takes none.
_ACTIVATIONS: dict[str, tuple[float | None, float | None]] = {
    "sigmoid": (None, None),
    "tanh": (None, None),
    "relu": (None, None),
    "affine": (1.0, 0.0),
    "leakyrelu": (0.01, None),
    "thresholdedrelu": (1.0, None),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0, None),
    "softsign": (None, None),
    "softplus": (None, None),
}
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_NO_ACTIVATION = (np.int32(0), *np.zeros(3, np.float32))

# The hidden and the cell state, as [direction, sequence, hidden]. None stands for zeros, or for not wanted.
_State = Sequence[Tensor | None]
_NO_STATE = (None, None)


class Products(NamedTuple):
    """What the steps need of X, W and R."""

    projected: Tensor  # X times W, as [time, sequence, direction, gate * hidden]
    r: Tensor  # [direction, gate * hidden, hidden], with contiguous rows
    quantisation: Argument = (0,) * 10  # the kernel's struct of that name


def _is_batch_first(call: Call) -> bool:
    layout = call.attributes.get("layout", 0)
    call.require(layout in (0, 1), f"layout must be 0 or 1, not {layout}")
    return bool(layout)


def _directions(call: Call) -> tuple[int, int]:
    direction = call.attributes["direction"]
    call.require(direction in _DIRECTIONS, f"the direction {direction!r} is unknown")
    return _DIRECTIONS[direction]


def _activations(call: Call, cell: str, directions: int) -> Argument:
    """The kernel's Activation structs f, g and h, for each of two directions."""
    defaults = _DEFAULT_ACTIVATIONS[cell]
    names, count = list(call.attributes.get("activations", defaults * directions)), len(defaults)
    if cell == "RNN" and len(names) == 2:  # its default names two, even for one direction
        names = names[:directions]
    call.require(len(names) == count * directions, f"it needs {count * directions} activations, not {names}")
    clip = call.attributes.get("clip", math.inf)
    call.require(clip > 0, f"clip must be positive, not {clip}")

    supplies = [iter(call.attributes.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    slots = [[_NO_ACTIVATION] * 3 for _ in range(2)]
    for position, name in enumerate(names):
        call.require(name.lower() in _ACTIVATIONS, f"the activation {name!r} is unknown")
        parameters = [
            1.0 if default is None else next(supply, default)
            for supply, default in zip(supplies, _ACTIVATIONS[name.lower()], strict=True)
        ]
        direction, slot = divmod(position, count)
        # As in onnxruntime, only gates are clipped, and not the cell state on its way into h.
        numbers = np.array([*parameters, clip if slot < 2 else math.inf], np.float32)
        slots[direction][slot] = (np.int32(list(_ACTIVATIONS).index(name.lower())), *numbers)
    return tuple(map(tuple, slots))


def recurrent_shapes(call: Call, cell: str, has_gates_last: bool = False) -> list[Shape]:
    """`has_gates_last` means that the matrices of W and R are transposed."""
    batch_first, (directions, _) = _is_batch_first(call), _directions(call)
    _activations(call, cell, directions)
    first, second, features = shape_of_rank(call, _X, "X", 3)
    batch = first if batch_first else second
    hidden = call.attributes.get("hidden_size", shape_of_rank(call, _R, "R", 3)[1 if has_gates_last else 2])
    gates = _GATES[cell] * hidden
    state = (batch, directions, hidden) if batch_first else (directions, batch, hidden)
    for index, name, k in ((_R, "R", hidden), (_W, "W", features)):
        require_shape(call, index, name, (directions, k, gates) if has_gates_last else (directions, gates, k))
    require_shape(call, _BIAS, "B", (directions, 2 * gates))
    require_shape(call, _LENGTHS, "sequence_lens", (batch,))
    require_shape(call, _INITIAL_H, "initial_h", state)
    require_shape(call, _INITIAL_C, "initial_c", state)
    require_shape(call, _PEEPHOLES, "P", (directions, 3 * hidden))
    y = (batch, second, directions, hidden) if batch_first else (first, *state)
    return [y, state, state][: call.output_count]


def _batch_second(step: Step, tensor: Tensor) -> Tensor:
    """X, its projection or a state, in the order of layout 0."""
    return tensor.permuted((1, 0, 2)) if _is_batch_first(step) else tensor


def _initial_state(step: Step, index: int) -> Tensor | None:
    if not step.has(index):
        return None
    state, dtype = step.tensor(index), compute_dtype(step.dtype(_X))
    if state.dtype != dtype:
        state = cast(step, state, dtype)
    return _batch_second(step, with_contiguous_rows(step, state))


def _float_products(step: Step) -> Products:
    w = dense(step, step.tensor(_W))
    directions, gates, features = w.shape
    projected = apply(step, "MatMul", step.tensor(_X), w.view((features, directions * gates), (1, features)))
    by_direction = split_heads(_batch_second(step, with_contiguous_rows(step, projected)), directions)
    return Products(by_direction, with_contiguous_rows(step, step.tensor(_R)))


def _state(access: Callable[[Tensor], Pointer], state: _State) -> Argument:
    return tuple(strided_rows(access, part, 2) for part in state)


def lower_steps(step: Step, cell: str, find_products: Callable[[Step], Products]) -> list[Tensor | None]:
    y, y_h, y_c = outputs = [step.new_output(index) if step.wants(index) else None for index in range(3)]
    steps, batch, _ = _batch_second(step, step.tensor(_X)).shape
    directions, first_reversed = _directions(step)
    hidden = min(step.tensor(_R).shape[1:])  # the other axis holds as many for each gate
    is_fixed = not any(x.has_runtime_size for x in step.inputs[_W:] if x) and not isinstance(
        batch, RuntimeSize
    )
    if not is_fixed or (isinstance(steps, RuntimeSize) and not follow_counts([steps])):
        raise NeedsFixedLength
    if not batch * hidden:
        return outputs
    unit_tiles, row_tiles = ceil_div(hidden, _UNITS), ceil_div(batch, _ROWS)
    projected, r, quantisation = find_products(step)
    layer = (
        strided_rows(read, projected, 3),
        strided_rows(read, r, 2),
        quantisation,
        *(strided_rows(read, input_rows(step, index), 1) for index in (_BIAS, _PEEPHOLES, _LENGTHS)),
        strided_rows(update, y.permuted((1, 2, 0, 3)) if y and _is_batch_first(step) else y, 3),
        steps,
        batch,
        hidden,
        first_reversed,
        step.attributes.get("input_forget", 0),
        divisor(unit_tiles),
        divisor(row_tiles),
        step.error_word(f"a sequence length is out of range for {steps} time steps"),
        _activations(step, cell, directions),
    )

    def new_state(has_cell: bool) -> _State:
        shape, dtype = (directions, batch, hidden), compute_dtype(step.dtype(_X))
        return step.new_scratch(dtype, shape), step.new_scratch(dtype, shape) if has_cell else None

    alternating, gates = [new_state(cell == "LSTM") for _ in range(2)], new_state(True)
    final = [output and _batch_second(step, output) for output in (y_h, y_c)]

    def take_step(time: int, before: _State, iteration: Tensor | None = None) -> _State:
        when = (read(iteration), _STEPS_PER_ITERATION) if iteration else (0, 0)
        # Such a launch may be the last, or past the end and leave its outputs as they are.
        is_open = iteration is not None or isinstance(steps, RuntimeSize)
        access, is_last = update if is_open else write, not is_open and time + 1 >= steps
        after = _NO_STATE if is_last else alternating[time % 2]
        last = final if is_open or is_last else _NO_STATE

        def launch(cell: str, factor: _State, after: _State, last: _State) -> None:
            parameters = step.dtype(_X), r.dtype, cell, _UNITS, _ROWS
            kernel = instance("recurrent/recurrent.cu", "recurrent_step", *parameters)
            states = _state(read, factor), _state(read, before), _state(access, after), _state(access, last)
            blocks = directions * row_tiles * unit_tiles
            work = directions * batch * _CELL_GATES[cell] * hidden**2 if steps else 0
            step.launch(kernel, blocks, 32 * _UNITS, layer, time, *when, *states, multiply_adds=work)

        if cell == "GRU" and not step.attributes["linear_before_reset"]:
            launch("GRU_GATES", before, gates, _NO_STATE)
            launch("GRU_CANDIDATE", gates, after, last)
        else:
            launch(cell, before, after, last)
        return after

    def record_body(iteration: Tensor) -> Iteration:
        for time in range(1, 1 + _STEPS_PER_ITERATION):
            take_step(time, alternating[(time - 1) % 2], iteration)
        return Iteration(ceil_div(steps - 1, _STEPS_PER_ITERATION))

    # With no time steps, the final states must still be written.
    state = take_step(0, [_initial_state(step, index) for index in (_INITIAL_H, _INITIAL_C)])
    if most(steps) > _MOST_UNROLLED_STEPS:
        record_loop(step, record_body, may_be_stopped=False)
    else:
        for time in range(1, most(steps)):
            state = take_step(time, state)
    return outputs


OPS = [
    Op(
        name=name,
        since=7,
        dtypes=(FLOATS, FLOATS, FLOATS, FLOATS, frozenset({INT32}), FLOATS),
        traits=Traits(bounded=name != "RNN"),
        shape=lambda call: recurrent_shapes(call, call.op_type),
        lower=lambda step: lower_steps(step, step.op_type, _float_products),
        takes_runtime_sizes=True,  # for the time steps alone
        reads=Layout.STRIDED,
    )
    for name in _GATES
]
