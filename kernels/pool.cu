// MaxPool, AveragePool and LpPool of a dense [planes, spatial axes...] tensor.
//
// A pool gives start(), take(total, element, offset in the plane), combine(total, total) and store(...).
#include "functors.cuh"
#include "groups.cuh"
#include "window_axis.cuh"

// The taps of one window that lie inside the input.
template <int RANK, class Index>
struct Box {
  Index first[RANK], count[RANK];
  Index padded_count[RANK];  // with the taps in the padding, but not those that ceil mode puts beyond it

  // Takes the window's coordinates from `position`, and leaves its plane there.
  DEVICE Box(const Windows<RANK>& windows, Index& position) {
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const WindowAxis& axis = windows.axes[a];
      const Index start = axis.start(axis.output.split(position)), room = Index(axis.input.size()) - start;
      const Index skipped = axis.taps_within(-start);
      first[a] = start + skipped * Index(axis.dilation.size());
      count[a] = axis.taps_within(room) - skipped;
      padded_count[a] = axis.taps_within(room + Index(axis.after()));
    }
  }
};

template <class T, class Index>
struct MaxPool {
  using Total = Choose<is_float<T>, Compute<T>, i32>;
  Pointer<T> out;

  static DEVICE Total start() { return lowest<Compute<T>>(); }
  static DEVICE Total combine(Total a, Total b) { return Max()(a, b); }
  DEVICE Total take(Total total, T x, Index) const { return combine(total, convert<Total>(x)); }

  template <int RANK>
  DEVICE void store(Index target, Index, Total total, const Box<RANK, Index>&, const Windows<RANK>&) const {
    out()[target] = convert<T>(total);
  }
};

template <class Value, class Index>
struct Located {
  Value value;
  Index offset;  // -1 for none
};

template <class Value, class Index>
DEVICE Located<Value, Index> swap_lanes(Located<Value, Index> x, int distance) {
  return {swap_lanes(x.value, distance), swap_lanes(x.offset, distance)};
}

template <class T, class Index>
struct MaxPoolWithIndices {
  using Value = typename MaxPool<T, Index>::Total;
  using Total = Located<Value, Index>;
  Pointer<T> out;
  Pointer<i64> indices;
  Size is_column_major;

  static DEVICE Total start() { return {MaxPool<T, Index>::start(), -1}; }

  // The first NaN wins, or else the first of the largest, in whatever order they meet.
  static DEVICE Total combine(Total a, Total b) {
    const bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
    const bool is_tie = a.value == b.value || (a_is_nan && b_is_nan);
    const bool a_wins = is_tie ? Wrapping<Index>(a.offset) < Wrapping<Index>(b.offset) : a_is_nan || a.value > b.value;
    return {a_wins ? a.value : b.value, a_wins ? a.offset : b.offset};
  }

  DEVICE Total take(Total total, T x, Index offset) const { return combine(total, {convert<Value>(x), offset}); }

  template <int RANK>
  DEVICE void store(Index target, Index plane_start, Total total, const Box<RANK, Index>&, const Windows<RANK>& windows) const {
    Index offset = total.offset;
    if (is_column_major() && offset > 0) {
      Index rest = offset;
      offset = 0;
#pragma unroll
      for (int a = RANK - 1; a >= 0; --a) offset = offset * Index(windows.axes[a].input.size()) + windows.axes[a].input.split(rest);
    }
    out()[target] = convert<T>(total.value);
    indices()[target] = offset < 0 ? -1 : plane_start + offset;
  }
};

template <class T>
struct SummingPool {
  using Total = Compute<T>;

  static DEVICE Total start() { return 0; }
  static DEVICE Total combine(Total a, Total b) { return a + b; }
};

template <class T, class Index>
struct AveragePool : SummingPool<T> {
  Pointer<T> out;
  Size counts_padding;

  DEVICE Compute<T> take(Compute<T> total, T x, Index) const { return total + widen(x); }

  template <int RANK>
  DEVICE void store(Index target, Index, Compute<T> total, const Box<RANK, Index>& box, const Windows<RANK>&) const {
    Compute<T> count = 1;
#pragma unroll
    for (int a = 0; a < RANK; ++a) count *= counts_padding() ? box.padded_count[a] : box.count[a];
    out()[target] = convert<T>(total / count);
  }
};

template <class T, class Index>
struct LpPool : SummingPool<T> {
  Pointer<T> out;
  Size p;

  DEVICE Compute<T> take(Compute<T> total, T x, Index) const {
    Compute<T> base = fabs(widen(x)), power = 1;
    if (p() == 2) return total + base * base;
#pragma unroll 1
    for (u64 exponent = p(); exponent; exponent >>= 1, base *= base)
      if (exponent & 1) power *= base;
    return total + power;
  }

