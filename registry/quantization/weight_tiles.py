"""Lays quantised weights out as kernels/quantization/weight_tiles.cuh describes, in about as many bytes."""

import functools
import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ep_cuda.core.dtypes import BFLOAT16, FLOAT16, INT32, UINT8, Array, DType
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read, write
from ep_cuda.registry.base.launching import ceil_div, cuda_type, divisor, instance
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.quantization.act_order import ActOrder
from ep_cuda.registry.quantization.block_tables import BlockTable, Coding
from ep_cuda.registry.quantization.gguf import FORMATS, codebook_of
from ep_cuda.registry.quantization.packed_codes import by_rows, packed, unpacked
from ep_cuda.registry.quantization.prepacked import MIXED_COLUMNS, code_places

STRIP, PART_K = 16, 64
# A pass's note on a node whose weights it has tiled: their N.
TILED_COLUMNS = "tiled columns"
_SOURCE = "quantization/weight_tiles.cu"
LONGEST_BLOCK = 128  # a longer one repeats its scale
_WARPS = 8
# These are a float16 scale and then codes of this many bits, and so can take the quicker BlockCodes.
_PLAIN_GGUF = {"gguf:q4_0": 4, "gguf:q8_0": 8}
_TWO_LEVEL_GGUF = "gguf:q4_k"


class TileFormat(NamedTuple):
    struct: str
    arguments: str
    k: int
    nbytes: int
    codebook: str | None = None
    # For trials: under this mask and with these bits set, any bytes decode to weights of moderate size.
    tame: tuple[int, int] = 0x87, 0x38
    # Whether a weight is an integer times a scale, which 32 or more of K share.
    has_whole_codes: bool = False

    @property
    def parameter(self) -> str:
        """The Format for `instance`."""
        return f"{self.struct}<{self.arguments}>"

    @property
    def is_plain(self) -> bool:
        """Whether decoding it takes few registers."""
        return self.struct != "GgufBlocks"


def shrinkage(floats: DType | None, scales: DType) -> int:
    """Float codes are decoded as 2 ** -shrinkage of their values, given scales of that type."""
    if floats is None:
        return 0
    describe: Any = ml_dtypes.finfo
    return int(describe(floats).minexp - describe(BFLOAT16 if scales == BFLOAT16 else FLOAT16).minexp)


