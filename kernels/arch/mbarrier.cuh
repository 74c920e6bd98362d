// How the warps of a warp-specialised block hand shared memory to each other.
#pragma once
#include "arch/mma.cuh"

// Eight bytes of shared memory. A phase completes once `count` threads have arrived and all announced bytes are there.
struct Mbarrier {
  u32 address;

  DEVICE Mbarrier operator[](u32 index) const { return {address + 8 * index}; }

  DEVICE void create(u32 count) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count) : "memory");
  }

  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  // Once for the warp, on behalf of all its lanes.
  DEVICE void arrive_as_warp() const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }

  // The same, here and in the other block of a cluster of two.
  DEVICE void arrive_as_warp_in_both() const {
    __syncwarp();
    if (threadIdx.x % 32 < 2)
      asm volatile("{ .reg .u32 mapped; mapa.shared::cluster.u32 mapped, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [mapped]; }"
                   ::"r"(address), "r"(threadIdx.x % 32) : "memory");
  }

  DEVICE void arrive_and_expect(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Waits for the phase of this parity. A new mbarrier counts as having completed one of parity 1.
  //
  // A fault must not hang the GPU, so this traps after about 4 s. It counts the changes of a 17 ms tick, so that time
  // in which the process is preempted, or stopped by a debugger, counts as one.
  DEVICE void wait(u32 parity) const {
    asm volatile(R"({
      .reg .pred done, late;
      .reg .u32 ticks, tick, last;
      mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;
      @done bra END;
      mov.u32 ticks, 0;
      mov.u32 last, 0;
    AGAIN:
      mov.u32 tick, %%globaltimer_lo;
      shr.u32 tick, tick, 24;
      setp.ne.u32 late, tick, last;
      @late add.u32 ticks, ticks, 1;
      mov.u32 last, tick;
      setp.gt.u32 late, ticks, 256;
      @late trap;
      mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;
      @!done bra AGAIN;
    END:
    })" ::"r"(address), "r"(parity) : "memory");
  }

  // With traps in their loop, ptxas keeps attention's consumers to the registers that they started with, and they spill.
  // Another warp of the block must bound this wait, by waiting for what follows it.
  DEVICE void wait_while_watched(u32 parity) const {
    asm volatile(R"({
      .reg .pred done;
    AGAIN:
      mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;
      @!done bra AGAIN;
    })" ::"r"(address), "r"(parity) : "memory");
  }
};

// Between plain accesses to shared memory, an mbarrier's creation included, and those of TMA or wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// For all threads of a cluster, once each block has created its mbarriers and fenced that.
DEVICE void fence_mbarrier_creation() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;\n\tbarrier.cluster.wait.aligned;" ::: "memory"); }

// One agent's place in a ring of stages. Each stage has an mbarrier that says it is full, and one that says it is empty.
template <int STAGES>
struct Ring {
  static constexpr u32 BARRIERS = 2 * STAGES;

  Mbarrier barriers;
  u32 stage = 0, parity = 0;

  DEVICE Mbarrier full() const { return barriers[stage]; }
  DEVICE Mbarrier empty() const { return barriers[STAGES + stage]; }

  DEVICE void wait_until_full() const { full().wait(parity); }
  DEVICE void wait_until_empty() const { empty().wait(parity ^ 1); }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  DEVICE void skip(u32 count) {
    parity ^= (stage + count) / STAGES % 2;
    stage = (stage + count) % STAGES;
  }
};

// The compiler can tell that this is the same in all lanes, and so keeps what follows from it in uniform registers.
DEVICE u32 warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// True in one lane. All 32 make the call.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

// The barrier of one warpgroup.
struct Warpgroup {
  u32 number;

  DEVICE void sync() const { asm volatile("bar.sync %0, 128;" ::"r"(number + 1) : "memory"); }

  DEVICE bool any(bool holds) const {
    u32 found;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; bar.red.or.pred p, %1, 128, p; selp.u32 %0, 1, 0, p; }"
                 : "=r"(found) : "r"(number + 1), "r"(u32(holds)) : "memory");
    return found;
  }
};
