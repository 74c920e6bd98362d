// out[i] = op(in[i]...). A block covers THREADS * VECTORS vectors; neighbouring threads take neighbouring ones.
//
// The output may be an input's buffer, so no pointer is __restrict__. Each thread issues all its loads
// before its first store, which keeps them in flight together all the same.
#include "elementwise/activations.cuh"
#include "elementwise/casts.cuh"
#include "elementwise/logic.cuh"
#include "base/views.cuh"

// The longest vector whose row crossings are unrolled. See View.
constexpr int MOST_UNROLLED = 4;

template <class T, int N, int VECTORS> using Tile = Vector<Bits<T, N>, VECTORS>;

template <class Out, int N, class Op, class... In>
DEVICE Vector<Out, N> apply(const Op& op, const Bits<In, N>&... in) {
  Vector<Out, N> out;
#pragma unroll
  for (int j = 0; j < N; ++j) out.at[j] = convert<Out>(op(widen(in.unpacked().at[j])...));
  return out;
}

// A dense and aligned operand, or one element for all positions.
template <class T>
struct Flat {
  Pointer<T> data;
  Size is_scalar;

  template <int N, int THREADS, int VECTORS>
  DEVICE Tile<T, N, VECTORS> load(i64 first) const {
    Tile<T, N, VECTORS> tile;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      tile.at[v] = is_scalar() ? Bits<T, N>::of(splat<N>(*data())) : Bits<T, N>::load(data() + first + v * THREADS * N);
    return tile;
  }

  DEVICE Compute<T> operator[](i64 position) const { return widen(data()[is_scalar() ? 0 : position]); }
};

template <int THREADS, int VECTORS, class Op, class Out, class... In>
DEVICE void map_flat_block(const Op& op, Size count, Pointer<Out> out, Flat<In>... in) {
  constexpr int N = vector_length<Out, In...>;
  constexpr int PER_BLOCK = THREADS * VECTORS * N;
  const i64 start = i64(blockIdx.x) * PER_BLOCK;

  if (start + PER_BLOCK <= count()) {
    const i64 first = start + threadIdx.x * N;
    [&](const auto&... tiles) {
#pragma unroll
      for (int v = 0; v < VECTORS; ++v)
        store_aligned(out() + first + v * THREADS * N, apply<Out>(op, tiles.at[v]...));
    }(in.template load<N, THREADS, VECTORS>(first)...);
    return;
  }

  if (start >= count()) return;  // the grid is sized for the longest KV cache

  // The last block: whole vectors while there are any, then one element a thread.
  const i64 whole = count() - count() % N;
#pragma unroll 1
  for (i64 position = start + threadIdx.x * N; position < whole; position += THREADS * N)
    store_aligned(out() + position, apply<Out>(op, in.template load<N, THREADS, 1>(position).at[0]...));
  const i64 position = whole + threadIdx.x;
  if (position < count()) out()[position] = convert<Out>(op(in[position]...));
}

template <class Op, int THREADS, int VECTORS, class Out, class... In>
__global__ void __launch_bounds__(THREADS) map_flat(Op op, Size count, Pointer<Out> out, Flat<In>... in) {
  wait_for_predecessors();
  map_flat_block<THREADS, VECTORS>(op, count, out, in...);
}

// From bytes to bytes, memory leaves time for only about ten integer instructions an element. So each thread applies
// `op` to one of the 256 values, and the elements are looked up.
template <class Op, int VECTORS, class Out, class In, class... Scalars>
__global__ void __launch_bounds__(256) map_by_table(Op op, Size count, Pointer<u8> out, Pointer<u8> in, Pointer<Scalars>... scalars) {
  __shared__ u8 table[256];
  const In value = Bits<In, 1>{u8(threadIdx.x)}.unpacked().at[0];
  wait_for_predecessors();
  table[threadIdx.x] = Bits<Out, 1>::of({convert<Out>(op(widen(value), widen(*scalars())...))}).words.at[0];
  __syncthreads();
  map_flat_block<256, VECTORS>([&](u8 x) { return table[x]; }, count, out, Flat<u8>{in});
}

template <int N, int THREADS, int VECTORS, class T, int MaxRank, class Index>
DEVICE Tile<T, N, VECTORS> load_tile(const View<T, MaxRank>& view, Index first, Index end) {
  Tile<T, N, VECTORS> tile;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const Index position = first + v * THREADS * N;
    if (position < end) tile.at[v] = view.template load_bits<N, (N > MOST_UNROLLED)>(position, end);
  }
  return tile;
}

// Operands and output of any layout, each collapsed on its own: a dense one costs no division.
template <int THREADS, int VECTORS, class Op, class Index, int MaxRank, class Out, class... In>
DEVICE void map_block(const Op& op, Index block, Index end, const View<Out, MaxRank>& out, const View<In, MaxRank>&... in) {
  constexpr int N = vector_length<Out, In...>;
  const Index first = (block * THREADS * VECTORS + Index(threadIdx.x)) * N;

  wait_for_predecessors();
  [&](const auto&... tiles) {
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const Index position = first + v * THREADS * N;
      if (position < end) out.template store<(N > MOST_UNROLLED)>(position, end, apply<Out>(op, tiles.at[v]...));
    }
  }(load_tile<N, THREADS, VECTORS>(in, first, end)...);
}

// Unless told that one resident block will do, ptxas spills a few bytes to fit another.
template <class Op, int THREADS, int VECTORS, class Index, int MaxRank, class Out, class... In>
__global__ void __launch_bounds__(THREADS, 1)
    map_strided(Op op, Size count, const __grid_constant__ View<Out, MaxRank> out,
                const __grid_constant__ View<In, MaxRank>... in) {
  map_block<THREADS, VECTORS>(op, Index(blockIdx.x), Index(count()), out, in...);
}

template <int MaxRank, class T, class... Rest>
struct Views {
  View<T, MaxRank> first;
  Views<MaxRank, Rest...> rest;

  template <class Use, class... Earlier>
  DEVICE void spread(Use use, const Earlier&... earlier) const { rest.spread(use, earlier..., first); }
};

template <int MaxRank, class T>
struct Views<MaxRank, T> {
  View<T, MaxRank> first;

  template <class Use, class... Earlier>
  DEVICE void spread(Use use, const Earlier&... earlier) const { use(earlier..., first); }
};

// Maps of one kind, with neighbouring ranges of blocks. They share one copy of the code.
template <int COUNT, int MaxRank, class Op, class... T>
struct Maps {
  struct {
    Size first_block, end_block, count;
    Views<MaxRank, T...> views;  // the output's first
    Op op;
  } maps[COUNT];

  // Whether the block was one of theirs.
  template <int THREADS, int VECTORS>
  DEVICE bool run(i32 block) const {
    if (block >= maps[COUNT - 1].end_block()) return false;
    int number = 0;
#pragma unroll
    for (int m = 1; m < COUNT; ++m) number += block >= maps[m].first_block();
    const auto& map = maps[number];
    map.views.spread([&](const auto&... views) {
      map_block<THREADS, VECTORS>(map.op, block - i32(map.first_block()), i32(map.count()), views...);
    });
    return true;
  }
};

// Horizontal fusion: several independent maps in one launch.
template <int THREADS, int VECTORS, class... Kinds>
__global__ void __launch_bounds__(THREADS, 1) map_many(const __grid_constant__ Kinds... kinds) {
  (kinds.template run<THREADS, VECTORS>(blockIdx.x) || ...);
}
