// Flash decoding: attention of one query. It takes as long as reading the KV cache, so that goes straight into registers.
//
// A subwarp of LANES threads holds a key, 16 bytes each, and ROWS query heads share it. With split-KV, several
// blocks share the keys. The grid suits the longest cache, and the blocks that a shorter one does not need leave at once.
// For a short cache all that counts is the way from the wait to the end, so addresses and sizes are worked out before.
#include "attention/new_token.cuh"
#include "attention/scores.cuh"
#include "gemm/split_k.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int KEYS_IN_FLIGHT = 4;  // of a subwarp
// A block gets through this many passes in the time that handing its sums over would take.
constexpr int PASSES_WITHOUT_SPLITS = 3;
constexpr int PASSES_AHEAD = 3;  // how far the prefetches into L2 lead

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

// One split's keys.
template <int PASS>
struct Share {
  int begin, end, busy_splits;

  DEVICE Share(int first_seen, int end_seen, int split, const Divisor& splits) {
    const u32 passes = max((end_seen - first_seen + PASS - 1) / PASS, 1);
    u32 own_passes = passes;
    busy_splits = 1;
    if (passes > PASSES_WITHOUT_SPLITS) {
      splits.split(own_passes += u32(splits.size()) - 1);
      busy_splits = (passes + own_passes - 1) / own_passes;
    }
    begin = first_seen + split * own_passes * PASS, end = min(begin + int(own_passes) * PASS, end_seen);
  }
};

// Rows of Q, K and V are whole 16-byte chunks. ROWS divides the number of query heads in a group.
template <class T, class Y, class Rule, int ROWS, int LANES, int RESIDENT, class Token>
__global__ void __launch_bounds__(THREADS, RESIDENT)
    attend_token(const __grid_constant__ Scoring<T, Rule> scoring, StridedRows<Y, 3> y, Size value_size, SplitK splits,
                 const __grid_constant__ Token token) {
  constexpr Undefined UNDEFINED = Rule::UNDEFINED;
  constexpr int N = vector_length<T>, SUBWARPS = 32 / LANES, WARP_KEYS = SUBWARPS * KEYS_IN_FLIGHT, PASS = WARPS * WARP_KEYS;
  constexpr int ROW_PARTIALS = LANES * N / 4, PARTIALS = ROWS * ROW_PARTIALS;
  static_assert(LANES >= KEYS_IN_FLIGHT && PARTIALS <= THREADS && (ROWS + 2) * LANES <= THREADS);

  int group = blockIdx.x;
  const int split = splits.count.split(group);
  const RowBlock<T, Rule, ROWS> block(scoring, group, true);
  const QueryRow row = block.row(0);
  // If the token has its own length, this is the longest sequence's, and serves to prefetch.
  Share<PASS> share(block.first_visible(row), block.last_visible(row) + 1, split, splits.count);
  if (!Token::HAS_LENGTHS && split >= share.busy_splits) return;

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // shows the compiler that warps do not diverge
  const int subwarp = threadIdx.x % 32 / LANES, lane = threadIdx.x % LANES, columns = value_size(), key_size = scoring.head_size();
  const bool is_in_key = lane * N < key_size, is_in_value = lane * N < columns;
  const T* own_k = pinned<GLOBAL>(token.k(row.batch, block.key_head, 0) + lane * N);
  const T* own_v = pinned<GLOBAL>(token.v(row.batch, block.key_head, 0) + lane * N);
  const i64 k_pitch = token.k.strides[2](), v_pitch = token.v.strides[2]();
  const int own_key = lane % KEYS_IN_FLIGHT * SUBWARPS + subwarp;  // of its warp's
  typename Rule::template Across<ROWS> operands;
  operands.set_row(scoring.rule, row);
  NewRows<T, Token, ROWS, LANES> new_rows(token, row.batch, row.head, block.key_head, key_size, columns, scoring.keys(), block.last_key + 1,
                                          split == 0 && block.first_row == 0);

  // This thread merges four columns of a head in the end.
  const int slice = threadIdx.x / PARTIALS, place = threadIdx.x % PARTIALS, head = place / ROW_PARTIALS;
  const int column = place % LANES * N + place % ROW_PARTIALS / LANES * 4;
  Y* const out = pinned<GLOBAL>(y(row.batch, row.head + head, 0) + column);
  constexpr int SLOT = (PARTIALS + ROWS) * 4;  // of each split: its sums, and then its statistics
  float* const slots = pinned<GLOBAL>(splits.slot<float>(group, 0, SLOT / 4));
  const T* sinks = scoring.sinks && split == 0 && threadIdx.x < LANES ? scoring.sinks(row.head) : nullptr;
  const i32 sink_pitch = scoring.sinks.strides[0]();
  __shared__ __align__(16) struct {
    float sums[WARPS][PARTIALS * 4], statistics[WARPS][ROWS * 2];
  } memory;
  auto* const shared = pinned<SHARED>(&memory);
  auto& sums = shared->sums;
  auto& statistics = shared->statistics;

  // A lane asks for 64 bytes of its key.
  const auto prefetch = [&](int first_key) {
    const int key = first_key + own_key, from = lane / KEYS_IN_FLIGHT * KEYS_IN_FLIGHT * N;
    if (Rule::IS_PAGED || key >= share.end) return;
    if (from < key_size) prefetch_to_l2(own_k + (key * k_pitch + (from - lane * N)));
    if (from < columns) prefetch_to_l2(own_v + (key * v_pitch + (from - lane * N)));
  };
#pragma unroll 1
  for (int pass = 0; pass < PASSES_AHEAD; ++pass) prefetch(share.begin + warp * WARP_KEYS + pass * PASS);
  wait_for_predecessors();

  new_rows.load();
  if constexpr (Token::HAS_LENGTHS) {
    share = {max(new_rows.place - int(scoring.left()), 0), new_rows.place + 1, split, splits.count};
    if (split >= share.busy_splits) return;
  }
  const int end = share.end, busy_splits = share.busy_splits;
  int first_key = share.begin + warp * WARP_KEYS;
  Packed<T> keys[KEYS_IN_FLIGHT], values[KEYS_IN_FLIGHT];
  const auto fetch = [&] {
    const auto fetch_rows = [&](auto& rows, const StridedRows<T, 3>& cache, const T* own, i64 pitch, bool is_in_row) {
      own += (first_key + subwarp) * pitch;
#pragma unroll
      for (int n = 0; n < KEYS_IN_FLIGHT; ++n, own += SUBWARPS * pitch) {
        const int key = first_key + n * SUBWARPS + subwarp;
        bool exists = key < end && key != new_rows.place && is_in_row;
        const T* source = Rule::IS_PAGED ? block.key_row(cache, key, exists) + lane * N : pinned<GLOBAL>(own);
        rows[n] = {};
        if (exists) rows[n].load(source);
      }
    };
    fetch_rows(keys, token.k, own_k, k_pitch, is_in_key);
    operands.load(scoring.rule, first_key + own_key);
    fetch_rows(values, token.v, own_v, v_pitch, is_in_value);
  };
  if (first_key < end) fetch();

  RowSoftmax<UNDEFINED, N> rows[ROWS];
  if (sinks) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) rows[i].row_max = widen(sinks[i * sink_pitch]), rows[i].total = 1;
  }
  new_rows.finish(warp);
  Packed<T> queries[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) new_rows.read(queries[i], i);

