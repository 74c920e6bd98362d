// Philox 4x32-10 (Salmon et al., 2011). Numbers are a function of their position, so no thread keeps a state.
#pragma once
#include "base/vectors.cuh"

DEVICE Vector<u32, 4> philox(const RandomStream& stream, u64 position) {
  const u32* run = reinterpret_cast<const u32*>(stream.run());
  u32 a = position, b = position >> 32, c = run[0], d = stream.draw;
  u32 key_low = stream.key, key_high = stream.key >> 32;
  if (c & RandomStream::IS_LONG) key_high ^= run[1];
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 first = u64(a) * 0xD2511F53u, second = u64(c) * 0xCD9E8D57u;
    a = u32(second >> 32) ^ b ^ key_low;
    b = second;
    c = u32(first >> 32) ^ d ^ key_high;
    d = first;
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  return {a, b, c, d};
}

// The stream's numbers in [0, 1) from position `first` on. N and `first` are multiples of vector_length<Real>.
template <class Real, int N>
DEVICE Vector<Real, N> uniforms(const RandomStream& stream, i64 first) {
  constexpr int PER_CALL = vector_length<Real>;
  Vector<Real, N> numbers;
#pragma unroll
  for (int call = 0; call < N / PER_CALL; ++call) {
    const Vector<u32, 4> bits = philox(stream, u64(first) / PER_CALL + call);
#pragma unroll
    for (int j = 0; j < PER_CALL; ++j) {
      Real& number = numbers.at[call * PER_CALL + j];
      if constexpr (is_same<Real, float>) number = (bits.at[j] >> 8) * 0x1p-24f;
      else number = (u64(bits.at[2 * j]) << 21 | bits.at[2 * j + 1] >> 11) * 0x1p-53;
    }
  }
  return numbers;
}
