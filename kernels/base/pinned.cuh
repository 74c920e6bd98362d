// For kernels whose time is one short chain of instructions.
#pragma once
#include "base/vectors.cuh"

// An address that is computed here, once. The optimiser would work it out again in each branch that uses it, also after
// the wait for earlier launches. For shared memory on Hopper, that reads a slow special register.
template <Space SPACE, class T>
DEVICE T* pinned(T* address) {
  if constexpr (SPACE == SHARED) {
    u32 offset = __cvta_generic_to_shared(address);
    asm volatile("" : "+r"(offset));
    return static_cast<T*>(__cvta_shared_to_generic(offset));
  } else {
    i64 bits = reinterpret_cast<i64>(address);
    asm volatile("" : "+l"(bits));
    return global_pointer<T>(bits);
  }
}

// Legal before the wait even for another launch's results, since the L2 cache is coherent.
DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