#pragma unroll 1
  while (first_key < end) {
    prefetch(first_key + PASSES_AHEAD * PASS);
    if (Token::APPENDS && u32(new_rows.place - first_key) < WARP_KEYS && new_rows.place < end) {
#pragma unroll
      for (int n = 0; n < KEYS_IN_FLIGHT; ++n)
        if (first_key + n * SUBWARPS + subwarp == new_rows.place) new_rows.read(keys[n], ROWS), new_rows.read(values[n], ROWS + 1);
    }

    // Key by key, so that only one at a time is held as floats.
    float products[ROWS][KEYS_IN_FLIGHT] = {}, weights[ROWS];
#pragma unroll
    for (int n = 0; n < KEYS_IN_FLIGHT * N; ++n)
#pragma unroll
      for (int i = 0; i < ROWS; ++i) products[i][n / N] += queries[i].at(n % N) * keys[n / N].at(n % N);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const float score = operands.score(scoring.rule, sum_for_own_key<LANES>(products[i]), i);
      weights[i] = rows[i].weigh(first_key + own_key < end ? score : lowest<float>());
    }
#pragma unroll
    for (int n = 0; n < KEYS_IN_FLIGHT; ++n)
#pragma unroll
      for (int i = 0; i < ROWS; ++i) rows[i].accumulate(__shfl_sync(~0u, weights[i], n, KEYS_IN_FLIGHT), values[n]);
    if ((first_key += PASS) < end) fetch();
  }

  // A row's partials are ordered by their place within a lane's chunk, and then by lane, which spares the banks.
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
    const auto sums_of = [&](int split) { return pinned<GLOBAL>(slots + (split * SLOT + place * 4)); };
    const auto statistics_of = [&](int split) { return pinned<GLOBAL>(slots + (split * SLOT + PARTIALS * 4 + 2 * head)); };
    if (slice == 0) store_aligned(sums_of(split), partial.sums);
    if (slice == 0 && leads_row) store_aligned(statistics_of(split), partial.statistics);
    if (!splits.is_last_to_arrive(group, busy_splits)) return;

    // Spare threads take further slices of the splits, so that one round of loads usually fetches them all.
    constexpr int SLICES = THREADS / PARTIALS < WARPS ? THREADS / PARTIALS : WARPS;
    if (slice < SLICES) {
      partial = {};
#pragma unroll 1
      for (int first = slice; first < busy_splits; first += WARPS * SLICES) {
        const float *first_statistics = statistics_of(first), *first_sums = sums_of(first);
        partial.merge<UNDEFINED>((busy_splits - first + SLICES - 1) / SLICES, [&](int n) {
          return Partial{load_aligned<2>(first_statistics + n * SLICES * SLOT), load_aligned<4>(first_sums + n * SLICES * SLOT)};
        });
      }
      store_aligned<SHARED>(&sums[slice][4 * place], partial.sums);
      if (leads_row) store_aligned<SHARED>(&statistics[slice][2 * head], partial.statistics);
    }
    partial = gathered(SLICES);
  }

  if (slice == 0) store_rounded(out, columns - column, normalised<UNDEFINED>(partial.sums, partial.statistics.at[1]));
}
