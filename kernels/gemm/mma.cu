// Batched GEMM on the tensor cores, with mma.sync.
#define EP_STEADY_SIZES
#include "gemm/mma_zero_points.cuh"
#include "gemm/functors.cuh"

// Matrices whose contiguous axis is made of whole, aligned pieces of ALIGNMENT bytes.
template <class T, bool K_MAJOR, int ALIGNMENT = 16>
struct AlignedMatrices {
  Pointer<const T> data;
  Size batch_strides[3];  // in chunks
  Size pitch;             // of the other axis, in bytes

  template <int TILE_MN, class Tile>
  DEVICE auto loader(const BatchAxes& batch, const WorkTile<Tile>& work, i32 first_mn, i32 mn_count) const {
    const T* matrix = data() + batch.locate(work.matrix, batch_strides) * vector_length<T>;
    const i32 row = K_MAJOR ? first_mn : work.first_k, column = K_MAJOR ? work.first_k : first_mn;
    return MatrixLoader<T, TILE_MN, Tile::THREADS, K_MAJOR, ALIGNMENT>(matrix, row, column, pitch(), mn_count, work.k);
  }
};

template <class Tile, class Sums, class A, class B, class Results>
DEVICE void multiply_matrices(Sums& sums, const BatchAxes& batch, const WorkTile<Tile>& work, const A& a, const B& b,
                              const Results& results) {
  const auto of_a = a.template loader<Tile::ROWS>(batch, work, work.first_row, work.rows);
  const auto of_b = b.template loader<Tile::COLUMNS>(batch, work, work.first_column, work.columns);
  // Usually weights, which a small GEMM would otherwise spend most of its time waiting for.
  if constexpr (Tile::HAS_SPLIT_K)
    if (work.first_row == 0) of_b.prefetch();
  main_loop<Tile>(sums, of_a, of_b, work.k, [&] { results.prefetch(); });
}

template <class T, bool A_K_MAJOR, bool B_K_MAJOR, class Tile, class Index, class Epilogue>
__global__ void __launch_bounds__(Tile::THREADS, Tile::RESIDENT_BLOCKS)
    matmul_mma(const __grid_constant__ MmaTiling tiling, const __grid_constant__ BatchAxes batch,
               const __grid_constant__ AlignedMatrices<T, A_K_MAJOR> a, const __grid_constant__ AlignedMatrices<T, B_K_MAJOR> b,
               const __grid_constant__ Epilogue epilogue) {
  const WorkTile<Tile> work(tiling, blockIdx.x);
  const auto results = warp_epilogue<Index, false>(tiling, work, epilogue);
  TileSums<Tile, T> sums;
  multiply_matrices(sums, batch, work, a, b, results);
  store_tile(sums, tiling, work, results);
}

template <class A, class B, bool HAS_ZERO_POINTS, int ALIGNMENT, class Tile, class Index, class Epilogue>
__global__ void __launch_bounds__(Tile::THREADS, Tile::RESIDENT_BLOCKS)
    matmul_mma_bytes(const __grid_constant__ MmaTiling tiling, const __grid_constant__ BatchAxes batch,
                     const __grid_constant__ AlignedMatrices<A, true, ALIGNMENT> a, const __grid_constant__ AlignedMatrices<B, true, ALIGNMENT> b,
                     const __grid_constant__ ZeroPoints<A> a_zeros, const __grid_constant__ ZeroPoints<B> b_zeros,
                     const __grid_constant__ Epilogue epilogue) {
  const WorkTile<Tile> work(tiling, blockIdx.x);
  const auto results = warp_epilogue<Index, false>(tiling, work, epilogue);
  Choose<HAS_ZERO_POINTS, QuantisedTileSums<Tile, A, B>, TileSums<Tile, A, B>> sums;
  multiply_matrices(sums, batch, work, a, b, results);
  if constexpr (HAS_ZERO_POINTS)
    sums.subtract_zero_points(work.k, a_zeros.of_tile(work.matrix, work.first_row, work.rows),
                              b_zeros.of_tile(work.matrix, work.first_column, work.columns));
  store_tile(sums, tiling, work, results);
}

// Copies matrices of any layout to dense K-major rows of whole chunks, filled up with zeros. A thread writes one chunk.
// Neighbours take neighbouring chunks of a row, or else of neighbouring rows if the source is MN-major.
template <class T, int MaxRank>
__global__ void __launch_bounds__(256, 4)
    matmul_align(Pointer<T> out, const __grid_constant__ View<const T, MaxRank> rows, Size k, Size k_stride,
                 Divisor side_by_side, Divisor chunks_in_row, Size chunks) {
  constexpr int N = vector_length<T>;
  i64 row = i64(blockIdx.x) * 256 + threadIdx.x;
  if (row >= chunks()) return;
  const i64 beside = side_by_side.split(row), chunk = chunks_in_row.split(row);
  row = row * side_by_side.size() + beside;
  const T* source = rows.data() + rows.layout.template locate<i64>(row);
  wait_for_predecessors();
  T* target = out() + (row * chunks_in_row.size() + chunk) * N;
  if (k_stride() == 1 && chunk * N + N <= k() && reinterpret_cast<u64>(source) % 4 == 0) {
    const u32* words = reinterpret_cast<const u32*>(source + chunk * N);
    return store_word(reinterpret_cast<uint4*>(target), uint4{words[0], words[1], words[2], words[3]});
  }
  Vector<T, N> elements;
#pragma unroll
  for (int j = 0; j < N; ++j) elements.at[j] = chunk * N + j < k() ? source[(chunk * N + j) * k_stride()] : 0;
  store_aligned(target, elements);
}
