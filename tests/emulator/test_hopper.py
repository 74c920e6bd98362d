"""mbarriers, TMA and wgmma: a pipeline gives NumPy's GEMM, and each fault planted in it is caught."""

import numpy as np
import pytest

from ep_cuda.device.emulator import FaultKind, KernelFault
from ep_cuda.device.emulator.tensor_maps import encode_tensor_map
from ep_cuda.device.tensor_map import TmaLayout
from tests.emulator.harness import mapped, output, run

K_TILES, STAGE_BYTES = 5, (64 + 32) * 128
# A warpgroup multiplies what a fifth warp loads into a ring of two stages. `fault` plants a mistake.
PIPELINE = """#include <cuda_fp16.h>
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"
extern __shared__ __align__(1024) u8 memory[];
enum { NONE, NO_FULL_WAIT, NO_EMPTY_WAIT, EARLY_RELEASE, STALE_PARITY, FEW_BYTES, MANY_BYTES, NO_RELEASE,
       NO_SYNC, NO_CREATION, EXTRA_COPY, SHIFTED_BOX, FAR_DESCRIPTOR, IDLE_WARP, PLAIN_READ, NO_FENCE };

__global__ void kernel(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                       float* out, int fault) {
  constexpr u32 STAGE = (64 + 32) * 128, K_TILES = 5;
  const u32 start = shared_address(memory);
  Ring<2> ring{{start + 2 * STAGE}};
  if (threadIdx.x < 4 && fault != NO_CREATION)
    ring.barriers[threadIdx.x].create(threadIdx.x < 2 ? 1 : fault == IDLE_WARP ? 3 : 4);
  if (fault != NO_SYNC) __syncthreads();
  if (threadIdx.x >= 128) {
    if (!is_elected()) return;
    for (int k_tile = 0; k_tile < K_TILES + (fault == EXTRA_COPY); ++k_tile, ring.advance()) {
      if (fault != NO_EMPTY_WAIT) ring.wait_until_empty();
      else if (k_tile >= 2) ring.full().wait(ring.parity ^ 1);
      ring.full().arrive_and_expect(STAGE + 16 * (fault == MANY_BYTES) - 16 * (fault == FEW_BYTES));
      a.load(start + ring.stage * STAGE + 128 * (fault == SHIFTED_BOX), ring.full(), 64 * k_tile, 0, 0);
      b.load(start + ring.stage * STAGE + 64 * 128, ring.full(), 64 * k_tile, 0, 0);
    }
    return;
  }
  if (fault == IDLE_WARP && threadIdx.x >= 96) return;
  Vector<float, 4> sums[4];
  for (int k_tile = 0; k_tile < K_TILES; ++k_tile, ring.advance()) {
    if (fault == STALE_PARITY) ring.full().wait(0);
    else if (fault != NO_FULL_WAIT || threadIdx.x < 96) ring.wait_until_full();
    const auto left = SharedMatrix<true>::at(start + ring.stage * STAGE);
    if (fault != NO_FENCE) wgmma_fence();
    for (int step = 0; step < 4; ++step) {
      const auto right = left.after_mn(fault == FAR_DESCRIPTOR ? 192 : 64).after_steps(step);
      wgmma<__half, __half, 32>(sums, left.after_steps(step), right, k_tile || step);
    }
    wgmma_commit();
    if (fault == EARLY_RELEASE) ring.empty().arrive_as_warp();
    wgmma_wait<0>();
    if (fault != EARLY_RELEASE && fault != NO_RELEASE) ring.empty().arrive_as_warp();
    if (fault == PLAIN_READ && k_tile == 0) out[threadIdx.x] = memory[threadIdx.x];
  }
  pin(sums);
  for (int n = 0; n < 16; ++n) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + n % 4 / 2 * 8;
    out[row * 32 + n / 4 * 8 + threadIdx.x % 4 * 2 + n % 2] = sums[n / 4].at[n % 4];
  }
}"""
FAULTS = [name.strip() for name in PIPELINE.partition("enum {")[2].partition("}")[0].split(",")]
RANDOM = np.random.default_rng(0)
# The last rows and the end of K lie outside the tensors.
A, B = (RANDOM.integers(-3, 4, (1, lines, 64 * K_TILES - 24)).astype(np.float16) for lines in (61, 32))


