// One warp's share of attention on the tensor cores: TILES * 16 rows, against KEYS keys at a time.
//
// Scores and weights stay in registers, since the sums of the first product are laid out as the second needs its
// left operand. The four lanes of a quad share rows lane / 4 + 8 i.
#pragma once
#include "attention_scores.cuh"
#include "functors.cuh"
#include "groups.cuh"
#include "mma.cuh"

// The difference is taken first: times log2(e), a score near the lowest float would overflow.
// It must not fuse with a product before it, or a huge peak would differ from itself.
DEVICE float quick_weight(float score, float level) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(__fsub_rn(score, level) * 1.4426950408889634f));
  return result;
}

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
    const u32 received = swap_lanes(is_upper ? words.at[low] : words.at[high], distance);
    words.at[low] = is_upper ? received : words.at[low];
    words.at[high] = is_upper ? words.at[high] : received;
  }
  return words;
}

template <class T, Undefined UNDEFINED, int TILES, int KEYS, int VALUE_SIZE>
struct WarpAttention {
  static constexpr bool IS_TF32 = is_same<T, float>;
  static constexpr int ROWS = 2 * TILES, SCORES = KEYS / 4;  // of a lane, and in each of those rows

  const u32 lane = threadIdx.x % 32;
  Vector<float, 4> scores[TILES][KEYS / 8];  // and then weights
  Vector<float, 4> sums[TILES][VALUE_SIZE / 8] = {};
  Vector<float, ROWS> peaks = splat<ROWS>(lowest<float>());
  Vector<float, ROWS> totals = {};  // of this lane's weights alone

  DEVICE float& score(int row, int n) { return scores[row / 2][n / 2].at[row % 2 * 2 + n % 2]; }
  DEVICE float& sum(int row, int n) { return sums[row / 2][n / 2].at[row % 2 * 2 + n % 2]; }

  static DEVICE void load_operands(u32 (&words)[4], u32 address) {
    load_matrices<false>(words, address);
    if constexpr (IS_TF32)
#pragma unroll
      for (u32& word : words) word = round_to_tf32(word);
  }

  // scores = Q times K, from these rows of their tiles on.
  template <class Q, class K>
  DEVICE void multiply(const char* queries, int first_query, const char* keys, int first_key) {
    const u32 of_q = Q::at(first_query + lane % 16, lane / 16);
    const u32 of_k = K::at(first_key + lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int n = 0; n < TILES * KEYS / 8; ++n) scores[n % TILES][n / TILES] = {};
#pragma unroll
    for (int chunk = 0; chunk < Q::CHUNKS; chunk += 2) {
      u32 a[TILES][4];
#pragma unroll
      for (int i = 0; i < TILES; ++i) load_operands(a[i], shared_address(queries) + Q::moved(of_q, 16 * i, chunk));
#pragma unroll
      for (int j = 0; j < KEYS / 8; j += 2) {
        u32 b[4];
        load_operands(b, shared_address(keys) + K::moved(of_k, 8 * j, chunk));
#pragma unroll
        for (int i = 0; i < TILES; ++i) {
          multiply_add<T>(scores[i][j], a[i], b[0], b[1]);
          multiply_add<T>(scores[i][j + 1], a[i], b[2], b[3]);
        }
      }
    }
  }

  // Brings what a row has summed so far to the level of a peak, which is returned.
  DEVICE float raise_peak(int row, float candidate) {
    const float peak = fmaxf(peaks.at[row], candidate);
    const float shrink = applied<UNDEFINED>(quick_weight(peaks.at[row], level(peak)));
    peaks.at[row] = peak;
    totals.at[row] *= shrink;
#pragma unroll
    for (int n = 0; n < VALUE_SIZE / 4; ++n) sum(row, n) *= shrink;
    return level(peak);
  }

