// Grouped GEMM: tokens times the weights of the groups that they select. A route is one selection
// of one token, and gives one row of the output.
//
// Where groups have many routes, those are sorted by group into tiles, and a block multiplies one tile with its
// group's weights. Atomics decide a route's place in its group, on which its sums do not depend.
#include "experts/routes.cuh"
#include "gemm/codecs.cuh"
#include "gemm/simt_tiles.cuh"

// The group that each route selects, of either index type.
struct Selections {
  Pointer<u8> indices;
  Size is_wide, count, groups;
  ErrorWord out_of_range;

  DEVICE i64 operator[](i64 route) const {
    const i64 group = is_wide() ? reinterpret_cast<const i64*>(indices())[route] : reinterpret_cast<const i32*>(indices())[route];
    if (u64(group) < u64(groups())) return group;
    out_of_range.raise();
    return 0;
  }
};

template <class T>
struct Results {
  Pointer<T> data, bias;
  Size has_bias, columns;

  template <int N>
  DEVICE void store(i64 route, i64 group, i64 column, int valid, const Vector<Compute<T>, N>& sums) const {
    Vector<T, N> results = load_some<N>(bias() + group * columns() + column, has_bias() ? valid : 0, convert<T>(0));
#pragma unroll
    for (int j = 0; j < N; ++j) results.at[j] = convert<T>(sums.at[j] + widen(results.at[j]));
    store_some(data() + route * columns() + column, valid, results);
  }
};

// `totals` starts at zero. A route's rank is its place among those of its group.
template <int THREADS>
__global__ void __launch_bounds__(THREADS) rank_routes(Pointer<u64> ranks, Pointer<u64> totals, Selections selections) {
  const i64 route = i64(blockIdx.x) * THREADS + threadIdx.x;
  wait_for_predecessors();
  if (route < selections.count()) ranks()[route] = atomicAdd(totals() + selections[route], 1ULL);
}

// One block sums up the groups' tiles: first_tiles[g] counts those before group g, and the last entry all.
template <int THREADS>
__global__ void __launch_bounds__(THREADS) count_tiles(Pointer<i32> first_tiles, Pointer<u64> totals, Size groups, int log_tile) {
  __shared__ i32 sums[THREADS];
  i32 earlier = 0;
  wait_for_predecessors();
  if (threadIdx.x == 0) first_tiles()[0] = 0;
#pragma unroll 1
  for (i64 first = 0; first < groups(); first += THREADS) {
    const i64 group = first + threadIdx.x;
    i32 sum = group < groups() ? (totals()[group] + (1 << log_tile) - 1) >> log_tile : 0;
#pragma unroll 1
    for (int distance = 1; distance <= THREADS; distance *= 2) {
      __syncthreads();
      sums[threadIdx.x] = sum;
      __syncthreads();
      if (threadIdx.x >= distance) sum += sums[threadIdx.x - distance];
    }
    if (group < groups()) first_tiles()[group + 1] = earlier + sum;
    earlier += sums[THREADS - 1];
  }
}

template <int THREADS>
__global__ void __launch_bounds__(THREADS) place_routes(SortedRoutes routing, Pointer<u64> ranks, Selections selections, int log_tile) {
  const i64 route = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (route >= selections.count()) return;
  wait_for_predecessors();
  const i64 group = selections[route];
  const i64 slot = (i64(routing.first_tiles()[group]) << log_tile) + ranks()[route];
  routing.slots()[slot] = route;
  if (slot % (1 << log_tile) == 0) routing.tile_groups()[slot >> log_tile] = group;
}

template <class T> using Operand = Matrices<PlainCodec<T>, 1>;

// A block's operand: one of `matrices`, shifted so that this thread lands on the row that it is to fetch.
template <class T>
struct Chosen {
  const Operand<T>& matrices;
  i32 matrix;
  i64 shift;

