// Reductions of a dense [outer, length, inner] tensor over its middle axis.
//
// When there are too few outputs to fill the GPU, the length is cut into pieces. Each yields a partial
// result at out[outer, piece, inner], and a second launch reduces those: no atomics, so no run-to-run noise.
#include "functors.cuh"
#include "groups.cuh"

struct Reduction {
  template <class Total> static DEVICE Total finish(Total total, i64) { return total; }
};

struct ReduceSum : Reduction, Add {
  template <class Total> static DEVICE Total start() { return 0; }
};

struct ReduceMean : ReduceSum {
  template <class Total> static DEVICE Total finish(Total total, i64 count) { return Div()(total, Total(count)); }
};

struct ReduceProd : Reduction, Mul {
  template <class Total> static DEVICE Total start() { return 1; }
};

struct ReduceMax : Reduction, Max {
  template <class Total> static DEVICE Total start() { return lowest<Total>(); }
};

struct ReduceMin : Reduction, Min {
  template <class Total> static DEVICE Total start() { return highest<Total>(); }
};

struct Cut {
  Size length;
  Size piece_length;
  Divisor pieces;
  Size count;  // what a mean divides by: 1 for partial results
};

// inner = 1. A group of 2^log_lanes neighbouring threads takes one piece of one row.
template <class Op, class In, class Total, class Out, int THREADS, class Index>
__global__ void __launch_bounds__(THREADS)
    reduce_rows(Pointer<Out> out, Pointer<In> in, Size tasks, Cut cut, int log_lanes) {
  const int lanes = 1 << log_lanes, lane = threadIdx.x & (lanes - 1);
  const Index task = Index(blockIdx.x) * (THREADS >> log_lanes) + (threadIdx.x >> log_lanes);
  const bool has_task = task < tasks();
  Index row = task;
  const i64 first = cut.pieces.split(row) * cut.piece_length();
  const i64 length = has_task ? min(cut.piece_length(), cut.length() - first) : 0;

  Total total = Op::template start<Total>();
  walk_row(in() + row * cut.length() + first, length, lane, lanes, [&](i64, const auto& vector) {
    // A vector is reduced before it joins the total, which shortens both the dependency and the error.
    Total part = convert<Total>(vector.at[0]);
#pragma unroll
    for (int j = 1; j < sizeof(vector) / sizeof(In); ++j) part = Op()(part, convert<Total>(vector.at[j]));
    total = Op()(total, part);
  });
  total = combine_neighbours(total, lanes, Op());
  if (has_task && lane == 0) out()[task] = convert<Out>(Op::finish(total, cut.count()));
}

// inner > 1. threadIdx.x picks a vector of neighbouring columns, and threadIdx.y every so-manyth row.
template <class Op, class In, class Total, class Out, int THREADS, class Index>
__global__ void __launch_bounds__(THREADS)
    reduce_columns(Pointer<Out> out, Pointer<In> in, Size tasks, Cut cut, Size inner, Divisor row_vectors) {
  constexpr int N = vector_length<In>;
  Index outer = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  const bool has_task = outer < tasks();
  const i64 column = i64(row_vectors.split(outer)) * N;
  const i64 target = outer * inner() + column;
  const i64 first = cut.pieces.split(outer) * cut.piece_length();
  const i64 rows = has_task ? min(cut.piece_length(), cut.length() - first) : 0;
  const int valid = min(inner() - column, i64(N));

  Vector<Total, N> totals = splat<N>(Op::template start<Total>());
  const In* top = in() + (outer * cut.length() + first) * inner() + column;
  walk_columns<N>(top, rows, inner(), valid, [&](i64, const Vector<In, N>& vector) {
#pragma unroll
    for (int j = 0; j < N; ++j) totals.at[j] = Op()(totals.at[j], convert<Total>(vector.at[j]));
  });
  totals = combine_down<THREADS>(totals, Op());
  if (!has_task || threadIdx.y != 0) return;
  Vector<Out, N> results;
#pragma unroll
  for (int j = 0; j < N; ++j) results.at[j] = convert<Out>(Op::finish(totals.at[j], cut.count()));
  store_some(out() + target, valid, results);
}
