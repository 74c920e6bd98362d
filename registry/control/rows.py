"""The host side of kernels/control/rows.cu. The first axis of `rows` counts a loop's iterations."""

from collections.abc import Callable

from ep_cuda.core.tensor import Tensor, collapse
from ep_cuda.device.launch import Argument, Pointer, read, update, write
from ep_cuda.registry.base.launching import (
    THREADS,
    WORDS_PER_THREAD,
    ceil_div,
    index_type,
    instance,
    max_rank,
    view,
    widest_word,
)
from ep_cuda.registry.base.step import Step


def load_row(step: Step, rows: Tensor, iteration: Tensor) -> Tensor:
    row = Tensor.allocate(f"row of {rows.buffer.name}", rows.dtype, rows.shape[1:])
    _copy_row(step, write, _in_every_iteration(row), rows, iteration)
    return row


def store_row(step: Step, rows: Tensor, row: Tensor, iteration: Tensor) -> None:
    _copy_row(step, update, rows, _in_every_iteration(row), iteration)


def _in_every_iteration(row: Tensor) -> Tensor:
    return row.view((1, *row.shape), (0, *row.strides))


def _copy_row(
    step: Step, access: Callable[[Tensor], Pointer], target: Tensor, source: Tensor, iteration: Tensor
) -> None:
    if not (target.size and source.size):
        return
    dtype, sides = target.dtype, (target, source)
    *outer, inner = collapse(target.shape[1:], target.strides[1:], source.strides[1:]) or [(1, 1, 1)]
    counts = [inner[0], *(n for _, *strides in outer for n in strides)]
    counts += [n for side in sides for n in (side.offset, side.strides[0])]
    word = widest_word(dtype, *counts) if inner[1:] == (1, 1) else dtype.itemsize
    elements = word // dtype.itemsize
    axes = [(size, a // elements, b // elements) for size, a, b in outer] + [
        (inner[0] // elements, *inner[1:])
    ]
    rank, nbytes = max_rank(axes), target.nbytes // target.shape[0]

    def rows(side: Tensor, which: int, access: Callable[[Tensor], Pointer]) -> Argument:
        row = view(access(side), [(axis[0], axis[which]) for axis in axes], rank)
        return row, (side.offset * dtype.itemsize - side.extent[0]) // word, side.strides[0] // elements

    step.launch_threads(
        instance("control/rows.cu", "copy_row", THREADS, WORDS_PER_THREAD, index_type(*sides), rank),
        ceil_div(nbytes // word, THREADS * WORDS_PER_THREAD) * THREADS,
        rows(target, 1, access),
        rows(source, 2, read),
        read(iteration),
        nbytes // word,
        word,
        nbytes=2 * nbytes,
        only_moves=True,
    )
