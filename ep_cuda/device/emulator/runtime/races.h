// Finds accesses that nothing orders, whichever of them happened to run first.
//
// A cell summarises the accesses to its bytes: who made the last one and when, and which kinds were made
// at each distance from that thread. When the next access comes from farther away, the nearer sets fold
// into the farther ones; a barrier empties the sets that it orders. A cell covers 16 bytes until a
// narrower access splits it into cells of 4, and those into cells of 1.
#pragma once

#include <algorithm>

#include "worker.h"

namespace ep_emulator::races {

// Reads commute with reads and atomics with atomics. Any mixture conflicts with all, as a write does.
enum Kinds : u64 { kReads = 1, kAtomics = 2, kWrites = 3 };

constexpr Kinds kinds_of(Access access) {
  return access <= kCachedRead ? kReads : access == kWrite ? kWrites : kAtomics;
}

constexpr u64 kByThread = 3, kByOtherLanes = 3 << 2;     // since the last warp barrier
constexpr u64 kByWarp = 3 << 4, kByOtherWarps = 3 << 6;  // since the last barrier
constexpr u64 kByBlock = 3 << 8, kByOtherBlocks = 3 << 10;
constexpr u64 kInEveryOwnSet = 0x111;  // the thread's, its warp's and its block's
constexpr u64 kCached = 1 << 12;       // loaded through the read-only cache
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

struct Touch {
  Thread* thread;
  u64 offset;  // from the first byte that the cells cover
  u32 site, region;
  Access access;
};

inline bool conflicts(Kinds kinds, u64 others) { return others && (others | kinds) == kWrites; }

static const char* verb(u64 kinds) {
  return kinds == kReads ? "reads" : kinds == kWrites ? "writes" : "atomically accesses";
}
static const char* past(u64 kinds) {
  return kinds == kReads ? "read" : kinds == kWrites ? "wrote" : "atomically accessed";
}

static s64 byte_in_region(Touch touch) {
  const Region& region = worker_of(touch.thread).launch->regions[touch.region];
  return touch.offset + region.allocation_start - region.start;
}

static pthread_mutex_t releases_lock = PTHREAD_MUTEX_INITIALIZER;
static bool any_fence;  // in this launch

static bool was_released(u64 cell, u32 cluster_size) {
  const u64 time = time_of(cell);
  pthread_mutex_lock(&releases_lock);
  const u32 number = worker_number_of(cell);
  const std::vector<Release>& releases = clusters[number / cluster_size]->blocks[number % cluster_size]->releases;
  const auto next = std::partition_point(releases.begin(), releases.end(), [&](Release r) { return r.fence < time; });
  const bool released = next != releases.end() && next->start <= time;
  pthread_mutex_unlock(&releases_lock);
  return released;
}

// Returns if fences and atomics order the two blocks: one writes, fences and signals with an atomic; the other
// sees the signal and reads. Which signal was seen is not tracked.
[[gnu::cold]] static void conflict_between_blocks(Touch touch, u64 old, u64 sets) {
  const Kinds kinds = kinds_of(touch.access);
  const u64 others = sets >> 10 & 3;
  const Worker& worker = worker_of(touch.thread);
  if (worker.observed &&
      (others == kAtomics ? __atomic_load_n(&any_fence, __ATOMIC_RELAXED) : was_released(old, worker.cluster_size)))
    return;
  raise(touch.thread, "global-race", touch.site, touch.region,
        "%s byte %lld of {}, which another block %s in this launch", verb(kinds), byte_in_region(touch), past(others));
}

[[noreturn, gnu::cold]] static void conflict_in_block(Touch touch, u64 old, u64 sets) {
  const Kinds kinds = kinds_of(touch.access);
  const bool in_warp = conflicts(kinds, sets >> 2 & 3);
  const char* did = past(sets >> (in_warp ? 2 : 6) & 3);
  char who[32] = "another thread";
  if (rank_of(old) != touch.thread->rank && conflicts(kinds, old & kByThread))
    snprintf(who, sizeof who, "thread %u", rank_of(old));
  const char* remedy = in_warp ? "__syncwarp or __syncthreads" : "__syncthreads";
  if (touch.region == kNone)
    raise(touch.thread, "shared-race", touch.site, kNone,
          "%s shared byte %llu, which %s of the block %s, with no %s between", verb(kinds), touch.offset, who, did,
          remedy);
  raise(touch.thread, "global-race", touch.site, touch.region,
        "%s byte %lld of {}, which %s of the block %s, with no %s between", verb(kinds), byte_in_region(touch), who,
        did, remedy);
}

[[noreturn, gnu::cold]] static void conflict_with_cache(Touch touch) {
  raise(touch.thread, "read-only-cache", touch.site, touch.region,
        "byte %lld of {} is both written and loaded through the read-only cache (__restrict__ or __ldg) in this launch",
        byte_in_region(touch));
}

[[gnu::noinline]] static bool precedes_cluster_barrier(u64 cell, const Worker& worker) {
  const u32 rank = worker_number_of(cell) - (worker.number - worker.cluster_rank);
  if (rank >= worker.cluster_size) return false;
  const Worker& peer = *worker.cluster->blocks[rank];
  return time_of(cell) >= peer.block_start && time_of(cell) < peer.cluster_epoch_start;
}

inline u64 identity(const Worker& worker, u32 rank) {
  return worker.clock << kTimeShift | u64(worker.number) << kWorkerShift | rank << kRankShift;
}

template <bool Shared>
[[gnu::always_inline]] inline u64 after_access(u64 old, Touch touch) {
  const Worker& worker = worker_of(touch.thread);
  const u32 rank = touch.thread->rank;
  const Kinds kinds = kinds_of(touch.access);
  const bool cached = touch.access == kCachedRead;
  const u64 stamp = identity(worker, rank) | kinds * kInEveryOwnSet | (cached ? kCached : 0);
  if (Shared ? time_of(old) < worker.epoch_start : old == 0) return stamp;
  if (Shared && worker.has_clocks && rank_of(old) / 32 != rank / 32) return stamp;  // see clocks.h

  u64 sets = old & (kSplit - 1);
  if (!Shared && worker.cluster_epoch_start && !cached && precedes_cluster_barrier(old, worker))
    sets &= kCached;
  else if (!Shared && (worker_number_of(old) != worker.number || time_of(old) < worker.block_start))
    sets = (sets & (kByOtherBlocks | kCached)) | (sets & kByBlock) << 2;
  else if (time_of(old) < worker.epoch_start)
    sets &= kByOtherBlocks | kByBlock | kCached;
  else if (rank_of(old) / 32 != rank / 32)
    sets = (sets & ~(kByWarp | kByOtherLanes | kByThread)) | (sets & kByWarp) << 2;
  else if (time_of(old) < worker.warp_epoch_start)
    sets &= ~(kByOtherLanes | kByThread);
  else if (rank_of(old) != rank)
    sets = (sets & ~kByThread) | (sets & kByThread) << 2;

  if (!Shared && (cached ? (sets | sets >> 2) >> 8 & kAtomics : kinds != kReads && sets & kCached))
    conflict_with_cache(touch);
  if (conflicts(kinds, (sets >> 2 | sets >> 6) & 3)) conflict_in_block(touch, old, sets);
  if (!Shared && conflicts(kinds, sets >> 10 & 3)) {
    conflict_between_blocks(touch, old, sets);
    sets &= ~kByOtherBlocks;
  }
  return stamp | sets;
}

// Workers update the cells of global memory without a lock, which would double the cost of checking. Of
// two accesses to a cell in the same few nanoseconds one may be forgotten: that hides a conflict at
// worst, and never invents one. Only splitting is exclusive.
inline u64 load(const u64* cell) { return __atomic_load_n(cell, __ATOMIC_ACQUIRE); }
inline void store(u64* cell, u64 value) { __atomic_store_n(cell, value, __ATOMIC_RELEASE); }

// The case of a cell that is untouched, or that only this thread has used since the clock last advanced.
inline bool record_if_private(u64* cell, Thread* thread, Access access) {
  const u64 old = load(cell), own = identity(worker_of(thread), thread->rank);
  if (old != 0 && (old & ~(kWrites * kInEveryOwnSet)) != own) return false;
  store(cell, old | own | kinds_of(access) * kInEveryOwnSet);
  return true;
}

// Whether one more read of shared memory would tell nothing new: any write that would conflict with it
// conflicts with a read by another thread that is already on record.
inline bool read_is_redundant(u64 cell, Thread* thread) {
  const Worker& worker = worker_of(thread);
  if (cell & (kSplit | kAtomics * 0x555) || time_of(cell) < worker.epoch_start) return false;
  return cell & kByOtherWarps ||
         (cell & kByOtherLanes && rank_of(cell) / 32 == thread->rank / 32 && time_of(cell) >= worker.warp_epoch_start);
}

// A barrier orders everything in shared memory, so an older split there is forgotten too.
template <bool Shared>
inline bool is_split(u64 cell, const Worker& worker) {
  return cell & kSplit && (!Shared || time_of(cell) >= worker.epoch_start);
}

template <bool Shared>
[[gnu::noinline]] void ensure_split(u64* cell, u64* children, const Worker& worker) {
  for (u64 old = load(cell); old == kBeingSplit || !is_split<Shared>(old, worker); old = load(cell)) {
    if (old == kBeingSplit) continue;
    if (!Shared && !__atomic_compare_exchange_n(cell, &old, kBeingSplit, true, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
      continue;
    for (int i = 0; i < 4; ++i) store(children + i, old & kSplit ? 0 : old);
    return store(cell, worker.clock << kTimeShift | kSplit);
  }
}

template <bool Shared, u32 Width, int Level>
[[gnu::noinline]] void record_in_parts(const Cells& cells, Touch& touch);

template <bool Shared, u32 Width, int Level = 0>
[[gnu::always_inline]] inline void record(const Cells& cells, Touch touch) {
  u64* cell = cells.level[Level] + touch.offset / kCellBytes[Level];
  if constexpr (Width == kCellBytes[Level]) {
    const u64 old = load(cell);
    if (!is_split<Shared>(old, worker_of(touch.thread)) || Level == 2)
      return store(cell, after_access<Shared>(old, touch));
  }
  if constexpr (Level < 2) {
    Touch copy = touch;  // keeps the common path's in registers
    record_in_parts<Shared, Width, Level>(cells, copy);
  }
}

template <bool Shared, u32 Width, int Level>
void record_in_parts(const Cells& cells, Touch& touch) {
  const u64 index = touch.offset / kCellBytes[Level];
  u64* cell = cells.level[Level] + index;
  if (const u64 old = load(cell); old == kBeingSplit || !is_split<Shared>(old, worker_of(touch.thread)))
    ensure_split<Shared>(cell, cells.level[Level + 1] + 4 * index, worker_of(touch.thread));
  constexpr u32 step = Width < kCellBytes[Level + 1] ? Width : kCellBytes[Level + 1];
#pragma GCC unroll 1
  for (u32 done = 0; done < Width; done += step, touch.offset += step) record<Shared, step, Level + 1>(cells, touch);
}

}  // namespace ep_emulator::races
