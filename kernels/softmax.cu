// Softmax of a dense [outer, length, inner] tensor over its middle axis, in one launch.
// Each element is written by the thread that read it, so the output may be the input's buffer.
#include "functors.cuh"
#include "groups.cuh"

// A NaN is passed over here and spoils the row through its exponential instead.
struct Peak {
  template <class F> DEVICE F operator()(F a, F b) const { return fmax(a, b); }
};

// inner = 1 and the row fits in the registers of 2^log_lanes threads: one read and one write of memory.
template <class T, int VECTORS, int MAX_THREADS>
__global__ void __launch_bounds__(MAX_THREADS)
    softmax_rows(Pointer<T> out, Pointer<T> in, Size rows, Size row_length, int log_lanes) {
  using F = Compute<T>;
  constexpr int N = vector_length<T>;
  const int lanes = 1 << log_lanes, lane = threadIdx.x & (lanes - 1);
  const i64 row = i64(blockIdx.x) * (blockDim.x >> log_lanes) + (threadIdx.x >> log_lanes);
  const int length = row < rows() ? int(row_length()) : 0;
  const T* source = in() + row * row_length();
  T* target = out() + row * row_length();
  // Rows that cannot move as vectors are dealt out element by element, which is still coalesced.
  const bool as_vectors = row_length() % N == 0 && is_aligned<N>(in()) && is_aligned<N>(out());

  F values[VECTORS * N];
  const T padding = convert<T>(lowest<F>());
  if (as_vectors) {
    Vector<T, N> loaded[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const int position = (v * lanes + lane) * N;
      loaded[v] = position < length ? load_aligned<N>(source + position) : splat<N>(padding);
    }
#pragma unroll
    for (int i = 0; i < VECTORS * N; ++i) values[i] = widen(loaded[i / N].at[i % N]);
  } else {
#pragma unroll
    for (int i = 0; i < VECTORS * N; ++i) values[i] = widen(i * lanes + lane < length ? source[i * lanes + lane] : padding);
  }

  F peak = lowest<F>(), sum = 0;
#pragma unroll
  for (F value : values) peak = Peak()(peak, value);
  peak = combine_neighbours(peak, lanes, Peak());
#pragma unroll
  for (F& value : values) sum += value = exp(value - peak);
  const F scale = 1 / combine_neighbours(sum, lanes, Add());

  if (as_vectors) {
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      Vector<T, N> results;
#pragma unroll
      for (int j = 0; j < N; ++j) results.at[j] = convert<T>(values[v * N + j] * scale);
      const int position = (v * lanes + lane) * N;
      if (position < length) store_aligned(target + position, results);
    }
  } else {
#pragma unroll
    for (int i = 0; i < VECTORS * N; ++i)
      if (i * lanes + lane < length) target[i * lanes + lane] = convert<T>(values[i] * scale);
  }
}

// The sum of exp(x - peak) over the elements seen so far, kept up while the peak rises.
template <class F>
struct RunningSum {
  F peak = lowest<F>();
  F sum = 0;

  // While every element is -inf the sum must stay 0, and -inf - -inf is NaN.
  DEVICE F weight(F x) const { return exp(x - (peak == lowest<F>() ? F(0) : peak)); }

  DEVICE void rise_to(F candidate) {
    const F previous = peak;
    peak = Peak()(peak, candidate);
    sum *= weight(previous);
  }
};

// inner = 1 and the row is too long for registers. A block takes a row and reads it twice.
template <class T, int THREADS>
__global__ void __launch_bounds__(THREADS) softmax_long_rows(Pointer<T> out, Pointer<T> in, Size length) {
  using F = Compute<T>;
  const T* source = in() + blockIdx.x * length();
  T* target = out() + blockIdx.x * length();

  RunningSum<F> running;
  walk_row(source, length(), threadIdx.x, THREADS, [&](i64, const auto& vector) {
    F peak = lowest<F>();
#pragma unroll
    for (T x : vector.at) peak = Peak()(peak, widen(x));
    running.rise_to(peak);
#pragma unroll
    for (T x : vector.at) running.sum += running.weight(widen(x));
  });
  running.rise_to(combine_neighbours(running.peak, THREADS, Peak()));
  const F scale = 1 / combine_neighbours(running.sum, THREADS, Add());

  walk_row(source, length(), threadIdx.x, THREADS, [&](i64 position, auto vector) {
#pragma unroll
    for (T& x : vector.at) x = convert<T>(exp(widen(x) - running.peak) * scale);
    store_some(target + position, sizeof(vector) / sizeof(T), vector);
  });
}

// inner > 1. threadIdx.x picks a vector of neighbouring columns, and threadIdx.y every so-manyth row.
template <class T, int THREADS, class Index>
__global__ void __launch_bounds__(THREADS)
    softmax_columns(Pointer<T> out, Pointer<T> in, Size tasks, Size length, Size inner, Divisor row_vectors) {
  using F = Compute<T>;
  constexpr int N = vector_length<T>;
  Index outer = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 rows = outer < tasks() ? length() : 0;
  const i64 column = i64(row_vectors.split(outer)) * N;
  const i64 top = outer * length() * inner() + column;
  const int valid = min(inner() - column, i64(N));

  RunningSum<F> running[N];
  walk_columns<N>(in() + top, rows, inner(), valid, [&](i64, const Vector<T, N>& vector) {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      running[j].rise_to(widen(vector.at[j]));
      running[j].sum += running[j].weight(widen(vector.at[j]));
    }
  });

  Vector<F, N> peaks, scales;
#pragma unroll
  for (int j = 0; j < N; ++j) peaks.at[j] = running[j].peak;
  peaks = combine_down<THREADS>(peaks, Peak());
#pragma unroll
  for (int j = 0; j < N; ++j) {
    running[j].rise_to(peaks.at[j]);
    scales.at[j] = running[j].sum;
  }
  scales = combine_down<THREADS>(scales, Add());
#pragma unroll
  for (F& scale : scales.at) scale = 1 / scale;

  walk_columns<N>(in() + top, rows, inner(), valid, [&](i64 offset, Vector<T, N> vector) {
#pragma unroll
    for (int j = 0; j < N; ++j) vector.at[j] = convert<T>(exp(widen(vector.at[j]) - peaks.at[j]) * scales.at[j]);
    store_some(out() + top + offset, valid, vector);
  });
}
