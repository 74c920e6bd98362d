// How the GEMV reads its weights. A kind of weights gives a `Column`, which fetches a `Chunk` of CHUNK_K elements without
// waiting for it, and `dot`, which adds a chunk of each of a subwarp's columns times one row.
#pragma once
#include "base/views.cuh"

constexpr int SUBWARP_COLUMNS = 4;

// Legal before the wait even for another launch's results, since the L2 cache is coherent.
DEVICE void prefetch_before_wait(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

template <class T>
DEVICE float element_of(uint4 word, int k) {
  Vector<T, vector_length<T>> elements;
  memcpy(&elements, &word, sizeof(word));
  return widen(elements.at[k]);
}

template <class T>
struct PlainWeights {
  using Element = T;
  static constexpr int CHUNK_K = vector_length<T>;
  static constexpr int DEPTH = 2;  // the chunks of a column that a thread has in flight
  static constexpr bool IS_PACKED = false;

  Pointer<const T> data;
  Size stride;

  struct Chunk {
    uint4 word;

    DEVICE float at(int k) const { return element_of<T>(word, k); }
    DEVICE float scale() const { return 1; }
  };

  struct Column {
    const T* first;

    DEVICE Chunk fetch(i32 k) const { return {load_word(reinterpret_cast<const uint4*>(first + k))}; }
    DEVICE void prefetch(i32 k) const { prefetch_before_wait(first + k); }
  };

  static DEVICE void dot(float (&sums)[SUBWARP_COLUMNS], const Chunk (&chunks)[SUBWARP_COLUMNS], const uint4 (&x)[1]) {
    float products[SUBWARP_COLUMNS] = {};
#pragma unroll
    for (int k = 0; k < CHUNK_K; ++k)
#pragma unroll
      for (int n = 0; n < SUBWARP_COLUMNS; ++n) products[n] += element_of<T>(x[0], k) * chunks[n].at(k);
#pragma unroll
    for (int n = 0; n < SUBWARP_COLUMNS; ++n) sums[n] += products[n];
  }

  DEVICE Column column(i32 n) const { return {data() + n * stride()}; }
};
