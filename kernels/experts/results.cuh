// What becomes of an expert's sums. Each kind is given four neighbouring ones at a time, for one route and one share of K.
// The rows of what they write are padded with zeros to a multiple of 8 elements. registry/experts/moe.py fills the structs.
#pragma once
#include "elementwise/activations.cuh"
#include "gemm/split_k.cuh"

using Sums = Vector<float, 4>;

enum Nonlinearity { IDENTITY, RELU, SQUARED_RELU, TANH_GELU, SWISH };

// Of the first projection. If it is gated, a gate's sum is followed by that of its value.
template <class T>
struct Activated {
  Pointer<T> out;
  Size pitch, nonlinearity, is_gated;
  float alpha, beta, most_gate, most_activated, most_value;

  // Unlike fmin, it keeps a NaN.
  static DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }

  DEVICE float activate(float x) const {
    if (nonlinearity() == SWISH) return Swish{alpha}(x);
    if (nonlinearity() == TANH_GELU) return TanhGelu()(x);
    return nonlinearity() == IDENTITY ? x : Relu()(x) * (nonlinearity() == RELU ? 1 : x);
  }

  DEVICE void store(i32 route, i32, i32 column, const Sums& sums) const {
    T* row = out() + route * pitch();
    if (is_gated()) {
      Vector<T, 2> results;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float gate = at_most(activate(at_most(sums.at[2 * j], most_gate)), most_activated);
        results.at[j] = convert<T>(gate * (beta - at_most(-at_most(sums.at[2 * j + 1], most_value), most_value)));
      }
      if (column / 2 < pitch()) store_aligned(row + column / 2, results);
    } else {
      Vector<T, 4> results;
#pragma unroll
      for (int j = 0; j < 4; ++j) results.at[j] = convert<T>(activate(sums.at[j]));
      if (column < pitch()) store_aligned(row + column, results);
    }
  }

  template <int COLUMNS> DEVICE void finish(i32) const {}
};

// Of the second projection: a row for each route and share of K.
template <class Part>
struct Parts {
  Pointer<Part> data;
  Size pitch, log_splits;

  DEVICE void store(i32 route, i32 split, i32 column, const Sums& sums) const {
    Vector<Part, 4> results;
#pragma unroll
    for (int j = 0; j < 4; ++j) results.at[j] = convert<Part>(sums.at[j]);
    if (column < pitch()) store_aligned(data() + ((i64(route) << log_splits()) + split) * pitch() + column, results);
  }

  template <int COLUMNS> DEVICE void finish(i32) const {}
};

// A token's parts are added in the order of its choices, so the result does not depend on timing.
template <class T>
struct Mixture {
  Pointer<T> out;
  Pointer<float> shares;
  Size tokens, k, columns;

  template <class Part>
  DEVICE void mix(const Parts<Part>& parts, i64 token, i32 column) const {
    constexpr int N = vector_length<Part>, IN_FLIGHT = 8;
    if (token >= tokens() || column >= columns()) return;
    const i32 log_splits = parts.log_splits(), count = i32(k()) << log_splits;
    const Part* first = parts.data() + token * count * parts.pitch() + column;
    const float *own = shares() + token * (k() + 1), factor = own[k()];
    float sums[N] = {};
#pragma unroll 1
    for (i32 done = 0; done < count; done += IN_FLIGHT) {
      Vector<Part, N> loaded[IN_FLIGHT] = {};
      float share[IN_FLIGHT] = {};
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; ++n)
        if (done + n < count) loaded[n] = load_aligned<N>(first + (done + n) * parts.pitch()), share[n] = own[done + n >> log_splits];
#pragma unroll
      for (int n = 0; n < IN_FLIGHT * N; ++n) sums[n % N] += share[n / N] * widen(loaded[n / N].at[n % N]);
    }
    Vector<T, N> results;
#pragma unroll
    for (int j = 0; j < N; ++j) results.at[j] = convert<T>(sums[j] * factor);
    store_some(out() + token * columns() + column, columns() - column, results);
  }
};

// With few tokens, the last block to finish a range of columns mixes it, which spares a launch.
template <class T>
struct Mixed : Parts<float> {
  Mixture<T> mixture;
  SplitK blocks;  // of a range of columns

  template <int COLUMNS>
  DEVICE void finish(i32 column_tile) const {
    if (!blocks.is_last_to_arrive(column_tile)) return;
#pragma unroll 1
    for (i32 n = threadIdx.x * 4; n < mixture.tokens() * COLUMNS; n += blockDim.x * 4)
      mixture.mix(*this, n / COLUMNS, column_tile * COLUMNS + n % COLUMNS);
  }
};
