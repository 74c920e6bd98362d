// Flash decoding: attention of one query. It takes as long as reading the KV cache, so that goes straight into registers.
//
// A subwarp of LANES threads holds a key, 16 bytes each, and ROWS query heads share it. With split-KV, several
// blocks share the keys. The grid suits the longest cache, and the blocks that a shorter one does not need leave at once.
#include "attention/scores.cuh"
#include "elementwise/functors.cuh"
#include "reduction/block_reduce.cuh"
#include "gemm/split_k.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int KEYS_IN_FLIGHT = 4;  // of a subwarp
// A block gets through this many passes in the time that handing its sums over would take.
constexpr int PASSES_WITHOUT_SPLITS = 3;

// 16 bytes of a row, or zeros. They stay packed, since unpacking would wait for the load.
template <class T>
struct Packed {
  Vector<u32, 4> words = {};

  DEVICE void load(const T* p) { words = load_aligned<4>(reinterpret_cast<const u32*>(p)); }

  DEVICE float at(int n) const {
    Vector<T, vector_length<T>> elements;
    memcpy(&elements, &words, sizeof(elements));
    return widen(elements.at[n]);
  }
};

// Four columns of the output, from some of the keys.
struct Partial {
  Vector<float, 2> statistics = {lowest<float>(), 0};  // the largest score and the total weight
  Vector<float, 4> sums = {};

  // Takes in load(n) for each n below `count`, in a fixed order.
  template <Undefined UNDEFINED, class Load>
  DEVICE void merge(int count, Load load) {
    Partial partials[WARPS + 1];
#pragma unroll
    for (int n = 0; n < WARPS; ++n)
      if (n < count) partials[n] = load(n);
    partials[WARPS] = *this;
    *this = {};
    auto& [row_max, total] = statistics.at;
#pragma unroll
    for (const Partial& partial : partials) row_max = fmax(row_max, partial.statistics.at[0]);
#pragma unroll
    for (const Partial& partial : partials) {
      const float rescale = applied<UNDEFINED>(weight(partial.statistics.at[0], row_max));
      total += rescale * partial.statistics.at[1];
#pragma unroll
      for (int j = 0; j < 4; ++j) sums.at[j] += rescale * partial.sums.at[j];
    }
  }
};

// Adds up a subwarp's dot products for four keys. A lane gets the sum for key lane % 4.
template <int LANES>
DEVICE float sum_for_own_key(const float (&products)[KEYS_IN_FLIGHT]) {
  const auto trade = [](float low, float high, int distance) {
    const bool is_high = threadIdx.x & distance;
    return (is_high ? high : low) + shuffle_xor(is_high ? low : high, distance);
  };
  float sum = trade(trade(products[0], products[1], 1), trade(products[2], products[3], 1), 2);
#pragma unroll
  for (int distance = KEYS_IN_FLIGHT; distance < LANES; distance *= 2) sum += shuffle_xor(sum, distance);
  return sum;
}

template <int LANES, class Combine>
DEVICE float combine_subwarps(float value, Combine combine) {
#pragma unroll
  for (int distance = LANES; distance < 32; distance *= 2) value = combine(value, shuffle_xor(value, distance));
  return value;
}

// The online softmax of one query head, over the keys of one subwarp.
template <Undefined UNDEFINED, int N>
struct RowSoftmax {
  float row_max = lowest<float>(), total = 0;
  Vector<float, N> sums = {};

  DEVICE void update_max(float higher) {
    const float rescale = applied<UNDEFINED>(weight(row_max, higher));
    row_max = higher;
    total *= rescale;
#pragma unroll
    for (float& sum : sums.at) sum *= rescale;
  }

  // From the score of a lane's key to its weight.
  DEVICE float weigh(float own_score) {
    update_max(warp_reduce(fmax(row_max, own_score), KEYS_IN_FLIGHT, [](float a, float b) { return fmax(a, b); }));
    return weight(own_score, row_max);
  }

  template <class T>
  DEVICE void accumulate(float of_key, const Packed<T>& value) {
    total += of_key;
#pragma unroll
    for (int j = 0; j < N; ++j) sums.at[j] += applied<UNDEFINED>(of_key) * value.at(j);
  }

