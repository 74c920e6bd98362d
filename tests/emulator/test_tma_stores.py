"""stmatrix, TMA stores, and bulk prefetches and loads."""

import dataclasses

import numpy as np
import pytest

from ep_cuda.device.emulator import FaultKind, KernelFault
from ep_cuda.device.interface import Access
from tests.emulator.harness import mapped, output, run, source_of

# Two warps stage eight matrices of 8 x 8 side by side, in swizzled rows, and one thread stores them.
STORE = """#include "arch/tma.cuh"
#define PTX(text, ...) asm volatile(text ";" ::__VA_ARGS__ : "memory")
extern __shared__ __align__(1024) u8 memory[];
enum { PLAIN, TRANSPOSED, NO_SYNC, NO_WAIT, EARLY_REUSE };
__global__ void kernel(const u32* x, const __grid_constant__ TensorMap map, int variant) {
  const u32 start = shared_address(memory), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 row = start + lane % 8 * 128 + (threadIdx.x / 8 ^ lane % 8) * 16;
#pragma unroll 1
  for (int tile = 0; tile < 2; ++tile) {
    const u32* words = x + 256 * tile + 128 * warp + lane;
#define STMATRIX(form) PTX("stmatrix.sync.aligned.m8n8.x4" form ".shared.b16 [%0], {%1, %2, %3, %4}", \\
                           "r"(row), "r"(words[0]), "r"(words[32]), "r"(words[64]), "r"(words[96]))
    if (variant == TRANSPOSED) STMATRIX(".trans");
    else STMATRIX("");
    fence_async_proxy();
    if (variant != NO_SYNC) __syncthreads();
    if (threadIdx.x == 32) {
      PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, %1}], [%2]",
          "l"(&map), "r"(8 * tile), "r"(start));
      PTX("cp.async.bulk.commit_group");
      if (variant == EARLY_REUSE) PTX("cp.async.bulk.wait_group.read 1");
      else if (variant != NO_WAIT) PTX("cp.async.bulk.wait_group.read 0");
    }
    __syncthreads();
  }
}"""
VARIANTS = ["PLAIN", "TRANSPOSED", "NO_SYNC", "NO_WAIT", "EARLY_REUSE"]
MATRICES = np.arange(2 * 8 * 64, dtype=np.uint16).reshape(2, 8, 8, 8)


@pytest.fixture(params=["unchecked", "checked", pytest.param("hopper", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)


def store(device, variant):
    """The tensor's edges cut off rows and columns."""
    out = dataclasses.replace(mapped(np.zeros((13, 56), np.uint16), (64, 8)), access=Access.WRITE)
    run(device, STORE, 1, 64, source_of(MATRICES), out, np.int32(VARIANTS.index(variant)), shared=1024)
    return out.array


@pytest.mark.parametrize(("variant", "axes"), [("PLAIN", (0, 2, 1, 3)), ("TRANSPOSED", (0, 3, 1, 2))])
def test_matrices_are_staged_and_stored(device, variant, axes):
    np.testing.assert_array_equal(store(device, variant), MATRICES.transpose(axes).reshape(16, 64)[:13, :56])


@pytest.mark.parametrize(
    ("fault", "kind", "complaint"),
    [
        ("NO_SYNC", FaultKind.SHARED_RACE, "which warp 0 wrote"),
        ("NO_WAIT", FaultKind.ASYNC_COPY, "ends without a wait for this store"),
        ("EARLY_REUSE", FaultKind.SHARED_RACE, "overwritten before the wait for this store"),
    ],
)
def test_a_fault_around_a_store_is_caught(checked, fault, kind, complaint):
    with pytest.raises(KernelFault, match=complaint) as caught:
        store(checked, fault)
    assert caught.value.kind == kind


def prefetch(device, first, nbytes):
    text = """#include "base/arguments.cuh"
    __global__ void kernel(const u8* x, u8* y, int first, int bytes) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(x + first), "r"(bytes) : "memory");
      wait_for_predecessors();
      *y = *x;
    }"""
    x, y = source_of(np.ones(64, np.uint8)), output(1, np.uint8)
    run(device, text, 1, 1, x, y, np.int32(first), np.int32(nbytes))


def test_a_prefetch_may_precede_the_wait_for_predecessors(device):
    prefetch(device, 16, 48)


@pytest.mark.parametrize(
    ("first", "nbytes", "kind"),
    [(8, 16, FaultKind.MISALIGNED), (0, 24, FaultKind.MISALIGNED), (16, 64, FaultKind.OUT_OF_BOUNDS)],
)
def test_a_stray_prefetch_is_caught(checked, first, nbytes, kind):
    with pytest.raises(KernelFault) as caught:
        prefetch(checked, first, nbytes)
    assert caught.value.kind == kind


def load_bytes(device, first, nbytes, waits=True):
    text = """#include "arch/mbarrier.cuh"
    __global__ void kernel(const u8* x, u8* y, int first, int bytes, int waits) {
      __shared__ __align__(16) u8 staged[48];
      __shared__ u64 word;
      const Mbarrier full{shared_address(&word)};
      full.create(1);
      fence_async_proxy();
      full.arrive_and_expect(bytes);
      asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                   ::"r"(shared_address(staged)), "l"(x + first), "r"(bytes), "r"(full.address) : "memory");
      if (waits) full.wait(0);
      for (int n = 0; n < bytes; ++n) y[n] = staged[n];
    }"""
    x, y = source_of(np.arange(64, dtype=np.uint8)), output(nbytes, np.uint8)
    run(device, text, 1, 1, x, y, *map(np.int32, (first, nbytes, waits)))
    return y.array


def test_a_bulk_load_needs_no_tensor_map(device):
    np.testing.assert_array_equal(load_bytes(device, 16, 48), np.arange(16, 64))


@pytest.mark.parametrize(
    ("first", "nbytes", "waits", "kind"),
    [
        (8, 16, True, FaultKind.MISALIGNED),
        (0, 24, True, FaultKind.MISALIGNED),
        (32, 48, True, FaultKind.OUT_OF_BOUNDS),
        (0, 16, False, FaultKind.ASYNC_COPY),
    ],
)
def test_a_stray_bulk_load_is_caught(checked, first, nbytes, waits, kind):
    with pytest.raises(KernelFault) as caught:
        load_bytes(checked, first, nbytes, waits)
    assert caught.value.kind == kind