  // Turns the scores into weights. A NaN is no peak: it spoils its row through its weight.
  DEVICE void weigh() {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      float peak = score(row, 0);
#pragma unroll
      for (int n = 1; n < SCORES; ++n) peak = fmaxf(peak, score(row, n));
      const float level = raise_peak(row, combine_lanes(peak, 4, [](float a, float b) { return fmaxf(a, b); }));
#pragma unroll
      for (int n = 0; n < SCORES; ++n) {
        const float weight = quick_weight(score(row, n), level);
        totals.at[row] += weight;
        score(row, n) = applied<UNDEFINED>(weight);
      }
    }
  }

  // sums += weights times V.
  template <class V>
  DEVICE void accumulate(const char* values, int first_key) {
    if constexpr (IS_TF32) accumulate_floats<V>(values, first_key);
    else accumulate_halves<V>(values, first_key);
  }

  template <class V>
  DEVICE void accumulate_halves(const char* values, int first_key) {
    const u32 of_v = V::at(first_key + lane % 16, lane / 16);
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
      u32 a[TILES][4];
#pragma unroll
      for (int n = 0; n < 4 * TILES; ++n) {
        const int row = n / 4 * 2 + n % 2, first = key / 4 + n % 4 / 2 * 2;
        a[n / 4][n % 4] = packed<T>(score(row, first), score(row, first + 1));
      }
#pragma unroll
      for (int j = 0; j < VALUE_SIZE / 8; j += 2) {
        u32 b[4];
        load_matrices<true>(b, shared_address(values) + V::moved(of_v, key, j));
#pragma unroll
        for (int i = 0; i < TILES; ++i) {
          multiply_add<T>(sums[i][j], a[i], b[0], b[1]);
          multiply_add<T>(sums[i][j + 1], a[i], b[2], b[3]);
        }
      }
    }
  }

  // ldmatrix cannot transpose floats. So a lane loads 16 bytes of each of its two keys, for four instructions, and
  // the columns come out permuted: `store` puts them back.
  template <class V>
  DEVICE void accumulate_floats(const char* values, int first_key) {
    const u32 chunk = lane / 8 + lane / 4 % 2 * 4, own_key = first_key + lane % 4 * 2;
    const u32 of_v[2] = {V::at(own_key, chunk), V::at(own_key + 1, chunk)};
#pragma unroll
    for (int key = 0; key < KEYS; key += 8) {
      u32 a[TILES][4];
#pragma unroll
      for (int n = 0; n < 4 * TILES; ++n)
        a[n / 4][n % 4] = round_to_tf32(__float_as_uint(score(n / 4 * 2 + n % 2, key / 4 + n % 4 / 2)));
#pragma unroll
      for (int first = 0; first < VALUE_SIZE / 8; first += 4) {
        Vector<u32, 4> b[2];
#pragma unroll
        for (int e = 0; e < 2; ++e)
          b[e] = load_aligned<4, SHARED>(reinterpret_cast<const u32*>(values + V::moved(of_v[e], key, 2 * first)));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const u32 b0 = round_to_tf32(b[0].at[j]), b1 = round_to_tf32(b[1].at[j]);
#pragma unroll
          for (int i = 0; i < TILES; ++i) multiply_add<T>(sums[i][first + j], a[i], b0, b1);
        }
      }
    }
  }

  // For warps that took different keys for the same rows. Each lane's state goes to the same lane of the other.
  static constexpr int STATE_FLOATS = 32 * 4 * TILES * (VALUE_SIZE / 8 + 1);

  DEVICE int place_in_state(int tile, int j) const { return 4 * (32 * (j * TILES + tile) + lane); }

  DEVICE void hand_over(float* state) const {
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
      const Vector<float, 4> statistics{peaks.at[2 * i], peaks.at[2 * i + 1], totals.at[2 * i], totals.at[2 * i + 1]};
      store_aligned<SHARED>(state + place_in_state(i, 0), statistics);
#pragma unroll
      for (int j = 0; j < VALUE_SIZE / 8; ++j) store_aligned<SHARED>(state + place_in_state(i, j + 1), sums[i][j]);
    }
  }

  DEVICE void take_over(const float* state) {
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
      const Vector<float, 4> statistics = load_aligned<4, SHARED>(state + place_in_state(i, 0));
      float shrink[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float peak = statistics.at[half];
        shrink[half] = applied<UNDEFINED>(quick_weight(peak, raise_peak(2 * i + half, peak)));
        totals.at[2 * i + half] += shrink[half] * statistics.at[2 + half];
      }
#pragma unroll
      for (int j = 0; j < VALUE_SIZE / 8; ++j) {
        const Vector<float, 4> part = load_aligned<4, SHARED>(state + place_in_state(i, j + 1));
#pragma unroll
        for (int n = 0; n < 4; ++n) sums[i][j].at[n] += shrink[n / 2] * part.at[n];
      }
    }
  }

  DEVICE float total(int row) const { return combine_lanes(totals.at[row], 4, Add()); }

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