  template <int LANES>
  DEVICE void join_subwarps() {
    update_max(combine_subwarps<LANES>(row_max, [](float a, float b) { return fmax(a, b); }));
    total = combine_subwarps<LANES>(total, Add());
#pragma unroll
    for (float& sum : sums.at) sum = combine_subwarps<LANES>(sum, Add());
  }
};

// Rows of Q, K and V are whole 16-byte chunks. ROWS divides the number of query heads in a group.
template <class T, class Y, class Rule, int ROWS, int LANES, int RESIDENT>
__global__ void __launch_bounds__(THREADS, RESIDENT)
    attend_token(const __grid_constant__ Scoring<T, Rule> scoring, StridedRows<T, 3> v, StridedRows<Y, 3> y, Size value_size,
                 SplitK splits) {
  constexpr Undefined UNDEFINED = Rule::UNDEFINED;
  constexpr int N = vector_length<T>, SUBWARPS = 32 / LANES, WARP_KEYS = SUBWARPS * KEYS_IN_FLIGHT, PASS = WARPS * WARP_KEYS;
  constexpr int ROW_PARTIALS = LANES * N / 4, PARTIALS = ROWS * ROW_PARTIALS;
  static_assert(LANES >= KEYS_IN_FLIGHT && PARTIALS <= THREADS);

  int group = blockIdx.x;
  const int split = splits.count.split(group);
  wait_for_predecessors();
  const RowBlock<T, Rule, ROWS> block(scoring, group);
  const QueryRow row = block.row(0);
  const int first_seen = block.first_visible(row), end_seen = block.last_visible(row) + 1;
  const u32 passes = max((end_seen - first_seen + PASS - 1) / PASS, 1);
  u32 own_passes = passes + u32(splits.count.size()) - 1;
  splits.count.split(own_passes);
  if (passes <= PASSES_WITHOUT_SPLITS) own_passes = passes;
  const int busy_splits = (passes + own_passes - 1) / own_passes;
  if (split >= busy_splits) return;
  const int begin = first_seen + split * own_passes * PASS, end = min(begin + int(own_passes) * PASS, end_seen);

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // shows the compiler that warps do not diverge
  const int subwarp = threadIdx.x % 32 / LANES, lane = threadIdx.x % LANES, columns = value_size();
  const bool is_in_key = lane * N < scoring.head_size(), is_in_value = lane * N < columns;
  const T* own_k = scoring.k(row.batch, block.key_head, 0) + lane * N;
  const T* own_v = v(row.batch, block.key_head, 0) + lane * N;
  const i64 k_pitch = scoring.k.strides[2](), v_pitch = v.strides[2]();
  typename Rule::template Across<ROWS> operands;
  operands.set_row(scoring.rule, row);
  Packed<T> queries[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    if (is_in_key) queries[i].load(scoring.q(row.batch, row.head + i, 0) + lane * N);

  RowSoftmax<UNDEFINED, N> rows[ROWS];
  if (scoring.sinks && split == 0 && threadIdx.x < LANES) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) rows[i].row_max = widen(*scoring.sinks(row.head + i)), rows[i].total = 1;
  }
#pragma unroll 1
  for (int first_key = begin + warp * WARP_KEYS; first_key < end; first_key += PASS) {
    Packed<T> keys[KEYS_IN_FLIGHT], values[KEYS_IN_FLIGHT];
    const T *key_rows[KEYS_IN_FLIGHT], *value_rows[KEYS_IN_FLIGHT];
    bool exists[KEYS_IN_FLIGHT];
#pragma unroll
    for (int n = 0; n < KEYS_IN_FLIGHT; ++n) {
      const int key = first_key + n * SUBWARPS + subwarp;
      exists[n] = key < end;
      bool has_value = exists[n];
      key_rows[n] = Rule::IS_PAGED ? block.key_row(scoring.k, key, exists[n]) + lane * N : own_k + key * k_pitch;
      value_rows[n] = Rule::IS_PAGED ? block.key_row(v, key, has_value) + lane * N : own_v + key * v_pitch;
    }
#pragma unroll
    for (int n = 0; n < KEYS_IN_FLIGHT; ++n)
      if (exists[n] && is_in_key) keys[n].load(key_rows[n]);
    const int own_key = first_key + lane % KEYS_IN_FLIGHT * SUBWARPS + subwarp;
    operands.load(scoring.rule, own_key);
#pragma unroll
    for (int n = 0; n < KEYS_IN_FLIGHT; ++n)
      if (exists[n] && is_in_value) values[n].load(value_rows[n]);

    // Key by key, so that only one at a time is held as floats.
    float products[ROWS][KEYS_IN_FLIGHT] = {}, weights[ROWS];
#pragma unroll
    for (int n = 0; n < KEYS_IN_FLIGHT * N; ++n)
#pragma unroll
      for (int i = 0; i < ROWS; ++i) products[i][n / N] += queries[i].at(n % N) * keys[n / N].at(n % N);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const float score = operands.score(scoring.rule, sum_for_own_key<LANES>(products[i]), i);
      weights[i] = rows[i].weigh(own_key < end ? score : lowest<float>());
    }
