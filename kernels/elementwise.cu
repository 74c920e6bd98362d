// out[i] = op(in[i]...). A block covers THREADS * VECTORS vectors; neighbouring threads take neighbouring ones.
//
// The output may be an input's buffer, so no pointer is __restrict__. Each thread issues all its loads
// before its first store, which keeps them in flight together all the same.
#include "activations.cuh"
#include "casts.cuh"
#include "logic.cuh"
#include "strided.cuh"

template <class T, int N, int VECTORS>
struct Tile {
  Vector<T, N> vectors[VECTORS];
};

template <class Out, int N, class Op, class... In>
DEVICE Vector<Out, N> apply(const Op& op, const Vector<In, N>&... in) {
  Vector<Out, N> out;
#pragma unroll
  for (int j = 0; j < N; ++j) out.at[j] = convert<Out>(op(widen(in.at[j])...));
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
      tile.vectors[v] = is_scalar() ? splat<N>(*data()) : load_aligned<N>(data() + first + v * THREADS * N);
    return tile;
  }

  DEVICE Compute<T> operator[](i64 position) const { return widen(data()[is_scalar() ? 0 : position]); }
};

template <class Op, int THREADS, int VECTORS, class Out, class... In>
__global__ void __launch_bounds__(THREADS) map_flat(Op op, Size count, Pointer<Out> out, Flat<In>... in) {
  constexpr int N = vector_length<Out, In...>;
  constexpr int PER_BLOCK = THREADS * VECTORS * N;
  const i64 start = i64(blockIdx.x) * PER_BLOCK;

  if (start + PER_BLOCK <= count()) {
    const i64 first = start + threadIdx.x * N;
    [&](const auto&... tiles) {
#pragma unroll
      for (int v = 0; v < VECTORS; ++v)
        store_aligned(out() + first + v * THREADS * N, apply<Out>(op, tiles.vectors[v]...));
    }(in.template load<N, THREADS, VECTORS>(first)...);
    return;
  }

  // The last block: whole vectors while there are any, then one element a thread.
  const i64 whole = count() - count() % N;
#pragma unroll 1
  for (i64 position = start + threadIdx.x * N; position < whole; position += THREADS * N)
    store_aligned(out() + position, apply<Out>(op, in.template load<N, THREADS, 1>(position).vectors[0]...));
  const i64 position = whole + threadIdx.x;
  if (position < count()) out()[position] = convert<Out>(op(in[position]...));
}

template <int N, int THREADS, int VECTORS, class T, int MaxRank, class Index>
DEVICE Tile<T, N, VECTORS> load_tile(const View<T, MaxRank>& view, Index first, Index end) {
  Tile<T, N, VECTORS> tile;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const Index position = first + v * THREADS * N;
    if (position < end) tile.vectors[v] = load_strided<N>(view, position, end);
  }
  return tile;
}

// Operands and output of any layout, each collapsed on its own: a dense one costs no division.
// Unless told that one resident block will do, ptxas spills a few bytes to fit another.
template <class Op, int THREADS, int VECTORS, class Index, int MaxRank, class Out, class... In>
__global__ void __launch_bounds__(THREADS, 1)
    map_strided(Op op, Size count, const __grid_constant__ View<Out, MaxRank> out,
                const __grid_constant__ View<In, MaxRank>... in) {
  constexpr int N = vector_length<Out, In...>;
  const Index end = count();
  const Index first = (Index(blockIdx.x) * THREADS * VECTORS + threadIdx.x) * N;

  [&](const auto&... tiles) {
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const Index position = first + v * THREADS * N;
      if (position < end) store_strided(out, position, end, apply<Out>(op, tiles.vectors[v]...));
    }
  }(load_tile<N, THREADS, VECTORS>(in, first, end)...);
}
