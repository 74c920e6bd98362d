"""Whole kernels: control flow, calls, state spaces and warp operations."""

from fractions import Fraction

import numpy as np
import pytest

from ep_cuda.device.emulator import EmulatorDevice, FaultKind, KernelFault
from tests.emulator.harness import output, run, source_of, updated


def test_every_thread_of_a_three_dimensional_grid_runs_once(either):
    text = """__global__ void kernel(int* out) {
      const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      const int i = block * blockDim.x * blockDim.y * blockDim.z + thread;
      int lane;
      asm("mov.u32 %0, %%laneid;" : "=r"(lane));
      out[i] += 100 * i + lane;
    }"""
    index = np.arange(60 * 42, dtype=np.int32)
    result = updated(np.zeros_like(index))
    run(either, text, (5, 4, 3), (7, 3, 2), result)
    np.testing.assert_array_equal(result.array, 100 * index + index % 42 % 32)


def test_registers_and_local_arrays_survive_barriers_in_loops_and_in_calls(either):
    text = """__device__ __noinline__ int rotate(int* ring, int value, const int* steps) {
      ring[threadIdx.x] = value;
      __syncthreads();
      value = ring[(threadIdx.x + *steps) % blockDim.x];
      __syncthreads();
      return value;
    }
    __constant__ int strides[3] = {1, 5, 11};
    __global__ void kernel(const int* in, int* out, int rounds) {
      __shared__ int ring[70];
      int steps[3], value = in[threadIdx.x], total = 0;
      for (int j = 0; j < 3; ++j) steps[j] = strides[j];
      for (int round = 0; round < rounds; ++round) {
        total += value = rotate(ring, value, steps + round % 3);
        if (round % 2) value = rotate(ring, 3 * value, in + 2);
      }
      out[threadIdx.x] = total;
    }"""
    value, total = np.arange(70, dtype=np.int32), 0
    result = output(70, np.int32)
    run(either, text, 1, 70, source_of(value), result, np.int32(7))
    for round_ in range(7):
        value = np.roll(value, -(1, 5, 11)[round_ % 3])
        total = total + value
        value = np.roll(3 * value, -2) if round_ % 2 else value
    np.testing.assert_array_equal(result.array, total)


def test_the_compilers_own_128_bit_division(either):
    text = """__global__ void kernel(long long* a, long long* b, long long* c, long long* out) {
      const int i = threadIdx.x;
      out[i] = __int128(a[i]) * b[i] / c[i];
    }"""
    generator = np.random.default_rng(0)
    operands = generator.integers(-(2**63), 2**63, (3, 256)) >> generator.integers(0, 63, (3, 256)) | 1
    result = output(256, np.uint64)
    run(either, text, 1, 256, *map(source_of, operands), result)
    assert result.array.tolist() == [int(Fraction(a * b, c)) % 2**64 for a, b, c in operands.T.tolist()]


def test_a_struct_parameter_is_indexed_at_run_time(either):
    text = """struct Table { short entries[8]; };
    __global__ void kernel(char skip, const __grid_constant__ Table table, int* out) {
      out[threadIdx.x] = table.entries[threadIdx.x * skip % 8];
    }"""
    table, result = np.int16([3, -1, 4, -1, 5, -9, 2, 6]), output(8, np.int32)
    run(either, text, 1, 8, np.int8(3), table, result)
    np.testing.assert_array_equal(result.array, table[np.arange(8) * 3 % 8])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_math_library(checked, dtype):
    functions = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "sin": np.sin, "cos": np.cos, "cbrt": np.cbrt}
    calls = [f"{name}(x)" for name in functions] + ["pow(x, T(1.75))", "fmod(x, T(0.375))"]
    text = f"""using T = {"float" if dtype is np.float32 else "double"};
    __global__ void kernel(const T* in, T* out) {{
      const T x = in[threadIdx.x];
      {"".join(f"out[{row} * blockDim.x + threadIdx.x] = {call};" for row, call in enumerate(calls))}
    }}"""
    # The large values take the slow argument reduction, with its tables, local arrays and calls.
    x = np.concatenate(
        [np.geomspace(1e-6, 80, 200), -np.geomspace(1e-3, 80, 50), [0, 1e7, 3e15, np.inf, np.nan]]
    )
    x, result = x.astype(dtype), output((len(calls), x.size), dtype)
    run(checked, text, 1, x.size, source_of(x), result)
    wide = x.astype(np.longdouble)
    with np.errstate(all="ignore"):
        expected = np.array([f(wide) for f in functions.values()] + [wide**1.75, np.fmod(wide, 0.375)], dtype)
    # CUDA documents at most 4 units in the last place for these.
    np.testing.assert_allclose(result.array, expected, rtol=4 * np.finfo(dtype).eps)


