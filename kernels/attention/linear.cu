// LinearAttention, with the state in registers from the first token to the last.
//
// The columns of a head's state do not depend on each other. So 2^log_lanes neighbouring threads share N columns,
// and each holds VECTORS runs of N rows. A thread writes the part of the state that it read, so that may be in place.
#include "elementwise/activations.cuh"
#include "reduction/block_reduce.cuh"
#include "base/packed_tokens.cuh"

// Indexed as [batch, token, head].
template <class T, class G>
struct Tokens {
  StridedRows<T, 3> q, k, v;
  StridedRows<G, 3> head_decay, key_decay, beta;  // the update rule decides which are given
  StridedRows<T, 3> out;
  PackedTokens packed;  // its `tokens` are each sequence's unless they are packed
  Size key_size, value_size;
  Size readers;                        // the query heads that read each state
  Divisor query_sharers, key_sharers;  // the states that share each query head, and each key head
  // For the activations that GatedDeltaNet includes.
  StridedRows<float, 1> log_rates, offsets;
  Size has_raw_beta;
  float norm_epsilon;  // 0 unless Q and K are to be normalised
};

// The states end in [key element, value element], or if IS_VALUE_MAJOR the other way round.
template <class T, class S, class G, bool IS_VALUE_MAJOR, int THREADS, int N, int VECTORS>
__global__ void __launch_bounds__(THREADS, 1)
    linear_attention(const __grid_constant__ Tokens<T, G> tokens, StridedRows<S, 3> past, StridedRows<S, 3> present,
                     StridedRows<S, 4> trajectory, Size tasks, Divisor sequence_tasks, Divisor row_vectors, Size heads,
                     int log_lanes, float scale) {
  constexpr int ROWS = VECTORS * N;
  const int lanes = 1 << log_lanes, lane = threadIdx.x & (lanes - 1);
  // Threads without a task repeat another, so that they can take part in the sums, but they touch no state.
  const int task = blockIdx.x * (THREADS >> log_lanes) + (threadIdx.x >> log_lanes);
  wait_for_predecessors();
  int batch = min(task, int(tasks()) - 1), head = sequence_tasks.split(batch);
  const i64 column = i64(row_vectors.split(head)) * N;
  const int key_size = tokens.key_size(), readers = tokens.readers();
  const int valid = task < tasks() && head < heads() ? min(tokens.value_size() - column, i64(N)) : 0;
  head = min(head, int(heads()) - 1);
  int query_head = head * readers, key_head = head;
  tokens.query_sharers.split(query_head), tokens.key_sharers.split(key_head);

  i64 begin = 0, end = tokens.packed.tokens();
  if (const PackedTokens& packed = tokens.packed; packed) {
    bool is_bad = false;
#pragma unroll 1
    for (int sequence = threadIdx.x; sequence < packed.sequences(); sequence += THREADS) is_bad |= !packed.is_valid(sequence);
    // With bad starts the first sequence takes all tokens, so that each is still written once.
    if (__syncthreads_or(is_bad)) packed.bad_starts.raise(), end = batch ? 0 : end;
    else begin = *packed.starts(batch), end = *packed.starts(batch + 1);
  }

  const auto row = [&](int i) { return (i / N * lanes + lane) * N + i % N; };
  const auto load_rows = [&](auto* source) {
    decltype(load_or_zero<ROWS>(source, 0)) rows;
#pragma unroll
    for (int i = 0; i < ROWS; i += N) {
      const auto run = load_or_zero<N>(source + row(i), key_size - row(i));
#pragma unroll
      for (int j = 0; j < N; ++j) rows.at[i + j] = run.at[j];
    }
    return rows;
  };

  // The thread's part of a state as it lies in memory: ROWS runs of N elements.
  const auto run_row = [&](int i) { return IS_VALUE_MAJOR ? column + i % N : row(i); };
  const auto run_column = [&](int i) { return IS_VALUE_MAJOR ? row(i / N * N) : column; };
  const auto run_length = [&](int i) {
    return IS_VALUE_MAJOR ? (i % N < valid ? key_size - row(i / N * N) : 0) : row(i) < key_size ? valid : 0;
  };
  Vector<float, N> state[ROWS];
  const auto in_run = [&](int i, int j) -> float& { return IS_VALUE_MAJOR ? state[i / N * N + j].at[i % N] : state[i].at[j]; };
  Vector<S, N> initial[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) initial[i] = load_or_zero<N>(past(batch, head, run_row(i)) + run_column(i), past ? run_length(i) : 0);
#pragma unroll
  for (int n = 0; n < ROWS * N; ++n) in_run(n / N, n % N) = widen(initial[n / N].at[n % N]);
  const auto store_state = [&](auto target_of) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      Vector<float, N> run;
#pragma unroll
      for (int j = 0; j < N; ++j) run.at[j] = in_run(i, j);
      store_rounded(target_of(run_row(i)) + run_column(i), run_length(i), run);
    }
  };
  const auto inverse_length = [&](const Vector<T, ROWS>& vector) {
    if (tokens.norm_epsilon == 0) return 1.0f;
    float squares = 0;
#pragma unroll
    for (T element : vector.at) squares += widen(element) * widen(element);
    return rsqrtf(block_reduce(squares, lanes, Add()) + tokens.norm_epsilon);
  };
  const auto times_state = [&](const Vector<T, ROWS>& vector) {
    Vector<float, N> sums = {};
#pragma unroll
    for (int n = 0; n < ROWS * N; ++n) sums.at[n % N] += widen(vector.at[n / N]) * state[n / N].at[n % N];
#pragma unroll
    for (float& sum : sums.at) sum = block_reduce(sum, lanes, Add());
    return sums;
  };

  struct {
    Vector<T, ROWS> q, k;
    Vector<G, ROWS> decay;
    Vector<T, N> v;
    G beta;
  } now, next = {};
  const float rate = tokens.log_rates ? -exp(*tokens.log_rates(head)) : 0, offset = tokens.log_rates ? *tokens.offsets(head) : 0;
  // Each round fetches the following token first, which hides the latency of memory behind this one's arithmetic.