  template <int TILE>
  struct Fetcher : Operand<T>::template Fetcher<TILE> {
    DEVICE Fetcher(const Chosen& chosen, i32, i64 first_mn, i64 first_k)
        : Operand<T>::template Fetcher<TILE>(chosen.matrices, chosen.matrix, first_mn + chosen.shift, first_k) {}
  };
};

template <class T, int TILE, int THREAD_TILE>
__global__ void __launch_bounds__(256, sizeof(T) == 8 ? 1 : 2)
    multiply_routed_tiles(const __grid_constant__ Tiling<Compute<T>> tiling, const __grid_constant__ Operand<T> tokens,
                          const __grid_constant__ Operand<T> weights, const __grid_constant__ Results<T> results,
                          SortedRoutes routing, Size routes_per_token) {
  i32 tile = blockIdx.x;
  tiling.column_tiles.split(tile);
  wait_for_predecessors();
  const SortedRoutes::Tile own = routing.tile<TILE>(tile);
  if (own.expert == NONE) return;
  const i64 group = own.expert, *routes = own.routes;
  const int rows = own.rows;
  // Spare rows repeat the last, and are not stored.
  const int mn = ThreadMap<Compute<T>, TILE>::of_vectors(true).mn;
  const i64 token = routes[min(mn, rows - 1)] / routes_per_token();
  const auto store = [&](i32, i64 row, i64 column, int valid, const auto& sums) {
    if (row < rows) results.store(routes[row], group, column, valid, sums);
  };
  multiply_tile<TILE, THREAD_TILE, i64>(tiling, Chosen<T>{tokens, 0, token - mn}, Chosen<T>{weights, i32(group), 0}, store);
}

// With few routes for each group, as in decoding, sorting would not spare any reads of the weights.
// A block streams some columns of one route's weights. Neighbouring threads take neighbouring vectors: of one
// column if the weights are K-major, and otherwise of one row, with threadIdx.y going down K.
template <class T, bool K_MAJOR, int THREADS>
__global__ void __launch_bounds__(THREADS)
    multiply_routes(Results<T> results, Pointer<T> tokens, Pointer<T> weights, Selections selections, Size k_size,
                    Divisor column_blocks, Divisor routes_per_token) {
  constexpr int N = vector_length<T>, COLUMNS = K_MAJOR ? 1 : N;
  i32 route = blockIdx.x;
  const i64 block = column_blocks.split(route), columns = results.columns();
  const i64 column = K_MAJOR ? block * blockDim.y + threadIdx.y : (block * blockDim.x + threadIdx.x) * N;
  i32 token = route;
  routes_per_token.split(token);
  wait_for_predecessors();
  const i64 group = selections[route];
  const T *x = tokens() + token * k_size(), *w = weights() + group * columns * k_size();
  const i64 length = column < columns ? k_size() : 0;
  const int valid = min(columns - column, i64(COLUMNS));

  Vector<Compute<T>, COLUMNS> sums = {};
  if constexpr (K_MAJOR) {
    walk_row(w + column * k_size(), length, threadIdx.x, blockDim.x, [&](i64 k, const auto& of_w) {
      constexpr int COUNT = sizeof(of_w) / sizeof(T);
      const Vector<T, COUNT> of_x = load_some<COUNT>(x + k, COUNT, T());
#pragma unroll
      for (int j = 0; j < COUNT; ++j) sums.at[0] += widen(of_x.at[j]) * widen(of_w.at[j]);
    });
    sums.at[0] = warp_reduce(sums.at[0], blockDim.x, Add());
  } else {
    i64 k = threadIdx.y;
    walk_columns<N>(w + column, length, columns, valid, [&](i64, const Vector<T, N>& of_w) {
      const Compute<T> of_x = widen(x[k]);
      k += blockDim.y;
#pragma unroll
      for (int j = 0; j < N; ++j) sums.at[j] += of_x * widen(of_w.at[j]);
    });
    sums = column_reduce<THREADS>(sums, Add());
  }
  if (column < columns && (K_MAJOR ? threadIdx.x : threadIdx.y) == 0)
    results.store(route, group, column, valid, sums);
}
