// GEMV: a few rows times K-major weights, plain or quantised. It is bound by reading the weights or, if they are few,
// by the time of one trip to memory. So they go straight into registers, once, and a thread asks for all that a step
// needs before it uses any of it.
//
// A subwarp of 8 lanes (threadIdx.x) reads 128 bytes of each of 4 columns at a step. The subwarps of a block take
// neighbouring columns (threadIdx.y), whose reads of the rows coincide, and slices of K (threadIdx.z).
#include "gemm/epilogue.cuh"
#include "quantization/packed_weights.cuh"

constexpr int SUBWARP = 8;
// The steps whose weights are on their way while the launch before still runs: at most 17 MB on an H100.
constexpr int EARLY_STEPS = 2;
// In a block. Several rows need up to 168 registers.
template <int ROWS> constexpr int MOST_SUBWARPS = ROWS == 1 ? 64 : 48;

DEVICE uint4 load_if(bool is_inside, const void* p) { return is_inside ? load_word(static_cast<const uint4*>(p)) : uint4{}; }

// Adds one chunk of each column, times the row from `x` on, of which `k_left` elements are left.
template <class Weights, class T>
DEVICE void add_to_row(float (&sums)[SUBWARP_COLUMNS], const typename Weights::Chunk (&chunks)[SUBWARP_COLUMNS], const T* x, i32 k_left) {
  constexpr int N = vector_length<T>;
  uint4 row[Weights::CHUNK_K / N];
#pragma unroll
  for (int k = 0; k < Weights::CHUNK_K; k += N) row[k / N] = load_if(k == 0 || k < k_left, x + k);
  Weights::dot(sums, chunks, row);
}

// The same for several rows. The registers hold only one vector of each, so packed chunks are used up piecemeal.
template <class Weights, int ROWS, class T>
DEVICE void add_to_rows(float (&sums)[ROWS][SUBWARP_COLUMNS], typename Weights::Chunk (&chunks)[SUBWARP_COLUMNS], const T* x, i32 k_left,
                        i32 rows, i64 stride) {
  constexpr int N = vector_length<T>;
  const T* end = x + (Weights::IS_PACKED ? min(k_left, Weights::CHUNK_K) : N);
#pragma unroll 1
  do {
    uint4 vectors[ROWS];
    const T* next = x;
#pragma unroll
    for (int row = 0; row < ROWS; ++row, next += stride) {
      asm volatile("" : "+l"(next));  // or else each row's offset is kept in registers
      vectors[row] = load_if(row < rows, next);
    }
    float weights[SUBWARP_COLUMNS][N];
#pragma unroll
    for (int n = 0; n < SUBWARP_COLUMNS; ++n) {
#pragma unroll
      for (int k = 0; k < N; ++k) weights[n][k] = chunks[n].at(k) * chunks[n].scale();
      if constexpr (Weights::IS_PACKED) chunks[n].template drop<N>();
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      if (row && row % 2 == 0 && row >= rows) break;
#pragma unroll
      for (int k = 0; k < N; ++k)
#pragma unroll
        for (int n = 0; n < SUBWARP_COLUMNS; ++n) sums[row][n] += element_of<T>(vectors[row], k) * weights[n][k];
    }
    x += N;
  } while (Weights::IS_PACKED && x < end);
}

// The subwarp's total of column threadIdx.x / 2. At each exchange a lane gives away the columns that it will not keep.
DEVICE float subwarp_total(const float (&sums)[SUBWARP_COLUMNS]) {
  const auto exchange = [](float low, float high, int bit) {
    const bool is_high = threadIdx.x & bit;
    return (is_high ? high : low) + __shfl_xor_sync(~0u, is_high ? low : high, bit);
  };
  const float even = exchange(sums[0], sums[2], 4), odd = exchange(sums[1], sums[3], 4), half = exchange(even, odd, 2);
  return half + __shfl_xor_sync(~0u, half, 1);
}

