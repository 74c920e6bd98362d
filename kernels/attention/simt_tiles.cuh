// The scores of one tile of attention, on the CUDA cores.
//
// A block is 16 half-warps. Each owns ROWS rows, and each of its threads N of a tile's keys.
#pragma once
#include "attention/scores.cuh"

constexpr int LANES = 16;

template <class T, class Rule, class F, int ROWS>
struct ScoreTile {
  static constexpr int N = vector_length<F>;
  static constexpr int SIDE = LANES * N;  // the keys of a tile, and the elements of a head that are staged at once
  static constexpr int UNROLL = ROWS == 1 ? 4 : 1;  // of the GEMMs, as far as the registers allow

  // The padding of `of_block` lets neighbouring threads read a vector each from neighbouring rows, and that of
  // `of_half_warp` puts the two halves of a warp into different banks.
  struct __align__(16) Shared {
    F of_half_warp[LANES][ROWS * SIDE + LANES];  // queries, and then probabilities
    F of_block[SIDE][SIDE + N];                  // keys, and then values
    QueryRow rows[LANES][ROWS];                  // here, so that their addresses in Q and the mask do not fill the registers
  };

  const Scoring<T, Rule>& scoring;
  Shared& shared;
  const RowBlock<T, Rule, LANES * ROWS> block;
  const int lane = threadIdx.x % LANES, half_warp = threadIdx.x / LANES;
  F scores[ROWS][N];

  DEVICE ScoreTile(const Scoring<T, Rule>& scoring, Shared& shared, int index)
      : scoring(scoring), shared(shared), block(scoring, index) {
    if (lane < ROWS) shared.rows[half_warp][lane] = block.row(half_warp * ROWS + lane);
    __syncwarp();
  }

  DEVICE QueryRow row(int i) const { return shared.rows[half_warp][i]; }
  DEVICE int key(int first_key, int j) const { return first_key + lane + j * LANES; }
  // When decoding, most warps have no rows and only help to load.
  DEVICE bool warp_has_rows() const { return half_warp / 2 * 2 * ROWS < block.rows; }

  // Brings a square of K or V into `of_block`, with zeros for keys from `end` on and beyond `columns`.
  template <class U>
  DEVICE void stage(const StridedRows<U, 3>& source, int first_key, int end, int first_column, int columns) {
    const int column = first_column + lane * N;
    Vector<U, N> loaded[N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const int position = first_key + half_warp + j * LANES;
      bool exists = position < end;
      const U* row = block.key_row(source, position, exists);
      loaded[j] = load_or_zero<N>(row + column, exists ? columns - column : 0);
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < N; ++j) store_aligned<SHARED>(&shared.of_block[half_warp + j * LANES][lane * N], converted<F>(loaded[j]));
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
        const QueryRow r = row(i);
        loaded[i] = load_or_zero<N>(scoring.q(r.batch, r.head, r.query) + column, r.exists ? size - column : 0);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < ROWS; ++i)
        store_aligned<SHARED>(&shared.of_half_warp[half_warp][i * SIDE + lane * N], converted<F>(loaded[i]));
      stage(scoring.k, first_key, end, first, size);
      const int k_size = warp_has_rows() ? min(size - first, SIDE) : 0;
#pragma unroll UNROLL
      for (int d = 0; d < k_size; d += N) {
        Vector<F, N> keys[N];
#pragma unroll
        for (int j = 0; j < N; ++j) keys[j] = load_aligned<N, SHARED>(&shared.of_block[lane + j * LANES][d]);
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
          const Vector<F, N> query = load_aligned<N, SHARED>(&shared.of_half_warp[half_warp][i * SIDE + d]);
#pragma unroll
          for (int n = 0; n < N * N; ++n) scores[i][n % N] += query.at[n / N] * keys[n % N].at[n / N];
        }
      }
    }
  }

  // Turns the sums into scores. If `hides`, those of the keys that a row does not see become `hidden`.
  DEVICE void score(int first_key, bool hides, F hidden = lowest<F>()) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const QueryRow r = row(i);
      const int first = block.first_visible(r), last = block.last_visible(r);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const int position = key(first_key, j);
        const bool is_hidden = !r.exists || (hides && (position < first || position > last));
        scores[i][j] = is_hidden ? hidden : scoring.rule.score(scores[i][j], r, position);
      }
    }
  }
};
