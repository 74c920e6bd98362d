// CausalConvWithState of tokens whose channels are contiguous, as a language model has them.
// A thread produces a vector of channels: in a row of the output or, after all those, of the next state.
#include "base/packed_tokens.cuh"
#include "elementwise/activations.cuh"

// `out` and `in` are indexed as [batch, token], the states as [batch, time, channel], and the weights by tap.
// Packed tokens are counted from the first sequence's, with a batch stride of 0.
template <class T, int THREADS, class Index>
__global__ void __launch_bounds__(THREADS, 2)
    causal_conv_channels_last(StridedRows<T, 2> out, StridedRows<T, 3> present, StridedRows<T, 2> in, StridedRows<T, 3> past,
                              StridedRows<T, 1> weights, StridedRows<T, 1> bias, const __grid_constant__ PackedTokens packed,
                              Size out_rows, Size rows, Divisor row_vectors, Divisor length, Divisor state_rows, Size channels,
                              Size tap_count, Size dilation, int applies_silu) {
  constexpr int N = vector_length<T>;
  Index batch = Index(blockIdx.x) * THREADS + threadIdx.x;
  const Index channel = row_vectors.split(batch) * N, valid = channels() - channel;
  if (batch >= rows()) return;
  const Index taps = tap_count(), history = (taps - 1) * Index(dilation());
  const bool is_state = batch >= out_rows();
  if (is_state) batch -= out_rows();
  const Index place = is_state ? state_rows.split(batch) : length.split(batch);

  wait_for_predecessors();
  Index start = 0, count = length.size();
  if (packed) {
    if (is_state && !packed.is_valid(batch)) packed.bad_starts.raise();
    if (!is_state) batch = packed.sequence_of(place);
    if (batch < 0) {
      packed.bad_starts.raise();
      return store_some(out(0, place) + channel, valid, Vector<T, N>{});
    }
    start = *packed.starts(batch), count = packed.count(batch);
  }
  // Times before the sequence's first token come from the past.
  const auto samples = [&](Index time) {
    if (time >= 0) return load_or_zero<N>(in(batch, start + time) + channel, valid);
    Vector<T, N> found;
#pragma unroll
    for (int j = 0; j < N; ++j) found.at[j] = past && j < valid ? *past(batch, history + time, channel + j) : convert<T>(0);
    return found;
  };

  if (is_state) {
    if (place >= history) return;
    const Vector<T, N> kept = samples(count - history + place);
#pragma unroll
    for (int j = 0; j < N; ++j)
      if (j < valid) *present(batch, place, channel + j) = kept.at[j];
    return;
  }
  Vector<float, N> sums = converted<float>(load_or_zero<N>(bias(channel), bias ? valid : 0));
#pragma unroll 2
  for (Index tap = 0; tap < taps; ++tap) {
    const Vector<T, N> x = samples(place - start - history + tap * Index(dilation())), w = load_or_zero<N>(weights(tap) + channel, valid);
#pragma unroll
    for (int j = 0; j < N; ++j) sums.at[j] += widen(w.at[j]) * widen(x.at[j]);
  }
  if (applies_silu) {
#pragma unroll
    for (float& sum : sums.at) sum = Swish{1}(sum);
  }
  store_rounded(out(batch, place) + channel, valid, sums);
}
