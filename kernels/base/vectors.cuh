// Several neighbouring elements, moved with accesses of up to 16 bytes.
#pragma once
#include "base/types.cuh"

template <class T, int N>
struct Vector {
  T at[N];
};

// How many elements of the widest of these types fill 16 bytes.
template <class... T>
constexpr int vector_length = ((sizeof(T) == 16) || ...)  ? 1
                              : ((sizeof(T) == 8) || ...) ? 2
                              : ((sizeof(T) == 4) || ...) ? 4
                              : ((sizeof(T) == 2) || ...) ? 8
                                                          : 16;

// The built-in type that makes the compiler emit one access of this many bytes, or the widest there is.
template <int Bytes>
using Word = Choose<(Bytes >= 16), uint4, Choose<Bytes == 8, uint2, Choose<Bytes == 4, u32, Choose<Bytes == 2, u16, u8>>>>;

template <int N, class T>
DEVICE bool is_aligned(const T* p) {
  return reinterpret_cast<u64>(p) % sizeof(Word<N * sizeof(T)>) == 0;
}

template <int N, class T>
DEVICE Vector<T, N> splat(T x) {
  Vector<T, N> v;
#pragma unroll
  for (int j = 0; j < N; ++j) v.at[j] = x;
  return v;
}

// Wide global accesses are spelled in PTX. Written in C++, the optimiser splits them to share code with
// the element-by-element branch that usually stands beside them.
template <class W> DEVICE W load_word(const W* p) { return *p; }
template <class W> DEVICE void store_word(W* p, W w) { *p = w; }

DEVICE uint2 load_word(const uint2* p) {
  uint2 w;
  asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(w.x), "=r"(w.y) : "l"(p) : "memory");
  return w;
}

DEVICE uint4 load_word(const uint4* p) {
  uint4 w;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w) : "l"(p) : "memory");
  return w;
}

DEVICE void store_word(uint2* p, uint2 w) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(p), "r"(w.x), "r"(w.y) : "memory");
}

DEVICE void store_word(uint4* p, uint4 w) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(p), "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w) : "memory");
}

enum Space { GLOBAL, SHARED };

template <int N, Space SPACE = GLOBAL, class T>
DEVICE Vector<T, N> load_aligned(const T* p) {
  using W = Word<N * sizeof(T)>;
  const W* source = reinterpret_cast<const W*>(p);
  W words[N * sizeof(T) / sizeof(W)];
#pragma unroll
  for (int j = 0; j < sizeof(words) / sizeof(W); ++j) words[j] = SPACE == GLOBAL ? load_word(source + j) : source[j];
  Vector<T, N> v;
  memcpy(&v, words, sizeof(v));
  return v;
}

template <Space SPACE = GLOBAL, int N, class T>
DEVICE void store_aligned(T* p, const Vector<T, N>& v) {
  using W = Word<N * sizeof(T)>;
  W* target = reinterpret_cast<W*>(p);
  W words[N * sizeof(T) / sizeof(W)];
  memcpy(words, &v, sizeof(v));
#pragma unroll
  for (int j = 0; j < sizeof(words) / sizeof(W); ++j) {
    if constexpr (SPACE == GLOBAL) store_word(target + j, words[j]);
    else target[j] = words[j];
  }
}

// A vector as it arrives. Narrow elements that leave a branch each get a register, and to unpack them is to wait for
// them. So loads that should be in flight together stay in this form until all are issued.
template <class T, int N>
struct Bits {
  using W = Word<(N * sizeof(T) < 4 ? N * sizeof(T) : 4)>;
  static constexpr int WORDS = N * sizeof(T) / sizeof(W);

  Vector<W, WORDS> words;

  static DEVICE Bits load(const T* aligned) { return {load_aligned<WORDS>(reinterpret_cast<const W*>(aligned))}; }

  static DEVICE Bits of(const Vector<T, N>& v) {
    Bits bits;
    memcpy(&bits, &v, sizeof(v));
    return bits;
  }

  DEVICE Vector<T, N> unpacked() const {
    Vector<T, N> v;
    memcpy(&v, this, sizeof(v));
    return v;
  }
};

// Loads the first `valid` elements, wherever they lie, and gives the others `fill`. `valid` may be any number.
template <int N, class T, class Count>
DEVICE Vector<T, N> load_some(const T* p, Count valid, T fill) {
  if (valid >= N && is_aligned<N>(p)) return load_aligned<N>(p);
  Vector<T, N> v;
#pragma unroll
  for (int j = 0; j < N; ++j) v.at[j] = j < valid ? p[j] : fill;
  return v;
}

template <int N, class T, class Count>
DEVICE void store_some(T* p, Count valid, const Vector<T, N>& v) {
  if (valid >= N && is_aligned<N>(p)) return store_aligned(p, v);
#pragma unroll
  for (int j = 0; j < N; ++j)
    if (j < valid) p[j] = v.at[j];
}
