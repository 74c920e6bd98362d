// MaxPool, AveragePool and LpPool of a dense [planes, spatial axes...] tensor, or of a channels-last one.
#include "conv/pools.cuh"

// Calls visit(offset) with the first tap of each of the box's rows, in row-major order. With two INNER axes, of each
// of its slices instead.
template <int AXIS, int INNER = 1, int RANK, class Index, class Visit>
DEVICE void walk_rows(const Windows<RANK>& windows, const Box<RANK, Index>& box, Index outer, Visit visit) {
  const Index first = outer * Index(windows.axes[AXIS].input.size()) + box.first[AXIS];
  if constexpr (AXIS == RANK - INNER) {
    visit(first);
  } else {
#pragma unroll 1
    for (Index tap = 0; tap < box.count[AXIS]; ++tap)
      walk_rows<AXIS + 1, INNER>(windows, box, first + tap * Index(windows.axes[AXIS].dilation.size()), visit);
  }
}

// N totals of one window, for which load(offset) gives a tap's elements. Three taps of a row are in flight at a time.
template <int N, class Pool, int RANK, class Index, class Load>
DEVICE auto pool_window(const Pool& pool, const Windows<RANK>& windows, const Box<RANK, Index>& box, Index outer, Load load) {
  constexpr int TAPS = 3;
  const Index taps = box.count[RANK - 1], dilation = windows.axes[RANK - 1].dilation.size();
  auto totals = splat<N>(pool.start());
  walk_rows<0>(windows, box, outer, [&](Index row) {
#pragma unroll 1
    for (Index tap = 0; tap < taps; tap += TAPS) {
      decltype(load(row)) loaded[TAPS];
#pragma unroll
      for (int t = 0; t < TAPS; ++t)
        if (tap + t < taps) loaded[t] = load(row + (tap + t) * dilation);
#pragma unroll
      for (int t = 0; t < TAPS; ++t)
#pragma unroll
        for (int j = 0; j < N; ++j)
          if (tap + t < taps) totals.at[j] = pool.take(totals.at[j], loaded[t].at[j], row + (tap + t) * dilation);
    }
  });
  return totals;
}

// The same for pixels of aligned vectors, `pitch` apart from `in` on. Three rows of three taps are in flight at a time.
template <int N, class Pool, class T, int RANK, class Index>
DEVICE auto pool_vectors(const Pool& pool, const Windows<RANK>& windows, const Box<RANK, Index>& box, Index image, const T* in, Index pitch) {
  constexpr int SIDE = 3;
  const Index width = windows.axes[RANK - 1].input.size();
  const Index down = Index(windows.axes[RANK - 2].dilation.size()) * width, across = windows.axes[RANK - 1].dilation.size();
  auto totals = splat<N>(pool.start());
  walk_rows<0, 2>(windows, box, image, [&](Index top) {
    Index left = top * width + box.first[RANK - 1];
#pragma unroll 1
    for (Index rows = box.count[RANK - 2]; rows > 0; rows -= SIDE, left += SIDE * down) {
      Index corner = left;
#pragma unroll 1
      for (Index taps = box.count[RANK - 1]; taps > 0; taps -= SIDE, corner += SIDE * across) {
        const auto exists = [&](int t) { return t / SIDE < rows && t % SIDE < taps; };
        const auto offset = [&](int t) { return corner + t / SIDE * down + t % SIDE * across; };
        Bits<T, N> loaded[SIDE * SIDE];
#pragma unroll
        for (int t = 0; t < SIDE * SIDE; ++t)
          if (exists(t)) loaded[t] = Bits<T, N>::load(in + offset(t) * pitch);
#pragma unroll
        for (int t = 0; t < SIDE * SIDE; ++t)
#pragma unroll
          for (int j = 0; j < N; ++j)
            if (exists(t)) totals.at[j] = pool.take(totals.at[j], loaded[t].unpacked().at[j], offset(t));
      }
    }
  });
  return totals;
}

struct Planes {
  Size count, input_size, output_size;
};

// Neighbouring threads take neighbouring windows. Each takes its window in PLANES planes, which share the index arithmetic.
template <template <class, class> class Pool, class T, int RANK, int THREADS, int PLANES, class Index>
__global__ void __launch_bounds__(THREADS)
    pool_by_thread(Pool<T, Index> pool, Pointer<T> in, Windows<RANK> windows, Planes planes, Size tasks) {
  const Index task = Index(blockIdx.x) * THREADS + threadIdx.x;
  wait_for_predecessors();
  if (task >= Index(tasks())) return;
  Index group = task;
  const Box<RANK, Index> box(windows, group);
  const Index first_plane = group * PLANES, window = task - group * Index(planes.output_size());

  // Planes past the end repeat the last, which keeps their loads unconditional.
  const auto start = [&](int j) { return min(first_plane + j, Index(planes.count()) - 1) * Index(planes.input_size()); };
  const auto totals = pool_window<PLANES>(pool, windows, box, Index(0), [&](Index offset) {
    Vector<T, PLANES> loaded;
#pragma unroll
    for (int j = 0; j < PLANES; ++j) loaded.at[j] = in()[start(j) + offset];
    return loaded;
  });
#pragma unroll
  for (int j = 0; j < PLANES; ++j)
    if (first_plane + j < Index(planes.count()))
      store(pool, (first_plane + j) * Index(planes.output_size()) + window, start(j), totals.at[j], box, windows);
}

