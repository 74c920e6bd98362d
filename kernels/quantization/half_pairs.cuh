// Two float16 or bfloat16 numbers in a word, the first in its low half.
#pragma once
#include "base/vectors.cuh"

template <class T>
struct Pairs {
  static constexpr bool IS_BFLOAT = is_same<T, __nv_bfloat16>;
  static constexpr int MANTISSA = IS_BFLOAT ? 7 : 10;

  // Twice a constant that the type holds exactly.
  static DEVICE u32 whole(int n) {
    const u32 bits = __float_as_uint(n), magnitude = n ? (bits << 1 >> 14) - ((127 - 15) << 10) : 0;
    return (IS_BFLOAT ? bits >> 16 : bits >> 31 << 15 | magnitude) * 0x10001;
  }

  static DEVICE u32 rounded(float first, float second) {
    const Vector<T, 2> both{convert<T>(first), convert<T>(second)};
    u32 pair;
    memcpy(&pair, &both, sizeof(pair));
    return pair;
  }

  // Twice one of them. Spelled thus, it costs nothing: the instruction that takes it selects the half.
  static DEVICE u32 twice(u32 pair, int which) {
    if (which) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
    else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
    return pair;
  }

  static DEVICE u32 fma(u32 a, u32 b, u32 c) {
    if constexpr (IS_BFLOAT) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }

  // Before sm_90, bfloat16 has only the fma.
  static DEVICE u32 add(u32 a, u32 b) {
    if constexpr (!IS_BFLOAT) asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else if constexpr (__CUDA_ARCH__ >= 900) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else a = fma(a, whole(1), b);
    return a;
  }

  static DEVICE u32 multiply(u32 a, u32 b) {
    if constexpr (!IS_BFLOAT) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else if constexpr (__CUDA_ARCH__ >= 900) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else a = fma(a, b, 0x80008000);
    return a;
  }
};

DEVICE float2 widen_float16_pair(u32 pair) {
  float2 both;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(both.x), "=f"(both.y) : "r"(pair));
  return both;
}

// (word & mask) ^ bits, which the compiler would make two instructions.
DEVICE u32 masked_into(u32 word, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}
