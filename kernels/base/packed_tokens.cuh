// Sequences of different lengths, one after another along one axis. registry/base/packed_tokens.py fills this struct.
#pragma once
#include "base/strided_rows.cuh"

struct PackedTokens {
  StridedRows<i32, 1> starts;  // by sequence, and then the number of tokens; null if the tokens are not packed
  Size sequences, tokens;
  ErrorWord bad_starts;

  DEVICE explicit operator bool() const { return bool(starts); }

  DEVICE bool is_valid(int sequence) const {
    const int start = *starts(sequence), end = *starts(sequence + 1);
    return start >= 0 && start <= end && end <= tokens() && (sequence > 0 || start == 0) && (sequence + 1 < sequences() || end == tokens());
  }

  // None for a bad sequence.
  DEVICE int count(int sequence) const { return is_valid(sequence) ? *starts(sequence + 1) - *starts(sequence) : 0; }

  // The last sequence that `has_begun`. While decoding each has one token, which makes a good guess.
  template <class HasBegun>
  DEVICE int search(int guess, HasBegun has_begun) const {
    if (guess < sequences() && has_begun(guess) & !has_begun(guess + 1)) return guess;
    int low = 0, high = sequences();
#pragma unroll 1
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (has_begun(middle)) low = middle;
      else high = middle;
    }
    return low;
  }

  // -1 if bad starts leave it none.
  DEVICE int sequence_of(int token) const {
    const int sequence = search(token, [&](int n) { return *starts(n) <= token; });
    return u32(token) - u32(*starts(sequence)) < u32(count(sequence)) ? sequence : -1;
  }
};
