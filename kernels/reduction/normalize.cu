// Normalisations. Each element is written by the thread that read it, so the output may be the input's buffer.
// The launch bounds name a number of blocks because ptxas otherwise spills to fit in one more.
#include "base/pinned.cuh"
#include "reduction/register_row.cuh"
#include "reduction/reducers.cuh"

// The widest type that any of T is computed in.
template <class... T> using Widest = decltype((Compute<T>() + ...));

// Column c of row r takes the scale and bias at (r mod period) * per_row + c / run.
template <class T>
struct Affine {
  Pointer<T> scale, bias;
  Size has_bias, per_row;
  Divisor period, run;  // rows move as vectors only if `run` is 1 or a whole number of vectors

  // Weights come from memory, where the rows come from L2. A thread asks for one line of each.
  DEVICE void prefetch(i64 row_offset, int lane) const {
    const int column = lane * (128 / sizeof(T));
    if (column >= per_row()) return;
    prefetch_to_l2(scale() + row_offset + column);
    if (has_bias()) prefetch_to_l2(bias() + row_offset + column);
  }

  template <class F, int N>
  DEVICE void apply(i64 row_offset, int column, Vector<F, N>& vector) const {
    run.split(column);
    const auto load = [&](const T* p) { return run.size() == 1 ? load_aligned<N>(p) : splat<N>(*p); };
    const Vector<T, N> scales = load(scale() + row_offset + column);
    const Vector<T, N> biases = has_bias() ? load(bias() + row_offset + column) : splat<N>(convert<T>(-0.f));
#pragma unroll
    for (int j = 0; j < N; ++j) vector.at[j] = fma(vector.at[j], convert<F>(scales.at[j]), convert<F>(biases.at[j]));
  }
};

template <class F>
struct RowStatistics {
  Size are_wanted;
  Pointer<F> means, inverse_deviations;
};

// Rows that fit in registers: LayerNormalization and its kin, or RMSNormalization if not IS_CENTRED.
template <bool IS_CENTRED, class In, class Out, int VECTORS, int MAX_THREADS, class Index>
__global__ void __launch_bounds__(MAX_THREADS, 1)
    normalize_rows(Rows rows, Pointer<Out> out, Pointer<In> in, Affine<Out> affine, float epsilon,
                   RowStatistics<Widest<In, Out>> statistics) {
  using F = Widest<In, Out>;
  RegisterRow<F, vector_length<In, Out>, VECTORS> row(rows);
  Index number = row.number;
  const i64 row_offset = affine.period.split(number) * affine.per_row();
  if (row.exists && number == 0) affine.prefetch(row_offset, row.lane);  // once for each set of weights
  row.load(in(), F(0));
  const F length = int(rows.length());

  F mean = 0, residue = 0, square = 0;
  if constexpr (IS_CENTRED) {
#pragma unroll
    for (F value : row.values) mean += value;
    mean = block_reduce(mean, row.lanes, Add()) / length;
    // The deviations' own mean is the first mean's rounding error, which matters when the spread is small.
    Vector<F, 2> sums{};
#pragma unroll
    for (int i = 0; i < row.CAPACITY; ++i) {
      row.values[i] = i < row.held ? row.values[i] - mean : F(0);
      sums.at[0] += row.values[i];
      sums.at[1] += Square()(row.values[i]);
    }
    sums = block_reduce(sums, row.lanes, reducer::AddPairs());
    residue = sums.at[0] / length;
    square = Max()(sums.at[1] / length - residue * residue, F(0));
  } else {
#pragma unroll
    for (F value : row.values) square += value * value;
    square = block_reduce(square, row.lanes, Add()) / length;
  }
  const F factor = rsqrt(square + epsilon);

  if (statistics.are_wanted() && row.exists && row.lane == 0) {
    statistics.means()[row.number] = mean + residue;
    statistics.inverse_deviations()[row.number] = factor;
  }
  row.store(out(), [&](int column, auto& vector) {
#pragma unroll
    for (F& value : vector.at) value = (value - residue) * factor;
    affine.apply(row_offset, column, vector);
  });
}

