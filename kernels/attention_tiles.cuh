// The scores of one tile of attention, on the CUDA cores.
//
// The query heads that share a key head are interleaved into one matrix, so that they share each load of K and V.
// A block is 16 teams of 16 threads. A team owns ROWS rows of that matrix, and each of its threads N of a tile's keys.
#pragma once
#include "strided_rows.cuh"

constexpr int TEAM = 16;

// Tensors are indexed as [batch, head, position].
template <class T, class Bias>
struct Scoring {
  StridedRows<T, 3> q, k;
  StridedRows<bool, 3> allowed;
  StridedRows<Bias, 3> bias;
  StridedRows<i64, 1> unpadded_lengths;
  Size queries, keys, head_size;
  Size mask_length;  // keys beyond it are masked
  Size past_length;
  Size left, right;  // how far from its own position a query sees
  Divisor group, key_heads, row_tiles;
  ErrorWord bad_length;
  double scale, softcap;
};

template <class T, class Bias, class F, int ROWS>
struct ScoreTile {
  static constexpr int N = vector_length<F>;
  static constexpr int SIDE = TEAM * N;  // the keys of a tile, and the elements of a head that are staged at once
  static constexpr int UNROLL = ROWS == 1 ? 4 : 1;  // of the products, as far as the registers allow

  struct Row {
    int batch, head, query, exists;
  };

  // The padding of `of_block` lets neighbouring threads read a vector each from neighbouring rows, and that of
  // `of_team` puts the two teams of a warp into different banks.
  struct __align__(16) Shared {
    F of_team[TEAM][ROWS * SIDE + TEAM];  // queries, and then probabilities
    F of_block[SIDE][SIDE + N];           // keys, and then values
    Row rows[TEAM][ROWS];                 // here, so that their addresses in Q and the mask do not fill the registers
  };

  const Scoring<T, Bias>& scoring;
  Shared& shared;
  const int lane = threadIdx.x % TEAM, team = threadIdx.x / TEAM;
  int batch, key_head, first_row, rows;
  int offset;    // the position of query 0 among the keys
  int last_key;  // the last that is not padding
  F scores[ROWS][N];

  DEVICE ScoreTile(const Scoring<T, Bias>& scoring, Shared& shared, int block) : scoring(scoring), shared(shared) {
    // Under a causal mask the last rows have the most work, so they start first.
    first_row = (int(scoring.row_tiles.size()) - 1 - scoring.row_tiles.split(block)) * TEAM * ROWS;
    key_head = scoring.key_heads.split(block);
    batch = block;
    rows = min(int(scoring.queries() * scoring.group.size()) - first_row, TEAM * ROWS);
    i64 length = scoring.unpadded_lengths ? *scoring.unpadded_lengths(batch) : scoring.keys();
    if (u64(length) > u64(scoring.keys())) {
      scoring.bad_length.raise();
      length = 0;
    }
    offset = scoring.unpadded_lengths ? length - scoring.queries() : scoring.past_length();
    last_key = min(length, scoring.mask_length()) - 1;
    if (lane < ROWS) shared.rows[team][lane] = row_of_block(team * ROWS + lane);
    __syncwarp();
  }

  DEVICE Row row_of_block(int index) const {
    int query = first_row + index;
    const int member = scoring.group.split(query);
    return {batch, key_head * int(scoring.group.size()) + member, query, index < rows};
  }

  DEVICE Row row(int i) const { return shared.rows[team][i]; }
  DEVICE int key(int first_key, int j) const { return first_key + lane + j * TEAM; }
  DEVICE int first_visible(const Row& row) const { return max(offset + row.query - int(scoring.left()), 0); }
  DEVICE int last_visible(const Row& row) const { return min(offset + row.query + int(scoring.right()), last_key); }
  // When decoding, most warps have no rows and only help to load.
  DEVICE bool warp_has_rows() const { return team / 2 * 2 * ROWS < rows; }

  // Brings a square of K or V into `of_block`, with zeros for keys from `end` on and beyond `columns`.
  template <class U>
  DEVICE void stage(const StridedRows<U, 3>& source, int first_key, int end, int first_column, int columns) {
    const int column = first_column + lane * N;
    Vector<U, N> loaded[N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const int position = first_key + team + j * TEAM;
      loaded[j] = load_or_zero<N>(source(batch, key_head, position) + column, position < end ? columns - column : 0);
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < N; ++j) store_aligned<SHARED>(&shared.of_block[team + j * TEAM][lane * N], converted<F>(loaded[j]));
    __syncthreads();
  }

  DEVICE void multiply(int first_key, int end) {
#pragma unroll
    for (int i = 0; i < ROWS * N; ++i) scores[i / N][i % N] = 0;
    const int size = scoring.head_size();
#pragma unroll 1
    for (int first = 0; first < size; first += SIDE) {
      const int column = first + lane * N;
      Vector<T, N> loaded[ROWS];
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        const Row r = row(i);
        loaded[i] = load_or_zero<N>(scoring.q(r.batch, r.head, r.query) + column, r.exists ? size - column : 0);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < ROWS; ++i)
        store_aligned<SHARED>(&shared.of_team[team][i * SIDE + lane * N], converted<F>(loaded[i]));
      stage(scoring.k, first_key, end, first, size);
      const int depth = warp_has_rows() ? min(size - first, SIDE) : 0;
#pragma unroll UNROLL
      for (int d = 0; d < depth; d += N) {
        Vector<F, N> keys[N];
#pragma unroll
        for (int j = 0; j < N; ++j) keys[j] = load_aligned<N, SHARED>(&shared.of_block[lane + j * TEAM][d]);
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
          const Vector<F, N> query = load_aligned<N, SHARED>(&shared.of_team[team][i * SIDE + d]);
#pragma unroll
          for (int n = 0; n < N * N; ++n) scores[i][n % N] += query.at[n / N] * keys[n % N].at[n / N];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < ROWS * N; ++i) scores[i / N][i % N] *= F(scoring.scale);
  }

  DEVICE void cap() {
    if (scoring.softcap == 0) return;
    const F limit = scoring.softcap, reciprocal = 1 / limit;
#pragma unroll
    for (int i = 0; i < ROWS * N; ++i) scores[i / N][i % N] = limit * tanh(scores[i / N][i % N] * reciprocal);
  }

  // A masked score is replaced and not added to, so that a NaN there does no harm.
  DEVICE void mask(int first_key) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const Row r = row(i);
      const int first = first_visible(r), last = r.exists ? last_visible(r) : -1;
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const int position = key(first_key, j);
        F bias = 0;
        if (position < first || position > last) bias = lowest<F>();
        else if (scoring.allowed) bias = scoring.allowed(r.batch, r.head, r.query)[position] ? F(0) : lowest<F>();
        else if (scoring.bias) bias = convert<F>(scoring.bias(r.batch, r.head, r.query)[position]);
        scores[i][j] = bias == lowest<F>() ? bias : scores[i][j] + bias;
      }
    }
  }
};