  template <int RANK>
  DEVICE void store(Index target, Index, Compute<T> total, const Box<RANK, Index>&, const Windows<RANK>&) const {
    out()[target] = convert<T>(p() == 1 ? total : p() == 2 ? sqrt(total) : pow(total, 1 / Compute<T>(p())));
  }
};

// Calls visit(offset) with the first tap of each of the box's rows, in row-major order.
template <int AXIS, int RANK, class Index, class Visit>
DEVICE void walk_rows(const Windows<RANK>& windows, const Box<RANK, Index>& box, Index outer, Visit visit) {
  const Index first = outer * Index(windows.axes[AXIS].input.size()) + box.first[AXIS];
  if constexpr (AXIS == RANK - 1) {
    visit(first);
  } else {
#pragma unroll 1
    for (Index tap = 0; tap < box.count[AXIS]; ++tap)
      walk_rows<AXIS + 1>(windows, box, first + tap * Index(windows.axes[AXIS].dilation.size()), visit);
  }
}

struct Planes {
  Size count, input_size, output_size;
};

// Neighbouring threads take neighbouring windows. Each takes its window in PLANES planes, which share the
// index arithmetic, and loads three taps of a row in all of them before it needs any.
template <template <class, class> class Pool, class T, int RANK, int THREADS, int PLANES, class Index>
__global__ void __launch_bounds__(THREADS)
    pool_by_thread(Pool<T, Index> pool, Pointer<T> in, Windows<RANK> windows, Planes planes, Size tasks) {
  constexpr int TAPS = 3;
  const Index task = Index(blockIdx.x) * THREADS + threadIdx.x;
  if (task >= Index(tasks())) return;
  Index group = task;
  const Box<RANK, Index> box(windows, group);
  const Index first_plane = group * PLANES, window = task - group * Index(planes.output_size());
  const Index taps = box.count[RANK - 1], dilation = windows.axes[RANK - 1].dilation.size();

  typename Pool<T, Index>::Total totals[PLANES];
  Index starts[PLANES];
#pragma unroll
  for (int j = 0; j < PLANES; ++j) {
    totals[j] = pool.start();
    // Planes past the end repeat the last, which keeps their loads unconditional.
    starts[j] = min(first_plane + j, Index(planes.count()) - 1) * Index(planes.input_size());
  }
  walk_rows<0>(windows, box, Index(0), [&](Index row) {
#pragma unroll 1
    for (Index tap = 0; tap < taps; tap += TAPS) {
      T loaded[TAPS][PLANES];
#pragma unroll
      for (int t = 0; t < TAPS; ++t)
#pragma unroll
        for (int j = 0; j < PLANES; ++j)
          if (tap + t < taps) loaded[t][j] = in()[starts[j] + row + (tap + t) * dilation];
#pragma unroll
      for (int t = 0; t < TAPS; ++t)
#pragma unroll
        for (int j = 0; j < PLANES; ++j)
          if (tap + t < taps) totals[j] = pool.take(totals[j], loaded[t][j], row + (tap + t) * dilation);
    }
  });
#pragma unroll
  for (int j = 0; j < PLANES; ++j)
    if (first_plane + j < Index(planes.count()))
      pool.store((first_plane + j) * Index(planes.output_size()) + window, starts[j], totals[j], box, windows);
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
  total = combine_neighbours(total, lanes, [](Total a, Total b) { return Pool<T, Index>::combine(a, b); });
  if (!has_task || lane != 0) return;
  if (pieces.size() > 1) partials()[task] = total;
  else pool.store(target, plane_start, total, box, windows);
}

// A block of one warp for each window.
template <template <class, class> class Pool, class T, int RANK, class Index>
__global__ void __launch_bounds__(32) pool_partials(Pool<T, Index> pool, Pointer<typename Pool<T, Index>::Total> partials,
                                                    Windows<RANK> windows, Planes planes, int pieces) {
  using Total = typename Pool<T, Index>::Total;
  Total total = pool.start();
  for (int piece = threadIdx.x; piece < pieces; piece += 32) total = pool.combine(total, partials()[blockIdx.x * pieces + piece]);
  total = combine_lanes(total, 32, [](Total a, Total b) { return Pool<T, Index>::combine(a, b); });
  if (threadIdx.x != 0) return;
  Index plane = blockIdx.x;
  const Box<RANK, Index> box(windows, plane);
  pool.store(Index(blockIdx.x), plane * Index(planes.input_size()), total, box, windows);
}
