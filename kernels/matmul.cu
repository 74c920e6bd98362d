// Batched matrix product on the CUDA cores, with register tiles.
//
// A block of 256 threads computes a TILE x TILE square of the output. It walks the depth in slabs of
// 1024 / TILE, so that each thread fetches four elements of each operand per slab. Slabs are double-buffered:
// the next is in flight while this one is multiplied, and one barrier a slab is enough.
// A thread accumulates a PATCH x PATCH patch. If fewer than 256 patches cover the square, teams of threads
// share each slab's depth and add their results at the end, which keeps small products parallel.
#include "views.cuh"

// One operand as a batch of [lines, depth] matrices: the rows of A, or the columns of B.
template <class T, int MaxRank>
struct Operand {
  View<T, MaxRank> matrices;  // the first element of each
  Size lines;
  Size stride;            // along whichever axis is not contiguous
  Size depth_is_contiguous;
};

// A thread's part in bringing an operand's slabs into shared memory.
template <class T, int TILE>
struct Fetcher {
  static constexpr int SLAB = 1024 / TILE;
  // Rows are padded by 4, so that the transposing stores of a warp fall into 32 different banks.
  using Slab = Wrapping<T>[SLAB][TILE + 4];

  const T* next;
  i64 slab_stride;
  int line, depth, lines_left;
  bool along_depth;
  Vector<T, 4> fetched;

  template <int MaxRank>
  DEVICE Fetcher(const Operand<T, MaxRank>& operand, i32 matrix, i64 first_line) {
    const u32 thread = threadIdx.x;
    along_depth = operand.depth_is_contiguous();
    line = along_depth ? thread / 2 % TILE : thread % (TILE / 4) * 4;
    depth = along_depth ? thread % 2 * 4 + thread / (2 * TILE) * 8 : thread / (TILE / 4);
    lines_left = min(operand.lines() - first_line - line, 4LL);
    const i64 line_stride = along_depth ? operand.stride() : 1, depth_stride = along_depth ? 1 : operand.stride();
    next = operand.matrices.data() + operand.matrices.layout.template locate<i64>(matrix) +
           (first_line + line) * line_stride + depth * depth_stride;
    slab_stride = SLAB * depth_stride;
  }

  // What lies beyond the matrix counts as zero.
  template <class Index>
  DEVICE void fetch(Index depth_left) {
    const int deep = int(min(depth_left, Index(SLAB))) - depth;
    const int valid = min(deep, lines_left) <= 0 ? 0 : along_depth ? deep : lines_left;
    fetched = load_some<4>(next, valid, convert<T>(0));
    next += slab_stride;
  }

  DEVICE void deposit(Slab& slab) const {
    Vector<Wrapping<T>, 4> widened;
#pragma unroll
    for (int j = 0; j < 4; ++j) widened.at[j] = convert<Wrapping<T>>(fetched.at[j]);
    if (!along_depth) return store_aligned<SHARED>(&slab[depth][line], widened);
#pragma unroll
    for (int j = 0; j < 4; ++j) slab[depth + j][line] = widened.at[j];
  }
};

template <class T, int TILE, int PATCH, int MaxRank, class Index>
__global__ void __launch_bounds__(256, sizeof(T) == 8 ? 1 : 2)
    matmul(Pointer<T> out, const __grid_constant__ Operand<T, MaxRank> a, const __grid_constant__ Operand<T, MaxRank> b,
           Size depth, Divisor row_tiles, Divisor column_tiles) {
  using Sum = Wrapping<T>;
  using Fetch = Fetcher<T, TILE>;
  constexpr int SIDE = TILE / PATCH;  // patches along each side of the square
  constexpr int TEAMS = 256 / (SIDE * SIDE);
  constexpr int TEAM_DEPTH = Fetch::SLAB / TEAMS;
  // A patch is made of 4 x 4 quads that lie SIDE * 4 apart, so neighbouring threads read neighbouring vectors.
  constexpr int QUADS = PATCH / 4;

  __shared__ union __align__(16) {
    typename Fetch::Slab slabs[2][2];  // [stage][operand]
    Sum of_team[TEAMS][TEAMS > 1 ? TILE * TILE : 1];
  } shared;

  i32 matrix = blockIdx.x;
  const i64 first_column = i64(column_tiles.split(matrix)) * TILE;
  const i64 first_row = i64(row_tiles.split(matrix)) * TILE;
  const u32 column = threadIdx.x % SIDE * 4, row = threadIdx.x / SIDE % SIDE * 4, team = threadIdx.x / (SIDE * SIDE);

  Fetch from_a(a, matrix, first_row), from_b(b, matrix, first_column);
  from_a.fetch(Index(depth()));
  from_b.fetch(Index(depth()));

  Sum sums[PATCH][PATCH] = {};
  int stage = 0;
#pragma unroll 1
  for (Index left = depth(); left > 0; left -= Fetch::SLAB, stage ^= 1) {
    from_a.deposit(shared.slabs[stage][0]);
    from_b.deposit(shared.slabs[stage][1]);
    __syncthreads();
    from_a.fetch(left - Fetch::SLAB);
    from_b.fetch(left - Fetch::SLAB);
#pragma unroll
    for (int k = 0; k < TEAM_DEPTH; ++k) {
      Vector<Sum, 4> of_a[QUADS], of_b[QUADS];
#pragma unroll
      for (int q = 0; q < QUADS; ++q) {
        of_a[q] = load_aligned<4, SHARED>(&shared.slabs[stage][0][team * TEAM_DEPTH + k][row + q * SIDE * 4]);
        of_b[q] = load_aligned<4, SHARED>(&shared.slabs[stage][1][team * TEAM_DEPTH + k][column + q * SIDE * 4]);
      }
#pragma unroll
      for (int i = 0; i < PATCH; ++i)
#pragma unroll
        for (int j = 0; j < PATCH; ++j) sums[i][j] += of_a[i / 4].at[i % 4] * of_b[j / 4].at[j % 4];
    }
  }

  const auto store = [&](u32 i, u32 j, const Sum* four) {
    if (first_row + i >= a.lines()) return;
    Vector<T, 4> results;
#pragma unroll
    for (int n = 0; n < 4; ++n) results.at[n] = convert<T>(four[n]);
    T* target = out() + (matrix * a.lines() + first_row + i) * b.lines() + first_column + j;
    store_some(target, b.lines() - first_column - j, results);
  };

  if constexpr (TEAMS == 1) {
#pragma unroll
    for (int i = 0; i < PATCH; ++i)
#pragma unroll
      for (int q = 0; q < QUADS; ++q) store(row + i / 4 * SIDE * 4 + i % 4, column + q * SIDE * 4, &sums[i][q * 4]);
  } else {
    static_assert(PATCH == 4 && TILE * TILE == 256 * 4, "each thread adds up one vector of the square");
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      store_aligned<SHARED>(&shared.of_team[team][(row + i) * TILE + column],
                    Vector<Sum, 4>{sums[i][0], sums[i][1], sums[i][2], sums[i][3]});
    __syncthreads();
    Sum total[4] = {};
#pragma unroll
    for (int t = 0; t < TEAMS; ++t) {
      const Vector<Sum, 4> part = load_aligned<4, SHARED>(&shared.of_team[t][threadIdx.x * 4]);
#pragma unroll
      for (int n = 0; n < 4; ++n) total[n] += part.at[n];
    }
    store(threadIdx.x * 4 / TILE, threadIdx.x * 4 % TILE, total);
  }
}
