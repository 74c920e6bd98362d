// Weights that are quantised in blocks along K, as the GEMV reads them.
#pragma once
#include "quantization/gemv_weights.cuh"
#include "quantization/packed_codes.cuh"

// A chunk lies within one block. There are fewer than 2^31 blocks.
template <class T, int BITS, int CHUNK_K_, ZeroPoint ZERO>
struct PackedWeights {
  using Element = T;
  using Zero = Choose<ZERO == FLOAT_ZERO, T, u8>;
  static constexpr int CHUNK_K = CHUNK_K_, IN_WORD = 32 / BITS, IN_BYTE = 8 / BITS, DEPTH = 1;
  static constexpr bool IS_PACKED = true;

  Pointer<const u32> codes;
  Pointer<const T> scales;
  Pointer<const Zero> zeros;
  Size blocks, block_shift;  // in a column, and the logarithm of their length

  struct Chunk {
    Vector<u32, CHUNK_K / IN_WORD> words;
    T factor;
    Zero zeros;
    u32 block;

    DEVICE float at(int k) const { return code_minus<BITS, ZERO != FLOAT_ZERO>(words.at[k / IN_WORD], k % IN_WORD, zero()); }
    DEVICE float scale() const { return widen(factor); }

    template <int COUNT>
    DEVICE void drop() {
      constexpr int WORDS = CHUNK_K / IN_WORD, WHOLE = COUNT / IN_WORD;
      const auto word = [&](int n) { return words.at[min(n + WHOLE, WORDS - 1)]; };
#pragma unroll
      for (int n = 0; n < WORDS; ++n) words.at[n] = WHOLE ? word(n) : __funnelshift_r(word(n), word(n + 1), COUNT * BITS);
    }

    DEVICE float zero() const {
      if constexpr (ZERO == FLOAT_ZERO) return widen(zeros);
      else return ZERO == CODED_ZERO ? code_in<BITS>(zeros, block) : 1 << (BITS - 1);
    }
  };

  struct Column {
    const u32* codes;
    const T* scales;
    const Zero* zeros;
    u32 blocks, block_shift, n;

    DEVICE const u32* codes_at(u32 k) const { return codes + (u64(n) * ((blocks << block_shift) / IN_WORD) + k / IN_WORD); }
    DEVICE const T* scale_of(u32 block) const { return scales + (n * blocks + block); }

    DEVICE const Zero* zero_of(u32 block) const {
      constexpr u32 TOGETHER = ZERO == CODED_ZERO ? IN_BYTE : 1;
      return zeros + (n * ((blocks + TOGETHER - 1) / TOGETHER) + block / TOGETHER);
    }

    DEVICE Chunk fetch(u32 k) const {
      const u32 block = k >> block_shift;
      Chunk chunk{load_aligned<CHUNK_K / IN_WORD>(codes_at(k)), *scale_of(block), {}, block};
      if constexpr (ZERO != IMPLIED_ZERO) chunk.zeros = *zero_of(block);
      return chunk;
    }

    DEVICE void prefetch(u32 k) const {
      prefetch_before_wait(codes_at(k));
      prefetch_before_wait(scale_of(k >> block_shift));
      if constexpr (ZERO != IMPLIED_ZERO) prefetch_before_wait(zero_of(k >> block_shift));
    }
  };

  static DEVICE void dot(float (&sums)[SUBWARP_COLUMNS], const Chunk (&chunks)[SUBWARP_COLUMNS], const uint4 (&x)[CHUNK_K / vector_length<T>]) {
    constexpr int N = vector_length<T>;
    float unscaled[SUBWARP_COLUMNS] = {};
#pragma unroll
    for (int k = 0; k < CHUNK_K; ++k)
#pragma unroll
      for (int n = 0; n < SUBWARP_COLUMNS; ++n) unscaled[n] += element_of<T>(x[k / N], k % N) * chunks[n].at(k);
#pragma unroll
    for (int n = 0; n < SUBWARP_COLUMNS; ++n) sums[n] += unscaled[n] * chunks[n].scale();
  }

  DEVICE Column column(u32 n) const { return {codes(), scales(), zeros(), u32(blocks()), u32(block_shift()), n}; }
};
