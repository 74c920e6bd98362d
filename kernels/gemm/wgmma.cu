// Batched GEMM on Hopper, with wgmma and TMA.
#define EP_STEADY_SIZES
#include "gemm/functors.cuh"
#include "gemm/wgmma_tiles.cuh"
#include "gemm/zero_points.cuh"

// The third axis of an operand's map steps through its matrices, and the strides count those steps.
struct TmaBatch {
  Size strides[3];
  Size is_constant;
};

template <class T, bool K_MAJOR_>
struct TmaMatrices {
  using Element = T;
  static constexpr bool K_MAJOR = K_MAJOR_;
  static constexpr u32 ROW_BYTES = 128;

  const TensorMap& map;
  const BatchAxes& axes;
  const TmaBatch& batch;
  bool is_constant = i32(batch.is_constant());

  template <int TILE_MN, int PARTS>
  DEVICE auto loader(i32 matrix, i32 first_mn, i32) const {
    // As axes.locate, but a coordinate has only 32 bits.
    const i32 first = axes.inner.split(matrix), second = axes.middle.split(matrix);
    const i32 plane = first * i32(batch.strides[0]()) + second * i32(batch.strides[1]()) + matrix * i32(batch.strides[2]());
    return [=](u32 target, Mbarrier full, i32 k_tile) {
      const i32 k = k_tile * (128 / sizeof(T));
      if constexpr (K_MAJOR) {
        map.load<(PARTS > 1)>(target, full, k, first_mn, plane);
      } else {
        static_assert(TILE_MN / PARTS % 64 == 0);
#pragma unroll
        for (int panel = 0; panel < TILE_MN / PARTS / 64; ++panel)
          map.load<(PARTS > 1)>(target + panel * PANEL_BYTES, full, first_mn + 64 * panel, k, plane);
      }
    };
  }
};

template <class T, bool K_MAJOR, class Tile>
DEVICE auto operand_b(const TensorMap& map, const BatchAxes& axes, const TmaBatch& batch) {
  if constexpr (Tile::RUN) return TmaShuffledRows<T, Tile::RUN>{map, bool(batch.is_constant())};
  else return TmaMatrices<T, K_MAJOR>{map, axes, batch};
}

template <class T, bool A_K_MAJOR, bool B_K_MAJOR, class Tile, class Index, class Epilogue>
__global__ void WGMMA_LAUNCH_BOUNDS
    matmul_wgmma(const __grid_constant__ MmaTiling tiling, const __grid_constant__ TensorMap a_map, const __grid_constant__ TensorMap b_map,
                 const __grid_constant__ BatchAxes batch, const __grid_constant__ TmaBatch a, const __grid_constant__ TmaBatch b,
                 const __grid_constant__ Epilogue epilogue) {
  run_pipeline<Tile, Index, false>(tiling, TmaMatrices<T, A_K_MAJOR>{a_map, batch, a}, operand_b<T, B_K_MAJOR, Tile>(b_map, batch, b), epilogue);
}

// The consumers add up A's rows and B's columns while the tensor cores multiply them, if the other operand has zero points.
// Their order along K does not matter, so neighbours are read from different chunks on, which spreads the banks.
template <class Tile, class A, class B>
struct ZeroPointCorrection {
  static_assert(Tile::COLUMNS * sizeof(uint2) <= Tile::SPARE_BYTES);

  const ZeroPoints<A>& a_zeros;
  const ZeroPoints<B>& b_zeros;
  u32 of_rows[2 * Tile::DOWN] = {};  // a quarter of each row that this thread has results in
  u32 of_column = 0;                 // the one that has its number

  template <class T>
  static DEVICE void add_chunk(u32& sum, const u8* row, u32 chunk) {
    const uint4 words = *reinterpret_cast<const uint4*>(row + 16 * chunk);
    sum = add_bytes<T>(words.x, add_bytes<T>(words.y, add_bytes<T>(words.z, add_bytes<T>(words.w, sum))));
  }

  static DEVICE u32 row_of(int i) { return i / 2 * 64 + i % 2 * 8 + threadIdx.x % 32 / 4; }

  DEVICE void add(const u8* a, const u8* b) {
    const u32 thread = threadIdx.x % 128;
    if (b_zeros.exist())
#pragma unroll
      for (int n = 0; n < 4 * Tile::DOWN; ++n) add_chunk<A>(of_rows[n / 2], a + row_of(n / 2) * 128, thread % 8 ^ n % 2 * 4);
    if (a_zeros.exist() && thread < Tile::COLUMNS)
#pragma unroll
      for (int n = 0; n < 8; ++n) add_chunk<B>(of_column, b + thread * 128, thread % 8 ^ n);
    if (a_zeros.exist() || b_zeros.exist()) fence_async_proxy();
  }

  DEVICE void apply(Vector<u32, 4>* sums, const WorkTile<Tile>& work, u32 warp_row, Warpgroup group) {
    if (!a_zeros.exist() && !b_zeros.exist()) return;
    uint2* columns = reinterpret_cast<uint2*>(pipeline_memory + Tile::SPARE + group.number * Tile::SPARE_BYTES);
    const u32 thread = threadIdx.x % 128;
    group.sync();
    if (thread < Tile::COLUMNS) columns[thread] = {of_column, b_zeros.of_tile(work.matrix, work.first_column, work.columns)(thread)};
    const auto zero_of_row = a_zeros.of_tile(work.matrix, work.first_row, work.rows);
    u32 row_zeros[2 * Tile::DOWN];
#pragma unroll
    for (int i = 0; i < 2 * Tile::DOWN; ++i) {
      row_zeros[i] = zero_of_row(warp_row + row_of(i));
      of_rows[i] = quad_sum(of_rows[i]) - work.k * row_zeros[i];
    }
    group.sync();
#pragma unroll
    for (int j = 0; j < Tile::COLUMNS / 8; ++j) {
      const uint4 pair = *reinterpret_cast<const uint4*>(columns + 8 * j + thread % 4 * 2);
#pragma unroll
      for (int i = 0; i < 2 * Tile::DOWN; ++i) {
        u32* two = sums[i / 2 * Tile::COLUMNS / 8 + j].at + i % 2 * 2;
        two[0] -= pair.y * of_rows[i] + row_zeros[i] * pair.x;
        two[1] -= pair.w * of_rows[i] + row_zeros[i] * pair.z;
      }
    }
  }
};

template <class A, class B, bool HAS_ZERO_POINTS, class Tile, class Index, class Epilogue>
__global__ void WGMMA_LAUNCH_BOUNDS
    matmul_wgmma_bytes(const __grid_constant__ MmaTiling tiling, const __grid_constant__ TensorMap a_map,
                       const __grid_constant__ TensorMap b_map, const __grid_constant__ BatchAxes batch,
                       const __grid_constant__ TmaBatch a, const __grid_constant__ TmaBatch b,
                       const __grid_constant__ ZeroPoints<A> a_zeros, const __grid_constant__ ZeroPoints<B> b_zeros,
                       const __grid_constant__ Epilogue epilogue) {
  const TmaMatrices<A, true> of_a{a_map, batch, a};
  const auto of_b = operand_b<B, true, Tile>(b_map, batch, b);
  if constexpr (HAS_ZERO_POINTS) run_pipeline<Tile, Index, false>(tiling, of_a, of_b, epilogue, ZeroPointCorrection<Tile, A, B>{a_zeros, b_zeros});
  else run_pipeline<Tile, Index, false>(tiling, of_a, of_b, epilogue);
}
