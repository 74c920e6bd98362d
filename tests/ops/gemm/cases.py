"""Operands and oracles for the tests of GEMMs and convolutions."""

from unittest import mock

import numpy as np
import onnxruntime
import pytest

import ep_cuda
from ep_cuda.registry.gemm import plans, simt, split_k
from tests.harness import launches
from tests.models import FLOATS, build, random

TILES = [128, 64, 32]


def operand(shape, dtype="float32", seed=0):
    """Small whole floats, whose products are exact in float32 and so test the one rounding of a half type."""
    return (random(shape, "int8", seed) // 8).astype(dtype) if dtype in FLOATS else random(shape, dtype, seed)


def use_tile(monkeypatch, side):
    """Small GEMMs would always choose the small tile."""
    sides = simt.tile_sides
    monkeypatch.setattr(simt, "tile_sides", lambda dtype, _: (min(side, max(sides(dtype))),))


def use_mma_tile(monkeypatch, rows, columns, splits=1, instruction="mma"):
    """For GEMMs and convolutions. A card that lacks the tile gets its largest."""

    def plan(target, kind, shape):
        tiles = plans.possible_tiles(target, kind, shape.n)
        wanted = [t for t in tiles if (t.instruction, t.rows, t.columns) == (instruction, rows, columns)]
        assert wanted or target.architecture != 90
        tile = (wanted or tiles)[0]
        return plans.Plan(
            tile, shape.split_k(splits if tile.allows_split_k else 1, 128 // kind.dtype.itemsize)
        )

    monkeypatch.setattr(plans, "best_plan", plan)


def tiles_to_force(every, quick):
    return [
        pytest.param(tile, id=str(tile), marks=() if tile in quick else pytest.mark.full) for tile in every
    ]


def mma_tiles(quick):
    return tiles_to_force([(128, 256), (128, 128), (128, 64), (64, 64), (32, 32), (16, 32)], quick)


def matmul(a, b):
    with np.errstate(over="ignore"):
        sums = a.astype(float) @ b.astype(float) if a.dtype.name in FLOATS else a @ b
        return np.asarray(sums).astype(a.dtype)


def in_each_layout(m, k, n, dtype):
    a, b = operand((m, k), dtype), operand((k, n), dtype, 1)
    feeds = {"a": a, "b": b, "at": a.T.copy(), "bt": b.T.copy()}
    nodes = """p = Transpose(at)  q = Transpose(bt)
               w = MatMul(a, b)  x = MatMul(p, b)  y = MatMul(a, q)  z = MatMul(p, q)"""
    return build(nodes, feeds, "w x y z"), feeds, [matmul(a, b)] * 4


def templates(model, feeds, precision="fp32"):
    return {name.partition("<")[0] for name in launches(model, feeds, precision=precision)}


def uses_split_k(model, feeds, **options):
    """Whether a launch on an H100 counts the arrivals of its splits."""
    with mock.patch.object(split_k, "update", wraps=split_k.update) as counts:
        launches(model, feeds, **{"precision": "fp32"} | options)
    return counts.called


def assert_refused(model, feeds, complaint):
    with pytest.raises(ep_cuda.Error, match=complaint):
        ep_cuda.InferenceSession(model, "emulator", cpu_fallback=False).run(None, feeds)


def run_onnxruntime(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def convolution(x, w, group=1, strides=None, dilations=None, pads=None):
    """The sums, tap by tap, in float64 or int64."""
    rank, wide = x.ndim - 2, np.int64 if x.dtype.kind in "iu" else np.float64
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    x = np.pad(x.astype(wide), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    sizes = (np.array(x.shape[2:]) - (np.array(w.shape[2:]) - 1) * dilations - 1) // strides + 1
    x = x.reshape(len(x), group, w.shape[1], *x.shape[2:])
    filters = w.astype(wide).reshape(group, len(w) // group, *w.shape[1:])
    sums = sum(
        np.einsum("ngc...,gmc->ngm...", x[_reached(tap, sizes, strides, dilations)], filters[(..., *tap)])
        for tap in np.ndindex(w.shape[2:])
    )
    return sums.reshape(len(x), len(w), *sizes)


def transposed_convolution(x, w, group=1, strides=None, dilations=None, pads=None, output_padding=None):
    """The sums in float64, with each tap scattered into the unpadded output."""
    rank, sizes = x.ndim - 2, np.array(x.shape[2:])
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    full = (sizes - 1) * strides + (np.array(w.shape[2:]) - 1) * dilations + 1 + (output_padding or 0)
    x = x.astype(float).reshape(len(x), group, len(w) // group, *sizes)
    filters = w.astype(float).reshape(group, len(w) // group, *w.shape[1:])
    sums = np.zeros((len(x), group, w.shape[1], *full))
    for tap in np.ndindex(w.shape[2:]):
        reached = _reached(tap, sizes, strides, dilations)
        sums[reached] += np.einsum("ngc...,gcm->ngm...", x, filters[(..., *tap)])
    kept = map(slice, pads[:rank], full - pads[rank:])
    return sums.reshape(len(x), group * w.shape[1], *full)[(..., *kept)]


def per_channel(values, rank):
    return values.reshape(-1, *[1] * (rank - 2))


def _reached(tap, sizes, strides, dilations):
    starts = np.array(tap) * dilations
    return ..., *map(slice, starts, starts + sizes * strides, strides)