def multiply(device, fault="NONE", text=PIPELINE):
    out = output((64, 32))
    operands = mapped(A, (64, 64, 1)), mapped(B, (64, 32, 1))
    run(device, text, 1, 160, *operands, out, np.int32(FAULTS.index(fault)), shared=2 * STAGE_BYTES + 32)
    return out.array


@pytest.fixture(params=["unchecked", "checked", pytest.param("hopper", marks=pytest.mark.gpu)])
def device(request):
    found = request.getfixturevalue(request.param)
    if found.architecture != 90:
        pytest.skip("wgmma exists only on sm_90")
    return found


def test_a_pipeline_multiplies(device):
    product = A[0].astype(np.float32) @ B[0].T.astype(np.float32)
    np.testing.assert_array_equal(multiply(device), np.pad(product, [(0, 3), (0, 0)]))


@pytest.mark.parametrize(
    ("fault", "kind", "complaint"),
    [
        ("NO_FULL_WAIT", FaultKind.UNINITIALISED_SHARED_READ, "nothing has written"),
        ("NO_EMPTY_WAIT", FaultKind.ASYNC_COPY, "before the wait for the copy"),
        ("EARLY_RELEASE", FaultKind.SHARED_RACE, "a wgmma reads until its wait"),
        ("PLAIN_READ", FaultKind.SHARED_RACE, "starts a copy over shared byte 0, which warp 0 read"),
        ("FEW_BYTES", FaultKind.BARRIER_MISUSE, "16 bytes more than"),
        ("NO_CREATION", FaultKind.BARRIER_MISUSE, "no initialised mbarrier"),
        ("NO_SYNC", FaultKind.SHARED_RACE, "uses the mbarrier"),
        ("EXTRA_COPY", FaultKind.ASYNC_COPY, "ends without a wait"),
        ("SHIFTED_BOX", FaultKind.MISALIGNED, "multiple of 1024"),
        ("FAR_DESCRIPTOR", FaultKind.SHARED_OUT_OF_BOUNDS, "a descriptor reaches"),
        ("IDLE_WARP", FaultKind.MISSING_LANES, "four warps"),
        ("NO_FENCE", FaultKind.WGMMA_REGISTER, "no wgmma.fence"),
    ],
)
def test_a_planted_fault_is_caught(checked, fault, kind, complaint):
    with pytest.raises(KernelFault, match=complaint) as caught:
        multiply(checked, fault)
    assert caught.value.kind == kind


@pytest.mark.parametrize("fault", ["MANY_BYTES", "NO_RELEASE", "STALE_PARITY"])
def test_a_wait_that_cannot_end_traps(either, fault):
    with pytest.raises(KernelFault) as caught:
        multiply(either, fault)
    assert (caught.value.kind, caught.value.header.file) == (FaultKind.TRAP, "arch/mbarrier.cuh")


def test_sums_read_before_their_wait_are_caught(checked):
    early = PIPELINE.replace("wgmma_commit();", "wgmma_commit(); out[threadIdx.x] = sums[1].at[2];")
    with pytest.raises(KernelFault, match="before the wait for it") as caught:
        multiply(checked, text=early)
    line = early[: early.index("wgmma_commit")].count("\n") + 1
    assert (caught.value.kind, caught.value.line) == (FaultKind.WGMMA_REGISTER, line)


LOADER = """#include "arch/tma.cuh"
extern __shared__ __align__(1024) u8 memory[];
__global__ void kernel(const __grid_constant__ TensorMap map, float* out,
                       int x, int y, int across, int down, int waiters) {
  const Mbarrier full{shared_address(memory) + 1024};
  if (threadIdx.x == 0) {
    full.create(1);
    fence_async_proxy();
    full.arrive_and_expect(64 * 16);
    map.load_windows<false, 2>(shared_address(memory), full, 0, {x, y}, 0, {u16(across), u16(down)});
  }
  __syncthreads();
  if (threadIdx.x < waiters) full.wait(0);
  out[threadIdx.x] = reinterpret_cast<float*>(memory)[4 * threadIdx.x + 1];
}"""
IMAGES = RANDOM.standard_normal((3, 7, 9, 4), np.float32)


