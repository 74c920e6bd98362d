// Prepares GroupQueryAttention: transforms Q, and appends each sequence's new K and V to its KV cache.
#include "kv_cache/new_rows.cuh"
#include "kv_cache/sequences.cuh"

struct Cache {
  Size past_rows, present_rows;
  Size kept_rows[2];  // of K and V: those before this stay as they are, whatever the sequence's length
  Size is_shared;     // whether the past holds the new tokens already
};

// Each new token has a lane. Any further lanes only help to clear rows.
// `lengths` receives the keys that attention covers, with 0 for a bad sequence.
template <class T, int THREADS, class Index>
__global__ void __launch_bounds__(THREADS, 4)
    append_tokens(const __grid_constant__ NewRows<T> rows, Sequences sequences, Cache cache, StridedRows<i64, 2> positions,
                  Pointer<i64> lengths, ErrorWord bad_length, Size tasks, Divisor lanes) {
  Index batch = Index(blockIdx.x) * THREADS + threadIdx.x;
  if (batch >= tasks()) return;
  const Index task = rows.row_tasks.split(batch);
  Index head = rows.heads.split(batch);
  const Index token = lanes.split(batch);

  wait_for_predecessors();
  const Span span = sequences(batch);
  const i64 tokens = sequences.tokens(), padded_end = cache.is_shared() ? span.end : span.first + tokens;
  const bool is_valid = span.is_valid() && (cache.is_shared() ? span.end : span.first) <= cache.past_rows() && padded_end <= cache.present_rows();
  if (task == 0 && head == 0 && token == 0) {
    // Attention counts positions back from the length, so that takes in the padding, which causality hides.
    lengths()[batch] = !is_valid ? 0 : sequences.counts ? padded_end : span.end;
    if (!is_valid) bad_length.raise();
  }

  const int part = rows.part_of(head);
  const RowCopy<T>& copy = rows.copies[part];
  if (part != Q) {
    // The rows after a sequence's new tokens are zeros.
    const i64 unused = max(part == K ? cache.kept_rows[0]() : cache.kept_rows[1](), is_valid ? padded_end : 0);
#pragma unroll 1
    for (i64 row = unused + token; row < cache.present_rows(); row += lanes.size()) rows.clear(task, copy.target(batch, head, row));
    if (!is_valid || cache.is_shared()) return;
  }
  if (token >= tokens) return;

  i64 position = span.first + token;
  T* target = copy.target(batch, head, part == Q ? token : position);
  if (!is_valid || (sequences.counts && position >= span.end)) return rows.clear(task, target);
  // Of a first prompt's positions, onnxruntime takes only the very first.
  if (positions) position = tokens == sequences.longest() && !sequences.counts ? *positions(0, 0) + u64(token) : *positions(batch, token);
  rows.write(part, task, target, copy.source(batch, head, token), position);
}
