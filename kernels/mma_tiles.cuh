// The main loop that products and convolutions share on the tensor cores. registry/mma_tiles.py plans its launches.
//
// A block computes ROWS x COLUMNS sums, and each of its warps a rectangle of them. Slabs of both operands pass
// through a ring of STAGES places in dynamic shared memory, so that several are in flight while one is multiplied.
// A kernel finds its `TilePlace`, makes a loader for each operand, and calls `accumulate` and then `deliver`.
#pragma once
#include "epilogue.cuh"
#include "mma_slabs.cuh"
#include "parts.cuh"

extern __shared__ __align__(128) u8 tile_memory[];

template <int ROWS_, int COLUMNS_, int WARPS_DOWN, int WARPS_ACROSS, int STAGES_, int RESIDENT_BLOCKS_>
struct MmaTile {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, STAGES = STAGES_, RESIDENT_BLOCKS = RESIDENT_BLOCKS_;
  static constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS;
  // A warp's fragments of A and of B, each of 16 lines.
  static constexpr int DOWN = ROWS / WARPS_DOWN / 16, ACROSS = COLUMNS / WARPS_ACROSS / 16;
  // Products with so few results that they need parts choose a small tile.
  static constexpr bool HAS_PARTS = ROWS * COLUMNS <= 64 * 64;

  static DEVICE u32 warp_row() { return threadIdx.x / 32 / WARPS_ACROSS * (DOWN * 16); }
  static DEVICE u32 warp_column() { return threadIdx.x / 32 % WARPS_ACROSS * (ACROSS * 16); }
};

struct MmaTiling {
  Size rows, columns, depth;  // of each matrix, all below 2^31
  Parts parts;
  Divisor tiles_in_matrix, tiles_in_band;
};

// A block's share of the work. Blocks walk a matrix in bands of rows, down each column of a band, so that those
// that run together cover a squarish patch and find each other's slabs in L2.
template <class Tile>
struct TilePlace {
  static constexpr int BAND = 16;  // tiles

  i32 tile, part, matrix;
  i32 first_row, first_column, first_depth;
  i32 rows, columns, depth;  // what is left of the matrix from there on, and of this part

  DEVICE explicit TilePlace(const MmaTiling& tiling) : tile(blockIdx.x) {
    part = Tile::HAS_PARTS ? tiling.parts.count.split(tile) : 0;
    matrix = tile;
    i32 band = tiling.tiles_in_matrix.split(matrix);
    const u32 within = tiling.tiles_in_band.split(band);
    const u32 height = min((u32(tiling.rows()) + Tile::ROWS - 1) / Tile::ROWS - band * BAND, u32(BAND));
    first_row = (band * BAND + within % height) * Tile::ROWS;
    first_column = within / height * Tile::COLUMNS;
    first_depth = part * i32(tiling.parts.depth());
    rows = i32(tiling.rows()) - first_row;
    columns = i32(tiling.columns()) - first_column;
    depth = min(i32(tiling.depth()) - first_depth, i32(tiling.parts.depth()));
  }
};

template <class Tile>
struct Fragments {
  u32 a[Tile::DOWN][4], b[Tile::ACROSS][4];
};

// A warp's sums, for factors of types A and B. float means TF32.
template <class Tile, class A, class B = A>
struct TileSums {
  using Sum = Wrapping<A>;
  static constexpr int WIDTH = 2 * Tile::ACROSS;  // in mma results of 16 x 8

  Vector<Sum, 4> at[Tile::DOWN * WIDTH] = {};

  // Where in the tile the first two sums of at[n] lie. The other two are 8 rows further down.
  static DEVICE u32 row_of(int n) { return Tile::warp_row() + n / WIDTH * 16 + threadIdx.x % 32 / 4; }
  static DEVICE u32 column_of(int n) { return Tile::warp_column() + n % WIDTH * 8 + threadIdx.x % 4 * 2; }

  DEVICE void add(Fragments<Tile>& fragments) {
    if constexpr (is_same<A, float>) {
#pragma unroll
      for (int n = 0; n < Tile::DOWN * 4; ++n) fragments.a[n / 4][n % 4] = round_to_tf32(fragments.a[n / 4][n % 4]);
#pragma unroll
      for (int n = 0; n < Tile::ACROSS * 4; ++n) fragments.b[n / 4][n % 4] = round_to_tf32(fragments.b[n / 4][n % 4]);
    }
#pragma unroll
    for (int n = 0; n < Tile::DOWN * WIDTH; ++n) {
      // Back and forth, so that each mma shares an operand with the one before.
      const int i = n / WIDTH, j = i % 2 ? WIDTH - 1 - n % WIDTH : n % WIDTH;
      const u32* b = fragments.b[j / 2] + j % 2 * 2;
      multiply_add<A, B>(at[i * WIDTH + j], fragments.a[i], b[0], b[1]);
    }
  }
};

