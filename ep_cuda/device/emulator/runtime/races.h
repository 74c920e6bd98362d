// Finds accesses that nothing orders, whichever of them happened to run first.
//
// A cell summarises the accesses to its bytes: who made the last one and when, and which kinds were made
// at each distance from that thread. When the next access comes from farther away, the nearer sets fold
// into the farther ones; a barrier empties the sets that it orders. A cell covers 16 bytes until a
// narrower access splits it into cells of 4, and those into cells of 1.
#pragma once

#include "launch.h"

namespace ep_emulator::races {

// Reads commute with reads and atomics with atomics. Any mixture conflicts with all, as a write does.
enum Kinds : u64 { kReads = 1, kAtomics = 2, kWrites = 3 };

constexpr u64 kByThread = 3, kByOtherLanes = 3 << 2;  // since the last warp barrier
constexpr u64 kByWarp = 3 << 4, kByOtherWarps = 3 << 6;  // since the last barrier
constexpr u64 kByBlock = 3 << 8, kByOtherBlocks = 3 << 10;
constexpr u64 kCached = 1 << 12;  // loaded through the read-only cache
constexpr u64 kSplit = 1 << 13, kBeingSplit = kSplit | 1;
constexpr int kRankShift = 14, kWorkerShift = 24, kTimeShift = 30;
constexpr u32 kCellBytes[] = {16, 4, 1};

inline u32 rank_of(u64 cell) { return cell >> kRankShift & 1023; }
inline u32 worker_number_of(u64 cell) { return cell >> kWorkerShift & 63; }
inline u64 time_of(u64 cell) { return cell >> kTimeShift; }

inline Cells cells_at(u8* memory, u64 covered_bytes) {
  u64* coarse = (u64*)memory;
  return {{coarse, coarse + covered_bytes / 16, coarse + covered_bytes / 16 + covered_bytes / 4}};
}

struct Visit {
  Thread* thread;
  u64 offset;  // from the first byte that the cells cover
  u32 site, region;
};

// checker.cpp. The first returns if fences and atomics order the two blocks.
[[gnu::cold]] void conflict_between_blocks(Visit, Kinds, u64 old, u64 sets);
[[noreturn, gnu::cold]] void conflict_in_block(Visit, Kinds, u64 old, u64 sets);
[[noreturn, gnu::cold]] void conflict_with_cache(Visit);

inline bool conflicts(Kinds kinds, u64 others) { return others && (others | kinds) == kWrites; }

template <bool Shared, Kinds Kind, bool Cached>
[[gnu::always_inline]] inline u64 after_access(u64 old, Visit visit) {
  const Worker& worker = worker_of(visit.thread);
  const u32 rank = visit.thread->rank;
  u64 sets = old & (kSplit - 1);
  if (!Shared && (worker_number_of(old) != worker.number || time_of(old) < worker.block_start))
    sets = (sets & (kByOtherBlocks | kCached)) | (sets & kByBlock) << 2;
  else if (time_of(old) < worker.epoch_start) sets &= Shared ? 0 : kByOtherBlocks | kByBlock | kCached;
  else if (rank_of(old) / 32 != rank / 32) sets = (sets & ~(kByWarp | kByOtherLanes | kByThread)) | (sets & kByWarp) << 2;
  else if (time_of(old) < worker.warp_epoch_start) sets &= ~(kByOtherLanes | kByThread);
  else if (rank_of(old) != rank) sets = (sets & ~kByThread) | (sets & kByThread) << 2;

  if (!Shared && (Cached ? (sets | sets >> 2) >> 8 & kAtomics : Kind != kReads && sets & kCached))
    conflict_with_cache(visit);
  if (conflicts(Kind, (sets >> 2 | sets >> 6) & 3)) conflict_in_block(visit, Kind, old, sets);
  if (!Shared && conflicts(Kind, sets >> 10 & 3)) {
    conflict_between_blocks(visit, Kind, old, sets);
    sets &= ~kByOtherBlocks;
  }
  const u64 stamp = worker.clock << kTimeShift | (Shared ? 0 : u64(worker.number) << kWorkerShift) | rank << kRankShift;
  return stamp | sets | Kind * 0x111 | (Cached ? kCached : 0);
}

// Other workers change the cells of global memory at the same time. Those of shared memory have one user.
template <bool Shared>
[[gnu::always_inline]] inline bool replace(u64* cell, u64& old, u64 next) {
  if (Shared) return *cell = next, true;
  return __atomic_compare_exchange_n(cell, &old, next, true, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

template <bool Shared, Kinds Kind, bool Cached, u32 Width, int Level = 0>
[[gnu::always_inline]] inline void record(const Cells& cells, Visit visit) {
  constexpr u32 bytes = kCellBytes[Level];
  const Worker& worker = worker_of(visit.thread);
  u64* cell = cells.level[Level] + visit.offset / bytes;
  u64 old = Shared ? *cell : __atomic_load_n(cell, __ATOMIC_ACQUIRE);
  // A barrier orders everything in shared memory, so an older split there is forgotten too.
  while (!(old & kSplit) || (Shared ? time_of(old) < worker.epoch_start : old == kBeingSplit)) {
    if (!Shared && old == kBeingSplit) {
      old = __atomic_load_n(cell, __ATOMIC_ACQUIRE);
    } else if constexpr (Width >= bytes) {
      if (replace<Shared>(cell, old, after_access<Shared, Kind, Cached>(old, visit))) return;
    } else if (replace<Shared>(cell, old, kBeingSplit)) {
      for (int i = 0; i < 4; ++i) cells.level[Level + 1][visit.offset / bytes * 4 + i] = old & kSplit ? 0 : old;
      old = worker.clock << kTimeShift | kSplit;
      __atomic_store_n(cell, old, __ATOMIC_RELEASE);
    }
  }
  if constexpr (Level < 2) {
    constexpr u32 step = Width < bytes / 4 ? Width : bytes / 4;
#pragma GCC unroll 1
    for (u32 done = 0; done < Width; done += step, visit.offset += step)
      record<Shared, Kind, Cached, step, Level + 1>(cells, visit);
  }
}

}  // namespace ep_emulator::races
