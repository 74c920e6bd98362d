"""The router's launch, and the host side of kernels/experts/routes.cuh."""

from typing import NamedTuple

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, INT32, INT64
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, update, write
from ep_cuda.registry.base.launching import THREADS, instance
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.elementwise.launches import copy_into
from ep_cuda.registry.experts.layer import GIVEN_WEIGHTS, LOGITS

_SORTING_KERNELS = "rank_routes", "count_tiles", "place_routes"
_SOFTMAX, _SPARSE_MIXER, _GIVEN_WEIGHTS = range(3)
_WARP = 32


class Routes(NamedTuple):
    parameter: str  # the struct's name
    argument: Argument
    tiles: int  # the most that any routing can have


def choose_experts(step: Step) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their shares followed by the factor that normalises those."""
    logits, k, has_weights = step.tensor(LOGITS), step.attributes["k"], step.has(GIVEN_WEIGHTS)
    tokens, experts = logits.shape
    choices, shares = step.new_scratch(INT32, (tokens, k)), step.new_scratch(FLOAT32, (tokens, k + 1))
    step.launch_threads(
        instance("experts/choose.cu", "choose_experts", logits.dtype, THREADS),
        tokens * _WARP,
        write(choices),
        write(shares),
        read(logits),
        read(step.tensor(GIVEN_WEIGHTS)) if has_weights else 0,
        tokens,
        experts,
        k,
        _GIVEN_WEIGHTS if has_weights else _SPARSE_MIXER if step.attributes["use_sparse_mixer"] else _SOFTMAX,
        step.attributes["normalize_routing_weights"],
    )
    return choices, shares


def selections(step: Step, indices: Tensor, groups: int) -> Argument:
    out_of_range = step.error_word(f"a group index is out of range for {groups} groups")
    return read(indices), int(indices.dtype == INT64), indices.size, groups, out_of_range


def few_routes(choices: Tensor) -> Routes:
    return Routes("FewRoutes", (read(choices), *choices.shape), choices.size)


def sorted_routes(step: Step, indices: Tensor, groups: int, rows: int) -> Routes:
    """In tiles of `rows`, which is a power of two."""
    routes, log_rows = indices.size, rows.bit_length() - 1
    tiles = (routes + min(groups, routes) * (rows - 1)) // rows
    ranks, totals, tile_groups, slots = (
        step.new_scratch(INT64, (n,)) for n in (routes, groups, tiles, tiles * rows)
    )
    first_tiles = step.new_scratch(INT32, (groups + 1,))
    rank, count, place = (instance("experts/grouped.cu", name, THREADS) for name in _SORTING_KERNELS)
    selected = selections(step, indices, groups)
    copy_into(step, totals, Tensor.constant("zero", np.zeros((), INT64)).broadcast_to(totals.shape))
    step.launch_threads(rank, routes, write(ranks), update(totals), selected)
    step.launch(count, 1, THREADS, write(first_tiles), read(totals), groups, log_rows)
    known = read(first_tiles), read(totals)
    unsorted = *known, update(tile_groups), update(slots), groups
    step.launch_threads(place, routes, unsorted, read(ranks), selected, log_rows)
    return Routes("SortedRoutes", (*known, read(tile_groups), read(slots), groups), tiles)