// Rows are whole, aligned vectors. A block takes ROWS of them, and has a slice for every two.
template <class Weights, int ROWS, class Index, class Epilogue>
__global__ void __launch_bounds__(SUBWARP * MOST_SUBWARPS<ROWS>, ROWS == 1 && !Weights::IS_PACKED ? 2 : 1)
    matvec(Pointer<const typename Weights::Element> a, Size a_stride, Size all_rows, Size all_columns, Size all_k,
           Divisor row_groups, const __grid_constant__ Weights weights, const __grid_constant__ Epilogue epilogue) {
  constexpr int SUMS = Epilogue::SUMS_PER_RESULT;
  __shared__ float totals[ROWS][(MOST_SUBWARPS<ROWS> + 1) * SUBWARP_COLUMNS];

  i32 block = blockIdx.x;
  const i32 first_row = ROWS == 1 ? 0 : row_groups.split(block) * ROWS, rows = min(i32(all_rows()) - first_row, ROWS);
  const i32 first_column = (block * blockDim.y + threadIdx.y) * SUBWARP_COLUMNS, columns = all_columns(), k_size = all_k();

  // The result that this thread will store. Its operands travel along with the first weights.
  const i32 own_row = threadIdx.z * 2 + threadIdx.x / SUBWARP_COLUMNS, own_column = threadIdx.x % SUBWARP_COLUMNS;
  const bool has_result = own_row < rows && first_column + own_column < columns && own_column % SUMS == 0;

  typename Weights::Column sources[SUBWARP_COLUMNS];
#pragma unroll
  for (int n = 0; n < SUBWARP_COLUMNS; ++n) sources[n] = weights.column(min(first_column + n, columns - 1));
  const i64 stride = a_stride();
  const auto* x = a() + first_row * stride;
  const i32 start = (threadIdx.z * SUBWARP + threadIdx.x) * Weights::CHUNK_K, step = blockDim.z * SUBWARP * Weights::CHUNK_K;
#if __CUDA_ARCH__ >= 900
#pragma unroll 1
  for (i32 k = start, left = EARLY_STEPS; k < k_size && left; k += step, --left)
#pragma unroll
    for (int n = 0; n < SUBWARP_COLUMNS; ++n) sources[n].prefetch(k);
  if (has_result) epilogue.prefetch(Index(first_row + own_row), Index(first_column + own_column), true);
#endif
  wait_for_predecessors();

  typename Epilogue::template Regular<SUMS> operands;
  if (has_result) operands = epilogue.template fetch_regular<SUMS>(Index(first_row + own_row), Index(first_column + own_column));
  float sums[ROWS][SUBWARP_COLUMNS] = {};
#pragma unroll 1
  for (i32 k = start; k < k_size; k += step) {
    typename Weights::Chunk chunks[SUBWARP_COLUMNS];
#pragma unroll
    for (int n = 0; n < SUBWARP_COLUMNS; ++n) chunks[n] = sources[n].fetch(k);
    if constexpr (ROWS == 1) add_to_row<Weights>(sums[0], chunks, x + k, k_size - k);
    else add_to_rows<Weights>(sums, chunks, x + k, k_size - k, rows, stride);
  }

#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const float total = subwarp_total(sums[row]);
    if (threadIdx.x % 2 == 0) totals[row][(threadIdx.z * blockDim.y + threadIdx.y) * SUBWARP_COLUMNS + threadIdx.x / 2] = total;
  }
  __syncthreads();
  if (!has_result) return;
  Vector<float, SUMS> result = {};
#pragma unroll 4
  for (u32 slice = 0; slice < blockDim.z; ++slice)
#pragma unroll
    for (int n = 0; n < SUMS; ++n) result.at[n] += totals[own_row][(slice * blockDim.y + threadIdx.y) * SUBWARP_COLUMNS + own_column + n];
  epilogue.store_regular(Index(first_row + own_row), Index(first_column + own_column), result, operands);
}
