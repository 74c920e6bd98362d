// One warp's online softmax: TILES * 16 rows, against KEYS keys at a time. mma.sync and wgmma lay their sums out alike.
//
// Scores and weights stay in registers, since the sums of the first GEMM are laid out as the second needs its
// left operand. The four lanes of a quad share rows lane / 4 + 8 i.
#pragma once
#include "attention/scores.cuh"
#include "elementwise/functors.cuh"
#include "reduction/block_reduce.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The difference is taken first: times log2(e), a score near the lowest float would overflow.
// It must not fuse with a product before it, or a huge maximum would differ from itself.
DEVICE float quick_weight(float score, float level) { return quick_exp2(__fsub_rn(score, level) * LOG2_E); }

template <class T>
DEVICE u32 packed(float low, float high) {
  const Vector<T, 2> pair{convert<T>(low), convert<T>(high)};
  u32 word;
  memcpy(&word, &pair, sizeof(word));
  return word;
}

// Word j of a quad's lane t changes places with word t of its lane j.
DEVICE Vector<u32, 4> transposed_in_quad(Vector<u32, 4> words) {
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const int distance = 1 + n / 2, low = n / 2 ? n % 2 : 2 * n, high = low + distance;
    const bool is_upper = threadIdx.x & distance;
    const u32 received = shuffle_xor(is_upper ? words.at[low] : words.at[high], distance);
    words.at[low] = is_upper ? received : words.at[low];
    words.at[high] = is_upper ? words.at[high] : received;
  }
  return words;
}

template <class T, Undefined UNDEFINED, int TILES, int KEYS, int VALUE_SIZE>
struct OnlineSoftmax {
  static constexpr bool IS_TF32 = is_same<T, float>;
  static constexpr int COLUMNS = VALUE_SIZE;
  static constexpr int ROWS = 2 * TILES, SCORES = KEYS / 4;  // of a lane, and in each of those rows
  // Up to here, rounding level * log2(e) changes a weight by less than 2^-15.
  static constexpr float LARGEST_FUSED_LEVEL = 512;

  const u32 lane = threadIdx.x % 32;
  Vector<float, 4> scores[TILES][KEYS / 8];  // and then weights
  Vector<float, 4> sums[TILES][VALUE_SIZE / 8] = {};
  Vector<float, ROWS> row_maxima = splat<ROWS>(lowest<float>());
  Vector<float, ROWS> totals = {};  // of this lane's weights alone

  DEVICE float& score(int row, int n) { return scores[row / 2][n / 2].at[row % 2 * 2 + n % 2]; }
  DEVICE float& sum(int row, int n) { return sums[row / 2][n / 2].at[row % 2 * 2 + n % 2]; }

  // Returns the factor that brings what the row has summed so far to the level of its new maximum.
  DEVICE float update_max(int row, float candidate) {
    const float row_max = fmaxf(row_maxima.at[row], candidate);
    const float rescale = applied<UNDEFINED>(quick_weight(row_maxima.at[row], level(row_max)));
    row_maxima.at[row] = row_max;
    totals.at[row] *= rescale;
    return rescale;
  }

  DEVICE void rescale_sums(const Vector<float, ROWS>& factors) {
#pragma unroll
    for (int n = 0; n < ROWS * VALUE_SIZE / 4; ++n) sum(n % ROWS, n / ROWS) *= factors.at[n % ROWS];
  }

  // Turns the scores, which still lack the positive `scale`, into weights, and returns the factors for `rescale_sums`.
  // A NaN is no maximum: it spoils its row through its weight.
  DEVICE Vector<float, ROWS> weigh(float scale) {
    Vector<float, ROWS> factors, levels;
    bool is_huge = false, is_spoilt = false;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      float highest[2] = {score(row, 0), score(row, 1)};
#pragma unroll
      for (int n = 2; n < SCORES; ++n) highest[n % 2] = fmaxf(highest[n % 2], score(row, n));
      const float row_max = warp_reduce(fmaxf(highest[0], highest[1]), 4, [](float a, float b) { return fmaxf(a, b); });
      factors.at[row] = update_max(row, __fmul_rn(row_max, scale));
      levels.at[row] = level(row_maxima.at[row]);
      is_huge |= fabsf(levels.at[row]) > LARGEST_FUSED_LEVEL;
    }
    // One FMA scales a score and takes its level off. A huge level, as in a fully masked row, must come off exactly.
    if (__any_sync(~0u, is_huge)) {
      each_score([&](float x, int row) { return __fsub_rn(__fmul_rn(x, scale), levels.at[row]); });
      scale = 1, levels = {};
    }
    each_score([&](float x, int row) {
      const float weight = quick_exp2(fmaf(x, scale * LOG2_E, levels.at[row] * -LOG2_E));
      totals.at[row] += weight;
      return weight;
    });
    if constexpr (UNDEFINED == Undefined::HAS_NO_WEIGHT) {
#pragma unroll
      for (float total : totals.at) is_spoilt |= total != total;
      if (__any_sync(~0u, is_spoilt)) each_score([](float weight, int) { return applied<UNDEFINED>(weight); });
    }
    return factors;
  }

  template <class Change>
  DEVICE void each_score(Change change) {
#pragma unroll
    for (int n = 0; n < ROWS * SCORES; ++n) {
      const int row = n / 2 % ROWS, column = n / (2 * ROWS) * 2 + n % 2;
      score(row, column) = change(score(row, column), row);
    }
  }

  // Sixteen keys' weights, as the left operand of a GEMM of halves.
  DEVICE Vector<u32, 4> packed_weights(int tile, int first_key) {
    Vector<u32, 4> words;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int row = 2 * tile + n % 2, first = first_key / 4 + n / 2 * 2;
      const Vector<T, 2> pair{T(score(row, first)), T(score(row, first + 1))};  // unchecked: a weight cannot overflow
      memcpy(&words.at[n], &pair, sizeof(pair));
    }
    return words;
  }

  static DEVICE float whole_total(float of_lane) { return warp_reduce(of_lane, 4, Add()); }

  // Stores finish(sums) for the first `columns` of a row. Every lane must make the call.
  template <class Out, class Finish>
  DEVICE void store(Out* out, int row, int columns, Finish finish) {
    const int own = lane % 4;
#pragma unroll
    for (int first = 0; first < VALUE_SIZE; first += 32) {
      Vector<float, 8> held;
#pragma unroll
      for (int n = 0; n < 8; ++n) held.at[n] = sum(row, first / 4 + n);
      held = finish(held);
      if constexpr (IS_TF32) {
#pragma unroll
        for (int e = 0; e < 2; ++e)
          if (const int column = first + 16 * e + 4 * own; column < columns)
            store_aligned(out + column, converted<Out>(Vector<float, 4>{held.at[e], held.at[2 + e], held.at[4 + e], held.at[6 + e]}));
      } else if constexpr (is_same<Out, float>) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          if (const int column = first + 8 * j + 2 * own; column < columns)
            store_aligned(out + column, Vector<float, 2>{held.at[2 * j], held.at[2 * j + 1]});
      } else {
        Vector<u32, 4> words;
#pragma unroll
        for (int j = 0; j < 4; ++j) words.at[j] = packed<T>(held.at[2 * j], held.at[2 * j + 1]);
        words = transposed_in_quad(words);
        if (const int column = first + 8 * own; column < columns) store_aligned(reinterpret_cast<u32*>(out + column), words);
      }
    }
  }
};
