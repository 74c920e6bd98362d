// The epilogue on the tensor cores. A warp's accumulators pass 16 rows at a time through its own piece of shared
// memory, and from there along the rows through the Epilogue. No warp waits for another.
#pragma once
#include "gemm/epilogue.cuh"
#include "arch/mma.cuh"

// Where a warp's first result lies in the epilogue's planes, and how many rows and columns exist from there on.
template <class Index>
struct Corner {
  Index top, left;
  i32 rows, columns;
};

// Brings a warp's operands into L2 during the main loop. A bias is a weight, so it comes all the way from memory.
template <int DOWN, int ROWS_APART, int COLUMNS, class Epilogue, class Index>
DEVICE void prefetch_operands(const Epilogue& epilogue, const Corner<Index>& corner) {
  constexpr int APART = Epilogue::OPERAND_BYTES_IN_ROW > 2 && Epilogue::SUMS_PER_RESULT == 1 ? 32 : 64;  // about a cache line
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int strip = 0; strip < DOWN; ++strip)
#pragma unroll
    for (int first = 0; first < COLUMNS; first += 2 * APART) {
      const int row = strip * ROWS_APART + lane % 16, column = first + lane / 16 * APART;
      if (row < corner.rows && column < min(corner.columns, COLUMNS)) epilogue.prefetch(corner.top + row, corner.left + column, row == 0);
    }
}

// A warp holds DOWN strips of 16 rows, ROWS_APART from each other, by COLUMNS. A patch is up to 64 columns of a strip.
template <int DOWN, int ROWS_APART, int COLUMNS, class Epilogue, class Index>
struct WarpEpilogue {
  static constexpr int SUMS = Epilogue::SUMS_PER_RESULT;
  // A lane's neighbouring sums. In a narrower patch, runs of 16 would meet bank conflicts or leave lanes idle.
  static constexpr int RUN = Epilogue::HAS_RUNS_OF_16 && COLUMNS >= 64 ? 16 : sizeof(typename Epilogue::Result) * 8 <= 16 * SUMS ? 8 : 4;
  static constexpr int WIDTH = COLUMNS < 64 ? COLUMNS : 64, ACROSS = COLUMNS / WIDTH, PATCHES = DOWN * ACROSS;
  static constexpr int STAGING_BYTES = 16 * WIDTH * 4;
  // Operands that are the same for all rows are fetched once for a patch. A bias comes during the patch before. The
  // registers hold a normalisation's only once, so those come while their own patch is staged.
  static constexpr bool HOLDS_NEXT_COLUMNS = RUN / SUMS * Epilogue::OPERAND_BYTES_IN_COLUMN <= 32;
  // In a pass the warp stores a run for each lane. A step is as many passes as have their operands fetched together.
  static constexpr int PASSES = 16 * WIDTH / RUN / 32, PASS_ROWS = 16 / PASSES;
  static constexpr int IN_FLIGHT = [] {
    int count = PASSES < 4 ? PASSES : 4;
    while (count > 1 && count * RUN / SUMS * Epilogue::OPERAND_BYTES_IN_ROW > (HOLDS_NEXT_COLUMNS ? 64 : 32)) count /= 2;
    return count;
  }();
  static constexpr int STEPS_IN_PATCH = PASSES / IN_FLIGHT;

  using Operands = typename Epilogue::template Regular<RUN>;

  const Epilogue& epilogue;
  Corner<Index> corner;
  bool is_regular;
  Operands ahead[IN_FLIGHT], columns_ahead;  // of the next step, and of the next patch

  // `all_columns` are those of the matrix, which starts at a multiple of them.
  DEVICE WarpEpilogue(const Epilogue& epilogue, Corner<Index> corner, i64 all_columns)
      : epilogue(epilogue), corner(corner), is_regular(epilogue.template is_regular<RUN>(all_columns)) {}

  DEVICE void prefetch() const { prefetch_operands<DOWN, ROWS_APART, COLUMNS>(epilogue, corner); }

  // Before `store`, and as long before as the registers allow.
  DEVICE void fetch_first() {
    if (is_regular) fetch_columns(0), fetch(0);
  }

  // sums[strip * COLUMNS / 8 + n] are the results of an mma for columns 8 n on. `staging` has STAGING_BYTES, and is
  // aligned to 256.
  template <class Sum, int COUNT>
  DEVICE void store(const Vector<Sum, 4> (&sums)[COUNT], u8* staging) {
    static_assert(COUNT == DOWN * COLUMNS / 8);
    Sum* staged = reinterpret_cast<Sum*>(staging);
    const u32 lane = threadIdx.x % 32;
    u32 first = shared_address(staged + position_of(lane / 4, lane % 4 * 2));
    asm volatile("" : "+r"(first));  // or each patch computes it again
#pragma unroll 1
    for (int patch = 0; patch < PATCHES; ++patch) {
      __syncwarp();
#pragma unroll
      for (int each = 0; each < PATCHES; ++each)  // registers cannot be indexed
        if (each == patch) stage(sums + each * WIDTH / 8, first);
      __syncwarp();
      if (is_regular) store_runs(patch, staged);
      else if constexpr (!Epilogue::IS_VECTORISED) store_singly(patch, staged);
    }
  }

 private:
  // Chunks are permuted within each 128 bytes, so that neither side meets a bank conflict.
  static DEVICE u32 position_of(u32 row, u32 column) {
    const u32 position = row * WIDTH + column;
    return position ^ row % 4 * 8 ^ (RUN > 4 ? position / 32 % 2 * 4 : 0);
  }

