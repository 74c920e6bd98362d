// Flash attention on the CUDA cores, with an online softmax: a block walks over tiles of keys, and the scores never
// reach memory. F is the type that everything is computed in.
#include "attention/simt_tiles.cuh"
#include "elementwise/functors.cuh"
#include "reduction/block_reduce.cuh"

// A block produces SQUARES * SIDE columns of the output from one split of the keys.
template <class T, class V, class Y, class Rule, class F, int ROWS, int SQUARES>
__global__ void __launch_bounds__(LANES * LANES, 2)
    attend(const __grid_constant__ Scoring<T, Rule> scoring, StridedRows<V, 3> v, StridedRows<Y, 3> y, Partials<F> partials,
           Size value_size, Divisor column_tiles, Divisor splits) {
  using Tile = ScoreTile<T, Rule, F, ROWS>;
  constexpr int N = Tile::N, SIDE = Tile::SIDE;
  __shared__ typename Tile::Shared shared;

  int block = blockIdx.x;
  const int first_column = column_tiles.split(block) * SQUARES * SIDE, columns = value_size();
  const int split = splits.split(block);
  wait_for_predecessors();
  Tile tile(scoring, shared, block);
  const auto [begin, end] = tile.block.template keys_of<SIDE>(split, splits);

  Vector<F, ROWS> row_maxima = splat<ROWS>(lowest<F>()), totals = splat<ROWS>(F(0));
  Vector<F, N> sums[SQUARES][ROWS] = {};
  if (scoring.sinks && split == 0) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) row_maxima.at[i] = widen(*scoring.sinks(tile.row(i).head)), totals.at[i] = tile.lane == 0;
  }
#pragma unroll 1
  for (int first_key = begin; first_key < end; first_key += SIDE) {
    tile.multiply(first_key, end);
    if (tile.warp_has_rows()) {
      tile.score(first_key, true);
      __syncwarp();  // the weights replace the queries
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        F row_max = row_maxima.at[i];
#pragma unroll
        for (F score : tile.scores[i]) row_max = fmax(row_max, score);  // a NaN spoils the row through its weight
        row_max = warp_reduce(row_max, LANES, [](F a, F b) { return fmax(a, b); });
        const F rescale = applied<Rule::UNDEFINED>(weight(row_maxima.at[i], row_max));
        row_maxima.at[i] = row_max;
        totals.at[i] *= rescale;
#pragma unroll
        for (int n = 0; n < SQUARES * N; ++n) sums[n / N][i].at[n % N] *= rescale;
#pragma unroll
        for (int j = 0; j < N; ++j) {
          const F of_key = weight(tile.scores[i][j], row_max);
          totals.at[i] += of_key;
          shared.of_half_warp[tile.half_warp][i * SIDE + tile.key(0, j)] = applied<Rule::UNDEFINED>(of_key);
        }
      }
    }
#pragma unroll
    for (int square = 0; square < SQUARES; ++square) {
      if (first_column + square * SIDE >= columns) break;
      tile.stage(v, first_key, end, first_column + square * SIDE, columns);
      const int keys = tile.warp_has_rows() ? min(end - first_key, SIDE) : 0;
#pragma unroll Tile::UNROLL
      for (int key = 0; key < keys; key += N) {
        Vector<F, N> values[N];
#pragma unroll
        for (int j = 0; j < N; ++j) values[j] = load_aligned<N, SHARED>(&shared.of_block[key + j][tile.lane * N]);
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
          const Vector<F, N> weights = load_aligned<N, SHARED>(&shared.of_half_warp[tile.half_warp][i * SIDE + key]);
#pragma unroll
          for (int n = 0; n < N * N; ++n) sums[square][i].at[n % N] += weights.at[n / N] * values[n / N].at[n % N];
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const F total = warp_reduce(totals.at[i], LANES, Add());
    const auto row = tile.row(i);
    if (!row.exists) continue;
    if (partials.statistics && first_column == 0 && tile.lane == 0)
      store_aligned(partials.statistics(split, row.batch, row.head, row.query), Vector<F, 2>{row_maxima.at[i], total});
#pragma unroll
    for (int square = 0; square < SQUARES; ++square) {
      const int column = first_column + square * SIDE + tile.lane * N;
      if (partials.sums)
        store_some(partials.sums(split, row.batch, row.head, row.query) + column, columns - column, sums[square][i]);
      else
        store_rounded(y(row.batch, row.head, row.query) + column, columns - column,
                      normalised<Rule::UNDEFINED>(sums[square][i], total));
    }
  }
}