def load_windows(device, first=0, tap=(0, 0), waiters=64, **options):
    """Windows of 2 x 3 taps, 2 apart down and 1 across, with one row and two columns of padding."""
    corners = {"lower_corner": (-2, -1), "upper_corner": (0, 0), "steps": (1, 2)}
    source, out = mapped(IMAGES, (4, 64), swizzle=0, **corners, **options), output(64)
    numbers = first % 11 - 2, first // 11 * 2 - 1, *tap[::-1], waiters
    run(device, LOADER, 1, 64, source, out, *map(np.int32, numbers), shared=1032)
    return out.array


@pytest.mark.parametrize(("first", "tap"), [(0, (0, 0)), (17, (1, 2)), (43, (1, 0))])
def test_im2col_walks_the_windows_of_several_images(device, first, tap):
    padded = np.pad(IMAGES[..., 1], [(0, 0), (1, 1), (2, 2)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (1, 2))[:, ::2]
    np.testing.assert_array_equal(load_windows(device, first, tap), windows[..., *tap].ravel()[first:][:64])


def test_a_map_of_tf32_rounds_to_nearest(device):
    exact, rounded = load_windows(device), load_windows(device, rounds_to_tf32=True)
    mantissas, exponents = np.frexp(exact)
    np.testing.assert_array_equal(rounded, np.ldexp(np.rint(mantissas * 2048) / 2048, exponents))


@pytest.mark.parametrize(("waiters", "complaint"), [(0, "wait for the copy"), (32, "wait on the mbarrier")])
def test_a_read_before_the_mbarrier_wait_is_caught(checked, waiters, complaint):
    """With 32, the data is there by then, because another warp has waited."""
    with pytest.raises(KernelFault, match=complaint) as caught:
        load_windows(checked, waiters=waiters)
    assert (caught.value.kind, caught.value.thread) == (FaultKind.ASYNC_COPY, (waiters, 0, 0))


BARRIERS = """#include "arch/mbarrier.cuh"
__global__ void kernel(int* out, int across, int idle, int spins) {
  __shared__ int values[256];
  __shared__ u64 word;
  const Warpgroup group{threadIdx.x / 128};
  if (threadIdx.x == 0) Mbarrier{shared_address(&word)}.create(1);
  __syncthreads();
  if (threadIdx.x < idle) return;
  if (spins)
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra AGAIN; }"
                 ::"r"(shared_address(&word)));
  values[threadIdx.x] = threadIdx.x;
  const bool any = group.any(threadIdx.x == 200);
  out[threadIdx.x] = values[threadIdx.x ^ (across & threadIdx.x)] + 1000 * any;
}"""


def exchange(device, across=127, idle=0, spins=0):
    out = output(256, np.int32)
    run(device, BARRIERS, 1, 256, out, *map(np.int32, (across, idle, spins)))
    return out.array


def test_each_warpgroup_has_a_barrier_of_its_own(device):
    np.testing.assert_array_equal(exchange(device), np.repeat([0, 1128], 128))


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        ({"across": 128}, FaultKind.SHARED_RACE),
        ({"idle": 32}, FaultKind.DEADLOCK),
        ({"spins": 1}, FaultKind.DEADLOCK),
    ],
)
def test_a_misused_barrier_is_caught(checked, mistake, kind):
    with pytest.raises(KernelFault) as caught:
        exchange(checked, **mistake)
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    ("change", "address"),
    [
        ({}, 8),
        ({"strides": (136, 4096)}, 0),
        ({"box": (64, 257, 1)}, 0),
        ({"box": (128, 8, 1)}, 0),
        ({"sizes": (64, 0, 1)}, 0),
        ({"box": (64, 8), "lower_corner": (0,), "upper_corner": (0,), "steps": (9,)}, 0),
        ({"box": (64, 8), "lower_corner": (4,), "upper_corner": (-4,), "steps": (1,)}, 0),
    ],
)
def test_a_map_that_the_driver_refuses_is_refused(change, address):
    layout = TmaLayout(2, (64, 8, 1), (128, 4096), (64, 8, 1))
    assert len(encode_tensor_map(layout, 0)) == 128
    with pytest.raises(KernelFault, match="a tensor map needs"):
        encode_tensor_map(layout._replace(**change), address)