// What `rescale` makes of an element and the two statistics of its set.
namespace formula {

struct ZScore {
  float epsilon;
  template <class F> DEVICE F operator()(F x, F mean, F variance) const { return (x - mean) * rsqrt(variance + epsilon); }
};

struct ZScoreOfPaddedDeviation {
  float epsilon;
  template <class F> DEVICE F operator()(F x, F mean, F variance) const { return (x - mean) / (sqrt(variance) + epsilon); }
};

struct OverRootMeanSquare {
  float epsilon;
  template <class F> DEVICE F operator()(F x, F mean_square, F) const { return x * rsqrt(mean_square + epsilon); }
};

// These take a reducer::ScaledSum.
struct OverNorm {
  float order;  // 1 or 2

  template <class F>
  DEVICE F operator()(F x, F peak, F rest) const {
    return peak == 0 ? F(0) : x / peak / (order == 1 ? 1 + rest : sqrt(1 + rest));
  }
};

template <bool IS_LOG>
struct SoftmaxOrLog {
  float unused;
  template <class F> DEVICE F operator()(F x, F peak, F rest) const { return reducer::Probability<IS_LOG, F>({peak, rest})(x); }
};

using Softmax = SoftmaxOrLog<false>;
using LogSoftmax = SoftmaxOrLog<true>;

}  // namespace formula

// out = formula(in, first, second) * scale + bias, for statistics that are given or that an earlier launch found.
// `in` and `out` are dense. `first` and `second` share a layout, and so do the first `terms` of `scale` and `bias`.
template <class Formula, class In, class Out, class Statistic, class Term, int THREADS, int VECTORS, class Index, int MaxRank>
__global__ void __launch_bounds__(THREADS, 1)
    rescale(Formula formula, Size count, Pointer<Out> out, Pointer<In> in,
            const __grid_constant__ View<Statistic, MaxRank> first, const __grid_constant__ View<Statistic, MaxRank> second,
            const __grid_constant__ View<Term, MaxRank> scale, const __grid_constant__ View<Term, MaxRank> bias, int terms) {
  using F = Widest<In, Statistic, Term>;
  constexpr int N = vector_length<In, Out>;
  const Index end = count(), start = (Index(blockIdx.x) * THREADS * VECTORS + threadIdx.x) * N;
  const Term one = convert<Term>(1.f), zero = convert<Term>(-0.f);
  const auto compute = [&](In x, Statistic a, Statistic b, Term times, Term plus) {
    return convert<Out>(fma(formula(convert<F>(x), convert<F>(a), convert<F>(b)), convert<F>(times), convert<F>(plus)));
  };

  wait_for_predecessors();
  Vector<In, N> loaded[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const Index position = start + v * THREADS * N;
    loaded[v] = load_some<N>(in() + position, end - position, In{});
  }
  // One copy of this large body serves all vectors, which move up through loaded[0].
#pragma unroll 1
  for (Index position = start; position < min(end, start + VECTORS * THREADS * N); position += THREADS * N) {
    Index room, term_room;
    const Index set = first.layout.template locate<Index>(position, room);
    const Index term = scale.layout.template locate<Index>(position, term_room);
    Vector<Out, N> results;
    if (min(room, term_room) >= N && first.layout.axes[0].stride() == 0 && scale.layout.axes[0].stride() == 0) {
      // Within one plane of an image, the costly part of the formula is done once for the vector.
      const Statistic a = first.data()[set], b = second.data()[set];
      const Term times = terms > 0 ? scale.data()[term] : one, plus = terms > 1 ? bias.data()[term] : zero;
#pragma unroll
      for (int j = 0; j < N; ++j) results.at[j] = compute(loaded[0].at[j], a, b, times, plus);
    } else {
      const auto a = first.template load<N>(position, end), b = second.template load<N>(position, end);
      const auto times = terms > 0 ? scale.template load<N>(position, end) : splat<N>(one);
      const auto plus = terms > 1 ? bias.template load<N>(position, end) : splat<N>(zero);
#pragma unroll
      for (int j = 0; j < N; ++j) results.at[j] = compute(loaded[0].at[j], a.at[j], b.at[j], times.at[j], plus.at[j]);
    }
    store_some(out() + position, end - position, results);
#pragma unroll
    for (int v = 1; v < VECTORS; ++v) loaded[v - 1] = loaded[v];
  }
}
