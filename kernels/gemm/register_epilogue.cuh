// The epilogue that stores straight from wgmma's accumulators. TMA has shuffled the rows of B so that a lane's sums in
// each 4 RUN columns are RUN neighbours, which it stores as one vector. For a Vectorised epilogue, and whole groups
// of 4 RUN columns.
#pragma once
#include "gemm/warp_epilogue.cuh"

// A warp holds DOWN strips of 16 rows, 64 apart, by COLUMNS. A step stores one group of columns in all those rows.
// Operands are fetched as many steps ahead as fit in SPARE registers, and in those of the sums that have been stored.
template <int DOWN, int COLUMNS, int RUN, int SPARE, class Epilogue, class Index>
struct RegisterEpilogue {
  static constexpr int STEPS = COLUMNS / (4 * RUN), ROWS = 2 * DOWN;
  static constexpr int OPERAND_REGISTERS =
      RUN / Epilogue::SUMS_PER_RESULT * (ROWS * Epilogue::OPERAND_BYTES_IN_ROW + Epilogue::OPERAND_BYTES_IN_COLUMN) / 4;
  static_assert(Epilogue::IS_VECTORISED);

  // How many steps have their operands on the way before this one starts. Step -1 is the main loop.
  static constexpr int fetched_before(int step) {
    const int done = step < 0 ? 0 : step, ahead = OPERAND_REGISTERS ? (SPARE + done * ROWS * RUN) / OPERAND_REGISTERS : STEPS;
    const int count = done + (ahead || step < 0 ? ahead : 1);
    return count < STEPS ? count : STEPS;
  }

  using Operands = typename Epilogue::template Regular<RUN>;

  const Epilogue& epilogue;
  Corner<Index> corner;
  decltype(epilogue.template locate<RUN>(Index(), Index())) starts[ROWS];
  Operands of_columns[STEPS], of_rows[STEPS][ROWS];

  DEVICE RegisterEpilogue(const Epilogue& epilogue, Corner<Index> corner, i64) : epilogue(epilogue), corner(corner) {}

  DEVICE void prefetch() const { prefetch_operands<DOWN, 64, COLUMNS>(epilogue, corner); }

  DEVICE void fetch_first() {
#pragma unroll
    for (int n = 0; n < ROWS; ++n) starts[n] = epilogue.template locate<RUN>(corner.top + row_of(n), corner.left + Index(threadIdx.x % 4 * RUN)).kept();
#pragma unroll
    for (int step = 0; step < fetched_before(-1); ++step) fetch(step);
  }

  template <class Sum>
  DEVICE void store(const Vector<Sum, 4> (&sums)[DOWN * COLUMNS / 8], u8*) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (!has_step(step)) break;
#pragma unroll
      for (int later = 0; later < STEPS; ++later)
        if (later >= fetched_before(step - 1) && later < fetched_before(step)) fetch(later);
#pragma unroll
      for (int n = 0; n < ROWS; ++n) {
        Vector<Sum, RUN> run;
#pragma unroll
        for (int j = 0; j < RUN; ++j) run.at[j] = sums[n / 2 * COLUMNS / 8 + step * RUN / 2 + j / 2].at[n % 2 * 2 + j % 2];
        epilogue.store_at(starts[n], step * 4 * RUN, run, Epilogue::joined(of_rows[step][n], of_columns[step]), has_row(n));
      }
    }
  }

 private:
  static DEVICE i32 row_of(int n) { return n / 2 * 64 + n % 2 * 8 + threadIdx.x % 32 / 4; }
  DEVICE bool has_row(int n) const { return row_of(n) < corner.rows; }
  DEVICE bool has_step(int step) const { return step * 4 * RUN < corner.columns; }

  DEVICE void fetch(int step) {
    of_columns[step] = {};
    if (has_step(step)) epilogue.template fetch_at<true>(of_columns[step], starts[0], step * 4 * RUN);
#pragma unroll
    for (int n = 0; n < ROWS; ++n) {
      of_rows[step][n] = {};
      if (has_step(step) & has_row(n)) epilogue.template fetch_at<false>(of_rows[step][n], starts[n], step * 4 * RUN);
    }
  }
};
