// Warp and block reductions: one value from each thread of a group, whose size is a power of two.
// Every thread of the block must make the call, and every thread of a group gets the same result.
#pragma once
#include "base/views.cuh"

template <class T>
DEVICE T shuffle_xor(T value, int distance) {
  if constexpr (sizeof(T) <= 4) {
    return T(__shfl_xor_sync(~0u, value, distance));
  } else {
    u32 words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (u32& word : words) word = __shfl_xor_sync(~0u, word, distance);
    memcpy(&value, words, sizeof(T));
    return value;
  }
}

template <class T, class Combine>
DEVICE T warp_reduce(T value, int lanes, Combine combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    if (distance < lanes) value = combine(value, shuffle_xor(value, distance));
  return value;
}

// Groups of `lanes` neighbouring threads: shuffles within a warp, shared memory between warps.
template <class T, class Combine>
DEVICE T block_reduce(T value, int lanes, Combine combine) {
  value = warp_reduce(value, lanes, combine);
  if (lanes <= 32) return value;
  __shared__ T of_warp[32];
  const u32 warp = threadIdx.x / 32, warps = lanes / 32;
  if (threadIdx.x % 32 == 0) of_warp[warp] = value;
  __syncthreads();
  value = of_warp[(warp & ~(warps - 1)) + (threadIdx.x & (warps - 1))];
  __syncthreads();  // the next call reuses of_warp
  return warp_reduce(value, warps, combine);
}

// Groups of the threads that share a threadIdx.x, in a block of THREADS threads.
template <int THREADS, class T, int N, class Combine>
DEVICE Vector<T, N> column_reduce(Vector<T, N> values, Combine combine) {
  if (blockDim.y == 1) return values;
  __shared__ T partial[N][THREADS];
  const u32 thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int j = 0; j < N; ++j) partial[j][thread] = values.at[j];
  __syncthreads();
  for (u32 half = THREADS / 2; half >= blockDim.x; half /= 2) {
    if (thread < half) {
#pragma unroll
      for (int j = 0; j < N; ++j) partial[j][thread] = combine(partial[j][thread], partial[j][thread + half]);
    }
    __syncthreads();
  }
#pragma unroll
  for (int j = 0; j < N; ++j) values.at[j] = partial[j][threadIdx.x];
  __syncthreads();
  return values;
}

// As vector_length, but for structs of more than 16 bytes too.
template <class T> constexpr int per_load = sizeof(T) > 16 ? 1 : vector_length<T>;

// A thread's share of a row at any alignment: visit(position, vector) gets single elements before the first
// 16-byte boundary and after the last, and whole vectors between, loaded IN_FLIGHT at a time.
template <class T, class Visit>
DEVICE void walk_row(const T* row, i64 length, int lane, int lanes, Visit visit) {
  constexpr int N = per_load<T>, IN_FLIGHT = 4;
  const i64 head = min(i64(-reinterpret_cast<u64>(row) % 16 / sizeof(T)), length);
  const i64 tail = length - i64(u64(length - head) % N);
#pragma unroll 1
  for (i64 edge = lane; edge < head + length - tail; edge += lanes) {
    const i64 position = edge < head ? edge : edge - head + tail;
    visit(position, Vector<T, 1>{row[position]});
  }
#pragma unroll 1
  for (i64 first = head + lane * N; first < tail; first += IN_FLIGHT * lanes * N) {
    Vector<T, N> loaded[IN_FLIGHT];
#pragma unroll
    for (int v = 0; v < IN_FLIGHT; ++v)
      if (first + v * lanes * N < tail) loaded[v] = load_aligned<N>(row + first + v * lanes * N);
#pragma unroll
    for (int v = 0; v < IN_FLIGHT; ++v)
      if (first + v * lanes * N < tail) visit(first + v * lanes * N, loaded[v]);
  }
}

// A thread's share of `valid` neighbouring columns: every blockDim.y-th row, loaded IN_FLIGHT at a time.
template <int N, class T, class Visit>
DEVICE void walk_columns(const T* top, i64 rows, i64 stride, int valid, Visit visit) {
  constexpr int IN_FLIGHT = N > 8 ? 2 : 4;
  const bool are_vectors = valid >= N && is_aligned<N>(top) && stride % N == 0;
#pragma unroll 1
  for (i64 first = threadIdx.y; first < rows; first += IN_FLIGHT * blockDim.y) {
    const auto row = [&](int v) { return first + v * blockDim.y; };
    Bits<T, N> loaded[IN_FLIGHT];
    if (are_vectors) {
#pragma unroll
      for (int v = 0; v < IN_FLIGHT; ++v)
        if (row(v) < rows) loaded[v] = Bits<T, N>::load(top + row(v) * stride);
    } else {
#pragma unroll
      for (int v = 0; v < IN_FLIGHT; ++v)
        if (row(v) < rows) loaded[v] = Bits<T, N>::of(load_some<N>(top + row(v) * stride, valid, T{}));
    }
#pragma unroll
    for (int v = 0; v < IN_FLIGHT; ++v)
      if (row(v) < rows) visit(row(v) * stride, loaded[v].unpacked());
  }
}
