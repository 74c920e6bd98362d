// A product with few results cuts its depth into parts, a block for each, so that it still fills the GPU.
// The blocks of a group leave their sums in scratch. The last to arrive adds them in a fixed order, so nobody
// waits and the result does not depend on timing. registry/product_parts.py fills the struct.
#pragma once
#include "views.cuh"

struct Parts {
  Divisor count;
  Size depth;  // of each but the last
  Address scratch;
  Pointer<u32> arrivals;  // for each group; zero before and after a launch

  DEVICE i64 depth_of(i32 part, i64 whole) const { return min(whole - part * depth(), depth()); }

  // Where a part leaves its `vectors` vectors of sums.
  template <class Sum>
  DEVICE Sum* slot(i32 group, i32 part, i32 vectors) const {
    return global_pointer<Sum>(scratch()) + (group * i32(count.size()) + part) * vectors * 4;
  }

  // For the whole block, once it has filled its slot. If true, it may read all slots of its group.
  DEVICE bool is_last_to_arrive(i32 group) const { return is_last_to_arrive(group, count.size()); }

  // If only the first `parts` have work.
  DEVICE bool is_last_to_arrive(i32 group, i32 parts) const {
    bool is_last = false;
    __syncthreads();
    if (threadIdx.x == 0 && threadIdx.y == 0) {
      const u32 last = parts - 1;
      __threadfence();
      is_last = atomicInc(arrivals() + group, last) == last;
      __threadfence();
    }
    return __syncthreads_or(is_last);
  }

  // For a block in which each thread holds COUNT vectors. Returns whether they now hold the totals.
  template <int THREADS, int COUNT, class Sum>
  DEVICE bool add_up(i32 group, i32 part, Vector<Sum, 4> (&sums)[COUNT]) const {
    constexpr int IN_FLIGHT = COUNT < 8 ? 8 / COUNT : 1;
    const i32 parts = count.size();
    if (parts == 1) return true;
    const auto place = [&](i32 part, int n) { return slot<Sum>(group, part, COUNT * THREADS) + (n * THREADS + threadIdx.x) * 4; };
#pragma unroll
    for (int n = 0; n < COUNT; ++n) store_aligned(place(part, n), sums[n]), sums[n] = {};
    if (!is_last_to_arrive(group)) return false;
#pragma unroll 1
    for (i32 first = 0; first < parts; first += IN_FLIGHT) {
      Vector<Sum, 4> loaded[IN_FLIGHT * COUNT] = {};
#pragma unroll
      for (int n = 0; n < IN_FLIGHT * COUNT; ++n)
        if (n < COUNT || first + n / COUNT < parts) loaded[n] = load_aligned<4>(place(first + n / COUNT, n % COUNT));
#pragma unroll
      for (int n = 0; n < IN_FLIGHT * COUNT; ++n)
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[n % COUNT].at[j] += loaded[n].at[j];
    }
    return true;
  }
};
