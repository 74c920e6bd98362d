// Runs one block: each warp in turn for as long as it can go on, and within a warp each lane in turn.
#pragma once

#include <time.h>

#include "tma_store.h"
#include "warp.h"

namespace ep_emulator {

constexpr u32 kWatchdogInterval = 1 << 16;

// When all threads wait, each try_wait fails and the clock moves on, so that a bounded wait can give up.
constexpr u64 kStallNanoseconds = 20'000'000, kLongestStall = 60'000'000'000;

using Waits = u64;  // a bit for each Wait
constexpr Waits bit(Wait wait) { return 1ull << wait; }

// Runs the lanes until none can go on, and returns what they wait for.
static Waits run_warp(Worker& worker, u32 first, bool& has_moved) {
  const auto advance = worker.launch->advance;
  const u32 count = worker.thread_count - first < 32 ? worker.thread_count - first : 32;
  Thread* lanes[32];
  for (u32 lane = 0; lane < count; ++lane) lanes[lane] = worker.thread(first + lane);
  for (;;) {
    Waits waits = 0;
    bool moves = false;
    for (u32 lane = 0; lane < count; ++lane) {
      Thread* thread = lanes[lane];
      if (thread->wait == kRunnable || (thread->wait == kPolling && mbarrier_try_wait(thread)))
        advance(thread), moves = true;
      waits |= bit(thread->wait);
    }
    has_moved |= moves;
    if (waits >= bit(kActiveMask) && serve_warp(worker, lanes, count)) continue;
    if (waits & bit(kPolling) && moves) continue;
    if (waits < bit(kActiveMask) || waits & (bit(kPolling) | bit(kInClusterBarrier))) return waits;
    for (Thread* thread : lanes)
      if (thread->wait >= kActiveMask)
        raise(thread, "missing-lanes", thread->site, kNone,
              "some lanes of the mask %#010x wait elsewhere, or with another mask, and will never arrive", thread->mask);
  }
}

static void check_barrier(Worker& worker, Thread* waiting) {
  for (u32 rank = 0; rank < worker.thread_count; ++rank) {
    const Thread* other = worker.thread(rank);
    if (other->wait == kExited || other->site != waiting->site)
      raise(waiting, "divergent-barrier", waiting->site, kNone, "thread %u of the block %s", rank,
            other->wait == kExited ? "has exited without reaching this barrier" : "waits at another barrier");
  }
}

static void count_predicates(Worker& worker) {
  u32 tally[2] = {};
  for (u32 rank = 0; rank < worker.thread_count; ++rank)
    if (const Thread* thread = worker.thread(rank); thread->wait != kExited) ++tally[!thread->operands[0]];
  for (u32 rank = 0; rank < worker.thread_count; ++rank) memcpy(worker.thread(rank)->results, tally, sizeof tally);
}

static void release_barrier(Worker& worker) {
  u32 rank = 0;
  while (worker.thread(rank)->wait == kExited) ++rank;
  Thread* waiting = worker.thread(rank);
  if (worker.launch->check) check_barrier(worker, waiting);
  if (waiting->wait == kReducingBarrier) count_predicates(worker);
  worker.epoch_start = ++worker.clock;
  for (; rank < worker.thread_count; ++rank)
    if (Thread* thread = worker.thread(rank); thread->wait != kExited) thread->wait = kRunnable;
  if (!worker.has_clocks) return;
  VectorClock all;
  for (u32 warp = 0; warp < worker.warps.size(); ++warp) publish(worker, warp, all);
  for (Warp& warp : worker.warps) warp.clock.join(all);
}

// `waits` are those of the whole cluster.
static void stall(Worker& worker, Waits waits) {
  worker.nanoseconds += kStallNanoseconds;
  for (u32 rank = 0; rank < worker.thread_count; ++rank) {
    Thread* thread = worker.thread(rank);
    if (thread->wait >= kInNamedBarrier && thread->wait < kPolling && !(waits & bit(kPolling)))
      raise(thread, "deadlock", thread->site, kNone, "too few threads will ever reach this %s",
            thread->wait == kInWgmmaWait ? "group of wgmmas"
            : thread->wait == kInNamedBarrier ? "barrier" : "cluster barrier");
    if (thread->wait != kPolling) continue;
    if (worker.nanoseconds > kLongestStall)
      raise(thread, "deadlock", thread->site, kNone, "the mbarrier's phase will never complete, and the wait has no bound");
    thread->wait = kRunnable, thread->results[0] = false;
  }
}

static void check_ending(Worker& worker) {
  check_remote_accesses(worker);
  for (const Mbarrier& barrier : worker.mbarriers)
    if (!barrier.boxes.empty())
      raise(worker.thread(0), "async-copy", barrier.boxes[0].site, kNone, "the block ends without a wait for this copy");
  for (u32 number = 0; number < worker.warps.size(); ++number) {
    const Warp& warp = worker.warps[number];
    Thread* thread = worker.thread(32 * number);
    if (!warp.being_read.empty())
      raise(thread, "wgmma-register", warp.being_read[0].site, kNone, "the warp ends without a wait for this wgmma");
    if (warp.wgmmas != worker.warps[number / 4 * 4].wgmmas || (warp.wgmmas && (number | 3) >= worker.warps.size()))
      raise(thread, "missing-lanes", kNone, kNone, "the four warps of a warpgroup must execute the same wgmmas");
  }
}

static f64 processor_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void prepare_worker(Worker& worker, u32 cluster_rank) {
  const Launch& launch = *worker.launch;
  static_cast<Block&>(worker) = launch.block;
  worker.cluster_rank = cluster_rank;
  worker.shared = (u8*)worker.shared_storage.data();
  worker.watchdog_countdown = kWatchdogInterval;
  worker.clock = worker.warp_epoch_start = 0;
  worker.regions = launch.regions;
  worker.fast_region_count = launch.check && !launch.sectors_seen ? launch.region_count : 0;
  worker.counts = {};
  worker.copies.clear();
  worker.traces.clear();
  worker.live_traces.clear();
  worker.shared_spans.assign(launch.shared_spans, launch.shared_spans + launch.shared_span_count);
  worker.shared_spans[0].end += worker.dynamic_shared_bytes;

  worker.thread_count = worker.size[0] * worker.size[1] * worker.size[2];
  const u64 frame_words = u64(worker.thread_count) * launch.frame_bytes / sizeof(u128);
  if (worker.frames.size() < frame_words) worker.frames.resize(frame_words);
  u32 rank = 0;
  for (u32 z = 0; z < worker.size[2]; ++z)
    for (u32 y = 0; y < worker.size[1]; ++y)
      for (u32 x = 0; x < worker.size[0]; ++x, ++rank) {
        Thread* thread = worker.thread(rank);
        thread->block = &worker;
        thread->index[0] = x, thread->index[1] = y, thread->index[2] = z;
        thread->rank = rank;
      }
  worker.has_clocks = launch.check && launch.is_warp_specialised;
  if (launch.check) prepare_worker_checks(worker);
}

static void begin_block(Worker& worker, u64 linear_block) {
  worker.linear_block = linear_block;
  const u64 row = worker.linear_block / worker.grid[0];
  worker.index[0] = worker.linear_block % worker.grid[0];
  worker.index[1] = row % worker.grid[1];
  worker.index[2] = row / worker.grid[1];
  worker.block_start = worker.epoch_start = ++worker.clock;
  worker.cluster_epoch_start = 0;
  worker.watched_since = -1;
  worker.has_exited = false;
  for (AsyncCopies& copies : worker.copies) copies.pending.clear();  // their storage serves the next block
  if (worker.launch->is_warp_specialised) {
    worker.nanoseconds = 0;
    worker.warps.assign((worker.thread_count + 31) / 32, {});
    worker.mbarriers.clear();
    worker.stores.clear();
    worker.bulk_groups.clear();
    for (u32 rank = 0; rank < worker.thread_count; ++rank)
      worker.thread(rank)->owes_cluster_wait = false, worker.thread(rank)->cluster_arrivals = 0;
    for (NamedBarrier& barrier : worker.barriers) barrier = {};
  }
  if (worker.launch->check) begin_block_checks(worker);
  for (u32 rank = 0; rank < worker.thread_count; ++rank) {
    Thread* thread = worker.thread(rank);
    thread->site = kNone, thread->wait = kRunnable, thread->is_before_pdl_wait = worker.launch->uses_pdl;
  }
}

// Gives each warp one turn, and returns what the threads then wait for.
static Waits run_turn(Worker& worker, bool& has_moved) {
  Waits waits = 0;
  for (u32 first = 0; first < worker.thread_count; first += 32) {
    waits |= run_warp(worker, first, has_moved);
    if (worker.launch->sectors_seen) count_traces(worker);
  }
  if (waits == bit(kExited)) {
    worker.has_exited = true;
    if (worker.has_clocks) check_ending(worker);
    if (worker.launch->is_warp_specialised) finish_stores(worker);
  } else if (waits < bit(kInNamedBarrier)) {
    release_barrier(worker);
    has_moved = true;
  }
  return waits;
}

// Processor time, not wall time, so that a busy machine does not make a correct kernel fail.
void check_progress(Thread* thread, u32 site) {
  Worker& worker = worker_of(thread);
  worker.watchdog_countdown = kWatchdogInterval;
  const f64 now = processor_seconds();
  if (worker.watched_since < 0) worker.watched_since = now;
  const f64 spent = now - worker.watched_since;
  if (spent > worker.launch->block_seconds)
    raise(thread, "endless-loop", site, kNone,
          "the block is still looping after %g s (a thread that spins on a later thread or block never ends here)",
          worker.launch->block_seconds);
  // It may be waiting for the block that failed.
  if (spent > 1 && __atomic_load_n(&failed_block, __ATOMIC_RELAXED) != kNoBlock) _longjmp(worker.cluster->abandon, 1);
}

void wait_for_predecessors(Thread* thread) {
  thread->is_before_pdl_wait = false;
  bool& has_waited = worker_of(thread).launch->has_waited;
  if (!__atomic_load_n(&has_waited, __ATOMIC_RELAXED)) __atomic_store_n(&has_waited, true, __ATOMIC_RELAXED);
}

void trap(Thread* thread, u32 site) { raise(thread, "trap", site, kNone, "the kernel executed a trap"); }

void report_wild_access(Thread* thread) {
  raise(thread, "out-of-bounds", kNone, kNone, "an address lies outside device memory; check=True finds the line");
}

}  // namespace ep_emulator
