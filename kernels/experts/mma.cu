// Experts with float weights, K-major and in aligned chunks, on the tensor cores.
#include "gemm/mma_tiles.cuh"
#include "experts/projection.cuh"

// A loader of K tiles whose rows may be any rows of a matrix.
template <class T, int ROWS, int THREADS>
struct GatheringLoader {
  using Layout = KTile<T, ROWS, THREADS, true>;

  u64 next;
  u32 pitch;
  i32 k_left, rows[Layout::CHUNKS];

  template <class Source>
  DEVICE GatheringLoader(const T* matrix, u32 pitch, i32 k, Source source)
      : next(reinterpret_cast<u64>(matrix + Layout::column())), pitch(pitch), k_left(k - Layout::column()) {
#pragma unroll
    for (int n = 0; n < Layout::CHUNKS; ++n) rows[n] = source(Layout::row() + n * Layout::ROWS_APART);
  }

  DEVICE Chunk chunk(int n) const {
    return {reinterpret_cast<const void*>(mad_wide(next, rows[n], pitch)), k_left > 0 && rows[n] != NONE};
  }

  DEVICE void advance() { next += K_TILE_BYTES, k_left -= Layout::TILE_K; }
};

template <class T, class Tile>
struct MmaProduct : Tile {
  const PairedColumns<T>& weights;

  // The padding keeps the rows of a fragment in different banks.
  static DEVICE float* sums_at(int row, int column) {
    return reinterpret_cast<float*>(tile_memory) + row * (Tile::COLUMNS + 8) + column;
  }

  template <class Source>
  DEVICE void multiply(const Projection<T>& projection, const Patch& patch, Source source) const {
    using OfWeights = MatrixLoader<T, Tile::COLUMNS, Tile::THREADS, true>;
    // A thread's columns are all even or all odd, so it can take them for rows of one matrix with half a pair's pitch.
    const i32 parity = OfWeights::Layout::row() % 2, stride = weights.pair_stride() / 2;
    const T* matrix = weights.at(patch.expert, parity) - parity * stride;
    const OfWeights of_weights(matrix, patch.first_column, patch.first_k, stride * sizeof(T), patch.columns_left, patch.k);
    const GatheringLoader<T, Tile::ROWS, Tile::THREADS> of_x(projection.x() + patch.first_k, projection.pitch(), patch.k, source);
    TileSums<Tile, T> sums;
    main_loop<Tile>(sums, of_x, of_weights, patch.k, [] {});
#pragma unroll
    for (int n = 0; n < Tile::DOWN * sums.WIDTH; ++n)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Vector<float, 2> pair = {sums.at[n].at[2 * half], sums.at[n].at[2 * half + 1]};
        store_aligned<SHARED>(sums_at(sums.row_of(n) + 8 * half, sums.column_of(n)), pair);
      }
    __syncthreads();
  }
};

template <class T, class Tile, class Routes, class Results>
__global__ void __launch_bounds__(Tile::THREADS, Tile::RESIDENT_BLOCKS)
    experts_mma(const __grid_constant__ Projection<T> projection, const __grid_constant__ PairedColumns<T> weights,
                const __grid_constant__ Routes routes, const __grid_constant__ Results results) {
  project(projection, MmaProduct<T, Tile>{{}, weights}, routes, results);
}
