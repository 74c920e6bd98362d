// The main loop that GEMM and convolution share on Hopper. registry/gemm/tiles.py has the tiles.
//
// A block is persistent and warp-specialised. Two producer warps, one for each operand, keep a ring of stages filled
// by TMA, each with a K tile of 128 bytes. Up to three consumer warpgroups multiply them with wgmma.
// They share each tile, or else two play PING_PONG: each takes every other tile, so that its epilogue hides behind the
// other's main loop.
//
// Two blocks whose tiles lie side by side may form a cluster. Each then loads half of their A, for both.
#pragma once
#include "gemm/register_epilogue.cuh"
#include "gemm/tile_scheduler.cuh"
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"

// The ring, each consumer warp's staging, SPARE_BYTES for each consumer, and the mbarriers.
extern __shared__ __align__(1024) u8 pipeline_memory[];

#ifdef EP_CLUSTERS
#define WGMMA_LAUNCH_BOUNDS __cluster_dims__(2, 1, 1) __launch_bounds__(Tile::THREADS, Tile::RESIDENT_BLOCKS)
#else
#define WGMMA_LAUNCH_BOUNDS __launch_bounds__(Tile::THREADS, Tile::RESIDENT_BLOCKS)
#endif

// RUN is that of a RegisterEpilogue, or 0 for a WarpEpilogue.
template <int ROWS_, int COLUMNS_, int CONSUMERS_, bool PING_PONG_, int STAGES_, int CLUSTER_, int RUN_>
struct WgmmaTile {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, CONSUMERS = CONSUMERS_, STAGES = STAGES_, CLUSTER = CLUSTER_, RUN = RUN_;
  static constexpr bool PING_PONG = PING_PONG_;
  // A lone consumer serves small GEMMs. Those may split K, and leave room for a block of the next launch.
  static constexpr bool HAS_SPLIT_K = CONSUMERS == 1;
  static constexpr int RESIDENT_BLOCKS = CONSUMERS == 1 ? 2 : 1;
  // Only whole warpgroups can pass registers to others.
  static constexpr int THREADS = 128 * CONSUMERS + (CONSUMERS == 1 ? 64 : 128);
  static constexpr int SHARERS = PING_PONG ? 1 : CONSUMERS;  // of a tile
  static constexpr int DOWN = ROWS / SHARERS / 64;           // a consumer's wgmmas for each step
  static constexpr int REGISTERS = CONSUMERS == 1 ? 168 : CONSUMERS == 2 ? 232 : 152;  // of a consumer

  static constexpr u32 STAGE_BYTES = (ROWS + COLUMNS) * 128, WARP_STAGING_BYTES = RUN ? 0 : 16 * (COLUMNS < 64 ? COLUMNS : 64) * 4;
  static constexpr u32 SPARE_BYTES = RUN ? 0 : (COLUMNS < 128 ? COLUMNS : 128) * 8;
  static constexpr u32 STAGING = STAGES * STAGE_BYTES, SPARE = STAGING + 4 * CONSUMERS * WARP_STAGING_BYTES;
  static constexpr u32 MBARRIERS = SPARE + CONSUMERS * SPARE_BYTES;
};

// An MN-major K tile is panels of 64 x 64.
constexpr u32 PANEL_BYTES = 64 * 128;

// An operand has:
//   Element, K_MAJOR
//   ROW_BYTES     of its K tiles in shared memory: 128, or 64 in each of two panels
//   map           its tensor map
//   is_constant   whether it may be read before the launches before this one have ended
//   loader<TILE_MN, PARTS>(matrix, first_mn, first_k_tile), which gives a function load(target, full, k_tile) for
//                 each K tile in turn. That loads one of the tile's PARTS, for as many blocks.
template <class Tile, int TILE_MN, int PARTS, class Operand, class FirstMn>
DEVICE void produce(const MmaTiling& tiling, Ring<Tile::STAGES> ring, u32 start, const Operand& operand, FirstMn first_mn) {
  constexpr int TILE_K = 128 / sizeof(typename Operand::Element);
  const u32 skipped = blockIdx.x % PARTS * (TILE_MN / PARTS);
  start += skipped * Operand::ROW_BYTES;
  asm volatile("" : "+r"(start), "+r"(ring.barriers.address));  // or each K tile reads a special register for them
  // Weights fill the ring while the predecessors still run. No wait on the ring may include their time, as it is bounded.
  int early = operand.is_constant ? Tile::STAGES : 0;
  u32 number = blockIdx.x / Tile::CLUSTER;
#pragma unroll 1
  do {
    const WorkTile<Tile> work(tiling, number);
    i32 k_tile = u32(work.first_k) / TILE_K;
    auto load = operand.template loader<TILE_MN, PARTS>(work.matrix, first_mn(work) + skipped, k_tile);
#pragma unroll 1
    do {
      if (early == 0) wait_for_predecessors();
      early = max(early - 1, -1);
      ring.wait_until_empty();
      ring.full().arrive_and_expect(TILE_MN * 128);
      load(start + ring.stage * Tile::STAGE_BYTES, ring.full(), k_tile);
      ring.advance();
    } while (u32(++k_tile) * TILE_K < u32(work.first_k + work.k));
  } while ((number += gridDim.x / Tile::CLUSTER) < u32(tiling.count()));
  if constexpr (PARTS > 1) {  // the block must outlive the other's arrivals
    wait_for_predecessors();
#pragma unroll 1
    for (int n = 0; n < Tile::STAGES; ++n) ring.wait_until_empty(), ring.advance();
  }
}

