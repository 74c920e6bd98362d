"""`g_idx`: the blocks of a MatMulNBits may be scattered along K, as GPTQ's act-order leaves them.

Sorting K by block makes them whole again. The weights are sorted once, and the rows' elements in each run.
"""

from typing import NamedTuple

import numpy as np

from ep_cuda.core.dtypes import INT32, UINT8, Array
from ep_cuda.registry.base.launching import ceil_div
from ep_cuda.registry.quantization.block_tables import Coding
from ep_cuda.registry.quantization.packed_codes import by_rows, packed, unpacked


class ActOrder(NamedTuple):
    sources: Array  # for each sorted k, its own. K stands for a zero that fills up a block.
    groups: Array  # for each sorted block, the number of its scale

    @staticmethod
    def of(g_idx: Array, block: int) -> "ActOrder":
        """A group with more members than `block` takes several blocks, and an empty one none."""
        counts, order = np.bincount(g_idx), np.argsort(g_idx, kind="stable")
        spans = (counts + block - 1) // block
        gaps = spans * block - counts
        places = np.arange(len(g_idx)) + (np.cumsum(gaps) - gaps)[g_idx[order]]
        sources = np.full(places[-1] + 1, len(g_idx), INT32)
        sources[places] = order
        return ActOrder(sources, np.repeat(np.arange(len(counts), dtype=INT32), spans))

    @staticmethod
    def plain(k: int, block: int) -> "ActOrder":
        return ActOrder(np.arange(k, dtype=INT32), np.arange(ceil_div(k, block), dtype=INT32))

    def is_plain(self, k: int, block: int) -> bool:
        return all(map(np.array_equal, self, ActOrder.plain(k, block)))

    def sorted_tables(self, coding: Coding, k: int, codes: Array, *factors: Array) -> list[Array]:
        """Codes, scales and any zero points, each with a row for each column."""
        sources = np.minimum(self.sources, k - 1)  # any code will do against a zero
        out = np.empty((len(codes), ceil_div(len(sources), coding.in_byte)), UINT8)

        def sort(rows: slice) -> None:
            out[rows] = packed(unpacked(codes[rows], coding.bits).take(sources, 1), coding.bits)

        def of_groups(table: Array) -> Array:
            if table.dtype == UINT8:
                return packed(unpacked(table, coding.bits).take(self.groups, 1), coding.bits)
            return table.take(self.groups, 1)

        by_rows(sort, out)
        return [out, *map(of_groups, factors)]


# The inputs of a Pad that gives each row that zero.
ONE_MORE_ZERO = np.array([0, 1], np.int64), None, np.array([-1], np.int64)