// A thread takes one window in a vector of channels, and neighbouring threads take neighbouring vectors.
// The pixels of all images lie `pitch` apart, and those of the output `out_pitch`.
template <template <class, class> class Pool, class T, int RANK, int THREADS, class Index>
__global__ void __launch_bounds__(THREADS, 2)
    pool_channels_last(Pool<T, Index> pool, Pointer<T> in, Windows<RANK> windows, Size pitch, Size out_pitch, Size channels,
                       Divisor vectors, Size tasks) {
  constexpr int N = vector_length<T>;
  // The last pixels come first, since the launch before has left them in L2.
  Index pixel = Index(gridDim.x - 1 - blockIdx.x) * THREADS + threadIdx.x;
  if (pixel >= Index(tasks())) return;
  const Index channel = vectors.split(pixel) * N, valid = Index(channels()) - channel;
  Index image = pixel;
  const Box<RANK, Index> box(windows, image);
  wait_for_predecessors();

  const auto load = [&](Index offset) { return load_some<N>(in() + offset * Index(pitch()) + channel, valid, T{}); };
  const bool are_vectors = valid >= N && is_aligned<N>(in()) && pitch() % N == 0;
  const auto totals = are_vectors ? pool_vectors<N>(pool, windows, box, image, in() + channel, Index(pitch()))
                                  : pool_window<N>(pool, windows, box, image, load);
  Vector<T, N> results;
#pragma unroll
  for (int j = 0; j < N; ++j) results.at[j] = pool.result(totals.at[j], box);
  store_some(pool.out() + pixel * Index(out_pitch()) + channel, valid, results);
}

// For large windows: 2^log_lanes neighbouring threads read neighbouring taps. If the windows are too few to
// fill the GPU, each is cut into pieces, whose totals go to `partials` for pool_partials.
template <template <class, class> class Pool, class T, int RANK, int THREADS, class Index>
__global__ void __launch_bounds__(THREADS)
    pool_by_group(Pool<T, Index> pool, Pointer<T> in, Windows<RANK> windows, Planes planes, Size tasks, Size taps,
                  int log_lanes, Divisor pieces, Pointer<typename Pool<T, Index>::Total> partials) {
  using Total = typename Pool<T, Index>::Total;
  constexpr int IN_FLIGHT = 4;
  const int lanes = 1 << log_lanes, lane = threadIdx.x & (lanes - 1);
  const Index task = Index(blockIdx.x) * (THREADS >> log_lanes) + (threadIdx.x >> log_lanes);
  const bool has_task = task < Index(tasks());
  Index target = has_task ? task : 0;
  const Index piece = pieces.split(target), step = Index(pieces.size()) * lanes;
  Index plane = target;
  const Box<RANK, Index> box(windows, plane);
  const Index plane_start = plane * Index(planes.input_size());
  wait_for_predecessors();

  Total total = pool.start();
#pragma unroll 1
  for (i64 first = piece * lanes + lane; has_task && first < taps(); first += IN_FLIGHT * step) {
    T loaded[IN_FLIGHT];
    Index offsets[IN_FLIGHT];
    bool is_inside[IN_FLIGHT];
#pragma unroll
    for (int v = 0; v < IN_FLIGHT; ++v) {
      is_inside[v] = first + v * step < taps();
      Index rest = first + v * step, stride = 1;
      offsets[v] = 0;
#pragma unroll
      for (int a = RANK - 1; a >= 0; --a) {
        const Index tap = a ? windows.axes[a].reach.split(rest) : rest;
        is_inside[v] &= tap < box.count[a];
        offsets[v] += (box.first[a] + tap * Index(windows.axes[a].dilation.size())) * stride;
        stride *= Index(windows.axes[a].input.size());
      }
      if (is_inside[v]) loaded[v] = in()[plane_start + offsets[v]];
    }
#pragma unroll
    for (int v = 0; v < IN_FLIGHT; ++v)
      if (is_inside[v]) total = pool.take(total, loaded[v], offsets[v]);
  }
  total = block_reduce(total, lanes, [](Total a, Total b) { return Pool<T, Index>::combine(a, b); });
  if (!has_task || lane != 0) return;
  if (pieces.size() > 1) partials()[task] = total;
  else store(pool, target, plane_start, total, box, windows);
}

// A block of one warp for each window.
template <template <class, class> class Pool, class T, int RANK, class Index>
__global__ void __launch_bounds__(32) pool_partials(Pool<T, Index> pool, Pointer<typename Pool<T, Index>::Total> partials,
                                                    Windows<RANK> windows, Planes planes, int pieces) {
  using Total = typename Pool<T, Index>::Total;
  wait_for_predecessors();
  Total total = pool.start();
  for (int piece = threadIdx.x; piece < pieces; piece += 32) total = pool.combine(total, partials()[blockIdx.x * pieces + piece]);
  total = warp_reduce(total, 32, [](Total a, Total b) { return Pool<T, Index>::combine(a, b); });
  if (threadIdx.x != 0) return;
  Index plane = blockIdx.x;
  const Box<RANK, Index> box(windows, plane);
  store(pool, Index(blockIdx.x), plane * Index(planes.input_size()), total, box, windows);
}
