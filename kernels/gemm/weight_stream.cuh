// A decoder's token reads each weight once, in a chain of GEMVs. From sm_90 on, this keeps the memory busy from one to
// the next, and the weights from pushing all else out of L2. registry/gemm/weight_stream.py fills the struct.
#pragma once
#include "base/vectors.cuh"

#if __CUDA_ARCH__ >= 900
DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
#endif

// Weights that nobody reads again. The memory delivers their neighbours to L2 at the same time.
DEVICE uint4 load_streamed(const uint4* address) {
#if __CUDA_ARCH__ >= 900
  uint4 w;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w) : "l"(address), "l"(evict_first()) : "memory");
  return w;
#else
  return load_word(address);
#endif
}

// Pieces of the next GEMV's weights, to be prefetched into L2. They are spread evenly over its matrix, so that it
// keeps the memory busy while it takes them from there. Every warp calls each of the three functions once.
struct NextWeights {
  static constexpr u32 PIECE_BYTES = 2048, PACED_WARPS = 8, PAUSE_NANOSECONDS = 500;

  Pointer<const u8> first;
  i64 pitch;
  i64 ends[3];  // of each function's pieces
  // Attention takes longer to set itself up than a small GEMV runs, so `matvec` lets it start before its own wait.
  i64 admits_early;

  // While the launch before leaves the memory idle. An H100 drops most of a burst beyond some 4 MB, hence the pauses.
  DEVICE void before_wait(u32 warp, u32 warps, u32 first_pause) const {
    if (warp < PACED_WARPS) prefetch(warp, min(warps, PACED_WARPS), 0, ends[0], first_pause, PAUSE_NANOSECONDS);
  }

  DEVICE void after_prologue(u32 warp, u32 warps) const { prefetch(warp, warps, ends[0], ends[1], 0, 0); }

  // Once the warp has all its own weights.
  DEVICE void after_main_loop(u32 warp, u32 warps) const { prefetch(warp, warps, ends[1], ends[2], 0, 0); }

 private:
  DEVICE void prefetch(u32 warp, u32 warps, u32 begin, u32 end, u32 pause, u32 later_pauses) const {
#if __CUDA_ARCH__ >= 900
#pragma unroll 1
    for (u32 piece = begin + warp * gridDim.x + blockIdx.x; piece < end; piece += warps * gridDim.x, pause = later_pauses) {
      if (pause) __nanosleep(pause);
      if (threadIdx.x % 32 == 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first() + piece * pitch), "n"(PIECE_BYTES) : "memory");
    }
#endif
  }
};
