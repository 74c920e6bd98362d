"""Clusters: a multicast pipeline and reductions give NumPy's results, and each planted fault is caught."""

import numpy as np
import pytest

from ep_cuda.device.emulator import EmulatorDevice, FaultKind, KernelFault
from tests.emulator.harness import mapped, output, run, source_of, updated

PRELUDE = r"""#include <cuda_fp16.h>
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"
extern __shared__ __align__(1024) u8 memory[];
#define PTX(text, ...) asm volatile(text ";" ::__VA_ARGS__ : "memory")
#define SPECIAL(name) [] { u32 value; asm("mov.u32 %0, %%" name ";" : "=r"(value)); return value; }()
DEVICE u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
DEVICE void cluster_sync() { PTX("barrier.cluster.arrive.release; barrier.cluster.wait.acquire"); }
DEVICE void relaxed_sync() { PTX("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned"); }
"""
RANDOM = np.random.default_rng(0)


def kernel(text, size):
    return f"#define SIZE {size}\n{PRELUDE}{text}"


def choice(text, name):
    """The number of a name in the kernel's enum."""
    names = text.partition("enum {")[2].partition("}")[0].split(",")
    return np.int32([name.strip() for name in names].index(name))


@pytest.fixture(params=["unchecked", "checked", pytest.param("hopper", marks=pytest.mark.gpu)])
def device(request):
    found = request.getfixturevalue(request.param)
    if found.architecture != 90:
        pytest.skip("wgmma exists only on sm_90")
    return found


# Each block multiplies its own 64 rows of A by B, of which it loads a slice for the whole cluster.
# As in CUTLASS, one thread of the warpgroup frees a stage for each block, and the producer waits for all.
PIPELINE = """
enum { NONE, EACH_WARP, FINAL_BARRIER, NO_FIRST_BARRIER, NO_INIT_FENCE, LATE_INIT, OWN_RELEASE, EARLY_RELEASE,
       NO_TAIL, NO_RELEASE, WIDE_MASK, NARROW_MASK };

__global__ void __cluster_dims__(SIZE, 1, 1)
kernel(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, float* out, int variant) {
  constexpr u32 STAGE = (64 + 32) * 128, K_TILES = 5, SLICE = 32 / SIZE;
  const u32 start = shared_address(memory), rank = SPECIAL("cluster_ctarank");
  const u32 releases = variant == OWN_RELEASE ? 1 : variant == EACH_WARP ? 4 * SIZE : SIZE;
  Ring<2> ring{{start + 2 * STAGE}};
  if (variant == LATE_INIT && rank) relaxed_sync();
  if (threadIdx.x < 4) ring.barriers[threadIdx.x].create(threadIdx.x < 2 ? 1 : releases);
  if (variant != NO_INIT_FENCE) PTX("fence.mbarrier_init.release.cluster");
  __syncthreads();
  if (variant != NO_FIRST_BARRIER && !(variant == LATE_INIT && rank)) relaxed_sync();
  const auto release = [&](Mbarrier empty) {
    const u32 lane = threadIdx.x % 32, block = variant == EACH_WARP ? lane : threadIdx.x / 32;
    if (variant == OWN_RELEASE ? threadIdx.x == 32 * rank : block < SIZE && (variant == EACH_WARP || !lane))
      PTX("mbarrier.arrive.shared::cluster.b64 _, [%0]", "r"(in_block(empty.address, block)));
  };
  if (threadIdx.x < 128) {
    Vector<float, 4> sums[4] = {};
    Mbarrier previous = {};
#pragma unroll 1
    for (int k_tile = 0; k_tile < K_TILES; ++k_tile, ring.advance()) {
      ring.wait_until_full();
      const auto left = SharedMatrix<true>::at(start + ring.stage * STAGE);
      wgmma_fence();
      for (int step = 0; step < 4; ++step)
        wgmma<__half, __half, 32>(sums, left.after_steps(step), left.after_mn(64).after_steps(step), true);
      wgmma_commit();
      wgmma_wait<1>();
      if (variant == EARLY_RELEASE && rank) release(ring.empty());
      else if (k_tile && !(variant == NO_RELEASE && rank)) release(previous);
      previous = ring.empty();
    }
    wgmma_wait<0>();
    release(previous);
    pin(sums);
    for (int n = 0; n < 16; ++n) {
      const int row = blockIdx.x * 64 + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + n % 4 / 2 * 8;
      out[row * 32 + n / 4 * 8 + threadIdx.x % 4 * 2 + n % 2] = sums[n / 4].at[n % 4];
    }
  } else if (is_elected()) {
    const u16 mask = variant == NARROW_MASK ? 1 << rank : (1 << SIZE + (variant == WIDE_MASK)) - 1;
    u64 policy;
    asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
#pragma unroll 1
    for (int k_tile = 0; k_tile < K_TILES; ++k_tile, ring.advance()) {
      const u32 stage = start + ring.stage * STAGE;
      PTX("cp.async.bulk.prefetch.tensor.3d.L2.global.tile [%0, {%1, 0, 0}]", "l"(&b), "r"(64 * k_tile + 64));
      ring.wait_until_empty();
      ring.full().arrive_and_expect(STAGE);
      a.load(stage, ring.full(), 64 * k_tile, 64 * blockIdx.x, 0);
      PTX("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          ".L2::cache_hint [%0], [%1, {%2, %3, 0}], [%4], %5, %6", "r"(stage + (64 + rank * SLICE) * 128),
          "l"(&b), "r"(64 * k_tile), "r"(rank * SLICE), "r"(ring.full().address), "h"(mask), "l"(policy));
    }
    if (variant != NO_TAIL && variant != FINAL_BARRIER)
      for (int n = 0; n < 2; ++n, ring.advance()) ring.wait_until_empty();
  }
  if (variant == FINAL_BARRIER) relaxed_sync();
}"""
A, B = (RANDOM.integers(-3, 4, (1, lines, 320)).astype(np.float16) for lines in (8 * 64, 32))