#pragma unroll 1
  for (i64 time = begin - 1; time < end; ++time) {
    now = next;
    if (time + 1 < end) {
      next.q = load_rows(tokens.q(batch, time + 1, query_head));
      next.k = load_rows(tokens.k(batch, time + 1, key_head));
      next.v = load_or_zero<N>(tokens.v(batch, time + 1, head) + column, valid);
      if (tokens.key_decay) next.decay = load_rows(tokens.key_decay(batch, time + 1, head));
      if (tokens.head_decay) next.decay.at[0] = *tokens.head_decay(batch, time + 1, head);
      if (tokens.beta) next.beta = *tokens.beta(batch, time + 1, head);
    }
    if (time < begin) continue;

    const float decay = widen(now.decay.at[0]), key_scale = inverse_length(now.k);
    float kept = exp(tokens.log_rates ? rate * Softplus()(decay + offset) : decay);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      if (i > 0 && tokens.key_decay) kept = exp(widen(now.decay.at[i]));
#pragma unroll
      for (float& element : state[i].at) element *= kept;
    }
    Vector<float, N> written = converted<float>(now.v);
    if (tokens.beta) {
      const Vector<float, N> recalled = times_state(now.k);
      const float beta = tokens.has_raw_beta() ? Sigmoid()(widen(now.beta)) : widen(now.beta);
#pragma unroll
      for (int j = 0; j < N; ++j) written.at[j] = beta * (written.at[j] - key_scale * recalled.at[j]);
    }
#pragma unroll
    for (float& element : written.at) element *= key_scale;
#pragma unroll
    for (int n = 0; n < ROWS * N; ++n)
      if (row(n / N) < key_size) state[n / N].at[n % N] += widen(now.k.at[n / N]) * written.at[n % N];
    if (trajectory) store_state([&](i64 row) { return trajectory(batch, time, head, row); });

#pragma unroll 1
    for (int reader = 0; reader < readers; ++reader) {
      Vector<float, N> result = times_state(now.q);
      const float factor = scale * inverse_length(now.q);
      if (reader + 1 < readers) now.q = load_rows(tokens.q(batch, time, query_head + reader + 1));
#pragma unroll
      for (float& element : result.at) element *= factor;
      if (lane == 0) store_rounded(tokens.out(batch, time, head * readers + reader) + column, valid, result);
    }
  }
  store_state([&](i64 row) { return present(batch, head, row); });
}
