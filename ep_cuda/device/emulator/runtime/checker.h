// The checks on each access (bounds, alignment, permission, initialisation and races), and those around a launch.
#pragma once

#include "clocks.h"
#include "numerics.h"
#include "races.h"

namespace ep_emulator {

// The state of a byte. heap.py writes these too.
constexpr u8 kDefined = 1;
constexpr u8 kPending = 2;  // global: this launch must still write it; shared: an asynchronous copy is on its way
constexpr u64 kPrefetchDistance = 1024;
constexpr u64 kAddressMask = (1ull << kRegionTagShift) - 1;

constexpr bool reads(Access access) { return access < kWrite || access == kAtomic; }
constexpr bool writes(Access access) { return access >= kWrite; }

// Whether each of `Width` states, masked, is kDefined.
template <u32 Width>
inline bool all_defined(const u8* state, u8 mask) {
  constexpr u64 ones = ~0ull / 255 >> (Width < 8 ? 64 - 8 * Width : 0);
  u64 words[2] = {};
  memcpy(words, state, Width);
  const u64 differences = (words[0] ^ ones * kDefined) | (Width > 8 ? words[1] ^ ones * kDefined : 0);
  return (differences & ones * mask) == 0;
}

inline bool contains(const Region& region, u64 address, u32 width) {
  return address - region.start < region.bytes && address - region.start + width <= region.bytes;
}

inline bool overlap(const Region& a, const Region& b) { return a.start < b.start + b.bytes && b.start < a.start + a.bytes; }

inline Cells cells_of(const Region& region) {
  return races::cells_at(region.shadow + region.allocation_bytes, region.allocation_bytes);
}

static const char* verb(Access access) { return access == kAtomic ? "updates" : writes(access) ? "writes" : "reads"; }

// A pointer without a tag may reach any region. Of those that hold the bytes, the most permissive counts.
static u32 find_region(Thread* thread, u64 tagged, u32 width, Access access, u32 site) {
  const Launch& launch = *worker_of(thread).launch;
  u32 found = kNone;
  for (u32 number = 0; number < launch.region_count; ++number) {
    const Region& region = launch.regions[number];
    if (!contains(region, tagged, width)) continue;
    if (region.mode != (writes(access) ? kReadMode : kWriteMode)) return number;
    found = number;
  }
  if (found == kNone)
    raise(thread, "out-of-bounds", site, kNone, "%s %u bytes at %#llx, which lie in no argument", verb(access), width,
          tagged);
  return found;
}

[[noreturn, gnu::cold]] static void report_misaligned(Thread* thread, u64 address, u32 width, u32 site) {
  raise(thread, "misaligned", site, kNone, "an access of %u bytes starts %llu past a multiple of %u", width,
        address % width, width);
}

[[noreturn, gnu::cold]]
static void report_global(Thread* thread, u32 number, u64 address, u32 width, Access access, u32 site) {
  const Region& region = worker_of(thread).launch->regions[number];
  const s64 byte = address - region.start;
  if (!contains(region, address, width))
    raise(thread, "out-of-bounds", site, number, "%s %u bytes at byte %lld of {}, which has %llu", verb(access), width,
          byte, region.bytes);
  if (address % width) report_misaligned(thread, address, width, site);
  if (writes(access) && region.mode == kReadMode)
    raise(thread, "read-only-write", site, number, "%s byte %lld of {}, which is declared read-only", verb(access), byte);
  raise(thread, "uninitialised-read", site, number, "%s %u bytes at byte %lld of {}, which %s", verb(access), width, byte,
        region.mode == kWriteMode ? "is an output that this launch has not yet written there" : "nothing has written");
}

[[noreturn, gnu::cold]] static void report_early(Thread* thread, u32 number, Access access, u32 site) {
  raise(thread, "early-access", site, number, "%s {} before griddepcontrol.wait, while earlier launches may still use it",
        verb(access));
}

// `worker` owns the memory.
[[noreturn, gnu::cold]]
static void report_shared(Thread* thread, const Worker& worker, u32 address, u32 width, Access access, u32 site) {
  // Rounding to the nearest tag attributes an address just before a variable to that variable.
  const u32 number = ((address + (1 << (kSharedTagShift - 1))) >> kSharedTagShift) - 1;
  if (number >= worker.shared_spans.size())
    raise(thread, "shared-out-of-bounds", site, kNone, "%s %u bytes far from any shared variable", verb(access), width);
  const SharedSpan span = worker.shared_spans[number];
  const s64 byte = s64(address) - ((number + 1) << kSharedTagShift) - span.start, size = span.end - span.start;
  if (byte < 0 || byte + width > size)
    raise(thread, "shared-out-of-bounds", site, kNone, "%s %u bytes at byte %lld of %s, which has %lld", verb(access),
          width, byte, number ? "a shared variable" : "dynamic shared memory", size);
  if (address % width) report_misaligned(thread, address, width, site);
  if (memchr(worker.shared_state + span.start + byte, kPending, width))
    raise(thread, "async-copy", site, kNone,
          "%s byte %lld of a shared variable before the wait for the copy that fills it", verb(access), byte);
  raise(thread, "uninitialised-shared-read", site, kNone,
        "%s %u bytes at byte %lld of a shared variable, which no thread has written (is a barrier missing?)",
        verb(access), width, byte);
}

// Passes the commonest accesses without a call: to bytes that no argument writes, and whole vectors that
// no other thread has touched. Whatever it cannot pass it leaves unchanged, for check_global.
template <Access Kind, u32 Width>
[[gnu::always_inline]] inline bool fast_check_global(Thread* thread, u64 tagged) {
  const Worker& worker = worker_of(thread);
  const u64 number = (tagged >> kRegionTagShift) - 1, address = tagged & kAddressMask;
  if (races::kinds_of(Kind) == races::kAtomics || number >= worker.fast_region_count || thread->is_before_pdl_wait)
    return false;
  const Region& region = worker.regions[number];
  if (!contains(region, address, Width) || address % Width) return false;
  const u64 offset = address - region.allocation_start;
  u8* states = region.shadow + offset;
  __builtin_prefetch(states + kPrefetchDistance);
  if (Kind == kWrite ? region.mode == kReadMode : region.mode == kWriteMode || !all_defined<Width>(states, kDefined))
    return false;
  if (Kind != kWrite && !region.contended) return true;
  if (Width < 16 || Kind == kCachedRead) return false;
  u64* cell = cells_of(region).level[0] + offset / 16;
  __builtin_prefetch(cell + kPrefetchDistance / 16);
  if (!races::record_if_private(cell, thread, Kind)) return false;
  if (Kind == kWrite) memset(states, kDefined, Width);
  return true;
}

template <u32 Width>
[[gnu::always_inline]] inline void check_global(Thread* thread, u64 tagged, u32 site, Access access) {
  Worker& worker = worker_of(thread);
  const Launch& launch = *worker.launch;
  const u64 address = tagged & kAddressMask;
  u32 number = (tagged >> kRegionTagShift) - 1;
  if (number >= launch.region_count) number = find_region(thread, tagged, Width, access, site);
  const Region& region = launch.regions[number];
  if (!contains(region, address, Width) || address % Width || (writes(access) && region.mode == kReadMode))
    report_global(thread, number, address, Width, access, site);
  if (thread->is_before_pdl_wait && !region.is_constant) report_early(thread, number, access, site);

  const u64 offset = address - region.allocation_start;
  if (region.contended) races::record<false, Width>(cells_of(region), {thread, offset, site, number, access});
  if (reads(access) &&
      !all_defined<Width>(region.shadow + offset, region.mode == kWriteMode ? kDefined | kPending : kDefined))
    report_global(thread, number, address, Width, access, site);
  if (writes(access)) memset(region.shadow + offset, kDefined, Width);
  if (access == kAtomic || access == kStrongRead) worker.observed = true;
}

inline bool in_shared_variable(const Worker& worker, u32 address, u32 width) {
  const u32 number = (address >> kSharedTagShift) - 1, offset = address & ((1 << kSharedTagShift) - 1);
  return number < worker.launch->shared_span_count && offset >= worker.shared_spans[number].start &&
         offset + width <= worker.shared_spans[number].end;
}

// As fast_check_global, for the inner loop of a GEMM: a vector that other threads have just read.
inline bool fast_check_shared(Thread* thread, u32 address) {
  const Worker& worker = worker_of(thread);
  return worker.fast_region_count && !worker.has_clocks && address % 16 == 0 && in_shared_variable(worker, address, 16) &&
         races::read_is_redundant(worker.shared_cells.level[0][address % kSharedCapacity / 16], thread);
}

template <u32 Width>
[[gnu::always_inline]] inline void check_shared(Thread* thread, u32 address, u32 site, Access access) {
  Worker& worker = worker_of(thread);
  if (!in_shared_variable(worker, address, Width) || address % Width)
    report_shared(thread, worker, address, Width, access, site);

  const u32 offset = address % kSharedCapacity;
  u8* state = worker.shared_state + offset;
  const bool usable = reads(access) ? all_defined<Width>(state, kDefined)
                                    : (worker.copies.empty() && !worker.has_clocks) || !memchr(state, kPending, Width);
  if (!usable) report_shared(thread, worker, address, Width, access, site);
  races::record<true, Width>(worker.shared_cells, {thread, offset, site, kNone, access});
  if (writes(access)) memset(state, kDefined, Width);
  if (worker.has_clocks) note_access(thread, worker, offset, Width, access, site);
}

void fence(Thread* thread) {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  Worker& worker = worker_of(thread);
  if (!worker.launch->check) return;
  if (worker.cluster_size > 1) publish(worker, thread->rank / 32, warp_of(thread).fenced);
  pthread_mutex_lock(&races::releases_lock);
  if (worker.releases.empty() || worker.releases.back().start != worker.block_start)
    worker.releases.push_back({worker.block_start, 0});
  worker.releases.back().fence = worker.clock++;
  __atomic_store_n(&races::any_fence, true, __ATOMIC_RELAXED);
  pthread_mutex_unlock(&races::releases_lock);
}

// Calls visit(offset in the allocation, bytes) on the workers, for parts that make up the region.
template <class Visit>
static void for_each_part(const Launch& launch, const Region& region, Visit visit) {
  constexpr u64 part = 1 << 18;
  const u64 start = region.start - region.allocation_start;
  u64 next = 0;
  run_in_parallel(clamp<u64>(region.bytes / part, 1, launch.workers), [&](u32) {
    for (u64 done; (done = __atomic_fetch_add(&next, part, __ATOMIC_RELAXED)) < region.bytes;)
      visit(start + done, clamp<u64>(region.bytes - done, 0, part));
  });
}

static void mark_pending(u8* states, u64 count) {
  typedef u8 Many __attribute__((vector_size(32), aligned(1)));
  u64 done = 0;
  for (; done + sizeof(Many) <= count; done += sizeof(Many)) *(Many*)(states + done) |= kPending;
  for (; done < count; ++done) states[done] |= kPending;
}

static void report_unwritten(Launch& launch, u32 number) {
  const Region& region = launch.regions[number];
  u8* states = region.shadow + (region.start - region.allocation_start);
  u64 first = 0, count = 0;
  for (u64 byte = region.bytes; byte-- > 0; states[byte] &= kDefined)
    if (states[byte] & kPending) first = byte, ++count;
  if (count == 0 || launch.report.kind) return;
  launch.report = {"unwritten-output", kNoBlock, kNone, kNone, number, {}};
  snprintf(launch.report.text, sizeof launch.report.text,
           "%llu of the %llu bytes of {} were not written, the first being byte %llu", count, region.bytes, first);
}

static void begin_checks(Launch& launch) {
  races::any_fence = false;
  Region* const end = launch.regions + launch.region_count;
  for (Region* region = launch.regions; region < end; ++region) {
    bool cleared = false;
    for (const Region* other = launch.regions; other < end; ++other) {
      region->contended |= other->mode != kReadMode && overlap(*region, *other);
      cleared |= other->mode != kReadMode && other->start == region->start && other->bytes == region->bytes;
    }
    if (!region->contended || (region->mode == kReadMode && cleared)) continue;
    for_each_part(launch, *region, [&](u64 offset, u64 bytes) {
      memset(cells_of(*region).level[0] + offset / 16, 0, (offset % 16 + bytes + 15) / 16 * sizeof(u64));
      if (region->mode == kWriteMode) mark_pending(region->shadow + offset, bytes);
    });
  }
}

static void end_checks(Launch& launch) {
  for (u32 number = 0; number < launch.region_count; ++number) {
    const Region& region = launch.regions[number];
    if (region.mode != kWriteMode) continue;
    bool complete = true;
    for_each_part(launch, region, [&](u64 offset, u64 bytes) {
      const u8* states = region.shadow + offset;  // all are kDefined if the first is and each equals the next
      if (states[0] != kDefined || memcmp(states, states + 1, bytes - 1))
        __atomic_store_n(&complete, false, __ATOMIC_RELAXED);
    });
    if (!complete) report_unwritten(launch, number);
  }
  if (launch.uses_pdl && !launch.has_waited && !launch.report.kind)
    launch.report = {"early-access", kNoBlock, kNone, kNone, kNone,
                     "no thread executed griddepcontrol.wait, so the launch could end before its predecessors"};
}

static void prepare_worker_checks(Worker& worker) {
  worker.releases.clear();
  if (!worker.shared_state) {
    worker.shared_state = new u8[kSharedCapacity];
    worker.shared_cells = races::cells_at((u8*)new u64[2 * kSharedCapacity], kSharedCapacity);
  }
  memset(worker.shared_cells.level[0], 0, (worker.shared_spans[0].end + 15) / 16 * sizeof(u64));
}

static void begin_block_checks(Worker& worker) {
  worker.observed = false;
  memset(worker.shared_state, 0, worker.shared_spans[0].end);
  if (worker.has_clocks) begin_clocks(worker);
}

}  // namespace ep_emulator
