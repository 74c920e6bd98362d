// QuantizeLinear in the epilogue of an 8-bit product. registry/gemm/requantise.py puts these in place of the
// functors of quantization/levels.cuh. They multiply by the scale's inverse, which moves only results next to a tie.
#pragma once
#include "base/vectors.cuh"
#include "elementwise/activations.cuh"
#include "quantization/levels.cuh"

// `low` and `high` are the steps of the lowest and highest level, plus ROUNDER.
struct StepsByInverse {
  float inverse, low, high;

  DEVICE float operator()(float x) const { return __fsub_rn(fminf(fmaxf(fmaf(x, inverse, ROUNDER), low), high), ROUNDER); }
};

// For steps of which only the level is needed, since the conversion to a byte saturates by itself. Far from 0 the sum
// is not exact, but stays as far.
struct StepsPlusRounder {
  float inverse;

  DEVICE float operator()(float x) const { return fmaf(x, inverse, ROUNDER); }
};

// The level counted from the lowest, which a conversion to u8 also gives for NaN.
struct AboveLowest {
  float offset;

  DEVICE float operator()(float steps_plus_rounder) const { return __fadd_rn(steps_plus_rounder, offset); }
};

template <class Q>
DEVICE Q saturated(float above_lowest) {
  u32 level;
  asm("cvt.rni.sat.u8.f32 %0, %1;" : "=r"(level) : "f"(above_lowest));
  return Q(level ^ (is_signed<Q> ? 0x80 : 0));
}

template <class Q>
struct SaturatedLevel {
  AboveLowest above_lowest;

  DEVICE Q operator()(float steps_plus_rounder) const { return saturated<Q>(above_lowest(steps_plus_rounder)); }
};

// The functors from here on follow a multiply-add that holds the scale and the zero point already. They come from
// ep_cuda/graph/passes/quantization/folded_scales.py.
template <class Q>
struct Saturated {
  DEVICE Q operator()(float above_lowest) const { return saturated<Q>(above_lowest); }
};

// Of a number that is 0 at a byte's lowest level and 1 at its highest. The multiply-add before clamps to that for free.
struct StepsOfShare {
  float zero;  // counted from the lowest level, plus ROUNDER

  DEVICE float operator()(float share) const { return __fsub_rn(fmaf(__saturatef(share), 255, ROUNDER), zero); }
};

// For a finite x. It is within 1e-6 and a rounding, but small results have few right digits. See phi_from_tail.
struct CoarseGelu {
  DEVICE float operator()(float x) const {
    const float tail = polynomial(fabsf(x), -4.7329403e-4f, 7.0844614e-3f, -5.182717e-2f, -0.45999265f, -1.1507877f, -1.0000377f);
    return fmaf(-fabsf(x), rough_exp2(tail), fmaxf(x, 0));
  }
};

// Its term changes a value's type, but the value keeps the digits of a float.
struct Unrounded {
  DEVICE float operator()(float x) const { return x; }
};

// The same, for a value that cannot overflow a half.
using FitsHalf = Unrounded;

// An epilogue's Op that leaves out the conversion of its last functor, and finishes a run of results together.
// On Hopper one instruction converts, saturates and packs two levels. Halves that fit need no check for overflow.
template <class Op, class Q>
struct Packing : Op {
  template <int N>
  static DEVICE Vector<Q, N> pack(const Vector<float, N>& values) {
    Vector<Q, N> levels;
    if constexpr (sizeof(Q) == 2) {
#pragma unroll
      for (int j = 0; j < N; ++j) levels.at[j] = Q(values.at[j]);
    } else if constexpr (N % 4) {
#pragma unroll
      for (int j = 0; j < N; ++j) levels.at[j] = saturated<Q>(values.at[j]);
    } else {
      Vector<u32, N / 4> words = {};
#pragma unroll
      for (int j = N - 2; j >= 0; j -= 2)
        asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(words.at[j / 4]) : "r"(__float2int_rn(values.at[j + 1])), "r"(__float2int_rn(values.at[j])));
#pragma unroll
      for (u32& word : words.at) word ^= is_signed<Q> ? 0x80808080 : 0;
      memcpy(&levels, &words, sizeof(levels));
    }
    return levels;
  }
};
