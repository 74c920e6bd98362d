// RotaryEmbedding. Each element is written by the thread that read it, so the output may be the input's buffer.
#include "strided_rows.cuh"

// Rows are indexed as [batch, head, token] or [batch, token, head], whichever order the output has.
// A row's first tasks each rotate one vector of interleaved pairs, or a vector from each half. The others copy a
// vector of what is not rotated.
template <class T, int THREADS, class Index>
__global__ void __launch_bounds__(THREADS, 4)
    rotate_pairs(StridedRows<T, 3> out, StridedRows<T, 3> in, StridedRows<T, 3> cosines, StridedRows<T, 3> sines,
                 StridedRows<i64, 3> positions, Size cache_rows, Size cosine_stride, Size sine_stride, Size tasks,
                 Divisor row_tasks, Divisor inner_rows, Divisor outer_rows, Size rotating_tasks, Size rotated,
                 Size head_size, int interleaved, ErrorWord bad_position) {
  constexpr int N = vector_length<T>;
  Index batch = Index(blockIdx.x) * THREADS + threadIdx.x;
  if (batch >= tasks()) return;
  const Index task = row_tasks.split(batch), inner = inner_rows.split(batch), outer = outer_rows.split(batch);
  const T* source = in(batch, outer, inner);
  T* target = out(batch, outer, inner);

  if (task >= rotating_tasks()) {
    const Index column = rotated() + (task - rotating_tasks()) * N, valid = head_size() - column;
    return store_some(target + column, valid, load_or_zero<N>(source + column, valid));
  }

  const i64 position = positions ? *positions(batch, outer, inner) : 0;
  const bool is_cached = u64(position) < u64(cache_rows());
  if (!is_cached) bad_position.raise();
  const T* cosine_row = cosines(batch, outer, inner) + position * cosine_stride();
  const T* sine_row = sines(batch, outer, inner) + position * sine_stride();
  const auto rotate = [](T& x, T& y, T cosine, T sine) {
    const float real = widen(cosine) * widen(x) - widen(sine) * widen(y);
    y = convert<T>(widen(sine) * widen(x) + widen(cosine) * widen(y));
    x = convert<T>(real);
  };

  const Index column = task * N, half = rotated() / 2;
  if (interleaved) {
    const Index pairs = half - column / 2;
    const auto cosine = load_or_zero<N / 2>(cosine_row + column / 2, is_cached ? pairs : 0);
    const auto sine = load_or_zero<N / 2>(sine_row + column / 2, is_cached ? pairs : 0);
    auto x = load_or_zero<N>(source + column, 2 * pairs);
#pragma unroll
    for (int j = 0; j < N / 2; ++j) rotate(x.at[2 * j], x.at[2 * j + 1], cosine.at[j], sine.at[j]);
    store_some(target + column, 2 * pairs, x);
  } else {
    const Index pairs = half - column;
    const auto cosine = load_or_zero<N>(cosine_row + column, is_cached ? pairs : 0);
    const auto sine = load_or_zero<N>(sine_row + column, is_cached ? pairs : 0);
    auto x = load_or_zero<N>(source + column, pairs), y = load_or_zero<N>(source + half + column, pairs);
#pragma unroll
    for (int j = 0; j < N; ++j) rotate(x.at[j], y.at[j], cosine.at[j], sine.at[j]);
    store_some(target + column, pairs, x);
    store_some(target + half + column, pairs, y);
  }
}
