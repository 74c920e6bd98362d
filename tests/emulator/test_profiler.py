"""Counts for kernels whose traffic follows from reasoning."""

import dataclasses

import numpy as np
import pytest

from ep_cuda.device.emulator import EmulatorDevice, LaunchProfile
from tests.emulator.harness import load, output, run, source_of, updated

GATHER = """template <class T> __global__ void gather(const T* in, T* out, int stride, int shift) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = in[i * stride + shift];
}"""
LOAD_SHARED = """template <class T> __global__ void load_shared(const int* index, T* out) {
  __shared__ T tile[1024];
  for (int i = threadIdx.x; i < 1024; i += 32) tile[i] = out[0];
  __syncthreads();
  if (index[threadIdx.x] >= 0) out[1 + threadIdx.x] = tile[index[threadIdx.x]];
}"""
TYPES = {1: "char", 4: "int", 8: "long long", 16: "int4"}
LANE = np.arange(32, dtype=np.int32)


def profile_gather(width, stride, shift, **options):
    device = EmulatorDevice(profile=True, **options)
    function = load(device, GATHER, f"gather<{TYPES[width]}>")
    source, target = source_of(np.zeros(width * 32 * 1024, np.uint8)), output(width * 1024, np.uint8)
    run(device, function, 16, 64, source, target, np.int32(stride), np.int32(shift))
    (profile,) = device.profiles
    return profile


@pytest.mark.parametrize("check", [False, True])
def test_a_coalesced_copy(check):
    assert profile_gather(16, 1, 0, check=check) == LaunchProfile(
        kernel="gather<int4>",
        bytes_read=16384,
        bytes_written=16384,
        global_requests=64,
        sectors=1024,
        least_sectors=1024,
        distinct_sectors=1024,
        global_widths={16: 2048},
        shared_requests=0,
        bank_conflicts=0,
        shared_widths={},
    )


@pytest.mark.parametrize(
    ("width", "stride", "shift", "per_warp", "least_per_warp", "distinct"),
    [
        (4, 1, 0, 4, 4, 128),
        (4, 1, 1, 5, 4, 129),
        (4, 2, 0, 8, 4, 256),
        (4, 32, 0, 32, 4, 1024),
        (4, 0, 0, 1, 1, 1),
        (1, 1, 0, 1, 1, 32),
    ],
)
def test_sectors_of_strided_loads(width, stride, shift, per_warp, least_per_warp, distinct):
    profile = profile_gather(width, stride, shift)
    stored = 1024 * width // 32
    assert profile.sectors - stored == 32 * per_warp
    assert profile.least_sectors - stored == 32 * least_per_warp
    assert profile.distinct_sectors - stored == distinct


@pytest.mark.parametrize(
    ("width", "index", "conflicts"),
    [
        pytest.param(4, LANE, 0, id="words in a row"),
        pytest.param(4, LANE * 2, 1, id="every second word"),
        pytest.param(4, LANE * 32, 31, id="a column"),
        pytest.param(4, LANE * 33, 0, id="a padded column"),
        pytest.param(4, LANE * 0, 0, id="broadcast"),
        pytest.param(4, LANE % 2 * 32, 1, id="two broadcasts from one bank"),
        pytest.param(4, np.where(LANE < 3, LANE * 32, -1), 2, id="three lanes of a column"),
        pytest.param(1, LANE, 0, id="bytes that share words"),
        pytest.param(8, LANE, 0, id="pairs in a row"),
        pytest.param(8, LANE * 2, 2, id="every second pair"),
        pytest.param(8, LANE // 2 % 8 + LANE // 16 * 16, 1, id="halves that are served together"),
        pytest.param(16, LANE, 0, id="vectors in a row"),
        pytest.param(16, LANE * 8, 28, id="a column of vectors"),
        pytest.param(16, LANE * 8 + LANE % 8, 0, id="a swizzled column of vectors"),
        pytest.param(16, LANE // 16, 0, id="two broadcast vectors"),
    ],
)
def test_bank_conflicts(width, index, conflicts):
    device = EmulatorDevice(profile=True, check=True)
    function = load(device, LOAD_SHARED, f"load_shared<{TYPES[width]}>")
    run(device, function, 1, 32, source_of(index), updated(np.zeros(33 * width, np.uint8)))
    (profile,) = device.profiles
    assert profile.bank_conflicts == conflicts
    assert profile.shared_requests == 32 + 1
    assert profile.shared_widths == {width: 1024 + (index >= 0).sum()}


def test_requests_of_a_ragged_loop_and_the_order_of_profiles():
    device = EmulatorDevice(profile=True)
    text = """__global__ void kernel(int* counts, int count) {
      for (int i = threadIdx.x; i < count; i += blockDim.x) atomicAdd(counts + i, 1);
    }"""
    for count in (100, 8, 100):
        run(device, text, 50, 32, updated(np.zeros(100, np.int32)), np.int32(count))
    long, short, again = device.profiles
    assert dataclasses.astuple(long)[1:7] == (20000, 20000, 50 * 4, 50 * 13, 50 * 13, 13)
    assert (short.global_requests, short.sectors) == (50, 50)
    assert again == long