template <class Tile, class Sums, class LoaderA, class LoaderB>
DEVICE void accumulate(Sums& sums, LoaderA a, LoaderB b, i32 depth) {
  using A = typename LoaderA::Layout;
  using B = typename LoaderB::Layout;
  constexpr u32 STAGE = A::BYTES + B::BYTES, LAST_STAGE = (Tile::STAGES - 1) * STAGE;
  constexpr int LAST_STEP = STEPS_IN_SLAB - 1;

  SlabCopier<LoaderA> from_a{a};
  SlabCopier<LoaderB> from_b{b};
  const auto start_copies = [&](u32 stage, int share, int shares) {
    from_a.start(tile_memory + stage, share, shares);
    from_b.start(tile_memory + stage + A::BYTES, share, shares);
  };
  const auto finish_copies = [&](u32 stage) {
    from_a.finish(tile_memory + stage);
    from_b.finish(tile_memory + stage + A::BYTES);
    commit_copies();
  };
  const u32 in_a = A::template fragment_offset<true>(Tile::warp_row());
  const u32 in_b = B::template fragment_offset<false>(Tile::warp_column());
  Fragments<Tile> fragments[2];
  const auto load_fragments = [&](u32 stage, int step) {
    A::template load_fragments<true>(fragments[step % 2].a, tile_memory + stage, in_a, step);
    B::template load_fragments<false>(fragments[step % 2].b, tile_memory + stage + A::BYTES, in_b, step);
  };

#pragma unroll 1
  for (u32 stage = 0; stage < LAST_STAGE; stage += STAGE) start_copies(stage, 0, 1), finish_copies(stage);
  wait_for_copies<Tile::STAGES - 2>();
  __syncthreads();
  load_fragments(0, 0);

  // Each step loads the fragments of the next. A slab's one barrier thus comes before its last step, and says
  // both that the next slab has arrived and that this one may be overwritten.
  u32 reading = 0, writing = LAST_STAGE;
#pragma unroll 1
  do {
#pragma unroll
    for (int step = 0; step <= LAST_STEP; ++step) {
      if (step == LAST_STEP) {
        finish_copies(writing);
        wait_for_copies<Tile::STAGES - 2>();
        __syncthreads();
        writing = reading;
        reading = reading == LAST_STAGE ? 0 : reading + STAGE;
      }
      load_fragments(reading, (step + 1) % STEPS_IN_SLAB);
      if (step < LAST_STEP) start_copies(writing, step, LAST_STEP);
      sums.add(fragments[step % 2]);
    }
    depth -= A::DEPTH;
  } while (depth > 0);
  wait_for_copies<0>();
  __syncthreads();
}

// A tile's sums in shared memory, on their way from the layout of mma to threads that hold N of a row.
// Chunks are permuted within each 128 bytes, so that neither side meets a bank conflict.
template <class Sum, int COLUMNS, int N>
DEVICE Sum* staged_sum(u32 row, u32 column) {
  const u32 position = row * COLUMNS + column;
  return reinterpret_cast<Sum*>(tile_memory) + (position ^ row % 4 * 8 ^ (N > 4 ? position / 32 % 2 * 4 : 0));
}

// Adds up the parts, and stores the tile through the epilogue. There the matrix starts at `first_row` and
// `first_column`, which is a multiple of its own columns.
template <class Index, class Tile, class Sums, class Epilogue>
DEVICE void deliver(Sums& sums, const MmaTiling& tiling, const TilePlace<Tile>& place, const Epilogue& epilogue, Index first_row,
                    Index first_column = 0) {
  using Sum = typename Sums::Sum;
  constexpr int SUMS = Epilogue::SUMS_PER_RESULT;
  constexpr int N = sizeof(typename Epilogue::Result) * 8 <= 16 * SUMS ? 8 : 4;
  const auto staged = [](u32 row, u32 column) { return staged_sum<Sum, Tile::COLUMNS, N>(row, column); };

  if constexpr (Tile::HAS_PARTS)
    if (!tiling.parts.add_up<Tile::THREADS>(place.tile, place.part, sums.at)) return;
#pragma unroll
  for (int n = 0; n < 2 * Tile::DOWN * Sums::WIDTH; ++n) {
    const Sum* pair = sums.at[n / 2].at + n % 2 * 2;
    Sum* first = staged(Sums::row_of(0), Sums::column_of(n / 2)) + (n / 2 / Sums::WIDTH * 16 + n % 2 * 8) * Tile::COLUMNS;
    store_aligned<SHARED>(first, Vector<Sum, 2>{pair[0], pair[1]});
  }
  __syncthreads();

  const Index top = first_row + place.first_row, left = first_column + place.first_column;
  const int rows = min(place.rows, Tile::ROWS);
  if (epilogue.template is_regular<N>(tiling.columns())) {
    constexpr int APART = Tile::THREADS * N / Tile::COLUMNS;
    using Operands = typename Epilogue::template Regular<N>;
    constexpr int MOST = sizeof(Operands) <= 80 ? 4 : sizeof(Operands) <= 160 ? 2 : 1;  // as registers allow
    constexpr int IN_FLIGHT = Tile::ROWS / APART < MOST ? Tile::ROWS / APART : MOST;
    const int column = threadIdx.x * N % Tile::COLUMNS;
    const Index across = left + column;
    if (column >= place.columns) return;
#pragma unroll 1
    for (int first = threadIdx.x * N / Tile::COLUMNS; first < rows; first += IN_FLIGHT * APART) {
      Operands operands[IN_FLIGHT];
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; ++n)  // rows beyond the end repeat the first, and are not stored
        operands[n] = epilogue.template fetch_regular<N>(top + first + (first + n * APART < rows ? n * APART : 0), across);
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; ++n) {
        const int row = first + n * APART;
        Vector<Sum, 4> quads[N / 4];
#pragma unroll
        for (int q = 0; q < N / 4; ++q) quads[q] = load_aligned<4, SHARED>(staged(row, column + 4 * q));
        Vector<Sum, N> of_row;
        memcpy(&of_row, quads, sizeof(of_row));
        if (row < rows) epilogue.store_regular(top + row, across, of_row, operands[n]);
      }
    }
  } else {
#pragma unroll 1
    for (u32 position = threadIdx.x * SUMS; position < rows * Tile::COLUMNS; position += Tile::THREADS * SUMS) {
      const int row = position / Tile::COLUMNS, column = position % Tile::COLUMNS;
      if (column < place.columns)
        epilogue.store(top + row, left + column, SUMS, load_aligned<SUMS, SHARED>(staged(row, column)));
    }
  }
}
