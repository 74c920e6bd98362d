// GEMV: a few rows times K-major weights. It is bound by reading the weights or, if they are few, by the time of one
// trip to memory. So they go straight into registers, once, and those of the first step are on their way while the
// launch before still runs.
//
// A warp takes 8 columns, and each quad of its lanes reads 64 bytes of one at a time. The warps of a block take
// neighbouring columns (threadIdx.y) and slices of K (threadIdx.z). There is a block for each multiprocessor, which
// takes tiles of columns in turn, so a prologue runs only once there.
#include "arch/mma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/functors.cuh"
#include "gemm/input_rows.cuh"
#include "gemm/weight_stream.cuh"

constexpr int QUAD = 4, WARP_COLUMNS = 8, MOST_WARPS = 16, SLICES_IN_FLIGHT = 8;

// A warp's sums on the tensor cores, with the weights as the right operand. A dot product may take K in any order, so
// each lane's 16 bytes of a column and of a row are its fragments of two instructions.
template <class T_, int ROWS_, class Weight = T_>
struct MmaSums {
  using T = T_;
  using Sum = Wrapping<T>;
  static constexpr int ROWS = ROWS_, LANE_ROWS = ROWS / 8;
  // The vectors of weights that a lane has in flight. On most cards float8 becomes halves first, which takes registers.
  static constexpr int DEPTH = is_byte_float<T> ? 4 : 8;
  static constexpr int CHAINS = 4 / LANE_ROWS;  // of instructions that wait for one another

  Vector<Sum, 4> sums[CHAINS] = {};

  static DEVICE int first_row() { return threadIdx.x / QUAD; }

  DEVICE void add(int d, uint4 weights, const uint4 (&x)[LANE_ROWS]) {
    const uint4 upper = x[0], lower = LANE_ROWS > 1 ? x[LANE_ROWS - 1] : uint4{};
    Vector<Sum, 4> part = {};
    mma_sync<T, Weight>(needs_promotion<T> ? part : sums[2 * d % CHAINS], {upper.x, lower.x, upper.y, lower.y}, weights.x, weights.y);
    mma_sync<T, Weight>(needs_promotion<T> ? part : sums[2 * d % CHAINS + 1], {upper.z, lower.z, upper.w, lower.w}, weights.z, weights.w);
    if constexpr (needs_promotion<T>)
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[0].at[j] += part.at[j];
  }

  template <class At>
  DEVICE void store(At at) const {
    const auto total = [&](int j) {
      const Sum half = sums[0].at[j] + sums[1].at[j];
      const Sum whole = CHAINS == 2 ? half : half + (sums[CHAINS - 2].at[j] + sums[CHAINS - 1].at[j]);
      if constexpr (is_float<Sum>) return __float_as_uint(whole);
      else return whole;
    };
#pragma unroll
    for (int n = 0; n < LANE_ROWS; ++n)
      asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(shared_address(at(first_row() + 8 * n, threadIdx.x % QUAD * 2))),
                   "r"(total(2 * n)), "r"(total(2 * n + 1)) : "memory");
  }
};

// The same on the CUDA cores, where a lane multiplies its own weights by every row.
template <class T_, int ROWS_>
struct SimtSums {
  using T = T_;
  static constexpr int ROWS = ROWS_, LANE_ROWS = ROWS, DEPTH = ROWS == 1 ? 8 : 4, N = vector_length<T>;

  float sums[ROWS] = {};

  static DEVICE int first_row() { return 0; }

  DEVICE void add(int, uint4 weights, const uint4 (&x)[ROWS]) {
    Vector<T, N> column, rows[ROWS];
    memcpy(&column, &weights, sizeof(column));
    memcpy(rows, x, sizeof(rows));
#pragma unroll
    for (int n = 0; n < ROWS; ++n) {
      float sum = widen(rows[n].at[0]) * widen(column.at[0]);
#pragma unroll
      for (int j = 1; j < N; ++j) sum += widen(rows[n].at[j]) * widen(column.at[j]);
      sums[n] += sum;
    }
  }

  template <class At>
  DEVICE void store(At at) const {
#pragma unroll
    for (int n = 0; n < ROWS; ++n) {
      const float total = warp_reduce(sums[n], QUAD, Add());
      if (threadIdx.x % QUAD == 0) *at(n, threadIdx.x / QUAD) = total;
    }
  }
};

