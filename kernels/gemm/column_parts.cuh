// For the epilogue of merged layers, each with its own constants. An operand holds the part that each column is in.
// registry/gemm/column_parts.py fills these structs.
#pragma once
#include "gemm/epilogue.cuh"

template <class Functor, int COUNT>
struct ByPart {
  Functor functors[COUNT];

  template <class... Arguments>
  DEVICE auto operator()(u8 part, Arguments... arguments) const {
    constexpr int WORDS = sizeof(Functor) / 4;
    static_assert(sizeof(Functor) % 4 == 0);
    // Word by word: an index into the parameters would send them all through local memory.
    Vector<u32, WORDS> all[COUNT];
    memcpy(all, functors, sizeof(all));
#pragma unroll
    for (int n = WORDS; n < COUNT * WORDS; ++n) {
      const u32 own = all[n / WORDS].at[n % WORDS], earlier = all[0].at[n % WORDS];  // or it chooses between their addresses
      all[0].at[n % WORDS] = part == n / WORDS ? own : earlier;
    }
    Functor chosen;
    memcpy(&chosen, all, sizeof(chosen));
    return chosen(arguments...);
  }
};

struct UnlessIn {
  u32 parts;  // a bit for each

  template <class T> DEVICE T operator()(u8 part, T usual, T other) const { return parts >> part & 1 ? other : usual; }
};

// No run of columns spans two parts. Once the compiler sees that, it chooses the constants once for a run.
template <int POSITION, class T, Spread SPREAD = Spread::ANY>
struct PartOperand : EpilogueOperand<POSITION, T, SPREAD> {
  using Base = EpilogueOperand<POSITION, T, SPREAD>;
  static constexpr int BYTES_IN_ROW = 0, BYTES_IN_COLUMN = 0;

  template <int N>
  struct Regular {
    T part;

    DEVICE void load(const Plane*, const T* p) { part = *p; }

    DEVICE typename Base::template Fetched<N> unpack() const { return {splat<N>(part)}; }
  };
};
