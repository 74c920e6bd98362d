// Counts memory traffic by warp-level request. Lanes run one after another here, so a request is put
// together afterwards: the nth execution of an instruction by each lane since the warp last met.
#pragma once

#include "checker.h"

namespace ep_emulator {

using Request = SiteTrace::Request;

constexpr u64 kSectorBytes = 32;
constexpr u32 kBanks = 32;
// Bounds the memory that an endless loop can take before the watchdog ends it.
constexpr u32 kMaxPendingRequests = 1 << 20;

// Adds `value` to a short list unless it is there. Neighbouring lanes often repeat, so look from the end.
static bool add_distinct(u64* list, u32& count, u64 value) {
  for (u32 index = count; index-- > 0;)
    if (list[index] == value) return false;
  list[count++] = value;
  return true;
}

static void count_if_new(Worker& worker, u64 sector) {
  const u8 bit = 1 << sector % 8;
  worker.counts.distinct_sectors +=
      !(__atomic_fetch_or(worker.launch->sectors_seen + sector / 8, bit, __ATOMIC_RELAXED) & bit);
}

static void count_global(Worker& worker, const SiteTrace& trace, const Request& request) {
  Counts& counts = worker.counts;
  u64 addresses[32], sectors[32];
  u32 address_count = 0, sector_count = 0;
  for_each_bit(request.lanes, [&](int lane) {
    const u64 address = request.address[lane], sector = address / kSectorBytes;
    if (add_distinct(addresses, address_count, address) && add_distinct(sectors, sector_count, sector))
      count_if_new(worker, sector);
  });
  const u32 accesses = __builtin_popcount(request.lanes);
  if (reads(trace.access)) counts.bytes_read += accesses * trace.width;
  if (writes(trace.access)) counts.bytes_written += accesses * trace.width;
  counts.global_widths[__builtin_ctz(trace.width)] += accesses;
  counts.global_requests += 1;
  counts.sectors += sector_count;
  counts.least_sectors += (address_count * trace.width + kSectorBytes - 1) / kSectorBytes;
}

// Whether each active lane has the same address as lane ^ distance, wherever that one is active too.
static bool shared_in_pairs(const Request& request, u32 distance) {
  for (u32 lane = 0; lane < 32; ++lane)
    if (request.lanes >> lane & request.lanes >> (lane ^ distance) & 1 &&
        request.address[lane] != request.address[lane ^ distance])
      return false;
  return true;
}

// The hardware serves 128 bytes at a time: a whole warp of narrow accesses, half a warp of 8-byte ones or a
// quarter of 16-byte ones, and twice as many lanes where they load in pairs. Within such a phase a bank
// takes one pass for each distinct word asked of it.
static void count_shared(Worker& worker, const SiteTrace& trace, const Request& request) {
  const u32 words_each = (trace.width + 3) / 4;
  u32 phase_lanes = 32 / words_each;
  if (phase_lanes < 32 && !writes(trace.access) && (shared_in_pairs(request, 1) || shared_in_pairs(request, 2)))
    phase_lanes *= 2;
  for (u32 first = 0; first < 32; first += phase_lanes) {
    u64 words[32];
    u32 word_count = 0, passes[kBanks] = {}, most = 1;
    // Accesses are aligned, so two that collide do so in their first word.
    for (u32 lane = first; lane < first + phase_lanes; ++lane) {
      const u64 word = request.address[lane] / 4;
      if (request.lanes >> lane & 1 && add_distinct(words, word_count, word) && ++passes[word % kBanks] > most) ++most;
    }
    worker.counts.bank_conflicts += most - 1;
  }
  worker.counts.shared_requests += 1;
  worker.counts.shared_widths[__builtin_ctz(trace.width)] += __builtin_popcount(request.lanes);
}

static void count_traces(Worker& worker) {
  for (const u32 key : worker.live_traces) {
    SiteTrace& trace = worker.traces[key];
    for (const Request& request : trace.requests) (key % 2 ? count_shared : count_global)(worker, trace, request);
    trace.requests.clear();
    memset(trace.executed, 0, sizeof trace.executed);
  }
  worker.live_traces.clear();
}

static void trace_access(Thread* thread, bool shared, Access access, u64 address, u32 width, u32 site) {
  Worker& worker = worker_of(thread);
  if (!shared && contains(worker.launch->regions[0], kHeapOrigin + address, width)) return;  // libm's tables
  const u32 key = 2 * site + shared, lane = thread->rank % 32;
  if (worker.traces.size() <= key) worker.traces.resize(key + 1);
  SiteTrace& trace = worker.traces[key];
  if (trace.executed[lane] == kMaxPendingRequests) count_traces(worker);
  if (trace.requests.empty()) worker.live_traces.push_back(key);
  trace.width = width;
  trace.access = access;
  if (trace.executed[lane] == trace.requests.size()) trace.requests.emplace_back();
  Request& request = trace.requests[trace.executed[lane]++];
  request.lanes |= 1u << lane;
  request.address[lane] = address;
}

// A row of a TMA box counts as a request of 16-byte accesses.
static void count_bulk(Worker& worker, Access access, u64 address, u32 bytes) {
  Counts& counts = worker.counts;
  for (u64 sector = address / kSectorBytes; sector * kSectorBytes < address + bytes; ++sector)
    count_if_new(worker, sector), ++counts.sectors;
  (writes(access) ? counts.bytes_written : counts.bytes_read) += bytes;
  counts.global_widths[4] += bytes / 16;
  counts.global_requests += 1;
  counts.least_sectors += (bytes + kSectorBytes - 1) / kSectorBytes;
}

}  // namespace ep_emulator
