// One row times quantised weights. It is bound by reading them, so each warp keeps a ring of its own full, from before
// the launches before it have ended, and no warp waits for another on the way.
//
// A block takes neighbouring strips, which are one stream of stages, and each warp an equal run of that stream. A run may
// end inside a strip, so the warps' sums meet in shared memory, where they are added in a fixed order.
//
// A block that IS_ALONE has its multiprocessor to itself, except for attention. It lets the next launch in after its prologue,
// and prefetches for the next GEMV. Any other lets it in only once it has asked for all its weights, with which the next
// launch's would compete.
#define EP_ADMITS_SUCCESSORS
#include "gemm/epilogue.cuh"
#include "gemm/input_rows.cuh"
#include "gemm/weight_stream.cuh"
#include "quantization/row_sums.cuh"
#include "quantization/stage_ring.cuh"

// Each warp's ring, the warps' sums, and the row.
extern __shared__ __align__(128) u8 gemv_memory[];

// What a warp asks of the L2 cache beyond its ring before it waits, unless it IS_ALONE.
constexpr int EARLY_BYTES = 4096;
// How long the rings take to fill, before which a prefetch would only compete with them.
constexpr u32 FILL_NANOSECONDS = 1000;

// Sizes that may come through the parameter block take registers, for which two resident blocks leave no room.
#ifdef EP_PARAMETER_BLOCK
constexpr bool SIZES_TAKE_REGISTERS = true;
#else
constexpr bool SIZES_TAKE_REGISTERS = false;
#endif

// With zeros from `k` up to `padded`.
template <int THREADS, class Sums, class T, class View>
DEVICE void stage_row(T* row, const View& x, i32 k, i32 padded) {
  constexpr int APART = THREADS * vector_length<T>, IN_FLIGHT = 2048 / THREADS;
#pragma unroll 1
  for (i32 first = threadIdx.x * vector_length<T>; first < padded; first += IN_FLIGHT * APART) {
    uint4 vectors[IN_FLIGHT];
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) vectors[n] = first + n * APART < k ? x.vector(0, first + n * APART) : uint4{};
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n)
      if (first + n * APART < padded) *reinterpret_cast<uint4*>(row + Sums::place(first) + n * APART) = vectors[n];
  }
  __syncthreads();
}

// A block has at most a strip for each 16 threads. `run` counts stages. If it IS_RAGGED, each strip ends in a short stage.
template <class T, class Format, int WARPS, int STAGE_K, int STAGES, int RESIDENT_BLOCKS, bool IS_ALONE, bool SCALES_SUMS,
          bool IS_RAGGED, class Index, class Epilogue, class Rows>