#pragma unroll
    for (int n = 0; n < KEYS_IN_FLIGHT; ++n)
#pragma unroll
      for (int i = 0; i < ROWS; ++i) rows[i].accumulate(__shfl_sync(~0u, weights[i], n, KEYS_IN_FLIGHT), values[n]);
  }

  // A row's partials are ordered by their place within a lane's chunk, and then by lane, which spares the banks.
  __shared__ __align__(16) float sums[WARPS][PARTIALS * 4], statistics[WARPS][ROWS * 2];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    rows[i].template join_subwarps<LANES>();
    if (threadIdx.x % 32 == 0) store_aligned<SHARED>(&statistics[warp][2 * i], Vector<float, 2>{rows[i].row_max, rows[i].total});
#pragma unroll
    for (int j = 0; j < N; j += 4) {
      const float* own = rows[i].sums.at + j;
      if (subwarp == 0)
        store_aligned<SHARED>(&sums[warp][(i * ROW_PARTIALS + j / 4 * LANES + lane) * 4], Vector<float, 4>{own[0], own[1], own[2], own[3]});
    }
  }

  const int slice = threadIdx.x / PARTIALS, place = threadIdx.x % PARTIALS, head = place / ROW_PARTIALS;
  const bool leads_row = place % ROW_PARTIALS == 0;
  const auto gathered = [&](int count) {
    __syncthreads();
    Partial partial;
    if (slice == 0)
      partial.merge<UNDEFINED>(count, [&](int n) {
        return Partial{load_aligned<2, SHARED>(&statistics[n][2 * head]), load_aligned<4, SHARED>(&sums[n][4 * place])};
      });
    return partial;
  };
  Partial partial = gathered(WARPS);

  if (busy_splits > 1) {
    float* const scratch = splits.slot<float>(group, 0, PARTIALS + ROWS);
    const auto sums_of = [&](int split) { return scratch + (split * (PARTIALS + ROWS) + place) * 4; };
    const auto statistics_of = [&](int split) { return scratch + (split * (PARTIALS + ROWS) + PARTIALS) * 4 + 2 * head; };
    if (slice == 0) store_aligned(sums_of(split), partial.sums);
    if (slice == 0 && leads_row) store_aligned(statistics_of(split), partial.statistics);
    if (!splits.is_last_to_arrive(group, busy_splits)) return;

    // Spare threads take further slices of the splits, so that one round of loads usually fetches them all.
    constexpr int SLICES = THREADS / PARTIALS < WARPS ? THREADS / PARTIALS : WARPS;
    if (slice < SLICES) {
      partial = {};
#pragma unroll 1
      for (int first = slice; first < busy_splits; first += WARPS * SLICES)
        partial.merge<UNDEFINED>((busy_splits - first + SLICES - 1) / SLICES, [&](int n) {
          return Partial{load_aligned<2>(statistics_of(first + n * SLICES)), load_aligned<4>(sums_of(first + n * SLICES))};
        });
      store_aligned<SHARED>(&sums[slice][4 * place], partial.sums);
      if (leads_row) store_aligned<SHARED>(&statistics[slice][2 * head], partial.statistics);
    }
    partial = gathered(SLICES);
  }

  const int column = place % LANES * N + place % ROW_PARTIALS / LANES * 4;
  if (slice == 0)
    store_rounded(y(row.batch, row.head + head, 0) + column, columns - column, normalised<UNDEFINED>(partial.sums, partial.statistics.at[1]));
}