  template <class Sum>
  static DEVICE void stage(const Vector<Sum, 4>* sums, u32 first) {
#pragma unroll
    for (int n = 0; n < WIDTH / 4; ++n) {
      Vector<u32, 2> pair;
      memcpy(&pair, sums[n / 2].at + n % 2 * 2, sizeof(pair));
      const u32 address = (first ^ position_of(0, n / 2 * 8) * 4) + n % 2 * 8 * WIDTH * 4;
      // Spelled in PTX, or the optimiser merges the patches' stores and copies each sum first.
      asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(pair.at[0]), "r"(pair.at[1]) : "memory");
    }
  }

  template <int N, class Sum>
  static DEVICE Vector<Sum, N> staged_run(const Sum* staged, u32 row, u32 column) {
    constexpr int PIECE = N < 4 ? N : 4;
    Vector<Sum, PIECE> pieces[N / PIECE];
#pragma unroll
    for (int n = 0; n < N / PIECE; ++n) pieces[n] = load_aligned<PIECE, SHARED>(staged + (position_of(row, column) ^ n * PIECE));
    Vector<Sum, N> run;
    memcpy(&run, pieces, sizeof(run));
    return run;
  }

  static DEVICE u32 lane_row() { return threadIdx.x % 32 / (WIDTH / RUN); }
  static DEVICE u32 lane_column() { return threadIdx.x % (WIDTH / RUN) * RUN; }
  static DEVICE i32 top_of(u32 patch) { return patch / ACROSS * ROWS_APART; }
  static DEVICE i32 left_of(u32 patch) { return patch % ACROSS * WIDTH; }

  DEVICE void fetch(u32 step) {
    const i32 row = top_of(step / STEPS_IN_PATCH) + step % STEPS_IN_PATCH * IN_FLIGHT * PASS_ROWS + lane_row();
    const i32 column = left_of(step / STEPS_IN_PATCH) + lane_column();
    const i32 rows = column < corner.columns && step < PATCHES * STEPS_IN_PATCH ? corner.rows - row : 0;
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) {
      ahead[n] = {};
      if (n * PASS_ROWS < rows) epilogue.template fetch_some<false>(ahead[n], corner.top + row + n * PASS_ROWS, corner.left + column);
    }
  }

  DEVICE void fetch_columns(u32 patch) {
    const i32 column = left_of(patch) + lane_column();
    columns_ahead = {};
    if (column < corner.columns && patch < PATCHES) epilogue.template fetch_some<true>(columns_ahead, corner.top, corner.left + column);
  }

  template <class Sum>
  DEVICE void store_runs(u32 patch, const Sum* staged) {
    const Operands of_columns = columns_ahead;
    if constexpr (ACROSS > 1 && HOLDS_NEXT_COLUMNS) fetch_columns(patch + 1);
#pragma unroll 1
    for (u32 step = 0; step < STEPS_IN_PATCH; ++step) {
      Operands operands[IN_FLIGHT];
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; ++n) operands[n] = Epilogue::joined(ahead[n], of_columns);
      if constexpr (PATCHES * STEPS_IN_PATCH > 1) fetch(patch * STEPS_IN_PATCH + step + 1);
      const i32 within = step * IN_FLIGHT * PASS_ROWS + lane_row(), row = top_of(patch) + within;
      const i32 column = left_of(patch) + lane_column(), rows = column < corner.columns ? corner.rows - row : 0;
      Vector<Sum, RUN> runs[IN_FLIGHT];
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; ++n) runs[n] = staged_run<RUN>(staged, within + n * PASS_ROWS, lane_column());
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; ++n)
        epilogue.store_regular(corner.top + row + n * PASS_ROWS, corner.left + column, runs[n], operands[n], n * PASS_ROWS < rows);
    }
    if constexpr (ACROSS > 1 && !HOLDS_NEXT_COLUMNS) fetch_columns(patch + 1);
  }

  // Neighbouring lanes take neighbouring results, which suits any layout.
  template <class Sum>
  DEVICE void store_singly(u32 patch, const Sum* staged) const {
    constexpr int IN_ROW = WIDTH / SUMS, TOGETHER = 4;
#pragma unroll 1
    for (u32 first = threadIdx.x % 32; first < 16 * IN_ROW; first += 32 * TOGETHER) {
      const auto row = [&](int n) -> i32 { return (first + 32 * n) / IN_ROW; };
      const auto column = [&](int n) -> i32 { return (first + 32 * n) % IN_ROW * SUMS; };
      const Index top = corner.top + top_of(patch), left = corner.left + left_of(patch);
      const auto exists = [&](int n) { return top_of(patch) + row(n) < corner.rows && left_of(patch) + column(n) < corner.columns; };
      typename Epilogue::template Regular<SUMS> operands[TOGETHER] = {};
#pragma unroll
      for (int n = 0; n < TOGETHER; ++n)
        if (exists(n)) operands[n] = epilogue.template fetch_regular<SUMS>(top + row(n), left + column(n));
#pragma unroll
      for (int n = 0; n < TOGETHER; ++n)
        if (exists(n)) epilogue.store_regular(top + row(n), left + column(n), staged_run<SUMS>(staged, row(n), column(n)), operands[n]);
    }
  }
};
