// How a tile's sums leave the tensor cores' registers: through shared memory, and from there in rows through the epilogue.
#pragma once
#include "epilogue.cuh"
#include "mma_tiles.cuh"

// Sums on their way from the layout of mma to threads that hold RUN of a row. Chunks are permuted within each
// 128 bytes, so that neither side meets a bank conflict.
template <class Sum, int COLUMNS, int RUN>
struct StagedSums {
  static DEVICE Sum* at(u32 row, u32 column) {
    const u32 position = row * COLUMNS + column;
    return reinterpret_cast<Sum*>(tile_memory) + (position ^ row % 4 * 8 ^ (RUN > 4 ? position / 32 % 2 * 4 : 0));
  }

  template <int N>
  static DEVICE Vector<Sum, N> load(u32 row, u32 column) {
    constexpr int PIECE = N < 4 ? N : 4;
    Vector<Sum, PIECE> pieces[N / PIECE];
#pragma unroll
    for (int n = 0; n < N / PIECE; ++n) pieces[n] = load_aligned<PIECE, SHARED>(at(row, column + n * PIECE));
    Vector<Sum, N> run;
    memcpy(&run, pieces, sizeof(run));
    return run;
  }
};

// Each thread takes N columns down the tile, with the operands of up to MOST_IN_FLIGHT rows on their way at once.
template <int N, int MOST_IN_FLIGHT, class Staged, class Tile, class Epilogue, class Index>
DEVICE void store_rows(const TilePlace<Tile>& place, const Epilogue& epilogue, Index top, Index left) {
  using Operands = typename Epilogue::template Regular<N>;
  constexpr int APART = Tile::THREADS * N / Tile::COLUMNS, PASSES = Tile::ROWS / APART;
  constexpr int IN_FLIGHT = [] {
    int count = MOST_IN_FLIGHT;
    while (count > 1 && (count > PASSES || count * sizeof(Operands) > 80 * sizeof(u32))) count /= 2;
    return count;
  }();
  const int rows = min(place.rows, Tile::ROWS), column = threadIdx.x * N % Tile::COLUMNS;
  if (column >= place.columns) return;
#pragma unroll 1
  for (int first = threadIdx.x * N / Tile::COLUMNS; first < rows; first += IN_FLIGHT * APART) {
    Operands operands[IN_FLIGHT];
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n)  // rows beyond the end repeat the first, and are not stored
      operands[n] = epilogue.template fetch_regular<N>(top + first + (first + n * APART < rows ? n * APART : 0), left + column);
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) {
      const int row = first + n * APART;
      if (row < rows) epilogue.store_regular(top + row, left + column, Staged::template load<N>(row, column), operands[n]);
    }
  }
}

// Adds up the parts, and stores the tile through the epilogue. There the matrix starts at `first_row` and
// `first_column`, which is a multiple of its own columns.
template <class Index, class Tile, class Sums, class Epilogue>
DEVICE void deliver(Sums& sums, const MmaTiling& tiling, const TilePlace<Tile>& place, const Epilogue& epilogue, Index first_row,
                    Index first_column = 0) {
  using Sum = typename Sums::Sum;
  constexpr int SUMS = Epilogue::SUMS_PER_RESULT;
  constexpr int RUN = sizeof(typename Epilogue::Result) * 8 <= 16 * SUMS ? 8 : 4;
  using Staged = StagedSums<Sum, Tile::COLUMNS, RUN>;

  if constexpr (Tile::HAS_PARTS)
    if (!tiling.parts.add_up<Tile::THREADS>(place.tile, place.part, sums.at)) return;
#pragma unroll
  for (int n = 0; n < 2 * Tile::DOWN * Sums::WIDTH; ++n) {
    const Sum* pair = sums.at[n / 2].at + n % 2 * 2;
    Sum* first = Staged::at(Sums::row_of(0), Sums::column_of(n / 2)) + (n / 2 / Sums::WIDTH * 16 + n % 2 * 8) * Tile::COLUMNS;
    store_aligned<SHARED>(first, Vector<Sum, 2>{pair[0], pair[1]});
  }
  __syncthreads();

  const Index top = first_row + place.first_row, left = first_column + place.first_column;
  if (epilogue.template is_regular<RUN>(tiling.columns())) store_rows<RUN, 32 / RUN, Staged>(place, epilogue, top, left);
  else store_rows<SUMS, 4, Staged>(place, epilogue, top, left);
}

// For before the main loop. A bias is a weight, which a small product would otherwise wait for at its very end.
template <class Index, class Tile, class Epilogue>
DEVICE void prefetch_bias(const TilePlace<Tile>& place, const Epilogue& epilogue, Index first_row) {
  const int column = threadIdx.x * 8;
  if (column < min(place.columns, Tile::COLUMNS)) epilogue.prefetch(first_row + place.first_row, Index(place.first_column + column));
}
