// Where each sequence of GroupQueryAttention stands. registry/kv_cache/append.py fills this struct.
#pragma once
#include "base/strided_rows.cuh"

// The positions of a sequence's new tokens. A bad one is empty.
struct Span {
  i64 first, end;

  DEVICE bool is_valid() const { return end > 0; }
};

struct Sequences {
  StridedRows<i32, 1> last_positions;  // once the new tokens are in
  StridedRows<i32, 1> counts;          // optional: how many of the tokens are not padding
  Size tokens, longest;

  template <class Index>
  DEVICE Span operator()(Index batch) const {
    // A first prompt may be shorter than its padded tokens.
    const i64 end = *last_positions(batch) + 1LL, most = min(end, tokens()), count = counts ? *counts(batch) : most;
    return end <= longest() && count >= 0 && count <= most ? Span{end - count, end} : Span{};
  }
};