__global__ void __launch_bounds__(32 * WARPS, SIZES_TAKE_REGISTERS ? 1 : RESIDENT_BLOCKS)
    matvec_packed(NextWeights next_weights, Size all_columns, Size k, Size strips_in_block, Divisor stages_in_strip, Divisor run,
                  const __grid_constant__ TiledWeights weights, const __grid_constant__ Epilogue epilogue, const __grid_constant__ Rows source) {
  using Sums = RowSums<T, Format, STAGE_K, SCALES_SUMS>;
  constexpr int STAGE_BYTES = STAGE_K / Format::TILE_K * Format::TILE_BYTES, RING_BYTES = STAGES * STAGE_BYTES;
  constexpr int SUMS = Epilogue::SUMS_PER_RESULT;
  // A warp's sums for a strip lie at the sum of their numbers, which no other pair with work has.
  float* totals = reinterpret_cast<float*>(gemv_memory + WARPS * RING_BYTES);
  T* row = reinterpret_cast<T*>(totals + 3 * WARPS * STRIP);

  const i32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const i32 first_strip = blockIdx.x * i32(strips_in_block()), first_column = first_strip * STRIP;
  const i32 columns = min(i32(all_columns()) - first_column, i32(strips_in_block()) * STRIP);
  const i32 stages = stages_in_strip.size(), strip_bytes = weights.strip_bytes();
  i32 strip = warp * i32(run.size());
  i32 left = min((columns + STRIP - 1) / STRIP * stages - strip, i32(run.size()));  // stages to multiply
  i32 stage = stages_in_strip.split(strip);

  __shared__ u64 barriers[WARPS][STAGES];
  using Stages = Choose<IS_ALONE, BulkRing<STAGES, STAGE_BYTES>, CpAsyncRing<STAGES, STAGE_BYTES>>;
  Stages ring(gemv_memory + warp * RING_BYTES, IS_ALONE ? barriers[warp] : nullptr);
  const u8* next = weights.tiles() + i64(first_strip + strip) * strip_bytes + stage * STAGE_BYTES;
  i32 bytes_left = strip_bytes - stage * STAGE_BYTES;  // in the strip that is being copied
  const auto copy_stage = [&](u32 slot, bool exists) {
    if (!exists) return ring.pass();
    const i32 bytes = IS_RAGGED ? min(bytes_left, STAGE_BYTES) : STAGE_BYTES;
    ring.fill(slot, next, bytes);
    next += bytes;
    bytes_left = bytes_left > STAGE_BYTES ? bytes_left - STAGE_BYTES : strip_bytes;
  };
  if (!weights.is_constant()) wait_for_predecessors();
#pragma unroll
  for (int n = 0; n < STAGES; ++n) copy_stage(n, n < left);

  const i32 own_column = threadIdx.x * SUMS;
#if __CUDA_ARCH__ >= 900
  // Short stages would take it beyond the run.
  if (const i32 bytes = min((left - STAGES) * STAGE_BYTES, EARLY_BYTES); !IS_ALONE && !IS_RAGGED && lane == 0 && bytes > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(next), "r"(bytes) : "memory");
  if (own_column < columns) epilogue.prefetch(Index(0), Index(first_column + own_column), true);
#endif
  if constexpr (IS_ALONE) next_weights.before_wait(warp, WARPS, FILL_NANOSECONDS);
  const auto x = source.open();
  typename Epilogue::template Regular<SUMS> operands;
  if (own_column < columns) operands = epilogue.template fetch_regular<SUMS>(Index(0), Index(first_column + own_column));
  stage_row<32 * WARPS, Sums>(row, x, k(), stages * STAGE_K);
  if constexpr (IS_ALONE) next_weights.after_prologue(warp, WARPS), admit_successors();

  const T* own_row = pinned<SHARED>(row + Sums::first_k());
  const i8* codebook = weights.codebook();
#pragma unroll 1
  for (; left > 0; ++strip, stage = 0) {
    Sums sums;
    const T* along = own_row + stage * STAGE_K;
    const i32 later = max(left - (stages - stage), 0);
#pragma unroll 1
    do {
      if (!IS_ALONE && left <= STAGES) admit_successors();
      sums.add(ring.wait(), codebook, along);
      __syncwarp();
      copy_stage(ring.slot, left > STAGES);
      ring.advance();
      along += STAGE_K;
    } while (--left > later);
    const float low = sum_over_quad(sums.share(0)), high = sum_over_quad(sums.share(1));
    if (lane % 4 < 2) totals[(warp + strip) * STRIP + lane % 4 * 8 + lane / 4] = lane % 4 ? high : low;
  }
  if constexpr (IS_ALONE) next_weights.after_main_loop(warp, WARPS);
  else admit_successors();
  __syncthreads();

  if (own_column >= columns) return;
  i32 first_warp = own_column / STRIP * stages, last_warp = first_warp + stages - 1;
  run.split(first_warp), run.split(last_warp);
  Vector<float, SUMS> result = {};
#pragma unroll 4
  for (i32 each = first_warp; each <= last_warp; ++each)
#pragma unroll
    for (int n = 0; n < SUMS; ++n) result.at[n] += totals[each * STRIP + own_column + n];
  epilogue.store_regular(Index(0), Index(first_column + own_column), result, operands);
}