// Merges the partial results of split-KV. A thread produces one vector of the output.
template <class Y, class F, Undefined UNDEFINED, int THREADS>
__global__ void __launch_bounds__(THREADS)
    merge_splits(StridedRows<Y, 3> y, Partials<F> partials, Size splits, Size value_size, Size tasks, Divisor row_vectors,
                 Divisor queries, Divisor heads) {
  constexpr int N = vector_length<F>;
  int batch = blockIdx.x * THREADS + threadIdx.x;
  if (batch >= tasks()) return;
  const int column = row_vectors.split(batch) * N, query = queries.split(batch), head = heads.split(batch);
  const int valid = value_size() - column;

  wait_for_predecessors();
  F row_max = lowest<F>(), total = 0;
#pragma unroll 4
  for (int split = 0; split < int(splits()); ++split) row_max = fmax(row_max, *partials.statistics(split, batch, head, query));
  Vector<F, N> sums = {};
#pragma unroll 4
  for (int split = 0; split < int(splits()); ++split) {
    const Vector<F, 2> statistics = load_aligned<2>(partials.statistics(split, batch, head, query));
    const Vector<F, N> partial = load_some<N>(partials.sums(split, batch, head, query) + column, valid, F(0));
    const F rescale = applied<UNDEFINED>(weight(statistics.at[0], row_max));
    total += rescale * statistics.at[1];
#pragma unroll
    for (int j = 0; j < N; ++j) sums.at[j] += rescale * partial.at[j];
  }
  store_rounded(y(batch, head, query) + column, valid, normalised<UNDEFINED>(sums, total));
}

// The values of qk_matmul_output_mode. GroupQueryAttention has zeros where MASKED has a hidden key's -inf.
enum Stage { PRODUCTS, CAPPED, MASKED, PROBABILITIES, ZERO_IF_HIDDEN };

// Computes the scores again for a node that asks for them, a tile in each block. The rule ends at `stage`.
template <class T, class Rule, class F, int ROWS>
__global__ void __launch_bounds__(LANES * LANES)
    write_scores(const __grid_constant__ Scoring<T, Rule> scoring, StridedRows<T, 3> out, StridedRows<F, 4> statistics,
                 Divisor key_tiles, int stage) {
  using Tile = ScoreTile<T, Rule, F, ROWS>;
  __shared__ typename Tile::Shared shared;
  int block = blockIdx.x;
  const int first_key = key_tiles.split(block) * Tile::SIDE, keys = scoring.keys();
  wait_for_predecessors();
  Tile tile(scoring, shared, block);
  tile.multiply(first_key, keys);
  tile.score(first_key, stage >= MASKED, stage == ZERO_IF_HIDDEN ? F(0) : lowest<F>());

#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const auto row = tile.row(i);
    if (!row.exists) break;
    Vector<F, Tile::N> results;
#pragma unroll
    for (int j = 0; j < Tile::N; ++j) results.at[j] = tile.scores[i][j];
    if (stage == PROBABILITIES) {
      const Vector<F, 2> of_row = load_aligned<2>(statistics(0, row.batch, row.head, row.query));
#pragma unroll
      for (F& result : results.at) result = weight(result, of_row.at[0]);
      results = normalised<Rule::UNDEFINED>(results, of_row.at[1]);
    }
#pragma unroll
    for (int j = 0; j < Tile::N; ++j)
      if (const int key = tile.key(first_key, j); key < keys)
        out(row.batch, row.head, row.query)[key] = convert<T>(results.at[j]);
  }
}