def test_atomics_from_all_blocks(either):
    text = """#include <cuda_fp16.h>
    __global__ void kernel(int* ints, unsigned long long* wide, float* sum, double* precise, __half* narrow) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      atomicAdd(ints, i), atomicMin(ints + 1, -i), atomicXor(ints + 2, i * i);
      atomicInc((unsigned*)ints + 3, 6);
      for (int seen = 0, old; (old = atomicCAS(ints + 4, seen, seen + 2)) != seen;) seen = old;
      atomicMax(wide, (unsigned long long)i << 40), atomicAdd(sum, 0.5f), atomicAdd(precise, 0.25);
      if (i < 1000) atomicAdd(narrow, __half(1));
    }"""
    buffers = [updated(np.zeros(5, np.int32)), *(updated(np.zeros(1, t)) for t in ("u8", "f4", "f8", "f2"))]
    run(either, text, 100, 50, *buffers)
    i = np.arange(5000)
    assert buffers[0].array.tolist() == [i.sum(), -4999, np.bitwise_xor.reduce(i * i), 5000 % 7, 10000]
    assert [buffer.array[0] for buffer in buffers[1:]] == [4999 << 40, 2500, 1250, 1000]


def test_groups_of_lanes_meet_separately(either):
    text = """__global__ void kernel(int* out) {
      const int t = threadIdx.x;
      if (t >= 37) return;
      if (t < 8) out[t] = __shfl_sync(0xff, t, 5);
      else if (t < 32) out[t] = __reduce_add_sync(0xffffff00, t);
      else out[t] = __ballot_sync(~0u, t != 33);
    }"""
    result = output(37, np.int32)
    run(either, text, 1, 40, result)
    assert result.array.tolist() == [5] * 8 + [sum(range(8, 32))] * 24 + [0b11101] * 5


def test_barriers_that_count(either):
    text = """__global__ void kernel(int* out) {
      const int t = threadIdx.x;
      out[t] = 1000 * __syncthreads_count(t % 3) + 100 * __syncthreads_and(t < 99);
      out[t] += 20 * __syncthreads_and(t) + 10 * __syncthreads_or(t == 69) + __syncthreads_or(t > 69);
    }"""
    result = output(70, np.int32)
    run(either, text, 1, 70, result)
    assert result.array.tolist() == [46_110] * 70


def test_an_asynchronous_copy_fills_what_it_does_not_read_with_zeros(either):
    text = """__global__ void kernel(const char* in, int4* out) {
      __shared__ int4 tile[17];
      const unsigned t = threadIdx.x, target = __cvta_generic_to_shared(tile + t);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.wait_all;"
                   :: "r"(target), "l"(t ? in : in + 4096), "r"(t) : "memory");
      out[t] = tile[t];
    }"""
    data, result = np.arange(1, 17, dtype=np.int8), output((17, 16), np.int8)
    run(either, text, 1, 17, source_of(data), result)
    np.testing.assert_array_equal(result.array, np.tri(17, 16, -1) * data)


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("body", ["", "__syncthreads();"])
def test_an_endless_loop_ends(check, body):
    text = f"__global__ void kernel(volatile int* flag) {{\nwhile (*flag == 0) {{ {body} }}\n}}"
    device = EmulatorDevice(check=check, block_seconds=0.05)
    with pytest.raises(KernelFault) as caught:
        run(device, text, 1000, 32, source_of(np.int32([0])))
    assert (caught.value.kind, caught.value.line) == (FaultKind.ENDLESS_LOOP, 2)
    run(device, text, 1000, 32, source_of(np.int32([1])))


@pytest.mark.parametrize("address", [0, 1 << 40, 2**64 - 4])
@pytest.mark.parametrize("access", ["*wild = 1", "atomicAdd(wild, 1)"])
def test_a_wild_pointer_is_a_fault_even_without_checks(access, address):
    with pytest.raises(KernelFault, match=r"out-of-bounds.*outside device memory"):
        run(EmulatorDevice(), f"__global__ void kernel(int* wild) {{ {access}; }}", 2, 2, np.uint64(address))


def test_integer_division_never_traps(unchecked):
    text = """__global__ void kernel(const long long* in, long long* out) {
      const long long a = in[2 * threadIdx.x], b = in[2 * threadIdx.x + 1];
      out[2 * threadIdx.x] = a / b + a % b;
      out[2 * threadIdx.x + 1] = int(a >> 32) / int(b) + int(a >> 32) % int(b);
    }"""
    result = output((3, 2), np.int64)
    run(unchecked, text, 1, 3, source_of(np.int64([[7, 0], [-(2**63), -1], [7 << 32, 2]])), result)
    assert result.array[1:].tolist() == [[-(2**63), -(2**31)], [7 << 31, 4]]
