"""GroupedMatMul, the grouped GEMM of a mixture of experts. The routing stays on the device."""

from ep_cuda.core.dtypes import FLOATS, INDICES
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import assume_equal
from ep_cuda.registry.base.launching import (
    THREADS,
    ceil_div,
    divisor,
    instance,
    next_power_of_two,
    vector_length,
)
from ep_cuda.registry.base.op import Op
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import MULTIPLIES
from ep_cuda.registry.experts.routing import selections, sorted_routes
from ep_cuda.registry.gemm.operands import Operand
from ep_cuda.registry.gemm.simt import THREAD_TILES, tile_sides, tiling
from ep_cuda.registry.gemm.split_k import GemmShape

# Up to this many routes for each group, streaming each route's weights beats sorting into mostly empty tiles.
_MOST_STREAMED_ROUTES = 2
_SOURCE = "experts/grouped.cu"
_WARP = 32
_COALESCED_LANES = 8  # 128 contiguous bytes


def _grouped_shape(call: Call) -> list[Shape]:
    tokens, weights, indices = map(call.shape, range(3))
    complaint = f"the input {tokens}, weights {weights} and group indices {indices} do not fit together"
    call.require((len(tokens), len(weights), len(indices)) == (2, 3, 2), complaint)
    k, n = weights[:0:-1] if call.attributes["transB"] else weights[1:]
    call.require(assume_equal(call, tokens, (indices[0], k)), complaint)
    if call.has(3):
        bias, wanted = call.shape(3), (weights[0], n)
        call.require(assume_equal(call, bias, wanted), f"the bias has shape {bias}, and not {wanted}")
    return [(*indices, n)]


def _results(step: Step, out: Tensor) -> Argument:
    return write(out), read(step.tensor(3)) if step.has(3) else 0, int(step.has(3)), out.shape[2]


def _stream_routes(step: Step, out: Tensor) -> None:
    tokens, (_, per_token, n), per_vector = step.tensor(0), out.shape, vector_length(out.dtype)
    k, k_major = tokens.shape[1], step.attributes["transB"]
    if k_major:
        across = min(next_power_of_two(ceil_div(k, per_vector)), _WARP)
        column_blocks = ceil_div(n, THREADS // across)
    else:
        across = _COALESCED_LANES
        column_blocks = ceil_div(n, across * per_vector)
    step.launch(
        instance(_SOURCE, "multiply_routes", out.dtype, "true" if k_major else "false", THREADS),
        step.tensor(2).size * column_blocks,
        (across, THREADS // across, 1),
        _results(step, out),
        read(tokens),
        read(step.tensor(1)),
        selections(step, step.tensor(2), step.tensor(1).shape[0]),
        k,
        divisor(column_blocks),
        divisor(per_token),
        multiply_adds=out.size * k,
    )


def _multiply_tiles(step: Step, out: Tensor) -> None:
    tokens, weights, routes = step.tensor(0), step.tensor(1), step.tensor(2).size
    groups, k, n = weights.shape[0], tokens.shape[1], out.shape[2]

    def is_filled(side: int) -> bool:
        """Whether an average group fills such a tile, and there is a block for each multiprocessor."""
        blocks = routes // side * ceil_div(n, side)
        return side <= min(routes // groups, n) and blocks >= step.target.multiprocessors

    sides = tile_sides(out.dtype)
    side = max(filter(is_filled, sides), default=min(sides))
    routing, column_tiles = sorted_routes(step, step.tensor(2), groups, side), ceil_div(n, side)
    tiles = routing.tiles
    step.launch(
        instance(_SOURCE, "multiply_routed_tiles", out.dtype, side, THREAD_TILES[side]),
        tiles * column_tiles,
        THREADS,
        tiling(step, out.dtype, GemmShape(tiles, side, n, k, k_per_split=k), side),
        Operand(tokens.view(tokens.shape, (k, 1))).argument(1),
        Operand(weights if step.attributes["transB"] else weights.permuted([0, 2, 1])).argument(1),
        _results(step, out),
        routing.argument,
        out.shape[1],
        multiply_adds=out.size * k,
    )


def _lower_grouped(step: Step) -> list[Tensor]:
    out, groups = step.new_output(), step.tensor(1).shape[0]
    if out.size:
        step.require(groups > 0, "there are no groups to select")
        is_sparse = step.tensor(2).size <= _MOST_STREAMED_ROUTES * groups
        (_stream_routes if is_sparse else _multiply_tiles)(step, out)
    return [out]


OPS = [
    Op(
        name="GroupedMatMul",
        since=29,
        dtypes=(FLOATS, FLOATS, INDICES, FLOATS),
        traits=MULTIPLIES,
        shape=_grouped_shape,
        lower=_lower_grouped,
    ),
]
