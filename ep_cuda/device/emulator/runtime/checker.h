// The checks on each access: bounds, alignment, permission, initialisation and races.
#pragma once

#include <string.h>

#include "launch.h"
#include "races.h"

namespace ep_emulator {

// The state of a byte. heap.py writes these too.
constexpr u8 kDefined = 1;
constexpr u8 kOwed = 2;  // global: this launch must still write it; shared: an asynchronous copy is on its way
constexpr u64 kAddressMask = (1ull << kRegionTagShift) - 1;

constexpr bool reads(Access access) { return access < kWrite || access == kAtomic; }
constexpr bool writes(Access access) { return access >= kWrite; }
constexpr races::Kinds kinds_of(Access access) {
  return access <= kCachedRead ? races::kReads : access == kWrite ? races::kWrites : races::kAtomics;
}

// Whether each of `Width` states, masked, is kDefined.
template <u32 Width>
inline bool all_defined(const u8* state, u8 mask) {
  constexpr u64 ones = ~0ull / 255 >> (Width < 8 ? 64 - 8 * Width : 0);
  u64 words[2] = {};
  memcpy(words, state, Width);
  return ((words[0] ^ ones * kDefined) | (Width > 8 ? words[1] ^ ones * kDefined : 0)) & ones * mask ? false : true;
}

inline bool contains(const Region& region, u64 address, u32 width) {
  return address - region.start < region.bytes && address - region.start + width <= region.bytes;
}

inline u8* states_of(const Region& region) { return region.shadow + (region.start - region.allocation_start); }

inline Cells cells_of(const Region& region) {
  return races::cells_at(region.shadow + region.allocation_bytes, region.allocation_bytes);
}

// checker.cpp
u32 find_region(Thread*, u64 tagged, u32 width, Access, u32 site);
[[noreturn, gnu::cold]] void refuse_global(Thread*, u32 region, u64 address, u32 width, Access, u32 site);
[[noreturn, gnu::cold]] void refuse_shared(Thread*, u32 address, u32 width, Access, u32 site);
[[noreturn, gnu::cold]] void refuse_misaligned(Thread*, u64 address, u32 width, u32 site);

template <Access Kind, u32 Width>
[[gnu::always_inline]] inline void check_global(Thread* thread, u64 tagged, u32 site) {
  Worker& worker = worker_of(thread);
  const Launch& launch = *worker.launch;
  const u64 address = tagged & kAddressMask;
  u32 number = (tagged >> kRegionTagShift) - 1;
  if (number >= launch.region_count) number = find_region(thread, tagged, Width, Kind, site);
  const Region& region = launch.regions[number];
  if (!contains(region, address, Width) || address % Width || (writes(Kind) && region.mode == kReadMode))
    refuse_global(thread, number, address, Width, Kind, site);

  const u64 offset = address - region.allocation_start;
  if (region.contended)
    races::record<false, kinds_of(Kind), Kind == kCachedRead, Width>(cells_of(region), {thread, offset, site, number});
  if (reads(Kind) && !all_defined<Width>(region.shadow + offset, region.mode == kWriteMode ? kDefined | kOwed : kDefined))
    refuse_global(thread, number, address, Width, Kind, site);
  if (writes(Kind)) memset(region.shadow + offset, kDefined, Width);
  if (Kind == kAtomic || Kind == kStrongRead) worker.observed = true;
}

template <Access Kind, u32 Width>
[[gnu::always_inline]] inline void check_shared(Thread* thread, u32 address, u32 site) {
  Worker& worker = worker_of(thread);
  const u32 number = (address >> kSharedTagShift) - 1, offset = address & ((1 << kSharedTagShift) - 1);
  if (number >= worker.launch->shared_span_count || offset < worker.shared_spans[number].start ||
      offset + Width > worker.shared_spans[number].end || offset % Width)
    refuse_shared(thread, address, Width, Kind, site);

  u8* state = worker.shared_state + offset;
  const bool usable = reads(Kind) ? all_defined<Width>(state, kDefined) : worker.copies.empty() || !memchr(state, kOwed, Width);
  if (!usable) refuse_shared(thread, address, Width, Kind, site);
  races::record<true, kinds_of(Kind), false, Width>(worker.shared_cells, {thread, offset, site, kNone});
  if (writes(Kind)) memset(state, kDefined, Width);
}

}  // namespace ep_emulator
