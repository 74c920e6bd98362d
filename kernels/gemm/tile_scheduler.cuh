// Which tile of a GEMM on the tensor cores a block computes. registry/gemm/plans.py fills the struct.
#pragma once
#include "gemm/warp_epilogue.cuh"
#include "gemm/split_k.cuh"

struct MmaTiling {
  Size m, n, k;  // all below 2^31
  SplitK split_k;
  Divisor tiles_in_matrix, tiles_in_band;
  Size last_band;
  Divisor last_height;  // of that band, in tiles
  Size count;           // of all tiles, times their splits
};

// Threadblock swizzling: blocks walk a matrix in bands of rows, down each column of a band, so that those that run
// together cover a squarish patch and find each other's K tiles in L2. The tiling counts a cluster's tiles, which lie
// side by side, as one.
template <class Tile>
struct WorkTile {
  static constexpr int BAND = 16;  // tiles

  i32 tile, split, matrix;
  i32 first_row, first_column, first_k;
  i32 rows, columns, k;  // what is left of the matrix from there on, and of this split

  DEVICE WorkTile(const MmaTiling& tiling, i32 number) : tile(number) {
    split = Tile::HAS_SPLIT_K ? tiling.split_k.count.split(tile) : 0;
    matrix = tile;
    i32 band = tiling.tiles_in_matrix.split(matrix);
    const u32 within = tiling.tiles_in_band.split(band);
    i32 across = within;
    const i32 down = tiling.last_height.split(across);
    const bool is_last = band == i32(tiling.last_band());
    first_row = (band * BAND + (is_last ? down : within % BAND)) * Tile::ROWS;
    first_column = ((is_last ? across : within / BAND) * Tile::CLUSTER + blockIdx.x % Tile::CLUSTER) * Tile::COLUMNS;
    first_k = split * i32(tiling.split_k.k_per_split());
    rows = i32(tiling.m()) - first_row;
    columns = i32(tiling.n()) - first_column;
    k = Tile::HAS_SPLIT_K ? min(i32(tiling.k()) - first_k, i32(tiling.split_k.k_per_split())) : i32(tiling.k());
  }

  // Of the results from this row and column of the tile on. In the epilogue's planes the matrices lie one below the
  // other, or else SIDE_BY_SIDE.
  template <class Index, bool SIDE_BY_SIDE>
  DEVICE Corner<Index> corner(const MmaTiling& tiling, i32 row, i32 column) const {
    return {(SIDE_BY_SIDE ? 0 : matrix * Index(tiling.m())) + first_row + row,
            (SIDE_BY_SIDE ? matrix * Index(tiling.n()) : 0) + first_column + column, rows - row, columns - column};
  }
};

// Up to three batch axes, which all operands of a GEMM share.
struct BatchAxes {
  Divisor inner, middle;

  // `strides` are innermost first, and fit 32 bits.
  DEVICE u64 locate(i32 matrix, const Size (&strides)[3]) const {
    const u32 first = inner.split(matrix), second = middle.split(matrix);
    return mad_wide(mad_wide(mad_wide(0, first, strides[0]()), second, strides[1]()), matrix, strides[2]());
  }
};
