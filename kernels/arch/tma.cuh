// Loads by the Tensor Memory Accelerator. One thread starts the copy of a whole box, which completes on an mbarrier.
#pragma once
#include "arch/mbarrier.cuh"

// With IS_MULTICAST, the box lands in both blocks of a cluster of two, and counts on the mbarrier of each.
#define TMA_LOAD(form, operands, ...)                                                                                           \
  do {                                                                                                                          \
    if constexpr (IS_MULTICAST)                                                                                                 \
      asm volatile("{ .reg .b16 both; mov.b16 both, 3; cp.async.bulk.tensor." form                                              \
                   ".mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, " operands ", both; }" ::"r"(target), "l"(this), \
                   "r"(full.address), __VA_ARGS__ : "memory");                                                                  \
    else                                                                                                                        \
      asm volatile("cp.async.bulk.tensor." form ".mbarrier::complete_tx::bytes [%0], [%1, " operands ";" ::"r"(target),         \
                   "l"(this), "r"(full.address), __VA_ARGS__ : "memory");                                                       \
  } while (false)

// A CUtensorMap, which must be a __grid_constant__ parameter. ep_cuda/device/tensor_map.py says what it holds.
// Coordinates are given innermost first.
struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  template <bool IS_MULTICAST = false>
  DEVICE void load(u32 target, Mbarrier full, i32 x, i32 y, i32 z) const {
    TMA_LOAD("3d.shared::cluster.global", "{%3, %4, %5}], [%2]", "r"(x), "r"(y), "r"(z));
  }

  template <bool IS_MULTICAST = false>
  DEVICE void load(u32 target, Mbarrier full, i32 x, i32 y, i32 z, i32 w) const {
    TMA_LOAD("4d.shared::cluster.global", "{%3, %4, %5, %6}], [%2]", "r"(x), "r"(y), "r"(z), "r"(w));
  }

  template <bool IS_MULTICAST = false>
  DEVICE void load(u32 target, Mbarrier full, i32 x, i32 y, i32 z, i32 w, i32 v) const {
    TMA_LOAD("5d.shared::cluster.global", "{%3, %4, %5, %6, %7}], [%2]", "r"(x), "r"(y), "r"(z), "r"(w), "r"(v));
  }

  // im2col: one tap, `offsets` from the corner, of the windows from that at `corner` in `image` on.
  template <bool IS_MULTICAST = false, int RANK>
  DEVICE void load_windows(u32 target, Mbarrier full, i32 channel, const i32 (&corner)[RANK], i32 image,
                           const u16 (&offsets)[RANK]) const {
    if constexpr (RANK == 1)
      TMA_LOAD("3d.shared::cluster.global.im2col", "{%3, %4, %5}], [%2], {%6}", "r"(channel), "r"(corner[0]), "r"(image),
               "h"(offsets[0]));
    else if constexpr (RANK == 2)
      TMA_LOAD("4d.shared::cluster.global.im2col", "{%3, %4, %5, %6}], [%2], {%7, %8}", "r"(channel), "r"(corner[0]),
               "r"(corner[1]), "r"(image), "h"(offsets[0]), "h"(offsets[1]));
    else
      TMA_LOAD("5d.shared::cluster.global.im2col", "{%3, %4, %5, %6, %7}], [%2], {%8, %9, %10}", "r"(channel),
               "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(image), "h"(offsets[0]), "h"(offsets[1]), "h"(offsets[2]));
  }
};

#undef TMA_LOAD
