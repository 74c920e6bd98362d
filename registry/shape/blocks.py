"""Tile, DepthToSpace and SpaceToDepth: views at a higher rank, and a copy unless those axes merge again."""

import operator

import numpy as np

from ep_cuda.core.dtypes import Array
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.shape.views import reshape, view_op


def _tile_shape(call: Call) -> list[Shape]:
    shape, repeats = call.shape(0), call.sizes(1)
    call.require(len(repeats) == len(shape), f"repeats {repeats} do not fit shape {shape}")
    for count in repeats:
        call.require(count >= 0, f"repeats {repeats} have a negative count")
    return [tuple(size * count for size, count in zip(shape, repeats, strict=True))]


def _lower_tile(step: Step) -> list[Tensor]:
    data, repeats = step.tensor(0), step.symbolic_data(1).ravel().tolist()
    shape = [size for pair in zip(repeats, data.shape, strict=True) for size in pair]
    strides = [stride for own in data.strides for stride in (0, own)]
    return [reshape(step, data.view(shape, strides), step.output_shapes[0])]


def _fold_tile(call: Call, shape: Shape) -> Array:
    return np.tile(call.symbolic_data(0), list(map(operator.index, call.sizes(1))))


def _block_size(call: Call) -> int:
    block, mode = call.attributes["blocksize"], call.attributes.get("mode", "DCR")
    call.require(len(call.shape(0)) == 4, f"shape {call.shape(0)} is not of rank 4")
    call.require(block > 0, f"blocksize {block} is not positive")
    call.require(mode in ("DCR", "CRD"), f"mode {mode!r} is neither DCR nor CRD")
    return int(block)


def _depth_to_space_shape(call: Call) -> list[Shape]:
    block = _block_size(call)
    batch, channels, height, width = call.shape(0)
    call.require(channels % block**2 == 0, f"{channels} channels do not fill blocks of {block} by {block}")
    return [(batch, channels // block**2, height * block, width * block)]


def _space_to_depth_shape(call: Call) -> list[Shape]:
    block = _block_size(call)
    batch, channels, height, width = call.shape(0)
    for size in (height, width):
        call.require(size % block == 0, f"size {size} is no multiple of blocksize {block}")
    return [(batch, channels * block**2, height // block, width // block)]


def _lower_depth_to_space(step: Step) -> list[Tensor]:
    data, block = step.tensor(0), _block_size(step)
    (batch, _, height, width), depth = data.shape, step.output_shapes[0][1]
    if step.attributes.get("mode") == "CRD":
        blocks = reshape(step, data, (batch, depth, block, block, height, width)).permuted((0, 1, 4, 2, 5, 3))
    else:
        blocks = reshape(step, data, (batch, block, block, depth, height, width)).permuted((0, 3, 4, 1, 5, 2))
    return [reshape(step, blocks, step.output_shapes[0])]


def _lower_space_to_depth(step: Step) -> list[Tensor]:
    data, block = step.tensor(0), _block_size(step)
    batch, _, height, width = step.output_shapes[0]
    blocks = reshape(step, data, (batch, data.shape[1], height, block, width, block))
    order = (0, 1, 3, 5, 2, 4) if step.attributes.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    return [reshape(step, blocks.permuted(order), step.output_shapes[0])]


OPS = [
    view_op("DepthToSpace", 1, _depth_to_space_shape, _lower_depth_to_space),
    view_op("SpaceToDepth", 1, _space_to_depth_shape, _lower_space_to_depth),
    view_op("Tile", 6, _tile_shape, _lower_tile, fold=_fold_tile, takes_runtime_sizes=True, host_inputs=(1,)),
]