// K-major rows, in the order that a RegisterEpilogue needs. The map's axes are K, a pair of rows, the lanes of a quad,
// a lane's pairs, and the groups of 4 RUN rows.
template <class T, int RUN>
struct TmaShuffledRows {
  using Element = T;
  static constexpr bool K_MAJOR = true;
  static constexpr u32 ROW_BYTES = 128;

  const TensorMap& map;
  bool is_constant;
  i32 rows_apart;  // the matrices
  const Divisor* matrices;

  template <int TILE_MN, int PARTS>
  DEVICE auto loader(i32 matrix, i32 first_mn, i32) const {
    static_assert(PARTS == 1 && TILE_MN % (4 * RUN) == 0);
    const i32 group = u32(first_mn + (matrices ? matrices->split(matrix) * rows_apart : 0)) / (4 * RUN);
    return [=](u32 target, Mbarrier full, i32 k_tile) { map.load(target, full, k_tile * (128 / sizeof(T)), 0, 0, 0, group); };
  }
};

template <class Operand, int TILE_MN>
using SharedOperand = SharedMatrix<Operand::K_MAJOR, Operand::ROW_BYTES == 64 ? TILE_MN * 64 : PANEL_BYTES, Operand::ROW_BYTES>;

// Looks at each K tile beside the tensor cores, and may then correct the sums.
struct NoCorrection {
  DEVICE void add(const u8* a, const u8* b) {}
  template <class... Arguments> DEVICE void apply(const Arguments&...) {}
};

template <class Tile, class Index, bool SIDE_BY_SIDE, class A, class B, class Epilogue, class Correction>
DEVICE void consume(const MmaTiling& tiling, Ring<Tile::STAGES> ring, u32 warp, const Epilogue& epilogue, Correction initial) {
  using Sum = Wrapping<typename A::Element>;
  constexpr int TILE_K = 128 / sizeof(typename A::Element), WIDTH = Tile::COLUMNS / 8;
  // wgmma keeps only about 14 bits of a sum of float8 products, so the CUDA cores add up those of the K tiles.
  constexpr bool PROMOTES = is_byte_float<typename A::Element>;
  constexpr bool FETCHES_EARLY = is_same<Correction, NoCorrection> && !PROMOTES;  // the others need the registers
  // Beside the sums, about 48 registers hold addresses and what a step of the epilogue computes.
  constexpr int SPARE = Tile::REGISTERS - Tile::DOWN * Tile::COLUMNS / 2 - 48;
  using Results = Choose<Tile::RUN != 0, RegisterEpilogue<Tile::DOWN, Tile::COLUMNS, Tile::RUN, SPARE, Epilogue, Index>,
                         WarpEpilogue<Tile::DOWN, 64, Tile::COLUMNS, Epilogue, Index>>;
  const auto release = [](Mbarrier empty) { Tile::CLUSTER > 1 ? empty.arrive_as_warp_in_both() : empty.arrive_as_warp(); };
  const auto k_tiles_in = [](u32 k) { return (k + TILE_K - 1) / TILE_K; };

  const u32 consumer = Tile::CONSUMERS == 1 ? 0 : warp / 4;
  const u32 start = shared_address(pipeline_memory);
  const u32 first_row = Tile::PING_PONG ? 0 : consumer * 64 * Tile::DOWN, warp_row = first_row + warp % 4 * 16;
  auto first_a = SharedOperand<A, Tile::ROWS>::at(start).after_mn(first_row);
  auto first_b = SharedOperand<B, Tile::COLUMNS>::at(start + Tile::ROWS * 128);
  // Or each K tile computes them again, and a small tile's wgmmas are shorter than this loop.
  asm volatile("" : "+r"(first_a.low), "+r"(first_b.low), "+r"(ring.barriers.address));
  // This order also keeps a consumer from looking at a stage two phases early, whose parity would deceive it.
  const Mbarrier order_barriers = ring.barriers[ring.BARRIERS];
  u32 order_parity = consumer ^ 1, number = blockIdx.x / Tile::CLUSTER;
  const u32 clusters = gridDim.x / Tile::CLUSTER;
  if (Tile::PING_PONG && consumer) number += clusters, ring.skip(k_tiles_in(tiling.k()));

#pragma unroll 1
  for (; number < u32(tiling.count()); number += clusters * (Tile::PING_PONG ? 2 : 1)) {
    const WorkTile<Tile> work(tiling, number);
    Results results(epilogue, work.template corner<Index, SIDE_BY_SIDE>(tiling, warp_row, 0), tiling.n());
    results.prefetch();
    wait_for_predecessors();
    if constexpr (FETCHES_EARLY) results.fetch_first();
    Vector<Sum, 4> sums[Tile::DOWN * WIDTH] = {};  // if they are undefined, ptxas up to 13.0 serialises the wgmmas
    Vector<Sum, 4> of_k_tile[PROMOTES ? Tile::DOWN * WIDTH : 1] = {};
    Correction correction = initial;

    if constexpr (Tile::PING_PONG) order_barriers[consumer].wait(order_parity), order_parity ^= 1;
    u32 k_tiles = k_tiles_in(work.k);
    asm volatile("" : "+r"(k_tiles));
    Mbarrier previous = {};
    const auto multiply = [&](bool is_first) {
      const u32 stage = ring.stage * Tile::STAGE_BYTES;
      ring.wait_until_full();
      wgmma_fence();
#pragma unroll
      for (int n = 0; n < 4 * Tile::DOWN; ++n) {
        const int step = n / Tile::DOWN, strip = n % Tile::DOWN;
        wgmma<typename A::Element, typename B::Element, Tile::COLUMNS>(
            (PROMOTES ? of_k_tile : sums) + strip * WIDTH, first_a.after_bytes(stage).after_mn(64 * strip).after_steps(step),
            first_b.after_bytes(stage).after_steps(step), !(is_first || PROMOTES) || step);
      }
      wgmma_commit();
      correction.add(pipeline_memory + stage + warp_row * 128, pipeline_memory + stage + Tile::ROWS * 128);
      if constexpr (PROMOTES) {
        wgmma_wait<0>();
        release(ring.empty());
        pin(of_k_tile);
#pragma unroll
        for (int n = 0; n < 4 * Tile::DOWN * WIDTH; ++n) sums[n / 4].at[n % 4] += of_k_tile[n / 4].at[n % 4];
      } else {
        // The tensor cores stay a K tile ahead, so it is the one before that is free now.
        if (!is_first) wgmma_wait<1>(), release(previous);
        previous = ring.empty();
      }
      ring.advance();
    };
    multiply(true);  // apart, so that ptxas sees that the sums need no zeros
#pragma unroll 1
    for (u32 left = k_tiles - 1; left; --left) multiply(false);
    if constexpr (Tile::PING_PONG) order_barriers[consumer ^ 1].arrive_as_warp(), ring.skip(k_tiles);
    if constexpr (!PROMOTES) {
      wgmma_wait<0>();
      release(previous);
      pin(sums);
    }

    correction.apply(&sums[0], work, warp_row, Warpgroup{consumer});
    if constexpr (Tile::HAS_SPLIT_K)
      if (!tiling.split_k.add_up<128>(work.tile, work.split, sums, Warpgroup{0})) continue;
    if constexpr (!FETCHES_EARLY) results.fetch_first();
    results.store(sums, pipeline_memory + Tile::STAGING + warp * Tile::WARP_STAGING_BYTES);
  }
}

