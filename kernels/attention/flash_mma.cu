// Flash attention on mma.sync, with an online softmax: the scores never leave the registers.
//
// A block's four warps take different rows. Or, if SHARES_ROWS, they take different keys for the same rows, which
// spreads a small problem over more multiprocessors. While they work on one stage of K and V, the next is copied.
// Rows of Q, K, V and the output are whole 16-byte chunks, and are padded with zeros to HEAD_SIZE and VALUE_SIZE.
#include "attention/masks.cuh"
#include "attention/staging.cuh"
#include "attention/mma_warp.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS;

template <class T, class Y, class Rule, int HEAD_SIZE, int VALUE_SIZE, int TILES, int KEYS, bool SHARES_ROWS, int RESIDENT>
__global__ void __launch_bounds__(THREADS, HAS_CP_ASYNC ? RESIDENT : 2)
    attend_mma(const __grid_constant__ Scoring<T, Rule> scoring, StridedRows<T, 3> v, StridedRows<Y, 3> y,
               Partials<float> partials, Size value_size, Divisor splits,
               const __grid_constant__ MaskSummary summary) {
  using Warp = WarpAttention<T, Rule::UNDEFINED, TILES, KEYS, VALUE_SIZE>;
  constexpr int BLOCK_ROWS = 16 * TILES * (SHARES_ROWS ? 1 : WARPS), BLOCK_KEYS = KEYS * (SHARES_ROWS ? WARPS : 1);
  using Q = StagedTile<T, BLOCK_ROWS, HEAD_SIZE, THREADS>;
  using K = StagedTile<T, BLOCK_KEYS, HEAD_SIZE, THREADS>;
  using V = StagedTile<T, BLOCK_KEYS, VALUE_SIZE, THREADS, Warp::IS_TF32>;
  // A quad's runs fill a sector or more.
  constexpr int RUN = Rule::OPERAND_BYTES < 4 && KEYS >= 32 ? 8 : 4;
  using Operands = typename Rule::template Fetched<Warp::SCORES / RUN, RUN, 4 * RUN>;
  // Where the registers allow, masks are on their way during the first GEMM.
  constexpr bool FETCHES_EARLY = Warp::ROWS * Warp::SCORES * Rule::OPERAND_BYTES <= 32 * 4 && TILES * VALUE_SIZE <= 128;
  extern __shared__ __align__(128) char shared[];  // Q, and then one or two stages

  int index = blockIdx.x;
  const int split = SHARES_ROWS ? splits.split(index) : 0;
  const RowBlock<T, Rule, BLOCK_ROWS> block(scoring, index, true);
  const auto seen = block.template keys_of<BLOCK_KEYS>(split, splits);
  const int warp_index = __shfl_sync(~0u, threadIdx.x / 32, 0);  // shows the compiler that warps do not diverge
  const int warp_row = SHARES_ROWS ? 0 : warp_index * 16 * TILES, warp_key = SHARES_ROWS ? warp_index * KEYS : 0;

  const auto stage_at = [&](int stage) { return shared + Q::BYTES + stage * (K::BYTES + V::BYTES); };
  const auto fill_with = [&](auto tile, char* target, const StridedRows<T, 3>& source, int columns, int first_key) {
    tile.fill(target, columns, [&](u32 own, u32 common) -> typename decltype(tile)::Source {
      const int key = first_key + key_of_column<RUN>(own), further = key_of_column<RUN>(common);
      bool exists = key + further < seen.end;
      const T* row = Rule::IS_PAGED ? block.key_row(source, key + further, exists)
                                    : block.key_row(source, key, exists) + further * source.strides[2]();
      return {row, exists};
    });
  };
  const auto fill_stage = [&](int stage, int first_key) {
    fill_with(K(), stage_at(stage), scoring.k, scoring.head_size(), first_key);
    fill_with(V(), stage_at(stage) + K::BYTES, v, value_size(), first_key);
    cp_async_commit();
  };
  Warp warp;
  const auto row_at = [&](int i) { return block.row(warp_row + warp.lane / 4 + 8 * i); };
  Operands operands[Warp::ROWS];
#pragma unroll
  for (int i = 0; i < Warp::ROWS; ++i) operands[i].set_row(scoring.rule, row_at(i));
  wait_for_predecessors();

  const KeyTiles<T, Rule, BLOCK_ROWS, BLOCK_KEYS> tiles(summary, block, block.key_head, seen.end);
  KeyTile next = tiles.from(seen.begin);
  if (next.first_key < seen.end) {
    Q::fill(shared, scoring.head_size(), [&](u32 own, u32 common) -> typename Q::Source {
      const QueryRow row = block.row(own + common);
      return {scoring.q(row.batch, row.head, row.query), bool(row.exists)};
    });
    fill_stage(0, next.first_key);
  }

  if (scoring.sinks && split == 0 && warp_key == 0) {
#pragma unroll
    for (int i = 0; i < Warp::ROWS; ++i)
      warp.row_maxima.at[i] = widen(*scoring.sinks(row_at(i).head)), warp.totals.at[i] = warp.lane % 4 == 0;
  }
  // All rows of the block see the keys between these.
  const int first_shown = block.first_visible(block.row(BLOCK_ROWS - 1)), last_shown = block.last_visible(block.row(0));

#pragma unroll 1
  for (int stage = 0; next.first_key < seen.end; stage ^= 1) {
    const KeyTile tile = next;
    next = tiles.from(tile.first_key + BLOCK_KEYS);
    const int warp_first = tile.first_key + warp_key, lane_first = warp_first + warp.lane % 4 * RUN;
    if (FETCHES_EARLY && !tile.is_plain)
#pragma unroll
      for (int i = 0; i < Warp::ROWS; ++i) operands[i].load(scoring.rule, lane_first);
    cp_async_wait<0>();
    __syncthreads();
    if (next.first_key < seen.end) fill_stage(stage ^ 1, next.first_key);
    if (SHARES_ROWS ? warp_first >= seen.end : warp_row >= block.rows) continue;

    warp.template multiply<Q, K>(shared, warp_row, stage_at(stage), warp_key);
    if (!tile.is_plain) {
#pragma unroll
      for (int i = 0; i < Warp::ROWS; ++i) {
        if constexpr (!FETCHES_EARLY) operands[i].load(scoring.rule, lane_first);
#pragma unroll
        for (int n = 0; n < Warp::SCORES; ++n) warp.score(i, n) = operands[i].score(scoring.rule, warp.score(i, n), n);
      }
    }
    if (warp_first < first_shown || warp_first + KEYS - 1 > last_shown) {
#pragma unroll
      for (int i = 0; i < Warp::ROWS; ++i) {
        const int first = block.first_visible(row_at(i)) - lane_first, last = block.last_visible(row_at(i)) - lane_first;
#pragma unroll
        for (int n = 0; n < Warp::SCORES; ++n)
          if (const int key = n / RUN * 4 * RUN + n % RUN; key < first || key > last) warp.score(i, n) = lowest<float>();
      }
    }
    warp.rescale_sums(warp.weigh(tile.is_plain ? summary.scale : 1));
    warp.template accumulate<V>(stage_at(stage) + K::BYTES, warp_key);
  }

  if constexpr (SHARES_ROWS) {
    float* states = reinterpret_cast<float*>(shared);
    __syncthreads();
    if (warp_index > 0) warp.hand_over(states + (warp_index - 1) * Warp::STATE_FLOATS);
    __syncthreads();
    if (warp_index > 0) return;
#pragma unroll 1
    for (int other = 0; other < WARPS - 1; ++other) warp.take_over(states + other * Warp::STATE_FLOATS);
  }

#pragma unroll
  for (int i = 0; i < Warp::ROWS; ++i) {
    const QueryRow row = row_at(i);
    const int columns = row.exists ? int(value_size()) : 0;
    const float total = warp.whole_total(warp.totals.at[i]);
    if (SHARES_ROWS && partials.sums) {
      if (row.exists && warp.lane % 4 == 0)
        store_aligned(partials.statistics(split, row.batch, row.head, row.query), Vector<float, 2>{warp.row_maxima.at[i], total});
      warp.store(partials.sums(split, row.batch, row.head, row.query), i, columns, Identity());
    } else {
      warp.store(y(row.batch, row.head, row.query), i, columns, [&](auto sums) { return normalised<Rule::UNDEFINED>(sums, total); });
    }
  }
}
