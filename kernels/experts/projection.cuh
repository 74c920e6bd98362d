// One projection of a mixture of experts: a grouped GEMM whose rows are gathered. A block multiplies one tile of routes
// with some columns and one share of K of their expert. registry/experts/moe.py fills the structs.
//
// A Product is what differs between kinds of weights. It has ROWS, COLUMNS and THREADS, `multiply`, which leaves the
// tile's sums in shared memory, and `sums_at(row, column)`.
#pragma once
#include "experts/results.cuh"
#include "experts/routes.cuh"

// Weights or biases by column, of which the even ones may be gates and the odd ones their values, wherever those lie.
template <class T>
struct PairedColumns {
  Pointer<T> even, odd;  // null if omitted
  Size odd_offset, pair_stride, expert_stride;

  DEVICE bool has(i32 column) const { return column % 2 ? odd.address() : even.address(); }

  DEVICE const T* at(i32 expert, i32 column) const {
    return (column % 2 ? odd() + odd_offset() : even()) + expert * expert_stride() + column / 2 * pair_stride();
  }
};

template <class T>
struct Projection {
  Pointer<T> x;
  Size pitch;  // of x, in bytes
  Divisor routes_per_row, column_tiles, splits;
  Size columns, k, k_per_split;
  PairedColumns<T> bias;
  Pointer<float> expert_scales;  // null if omitted
};

// A block's part of one expert's matrix.
struct Patch {
  i32 expert, first_column, columns_left, first_k, k;
};

template <class T, class Product, class Routes, class Results>
DEVICE void project(const Projection<T>& projection, const Product& product, const Routes& routes, const Results& results) {
  constexpr int ACROSS = Product::COLUMNS / 4;
  i32 number = blockIdx.x;
  const i32 column_tile = projection.column_tiles.split(number), split = projection.splits.split(number);
  const i32 first_column = column_tile * Product::COLUMNS, columns_left = projection.columns() - first_column;
  const i32 first_k = split * projection.k_per_split(), k = min(projection.k() - first_k, projection.k_per_split());
  const i32 column = threadIdx.x % ACROSS * 4;
  wait_for_predecessors();
  auto tile = routes.template tile<Product::ROWS>(number);
  if (tile.expert != NONE) {
    float scale = 1;
    Vector<T, 4> bias = {};
    const auto fetch = [&] {
      if (projection.expert_scales.address()) scale = projection.expert_scales()[tile.expert];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (split == 0 && column + j < columns_left && projection.bias.has(j))
          bias.at[j] = *projection.bias.at(tile.expert, first_column + column + j);
    };
    // A small tile would notice the wait for these, and a large one has no registers to hold them meanwhile.
    constexpr bool FETCHES_EARLY = Product::ROWS <= 16;
    if (FETCHES_EARLY) fetch();
    product.multiply(projection, Patch{tile.expert, first_column, columns_left, first_k, k}, [&](int row) {
      i32 source = tile.route(row);
      if (source != NONE) projection.routes_per_row.split(source);
      return source;
    });
    if constexpr (Product::ROWS >= 128) {
      asm volatile("" : "+r"(number));  // so that the tile is found again, and not held in registers
      tile = routes.template tile<Product::ROWS>(number);
    }
    if (!FETCHES_EARLY) fetch();

#pragma unroll 1
    for (int row = threadIdx.x / ACROSS; row < Product::ROWS; row += Product::THREADS / ACROSS) {
      const i32 route = tile.route(row);
      if (route == NONE) continue;
      Sums sums = load_aligned<4, SHARED>(Product::sums_at(row, column));
#pragma unroll
      for (int j = 0; j < 4; ++j) sums.at[j] = column + j < columns_left ? fmaf(sums.at[j], scale, widen(bias.at[j])) : 0;
      results.store(route, split, first_column + column, sums);
    }
  }
  results.template finish<Product::COLUMNS>(column_tile);
}
