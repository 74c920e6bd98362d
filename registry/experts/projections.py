"""The launches of a mixture of experts, whatever its weights are. See kernels/experts/projection.cuh.

Up to 16 tokens take three: the router and the two projections. More are sorted by expert between the first
two, and mixed by a launch of their own.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ep_cuda.core.dtypes import FLOAT32
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, update, write
from ep_cuda.registry.base.launching import THREADS, ceil_div, cuda_type, divisor, instance, vector_length
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.experts.layer import LOGITS, Activation, Gating, Layer, Matrices, X
from ep_cuda.registry.experts.routing import choose_experts, few_routes, sorted_routes
from ep_cuda.registry.gemm.split_k import ARRIVALS
from ep_cuda.registry.gemm.tiles import has_mma

FEW_ROWS = 16
ROW_MULTIPLE = 8  # elements, to which the rows between the launches are padded
_SPLIT_MULTIPLE, _SHORTEST_SPLIT, _MOST_SPLITS = 256, 512, 8


class Product(NamedTuple):
    """A kernel that multiplies a tile of routes with an expert's weights."""

    kind: str  # names its file and its template
    parameters: tuple[str, ...]  # those between T and Routes
    rows: int
    columns: int
    threads: int
    shared_bytes: int
    weights: Argument
    weight_bytes: int  # of one expert
    expert_scales: Tensor | None = None


# From the matrices of one projection, and the rows that a tile would best have.
Products = Callable[[Sequence[Matrices], int], Product]


def paired_columns(step: Step, layer: Layer, matrices: Sequence[Matrices], field: str) -> Argument:
    """A PairedColumns for the `weights` or the `bias` of one projection."""
    positions = [getattr(each, field) for each in matrices]
    pointers = [read(step.tensor(position)) if step.has(position) else 0 for position in positions]
    n, column = matrices[0].n, matrices[0].k if field == "weights" else 1
    gating = Gating.NONE if matrices[0] is layer.second else layer.gating
    offset, stride = {Gating.FC3: (0, 1), Gating.SECOND_HALF: (n // 2, 1)}.get(gating, (1, 2))
    return pointers[0], pointers[-1], offset * column, stride * column, n * column


def uses_tensor_cores(step: Step, layer: Layer) -> bool:
    if step.dtype(X) != FLOAT32:
        return has_mma(step.target, step.dtype(X))
    routes = step.tensor(LOGITS).shape[0] * step.attributes["k"]
    return step.target.uses_tf32(routes * sum(each.n * each.k for each in layer.matrices))


def padded(size: int) -> int:
    return ceil_div(size, ROW_MULTIPLE) * ROW_MULTIPLE


def _best_rows(tokens: int, routes_per_expert: float) -> int:
    """Most experts should need one tile, whose weights are then read once, but not a mostly empty one."""
    if tokens <= FEW_ROWS or routes_per_expert <= 12:
        return FEW_ROWS
    return 64 if routes_per_expert <= 56 else 128


def _log_splits(step: Step, blocks: int, k: int) -> int:
    """The second projection's splits of K cost little, since its results are added up anyway."""
    splits = min(2 * step.target.multiprocessors // blocks, k // _SHORTEST_SPLIT, _MOST_SPLITS)
    log_splits = max(splits, 1).bit_length() - 1
    while (2**log_splits - 1) * _k_per_split(k, 2**log_splits) >= k:  # none may be empty
        log_splits -= 1
    return log_splits


def _k_per_split(k: int, splits: int) -> int:
    return ceil_div(k, splits * _SPLIT_MULTIPLE) * _SPLIT_MULTIPLE


def launch_experts(step: Step, layer: Layer, x: Tensor, products: Products, out: Tensor) -> None:
    """`x` is a dense matrix, whose rows may be padded with zeros."""
    tokens, hidden, k, dtype = x.shape[0], layer.second.n, step.attributes["k"], x.dtype
    count, best_rows = tokens * k, _best_rows(tokens, tokens * k / layer.experts)
    step.require(count < 2**31, f"there are {count:,} routes, more than a launch can have")
    both = layer.first, [layer.second]
    rows_in_tile = min(products(matrices, best_rows).rows for matrices in both)
    first, second = (products(matrices, rows_in_tile) for matrices in both)
    is_few = tokens <= min(rows_in_tile, FEW_ROWS) and ceil_div(hidden, second.columns) <= ARRIVALS.size
    choices, shares = choose_experts(step)
    routes = few_routes(choices) if is_few else sorted_routes(step, choices, layer.experts, rows_in_tile)
    busy_experts = min(count, layer.experts)

    def project(
        product: Product, of: Sequence[Matrices], rows: Tensor, splits: int, kind: str, results: Argument
    ) -> None:
        columns, depth = sum(each.n for each in of), of[0].k
        column_tiles, pitch = ceil_div(columns, product.columns), rows.shape[1] * dtype.itemsize
        grid = divisor(count // rows.shape[0]), divisor(column_tiles), divisor(splits)
        scales = read(product.expert_scales) if product.expert_scales else 0
        sizes = columns, depth, _k_per_split(depth, splits)
        parameters = *product.parameters, routes.parameter, kind
        step.launch(
            instance(f"experts/{product.kind}.cu", f"experts_{product.kind}", dtype, *parameters),
            routes.tiles * splits * column_tiles,
            product.threads,
            (read(rows), pitch, *grid, *sizes, paired_columns(step, layer, of, "bias"), scales),
            product.weights,
            routes.argument,
            results,
            shared_bytes=product.shared_bytes,
            multiply_adds=count * columns * depth,
            nbytes=busy_experts * product.weight_bytes + rows.nbytes + count * columns * dtype.itemsize,
        )

    inner, name = step.new_scratch(dtype, (count, padded(layer.second.k))), cuda_type(dtype)
    nonlinearity, *factors = Activation.of(step)
    sizes = inner.shape[1], int(nonlinearity), int(layer.gating is not Gating.NONE)
    project(first, layer.first, x, 1, f"Activated<{name}>", (write(inner), *sizes, *map(np.float32, factors)))

    mixture = write(out), read(shares), tokens, k, hidden
    if is_few:
        log_splits = _log_splits(step, busy_experts * ceil_div(hidden, second.columns), layer.second.k)
        parts = step.new_scratch(FLOAT32, (count << log_splits, padded(hidden)))
        blocks = divisor(count << log_splits), 0, 0, update(ARRIVALS)
        mixed = (write(parts), parts.shape[1], log_splits), mixture, blocks
        project(second, [layer.second], inner, 1 << log_splits, f"Mixed<{name}>", mixed)
        return
    parts, vectors = step.new_scratch(dtype, (count, padded(hidden))), ceil_div(hidden, vector_length(dtype))
    project(second, [layer.second], inner, 1, f"Parts<{name}>", (write(parts), parts.shape[1], 0))
    kernel = instance("experts/mix.cu", "mix_experts", dtype, THREADS)
    step.launch_threads(kernel, tokens * vectors, mixture, (read(parts), parts.shape[1], 0), divisor(vectors))
