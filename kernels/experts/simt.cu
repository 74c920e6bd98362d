// Experts with float weights on the CUDA cores: for exact float32, and for any alignment.
// A warp takes four columns of all the tile's rows, and its lanes go along K.
#include "experts/projection.cuh"
#include "reduction/block_reduce.cuh"

template <class T>
struct SimtProduct {
  static constexpr int ROWS = 16, COLUMNS = 16, THREADS = 128;

  const PairedColumns<T>& weights;

  static DEVICE float* sums_at(int row, int column) {
    __shared__ __align__(16) float sums[ROWS][COLUMNS];
    return &sums[row][column];
  }

  template <class Source>
  DEVICE void multiply(const Projection<T>& projection, const Patch& patch, Source source) const {
    const int lane = threadIdx.x % 32, column = threadIdx.x / 32 * 4;
    const T* columns[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) columns[j] = weights.at(patch.expert, patch.first_column + min(column + j, patch.columns_left - 1));
    i32 rows[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) rows[row] = source(row);

    Sums sums[ROWS] = {};
    const i32 end = patch.first_k + patch.k, pitch = projection.pitch() / sizeof(T);
#pragma unroll 1
    for (i32 k = patch.first_k + lane * 4; k < end; k += 32 * 4) {
      Vector<T, 4> w[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) w[j] = load_some<4>(columns[j] + k, end - k, convert<T>(0));
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        if (rows[row] == NONE) continue;
        const Vector<T, 4> x = load_some<4>(projection.x() + i64(rows[row]) * pitch + k, end - k, convert<T>(0));
#pragma unroll
        for (int n = 0; n < 16; ++n) sums[row].at[n % 4] += widen(x.at[n / 4]) * widen(w[n % 4].at[n / 4]);
      }
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      if (rows[row] == NONE) continue;
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[row].at[j] = warp_reduce(sums[row].at[j], 32, Add());
      if (lane == 0) store_aligned<SHARED>(sums_at(row, column), sums[row]);
    }
    __syncthreads();
  }
};

template <class T, class Routes, class Results>
__global__ void __launch_bounds__(SimtProduct<T>::THREADS, 2)
    experts_simt(const __grid_constant__ Projection<T> projection, const __grid_constant__ PairedColumns<T> weights,
                 const __grid_constant__ Routes routes, const __grid_constant__ Results results) {
  project(projection, SimtProduct<T>{weights}, routes, results);
}
