// Masks and biases that are the same for all queries, as a padding mask is. The producer stages them along with K, so
// that no consumer waits for L2, and a lane's two rows share them.
#pragma once
#include "attention/scores.cuh"

template <int KEYS, class Operand> struct StagedKeyMask;

// Lane t of a quad has keys 8 j + 2 t and the next. A stage holds them in 16-byte chunks, lane by lane.
template <int KEYS, int POSITION, class T>
struct StagedKeyMask<KEYS, ScoreOperand<POSITION, T>>
    : ScoreOperand<POSITION, T>::template Fetched<KEYS / 4 / vector_length<T>, vector_length<T>, 0> {
  static constexpr int N = vector_length<T>, BYTES = KEYS * sizeof(T);

  // By the producer's warp, after set_row.
  DEVICE void stage(u8* target, const ScorePlane* planes, int first_key) const {
    using W = Choose<sizeof(T) == 8, u64, Word<sizeof(T)>>;
    W loaded[KEYS / 32];
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < KEYS / 32; ++i)
      loaded[i] = global_pointer<const W>(this->address)[min(first_key + int(lane) + 32 * i, int(planes[POSITION].last_key()))];
#pragma unroll
    for (int i = 0; i < KEYS / 32; ++i) {
      const u32 n = 8 * i + lane / 8 * 2 + lane % 2;
      reinterpret_cast<W*>(target)[(n / N * 4 + lane % 8 / 2) * N + n % N] = loaded[i];
    }
  }

  DEVICE void read(const u8* staged) {
#pragma unroll
    for (int run = 0; run < KEYS / 4 / N; ++run)
      this->runs[run] = load_aligned<4, SHARED>(reinterpret_cast<const u32*>(staged) + 4 * (4 * run + threadIdx.x % 4));
  }
};

template <class Rule, int KEYS>
using KeyMasks = typename Rule::template LoadedBy<StagedKeyMask, KEYS>;
