// A stable sort of each row that keeps only the first `kept` places. Blocks sort runs in shared memory, and
// further launches merge them. A run is cut to `kept` entries at every stage, so a small TopK does little work.
//
// The runs of a row lie back to back, and all but the last are equally long.
// The launch bounds ask for half a multiprocessor's threads, or ptxas would spill to fit them all.
#include "indexing/keys.cuh"

// Half is u32 where both the keys and the positions fit, and u64 otherwise.
template <class Half>
struct alignas(2 * sizeof(Half)) Entry {
  Half position, key;
};

template <class Half> constexpr Half PADDING = ~Half(0);

// No two entries tie, since their positions differ. Slices wider than an element come in a single row.
template <class T, class Half>
DEVICE bool precedes(const Keys<T>& keys, Entry<Half> a, Entry<Half> b) {
  if (a.key != b.key) return a.key < b.key;
  if (keys.width() > 1 && a.position != PADDING<Half> && b.position != PADDING<Half>)
    if (const int order = keys.compare(a.position, b.position, 1)) return order < 0;
  return a.position < b.position;
}

// Entries for the next launch, or the bare positions from the last.
template <class Half>
struct Sorted {
  Pointer<u8> data;
  Size is_last, row_length, run_length, kept;

  DEVICE void store(i64 row, i64 run, i64 rank, Entry<Half> entry) const {
    const i64 at = row * row_length() + run * run_length() + rank;
    if (is_last()) reinterpret_cast<i64*>(data())[at] = entry.position;
    else reinterpret_cast<Entry<Half>*>(data())[at] = entry;
  }
};

// A bitonic network over runs of 2^span_bits elements. Short rows share a block.
template <class T, class Half, int THREADS>
__global__ void __launch_bounds__(THREADS, 2)
    sort_runs(Sorted<Half> out, Keys<T> keys, Size rows, Size length, Divisor runs, int span_bits, int kept_bits) {
  constexpr u32 TILE = 2 * THREADS;
  __shared__ Entry<Half> tile[TILE];
  const u32 thread = threadIdx.x, rank_mask = (1u << span_bits) - 1;

  wait_for_predecessors();
#ifdef EP_PARAMETER_BLOCK
  // The grid is for the largest count of a range.
  if ((i64(blockIdx.x) * TILE >> span_bits) >= rows() * runs.size()) return;
#endif
  i64 row[2], run[2];
  bool is_present[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const u32 slot = h * THREADS + thread;
    row[h] = (i64(blockIdx.x) * TILE + slot) >> span_bits;
    run[h] = runs.size() > 1 ? runs.split(row[h]) : 0;
    const i64 position = (run[h] << span_bits) + (slot & rank_mask);
    is_present[h] = row[h] < rows() && position < length();
    Entry<Half> entry = {PADDING<Half>, PADDING<Half>};
    if (is_present[h]) entry = {Half(position), keys.at(row[h] * length() + position, 0)};
    tile[slot] = entry;
  }
  __syncthreads();

  const auto order = [&](u32 low, u32 high) {
    if (low < TILE) {
      // Close pairs leave every other bank idle, unless half the lanes start with the upper entry.
      constexpr u32 ACROSS_BANKS = 128 / sizeof(Entry<Half>);
      const bool is_turned = (low ^ high) < ACROSS_BANKS && thread & ACROSS_BANKS / 2;
      const u32 first = is_turned ? high : low, second = is_turned ? low : high;
      const Entry<Half> a = tile[first], b = tile[second];
      if (precedes(keys, b, a) != is_turned) tile[first] = b, tile[second] = a;
    }
    __syncthreads();
  };
  // Each stage merges neighbouring runs of 2^bits slots, of which only the first `width` still matter.
#pragma unroll 1
  for (int bits = 0; bits < span_bits; ++bits) {
    const int width_bits = min(bits, kept_bits);
    const u32 width = 1u << width_bits;
    u32 base = thread >> width_bits << (bits + 1), pair = thread & (width - 1);
    order(base + pair, base + (1u << bits) + width - 1 - pair);
    // The smaller half is now in the first run. Once that is all that is kept, the second is left alone.
    if (bits >= kept_bits && width > 1) base = thread >> (width_bits - 1) << (bits + 1), pair &= width / 2 - 1;
#pragma unroll 1
    for (u32 distance = width / 2; distance > 0; distance /= 2) {
      const u32 low = base + 2 * pair - (pair & (distance - 1));
      order(low, low + distance);
    }
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const u32 slot = h * THREADS + thread, rank = slot & rank_mask;
    if (is_present[h] && rank < out.kept()) out.store(row[h], run[h], rank, tile[slot]);
  }
}

// Merges groups of 2^way_bits runs. Each entry finds its rank by a binary search of the group's other runs;
// neighbouring threads search along nearly the same path, so they share their loads.
template <class T, class Half, int THREADS>
__global__ void __launch_bounds__(THREADS, 4)
    merge_runs(Sorted<Half> out, Keys<T> keys, Pointer<Entry<Half>> in, Size count, Divisor row_length,
               Divisor run_length, int way_bits) {
  const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (at >= count()) return;
  wait_for_predecessors();
  const Entry<Half> entry = in()[at];
  i64 row = at;
  i64 run = row_length.split(row);
  i64 rank = run_length.split(run);
  const i64 group = run >> way_bits;

#pragma unroll 1
  for (i64 other = group << way_bits; other >> way_bits == group && rank < out.kept(); ++other) {
    const i64 start = other * run_length.size();
    if (start >= row_length.size()) break;
    if (other == run) continue;
    const Entry<Half>* entries = in() + row * row_length.size() + start;
    Half low = 0, high = min(run_length.size(), row_length.size() - start);
    while (low < high) {
      const Half middle = low + (high - low) / 2;
      if (precedes(keys, entries[middle], entry)) low = middle + 1;
      else high = middle;
    }
    rank += low;
  }
  if (rank < out.kept()) out.store(row, group, rank, entry);
}
