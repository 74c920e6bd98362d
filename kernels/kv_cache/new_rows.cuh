// The rows that new tokens give to Q and to a KV cache: RMSNorm and RoPE of each head of Q and K, and a copy of V.
// registry/kv_cache/new_rows.py fills these structs.
#pragma once
#include "attention/rotary.cuh"

enum Part { Q, K, V };

// Indexed as [batch, head, position].
template <class T>
struct RowCopy {
  StridedRows<T, 3> target, source;
  Size heads;              // none if the source stays where it is
  Pointer<T> norm_weight;  // optional
  float epsilon;
};

template <class T>
struct Angles {
  StridedRows<T, 1> cosines, sines;
  Size rows;
  ErrorWord bad_position;
};

// Reads a row through RMSNorm, if it has weights.
template <class T>
struct Normalised {
  const T* weights;
  float scale = 1;

  // Each of a row's few threads reads all of it, which the L1 cache serves. So their number need not divide a warp.
  DEVICE Normalised(const RowCopy<T>& copy, const T* row, int size) : weights(copy.norm_weight.address() ? copy.norm_weight() : nullptr) {
    constexpr int N = vector_length<T>;
    if (!weights) return;
    float squares = 0;
#pragma unroll 2
    for (int column = 0; column < size; column += N) {
      const Vector<T, N> loaded = load_or_zero<N>(row + column, size - column);
#pragma unroll
      for (T x : loaded.at) squares += widen(x) * widen(x);
    }
    scale = rsqrtf(squares / size + copy.epsilon);
  }

  template <int N, class Index>
  DEVICE Vector<T, N> load(const T* row, Index column, Index valid) const {
    Vector<T, N> x = load_or_zero<N>(row + column, valid);
    if (!weights) return x;
    const Vector<T, N> factors = load_or_zero<N>(weights + column, valid);
#pragma unroll
    for (int j = 0; j < N; ++j) x.at[j] = convert<T>(widen(x.at[j]) * scale * widen(factors.at[j]));
    return x;
  }
};

// `row_tasks` threads share a row.
template <class T>
struct NewRows {
  static constexpr int N = vector_length<T>;

  RowCopy<T> copies[3];
  Angles<T> angles;
  Rotation rotation;
  Divisor row_tasks, heads;

  // The heads of Q come first, then those of K, then those of V. Leaves the head's number within its part.
  template <class Index>
  DEVICE int part_of(Index& head) const {
    int part = Q;
#pragma unroll
    for (int earlier = Q; earlier < V; ++earlier)
      if (part == earlier && head >= copies[earlier].heads()) head -= copies[earlier].heads(), ++part;
    return part;
  }

  template <class Index, class Visit>
  DEVICE void each_vector(Index task, Visit visit) const {
#pragma unroll 1
    for (Index column = task * N; column < rotation.head_size(); column += row_tasks.size() * N)
      visit(column, Index(rotation.head_size() - column));
  }

  template <class Index>
  DEVICE void clear(Index task, T* target) const {
    each_vector(task, [&](Index column, Index valid) { store_some(target + column, valid, Vector<T, N>{}); });
  }

  template <class Index>
  DEVICE void write(int part, Index task, T* target, const T* source, i64 position) const {
    if (part == V)
      return each_vector(task, [&](Index column, Index valid) { store_some(target + column, valid, load_or_zero<N>(source + column, valid)); });
    const Normalised<T> reader(copies[part], source, rotation.head_size());
    if (task >= rotation.rotating_tasks()) return rotation.copy(task, target, source, reader);
    const bool is_cached = u64(position) < u64(angles.rows());
    if (!is_cached) angles.bad_position.raise();
    rotation.rotate(task, target, source, angles.cosines(position), angles.sines(position), is_cached, reader);
  }
};