def multiply(device, variant="NONE", size=2):
    out = output((8 * 64, 32))
    arguments = mapped(A, (64, 64, 1)), mapped(B, (64, 32 // size, 1)), out, choice(PIPELINE, variant)
    run(device, kernel(PIPELINE, size), 8, 160, *arguments, shared=2 * 96 * 128 + 32)
    return out.array


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("variant", ["NONE", "EACH_WARP", "FINAL_BARRIER"])
def test_a_multicast_pipeline_multiplies(device, variant, size):
    product = A[0].astype(np.float32) @ B[0].T.astype(np.float32)
    np.testing.assert_array_equal(multiply(device, variant, size), product)


@pytest.mark.parametrize(
    ("fault", "kind", "complaint"),
    [
        ("NO_FIRST_BARRIER", FaultKind.ABSENT_BLOCK, "rank 1, which may not have started"),
        ("NO_INIT_FENCE", FaultKind.SHARED_RACE, "uses the mbarrier at .* of the block of rank 1"),
        ("LATE_INIT", FaultKind.BARRIER_MISUSE, "rank 1 holds no initialised mbarrier"),
        ("OWN_RELEASE", FaultKind.ASYNC_COPY, "starts a copy over .* of the block of rank 1 before the wait"),
        ("EARLY_RELEASE", FaultKind.SHARED_RACE, "starts a copy over .* which warpgroup 0.* read"),
        ("NO_TAIL", FaultKind.ABSENT_BLOCK, "exited"),
        ("WIDE_MASK", FaultKind.ABSENT_BLOCK, "outside the cluster of 2"),
        ("NO_RELEASE", FaultKind.TRAP, "arch/mbarrier.cuh"),
        ("NARROW_MASK", FaultKind.TRAP, "arch/mbarrier.cuh"),
    ],
)
def test_a_fault_in_the_pipeline_is_caught(checked, fault, kind, complaint):
    with pytest.raises(KernelFault, match=complaint) as caught:
        multiply(checked, fault)
    assert caught.value.kind == kind


def test_a_multicast_reads_global_memory_once():
    device = EmulatorDevice(profile=True)
    multiply(device)
    assert device.profiles[0].bytes_read == A.nbytes + 4 * B.nbytes


# The first block of each cluster adds up a vector from each thread of each block.
REDUCTION = """
enum { LOAD, STORE, STORE_ASYNC, GENERIC, SCRATCH, RELAXED, RELAXED_SCRATCH, NEXT_CLUSTER, NO_LAST_BARRIER,
       UNAWAITED_STORE, NO_MBARRIER_WAIT, OVERRUN, ONE_SLOT, ARRIVES_TWICE, NO_ARRIVAL, STUCK, ENDLESS };

__global__ void __cluster_dims__(SIZE, 1, 1) kernel(const float4* x, float4* scratch, float4* out, int how) {
  __shared__ float4 slots[SIZE][64];
  __shared__ u64 word;
  const u32 rank = SPECIAL("cluster_ctaid.x"), size = SPECIAL("cluster_nctarank"), n = threadIdx.x;
  const u32 cluster = blockIdx.y * SPECIAL("nclusterid.x") + SPECIAL("clusterid.x");
  if (n >= 64) return;
  const Mbarrier full{shared_address(&word)};
  const bool is_async = how == STORE_ASYNC || how == NO_MBARRIER_WAIT;
  const bool is_global = how == SCRATCH || how == RELAXED_SCRATCH || how == NEXT_CLUSTER;
  const bool pushes = how == STORE || how == ONE_SLOT || how == OVERRUN || how == UNAWAITED_STORE;
  float4 v = x[(cluster * size + rank) * 64 + n];
  if (n == 0) full.create(1);
  cluster_sync();

  const u32 slot = how == ONE_SLOT ? 0 : rank + (how == OVERRUN);
  const u32 target = in_block(shared_address(&slots[0][n]) + slot * 1024, 0);
  if (is_async)
    PTX("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5]",
        "r"(target), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(in_block(full.address, 0)));
  else if (pushes)
    PTX("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4}",
        "r"(target), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
  else if (is_global) scratch[(cluster * size + rank) * 64 + n] = v;
  else slots[rank][n] = v;

  if (how == UNAWAITED_STORE) return;
  if (how == ARRIVES_TWICE) PTX("barrier.cluster.arrive");
  if (how == NO_ARRIVAL) PTX("barrier.cluster.wait");
  if (how == STUCK && rank) PTX("bar.sync 1, 128");
  if (is_async && !rank && !n) full.arrive_and_expect(sizeof slots);
  if ((how == STORE_ASYNC && !rank) || (how == ENDLESS && rank))
    PTX("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], 0;"
        "@!p bra AGAIN; } membar.cta", "r"(full.address));
  if (how == RELAXED || how == RELAXED_SCRATCH) relaxed_sync();
  else if (how != STORE_ASYNC) cluster_sync();

  if (rank == 0) {
    float4 sum = {};
    for (u32 block = 0; block < size; ++block) {
      if (is_async || pushes) v = slots[block][n];
      else if (is_global) v = scratch[((cluster ^ (how == NEXT_CLUSTER)) * size + block) * 64 + n];
      else if (how == GENERIC) v = *(float4*)__cluster_map_shared_rank(&slots[block][n], block);
      else
        asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z),
                     "=f"(v.w) : "r"(in_block(shared_address(&slots[block][n]), block)) : "memory");
      sum.x += v.x, sum.y += v.y, sum.z += v.z, sum.w += v.w;
    }
    out[cluster * 64 + n] = sum;
  }
  if (how != NO_LAST_BARRIER) cluster_sync();
}"""


def add_up(device, how, size=3, grid=None):
    x = RANDOM.integers(-99, 100, (4, size, 256)).astype(np.float32)
    out = output((4, 256))
    arguments = source_of(x), updated(np.zeros_like(x)), out, choice(REDUCTION, how)
    run(device, kernel(REDUCTION, size), grid or (2 * size, 2), 96, *arguments)
    return out.array, x.sum(1)


@pytest.mark.parametrize("size", [1, 3, 8])
@pytest.mark.parametrize("how", ["LOAD", "STORE", "STORE_ASYNC", "GENERIC", "SCRATCH"])
def test_a_cluster_adds_up(device, how, size):
    np.testing.assert_array_equal(*add_up(device, how, size))


@pytest.mark.parametrize(
    ("fault", "kind", "complaint"),
    [
        ("RELAXED", FaultKind.SHARED_RACE, "which warp 0 of the block of rank 1 wrote"),
        ("RELAXED_SCRATCH", FaultKind.GLOBAL_RACE, "which another block wrote"),
        ("NEXT_CLUSTER", FaultKind.GLOBAL_RACE, "another block"),
        ("NO_LAST_BARRIER", FaultKind.ABSENT_BLOCK, "may have exited"),
        ("UNAWAITED_STORE", FaultKind.ABSENT_BLOCK, "rank 0, which has exited"),
        ("NO_MBARRIER_WAIT", FaultKind.ASYNC_COPY, "before the wait"),
        ("OVERRUN", FaultKind.SHARED_OUT_OF_BOUNDS, "at byte 3072 of a shared variable"),
        ("ONE_SLOT", FaultKind.SHARED_RACE, "writes shared byte .* of the block of rank 0, which warp 0"),
        ("ARRIVES_TWICE", FaultKind.BARRIER_MISUSE, "twice"),
        ("NO_ARRIVAL", FaultKind.BARRIER_MISUSE, "without having arrived"),
        ("STUCK", FaultKind.DEADLOCK, "cluster barrier"),
        ("ENDLESS", FaultKind.DEADLOCK, "will never complete"),
    ],
)
def test_a_fault_in_the_reduction_is_caught(checked, fault, kind, complaint):
    with pytest.raises(KernelFault, match=complaint) as caught:
        add_up(checked, fault)
    assert caught.value.kind == kind


def test_a_launch_of_partial_or_oversized_clusters_is_refused(unchecked):
    with pytest.raises(KernelFault, match="no multiple of the cluster of 3") as caught:
        add_up(unchecked, "LOAD", grid=4)
    assert caught.value.kind == FaultKind.INVALID_LAUNCH
    with pytest.raises(KernelFault, match="1 to 8 blocks"):
        run(unchecked, "__global__ void __cluster_dims__(9, 1, 1) kernel() {}", 9, 32)


WINDOWS = """
__global__ void __cluster_dims__(SIZE, 1, 1) kernel(const __grid_constant__ TensorMap map, float* out) {
  const Mbarrier full{shared_address(memory) + 512};
  if (threadIdx.x == 0) full.create(1);
  cluster_sync();
  if (blockIdx.x == 0 && threadIdx.x == 0)
    PTX("cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {0, 0, 0}], [%2], {%3}, %4",
        "r"(shared_address(memory)), "l"(&map), "r"(full.address), "h"(u16(1)), "h"(u16(6)));
  cluster_sync();
  if (blockIdx.x == 0) return;
  if (threadIdx.x == 0) full.arrive_and_expect(512);
  full.wait(0);
  out[32 * (blockIdx.x - 1) + threadIdx.x] = reinterpret_cast<float*>(memory)[4 * threadIdx.x];
}"""


def test_windows_reach_other_blocks_before_those_expect_them(device):
    images, out = RANDOM.standard_normal((4, 9, 4), np.float32), output((2, 32))
    source = mapped(images, (4, 32), swizzle=0, lower_corner=(0,), upper_corner=(-1,), steps=(1,))
    run(device, kernel(WINDOWS, 3), 3, 32, source, out, shared=520)
    np.testing.assert_array_equal(out.array, [images[:, 1:, 0].ravel()] * 2)
