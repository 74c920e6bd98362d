"""The orders in which onnxruntime's prepacking leaves the codes of its CUTLASS kernels."""

import functools

import numpy as np

from ep_cuda.core.dtypes import INT32, Array
from ep_cuda.registry.quantization.packed_codes import by_rows, packed, unpacked

SM80, SM90 = 1, 2  # as `weight_prepacked` names them
# Codes move only among this many neighbouring columns, and N is a multiple of it.
MIXED_COLUMNS = 4
_INTERLEAVED_K = 64


def k_multiple(layout: int) -> int:
    """Of which K must be one."""
    return _INTERLEAVED_K if layout == SM80 else 32


@functools.lru_cache(maxsize=16)
def code_places(k: int, bits: int, layout: int) -> Array:
    """[MIXED_COLUMNS, K]: where each code is among those of the columns. Layout 0 is the plain order."""
    places: Array = np.arange(MIXED_COLUMNS * k, dtype=INT32)
    if layout == SM80:  # as many columns as fill 16 bits take turns
        places = places.reshape(-1, k // _INTERLEAVED_K, 16 // bits, _INTERLEAVED_K).swapaxes(1, 2)
    if layout:
        # Four words are an mma's four lanes. Each holds the first halves of its pairs, and then the second.
        places = places.reshape(-1, 4, 2, 16 // bits).transpose(0, 3, 1, 2)
    return places.reshape(MIXED_COLUMNS, k)


def unprepacked(codes: Array, bits: int, layout: int) -> Array:
    """Bytes of shape [N, K * bits / 8], in the plain order."""
    mixed = codes.reshape(-1, MIXED_COLUMNS * codes.shape[1])
    places, plain = code_places(codes.shape[1] * 8 // bits, bits, layout).ravel(), np.empty_like(mixed)

    def reorder(rows: slice) -> None:
        plain[rows] = packed(unpacked(mixed[rows], bits).take(places, 1), bits)

    by_rows(reorder, plain)
    return plain.reshape(codes.shape)
