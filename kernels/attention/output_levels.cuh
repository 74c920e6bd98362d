// Attention's output as it is, or through a QuantizeLinear. registry/attention/output_levels.py fills the struct.
#pragma once
#include "attention/online_softmax.cuh"

// In place of the output's type: the one-byte results of `Quantise`.
template <class Q, class Quantise>
struct Levels;

template <class Y>
struct OutputRows : StridedRows<Y, 3> {
  template <class Softmax, class Finish>
  DEVICE void store(Softmax& softmax, Y* out, int row, int columns, Finish finish) const {
    softmax.store(out, row, columns, finish);
  }
};

template <class Q, class Quantise>
struct OutputRows<Levels<Q, Quantise>> : StridedRows<Q, 3> {
  Quantise quantise;

  // Of each 64 columns a lane holds eight pairs, and stores 16 neighbours. Every lane must make the call.
  template <class Softmax, class Finish>
  DEVICE void store(Softmax& softmax, Q* out, int row, int columns, Finish finish) const {
#pragma unroll
    for (int first = 0; first < Softmax::COLUMNS; first += 64) {
      Vector<float, 16> held;
#pragma unroll
      for (int n = 0; n < 16; ++n) held.at[n] = softmax.sum(row, first / 4 + n);
      held = finish(held);
      Vector<u32, 4> words;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto pair = [&](int n) { return __byte_perm(quantise(held.at[n]), quantise(held.at[n + 1]), 0x40); };
        words.at[j] = __byte_perm(pair(4 * j), pair(4 * j + 2), 0x5410);
      }
      words = transposed_in_quad(words);
      const u32 a = words.at[0], b = words.at[1], c = words.at[2], d = words.at[3];
      words = {__byte_perm(a, b, 0x5410), __byte_perm(c, d, 0x5410), __byte_perm(a, b, 0x7632), __byte_perm(c, d, 0x7632)};
      if (const int column = first + softmax.lane % 4 * 16; column < columns) store_aligned(reinterpret_cast<u32*>(out + column), words);
    }
  }
};