// Rows and columns are whole, aligned vectors. A block's tiles start `tile_pitch` columns apart.
template <class Sums, class Index, class Epilogue, class Rows>
__global__ void __launch_bounds__(32 * MOST_WARPS, 1)
    matvec(NextWeights next_weights, Size all_rows, Size all_columns, Size all_k, Size tile_pitch, Pointer<const typename Sums::T> b,
           Size b_stride, Size is_constant, const __grid_constant__ Epilogue epilogue, const __grid_constant__ Rows source) {
  using T = typename Sums::T;
  using Sum = Wrapping<T>;
  constexpr int N = vector_length<T>, APART = QUAD * N, DEPTH = Sums::DEPTH, SUMS = Epilogue::SUMS_PER_RESULT;
  // TOGETHER vectors of each row are in registers.
  constexpr int ROWS_APART = Sums::ROWS / Sums::LANE_ROWS, TOGETHER = DEPTH * Sums::LANE_ROWS < 8 ? DEPTH : 8 / Sums::LANE_ROWS;
  // The padding spares the banks. Tiles use the two halves in turn, so that each needs only one barrier.
  constexpr int PITCH = (MOST_WARPS + 1) * WARP_COLUMNS, HALF = Sums::ROWS * PITCH;
  __shared__ __align__(16) Sum all_totals[2 * HALF];

  const i32 rows = all_rows(), columns = all_columns(), k_size = all_k(), pitch = tile_pitch(), slices = blockDim.z;
  const i32 slice = __shfl_sync(~0u, threadIdx.z, 0);  // shows the compiler that warps do not diverge
  const i32 start = slice * DEPTH * APART, step = slices * DEPTH * APART, own_k = threadIdx.x % QUAD * N;
  Sum* const totals = pinned<SHARED>(all_totals + threadIdx.y * slices * WARP_COLUMNS);
  // The results that this thread will store are in one column, from this row on.
  const i32 first_row = slice * (32 / WARP_COLUMNS) + threadIdx.x / WARP_COLUMNS;
  const i32 warp_column = threadIdx.y * WARP_COLUMNS, own_column = threadIdx.x % WARP_COLUMNS;
  const auto has_results = [&](i32 tile) { return first_row < rows && tile + warp_column + own_column < columns && own_column % SUMS == 0; };

  const T* column;
  uint4 weights[DEPTH];
  const auto fetch = [&](i32 k) {
    const uint4* first = pinned<GLOBAL>(reinterpret_cast<const uint4*>(column + k));
    const i32 left = k_size - own_k - k;
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) weights[d] = d * APART < left ? load_streamed(first + d * QUAD) : uint4{};
  };
  const auto begin = [&](i32 tile) {
    column = b() + (min(tile + warp_column + i32(threadIdx.x / QUAD), columns - 1) * b_stride() + own_k);
    fetch(start);
  };

  i32 tile = blockIdx.x * blockDim.y * WARP_COLUMNS;
  if (!is_constant()) wait_for_predecessors();
  if (next_weights.admits_early) admit_successors();
  begin(tile);
#if __CUDA_ARCH__ >= 900
  if (has_results(tile)) {
    const Index at = tile + warp_column + own_column;
    epilogue.prefetch(Index(first_row), at, true);
    prefetch_to_l2(epilogue.planes[0].template at<typename Epilogue::Result>(Index(first_row), at / SUMS));
  }
#endif
  const auto own_x = source.view().from(Sums::first_row(), own_k);
  const u32 warp = __shfl_sync(~0u, threadIdx.z * blockDim.y + threadIdx.y, 0), warps = blockDim.y * slices;
  next_weights.before_wait(warp, warps, 0);
  source.open();
  next_weights.after_prologue(warp, warps);

  typename Epilogue::template Regular<SUMS> operands;
  const auto fetch_operands = [&](i32 row, i32 tile) {
    operands = epilogue.template fetch_regular<SUMS>(Index(row), Index(tile + warp_column + own_column));
  };
  if (has_results(tile)) fetch_operands(first_row, tile);
#pragma unroll 1
  for (i32 half = 0;; half ^= HALF) {
    Sums sums;
#pragma unroll 1
    for (i32 k = start; k < k_size;) {
#pragma unroll
      for (int first = 0; first < DEPTH; first += TOGETHER) {
        if (first && first * APART >= k_size - k) break;
        uint4 vectors[TOGETHER][Sums::LANE_ROWS];
        auto x = own_x.from(0, k);
#pragma unroll
        for (int n = 0; n < Sums::LANE_ROWS; ++n, x = x.from(ROWS_APART, 0)) {
          const i32 left = Sums::ROWS == 1 || Sums::first_row() + n * ROWS_APART < rows ? k_size - own_k - k : 0;
#pragma unroll
          for (int d = first; d < first + TOGETHER; ++d) vectors[d - first][n] = d * APART < left ? x.vector(0, d * APART) : uint4{};
        }
#pragma unroll
        for (int d = 0; d < TOGETHER; ++d) sums.add(first + d, weights[first + d], vectors[d]);
      }
      if ((k += step) < k_size) fetch(k);
    }
    const bool is_last = columns - tile <= pitch;
    if (!is_last) begin(tile + pitch);
    else next_weights.after_main_loop(warp, warps);

    sums.store([&](int row, int n) { return totals + (half + row * PITCH + slice * WARP_COLUMNS + n); });
    __syncthreads();
#pragma unroll 1
    for (i32 row = first_row; has_results(tile);) {
      const Sum* partials = pinned<SHARED>(totals + (half + row * PITCH + own_column));
      Vector<Sum, SUMS> result = {};
#pragma unroll
      for (int first = 0; first < MOST_WARPS; first += SLICES_IN_FLIGHT) {
        Vector<Sum, SUMS> parts[SLICES_IN_FLIGHT] = {};
#pragma unroll
        for (int n = 0; n < SLICES_IN_FLIGHT; ++n)
          if (first + n < slices) parts[n] = load_aligned<SUMS, SHARED>(partials + (first + n) * WARP_COLUMNS);
#pragma unroll
        for (int n = 0; n < SLICES_IN_FLIGHT * SUMS; ++n) result.at[n % SUMS] += parts[n / SUMS].at[n % SUMS];
        if (first + SLICES_IN_FLIGHT >= slices) break;
      }
      epilogue.store_regular(Index(row), Index(tile + warp_column + own_column), result, operands);
      if ((row += slices * (32 / WARP_COLUMNS)) >= rows) break;
      fetch_operands(row, tile);
    }
    if (is_last) return;
    if (has_results(tile += pitch)) fetch_operands(first_row, tile);
  }
}
