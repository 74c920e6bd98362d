// RoPE: the rotation of one head's row by its position. registry/attention/rotary.py fills this struct.
#pragma once
#include "base/strided_rows.cuh"

// Reads a row as it is.
struct Unchanged {
  template <int N, class T, class Index>
  DEVICE Vector<T, N> load(const T* row, Index column, Index valid) const { return load_or_zero<N>(row + column, valid); }
};

// A row's first tasks each rotate one vector of interleaved pairs, or a vector from each half. The others copy a
// vector of what is not rotated. Each element is written by the thread that read it.
struct Rotation {
  Size rotating_tasks, rotated, head_size, interleaved;

  template <class T, class Index, class Reader = Unchanged>
  DEVICE void copy(Index task, T* target, const T* source, Reader reader = {}) const {
    constexpr int N = vector_length<T>;
    const Index column = rotated() + (task - rotating_tasks()) * N, valid = head_size() - column;
    store_some(target + column, valid, reader.template load<N>(source, column, valid));
  }

  // Unless `is_cached`, the rows of cosines and sines are not read.
  template <class T, class Angle, class Index, class Reader = Unchanged>
  DEVICE void rotate(Index task, T* target, const T* source, const Angle* cosine_row, const Angle* sine_row, bool is_cached,
                     Reader reader = {}) const {
    constexpr int N = vector_length<T>;
    const auto rotate_pair = [](T& x, T& y, Angle cosine, Angle sine) {
      const float real = widen(cosine) * widen(x) - widen(sine) * widen(y);
      y = convert<T>(widen(sine) * widen(x) + widen(cosine) * widen(y));
      x = convert<T>(real);
    };

    const Index column = task * N, half = rotated() / 2;
    if (interleaved()) {
      const Index pairs = half - column / 2;
      const auto cosine = load_or_zero<N / 2>(cosine_row + column / 2, is_cached ? pairs : 0);
      const auto sine = load_or_zero<N / 2>(sine_row + column / 2, is_cached ? pairs : 0);
      auto x = reader.template load<N>(source, column, 2 * pairs);
#pragma unroll
      for (int j = 0; j < N / 2; ++j) rotate_pair(x.at[2 * j], x.at[2 * j + 1], cosine.at[j], sine.at[j]);
      store_some(target + column, 2 * pairs, x);
    } else {
      const Index pairs = half - column;
      const auto cosine = load_or_zero<N>(cosine_row + column, is_cached ? pairs : 0);
      const auto sine = load_or_zero<N>(sine_row + column, is_cached ? pairs : 0);
      auto x = reader.template load<N>(source, column, pairs), y = reader.template load<N>(source, half + column, pairs);
#pragma unroll
      for (int j = 0; j < N; ++j) rotate_pair(x.at[j], y.at[j], cosine.at[j], sine.at[j]);
      store_some(target + column, pairs, x);
      store_some(target + half + column, pairs, y);
    }
  }
};