@functools.cache
def tile_format(coding: Coding) -> TileFormat:
    if coding.gguf in _PLAIN_GGUF:
        return tile_format(_as_block_codes(coding))
    if coding.gguf == _TWO_LEVEL_GGUF:
        k = coding.block
        return TileFormat("TwoLevelCodes", str(k), k, STRIP * (k // 2 + k // 16 + 4))
    if coding.gguf:
        struct, elements, nbytes, codebook = FORMATS[coding.gguf]
        k = max(elements, PART_K)
        arguments = f"{struct}, {elements}, {nbytes}"
        form = TileFormat("GgufBlocks", arguments, k, STRIP * k // elements * nbytes, codebook)
        return form._replace(tame=(7, 0x78)) if "MXFP4" in struct else form  # its scale is a bare exponent
    if coding.has_units:
        k = LONGEST_BLOCK
        return TileFormat("TwoLevelFloats", str(k), k, STRIP * (k // 2 + k // coding.block + 4))
    block, held = min(coding.block, LONGEST_BLOCK), coding.scales or coding.dtype
    k = max(block, PART_K)
    scales = STRIP * k // block * held.itemsize
    zeros = {"FLOAT_ZERO": scales, "CODED_ZERO": 32 * ceil_div(k // block * coding.bits, 16)}
    nbytes = STRIP * k * coding.bits // 8 + scales + zeros.get(coding.zero_point, 0)
    if coding.codebook:
        return TileFormat("CodebookCodes", f"{block}, {cuda_type(held)}", k, nbytes, coding.codebook)
    if not coding.floats:
        arguments = f"{coding.bits}, {block}, {cuda_type(held)}, {coding.zero_point}"
        is_whole = block >= 32 and coding.zero_point != "FLOAT_ZERO"
        return TileFormat("BlockCodes", arguments, k, nbytes, has_whole_codes=is_whole)
    fields = ml_dtypes.finfo(coding.floats)  # type: ignore[no-untyped-call]
    top_byte = np.array(2.0 ** (shrinkage(coding.floats, held) - 2), held).tobytes()[-1]
    arguments = f"{fields.nexp}, {fields.nmant}, {block}, {cuda_type(held)}"
    return TileFormat("FloatCodes", arguments, k, nbytes, tame=(0x81, top_byte & ~1))


class TiledWeights(NamedTuple):
    format: TileFormat
    tiles: Tensor  # bytes of shape [strips, tiles, bytes], dense and aligned
    columns: int

    @property
    def strip_bytes(self) -> int:
        return math.prod(self.tiles.shape[-2:])

    @property
    def argument(self) -> Argument:
        codebook = read(codebook_of(self.format.codebook)) if self.format.codebook else 0
        return read(self.tiles), self.strip_bytes, codebook, int(self.tiles.buffer.contents is not None)

    def gather_into(self, step: Step, out: Tensor, indices: Tensor) -> None:
        """Each row of `out` becomes the column that its index names."""
        parts = ceil_div(out.shape[-1], PART_K)
        step.require(indices.size * parts < 2**31, "there are too many indices")
        step.launch(
            instance(_SOURCE, "gather_tiles", out.dtype, self.format.parameter, indices.dtype),
            ceil_div(indices.size * parts, _WARPS),
            32 * _WARPS,
            write(out),
            indices.size * parts,
            divisor(parts),
            out.shape[-1],
            self.columns,
            self.argument,
            read(indices),
            step.error_word("an index is out of range"),
            nbytes=out.nbytes + indices.nbytes + self.strip_bytes // STRIP * indices.size,
        )


def tiled_on_device(step: Step, table: BlockTable, order: ActOrder, k: int, prepacked: int) -> TiledWeights:
    """For weights that no pass has tiled, such as inputs. Their own K is `k`."""
    coding, (n, stored_k), form = table.coding, table.shape, tile_format(table.coding)
    tiles, block = ceil_div(len(order.sources), form.k), min(coding.block, LONGEST_BLOCK)
    step.reserve_table(MIXED_COLUMNS * max(tiles * form.k, stored_k))
    places = np.full((MIXED_COLUMNS, tiles * form.k), -1, INT32)
    (used,) = np.nonzero(order.sources < k)
    places[:, used] = code_places(stored_k, coding.bits, prepacked)[:, order.sources[used]]
    groups = np.pad(order.groups.repeat(coding.block // block), (0, form.k // block), constant_values=-1)
    out = step.new_scratch(UINT8, (ceil_div(n, STRIP), tiles, form.nbytes))
    count = out.size // form.nbytes
    step.launch(
        instance(_SOURCE, "tile_weights", form.arguments),
        ceil_div(count, _WARPS),
        32 * _WARPS,
        write(out),
        count,
        divisor(tiles),
        n,
        read(Tensor.constant("places of codes", places)),
        read(Tensor.constant("groups", groups)),
        *table.members,
    )
    return TiledWeights(form, out, n)


def tiled(coding: Coding, codes: Array, *factors: Array | None) -> Array:
    """Bytes of shape [strips, tiles, bytes], from the coding's tables, which have a row for each column."""
    form = tile_format(coding)
    block_bytes = FORMATS[coding.gguf].nbytes if coding.gguf else coding.block // coding.in_byte
    k = codes.shape[1] * coding.block // block_bytes
    out = np.empty((ceil_div(len(codes), STRIP), ceil_div(k, form.k), form.nbytes), UINT8)

    def fill(strips: slice) -> None:
        columns = slice(strips.start * STRIP, strips.stop * STRIP)
        _fill(out[strips], coding, *(x[columns] for x in (codes, *factors) if x is not None))

    by_rows(fill, out)
    return out


def _as_block_codes(coding: Coding) -> Coding:
    return Coding(FLOAT16, UINT8, None, _PLAIN_GGUF[coding.gguf or ""], coding.block)


def _fill(out: Array, coding: Coding, codes: Array, *factors: Array) -> None:
    if coding.gguf in _PLAIN_GGUF:
        blocks = codes.reshape(len(codes), -1, FORMATS[coding.gguf].nbytes)
        coding, factors = _as_block_codes(coding), (blocks[..., :2].copy().view(FLOAT16)[..., 0],)
        # Q4_0's nibbles are 16 apart, and Q8_0's codes signed.
        codes = blocks[..., 2:]
        codes = packed(np.concatenate([codes & 15, codes >> 4], 2), 4) if coding.bits == 4 else codes ^ 128
        codes = codes.reshape(len(codes), -1)
    (strips, tiles, nbytes), k, block = out.shape, tile_format(coding).k, min(coding.block, LONGEST_BLOCK)

    def padded(matrix: Array, in_tile: int) -> Array:
        lacking = strips * STRIP - len(matrix), tiles * in_tile - matrix.shape[1]
        return np.pad(matrix, [(0, n) for n in lacking]) if any(lacking) else np.ascontiguousarray(matrix)

    def for_each_block(matrix: Array) -> Array:
        """[strips, tiles, g, block, h]"""
        if coding.block > block:
            matrix = matrix.repeat(coding.block // block, 1)
        halves = padded(matrix[:, : tiles * k // block], k // block).reshape(strips, 2, -1)
        both = np.stack([halves[:, 0], halves[:, 1]], -1).reshape(strips, 8, -1)
        by_tile = both.view(f"V{2 * k // block * matrix.itemsize}").swapaxes(1, 2).copy()
        return by_tile.view(matrix.dtype).reshape(strips, tiles, 8, -1, 2)

    if coding.gguf == _TWO_LEVEL_GGUF:
        block_bytes = FORMATS[coding.gguf].nbytes
        pieces = _two_levels(padded(codes, block_bytes).reshape(strips * STRIP, tiles, block_bytes))
    elif coding.gguf:
        pieces = [padded(codes, nbytes // STRIP).reshape(strips, STRIP, tiles, -1).swapaxes(1, 2)]
    elif coding.has_units:
        # From [strips, h, g, tiles, parts, words, blocks]
        multiples = padded(factors[0], k // block).reshape(strips, 2, 8, tiles, -1, 2, 2)
        units = padded(factors[1].repeat(tiles, 1), 1).reshape(strips, 2, 8, tiles)
        in_order = multiples.transpose(0, 3, 4, 2, 5, 1, 6), units.transpose(0, 3, 2, 1)
        pieces = [_in_lanes(padded(codes, k // 2), 4), *map(np.ascontiguousarray, in_order)]
    else:
        pieces = [_in_lanes(padded(codes, k * coding.bits // 8), coding.bits), for_each_block(factors[0])]
    if coding.zero_point == "FLOAT_ZERO":
        pieces.append(for_each_block(factors[1]))
    elif coding.zero_point == "CODED_ZERO":
        zeros = for_each_block(unpacked(factors[1], coding.bits)).astype(np.uint32)
        fields, in_word = np.moveaxis(zeros[..., 0] | zeros[..., 1] << 16, 3, 0), 16 // coding.bits
        words = np.zeros((strips, tiles, 8, ceil_div(len(fields), in_word)), np.uint32)
        for n, field in enumerate(fields):
            words[..., n // in_word] |= field << n % in_word * coding.bits
        pieces.append(words)
    np.concatenate([piece.reshape(strips, tiles, -1).view(UINT8) for piece in pieces], 2, out=out)


def _two_levels(blocks: Array) -> list[Array]:
    """The pieces of TwoLevelCodes, from Q4_K's blocks as [columns, tiles, bytes]."""
    columns, tiles, _ = blocks.shape
    units = blocks[..., :4].copy().view(np.uint16) ^ np.array(
        [0, 0x8000], np.uint16
    )  # it subtracts its offsets
    # Of the eight scales and the eight offsets, the last four borrow the top bits of the first four.
    first, nibbles = blocks[..., 4:12].reshape(columns, tiles, 2, 4), blocks[..., 12:16]
    multiples = np.concatenate([first & 63, np.stack([nibbles & 15, nibbles >> 4], 2) | first >> 6 << 4], 3)
    runs = blocks[..., 16:].reshape(columns, -1, 32)
    codes = packed(np.concatenate([runs & 15, runs >> 4], 2), 4).reshape(columns, -1)
    return [
        _in_lanes(codes, 4),
        # From [strips, h, g, tiles, scale or offset, parts, blocks]
        np.ascontiguousarray(multiples.reshape(-1, 2, 8, tiles, 2, 4, 2).transpose(0, 3, 5, 2, 6, 4, 1)),
        np.ascontiguousarray(units.reshape(-1, 2, 8, tiles, 2).transpose(0, 3, 2, 4, 1)),
    ]


def _in_lanes(codes: Array, bits: int) -> Array:
    """The codes of whole strips and parts, as [strips, parts, words]."""
    in_word = 16 // bits  # pairs
    pairs = unpacked(codes, 4) if bits == 2 else codes.view(f"u{bits // 4}")
    pairs = pairs.reshape(-1, in_word, 4)
    by_lane = np.empty((4, len(pairs), in_word), pairs.dtype)
    for t, j in np.ndindex(4, in_word):  # NumPy is slow on short innermost axes
        by_lane[t, :, j] = pairs[:, j, t]
    words = (packed(by_lane.ravel(), 4) if bits == 2 else by_lane.ravel()).view(np.uint32)
    # Even codes to the low half and odd ones to the high half, by exchanging ever wider fields.
    for width, mask in ((2, 0x0C0C0C0C), (4, 0x00F000F0), (8, 0x0000FF00)):
        if width >= bits:
            differences = (words ^ words >> width) & mask
            words ^= differences | differences << width
    # [t, strips, h, g, parts], each element a lane's words for a column
    columns = words.view(f"V{2 * bits}").reshape(4, len(codes) // STRIP, 2, 8, -1)
    order = (1, 4, 2, 3, 0) if bits == 8 else (1, 4, 3, 0, 2)
    return np.ascontiguousarray(columns.transpose(order)).view(np.uint32)
