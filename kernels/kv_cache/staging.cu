// KV caches that attention cannot read as they are: those that keep only a window, and quantised ones.
#include "base/narrow.cuh"
#include "kv_cache/sequences.cuh"

// A cache holds a sequence's last positions from row 0 on. Once full, it drops `evicted` of them at a time.
struct Window {
  Size capacity;
  Divisor evicted;

  // The position in row 0.
  DEVICE int first_resident(i64 length) const {
    if (length <= capacity()) return 0;
    int drops = length - capacity() - 1;
    evicted.split(drops);
    return (drops + 1) * int(evicted.size());
  }
};

// Makes room for one token in place, and describes the sequences to a plain KV cache: by the new token's row, which is
// -1 for a bad one, and its position. A block moves LANES vectors of each row of one head, so it alone meets those bytes.
template <class T, int THREADS, int LANES>
__global__ void __launch_bounds__(THREADS, 2)
    slide_window(const __grid_constant__ Vector<StridedRows<T, 3>, 2> caches, Sequences sequences, Window window,
                 Pointer<i32> last_rows, Pointer<i64> positions, Size head_size, Divisor slices, Divisor heads) {
  constexpr int N = vector_length<T>, IN_FLIGHT = 8, PASS = THREADS / LANES;
  int batch = blockIdx.x / 2;
  const int column = (slices.split(batch) * LANES + threadIdx.x % LANES) * N, head = heads.split(batch);
  const StridedRows<T, 3>& cache = caches.at[blockIdx.x % 2];
  const int valid = head_size() - column;

  wait_for_predecessors();
  const Span span = sequences(batch);
  const int first = window.first_resident(span.end), shift = first - window.first_resident(span.first), kept = span.first - first;
  if (blockIdx.x % 2 + head + column + threadIdx.x == 0) last_rows()[batch] = span.is_valid() ? kept : -1, positions()[batch] = span.first;
  if (shift == 0) return;
#pragma unroll 1
  for (int done = 0; done < kept; done += IN_FLIGHT * PASS) {
    const int row = done + threadIdx.x / LANES;
    Vector<T, N> moving[IN_FLIGHT];
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n)
      moving[n] = load_or_zero<N>(cache(batch, head, row + n * PASS + shift) + column, row + n * PASS < kept ? valid : 0);
    __syncthreads();
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) store_some(cache(batch, head, row + n * PASS) + column, row + n * PASS < kept ? valid : 0, moving[n]);
  }
}

// K or V: a cache of Codes, and its staged copy, which has a row of T for each position.
// A Code is T itself, i8, f8e4m3fn, or u8 for two values of 4 bits that are offset by 8.
template <class T, class Code>
struct Staged {
  static constexpr int N = vector_length<T>, PACKED = is_same<Code, u8> ? 2 : 1;
  using Codes = Vector<Code, N / PACKED>;

  StridedRows<T, 3> staged;
  StridedRows<Code, 3> cache;
  StridedRows<float, 2> scales;  // [head, element]
  Size keeps_rows;               // whether the cache's rows that hold no position may stay as they are

  DEVICE Vector<float, N> scales_at(int head, int column, int valid) const {
    Vector<float, N> found;
#pragma unroll
    for (int j = 0; j < N; ++j) found.at[j] = !is_same<Code, T> && j < valid ? *scales(head, column + j) : 0;
    return found;
  }

  static DEVICE Vector<T, N> decoded(const Codes& codes, const Vector<float, N>& by) {
    if constexpr (is_same<Code, T>) {
      return codes;
    } else {
      Vector<T, N> values;
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if constexpr (PACKED == 2) values.at[j] = convert<T>(((codes.at[j / 2] >> j % 2 * 4 & 15) - 8) * by.at[j]);
        else values.at[j] = convert<T>(convert<float>(codes.at[j]) * by.at[j]);
      }
      return values;
    }
  }

  static DEVICE Codes encoded(const Vector<T, N>& values, const Vector<float, N>& by) {
    if constexpr (is_same<Code, T>) {
      return values;
    } else {
      Codes codes = {};
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const float x = by.at[j] == 0 ? 0 : widen(values.at[j]) / by.at[j];
        if constexpr (PACKED == 2) codes.at[j / 2] |= (min(max(__float2int_rn(x), -8), 7) + 8) << j % 2 * 4;
        else if constexpr (is_same<Code, i8>) codes.at[j] = min(max(__float2int_rn(x), -128), 127);
        else codes.at[j] = Code::from(x, true);
      }
      return codes;
    }
  }
};

// Before the append, this fills the staged copy from the past, with zeros for other positions.
// If COMMITS, it follows the append, fills the present, and rounds the staged new tokens as the cache holds them.
template <class T, class Code, bool COMMITS, int THREADS>
__global__ void __launch_bounds__(THREADS, 4)
    stage_cache(const __grid_constant__ Vector<Staged<T, Code>, 2> parts, Sequences sequences, Window window, Size staged_rows,
                Size head_size, Size tasks, Divisor row_vectors, Divisor rows, Divisor heads) {
  using Part = Staged<T, Code>;
  constexpr int N = Part::N, PACKED = Part::PACKED;
  i64 task = i64(blockIdx.x / 2) * THREADS + threadIdx.x;
  if (task >= tasks()) return;
  const Part& part = parts.at[blockIdx.x % 2];
  const int column = row_vectors.split(task) * N, position = rows.split(task), head = heads.split(task), batch = task;
  const int valid = head_size() - column;
  T* const staged = part.staged(batch, head, position) + column;
  const auto cached = [&](int row) { return part.cache(batch, head, row) + column / PACKED; };

  wait_for_predecessors();
  const Span span = sequences(batch);
  if constexpr (COMMITS) {
    const int first = window.first_resident(span.end);
    if (!part.keeps_rows() && position >= span.end - first && position < window.capacity())
      store_some(cached(position), valid / PACKED, typename Part::Codes{});
    const bool is_new = position >= span.first, has_moved = first != window.first_resident(span.first) || !part.keeps_rows();
    if (position >= span.end || !(is_new || (has_moved && position >= first))) return;
    const auto scales = part.scales_at(head, column, valid);
    const auto codes = Part::encoded(load_or_zero<N>(staged, valid), scales);
    if (position >= first) store_some(cached(position - first), valid / PACKED, codes);
    if (!is_same<Code, T> && is_new) store_some(staged, valid, Part::decoded(codes, scales));
  } else if (position < staged_rows()) {
    const int first = window.first_resident(span.first);
    Vector<T, N> values = {};
    if (position >= first && position < span.first)
      values = Part::decoded(load_some<N / PACKED>(cached(position - first), valid / PACKED, Code{}), part.scales_at(head, column, valid));
    store_some(staged, valid, values);
  }
}
