// A warp's own ring of stages in shared memory. All its lanes make each call.
//   fill(slot, source, bytes)  starts to copy whole chunks. Zeros fill the stage, which every format decodes to finite weights.
//   pass()                     stands in for that where no stage is left to copy
//   wait()                     for the oldest stage, which is in `slot` until the ring has to `advance`
#pragma once
#include "arch/mbarrier.cuh"
#include "base/pinned.cuh"
#include "gemm/weight_stream.cuh"
#include "quantization/weight_tiles.cuh"

template <int STAGES, int STAGE_BYTES>
struct CpAsyncRing {
  u8* const stages;
  u32 slot = 0;

  DEVICE CpAsyncRing(u8* stages, u64*) : stages(pinned<SHARED>(stages)) {}

  DEVICE void fill(u32 slot, const u8* source, i32 bytes) const {
    const i32 own = threadIdx.x % 32 * 16;
    copy_tiles<STAGE_BYTES, 32>(stages + (slot * STAGE_BYTES + own), source + own, bytes - own);
    cp_async_commit();
  }

  DEVICE void pass() const { cp_async_commit(); }

  DEVICE const u8* wait() const {
    cp_async_wait<STAGES - 1>();
    __syncwarp();
    return stages + slot * STAGE_BYTES;
  }

  DEVICE void advance() { slot = slot == STAGES - 1 ? 0 : slot + 1; }
};

#if __CUDA_ARCH__ >= 900
// One instruction copies a stage. It can also take a cache policy, with which ptxas before 13.4 miscompiles cp.async.
// Its mbarriers take longer to set up than a small matrix can spare.
template <int STAGES, int STAGE_BYTES>
struct BulkRing {
  u8* const stages;
  const Mbarrier full;
  u32 slot = 0, parity = 0;

  DEVICE BulkRing(u8* stages, u64* barriers) : stages(pinned<SHARED>(stages)), full{shared_address(pinned<SHARED>(barriers))} {
    if (threadIdx.x % 32 < STAGES) full[threadIdx.x % 32].create(1);
    fence_async_proxy();
    __syncwarp();
  }

  DEVICE void fill(u32 slot, const u8* source, i32 bytes) const {
    u8* const target = stages + slot * STAGE_BYTES;
    if (is_elected()) {
      full[slot].arrive_and_expect(bytes);
      asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                   ::"r"(shared_address(target)), "l"(source), "r"(bytes), "r"(full[slot].address), "l"(evict_first()) : "memory");
    }
    if (bytes == STAGE_BYTES) return;
#pragma unroll 1
    for (i32 at = bytes + threadIdx.x % 32 * 16; at < STAGE_BYTES; at += 32 * 16) *reinterpret_cast<uint4*>(target + at) = {};
    fence_async_proxy();
    __syncwarp();
  }

  DEVICE void pass() const {}

  DEVICE const u8* wait() const {
    full[slot].wait(parity);
    return stages + slot * STAGE_BYTES;
  }

  DEVICE void advance() {
    if (++slot == STAGES) slot = 0, parity ^= 1;
  }
};
#else
template <int STAGES, int STAGE_BYTES> struct BulkRing;
#endif
