// The main loop that GEMM and convolution share on mma.sync. registry/gemm/plans.py plans its launches.
//
// A block computes ROWS x COLUMNS sums, and each of its warps a rectangle of them. K tiles of both operands pass
// through a ring of STAGES buffers in dynamic shared memory, so that several are in flight while one is multiplied.
// A kernel finds its `WorkTile`, makes a loader for each operand, and calls `main_loop` and then `store_tile`.
#pragma once
#include "gemm/warp_epilogue.cuh"
#include "gemm/mma_k_tiles.cuh"
#include "gemm/tile_scheduler.cuh"

extern __shared__ __align__(1024) u8 tile_memory[];

template <int ROWS_, int COLUMNS_, int WARPS_DOWN, int WARPS_ACROSS, int STAGES_, int RESIDENT_BLOCKS_>
struct MmaTile {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, STAGES = STAGES_, RESIDENT_BLOCKS = RESIDENT_BLOCKS_;
  static constexpr int CLUSTER = 1;
  static constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS;
  // A warp's fragments of A and of B, each 16 long in M or N.
  static constexpr int DOWN = ROWS / WARPS_DOWN / 16, ACROSS = COLUMNS / WARPS_ACROSS / 16;
  // GEMMs with so few results that they need split-K choose a small tile.
  static constexpr bool HAS_SPLIT_K = ROWS * COLUMNS <= 64 * 64;

  static DEVICE u32 warp_row() { return threadIdx.x / 32 / WARPS_ACROSS * (DOWN * 16); }
  static DEVICE u32 warp_column() { return threadIdx.x / 32 % WARPS_ACROSS * (ACROSS * 16); }
};

template <class Tile>
struct Fragments {
  u32 a[Tile::DOWN][4], b[Tile::ACROSS][4];
};

// A warp's sums, for operands of types A and B. float means TF32.
template <class Tile, class A, class B = A>
struct TileSums {
  using Sum = Wrapping<A>;
  static constexpr int WIDTH = 2 * Tile::ACROSS;  // in mma results of 16 x 8

  Vector<Sum, 4> at[Tile::DOWN * WIDTH] = {};
  Vector<Sum, 4> of_k_tile[needs_promotion<A> ? Tile::DOWN * WIDTH : 1] = {};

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
      mma_sync<A, B>((needs_promotion<A> ? of_k_tile : at)[i * WIDTH + j], fragments.a[i], b[0], b[1]);
    }
  }

  DEVICE void finish_k_tile() {
    if constexpr (needs_promotion<A>)
#pragma unroll
      for (int n = 0; n < 4 * Tile::DOWN * WIDTH; ++n) at[n / 4].at[n % 4] += of_k_tile[n / 4].at[n % 4], of_k_tile[n / 4].at[n % 4] = 0;
  }
};

// The part of the epilogue that falls to this warp.
template <class Index, bool SIDE_BY_SIDE, class Tile, class Epilogue>
DEVICE auto warp_epilogue(const MmaTiling& tiling, const WorkTile<Tile>& work, const Epilogue& epilogue) {
  const auto corner = work.template corner<Index, SIDE_BY_SIDE>(tiling, Tile::warp_row(), Tile::warp_column());
  return WarpEpilogue<Tile::DOWN, 16, 16 * Tile::ACROSS, Epilogue, Index>(epilogue, corner, tiling.n());
}

// Waits for the launches before this one. `prefetch_epilogue` runs once the first K tiles are on their way.
template <class Tile, class Sums, class LoaderA, class LoaderB, class Meanwhile>
DEVICE void main_loop(Sums& sums, LoaderA a, LoaderB b, i32 k, Meanwhile prefetch_epilogue) {
  using A = typename LoaderA::Layout;
  using B = typename LoaderB::Layout;
  constexpr u32 STAGE = A::BYTES + B::BYTES, LAST_STAGE = (Tile::STAGES - 1) * STAGE;
  constexpr int LAST_STEP = STEPS_IN_K_TILE - 1;

  KTileCopier<LoaderA> from_a{a};
  KTileCopier<LoaderB> from_b{b};
  const auto start_copies = [&](u32 stage, int share, int shares) {
    from_a.start(tile_memory + stage, share, shares);
    from_b.start(tile_memory + stage + A::BYTES, share, shares);
  };
  const auto finish_copies = [&](u32 stage) {
    from_a.finish(tile_memory + stage);
    from_b.finish(tile_memory + stage + A::BYTES);
    cp_async_commit();
  };

  wait_for_predecessors();
#pragma unroll 1
  for (u32 stage = 0; stage < LAST_STAGE; stage += STAGE) start_copies(stage, 0, 1), finish_copies(stage);
  prefetch_epilogue();

  const u32 in_a = A::template fragment_offset<true>(Tile::warp_row());
  const u32 in_b = B::template fragment_offset<false>(Tile::warp_column());
  Fragments<Tile> fragments[2];
  const auto load_fragments = [&](u32 stage, int step) {
    A::template load_fragments<true>(fragments[step % 2].a, tile_memory + stage, in_a, step);
    B::template load_fragments<false>(fragments[step % 2].b, tile_memory + stage + A::BYTES, in_b, step);
  };
  cp_async_wait<Tile::STAGES - 2>();
  __syncthreads();
  load_fragments(0, 0);

  // Each step loads the fragments of the next. A K tile's one barrier thus comes before its last step, and says
  // both that the next K tile has arrived and that this one may be overwritten.
  u32 reading = 0, writing = LAST_STAGE;
#pragma unroll 1
  do {
#pragma unroll
    for (int step = 0; step <= LAST_STEP; ++step) {
      if (step == LAST_STEP) {
        finish_copies(writing);
        cp_async_wait<Tile::STAGES - 2>();
        __syncthreads();
        writing = reading;
        reading = reading == LAST_STAGE ? 0 : reading + STAGE;
      }
      load_fragments(reading, (step + 1) % STEPS_IN_K_TILE);
      if (step < LAST_STEP) start_copies(writing, step, LAST_STEP);
      sums.add(fragments[step % 2]);
    }
    sums.finish_k_tile();
    k -= A::TILE_K;
  } while (k > 0);
  cp_async_wait<0>();
  __syncthreads();
}

// Reduces split-K, and stores the tile through the epilogue.
template <class Tile, class Sums, class Results>
DEVICE void store_tile(Sums& sums, const MmaTiling& tiling, const WorkTile<Tile>& work, Results results) {
  if constexpr (Tile::HAS_SPLIT_K)
    if (!tiling.split_k.add_up<Tile::THREADS>(work.tile, work.split, sums.at)) return;
  results.fetch_first();
  results.store(sums.at, tile_memory + threadIdx.x / 32 * Results::STAGING_BYTES);
}