template <class Tile, class Index, bool SIDE_BY_SIDE, class A, class B, class Epilogue, class Correction = NoCorrection>
DEVICE void run_pipeline(const MmaTiling& tiling, const A& a, const B& b, const Epilogue& epilogue, Correction correction = {}) {
  const u32 start = shared_address(pipeline_memory), warp = warp_number();
  const Ring<Tile::STAGES> ring{{start + Tile::MBARRIERS}};
  if (warp == 4 * Tile::CONSUMERS && is_elected()) {
    a.map.prefetch(), b.map.prefetch();
    // The full barriers, the empty ones, and those that order the consumers' main loops.
#pragma unroll
    for (int n = 0; n < ring.BARRIERS + 2 * Tile::PING_PONG; ++n)
      ring.barriers[n].create(n < Tile::STAGES ? 2 : 4 * Tile::SHARERS * (n < ring.BARRIERS ? Tile::CLUSTER : 1));
    fence_async_proxy();
    if constexpr (Tile::CLUSTER > 1) fence_mbarrier_creation();
  }
  if constexpr (Tile::CLUSTER > 1) __syncwarp(), sync_cluster();
  else __syncthreads();

  // The threads start with equal shares of the registers: 168 with two consumers, and 128 with three.
  if (warp >= 4 * Tile::CONSUMERS) {
    if constexpr (Tile::CONSUMERS > 1) shrink_registers<40>();
    if (warp == 4 * Tile::CONSUMERS) {
      if (is_elected())
        produce<Tile, Tile::ROWS, Tile::CLUSTER>(tiling, ring, start, a, [](const auto& work) { return work.first_row; });
    } else if (warp == 4 * Tile::CONSUMERS + 1) {
      if (is_elected())
        produce<Tile, Tile::COLUMNS, 1>(tiling, ring, start + Tile::ROWS * 128, b, [](const auto& work) { return work.first_column; });
    }
  } else {
    if constexpr (Tile::CONSUMERS > 1) grow_registers<Tile::REGISTERS>();
    consume<Tile, Index, SIDE_BY_SIDE, A, B>(tiling, ring, warp, epilogue, correction);
  }
}
